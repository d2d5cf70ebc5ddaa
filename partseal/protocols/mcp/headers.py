"""A request's headers. Those that mirror its body are written anew from what was cleared."""

import re
from base64 import b64encode
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from partseal.model.errors import Denied, Malformed, NotFound
from partseal.model.part import Json
from partseal.protocols.faults import Fault
from partseal.protocols.mcp.shapes import REVISION
from partseal.protocols.messages import Headers
from partseal.protocols.values import decode_base64

MISMATCH = "header.mismatch"
SESSION, VERSION = "mcp-session-id", "mcp-protocol-version"
SESSION_ID = re.compile(r"[!-~]{1,1024}")

_Path: TypeAlias = tuple[str, ...]

_NAMED_BY = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}
_PARAMETER = re.compile(r"mcp-param-[\w!#$%&'*+.^`|~-]{1,64}", re.ASCII)
_MAX_MIRRORS = 32
_WRAPPED = re.compile(r"=\?base64\?(.*)\?=")
_LOOPBACK = re.compile(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:[0-9]{1,5})?")


class Heading(NamedTuple):
    kept: Headers
    mirrors: dict[str, list[_Path]]  # for each header, the places in `params` that had its value

    def written(self, params: Json) -> Headers:
        headers = dict(self.kept)
        cleared = dict(_scalars(params)) if self.mirrors else {}
        for name, paths in self.mirrors.items():
            if (value := next((cleared[path] for path in paths if path in cleared), None)) is not None:
                headers[name] = _wrap(value)
        return headers


def read_heading(headers: Headers, method: str | None, params: Json) -> Heading:
    if "origin" in headers and not _LOOPBACK.fullmatch(headers["origin"]):
        # The server is not shown this header, so its duty to check it falls to this node.
        raise Denied("origin.not-allowed", "a web page from another host cannot call this server")
    accept = headers.get("accept", "*/*").lower()
    accepted = [each for each in ("application/json", "text/event-stream") if each in accept or "*/*" in accept]
    kept = {"accept": ", ".join(accepted)}
    if SESSION in headers:
        if not SESSION_ID.fullmatch(headers[SESSION]):
            raise NotFound("task.not-found")
        kept[SESSION] = headers[SESSION]
    if VERSION in headers:
        if not re.fullmatch(REVISION, version := headers[VERSION].strip()):
            raise Fault("expected a revision of the protocol", "MCP-Protocol-Version")
        kept[VERSION] = version
    if method is not None and "mcp-method" in headers:
        if headers["mcp-method"].strip() != method:
            raise Malformed(MISMATCH, "the header Mcp-Method is not the body's method")
        kept["mcp-method"] = method
    mirrors = _mirrors(headers, params) if method == "tools/call" else {}
    if method in _NAMED_BY and "mcp-name" in headers:
        if _unwrap(headers["mcp-name"]) != (params.get(_NAMED_BY[method]) or ""):
            raise Malformed(MISMATCH, f"the header Mcp-Name is not the body's {_NAMED_BY[method]}")
        mirrors["mcp-name"] = [(_NAMED_BY[method],)]
    return Heading(kept, mirrors)


def is_current(headers: Headers) -> bool:
    """Say whether a request is of a revision without sessions."""
    return headers.get(VERSION, "") >= "2026-07-28"


def _mirrors(headers: Headers, params: Json) -> dict[str, list[_Path]]:
    """A header that mirrors no argument goes no further, and a server that needs it says so."""
    values = {name: _unwrap(value) for name, value in headers.items() if _PARAMETER.fullmatch(name)}
    if len(values) > _MAX_MIRRORS:
        raise Fault(f"at most {_MAX_MIRRORS} arguments may be mirrored into headers")
    scalars = [*_scalars(params.get("arguments"), ("arguments",))] if values else []
    found = {name: [path for path, each in scalars if each == value] for name, value in values.items()}
    # Two arguments with one value may be filtered differently. The header is most likely named after its own.
    return {
        name: sorted(paths, key=lambda path: not name.endswith(path[-1].lower().replace("_", "-")))
        for name, paths in found.items()
        if paths
    }


def _scalars(value: Json, path: _Path = ()) -> Iterator[tuple[_Path, str]]:
    if type(value) is dict:
        for key, each in value.items():
            yield from _scalars(each, (*path, key))
    elif type(value) in (str, int, float, bool):
        yield path, str(value).lower() if type(value) is bool else str(value)


def _unwrap(value: str) -> str | None:
    if not (found := _WRAPPED.fullmatch(value := value.strip(" \t"))):
        return value
    try:
        content, usual = decode_base64(found[1], url_safe=False)
        return content.decode() if usual == found[1] else None
    except (Fault, UnicodeDecodeError):
        return None


def _wrap(value: str) -> str:
    if value.isascii() and value.isprintable() and value == value.strip() and not _WRAPPED.fullmatch(value):
        return value
    return f"=?base64?{b64encode(value.encode()).decode()}?="
