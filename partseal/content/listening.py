"""Search what is said in a recording, and silence the matches. These calls block, and what comes back is checked.

Not guaranteed: that Whisper hears a match. What it mishears or passes over stays audible.
"""

import hashlib
import os
import threading
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from cachetools import TTLCache

from partseal import sandbox
from partseal.content.matching import Hit, Matcher
from partseal.content.sniffing import sniff
from partseal.content.wrapped import is_recording
from partseal.model.errors import InputError, Malformed, MissingExtra, TooLarge

VARIABLE = "PARTSEAL_SPEECH_MODEL"
DEFAULT_MODEL = "openai/whisper-base"
SECONDS = 600
_MEMORY = 4 << 30
_MAX_ROUNDS = 3
_MAX_CHARACTERS = 1 << 20
# In seconds. Whisper's times are not exact, and it gives none for a word's end.
_BEFORE, _AFTER, _SHORTEST_WORD, _LONGEST_WORD = 0.3, 0.1, 0.6, 3
_WHISPER = "partseal.content.whisper"


class Unheard(Exception):
    """A recording's speech cannot be searched. The text says why, and never quotes it."""


class Match(NamedTuple):
    track: int
    start: float
    end: float
    hit: Hit


class _Transcript(NamedTuple):
    track: int
    language: str
    texts: list[str]
    times: list[float]


# Labelling and filtering each ask, and a task's history repeats a recording.
_recent: TTLCache[bytes, list[_Transcript]] = TTLCache(
    _MAX_CHARACTERS, 120, getsizeof=lambda each: 64 + sum(len(one.texts) for one in each)
)
_lock = threading.Lock()


def has_sound(data: bytes) -> bool:
    """A file that cannot be opened may have some."""
    if not any(map(is_recording, sniff(data))) or not find_spec("av"):
        return True
    try:
        return sandbox.call("partseal.content.recordings:has_sound", data) is not False
    except (Malformed, TooLarge):
        return True


def matches(data: bytes, matchers: Sequence[Matcher]) -> list[Match]:
    """Raise Unheard unless all of the recording's sound has been searched."""
    return [match for transcript in _transcripts(data) for match in _matches(transcript, matchers)]


def silenced(data: bytes, found: Sequence[Match], matchers: Sequence[Matcher]) -> bytes | None:
    """Return the recording with these matches silent, or None unless hearing that again shows no other."""
    spans, types = [each[:3] for each in found], sniff(data)
    for _ in range(_MAX_ROUNDS if len(types) == 1 else 0):
        try:
            edited = sandbox.call("partseal.content.sound:silence", data, types[0], spans, seconds=SECONDS)
            if type(edited) is not bytes or sniff(edited) != types:
                return None
            # Whisper may make up a match for the silence itself.
            left = [each for each in matches(edited, matchers) if not any(_is_within(each, span) for span in spans)]
        except (Malformed, TooLarge, Unheard):
            return None
        if not left:
            return edited
        if any(each.hit.blocks for each in left):
            return None
        spans += (each[:3] for each in left)
    return None


def count(found: Sequence[Match]) -> int:
    """Count matches that overlap as one."""
    ends: dict[int, float] = {}
    total = 0
    for track, start, end in sorted(each[:3] for each in found):
        total += start > ends.get(track, -1)
        ends[track] = max(end, ends.get(track, 0))
    return total


def _is_within(match: Match, span: tuple[int, float, float]) -> bool:
    return match.track == span[0] and span[1] <= match.start and match.end <= span[2]


def _matches(transcript: _Transcript, matchers: Sequence[Matcher]) -> Iterator[Match]:
    from partseal.content import spoken

    track, language, texts, times = transcript
    starts = [0, *accumulate(map(len, texts))]
    for hit in spoken.matches("".join(texts), language, matchers):
        first, last = (bisect_right(starts, at) - 1 for at in (hit.start, hit.end - 1))
        later = (times[at] for at in range(last + 1, len(texts)) if any(map(str.isalnum, texts[at])))
        end = max(next(later, times[last] + _LONGEST_WORD) + _AFTER, times[last] + _SHORTEST_WORD)
        # Whisper tends to place a word late, so the silence begins soon after the piece before it does.
        start = max(times[max(0, first - 1)] + _AFTER, times[first] - _SHORTEST_WORD)
        yield Match(track, max(0, min(start, times[first] - _BEFORE)), end, hit)


def _transcripts(data: bytes) -> list[_Transcript]:
    if not any(map(is_recording, sniff(data))):
        raise Unheard("its speech is not heard: it is bare sound, a piece of a recording, or in an unknown format")
    name = os.environ.get(VARIABLE, "").strip() or DEFAULT_MODEL
    key = hashlib.sha256(data).digest() + name.encode(errors="replace")
    with _lock:
        if (heard := _recent.get(key)) is not None:
            return heard
    heard = _hear(data, name) if has_sound(data) else []
    with _lock:
        _recent[key] = heard
    return heard


def _hear(data: bytes, name: str) -> list[_Transcript]:
    if not all(map(find_spec, ("av", "torch", "transformers", "text_to_num"))):
        raise Unheard(str(MissingExtra("hearing its speech", "speech")))
    try:
        prepare = (f"{_WHISPER}:prepare", _folder(name))
        return _checked(sandbox.call(f"{_WHISPER}:hear", data, seconds=SECONDS, memory=_MEMORY, prepare=prepare))
    except InputError as error:
        raise Unheard(f"the speech model does not load: {error}") from None
    except (Malformed, TooLarge) as error:
        raise Unheard(f"its speech is not heard: {error.reason}") from None


@cache
def _folder(name: str) -> str:
    """The sandbox has neither the network nor the environment that says where models are kept."""
    if Path(name).is_dir():
        return str(Path(name).absolute())
    from huggingface_hub import snapshot_download

    for cached in (True, False):
        with suppress(OSError, ValueError):
            wanted = ["*.json", "*.txt", "model.safetensors"]
            folder = Path(snapshot_download(name, allow_patterns=wanted, local_files_only=cached))
            if (folder / "model.safetensors").exists():
                return str(folder)
    raise InputError(f"{name} did not download from Hugging Face; set {VARIABLE} to a folder with a Whisper model")


def _checked(answer: Any) -> list[_Transcript]:
    with suppress(TypeError, ValueError):
        heard = [
            _Transcript(int(track), str(language), [str(text) for text, _ in said], [float(at) for _, at in said])
            for track, language, said in answer
        ]
        if sum(64 + len(text) for each in heard for text in each.texts) <= 32 * _MAX_CHARACTERS:
            return heard
    raise Malformed("sandbox.failed", "hearing it gave no proper answer")
