"""MCP messages, both ways. With every item withheld or redacted, a marked text may remain only as a checked id."""

import json
from contextlib import suppress

from fuzz.trees import changed_json
from partseal.core.stages import Cleared, LabelledItem, Sent
from partseal.model.errors import Refused
from partseal.model.part import notice
from partseal.model.principal import Principal
from partseal.protocols.events import Event
from partseal.protocols.mcp import shapes
from partseal.protocols.mcp.codec import Codec
from partseal.protocols.messages import HttpReply, HttpRequest, Limits

MARK = "marked"
WORDS = [each.encode() for each in (MARK, "_meta", "task", "params", "result", "error", "id", shapes.ALSO_FROM)]
WORDS += [each.encode() for each in (*shapes.FROM_CLIENT, *shapes.FROM_SERVER, *shapes.RESULT)]

_HEADERS = {"content-type": "application/json", "mcp-param-a": MARK, "x-other": MARK}
_TEXT = {"type": "text", "text": MARK, "annotations": {MARK: 1}}
_BLOCKS = [
    _TEXT,
    {"type": "text", "text": json.dumps({MARK: [MARK]})},
    {"type": "image", "data": "bWFya2Vk", "mimeType": f"image/png;a={MARK}"},
    {"type": "resource", "resource": {"uri": MARK, "text": MARK, "mimeType": "text/plain"}},
    {"type": "resource_link", "uri": MARK, "name": MARK, "mimeType": MARK},
    {"type": "tool_use", "id": "1", "name": "a", "input": {"a": MARK}},
    {"type": "tool_result", "toolUseId": "1", "content": [_TEXT], "structuredContent": {"a": MARK}},
]
_META = {shapes.OURS + "clientInfo": {"name": MARK}, shapes.OURS + "clientCapabilities": {"roots": {MARK: True}}}
_FORM = {"message": MARK, "requestedSchema": {"title": MARK}}
_SAMPLE = {"messages": [{"role": "user", "content": _BLOCKS}], "systemPrompt": MARK, "maxTokens": 1}
_ANSWERS = {"a": {"action": "accept", "content": {"a": MARK}}, "b": {"roots": [{"uri": MARK}]}}
_CALL = {"id": 1, "method": "tools/call", "params": {"name": "a", "arguments": {"a": MARK}, "_meta": _META}}
_MESSAGES = [
    _CALL,
    {"id": 1, "method": "initialize", "params": {"capabilities": {MARK: {}}, "clientInfo": {"name": MARK}}},
    {"id": 1, "method": "resources/read", "params": {"uri": MARK, "inputResponses": _ANSWERS, "requestState": MARK}},
    {"id": 1, "method": "tools/list", "params": {"cursor": MARK}},
    {"id": 1, "method": "completion/complete", "params": {"ref": {"uri": MARK}, "argument": {"value": MARK}}},
    {"id": 1, "method": "sampling/createMessage", "params": _SAMPLE, shapes.ALSO_FROM: ["b"]},
    {"method": "notifications/cancelled", "params": {"requestId": 1, "reason": MARK}},
    {"method": "notifications/message", "params": {"level": "info", "logger": MARK, "data": MARK}},
    {"id": 1, "result": {"role": "assistant", "model": MARK, "content": _TEXT}},
    {"id": 1, "result": {"content": _BLOCKS, "structuredContent": {"a": MARK}, "_meta": {MARK: 0}}},
    {"id": 1, "result": {"tools": [{"name": MARK, "outputSchema": {"items": {"pattern": "a"}}}], "nextCursor": MARK}},
    {"id": 1, "result": {"inputRequests": {"a": {"method": "elicitation/create", "params": _FORM}}}},
    {"id": 1, "result": {"contents": [{"uri": MARK, "blob": "bWFya2Vk"}], "completion": {"values": [MARK]}}},
    {"id": 1, "error": {"code": -32022, "message": MARK, "data": {"supported": ["1"], "requested": MARK}}},
]


def seeds():
    return [json.dumps({"jsonrpc": "2.0", **each}).encode() for each in _MESSAGES]


def change(data, chance):
    return changed_json(data, chance, WORDS)


def check(data):
    codec = Codec(Limits())
    call = codec.read_request(HttpRequest("POST", "/", _HEADERS, seeds()[0]))
    request = HttpRequest("POST", "/", _HEADERS, data)
    for treat in (_withheld, _redacted):
        try:
            message = codec.read_request(request)
            _check_written(message, codec.write_request(_cleared(message, treat)))
        except Refused as error:
            assert json.loads(codec.refusal(error, request).body)["error"]
        for status in (200, 400):
            with suppress(Refused):
                message = codec.read_reply(call, HttpReply(status, _HEADERS, data))
                _check_written(message, codec.write_reply(_cleared(message, treat)))
        with suppress(Refused):
            for message in codec.read_events(call).feed(Event(data)):
                _check_written(message, [codec.write_event(_cleared(message, treat))])


def _check_written(message, written):
    assert MARK not in repr([*written]) or any(MARK in each for each in message.ids)


def _cleared(message, treat):
    sent = []
    for position, item in enumerate(message.items):
        rule, part = treat(item.part)
        sent.append(Sent(LabelledItem(position, Principal("a"), item.role, notice=rule), part, None))
    return Cleared(message, "", sent=sent)


def _withheld(part):
    return "rule", notice("rule")


def _redacted(part):
    content = b"" if part.kind == "raw" else json.loads(json.dumps(part.content).replace(MARK, "x"))
    return None, part._replace(content=content, media_type=part.media_type and part.media_type.replace(MARK, "x"))
