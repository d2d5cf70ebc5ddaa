"""The URL of a key in custody. It never holds a PIN or a token, so it may be stored. No error repeats a value."""

import codecs
import os
import re
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote_to_bytes, urlsplit

from partseal.model.errors import InputError

FILE = "file"  # in place of a URL: partseal's own files
PIN_VARIABLE = "PARTSEAL_PKCS11_PIN"
TOKEN_VARIABLE = "PARTSEAL_TRANSIT_TOKEN"  # noqa: S105

_SCHEME = re.compile(r"pkcs11:|transit(\+https?)?://", re.IGNORECASE)
_PKCS11_PATH = (
    *("token", "manufacturer", "serial", "model", "slot-id", "slot-description", "slot-manufacturer"),
    *("library-description", "library-manufacturer", "object", "id", "type"),
)
_FILES = ("module-path", "pin-source", "token-source", "ca")
_TRANSIT_PATH = re.compile(r"/(?:v1/)?((?:\w[\w.-]*/)*?\w[\w.-]*)/(?:keys/)?(\w[\w.-]*)/?", re.ASCII)
_GENERATION = re.compile(rb"\.[0-9a-f]{8}\Z")


class Unusable(Exception):
    """Why a key cannot be used now. A node's callers see the text, so it holds no path, address or credential."""


