"""The turns of a task, read from the store. Of a long task, only those that are new since this process last looked."""

import orjson
from cachetools import LRUCache

from partseal.core.echoes import Turn, Turns
from partseal.node.node import Node

VERSION = 2  # version 1 named no work

_WORTH_KEEPING = 8  # turns
_KEPT_BYTES = 16 << 20


class _Record:
    def __init__(self) -> None:
        self.turns = Turns()
        self.last = b""
        self.count = self.size = 0  # of all that is stored, with what callers other than the owner added


_kept: LRUCache[tuple[str, bytes], _Record] = LRUCache(_KEPT_BYTES, getsizeof=lambda record: record.size)


async def turns_of(node: Node, key: bytes) -> Turns:
    """Return the turns of the task's first owner."""
    # It is taken out meanwhile, so that no two calls add to it at once.
    record = _kept.pop(name := (node.name, key), None) or _Record()
    stored = await node.store.read(key, max(0, record.count - 1))
    # The last turn that is known is read again, which shows a record that has expired, was lost or was cut.
    if record.count and stored[:1] != [record.last]:
        record, stored = _Record(), await node.store.read(key)
    for each in stored[bool(record.count) :]:
        turn = read_turn(each)
        if not record.turns or turn.owner == record.turns[0].owner:
            record.turns.add(turn)
        record.last, record.count, record.size = each, record.count + 1, record.size + len(each)
    if record.count >= _WORTH_KEEPING and record.size <= _KEPT_BYTES:
        _kept[name] = record
    return record.turns.as_of_now()


def read_turn(record: bytes) -> Turn:
    version, *fields = orjson.loads(record)
    if version not in (1, VERSION):
        raise ValueError("unknown version")
    return Turn(*fields)
