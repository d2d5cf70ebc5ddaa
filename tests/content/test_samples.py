import random

import pytest
from PIL import Image

from partseal.content.copies import Quotations
from partseal.content.rules import ContentRules, FilterRule, Scope
from partseal.content.sniffing import sniff
from partseal.content.streaming import TextRun
from partseal.model.label import Label
from partseal.model.part import Part
from partseal.protocols.values import encode_base64
from tests.support.media import encoded

UNHEARD = Scope(allows=("speech",))
FILTER = FilterRule(detectors=("us-ssn", "email"), words=("project nightingale",))
RULES = ContentRules({"text": FILTER}, ["email"], scopes={"text": UNHEARD}, detecting=[UNHEARD])
NOISE = random.Random(0).randbytes(640)


@pytest.mark.parametrize("media_type", ["audio/pcm", "audio/L16; rate=8000", "audio/opus", "video/h264"])
def test_a_number_among_a_frames_bytes_is_found_and_noise_is_no_address(media_type):
    hidden = Part("raw", NOISE + b" 536-90-4399 " + NOISE, media_type)
    assert RULES.facts(hidden).sniffed == ("text/plain",) and RULES.filter(hidden, ("text",)).blocked
    assert RULES.facts(Part("raw", NOISE + b"\x90a@b.cd\x90" + NOISE, media_type))[1:4] == ((), (), ())


@pytest.mark.parametrize("media_type", ["audio/pcm", "audio/pcmu", "audio/basic"])
@pytest.mark.parametrize("text", ["Her SSN is 536-90-4399.", "536-90-4399", '{"ssn":"536-90-4399"}\n'])
def test_a_text_that_is_sent_as_sound_is_still_a_text(text, media_type):
    assert RULES.facts(Part("raw", text.encode(), media_type)).sniffed == ("text/plain",)


@pytest.mark.parametrize("quiet", [b"U" * 160, b"~}" * 80, b"TUVW" * 40, b"\xff" * 160])
def test_quiet_telephone_sound_is_no_text(quiet):
    assert RULES.facts(Part("raw", quiet, "audio/pcma")).sniffed == ()


def test_a_picture_that_is_sent_as_sound_is_still_a_picture():
    assert sniff(encoded(Image.new("L", (8, 8)), "JPEG"), "audio/l16") == ("image/jpeg",)


def test_the_latest_frames_are_known_when_they_are_quoted_and_no_more_are_kept():
    quotes, label, noise = Quotations(), Label(("voice",)), random.Random(1)
    frames = [noise.randbytes(640) for _ in range(500)]
    for each in frames:
        quotes.add(Part("raw", each, "audio/pcm"), label, "run")
    assert [quotes.labels_in({"said": encode_base64(frames[at])}) for at in (0, -1)] == [[], [label]]


@pytest.mark.parametrize("seed", range(10))
def test_passing_text_on_releases_what_the_long_way_does(seed):
    def long_way(run: TextRun, token):
        run.feed(token)
        return run.take(run.settled(("text",)), ("text",)).text

    tokens = [
        "so ",
        "pro",
        "ject ",
        "Night",
        "ingale ",
        "536",
        "-90",
        "-4399 ",
        "a@",
        "b.org ",
        "%3",
        "é",
        "\n",
        "x" * 70,
    ]
    choose, short, long, passed = random.Random(seed), RULES.text_run(), RULES.text_run(), 0
    for token in choose.choices(tokens, k=200):
        released = short.pass_on(token, ("text",))
        passed += released is not None
        assert (long_way(short, token) if released is None else released) == long_way(long, token)
    assert passed
