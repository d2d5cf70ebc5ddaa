"""The documents of the Responses API: its items, its tools and the response."""

from collections.abc import Iterator

from partseal.model.part import Json
from partseal.protocols.openai import shapes as s
from partseal.protocols.openai.chat import SAMPLING
from partseal.protocols.openai.shapes import Reader, Reading, either, many, record, reference, shape, text, words
from partseal.protocols.tree import Key, Node

# Any other tool, also one that is new, is taken to send data to third parties.
_CONTAINED = frozenset(
    "function custom namespace tool_search file_search code_interpreter image_generation shell local_shell apply_patch "  # noqa: SIM905
    "computer computer_use_preview clock programmatic_tool_calling video_read".split()
)

PICTURE = shape(detail=s.word, image_url=s.address, file_id=reference)
_CITED = shape(type=s.word, container_id=s.new_id, file_id=s.word)
_BLOCKS = {
    **dict.fromkeys(("input_text", "text", "summary_text", "reasoning_text"), shape(text=text)),
    "output_text": shape(text=text, logprobs=s.logprobs, annotations=many(_CITED)),
    "refusal": shape(refusal=text),
    "input_image": PICTURE,
    "computer_screenshot": PICTURE,
    "input_file": shape(detail=s.word, file_data=s.named_file, file_url=s.address, file_id=reference),
    "input_audio": shape(audio_url=s.address, file_id=reference, input_audio=shape(data=s.audio, format=s.word)),
    "input_video_reference": shape(words("execution video_id"), file_id=reference),
}
BLOCK = s.by_type("block", _BLOCKS)
_CONTENT = s.blocks(_BLOCKS, "input_text")

_SKILL = shape(type=s.word, skill_id=reference, source=shape(words("type media_type"), data=s.file))
_CONTAINER = shape(type=s.word, container_id=reference, file_ids=many(reference), skills=many(_SKILL))
_HOSTED = shape(
    type=s.word,
    vector_store_ids=many(reference),
    container=either(reference, _CONTAINER),
    environment=either(s.word, _CONTAINER),
    input_image_mask=PICTURE,
)


def tool(reading: Reading, node: Node, key: Key) -> None:
    """A definition is one aside. A tool that the provider runs may also hold files, or refer to some."""
    defined = type(node[key]) is dict and node[key].get("type") in ("function", "custom", "namespace")
    (s.aside if defined else _HOSTED)(reading, node, key)


def _item(*tables: dict[str, Reader], **fields: Reader) -> Reader:
    common = words("status call_id name namespace execution server_label approval_request_id created_by role phase")
    return shape(common, {"id": s.new_id, "caller": shape(words("type caller_id"))}, *tables, **fields)


def _as_message(reading: Reading, item: Json, notice: str) -> Json:
    if reading.request:
        return {"role": "assistant", "content": notice}
    content = [{"type": "output_text", "text": notice, "annotations": []}]
    return {"type": "message", "id": item.get("id"), "role": "assistant", "status": "completed", "content": content}


def _whole(reader: Reader) -> Reader:
    """An item that no other one answers, so that a message with the notice can take its place."""
    return s.replaceable(reader, _as_message)


_THOUGHT = _item(summary=many(BLOCK), content=many(BLOCK), encrypted_content=s.encrypted)
_STORED_THOUGHT = _item(id=reference, summary=many(BLOCK))


def _reasoning(reading: Reading, node: Node, key: Key) -> None:
    """Without its content, the provider looks the reasoning up by its id."""
    stored = reading.request and not (node[key].get("encrypted_content") or node[key].get("content"))
    (_STORED_THOUGHT if stored else _THOUGHT)(reading, node, key)


_DRAWN = _item(words("action background output_format quality size"), result=s.file, revised_prompt=text)
_STORED_PICTURE = _item(id=reference, revised_prompt=text)


def _drawn(reading: Reading, node: Node, key: Key) -> None:
    (_STORED_PICTURE if reading.request and not node[key].get("result") else _DRAWN)(reading, node, key)


def _container_id(reading: Reading, node: Node, key: Key) -> None:
    (reference if reading.request else s.new_id)(reading, node, key)


