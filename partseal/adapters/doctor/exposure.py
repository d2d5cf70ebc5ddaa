"""Whether a caller can reach the agent without going through its edge."""

import http.client
import socket
import ssl
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

from yarl import URL

from partseal.adapters.doctor.findings import Finding, fault, ok, warning
from partseal.settings.config import Config
from partseal.settings.values import is_loopback

_TIMEOUT = 5
_LISTENING = "0A"
_CLOSE_IT = "make it listen on 127.0.0.1 alone, or have it demand the key in `upstream-key-file`"


def exposure(config: Config) -> Iterator[Finding]:
    if not config.upstream:
        return
    url = URL(config.upstream)
    host, port = url.raw_host or "", url.port or 0
    if not _connects(host, port):
        advice = "start it, or mend `upstream`; then run this again, to see who else can reach it"
        yield fault("agent", f"the agent at {url} takes no connection", advice)
        return
    exposed = _other_addresses(port) if is_loopback(host) else {host: host}
    if not exposed:
        yield ok("agent", "it listens on loopback alone, so only this machine's programs can go round its edge")
    for shown, address in exposed.items():
        place = f"{shown}, port {port}"
        has_credential = config.upstream_key_file or "authorization" in config.pass_headers or url.scheme == "https"
        # An agent to which the edge shows no credential takes anybody's call.
        status = _status(url, address) if has_credential else 200
        if status is None or status in (401, 403):
            yield ok("agent", f"it listens on {place}, and turns away a caller with no credential")
        elif status < 400 or not config.upstream_key_file:
            yield fault("agent", f"the agent can be reached without its edge, on {place}", _CLOSE_IT)
        else:
            text = f"the agent listens on {place}, and answers {status}, not 401, to a caller with no key"
            yield warning("agent", text, _CLOSE_IT)


def _other_addresses(port: int) -> dict[str, str]:
    """Return this machine's addresses, beyond loopback, on which the port is open: each with the one to call it at."""
    found = {}
    for address in _listeners(port) if Path("/proc/net/tcp").exists() else _own_addresses():
        if address.is_unspecified:
            found[f"every address ({address})"] = "127.0.0.1" if address.version == 4 else "::1"
        elif not (getattr(address, "ipv4_mapped", None) or address).is_loopback:
            found[str(address)] = str(address)
    return {shown: address for shown, address in found.items() if _connects(address, port)}


def _listeners(port: int) -> Iterator[IPv4Address | IPv6Address]:
    for table in filter(Path.exists, (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))):
        for line in table.read_text().splitlines()[1:]:
            _, local, _, state, *_ = line.split()
            words, _, number = local.partition(":")
            if state == _LISTENING and int(number, 16) == port:
                # Linux prints an address as 32-bit words in the machine's own byte order.
                pieces = (int(words[at : at + 8], 16).to_bytes(4, sys.byteorder) for at in range(0, len(words), 8))
                yield ip_address(b"".join(pieces))


def _own_addresses() -> Iterator[IPv4Address | IPv6Address]:
    """The host's name may resolve to another machine, but only this one's addresses can be bound."""
    with suppress(OSError):
        for family, *_, (host, *_) in socket.getaddrinfo(socket.gethostname(), 0, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family) as trial:
                trial.bind((host, 0))
                yield ip_address(host)


def _connects(host: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((host, port), _TIMEOUT):
        return True
    return False


def _status(url: URL, host: str) -> int | None:
    """Ask as a stranger would, who has no credential and need not care whom it talks to. None is no answer."""
    connection = http.client.HTTPConnection(host, url.port, _TIMEOUT)
    if url.scheme == "https":
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(host, url.port, timeout=_TIMEOUT, context=context)
    with closing(connection), suppress(OSError, http.client.HTTPException):
        connection.request("GET", url.raw_path)
        return connection.getresponse().status
    return None
