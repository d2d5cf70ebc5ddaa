import base64
import bz2
import email
import email.policy
import gzip
import json
import lzma
import resource
import subprocess
import sys
import tarfile
import zipfile
import zlib
from io import BytesIO

import docx as python_docx
import openpyxl
import pptx as python_pptx
import pydicom
import pypdf
import pytest
import xlsxwriter
from odf import opendocument, teletype
from PIL import Image, PngImagePlugin
from reportlab.lib.utils import ImageReader

from partseal import sandbox
from partseal.content.documents import limits, reading
from partseal.content.rules import ContentRules, FilterRule, Scope
from partseal.content.sniffing import sniff
from partseal.model.errors import Denied
from partseal.model.part import Part
from tests.support.documents import (
    BARE,
    SSN,
    dicom,
    docx,
    lettered,
    locked_zip,
    mail,
    ods,
    odt,
    pdf,
    pptx,
    saved,
    tarred,
    unzipped,
    xlsx,
    zipped,
)
from tests.support.media import encoded, photo, recording

OFFICE = "application/vnd.openxmlformats-officedocument."
FILTER = FilterRule(("project nightingale",), (), ("us-ssn", "email", "phone", "credit-card"))
RULES = ContentRules({"f": FILTER})
ICON = Image.new("RGB", (16, 16))


def filtered(content, stated=None, rules=RULES):
    kind = {bytes: "raw", str: "text"}.get(type(content), "data")
    return rules.filter(Part(kind, content, stated), ("f",))


def redacted(content, stated=None):
    part, blocked, redactions = filtered(content, stated)
    assert (blocked, redactions > 0) == (False, True)
    assert filtered(part.content, stated)[1:] == (False, 0)
    return part.content


def allowing(*reasons, media=("*/*",)):
    return ContentRules({"f": FILTER}, scopes={"f": Scope(media, reasons)})


def b64(data):
    return base64.b64encode(data).decode()


def nested(depth, content=SSN):
    return zipped({"a": nested(depth - 1, content)}) if depth else content


@pytest.fixture
def without(monkeypatch):
    def remove(*extras):
        left = [each for each in reading.installed() if each not in extras]
        monkeypatch.setattr(reading, "installed", lambda: left)

    return remove


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        pytest.param(lambda: saved(docx("x")), f"{OFFICE}wordprocessingml.document", id="docx"),
        pytest.param(lambda: saved(xlsx([1])), f"{OFFICE}spreadsheetml.sheet", id="xlsx"),
        pytest.param(lambda: saved(pptx("x")), f"{OFFICE}presentationml.presentation", id="pptx"),
        pytest.param(lambda: saved(odt("x")), "application/vnd.oasis.opendocument.text", id="odt"),
        pytest.param(lambda: saved(ods([1])), "application/vnd.oasis.opendocument.spreadsheet", id="ods"),
        pytest.param(lambda: zipped({"a.docx": saved(docx("x"))}, zipfile.ZIP_STORED), "application/zip", id="zip"),
        pytest.param(lambda: recording("asf", audio="libmp3lame"), "audio/x-ms-wma", id="wma"),
        pytest.param(lambda: recording("asf", audio="libmp3lame", video="wmv2"), "video/x-ms-asf", id="wmv"),
    ],
)
def test_a_file_has_its_own_type_and_passes_unchanged_if_it_is_clean(monkeypatch, make, expected):
    monkeypatch.setattr("partseal.content.listening._hear", lambda *_: [])  # The recordings are tones.
    part = Part("raw", make())
    assert RULES.facts(part).types == (expected,)
    assert RULES.filter(part, ("f",)) == (part, False, 0)


def test_an_office_file_may_state_a_variant_of_its_kind_but_no_other_kind():
    data, macros = saved(xlsx([1])), "application/vnd.ms-excel.sheet.macroenabled.12"
    assert sniff(data, macros) == (macros,)
    assert sniff(data, f"{OFFICE}wordprocessingml.document") == (f"{OFFICE}spreadsheetml.sheet",)


def test_a_motion_photo_is_both_and_is_never_edited(without):
    without("ocr")
    video = recording("mp4", video="libx264") + b"\0\0\0\x20freeada@example.org wrote it"
    part = Part("raw", encoded(photo(), "JPEG") + video, "image/jpeg")
    assert RULES.facts(part).types == ("image/jpeg", "video/mp4")
    assert allowing("pixels").filter(part, ("f",)) == (part, False, 0)


