"""The one place that opens connections. They all go to the URL's host and port, and their number is bounded.

No proxy is used and no redirect is followed. A request goes out over TLS only once the server's certificate has been
verified, so a token never reaches a server that the operator does not trust.
"""

from __future__ import annotations

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Literal, NamedTuple
from urllib.parse import quote, urlsplit

import h11
from cryptography.hazmat.primitives.serialization import Encoding

from partseal.model.errors import InputError
from partseal.probe.credentials import Certificate, Credentials, Identity
from partseal.probe.leaks import is_loopback
from partseal.probe.outcomes import Inconclusive

MAX_CONNECTIONS = 300
MAX_ANSWER = 4 << 20
_CHUNK = 1 << 18
_PAUSE_BEFORE_PADDING = 0.5

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Request(NamedTuple):
    method: str
    path: str
    headers: Mapping[str, str] = {}
    body: bytes = b""
    padding: int = 0  # spaces that follow the body, made as they are sent
    whole: bool = False  # read an event stream to its end, and not only its first event


class Answer(NamedTuple):
    """An HTTP answer, or the way in which the server ended the connection without one."""

    status: int = 0
    headers: Mapping[str, str] = {}
    body: bytes = b""
    ending: Literal["alert", "dropped"] | None = None
    alert: str = ""

    @property
    def streams(self) -> bool:
        return self.headers.get("content-type", "").startswith("text/event-stream")


