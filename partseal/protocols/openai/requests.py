"""Read a request into a tree, and write it anew from what was cleared."""

from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import quote

import orjson

from partseal.core.message import Message
from partseal.model.errors import Denied
from partseal.model.part import Json
from partseal.protocols.conversations import Seen
from partseal.protocols.faults import Fault
from partseal.protocols.forms import Field, name_fields, read_query, write_form, write_query
from partseal.protocols.messages import HttpRequest, Limits
from partseal.protocols.openai import chat, responses
from partseal.protocols.openai import shapes as s
from partseal.protocols.openai.endpoints import FIELDS, Route
from partseal.protocols.service import said_of_the_call
from partseal.protocols.tree import Key, Node, Tree

_HEADERS = ("openai-organization", "openai-project", "openai-beta")
_QUERY = frozenset(("api-version", "after", "before", "limit", "order", "purpose", "stream", "include[]", "beta"))
_MARKERS = ("prompt_cache_breakpoint", "cache_control")
_MARKER = s.shape(s.words("mode type ttl"))
_CACHING = ("prompt_cache_key", "prompt_cache_retention", "cache_control")


class Asked(NamedTuple):
    method: str
    route: Route
    is_form: bool
    markers: list[tuple[Node, str]]  # where each cache marker goes back to


def read_request(
    request: HttpRequest, route: Route, body: Json, is_form: bool, limits: Limits, seen: Seen | None
) -> Message:
    endpoint, asked = route.endpoint, Asked(request.method, route, is_form, [])
    query = read_query(request.target.partition("?")[2], limits)
    headers = {name: request.headers[name] for name in _HEADERS if name in request.headers}
    root = {"deployment": route.deployment, "ids": [*route.ids], "query": query, "headers": headers, "body": body}
    tree = Tree(root, limits, asked)
    reading = s.Reading(tree, request=True)

    tree.keep(root, "deployment")
    tree.keep(headers, *headers)
    name_fields(tree, query, (), _QUERY)
    for index in range(len(route.ids)):
        (s.word if index or endpoint.operation == "models.get" else s.reference)(reading, root["ids"], index)
    said = {each["name"]: each["value"] for each in (*query, *(body if is_form else ()))}
    if is_form:
        _read_form(reading, body)
    elif endpoint.request is not None:
        if type(body) is not dict:
            raise Fault("expected a JSON object")
        said = body
        try:
            if endpoint.turns:
                _read_turns(reading, endpoint.turns, seen and seen.about(endpoint.turns))
            endpoint.request(reading, root, "body")
        except Fault as fault:
            fault.path = fault.path[fault.path[:1] == ["body"] :]
            raise
    elif body:
        raise Fault("this endpoint takes no body")
    return tree.message(
        size=len(request.body),
        operation=endpoint.operation,
        streams=said.get("stream") in (True, "true") or said.get("stream_format") == "sse",
        passes_on=said is body and responses.passes_on(body),
        **said_of_the_call(request.headers, said.get("metadata")),
    )


def write_request(tree: Tree, *, no_store: bool) -> HttpRequest:
    root, (method, route, is_form, markers) = tree.root, tree.meta
    body, headers = root["body"], {**root["headers"], "accept": "*/*"}
    if no_store:
        _ask_to_keep_nothing(route, body)
    else:
        for (block, name), marker in zip(markers, root.get("markers", ()), strict=True):
            if "marker" in marker:
                block[name] = marker["marker"]
    deployment = f"/deployments/{quote(root['deployment'], safe='')}" if root["deployment"] else ""
    path = route.pattern.format(*(quote(each, safe=":@") for each in route.ids))
    target = f"{route.prefix}{deployment}/{path}" + (f"?{query}" if (query := write_query(root["query"])) else "")
    if route.endpoint.request is None:
        return HttpRequest(method, target, headers, b"")
    if is_form:
        headers["content-type"], content = write_form(body)
        return HttpRequest(method, target, headers, content)
    if body.get("tools") == []:
        # They may all have been withheld, and the API takes neither an empty list nor a choice without tools.
        for name in ("tools", "tool_choice", "parallel_tool_calls"):
            body.pop(name, None)
    return HttpRequest(method, target, headers | {"content-type": "application/json"}, orjson.dumps(body))


