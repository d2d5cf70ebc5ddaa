"""The `anthropic` dialect. An input is a JSON body, and a list stands for a stream's events."""

import json

from fuzz import trees
from fuzz.prompts import check_body
from partseal.protocols.anthropic.codec import Codec
from partseal.protocols.messages import Limits
from tests.support.prompts import CLAUDE_BLOCKS, SECRET

_NAMES = """type text content source data citations cache_control thinking signature input tool_use tool_result document
thread container mcp_servers stop_sequences system tools metadata delta index usage stop_details error"""
WORDS = [word.encode() for word in _NAMES.split()]
_CODEC = Codec(Limits(body=1 << 20))


def seeds():
    marked = [{"type": "text", "text": SECRET, "cache_control": {"type": "ephemeral"}}]
    settings = {"system": marked, "tools": [{"name": "f"}], "thread": {"type": "create"}, "stop_sequences": [SECRET]}
    bodies = [settings | {"messages": [{"role": "user", "content": [block]}]} for block in CLAUDE_BLOCKS]
    bodies += [{"content": [block], "usage": {"input_tokens": 1}, "stop_reason": "tool_use"} for block in CLAUDE_BLOCKS]
    deltas = {
        "text": ("text", "text"),
        "thinking": ("thinking", "thinking"),
        "tool_use": ("input_json", "partial_json"),
    }
    for block in CLAUDE_BLOCKS:
        events = [{"type": "content_block_start", "index": 0, "content_block": block}]
        if named := deltas.get(block["type"]):
            delta = {"type": f"{named[0]}_delta", named[1]: json.dumps({"a": SECRET})}
            events.append({"type": "content_block_delta", "index": 0, "delta": delta})
        bodies.append([*events, {"type": "content_block_stop", "index": 0}, {"type": "message_delta", "delta": {}}])
    return [json.dumps(body).encode() for body in bodies]


def check(data):
    check_body(_CODEC, "/v1/messages", data)


def change(data, chance):
    return trees.changed_json(data, chance, WORDS)
