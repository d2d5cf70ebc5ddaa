"""Turn what arrived into labelled parts. A carried label is only a claim: it is joined with what this node finds."""

import re
from collections.abc import Sequence

from partseal.content.sniffing import media_matches
from partseal.crypto.envelope import Envelope, attach
from partseal.model.errors import Denied, Malformed, Refused
from partseal.model.formula import fold
from partseal.model.label import UNSTATED, Facts, Label, PartPath, Transform
from partseal.model.part import SEALED_MEDIA_TYPE, Json, Part
from partseal.model.principal import Principal
from partseal.node.exchange import heavy
from partseal.node.pipeline.call import Call
from partseal.node.pipeline.held import Held
from partseal.protocols.a2a.document import Document

_HARMLESS = re.compile(r"H{8}-H{4}-H{4}-H{4}-H{12}|H{32}|[01]\.[0-9]".replace("H", "[0-9a-fA-F]"))
_FREE_TEXT = Facts("text/plain")


async def take_part(
    call: Call,
    index: int,
    part: Part,
    sender: Principal,
    *,
    earlier: Held | None = None,
    claims: tuple[Label, ...] = (),
) -> Held:
    """Label and filter a part from a plain peer or agent. `earlier` is the chunk that it continues."""
    try:
        if (envelope := _carried_envelope(part)) is not None:
            await heavy(envelope.body_size, call.sealer.verify, envelope)
            if sender.name not in envelope.holders:
                raise Denied("part.not-yours", "only a recipient of a signed part may pass it on")
            held = await take_envelope(call, index, envelope)
            held.given = part
            return held
        content = call.engine.policy.content
        weight = call.loose if part.kind == "data" else len(part.content) + call.loose
        facts, clean = await heavy(weight, content.survey, part, claims)
        if earlier is not None:
            facts = join_facts(earlier.facts, earlier.label, facts)
        label = await call.engine.label(facts)
        blocked, redactions = False, 0
        if label.filters and not clean:
            part, blocked, redactions = await heavy(weight, content.filter, part, label.filters)
        if redactions and facts.categories:
            # Categories travel outside the seal. The filters leave alone those that the policy names.
            bare = Part("text", "", metadata={"content_category": [*facts.categories]})
            facts = facts._replace(categories=content.facts(content.filter(bare, label.filters).part).categories)
    except Refused as error:
        error.part = index
        raise
    data = part.as_bytes()
    size = len(data) if earlier is None else len(data) + earlier.size
    held = Held(index, sender, call.purpose, label, facts, size, part, None, blocked, redactions, given=part)
    if part.metadata and isinstance(urgency := part.metadata.get("urgency"), str):
        held.urgency = "high" if fold(urgency.strip()) == "high" else None
    return held


async def take_envelope(call: Call, index: int, envelope: Envelope) -> Held:
    """Label a part whose signatures hold, from its statement alone."""
    statement = envelope.statement
    origin = call.principal(statement.origin)
    claims: tuple[Label, ...] = (statement.label,)
    if statement.receipt is None:
        check_speaker(call, statement.signer, origin, index)
    else:
        await _check_output(call, index, envelope, origin)
        claims += (statement.receipt.input.label,)
    for handover in envelope.handovers:
        check_speaker(call, handover.signer, call.principal(handover.holder), index)
    label = await call.engine.label(statement.facts._replace(claims=claims))
    if not _sealed_enough(envelope, label):
        raise Denied("label.lowered", "the part is sealed more weakly than the policy asks", part=index)
    if label.filters and not statement.filtered and envelope.sealed:
        raise Denied("part.unfiltered", "the part was sealed without being filtered", part=index)
    held = Held(index, origin, statement.purpose, label, statement.facts, statement.size, urgency=statement.urgency)
    held.envelope, held.attachments = envelope, envelope.attachments
    return held


def check_known(call: Call) -> None:
    """The rules judge only parts, so this is what stops a stranger's calls and replies that have none."""
    if not (call.sender.known and call.recipient.known and all(node.known for node in call.nodes)):
        objection(call, Denied("principal.unknown", "the policy does not know the sender, the recipient or a node"))


