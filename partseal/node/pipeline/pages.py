"""The page tokens of task lists. An agent's own may be the id of anybody's task, so callers get stand-ins."""

import secrets

from partseal.model.errors import Malformed
from partseal.node.pipeline.call import Call
from partseal.protocols.a2a.document import Reply, Request

_LIFE = 3600


async def restore_page_token(call: Call, request: Request) -> None:
    """Give the agent back its own token. One that this caller was not handed never reaches it."""
    if not request.page_token:
        return
    kept = await call.node.store.read(_key(call, request.page_token))
    if not kept:
        raise Malformed("page.unknown", "pageToken is unknown or over an hour old; list again from the first page")
    request.page_token = kept[0].decode()


async def hide_page_token(call: Call, request: Request, reply: Reply) -> None:
    if not reply.page_token:
        return
    if request.context_id and not await call.remember().owns_context(request.context_id):
        # A next page would show that the context exists.
        reply.page_token = ""
        return
    stand_in = secrets.token_hex(16)
    await call.node.store.put(_key(call, stand_in), reply.page_token.encode(), _LIFE)
    reply.page_token = stand_in


def _key(call: Call, stand_in: str) -> bytes:
    return "\0".join(("page", call.recipient.name, call.sender.name, stand_in)).encode()
