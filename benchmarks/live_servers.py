"""`python -m benchmarks.live_servers PORT [URL]`: a service that answers each frame with its sound, or a bare relay."""

import asyncio
import secrets
import sys

import aiohttp
import orjson
import uvloop
from aiohttp import WSMsgType, web

_PLACE = {"response_id": "resp_CZ3kq8Lw0PbT5mYxA1vRd", "item_id": "item_CZ3kq8Lw0PbT5mYxA1vRe"}
_DELTA = {"type": "response.output_audio.delta", **_PLACE, "output_index": 0, "content_index": 0}


async def answer(request: web.Request) -> web.WebSocketResponse:
    socket = web.WebSocketResponse(compress=False)
    socket.headers["content-type"] = "audio/pcm"
    await socket.prepare(request)
    async for kind, data, _ in socket:
        if kind is WSMsgType.BINARY:
            await socket.send_bytes(data)
        elif "audio" in (event := orjson.loads(data)):
            delta = {**_DELTA, "event_id": f"event_CZ{secrets.token_hex(10)}", "delta": event["audio"]}
            await socket.send_frame(orjson.dumps(delta), WSMsgType.TEXT)
        else:
            turn = {"parts": [{"inlineData": event["realtimeInput"]["audio"]}]}
            await socket.send_bytes(orjson.dumps({"serverContent": {"modelTurn": turn}}))
    return socket


async def relay(request: web.Request) -> web.WebSocketResponse:
    """It looks at nothing, and uses aiohttp's compiled parser on both sides."""
    caller = web.WebSocketResponse(compress=False)
    async with aiohttp.ClientSession() as session, session.ws_connect(sys.argv[2]) as service:
        await caller.prepare(request)
        await asyncio.gather(_pass_on(caller, service), _pass_on(service, caller))
    return caller


async def _pass_on(source, sink) -> None:
    async for kind, data, _ in source:
        await (sink.send_bytes if kind is WSMsgType.BINARY else sink.send_str)(data)
    await sink.close()


if __name__ == "__main__":
    app = web.Application()
    app.router.add_get("/{path:.*}", relay if sys.argv[2:] else answer)
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), access_log=None, loop=uvloop.new_event_loop())