class KeyUrl(NamedTuple):
    """`server` is None for a PKCS#11 module. For a transit engine, `path` has `mount` and `object`."""

    server: str | None
    path: tuple[tuple[str, bytes], ...]
    query: tuple[tuple[str, bytes], ...]
    foreign: bool = False  # another user may have written it, to have this one load a library or send a file away

    @classmethod
    def parse(cls, text: str) -> "KeyUrl":
        text = text.strip()
        if not is_key_url(text):
            raise InputError("a key's URL begins with pkcs11: or transit://")
        url = _pkcs11(text) if text.lower().startswith("pkcs11:") else _transit(text)
        return url._replace(
            query=tuple((name, _absolute(name, value) if name in _FILES else value) for name, value in url.query)
        )

    def __str__(self) -> str:
        query = "&".join(f"{name}={quote(value)}" for name, value in self.query)
        if self.server is None:
            place = "pkcs11:" + ";".join(f"{name}={quote(value, safe='')}" for name, value in self.path)
        else:
            place = f"transit+{self.server}/{self.get('mount')}/keys/{self.get('object')}"
        return f"{place}?{query}" if query else place

    @property
    def description(self) -> str:
        name = quote(dict(self.path).get("object") or dict(self.path)["id"], safe=" ")
        return f'the key "{name}" in the {"transit engine" if self.server else "PKCS#11 module"}'

    @property
    def credential_file(self) -> Path | None:
        source = self.get("token-source" if self.server else "pin-source")
        return Path(source) if source else None

    def get(self, name: str) -> str | None:
        value = dict(self.path + self.query).get(name)
        return None if value is None else os.fsdecode(value)

    def credential(self) -> str:
        """Return the PIN or token as it is now, since something else may renew it."""
        what, variable = ("token", TOKEN_VARIABLE) if self.server else ("PIN", PIN_VARIABLE)
        if self.credential_file is None:
            text, advice = os.environ.get(variable, ""), f"set {variable}, or give {what.lower()}-source in the URL"
        else:
            try:
                data = self.credential_file.read_bytes()
                text = data.decode("utf-16" if data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
            except (OSError, UnicodeError) as error:
                cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
                raise Unusable(f"the file in {what.lower()}-source cannot be read: {cause}") from None
            advice = f"the file in {what.lower()}-source is empty"
        if not text.strip():
            raise Unusable(f"there is no {what}: {advice}")
        return text.strip()

    def at_version(self, version: int | None) -> "KeyUrl":
        others = tuple(each for each in self.query if each[0] != "version")
        return self._replace(query=others if version is None else (*others, ("version", b"%d" % version)))

    def successor(self) -> "KeyUrl":
        """Return the URL for a new key beside this one: the same name, with a random suffix."""
        name = _GENERATION.sub(b"", dict(self.path).get("object", b"partseal")) + b"." + os.urandom(4).hex().encode()
        place = tuple(each for each in self.path if each[0] not in ("object", "id"))
        return self.at_version(None)._replace(path=(*place, ("object", name)))


def is_key_url(text: str) -> bool:
    return bool(_SCHEME.match(text))


def next_place(wanted: str | None, present: KeyUrl | None) -> KeyUrl | None:
    """Return where a new key goes; None is a file. A key leaves custody only if that is asked for."""
    if wanted is None:
        return present and present.successor()
    return None if wanted.strip().lower() == FILE else KeyUrl.parse(wanted)


def _pkcs11(text: str) -> KeyUrl:
    """RFC 7512."""
    path, _, query = text[len("pkcs11:") :].partition("?")
    if "pin-value" in text.lower():
        raise InputError(f"a key's URL is stored, so it may not have pin-value: give pin-source, or set {PIN_VARIABLE}")
    url = KeyUrl(None, _attributes(path, ";", _PKCS11_PATH), _attributes(query, "&", ("module-path", "pin-source")))
    if not (url.get("object") or url.get("id")):
        raise InputError("a pkcs11: URL must name its key, as in pkcs11:token=NAME;object=KEY?module-path=FILE")
    if not url.get("module-path"):
        raise InputError("a pkcs11: URL must name its module, as in pkcs11:token=NAME;object=KEY?module-path=FILE")
    return url


def _transit(text: str) -> KeyUrl:
    try:
        parts = urlsplit(text)
        found = parts.hostname and parts.port != 0 and not parts.fragment and _TRANSIT_PATH.fullmatch(parts.path)
    except ValueError:
        found = None
    if not found or re.search(r"\s", parts.netloc):
        raise InputError("a transit URL is written transit://HOST:PORT/MOUNT/KEY")
    if "@" in parts.netloc:
        raise InputError(f"a key's URL is stored, so it may hold no token: give token-source, or set {TOKEN_VARIABLE}")
    plain = parts.scheme == "transit+http"
    if plain and not is_local(parts.hostname or ""):
        raise InputError("transit+http:// would send the token unencrypted, so it is only for loopback; use transit://")
    url = KeyUrl(
        f"{'http' if plain else 'https'}://{parts.netloc}",
        (("mount", found[1].encode()), ("object", found[2].encode())),
        _attributes(parts.query, "&", ("token-source", "ca", "namespace", "version")),
    )
    if not re.fullmatch(r"[1-9][0-9]{0,8}", url.get("version") or "1"):
        raise InputError("in a key's URL, version is a number from 1")
    return url


def is_local(host: str) -> bool:
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return host == "localhost"


def _attributes(text: str, separator: str, known: tuple[str, ...]) -> tuple[tuple[str, bytes], ...]:
    found: dict[str, bytes] = {}
    for each in filter(None, text.split(separator)):
        name, equals, value = each.partition("=")
        name = name.strip().lower()
        if name not in known or not equals:
            shown = f'"{name}"' if equals and re.fullmatch(r"[a-z-]{1,24}", name) else "an attribute"
            side = "before" if separator == ";" else "after"
            raise InputError(f'a key\'s URL has {shown} that is unknown {side} the "?"; there are: {", ".join(known)}')
        if name in found:
            raise InputError(f'a key\'s URL has "{name}" twice')
        # p11tool prints empty attributes, and an empty one of ours is most likely an unset shell variable.
        if not value and name in ("object", *_FILES):
            raise InputError(f'in a key\'s URL, "{name}" is empty; is a shell variable not set?')
        found[name] = unquote_to_bytes(os.fsencode(value))
    return tuple(found.items())


def _absolute(name: str, value: bytes) -> bytes:
    path = os.path.abspath(os.path.expanduser(re.sub(rb"\Afile:(//(localhost)?(?=/))?", b"", value)))
    if b"\0" in path or re.match(rb"\||(?!file:)[a-z]+:", value):
        raise InputError(f'in a key\'s URL, "{name}" must be the path of a file')
    return path
