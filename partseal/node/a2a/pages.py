"""The page tokens of task lists. An agent's own may be the id of anybody's task, so callers get stand-ins."""

import secrets

from partseal.model.errors import Malformed
from partseal.node.call import Call
from partseal.node.tasks import Tasks
from partseal.protocols.a2a.document import Reply, Request

_LIFE = 3600


async def restore_page_token(call: Call, request: Request) -> None:
    """Give the agent back its own token. One that this caller was not handed never reaches it."""
    if not request.page_token:
        return
    kept = await call.node.store.read(_key(call.leg.recipient.name, call.leg.sender.name, request.page_token))
    if not kept:
        raise Malformed("page.unknown", "pageToken is unknown or over an hour old; list again from the first page")
    request.page_token = kept[0].decode()


async def hide_page_token(call: Call, request: Request, reply: Reply, tasks: Tasks) -> None:
    if not reply.page_token:
        return
    if request.context_id and not await tasks.owns_session(request.context_id):
        # A next page would show that the context exists.
        reply.page_token = ""
        return
    stand_in = secrets.token_hex(16)
    await call.node.store.put(_key(tasks.agent, tasks.caller, stand_in), reply.page_token.encode(), _LIFE)
    reply.page_token = stand_in


def _key(agent: str, caller: str, stand_in: str) -> bytes:
    return "\0".join(("page", agent, caller, stand_in)).encode()
