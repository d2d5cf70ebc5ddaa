"""The listener through which the node's own agent calls out. Its API key there is a token that only this node takes."""

import secrets

from partseal.keys.keyfiles import locked, write_file
from partseal.model.errors import Unauthenticated
from partseal.node.calls import handle, refusal_before_reading
from partseal.node.exchange import Incoming, Outgoing
from partseal.node.node import Node

_HEADERS = ("authorization", "x-api-key", "x-goog-api-key", "api-key")


class Outbound:
    def __init__(self, node: Node) -> None:
        self._node, path = node, node.folder.path / "agent.token"
        with locked(node.folder.path / "agent.lock"):
            if not path.exists():
                write_file(path, f"partseal-{secrets.token_hex(24)}".encode(), private=True)
        self._token = path.read_bytes().strip()

    async def handle(self, incoming: Incoming) -> Outgoing:
        given = [incoming.headers.pop(name, "").rpartition(" ")[2] for name in _HEADERS]
        if any(secrets.compare_digest(each.encode(), self._token) for each in given):
            return await handle(self._node, incoming, own=True)
        error = Unauthenticated("token.missing", "the API key must be the token in this node's agent.token")
        self._node.audit.count_failure(error.rule)
        return Outgoing(*refusal_before_reading(self._node, incoming, True, error))