def test_a_file_that_states_it_is_text_is_not_edited_as_text():
    data = b"%PDF-1.4\n1 0 obj\n(ada@example.org)\n"
    part, blocked, _ = filtered(data, "text/plain", allowing("damaged"))
    assert (part.content, blocked) == (data, True)


def test_word_text_is_redacted_across_runs_and_beside_the_body():
    document = docx("Her number is 536-", "90", "-4399, she said.")
    document.sections[0].header.paragraphs[0].text = "Project Nightingale"
    document.add_comment(document.paragraphs[0].runs[0], "Ask ada@example.org", author="ada@example.org")
    document.core_properties.subject = SSN
    rows = document.add_table(3, 2).rows
    for row, texts in zip(rows, [("id", "SSN"), ("123456780", BARE), ("7", "536904398")], strict=True):
        row.cells[0].text, row.cells[1].text = texts
    data = redacted(saved(document))
    after = python_docx.Document(BytesIO(data))
    assert after.paragraphs[0].text == "Her number is [REDACTED], she said."
    assert after.sections[0].header.paragraphs[0].text == after.core_properties.subject == "[REDACTED]"
    assert [(each.text, each.author) for each in after.comments] == [("Ask [REDACTED]", "[REDACTED]")]
    cells = [[cell.text for cell in row.cells] for row in after.tables[0].rows]
    assert cells == [["id", "SSN"], ["123456780", "[REDACTED]"], ["7", "[REDACTED]"]]
    assert Image.open(BytesIO(unzipped(data)["docProps/thumbnail.jpeg"])).size == (1, 1)


def test_a_tracked_change_is_read_before_and_after():
    members = unzipped(saved(docx("HERE")))
    change = "536-90-</w:t></w:r><w:del><w:r><w:delText>1111</w:delText></w:r></w:del><w:ins><w:r><w:t>4399</w:t></w:r>"
    members["word/document.xml"] = members["word/document.xml"].replace(b"HERE", f"{change}</w:ins><w:r><w:t>".encode())
    after = unzipped(redacted(zipped(members)))["word/document.xml"]
    assert [each for each in (b"536-90", b"1111", b"4399") if each in after] == []


def test_a_column_of_numbers_is_redacted_by_its_header():
    book = xlsx(["Staff"], [], ["name", "account", "ssn"], ["Ada", 123456780, int(BARE)], ["Bo", None, "536904398"])
    sheet = book.active
    sheet.append(['5" tall', 101, 78051121])
    sheet.append([101, 45, 2024])
    other = book.create_sheet("hidden")
    other.sheet_state, other["B2"], other["B2"].number_format = "hidden", 536904397, r"000\-00\-0000"
    other["A1"].comment = openpyxl.comments.Comment(f"Was {SSN}", "Bo")
    after = openpyxl.load_workbook(BytesIO(redacted(saved(book))))
    assert [*after.active.values][3:] == [
        ("Ada", 123456780, "[REDACTED]"),
        ("Bo", None, "[REDACTED]"),
        ('5" tall', 101, "[REDACTED]"),
        (101, 45, 2024),
    ]
    assert (after["hidden"]["B2"].value, after["hidden"]["A1"].comment.text) == ("[REDACTED]", "Was [REDACTED]")


def test_no_copy_of_a_redacted_cell_stays_in_shared_strings_a_formula_or_a_chart():
    with xlsxwriter.Workbook(out := BytesIO(), {"in_memory": True}) as book:
        sheet, chart = book.add_worksheet(), book.add_chart({"type": "bar"})
        sheet.write_column("A1", ["ssn", int(BARE), "536904398"])
        sheet.write_formula("A4", "=536904397", None, 536904397)
        chart.add_series({"values": "=Sheet1!$A$2:$A$2"})
        sheet.insert_chart("C1", chart)
    assert BARE.encode() in unzipped(out.getvalue())["xl/charts/chart1.xml"]
    data = redacted(out.getvalue())
    assert b"53690439" not in b"".join(unzipped(data).values())
    assert [*openpyxl.load_workbook(BytesIO(data)).active.values] == [("ssn",), *[("[REDACTED]",)] * 3]


