"""What a stock client never sends, in HTTP/2 frames of the test's own."""

import asyncio
import json
import struct

import pytest
from a2a.types import Part
from h2 import events
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.settings import SettingCodes

from partseal.node.exchange import Answer, reader
from tests.support.grpc_agent import request
from tests.support.network import artifact_update, text
from tests.support.programs import free_port
from tests.support.stock_agent import until
from tests.support.streams import TASK

SERVICE = "/lf.a2a.v1.A2AService/"


def framed(data, compressed=False, size=None):
    return struct.pack(">?I", compressed, len(data) if size is None else size) + data


def hello():
    return request(Part(text="hello")).SerializeToString()


class Caller:
    async def connect(self, net, **limits):
        self.port = free_port()
        self.agent = await net.edge("radiologist", grpc_listen=f"127.0.0.1:{self.port}", limits=limits)
        return await self.again(net)

    async def again(self, net):
        self.reader, self.writer = await asyncio.open_connection("127.0.0.1", self.port, ssl=net.client_tls("intake"))
        net._stack.callback(self.writer.transport.abort)
        self.h2, self.ends = H2Connection(), {}
        self.h2.initiate_connection()
        return self

    def call(self, data, method="SendMessage", *, end=True, **more):
        start = {":method": "POST", ":scheme": "https", ":authority": "x", ":path": SERVICE + method}
        headers = start | {"content-type": "application/grpc"} | {k.replace("_", "-"): v for k, v in more.items()}
        self.h2.send_headers(number := self.h2.get_next_available_stream_id(), [*headers.items()])
        self.h2.send_data(number, data, end_stream=end)
        self.writer.write(self.h2.data_to_send())
        return number

    async def end_of(self, number):
        """Return a call's gRPC status, or else its HTTP status, or else the code with which it was reset."""
        while number not in self.ends:
            data = await self.reader.read(65536)
            assert data
            for event in self.h2.receive_data(data):
                if isinstance(event, events.StreamReset):
                    self.ends.setdefault(event.stream_id, event.error_code)
                elif isinstance(event, events.ResponseReceived | events.TrailersReceived) and event.stream_ended:
                    said = dict(event.headers)
                    self.ends[event.stream_id] = (said.get(b"grpc-status") or said[b":status"]).decode()
        return self.ends[number]


async def test_each_odd_call_gets_its_status_and_the_connection_goes_on(net):
    caller = await Caller().connect(net)
    ends = {
        caller.call(b""): "3",
        caller.call(framed(hello())[:-1]): "3",
        caller.call(framed(bytes(2000), size=3000)): "3",
        caller.call(framed(bytes(2000), size=2**32 - 1), end=False): "8",
        caller.call(framed(hello(), compressed=True)): "12",
        caller.call(framed(hello(), compressed=True), grpc_encoding="snappy"): "12",
        caller.call(framed(hello(), compressed=True), grpc_encoding="gzip"): "3",
        caller.call(framed(hello()), content_type="application/vnd.partseal.frames"): "415",
        caller.call(framed(hello()), "../SendMessage"): "12",
        caller.call(b"", end=False, grpc_timeout="1m"): "4",
        caller.call(framed(hello()) + framed(hello())): "0",
    }
    assert {number: await caller.end_of(number) for number in ends} == ends
    assert len(caller.agent.messages) == 1


async def test_a_call_that_never_sends_its_message_is_ended(net):
    caller = await Caller().connect(net, header_timeout=6)
    assert await caller.end_of(caller.call(b"\0", end=False)) == "4"


async def test_a_full_listener_takes_one_call_on_each_connection(net):
    caller = await Caller().connect(net, max_connections=3, header_timeout=200)
    *_, last = [caller.call(b"", end=False) for _ in range(4)]
    assert await caller.end_of(last) == ErrorCodes.REFUSED_STREAM
    await caller.again(net)
    assert await caller.end_of(caller.call(framed(hello()))) == "0"


async def test_a_caller_with_a_wide_window_that_reads_nothing_holds_the_agent_back(net, monkeypatch):
    caller, sent, ended = Caller(), 0, []

    async def flood(request, _):
        if request.method == "GET":
            return Answer(404, {}, reader(b""), bool)

        async def read():
            nonlocal sent
            sent += 1
            event = {"result": artifact_update(TASK, [text("word " * 100_000)], append=sent > 1)}
            return b"data: %s\n\n" % json.dumps(event).encode() if sent < 400 else b""

        return Answer(200, {"content-type": "text/event-stream"}, read, lambda: ended.append(True))

    await caller.connect(net, caller_timeout=2)
    monkeypatch.setattr(net.node("radiologist").links, "upstream", flood)

    caller.h2.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: 2**30})
    caller.h2.increment_flow_control_window(2**30)
    caller.call(framed(hello()), "SendStreamingMessage")
    await until(lambda: ended)
    assert 1 < sent < 200


@pytest.mark.parametrize("junk", [b"GET / HTTP/1.1\r\nhost: x\r\n\r\n", bytes(64)], ids=["http-1.1", "zeros"])
async def test_what_is_not_http_2_ends_the_connection(net, junk):
    caller = await Caller().connect(net, header_timeout=200)
    caller.writer.write(junk)
    async with asyncio.timeout(60):
        await caller.reader.read()
    assert caller.reader.at_eof()
