"""The text of one XML member of an office file. A word may be split over runs, so runs are joined as they are shown."""

import re
from collections.abc import Iterator
from functools import cache
from typing import TypeAlias

from lxml import etree

from partseal.content.documents.visit import Piece, Visit

Element: TypeAlias = etree._Element
Shown = list[Piece | str]

_PARAGRAPHS = frozenset(("p", "h", "si", "is", "text"))
_CELLS = frozenset(("tc", "table-cell", "covered-table-cell"))
_ROWS = frozenset(("tr", "table-row"))
_MARKS = {"tab": "\t", "br": "\n", "cr": "\n", "line-break": "\n", "s": " ", "noBreakHyphen": "-"}
# These stand in a paragraph but are no part of its sentence, so each is read by itself.
_APART = frozenset(
    "instrText delInstrText rPh note annotation drawing pict object frame AlternateContent".split()  # noqa: SIM905
)
_DELETED, _INSERTED = frozenset(("del", "moveFrom")), frozenset(("ins", "moveTo"))
# These hold places, sizes, counts, settings and the times at which the file was written.
_NO_TEXT = frozenset(
    """
    posOffset pctWidth pctHeight colOff rowOff created modified lastPrinted date creation-date print-date
    TotalTime editing-duration generator Application AppVersion config-item-set Characters CharactersWithSpaces
    sheetData
    """.split()  # noqa: SIM905
)
# Attributes that hold what somebody typed. The others are styles, ids and measures, full of numbers that mean nothing.
_TYPED = frozenset(
    """
    descr title author initials userId displayName instr tooltip display alt string string-value prompt
    promptTitle error errorTitle text current-value displayText href formula caption userName
    """.split()  # noqa: SIM905
)
_TYPED_IN = {
    "name": "docPr cNvPr tableColumn cmAuthor author property cacheField docVar user-defined cSld bookmarkStart",
    "val": "docVar alias tag default listEntry",
    "v": "s",
    "value": "listItem text textarea user-field-decl",
}
# Formulas refer to these, and brackets are not allowed in them.
_FIXED_NAMES = frozenset(("sheet", "definedName", "table", "named-range"))
_IN_CELL = str.maketrans('\t\r\n"', "   '")
_MAX_REPEATS = 64


def local(element: Element) -> str:
    return _local(element.tag) if isinstance(element.tag, str) else ""


@cache
def _local(name: str) -> str:
    return name.rpartition("}")[2]


def attribute(element: Element, name: str) -> str | None:
    return next((str(value) for key, value in element.items() if _local(key) == name), None)


def table(rows: list[list[Shown]]) -> Shown:
    """Lay cells out as TSV, in which a column's header says what its bare numbers are."""
    width, shown = max(map(len, rows), default=0), []
    for row in filter(any, rows):
        for at in range(width):
            shown += [*map(_in_cell, row[at] if at < len(row) else ()), "\t" if at < width - 1 else "\n"]
    return ["\n", *shown]


def _in_cell(each: Piece | str) -> Piece | str:
    if isinstance(each, str):
        return each.translate(_IN_CELL)
    view = Piece(each.text.translate(_IN_CELL))
    view.edits = each.edits
    return view