def test_slides_notes_and_embedded_files_are_redacted():
    deck = pptx(f"About {SSN}", "Call (415) 555-0142")
    deck.slides[0].shapes.add_ole_object(
        BytesIO(saved(xlsx(["ssn"], [int(BARE)]))), "Excel.Sheet.12", 0, 0, icon_file=BytesIO(encoded(ICON))
    )
    slide = python_pptx.Presentation(BytesIO(redacted(saved(deck)))).slides[0]
    assert (slide.shapes.title.text, slide.notes_slide.notes_text_frame.text) == ("About [REDACTED]", "Call [REDACTED]")
    assert openpyxl.load_workbook(BytesIO(slide.shapes[1].ole_format.blob)).active["A2"].value == "[REDACTED]"


def test_open_documents_are_redacted():
    text = opendocument.load(BytesIO(redacted(saved(odt("It is 536-", "90-43", "99.")))))
    assert teletype.extractText(text.text) == "It is [REDACTED]."
    data = redacted(saved(ods(["account", "ssn"], [123456780, int(BARE)])))
    assert teletype.extractText(opendocument.load(BytesIO(data)).spreadsheet) == "accountssn123456780[REDACTED]"
    assert BARE.encode() not in unzipped(data)["content.xml"]


def test_a_name_that_formulas_refer_to_blocks():
    book = xlsx([1])
    book.active.title = SSN
    assert filtered(saved(book)).blocked


def _attached(content):
    writer = pypdf.PdfWriter(clone_from=BytesIO(pdf()))
    writer.add_attachment("a", content)
    writer.write(out := BytesIO())
    return out.getvalue()


def _with_a_page_deleted():
    writer = pypdf.PdfWriter(BytesIO(pdf(lambda page: (page.showPage(), page.drawString(9, 9, SSN)))), incremental=True)
    writer.remove_page(1)
    writer.write(out := BytesIO())
    assert len(pypdf.PdfReader(out).pages) == 1
    return out.getvalue()


def _with_exif(tag, value, directory=None, name="JPEG"):
    exif = Image.Exif()
    (exif.get_ifd(directory) if directory else exif)[tag] = value
    return encoded(ICON, name, exif=exif)


def _with_png_text():
    info = PngImagePlugin.PngInfo()
    info.add_text("ssn", BARE, zip=True)
    return encoded(ICON, pnginfo=info)


def _with_iptc():
    record = b"\x1c\x02\x78\0\x0b" + SSN.encode()
    segment = b"Photoshop 3.0\08BIM\x04\x04\0\0" + len(record).to_bytes(4) + record
    return encoded(ICON, "JPEG", extra=b"\xff\xed" + (len(segment) + 2).to_bytes(2) + segment)


CANNOT_BE_REDACTED = {
    "pdf page": lambda: pdf(text=f"SSN {SSN}"),
    "pdf with an owner's password": lambda: pdf(text=SSN, encrypt=""),
    "pdf form": lambda: pdf(lambda page: page.acroForm.textfield(name="ssn", value=BARE)),
    "pdf note": lambda: pdf(lambda page: page.textAnnotation(SSN)),
    "pdf link": lambda: pdf(lambda page: page.linkURL("mailto:ada@example.org", (0, 0, 9, 9))),
    "pdf title": lambda: pdf(lambda page: page.setTitle(SSN)),
    "pdf attachment": lambda: _attached(zipped({"a": SSN})),
    "pdf revision": _with_a_page_deleted,
    "pdf scan": lambda: pdf(lambda page: page.drawImage(ImageReader(lettered(f"SSN {SSN}")), 72, 500)),
    "pdf in a zip": lambda: zipped({"a.pdf": pdf(text=SSN), "b.txt": SSN}),
    "pixels": lambda: encoded(lettered(f"SSN {SSN}")),
    "exif": lambda: _with_exif(0x010E, SSN),
    "exif in webp": lambda: _with_exif(0x010E, SSN, name="WEBP"),
    "exif in tiff": lambda: _with_exif(0x010E, SSN, name="TIFF"),
    "exif comment": lambda: _with_exif(0x9286, b"UNICODE\0" + SSN.encode("utf-16-be"), 0x8769),
    "exif of windows": lambda: _with_exif(0x9C9C, SSN.encode("utf-16-le")),
    "xmp": lambda: encoded(ICON, "JPEG", xmp=f"<x:xmpmeta><dc:title>{SSN}</dc:title></x:xmpmeta>".encode()),
    "iptc": _with_iptc,
    "jpeg comment": lambda: encoded(ICON, "JPEG", comment=SSN),
    "gif comment": lambda: encoded(ICON, "GIF", comment=SSN),
    "png text": _with_png_text,
    "zip behind a picture": lambda: encoded(ICON, "JPEG") + zipped({"a": f"{SSN} " * 9}),
    "latin-1 in a zip": lambda: zipped({"a.csv": f"name,number\nZoë,{SSN}\n".encode("latin-1")}),
    "unknown bytes in a zip": lambda: zipped({"a": bytes(range(256)) * 9 + f"\0{SSN}\0".encode() + bytes(999)}),
}


