"""Copies of parts inside other values. Frameworks keep whole messages in metadata, as objects or as JSON text."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from itertools import islice

import ahocorasick
import orjson
import pybase64

from partseal.content import budget, charsets
from partseal.content.views import spellings
from partseal.content.wrapped import is_recording
from partseal.model.label import Label
from partseal.model.part import Json, Part

_WINDOW = 32  # any quotation of twice this length holds one whole window
_SHORTEST = 8  # a shorter text counts only as a whole string
_WINDOWS_OF_A_PART = 256
_MOST_PARTS = 256
_MOST_WINDOWS = 1 << 16
_MOST_FRAMES = 64
_SAMPLED = 3 * _WINDOW * _WINDOWS_OF_A_PART // 8  # bytes at the start of a file
_WORTH_AN_AUTOMATON = 8192  # characters that a search for each window by itself would go through
_MOST_LAYERS = 3  # of JSON in a string
_TYPE_KEYS = ("mediaType", "media_type", "mimeType", "mime_type")
_CONTENT_KEYS = frozenset({"text", "raw", "url", "data", "bytes", "uri", "file", "fileWithBytes", "fileWithUri"})
_MARKS = ("content_category", "security")


class Quotations:
    """Finds which of some parts a value quotes: a part that is short, whole, and of a longer one any 64 characters.

    Of a part over 8 KiB only samples are known, and of a long stream only its latest parts.
    """

    def __init__(self, *, streaming: bool = True) -> None:
        self._streaming = streaming
        self._parts: list[tuple[Part, Label]] = []  # not yet indexed
        self._run: tuple[Hashable, str] = None, ""  # the latest run, and the end of its text
        self._windows: dict[str, set[Label]] = {}
        self._automaton: ahocorasick.Automaton | None = None
        # Indexing each frame of live sound or video would cost more than all else that is done with it.
        self._frames: deque[tuple[bytes, Label]] = deque(maxlen=_MOST_FRAMES)

    def add(self, part: Part, label: Label, run: Hashable = None) -> None:
        """Know this part from now on. A short chunk of a `run` is known together with those before it."""
        is_frame = run is not None and part.kind == "raw" and is_recording(part.media_type or "")
        if is_frame and len(part.content) >= 2 * _WINDOW:
            self._frames.append((part.content[:_SAMPLED], label))
            return
        self._parts.append((part, label))
        if run is not None and part.kind == "text" and len(part.content) < _WINDOW:
            joined = (self._run[1] if self._run[0] == run else "") + part.content
            self._parts.append((Part("text", joined), label))
            self._run = run, joined if len(joined) < _WINDOW else ""
        if not self._streaming:
            return
        if part.kind != "text" or len(part.content) > _WINDOW * _WINDOWS_OF_A_PART or len(self._parts) > _MOST_PARTS:
            # So that a stream's parts are not kept.
            self._index()

    def labels_in(self, value: Json) -> list[Label]:
        self._index()
        if not (self._windows or self._frames):
            return []
        texts = [each for each in _values(value) if isinstance(each, str)]
        wholes = [value, *filter(None, map(_parsed, texts))]
        # A log line or a Python repr quotes a text with its line breaks and accents escaped.
        texts = [spelling.text for text in texts for spelling in spellings(text)]
        texts += (canonical_json(each).decode() for each in wholes)
        whole = "\0".join(["", *texts, ""]).replace("\\", "")
        labels = {label for window in self._windows_in(whole) for label in self._windows[window]}
        if max(map(len, texts)) >= _WINDOW:
            for data, label in self._frames:
                if label not in labels and any(window in whole for window in _windows(Part("raw", data))):
                    labels.add(label)
        return sorted(labels, key=repr)

    def _windows_in(self, text: str) -> Iterable[str]:
        if len(self._windows) * (len(text) + _WINDOW) < _WORTH_AN_AUTOMATON:
            return filter(text.__contains__, self._windows)
        if self._automaton is None:
            self._automaton = ahocorasick.Automaton()
            for window in self._windows:
                self._automaton.add_word(window, window)
            self._automaton.make_automaton()
        return {window for _, window in self._automaton.iter(text)}

    def _index(self) -> None:
        parts, self._parts = self._parts, []
        for part, label in parts:
            for window in islice(_windows(part), 2 * _WINDOWS_OF_A_PART):
                if window not in self._windows:
                    self._automaton = None
                self._windows.setdefault(window, set()).add(label)
            if (excess := len(self._windows) - _MOST_WINDOWS) > 0:
                for oldest in [*islice(self._windows, excess)]:
                    del self._windows[oldest]


def described_parts(value: Json) -> Iterator[Part]:
    """Yield, without content, each distinct part that an object inside `value` describes by a type or a label."""
    seen = set()
    for each in _values(value):
        if isinstance(each, dict) and (not _CONTENT_KEYS.isdisjoint(each) or "parts" in each):
            stated = next((each[key] for key in _TYPE_KEYS if isinstance(each.get(key), str)), None)
            metadata = each["metadata"] if isinstance(each.get("metadata"), dict) else {}
            marks = {key: metadata[key] for key in _MARKS if key in metadata}
            if (stated or marks) and (key := (stated, orjson.dumps(marks))) not in seen:
                seen.add(key)
                yield Part("text", "", stated, None, marks)


def canonical_json(value: Json) -> bytes:
    """Return one spelling of a value, the same after an SDK has reordered its keys and widened its integers."""
    return orjson.dumps(_widened(value), option=orjson.OPT_SORT_KEYS)


def _widened(value: Json) -> Json:
    kind = type(value)
    if kind is dict:
        return {key: each if type(each) is str else _widened(each) for key, each in value.items()}
    if kind is list:
        return [each if type(each) is str else _widened(each) for each in value]
    return float(value) if kind is int else value


def _values(value: Json) -> Iterator[Json]:
    """Yield a value and all that is in it, the JSON in its strings included."""
    stack = [(value, 0)]
    while stack:
        value, layers = stack.pop()
        yield value
        if isinstance(value, dict | list):
            stack += ((each, layers) for each in (value.values() if isinstance(value, dict) else value))
        elif isinstance(value, str) and layers < _MOST_LAYERS and (inner := _parsed(value)):
            stack.append((inner, layers + 1))


def _parsed(text: str) -> Json:
    """Return the object or list that a text spells in JSON, if it does."""
    if text[:64].lstrip()[:1] in ("{", "["):
        budget.check_json(text)
        with suppress(ValueError):
            return orjson.loads(text)
    return None


def _windows(part: Part) -> Iterator[str]:
    if part.kind == "data":
        texts = [each for each in _values(part.content) if isinstance(each, str) and len(each) >= _SHORTEST]
        texts.insert(0, canonical_json(part.content).decode())
    elif part.kind == "raw":
        start = part.content[:_SAMPLED]
        texts = [charsets.read(start, part.media_type).text or "", pybase64.b64encode_as_string(start[-768:])]
    else:
        texts = [part.content]
    # Backslashes count on neither side, since a quotation puts them before quotation marks.
    for text in filter(str.strip, (each.replace("\\", "") for each in texts)):
        if len(text) < _SHORTEST:
            yield f"\0{text}\0"
        elif len(text) < 2 * _WINDOW:
            yield text
        else:
            step = max(_WINDOW, len(text) // _WINDOWS_OF_A_PART)
            yield from (text[start : start + _WINDOW] for start in range(0, len(text) - _WINDOW + 1, step))
