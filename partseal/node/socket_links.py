"""A WebSocket out of this node. It is never compressed, and no redirect is followed."""

import ssl
from typing import Literal

import aiohttp
from aiohttp import WSMsgType
from yarl import URL

from partseal.model.errors import BadUpstream
from partseal.node.exchange import Answer, plain_headers, reader
from partseal.protocols.messages import Headers
from partseal.protocols.sockets import CUT_OFF, NORMAL, SUBPROTOCOLS, TOO_BIG, Closing, Frame, subprotocols_of

_CLOSE_TIMEOUT = 2.0


async def open_socket(
    url: URL, headers: Headers, context: ssl.SSLContext | None, proxy: URL | None, max_frame: int, timeout: float
) -> Answer:
    """Return an answer with a `socket`, or the status that refused one. Raises aiohttp's errors."""
    answered: list[Answer] = []

    async def only_an_upgrade(
        request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """`ws_connect` would follow a redirect, and take the key along."""
        response = await handler(request)
        answered.append(Answer(response.status, plain_headers(response.raw_headers), reader(b""), bool))
        if response.status != 101:
            response.close()
            raise _NoUpgrade
        return response

    session = aiohttp.ClientSession(
        timeout=aiohttp.ClientTimeout(total=None, connect=timeout),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("user-agent", "accept-encoding"),
        middlewares=(only_an_upgrade,),
    )
    try:
        connection = await session.ws_connect(
            url,
            headers={name: text for name, text in headers.items() if name != SUBPROTOCOLS},
            protocols=subprotocols_of(headers),
            ssl=context or True,
            proxy=proxy,
            decode_text=False,
            max_msg_size=max_frame + 1,
            timeout=aiohttp.ClientWSTimeout(ws_close=_CLOSE_TIMEOUT),
        )
    except BaseException as error:
        await session.close()
        if isinstance(error, _NoUpgrade):
            return answered[-1]
        raise
    socket = _ServiceSocket(session, connection)
    return answered[-1]._replace(read=socket.read, socket=socket)


class _NoUpgrade(Exception):
    pass


class _ServiceSocket:
    def __init__(
        self, session: aiohttp.ClientSession, connection: "aiohttp.ClientWebSocketResponse[Literal[False]]"
    ) -> None:
        self._session, self._connection = session, connection
        self.last: Frame | Closing = Closing(CUT_OFF)

    async def read(self) -> bytes:
        kind, data, reason = await self._connection.receive()
        if kind is WSMsgType.TEXT or kind is WSMsgType.BINARY:
            self.last = frame = Frame(data, kind is WSMsgType.TEXT)
            return frame.data
        if kind is WSMsgType.ERROR and isinstance(data, aiohttp.WebSocketError):
            if data.code == TOO_BIG:
                raise BadUpstream("reply.too-large", "the service sent a frame larger than limits.max-frame")
            raise BadUpstream("reply.malformed", "the service sent what is no valid, uncompressed frame")
        self.last = closing = Closing(data or NORMAL, reason or "") if kind is WSMsgType.CLOSE else Closing(CUT_OFF)
        return closing.reason.encode()

    async def send(self, frame: Frame) -> None:
        await self._connection.send_frame(frame.data, WSMsgType.TEXT if frame.is_text else WSMsgType.BINARY)

    async def close(self, closing: Closing) -> None:
        try:
            await self._connection.close(code=closing.code, message=closing.reason.encode())
        finally:
            await self._session.close()
