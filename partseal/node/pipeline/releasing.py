"""Hand parts to an agent or a plain peer: in the clear to a reader, sealed to a relay, and otherwise as a notice."""

from collections.abc import Sequence

from partseal.crypto.envelope import detach
from partseal.model.errors import Denied, Refused
from partseal.model.part import SEALED_MEDIA_TYPE, Part, notice
from partseal.model.principal import Principal
from partseal.node.exchange import heavy
from partseal.node.pipeline.call import Call
from partseal.node.pipeline.deciding import path_of, settle
from partseal.node.pipeline.held import Held
from partseal.node.pipeline.labelling import is_weaker, join_facts
from partseal.node.pipeline.permits import check_output
from partseal.node.pipeline.regions import cut_regions, with_regions
from partseal.node.pipeline.sealing import enclose
from partseal.node.pipeline.tasks import digest_of
from partseal.protocols.a2a.document import Document


async def prepare(call: Call, parts: Sequence[Held], holder: Principal, recipient: Principal) -> None:
    """Work out the form in which each decided part will leave, so that the record can say so. Opens nothing."""
    for held in parts:
        if held.notice is not None or held.repeats is not None:
            continue
        outcome = held.decision.outcome
        if held.part is None:
            await _prepare_envelope(call, held, holder, recipient)
        elif outcome == "sealed":
            await enclose(call, held, holder, recipient)
        else:
            held.opened = True
            if held.label.regions or held.part.metadata:
                await cut_regions(call, held)
            if held.digest is None:
                held.digest = await digest_of(call, held.part)


async def release(
    call: Call, document: Document, parts: Sequence[Held], nodes: tuple[Principal, ...], recipient: Principal
) -> None:
    """Put the prepared parts into the document. The decision must be on record by now."""
    for held in parts:
        if held.notice is not None:
            held.delivered = notice(held.notice)
        elif held.repeats is not None:
            held.delivered = _as_it_was_sent(held.repeats)
        elif held.opened:
            held.delivered = await _plaintext(call, held, nodes, recipient)
        else:
            assert held.envelope is not None
            held.delivered = Part("raw", await heavy(held.size, held.envelope.to_bytes), SEALED_MEDIA_TYPE)
    slots = document.slots
    if len(parts) == len(slots):
        for held in parts:
            if held.delivered is not slots[held.index].part and held.delivered is not None:
                slots[held.index].put(held.delivered)
        return
    # A transformer made several parts of one.
    for index, slot in enumerate(slots):
        slot.put(*(held.delivered for held in parts if held.index == index and held.delivered is not None))


async def inspect(call: Call, held: Held, part: Part, nodes: tuple[Principal, ...], recipient: Principal) -> Part:
    """Sniff, label and filter a part that was just opened: nobody on the way could."""
    assert held.envelope is not None
    content = call.engine.policy.content
    found, clean = await heavy(held.size, content.survey, part)
    facts = join_facts(held.facts, held.label, found)
    if (receipt := held.envelope.statement.receipt) is not None:
        # The transformer's edge may be the transformer's own.
        check_output(receipt.permit, facts, len(part.as_bytes()))
    label = await call.engine.label(facts)
    if is_weaker(held.envelope.statement.label, label):
        raise Denied("label.lowered", "the part needs more than its label says")
    if label.filters and not clean:
        part, held.blocked, _ = await heavy(held.size, content.filter, part, label.filters)
    size = len(part.as_bytes())
    if label != held.label or held.blocked or size > held.size:
        held.label, held.facts, held.size = label, facts, max(size, held.size)
        decision = await call.engine.decide(label, path_of(held, nodes, recipient), held.size, held.blocked)
        if decision.outcome != held.decision.outcome:
            held.decision = decision
            raise Denied(*decision.rules[:1] or ("reader.not-allowed",), rules=decision.rules)
    return part


async def _prepare_envelope(call: Call, held: Held, holder: Principal, recipient: Principal) -> None:
    assert held.envelope is not None
    outcome = held.decision.outcome
    if not held.envelope.sealed:
        held.opened = True
    elif outcome != "readable":
        # A relay, or shadow mode, which never unseals.
        await enclose(call, held, holder, recipient)
    elif (call.agent is not None or recipient.name == call.node.name) and await _can_open(call, held):
        held.opened = True
    elif recipient.name == call.node.name and not held.echo:
        raise Denied("part.unopenable", "this node's keys do not fit the part", part=held.index)
    else:
        held.notice = "part.sealed"


async def _can_open(call: Call, held: Held) -> bool:
    assert held.envelope is not None
    if call.sealer.can_open(held.envelope):
        return True
    # The sender may have heard of a new epoch a moment before this node.
    await call.node.catch_up()
    call.sealer = call.node.sealer
    return call.sealer.can_open(held.envelope)


async def _plaintext(call: Call, held: Held, nodes: tuple[Principal, ...], recipient: Principal) -> Part:
    part = held.part
    if part is None:
        assert held.envelope is not None
        try:
            opened = await heavy(held.size, call.sealer.open, held.envelope)
            part = await inspect(call, held, opened, nodes, recipient)
        except Refused as error:
            error.part = held.index
            if held.decision.outcome != "denied" or not (held.echo or call.engine.policy.withhold_denied):
                raise
            # The record says that it was released, so a second entry has to say that it was not.
            held.opened = False
            settle(call, [held])
            await call.node.audit.record(call.entry("decision", error.rules, (held,), refused=True))
            return notice(error.rule)
        if held.label.signed and not held.envelope.sealed and part is opened:
            part = part._replace(metadata={**(part.metadata or {}), "partseal": {"proof": detach(held.envelope)}})
    if held.patches and {*held.decision.regions}.issuperset(kind for each in held.patches for kind in each.kinds):
        return held.given or await with_regions(call, held, part)
    return await with_regions(call, held, part) if held.patches or held.attachments else part


def _as_it_was_sent(sent: Held) -> Part:
    """Return what an echo shows its sender: never more than the sender itself gave."""
    assert sent.given is not None
    return sent.delivered if sent.opened and sent.envelope is None and sent.delivered is not None else sent.given
