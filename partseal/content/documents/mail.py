"""E-mail: every header and part, with its encoding undone. Only what was edited is encoded again."""

import base64
import email
import email.policy
import quopri
import re
from email.generator import BytesGenerator
from email.header import Header
from email.headerregistry import HeaderRegistry
from email.message import Message
from email.utils import collapse_rfc2231_value, formataddr, getaddresses
from io import BytesIO

from partseal.content import charsets
from partseal.content.documents import markup
from partseal.content.documents.visit import Visit
from partseal.content.matching import REDACTED
from partseal.content.sniffing import sniff

_DECODED = HeaderRegistry(use_default_map=False)
_ADDRESSES = re.compile(r"(?:resent-)?(?:from|sender|to|cc|bcc|reply-to)")
# These have no valid form with a marker in them, so an edit removes them.
_STRICT = re.compile(r"(?:resent-)?(?:date|message-id)|in-reply-to|references|return-path")
_WITH_PARAMETERS = ("content-type", "content-disposition")
_NEXT_IN_MAILBOX = re.compile(rb"(?<=\n)(?=From \S+ +\w{3} \w{3} )")
_TRANSFER = "Content-Transfer-Encoding"


def visit_mail(data: bytes, visit: Visit) -> bytes:
    mark = b"\xef\xbb\xbf" if data.startswith(b"\xef\xbb\xbf") else b""
    messages = _NEXT_IN_MAILBOX.split(data) if data.startswith(b"From ") else [data.removeprefix(mark)]
    return mark + b"".join(_message(each, visit) for each in messages)


def _message(data: bytes, visit: Visit) -> bytes:
    message = email.message_from_bytes(data)
    changed = False
    for part in message.walk():
        visit.count_file()
        if part.get_content_type() == "multipart/encrypted" or part.get_content_subtype().endswith("pkcs7-mime"):
            visit.gap("encrypted", "it is an e-mail in S/MIME or PGP, or holds one")
        elif part.get_content_subtype().endswith("ms-tnef"):
            visit.gap("unsupported", "partseal does not read Outlook's winmail.dat")
        # The parser drops a line among the headers that is none.
        visit.text("\n".join(getattr(defect, "line", "") for defect in part.defects))
        around = [part.preamble, part.epilogue, part.get_unixfrom()]
        if (edited := [each and visit.text(each) for each in around]) != around:
            part.preamble, part.epilogue, changed = edited[0], edited[1], True
            part.set_unixfrom(edited[2])  # type: ignore[arg-type]
        changed |= not part.is_multipart() and _body(part, visit)
        changed |= _headers(part, visit)
    if not changed:
        return data
    line_end = "\r\n" if data.partition(b"\n")[0].endswith(b"\r") else "\n"
    policy = email.policy.compat32.clone(linesep=line_end, max_line_length=None)
    BytesGenerator(out := BytesIO(), False, policy=policy).flatten(message, unixfrom=bool(message.get_unixfrom()))
    return out.getvalue()


def _body(part: Message, visit: Visit) -> bool:
    content = part.get_payload(decode=True)
    assert isinstance(content, bytes)
    stated = f"{part.get_content_type()}; charset={part.get_content_charset('utf-8')}"
    if b"-----BEGIN PGP MESSAGE-----" in content:
        visit.gap("encrypted", "it is an e-mail in S/MIME or PGP, or holds one")
    is_text = part.get_content_maintype() == "text" and not sniff(content)
    if is_text and content and charsets.read(content, stated).text is None:
        visit.gap("damaged", "it is an e-mail with text that is not in its stated charset, or holds one")
    is_html = is_text and part.get_content_subtype() == "html"
    edited = markup.visit_html(content, visit, stated) if is_html else visit.file(content, stated)
    if edited == content:
        return False
    encoding = str(part.get(_TRANSFER, "")).strip().lower()
    if encoding == "quoted-printable":
        edited = quopri.encodestring(edited)
    elif encoding not in ("", "7bit", "8bit") or not is_text:
        edited = base64.encodebytes(edited)
        del part[_TRANSFER]
        part[_TRANSFER] = "base64"
    part.set_payload(edited.decode("ascii", "surrogateescape"))
    return True


def _headers(part: Message, visit: Visit) -> bool:
    changed = False
    for name in _WITH_PARAMETERS:
        for key, value in part.get_params([], name):
            if key.lower() != "boundary":
                visit.text(key)
                text = _decoded(collapse_rfc2231_value(value))
                if (edited := visit.text(text)) != text:
                    part.set_param(key, edited, name, charset=None if edited.isascii() else "utf-8")
                    changed = True
    before = [*part.raw_items()]
    after = [(name, _header(name.lower(), value, visit)) for name, value in before]
    visit.text("\n".join(name for name, _ in before))
    if after == before:
        return changed
    for name, _ in before:
        del part[name]
    for name, kept in after:
        if kept is not None:
            part[name] = kept
    return True


def _header(name: str, value: str, visit: Visit) -> str | None:
    if name in _WITH_PARAMETERS:
        # A boundary is often a long random number, which is no card's.
        value_only = re.sub(r'(?i)boundary\s*=\s*(?:"[^"]{0,70}"|[^\s;]{0,70})', "", value)
        visit.text(value_only)
        return value
    text = _decoded(value)
    if (edited := visit.text(text)) == text:
        return value
    if _STRICT.fullmatch(name):
        return None
    if not _ADDRESSES.fullmatch(name):
        return Header(edited, None if edited.isascii() else "utf-8", header_name=name).encode()
    # An empty group is the one valid way to name nobody.
    return ",\n ".join(
        formataddr((who if who in edited else REDACTED, address)) if address in edited else f'"{REDACTED}":;'
        for who, address in ((_decoded(who), address) for who, address in getaddresses([value]))
    )


def _decoded(value: str) -> str:
    return str(_DECODED("", re.sub(r"\r?\n", "", value)))