@pytest.mark.parametrize("name", CANNOT_BE_REDACTED)
def test_a_match_that_cannot_be_redacted_blocks(name):
    data = CANNOT_BE_REDACTED[name]()
    part, blocked, _ = filtered(data)
    assert (part.content, blocked) == (data, True)


def test_a_clean_pdf_and_a_clean_picture_pass():
    for data in (pdf(text="dose 100-25-1000 mg"), encoded(lettered("No parking"), "JPEG")):
        assert filtered(data)[1:] == (False, 0)


def test_what_a_program_writes_by_itself_is_no_match():
    rules = ContentRules({"f": FilterRule(("oasis", "apple"), (r"https?://",), ("credit-card",))})
    xmp = b'<x:xmpmeta xmlns:x="http://ns.adobe.com/" Camera:TimestampUs="4111111111111111"/>'
    for data in (saved(odt("a")), saved(pptx("a")), encoded(ICON, "JPEG", xmp=xmp)):
        assert filtered(data, rules=rules)[1:] == (False, 0)


def test_members_names_and_comments_of_archives_are_redacted():
    members = {f"{SSN}.txt": b"a", "536-90-4398.txt": b"b", "c.json": b'{"ssn": 536904399}', "d": "é".encode("utf-16")}
    expected = {"[REDACTED].txt": b"a", "1 [REDACTED].txt": b"b", "c.json": b'{"ssn": "[REDACTED]"}', "d": members["d"]}
    data = redacted(zipped(members, comment=SSN.encode()))
    assert (unzipped(data), zipfile.ZipFile(BytesIO(data)).comment) == (expected, b"[REDACTED]")
    for packing in (gzip, bz2, lzma):
        with tarfile.open(fileobj=BytesIO(redacted(packing.compress(tarred(members))))) as archive:
            assert {each.name: archive.extractfile(each).read() for each in archive} == expected


def test_what_follows_or_names_a_stream_is_read_too():
    assert gzip.decompress(redacted(gzip.compress(b"a ") + gzip.compress(SSN.encode()))) == b"a [REDACTED]"
    with gzip.GzipFile(f"{SSN}.txt", "w", fileobj=(out := BytesIO())) as named:
        named.write(b"a")
    assert SSN.encode() not in redacted(out.getvalue())
    assert SSN.encode() not in redacted(tarred({"a": b"a"}) + tarred({"b": SSN.encode()}))


@pytest.mark.parametrize("form", ["stated", "unstated", "text"])
def test_an_e_mail_is_redacted_in_every_part(form):
    attached = {f"Zoë {SSN}.docx": saved(docx(SSN)), "clean.bin": bytes(range(256))}
    message = mail(f"{'é' * 11} is {SSN}\n", attached, Subject=f"Zoë {SSN}", To="Ada <ada@example.org>, a@b")
    message.add_attachment("<p>536-<b>90</b>-4399</p>", subtype="html", cte="base64", charset="latin-1")
    message.add_attachment(mail(f"Forwarded {SSN}\n"))
    data = message.as_bytes(policy=email.policy.SMTP)
    data = (
        redacted(data.decode()).encode() if form == "text" else redacted(data, {"stated": "message/rfc822"}.get(form))
    )
    after = email.message_from_bytes(data, policy=email.policy.strict)
    body, word, clean, page, forwarded = after.iter_parts()
    assert (after["Subject"], [each.addr_spec for each in after["To"].addresses]) == ("Zoë [REDACTED]", ["a@b"])
    assert body.get_content() == f"{'é' * 11} is [REDACTED]\r\n"
    assert word.get_filename() == "Zoë [REDACTED].docx"
    assert python_docx.Document(BytesIO(word.get_content())).paragraphs[0].text == "[REDACTED]"
    assert (clean.get_content(), page.get_content().strip()) == (bytes(range(256)), "<p>[REDACTED]<b></b></p>")
    assert forwarded.get_content().get_content() == "Forwarded [REDACTED]\r\n"
    assert max(map(len, data.splitlines())) < 100


