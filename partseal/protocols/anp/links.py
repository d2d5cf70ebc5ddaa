"""The links in an agent's description and interfaces. A client follows them, so they must lead through this node."""

from collections.abc import Iterator

from yarl import URL

from partseal.model.part import Json
from partseal.protocols.faults import Fault
from partseal.protocols.tree import Node

_HERE = "partseal:/"
_CALLED = ("interfaces", "servers")


def make_relative(document: Node, upstream: str) -> None:
    """Take the host out of each link that a client would call, and of any other that is on the agent's own."""
    base = URL(upstream)
    own = {_host(base), _host(_parsed(document["url"])) if type(document.get("url")) is str else None} - {None}
    for holder, called in [*_holders(document)]:
        link = _parsed(holder["url"])
        if called or _host(link) in own:
            path, below = link.raw_path_qs, base.raw_path.rstrip("/") + "/"
            if link.absolute or path.startswith("/"):
                holder["url"] = _HERE + path.removeprefix(below if path.startswith(below) else "/")


def make_absolute(document: Json, url: str) -> None:
    for holder, _ in _holders(document):
        if holder["url"].startswith(_HERE):
            holder["url"] = f"{url}/{holder['url'].removeprefix(_HERE)}"


def _holders(value: Json, called: bool = False) -> Iterator[tuple[Node, bool]]:
    if type(value) is list:
        for each in value:
            yield from _holders(each, called)
    elif type(value) is dict:
        if type(value.get("url")) is str:
            yield value, called
        for key, each in value.items():
            yield from _holders(each, key in _CALLED)


def _parsed(text: str) -> URL:
    try:
        return URL(text)
    except (ValueError, IndexError):
        raise Fault("a link is no URL", "url") from None


def _host(link: URL) -> str | None:
    return link.raw_authority.lower() or None
