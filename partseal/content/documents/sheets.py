"""The cells of an OOXML workbook, as a table. Their text is in a list that all sheets share, and numbers are bare."""

import re
from collections.abc import Iterable
from datetime import date, timedelta
from decimal import Decimal

from partseal.content import fields
from partseal.content.documents.office_xml import Element, Shown, Texts, local, table
from partseal.content.documents.visit import Piece, Visit

_NUMBER = re.compile(r"\d{1,20}(?:\.\d{1,20})?(?:[eE]\+?1?\d)?")
_DIGIT_MASK = re.compile(r"[0#]*(?:[-() .]+[0#]+){2,}|0+")
_BUILT_IN_DATES = dict.fromkeys(("14", "15", "16", "17", "22"), "yyyy-mm-dd")
_SHORTEST_COPY = 7


class Book:
    def __init__(self, shared: Texts | None, styles: Element | None) -> None:
        self._strings = [shared.shown(each)[:-1] for each in shared.root.iterfind("{*}si")] if shared else []
        self._formats: list[str] = []
        self._cells: list[Shown] = []
        if styles is not None:
            own = {each.get("numFmtId"): each.get("formatCode", "") for each in styles.iterfind("{*}numFmts/{*}numFmt")}
            codes = _BUILT_IN_DATES | own
            self._formats = [codes.get(each.get("numFmtId"), "") for each in styles.iterfind("{*}cellXfs/{*}xf")]

    def visit_cells(self, texts: Texts, visit: Visit) -> None:
        rows: list[dict[int, Shown]] = []
        beside: Shown = []
        ssn_columns: set[int] = set()
        for row in texts.root.iterfind("{*}sheetData/{*}row"):
            rows.append(cells := {})
            column = 0
            for cell in row:
                column = _column(cell.get("r")) or column + 1
                if shown := self._shown(texts, cell, beside, column in ssn_columns):
                    cells[column] = shown
                    self._cells.append(shown)
                    if len(rows) < 32 and fields.kind_of(_text(shown).strip()) == fields.SSN:
                        ssn_columns.add(column)
        columns = sorted({column for cells in rows for column in cells})
        visit.count_bytes(len(columns) * len(rows) * 8)
        visit.join(table([[cells.get(column, []) for column in columns] for cells in rows]))
        visit.join(beside)

    def remove_copies(self, members: Iterable[Texts]) -> None:
        """A chart and a pivot table keep copies of cells, away from the header that says what they are."""
        edited = (cell for cell in self._cells if any(isinstance(each, Piece) and each.edits for each in cell))
        gone = {_digits(text) for text in map(_text, edited) if re.fullmatch(r"[\d() .+-]+", text)}
        if not (gone := {each for each in gone if len(each) >= _SHORTEST_COPY}):
            return
        for texts in members:
            for element in texts.root.iter("{*}n", "{*}s", "{*}sharedItems", "{*}pt"):
                copies = [(element, f"@{key!s}", str(value)) for key, value in element.items() if key != "idx"]
                copies += [(each, "text", each.text or "") for each in element if local(each) == "v"]
                for holder, where, text in copies:
                    if _digits(text.removesuffix(".0")) in gone:
                        texts.piece(holder, where, text).edits[:] = [(0, len(text), "0")]

    def _shown(self, texts: Texts, cell: Element, beside: Shown, is_ssn: bool) -> Shown:
        shown: Shown = []
        for child in cell:
            name, text = local(child), (child.text or "").strip()
            if name == "is":
                shown = texts.shown(child)[:-1]
            elif name == "v" and text and cell.get("t") == "s":
                shown = self._strings[int(text)]
            elif name == "v" and cell.get("t", "n") == "n" and _NUMBER.fullmatch(text):
                style = int(cell.get("s", 0))
                code = self._formats[style] if style < len(self._formats) else ""
                shown = [texts.piece(child, "text", _formatted(Decimal(text), code, is_ssn), whole=True)]
            elif name == "v" and text:
                shown = [texts.piece(child, "text", child.text or "", whole=cell.get("t") != "str")]
            elif text:
                beside += (texts.piece(child, "text", child.text or ""), "\n")
        return shown


def _formatted(number: Decimal, code: str, is_ssn: bool) -> str:
    """Return a number as it is shown, where that could make it an identifier: in groups, or as a date."""
    code = re.sub(r'\[[^]]*]|\\|"', "", code.removesuffix(";@").rpartition(";")[2])
    if "yy" in code.lower() and "d" in code.lower() and number < 100_000:
        return str(date(1899, 12, 30) + timedelta(int(number)))
    if number != int(number):
        return str(number)
    digits = str(int(number))
    if _DIGIT_MASK.fullmatch(code) and code.count("0") <= len(digits) + 2 and len(digits) >= _SHORTEST_COPY:
        places = len(re.findall("[0#]", code))
        padded = iter(digits.zfill(places))
        if len(digits) <= places:
            return re.sub("[0#]", lambda _: next(padded), code)
    # A spreadsheet drops a number's leading zeros.
    return digits.zfill(9) if is_ssn and len(digits) >= _SHORTEST_COPY else digits


def _column(reference: str | None) -> int:
    column = 0
    for letter in (reference or "").rstrip("0123456789").upper():
        column = column * 26 + ord(letter) - ord("A") + 1
    return column


def _text(shown: Shown) -> str:
    return "".join(each if isinstance(each, str) else each.text for each in shown)


def _digits(text: str) -> str:
    return re.sub(r"[() .+-]", "", text).lstrip("0")
