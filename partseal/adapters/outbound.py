"""The listener through which the node's own agent calls out. Its API key there is a token that only this node takes."""

import hmac
import re
import secrets
import ssl
from urllib.parse import unquote

from partseal.identity import tls
from partseal.keys.home import Folder
from partseal.keys.keyfiles import locked, write_file
from partseal.model.errors import InputError, Unauthenticated
from partseal.node import metrics
from partseal.node.calls import handle, refusal_before_reading
from partseal.node.exchange import Incoming, Outgoing
from partseal.node.node import Node
from partseal.node.sockets import Caller, handle_socket
from partseal.node.watchers import watchers
from partseal.protocols.sockets import SUBPROTOCOLS

_HEADERS = ("authorization", "x-api-key", "x-goog-api-key", "api-key")
_TOKEN = re.compile(r"[A-Za-z0-9._~-]{16,256}")
_PREFIX = re.compile(r"/token/([^/?]*)(?=/)")
_UPLOAD_URL, _TICKET = "x-goog-upload-url", "&partseal-ticket="


class Outbound:
    def __init__(self, node: Node) -> None:
        self._node, self._token = node, agent_token(node.folder).encode()
        self._tls: tuple[object, ssl.SSLContext | None] = None, None

    async def handle(self, incoming: Incoming) -> Outgoing:
        incoming, has_token = self._without_token(incoming)
        if not has_token:
            return self._refusal(incoming)
        outgoing = await handle(self._node, incoming, own=True)
        if url := outgoing.headers.get(_UPLOAD_URL):
            outgoing.headers[_UPLOAD_URL] = url + _TICKET + self._ticket(url.removeprefix(incoming.base_url))
        return outgoing

    async def handle_socket(self, incoming: Incoming, caller: Caller) -> Outgoing | None:
        incoming, has_token = self._without_token(incoming)
        return await handle_socket(self._node, incoming, caller, own=True) if has_token else self._refusal(incoming)

    def tls_context(self) -> ssl.SSLContext:
        """Google's client opens a Live session only over TLS. The node's own certificate is good for loopback."""
        config, folder = self._node.config, self._node.folder
        if (stamp := tls.stamp(config, folder)) != self._tls[0] or self._tls[1] is None:
            context = tls.server_context(config, folder)
            context.verify_mode = ssl.CERT_NONE  # the token says who is calling
            self._tls = stamp, context
            return context
        return self._tls[1]

    def _without_token(self, incoming: Incoming) -> tuple[Incoming, bool]:
        """The token is taken out of the request here, so that nothing further on can pass it on or log it."""
        given = [incoming.headers.pop(name, "").rpartition(" ")[2] for name in _HEADERS]
        if SUBPROTOCOLS in incoming.headers:
            # A browser can set no header, so it gives its key as a subprotocol, or as the end of one.
            offered = [each.strip() for each in incoming.headers[SUBPROTOCOLS].split(",")]
            given += (ends := [each[-len(self._token) :] for each in offered])
            others = (each for each, end in zip(offered, ends, strict=True) if not self._is_token(end))
            incoming.headers[SUBPROTOCOLS] = ", ".join(others)
        target, base_url = incoming.target, incoming.base_url
        if prefix := _PREFIX.match(target):
            given.append(prefix[1])
            # A card's addresses keep the prefix, or a client that follows them would be refused.
            target, base_url = target[prefix.end() :], base_url + prefix[0]
        target, _, ticket = target.partition(_TICKET)
        has_ticket = secrets.compare_digest(ticket.encode(), self._ticket(target).encode()) if ticket else False
        path, _, query = target.partition("?")
        fields = query.split("&")
        # Another `key` may be the service's own parameter.
        kept = [each for each in fields if not (each.startswith("key=") and self._is_token(unquote(each[4:])))]
        query = "&".join(kept)
        incoming = incoming._replace(target=f"{path}?{query}" if query else path, base_url=base_url)
        return incoming, has_ticket or len(kept) < len(fields) or any(map(self._is_token, given))

    def _refusal(self, incoming: Incoming) -> Outgoing:
        error = Unauthenticated("token.missing", "the API key must be the token in this node's agent.token")
        metrics.count_refusal(error.rule)
        self._node.audit.count_failure(error.rule)
        for watcher in watchers:
            watcher.refused(error, "", "")
        status, headers, body = refusal_before_reading(self._node, incoming, True, error)
        return Outgoing(status, {**headers, "www-authenticate": 'Bearer realm="partseal"'}, body)

    def _is_token(self, text: str) -> bool:
        return secrets.compare_digest(text.encode(), self._token)

    def _ticket(self, target: str) -> str:
        """Google's clients send an upload's bytes with no key, so its URL carries a proof that fits no other URL."""
        return hmac.new(self._token, target.encode(), "sha256").hexdigest()


def agent_token(folder: Folder) -> str:
    """Return the token, which is made once. A folder that has one is not written to."""
    path = folder.path / "agent.token"
    try:
        if not path.exists():
            with locked(folder.path / ".agent-token.lock"):
                if not path.exists():
                    write_file(path, f"partseal-{secrets.token_hex(24)}".encode(), private=True)
        token = path.read_text("utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise InputError(
            f"{path}: cannot read or make the agent's token: {error.strerror}\n"
            "  for a read-only folder, make it first, as with `openssl rand -hex 24`"
        ) from None
    if not _TOKEN.fullmatch(token):
        raise InputError(f"{path}: a token is 16 to 256 letters, digits or dashes; delete the file to get a new one")
    return token
