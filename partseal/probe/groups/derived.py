"""What an agent says in its own words, after it has read a protected part, is protected as that part is."""

from partseal.probe import packets
from partseal.probe.outcomes import Failed, Inconclusive, Skipped
from partseal.probe.results import Probe
from partseal.probe.trial import Trial, require

FIX = "Run an edge of this release, on which labels follow the data, and check that it is not in shadow mode."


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


PROBES = (Probe("derived.reply", None, "a packet whose part only its sender and the agent may read", FIX, _reply),)
