"""DICOM's headers: nested and private elements, and documents inside them. The pixels are not read."""

import warnings
from collections.abc import Iterator
from io import BytesIO

import pydicom
from pydicom.dataelem import DataElement, RawDataElement
from pydicom.dataset import Dataset
from pydicom.valuerep import MAX_VALUE_LEN

from partseal.content import fields
from partseal.content.documents.visit import Piece, Visit
from partseal.content.matching import REDACTED

_TEXT = frozenset(["AE", "CS", "LO", "LT", "PN", "SH", "ST", "UC", "UR", "UT"])
_TIMES = frozenset(["AS", "DA", "DT", "TM"])
_UNDEFINED_LENGTH = 0xFFFFFFFF
_BULK = ("PixelData", "FloatPixelData", "DoubleFloatPixelData", "WaveformData", "OverlayData", "ICCProfile")
# What a person would write before such a value, since detectors go by that.
_LABELS = {"PatientID": "MRN", "OtherPatientIDs": "MRN", "AccessionNumber": "Accession", "PatientBirthDate": "DOB"}


def visit_file(data: bytes, visit: Visit) -> bytes:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scan = pydicom.dcmread(BytesIO(data), force=True)
        visit.binary(scan.preamble or b"")
        if str(scan.get("BurnedInAnnotation", "")).upper() == "YES":
            visit.gap("pixels", "it is DICOM with text burned into its pixels, which `transformer deidentify` removes")
        changed = [_element(*each, visit) for each in (*_elements(scan.file_meta), *_elements(scan))]
        if not any(changed):
            return data
        scan.save_as(out := BytesIO())
    return out.getvalue()


def _elements(parent: Dataset) -> Iterator[tuple[Dataset, DataElement]]:
    for raw in parent.elements():
        # pydicom reads a value that the file's end cuts short as if it were whole.
        if isinstance(raw, RawDataElement) and len(raw.value or b"") < raw.length < _UNDEFINED_LENGTH:
            raise EOFError
        element = parent[raw.tag]
        if element.VR == "SQ":
            for item in element.value:
                yield from _elements(item)
        elif not element.is_empty and element.keyword not in _BULK:
            yield parent, element


def _element(parent: Dataset, element: DataElement, visit: Visit) -> bool:
    if isinstance(element.value, bytes):
        content = element.value.removesuffix(b"\0")
        # A document may end with a zero of its own.
        content = element.value if element.keyword == "EncapsulatedDocument" else content
        if element.VR not in ("OB", "UN") or (edited := visit.file(content)) == content:
            return False
        element.value = edited + b"\0" * (len(edited) % 2)
        if element.keyword == "EncapsulatedDocument" and "EncapsulatedDocumentLength" in parent:
            parent.EncapsulatedDocumentLength = len(edited)
        return True
    if element.VR not in _TEXT | _TIMES and not (element.is_private and element.VR in ("IS", "DS")):
        return False
    values = [str(each) for each in (element.value if element.VM > 1 else [element.value])]
    label = _label(parent, element)
    new = [_value(each, label, element.VR, visit) for each in values]
    if new != values:
        element.value = new if len(new) > 1 else new[0]
    return new != values


def _label(parent: Dataset, element: DataElement) -> str:
    issuer = str(parent.get("IssuerOfPatientID", "")) if element.keyword == "PatientID" else ""
    label = fields.kind_of(issuer) or fields.kind_of(element.name) or _LABELS.get(element.keyword)
    return f"{label}: " if label else "Name: " if element.VR == "PN" else ""


def _value(text: str, label: str, kind: str, visit: Visit) -> str:
    views = [Piece(text)]
    if kind == "PN":
        family, _, given = text.partition("^")
        views.append(Piece(f"{given.replace('^', ' ').strip()} {family}".strip(), whole=True))
    elif kind == "DA" and len(text) == 8:
        views.append(Piece(f"{text[:4]}-{text[4:6]}-{text[6:]}", whole=True))
    for each in views:
        visit.join([label, each])
    edited = next((each.edited() for each in reversed(views) if each.edits), text)
    if edited == text:
        return text
    if kind not in _TEXT - {"CS", "UR"}:
        return ""  # A marker is no date, number, code or address.
    return edited if len(edited) <= MAX_VALUE_LEN.get(kind, len(edited)) else REDACTED
