"""A zero-trust layer for multimodal agent-to-agent traffic.

The names in `__all__` are the whole public API. Every module under this package is internal, and may change.

    *.py          the shared words: part, label, formula, principal, errors. No I/O
    wire          bytes to parts and back, in each dialect
    policy        the language, sniffing and filters, the compiler and the engines
    crypto        attribute encryption, envelopes, packets, permits and keys
    audit         the log, its proofs and its review
    media         protected regions of pictures
    enforcement   the pipeline and its adapters, identity, state, routing and the authority's service
    transformers  the bundled transformers
    probe         the black-box probes
    demo, cli     scenarios and commands

`wire`, `policy`, `crypto`, `audit` and `media` do not import each other, and neither `transformers` nor `probe` imports
the pipeline.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from partseal.errors import InputError, PartsealError, Refused

if TYPE_CHECKING:
    from partseal.enforcement.embedding import serve
    from partseal.enforcement.files import SealedFile, inspect_file, open_file, seal_file
    from partseal.enforcement.middleware import PartsealMiddleware
    from partseal.enforcement.transport import PartsealTransport, Receipt

__all__ = [
    "InputError",
    "PartsealError",
    "PartsealMiddleware",
    "PartsealTransport",
    "Receipt",
    "Refused",
    "SealedFile",
    "inspect_file",
    "open_file",
    "seal_file",
    "serve",
]

# Loaded on first use, so that a command which needs none of them starts quickly.
_HOMES = {
    "PartsealMiddleware": "enforcement.middleware",
    "PartsealTransport": "enforcement.transport",
    "Receipt": "enforcement.transport",
    "SealedFile": "enforcement.files",
    "inspect_file": "enforcement.files",
    "open_file": "enforcement.files",
    "seal_file": "enforcement.files",
    "serve": "enforcement.embedding",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'partseal' has no attribute {name!r}")
        return getattr(import_module(f"partseal.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        """So that `help` and completion show the public names, loaded or not, and no internal one."""
        return [*__all__, *(name for name in globals() if name.startswith("__"))]
