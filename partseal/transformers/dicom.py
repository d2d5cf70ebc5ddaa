"""DICOM's basic confidentiality profile (PS3.15, table E.1-1), with its option to clean pixel data.

A new data set is built from what may stay, so nothing else of the old file survives: not its preamble, its file meta
information or its padding. Where the table gives a choice, the attribute stays with an empty or a dummy value, which
keeps any kind of object valid.

The table is that of edition 2026c, from Kitware's dicom-anonymizer. Private and unknown tags, overlays, curves, free
text and a structured report's content go too. Refused: pixels that do not decode, encapsulated documents, sound,
DICOMDIRs, a file that states RecognizableVisualFeatures, and one that states BurnedInAnnotation where no text is found.
"""

import re
import warnings
from collections.abc import Iterator
from io import BytesIO
from typing import Any

import numpy
import pydicom
from dicomanonymizer.dicom_anonymization_databases import dicomfields_2026c as table
from pydicom import DataElement, Dataset, FileMetaDataset, uid
from pydicom.datadict import dictionary_has_tag
from pydicom.sr.codedict import codes
from pydicom.tag import Tag

from partseal.content.rules import ContentRules, FilterRule
from partseal.model.errors import Denied, Malformed, Refused
from partseal.transformers import dicom_pixels
from partseal.transformers.deidentify_key import Key

_ACTIONS = {
    Tag(*tag): action
    for action, tags in {
        "remove": table.X_TAGS,
        "empty": table.Z_TAGS + table.X_Z_TAGS,
        "dummy": table.D_TAGS + table.Z_D_TAGS + table.X_D_TAGS + table.X_Z_D_TAGS,
        "uid": table.U_TAGS + table.X_Z_U_STAR_TAGS,
    }.items()
    for tag in tags
    if len(tag) == 2  # The others are ranges, of curves and overlays.
}
_DUMMIES = {"DA": "19000101", "DT": "19000101000000", "TM": "000000", "AS": "000Y", "UR": "urn:removed"}
_DUMMIES |= dict.fromkeys(("AE", "CS", "LO", "LT", "SH", "ST", "UC", "UT"), "REMOVED") | {"PN": "REMOVED^"}
_PERSONAL = {"AE", "AS", "DA", "DT", "LT", "PN", "ST", "TM", "UR", "UT"}  # names, dates, addresses and free text
_WORD_SIZES = {"OB": 1, "UN": 1, "OW": 2, "OF": 4, "OL": 4, "OD": 8, "OV": 8}
_NAMES_A_KIND = re.compile(r".*(SOPClass(es\w*|UID\w*)|TransferSyntaxUID\w*|CodingSchemeUID)")
_IDENTIFIES = re.compile(r"(Other)?PatientIDs?|AccessionNumber|PatientBirthDate|StudyDate|InstitutionName")
# These describe the old file's coding, or an earlier attempt at this.
_OUTDATED = re.compile(r"SpecificCharacterSet|ExtendedOffsetTable.*|Deidentification.*|EncryptedAttributesSequence")
_DETECTORS = ContentRules({"": FilterRule(detectors=("email", "phone", "us-ssn"))})


def deidentify(data: bytes, key: Key) -> bytes:
    """Return a new file, or raise a Refused that quotes nothing of this one."""
    try:
        # pydicom's warnings quote values.
        with warnings.catch_warnings(action="ignore"), pydicom.config.disable_value_validation():
            return _deidentify(pydicom.dcmread(BytesIO(data), force=True), key)
    except (Refused, MemoryError):
        raise
    except Exception:  # pydicom raises many kinds, and their texts can quote the file.
        raise Malformed("transform.input", "this is not a whole, well-formed DICOM file") from None


def _deidentify(old: Dataset, key: Key) -> bytes:
    _check_kind(old)
    implicit, little = old.original_encoding
    if not old.file_meta.get("TransferSyntaxUID"):
        explicit = uid.ExplicitVRLittleEndian if little else uid.ExplicitVRBigEndian
        old.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    profile = _Profile(key, old)
    new = profile.applied(old)
    methods = [codes.DCM.BasicApplicationConfidentialityProfile]
    if any(each in old for each in dicom_pixels.KEYWORDS):
        dicom_pixels.copy_without_text(old, new)
        methods.append(codes.DCM.CleanPixelDataOption)
    new.SpecificCharacterSet = "ISO_IR 192"
    # With one dummy for all, an archive would file every study under one patient.
    new.PatientID = key.uuid(f"patient of {old.get('StudyInstanceUID')}").hex.upper()
    new.PatientIdentityRemoved = "YES"
    new.LongitudinalTemporalInformationModified = "REMOVED"
    new.DeidentificationMethod = [each.meaning for each in methods]
    new.DeidentificationMethodCodeSequence = [_coded(each) for each in methods]
    new.file_meta = FileMetaDataset()
    new.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    if not new.get("SOPClassUID"):
        new.SOPClassUID = old.file_meta.get("MediaStorageSOPClassUID") or uid.RawDataStorage
    if not new.get("SOPInstanceUID"):
        new.SOPInstanceUID = uid.generate_uid(None)
    out = BytesIO()
    pydicom.dcmwrite(out, new, enforce_file_format=True)
    return out.getvalue()


