import base64
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from partseal.content.rules import DETECTORS, ContentRules, FilterRule
from partseal.content.streaming import MAX_HELD

RULES = ContentRules(
    {
        "hospital": FilterRule(("project nightingale",), (), ("us-ssn",)),
        "all": FilterRule(("project nightingale", "机密", "école"), (r"\bMRN[-:]\d{3,6}\b", r"\Qa.b\E\pL"), DETECTORS),
        "block": FilterRule(("embargo",), action="block"),
        "endless": FilterRule(patterns=("begin.*end",)),
    }
)
SECRETS = [
    "123-\x1b[1;31m45-6789",
    *(
        "123-45-6789",
        "ssn 123456789",
        "１２３-４５-６\u200b７８９",
        "123%2D45&#45;6789",
        "Project\n Nightingale",
        "机密",
    ),
    *("%E6%9C%BA%E5%AF%86", "e\u0301cole", "MRN-12345", "a.bc", "4111 1111 1111 1111", "DE89 3704 0044 0532 0130 00"),
    *("jo@example.org", "(415) 555-2671", "+44 20 7946 0958", "ghp_" + "a1" * 18),
]


class Stream:
    """Releases all that is settled after each chunk, as a node does for an artifact."""

    def __init__(self, name):
        self._run, self._names, self.blocked = RULES.text_run(), (name,), False

    def feed(self, text):
        self._run.feed(text)
        taken = self._run.take(self._run.settled(self._names), self._names)
        self.blocked |= taken.blocked
        return "" if self.blocked else taken.text

    def flush(self):
        self._run.ended = True
        return self.feed("")


def chunks(name, *texts):
    stream = Stream(name)
    return [*map(stream.feed, texts), stream.flush()]


def test_only_the_tail_that_could_still_match_is_held_back():
    assert chunks("hospital", "SSN 123-45-", "6789 ok") == ["SSN ", "[REDACTED] ok", ""]
    assert chunks("hospital", "first chunk", ", a project", "or, 12", " May") == [
        "first chunk",
        ", a ",
        "projector, ",
        "12 May",
        "",
    ]
    assert chunks("hospital", "123-45-6789", "0 and 123-45-6789") == ["", "123-45-67890 and ", "[REDACTED]"]
    assert chunks("endless", "a be", "d, begin", " x\n") == ["a ", "bed, ", "begin x\n", ""]
    assert chunks("unknown", "123-45-") == ["123-45-", ""]


@pytest.mark.parametrize("secret", SECRETS)
def test_a_match_is_redacted_wherever_it_is_split(secret):
    text = f"see {secret}, ok"
    expected = RULES.scrub(text, ("all",)).value
    assert "[REDACTED]" in expected
    assert "".join(chunks("all", *text)) == expected
    for at in range(len(text)):
        assert "".join(chunks("all", text[:at], text[at:])) == expected


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from([*SECRETS, *" ,.-1x%\n", "the "]), max_size=6), st.lists(st.integers(0, 80), max_size=6)
)
def test_a_stream_gives_what_the_whole_text_would(pieces, cuts):
    text, cuts = "".join(pieces), [0, *sorted(cuts), None]
    streamed = chunks("all", *(text[start:end] for start, end in pairwise(cuts)))
    assert "".join(streamed) == RULES.scrub(text, ("all",)).value


def test_base64_that_is_split_is_still_filtered():
    text = base64.b64encode(b"The number of the patient is 123-45-6789.").decode()
    for at in range(len(text)):
        assert text[40:52] not in "".join(chunks("hospital", text[:at], text[at:]))


def test_a_long_text_flows_through_in_bounded_memory():
    for text in ("word " * 4000, base64.b64encode(bytes(range(256)) * 60).decode(), "1" * 20_000, " " * 20_000):
        released = chunks("hospital", *(text[at : at + 500] for at in range(0, len(text), 500)))
        assert "".join(released) == text
        assert len(released[-1]) <= 1024


def test_nothing_is_released_from_a_blocked_word_on():
    stream = Stream("block")
    assert ([stream.feed("an emb"), stream.feed("argo")], stream.blocked) == (["an ", ""], False)
    assert ([stream.feed("!"), stream.feed("more"), stream.flush()], stream.blocked) == (["", "", ""], True)


@pytest.mark.parametrize(
    ("name", "text"),
    [("endless", "begin" + "x " * MAX_HELD), ("hospital", "123-45-" + "\u200b" * MAX_HELD)],
    ids=["pattern", "padding"],
)
def test_a_match_that_stays_open_past_the_limit_blocks_the_stream(name, text):
    stream = Stream(name)
    assert (stream.feed(text), stream.blocked) == ("", True)
