import cbor2
import pytest

from partseal.crypto import records
from partseal.crypto.records import pack, sized, typed, unpacked
from partseal.model.errors import InputError

FIELDS = {"count": 1, "key": b"four"}
RECORD = pack("sample", FIELDS)


def read(data):
    with unpacked("sample", data) as fields:
        return typed(fields["count"], int), sized(fields["key"], 4)


def damaged():
    return pytest.raises(InputError, match="not a partseal sample, or it is damaged")


def test_a_record_is_read_up_to_the_limit_of_its_size(monkeypatch):
    monkeypatch.setattr(records, "MAX_SIZE", len(RECORD))
    assert read(RECORD) == (1, b"four")
    with damaged():
        read(pack("sample", FIELDS | {"count": 24}))


@pytest.mark.parametrize("version", [-1, 1 << 16, True, 1.0])
def test_what_cannot_be_a_version_is_damage_and_is_not_quoted(version):
    with damaged():
        read(cbor2.dumps(["partseal sample", version, FIELDS]))


def test_a_record_of_another_kind_is_refused():
    with damaged():
        read(pack("other", FIELDS))


def test_fields_that_are_no_map_never_reach_the_reader():
    with damaged(), unpacked("sample", pack("sample", [*FIELDS])):
        pass


def test_a_field_cannot_be_given_twice():
    twice = pack("sample", FIELDS | {"COUNT": 2})
    assert read(twice) == (1, b"four")
    with damaged():
        read(twice.replace(b"COUNT", b"count"))


def test_deep_nesting_is_refused_even_in_a_field_that_nothing_reads():
    with damaged():
        read(pack("sample", FIELDS | {"other": [[[[[[[[[0]]]]]]]]]}))


@pytest.mark.parametrize(
    "change", [{"count": True}, {"count": "1"}, {"count": None}, {"key": "four"}, {"key": b"two"}, {"key": b"seven"}]
)
def test_a_field_has_exactly_its_type_and_size(change):
    with damaged():
        read(pack("sample", FIELDS | change))
