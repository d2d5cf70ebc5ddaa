"""Requests that hold a prompt, and the candidates that answer them, whole or streamed."""

from collections.abc import Hashable, Sequence
from functools import partial

import orjson

from partseal.core.message import Chunk, Message
from partseal.core.stages import Cleared
from partseal.model.part import Json
from partseal.protocols.codec import EventStream
from partseal.protocols.conversations import Seen
from partseal.protocols.events import Event
from partseal.protocols.faults import Fault
from partseal.protocols.gemini.parts import Spelling, read_content, repeated, words
from partseal.protocols.messages import Limits
from partseal.protocols.places import Places, an_object, child, children
from partseal.protocols.routed import begin, message_of, read_error, stores, take_purpose
from partseal.protocols.service import faults_of_service
from partseal.protocols.tree import Key, Node
from partseal.protocols.values import parse_json

# Any other tool may reach a third party, as search, maps, URL context and MCP servers do.
_STAY_WITH_PROVIDER = {"functionDeclarations", "codeExecution", "computerUse", "fileSearch"}
_CONFIG = (
    *("temperature", "topP", "topK", "seed"),
    *("presencePenalty", "frequencyPenalty", "responseMimeType", "mediaResolution"),
)


def read_generation(at: Places, root: Json, seen: Seen | None) -> None:
    key = _read_prompt(at, root, seen)

    def keep_nothing(cleared: Cleared) -> None:
        if cleared.no_store:
            root.update({"store": False, key["cacheControl"]: {"mode": "OFF"}})

    at.reading.finish.append(keep_nothing)


def read_count(at: Places, root: Json, seen: Seen | None) -> None:
    if inner := child(root, Spelling(root)["generateContentRequest"]):
        _read_prompt(at, inner, seen)
    _read_prompt(at, root, None if inner else seen)


def read_cache(at: Places, root: Json, seen: Seen | None) -> None:
    _read_prompt(at, root, seen)
    words(at, root, "ttl", "expireTime")
    stores(at, "cached content")


def read_embedding(at: Places, root: Json, _: Seen | None) -> None:
    """A notice's vector would be taken for the content's, so a denial refuses the call."""
    for request in (root, *repeated(an_object(root), "requests")):
        words(at, request, "model", "taskType")
        at.text(request, "title")
        read_content(at, child(request, "content"), notices=False)


def read_vectors(at: Places, root: Json) -> None:
    for embedding in (child(an_object(root), "embedding"), *children(root, "embeddings")):
        at.words(embedding, "values")


def read_responses(at: Places, root: Json) -> None:
    """One response, or the pieces of a stream as a JSON array."""
    noticed: set[Hashable] = set()
    for response in root if type(root) is list else [root]:
        _read_response(at, response, noticed, "append" if type(root) is list else "beside")


class Stream(EventStream):
    """An answer's run lasts as long as the stream, since some servers give a `finishReason` in every event."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._noticed: set[Hashable] = set()

    def feed(self, event: Event) -> Sequence[Message]:
        with faults_of_service():
            root = parse_json(event.data, self._limits)
            at = begin(root, self._limits, is_reply=True)
            at.reading.encode = partial(sse, root)
            answering = _read_response(at, root, self._noticed, "append")
            return [message_of(at, len(event.data), final=False, ends_runs=[(each, True) for each in answering])]

    def end(self) -> Sequence[Message]:
        return ()


def sse(root: Json) -> bytes:
    return b"data: %s\r\n\r\n" % orjson.dumps(root)


def _read_prompt(at: Places, body: Json, seen: Seen | None) -> Spelling:
    key = words(at, body, "model", "serviceTier")
    take_purpose(at, child(body, "labels"))
    at.stored(body, key["cachedContent"])
    at.signed(body, key["continuationToken"])
    words(at, child(body, key["cacheControl"]), "mode")
    config = child(body, key["generationConfig"])
    stops = config.get(words(at, config, *_CONFIG)["stopSequences"])
    for index in range(len(stops)) if type(stops) is list else ():
        at.tree.text(stops, index)
    for setting in repeated(body, key["safetySettings"]):
        words(at, setting, "category", "threshold", "method")
    tools, contents = repeated(body, "tools"), repeated(body, "contents")
    for tool in tools:
        if any(tool[each] is not None for name, each in Spelling(tool).items() if name not in _STAY_WITH_PROVIDER):
            at.reading.fields["passes_on"] = True

    def read_turn(node: Node, place: Key) -> None:
        if place == "tools":
            for tool in tools:
                _read_stores(at, child(tool, Spelling(tool)["fileSearch"]))
            return
        try:
            read_content(at, node[place])
        except Fault as fault:
            raise (fault.within(place).within("contents") if node is contents else fault.within(place)) from None

    turns: list[tuple[Node, Key]] = [(body, each) for each in (key["systemInstruction"], "tools") if body.get(each)]
    turns += [(contents, index) for index in range(len(contents))]
    at.tree.conversation(seen, turns, read_turn)
    return key


def _read_stores(at: Places, search: dict[str, Json]) -> None:
    key = Spelling(search)["fileSearchStoreNames"]
    if type(names := search.get(key, [])) is not list:
        raise Fault("expected a list", key)
    for index in range(len(names)):
        at.tree.reference(names, index)


def _read_response(at: Places, response: Json, noticed: set[Hashable], join: str) -> list[int]:
    """Return the candidates that have gone on from thinking to answering."""
    key, answering = words(at, response, "modelVersion", "responseId", "createTime"), []
    read_error(at, response)
    usage = child(response, key["usageMetadata"])
    words(at, usage, "trafficType", "serviceTier")
    at.tree.enter(usage)
    for details in usage.values():
        for each in details if type(details) is list else ():
            words(at, each, "modality")
    words(at, child(response, key["promptFeedback"]), "blockReason")
    for candidate in repeated(response, "candidates"):
        if type(index := candidate.get("index") or 0) is not int:
            raise Fault("expected a number", "index")
        if _read_candidate(at, candidate, index, noticed, join):
            answering.append(index)
    return answering


def _read_candidate(at: Places, candidate: dict[str, Json], index: int, noticed: set[Hashable], join: str) -> bool:
    key = words(at, candidate, "finishReason", "avgLogprobs")
    at.signed(candidate, key["continuationToken"])
    for rating in repeated(candidate, key["safetyRatings"]):
        words(at, rating, "category", "probability")

    def chunk(part: Json) -> Chunk:
        return Chunk((index, part.get("thought") is True), "append" if join == "append" else "beside")

    read_content(at, content := child(candidate, "content"), chunk)
    given = [*children(content, "parts")]

    def finish(cleared: Cleared) -> None:
        for before, after in zip(given, children(content, "parts"), strict=True):
            if after is not before and "text" in before and join == "append":
                # One notice stands for all the pieces of a run.
                if (run := chunk(before).run) in noticed:
                    after["text"] = ""
                noticed.add(run)
        # Log-probabilities repeat the text token by token, so they go only beside text that went as it came.
        if key["logprobsResult"] in candidate and (not any(part.get("text") for part in given) or _changed(cleared)):
            del candidate[key["logprobsResult"]]

    at.reading.finish.append(finish)
    return any(part.get("thought") is not True for part in given)


def _changed(cleared: Cleared) -> bool:
    return any(sent.delivered != item.part for sent, item in zip(cleared.sent, cleared.message.items, strict=True))
