"""The documents of Chat Completions and of legacy completions, with what other servers add to them."""

from partseal.protocols.openai import shapes as s
from partseal.protocols.openai.shapes import Reader, Reading, either, many, shape, text, words
from partseal.protocols.tree import Key, Node

REASONING = ("reasoning_content", "reasoning", "thinking")
SAMPLING = words(
    "model stream seed temperature top_p top_k min_p frequency_penalty presence_penalty repetition_penalty "
    "reasoning_effort service_tier verbosity prompt_cache_retention"
) | {"tool_choice": either(s.word, s.aside)}

_LINK = either(s.address, shape(url=s.address, detail=s.word))
_FILE = shape(file_data=s.named_file, file_id=s.reference)
CONTENT = s.blocks(
    {
        "text": shape(text=text),
        "refusal": shape(refusal=text),
        "thinking": shape(thinking=either(text, many(shape(type=s.word, text=text)))),
        "image_url": shape(image_url=_LINK),
        "audio_url": shape(audio_url=_LINK),
        "video_url": shape(video_url=_LINK),
        "input_audio": shape(input_audio=shape(data=s.audio, format=s.word)),
        "file": shape(file=_FILE),
    },
    "text",
)
_FUNCTION = shape(name=s.word, arguments=s.arguments)
_CALL = shape(words("id type"), function=_FUNCTION, custom=shape(name=s.word, input=text))
_DETAIL = shape(words("type id format"), text=text, summary=text, data=s.encrypted, signature=s.encrypted)


def _audio_id(reading: Reading, node: Node, key: Key) -> None:
    (s.reference if reading.request else s.new_id)(reading, node, key)


def _sound(reading: Reading, node: Node, key: Key) -> None:
    outer, reading.withhold = reading.withhold, lambda _: s.put(node, key, "")
    s.audio(reading, node, key)
    reading.withhold = outer


SAID: dict[str, Reader] = {
    **words("role name tool_call_id"),
    **dict.fromkeys(("refusal", *REASONING), text),
    "content": CONTENT,
    "tool_calls": many(_CALL),
    "function_call": _FUNCTION,
    "reasoning_details": many(_DETAIL),
    "audio": shape(id=_audio_id, expires_at=s.word, data=_sound, transcript=text),
}
MESSAGE = shape(SAID)
REQUEST = shape(
    SAMPLING,
    prediction=shape(type=s.word, content=CONTENT),
    documents=s.record,
    modalities=many(s.word),
    stream_options=shape(),
)
LEGACY_REQUEST = shape(SAMPLING, prompt=s.prompts, suffix=text, stream_options=shape(), prompt_embeds=s.file)

_CHOICE = words("finish_reason") | {"logprobs": s.logprobs, "text": text}
_UNFILTERED = dict.fromkeys(("token_ids", "prompt_token_ids", "prompt_logprobs"), s.token_ids)
_AROUND = words("id object created model system_fingerprint service_tier") | _UNFILTERED
_AROUND |= {"usage": s.figures, "timings": s.figures, "error": shape(), "__verbose": s.token_ids}
REPLY = shape(_AROUND, choices=many(shape(_CHOICE, _UNFILTERED, message=MESSAGE)))


def chunk(choice: Reader) -> Reader:
    return shape(_AROUND, choices=many(choice))


CHOICE_OF_CHUNK = shape(_CHOICE, _UNFILTERED, delta=MESSAGE)
