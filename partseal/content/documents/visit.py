"""One pass over a file and the files inside it. It gathers their texts, and makes the edits that it was given.

Each format has one function, `(data, visit) -> data`, that serves for both reading and editing. A format that cannot
be edited returns its bytes as they were, and reading the result again shows that the match is still there.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate

from partseal.content import charsets, embedded
from partseal.content.documents.limits import (
    MAX_BYTES,
    MAX_DEPTH,
    MAX_FILES,
    MAX_PICTURES,
    MAX_TEXT,
    Reason,
)
from partseal.content.matching import REDACTED
from partseal.content.sniffing import sniff
from partseal.content.wrapped import is_recording
from partseal.model.errors import MissingExtra, TooLarge

_SURROGATE = re.compile("[\ud800-\udfff]")  # a byte that did not decode

NOT_HEARD = "it holds a recording, whose speech is heard only in a part of its own"

Edit = tuple[int, int, str]  # a span, and what takes its place
Reader = Callable[[bytes, "Visit"], bytes]


class Unread(Exception):
    """A file cannot be read to its end. The text never quotes the file."""

    def __init__(self, reason: Reason, cause: str) -> None:
        self.reason, self.cause = reason, cause


class Piece:
    """A string of a file, such as one run of a paragraph. If it is `whole`, any match replaces all of it."""

    __slots__ = ("edits", "text", "whole")

    def __init__(self, text: str, *, whole: bool = False) -> None:
        self.text, self.whole = text, whole
        self.edits: list[Edit] = []

    def edited(self) -> str:
        if self.whole and self.edits:
            return max(new for _, _, new in self.edits) or REDACTED
        kept: list[str] = []
        done = 0
        for start, end, new in sorted(self.edits):
            if start >= done:
                kept += (self.text[done:start], new)
            done = max(done, end)
        return "".join((*kept, self.text[done:]))


class Visit:
    """`choose` gives a file's reader. `edits` are by the text that they are for. `extras` are those that it may use."""

    def __init__(
        self,
        choose: Callable[[bytes, str], Sequence[Reader]],
        edits: Mapping[str, Sequence[Edit]],
        extras: Iterable[str],
    ) -> None:
        self._choose, self._edits, self.extras = choose, edits, frozenset(extras)
        self.texts: dict[str, None] = {}
        self.gaps: dict[Reason, str] = {}
        self._depth = self._files = self._bytes = self._characters = self._pictures = 0

    def file(self, data: bytes, stated: str = "") -> bytes:
        """Visit a file of any type, and return it edited. What is no known format is text, or else holds some."""
        self.count_file()
        if not (readers := self._choose(data, stated)):
            if any(map(is_recording, sniff(data))):
                self.gap("speech", NOT_HEARD)
            return self.plain(data, stated)
        for reader in readers:
            edited = self._read(reader, data)
        # An edit for one format would break a file that is two.
        return edited if len(readers) == 1 else data

    def plain(self, data: bytes, stated: str = "", edit: Callable[[str], str] | None = None) -> bytes:
        reading = charsets.read(data, stated)
        if reading.text is not None and (text := (edit or self.text)(reading.text)) != reading.text:
            data = reading.encode(text)
        if reading.text is None and not reading.plain:
            self.binary(data)
        else:
            for encoding in reading.others:
                self.text(data.decode(encoding, "replace"))
        return data

    def binary(self, data: bytes) -> None:
        self.text(charsets.legible(data))

    def text(self, text: str) -> str:
        self.join([piece := Piece(text)])
        return piece.edited()

    def join(self, pieces: Sequence[Piece | str]) -> None:
        """Visit the text that these make together. A plain string only stands between pieces, and is never edited."""
        texts = [each if isinstance(each, str) else each.text for each in pieces]
        text = _SURROGATE.sub("\ufffd", "".join(texts))
        if not text.strip():
            return
        if text not in self.texts:
            self._characters += len(text)
            if self._characters > MAX_TEXT:
                raise Unread("too-large", f"it holds more than {MAX_TEXT:,} characters")
            self.texts[text] = None
        edits = [*self._edits.get(text, ())]
        for file in embedded.files(text):
            if (data := self.file(file.data)) != file.data and file.editable:
                edits.append((file.start, file.end, embedded.encoded_like(data, text[file.start : file.end])))
        starts = [0, *accumulate(map(len, texts))] if edits else []
        for start, end, new in edits:
            for at in range(bisect_right(starts, start) - 1, bisect_right(starts, end - 1)):
                if isinstance(piece := pieces[at], Piece) and piece.text:
                    piece.edits.append((max(0, start - starts[at]), min(end - starts[at], len(piece.text)), new))
                    new = ""

    def gap(self, reason: Reason, cause: str) -> None:
        self.gaps.setdefault(reason, cause)

    def need(self, reader: str, what: str) -> None:
        """DICOM needs only pydicom, and a recording only PyAV, which other extras bring too."""
        if reader not in self.extras:
            raise Unread("unsupported", str(MissingExtra(f"reading {what}", "documents")))

    def may_read_pixels(self) -> bool:
        """Say whether to read the text in one more picture, and note the gap if not."""
        self._pictures += 1
        if "ocr" not in self.extras:
            self.gap("pixels", str(MissingExtra("reading text in pictures and scans", "ocr")))
        elif self._pictures > MAX_PICTURES:
            self.gap("pixels", f"it holds more than {MAX_PICTURES} pictures or scanned pages")
        return "ocr" in self.extras and self._pictures <= MAX_PICTURES

    @property
    def room(self) -> int:
        """How many more bytes may be unpacked."""
        return max(0, MAX_BYTES - self._bytes)

    def count_bytes(self, size: int) -> None:
        self._bytes += size
        if self._bytes > MAX_BYTES:
            raise Unread("too-large", f"it unpacks to more than {MAX_BYTES >> 20} MiB")

    def count_file(self) -> None:
        self._files += 1
        if self._files > MAX_FILES:
            raise Unread("too-large", f"it holds more than {MAX_FILES:,} files")

    def _read(self, reader: Reader, data: bytes) -> bytes:
        """One file's failure ends only its own reading, since a policy may allow that and still filter the rest."""
        self._depth += 1
        try:
            if self._depth > MAX_DEPTH:
                raise Unread("too-large", f"its files nest more than {MAX_DEPTH} deep")
            return reader(data, self)
        except Unread as unread:
            self.gap(unread.reason, unread.cause)
        except (MemoryError, RecursionError, TooLarge):
            self.gap("too-large", "it is too large or too deeply nested to read")
        except Exception:  # Parsers raise many kinds, and their texts can quote the file.
            self.gap("damaged", "it is damaged or cut short, or holds a file that is")
            if len(data) + self._characters < MAX_TEXT:
                self.texts[charsets.legible(data)] = None
        finally:
            self._depth -= 1
        return data
