"""Put parts into signed envelopes, sealed where their label says so."""

import asyncio
from dataclasses import dataclass, field

from partseal.content.regions import Patch
from partseal.crypto.envelope import Envelope
from partseal.crypto.statement import Receipt, Statement
from partseal.model.formula import all_of
from partseal.model.part import Part
from partseal.model.principal import Principal
from partseal.node.exchange import heavy
from partseal.node.pipeline.call import Call
from partseal.node.pipeline.held import Held
from partseal.node.pipeline.regions import cut_regions


@dataclass(slots=True)
class Company:
    """The recipients of one message, whose calls share its envelopes so that each part is sealed once."""

    names: tuple[str, ...]
    envelopes: dict[int, Envelope] = field(default_factory=dict)
    sealing: asyncio.Lock = field(default_factory=asyncio.Lock)


async def enclose(call: Call, held: Held, holder: Principal, recipient: Principal) -> Envelope:
    """Return the envelope in which `holder` sends this part to `recipient`, and keep it on `held`."""
    if held.envelope is None:
        company = call.company if call.direction == "request" and not held.label.end_to_end else None
        if company is None:
            held.envelope = await seal(call, held, (recipient.name,))
        else:
            async with company.sealing:
                if held.index not in company.envelopes:
                    company.envelopes[held.index] = await seal(call, held, company.names)
            held.envelope = company.envelopes[held.index]
    elif held.given is not None and held.part is None:
        held.envelope = call.sealer.hand_over(held.envelope, holder.name, (recipient.name,))
    return held.envelope


async def seal(
    call: Call, held: Held, to: tuple[str, ...], receipt: Receipt | None = None, message_id: str | None = None
) -> Envelope:
    label = held.label
    if label.sealed:
        call.node.keys.check_fresh(call.now)
    await cut_regions(call, held)
    assert held.part is not None
    statement = Statement(
        origin=held.origin.name,
        signer=call.node.name,
        message_id=message_id or held.message_id or call.message_id or "",
        to=to,
        purpose=held.purpose,
        facts=held.facts._replace(claims=()) if held.facts.claims else held.facts,
        label=label,
        filtered=bool(label.filters),
        size=0,
        urgency=held.urgency,
        receipt=receipt,
    )
    addressee = to[0] if label.end_to_end else None
    if held.patches and not held.attachments:
        held.attachments = tuple([await _seal_patch(call, patch, statement, addressee) for patch in held.patches])
    return await heavy(
        held.size,
        call.sealer.seal,
        held.part,
        statement,
        formula=label.seal_to,
        end_to_end=addressee,
        attachments=held.attachments,
    )


async def _seal_patch(call: Call, patch: Patch, of: Statement, addressee: str | None) -> Envelope:
    """Seal a protected region to those who may read both the picture and every kind of region that it lies in."""
    call.node.keys.check_fresh(call.now)
    formulas = [formula for kind, formula in of.label.regions if kind in patch.kinds]
    formula = all_of(formulas if of.label.seal_to is None else [*formulas, of.label.seal_to])
    statement = of._replace(region_kinds=patch.kinds, receipt=None)
    part = Part("raw", patch.data)
    return await heavy(len(patch.data), call.sealer.seal, part, statement, formula=formula, end_to_end=addressee)
