"""The `agents` extra allows a2a-sdk 0.3, which some frameworks need. partseal's own agents are built on 1.x."""

from importlib.metadata import version

from partseal.model.errors import InputError, from_extra


def require_sdk(what: str, extra: str) -> None:
    """Raise InputError unless a2a-sdk 1.x is installed."""
    with from_extra(what, extra):
        installed = version("a2a-sdk")
    if installed.startswith("0."):
        raise InputError(
            f"{what} needs a2a-sdk 1.x, and this environment has {installed}: "
            f"in a new one, in a clone, run pip install '.[{extra}]'"
        )
