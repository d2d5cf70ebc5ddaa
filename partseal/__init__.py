"""A zero-trust layer for multimodal agent-to-agent traffic.

The names in `__all__` are the whole public API. Every module under this package is internal, and may change.
`CONTRIBUTING.md` has the map of the code.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from partseal.model.errors import InputError, PartsealError, Refused

if TYPE_CHECKING:
    from partseal.adapters.embedding import serve
    from partseal.adapters.middleware import PartsealMiddleware
    from partseal.adapters.transport import PartsealTransport, Receipt
    from partseal.keys.files import SealedFile, inspect_file, open_file, seal_file
    from partseal.keys.signed_parts import verify_part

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
    "verify_part",
]

# Loaded on first use, so that a command which needs none of them starts quickly.
_HOMES = {
    "PartsealMiddleware": "adapters.middleware",
    "PartsealTransport": "adapters.transport",
    "Receipt": "adapters.transport",
    "SealedFile": "keys.files",
    "inspect_file": "keys.files",
    "open_file": "keys.files",
    "seal_file": "keys.files",
    "serve": "adapters.embedding",
    "verify_part": "keys.signed_parts",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'partseal' has no attribute {name!r}")
        return getattr(import_module(f"partseal.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        """So that `help` and completion show the public names, loaded or not, and no internal one."""
        return [*__all__, *(name for name in globals() if name.startswith("__"))]
