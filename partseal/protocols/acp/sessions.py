"""A session's history is a list of URLs. Through this node each names its session, whose labels it then carries."""

import re

from partseal.model.part import Json
from partseal.protocols.acp.documents import identifier
from partseal.protocols.agents import expect, only
from partseal.protocols.faults import Fault
from partseal.protocols.tree import Key, Node, Tree

_UUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
# Each node on the way puts the session's id and a dot before the resource's.
RESOURCE = rf"{_UUID}(?:\.{_UUID}){{1,4}}", "a resource of a session's history"
_LINK = re.compile(rf"/resources/({_UUID}(?:\.{_UUID}){{0,4}})\Z")


def name_session(tree: Tree, session: Node, name: str) -> list[str]:
    """Name the places of a session in a reply. Return the references by which its resources can be fetched."""
    if identifier(tree, session, "id") != name:
        raise Fault("this is not the session that was asked for", "id")
    references = []
    for node, key in _links(session):
        if not (found := _LINK.search(expect(node, key, str))):
            raise Fault("it is kept where this node cannot inspect it: let the server forward its resources", key)
        references.append(f"{name}.{found[1]}")
        node[key] = f"/resources/{references[-1]}"
        tree.opaque(node, key)
    return references


def present_session(session: Node, url: str) -> None:
    for node, key in _links(session):
        node[key] = url + node[key]


def take_session(tree: Tree, request: Node) -> tuple[str | None, bool]:
    """Return the session that a new run names, and whether it must be known here already.

    The server would fetch a history's URLs, so it is told only the id, and uses the history that it has.
    """
    names, known = set(), False
    if request.get("session_id") is not None:
        names.add(identifier(tree, request, "session_id"))
    if request.get("session") is not None:
        only(session := expect(request, "session", dict), ("id", "history", "state"))
        names.add(name := identifier(Tree(None, tree.limits), session, "id"))
        for node, key in _links(session):
            if not (found := _LINK.search(expect(node, key, str))) or not found[1].startswith(f"{name}."):
                raise Fault("a history or state from another server cannot be inspected", "session")
            known = True
    if len(names) > 1:
        raise Fault("it is not the id of the session beside it", "session_id")
    request.pop("session", None)
    if not names:
        return None, False
    request["session_id"] = names.pop()
    return identifier(tree, request, "session_id"), known


def _links(session: Json) -> list[tuple[Node, Key]]:
    history = [] if session.get("history") is None else expect(session, "history", list)
    links: list[tuple[Node, Key]] = [(history, index) for index in range(len(history))]
    return links if session.get("state") is None else [*links, (session, "state")]
