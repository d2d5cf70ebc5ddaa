"""Clear a codec's message by hand, with no policy and no node."""

from partseal.core.stages import Cleared, LabelledItem, Sent
from partseal.model.label import Label
from partseal.model.part import notice
from partseal.model.principal import Principal

WITHHELD = "[withheld by partseal: reader.not-allowed]"


def cleared(message, change=lambda item: item.part, *, label=lambda item: Label(), no_store=False):
    """`change` gives the part that is delivered in an item's place, or None to withhold it."""
    sent = []
    for position, item in enumerate(message.items):
        part, rule = change(item), "reader.not-allowed"
        labelled = LabelledItem(position, Principal("agent"), item.role, label(item), notice=None if part else rule)
        sent.append(Sent(labelled, part or notice(rule), None))
    return Cleared(message, "audit", sent=sent, no_store=no_store)
