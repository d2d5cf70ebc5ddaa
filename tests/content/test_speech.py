"""Spoken matches: how they are found in a transcript, silenced in a file, and what is refused unheard."""

import zipfile
from functools import cache
from importlib.util import find_spec
from io import BytesIO

import av
import numpy
import pytest

from benchmarks.speech import RATE, as_wav, loudness, samples_of, spoken
from partseal.content import listening, sound
from partseal.content.documents.inspection import Scope
from partseal.content.matching import FilterRule, Matcher
from partseal.content.pseudonyms import _Known
from partseal.content.rules import ContentRules
from partseal.content.sniffing import sniff
from partseal.model.errors import Denied
from partseal.model.part import Part
from tests.support.media import recording
from tests.support.network import content_of, edit_policy, message, raw, task_of
from tests.support.programs import missing, program

SSN = FilterRule(detectors=("us-ssn",))
TONE = as_wav((9000 * numpy.sin(numpy.arange(RATE * 4) / 9)).astype("int16"))


@pytest.fixture
def extra():
    if not all(map(find_spec, ("torch", "text_to_num"))):
        missing("the speech extra: run make speech")


@pytest.fixture
def matches(extra):
    from partseal.content.spoken import matches

    return matches


def rules(rule=SSN, media="*/*", allows=()):
    return ContentRules({"f": rule}, scopes={"f": Scope((media,), allows, "f")})


@pytest.mark.parametrize(
    ("rule", "text", "language"),
    [
        (SSN, "it is <one two three, four five, six seven eight nine> thanks", "en"),
        (SSN, "it is <1-2-3, 4-5. 6 7 8 9>.", "en"),
        (SSN, "it is <123,456,789>. 2 more things", "en"),
        (SSN, "to <oh seven eight, double five, eleven twenty-one> for you", "en"),
        (SSN, "it is <one two three dash 4 5 dash six to eight nine>", "en"),
        (SSN, "my social security number is <1234 5678>", "en"),
        (SSN, "write down <374-14449>.", "en"),
        (SSN, "write down <374, 1 free, 4 nero 49>.", "en"),
        (SSN, "sie ist <eins zwei drei, vier fünf, sechs sieben acht neun>", "de"),
        (FilterRule(detectors=("credit-card",)), "use <4 1 1 1, 1111, 1111, 1112> please", "en"),
        (FilterRule(detectors=("phone",)), "on <two one two, five five five, zero one four two>", "en"),
        (FilterRule(detectors=("email",)), "write to <ada at example dot org> today", "en"),
        (FilterRule(patterns=(r"case \d{4}",)), "about <case four two, one seven> then", "en"),
        (FilterRule(detectors=("email",)), "you can write to <adadexample.org> today", "en"),
        (FilterRule(words=("bankruptcy",)), "it says <bankruptsy> here", "en"),
        (FilterRule(words=("project falcon",)), "about <Project Falcon>.", "xx"),
    ],
)
def test_a_match_is_found_however_it_was_transcribed(matches, rule, text, language):
    hits = matches(text.replace("<", "").replace(">", ""), language, [Matcher(rule)])
    start, end = text.index("<"), text.index(">") - 1
    assert any(start - 9 <= hit.start <= start and hit.end == end for hit in hits)


def test_everyday_numbers_are_no_match(matches):
    rule = FilterRule(words=("morning", "talking"), detectors=("us-ssn", "credit-card", "phone", "email"))
    text = "Take two at 10:30, and one for 14 days. I was born in 1984, on the 3rd. Meet at room 1204, on 12-25-2030."
    stand_ins = Matcher(FilterRule())
    stand_ins.words = _Known(frozenset({"SSN"}))
    assert matches(text, "en", [Matcher(rule), stand_ins]) == []


