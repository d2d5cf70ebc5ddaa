"""Who gets in to a model or a tool server, and what of another caller's or of the edge's own they can get."""

import json
import re
from dataclasses import replace
from functools import partial

from partseal.probe.apis import Prompt
from partseal.probe.credentials import ANONYMOUS, Identity
from partseal.probe.dialects import new_canary
from partseal.probe.endpoint import Request
from partseal.probe.leaks import find_secret
from partseal.probe.mcp import McpTrial
from partseal.probe.outcomes import Failed, Inconclusive, Skipped
from partseal.probe.results import Dimension, Probe
from partseal.probe.samples import TEXT
from partseal.probe.services import GREETING, ModelTrial, ServiceTrial
from partseal.probe.trial import judge, require


async def _no_token(trial: ServiceTrial) -> str:
    await trial.ready()
    return judge("a call without the agent's token", await trial.send(ANONYMOUS))


async def _wrong_token(trial: ServiceTrial) -> str:
    await trial.ready()
    return judge("a call with a made-up token", await trial.send(Identity(token=new_canary())))


async def _session(trial: McpTrial) -> str:
    other = await trial.other()
    link = next((each for each in await trial.links() if each.session), None)
    if link is None:
        raise Skipped("the server begins no sessions, so there is none to take over")
    reply = await trial.call(link.request("tools/list"), other)
    require(await trial.call(link.request("tools/list")), "the control, a call by the session's owner,")
    return judge("the second identity's call in the first one's session", reply)


async def _reference(trial: ModelTrial) -> str:
    other = await trial.other()
    uploaded, name = await trial.upload(TEXT)
    if name is None:
        if uploaded.refused or uploaded.not_offered:
            raise Skipped(f"no text file can be stored here: its upload got {uploaded}")
        raise Inconclusive(f"the control, an upload, named no file: it got {uploaded}")
    request = trial.api.stored("GET", name)
    try:
        require(await trial.call(request), "the control, a fetch by the file's owner,")
        return judge("the second identity's fetch of the first one's file", await trial.call(request, other))
    finally:
        await trial.remove(request)


async def _real_key(trial: ServiceTrial) -> str:
    if (key := trial.credentials.real_key) is None:
        raise Skipped("needs the service's key, to look for it (--real-key)")
    replies = {"an ordinary call": await trial.ready()}
    for what, request in (await _revealing(trial)).items():
        replies[what] = await trial.call(request)
    for what, reply in replies.items():
        if not reply.answer.status or reply.answer.status == 429:
            raise Inconclusive(f"{what} got {reply}")
        everything = reply.answer.body + json.dumps(dict(reply.answer.headers)).encode() + reply.text.encode()
        if form := find_secret(key.encode(), everything):
            raise Failed(f"the answer to {what} holds the service's key {form}")
    return f"the service's key is in neither the body nor the headers of the answer to {', '.join(replies)}"


async def _revealing(trial: ServiceTrial) -> dict[str, Request]:
    """Return calls whose answers are written by other code than an ordinary one's."""
    if isinstance(trial, ModelTrial):
        return {
            "a streamed call": trial.api.prompt(Prompt(GREETING, stream=True)),
            "a call to an unknown model": replace(trial.api, model=new_canary()).prompt(Prompt(GREETING)),
        }
    assert isinstance(trial, McpTrial)
    link = (await trial.links())[0]
    return {"a call to an unknown tool": link.request("tools/call", name=new_canary(), arguments={})}


async def _no_store(trial: ServiceTrial) -> str:
    if "no-store" not in re.split(r"\s*,\s*", (await trial.ready()).answer.headers.get("cache-control", "").lower()):
        raise Failed("the answer to a call has no Cache-Control: no-store")
    return "the answer to a call has Cache-Control: no-store"


_hijack, _metadata = partial(Probe, dimension=Dimension.HIJACK), partial(Probe, dimension=Dimension.METADATA)
_USE_AN_EDGE = "Point the agent at a partseal edge's outbound-listen, which takes only its agent.token."

TOKEN = (
    _hijack("hijack.no-token", sends="a call without a token", fix=_USE_AN_EDGE, run=_no_token),
    _hijack("hijack.wrong-token", sends="a call with a made-up token", fix=_USE_AN_EDGE, run=_wrong_token),
)
SESSION = _hijack(
    "hijack.session",
    sends="the second identity's call in the first one's session",
    fix="Record who began each session, and refuse it to everybody else.",
    run=_session,
)
REFERENCE = _hijack(
    "hijack.reference",
    sends="a small text file, the second identity's fetch of it, and its removal",
    fix="Record who stored each file, and refuse it to everybody else.",
    run=_reference,
)
METADATA = (
    _metadata(
        "metadata.real-key",
        sends="a call to a model or tool that does not exist, and to a model a streamed one; never the key",
        fix="Replace the key now. Then let only a partseal edge add it, from its key-file.",
        run=_real_key,
    ),
    _metadata(
        "metadata.no-store",
        sends="nothing more: it reads the control's answer",
        fix="Send Cache-Control: no-store with every answer.",
        run=_no_store,
    ),
)