_RESULT = _item(output=_CONTENT)
_TOOLS = _item(tools=many(tool))
_CHANGE = many(shape(type=s.word, definition=tool))
_MEDIA = shape(audio=shape(audio_url=s.address), frames=many(shape(image_url=s.address, timestamp_seconds=s.word)))
_VIDEO_CALL = _item(video_id=s.word, file_id=reference)
_MCP_CALL = _item(arguments=s.arguments, output=text, error=either(text, record))
SHELL_OUTPUT = shape(stdout=text, stderr=text, outcome=shape(type=s.word), created_by=s.word)
_ITEMS = {
    "message": _item(content=_CONTENT),
    "item_reference": _whole(shape(id=reference)),
    "reasoning": _whole(_reasoning),
    "compaction": _whole(_item(encrypted_content=s.encrypted)),
    "function_call": _item(arguments=s.arguments),
    "function_call_output": _RESULT,
    "custom_tool_call": _item(input=text),
    "custom_tool_call_output": _RESULT,
    "file_search_call": _whole(_item(queries=many(text), results=many(shape(file_id=s.word, score=s.word, text=text)))),
    "web_search_call": _whole(_item(action=record, results=record)),
    "image_generation_call": _whole(_drawn),
    "code_interpreter_call": _whole(
        _item(code=text, container_id=_container_id, outputs=many(shape(type=s.word, logs=text, url=s.address)))
    ),
    "computer_call": _item(action=record, actions=record),
    "computer_call_output": _item(output=BLOCK),
    "local_shell_call": _item(action=record),
    "local_shell_call_output": _RESULT,
    "shell_call": _item(action=record, environment=shape(type=s.word, container_id=_container_id)),
    "shell_call_output": _item(output=many(SHELL_OUTPUT)),
    "apply_patch_call": _item(operation=shape(type=s.word, path=text, diff=text)),
    "apply_patch_call_output": _RESULT,
    "tool_search_call": _item(arguments=s.data),
    "tool_search_output": _TOOLS,
    "additional_tools": _TOOLS,
    "configuration_update": _item(tools=shape(add=_CHANGE, replace=_CHANGE)),
    "mcp_list_tools": _item(tools=many(s.aside)),
    "mcp_approval_request": _MCP_CALL,
    "mcp_approval_response": _item(reason=text),
    "mcp_call": _MCP_CALL,
    "program": _item(code=text, fingerprint=s.encrypted),
    "program_output": _item(result=text),
    "clock_call": _item(),
    "clock_call_output": _RESULT,
    "current_time_reminder": _item(current_time=s.word),
    "reasoning_deadline": _item(words("deadline reason")),
    "compaction_trigger": _item(),
    "video_metadata_call": _VIDEO_CALL,
    "video_metadata_call_output": _item(output=either(text, record)),
    "video_read_call": _VIDEO_CALL,
    "video_read_call_output": _item(output=either(text, _MEDIA)),
}
_MESSAGE_OR_OTHER, _REFERENCE_OR_OTHER = (s.by_type("item", _ITEMS, each) for each in ("message", "item_reference"))


def item(reading: Reading, node: Node, key: Key) -> None:
    """A message and a reference may both leave out their type."""
    value, outer = node[key], reading.tool
    if type(value) is dict and value.get("type") == "mcp_call" and type(value.get("name")) is str:
        reading.tool = value["name"]
    (_MESSAGE_OR_OTHER if type(value) is dict and "role" in value else _REFERENCE_OR_OTHER)(reading, node, key)
    reading.tool = outer


def _variables(reading: Reading, node: Node, key: Key) -> None:
    names = node[key] if type(node[key]) is dict else ()
    shape(dict.fromkeys(names, either(text, BLOCK)))(reading, node, key)
    reading.tree.ids(*names)


ITEMS = either(text, many(item))
REQUEST = shape(
    SAMPLING,
    truncation=s.word,
    include=many(s.word),
    reasoning=shape(words("effort summary")),
    previous_response_id=reference,
    conversation=either(reference, shape(id=reference)),
    background_options=shape(continuation_id=reference),
    prompt=shape(id=reference, version=s.word, variables=_variables),
)
RESPONSE = shape(
    SAMPLING,
    words("object created_at completed_at status truncation previous_response_id"),
    id=s.new_id,
    conversation=shape(id=s.new_id),
    output=many(item),
    output_text=text,
    usage=s.figures,
    error=shape(),
)


def passes_on(body: Json) -> bool:
    """Say whether a request has the provider send data to third parties. A stored prompt may bring any tool."""
    if any(body.get(name) is not None for name in ("web_search_options", "data_sources")):
        return True
    if type(body.get("prompt")) is dict or "-search" in str(body.get("model")):
        return True
    items = [each for name in ("input", "items") for each in _objects(body.get(name))]
    return any(_reaches_out(each) for holder in (body, *items) for each in _tools(holder.get("tools")))


def _tools(value: Json) -> Iterator[Json]:
    if type(value) is dict:
        changes = [*_objects(value.get("add")), *_objects(value.get("replace"))]
        value = [each.get("definition") for each in changes]
    for each in _objects(value):
        # A remote server's tools, as a response lists them, have no type.
        if "type" in each:
            yield each
            yield from _tools(each.get("tools"))


def _reaches_out(tool: Json) -> bool:
    places = _objects([tool.get("container"), tool.get("environment")])
    networked = any(each.get("network_policy") not in (None, {"type": "disabled"}) for each in places)
    return networked or type(tool["type"]) is not str or tool["type"] not in _CONTAINED


def _objects(value: Json) -> list[Json]:
    return [each for each in value if type(each) is dict] if type(value) is list else []
