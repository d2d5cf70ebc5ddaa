"""The Live API's messages."""

import re
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import orjson

from partseal.content.sniffing import canonical
from partseal.core.message import Chunk, Message
from partseal.core.stages import Cleared
from partseal.model.errors import NotFound
from partseal.model.part import Json, Part
from partseal.protocols.gemini.generation import read_generation
from partseal.protocols.gemini.parts import Spelling, read_content, repeated, words
from partseal.protocols.messages import HttpRequest, Limits
from partseal.protocols.places import Places, an_object, child, string, unknown
from partseal.protocols.routed import begin, message_of
from partseal.protocols.service import said_of_the_call
from partseal.protocols.sockets import NOT_MEDIA, Frame, Media, Order, Session, Side, Writing, json_frame, media_in
from partseal.protocols.tree import Tree, Withhold

OPERATION = "live"

# Google's clients put a second slash after a base URL that ends in one.
_PATH = re.compile(r"/?(/ws/google\.ai\.generativelanguage\.v1(?:beta|alpha)?\.GenerativeService\.BidiGenerateContent)")
_FROM_CALLER = ("setup", "contextUpdate", "clientContent", "realtimeInput", "toolResponse")
_FROM_SERVICE = (
    *("setupComplete", "serverContent", "toolCall", "toolCallCancellation", "usageMetadata", "goAway"),
    *("sessionResumptionUpdate", "voiceActivity", "voiceActivityDetectionSignal"),
)
_BLOBS = ("audio", "video", "mediaChunks")
_SIGNALS = ("activityStart", "activityEnd", "audioStreamEnd")
_INTERIM = "interimInputTranscription"


class Live(Session):
    def __init__(self, request: HttpRequest, limits: Limits) -> None:
        super().__init__()
        # The API has no query but the caller's own credential, so none goes on.
        if not (found := _PATH.fullmatch(request.target.partition("?")[0])):
            raise NotFound("route.unknown", "the only WebSocket of the gemini dialect is BidiGenerateContent")
        self._path = found[1]
        said = said_of_the_call(request.headers)
        self.opening = Tree(None, limits).message(operation=OPERATION, streams=True, **said)
        self.caller, self.service = _Caller(limits), _Service(limits)

    def write_opening(self, cleared: Cleared) -> HttpRequest:
        return HttpRequest("GET", self._path, {}, b"")


class _Side(Side):
    def _blob(self, at: Places, blob: dict[str, Json], withhold: Withhold) -> str:
        """Return the blob's modality. Each picture is a file of its own, and a recording's blobs are one run."""
        stated = string(blob, words(at, blob, "mimeType")["mimeType"])
        modality = canonical(stated).partition("/")[0]
        chunk = self.chunk(modality if modality in ("audio", "video") else "file")
        chunk = chunk if modality in ("audio", "video") else chunk._replace(join="first", ends=True, frames=True)
        string(blob, "data")
        at.tree.file(blob, "data", self.once(chunk.run, withhold), stated, chunk=chunk)
        return modality


class _Caller(_Side):
    def media(self, frame: Frame) -> Media | None:
        try:
            (given,) = (root := orjson.loads(frame.data)).values()
            (blob,) = given.values()
            return media_in(frame, root, blob[0] if type(blob) is list else blob, "data")
        except NOT_MEDIA:
            return None

    def read(self, frame: Frame) -> Message:
        root = self.event(frame)
        at, bodies = begin(root, self.limits, is_reply=False), _bodies(root, _FROM_CALLER, "message")
        notices: list[str] = []
        modalities, stores, ends = set[str](), False, False
        for name, body in bodies.items():
            at.tree.enter(an_object(body, name))
            key = Spelling(body)
            if name == "realtimeInput":
                modalities |= self._input(at, body, notices)
                ends |= any(body.get(key[each]) not in (None, False) for each in _SIGNALS[1:])
            elif name == "clientContent":
                for turn in repeated(body, "turns"):
                    read_content(at, turn, lambda _: Chunk("text", "beside"))
                ends |= body.get(key["turnComplete"]) is True
            elif name == "toolResponse":
                for result in repeated(body, key["functionResponses"]):
                    read_content(at, {"parts": [{"functionResponse": result}]})
            else:
                # An update's tools lie one level deeper than those of a setup.
                if type(tools := body.get("tools")) is dict and "tools" in tools:
                    body.pop("tools")
                    read_generation(at, tools, None)
                read_generation(at, body, None)
                if tools is not None:
                    body.setdefault("tools", tools)
                at.stored(child(body, key["sessionResumption"]), "handle")
                stores |= body.get(key["sessionResumption"]) is not None

        def frames(_: bool) -> Sequence[Frame]:
            told = [{"realtimeInput": {"text": each}} for each in notices if each]
            is_empty = notices and not any(each for body in bodies.values() for each in body.values())
            return [json_frame(each, frame.is_text) for each in (*told, *[root] * (not is_empty))]

        order: Order = "ordered"
        if [*bodies] == ["realtimeInput"] and modalities and not ends and modalities <= {"image", "video"}:
            order = "picture"
        elif bodies.keys() <= {"realtimeInput", "toolResponse"} and modalities <= {"audio", "text"}:
            order = "free"  # the API promises no order between these and the video
        at.tree.meta = Writing(frames, order, stores)
        if ends:
            self.end()
        return message_of(at, len(frame.data), final=ends)

    def _input(self, at: Places, body: dict[str, Json], notices: list[str]) -> set[str]:
        def withhold(node: Json, key: str | int, notice: str) -> None:
            at.tree.drop(node, key)
            notices.append(notice)

        fields, key, modalities = _bodies(body, (*_BLOBS, *_SIGNALS, "text"), "input"), Spelling(body), set()
        for name in fields.keys() & _BLOBS:
            if name == "mediaChunks":
                for index, blob in enumerate(blobs := repeated(body, key[name])):
                    modalities.add(self._blob(at, blob, partial(withhold, blobs, index)))
            else:
                modalities.add(self._blob(at, an_object(fields[name], name), partial(withhold, body, key[name])))
        if "text" in fields:
            at.tree.text(body, "text", chunk=Chunk("text", "beside"))
            modalities.add("text")
        return modalities