class Endpoint:
    """Raises Inconclusive for whatever says nothing about the server: no connection, no trust, or no answer in time."""

    def __init__(self, url: str, credentials: Credentials, timeout: float) -> None:
        try:
            parts = urlsplit(url)
            self.tls = parts.scheme == "https"
            self.host = (parts.hostname or "").encode("idna").decode()
            self.port = parts.port if parts.port is not None else 443 if self.tls else 80
        except ValueError:
            raise InputError("the URL's host or port cannot be read") from None
        if parts.scheme not in ("http", "https") or not self.host or not self.host.isprintable() or " " in self.host:
            raise InputError("the URL needs a scheme and a host, as in https://localhost:8443/")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise InputError("the URL cannot have a user, a query or a fragment, since reports show it")
        if not self.tls and not is_loopback(self.host) and credentials.all_tokens():
            raise InputError("a token is sent without TLS only to this machine; leave it out, or use an https URL")
        self.authority = (f"[{self.host}]" if ":" in self.host else self.host) + (f":{self.port}" if parts.port else "")
        self.origin = f"{parts.scheme}://{self.authority}"
        self.path = quote(parts.path, safe="/%:@!$&'()*+,;=") or "/"
        self.timeout = timeout
        self.connections = 0
        self._roots = "".join(root.public_bytes(Encoding.PEM).decode() for root in credentials.roots)
        self._contexts: dict[Certificate | None, ssl.SSLContext] = {}
        self._nonce: str | None = None

    def below(self, path: str) -> str:
        return self.path.rstrip("/") + path

    def new_context(self, certificate: Certificate | None, roots: str | None = None) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.hostname_checks_common_name = False
        if roots or self._roots:
            context.load_verify_locations(cadata=roots or self._roots)
        else:
            context.load_default_certs()
        if certificate:
            try:
                certificate.load_into(context)
            except ssl.SSLError as error:
                raise Inconclusive(f"the local TLS library cannot offer this certificate: {_reason(error)}") from None
        return context

    def sign(self, request: Request, identity: Identity, age: float = 0) -> Request:
        """Add the identity's token and proof, unless the request has them already."""
        headers = identity.headers(request.method, self.origin + request.path, nonce=self._nonce, age=age)
        return request._replace(headers={**headers, **request.headers})

    async def ask(
        self,
        request: Request,
        identity: Identity,
        *,
        plain: bool = False,
        via: socket.socket | None = None,
        meanwhile: Callable[[Answer], Awaitable[None]] | None = None,
    ) -> Answer:
        """Make one exchange on a new connection. `meanwhile` gets the answer while its stream is still open."""
        certificate = identity.certificate
        if certificate not in self._contexts:
            self._contexts[certificate] = self.new_context(certificate)
        try:
            async with self.connect(self._contexts[certificate] if self.tls and not plain else None, via) as streams:
                answer = await self._converse(self.sign(request, identity), *streams)
                self._nonce = answer.headers.get("dpop-nonce", self._nonce)
                if meanwhile:
                    await meanwhile(answer)
        except ssl.SSLCertVerificationError as error:
            raise Inconclusive(f"nothing was sent, as the server is not trusted: {error.verify_message}") from None
        except (OSError, h11.RemoteProtocolError) as error:
            reason = _reason(error) if isinstance(error, ssl.SSLError) else ""
            if "alert" in reason:
                return Answer(ending="alert", alert=reason.partition("alert ")[2])
            return Answer(ending="dropped")
        return answer

    @asynccontextmanager
    async def connect(
        self, context: ssl.SSLContext | None = None, via: socket.socket | None = None
    ) -> AsyncIterator[Streams]:
        """Yield a connection, for no longer than the time-out. `via` is a socket that leads to the endpoint."""
        if self.connections >= MAX_CONNECTIONS:
            raise Inconclusive(f"the run has used up its {MAX_CONNECTIONS} connections")
        self.connections += via is None
        try:
            async with asyncio.timeout(self.timeout):
                try:
                    opening = (
                        asyncio.open_connection(sock=via) if via else asyncio.open_connection(self.host, self.port)
                    )
                    reader, writer = await opening
                except OSError as error:
                    cause = "the name does not resolve" if isinstance(error, socket.gaierror) else "nothing accepts it"
                    raise Inconclusive(f"no connection to {self.authority}: {cause}") from None
                try:
                    if context:
                        await writer.start_tls(context, server_hostname=self.host)
                    yield reader, writer
                finally:
                    writer.transport.abort()
        except TimeoutError:
            raise Inconclusive(f"no answer within {self.timeout:.2g} s") from None

    async def _converse(self, request: Request, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> Answer:
        http = h11.Connection(h11.CLIENT)
        headers = {"host": self.authority, "user-agent": "partseal-probe", **request.headers}
        if request.method == "POST":
            headers["content-length"] = str(len(request.body) + request.padding)
        writer.write(http.send(h11.Request(method=request.method, target=request.path, headers=[*headers.items()])))
        writer.write(request.body)
        padding = asyncio.create_task(_pad(writer, request.padding))
        try:
            return await _read(http, reader, whole=request.whole)
        finally:
            padding.cancel()


async def _pad(writer: asyncio.StreamWriter, size: int) -> None:
    # A server that refuses by Content-Length gets time to say so, and is then spared the rest.
    if size > _CHUNK:
        await asyncio.sleep(_PAUSE_BEFORE_PADDING)
    with suppress(OSError):
        for sent in range(0, size, _CHUNK):
            if writer.is_closing():
                return
            writer.write(b" " * min(_CHUNK, size - sent))
            await writer.drain()
            await asyncio.sleep(0)


async def _read(http: h11.Connection, reader: asyncio.StreamReader, *, whole: bool) -> Answer:
    status, body = 0, bytearray()
    headers: dict[str, str] = {}
    try:
        while not isinstance(event := http.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                http.receive_data(await reader.read(_CHUNK))
            elif isinstance(event, h11.Response):
                status, headers = event.status_code, _joined(event.headers)
            elif isinstance(event, h11.Data):
                body += event.data
                to_first = not whole and Answer(headers=headers).streams
                if len(body) > MAX_ANSWER or (to_first and any(events(bytes(body)))):
                    break
            elif not isinstance(event, h11.InformationalResponse):
                return Answer(ending="dropped")
    except (OSError, h11.RemoteProtocolError):
        # An answer that breaks off was still an answer, and must not count as hanging up.
        if not status:
            raise
    return Answer(status, headers, bytes(body))


def _joined(pairs: Iterable[tuple[bytes, bytes]]) -> dict[str, str]:
    values: dict[str, list[str]] = {}
    for name, value in pairs:
        values.setdefault(name.decode(), []).append(value.decode("latin-1"))
    return {name: ", ".join(each) for name, each in values.items()}


def events(stream: bytes) -> Iterator[bytes]:
    """Yield the data of each whole server-sent event that has any."""
    for event in stream.replace(b"\r\n", b"\n").replace(b"\r", b"\n").split(b"\n\n")[:-1]:
        if data := b"\n".join(line[5:] for line in event.split(b"\n") if line.startswith(b"data:")).strip():
            yield data


def _reason(error: ssl.SSLError) -> str:
    return (getattr(error, "reason", None) or "unknown").lower().replace("_", " ")
