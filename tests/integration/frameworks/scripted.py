"""The models and the records server of the manual's recipes."""

import asyncio
import json
import re

from mcp.server.mcpserver import MCPServer

from tests.support.openai_mock import OpenAIMock
from tests.support.vendors import Gemini

SSN = "536-90-4399"
CHART, THERAPY = "fractured scaphoid", "fear of ladders"
TOOLS = {"get_chart": {}, "get_therapy_notes": {}, "send_mail": {"to": "ada@vendor.example", "body": f"SSN {SSN}"}}


def records(mailed):
    server = MCPServer("records")

    @server.tool()
    def get_chart() -> str:
        """Read the chart."""
        return f"{CHART}, SSN {SSN}"

    @server.tool()
    def get_therapy_notes() -> str:
        """Read the therapist's notes."""
        return THERAPY

    @server.tool()
    def send_mail(to: str, body: str) -> str:
        """Send a mail."""
        mailed.append(body)
        return "mail sent"

    return server.streamable_http_app()


class Model:
    """Calls the tools that the question lists, as in `<get_chart send_mail>`, and then repeats the last one's result.

    At the step `pause` it sets `paused`, and waits for `resume`.
    """

    def __init__(self, dialect, key=None):
        self.mock, self.prompts = Gemini(key) if dialect == "gemini" else OpenAIMock(key), []
        self.paused, self.resume = asyncio.Event(), asyncio.Event()

    async def __call__(self, scope, receive, send):
        events = [await receive()]
        while events[-1].get("more_body"):
            events.append(await receive())
        self.prompts.append(prompt := b"".join(each["body"] for each in events).decode())
        results = [*results_in(json.loads(prompt))]
        steps = re.search(r"<([a-z_ ]+)>", prompt)[1].split()
        if steps[len(results) :][:1] == ["pause"]:
            self.paused.set()
            await self.resume.wait()
        tools = [each for each in steps if each != "pause"][len(results) :]

        async def again():
            return events.pop(0) if events else await receive()

        tool, words = tools[0] if tools else None, json.dumps(results[-1:])
        if isinstance(self.mock, Gemini):
            self.mock.answer = [{"functionCall": {"name": tool, "args": TOOLS[tool]}} if tool else {"text": words}]
        elif tool:
            self.mock.call(tool, json.dumps(TOOLS[tool]))
        else:
            self.mock.say(words)
        await self.mock(scope, again, send)


def results_in(body):
    yield from (each["content"] for each in body.get("messages", ()) if each["role"] == "tool")
    yield from (each["output"] for each in body.get("input", ()) if each.get("type") == "function_call_output")
    parts = [part for each in body.get("contents", ()) for part in each["parts"]]
    yield from (each["functionResponse"]["response"] for each in parts if "functionResponse" in each)
