"""Calls out of this node: to its agent, neighbouring nodes, services and webhooks. No redirect is ever followed."""

from __future__ import annotations

import asyncio
import math
import ssl
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import aiohttp
from cachetools import LRUCache, TTLCache
from yarl import URL

from partseal.crypto.frames import UnknownEncapsulation, encapsulation_ids, encode_head, encode_packet
from partseal.crypto.packet import Packet
from partseal.crypto.roster import Roster
from partseal.identity import tls
from partseal.keys.home import Folder
from partseal.model.errors import BadUpstream, InputError, MissingExtra, Unauthenticated
from partseal.model.part import EXTENSION
from partseal.node.exchange import CALLER_HEADER, FRAMES, LARGE, Answer, Broken, Unreachable, plain_headers
from partseal.node.inflow import Bodies
from partseal.node.plain_http import Pool, broke, unreachable
from partseal.node.socket_links import open_socket
from partseal.node.upstream_key import UpstreamKey
from partseal.protocols.messages import Headers, HttpRequest
from partseal.protocols.sockets import OPEN_SOCKET
from partseal.settings.config import Config, Peer
from partseal.settings.egress import https_proxy, proxy_for

if TYPE_CHECKING:
    from partseal.node.grpc_agent import GrpcAgent

CONNECT_TIMEOUT = 5.0
_AVOID_SECONDS = 3.0  # how long other paths are preferred to a node that was just found down
_AGREEMENT_SECONDS = 30.0
_KNOWN_ENCAPSULATIONS = 256
# Under the five seconds after which uvicorn and Node close an idle connection, so that no call races that.
_KEEP_ALIVE = 4.0
_PAUSES_UVICORN = 65536  # it stops reading a longer body until the app asks for more
_WEBHOOK_TIMEOUT = aiohttp.ClientTimeout(total=30, connect=CONNECT_TIMEOUT)


