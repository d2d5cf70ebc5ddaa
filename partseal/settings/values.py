"""The kinds of value that a node's settings take. No message here repeats a value, which may hold a password."""

import math
import re
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any, TypeVar
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, ByteSize, TypeAdapter, ValidationError

from partseal.model.formula import fold

_T = TypeVar("_T")
_SPAN = re.compile(r"(\d+(?:\.\d+)?)\s*([a-z]*)")
_UNITS = {
    **dict.fromkeys(("ms", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_TEN_YEARS = 3650 * 86400
_USUAL_PORTS = (("http", ":80"), ("https", ":443"))
_BYTES = TypeAdapter(ByteSize)
_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):([0-9]{1,5})")


def split_address(address: str) -> tuple[str, int]:
    """Return the host and port of `HOST:PORT` or `[IPv6]:PORT`."""
    found = _ADDRESS.fullmatch(address)
    if not found or not 0 < int(found[3]) < 65536:
        raise ValueError("expected HOST:PORT with a port from 1 to 65535, such as 127.0.0.1:8443 or [::1]:8443")
    return found[1] or found[2], int(found[3])


def is_url(location: str) -> bool:
    return "://" in location


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _address(value: object) -> str:
    split_address(address := str(value).strip())
    return address


def _seconds(value: object) -> float:
    seconds = math.nan
    if isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    elif isinstance(value, str) and (found := _SPAN.fullmatch(value.strip().lower())) and found[2] in _UNITS:
        seconds = float(found[1]) * _UNITS[found[2]]
    if not 0 < seconds <= _TEN_YEARS:
        raise ValueError("expected a time above zero and within ten years, such as 30s, 5 min, 24h or 30 days")
    return seconds


def _size(value: object) -> int:
    # pydantic reads "1,5 MiB" as one byte, and "Mb" as megabytes, so the shape is checked first.
    if re.fullmatch(r"\d+(\.\d+)?\s*([kmg]i?b)|\d+\s*b?", str(value).strip(), re.IGNORECASE):
        try:
            if size := int(_BYTES.validate_python(str(value))):
                return size
        except (ValidationError, OverflowError):
            pass
    raise ValueError("expected a size above zero, such as 65536, 512 KiB or 64 MiB")


def _count(value: object) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", str(value).strip()) or not (count := int(str(value))):
        raise ValueError("expected a whole number above zero")
    return count


def _name(value: object) -> str:
    name = fold(str(value).strip()) if isinstance(value, str | int) and not isinstance(value, bool) else ""
    if not name or not name.isprintable():
        raise ValueError("expected a principal's name")
    return name


def _path(value: object) -> Path:
    if not isinstance(value, str | Path) or not str(value).strip() or "\0" in str(value):
        raise ValueError("expected a path")
    return Path(value).expanduser() if str(value).startswith("~/") else Path(value)


def _url(*schemes: str, or_path: bool = False, secret: bool = False, trim: bool = True) -> BeforeValidator:
    wanted = f"expected {'a path, or ' if or_path else ''}a URL that starts with " + " or ".join(
        f"{scheme}://" for scheme in schemes
    )

    def check(value: object) -> str:
        text = str(value).strip()
        if or_path and not is_url(text):
            return str(_path(value))
        try:
            url = urlsplit(text)
            usable = url.scheme in schemes and (secret or (url.hostname and url.port != 0))
        except ValueError:
            usable = False
        if not usable or re.search(r"[\x00-\x20\x7f]", text):
            raise ValueError(wanted)
        if not secret and (url.username is not None or url.fragment or (url.query and not or_path)):
            raise ValueError("this URL cannot have a user, a password, a query or a fragment")
        text = url.scheme + text[len(url.scheme) :]
        return text.rstrip("/") if trim and not or_path else text

    return BeforeValidator(check)


def _listed(value: object) -> object:
    if isinstance(value, str) and re.search(r"[,;\n]", value.strip()):
        raise ValueError('this could be one value or several: write it as a list, such as ["a", "b"]')
    return [value] if isinstance(value, str | int) else value


def _distinct_names(entries: Any) -> Any:
    if isinstance(entries, dict) and len({fold(str(name).strip()) for name in entries}) < len(entries):
        raise ValueError("two of these names differ only in letter case")
    return entries


def _route(value: str) -> str:
    found = re.fullmatch(r"([A-Za-z]+)\s+(/\S*)", value.strip())
    if not found:
        raise ValueError('expected a method and a path, such as "GET /healthz"')
    return f"{found[1].upper()} {found[2]}"


def _header(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]+", value.strip()):
        raise ValueError("expected the name of an HTTP header")
    return value.strip().lower()


def _key_header(header: str) -> str:
    if header.startswith(("partseal-", "a2a-", "content-", "mcp-")) or header in ("host", "transfer-encoding"):
        raise ValueError("this header has another use")
    return header


def _private_on_the_way(url: str) -> str:
    if url.startswith("http:") and not is_loopback(urlsplit(url).hostname or ""):
        raise ValueError("plain HTTP would show the calls to the network: use https://, or a loopback address")
    return url


def _grpc_has_a_port_alone(url: str) -> str:
    if url.startswith("grpc") and (urlsplit(url).path or urlsplit(url).port is None):
        raise ValueError("a gRPC URL has a port and no path, such as grpc://127.0.0.1:50051")
    return url


def _word(value: object) -> str:
    if not isinstance(value, str | int | float | Path) or "\0" in str(value):
        raise ValueError("expected a text")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _command(value: object) -> object:
    if not isinstance(value, list | tuple) or not value or (len(value) == 1 and " " in Path(str(value[0])).name):
        raise ValueError('expected the program and its arguments as a list, such as ["python", "server.py"]')
    return value


def _variable_name(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", value):
        raise ValueError("expected the name of an environment variable")
    return value


def _origin(value: str) -> str:
    """Return a page's origin as a browser spells it."""
    found = re.fullmatch(r"([a-z][a-z0-9+.-]*)://([a-z0-9._-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?/?", value.strip().lower())
    if not found:
        raise ValueError("expected a scheme and a host in ASCII, with no path or *, such as https://app.example")
    return f"{found[1]}://{found[2]}" + ("" if found.group(1, 3) in _USUAL_PORTS else found[3] or "")


def _url_path(value: str) -> str:
    if not re.fullmatch(r"(/[^\s?#]*)?", value):
        raise ValueError('expected a path that starts with "/"')
    return value


Address = Annotated[str, BeforeValidator(_address)]
Count = Annotated[int, BeforeValidator(_count)]
File = Annotated[Path, BeforeValidator(_path)]
HeaderName = Annotated[str, AfterValidator(_header)]
KeyHeader = Annotated[HeaderName, AfterValidator(_key_header)]
Listed = Annotated[list[_T], BeforeValidator(_listed)]
Name = Annotated[str, BeforeValidator(_name)]
ByName = Annotated[dict[Name, _T], BeforeValidator(_distinct_names)]
Origin = Annotated[str, AfterValidator(_origin)]
Route = Annotated[str, AfterValidator(_route)]
Seconds = Annotated[float, BeforeValidator(_seconds)]
Size = Annotated[int, BeforeValidator(_size)]
UrlPath = Annotated[str, AfterValidator(_url_path)]
VariableName = Annotated[str, AfterValidator(_variable_name)]
Word = Annotated[str, BeforeValidator(_word)]
Command = Annotated[list[Word], BeforeValidator(_command)]
# An MCP server at /mcp/ redirects /mcp, so the last slash stays.
ServiceUrl = Annotated[str, _url("http", "https", trim=False), AfterValidator(_private_on_the_way)]
HttpUrl = Annotated[str, _url("http", "https")]
AgentUrl = Annotated[str, _url("http", "https", "grpc", "grpcs"), AfterValidator(_grpc_has_a_port_alone)]
HttpsUrl = Annotated[str, _url("https")]
IssuerUrl = Annotated[str, _url("https", trim=False)]  # a token's `iss` must equal it, last slash included
KeySetLocation = Annotated[str, _url("https", or_path=True)]
PolicyLocation = Annotated[str, _url("http", "https", or_path=True)]
StateLocation = Annotated[str, _url("valkey", "valkeys", or_path=True, secret=True)]
AuditLocation = Annotated[str, _url("postgresql", "postgres", or_path=True, secret=True)]