def test_dicom_headers_are_redacted_and_its_pixels_kept():
    def fill(scan):
        scan.PatientID, scan.PatientTelephoneNumbers = SSN, ["4155550142", "none"]
        scan.OtherPatientIDsSequence = [item := pydicom.Dataset()]
        item.PatientID, item.IssuerOfPatientID = BARE, "SSN"
        block = scan.private_block(0x0011, "Vendor", create=True)
        block.add_new(1, "LT", f"See {SSN}.")
        block.add_new(2, "UN", f"{SSN} ".encode())

    assert filtered(dicom())[1:] == (False, 0)
    data = redacted(dicom(fill))
    after = pydicom.dcmread(BytesIO(data))
    assert after.PatientID == after.OtherPatientIDsSequence[0].PatientID == "[REDACTED]"
    assert (after.PatientTelephoneNumbers, after[0x00111001].value) == (["[REDACTED]", "none"], "See [REDACTED].")
    assert after.PixelData == pydicom.dcmread(BytesIO(dicom())).PixelData
    assert b"4399" not in data


def test_a_file_in_base64_is_redacted_where_it_stands():
    data = zipped({"a.txt": f"It is {SSN}. " * 40, "b": bytes(range(256))})
    clean = {"a.txt": b"It is [REDACTED]. " * 40, "b": bytes(range(256))}
    value = redacted({"file": f"data:application/zip;base64,{b64(data)}"})
    assert unzipped(base64.b64decode(value["file"].partition(",")[2], validate=True)) == clean
    before, run, after = redacted(f"Here:\n{b64(data + bytes(-len(data) % 3))}\nThanks").split("\n")
    assert (before, unzipped(base64.b64decode(run)), after) == ("Here:", clean, "Thanks")
    text = redacted(json.dumps({"file": base64.encodebytes(data).decode()}))
    assert unzipped(base64.b64decode(json.loads(text)["file"])) == clean
    inner = unzipped(redacted(zipped({"a.json": json.dumps([b64(data)])})))["a.json"]
    assert unzipped(base64.b64decode(json.loads(inner)[0])) == clean
    assert filtered({"file": b64(pdf(text=SSN))}).blocked
    assert filtered(b64(json.dumps([b64(data)]).encode())).blocked


def test_a_blocking_filter_blocks_what_could_be_redacted():
    rules = ContentRules({"f": FILTER._replace(action="block")})
    assert filtered(zipped({"a": SSN}), rules=rules).blocked


def test_detects_reads_only_the_files_that_it_could_match():
    part = Part("raw", pdf(text=SSN))
    assert ContentRules({}, ["us-ssn"]).facts(part)[:4] == (
        "application/octet-stream",
        ("application/pdf",),
        (),
        ("us-ssn",),
    )
    for_text = ContentRules({}, ["us-ssn"], detecting=[Scope(["text/*"])])
    assert for_text.facts(part).detected == for_text.facts(Part("raw", locked_zip())).detected == ()
    assert for_text.facts(Part("text", b64(part.content))).detected == ("us-ssn",)
    with pytest.raises(Denied, match="encrypted"):
        for_text.facts(Part("text", b64(locked_zip())))


def test_a_file_is_parsed_once_for_its_label_and_its_filter(monkeypatch):
    calls, real = [], sandbox.call
    monkeypatch.setattr(sandbox, "call", lambda *given, **more: calls.append(given[0]) or real(*given, **more))
    rules, part = ContentRules({"f": FILTER}, ["us-ssn"]), Part("raw", zipped({"once": "a"}))
    rules.facts(part)
    rules.filter(part, ("f",))
    assert len(calls) == 1


def _with_an_unlisted_member():
    listed, other = zipped({"a": "a"}), zipped({"b": SSN})
    at, hidden = listed.index(b"PK\x01\x02"), other[: other.index(b"PK\x01\x02")]
    return listed[:at] + hidden + listed[at:-6] + (at + len(hidden)).to_bytes(4, "little") + b"\0\0"


