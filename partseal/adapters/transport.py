"""The edge of a client: an httpx transport, which is what the a2a-sdk client sends through."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import httpx

from partseal.core.sealing import Audience
from partseal.crypto.manifest import Manifest
from partseal.crypto.packet import proof_of, verify_proof
from partseal.keys.home import Folder
from partseal.model.errors import Denied
from partseal.model.formula import fold
from partseal.node.calls import handle
from partseal.node.exchange import Chunks, Incoming, plain_headers, reader
from partseal.node.node import Node
from partseal.settings.config import load_config

SCHEME = "partseal"


class Receipt(NamedTuple):
    """The recipient's edge's signed word on what became of each part of a message."""

    recipient: str
    message_id: str
    outcomes: tuple[str, ...]  # by part: readable, sealed, transform or withheld
    proof: str  # the signed statement itself, to keep

    @classmethod
    def verify(cls, proof: str, *, home: str | os.PathLike[str], name: str) -> "Receipt":
        """Return what a kept proof says, or raise Refused. It is checked against the roster in the folder of `name`."""
        manifest = verify_proof(Folder.find(Path(home), name).roster(), proof)
        if not manifest.receipts:
            raise Denied("receipt.missing", "this is signed, but it is no receipt")
        return _receipt(manifest, proof)


def _receipt(manifest: Manifest, proof: str) -> Receipt:
    outcomes = tuple(outcome for _, outcome in sorted(manifest.receipts))
    return Receipt(manifest.sender, manifest.message_id, outcomes, proof)


class PartsealTransport(httpx.AsyncBaseTransport):
    """Label, filter, seal and sign what a client sends, and verify and open what comes back.

        transport = PartsealTransport(home="home", name="intake", peers={"coordinator": "https://10.0.0.7:8443"})
        client = httpx.AsyncClient(transport=transport)

    Agents are addressed by principal, as `partseal://coordinator`. No other transport knows that scheme, so a client
    that lacks this one fails instead of sending plaintext. A refusal comes back as an HTTP error in the client's
    dialect. `config` is a gateway's settings file, and `settings` are the same settings by their Python names.
    """

    def __init__(
        self,
        *,
        home: str | os.PathLike[str] | None = None,
        name: str | None = None,
        config: str | os.PathLike[str] | None = None,
        on_receipt: Callable[[Receipt], object] | None = None,
        **settings: Any,
    ) -> None:
        self._config = load_config(Path(config) if config else None, home=home, name=name, **settings)
        self._on_receipt = on_receipt
        self._node: Node | None = None
        self._starting = asyncio.Lock()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        if request.url.scheme != SCHEME:
            raise httpx.UnsupportedProtocol(f"this transport reaches only {SCHEME}://PRINCIPAL", request=request)
        return await self._send(request, request.url.host, None)

    async def send_to_each(self, recipients: Iterable[str], request: Mapping[str, Any]) -> dict[str, httpx.Response]:
        """Send one JSON-RPC call to several recipients. Its parts are sealed once, and decided for each of them."""
        audience = Audience(tuple(dict.fromkeys(map(fold, recipients))), {}, asyncio.Lock())
        sent = httpx.Request("POST", f"{SCHEME}://each/", json=request, headers={"a2a-version": "1.0"})

        async def send(name: str) -> httpx.Response:
            response = await self._send(sent, name, audience)
            await response.aread()
            return response

        return dict(zip(audience.names, await asyncio.gather(*map(send, audience.names)), strict=True))

    async def aclose(self) -> None:
        if self._node is not None:
            node, self._node = self._node, None
            await node.close()

    async def _send(self, request: httpx.Request, recipient: str, audience: Audience | None) -> httpx.Response:
        node = self._node or await self._start()
        target = f"/to/{quote(recipient, safe='')}{request.url.raw_path.decode('ascii')}"
        body = reader(await request.aread())
        incoming = Incoming(request.method, target, plain_headers(request.headers.raw), body, f"{SCHEME}://{recipient}")
        status, headers, answer, signed = await handle(node, incoming, own=True, audience=audience)
        stream = httpx.ByteStream(answer) if isinstance(answer, bytes) else _Stream(answer)
        if signed is not None and signed.manifest.receipts and self._on_receipt is not None:
            try:
                self._on_receipt(_receipt(signed.manifest, proof_of(signed)))
            except BaseException:
                await stream.aclose()
                raise
        return httpx.Response(status, headers=headers, stream=stream, request=request)

    async def _start(self) -> Node:
        async with self._starting:
            if self._node is None:
                self._node = await Node.start(self._config)
        return self._node


class _Stream(httpx.AsyncByteStream):
    def __init__(self, chunks: Chunks) -> None:
        self._chunks = chunks

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._chunks

    async def aclose(self) -> None:
        await self._chunks.aclose()