def check_speaker(call: Call, signer: str, principal: Principal, index: int | None = None) -> None:
    if signer != principal.name and not call.principal(signer).may_speak_for(principal):
        raise Denied("sender.not-spoken-for", "a node signed for a peer without `speaks-for`", part=index)


def join_facts(known: Facts, label: Label, found: Facts) -> Facts:
    """Return what was found, with what was known before. A file's later chunks no longer show its type."""
    stated = known.stated if found.stated == UNSTATED else found.stated
    types = {*known.sniffed, *found.sniffed}
    if known.stated not in (stated, UNSTATED):
        types.add(known.stated)
    return Facts(
        stated,
        tuple(sorted(types)),
        tuple(sorted({*known.categories, *found.categories})),
        tuple(sorted({*known.detected, *found.detected})),
        (*found.claims, label),
    )


def is_weaker(carried: Label, joined: Label) -> bool:
    """Say whether joining `carried` with what was found made it ask for more."""
    return joined != carried and carried != joined._replace(
        declarations=carried.declarations,
        undeclared=carried.undeclared,
        filters=carried.filters,
        emergency=carried.emergency,
    )


async def filter_text(call: Call, document: Document, parts: Sequence[Held]) -> None:
    """Pass metadata, names and error text through the filters for plain text, and those of the document's parts."""
    names = (await call.engine.label(_FREE_TEXT)).filters
    for held in parts:
        if held.label.filters != names:
            names = tuple(sorted({*names, *held.label.filters}))
    scrub = call.engine.policy.content.scrub

    def change(value: Json) -> Json:
        value, blocked, embedded = scrub(value, names)
        if blocked:
            objection(call, Denied("content.blocked", "a filter found something outside the parts"))
        if embedded:
            objection(call, Denied("metadata.holds-file", "a file is encoded outside the parts; send it as a part"))
        return value

    await heavy(call.loose, document.map_text, change)
    # An id cannot be redacted without breaking the call.
    if names and (chosen := [each for each in document.identifiers() if not _HARMLESS.fullmatch(each)]):
        value, blocked, _ = scrub(chosen, names)
        if blocked or value != chosen:
            call.unfit_ids = True
            objection(call, Denied("content.blocked", "a filter found something in an id, which cannot be redacted"))


def objection(call: Call, denial: Denied) -> None:
    """Raise a denial by the policy, or in shadow mode keep it for the record."""
    if not call.node.config.shadow:
        raise denial
    call.shadowed += tuple(rule for rule in denial.rules if rule not in call.shadowed)


def _carried_envelope(part: Part) -> Envelope | None:
    if part.kind == "raw" and part.media_type and part.media_type.lower() == SEALED_MEDIA_TYPE:
        return Envelope.from_bytes(part.content)
    if part.metadata and isinstance(ours := part.metadata.get("partseal"), dict) and "proof" in ours:
        if not isinstance(ours["proof"], str):
            raise Malformed("part.malformed", "metadata.partseal.proof must be a string")
        rest = {key: value for key, value in part.metadata.items() if key != "partseal"}
        return attach(ours["proof"], part._replace(metadata=rest or None))
    return None


def _sealed_enough(envelope: Envelope, label: Label) -> bool:
    if label.sealed and not envelope.sealed:
        return False
    if label.end_to_end and envelope.end_to_end not in envelope.statement.to:
        return False
    needed, used = label.seal_to, envelope.formula
    return needed is None or needed == used or (used is not None and {*needed.conjuncts()} <= {*used.conjuncts()})


async def _check_output(call: Call, index: int, output: Envelope, origin: Principal) -> None:
    """Judge again the job that made a transformer's output, under this node's own policy."""
    statement = output.statement
    assert statement.receipt is not None
    source, permit = statement.receipt.input, statement.receipt.permit
    check_speaker(call, source.signer, origin, index)
    label = await call.engine.label(source.facts._replace(claims=(source.label,)))
    job = Transform(permit.operation, statement.facts.types)
    path = PartPath(origin, (), call.principal(statement.signer), source.purpose, transform=job)
    decision = await call.engine.decide(label, path, source.size, took=source.facts.types)
    if decision.outcome != "transform" or not all(
        any(media_matches(allowed, each) for allowed in permit.produces) for each in job.produces
    ):
        raise Denied("transform.not-permitted", "the policy does not allow the job that made this part", part=index)
