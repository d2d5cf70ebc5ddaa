"""Fuzz targets for partseal's own parsers: `python -m fuzz NAME --seconds N`.

A target is a module with `seeds()`, `WORDS` (the fuzzer's dictionary), `check(data)` and perhaps `change`, which
alters an input by its structure. `check` lets a parser refuse its input with one of partseal's own errors. Any other
exception is a finding, and so is a broken promise, such as a value that does not survive being written and read again.
Only the runner needs atheris.
"""

from pathlib import Path

TARGETS = (
    *("wire", "frames", "envelope", "formula", "policy"),
    *("openai", "anthropic", "gemini", "mcp", "http_api", "sockets", "agents"),
    *("documents", "pictures", "records"),
)
ROOT = Path(__file__).parents[1]
SAMPLES = ROOT / "tests" / "samples" / "v1"
