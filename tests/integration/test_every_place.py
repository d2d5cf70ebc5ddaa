"""What holds wherever partseal plugs in."""

import asyncio
import json
import os
from contextlib import suppress

import httpx
import pytest

from tests.support.network import (
    Agent,
    answer_of,
    artifact_update,
    bill,
    content_of,
    edit_policy,
    events_of,
    message,
    raw,
    refusal,
    status_update,
    text,
)
from tests.support.places import PLACES, plug_in
from tests.support.stock_agent import until

pytestmark = pytest.mark.parametrize("place", PLACES)

TASK = {"id": "t", "contextId": "c"}
TRACE = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


def stream():
    return message(text("go"), method="SendStreamingMessage")


async def test_the_agent_gets_the_verified_caller_and_nothing_else_that_the_caller_claims(net, place):
    agent = Agent()
    http, url = await plug_in(net, place, agent)
    names = ["partseal-caller", "authorization", "cookie", "dpop", "x-client-cert", "x-forwarded-client-cert", "x-note"]
    headers = dict.fromkeys([*names, "partseal_caller", "x-envoy-note"], "physician") | {"traceparent": TRACE}
    assert answer_of(await http.post(url, json=message(text("hello")), headers=headers)) == [text("noted")]
    (seen,) = agent.headers
    assert (seen["partseal-caller"], seen["traceparent"], seen["a2a-version"]) == ("intake", TRACE, "1.0")
    assert not {*names[1:]} & {*seen} and "physician" not in seen.values()


async def test_both_directions_are_judged_and_the_agents_headers_stay_behind(net, place):
    agent = Agent()
    http, url = await plug_in(net, place, agent)
    assert refusal(await http.post(url, json=message(bill()))) == (403, "reader.not-allowed")
    assert refusal(await http.get(url + "/admin")) == (404, "route.unknown")
    assert not agent.headers

    sent = message(text("SSN 123-45-6789"))
    assert answer_of(await http.post(url, json=sent)) and agent.parts == [text("SSN [REDACTED]")]
    assert refusal(await http.post(url, json=sent)) == (409, "message.replayed")

    agent.answer = lambda _: [bill("a debt")]
    response = await http.post(url, json=message(text("hello")))
    assert refusal(response) == (403, "reader.not-allowed") and "a debt" not in response.text

    for body in (b"a debt", b""):
        agent.script = lambda call, body=body: (200, {"x-note": "a debt", "content-length": str(len(body))}, body)
        response = await http.post(url, json=message(text("hello")))
        assert refusal(response)[0] == 502 and "a debt" not in response.text + str(response.headers)

    def with_a_header(call):
        return 200, {"x-note": "a debt"}, json.dumps({"jsonrpc": "2.0", "id": 1, "result": agent.usual(call)}).encode()

    agent.script, agent.answer = with_a_header, lambda _: [text("fine")]
    response = await http.post(url, json=message(text("hello")))
    assert answer_of(response) == [text("fine")]
    assert "x-note" not in response.headers and response.headers["cache-control"] == "no-store"


async def test_a_large_file_goes_both_ways_and_one_past_the_limit_goes_neither(net, place):
    edit_policy(net, "    regions:\n      face: role:clinician\n")  # These pictures could not be searched for faces.
    agent = Agent()
    http, url = await plug_in(net, place, agent, limits={"max_body": "8 MiB"})
    there, back, huge = (raw(b"\x89PNG\r\n\x1a\n" + os.urandom(size * 2**20), "image/png") for size in (2, 2, 9))
    agent.answer = lambda _: [back]
    assert content_of(answer_of(await http.post(url, json=message(there)))[0]) == content_of(back)
    assert agent.parts == [there]

    agent.answer = lambda _: [huge]
    assert refusal(await http.post(url, json=message(text("hello"))))[0] == 502
    # Envoy may close the connection on a caller that is still sending.
    with suppress(*[httpx.ReadError] * (place == "envoy")):
        assert refusal(await http.post(url, json=message(huge)))[0] == 413
    assert len(agent.calls) == 2


async def test_a_denied_event_ends_a_stream_that_the_agent_keeps_open(net, place):
    async def script(call):
        yield artifact_update(TASK, [text("first. ")], lastChunk=True)
        yield artifact_update(TASK, [bill("a debt")])
        await asyncio.Event().wait()

    agent = Agent()
    agent.script = script
    http, url = await plug_in(net, place, agent)
    response = await http.post(url, json=stream())
    first, last = events_of(response)
    assert first["result"]["artifactUpdate"]["artifact"]["parts"] == [text("first. ")]
    assert "reader.not-allowed" in last["error"]["message"] and "a debt" not in response.text


async def test_a_caller_that_stops_reading_stops_the_agent_and_no_other_call(net, place):
    edit_policy(net, "    regions:\n      face: role:clinician\n")  # These pictures could not be searched for faces.
    picture, written, most = raw(b"\x89PNG\r\n\x1a\n" + bytes(2**18), "image/png"), [], 400

    async def script(call):
        for number in range(most):
            written.append(number)
            yield artifact_update(TASK, [picture], lastChunk=True)
        yield status_update(TASK)

    agent = Agent()
    agent.script = script
    http, url = await plug_in(net, place, agent)
    async with http.stream("POST", url, json=stream()) as response:
        chunks = response.aiter_raw()
        await anext(chunks)
        stopped_at = None
        while stopped_at != len(written):
            stopped_at = len(written)
            await asyncio.sleep(0.7)
        assert stopped_at < most / 2

        agent.script = None
        assert answer_of(await http.post(url, json=message(text("hello")))) == [text("noted")]
        async for _ in chunks:
            if len(written) > stopped_at:
                break
        assert len(written) > stopped_at


async def test_a_caller_that_leaves_gives_its_stream_back(net, place):
    left = []

    async def agent(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        event = {"jsonrpc": "2.0", "id": 1, "result": status_update(TASK, "TASK_STATE_WORKING")}
        await send({"type": "http.response.body", "body": f"data: {json.dumps(event)}\n\n".encode(), "more_body": True})
        try:
            while (await receive())["type"] != "http.disconnect":
                pass
        finally:
            left.append(True)

    http, url = await plug_in(net, place, agent, limits={"max_streams": 1})
    for number in (1, 2):
        async with http.stream("POST", url, json=stream()) as response:
            assert response.status_code == 200
            chunks = response.aiter_raw()
            await anext(chunks)
            assert refusal(await http.post(url, json=stream())) == (429, "streams.too-many")
        await until(lambda number=number: len(left) == number)
        await asyncio.sleep(0.2)
