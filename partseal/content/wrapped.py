"""Which files wrap their text in a format, so that a flat search would miss it."""

import re
from functools import lru_cache

from partseal.content.sniffing import Sniffed, canonical, is_file_format

MAIL = "message/rfc822"
_PROGRAMS = ("application/x-executable", "application/vnd.microsoft.portable-executable")
_HEADERS = re.compile(
    rb"(?:\xef\xbb\xbf)?(?:From [^\n]*\n)?(?:[A-Za-z][!-9;-~]{0,75}:[^\n]*\n(?:[ \t][^\n]*\n)*+){2,}+"
)
_OF_MIME = re.compile(
    rb"^(?:mime-version|content-transfer-encoding):|^content-type:\s*multipart/|=\?[\w-]+\?[bq]\?", re.I | re.M
)
MAIL_START = 65536


@lru_cache(maxsize=512)
def holds_text(media_type: str) -> bool:
    """Whether a canonical type is that of a document, archive or picture, even one that partseal has no reader for."""
    return (
        is_file_format(media_type) and not is_recording(media_type) and media_type not in (*_PROGRAMS, "image/svg+xml")
    )


def is_recording(media_type: str) -> bool:
    return media_type.startswith(("audio/", "video/"))


def to_read(found: Sniffed) -> tuple[str, ...]:
    """Return a file's types that need a reader. A recording with no more than a signature gets a flat search."""
    return tuple(each for each in found.types if holds_text(each) or (found.sound and is_recording(each)))


def is_mail(data: bytes, stated: str = "") -> bool:
    """Without a type that says so, it takes headers that use MIME. Any other e-mail is plain text throughout."""
    if stated and canonical(stated) in (MAIL, "application/mbox"):
        return True
    headers = _HEADERS.match(data, 0, MAIL_START)
    return headers is not None and _OF_MIME.search(headers[0]) is not None