class Links(Mapping[str, "Link"]):
    """The neighbours by name, and the connections that all outgoing calls share."""

    def __init__(self, config: Config, folder: Folder, roster: Callable[[], Roster]) -> None:
        self.config, self.folder, self.roster = config, folder, roster
        self.upstream_key = UpstreamKey(config)
        self._links = {name: Link(self, name, peer) for name, peer in config.peers.items()}
        self._down: TTLCache[str, None] = TTLCache(math.inf, _AVOID_SECONDS)
        self._stamp: object = None
        self._agent_tls: ssl.SSLContext | None = None
        self._webhook_tls: ssl.SSLContext | None = None
        self.service_tls: dict[str, ssl.SSLContext] = {}
        self._grpc_agents: dict[str, GrpcAgent] = {}
        self._grpc_url = config.upstream if str(config.upstream).startswith("grpc") else None
        if self._grpc_url:
            self._grpc_agent(self._grpc_url)
        self.renew()
        self._plain = Pool(CONNECT_TIMEOUT, _KEEP_ALIVE)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE),
            timeout=aiohttp.ClientTimeout(total=None, connect=CONNECT_TIMEOUT),
            cookie_jar=aiohttp.DummyCookieJar(),
            # The wire layer undoes codings itself, within the size limit.
            auto_decompress=False,
            skip_auto_headers=("user-agent", "accept-encoding", "content-type"),
        )

    def __getitem__(self, name: str) -> Link:
        return self._links[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._links)

    def __len__(self) -> int:
        return len(self._links)

    def renew(self) -> None:
        """After a new certificate or a revocation, use new connections: the old ones were checked against neither."""
        stamp = (tls.stamp(self.config, self.folder), self.roster().version)
        if stamp == self._stamp:
            return
        for link in self._links.values():
            link.context = _only_to(link.proxy or link.name, self)
        if self.config.upstream and self.config.upstream.startswith("https:"):
            self._agent_tls = tls.client_context(self.config, self.folder)
            self._agent_tls.load_default_certs()
        for agent in self._grpc_agents.values():
            agent.renew()
        self.service_tls = {
            name: _to_service(name, service.ca, self)
            for name, service in self.config.services.items()
            if str(service.url).startswith("https:")
        }
        if self.config.webhook_hosts and self._webhook_tls is None:
            https_proxy()  # a proxy that cannot be used should stop the start
            try:
                self._webhook_tls = ssl.create_default_context(cafile=self.config.webhook_ca)
            except OSError:
                raise InputError(f"{self.config.webhook_ca}: webhook-ca must be a file of PEM certificates") from None
        self._stamp = stamp

    def mark_down(self, name: str) -> None:
        self._down[name] = None

    def lately_down(self) -> set[str]:
        return set(self._down)

    async def upstream(self, request: HttpRequest, caller: str) -> Answer:
        """The gateway's agent."""
        if self._grpc_url:
            return await self.upstream_by_grpc(self._grpc_url, request, caller)
        return await self.upstream_key.ask(self._upstream, request, caller)

    async def upstream_by_grpc(self, url: str, request: HttpRequest, caller: str) -> Answer:
        request.headers[CALLER_HEADER] = _header_text(caller)
        try:
            agent = self._grpc_agent(url)
        except InputError as error:
            raise Unreachable(str(error) if isinstance(error, MissingExtra) else "no TLS towards the agent") from None
        return await self.upstream_key.ask(agent.ask, request, caller)

    def _grpc_agent(self, url: str) -> GrpcAgent:
        if url not in self._grpc_agents:
            try:
                from partseal.node.grpc_agent import GrpcAgent
            except ImportError:
                raise MissingExtra("an agent that speaks gRPC", "grpc") from None
            self._grpc_agents[url] = GrpcAgent(url, self.config, self.folder)
        return self._grpc_agents[url]

    async def _upstream(self, request: HttpRequest, caller: str) -> Answer:
        request.headers[CALLER_HEADER] = _header_text(caller)
        if len(request.body) > _PAUSES_UVICORN:
            # asyncio would run the connection's next request with this one's context variables. OpenTelemetry then
            # ignores that request's `traceparent`, and what the agent reads for it would mark the wrong context.
            request.headers["connection"] = "close"
        url = _url(self.config.upstream or "", request.target)
        return await self.send(request.method, url, request.headers, request.body, self._agent_tls)

    async def post_to_webhook(self, url: URL, headers: Headers, body: bytes) -> int:
        answer = await self.send(
            "POST", url, headers, body, self._webhook_tls, timeout=_WEBHOOK_TIMEOUT, proxy=proxy_for(url)
        )
        answer.close()
        return answer.status

    async def send(
        self, method: str, url: URL, headers: Headers, body: Any, context: ssl.SSLContext | None, **options: Any
    ) -> Answer:
        if url.scheme == "http" and method != OPEN_SOCKET and type(body) is bytes and not any(options.values()):
            return await self._plain.send(method, url, headers, body)
        if type(body) is bytes and len(body) > LARGE:
            headers["content-length"], body = str(len(body)), _in_slices([body])
        try:
            if method == OPEN_SOCKET:
                most = min(self.config.limits.max_frame, self.config.limits.max_body)
                return await open_socket(url, headers, context, options.get("proxy"), most, CONNECT_TIMEOUT)
            response = await self._session.request(
                method, url, headers=headers, data=body or None, ssl=context or True, allow_redirects=False, **options
            )
        except aiohttp.ClientSSLError:
            raise Unreachable("the next hop did not prove in TLS that it is the expected principal") from None
        except aiohttp.ClientHttpProxyError as error:
            raise Unreachable(f"the proxy in HTTPS_PROXY answered {error.status}") from None
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            raise unreachable() from None
        except (aiohttp.ClientError, OSError):
            raise broke() from None

        async def read() -> bytes:
            try:
                return await response.content.readany()
            except (aiohttp.ClientError, OSError):
                raise broke() from None

        return Answer(response.status, plain_headers(response.raw_headers), read, response.release)

    async def close(self) -> None:
        self._plain.close()
        await self._session.close()
        for agent in self._grpc_agents.values():
            await agent.close()


