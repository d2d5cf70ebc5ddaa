"""What the benchmarks send to a model or a tool, what those answer, and how the answer is known to be right."""

import re
import secrets
from collections.abc import Callable
from itertools import count
from typing import NamedTuple

import orjson

from benchmarks.gateway_workload import FINDING, NOTE

SSN, MODEL, REVISION, TOKENS = "536-90-4399", "gpt-4o", "2025-11-25", 500
MARK = "[GONE]"
SAID = f"{FINDING} The number on file is {SSN}, as before. {FINDING}"

_MARKS = re.compile(r"\[[A-Z_]*REDACTED\]")
_ids = count(1)


class Call(NamedTuple):
    body: dict
    text_of: Callable[[bytes], str]
    expected: str


def prose(size: int) -> str:
    """Return clinical text that nothing has seen before, so that no cache can answer for it."""
    start = f"Case {''.join(secrets.choice('abcdefghijklmnop') for _ in range(12))}. "
    return (start + f"{NOTE} " * (size // len(NOTE) + 1))[:size]


def tokens() -> list[str]:
    """Return a long answer as a model would cut it, with the number in five pieces."""
    words = re.findall(r" ?[A-Za-z]+| ?\d+|\S", f" {FINDING} {NOTE}" * 10)
    return [*words[:200], " SSN", " 536", "-", "90", "-", "4399", " and", *words[200:]][:TOKENS]


def chat(history: list[dict] | None = None, size: int = 4096) -> Call:
    turn = {"role": "user", "content": f"Her SSN is {SSN}. {prose(size)}"[:size]}
    return Call({"model": MODEL, "messages": [*(history or ()), turn]}, _message_text, SAID)


def stream() -> Call:
    return Call(chat(size=256).body | {"stream": True}, _streamed_text, "".join(tokens()))


def tool(name: str = "lookup", items: int = 1) -> Call:
    params = {"name": name, "arguments": {"query": f"Her SSN is {SSN}. {prose(200)}", "items": items}}
    body = {"jsonrpc": "2.0", "id": next(_ids), "method": "tools/call", "params": params}
    return Call(body, _result_text, SAID * items)


def check(call: Call, status: int, body: bytes) -> None:
    """Raise unless this is the whole answer, less the number. The mock gives none to a request that still has it."""
    try:
        right = status == 200 and _MARKS.sub(MARK, call.text_of(body)) == call.expected.replace(SSN, MARK)
    except (ValueError, LookupError):
        right = False
    if not right or SSN.encode() in body:
        raise RuntimeError(f"a wrong answer, with status {status}: {body[:300]!r} ... {body[-300:]!r}")


def _message_text(body: bytes) -> str:
    return orjson.loads(body)["choices"][0]["message"]["content"]


def _streamed_text(body: bytes) -> str:
    *events, last = re.findall(rb"^data: ?(.*)$", body, re.MULTILINE)
    choices = [choice for event in events for choice in orjson.loads(event)["choices"]]
    if last != b"[DONE]" or not any(choice.get("finish_reason") for choice in choices):
        raise ValueError
    return "".join(choice["delta"].get("content") or "" for choice in choices)


def _result_text(body: bytes) -> str:
    return "".join(block["text"] for block in orjson.loads(body)["result"]["content"])
