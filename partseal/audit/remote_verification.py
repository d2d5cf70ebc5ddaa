"""Read the whole of a log that somebody else keeps. Unlike a search, this shows an entry that is left out."""

from collections.abc import Callable

from partseal.audit.coverage import Gap
from partseal.audit.inspection import Damage
from partseal.audit.questions import Conditions
from partseal.audit.remote import RemoteLog
from partseal.audit.store import BLOCK


def read_through(log: RemoteLog, advance: Callable[[int], object]) -> None:
    """Raise Damage unless each signed entry is given and proven, or was pruned on the record."""
    first, size = max(log.head.first, 1), log.size()
    due, pruned = first, 0
    for record in log.having(Conditions(), first - 1, size, False, 0):
        if isinstance(record, Gap):
            raise Damage("edited", str(record).removeprefix(log.node).lstrip(",: "), record.first)
        if record.number != due:
            break
        if record.fields["event"] == "prune" and isinstance(through := record.detail.get("through"), int):
            pruned = max(pruned, through)
        due += 1
        advance(1)
    if due <= size:
        raise Damage("removed", f"entry {due:,} was removed, or is held back", due)
    if first - 1 > pruned:
        raise Damage("removed", f"entry {pruned + 1:,} was removed, or is held back", pruned + 1)
    for block in range((first - 1) // BLOCK, (size + BLOCK - 1) // BLOCK):
        if damage := log.inspect(block):
            raise Damage(*damage)
