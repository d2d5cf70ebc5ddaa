"""Who got a patient's data, or something that was made from it.

Callers choose message ids, so an id alone never ties an entry to a patient. These do:

- `named`: the entry has the patient's digest;
- `part`: it holds a sealed or signed part, known by its envelope's id, that was the patient's in another entry;
- `derived`: an agent let it out of a context in which it had read the patient's data, or it answers such a message.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

from partseal.audit import outcomes, terms
from partseal.audit.flows import ALL_CONTEXTS, contexts_of, enters_context, is_unlinked, leaves_context
from partseal.audit.outcomes import Step, batches
from partseal.audit.query import END, Filter, Logs
from partseal.audit.records import Record, name_of
from partseal.model.errors import InputError

Basis: TypeAlias = Literal["named", "part", "derived"]
_Claim: TypeAlias = tuple[Record, dict[int, Basis]]  # by place among the entry's parts
_DELEGATION = ("on_behalf_of", "acted_by")
_NO_ACCESS = ("carried", "sealed", "transform", "echo", "observed", *outcomes.SUMMARIES.values())


class Access(NamedTuple):
    """The patient's parts in one entry that had the same fate on their way to `reader`."""

    step: Step
    fate: str  # read; unknown; or why it was not read: denied, withheld, stopped or undelivered
    parts: list[dict[str, Any]]
    basis: Basis

    @property
    def record(self) -> Record:
        return self.step.record

    @property
    def reader(self) -> str:
        return self.step.reader or str(self.record.fields["node"])

    @property
    def what(self) -> list[str]:
        return [*dict.fromkeys(name_of(part) for part in self.parts)]

    @property
    def why(self) -> str:
        return str(self.record.detail.get("reason") or self.record.fields.get("purpose", "not stated"))

    @property
    def how(self) -> str:
        """request, reply, webhook, job, emergency or open."""
        if (event := str(self.record.fields["event"])) != "decision":
            return event
        is_job = any(part["outcome"] == "transform" and part.get("opened") for part in self.parts)
        return "job" if is_job else self.record.direction.replace("push", "webhook")

    @property
    def rule(self) -> str:
        """What let the reader have it, or kept it from them."""
        rules = [rule for part in self.parts for rule in part.get("rules", ())] or self.step.rules
        if self.fate not in ("read", "unknown"):
            return ", ".join(dict.fromkeys(rules))
        if self.record.fields.get("shadow"):
            return f"shadow mode, against {', '.join(dict.fromkeys(rules))}"
        if self.how == "emergency" or self.record.detail.get("emergency"):
            return "emergency access"
        if self.how == "job":
            return "a transformer's permit"
        return "; ".join(dict.fromkeys(map(_readers_rule, self.parts)))

    def as_json(self) -> dict[str, Any]:
        entry = self.record.as_json()
        return {
            "time": entry["time"],
            "reader": self.reader,
            "message_id": entry["message_id"] or self.parts[0].get("first_message_id"),
            "status": self.fate,
            "what": self.what,
            "why": self.why,
            "rule": self.rule,
            "how": self.how,
            "basis": self.basis,
            "sender": entry.get("origin"),
            **{name: entry.get(name) for name in (*_DELEGATION, "tool")},
            "destinations": entry.get("destinations", []),
            **{name: entry.get(name) for name in ("node", "id", "policy")},
        }


class PatientReport:
    """All of it is found first, and kept compactly. Ask `logs.coverage()` afterwards for what it rests on."""

    def __init__(self, logs: Logs, wanted: Filter) -> None:
        """`wanted` has the patient, and may have `since` and `until`."""
        if wanted.patient is None:
            raise InputError("give the patient's id")
        search = _Search(logs, wanted.patient)
        search.run()
        self._found = sorted(each for each in search.kept.values() if wanted.since <= each[0] < wanted.until)
        self.lookups = [each for each in search.lookups if wanted.since <= each.fields["time"] < wanted.until]
        self._delegations = search.delegations
        self.known = bool(search.bases)  # whether any message, at any time, named this patient

    def accesses(self, *fates: str) -> Iterator[Access]:
        """Yield the accesses with these fates, oldest first, or with none given all: also those that failed."""
        # A key that the authority released and the `open` that used it are one access.
        released: set[object] = set()
        for _, _, step, bases in self._found:
            stored = step.record
            step = step._replace(record=Record.read("", stored.number, stored.body, stored.log))
            for part in step.record.parts:
                step.record.fields.update(self._delegations.get(_sending(step.record, part), ()))
            for access in _accesses(step, bases):
                key = access.reader, access.parts[0].get("part_id")
                if access.fate == "read" and access.how == "emergency":
                    released.add(key)
                elif access.fate == "read" and step.record.detail.get("emergency") and key in released:
                    released.remove(key)
                    continue
                if not fates or access.fate in fates:
                    yield access


