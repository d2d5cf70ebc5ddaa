"""E-mail addresses, URLs and names, as a tool's arguments hold them and as a policy's patterns name them.

The tool will read the text with a parser of its own. So text that two parsers could read differently is no address.
"""

import re
from email.errors import ObsoleteHeaderDefect
from email.headerregistry import HeaderRegistry
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from partseal.policy.source import BadValue

MAX_LENGTH = 4096

_HOST = r"(?P<host>[a-z0-9*_-]+(?:\.[a-z0-9*_-]+)*)"
_MAILBOX = re.compile(rf"(?P<local>[a-z0-9*._+'-]+)@{_HOST}", re.ASCII | re.IGNORECASE)
# No user name, backslash or space: those are what hide one host behind another.
_URL = re.compile(
    rf"(?:(?P<scheme>[a-z]+|\*)://)?{_HOST}(?::(?P<port>[0-9]{{1,5}}))?(?P<path>/[^?#]*)?(?P<rest>[?#].*)?",
    re.ASCII | re.IGNORECASE,
)
_NOT_IN_URL = re.compile(r"[\s\\]|[,;|][^,;|]*[.:@]")  # also what may be a second URL in a list
_CLIMBS = re.compile(r"/\.|;|%(?:2e|2f|5c|25)", re.IGNORECASE)
_AROUND_AT = re.compile(r'[\s<>,;"]+')
_PLAIN_NAME = re.compile(r"[#@+]?[\w.-]+", re.ASCII)
_PORTS = {"http": "80", "https": "443"}
_HEADERS = HeaderRegistry()


class Address(NamedTuple):
    """Also a pattern, where `*` may stand in each field but the port."""

    kind: Literal["mailbox", "url", "name"]
    local: str  # a mailbox's local part, a URL's path, or the name
    host: str = ""
    scheme: str = ""
    port: str = ""

    def fits(self, address: "Address") -> bool:
        if (self.kind, self.port) != (address.kind, address.port) or not fnmatchcase(address.host, self.host):
            return False
        if self.kind == "name" and "*" in self.local and not _PLAIN_NAME.fullmatch(address.local):
            return False
        if self.kind == "url" and self.local != "*" and _CLIMBS.search(address.local):
            return False
        schemes = ("", *_PORTS) if self.scheme == "*" else (self.scheme,)
        return address.scheme in schemes and fnmatchcase(address.local, re.sub(r"[?[]", r"[\g<0>]", self.local))

    @property
    def precision(self) -> tuple[bool, int, bool, int, bool]:
        """Of two patterns that fit, the greater is the more exact."""
        host, local = ((("*" not in each), len(each.replace("*", ""))) for each in (self.host, self.local))
        return (*host, *local, self.scheme != "*")


def pattern(text: str) -> Address:
    """Return the pattern that a policy means, or raise BadValue."""
    if "://" in text:
        found = _url(text)
        if found is None or {*text} & {*"?#"}:
            raise BadValue("expected a URL such as https://*.mercy.example/wiki/*, without a user name or a query")
        found = found._replace(local="*") if found.local == "/" else found
    elif "@" in text[1:]:
        if (found := _mailbox(text)) is None:
            raise BadValue("expected an address such as *@mercy.example, in ASCII")
    elif not text or not text.isprintable():
        raise BadValue("expected an e-mail address, a URL or a name")
    elif re.fullmatch(r"@[^.]+\..+", text):
        raise BadValue("this is neither an e-mail address nor a handle", f"*{text}")
    else:
        found = _name(text)
    if "*" in found.host.removeprefix("*.") and found.host != "*":
        raise BadValue("a star may only begin a host, as in *.mercy.example; elsewhere it fits look-alikes")
    return found


def read(text: str) -> list[tuple[Address, ...]]:
    """Return each destination in the text, as the addresses that it may mean. One with none cannot be read."""
    text = text.strip(" ")
    if len(text) > MAX_LENGTH or not text.isprintable():
        return [()]
    url = _url(text) if "*" not in re.split("[?#]", text)[0] else None
    if url is None and "@" in text[1:] and "://" not in text:
        return [(each,) for each in _mailboxes(text)] or [()]
    # Without a scheme, www.mercy.example may be a name or a URL.
    return [(*([url] if url else []), *([] if "://" in text else [_name(text)]))]


def _mailboxes(text: str) -> list[Address]:
    try:
        header = _HEADERS("to", text.replace(";", ","))
        written = [each.addr_spec for each in header.addresses]  # type: ignore[attr-defined]
    except Exception:
        # The parser raises errors of many types for broken text.
        return []
    # An address in a display name or a comment would be a recipient for a tool that only splits at commas.
    if {word for word in _AROUND_AT.split(text) if "@" in word} != {*written} or "=?" in text:
        return []
    found = [mailbox for each in written if "*" not in each and (mailbox := _mailbox(each))]
    sound = len(found) == len(written) and all(isinstance(each, ObsoleteHeaderDefect) for each in header.defects)
    return found if sound else []


def _mailbox(text: str) -> Address | None:
    found = _MAILBOX.fullmatch(text)
    return Address("mailbox", found["local"].lower(), found["host"].lower()) if found else None


def _url(text: str) -> Address | None:
    if not (found := _URL.fullmatch(text)) or _NOT_IN_URL.search(text):
        return None
    scheme, port = (found["scheme"] or "").lower(), found["port"] or ""
    if not scheme and "@" in text:
        return None
    return Address(
        "url", found["path"] or "/", found["host"].lower(), scheme, "" if port == _PORTS.get(scheme) else port
    )


def _name(text: str) -> Address:
    # Only ASCII loses its case. Folding the rest would make one name of look-alikes that a service keeps apart.
    return Address("name", text.encode().lower().decode())
