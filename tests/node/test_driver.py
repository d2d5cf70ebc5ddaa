"""Which work goes to a thread."""

from types import SimpleNamespace

import pytest

from partseal.content.rules import ContentRules
from partseal.core.message import Message
from partseal.core.stages import Labelled, LabelledItem
from partseal.model.label import Label
from partseal.model.part import Part
from partseal.model.principal import Principal
from partseal.node.driver import is_heavy
from partseal.node.exchange import LARGE

PICTURE = Part("raw", b"small", "image/png")


@pytest.mark.parametrize(
    ("changed", "detect_faces", "heavy"),
    [
        ({}, False, False),
        ({}, True, True),
        ({"part": PICTURE._replace(metadata={"regions": [{"kind": "face"}]})}, False, True),
        ({"part": None, "attachments": ("a sealed region",)}, False, True),
        ({"size": LARGE}, False, True),
    ],
)
def test_a_small_picture_goes_to_a_thread_only_if_its_pixels_may_be_read(changed, detect_faces, heavy):
    item = LabelledItem(0, Principal("intake"), label=Label(regions=(("face", None),)), size=5, part=PICTURE)
    policy = SimpleNamespace(content=ContentRules({}))
    call = SimpleNamespace(snapshot=SimpleNamespace(detect_faces=detect_faces, policy=policy))
    assert is_heavy(call, Labelled(Message(None), [item._replace(**changed)])) == heavy
