from io import BytesIO

import numpy
import pydicom
import pytest
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate, generate_frames

from benchmarks.deidentify import KEY, SAMPLES, as_dicom, cleaned, identifiers, ink, left_in, samples, scan, written
from partseal.content import ocr
from partseal.model.errors import Refused
from partseal.transformers.deidentify_key import Key
from partseal.transformers.dicom import deidentify
from tests.support.sealing import refused

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
NAME = "Quillfeather"


def sample(name="CT_small"):
    return pydicom.dcmread(SAMPLES / "test_files" / f"{name}.dcm")


def item(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


@pytest.fixture
def no_text(monkeypatch):
    """For tests of headers. The benchmark tries every sample with the real reader."""
    monkeypatch.setattr(ocr, "read", lambda _: [])


def test_each_of_pydicoms_samples_is_refused_or_opens_without_its_identifiers(no_text):
    done = 0
    for path in samples():
        try:
            output = deidentify(path.read_bytes(), KEY)
        except Refused:
            continue
        old, new = pydicom.dcmread(path, force=True), pydicom.dcmread(BytesIO(output))
        assert not left_in(output, identifiers(old)), path.name
        assert new.PatientIdentityRemoved == "YES" and not any(each.is_private for each in new.iterall())
        assert "PixelData" not in old or (old.pixel_array == new.pixel_array).all(), path.name
        done += 1
    assert done >= 170


def test_a_name_goes_from_wherever_it_hides(no_text):
    old = sample()
    old.preamble = NAME.encode().ljust(128)
    old.file_meta.SourceApplicationEntityTitle = NAME
    old.PatientName, old.ManufacturerModelName = f"{NAME}^Ada", f"for_{NAME.upper()}_2"
    old.SoftwareVersions = "call 415-555-0142"
    deep = item(PatientName="Marlowe", CodeMeaning="Chest", ReferencedSOPInstanceUID=old.SOPInstanceUID)
    deep.private_block(0x11, "maker", create=True).add_new(1, "LO", "Marlowe")
    old.AnatomicRegionSequence = [item(AnatomicRegionModifierSequence=[deep])]
    old.IconImageSequence = [item(ICCProfile=b"Marlowe!")]
    old.ContentSequence = [item(ValueType="TEXT", TextValue="Fenwick", ConceptCodeSequence=[item(CodeValue="Fenwick")])]
    old.PartialViewDescription = "Fenwick"  # free text that the table does not list
    for tag, kind in ((0x60023000, "OW"), (0x50003000, "OB"), (0x00087777, "UN"), (0xFFFCFFFC, "OB")):
        old.add_new(tag, kind, b"Fenwick!")
    output = deidentify(written(old), KEY)
    assert not [each for each in (NAME, "Marlowe", "Fenwick", "555-0142") if each.lower().encode() in output.lower()]
    new = pydicom.dcmread(BytesIO(output))
    kept = new.AnatomicRegionSequence[0].AnatomicRegionModifierSequence[0]
    assert (kept.CodeMeaning, kept.ReferencedSOPInstanceUID) == ("Chest", new.SOPInstanceUID)
    assert (new.Modality, new.PixelSpacing, new.SOPClassUID) == (old.Modality, old.PixelSpacing, old.SOPClassUID)
    assert [each.CodeValue for each in new.DeidentificationMethodCodeSequence] == ["113100", "113101"]


def test_a_jpegs_comment_and_unused_high_bits_go(no_text):
    old = sample("SC_rgb_jpeg_dcmtk")
    (frame,) = generate_frames(old.PixelData)
    old.PixelData = encapsulate([frame[:2] + b"\xff\xfe\0\x0e" + NAME.encode() + frame[2:]])
    assert NAME.encode() not in deidentify(written(old), KEY)
    marked = as_dicom(numpy.full((8, 8), 0x8001, "uint16"), BitsStored=12, HighBit=11)
    assert cleaned(marked).PixelData == b"\1\0" * 64


def test_new_uids_hold_across_files_and_depend_on_the_key(no_text):
    other = sample()
    other.SOPInstanceUID = "1.2.3.4"
    first, second = cleaned(written(sample())), cleaned(written(other))
    assert first.StudyInstanceUID == second.StudyInstanceUID and first.StudyInstanceUID.is_valid
    assert first.file_meta.MediaStorageSOPInstanceUID == first.SOPInstanceUID != second.SOPInstanceUID
    assert first.StudyInstanceUID.encode() not in deidentify(written(other), Key(b"1" * 32))


@pytest.mark.parametrize(
    "attributes",
    [
        {"EncapsulatedDocument": b"%PDF-1.4"},
        {"SOPClassUID": uid.BasicVoiceAudioWaveformStorage},
        {"RecognizableVisualFeatures": "YES"},
        {"BurnedInAnnotation": "YES"},
        {"Rows": 999},
    ],
    ids=lambda each: next(iter(each)),
)
def test_what_cannot_be_cleaned_is_refused(no_text, attributes):
    old = sample()
    old.update(attributes)
    with refused("transform.cannot-clean"):
        deidentify(written(old), KEY)


def test_without_ocr_only_files_without_pixels_pass(monkeypatch):
    monkeypatch.setattr(ocr, "installed", lambda: False)
    with refused("transform.not-installed"):
        deidentify(written(sample()), KEY)
    assert cleaned(written(sample("waveform_ecg"))).PatientIdentityRemoved == "YES"


@pytest.mark.parametrize("kind", ["signed", "faint", "colour", "last-frame"])
def test_text_goes_from_the_pixels_and_the_rest_stays(kind):
    anatomy, letters = numpy.pad(scan("CT_small", 96), 32), ink("ALVAREZ 0048", (8, 6), 14, 160)
    pixels = {
        "signed": ((anatomy + letters) * 2000 - 1024).astype("int16"),
        "faint": (numpy.roll(anatomy, 32, 0) * 60000 + letters * 40).astype("uint16"),
        "colour": numpy.dstack([anatomy * 255, anatomy * 255, (anatomy + letters) * 255]).astype("uint8"),
        "last-frame": (numpy.stack([anatomy, anatomy + letters]) * 255).astype("uint8"),
    }[kind]
    after = cleaned(as_dicom(pixels, "RGB" if kind == "colour" else "MONOCHROME2")).pixel_array
    if kind == "last-frame":
        pixels, after = pixels[1], after[1]
    assert (after[:32] == pixels.min()).all() and (after[32:] == pixels[32:]).all()