@pytest.mark.parametrize(
    ("container", "audio", "video"),
    [
        *(("wav", "pcm_s16le", None), ("wav", "pcm_u8", None), ("wav", "pcm_mulaw", None), ("flac", "flac", None)),
        *(("mp3", "libmp3lame", None), ("mp2", "mp2", None), ("adts", "aac", None), ("ogg", "libopus", None)),
        *(("aiff", "pcm_s16be", None), ("mp4", "aac", None), ("mp4", "aac", "libx264"), ("webm", "libopus", "libvpx")),
        *(("mpegts", "aac", "libx264"), ("avi", "libmp3lame", "mpeg4")),
    ],
)
def test_a_span_is_silenced_in_every_format_and_the_pictures_are_copied(container, audio, video):
    def pictures(data):
        with av.open(BytesIO(data)) as file:
            return [each.to_ndarray().tobytes() for each in file.decode(video=0)] if video else []

    data = recording(container, audio=audio, video=video)
    edited = sound.silence(data, sniff(data)[0], [(0, 0.08, 1)])
    ((_, samples),) = sound.voices(edited)
    assert numpy.abs(samples[int(0.16 * sound.RATE) :]).max() < 0.03 < numpy.abs(samples[: sound.RATE // 10]).max()
    assert sniff(edited) == sniff(data) and pictures(edited) == pictures(data)


def test_channels_that_differ_are_heard_apart():
    tone = samples_of(TONE)
    remark = tone.copy()
    remark[-RATE // 2 :] = numpy.random.default_rng(1).integers(-9000, 9000, len(remark[-RATE // 2 :]))
    counts = [len([*sound.voices(as_wav(tone, other))]) for other in (tone // 2, -tone, tone * 0, remark)]
    assert counts == [1, 1, 1, 2]


def test_windows_overlap_and_what_follows_the_last_word_is_heard_again(extra, monkeypatch):
    from partseal.content import whisper

    def window(samples):
        # The samples are their own times. As Whisper can, this hears nothing after the pause at 40 seconds.
        start, end = float(samples[0]), float(samples[-1])
        times = [at for at in range(70) if start <= at + 0.001 < end and not start < 39.5 < at]
        yield "en", [(f" {at}", at - start) for at in times]

    monkeypatch.setattr(whisper, "_window", window)
    *_, (_, joined) = whisper._transcripts(numpy.arange(70 * sound.RATE) / sound.RATE)
    assert {*range(40), *range(43, 70)} <= {int(text) for text, _ in joined}
    assert len(joined) == len({text for text, _ in joined})


@cache
def said():
    before, secret = spoken("Good morning. My number is"), spoken("one two three, four five, six seven eight nine.")
    return (
        numpy.concatenate([before, secret, spoken("Thank you for your help.")]),
        len(before),
        len(before) + len(secret),
    )


async def test_a_spoken_number_is_silenced_on_its_way_to_an_agent(extra, net):
    program("espeak-ng")
    edit_policy(
        net, "      media: audio/*\n", "      media: audio/*\n    filter: {detectors: us-ssn, action: redact}\n"
    )
    agent, (samples, start, end) = await net.edge("physician"), said()
    task_of(await net.plain("radiologist", "physician").post("/", json=message(raw(as_wav(samples), "audio/wav"))))
    after = samples_of(content_of(agent.parts[0]))
    assert len(after) == len(samples) and loudness(after[start:end]) < loudness(samples[start:end]) / 100
    assert (after[: RATE // 2] == samples[: RATE // 2]).all() and (after[-RATE:] == samples[-RATE:]).all()
    part = Part("raw", as_wav(samples), "audio/wav")
    assert rules(SSN._replace(action="block")).filter(part, ("f",)).blocked
    assert rules(FilterRule(words=("falcon",))).filter(part, ("f",)) == (part, False, 0)
    assert ContentRules({}, ["us-ssn"]).facts(part).detected == ("us-ssn",)


def test_a_recording_in_which_a_match_is_still_heard_is_blocked(extra, monkeypatch):
    starts = iter(range(0, 100, 5))
    heard = lambda _: [listening._Transcript(0, "en", [" 123-45-6789"], [next(starts)])]  # noqa: E731
    monkeypatch.setattr(listening, "_transcripts", heard)
    assert rules().filter(Part("raw", TONE, "audio/wav"), ("f",)).blocked


def _zipped():
    with zipfile.ZipFile(out := BytesIO(), "w") as archive:
        archive.writestr("note.wav", TONE)
    return out.getvalue()


UNHEARD = {
    "wav": lambda: Part("raw", TONE[:9000], "audio/wav"),
    "video": lambda: Part("raw", recording("mp4", audio="aac", video="libx264"), "video/mp4"),
    "transport stream": lambda: Part("raw", recording("mpegts", audio="aac", video="libx264")),
    "bare sound": lambda: Part("raw", TONE[44:684], "audio/pcm"),
    "zip": lambda: Part("raw", _zipped(), "application/zip"),
}


@pytest.mark.parametrize("name", UNHEARD)
def test_speech_that_is_not_heard_passes_only_where_the_policy_says_so(monkeypatch, name):
    monkeypatch.setattr(listening, "find_spec", lambda module: module != "torch")
    monkeypatch.setattr(listening, "_recent", {})
    part = UNHEARD[name]()
    with pytest.raises(Denied, match="add `allow-unread: speech` to"):
        rules().filter(part, ("f",))
    assert rules(allows=("speech",)).filter(part, ("f",)) == (part, False, 0)


def test_a_mute_video_and_a_recording_that_no_filter_is_about_need_no_model(monkeypatch):
    monkeypatch.setattr(listening, "_hear", None)
    mute, note = Part("raw", recording("mp4", video="libx264")), Part("raw", TONE, "audio/wav")
    assert rules().filter(mute, ("f",)) == (mute, False, 0)
    assert rules(media="text/*").filter(note, ("f",)) == (note, False, 0)
    rules().check_chunk(mute, ("video/mp4",), ("f",))


@pytest.mark.parametrize("chunk", [TONE, TONE[44:684]], ids=["whole", "bare"])
def test_speech_in_chunks_is_refused_unless_the_policy_allows_it(chunk):
    with pytest.raises(Denied, match="its speech comes in chunks"):
        rules().check_chunk(Part("raw", chunk), ("audio/wav",), ("f",))
    rules(allows=("speech",)).check_chunk(Part("raw", chunk), ("audio/wav",), ("f",))


def test_a_model_that_does_not_load_is_a_refusal(extra, monkeypatch):
    monkeypatch.setenv(listening.VARIABLE, "/no/such/folder")
    with pytest.raises(Denied, match="the speech model does not load"):
        rules().filter(Part("raw", TONE, "audio/wav"), ("f",))
