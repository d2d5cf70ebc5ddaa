"""About how much memory it takes to judge a body, found from its bytes before it is parsed."""

from collections.abc import Sequence

from partseal.content.sniffing import is_textual
from partseal.core.stages import LabelledItem
from partseal.model.json_size import MAX_VALUES

COPIES = 3  # a body is in hand as it came, as it was parsed, and as it goes on

_PER_VALUE = 160  # a parsed JSON value, and its copy in a digest or a filter
_USUAL_VALUE = 8  # bytes
_NOT_A_FOUR_BYTE_START = bytes(range(0xF0))
_STARTS = b"{[deir:"  # of JSON, or of an event that holds it


class Scale:
    """Weighs one body or event, piece by piece."""

    def __init__(self) -> None:
        self.size = self._values = 0
        self._width = 1
        self._is_json: bool | None = None
        self._in_string = False
        self._escape = b""  # a backslash that ended the piece before

    @property
    def weight(self) -> int:
        return (COPIES - 2 + 2 * self._width) * self.size + _PER_VALUE * min(self._values, MAX_VALUES)

    def add(self, piece: bytes) -> "Scale":
        self.size += len(piece)
        if self._is_json is None and (start := piece.lstrip(b" \t\r\n\xef\xbb\xbf")[:1]):
            self._is_json = start in _STARTS
        if self._is_json:
            piece = self._escape + piece
            self._width = max(self._width, _width(piece))
            self._count_values(piece)
        return self

    def _count_values(self, piece: bytes) -> None:
        """Commas in a string are prose. Brackets count there too, since JSON in a text is parsed as well."""
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" if piece.endswith(b"\\") else b""
        between = piece.split(b'"') if b'"' in piece else [piece]
        self._values += b"".join(between[self._in_string :: 2]).count(b",")
        self._values += sum(piece.count(mark) for mark in (b"[", b"{") if mark in piece)
        self._in_string ^= len(between) % 2 == 0


def weight_of_sealed(items: Sequence[LabelledItem]) -> int:
    """Return what a packet's parts may swell by once they are opened. Until then only their types are known."""
    text = sum(item.size for item in items if any(map(is_textual, item.facts.types)))
    data = sum(item.size for item in items if "application/json" in item.facts.types)
    return 2 * text + _PER_VALUE * min(data // _USUAL_VALUE, MAX_VALUES)


def _width(text: bytes) -> int:
    """One character beyond Latin-1 doubles all of its string in Python, and one emoji makes it four times as large."""
    escapes = b"\\" in text and b"\\u" in text
    if text.isascii() and not escapes:
        return 1
    return 4 if text.translate(None, _NOT_A_FOUR_BYTE_START) or (escapes and b"\\ud8" in text.lower()) else 2