class Link:
    """One neighbour. Nothing is sent until its certificate has shown it to be that principal."""

    context: ssl.SSLContext

    def __init__(self, links: Links, name: str, peer: Peer) -> None:
        self._links, self._base = links, peer.url
        self.name, self.proxy = name, peer.proxy
        self._url = URL(peer.url + "/")
        self._known: LRUCache[bytes, None] = LRUCache(_KNOWN_ENCAPSULATIONS)
        self._agreed, self._agreed_until = True, 0.0

    async def has_extension(self) -> bool:
        """Ask whether the neighbour is a partseal node. Behind a proxy it has to be, since the proxy sees all."""
        if self.proxy is None and time.monotonic() >= self._agreed_until:
            asking = {"a2a-extensions": EXTENSION}
            try:
                async with asyncio.timeout(min(2 * CONNECT_TIMEOUT, self._links.config.limits.agent_timeout)):
                    answer = await self._links.send("OPTIONS", self._url, asking, b"", self.context)
            except (BadUpstream, TimeoutError):
                return True
            answer.close()
            if answer.status in (502, 503, 504):
                return True
            # A node that is busy or refuses this caller still names the extension.
            self._agreed = EXTENSION in map(str.strip, answer.headers.get("a2a-extensions", "").split(","))
            self._agreed_until = time.monotonic() + _AGREEMENT_SECONDS
        return self._agreed

    async def as_agent(self, request: HttpRequest, caller: str) -> Answer:
        """The neighbour as a plain agent, over its own TLS connection."""
        request.headers[CALLER_HEADER] = _header_text(caller)
        url = _url(self._base, request.target)
        return await self._links.send(request.method, url, request.headers, request.body, self.context)

    async def post(self, packet: Packet, headers: Headers, bodies: Bodies | None = None) -> Answer:
        """Send a packet. If the connection fails, another path may be tried: the last edge runs a message only once."""
        headers = {**headers, "content-type": FRAMES, "a2a-extensions": EXTENSION}
        try:
            if bodies is not None:
                head = encode_head(packet)
                return await self._post(headers, bodies.behind(head), len(head) + bodies.size)
            answer = await self._post_whole(headers, encode_packet(packet, self._known))
            if answer.status == UnknownEncapsulation.status:
                answer.close()
                self._known.clear()
                answer = await self._post_whole(headers, encode_packet(packet))
        except BadUpstream as error:
            if bodies is not None and bodies.failure is not None:
                raise bodies.failure from None
            raise error if isinstance(error, Unreachable) else Broken(error.reason) from None
        self._known.update(dict.fromkeys(encapsulation_ids(packet)))
        return answer

    async def _post_whole(self, headers: Headers, frames: list[bytes]) -> Answer:
        size = sum(map(len, frames))
        return await self._post(headers, _in_slices(frames) if size > LARGE else b"".join(frames), size)

    async def _post(self, headers: Headers, body: bytes | AsyncIterator[bytes], size: int) -> Answer:
        return await self._links.send("POST", self._url, {**headers, "content-length": str(size)}, body, self.context)


def _only_to(name: str, links: Links) -> ssl.SSLContext:
    """Return a TLS context whose handshake succeeds only with the principal `name`."""
    context = _checking((name,), links)
    # The SPIFFE id says who the server is, wherever it runs.
    context.check_hostname = False
    return context


def _to_service(name: str, ca: Path | None, links: Links) -> ssl.SSLContext:
    """A service has a certificate for its host. If that is a principal's, as a gateway's is, it must be its own."""
    context = _checking((name, None), links)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        context.load_verify_locations(ca) if ca else context.load_default_certs()
    except OSError:
        raise InputError(f"{ca}: services.{name}.ca must be a file of PEM certificates") from None
    return context


def _checking(names: tuple[str | None, ...], links: Links) -> ssl.SSLContext:
    """None among the `names` stands for a server that is no principal."""

    class Checked(ssl.SSLObject):
        def do_handshake(self) -> None:
            super().do_handshake()
            certificate = self.getpeercert(binary_form=True) or b""
            try:
                name = tls.peer_name(certificate, links.config)
            except Unauthenticated:
                name = None
            if name not in names or (name and links.roster().is_revoked_certificate(tls.read_leaf(certificate).serial)):
                raise ssl.SSLCertVerificationError("the certificate is revoked, or another principal's")

    context = tls.client_context(links.config, links.folder)
    context.sslobject_class = Checked
    return context


async def _in_slices(pieces: list[bytes]) -> AsyncIterator[Any]:
    for piece in pieces:
        for start in range(0, len(piece), LARGE):
            yield memoryview(piece)[start : start + LARGE]


@lru_cache(maxsize=256)
def _url(base: str, target: str) -> URL:
    return URL(str(URL(base)).rstrip("/") + ("" if target == "/" else target), encoded=True)


@lru_cache(maxsize=4096)
def _header_text(name: str) -> str:
    return quote(name, safe="@:")