class Texts:
    def __init__(self, root: Element) -> None:
        self.root = root
        self.pieces: dict[tuple[Element, str], Piece] = {}  # by the element, and `text`, `tail` or `@` and a name
        self._apart: dict[Element, None] = {}

    def piece(self, element: Element, where: str, text: str, *, whole: bool = False) -> Piece:
        if (element, where) not in self.pieces:
            self.pieces[element, where] = Piece(text, whole=whole)
        return self.pieces[element, where]

    def visit(self, visit: Visit) -> None:
        tracked = any(local(each) in _DELETED for each in self.root.iter())
        for left_out in (_DELETED, _INSERTED) if tracked else (frozenset(),):
            waiting, shown = [self.root], []
            while waiting:
                self._apart = {}
                for each in waiting:
                    shown += [*self.shown(each, left_out), "\n"]
                waiting = [*self._apart]
            visit.join(shown)
        visit.join([each for piece in self._attributes() for each in (piece, "\n")])

    def shown(self, element: Element, left_out: frozenset[str] = frozenset(), inside: bool = False) -> Shown:
        """`inside` says that the element stands in a paragraph."""
        name = local(element)
        if name in _NO_TEXT or name in left_out:
            return []
        if name in _MARKS and inside:
            is_stop = local(element.getparent()) == "tabs"
            return [] if is_stop else [_MARKS[name]]
        if name in ("tbl", "table") and (rows := [*self._rows(element, left_out)]):
            return table(rows)
        within = inside or name in _PARAGRAPHS
        # In ODF the text stands between elements. In OOXML, space there is only layout.
        spaces = within and (len(element) == 0 or "opendocument" in str(element.tag))
        shown: Shown = []
        if (text := element.text) and (spaces or text.strip()):
            shown.append(self.piece(element, "text", text))
        if name == "property" and shown == [] and (label := attribute(element, "name")):
            shown += (self.piece(element, "@name", label), ": ")
        for child in element:
            if within and (local(child) in _APART or not local(child)):
                self._apart[child] = None
            else:
                shown += self.shown(child, left_out, within)
            if (tail := child.tail) and (spaces or tail.strip()):
                shown.append(self.piece(child, "tail", tail))
        ends_line = name in _PARAGRAPHS or not inside
        return [*shown, "\n"] if shown and ends_line and shown[-1] != "\n" else shown

    def apply(self) -> bool:
        """Write the edits into the tree, and say whether there were any."""
        edited = [(*key, piece.edited()) for key, piece in self.pieces.items() if piece.edits]
        for element, where, text in edited:
            if where.startswith("@"):
                element.set(where[1:], text)
            else:
                setattr(element, where, text)
                if local(element) in ("t", "delText") and text != text.strip() and "drawingml" not in str(element.tag):
                    element.set("{http://www.w3.org/XML/1998/namespace}space", "preserve")
        for element, _, _ in edited:
            for cell in (element, *element.iterancestors()):
                _make_text(cell, element)
        return bool(edited)

    def _rows(self, element: Element, left_out: frozenset[str]) -> Iterator[list[Shown]]:
        for child in element:
            if local(child) in _ROWS:
                row = [cell for each in child for cell in self._cells(each, left_out)]
                while row and not row[-1]:
                    row.pop()
                yield row
            elif any(local(each) in _ROWS for each in child.iter()) and local(child) != "shapes":
                yield from self._rows(child, left_out)
            else:
                self._apart[child] = None

    def _cells(self, element: Element, left_out: frozenset[str]) -> list[Shown]:
        if local(element) not in _CELLS:
            # A content control may stand around a cell.
            return [cell for each in element for cell in self._cells(each, left_out)]
        shown: Shown = []
        for child in element:
            if local(child) in _APART:
                self._apart[child] = None
            else:
                shown += self.shown(child, left_out)
        shown = shown[:-1] if shown[-1:] == ["\n"] else shown
        # ODF keeps a number beside the text that shows it, which may be rounded or missing.
        digits = re.sub(r"\D", "", "".join(each.text for each in shown if isinstance(each, Piece)))
        for key, value in element.items():
            if _local(key) == "value" and re.fullmatch(r"\d{7,}(?:\.0+)?", str(value)):
                number = str(value).partition(".")[0]
                if number not in digits or any(isinstance(each, Piece) and "," in each.text for each in shown):
                    shown = [self.piece(element, f"@{key!s}", number, whole=True)]
                    self._apart.update(dict.fromkeys(element))
        spanned = next((attribute(each, "val") for each in element.iterfind("{*}tcPr/{*}gridSpan")), None)
        return [shown] + [[]] * (
            min(int(attribute(element, "number-columns-repeated") or spanned or 1), _MAX_REPEATS) - 1
        )

    def _attributes(self) -> Iterator[Piece | str]:
        for element in self.root.iter(etree.Element):
            name = local(element)
            for key, value in element.items() if name not in ("c", "row") else ():
                what, text = _local(key), str(value)
                if what == "name" and name in _FIXED_NAMES:
                    yield text
                elif (
                    what in _TYPED
                    or name in _TYPED_IN.get(what, "").split()
                    or (what == "Target" and element.get("TargetMode") == "External")
                ):
                    yield self.piece(element, f"@{key!s}", text)
        yield from (each.text or "" for each in self.root.itersiblings(preceding=True))
        yield from (each.text or "" for each in self.root.itersiblings())


def _make_text(cell: Element, edited: Element) -> None:
    """A cell that was edited is no longer a number, and its formula would bring the number back."""
    if local(cell) == "c" and local(edited) in ("v", "f"):
        formulas = cell.findall("{*}f")
        if local(edited) == "v":
            cell.set("t", "str")
        for each in formulas:
            cell.remove(each)
    elif local(cell) == "table-cell" and attribute(cell, "value-type") and not _is_note(edited):
        for key in [*cell.keys()]:
            if _local(key) == "value-type":
                cell.set(key, "string")
            elif _local(key) == "value" and cell.get(key, "").startswith("["):
                for paragraph in cell.findall("{*}p"):
                    paragraph[:], paragraph.text = [], cell.get(key)
                del cell.attrib[key]
            elif _local(key) in ("value", "date-value", "time-value", "string-value", "currency", "formula"):
                del cell.attrib[key]
    elif local(cell) == "property" and local(edited) in ("i4", "i8", "r8", "int", "filetime"):
        edited.tag = f"{str(edited.tag).rpartition('}')[0]}}}lpwstr"


def _is_note(element: Element) -> bool:
    return any(local(each) == "annotation" for each in element.iterancestors())
