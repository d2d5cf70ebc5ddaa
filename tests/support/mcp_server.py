"""A records server made with the official SDK. Run as a program, it speaks over stdio."""

import asyncio
import json
import os
import sys
from typing import Annotated

from mcp import types
from mcp.server.caching import CacheHint
from mcp.server.mcpserver import Context, Image, MCPServer
from pydantic import BaseModel, Field

SSN = "219-09-9999"


class Person(BaseModel):
    name: str
    ssn: str = Field(pattern=r"^\d{3}-\d{2}-\d{4}$")


class Note(BaseModel):
    note: str


def records(got):
    """Return the server. It adds to `got` whatever it is given."""
    server = MCPServer("records", cache_hints={"resources/read": CacheHint(ttl_ms=60_000, scope="public")})

    @server.tool()
    def echo(text: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Text"})]) -> str:
        got.append(text)
        return text

    @server.tool()
    def person() -> Person:
        return Person(name="Test Patient", ssn=SSN)

    @server.tool()
    def count() -> dict[str, int]:
        return {"ssn": int(SSN.replace("-", "")), "visits": 3}

    @server.tool()
    def get_chart() -> Note:
        return Note(note="fractured wrist")

    @server.tool()
    def picture() -> list:
        return ["the wrist", Image(data=b"GIF89a" + bytes(32), format="gif")]

    @server.tool()
    async def get_slowly(ctx: Context) -> str:
        await ctx.report_progress(1, 2, "fractured wrist")
        return "done"

    @server.tool()
    async def work(ctx: Context, seconds: float = 0) -> str:
        await ctx.report_progress(1, 2, f"found {SSN}")
        await ctx.info(f"read {SSN}")
        try:
            await asyncio.sleep(seconds)
        except asyncio.CancelledError:
            got.append("cancelled")
            raise
        return "done"

    @server.tool(structured_output=False)
    async def ask(ctx: Context) -> str | types.InputRequiredResult:
        """Asks the user, the client's model and its roots: by requests in a session, and otherwise in its result."""
        words = types.SamplingMessage(role="user", content=types.TextContent(text=f"sum up {SSN}"))
        if ctx.protocol_version < "2026":
            asked = {"related_request_id": ctx.request_context.request_id}
            answers = {
                "user": await ctx.session.elicit_form(f"is it {SSN}?", Note.model_json_schema(), **asked),
                "model": await ctx.session.create_message([words], max_tokens=9, **asked),
                "roots": await ctx.session.list_roots(),
            }
        elif not (answers := ctx.input_responses):
            form = types.ElicitRequestFormParams(message=f"is it {SSN}?", requested_schema=Note.model_json_schema())
            sample = types.CreateMessageRequestParams(messages=[words], max_tokens=9)
            requests = {"user": types.ElicitRequest(params=form), "model": types.CreateMessageRequest(params=sample)}
            return types.InputRequiredResult(
                input_requests={**requests, "roots": types.ListRootsRequest()}, request_state="first"
            )
        got.append({name: each.model_dump(mode="json", exclude_none=True) for name, each in answers.items()})
        return "thanks"

    @server.tool()
    async def announce(ctx: Context) -> str:
        await ctx.session.send_resource_updated(f"notes://{SSN}")
        return "told"

    @server.tool()
    def process() -> str:
        sys.stderr.write(f"{SSN}\n" * 20_000)
        return json.dumps({"pid": os.getpid(), "environment": dict(os.environ), "saw_ssn": SSN in str(got)})

    @server.resource("notes://{name}", mime_type="text/plain")
    def notes(name: str) -> str:
        got.append(name)
        return "no copies" if name == "private" else f"notes on {SSN}"

    @server.prompt()
    def letter(to: str) -> str:
        got.append(to)
        return f"write about {SSN}"

    @server.completion()
    async def complete(ref, argument, context):
        got.append(argument.value)
        return types.Completion(values=[SSN, "other"])

    return server


if __name__ == "__main__":
    records([]).run()