class _Search:
    """Each finding gives leads, which are followed many at a time until none is left."""

    def __init__(self, logs: Logs, patient: str) -> None:
        self._logs, self._patient = logs, patient
        self._digests = [logs.digests(log, patient) for log in range(len(logs.sources))]
        self.bases: dict[str, dict[int, Basis]] = {}  # by audit id
        self.kept: dict[str, tuple[int, str, Step, dict[int, Basis]]] = {}  # those that are accesses, unparsed
        self.lookups: list[Record] = []
        # Only the node that checked the caller's token records for whom it acts, and the reader may be beyond it.
        self.delegations: dict[object, dict[str, str]] = {}
        self._parts: dict[str, Basis] = {}
        self._contexts: dict[
            tuple[int, str, str], int
        ] = {}  # by log and a context's term: since when it holds the patient's data
        self._reads: set[str] = set()
        self._calls: set[object] = set()
        self._leads: dict[str, set[Any]] = defaultdict(set)

    def run(self) -> None:
        self._take(self._named())
        follow: dict[str, Callable[[list[Any]], Iterator[_Claim]]] = {
            "passed on": self._passed_on,
            "part": self._holding,
            "context": self._let_out,
            "read": self._deriving,
            "message": self._answering,
        }
        while kind := next((kind for kind in follow if self._leads[kind]), None):
            for leads in batches(sorted(self._leads.pop(kind))):
                self._take(follow[kind](leads))

    def _named(self) -> Iterator[_Claim]:
        for record in self._logs.oldest(Filter(patient=self._patient)):
            if record.fields["event"] == "log-read":
                self.lookups.append(record)
            self._leads["passed on"] |= {part["part_id"] for part in record.parts if _is_passed_on(record, part)}
            yield record, _own_parts(record, "named")

    def _passed_on(self, part_ids: Iterable[str]) -> Iterator[_Claim]:
        """A part that was made for another patient stays theirs, whoever is named by a message that passes it on."""
        unclaimed = {*part_ids} - self._parts.keys()
        for record in self._having(terms.PART, unclaimed):
            if self._names_another(record):
                unclaimed -= {part.get("part_id") for part in record.parts if not _is_passed_on(record, part)}
        self._parts |= dict.fromkeys(unclaimed, "part")
        return self._holding(unclaimed)

    def _holding(self, part_ids: Iterable[str]) -> Iterator[_Claim]:
        for record in self._having(terms.PART, part_ids):
            found = ((at, self._parts.get(part.get("part_id", ""))) for at, part in enumerate(record.parts))
            yield record, {at: basis for at, basis in found if basis}

    def _let_out(self, leads: Iterable[tuple[int, str, str]]) -> Iterator[_Claim]:
        by_log: dict[int, dict[tuple[str, str], int]] = defaultdict(dict)
        for lead in leads:
            by_log[lead[0]][lead[1:]] = self._contexts[lead]
        for log, since in by_log.items():
            since[terms.CONTEXT, ALL_CONTEXTS] = earliest = min(since.values())
            for record in self._logs.within(log, Filter(earliest, any_of=frozenset(since))):
                if any(since.get(term, END) <= record.fields["time"] for term in terms.searchable(record.fields)):
                    yield from self._if_derived(record)

    def _deriving(self, reads: Iterable[str]) -> Iterator[_Claim]:
        """A read can pass to another context, as when a message refers to a task of another session."""
        for record in self._having(terms.SOURCE, reads):
            if len(contexts_of(record)) == 1 and not self._names_another(record):
                self._enter(record)
            yield from self._if_derived(record)

    def _answering(self, message_ids: Iterable[str]) -> Iterator[_Claim]:
        """Yield replies, a transformer's outputs and listed tasks. A model or a tool has no context to show these."""
        is_theirs: dict[object, bool] = {}  # for each call, its latest request
        for record in self._having(terms.MESSAGE, message_ids):
            fields, call = record.fields, _call(record, record.fields.get("message_id"))
            if "message_id" not in fields:
                listed = (_call(record, part.get("first_message_id")) in self._calls for part in record.parts)
                yield record, {at: "derived" for at, theirs in enumerate(listed) if theirs}
            elif fields["event"] == "decision" and record.direction == "request":
                if record.passed and record.parts and "next" not in fields:
                    is_theirs[call] = fields["id"] in self._reads
            elif is_theirs.get(call) and fields["event"] in ("decision", "receipt"):
                yield record, _own_parts(record, "derived")

    def _if_derived(self, record: Record) -> Iterator[_Claim]:
        """A call that is tied to no one context, and that states another patient, is taken at its word."""
        fields = record.fields
        untied = record.direction == "request" and (fields.get("own_session") or is_unlinked(record))
        if leaves_context(record) and not (untied and self._names_another(record) and "patient_unstated" not in fields):
            yield record, _own_parts(record, "derived")

    def _take(self, claims: Iterable[_Claim]) -> None:
        for batch in batches(filter(self._is_news, claims)):
            for step in outcomes.steps(self._logs, (record for record, _ in batch)):
                self._note(step, self.bases[step.record.fields["id"]])

    def _is_news(self, claim: _Claim) -> bool:
        record, bases = claim
        had = self.bases.get(record.fields["id"], {})
        if is_news := not bases.keys() <= had.keys():
            self.bases[record.fields["id"]] = bases | had
        return is_news

    def _note(self, step: Step, bases: dict[int, Basis]) -> None:
        record, fields, parts = step.record, step.record.fields, step.record.parts
        for at, basis in bases.items():
            if (part_id := parts[at].get("part_id")) and part_id not in self._parts:
                self._parts[part_id] = "derived" if basis == "derived" else "part"
                self._leads["part"].add(part_id)
            if part_id and "on_behalf_of" in fields:
                self.delegations[_sending(record, parts[at])] = {name: fields.get(name, "") for name in _DELEGATION}
        if "next" in fields and record.passed and step.status not in ("stopped", "undelivered"):
            self._logs.expect(fields["next"])
        if accesses := _accesses(step, bases):
            self.kept[fields["id"]] = (
                fields["time"],
                fields["id"],
                step._replace(record=record._replace(fields={})),
                bases,
            )
        is_read = fields["event"] == "decision" and any(each.fate in ("read", "unknown") for each in accesses)
        if is_read:
            self._reads.add(fields["id"])
            if enters_context(record):
                self._enter(record)
                self._leads["read"].add(fields["id"])
        if "message_id" in fields and (is_read or record.direction == "reply"):
            self._calls.add(_call(record, fields["message_id"]))
            self._leads["message"].add(fields["message_id"])

    def _enter(self, record: Record) -> None:
        """Note that the entry's contexts hold the patient's data from now on."""
        # An agent's own session serves every patient in turn, so only its calls that state none are looked at.
        kind = terms.UNSTATED if record.fields.get("own_session") else terms.CONTEXT
        for context in contexts_of(record):
            if record.fields["time"] < self._contexts.get(lead := (record.log, kind, context), END):
                self._contexts[lead] = record.fields["time"]
                self._leads["context"].add(lead)

    def _having(self, kind: str, values: Iterable[str]) -> Iterator[Record]:
        return self._logs.oldest(Filter(any_of=frozenset((kind, value) for value in values)))

    def _names_another(self, record: Record) -> bool:
        return record.fields.get("patient") not in (None, *self._digests[record.log])


