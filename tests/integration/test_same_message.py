"""For traffic that the policy allows, a stock agent sees the same message with partseal as without it."""

import asyncio
import base64
import itertools
import json

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from partseal.protocols.a2a.document import Dialect
from tests.support.a2a import b64, send
from tests.support.json_values import OBJECTS, TEXTS
from tests.support.places import PLACES, plug_in
from tests.support.stock_agent import StockAgent

PNG = b"\x89PNG\r\n\x1a\n"


@st.composite
def parts(draw, dialect):
    kind = draw(st.sampled_from(["text", "raw", "url", "data"]))
    picture, url = PNG + draw(st.binary(max_size=20)), "https://files.invalid/" + draw(TEXTS)
    file = {"mimeType": "image/png", "name": draw(TEXTS)}
    if kind == "text":
        part = {"text": draw(TEXTS.filter(bool))}
    elif kind == "data":
        part = {"data": {"data": draw(OBJECTS)} if dialect is Dialect.REST_03 else draw(OBJECTS)}
    elif dialect is Dialect.JSONRPC_03:
        part = {"file": file | ({"bytes": b64(picture)} if kind == "raw" else {"uri": url})}
    elif dialect is Dialect.REST_03:
        part = {
            "file": file | ({"fileWithBytes": b64(b64(picture).encode())} if kind == "raw" else {"fileWithUri": url})
        }
    else:
        raw = draw(st.sampled_from([b64(picture), base64.urlsafe_b64encode(picture).decode().rstrip("=")]))
        part = {kind: raw if kind == "raw" else url, "filename": file["name"]}
        part[draw(st.sampled_from(["mediaType", "media_type"]))] = "image/png"
    return part | draw(st.fixed_dictionaries({}, optional={"metadata": OBJECTS}))


@st.composite
def calls(draw):
    dialect = draw(st.sampled_from([*Dialect]))
    fields = {"metadata": OBJECTS, "extensions": st.lists(st.sampled_from(["urn:a", "urn:b"]), max_size=2)}
    return (
        draw(st.lists(parts(dialect), min_size=1, max_size=4)),
        {"dialect": dialect, "stream": draw(st.booleans()), **draw(st.fixed_dictionaries({}, optional=fields))},
    )


@pytest.mark.parametrize("place", PLACES)
async def test_the_agent_sees_the_same_message_with_and_without_partseal(net, place):
    alone, guarded = StockAgent(), StockAgent()
    direct = httpx.AsyncClient(transport=httpx.ASGITransport(alone.app))
    http, url = await plug_in(net, place, guarded.app)
    del http.headers["a2a-version"]
    loop, numbers = asyncio.get_running_loop(), itertools.count()

    async def compare(request):
        for agent, client, base in ((alone, direct, "http://agent.invalid"), (guarded, http, url)):
            agent.messages.clear()
            response = await client.post(base + request.target, content=request.body, headers=request.headers)
            assert response.status_code == 200 and len(agent.messages) == 1, response.text
            agent.messages[0].ClearField("task_id")
        assert guarded.messages == alone.messages, json.loads(request.body)

    @settings(max_examples=60 if place in ("gateway", "transport") else 15)
    @given(calls())
    def holds(call):
        request = send(*call[0], messageId=f"message {next(numbers)}", contextId="context", **call[1])
        asyncio.run_coroutine_threadsafe(compare(request), loop).result()

    # Hypothesis is synchronous, and the nodes live in this loop.
    await asyncio.to_thread(holds)
