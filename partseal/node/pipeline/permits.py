"""At the sealing edge: ask for a job on a part, and sign the permit for it."""

from partseal.content.sniffing import media_matches
from partseal.crypto.permits import Permit, issue_permit
from partseal.model.errors import Denied, Malformed
from partseal.model.formula import fold
from partseal.model.label import Facts, Transform
from partseal.node.pipeline.call import Call
from partseal.node.pipeline.held import Held

NOT_PERMITTED = "transform.not-permitted"


def ask_for_job(call: Call) -> None:
    """Read the job that a message to a transformer asks for. Without one, the policy denies its parts."""
    assert call.request is not None
    asked = call.request.metadata.get("transform")
    if asked is None:
        return
    if not isinstance(asked, dict) or not isinstance(asked.get("op"), str):
        raise Malformed("metadata.malformed", 'transform must be an object such as {"op": "resize"}')
    for held in call.parts:
        held.transformer, held.transform = call.recipient, Transform(fold(asked["op"].strip()))
        held.parameters = {key: value for key, value in asked.items() if key != "op"}


def is_bound_for_a_job(call: Call) -> bool:
    """Say whether a packet still has a transformer ahead of it. Its way there may lead through its own recipient."""
    ahead = call.packet.hops[-1].route if call.packet is not None else ()
    return bool(ahead) and any(held.permit is not None and held.permit.transformer in ahead for held in call.parts)


def check_output(permit: Permit, facts: Facts, size: int) -> None:
    """Raise Denied unless an output, as found from its own bytes, is what the permit allows."""
    if not all(any(media_matches(allowed, each) for allowed in permit.produces) for each in facts.types):
        raise Denied(NOT_PERMITTED, "the output is not of a type that the permit allows")
    if size > permit.max_size:
        raise Denied(NOT_PERMITTED, "the output is larger than the permit allows")


def permit_for(call: Call, held: Held) -> Permit:
    """Return the permit that a part came with, or a new one if this is the edge that sealed it."""
    if held.permit is not None:
        return held.permit
    if held.part is None:
        raise Denied(NOT_PERMITTED, "only the edge that sealed a part can permit a job on it", part=held.index)
    assert held.envelope and held.transform and held.transformer
    rules = call.engine.policy.transformers[held.transformer.name]
    direct = held.transformer.name == call.recipient.name
    permit = issue_permit(
        call.sealer,
        held.envelope,
        transformer=held.transformer.name,
        operation=held.transform.operation,
        parameters=held.parameters or {},
        produces=held.transform.produces or rules.produces or held.facts.types,
        max_size=rules.max_output,
        recipient=(call.sender if direct else call.recipient).name,
        expires=int(call.now + call.node.config.limits.message_life),
    )
    call.permits = (*call.permits, permit)
    return permit
