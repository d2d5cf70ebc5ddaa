"""Whoever signs a manifest or a hop chooses its fields, so a signature says nothing of their shape."""

import cbor2
import pytest

from partseal.crypto.manifest import Entry, Hop, Manifest
from tests.support.sealing import NOW, refused

ENTRIES = (Entry(bytes(32)), Entry(notice="node.caches"), Entry(echo=0))
MANIFEST = Manifest("reply", "a", "b", "m-1", None, NOW, NOW + 60, bytes(8), bytes(32), ENTRIES)
HOP = Hop("a", "b", ("c",), ("d",), ("e",), (0, 1), True, ((0, "node.caches"),), ((1, (bytes(32),)),))


def sent(fields):
    return cbor2.loads(cbor2.dumps(fields))


@pytest.mark.parametrize(
    "change",
    [
        {"entries": (Entry(bytes(31)),)},
        {"entries": (Entry(bytes(33)),)},
        {"entries": (Entry(echo=-1),)},
        {"entries": (Entry(echo=True),)},
        {"sequence": -1},
        {"receipts": (("0", "readable"),)},
        {"receipts": ((0,),)},
    ],
    ids=["short id", "long id", "negative echo", "true echo", "sequence", "receipt's index", "receipt's outcome"],
)
def test_a_manifest_with_a_field_of_the_wrong_shape_is_refused(change):
    assert Manifest.from_fields(sent(MANIFEST.fields())) == MANIFEST
    with refused("format.malformed"):
        Manifest.from_fields(sent(MANIFEST._replace(**change).fields()))


@pytest.mark.parametrize(
    "change",
    [
        {"through": (1,)},
        {"behind": (None,)},
        {"route": (["e"],)},
        {"carries": ("0",)},
        {"withheld": ((0, 1),)},
        {"outputs": ((1, ("id",)),)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_hop_with_an_item_of_the_wrong_type_is_refused(change):
    assert Hop.from_fields(sent(HOP)) == HOP
    with refused("format.malformed"):
        Hop.from_fields(sent(HOP._replace(**change)))
