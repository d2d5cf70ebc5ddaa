"""XMP, and HTML: that is read both as its source and as it is shown, since a tag may stand inside a number."""

import re

from partseal.content.documents.visit import Piece, Visit

_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*(?:<\?xml[^>]*>\s*)?<(?:!doctype html|html)", re.IGNORECASE)
_TAG = re.compile(r"(</?[A-Za-z][^<>]*>)")
_NAME = re.compile(r"</?([A-Za-z][\w:]*)")
_INLINE = frozenset(
    "a abbr b big code em font i mark o:p s small span strong sub sup tt u wbr".split()  # noqa: SIM905
)
# What a camera or an editor writes by itself. A long number can pass for a card's, and a namespace for a web address.
_XMP_IDS = re.compile(
    r"""xmlns:\w+=["'][^"']*|(?:TimestampUs|Offset|Length|Padding|[iI]nstanceID|[dD]ocumentID|xmp:\w+Date)"""
    r"""(?:=["']|>)[\w.:+-]+"""
)
_SPACES = str.maketrans("\t\r\n", "   ")


def without_xmp_ids(text: str) -> str:
    return _XMP_IDS.sub("", text)


def is_html(data: bytes, stated: str) -> bool:
    return stated.startswith("text/html") or _START.match(data) is not None


def visit_html(data: bytes, visit: Visit, stated: str = "") -> bytes:
    return visit.plain(data, stated, lambda source: edit_html(source, visit))


def edit_html(source: str, visit: Visit) -> str:
    parts = _TAG.split(source)
    pieces = [Piece(each.translate(_SPACES)) for each in parts]
    shown: list[Piece | str] = []
    in_cell = False
    for at, piece in enumerate(pieces):
        if at % 2 == 0:
            shown += [piece] if in_cell or piece.text.strip() or shown[-1:] not in (["\t"], ["\n"]) else []
            continue
        name, closes = _NAME.findall(piece.text)[0].lower(), piece.text.startswith("</")
        if name in ("td", "th"):
            in_cell = not closes
            shown += ["\t"] if closes else []
        elif name not in _INLINE:
            shown.append(" " if in_cell and name != "tr" else "\n")
    visit.join(shown)
    for piece, text in zip(pieces, parts, strict=True):
        piece.text = text
    visit.join(pieces)
    return "".join(piece.edited() for piece in pieces)
