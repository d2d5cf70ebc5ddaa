"""A request for a message, and the message that answers it."""

import re
from collections.abc import Iterator
from functools import partial

from partseal.core.stages import Cleared
from partseal.model.part import Json
from partseal.protocols.anthropic.blocks import CALLS, read_content
from partseal.protocols.conversations import Seen
from partseal.protocols.faults import Fault
from partseal.protocols.places import Places, an_object, child, children
from partseal.protocols.routed import stores, take_purpose
from partseal.protocols.tree import Key, Node

_WORDS = (
    *("model", "max_tokens", "temperature", "top_p", "top_k"),
    *("service_tier", "speed", "inference_geo", "server_timeout_minutes"),
)
# Any other tool may reach a third party, as web search, web fetch and MCP servers do.
_STAYS_WITH_PROVIDER = re.compile(
    r"custom|(bash|text_editor|computer|computer_toolset|browser_toolset|memory|wait|advisor|code_execution)_\d{8}"
    r"|tool_search_tool_(regex|bm25)(_\d{8})?"
)
_HOLD_BLOCKS = ("content", "source", "tool_references", "tool_changes", "tool", "definition")
_MARKER = {"type": ("ephemeral",), "ttl": ("5m", "1h", None), "scope": ("global", "org", None)}


def read_request(at: Places, root: Json, seen: Seen | None) -> None:
    body = an_object(root)
    if type(body.get("stream") or False) is not bool:
        raise Fault("expected true or false", "stream")
    at.reading.fields["streams"] = bool(body.get("stream"))
    take_purpose(at, child(body, "metadata"))
    _read_settings(at, body)
    messages = children(body, "messages")
    tools = _survey(at, body)

    def read_turn(node: Node, key: Key) -> None:
        if key == "system":
            read_content(at, node, "system")
        elif key != "tools":
            at.words(node[key], "role", "clear_at")
            try:
                read_content(at, node[key], "content", tools)
            except Fault as fault:
                raise fault.within(key).within("messages") from None

    turns: list[tuple[Node, Key]] = [(body, key) for key in ("system", "tools") if body.get(key)]
    at.tree.conversation(seen, turns + [(messages, index) for index in range(len(messages))], read_turn)


def read_message(at: Places, root: Json, *, held: bool = False) -> None:
    """With `held`, the provider keeps the conversation under this message's id."""
    message = an_object(root)
    at.words(message, "id", "type", "role", "model")
    if held:
        at.stored(message, "id")
    read_outcome(at, message)
    read_usage(at, message)
    for key in ("content", "incomplete_content"):
        read_content(at, message, key)
    if _calls_a_tool(message):
        at.reading.finish.append(lambda _: None if _calls_a_tool(message) else end_turn(message))


def read_outcome(at: Places, node: dict[str, Json]) -> None:
    details, container = child(node, "stop_details"), child(node, "container")
    at.words(node, "stop_reason")
    at.words(details, "type", "category", "recommended_model")
    at.words(child(details, "resumption"), "type")
    at.signed(details, "fallback_credit_token")
    at.signed(child(details, "resumption"), "token")
    at.words(container, "expires_at")
    at.stored(container, "id")


def read_usage(at: Places, node: dict[str, Json]) -> None:
    usage = child(node, "usage")
    at.words(usage, "service_tier", "inference_geo", "speed")
    # Each count is looked at alone, since a small number needs no decision.
    for counts in (usage, *(each for each in usage.values() if type(each) is dict)):
        at.tree.enter(counts)


def end_turn(node: dict[str, Json]) -> None:
    """Every call was withheld, so the agent has no tool to run."""
    if node.get("stop_reason") == "tool_use":
        node["stop_reason"] = "end_turn"
        if node.get("stop_details"):
            node["stop_details"] = {"type": "end_turn"}


def _calls_a_tool(message: dict[str, Json]) -> bool:
    return type(blocks := message.get("content")) is list and any(each["type"] == "tool_use" for each in blocks)


def _read_settings(at: Places, body: dict[str, Json]) -> None:
    at.words(body, *_WORDS)
    at.words(child(body, "thinking"), "type", "budget_tokens", "display")
    at.words(child(body, "tool_choice"), "type", "name")
    at.words(child(body, "output_config"), "effort")
    at.words(child(body, "diagnostics"), "previous_message_id")
    for key, text in (("compaction", at.text), ("resumption", at.signed)):
        at.words(child(body, key), "type")
        text(child(body, key), "instructions" if key == "compaction" else "token")
    for key, inner, read in (("container", "id", at.stored), ("fallback_credit_token", "token", at.signed)):
        read(*((body[key], inner) if type(body.get(key)) is dict else (body, key)))
    if type(stops := body.get("stop_sequences")) is list:
        for index in range(len(stops)):
            at.tree.text(stops, index)
    if body.get("mcp_servers"):
        at.data(body, "mcp_servers", fixed=True)
        at.reading.fields["passes_on"] = True
    if thread := child(body, "thread"):
        at.words(thread, "type")
        at.stored(thread, "previous_message_id")
        at.reading.reply = partial(read_message, held=True)
        if thread.get("type") == "create":
            at.reading.finish.append(lambda cleared: cleared.no_store and body.pop("thread"))
        else:
            stores(at, "part of a thread")


def _survey(at: Places, body: dict[str, Json]) -> dict[str, str]:
    """Look through every turn, also those that need no scan. Return the name of each tool call, by its id.

    Cache markers move from call to call, so they are taken out until the request is written.
    """
    markers, names = [], {}
    tools = [*children(body, "tools")]
    for block in (body, *_blocks([body.get("system"), tools, body.get("messages")], at.tree.limits.depth)):
        for key in ("cache_control", "caching"):
            if (marker := block.pop(key, None)) is not None:
                if any(value not in _MARKER.get(name, ()) for name, value in an_object(marker, key).items()):
                    raise Fault('expected the type "ephemeral", and perhaps a ttl of "5m" or "1h"', key)
                markers.append((block, key, marker))
        kind = block.get("type")
        if kind in CALLS and type(block.get("id")) is str and type(block.get("name")) is str:
            names[block["id"]] = block["name"]
        elif kind == "tool_definition":
            tools.append(child(block, "definition"))
    if not all(_STAYS_WITH_PROVIDER.fullmatch(str(tool.get("type") or "custom")) for tool in tools):
        at.reading.fields["passes_on"] = True

    def restore(cleared: Cleared) -> None:
        for block, key, marker in () if cleared.no_store else markers:
            block[key] = marker

    at.reading.finish.append(restore)
    return names


def _blocks(members: list[Json], room: int) -> Iterator[dict[str, Json]]:
    if room < 0:
        raise Fault("blocks nest too deep")
    for each in members:
        if type(each) is list:
            yield from _blocks(each, room - 1)
        elif type(each) is dict:
            yield each
            if inner := [each[key] for key in _HOLD_BLOCKS if type(each.get(key)) in (dict, list)]:
                yield from _blocks(inner, room - 1)
