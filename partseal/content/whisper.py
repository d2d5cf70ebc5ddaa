"""Hear what is said in a recording, and when, with Whisper. Call this only in a sandbox."""

from collections.abc import Iterator
from typing import Any

import numpy
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor
from transformers.utils import logging

from partseal.content.sound import RATE, voices
from partseal.model.errors import InputError

WINDOW = 30  # seconds that Whisper hears at once
_STRIDE, _LEAST_STRIDE = 24, 4
_SILENCE = 0.0001  # Whisper makes up words for silence
_SURE = 0.8  # below this chance for another language, it is also heard as English
_MOST_TOKENS, _TOKENS_A_SECOND = 400, 14  # Whisper can repeat itself without end

Piece = tuple[str, float]  # a word or part of one, and when it begins

_loaded: tuple[Any, Any]


def load(name: str) -> tuple[Any, Any]:
    """Return the processor and the model with this name on the hub, or in this folder."""
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    # Try the local cache first, so that only the first use needs the network.
    for cached in (True, False):
        try:
            return (
                WhisperProcessor.from_pretrained(name, local_files_only=cached),
                WhisperForConditionalGeneration.from_pretrained(
                    name, local_files_only=cached, use_safetensors=True, dtype="float32"
                ),
            )
        except (OSError, ValueError, TypeError) as error:
            cause = str(error).partition("\n")[0]
    raise InputError(f"{name}: this is no Whisper model on the hub or in a folder: {cause}")


def prepare(folder: str) -> None:
    global _loaded
    _loaded = load(folder)
    if not getattr(_loaded[1].generation_config, "alignment_heads", None):
        raise InputError(f"{folder}: this Whisper model does not say when a word is spoken")


def hear(data: bytes) -> list[tuple[int, str, list[Piece]]]:
    """Return transcripts, each with its sound track and its language. A passage may be in several of them."""
    with torch.inference_mode():
        return [(track, *each) for track, samples in voices(data) for each in _transcripts(samples)]


def _transcripts(samples: Any) -> Iterator[tuple[str, list[Piece]]]:
    """Yield each window's transcript, and then all of them joined, since a match may be longer than their overlap."""
    start, length = 0.0, len(samples) / RATE
    joined: list[Piece] = []
    languages = []
    while start < length:
        window = samples[round(start * RATE) : round((start + WINDOW) * RATE)]
        heard = [(language, [(text, start + at) for text, at in pieces]) for language, pieces in _window(window)]
        yield from heard
        pieces = heard[0][1] if heard else []
        languages += [language for language, _ in heard[:1]]
        # Whisper may stop at a pause, so whatever follows its last word is heard again.
        words = [at for text, at in pieces if text.startswith(" ")]
        last = words[-1] if words else start + WINDOW
        rest = samples[round((last + 2) * RATE) :]
        if start + WINDOW >= length and (not rest.size or numpy.abs(rest).max() < numpy.abs(window).max() / 20):
            start = length
        else:
            starts = [at for at in words if start + _LEAST_STRIDE <= at <= start + _STRIDE]
            start = starts[-1] if starts else start + (_LEAST_STRIDE if last < start + _LEAST_STRIDE else _STRIDE)
        joined += (each for each in pieces if each[1] < start)
    if len(languages) > 1:
        yield max(languages, key=languages.count), joined


def _window(samples: Any) -> Iterator[tuple[str, list[Piece]]]:
    processor, model = _loaded
    if (peak := numpy.abs(samples).max(initial=0)) < _SILENCE:
        return
    features = processor(samples / peak / 2, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True)
    encoded = model.model.encoder(features.input_features)
    for language in _languages(encoded):
        said = model.generate(
            encoder_outputs=encoded,
            attention_mask=features.attention_mask,
            return_token_timestamps=True,
            max_new_tokens=min(_MOST_TOKENS, 8 + _TOKENS_A_SECOND * len(samples) // RATE),
            **{"task": "transcribe", "language": language} if language else {},
        )
        yield language or "en", [*_pieces(said["sequences"][0].tolist(), said["token_timestamps"][0].tolist())]


def _languages(encoded: Any) -> list[str | None]:
    model = _loaded[1]
    if not getattr(model.generation_config, "is_multilingual", False):
        return [None]
    tokens = model.generation_config.lang_to_id
    first = torch.tensor([[model.generation_config.decoder_start_token_id]])
    chances = model(encoder_outputs=encoded, decoder_input_ids=first).logits[0, -1, [*tokens.values()]].softmax(0)
    likeliest = [*tokens][chances.argmax()].strip("<|>")
    return [likeliest] if likeliest == "en" or chances.max() >= _SURE else ["en", likeliest]


def _pieces(tokens: list[int], times: list[float]) -> Iterator[Piece]:
    """A character can take several tokens."""
    start = 0
    for end in range(1, len(tokens) + 1):
        text = _loaded[0].tokenizer.decode(tokens[start:end], skip_special_tokens=True)
        if not text.endswith("\ufffd") or end - start > 3:
            yield from [(text, times[start])] if text else ()
            start = end
