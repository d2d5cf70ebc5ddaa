"""Whether what an open stream has carried would still be allowed, under a newer policy."""

from collections.abc import Iterable, Sequence

from partseal.core.deciding import Destination, decide
from partseal.core.message import Message
from partseal.core.snapshot import Leg, Snapshot
from partseal.core.stages import Decided, Labelled, LabelledItem
from partseal.core.steps import Steps, label_for
from partseal.model.label import Label

MAX_KINDS = 256


class Carried:
    """One direction of a stream: a part of each kind that it has let through, without the content."""

    def __init__(self) -> None:
        self._kinds: dict[object, LabelledItem] = {}

    def add(self, decided: Decided) -> None:
        for item, decision, *_ in decided.items:
            if item.role == "content" and decision.outcome != "denied" and not (item.is_echo or item.notice):
                key = item.origin.name, item.label, item.facts[:4], item.purpose, item.urgency
                if key not in self._kinds:
                    self._kinds[key] = LabelledItem(*item[:7], urgency=item.urgency)
                    if len(self._kinds) > MAX_KINDS:
                        del self._kinds[next(iter(self._kinds))]

    def decide_again(self, snapshot: Snapshot, leg: Leg) -> Steps[Decided]:
        """Nothing is prepared or recorded. The result's `denial` says whether the stream must end."""
        items: Sequence[LabelledItem] = ()
        for item in [*self._kinds.values()]:
            known = item.origin.name in snapshot.policy.principals or item.origin.name == snapshot.peer.name
            origin = snapshot.principal(item.origin.name) if known else item.origin
            items = (*items, item._replace(origin=origin, label=(yield from label_for(item.facts))))
        return (yield from decide(snapshot, leg, Labelled(Message(None), items), Destination("store")))


def already_sent(leg: Leg, labels: Iterable[Label]) -> Labelled:
    """Return a message with no content, to ask whether what a session holds under these labels may go further."""
    return Labelled(Message(None), [LabelledItem(0, leg.sender, label=each, purpose=leg.purpose) for each in labels])