class _Service(_Side):
    def media(self, frame: Frame) -> Media | None:
        try:
            root = orjson.loads(frame.data)
            return media_in(frame, root, root["serverContent"]["modelTurn"]["parts"][0]["inlineData"], "data")
        except NOT_MEDIA:
            return None

    def read(self, frame: Frame) -> Message:
        root = self.event(frame)
        at, bodies = begin(root, self.limits, is_reply=True), _bodies(root, _FROM_SERVICE, "message")
        afterwards: list[Callable[[bool], object]] = []
        for name, body in bodies.items():
            words(at, an_object(body, name), "sessionId", "timeLeft", "turnCompleteReason", "interactionStatus")
        update, called = bodies.get("sessionResumptionUpdate", {}), bodies.get("toolCall", {})
        if update.get(handle := Spelling(update)["newHandle"]):
            at.stored(update, handle)
        for call in repeated(called, Spelling(called)["functionCalls"]):
            read_content(at, {"parts": [{"functionCall": call}]}, notices=False)
        content = bodies.get("serverContent", {})
        key = Spelling(content)
        self._turn(at, child(content, key["modelTurn"]), frame.is_text)
        for name in ("inputTranscription", "outputTranscription", _INTERIM):
            if transcript := child(content, key[name]):
                afterwards.append(self._transcript(at, name, transcript, frame.is_text))

        def frames(changed: bool) -> Sequence[Frame]:
            for step in afterwards:
                step(changed)
            turn = child(content, key["modelTurn"])
            return (
                [] if turn.get("parts") == [] and len(content) == len(root) == 1 else [json_frame(root, frame.is_text)]
            )

        at.tree.meta = Writing(frames)
        if ends := any(content.get(key[each]) is True for each in ("turnComplete", "interrupted")):
            self.end()
        return message_of(at, len(frame.data), final=ends)

    def _turn(self, at: Places, turn: dict[str, Json], is_text: bool) -> None:
        def chunk(part: Json) -> Chunk:
            thought = {"thought": True} if part.get("thought") is True else {}
            if "text" not in part:
                return Chunk(None)
            tail = partial(self._tail, lambda text: {"modelTurn": {"parts": [text]}}, thought, is_text)
            return self.chunk("thought" if thought else "text", tail=tail)

        def withhold(index: int, notice: str) -> None:
            if notice:
                parts[index] = {"text": notice}
            else:
                at.tree.drop(parts, index)

        parts = repeated(turn, "parts")
        if not all([*Spelling(part)] == ["inlineData"] for part in parts):
            return read_content(at, turn, chunk)
        words(at, turn, "role")
        for index, part in enumerate(parts):
            self._blob(at, an_object(next(iter(part.values())), "inlineData"), partial(withhold, index))
        return None

    def _transcript(self, at: Places, name: str, said: dict[str, Json], is_text: bool) -> Callable[[bool], object]:
        words(at, said, "languageCode", "speakerLabel", "startOffset", "endOffset")
        finished = said.get("finished") is True
        if said.get("text") is not None or finished:
            said["text"] = said.get("text") or ""
            # Each interim text replaces the last, so an end that could become a match is left out and not kept.
            tail = partial(self._tail, lambda text: None if name == _INTERIM else {name: text}, {}, is_text)
            chunk = self.chunk(name, ends=finished, tail=tail)
            chunk = chunk._replace(join="first") if name == _INTERIM else chunk
            at.tree.text(said, "text", self.once(name, partial(said.__setitem__, "text")), chunk=chunk)
            self.end(lambda run: finished and run == name)
        # The words repeat the text in pieces, in which a filter would miss what it found in the whole.
        return lambda changed: (changed or not said.get("text")) and said.pop("words", None)

    def _tail(self, around: Callable[[Json], Json], more: dict[str, Json], is_text: bool, part: Part) -> Message:
        def frames(_: bool) -> Sequence[Frame]:
            content = around(root | more) if root["text"] else None
            return [json_frame({"serverContent": content}, is_text)] if content else []

        tree = Tree(root := {"text": part.content}, self.limits, Writing(frames))
        tree.text(root, "text", lambda _: root.update(text=""))
        return tree.message(final=False)


def _bodies(node: dict[str, Json], known: Sequence[Hashable], what: str) -> dict[str, Json]:
    """Return an object's members by their names in camelCase. One that is not `known` refuses it."""
    spelling = Spelling(node)
    for name, key in spelling.items():
        if name not in known:
            raise unknown(what, key)
    return {name: node[key] for name, key in spelling.items() if node[key] is not None}
