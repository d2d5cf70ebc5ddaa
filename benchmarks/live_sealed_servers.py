"""The live benchmark's own processes: `python -m benchmarks.live_sealed_servers KIND SETTING`."""

import asyncio
import random
import sys
import time
from base64 import b64encode
from collections.abc import Iterator
from pathlib import Path
from uuid import uuid4

import orjson
import uvloop

import partseal
from benchmarks.gateway_servers import Agent, BareProxy
from benchmarks.gateway_workload import FINDING
from partseal.settings.config import load_config

STAMP = slice(632, 640)  # where a frame has the time at which it was spoken

_WORDS = FINDING.split()
_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


def token(number: int) -> str:
    return f"{_WORDS[number % len(_WORDS)]} "


def frame(number: int) -> bytes:
    """Return 20 ms of 16-bit sound at 16 kHz, less its stamp. It is loud noise, which looks most like a file."""
    return random.Random(number % 1009).randbytes(STAMP.start)


class Speaker(Agent):
    """Streams what a request's data part asks for: so many `frames` or `tokens`, each by itself, `apart` seconds."""

    def connection_made(self, transport):
        super().connection_made(transport)
        self._may_write = asyncio.Event()
        self._may_write.set()
        self.pause_writing, self.resume_writing = self._may_write.clear, self._may_write.set

    def on_message_complete(self):
        call, self._chunks = orjson.loads(b"".join(self._chunks)), []
        self._speaking = asyncio.create_task(self._speak(call))

    async def _speak(self, call: dict) -> None:
        asked, started = call["params"]["message"]["parts"][0]["data"], time.monotonic()
        self._transport.write(_HEAD)
        for number, result in enumerate(_results(asked)):
            event = b"data: %s\n\n" % orjson.dumps({"result": result, "id": call["id"], "jsonrpc": "2.0"})
            self._transport.write(b"%x\r\n%s\r\n" % (len(event), event))
            await asyncio.sleep(started + (number + 1) * asked["apart"] - time.monotonic())
            await self._may_write.wait()
        self._transport.write(b"0\r\n\r\n")


def _results(asked: dict) -> Iterator[dict]:
    task, context, artifact = (str(uuid4()) for _ in range(3))
    ids = {"taskId": task, "contextId": context}
    yield {"task": {"id": task, "contextId": context, "status": {"state": "TASK_STATE_WORKING"}}}
    for number in range(int(asked["count"])):
        if asked["of"] == "tokens":
            part = {"text": token(number)}
        else:
            stamped = frame(number) + time.monotonic_ns().to_bytes(8)
            part = {"raw": b64encode(stamped).decode(), "mediaType": "audio/pcm"}
        yield {"artifactUpdate": {**ids, "artifact": {"artifactId": artifact, "parts": [part]}, "append": number > 0}}
    yield {"statusUpdate": {**ids, "status": {"state": "TASK_STATE_COMPLETED"}}}


class BareRelay(BareProxy):
    """The bare proxy for a stream: it passes on whatever has come, in one piece."""

    async def __call__(self, scope, receive, send):
        if scope["type"] == "lifespan":
            return await self._lifespan(receive, send)
        async with self._session.post(self._url, data=(await receive())["body"]) as reply:
            headers = [(b"content-type", reply.headers["content-type"].encode())]
            await send({"type": "http.response.start", "status": reply.status, "headers": headers})
            while chunk := await reply.content.readany():
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        return await send({"type": "http.response.body"})


async def serve_speaker(port: int) -> None:
    server = await asyncio.get_running_loop().create_server(Speaker, "127.0.0.1", port)
    await server.serve_forever()


def main(kind: str, setting: str) -> None:
    if kind == "speaker":
        uvloop.run(serve_speaker(int(setting)))
    else:
        partseal.serve(BareRelay(load_config(Path(setting)).upstream), config=setting)


if __name__ == "__main__":
    main(*sys.argv[1:])
