"""Labels follow the data: what an agent emits carries the taints of what it has read, unless a release lifts them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import orjson

from partseal.core.message import Item, Message
from partseal.core.snapshot import Leg, Snapshot
from partseal.core.steps import Spend, Steps, decision_on, label_for
from partseal.model.errors import Denied
from partseal.model.label import ASIDE, Facts, Label, Outcome, PartPath, Taint
from partseal.model.principal import Principal
from partseal.policy.destinations import PUBLIC
from partseal.policy.following import claim_of, disclosed, release_for

_UNLINKED = (
    "; this call has no traceparent from the edge, so it counts as part of all of the agent's unfinished work. "
    "To pass trace headers on, start the agent with `partseal run --config FILE -- opentelemetry-instrument COMMAND`, "
    "with the packages that docs/frameworks.md lists"
)


class Derivation(NamedTuple):
    """What an agent has read in the context from which it emits."""

    taints: tuple[Taint, ...] = ()
    reads: Mapping[tuple[str, Label], str] = {}  # by a taint's declaration and needs: the audit id of the latest
    from_elsewhere: bool = False  # it has read more than the recipient itself sent
    unlinked: bool = False

    @property
    def claims(self) -> tuple[Label, ...]:
        return (claim_of(self.taints),) if self.taints else ()

    def may_echo(self, item: Item) -> bool:
        """A new answer that equals a sent part is derived, or a caller could offer "yes" and "no" and get one back."""
        return item.in_place or not (self.taints and self.from_elsewhere)


def onward_of(snapshot: Snapshot, leg: Leg, message: Message) -> tuple[Principal, ...]:
    """Return those whom the recipient, a tool or a model, would pass the message on to."""
    named = message.tool and snapshot.policy.destinations(leg.recipient, message.tool, message.arguments)
    return (*(named or ()), *[PUBLIC] * message.passes_on)


def check_disclosure(
    snapshot: Snapshot, leg: Leg, tool: str | None, onward: Sequence[Principal]
) -> Steps[list[Denied]]:
    """A tool such as `share_file` sends data that its caller only names. Each destination must be a reader of that."""
    for taint in disclosed(snapshot.policy, leg.recipient, tool):
        for reader in onward:
            if (yield from _outcome((taint,), PartPath(leg.recipient, (), reader, leg.purpose))) != "readable":
                cause = f'{leg.recipient.name} would disclose "{taint.declaration}" to {reader.name}'
                return [Denied("reader.not-allowed", cause)]
    return []


def released(
    snapshot: Snapshot, leg: Leg, message: Message, item: Item, derivation: Derivation, counts: dict[bytes, int]
) -> Steps[tuple[Item, tuple[Label, ...], tuple[str, float]] | None]:
    """Return the item as a release lets it out, its claims, and the release's name and bits. Else return None.

    A release is spent only where it is needed and enough. `counts` holds how often this call has released each value,
    so that fetching a task again spends nothing more.
    """
    kind, value, media_type, filename, metadata = item.part
    if kind != "data" or filename or metadata or media_type not in (None, "application/json"):
        return None
    if (found := release_for(snapshot.policy, derivation.taints, leg.sender, value)) is None:
        return None
    (release, left, value), needed = found, False
    for reader in (leg.recipient, *onward_of(snapshot, leg, message)):
        path = PartPath(leg.sender, leg.nodes, reader, leg.purpose)
        if (yield from _outcome(left, path)) == "denied":
            return None
        needed |= (yield from _outcome(derivation.taints, path)) != "readable"
    if not needed:
        return None
    said = orjson.dumps([leg.message_id, item.task, release.name, value])
    counts[said] = counts.get(said, 0) + 1
    key = snapshot.digest(b"%d %s" % (counts[said], said))
    if not (yield Spend(release.name, release.bits, release.budget, key, item.task)):
        return None
    return (
        item._replace(part=item.part._replace(content=value)),
        (claim_of(left),) if left else (),
        (release.name, release.bits),
    )


def blame(derivation: Derivation, label: Label, path: PartPath, rules: tuple[str, ...]) -> Steps[str]:
    """Return words that name the reads for which an item is denied, or "" if it is denied for what it is itself."""
    causes = []
    bars_a_job = {*label.inherited_restricted} - {*label.declarations} if "transform.not-permitted" in rules else ()
    for taint in map(Taint.parse, label.taints):
        if taint.declaration in bars_a_job or (yield from _outcome((taint,), path)) != "readable":
            what = f'"{taint.declaration}"' if taint.declaration else "a part with its sender's own `security`"
            read = derivation.reads.get(taint[:2])
            causes.append(f"{what}, read in audit entry {read}" if read else what)
    if not causes:
        return ""
    return f"it derives from {' and '.join(causes[:4])}" + _UNLINKED * derivation.unlinked


def _outcome(taints: tuple[Taint, ...], path: PartPath) -> Steps[Outcome]:
    label = yield from label_for(Facts(ASIDE, claims=(claim_of(taints),)))
    return (yield from decision_on(label, path._replace(echo=False, transform=None))).outcome
