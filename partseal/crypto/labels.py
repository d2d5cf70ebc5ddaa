"""The stored form of a part's facts and label. A policy yields few of them, so reading is cached."""

from functools import lru_cache

from partseal.crypto import cbor
from partseal.crypto.cbor import LIST, TEXT
from partseal.model.errors import Malformed, TooLarge
from partseal.model.label import Facts, Label

MAX_SIZE = 32 << 10

# A field's place here is its key in stored parts. Add at the end, and never reorder.
FIELDS = (
    *("declarations", "undeclared", "confidentiality", "compliance", "no_cache", "senders", "nodes", "readers"),
    *("end_to_end", "own_readers", "purposes", "signed", "every_access", "filters", "regions", "max_size"),
    *("emergency", "sealed", "seal_to", "taints", "every_reader", "security"),
)
_NAMES = dict(enumerate(FIELDS))


def encode(facts: Facts, label: Label) -> bytes:
    fields = {FIELDS.index(name): value for name, value in label.as_dict().items()}
    found = [facts.stated, facts.sniffed, facts.categories, facts.detected]
    data = cbor.encode([*found, dict(sorted(fields.items()))], MAX_SIZE, "label")
    try:
        decode(data)
    except Malformed:
        # Joining formulas can pass the parser's limits. Better to say so here than at each reader.
        raise TooLarge("format.too-large", "the label's formulas have too many attributes or brackets") from None
    return data


@lru_cache(maxsize=256)
def decode(data: bytes) -> tuple[Facts, Label]:
    stated, *found, fields = cbor.record(
        cbor.decode(data, MAX_SIZE, "label"), (TEXT, LIST, LIST, LIST, (dict,)), "label"
    )
    sniffed, categories, detected = (cbor.items(each, str, "label") for each in found)
    # A field from a later version may be a restriction, so it is refused and not skipped.
    label = Label.from_dict({_NAMES.get(key): fields[key] for key in cbor.items([*fields], int, "label")})
    return Facts(stated, sniffed, categories, detected), label
