"""Which work goes to a thread."""

from types import SimpleNamespace

import pytest

from partseal.content.documents.inspection import Scope
from partseal.content.rules import ContentRules, FilterRule
from partseal.core.stages import LabelledItem
from partseal.model.label import Label
from partseal.model.part import Part
from partseal.model.principal import Principal
from partseal.node.driver import _may_search_faces, is_heavy
from partseal.node.exchange import LARGE
from tests.support.media import encoded, photo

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
    call = SimpleNamespace(snapshot=SimpleNamespace(detect_faces=detect_faces or None, policy=policy))
    call.node, items = SimpleNamespace(config=SimpleNamespace(face_model=None)), [item._replace(**changed)]
    assert (is_heavy(call, 0, items) or _may_search_faces(call, items)) == heavy


@pytest.mark.parametrize(
    ("media", "filename", "opens"),
    [("text/*", "a.png", False), ("image/*", "a.png", True), ("text/*", "123-45-6789.png", True)],
)
def test_a_picture_is_labelled_in_a_thread_only_if_a_filter_may_read_it(media, filename, opens):
    rules = ContentRules({"text": FilterRule(detectors=("us-ssn",))}, scopes={"text": Scope((media,))})
    assert rules.may_open([Part("raw", encoded(photo().resize((16, 16))), "image/png", filename)]) == opens
