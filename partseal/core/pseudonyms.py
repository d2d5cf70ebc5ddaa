"""Put real values back in a cleared reply, for the party that wrote them and for nobody else.

It comes after the filters, which therefore judge only what the reply's own author wrote.
"""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial

from partseal.audit.entry import Entry
from partseal.content import charsets
from partseal.content.pseudonyms import Pseudonyms, Restorer
from partseal.content.sniffing import is_textual
from partseal.core.labeller import MAX_RUNS
from partseal.core.message import Item
from partseal.core.runs import INHERITING
from partseal.core.snapshot import Leg, Snapshot
from partseal.core.stages import Cleared, Sent
from partseal.core.steps import Steps, commit
from partseal.model.label import Taint
from partseal.model.part import SEALED_MEDIA_TYPE, Json, Part
from partseal.policy.following import claim_of


class Restoring:
    """For the replies to one request. `pseudonyms` are those of its sender, in its context."""

    def __init__(self, pseudonyms: Pseudonyms) -> None:
        self._pseudonyms = pseudonyms
        self._runs: dict[Hashable, Restorer] = {}
        self._of: str | None = None  # the decision whose first restored values are on record
        self._uncounted = 0

    def restore(self, snapshot: Snapshot, leg: Leg, cleared: Cleared) -> Steps[Cleared]:
        """Return the reply with its values, and with their labels among what its recipient reads."""
        tags: list[str] = []
        sent = [self._restored(each, cleared.message.items[each.item.position], tags) for each in cleared.sent]
        if tags and self._of is None:
            self._of = cleared.audit_id
            yield from commit(self._entry(snapshot, leg, len(tags)))
        else:
            self._uncounted += len(tags)
        parts: dict[int, list[Part]] = {}
        for item, delivered, *_ in sent:
            assert delivered is not None
            parts.setdefault(item.position, []).append(delivered)
        self._pseudonyms.used.update(tags)
        taints = sorted({taint for tag in {*tags} for taint in self._pseudonyms.originals[tag].taints})
        read = [(claim_of(map(Taint.parse, taints)), leg.recipient)] if taints else []
        return replace(cleared, parts=[*parts.values()], sent=sent, read=[*cleared.read, *read])

    def close(self, snapshot: Snapshot, leg: Leg) -> Entry | None:
        """Return the entry that counts the values of a stream's later events."""
        count, self._uncounted = self._uncounted, 0
        return self._entry(snapshot, leg, count) if count else None

    def _entry(self, snapshot: Snapshot, leg: Leg, count: int) -> Entry:
        return leg.entry(snapshot, "restore", detail={"of": self._of or "", "values": count})

    def _restored(self, sent: Sent, given: Item, tags: list[str]) -> Sent:
        item, part = sent.item, sent.delivered
        assert part is not None
        if item.notice or given.fixed or item.role == "secret" or part.media_type == SEALED_MEDIA_TYPE:
            return sent
        kind, content, media_type, filename, metadata = part
        if kind == "data":
            content = self._value(content, tags)
        elif kind == "url":
            content = self._pseudonyms.restorer(url=True).restore(content, tags)
        elif kind == "text":
            content = self._restorer(given).restore(content, tags)
        elif all(map(is_textual, item.facts.types)) and charsets.read(content[:4], media_type).encoding == "utf-8":
            text = self._restorer(given).restore(content.decode(errors="surrogateescape"), tags)
            content = text.encode(errors="surrogateescape")
        # What is under `partseal` is the origin's signature, which holds only for the part with its stand-ins.
        unsigned = {key: value for key, value in (metadata or {}).items() if key != "partseal"} or None
        restored = Part(kind, content, media_type, self._value(filename, tags), self._value(unsigned, tags))
        return sent if restored == part._replace(metadata=unsigned) else sent._replace(delivered=restored)

    def _restorer(self, given: Item) -> Restorer:
        if (chunk := given.chunk) is None:
            return self._pseudonyms.restorer()
        earlier = self._runs.pop(chunk.run, None)
        restorer = self._runs[chunk.run] = (chunk.join in INHERITING and earlier) or self._pseudonyms.restorer()
        if len(self._runs) > MAX_RUNS:
            del self._runs[next(iter(self._runs))]
        return restorer

    def _value(self, value: Json, tags: list[str]) -> Json:
        restored = partial(self._value, tags=tags)
        if isinstance(value, str):
            return self._pseudonyms.restorer().restore(value, tags)
        if isinstance(value, list):
            return [*map(restored, value)]
        if isinstance(value, dict):
            # A key that would become the same as another keeps its stand-in, so that no value is lost.
            members: dict[str, Json] = {}
            for key, each in value.items():
                name = restored(key)
                members[key if name in value or name in members else name] = restored(each)
            return members
        return value
