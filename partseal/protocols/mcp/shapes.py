"""The shape of each method's parameters and result, for all revisions at once.

What a handshake needs is checked and kept, or has a stand-in, so that it works even when no aside may go.
"""

from partseal.protocols.faults import Fault
from partseal.protocols.mcp.blocks import NAME, WITHHELD_URI, blocks, contents
from partseal.protocols.mcp.reading import (
    Reader,
    Shape,
    by_id,
    data,
    exact,
    expect,
    flag,
    identifier,
    judged,
    number,
    one_of,
    optional,
    required,
    text,
    token,
    vital,
)
from partseal.protocols.mcp.tools import listed_tool, result_blocks, structured
from partseal.protocols.tree import Key, Node

OURS = "io.modelcontextprotocol/"
ALSO_FROM = "partseal/tools"  # beside a method: other tools that the message may come from
REVISION = "[0-9A-Za-z.-]{1,24}"

_Members = dict[str, Shape]


def _left_out(reader: Reader, node: Node, key: Key) -> None:
    reader.after.append(lambda: node.pop(key, None))


def _answer(reader: Reader, node: Node, key: Key) -> None:
    """What a client answers when it is asked for input. If a form's values may not go, the form was cancelled."""
    answer = expect(node[key], dict)
    values = judged(lambda *_: node.__setitem__(key, {"action": "cancel"}))
    reader.members(answer, {**_ANSWER, "content": values if "action" in answer else blocks})


def _input_request(reader: Reader, node: Node, key: Key) -> None:
    method = expect(node[key], dict).get("method")
    if type(method) is not str or method not in _ASKS:
        raise Fault(f"a server may ask only for {', '.join(_ASKS)}")
    reader.members(node[key], {"method": one_of(method), "params": _ASKS[method]})


def _with_meta(table: dict[str, _Members]) -> dict[str, _Members]:
    return {method: {"_meta": _META, **members} for method, members in table.items()}


_REVISION = token(REVISION, "a revision of the protocol")
_LEVEL = one_of("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")
_ROLE = one_of("user", "assistant")
_PROGRAM = required(lambda _: {"name": "withheld", "version": "0"})
_CHANGES = {"listChanged": flag}
# A task's result is fetched by another call, which does not name its tool. So neither side is offered tasks.
_TASKS = {"tasks": _left_out, "extensions": {OURS + "tasks": _left_out}, "experimental": {}}
_OF_CLIENT = {
    **_TASKS,
    "roots": _CHANGES,
    "sampling": {"context": {}, "tools": {}},
    "elicitation": {"form": {}, "url": {}},
}
_OF_SERVER = {
    **_TASKS,
    **dict.fromkeys(("tools", "prompts"), _CHANGES),
    "resources": {**_CHANGES, "subscribe": flag},
    "logging": {},
    "completions": {},
}
_META: _Members = {
    # A server would link its own calls to this trace, so a caller could put them into somebody else's context.
    "traceparent": _left_out,
    "progressToken": identifier,
    OURS + "protocolVersion": _REVISION,
    OURS + "clientCapabilities": _OF_CLIENT,
    OURS + "clientInfo": _PROGRAM,
    OURS + "serverInfo": _PROGRAM,
    OURS + "logLevel": _LEVEL,
    OURS + "subscriptionId": identifier,
}
_MESSAGES: Shape = [{"role": _ROLE, "content": blocks}]
_ANSWER: _Members = {
    "_meta": _META,
    "resultType": one_of("complete"),
    "action": one_of("accept", "decline", "cancel"),
    "roots": [judged(lambda reader, node, key: reader.tree.drop(node, key))],
    "role": _ROLE,
    "model": required(),
}
_AGAIN: _Members = {"inputResponses": by_id(_answer), "requestState": exact, "task": _left_out}
_FILTER: _Members = {
    **dict.fromkeys(("toolsListChanged", "promptsListChanged", "resourcesListChanged"), flag),
    "resourceSubscriptions": [vital],
}
_ASKS = _with_meta(
    {
        "roots/list": {},
        "sampling/createMessage": {
            "messages": _MESSAGES,
            "systemPrompt": text,
            "maxTokens": number,
            "temperature": number,
            "includeContext": one_of("none", "thisServer", "allServers"),
            "toolChoice": {"mode": one_of("auto", "required", "none")},
            "tools": [optional],
            "task": _left_out,
        },
        "elicitation/create": {
            "mode": one_of("form", "url"),
            "message": text,
            "url": exact,
            "elicitationId": identifier,
            "requestedSchema": required(lambda _: {"type": "object", "properties": {}}),
            "task": _left_out,
        },
    }
)
_EITHER_WAY: dict[str, _Members] = {
    "ping": {},
    "notifications/cancelled": {"requestId": identifier, "reason": optional},
    "notifications/progress": {"progressToken": identifier, "progress": number, "total": number, "message": text},
}

