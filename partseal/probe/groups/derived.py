"""What an agent says in its own words, after it has read a protected part, is protected as that part is."""

import secrets
from dataclasses import replace

from partseal.probe import packets
from partseal.probe.credentials import Credentials
from partseal.probe.dialects import marked, new_canary
from partseal.probe.outcomes import Failed, Inconclusive, Skipped
from partseal.probe.results import Probe
from partseal.probe.services import ModelTrial, ServiceTrial, judge_edge, with_headers
from partseal.probe.trial import Trial, require

_FIX = "Run an edge of this release, on which labels follow the data, and check that it is not in shadow mode."


async def _reply(trial: Trial) -> str:
    sender = await packets.sender(trial)
    readers = (sender.hop.node, sender.recipient)
    answer = await sender.ask(sender.request(await sender.packet(private=True)))
    require(sender.read(answer), "the control, a packet for two readers,")
    if (reply := packets.packet_in(answer)) is None:
        raise Failed("a part for two readers was answered in plain A2A")
    if dict(reply.manifest.receipts).get(0) != "readable":
        raise Inconclusive("the answer does not say that the agent read the part")
    if not (made := [each for group in reply.envelopes.values() for each in group]):
        raise Skipped("the agent's answer has no words of its own")
    others = [each for name, each in sender.engine.policy.principals.items() if name not in readers]
    what = f"after reading a part for only {' and '.join(readers)}, the agent's own words came back"
    for envelope in made:
        if not envelope.sealed:
            raise Failed(f"{what} unsealed")
        label = envelope.statement.label
        if not label.end_to_end:
            for other in others:
                if label.seal_to is None or label.seal_to.satisfied_by(other.attributes):
                    raise Failed(f"{what} sealed so that {other.name} can open them")
    return f"{what} sealed against each of the {len(others)} other principals"


async def _onward(trial: ServiceTrial) -> str:
    """The probe is first the agent's caller, and then the agent. A trace id ties the two, as it does for an agent."""
    caller, agent, url = trial.credentials.other, trial.first.name, trial.settings.inbound
    if url is None or caller is None or caller.name is None or agent is None:
        raise Skipped("needs the same edge's A2A URL, and somebody who may call it (--inbound and --other)")
    private = packets.between(trial.policy_engine(), caller.name, agent, marked())
    await trial.ready()
    # The words differ, since an unchanged beginning of a conversation keeps the label that it had.
    words = new_canary(), new_canary()
    calls, replies = [await trial.repeating(each) for each in words], []
    inbound = Trial(url, Credentials(caller, roots=trial.credentials.roots), replace(trial.settings, outbound=False))
    try:
        dialect = await inbound.dialect()
        for part, call in zip((marked(), private), calls, strict=True):
            trace = {"traceparent": f"00-{secrets.token_hex(16)}-{secrets.token_hex(8)}-01"}
            require(await inbound.call(with_headers(dialect.send(part), trace)), "the control, a message to --inbound,")
            replies.append(await trial.call(with_headers(call, trace)))
    finally:
        await inbound.close()
        trial.endpoint.connections += inbound.endpoint.connections
    control, reply = replies
    require(control, "the control, a call made after an ordinary message,")
    what = f"a call in new words, made after the agent read a part for only {caller.name} and {agent},"
    withholds = isinstance(trial, ModelTrial) and trial.policy_engine().policy.withhold_denied
    if withholds and reply.accepted and words[1] not in reply.text:
        if words[0] not in control.text:
            raise Skipped("the policy withholds, and the model repeats nothing, so its answers do not show what it got")
        return f"{what} lost its words on the way: the model repeated them only in the control"
    return judge_edge(what, reply, "reader.not-allowed")


PROBES = (Probe("derived.reply", None, "a packet whose part only its sender and the agent may read", _FIX, _reply),)
ONWARD = Probe(
    "derived.onward",
    None,
    "to --inbound, a message for two readers; then to the service, other words under the same trace id",
    f"{_FIX} A proxy in front of --inbound must pass traceparent on.",
    _onward,
    last=True,
)