def added_to(request: Message) -> list[str] | None:
    """Return the conversations that gain this request's labels, or None if the request makes nothing new."""
    route, body = request.skeleton.meta.route, request.skeleton.root["body"]
    if not route.endpoint.creates:
        return None
    named = body.get("conversation") if request.operation == "responses" else None
    named = named.get("id") if type(named) is dict else named
    return [named] if type(named) is str else [*route.ids]


def _read_form(reading: s.Reading, fields: list[Field]) -> None:
    reading.tree.enter(fields)
    for field in fields:
        # `images[][file_id]` is read as `file_id` is.
        name = field["name"].replace("[]", "").rstrip("]").rpartition("[")[2]
        if type(field["value"]) is str and name in FIELDS:
            reading.tree.keep(field, "name")
            FIELDS[name](reading, field, "value")
        else:
            name_fields(reading.tree, [field], ())


def _read_turns(reading: s.Reading, name: str, seen: Seen | None) -> None:
    root = reading.tree.root
    body, listed = root["body"], root["body"].get(name)
    turns: list[tuple[Node, Key]] = [(body, "instructions")] if body.get("instructions") is not None else []
    for tools in ("tools", "functions"):
        if body.get(tools) is not None:
            turns.append((body, tools))
    if type(listed) is list:
        turns += [(listed, index) for index in range(len(listed))]
    elif name == "messages":
        raise Fault("expected a list", name)
    elif listed is not None:
        turns.append((body, name))

    # A cache marker moves from call to call, so it is set apart, and the beginning does not look changed.
    markers = root["markers"] = []
    for block in _blocks(body.get("tools"), listed):
        for marker in _MARKERS:
            if marker in block:
                reading.tree.meta.markers.append((block, marker))
                markers.append({"marker": block.pop(marker)})
    s.many(s.shape(marker=_MARKER))(reading, root, "markers")
    called = _tools_called(listed) if type(listed) is list else {}

    def read(node: Node, key: Key) -> None:
        if node is body:
            return _BEFORE_THE_TURNS[str(key)](reading, node, key)
        reading.tool = called.get(key)
        try:
            (chat.MESSAGE if name == "messages" else responses.item)(reading, node, key)
        except Fault as fault:
            raise fault.within(name) from None
        reading.tool = None
        return None

    reading.tree.conversation(seen, turns, read)


_BEFORE_THE_TURNS = {
    "instructions": responses.ITEMS,
    "input": responses.ITEMS,
    "tools": s.many(responses.tool),
    "functions": s.many(s.aside),
}


def _blocks(*lists: Json) -> Iterator[Json]:
    for each in lists:
        for member in each if type(each) is list else ():
            if type(member) is dict:
                yield member
                if type(inner := member.get("content") or member.get("output")) is list:
                    yield from (block for block in inner if type(block) is dict)


def _tools_called(turns: list[Json]) -> dict[Key, str]:
    """Return, by position, the tool that each result came from. Some servers use one call's id again later."""
    names: dict[str, Json] = {}
    found: dict[Key, str] = {}
    for index, turn in enumerate(turns):
        if type(turn) is not dict:
            continue
        if turn.get("role") in ("tool", "function") or str(turn.get("type")).endswith("_output"):
            name = names.get(str(turn.get("tool_call_id") or turn.get("call_id"))) or turn.get("name")
            if type(name) is str:
                found[index] = name
        elif "call_id" in turn:
            names[str(turn["call_id"])] = turn.get("name")
        elif "tool_calls" in turn:
            for call in _blocks(turn["tool_calls"]):
                if type(called := call.get("function") or call.get("custom")) is dict:
                    names[str(call.get("id"))] = called.get("name")
    return found


def _ask_to_keep_nothing(route: Route, body: Json) -> None:
    operation = route.endpoint.operation
    stored = operation == "responses" and (body.get("background") or body.get("conversation"))
    if stored or route.endpoint.stores:
        what = "a background response or a conversation" if stored else "what is sent to this endpoint"
        raise Denied("node.caches", f"the content is no-cache, and the provider stores {what}: send it in the prompt")
    if type(body) is not dict:
        return
    if operation in ("chat", "responses", "images.edit"):
        body["store"] = False
    # Chat Completions takes metadata only for what it stores.
    for name in (*_CACHING, *["metadata"] * (operation == "chat")):
        body.pop(name, None)
    # Servers that do not know these refuse them, so they are changed only where the caller used them.
    if "prompt_cache_options" in body:
        body["prompt_cache_options"] = {"mode": "explicit"}
    if "cache_prompt" in body:
        body["cache_prompt"] = False
