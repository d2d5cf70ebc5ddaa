"""Drive a service's codec alone, and prompts that hold `SECRET` in every place where the API takes free content."""

import base64
import json

from partseal.core.stages import Cleared, LabelledItem, Sent
from partseal.model.part import Part, notice
from partseal.model.principal import Principal
from partseal.protocols.messages import HttpRequest

SECRET = "s3cr3t"
SECRET64 = base64.b64encode(SECRET.encode()).decode()
NOTICE = notice("reader.not-allowed").content
JSON = {"content-type": "application/json"}


def post(target, body, **headers):
    return HttpRequest("POST", target, JSON | headers, json.dumps(body).encode())


def cleared(message, withheld=lambda item: False, changed=lambda part: part, no_store=False):
    sent = []
    for position, item in enumerate(message.items):
        rule = "reader.not-allowed" if withheld(item) else None
        labelled = LabelledItem(position, Principal("a"), item.role, notice=rule)
        sent.append(Sent(labelled, notice(rule) if rule else changed(item.part), None))
    return Cleared(message, "audit", sent=sent, no_store=no_store)


def is_secret(item):
    return SECRET.encode() in item.part.as_bytes()


def scrubbed(part):
    content = part.as_bytes().replace(SECRET.encode(), b"x")
    return Part(part.kind, {"raw": bytes, "data": json.loads}.get(part.kind, bytes.decode)(content), *part[2:])


def shows_secret(written):
    return SECRET.encode() in written or SECRET64.encode() in written


def _block(kind, **members):
    return {"type": kind, **members}


def _hosted(tool, content):
    call = _block("server_tool_use", id="srv_1", name="web_search", input={"query": SECRET})
    return [call, _block(f"{tool}_tool_result", tool_use_id="srv_1", content=content)]


_TEXT = _block("text", text=SECRET)
_IMAGE = _block("image", source=_block("base64", media_type="image/png", data=SECRET64))
_DOCUMENT = _block("document", source=_block("text", media_type="text/plain", data=SECRET), title=SECRET)
_RAN = {"stderr": SECRET, "return_code": 0}
_TOOL = {"name": "f", "description": SECRET, "input_schema": {"type": "object"}}
_CITED = {"cited_text": SECRET, "title": SECRET, "url": SECRET, "encrypted_index": SECRET}
_EDITOR = "text_editor_code_execution"

CLAUDE_BLOCKS = [
    _block("text", text=SECRET, citations=[_block("web_search_result_location", **_CITED)]),
    _IMAGE,
    _block("image", source=_block("url", url=f"https://a.example/{SECRET}")),
    _DOCUMENT | {"context": SECRET},
    _block("document", source=_block("content", content=[_TEXT, _IMAGE]), citations={"enabled": True}),
    _block("search_result", source=SECRET, title=SECRET, content=[_TEXT]),
    _block("thinking", thinking=SECRET, signature=SECRET),
    _block("redacted_thinking", data=SECRET),
    _block("compaction", content=SECRET, encrypted_content=SECRET),
    _block("tool_use", id="t1", name="f", input={SECRET: SECRET}),
    _block("tool_result", tool_use_id="t1", content=SECRET),
    _block("tool_result", tool_use_id="t1", content=[_TEXT, _DOCUMENT, _block("tool_reference", tool_name="f")]),
    _block(
        "tool_result",
        tool_use_id="t1",
        content=[_block("browser_state", tabs=[{"tab_id": "1", "title": SECRET, "url": SECRET}])],
    ),
    _block("mcp_tool_use", id="m1", name="f", server_name="s", input={"a": SECRET}),
    _block("mcp_tool_result", tool_use_id="m1", content=[_TEXT]),
    _block("mcp_tool_listing", mcp_server_name="s", tools=[_TOOL]),
    _block("tool_addition", tool=_block("tool_definition", definition=_TOOL)),
    _block("tool_removal", tool=_block("tool_reference", name="f")),
    _block("container_upload", file_id="file_1"),
    _block("fallback", to={"model": "b"}, **{"from": {"model": "a"}}),
    *_hosted("web_search", [_block("web_search_result", encrypted_content=SECRET, title=SECRET, url=SECRET)]),
    *_hosted("web_fetch", _block("web_fetch_result", url=SECRET, content=_DOCUMENT)),
    *_hosted("advisor", _block("advisor_result", text=SECRET)),
    *_hosted("advisor", _block("advisor_redacted_result", encrypted_content=SECRET)),
    *_hosted("code_execution", _block("code_execution_result", stdout=SECRET, content=[], **_RAN)),
    *_hosted("code_execution", _block("encrypted_code_execution_result", encrypted_stdout=SECRET, content=[], **_RAN)),
    *_hosted(
        "bash_code_execution",
        _block(
            "bash_code_execution_result",
            stdout=SECRET,
            content=[_block("bash_code_execution_output", file_id="file_2")],
            **_RAN,
        ),
    ),
    *_hosted(_EDITOR, _block(f"{_EDITOR}_view_result", content=SECRET, file_type="text")),
    *_hosted(_EDITOR, _block(f"{_EDITOR}_view_result", content=SECRET64, file_type="image")),
    *_hosted(_EDITOR, _block(f"{_EDITOR}_str_replace_result", lines=[SECRET])),
    *_hosted("tool_search", _block("tool_search_tool_result_error", error_code="unavailable", error_message=SECRET)),
]

GEMINI_PARTS = [
    {"text": SECRET, "thought": True, "thoughtSignature": SECRET64 + SECRET + "AA", "partMetadata": {"a": SECRET}},
    {"inlineData": {"mimeType": "image/png", "data": SECRET64, "displayName": SECRET}},
    {"inline_data": {"mime_type": "image/png", "data": SECRET64}},
    {"fileData": {"fileUri": f"https://a.example/{SECRET}", "mimeType": "video/mp4"}},
    {"function_call": {"name": "f", "args": {SECRET: SECRET}}, "thought_signature": SECRET + "AA"},
    {
        "functionResponse": {
            "name": "f",
            "response": {"output": SECRET},
            "parts": [{"inlineData": {"mimeType": "image/png", "data": SECRET64}}],
        }
    },
    {"toolCall": {"id": "1", "args": {"query": SECRET}}},
    {"toolResponse": {"id": "1", "response": {"found": SECRET}}},
    {"executableCode": {"language": "PYTHON", "code": SECRET}},
    {"code_execution_result": {"outcome": "OUTCOME_OK", "output": SECRET}},
    {"audioTranscription": {"text": SECRET}},
]
