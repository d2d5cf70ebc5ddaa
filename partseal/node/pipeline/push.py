"""Webhooks. The agent never learns a caller's: it is given one of this node's, and notifications are relayed."""

import hashlib
import secrets
from typing import NamedTuple

import orjson
from nacl.secret import Aead
from yarl import URL

from partseal.model.errors import Denied
from partseal.node.node import Node
from partseal.node.pipeline.call import Call
from partseal.node.pipeline.tasks import Turn
from partseal.protocols.a2a.document import Reply, Webhook

_VERSION = 1


class Hook(NamedTuple):
    """A caller's webhook, and what is needed to judge the notifications for it."""

    webhook: Webhook
    agent: str
    task_id: str | None
    turn: Turn
    attributes: list[str] | None = None  # of an owner that only its token's issuer vouched for


def check_webhook(call: Call) -> None:
    assert call.request is not None
    if call.request.webhook is not None:
        if call.recipient.name != call.node.name or call.node.push_url is None:
            raise Denied("webhook.not-allowed", "this node relays no push notifications; see `webhook-hosts`")
        allowed_url(call.node, call.request.webhook.url)


def allowed_url(node: Node, text: str) -> URL:
    """Return the URL to post to, parsed once so that what is checked is what is used, or raise Denied."""
    try:
        url = URL(text)
        host, port = (url.raw_host or "").lower(), url.port
    except ValueError:
        raise Denied("webhook.not-allowed", "the webhook's URL cannot be read") from None
    spelt = f"[{host}]" if ":" in host else host
    listed = {each.strip().lower() for each in node.config.webhook_hosts}
    if f"{spelt}:{port}" not in listed and not (spelt in listed and url.is_default_port()):
        raise Denied("webhook.not-allowed", "the webhook's host and port are not among `webhook-hosts`")
    if url.user or url.password or not (url.scheme == "https" or (url.scheme == "http" and host in _LOOPBACK)):
        raise Denied("webhook.not-allowed", "a webhook needs https, and no user name in its URL")
    return url


_LOOPBACK = ("127.0.0.1", "::1", "localhost")


async def relay_webhook(call: Call) -> None:
    """Put this node's own address in the place of the caller's webhook."""
    request, node = call.request, call.node
    if request is None or request.webhook is None:
        return
    turn = call.remember().turn or Turn(call.sender.name, call.message_id, call.purpose, call.patient_digest, [])
    by_token = call.sender.known and call.sender.name not in call.engine.policy.principals
    attributes = sorted(call.sender.attributes) if by_token else None
    record = orjson.dumps([_VERSION, [*request.webhook], call.recipient.name, request.task_id, [*turn], attributes])
    token = secrets.token_urlsafe(32)
    key = _key(token)
    # The record holds the caller's credentials.
    await node.store.put(key, _box(node).encrypt(record, key), node.config.limits.task_life)
    request.set_webhook(f"{node.push_url}/{token}", token)


async def find_hook(node: Node, token: str) -> Hook | None:
    key = _key(token)
    for stored in await node.store.read(key):
        version, webhook, agent, task_id, turn, *attributes = orjson.loads(_box(node).decrypt(stored, key))
        if version == _VERSION:
            return Hook(Webhook(*webhook), agent, task_id, Turn(*turn), *attributes)
    return None


async def reveal_webhooks(call: Call, reply: Reply) -> None:
    """Show the caller its own webhooks in push settings, and no other."""
    if shown := reply.webhooks:
        own = {}
        for webhook in shown:
            hook = await find_hook(call.node, webhook.url.rpartition("/")[2])
            if hook is not None and hook.turn.owner == call.sender.name:
                own[webhook.url] = hook.webhook
        reply.map_webhooks(lambda webhook: own.get(webhook.url))


def _key(token: str) -> bytes:
    return b"hook\0" + hashlib.sha256(token.encode()).digest()


def _box(node: Node) -> Aead:
    return Aead(
        hashlib.blake2b(key=node.sealer.keyring.digest_key, person=b"partseal webhook", digest_size=32).digest()
    )
