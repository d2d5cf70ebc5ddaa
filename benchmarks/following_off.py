"""partseal's command with labels that do not follow, as a baseline. No context is read or written. Never deploy it."""

from partseal.__main__ import main
from partseal.core.derivation import Derivation
from partseal.node import requests
from partseal.node.work import Work


async def nothing(*_, **__) -> None:
    return None


async def underived(*_) -> dict:
    return {None: Derivation()}


if __name__ == "__main__":
    for owner, names in (
        (Work, ("open", "read", "answered", "refresh")),
        (requests, ("_own_context",)),
    ):
        for name in names:
            getattr(owner, name)  # raises if it was renamed
            setattr(owner, name, nothing)
    Work.derivations = underived
    main()
