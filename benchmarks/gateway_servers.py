"""The gateway benchmark's own processes: `python -m benchmarks.gateway_servers KIND SETTING`."""

import asyncio
import sys
from pathlib import Path

import aiohttp
import httptools
import orjson
import uvloop
from yarl import URL

import partseal
from benchmarks.gateway_workload import reply_to
from partseal.audit.entry import Entry, PartRecord
from partseal.model.label import Facts
from partseal.node.node import Node
from partseal.protocols.values import parse_json
from partseal.settings.config import Config, load_config

_PASSED = (b"content-type", b"a2a-version")


class Agent(asyncio.Protocol):
    """Answers as an a2a-sdk agent does, at a small part of its cost, so that it is never what limits a contender."""

    def connection_made(self, transport):
        self._transport, self._parser, self._chunks = transport, httptools.HttpRequestParser(self), []

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_headers_complete(self):
        self._stays = self._parser.should_keep_alive()

    def on_body(self, chunk):
        self._chunks.append(chunk)

    def on_message_complete(self):
        body, self._chunks = reply_to(b"".join(self._chunks)), []
        head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n" % len(body)
        self._transport.writelines((head, b"\r\n" if self._stays else b"connection: close\r\n\r\n", body))
        if not self._stays:
            self._transport.close()


class BareProxy:
    """Passes each body on and checks nothing. It has the gateway's listener, TLS and aiohttp settings."""

    def __init__(self, upstream: str) -> None:
        self._url = URL(upstream)

    async def __call__(self, scope, receive, send):
        if scope["type"] == "lifespan":
            return await self._lifespan(receive, send)
        chunks, more = [], True
        while more:
            message = await receive()
            chunks.append(message.get("body", b""))
            more = message.get("more_body", False)
        headers = {name.decode(): value.decode() for name, value in scope["headers"] if name in _PASSED}
        status, media_type, body = await self.relay(headers, b"".join(chunks))
        raw = [(b"content-type", media_type.encode()), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": status, "headers": raw})
        return await send({"type": "http.response.body", "body": body})

    async def relay(self, headers: dict[str, str], body: bytes) -> tuple[int, str, bytes]:
        async with self._session.post(self._url, data=body, headers=headers, allow_redirects=False) as reply:
            return reply.status, reply.headers["content-type"], await reply.read()

    async def _lifespan(self, receive, send):
        await receive()
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
            timeout=aiohttp.ClientTimeout(total=None, connect=5),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("user-agent", "accept-encoding", "content-type"),
        ) as self._session:
            await send({"type": "lifespan.startup.complete"})
            await receive()
        await send({"type": "lifespan.shutdown.complete"})


class RecordingProxy(BareProxy):
    """Parses both bodies, refuses a repeat, and keeps a node's audit entries and task records. It judges nothing.

    It has no identity, shapes, sniffing, filters, labels or decisions: however cheap those became, a node that keeps
    these records in this way would cost at least this much.
    """

    def __init__(self, config: Config) -> None:
        super().__init__(config.upstream)
        self._config = config

    async def relay(self, headers: dict[str, str], body: bytes) -> tuple[int, str, bytes]:
        node, limits = self._node, self._config.limits
        call = parse_json(body, node.limits)
        message = call["params"]["message"]
        if not await node.store.claim(message["messageId"].encode(), limits.replay_window):
            return 409, "text/plain", b""
        ids = {"message_id": message["messageId"], "patient_id": message["metadata"]["patient_id"]}
        sent = self._records(message["parts"])
        decision = await node.audit.record(Entry("decision", "allow", parts=sent, **ids))
        status, media_type, body = await super().relay(headers, orjson.dumps(call))
        node.audit.note(Entry("delivery", "allow", detail={"of": decision, "status": status}, **ids))
        reply = parse_json(body, node.limits)
        task = reply["result"]["task"]
        turn = orjson.dumps([[each.digest, self._label_text] for each in sent])
        key, context = task["id"].encode(), task["contextId"].encode()
        await node.store.append([(key, turn)], limits.task_life, hold=[(context, b"owner")], read=key)
        answered = sent + self._records(task["artifacts"][0]["parts"])
        await node.audit.record(Entry("decision", "allow", task_id=task["id"], parts=answered, **ids))
        return status, media_type, orjson.dumps(reply)

    def _records(self, parts: list[dict]) -> tuple[PartRecord, ...]:
        digests = [self._node.audit.digest(orjson.dumps(part)) for part in parts]
        return tuple(PartRecord(index, "readable", self._label, (), digest=each) for index, each in enumerate(digests))

    async def _lifespan(self, receive, send):
        self._node = await Node.start(self._config)
        self._label = await self._node.policy.engine.label(Facts("text/plain"))
        self._label_text = orjson.dumps(self._label.as_dict()).decode()
        async with self._node.resources:
            await super()._lifespan(receive, send)


async def serve_agent(port: int) -> None:
    server = await asyncio.get_running_loop().create_server(Agent, "127.0.0.1", port)
    await server.serve_forever()


def serve_echo(config: Path, *, middleware: bool) -> None:
    from partseal.demo.agents import stock_app

    async def echo(message):
        return message.parts

    app = stock_app("echo", "https://127.0.0.1", echo)
    if middleware:
        app.add_middleware(partseal.PartsealMiddleware, config=config)
    partseal.serve(app, config=config)


def main(kind: str, setting: str) -> None:
    if kind == "agent":
        uvloop.run(serve_agent(int(setting)))
    elif kind == "proxy":
        partseal.serve(BareProxy(load_config(Path(setting)).upstream), config=setting)
    elif kind == "recorder":
        partseal.serve(RecordingProxy(load_config(Path(setting))), config=setting)
    else:
        serve_echo(Path(setting), middleware=kind == "middleware")


if __name__ == "__main__":
    main(*sys.argv[1:])
