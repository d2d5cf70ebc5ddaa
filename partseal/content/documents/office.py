"""Office files in OOXML and ODF: their text as it is shown, what is kept beside it, and the files inside them."""

import re
from io import BytesIO

from lxml import etree
from PIL import Image

from partseal.content.documents import archives, sheets
from partseal.content.documents.office_xml import Texts, local
from partseal.content.documents.visit import Unread, Visit

_OWN = (
    *("{http://schemas.openxmlformats.org/", "{http://schemas.microsoft.com/", "{http://purl.oclc.org/ooxml/"),
    *("{urn:oasis:names:tc:opendocument:", "{http://openoffice.org/"),
    *("{http://www.w3.org/1999/02/22-rdf-syntax-ns#}", "{http://www.w3.org/2001/XMLSchema}"),
)
# A font names its makers, with their addresses.
_NO_TEXT = re.compile(r"mimetype|\w+/printerSettings/\w+\.bin|(?:\w+/f|F)onts/[^/]+\.(?:odttf|fntdata|[ot]tf)")
_PREVIEWS = ("docProps/thumbnail.", "Thumbnails/thumbnail.")
_PARSER = etree.XMLParser(resolve_entities=False, no_network=True, huge_tree=True)


def visit_file(data: bytes, visit: Visit) -> bytes:
    package = archives.Zip(data, visit)
    names = [info.filename for info, _ in package.members]
    contents = [content for _, content in package.members]
    if any(
        name == "META-INF/manifest.xml" and b"encryption-data" in each
        for name, each in zip(names, contents, strict=True)
    ):
        raise Unread("encrypted", "it is an encrypted office file, or holds one")
    if "xl/workbook.bin" in names:
        visit.gap("unsupported", "partseal does not read xlsb; save it as xlsx")
    # Other members refer to a member by its name, so a name is not edited.
    visit.text("\n".join(names))
    roots = {at: root for at, each in enumerate(contents) if (root := _own_xml(each)) is not None}
    texts = {at: Texts(root) for at, root in roots.items()}
    shared = next((texts[at] for at, root in roots.items() if local(root) == "sst"), None)
    book = sheets.Book(shared, next((root for root in roots.values() if local(root) == "styleSheet"), None))
    for at, name in enumerate(names):
        if at in texts:
            visit.count_file()
            book.visit_cells(texts[at], visit)
            texts[at].visit(visit)
        elif not (name.startswith(_PREVIEWS) or _NO_TEXT.fullmatch(name)):
            contents[at] = visit.file(contents[at])
    book.remove_copies(texts.values())
    for at, each in texts.items():
        if each.apply():
            contents[at] = etree.tostring(roots[at].getroottree(), xml_declaration=True, encoding="UTF-8")
    if contents != [content for _, content in package.members]:
        # A preview shows the first page as it was.
        contents = [
            _blank(name) if name.startswith(_PREVIEWS) else each for name, each in zip(names, contents, strict=True)
        ]
    return package.with_members(contents)


def _own_xml(content: bytes) -> etree._Element | None:
    """Return the root, if this is XML of the format's own. Any other is searched as the text that it is."""
    if not content[:64].lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"<"):
        return None
    try:
        root = etree.fromstring(content, _PARSER)
    except etree.XMLSyntaxError:
        if b"schemas.openxmlformats.org" in content[:4096] or b"urn:oasis:names" in content[:4096]:
            raise
        return None
    declared = root.getroottree().docinfo.internalDTD
    if declared is not None and declared.entities():
        raise ValueError("an office file declares no entities")
    return root if str(root.tag).startswith(_OWN) else None


def _blank(name: str) -> bytes:
    kind = Image.registered_extensions().get(name[name.rfind(".") :].lower())
    Image.new("RGB", (1, 1), "white").save(out := BytesIO(), kind if kind in ("PNG", "JPEG") else "PNG")
    return out.getvalue()
