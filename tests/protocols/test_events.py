import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from partseal.model.errors import BadUpstream
from partseal.protocols.events import Event, EventReader
from partseal.protocols.messages import Limits
from tests.support.a2a import LIMITS

LINES = [
    *("data:é", ""),
    *(": ping", "", "retry: 10", "id: 4", "event: ignored", "", "data:", ""),
    *("event:error", "data:  two", "data", "unknown: x", "data: lines\u2028", ""),
    *("Data: not a field", "data: last", "", ": bye"),
]
EVENTS = [Event("é".encode()), Event(" two\n\nlines\u2028".encode(), "error"), Event(b"last")]


@given(st.sampled_from(["\n", "\r\n", "\r"]), st.sampled_from(["utf-8", "utf-8-sig"]), st.sets(st.integers(0, 200)))
def test_any_legal_stream_gives_the_same_events_however_it_is_cut(line_end, encoding, cuts):
    stream, reader = line_end.join(LINES).encode(encoding), EventReader(LIMITS)
    edges = [0, *sorted(cuts), 1000]
    assert [e for index, end in enumerate(edges[1:]) for e in reader.feed(stream[edges[index] : end])] == EVENTS
    reader.close()


def test_each_event_of_a_compressed_stream_comes_as_soon_as_it_is_whole():
    packer, reader = zlib.compressobj(wbits=31), EventReader(LIMITS, "gzip")
    for data in (b"one", b"two"):
        assert reader.feed(packer.compress(b"data: %s\r\r" % data) + packer.flush(zlib.Z_SYNC_FLUSH)) == [Event(data)]
    assert reader.feed(packer.flush()) == []
    reader.close()


def test_the_limit_is_on_each_event_and_not_on_the_stream():
    reader = EventReader(Limits(body=10))
    assert len(reader.feed(b"data: 0123456789\n\n" * 100)) == 100


@pytest.mark.parametrize(
    ("coding", "chunk"), [(None, b"a" * 300), (None, b"data: a\n" * 90), ("deflate", zlib.compress(b"\n" * 2000))]
)
def test_an_event_past_the_limit_ends_the_stream(coding, chunk):
    reader = EventReader(Limits(body=1000), coding)
    with pytest.raises(BadUpstream, match=r"reply\.too-large"):
        [reader.feed(chunk) for _ in range(10)]


@pytest.mark.parametrize("rest", [b"data: {", b"data: {}\n"])
def test_a_stream_that_ends_inside_an_event_is_not_taken_for_whole(rest):
    reader = EventReader(LIMITS)
    assert reader.feed(rest) == []
    with pytest.raises(BadUpstream, match="inside an event"):
        reader.close()


def test_a_stream_that_cannot_be_inspected_is_refused():
    with pytest.raises(BadUpstream):
        EventReader(LIMITS, "br")