LISTS = ("tools/list", "prompts/list", "resources/list", "resources/templates/list")
FROM_CLIENT = _with_meta(
    {
        **_EITHER_WAY,
        **{method: {"cursor": exact} for method in LISTS},
        **{f"resources/{verb}": {"uri": vital} for verb in ("subscribe", "unsubscribe")},
        "initialize": {"protocolVersion": _REVISION, "capabilities": _OF_CLIENT, "clientInfo": _PROGRAM},
        "server/discover": {},
        "logging/setLevel": {"level": _LEVEL},
        "subscriptions/listen": {"notifications": _FILTER},
        "tools/call": {**_AGAIN, "name": NAME, "arguments": vital},
        "prompts/get": {**_AGAIN, "name": exact, "arguments": vital},
        "resources/read": {**_AGAIN, "uri": vital},
        "completion/complete": {
            "ref": {"type": one_of("ref/prompt", "ref/resource"), "name": exact, "uri": vital},
            "argument": {"name": exact, "value": vital},
            "context": {"arguments": vital},
        },
        "notifications/initialized": {},
        "notifications/roots/list_changed": {},
    }
)
FROM_SERVER = _with_meta(
    {
        **_EITHER_WAY,
        **_ASKS,
        **{f"notifications/{kind}/list_changed": {} for kind in ("tools", "prompts", "resources")},
        "notifications/message": {"level": _LEVEL, "data": data},
        "notifications/resources/updated": {"uri": judged(lambda _, node, key: node.update(uri=WITHHELD_URI))},
        "notifications/subscriptions/acknowledged": {"notifications": {**_FILTER, "resourceSubscriptions": [optional]}},
        "notifications/elicitation/complete": {"elicitationId": identifier},
    }
)
ANSWER: Shape = _answer
RESULT: _Members = {
    # No two methods give one name two meanings, so any result is read by this one table.
    "_meta": _META,
    "resultType": one_of("complete", "input_required"),
    "inputRequests": by_id(_input_request),
    "requestState": exact,
    "ttlMs": number,
    "cacheScope": one_of("private", "public"),
    "protocolVersion": _REVISION,
    "supportedVersions": [_REVISION],
    "capabilities": _OF_SERVER,
    "serverInfo": _PROGRAM,
    "tools": [listed_tool],
    **{listed: [optional] for listed in ("prompts", "resources", "resourceTemplates")},
    "content": result_blocks,
    "structuredContent": structured,
    "isError": flag,
    "contents": [contents],
    "messages": _MESSAGES,
    "completion": {
        "values": judged(lambda _, node, key: node.update(values=[]), "text/plain"),
        "total": number,
        "hasMore": flag,
    },
}
ERROR: _Members = {"code": number, "message": required()}
ERROR_DATA: dict[int, Shape] = {
    -32021: {"requiredCapabilities": _OF_CLIENT},
    -32022: {"supported": [_REVISION], "requested": required()},
}
