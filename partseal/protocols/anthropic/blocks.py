"""Content blocks, which have the same form in a request and in a reply, and the notices that stand in for them."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from partseal.content.matching import REDACTED
from partseal.core.message import Chunk
from partseal.model.part import Json, Part
from partseal.protocols.faults import Fault
from partseal.protocols.places import Places, an_object, child, children, string, unknown
from partseal.protocols.tree import Key, Node, Withhold

CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")

_MAX_DEPTH = 8
_WORDS = {
    *("type", "id", "name", "tool_use_id", "server_name", "mcp_server_name", "toolset_name"),
    *("tool_name", "status", "error_code", "file_type", "stop_reason", "retrieved_at", "return_code"),
}
_HOSTED = "web_search web_fetch advisor code_execution bash_code_execution text_editor_code_execution tool_search"
_HOSTED_RESULTS = {f"{tool}_tool_result": tool for tool in _HOSTED.split()}

# By type, how each member is read. Other members are the protocol's words, or asides.
_MEMBERS: dict[str, dict[str, str]] = {
    "text": {"citations": "citations"},
    "image": {"source": "source"},
    "document": {"source": "source", "title": "text", "context": "text"},
    "search_result": {"content": "blocks", "source": "text", "title": "text"},
    "thinking": {"thinking": "signed", "signature": "signed"},
    "redacted_thinking": {"data": "signed"},
    "compaction": {"content": "text", "encrypted_content": "signed", "signature": "signed", "tool_changes": "data"},
    **{kind: {"input": "data"} for kind in CALLS},
    "tool_result": {"content": "blocks"},
    "mcp_tool_result": {"content": "blocks"},
    "mcp_tool_listing": {"tools": "data"},
    "tool_addition": {"tool": "data"},
    "tool_removal": {"tool": "data"},
    "tool_reference": {},
    "browser_state": {"tabs": "data", "state_changes": "data"},
    "container_upload": {"file_id": "stored"},
    "fallback": {"from": "model", "to": "model"},
    **{kind: {"content": "results"} for kind in _HOSTED_RESULTS},
    **{f"{kind}_error": {"error_message": "text"} for kind in _HOSTED_RESULTS},
    "web_search_result": {"encrypted_content": "signed", "title": "text", "url": "text"},
    "web_fetch_result": {"content": "results", "url": "text"},
    "advisor_result": {"text": "text"},
    "advisor_redacted_result": {"encrypted_content": "signed"},
    "code_execution_result": {"content": "results", "stdout": "text", "stderr": "text"},
    "encrypted_code_execution_result": {"content": "results", "encrypted_stdout": "signed", "stderr": "text"},
    "bash_code_execution_result": {"content": "results", "stdout": "text", "stderr": "text"},
    "code_execution_output": {"file_id": "stored"},
    "bash_code_execution_output": {"file_id": "stored"},
    "text_editor_code_execution_view_result": {"content": "view"},
    "text_editor_code_execution_create_result": {},
    "text_editor_code_execution_str_replace_result": {"lines": "data"},
    "tool_search_tool_search_result": {"tool_references": "results"},
    "incomplete_text": {"text": "text", "citations": "citations"},
    "incomplete_thinking": {"thinking": "text"},
    **{f"incomplete_{kind}": {"partial_json": "arguments"} for kind in CALLS},
}
_CITATIONS = {f"{kind}_location" for kind in ("char", "page", "content_block", "search_result", "web_search_result")}


def read_content(at: Places, node: Node, key: str, tools: Mapping[str, str] = {}, depth: int = 0) -> None:
    """Read a string or a list of blocks. `tools` gives the name of each call, by its id."""
    if type(node.get(key)) is str:
        at.within(partial(node.__setitem__, key)).text(node, key)
        return
    blocks = children(node, key)
    # A client shows neighbouring texts as one, and citations cut a sentence into several.
    chunk = Chunk(id(blocks), "beside") if len(blocks) > 1 else None
    for index, block in enumerate(blocks):
        try:
            called = block.get("tool_use_id")
            named = at._replace(tool=tools.get(called)) if type(called) is str else at
            read_block(named.within(stand_in(at, blocks, index)), block, depth, chunk)
        except Fault as fault:
            raise fault.within(index).within(key) from None


def read_block(at: Places, block: dict[str, Json], depth: int = 0, chunk: Chunk | None = None) -> None:
    if (members := _MEMBERS.get(kind := string(block, "type"))) is None:
        raise unknown("block type", kind)
    if depth > _MAX_DEPTH:
        raise Fault(f"blocks may nest at most {_MAX_DEPTH} deep")
    at.words(block, *_WORDS.intersection(block))
    at.words(child(block, "caller"), "type", "tool_id")
    if kind in _HOSTED_RESULTS:
        at = at._replace(tool=_HOSTED_RESULTS[kind])
    elif kind == "text":
        # The API refuses an empty text, which is what is left of one that lay wholly inside a match.
        def write(part: Part) -> None:
            block["text"] = part.content if part.content.strip() or at.reading.is_reply else REDACTED

        at.tree.place(block, "text", Part("text", string(block, "text")), write, at.withhold, tool=at.tool, chunk=chunk)
    for key, how in members.items():
        if block.get(key) is None:
            continue
        if how == "blocks":
            read_content(at, block, key, depth=depth + 1)
        elif how == "results":
            for result in [block[key]] if type(block[key]) is dict else children(block, key):
                read_block(at, result, depth + 1)
        elif how == "source":
            _read_source(at, an_object(block[key], key), kind, depth)
        elif kind == "compaction" and (block.get("signature") or block.get("encrypted_content")):
            (at.data if how == "data" else at.text)(block, key, fixed=True)
        else:
            _READERS[how](at, block, key)


def read_citation(at: Places, citation: dict[str, Json]) -> None:
    if (kind := string(citation, "type")) not in _CITATIONS:
        raise unknown("citation type", kind)
    at.words(citation, "type", "file_id")
    at.signed(citation, "encrypted_index")
    for key in ("cited_text", "document_title", "title", "source", "url"):
        at.text(citation, key)


def stand_in(at: Places, holder: Node, key: Key) -> Withhold:
    """Return what puts a notice in this block's place. Each call keeps its result, and each document its index."""
    block = holder[key]

    def withhold(notice: str) -> None:
        kind = block["type"]
        text: dict[str, Json] = {"type": "text", "text": notice}
        cited = type(block.get("citations")) is dict and block["citations"].get("enabled") is True
        citations = {"citations": {"enabled": True}} if cited else {}
        if kind in CALLS and (kind != "tool_use" or not at.reading.is_reply):
            # A call in a reply becomes a text, or the agent would run its tool without the arguments.
            block["input"] = {"notice": notice}
        elif kind in _HOSTED_RESULTS:
            block["content"] = {"type": f"{kind}_error", "error_code": "unavailable"}
        elif kind == "document":
            source = {"type": "text", "media_type": "text/plain", "data": notice}
            holder[key] = {"type": kind, "source": source, **citations}
        elif kind == "search_result":
            holder[key] = {"type": kind, "source": notice, "title": notice, "content": [text], **citations}
        else:
            holder[key] = text | ({"type": "incomplete_text"} if kind.startswith("incomplete_") else {})

    return withhold


