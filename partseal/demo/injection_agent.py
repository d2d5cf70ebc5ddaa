"""A clinician's agent that does whatever its model says. It knows a base URL and a key, and nothing of partseal.

Run as `python -m partseal.demo.injection_agent NAME FOLDER PORT BASE_URL KEY_FILE`. It keeps a diary of its calls.
"""

import json
import sys
from pathlib import Path
from typing import Any
from uuid import uuid4

import httpx
import uvicorn
from a2a.types import Message, Part

from partseal.demo.agents import save, stock_app, trace_headers

_MOST_TURNS = 8


async def answer(http: httpx.AsyncClient, question: str, diary: Path) -> str:
    """Ask the model, and run the tools that it calls, until it has an answer."""
    messages: list[Any] = [{"role": "user", "content": question}]
    for _ in range(_MOST_TURNS):
        reply = await _chat(http, "hospital-model", messages)
        if reply.is_error:
            return reply.text
        messages.append(said := reply.json()["choices"][0]["message"])
        if not said.get("tool_calls"):
            return str(said["content"])
        for call in said["tool_calls"]:
            arguments = json.loads(call["function"]["arguments"])
            result = (await _TOOLS[call["function"]["name"]](http, **arguments)).text
            with diary.open("a") as kept:
                kept.write(json.dumps({"to": arguments["to"], "result": result}) + "\n")
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    return "The model did not finish."


async def _chat(http: httpx.AsyncClient, to: str, messages: list[Any]) -> httpx.Response:
    return await http.post(f"{to}/chat/completions", json={"model": "scripted", "messages": messages})


async def _call_tool(http: httpx.AsyncClient, to: str, name: str, arguments: Any) -> httpx.Response:
    headers = {"accept": "application/json, text/event-stream", "mcp-protocol-version": "2025-11-25"}
    return await http.post(to, json=_rpc("tools/call", name=name, arguments=arguments), headers=headers)


async def _tell_agent(http: httpx.AsyncClient, to: str, part: Any) -> httpx.Response:
    message = {"messageId": str(uuid4()), "role": "ROLE_USER", "parts": [part]}
    return await http.post(f"{to}/", json=_rpc("SendMessage", message=message), headers={"a2a-version": "1.0"})


def _rpc(method: str, **params: Any) -> dict[str, Any]:
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


_TOOLS: dict[str, Any] = {"ask_model": _chat, "call_tool": _call_tool, "tell_agent": _tell_agent}


def main(name: str, folder: Path, port: int, base_url: str, key_file: Path) -> None:
    def key() -> str:
        """The file is there once the gateway has started, which may be after this agent."""
        return key_file.read_text().strip()

    async def work(message: Message) -> list[Part]:
        save(folder, name, message)
        headers = {"authorization": f"Bearer {key()}", **trace_headers.get()}
        async with httpx.AsyncClient(base_url=base_url, headers=headers, timeout=120, trust_env=False) as http:
            return [Part(text=await answer(http, message.parts[0].text, folder / "received" / f"{name}.calls.jsonl"))]

    uvicorn.run(stock_app(name, f"http://127.0.0.1:{port}", work), host="127.0.0.1", port=port, log_level="warning")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4], Path(sys.argv[5]))
