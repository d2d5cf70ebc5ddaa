"""One call of each protocol, and one server that answers them all. Each call carries a tag, and so does its answer."""

import asyncio
import json
import re
import secrets
from collections import Counter

from aiohttp import web

from benchmarks.faults_agent import send

TAG = re.compile(r"tag[a-p]{16}")
ANSWER = "answer to"
SERVICES = {"openai": "", "anthropic": "", "gemini": "", "mcp": "/mcp", "http": ""}
KINDS = [(protocol, streams) for protocol in ("a2a", "sealed a2a", *SERVICES) for streams in (False, True)]
_PAUSE = 0.004  # between two events, so that kills land inside streams


def new_tag():
    """Letters alone, which no detector takes for a number."""
    return "tag" + "".join(secrets.choice("abcdefghijklmnop") for _ in range(16))


def call_of(protocol, streams, tag):
    """Return the path and the body."""
    turn = {"model": "m", "messages": [{"role": "user", "content": tag}], "stream": streams}
    match protocol:
        case "openai":
            return "/v1/chat/completions", turn
        case "anthropic":
            return "/v1/messages", turn | {"max_tokens": 64}
        case "gemini":
            method = "streamGenerateContent?alt=sse" if streams else "generateContent"
            return f"/v1beta/models/m:{method}", {"contents": [{"role": "user", "parts": [{"text": tag}]}]}
        case "mcp":
            params = {"name": "look", "arguments": {"for": tag, "stream": streams}}
            return "", {"jsonrpc": "2.0", "id": tag, "method": "tools/call", "params": params}
        case "http":
            return "/look", {"for": tag, "stream": streams}
    method = "SendStreamingMessage" if streams else "SendMessage"
    return "/", send({"text": tag}, method=method, messageId=tag)


class Server:
    """`given` counts how often each tag arrived. `arrived` is told of each. A stream waits for any `hold`."""

    def __init__(self):
        self.given, self.arrived = Counter(), lambda tag: None
        self.hold = None

    async def start(self, port):
        app = web.Application()
        app.router.add_post("/{path:.*}", self._answer)
        self.runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", port).start()

    async def _answer(self, request):
        text = await request.text()
        asked, tag = json.loads(text), TAG.search(text)[0]
        self.given[tag] += 1
        self.arrived(tag)
        pieces = [f"{ANSWER} {tag}. ", "It goes on. ", "It ends."]
        whole, events = _REPLIES.get(request.path, _gemini)(asked, tag, pieces)
        if not re.search('"stream": ?true|SendStreamingMessage', text) and "stream" not in request.path:
            return web.json_response(whole)
        reply = web.StreamResponse(headers={"content-type": "text/event-stream"})
        try:
            await reply.prepare(request)
            for event in events:
                name = f"event: {event['type']}\n" if request.path == "/v1/messages" else ""
                await reply.write(f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode())
                await (self.hold.wait() if self.hold and ANSWER in str(event) else asyncio.sleep(_PAUSE))
        except ConnectionError:
            pass  # the node was killed
        return reply


def _a2a(asked, tag, pieces):
    head, ids = {"jsonrpc": "2.0", "id": asked["id"]}, {"taskId": f"t-{tag}", "contextId": f"c-{tag}"}
    task, done = {"id": ids["taskId"], "contextId": ids["contextId"]}, {"state": "TASK_STATE_COMPLETED"}
    artifacts = [{"artifactId": "a", "parts": [{"text": each}]} for each in pieces]
    chunks = [
        {"artifactUpdate": ids | {"artifact": each, "append": number > 0, "lastChunk": each is artifacts[-1]}}
        for number, each in enumerate(artifacts)
    ]
    events = [{"task": task | {"status": {"state": "TASK_STATE_WORKING"}}}, *chunks]
    events.append({"statusUpdate": ids | {"status": done}})
    whole = {"task": task | {"status": done, "artifacts": artifacts[:1]}}
    if asked["method"] == "GetTask":
        whole = whole["task"]
    return head | {"result": whole}, [head | {"result": each} for each in events]


def _openai(asked, tag, pieces):
    head = {"id": f"chatcmpl-{tag}", "created": 1, "model": "m"}
    choice = {"index": 0, "message": {"role": "assistant", "content": pieces[0]}, "finish_reason": "stop"}
    deltas = [*({"role": "assistant", "content": each} for each in pieces), {}]
    choices = [{"index": 0, "delta": each, "finish_reason": None if each else "stop"} for each in deltas]
    events = [head | {"object": "chat.completion.chunk", "choices": [each]} for each in choices]
    return head | {"object": "chat.completion", "choices": [choice]}, [*events, "[DONE]"]


def _anthropic(asked, tag, pieces):
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"msg_{tag}", "type": "message", "role": "assistant", "model": "m", "usage": usage}
    return message | {"content": [{"type": "text", "text": pieces[0]}], "stop_reason": "end_turn"}, [
        {"type": "message_start", "message": message | {"content": []}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": e}} for e in pieces),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    ]


def _gemini(asked, tag, pieces):
    events = [{"candidates": [{"index": 0, "content": {"role": "model", "parts": [{"text": e}]}}]} for e in pieces]
    events[-1]["candidates"][0]["finishReason"] = "STOP"
    return events[0], events


def _mcp(asked, tag, pieces):
    result = {"jsonrpc": "2.0", "id": asked["id"], "result": {"content": [{"type": "text", "text": pieces[0]}]}}
    lines = [{"level": "info", "data": each} for each in pieces]
    return result, [*({"jsonrpc": "2.0", "method": "notifications/message", "params": e} for e in lines), result]


def _http(asked, tag, pieces):
    return {"found": pieces[0]}, pieces


_REPLIES = {"/": _a2a, "/v1/chat/completions": _openai, "/v1/messages": _anthropic, "/mcp": _mcp, "/look": _http}
