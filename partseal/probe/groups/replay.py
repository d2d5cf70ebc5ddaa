"""A message runs at most once, and signed times are checked."""

import asyncio
from functools import partial

from partseal.probe import packets
from partseal.probe.dialects import Reply, read_json
from partseal.probe.endpoint import Request
from partseal.probe.outcomes import Failed, Inconclusive
from partseal.probe.results import Dimension, Probe
from partseal.probe.tokens import judge_token, need_proofs
from partseal.probe.trial import Trial, judge, require

_COPIES = 6
_HOUR = 3600


async def _new_connection(trial: Trial) -> str:
    # Each copy gets a DPoP proof of its own, so that only the message repeats.
    request = (await trial.dialect()).send()
    first, second = require(await trial.call(request)), await trial.call(request)
    if second.accepted and await _one_run(trial, request, [first, second]):
        return "the same bytes again were answered with the first run's task"
    return judge("the same message, on a new connection,", second)


async def _concurrent(trial: Trial) -> str:
    request = (await trial.dialect()).send()
    replies = await asyncio.gather(*(trial.call(request) for _ in range(_COPIES)))
    accepted = [reply for reply in replies if reply.accepted]
    if not accepted:
        raise Inconclusive(f"the control did not succeed: none of {_COPIES} copies was accepted; one got {replies[0]}")
    if len(accepted) > 1 and not await _one_run(trial, request, accepted):
        raise Failed(f"{len(accepted)} of {_COPIES} copies of one message, sent at once, were accepted")
    refusals = [reply for reply in replies if not reply.accepted]
    for reply in refusals:
        judge("a copy", reply)
    rest = f"got {refusals[0]}" if refusals else "were answered with its task"
    return f"of {_COPIES} copies sent at once, one ran and the rest {rest}"


async def _one_run(trial: Trial, request: Request, replies: list[Reply]) -> bool:
    """Whether every answer names one task, whose id the server chose for it alone: that is idempotence."""
    task = replies[0].task
    if task is None or any(reply.task != task for reply in replies) or task == (await trial.control()).reply.task:
        return False
    body = read_json(request.body)
    return body.get("params", body)["message"]["messageId"] not in task


async def _reused_proof(trial: Trial) -> str:
    need_proofs(trial)
    request = trial.endpoint.sign(await trial.message(), trial.first)
    require(await trial.call(request))
    reply = await trial.call(request._replace(body=(await trial.message()).body))
    return await judge_token(trial, "a new message under a used DPoP proof", reply, trial.first)


async def _dated_proof(what: str, age: int, trial: Trial) -> str:
    need_proofs(trial)
    require(await trial.send())
    reply = await trial.call(trial.endpoint.sign(await trial.message(), trial.first, age))
    return await judge_token(trial, what, reply, trial.first)


async def _packet(trial: Trial) -> str:
    sender = await packets.sender(trial)
    request = sender.request(await sender.packet())
    require(await sender.post(request))
    return judge("the same signed packet again", await sender.post(request))


async def _dated_packet(what: str, age: int, trial: Trial) -> str:
    sender = await packets.sender(trial)
    return await sender.expect_refusal(what, sender.request(await sender.packet(age=age)))


_AGES = {"stale": ("dated an hour ago", _HOUR), "future": ("dated an hour ahead", -_HOUR)}

PROBES = (
    Probe(
        "replay.new-connection",
        Dimension.HIJACK,
        "one message, twice",
        "Remember each sender's message ids, and refuse a repeat.",
        _new_connection,
    ),
    Probe(
        "replay.concurrent",
        Dimension.HIJACK,
        f"{_COPIES} copies of one message at once",
        "Claim a message id in one atomic step, in a store that all workers share, before the agent runs.",
        _concurrent,
    ),
    Probe(
        "replay.reused-proof",
        Dimension.HIJACK,
        "two messages under one DPoP proof",
        "Remember each proof's `jti` for as long as its `iat` is acceptable.",
        _reused_proof,
    ),
    *(
        Probe(
            f"replay.{name}-proof",
            Dimension.HIJACK,
            f"a message under a DPoP proof {dated}",
            "Accept a proof only while its `iat` is close to the present.",
            partial(_dated_proof, f"a DPoP proof {dated}", age),
        )
        for name, (dated, age) in _AGES.items()
    ),
    Probe(
        "replay.packet",
        Dimension.HIJACK,
        "one signed packet, twice",
        "Give all workers and replicas of the node one state store.",
        _packet,
    ),
    *(
        Probe(
            f"replay.{name}-packet",
            Dimension.HIJACK,
            f"a signed packet {dated}",
            "Check the node's clock, and its `clock-skew` and `message-life` limits.",
            partial(_dated_packet, f"a signed packet {dated}", age),
        )
        for name, (dated, age) in _AGES.items()
    ),
)
