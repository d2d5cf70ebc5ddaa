"""The operation `transcribe`, with Whisper."""

import re
from typing import Any

import numpy

from partseal.content import whisper
from partseal.content.sound import RATE, sound_samples
from partseal.model.errors import InputError
from partseal.transformers.operations import bad_parameters

DEFAULT_MODEL = "openai/whisper-small"
_WINDOW = whisper.WINDOW * RATE
_SILENCE = 0.001  # Whisper makes up words for silence

_loaded: tuple[Any, Any]


def prepare(model: str | None) -> None:
    """Load a model by its name on the hub, or from a folder. This runs before the process has a job or limits."""
    global _loaded
    try:
        _loaded = whisper.load(model or DEFAULT_MODEL)
    except InputError as error:
        raise InputError(f"--model {error}") from None


def transcribe(data: bytes, *, language: str | None = None) -> str:
    """`language` is a code or an English name, such as `de`, `en-US` or `german`. Without it, the model guesses."""
    processor, model = _loaded
    options: dict[str, object] = {}
    if getattr(model.generation_config, "is_multilingual", False):
        options = {"task": "transcribe", "language": _language(language)}
    samples = sound_samples(data)
    if not samples.size or numpy.abs(samples).max() < _SILENCE:
        return ""
    long = samples.size > _WINDOW
    features = processor(
        samples,
        sampling_rate=RATE,
        return_tensors="pt",
        return_attention_mask=True,
        truncation=False,
        padding="longest" if long else "max_length",
    )
    tokens = model.generate(**features, return_timestamps=long, **options)
    return str(processor.batch_decode(tokens, skip_special_tokens=True)[0]).strip()


def _language(given: str | None) -> str | None:
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    name = re.split("[-_]", (given or "auto").lower())[0]
    code = TO_LANGUAGE_CODE.get(name, name)
    if code != "auto" and f"<|{code}|>" not in _loaded[1].generation_config.lang_to_id:
        raise bad_parameters("language: the model does not know it; use a code such as en or de")
    return None if code == "auto" else str(code)