def _accesses(step: Step, bases: dict[int, Basis]) -> list[Access]:
    """A hand-over to the next node is no access, since that node's log says who got it."""
    record, parts, by_fate = step.record, step.record.parts, defaultdict(list)
    if step.status == "withheld" or (record.passed and "next" in record.fields):
        return []
    for at in sorted(bases):
        fate = step.fate(parts[at])
        if fate not in _NO_ACCESS and (fate != "unknown" or parts[at].get("opened")):
            by_fate[fate].append(at)
    return [
        Access(step, fate, [parts[at] for at in places], max((bases[at] for at in places), key="derived".__ne__))
        for fate, places in by_fate.items()
    ]


def _own_parts(record: Record, basis: Basis) -> dict[int, Basis]:
    return {at: basis for at, part in enumerate(record.parts) if not _is_foreign(record, part)}


def _is_foreign(record: Record, part: dict[str, Any]) -> bool:
    """Say whether the part was made by somebody else, or for another message, as a listed task's parts are."""
    is_listed = "message_id" not in record.fields and "first_message_id" in part and record.direction == "reply"
    return is_listed or _is_passed_on(record, part)


def _is_passed_on(record: Record, part: dict[str, Any]) -> bool:
    message_id, origin = record.fields.get("message_id"), record.fields.get("origin")
    made_for = part.get("first_message_id", message_id), part.get("origin", origin)
    return "part_id" in part and record.fields["event"] != "receipt" and made_for != (message_id, origin)


def _sending(record: Record, part: dict[str, Any]) -> object:
    return part.get("part_id"), record.fields.get("message_id"), record.direction, record.ends


def _call(record: Record, message_id: str | None) -> object:
    return record.log, message_id, record.ends


def _readers_rule(part: dict[str, Any]) -> str:
    label = part["label"]
    needs = [f"readers {each}" for each in label.get("readers", ())]
    needs += [f"confidentiality {label['confidentiality']}"] if "confidentiality" in label else []
    needs += [f"compliance {each}" for each in label.get("compliance", ())]
    return f"{'+'.join(label.get('declarations', ())) or 'undeclared'}: {', '.join(needs) or 'any known principal'}"
