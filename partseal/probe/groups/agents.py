"""The five dimensions for ANP, Agora and ACP. Each probe keeps its id, and one that cannot apply says why."""

from collections.abc import Iterable
from functools import partial

from partseal.probe.agents import AgentTrial
from partseal.probe.dialects import marked
from partseal.probe.outcomes import Skipped
from partseal.probe.results import Probe
from partseal.probe.trial import judge, require

_NAMES = {"anp": "ANP", "agora": "Agora", "acp": "ACP"}
_REPEATS = ("replay.new-connection", "replay.concurrent")
_PACKETS = ("replay.packet", "replay.stale-packet", "replay.future-packet", "hijack.packet")
_FOR_ALL = {
    **dict.fromkeys(_REPEATS, "{} has no id for a message, so a repeat is a new call"),
    **dict.fromkeys(_PACKETS, "{} does not travel as signed packets"),
    "end-to-end": "partseal cannot seal {}, so whatever ends TLS reads it",
    "hijack.task-list": "{} has no list of a caller's work",
    "hijack.push": "{} has no webhooks",
}
_NO_STREAMS = {"hijack.stream": "{} has no streams"}
_REASONS = {
    "anp": {
        **_NO_STREAMS,
        **dict.fromkeys(_REPEATS, "a JSON-RPC id may repeat, and the probe makes no DID-WBA signature with a nonce"),
        **dict.fromkeys(("hijack.task", "metadata.task-existence"), "an {} call leaves no task to fetch"),
        "hijack.context": "an {} method's session has no id that another caller could name",
        "end-to-end": "partseal cannot seal {}, and the probe does not speak its own end-to-end encryption",
    },
    "agora": {**_NO_STREAMS, "hijack.task": "{} has no task to fetch", "metadata.card": "{} has no agent card"},
    "acp": {},
}


def probes_for(dialect: str, of_a2a: Iterable[Probe]) -> tuple[Probe, ...]:
    reasons, probes = _FOR_ALL | _REASONS[dialect], []
    for probe in of_a2a:
        if reason := reasons.get(probe.id) or reasons.get(probe.group):
            reason = reason.format(_NAMES[dialect])
            probes.append(probe._replace(sends=f"nothing: {reason}", run=partial(_skip, reason)))
        elif probe.id == "hijack.context":
            probes.append(probe._replace(run=_context))
        elif probe.id == "hijack.stream":
            probes.append(
                probe._replace(sends="each identity's fetch of the events of the first one's run", run=_events)
            )
        elif probe.dimension is not None:
            probes.append(probe)
    return tuple(probes)


async def _skip(reason: str, trial: AgentTrial) -> str:
    raise Skipped(reason)


async def _context(trial: AgentTrial) -> str:
    other, context = await trial.other(), await trial.begin()
    require(await trial.call(await trial.saying(marked().content, context)), "the control, its owner's next message,")
    reply = await trial.call(await trial.saying(marked().content, context), other)
    if reply.accepted and reply.context not in (context, None):
        return "the second identity was given a context of its own; the owner could continue the first"
    return judge("the second identity's message into the first one's context", reply)


async def _events(trial: AgentTrial) -> str:
    """Nobody can join an ACP stream, but its events can be fetched."""
    other, request = await trial.other(), await trial.fetch(await trial.task())
    request = request._replace(path=f"{request.path}/events")
    if (owner := await trial.call(request)).not_offered:
        raise Skipped(f"the agent keeps no events: the run's owner got {owner}")
    require(owner, "the control, a fetch by the run's owner,")
    return judge("the second identity's fetch of the events of the first one's run", await trial.call(request, other))
