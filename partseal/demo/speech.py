"""Voice notes for the scenarios: spoken by espeak-ng, and heard by the bundled transcriber with Whisper."""

import re
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

from partseal.demo.stage import Stage
from partseal.model.errors import InputError

MODEL = "openai/whisper-tiny"


def spoken(words: str, path: Path) -> bytes:
    """Return a WAV file of these words, kept at `path`. Raise InputError unless it can also be transcribed here."""
    program, lacking = shutil.which("espeak-ng"), []
    if not all(map(find_spec, ("torch", "transformers", "av"))):
        lacking.append("the `speech` extra (in a clone, run pip install '.[demo,speech]')")
    if program is None:
        lacking.append("the program espeak-ng (apt install espeak-ng, or brew install espeak-ng)")
    if program is None or lacking:
        raise InputError(f"this scenario needs {' and '.join(lacking)}")
    subprocess.run([program, "-v", "en-us", "-s", "140", "-w", path, words], check=True, capture_output=True)
    return path.read_bytes()


def start_transcriber(stage: Stage) -> str:
    """Start the transcriber's agent, which downloads its model the first time, and return its URL."""
    return stage.transformer("transcriber", "transcribe", "--model", MODEL)


def mostly_says(transcript: str, words: str) -> bool:
    """The smallest Whisper mishears some of a synthetic voice, so two words in three are enough."""
    heard, said = (re.findall(r"[a-z]+", each.lower()) for each in (transcript, words))
    return 3 * sum(word in heard for word in said) >= 2 * len(said)
