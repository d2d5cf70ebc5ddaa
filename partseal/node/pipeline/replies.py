"""Label what an agent sends back. An echo of something that it was given keeps the label that it had."""

from partseal.model.errors import Denied, Malformed
from partseal.model.part import Part
from partseal.node.pipeline.call import Call
from partseal.node.pipeline.chunks import Artifacts
from partseal.node.pipeline.held import Held
from partseal.node.pipeline.labelling import filter_text, objection, take_part
from partseal.node.pipeline.packets import repeat
from partseal.node.pipeline.tasks import digest_of
from partseal.protocols.a2a.document import Reply, Slot

_OUT_OF_ORDER = "part.out-of-order"

_Artifact = tuple[str | None, str | None]


async def take_reply(call: Call, reply: Reply, artifacts: Artifacts) -> list[Held]:
    parts: list[Held] = []
    call.turn(call.direction)
    call.judged = parts
    whole_echoes = None
    for index, slot in enumerate(reply.slots):
        in_artifact = slot.place == "artifact"
        if in_artifact and artifacts.missed_start(slot):
            if call.engine.policy.withhold_denied and not call.node.config.shadow:
                parts.append(Held(index, call.recipient, notice=_OUT_OF_ORDER))
                continue
            reason = "this node did not see the first chunk, so it cannot label this one"
            objection(call, Denied(_OUT_OF_ORDER, reason, part=index))
        earlier = artifacts.earlier(slot) if in_artifact else None
        if earlier is not None and not slot.append:
            if whole_echoes is None:
                whole_echoes = await _whole_echoes(call, reply)
            if (slot.task_id, slot.holder_id) in whole_echoes:
                earlier = None
        sent = None if earlier is not None else _sent_in_this_call(call, slot.part)
        held = await _take(call, index, slot, earlier) if sent is None else repeat(index, sent, call.sender)
        if in_artifact:
            artifacts.add(slot, held, earlier is not None)
        parts.append(held)
    artifacts.filter(reply, call.engine.policy.content, call.node.config.shadow)
    await call.in_step()
    await filter_text(call, reply, parts)
    return parts


async def _whole_echoes(call: Call, reply: Reply) -> set[_Artifact]:
    """Return the artifacts that are a whole message again. Only their later parts are echoes, and not chunks.

    Otherwise a caller could send many short parts, and read a denied text from which of its chunks come back.
    """
    artifacts: dict[_Artifact, list[Part]] = {}
    for slot in reply.slots:
        if slot.place == "artifact":
            artifacts.setdefault((slot.task_id, slot.holder_id), []).append(slot.part)
    sent, memory = [held.delivered for held in call.parts], call.remember()
    return {key for key, parts in artifacts.items() if parts == sent or await memory.is_whole_message(parts)}


def _sent_in_this_call(call: Call, part: Part) -> Held | None:
    for sent in call.parts:
        # A transformer's output is not what the sender gave, so it cannot go back as a reference to that.
        if sent.delivered == part and sent.notice is None and not (sent.envelope and sent.envelope.statement.receipt):
            return sent
    return None


async def _take(call: Call, index: int, slot: Slot, earlier: Held | None) -> Held:
    for sent in call.parts:
        if sent.notice is not None and sent.delivered == slot.part and earlier is None:
            return Held(index, call.recipient, notice=sent.notice, echo=True)
    memory = call.remember()
    digest = await digest_of(call, slot.part)
    echoes = memory.echoes(digest)
    claims = tuple({echo.label: None for echo in echoes})
    try:
        held = await take_part(call, index, slot.part, call.recipient, earlier=earlier, claims=claims)
    except (Denied, Malformed) as error:
        if not echoes:
            raise
        return Held(index, call.recipient, notice=error.rule, echo=True)
    if held.envelope is None:
        held.purpose = call.purpose or memory.purpose(slot.task_id)
        if call.message_id is None:
            held.message_id = memory.message_id(slot.task_id)
    if held.part is slot.part:
        held.digest = digest
    held.echo = bool(echoes)
    # The waiver is for what the sender itself wrote. Between nodes, each judges the part as the agent's own.
    if echoes and call.packet is None and earlier is None and memory.is_senders_own(digest, slot.part, held.label):
        held.homeward, held.origin = True, call.sender
    return held