OLE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"
UNREAD = {
    "zip with a password": ("encrypted", locked_zip),
    "pdf with a password": ("encrypted", lambda: pdf(encrypt="secret")),
    "docx with a password": ("encrypted", lambda: (OLE + "EncryptedPackage".encode("utf-16-le")).ljust(512, b"\0")),
    "pgp": ("encrypted", lambda: mail("-----BEGIN PGP MESSAGE-----\n", From="a").as_bytes()),
    "attached": ("encrypted", lambda: mail(attached={"a": locked_zip()}, From="a").as_bytes()),
    "cut zip": ("damaged", lambda: zipped({"a": "a" * 99})[:-30]),
    "cut pdf": ("damaged", lambda: pdf()[:-99]),
    "cut gzip": ("damaged", lambda: gzip.compress(bytes(range(256)))[:-20]),
    "unlisted member": ("damaged", _with_an_unlisted_member),
    "too deep": ("too-large", lambda: nested(limits.MAX_DEPTH + 1)),
    "too many": ("too-large", lambda: zipped(dict.fromkeys(map(str, range(limits.MAX_FILES + 1)), ""))),
    "too much text": ("too-large", lambda: gzip.compress(b"a" * (limits.MAX_TEXT + 1))),
    "doc": ("unsupported", lambda: OLE.ljust(512, b"\0")),
    "7z": ("unsupported", lambda: zipped({"a": b"7z\xbc\xaf\x27\x1c" + bytes(99)})),
    "burned in": ("pixels", lambda: dicom(lambda scan: setattr(scan, "BurnedInAnnotation", "YES"))),
}


@pytest.mark.parametrize("name", UNREAD)
def test_a_file_that_cannot_be_read_is_refused_unless_that_reason_is_allowed(name):
    reason, make = UNREAD[name]
    data = make()
    with pytest.raises(Denied, match=f"part.unreadable: .*`allow-unread: {reason}`"):
        filtered(data, rules=allowing(*{*limits.REASONS} - {reason}))
    assert filtered(data, rules=allowing(reason))[1:] == (False, 0)
    assert RULES.filter(Part("raw", data), ())[1:] == (False, 0)


def test_the_deepest_file_allowed_is_read():
    assert filtered(nested(limits.MAX_DEPTH))[1:] == (False, 1)


def test_what_can_be_read_beside_an_unread_file_is_still_filtered():
    part, blocked, _ = filtered(zipped({"a": locked_zip(), "b": SSN}), rules=allowing("encrypted"))
    assert (unzipped(part.content), blocked) == ({"a": locked_zip(), "b": b"[REDACTED]"}, False)


def test_bytes_that_are_not_the_file_that_they_state_are_refused():
    with pytest.raises(Denied, match="not of the type that it states"):
        filtered(zlib.compress(bytes(range(256))), "application/pdf")


@pytest.mark.parametrize(
    ("extra", "make"),
    [
        pytest.param("documents", pdf, id="pdf"),
        pytest.param("documents", lambda: saved(docx("a")), id="docx"),
        pytest.param("ocr", lambda: encoded(photo()), id="photo"),
        pytest.param("ocr", lambda: encoded(lettered("a"), "PDF"), id="scan"),
    ],
)
def test_a_missing_extra_refuses_with_the_command_that_installs_it(without, extra, make):
    without(extra)
    with pytest.raises(Denied, match=rf"pip install '\.\[{extra}\]'"):
        filtered(make())


def test_without_ocr_a_filter_for_text_leaves_a_picture_s_pixels_to_its_own_declaration(without):
    without("ocr")
    rules = allowing(media=["text/*"])
    assert filtered(b64(encoded(lettered("a"))), rules=rules)[1:] == (False, 0)
    assert filtered(b64(encoded(lettered("a"), "JPEG", comment=SSN)), rules=rules).blocked


BOMBS = """
import bz2, gzip, lzma, zipfile
from partseal.content.rules import ContentRules, FilterRule
from partseal.model.errors import Denied
from partseal.model.part import Part
from tests.support.documents import zipped

zeros = bytes(32 << 20)
wide = zipped({"a": zeros})
for _ in range(3):
    wide = zipped(dict.fromkeys("abcdefghijklmnop", wide))
lying = bytearray(zipped({"a": bz2.compress(zeros) * 4096}, zipfile.ZIP_STORED))
for bomb in (wide, gzip.compress(zeros) * 512, bz2.compress(zeros) * 4096, lzma.compress(zeros, preset=0) * 512, lying):
    try:
        ContentRules({"f": FilterRule(("a b",))}).filter(Part("raw", bytes(bomb)), ("f",))
    except Denied as refusal:
        print(refusal.reason)
"""


def test_archives_of_many_gigabytes_are_refused_under_a_cap_on_memory_and_time():
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (200,) * 2)

    ran = subprocess.run([sys.executable, "-c", BOMBS], preexec_fn=cap, capture_output=True, text=True, check=True)
    assert ran.stdout.count("unpacks to more than 128 MiB") == 5