def _check_kind(dataset: Dataset) -> None:
    """Refuse what is little else than something that cannot be cleaned."""
    causes = {
        "it wraps a document, such as a PDF": "EncapsulatedDocument" in dataset,
        "it is a DICOMDIR, which only lists other files": "DirectoryRecordSequence" in dataset,
        "it is a recording of sound": "Audio" in getattr(dataset.get("SOPClassUID"), "name", ""),
        "its header says that the patient can be recognised in it": dataset.get("RecognizableVisualFeatures") == "YES",
    }
    for cause in filter(causes.get, causes):
        raise Denied("transform.cannot-clean", f"this file cannot be de-identified: {cause}")


def _identifiers(dataset: Dataset) -> Iterator[str]:
    """Yield patterns for the file's own names and numbers, which machines and staff also copy into other attributes."""
    for element in dataset.elements():
        if element.tag.is_private or not dictionary_has_tag(element.tag):
            continue
        element = dataset[element.tag]
        for value in _values(element):
            if element.VR == "SQ":
                yield from _identifiers(value)
            elif element.VR == "PN":
                for name in re.findall(r"[^\W\d_]{2,}", str(value)):
                    # Scripts without case do not put spaces between words.
                    yield re.escape(name) if name.upper() == name.lower() else rf"(?<![^\W\d_]){name}(?![^\W\d_])"
            elif _IDENTIFIES.fullmatch(element.keyword) and len(text := str(value).strip()) > 3:
                yield re.escape(text)


class _Profile:
    def __init__(self, key: Key, file: Dataset) -> None:
        self._key, self._little_endian = key, file.original_encoding[1]
        self._identifier = re.compile("|".join({*_identifiers(file)}) or "(?!)", re.IGNORECASE)
        self._descriptions = [file.get("StudyDescription"), file.get("SeriesDescription")]

    def applied(self, old: Dataset, *, dummy: bool = False) -> Dataset:
        """With `dummy`, the data set is an item of a dummy sequence, and keeps only its shape."""
        new = Dataset()
        for tag in old.keys():  # noqa: SIM118 (iterating a data set parses even the private elements)
            # Groups 50xx and 60xx are curves and overlays, and groups below 8 are about a transfer or a medium.
            if tag.group < 8 or tag.group >> 8 in (0x50, 0x60) or tag.is_private or not dictionary_has_tag(tag):
                continue
            if (action := _ACTIONS.get(tag)) == "remove":
                continue
            element = old[tag]
            if element.VR == "UN" or element.keyword in dicom_pixels.KEYWORDS or _OUTDATED.fullmatch(element.keyword):
                continue
            if dummy and action != "empty" and element.VR != "CS":
                action = "dummy"
            value = None if action == "empty" or element.is_empty else self._value(element, action)
            new.add_new(tag, element.VR, value)
        return new

    def _value(self, element: DataElement, action: str | None) -> Any:
        kind, values = element.VR, _values(element)
        if kind == "SQ":
            if action == "dummy":
                return [self.applied(values[0], dummy=True)]
            return [self.applied(each) for each in values]
        if kind == "UI":
            return values if _NAMES_A_KIND.fullmatch(element.keyword) else [self._uid(each) for each in values]
        if action or kind in _PERSONAL or (kind in _DUMMIES and self._identifies(element)):
            return bytes(8) if kind in _WORD_SIZES else [_DUMMIES.get(kind, 0)] * len(values)
        if kind in _WORD_SIZES and not self._little_endian:
            return numpy.frombuffer(element.value, f"u{_WORD_SIZES[kind]}").byteswap().tobytes()
        return element.value

    def _identifies(self, element: DataElement) -> bool:
        # A patient called Ct or Color must not cost the file its meaning.
        if element.VR == "CS" and (element.tag.group == 0x28 or element.keyword == "Modality"):
            return False
        if element.VR == "LO" and element.keyword != "CodeMeaning" and element.value in self._descriptions:
            return True
        text = " \\ ".join(map(str, _values(element)))
        return bool(self._identifier.search(text)) or _DETECTORS.scrub(text, ("",)).value != text

    def _uid(self, old: str) -> str:
        """The standard's own UIDs stay. Any other may hold a date or a serial number, whatever its attribute."""
        return old if not old or uid.UID(old).type else self._key.uid(old)


def _values(element: DataElement) -> list[Any]:
    return [] if element.is_empty else [*element.value] if element.VR == "SQ" or element.VM > 1 else [element.value]


def _coded(code: Any) -> Dataset:
    item = Dataset()
    item.CodeValue, item.CodingSchemeDesignator, item.CodeMeaning = code.value, code.scheme_designator, code.meaning
    return item
