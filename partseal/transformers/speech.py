"""The operation `transcribe`, with Whisper."""

import re
from typing import Any

import numpy
from transformers import WhisperForConditionalGeneration, WhisperProcessor
from transformers.utils import logging

from partseal.model.errors import InputError
from partseal.transformers.operations import bad_parameters
from partseal.transformers.sound import RATE, sound_samples

DEFAULT_MODEL = "openai/whisper-small"
_WINDOW = 30 * RATE
_SILENCE = 0.001  # Whisper makes up words for silence

_loaded: tuple[Any, Any]


def prepare(model: str | None) -> None:
    """Load a model by its name on the hub, or from a folder. This runs before the process has a job or limits."""
    global _loaded
    name = model or DEFAULT_MODEL
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    # Try the local cache first: every job has a new process, and only the first should download the model.
    for cached in (True, False):
        try:
            _loaded = (
                WhisperProcessor.from_pretrained(name, local_files_only=cached),
                WhisperForConditionalGeneration.from_pretrained(
                    name, local_files_only=cached, use_safetensors=True, dtype="float32"
                ),
            )
            return
        except (OSError, ValueError, TypeError) as error:
            cause = str(error).partition("\n")[0]
    raise InputError(f"--model {name}: this is no Whisper model on the hub or in a folder: {cause}")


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
