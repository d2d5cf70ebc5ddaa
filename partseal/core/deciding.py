"""From `Labelled` to `Decided`: ask the engine about each item on its whole path, and give it a fate.

A fate is prepared here, so that the record can say what will leave. Nothing is opened.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal, NamedTuple

from partseal.core.derivation import blame, check_disclosure
from partseal.core.echoes import digest_of
from partseal.core.regions import cut_regions, face_objection
from partseal.core.sealing import Audience, bundle_asides, enclose, permit_for
from partseal.core.snapshot import Leg, Snapshot
from partseal.core.stages import Course, Decided, DecidedItem, Fate, Labelled, LabelledItem
from partseal.core.steps import Steps, decision_on
from partseal.model.errors import SYNC, Denied, Refused, Unavailable
from partseal.model.label import OBLIGATIONS, Decision, PartPath
from partseal.model.principal import Principal
from partseal.policy.destinations import PUBLIC

_STRAIGHT = Course()
_WITHHELD = Decision("denied")


class Destination(NamedTuple):
    """`plain` is an agent or a plain peer, `node` the next node, and `store` a wait here for other pieces."""

    kind: Literal["plain", "node", "store"]
    courses: Mapping[int, Course] = {}  # by position
    opens: bool = False  # this node may open sealed parts for the recipient: it is an edge
    withholds: bool = True  # a notice can take an item's place
    private: bool = False  # the recipient's own edge is known to be at the far end
    audience: Audience | None = None
    onward: tuple[Principal, ...] = ()  # those whom the recipient, a tool, passes it on to. Each must be a reader too
    fetches: bool = False  # the recipient fetches a URL part, and so tells the URL to whoever serves it


def decide(snapshot: Snapshot, leg: Leg, labelled: Labelled, to: Destination) -> Steps[Decided]:
    objections = [] if labelled.objection is None else [labelled.objection]
    if not (leg.sender.known and leg.recipient.known and all(node.known for node in leg.nodes)):
        # The engine judges only items, so this is what stops a stranger's calls and replies that have none.
        objections.append(Denied("principal.unknown", "the policy does not know the sender, the recipient or a node"))
    if to.onward:
        objections += yield from check_disclosure(snapshot, leg, labelled.message.tool, to.onward)
    denials = [] if snapshot.shadow else [*objections]
    items, passes_on = [], to.onward or to.fetches
    for item in labelled.items:
        course = to.courses.get(item.position, _STRAIGHT)
        path, decision, denial = answer = yield from _ask(snapshot, leg, item, course)
        if passes_on and denial is None and item.notice is None:
            path, decision, denial = (yield from _ask_onward(snapshot, leg, item, course, to)) or answer
        if item.label.regions and denial is None and to.kind != "store":
            denial = face_objection(snapshot, item, decision)
            decision = decision._replace(outcome="denied", rules=denial.rules) if denial else decision
        fate: Fate = "notice" if item.notice else "echo" if item.echo_of else "sealed"
        if denial is not None:
            withholds = to.withholds and may_withhold(snapshot, labelled, item)
            if snapshot.shadow and course.job is None:
                # Shadow mode does not reach as far as a job, which hands over a key.
                objections.append(denial)
            elif withholds and not snapshot.shadow:
                item, fate = item._replace(notice=denial.rule), "notice"
            else:
                if (
                    item.label.taints
                    and not denials
                    and (cause := (yield from blame(labelled.derivation, item.label, path, denial.rules)))
                ):
                    denial.reason = "; ".join(filter(None, (denial.reason, cause)))
                denials.append(denial)
                fate = "refused"
        items.append(DecidedItem(item, decision, path, fate))
    shadowed = tuple(dict.fromkeys(rule for each in objections for rule in each.rules))
    decided = Decided(labelled, snapshot, leg, items, denials[0] if denials else None, shadowed)
    return decided if denials or to.kind == "store" else _prepared(decided, to)


def may_withhold(snapshot: Snapshot, labelled: Labelled, item: LabelledItem) -> bool:
    """Say whether a denied item becomes a notice, and does not refuse its message."""
    return item.role != "content" or item.is_echo or labelled.message.listing or snapshot.policy.withhold_denied


def _ask(
    snapshot: Snapshot, leg: Leg, item: LabelledItem, course: Course
) -> Steps[tuple[PartPath, Decision, Denied | None]]:
    nodes, recipient, job = leg.nodes if course.nodes is None else course.nodes, leg.recipient, course.job
    forwarded = item.envelope is not None and recipient.name not in item.envelope.statement.to
    if job is not None and job.transformer in nodes:
        # A part with a job is decided as far as its transformer. The outputs are decided from there.
        nodes, recipient = nodes[: nodes.index(job.transformer)], job.transformer
    transform = job and job.transform
    path = PartPath(item.origin, nodes, recipient, item.purpose, forwarded, item.homeward, transform, item.urgency)
    if item.notice is not None:
        return path, _WITHHELD, None
    decision = yield from decision_on(item.label, path, item.size, item.blocked, item.facts.types if job else ())
    if not OBLIGATIONS.issuperset(decision.obligations):
        raise Unavailable("engine.unavailable", "the decision has an obligation that this node cannot fulfil")
    denial = item.objection
    if decision.outcome == "readable" and not (denial or course.objection or item.label.regions):
        return path, decision, None
    if denial is None and decision.outcome == "denied" and (course.objection is None or item.blocked):
        reason = snapshot.policy.denial_reason(item.label, item.facts, decision.rules)
        if not reason and not item.purpose and "purpose.not-allowed" in decision.rules:
            reason = "no purpose is stated: give purpose_of_use in the metadata, or set purpose at the caller's edge"
        denial = Denied(decision.rules[0], reason, rules=decision.rules)
    elif denial is None and item.role != "content" and not _may_read_whole(item, decision):
        denial = Denied("reader.not-allowed")
    if (denial := denial or course.objection) is not None:
        denial.part = item.position if item.role == "content" else None
        decision = decision._replace(outcome="denied", rules=denial.rules)
    return path, decision, denial


def _ask_onward(
    snapshot: Snapshot, leg: Leg, item: LabelledItem, course: Course, to: Destination
) -> Steps[tuple[PartPath, Decision, Denied] | None]:
    """Return the first denial for somebody to whom the recipient would pass the item on."""
    fetched = to.fetches and item.label.taints and item.part is not None and item.part.kind == "url"
    for onward in (*to.onward, PUBLIC) if fetched else to.onward:
        path, decision, denial = yield from _ask(snapshot, leg._replace(recipient=onward), item, course)
        if denial is not None or decision.outcome != "readable":
            denial = denial or Denied("reader.not-allowed", part=item.position)
            denial.reason = f"{leg.recipient.name} would pass it on to {onward.name}"
            return path, decision._replace(outcome="denied", rules=denial.rules), denial
    return None


def _may_read_whole(aside: LabelledItem, decision: Decision) -> bool:
    """An aside has no sealed form for a relay to hold, and no region can be cut from a picture inside it."""
    hidden = {kind for kind, _ in aside.label.regions}.difference(decision.regions)
    pictures = any(each.startswith(("image/", "video/")) for each in aside.facts.sniffed)
    return decision.outcome == "readable" and not (hidden and pictures)


def _prepared(decided: Decided, to: Destination) -> Decided:
    snapshot, leg, labelled = decided.snapshot, decided.leg, decided.labelled
    items, issued = [], []
    for each in decided.items:
        if each.fate != "sealed":
            items.append(each)
            continue
        job = to.courses.get(each.item.position, _STRAIGHT).job
        try:
            if job is not None and "permit" in each.decision.obligations:
                item = enclose(snapshot, leg, each, to.audience)
                if item.permit is None:
                    issued.append(permit := permit_for(snapshot, leg, item, job))
                    item = item._replace(permit=permit)
                each = each._replace(item=item, fate="job" if to.kind == "plain" else "sealed")
            elif to.kind == "plain":
                each = _for_plain_recipient(decided, each, to)
            elif each.item.role == "content":
                each = each._replace(item=enclose(snapshot, leg, each, to.audience))
        except Refused as error:
            error.part = each.item.position
            if not isinstance(error, Denied):
                raise
            return replace(decided, denial=error)
        items.append(each)
    if to.kind == "node" and labelled.bundles is None:
        items, bundles = bundle_asides(snapshot, leg, items, private=to.private)
        labelled = replace(labelled, bundles=bundles)
    return Decided(labelled, snapshot, leg, items, None, decided.shadowed, issued)


def _for_plain_recipient(decided: Decided, each: DecidedItem, to: Destination) -> DecidedItem:
    """Plaintext for a reader, an envelope for a relay, and a notice where this node has no key for a reader."""
    snapshot, leg = decided.snapshot, decided.leg
    item, decision, path, _, _ = each
    envelope, relays = item.envelope, "relays:true" in leg.recipient.attributes and item.role == "content"
    if item.part is not None and decision.outcome != "sealed":
        item = cut_regions(snapshot, item, decision) if item.role == "content" else item
        assert item.part is not None
        return DecidedItem(item, decision, path, "plain", digest_of(snapshot, item.part))
    if envelope is not None and (
        not envelope.sealed or (decision.outcome != "sealed" and to.opens and snapshot.sealer.can_open(envelope))
    ):
        return each._replace(fate="plain")
    if decision.outcome == "sealed" or (decision.outcome == "denied" and relays):
        return each._replace(item=enclose(snapshot, leg, each, None))
    if decision.outcome == "denied":
        # Shadow mode cannot let through what it cannot open, so it does what enforcement would.
        denial = Denied(decision.rules[0], "shadow mode has no key for this part", rules=decision.rules)
        withholds = may_withhold(snapshot, decided.labelled, item)
    elif leg.recipient.name == snapshot.node:
        denial = Denied("part.unopenable", f"this node's keys do not fit the part; if the policy is newer, {SYNC}")
        withholds = item.is_echo or item.role != "content"
    else:
        denial, withholds = Denied("part.sealed"), True
    if not withholds:
        raise denial
    return each._replace(item=item._replace(notice=denial.rule), fate="notice")