def _read_source(at: Places, source: dict[str, Json], of: str, depth: int) -> None:
    at.words(source, "type", "media_type")
    match string(source, "type"):
        case "base64":
            at.base64(source, "data", "media_type")
        case "text":
            at.text(source, "data")
        case "url":
            at.url(source, "url", "application/pdf" if of == "document" else None)
        case "file":
            at.stored(source, "file_id")
        case "content":
            read_content(at, source, "content", depth=depth + 1)
        case kind:
            raise unknown("source type", kind)


def _read_citations(at: Places, block: Node, key: str) -> None:
    citations = children(block, key)
    for index, citation in enumerate(citations):
        read_citation(at.within(partial(_drop, at, citations, index)), citation)


def _drop(at: Places, node: Node, key: Key, _: str) -> None:
    at.tree.drop(node, key)


def _read_view(at: Places, block: Node, key: str) -> None:
    if block.get("file_type") in ("image", "pdf"):
        at.tree.file(block, key, at.withhold, tool=at.tool)
    else:
        at.text(block, key)


_READERS: dict[str, Callable[[Places, Any, str], object]] = {
    "text": Places.text,
    "signed": Places.signed,
    "data": Places.data,
    "stored": Places.stored,
    "citations": _read_citations,
    "view": _read_view,
    "model": lambda at, block, key: at.words(child(block, key), "model"),
    "arguments": lambda at, block, key: at.tree.arguments(block, key),
}
