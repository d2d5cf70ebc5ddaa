"""A model and a tool server on loopback, which refuse an SSN and answer with one: `... PORT SECONDS_A_TOKEN`."""

import asyncio
import secrets
import sys

import orjson
import uvloop
from aiohttp import web

from benchmarks.outbound_workload import MODEL, SAID, SSN, tokens

_PAUSE = web.AppKey("pause", float)
_USAGE = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100}
_SCHEMA = {"type": "object", "properties": {"query": {"type": "string"}, "items": {"type": "integer"}}}


async def model(request: web.Request) -> web.StreamResponse:
    asked = await _without_ssn(request)
    head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": 1767225600, "model": MODEL}
    if not asked.get("stream"):
        choice = {"index": 0, "message": {"role": "assistant", "content": SAID}, "finish_reason": "stop"}
        return web.json_response(head | {"object": "chat.completion", "choices": [choice], "usage": _USAGE})
    reply = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await reply.prepare(request)
    deltas = [{"role": "assistant", "content": ""}, *({"content": each} for each in tokens()), {}]
    choices = [{"index": 0, "delta": delta, "finish_reason": None if delta else "stop"} for delta in deltas]
    events = [orjson.dumps(head | {"object": "chat.completion.chunk", "choices": [each]}) for each in choices]
    # A gateway that is told to count tokens need not count them itself.
    if asked.get("stream_options", {}).get("include_usage"):
        events.append(orjson.dumps(head | {"object": "chat.completion.chunk", "choices": [], "usage": _USAGE}))
    for event in (*events, b"[DONE]"):
        await reply.write(b"data: %s\n\n" % event)
        if request.app[_PAUSE]:
            await asyncio.sleep(request.app[_PAUSE])
    return reply


async def tools(request: web.Request) -> web.Response:
    asked = await _without_ssn(request)
    if "id" not in asked:
        return web.Response(status=202)
    result: dict = {}
    if asked["method"] == "initialize":
        result = {"capabilities": {"tools": {}}, "serverInfo": {"name": "records", "version": "1"}}
        result["protocolVersion"] = asked["params"]["protocolVersion"]
    elif asked["method"] == "tools/list":
        result = {"tools": [{"name": "lookup", "description": "Finds a record", "inputSchema": _SCHEMA}]}
    elif asked["method"] == "tools/call":
        result = {"content": [{"type": "text", "text": SAID}] * asked["params"]["arguments"]["items"]}
    return web.json_response({"jsonrpc": "2.0", "id": asked["id"], "result": result})


async def _without_ssn(request: web.Request) -> dict:
    body = await request.read()
    if SSN.encode() in body:
        raise web.HTTPBadRequest(text="the request still holds the SSN")
    return orjson.loads(body)


if __name__ == "__main__":
    app = web.Application()
    app[_PAUSE] = float(sys.argv[2])
    app.add_routes([web.post("/v1/chat/completions", model), web.post("/mcp", tools)])
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), access_log=None, loop=uvloop.new_event_loop())
