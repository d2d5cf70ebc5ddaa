"""Ask the engine about each part, and act on a denial."""

from collections.abc import Sequence

from partseal.model.errors import Denied
from partseal.model.label import PartPath
from partseal.model.principal import Principal
from partseal.node.pipeline.call import Call
from partseal.node.pipeline.held import Held
from partseal.node.pipeline.labelling import objection


async def decide(call: Call, parts: Sequence[Held], nodes: tuple[Principal, ...], recipient: Principal) -> None:
    """Give each part its decision for this path. A part with a job is decided as far as its transformer."""
    for held in parts:
        if held.notice is None:
            took = held.facts.types if held.transform else ()
            path = path_of(held, nodes, recipient)
            held.decision = await call.engine.decide(held.label, path, held.size, held.blocked, took=took)


def path_of(held: Held, nodes: tuple[Principal, ...], recipient: Principal) -> PartPath:
    forwarded = held.envelope is not None and recipient.name not in held.envelope.statement.to
    nodes = nodes if held.nodes is None else held.nodes
    if held.transformer is not None and held.transformer in nodes:
        nodes, recipient = nodes[: nodes.index(held.transformer)], held.transformer
    return PartPath(held.origin, nodes, recipient, held.purpose, forwarded, held.homeward, held.transform, held.urgency)


def settle(call: Call, parts: Sequence[Held], *, withhold: bool | None = None) -> None:
    """Raise Denied for the first denied part, unless a notice may take its place."""
    if withhold is None:
        withhold = call.engine.policy.withhold_denied
    for held in parts:
        if held.decision.outcome != "denied" or held.notice is not None:
            continue
        rules = held.decision.rules
        denial = Denied(rules[0], part=held.index, rules=rules)
        if held.transform is not None and (not withhold or call.node.config.shadow):
            # Shadow mode does not reach this far: a job hands over a key.
            raise denial
        if not call.node.config.shadow and (withhold or held.echo):
            held.notice = rules[0]
        else:
            objection(call, denial)


def is_urgent(parts: Sequence[Held]) -> bool:
    return any("urgent" in held.decision.obligations for held in parts if held.urgency)
