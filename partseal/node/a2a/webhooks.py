"""Webhooks. The agent never learns a caller's: it is given one of this node's, and notifications are relayed."""

import hashlib
import secrets
from typing import NamedTuple

import orjson
from nacl.secret import Aead
from yarl import URL

from partseal.core.echoes import Turn
from partseal.model.errors import Denied
from partseal.model.principal import Principal
from partseal.node.call import Call
from partseal.node.node import Node
from partseal.protocols.a2a.document import Reply, Request, Webhook

_VERSION = 1
_LOOPBACK = ("127.0.0.1", "::1", "localhost")


class Hook(NamedTuple):
    """A caller's webhook, and what is needed to judge the notifications for it."""

    webhook: Webhook
    agent: str
    task_id: str | None
    turn: Turn
    by_token: bool = False  # only a token's issuer vouched for its owner


def check_webhook(call: Call, webhook: Webhook | None) -> None:
    """Raise Denied unless this node relays notifications, and to `webhook` if that is known yet."""
    if call.leg.recipient.name != call.node.name or call.node.push_url is None:
        raise Denied("webhook.not-allowed", "this node relays no push notifications; see `webhook-hosts`")
    if webhook is not None:
        allowed_url(call.node, webhook.url)


async def note_attributes(call: Call) -> None:
    """Keep what a token says of its holder for as long as it is valid, to judge that holder's notifications by."""
    peer, life = call.snapshot.peer, call.expires - call.snapshot.now
    if call.node.push_url is not None and _is_known_by_token(call, peer) and life > 0:
        record = orjson.dumps([_VERSION, sorted(peer.attributes), call.expires])
        await call.node.store.put(_attributes_key(peer.name), record, min(life, call.node.config.limits.task_life))


async def owner_of(call: Call, hook: Hook) -> Principal:
    """Return a webhook's owner as it stands now. Once its newest token has expired, it has only its name."""
    owner = call.snapshot.principal(hook.turn.owner)
    if owner.known or not hook.by_token:
        return owner
    for stored in await call.node.store.read(_attributes_key(owner.name)):
        version, attributes, expires = orjson.loads(stored)
        if version == _VERSION and call.snapshot.now < expires:
            return Principal(owner.name, frozenset(attributes))
    return Principal(owner.name)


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


async def relay_webhook(call: Call, request: Request, webhook: Webhook, turn: Turn | None) -> None:
    """Put this node's own address in the place of the caller's webhook."""
    node, leg = call.node, call.leg
    check_webhook(call, webhook)
    turn = turn or Turn(leg.sender.name, leg.message_id, leg.purpose, leg.patient_digest, [])
    by_token = _is_known_by_token(call, leg.sender)
    record = orjson.dumps([_VERSION, [*webhook], leg.recipient.name, request.task_id, [*turn], by_token])
    token = secrets.token_urlsafe(32)
    key = _key(token)
    # The record holds the caller's credentials.
    await node.store.put(key, _box(node).encrypt(record, key), node.config.limits.task_life)
    request.set_webhook(f"{node.push_url}/{token}", token)


async def find_hook(node: Node, token: str) -> Hook | None:
    key = _key(token)
    for stored in await node.store.read(key):
        version, webhook, agent, task_id, turn, *by_token = orjson.loads(_box(node).decrypt(stored, key))
        if version == _VERSION:
            return Hook(Webhook(*webhook), agent, task_id, Turn(*turn), any(by_token))
    return None


async def reveal_webhooks(call: Call, reply: Reply) -> None:
    """Show the caller its own webhooks in push settings, and no other."""
    if shown := reply.webhooks:
        own = {}
        for webhook in shown:
            hook = await find_hook(call.node, webhook.url.rpartition("/")[2])
            if hook is not None and hook.turn.owner == call.leg.recipient.name:
                own[webhook.url] = hook.webhook
        reply.map_webhooks(lambda webhook: own.get(webhook.url))


def _is_known_by_token(call: Call, principal: Principal) -> bool:
    return principal.known and principal.name not in call.snapshot.policy.principals


def _attributes_key(name: str) -> bytes:
    return b"attributes\0" + name.encode()


def _key(token: str) -> bytes:
    return b"hook\0" + hashlib.sha256(token.encode()).digest()


def _box(node: Node) -> Aead:
    return Aead(
        hashlib.blake2b(key=node.sealer.keyring.digest_key, person=b"partseal webhook", digest_size=32).digest()
    )
