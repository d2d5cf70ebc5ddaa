"""The types that a file name or a URL gives a part. A name only ever adds to what the part needs.

A name that ends as a picture, recording, document or archive does adds that type. Any other suffix (`page.html`), or
one elsewhere (`scan.dcm.bak`, `?file=scan.dcm`), adds its type only if the policy has a declaration for it.
"""

import mimetypes
import re
from collections.abc import Collection, Iterator
from functools import cache
from urllib.parse import unquote

from partseal.content.sniffing import DICOM, OCTET_STREAM, canonical, falls_under, is_file_format
from partseal.content.views import fold, spellings

_OFFICE = "application/vnd.openxmlformats-officedocument."
# What the table of some supported Python lacks, or gives another name than the sniffer does.
_MORE = {
    DICOM: "dcm dicom",
    f"{_OFFICE}wordprocessingml.document": "docx",
    f"{_OFFICE}spreadsheetml.sheet": "xlsx",
    f"{_OFFICE}presentationml.presentation": "pptx",
    "application/vnd.oasis.opendocument.text": "odt",
    "application/vnd.oasis.opendocument.spreadsheet": "ods",
    "application/vnd.oasis.opendocument.presentation": "odp",
    "application/epub+zip": "epub",
    "application/gzip": "gz tgz",
    "application/vnd.rar": "rar",
    "application/x-7z-compressed": "7z",
    "application/x-bzip2": "bz2",
    "application/x-xz": "xz",
    "application/zstd": "zst",
    "application/xml": "xml",
    "application/yaml": "yaml yml",
    "audio/amr": "amr",
    "audio/flac": "flac",
    "audio/mp4": "m4a",
    "audio/ogg": "ogg oga",
    "audio/x-ms-wma": "wma",
    "image/jp2": "jp2",
    "image/jxl": "jxl",
    "text/markdown": "md",
    "video/3gpp": "3gp",
    "video/matroska": "mkv",
    "video/mp4": "m4v",
    "video/ogg": "ogv",
    "video/x-flv": "flv",
}
_URL = re.compile(r"(?:[a-z][a-z0-9+.-]*:)?(?://[^/?#]*)?(?P<path>[^?#]*)(?:\?(?P<query>[^#]*))?", re.IGNORECASE)
_PLAIN_NAME = re.compile(r"[\w -]*\.([A-Za-z0-9]{1,11})", re.ASCII)  # it has one suffix, and nothing to undo
_LAST_SUFFIX = re.compile(r"\.([a-z0-9]{1,11})[\s./\\]*\Z")
# Of two letters, it is more likely a country's domain.
_ANY_SUFFIX = re.compile(r"\.([a-z0-9]{3,11})(?![a-z0-9])")


def named_types(filename: str | None, url: str | None, known: Collection[str], declared: Collection[str]) -> set[str]:
    """Return the types to add to those `known` of a part, under a policy whose declarations have these media patterns.

    A name that ends as a picture, recording, document or archive does always counts, so that such a file must be
    declared. Any other type, and a suffix that is not the last, counts only if the policy has a declaration for it that
    the part does not fall under already. So a link to `page.html` never makes a part undeclared by itself.
    """
    types = set()
    plain = _PLAIN_NAME.fullmatch(filename) if filename and not url else None
    for suffix, last in [(plain[1].lower(), True)] if plain else _suffixes(filename, url):
        named = _table().get(suffix, OCTET_STREAM)
        if named == OCTET_STREAM or named in known or _other_family(named) in known:
            continue
        new = (each for each in declared if not any(falls_under(one, [each]) for one in known))
        if (last and is_file_format(named)) or falls_under(named, new):
            types.add(named)
    return types


def _suffixes(filename: str | None, url: str | None) -> Iterator[tuple[str, bool]]:
    names, query = [filename or ""], ""
    if url and not url.lstrip().lower().startswith(("data:", "mailto:")) and (parts := _URL.match(url.strip())):
        # `;jsessionid=...` follows a path's last segment, and is no part of its name.
        names.append(parts["path"].rstrip("/").rpartition("/")[2].partition(";")[0])
        query = unquote(parts["query"] or "")
    for name in (fold(spellings(each)[-1].text) for each in names if each):
        yield from ((suffix, True) for suffix in _LAST_SUFFIX.findall(name))
        yield from ((suffix, False) for suffix in {*_ANY_SUFFIX.findall(name)})
    yield from ((suffix, False) for suffix in {*_ANY_SUFFIX.findall(query.lower())})


def _other_family(media_type: str) -> str | None:
    """`.webm`, `.mp4` and `.ogg` name a container, which may hold sound or video."""
    family, _, container = media_type.partition("/")
    return {"audio": f"video/{container}", "video": f"audio/{container}"}.get(family)


@cache
def _table() -> dict[str, str]:
    # A new MimeTypes holds Python's own table and none of the machine's files.
    unofficial, official = mimetypes.MimeTypes().types_map
    table = {suffix[1:].lower(): canonical(name) for suffix, name in (unofficial | official).items()}
    return table | {suffix: name for name, suffixes in _MORE.items() for suffix in suffixes.split()}
