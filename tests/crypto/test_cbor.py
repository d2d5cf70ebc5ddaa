import pytest

from partseal.crypto import cbor
from partseal.model.errors import Malformed, TooLarge

NOT_IN_THE_SUBSET = {
    "a big number's tag": "c249010000000000000000",
    "a date's tag": "c11a514b67b0",
    "a pattern's tag": "d8236161",
    "a shared value": "d81c81d81d00",
    "an unknown tag": "d9ffff01",
    "an indefinite array": "9f01ff",
    "a long form of a small number": "1801",
    "a long form of a length": "580100",
    "a repeated key": "a201010102",
    "bytes left over": "0101",
    "deep nesting": "81" * 9 + "00",
    "an array that is only announced": "9b00000000ffffffff",
    "a string that is only announced": "5b7fffffffffffffff",
    "text that is not UTF-8": "61ff",
    "a stray break": "ff",
    "nothing": "",
}


@pytest.mark.parametrize("data", NOT_IN_THE_SUBSET.values(), ids=NOT_IN_THE_SUBSET)
def test_only_the_plain_subset_is_read(data):
    with pytest.raises(Malformed):
        cbor.decode(bytes.fromhex(data), 100, "value")


def test_one_limit_holds_in_both_directions():
    assert cbor.decode(cbor.encode(bytes(9), 10, "value"), 10, "value") == bytes(9)
    with pytest.raises(TooLarge):
        cbor.encode(bytes(10), 10, "value")
    with pytest.raises(TooLarge):
        cbor.decode(b"\x4a" + bytes(10), 10, "value")


@pytest.mark.parametrize("value", [[True], [1.0], [], [1, 1], {0: 1}, b"\x01"])
def test_a_record_has_exactly_its_types(value):
    with pytest.raises(Malformed):
        cbor.record(value, (cbor.INT,), "value")
