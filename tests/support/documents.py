"""Real files for tests, each written by a library that partseal does not read it with."""

import tarfile
import zipfile
from email.message import EmailMessage
from io import BytesIO

from PIL import Image, ImageDraw, ImageFont

SSN = "536-90-4399"
BARE = "536904399"


def saved(document):
    document.save(out := BytesIO())
    return out.getvalue()


def zipped(members, method=zipfile.ZIP_DEFLATED, comment=b""):
    with zipfile.ZipFile(out := BytesIO(), "w", method) as archive:
        archive.comment = comment
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return out.getvalue()


def unzipped(data):
    with zipfile.ZipFile(BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def locked_zip():
    """Its one member is flagged as encrypted, in its header and in the index."""
    data = bytearray(zipped({"a.txt": "x" * 40}))
    data[6] |= 1
    data[data.index(b"PK\x01\x02") + 8] |= 1
    return bytes(data)


def tarred(members):
    with tarfile.open(fileobj=(out := BytesIO()), mode="w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, BytesIO(content))
    return out.getvalue()


def mail(body="See attached.\n", attached=None, **headers):
    message = EmailMessage()
    for name, value in {"From": "Clinic <clinic@example.org>", "Subject": "Notes", **headers}.items():
        message[name] = value
    message.set_content(body, cte="quoted-printable")
    for name, content in (attached or {}).items():
        message.add_attachment(content, "application", "octet-stream", filename=name)
    return message


def pdf(draw=None, text="Nothing to see.", **options):
    from reportlab.pdfgen.canvas import Canvas

    canvas = Canvas(out := BytesIO(), invariant=True, **options)
    canvas.drawString(72, 720, text)
    if draw:
        draw(canvas)
    canvas.save()
    return out.getvalue()


def docx(*runs):
    import docx

    document = docx.Document()
    paragraph = document.add_paragraph()
    for at, run in enumerate(runs):
        paragraph.add_run(run).bold = at % 2 == 1
    return document


def xlsx(*rows):
    import openpyxl

    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def pptx(text, notes=""):
    import pptx

    deck = pptx.Presentation()
    slide = deck.slides.add_slide(deck.slide_layouts[5])
    slide.shapes.title.text = text
    slide.notes_slide.notes_text_frame.text = notes
    return deck


def odt(*spans):
    from odf import opendocument, text

    document, paragraph = opendocument.OpenDocumentText(), text.P(text=spans[0])
    for each in spans[1:]:
        paragraph.addElement(text.Span(text=each))
    document.text.addElement(paragraph)
    return document


def ods(*rows):
    from odf import opendocument, table, text

    document, sheet = opendocument.OpenDocumentSpreadsheet(), table.Table(name="Sheet")
    for row in rows:
        sheet.addElement(line := table.TableRow())
        for value in row:
            kind = {"valuetype": "string"} if isinstance(value, str) else {"valuetype": "float", "value": value}
            line.addElement(cell := table.TableCell(**kind))
            cell.addElement(text.P(text=str(value)))
    document.spreadsheet.addElement(sheet)
    return document


def dicom(change=None):
    import pydicom
    from pydicom.data import get_testdata_file

    scan = pydicom.dcmread(get_testdata_file("MR_small.dcm", download=False))
    if change:
        change(scan)
    scan.save_as(out := BytesIO())
    return out.getvalue()


def lettered(text):
    picture = Image.new("RGB", (420, 60), "white")
    ImageDraw.Draw(picture).text((10, 14), text, "black", ImageFont.load_default(28))
    return picture
