"""The WebSocket dialects. An input is a JSON list of frames, which each side of each dialect reads in turn."""

import json
from contextlib import suppress

from fuzz import trees
from fuzz.prompts import TREATMENTS, check_written, events_in
from partseal.model.errors import Denied
from partseal.protocols.faults import Fault
from partseal.protocols.gemini.codec import Codec as Gemini
from partseal.protocols.http.codec import Codec as Http
from partseal.protocols.messages import HttpRequest, Limits
from partseal.protocols.openai.codec import Codec as OpenAI
from partseal.protocols.sockets import Frame
from tests.support.prompts import GEMINI_PARTS, SECRET, SECRET64, cleared

_NAMES = """type item content text audio delta transcript session response tools arguments output setup turns parts data
realtimeInput mediaChunks serverContent modelTurn inlineData mimeType words event_id logprobs"""
WORDS = [word.encode() for word in _NAMES.split()]
_LIMITS = Limits(body=1 << 20)
_OPENINGS = (
    (OpenAI(_LIMITS), "/realtime"),
    (Gemini(_LIMITS), "/ws/google.ai.generativelanguage.v1.GenerativeService.BidiGenerateContent"),
    (Http(_LIMITS, ("GET /talk",)), "/talk"),
)


def seeds():
    blocks = [{"type": "input_text", "text": SECRET}, {"type": "input_audio", "audio": SECRET64, "transcript": SECRET}]
    message, call = {"type": "message", "content": blocks}, {"call_id": "c", "name": "f", "arguments": f'["{SECRET}"]'}
    settings = {"instructions": SECRET, "tools": [{"type": "function", "description": SECRET}], "input": [message]}
    settings |= {"audio": {"input": {"format": {"type": "audio/pcmu"}}}, "prompt": {"variables": {"a": SECRET}}}
    blob, said = {"mimeType": "audio/pcm", "data": SECRET64}, {"text": SECRET, "words": [{"word": SECRET}]}
    turn, result = {"parts": [{"text": SECRET}]}, {"id": "1", "name": "f", "response": {"a": SECRET}}
    for frame in (
        *({"type": f"conversation.item.{verb}", "item": message} for verb in ("create", "added")),
        {"type": "conversation.item.create", "item": {"type": "function_call_output", "output": SECRET, **call}},
        {"type": "session.update", "session": settings},
        {"type": "input_audio_buffer.append", "audio": SECRET64, "event_id": "e"},
        {"type": "response.output_audio.delta", "delta": SECRET64, "item_id": "i", "content_index": 0},
        {"type": "response.output_text.delta", "delta": SECRET, "item_id": "i", "logprobs": [{"token": SECRET}]},
        {"type": "response.function_call_arguments.done", **call},
        {"type": "response.done", "response": {"id": "r", "output": [message], "usage": {"total_tokens": 1}}},
        {"setup": {"systemInstruction": turn, "sessionResumption": {}, "tools": [{"googleSearch": {}}]}},
        {"contextUpdate": {"tools": {"tools": [{"functionDeclarations": [{"description": SECRET}]}]}}},
        {"realtimeInput": {"audio": blob}},
        {"realtimeInput": {"mediaChunks": [blob], "video": blob, "text": SECRET, "activityEnd": {}}},
        {"clientContent": {"turns": [{"parts": GEMINI_PARTS}], "turnComplete": True}},
        {"toolResponse": {"functionResponses": [result]}},
        {"toolCall": {"functionCalls": [{"id": "1", "name": "f", "args": {"a": SECRET}}]}},
        {"serverContent": {"modelTurn": {"parts": [{"inlineData": blob}]}}},
        {"serverContent": {"modelTurn": turn, "inputTranscription": said, "interimInputTranscription": said}},
    ):
        yield json.dumps([frame, frame]).encode()


def check(data):
    for codec, target in _OPENINGS:
        for treatment in TREATMENTS:
            session = codec.open_socket(HttpRequest("GET", target, {}, b""))
            for side in (session.caller, session.service):
                with suppress(Fault, Denied):
                    for event in events_in(data):
                        _check_frame(session, side, Frame(event, _is_utf8(event)), treatment)


def _check_frame(session, side, frame, treatment):
    side.media(frame)
    if (message := side.read(frame)) is not None:
        written = session.write(cleared(message, **treatment), to_service=side is session.caller)
        check_written([message], b"".join(each.data for each in written), treatment)


def _is_utf8(data):
    return data.decode(errors="ignore").encode() == data


def change(data, chance):
    return trees.changed_json(data, chance, WORDS)
