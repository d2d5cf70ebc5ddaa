"""A `Content` and its parts. The API takes each field's name in camelCase or in snake_case, so both are read."""

import re
from collections.abc import Callable
from functools import partial
from urllib.parse import unquote

from partseal.core.message import Chunk
from partseal.model.part import Json
from partseal.protocols.faults import AMBIGUOUS, Fault
from partseal.protocols.places import Places, an_object, children, string, unknown
from partseal.protocols.tree import Node

# What the API takes in place of a signature, for a call that the model did not make.
_NO_SIGNATURE = "skip_thought_signature_validator"
_UNDERSCORE = re.compile(r"_([a-z0-9])")
_ELSEWHERE = re.compile(r"(https?|gs)://(?!.*(generativelanguage|/v1\w*/+files/))", re.DOTALL)
_SETTINGS = {
    *("thought", "mediaResolution", "mediaProcessing", "partMetadata", "videoMetadata", "speechMetadata"),
    *("documentMetadata", "spreadsheetMetadata", "audioMetadata", "imageMetadata"),
}


class Spelling(dict[str, str]):
    """From a field's name in camelCase to its key in one object."""

    def __init__(self, node: Json) -> None:
        super().__init__({_camel(key) if "_" in key else key: key for key in an_object(node)})
        if len(self) < len(node):
            raise Fault("a field stands both in camelCase and in snake_case", rule=AMBIGUOUS)

    def __missing__(self, name: str) -> str:
        return name


def words(at: Places, node: Node, *names: str) -> Spelling:
    key = Spelling(node)
    at.words(node, *(key[name] for name in names if name in key))
    return key


def repeated(node: Node, key: str) -> list[dict[str, Json]]:
    """The API takes a lone object for a list of one."""
    if type(node.get(key)) is dict:
        node[key] = [node[key]]
    return children(node, key)


def read_content(at: Places, content: Json, chunk: Callable[[Json], Chunk] | None = None, notices: bool = True) -> None:
    """`chunk` gives a text's run. Without `notices`, a part that is denied refuses the call."""
    words(at, content, "role")
    parts = repeated(content, "parts")
    beside = Chunk(id(parts), "beside") if len(parts) > 1 else None
    for index, part in enumerate(parts):
        within = at.within(partial(_replace, parts, index) if notices else None)
        try:
            _read_part(within, part, chunk(part) if chunk else beside)
        except Fault as fault:
            raise fault.within(index).within("parts") from None


def _replace(parts: list[Json], index: int, notice: str) -> None:
    parts[index] = {"text": notice} | ({"thought": True} if parts[index].get("thought") is True else {})


def _read_part(at: Places, part: dict[str, Json], chunk: Chunk | None, *, nested: bool = False) -> None:
    spelling = Spelling(part)
    at.tree.enter(part)
    for name, key in spelling.items():
        if part[key] is None or name in _SETTINGS:
            continue
        if name == "text":
            at.text(part, key, chunk=chunk)
        elif name == "thoughtSignature":
            at.within(partial(_unsign, part, key, "functionCall" in spelling)).signed(part, key)
        elif name == "audioTranscription":
            at.data(part, key)
        elif name in _READERS and not (nested and _READERS[name] is _result):
            _READERS[name](at, an_object(part[key], key))
        else:
            raise unknown("kind of part", key)


def _unsign(part: dict[str, Json], key: str, needed: bool, _: str) -> None:
    if needed:
        part[key] = _NO_SIGNATURE
    else:
        del part[key]


def _inline_data(at: Places, blob: dict[str, Json]) -> None:
    at.base64(blob, "data", Spelling(blob)["mimeType"])


def _file_data(at: Places, file: dict[str, Json]) -> None:
    key = words(at, file, "mimeType")
    # Whatever could be read as one of the provider's own files is a reference, so no other spelling sheds its label.
    if _ELSEWHERE.match(unquote(string(file, key["fileUri"])).lower()):
        at.url(file, key["fileUri"], None if file.get(key["mimeType"]) is None else string(file, key["mimeType"]))
    else:
        at.stored(file, key["fileUri"])


def _call(at: Places, call: dict[str, Json]) -> None:
    key = words(at, call, "id", "name", "toolType", "toolName")
    if call.get(key["partialArgs"]):
        raise unknown("field", key["partialArgs"])
    # A call in a reply becomes a text, or the agent would run its tool without the arguments.
    if not at.reading.is_reply and at.withhold:
        at = at.within(lambda notice: call.update(args={"notice": notice}))
    at.data(call, "args")


def _result(at: Places, result: dict[str, Json]) -> None:
    words(at, result, "id", "name", "toolType", "scheduling")
    at = at._replace(tool=result["name"] if type(result.get("name")) is str else None)
    at.within(at.withhold and (lambda notice: result.update(response={"notice": notice}))).data(result, "response")
    parts = repeated(result, "parts")

    def withhold(index: int, notice: str) -> None:
        # These parts can only be files, so the notice goes beside the result.
        at.tree.drop(parts, index)
        response = result.get("response")
        result["response"] = {**(response if type(response) is dict else {}), "notice": notice}

    for index, part in enumerate(parts):
        _read_part(at.within(at.withhold and partial(withhold, index)), part, None, nested=True)


def _code(at: Places, code: dict[str, Json]) -> None:
    words(at, code, "id", "language", "outcome")
    at.text(code, "code")
    at.text(code, "output")


def _camel(key: str) -> str:
    return _UNDERSCORE.sub(lambda found: found[1].upper(), key)


_READERS: dict[str, Callable[[Places, dict[str, Json]], None]] = {
    "inlineData": _inline_data,
    "fileData": _file_data,
    "functionCall": _call,
    "toolCall": _call,
    "functionResponse": _result,
    "toolResponse": _result,
    "executableCode": _code,
    "codeExecutionResult": _code,
}
