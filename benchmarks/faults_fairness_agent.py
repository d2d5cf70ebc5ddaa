"""The agent for the fairness scenario. It never finishes `hold`, and answers `say N` with N MiB of text."""

import asyncio
import sys
from uuid import uuid4

import orjson
import uvloop
from aiohttp import web

held = []


async def answer(request):
    call = orjson.loads(await request.read())
    message = call["params"]["message"]
    said = message["parts"][0].get("text", "")[:16]
    text = "All is well now " * (int(said[4:]) << 16) if said.startswith("say ") else "noted"
    task = {
        "id": message.get("taskId") or str(uuid4()),
        "contextId": message.get("taskId") or str(uuid4()),
        "status": {"state": "TASK_STATE_WORKING" if said == "hold" else "TASK_STATE_INPUT_REQUIRED"},
        "history": [message],
        "artifacts": [{"artifactId": "a", "parts": [{"text": text}]}],
    }
    task["contextId"] = task["id"]
    body = orjson.dumps({"jsonrpc": "2.0", "id": call["id"], "result": {"task": task}})
    del call, message, task, text
    response = web.Response(body=body, content_type="application/json")
    if b"SendStreamingMessage" in (await request.read())[:64]:
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b"data: %s\n\n" % body)
    if said == "hold":
        held.append(request)
        await asyncio.Event().wait()
    return response


async def count(request):
    return web.Response(text=str(len(held)))


if __name__ == "__main__":
    app = web.Application(client_max_size=2**28)
    app.add_routes([web.post("/", answer), web.get("/", count)])
    options = {"print": None, "access_log": None, "backlog": 2048, "shutdown_timeout": 0.1}
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), loop=uvloop.new_event_loop(), **options)
