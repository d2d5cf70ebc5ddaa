"""What an agent has read, kept for each of its contexts in the state store, and which of them a call belongs to.

Each call to the agent is a piece of *work*, named by the trace id that the agent is given. Work is linked to the
sessions that its request and reply name, and what is read in it goes to those. A session that a reply begins is linked
to that work instead, so that nothing is copied. Each is one map, whose size depends on how many differently protected
things were read, and not on how much.
"""

import re
import secrets
import time
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from functools import lru_cache
from typing import NamedTuple

from partseal.core.derivation import Derivation
from partseal.core.snapshot import Leg, Snapshot
from partseal.core.stages import Cleared
from partseal.core.steps import Spend
from partseal.model.errors import TooLarge, Unavailable
from partseal.model.label import Label, Taint
from partseal.model.principal import Principal
from partseal.policy.following import MAX_TAINTS, join, taints_of
from partseal.state import Store

OWN_SESSION, EVERYTHING = "own", "all"
UNTIL_SETTLED = b"1"  # the value for unfinished work. Any other is the time at which it counts as finished

in_process: ContextVar[tuple[str, str] | None] = ContextVar("partseal work", default=None)
"""The agent that this code runs for, and its work's `traceparent`. The middleware sets it for the transport."""

_TRACEPARENT = re.compile(r"00-(?!0{32})([0-9a-f]{32})-((?!0{16})[0-9a-f]{16}-[0-9a-f]{2})")
_LASTING = (OWN_SESSION, EVERYTHING)
_FOR_YEARS = 3650 * 86400
_MOST_NAMED = 64

# A field's first byte says what it is.
_ID = b"i1"  # the opaque id in the audit log. The 1 is this format's version
_TAINT = b"t"  # followed by its text; the value is the audit id of the latest read
_LINK = b"l"  # followed by the name of a map that this one belongs to
_SPENT = b"b"  # followed by a digest of what was released; the value is its bits and the release's name
_TABLE = b"n"  # followed by the id of a table of the values behind the agent's stand-ins
_CLAIM = b"c"  # followed by a nonce: somebody wants this trace id
_AFTER_LOSS = b"e"  # the time of the store's loss, if that was known and not accepted when this context began
_PURPOSE, _PATIENT, _ELSEWHERE = b"p", b"s", b"x"
_NO_FIELD = b"-"  # removing it only renews the map

Fields = Mapping[bytes, bytes]
Change = tuple[bytes, bytes, bytes | None]
_NOTHING: Fields = {}


class Summary(NamedTuple):
    derivation: Derivation = Derivation()
    id: str | None = None
    purpose: str | None = None
    patient: str | None = None  # the token


class Context:
    """The contexts of one agent that one call emits from and reads into. `summary` is as of the last `refresh`."""

    def __init__(self, store: Store, agent: str, life: float, names: Iterable[str], *, unlinked: bool = False) -> None:
        self._store, self.agent, self._life, self.unlinked = store, agent, life, unlinked
        self._maps: dict[str, Fields] = dict.fromkeys(names, _NOTHING)
        self._taken: object = None
        self._last_read = {**self._maps}
        self._summary: Summary | None = None
        self._new_id = ""  # for a context that does not exist yet
        self._beginning: tuple[str, Awaitable[list[dict[bytes, bytes]]]] | None = None
        self.listed: Mapping[str | None, Context] = {}  # for a list of tasks, the contexts of each

    @property
    def names(self) -> list[str]:
        """Those that reads go to: all but the maps that hold only links."""
        return self._names(self._maps)

    @property
    def summary(self) -> Summary:
        if self._summary is None:
            self._summary = self._summarised(self._last_read)
        return self._summary

    async def refresh(self, *, needed: bool = False, begun: tuple[str, str] | None = None) -> "Context":
        """Read what other calls and workers have added. With `needed`, a context that is lost is a refusal.

        `begun` is some work and the session that its reply names. If that session is new, its link is queued now, to
        share the commit that records its owner, and `link` waits for it.
        """
        names = [*self._maps]
        keys = [*map(self._key, [*names, *begun[1:]] if begun else names)]
        maps = await self._store.fields(*keys)
        is_new = begun is not None and not maps.pop()
        while names:
            self._maps.update(zip(names, maps, strict=True))
            if names := [*{link: None for fields in maps for link in _links(fields) if link not in self._maps}]:
                maps = await self._store.fields(*map(self._key, names))
        if (needed and any(map(self._is_lost, self._maps))) or (EVERYTHING in self._maps and self._store.lost_at):
            raise lost()
        if begun and is_new:
            self._begin(*begun)
        self._summarise()
        return self

    def is_gone(self, name: str) -> bool:
        return not self._maps[name] and name not in _LASTING

    def _is_lost(self, name: str) -> bool:
        """A store that went back to an older copy still has the context, but perhaps not its latest reads."""
        fields, lost_at = self._maps[name], self._store.lost_at
        return self.is_gone(name) or bool(lost_at and _ID in fields and fields.get(_AFTER_LOSS) != b"%r" % lost_at)

    def renew(self) -> None:
        """Keep these contexts for as long as their owner keeps the session, even if it sends nothing protected."""
        if kept := [name for name, fields in self._maps.items() if fields and name not in _LASTING]:
            self._store.update_soon([(self._key(name), _NO_FIELD, None) for name in kept], self._life)

    def stamp(self, leg: Leg) -> Leg:
        """Return the leg with what the audit log says of this context."""
        derives_from = tuple(sorted({*self.summary.derivation.reads.values()}))
        return leg._replace(context=self.summary.id, derives_from=derives_from)

    async def take(
        self,
        snapshot: Snapshot,
        leg: Leg,
        cleared: Cleared,
        *,
        patient: str | None = None,
        elsewhere: bool = False,
        more: Sequence[Change] | None = None,
    ) -> None:
        """Add what the agent is about to read. It must be durable first, or a crash would let it out unlabelled."""
        reader, taints = leg.recipient, list[Taint]()
        for label, origin in cleared.read:
            taints += taints_of(snapshot.policy, label, origin, reader)
            elsewhere |= origin.name != leg.sender.name
        if more is None and (not taints or self._taken == (cleared.audit_id, taints)):
            return
        had = self.summary.derivation.taints
        if len(had) + len(taints) > MAX_TAINTS and len(join([*had, *taints])) > MAX_TAINTS:
            raise TooLarge("label.too-large", "this context would derive from too many differently protected parts")
        said = {_ELSEWHERE: "1" if elsewhere and taints else None}
        if not self.unlinked or len(self.names) == 1:
            # Otherwise the call is for just one of these contexts, and the others keep their own purpose and patient.
            said |= {_PURPOSE: leg.purpose, _PATIENT: patient}
        fields = {_TAINT + taint.text.encode(): cleared.audit_id.encode() for taint in join(taints)}
        fields |= {key: value.encode() for key, value in said.items() if value}
        if more or not self._note_latest_read(fields):
            await self.add(fields, more or ())
        self._taken = cleared.audit_id, taints

    def _note_latest_read(self, fields: Fields) -> bool:
        """If the contexts lack only the audit id of this read, nothing need wait: a crash would lose no taint."""
        names = self.names
        for had in map(self._maps.__getitem__, names):
            if not all(key in had and (key[:1] == _TAINT or had[key] == value) for key, value in fields.items()):
                return False
        for name in names:
            changes = [(self._key(name), key, value) for key, value in fields.items() if key[:1] == _TAINT]
            self._store.update_soon(changes, _FOR_YEARS if name in _LASTING else self._life)
            self._maps[name] = {**self._maps[name], **fields}
        self._summarise()
        return True

    async def add(self, fields: Fields, more: Sequence[Change] = ()) -> None:
        """Add fields to each context, and make `more` changes in the same commit."""
        written: list[str] = []
        # Work may have been linked to a session since it was read. Then the session needs the same.
        while names := [name for name in self.names if name not in written]:
            lasting = names[0] in _LASTING
            names = [name for name in names if (name in _LASTING) == lasting]
            changes = [*more, *(change for name in names for change in self._merged(name, fields))]
            maps = await self._store.update(
                changes, _FOR_YEARS if lasting else self._life, read=[*map(self._key, names)]
            )
            self._maps.update(zip(names, maps, strict=True))
            written, more = [*written, *names], ()
            if any(link not in self._maps for fields in maps for link in _links(fields)):
                await self.refresh()
        self._summarise()

    async def link(self, work: str, sessions: Iterable[str]) -> None:
        """Make `work` part of these sessions too, with all that was read in it so far."""
        await self._await_beginning()
        if not (named := [name for name in sessions if name not in self._maps]):
            return
        if len(self._maps) + len(named) > _MOST_NAMED:
            raise Unavailable("context.too-many", f"one call may belong to {_MOST_NAMED} contexts")
        joined = await Context(self._store, self.agent, self._life, named).refresh()
        joined.renew()
        new = [name for name in joined.names if name not in self._maps]
        copied: Fields | None = None
        self._maps = joined._maps | self._maps | dict.fromkeys(new, _NOTHING)
        # A call out of the agent may add to the work until the link is there.
        while new and (known := self.known()) != copied:
            changes: list[Change] = [(self._key(work), _LINK + name.encode(), b"1") for name in new]
            changes += [(self._key(name), key, value) for name in new for key, value in known.items()]
            maps = await self._store.update(changes, self._life, read=[*map(self._key, self._maps)])
            self._maps, copied = dict(zip(self._maps, maps, strict=True)), known
        self._summarise()

    def _begin(self, work: str, session: str) -> None:
        if session not in self._maps:
            key = self._key(session)
            self._beginning = session, self._store.update([(key, _LINK + work.encode(), b"1")], self._life, read=[key])

    async def _await_beginning(self) -> None:
        if self._beginning is not None:
            (session, written), self._beginning = self._beginning, None
            (fields,) = await written
            # With more than this link, another call began the session at the same time, and the two must be joined.
            if len(fields) == 1:
                self._maps[session] = fields

    def known(self) -> dict[bytes, bytes]:
        """Return what has been read and released in these contexts, as fields to add to another."""
        maps = [fields for name, fields in self._maps.items() if name != EVERYTHING]
        return {key: value for fields in maps for key, value in fields.items() if key[:1] not in (_LINK, _CLAIM)}

    async def add_reads_of(self, other: "Context") -> None:
        await self.add({key: value for key, value in other.known().items() if key[:1] in (_TAINT, _ELSEWHERE, _TABLE)})

    async def tables(self) -> tuple[list[str], list[str]]:
        """Return the tables of pseudonyms that a call may draw on, and for each context the one that it adds to."""
        for name in self.names:
            if not _tables(self._maps[name]):
                alone = await Context(self._store, self.agent, self._life, [name]).refresh()
                if not any(map(_tables, alone._maps.values())):
                    # The log may have this id already.
                    alone._new_id = self._new_id if name == self.names[0] else alone._new_id
                    await alone.add({_TABLE + new_table().encode(): b"1"})
                self._maps |= alone._maps
                self._summarise()
        maps = [fields for context in (self, *self.listed.values()) for fields in context._maps.values()]
        written = {min(tables) for name in self.names if (tables := _tables(self._maps[name]))}
        return sorted({table for fields in maps for table in _tables(fields)}), sorted(written)

    def linking(self, work: str) -> list[Change]:
        """Return the changes that make new work part of these contexts."""
        return [(self._key(work), _LINK + name.encode(), b"1") for name in self.names if name not in (work, EVERYTHING)]

    async def spend(self, asked: Spend) -> bool:
        """Count a release against each context's budget for it. What is over the budget is not counted."""
        if not self.names:
            return asked.task in self.listed and await self.listed[asked.task].spend(asked)
        field, name = _SPENT + asked.key.encode(), asked.release.encode()
        if all(field in self._maps[each] for each in self.names):
            return True
        await self.add({field: b"%r %s" % (asked.bits, name)})
        for fields in self._maps.values():
            spent = [value.partition(b" ") for key, value in fields.items() if key[:1] == _SPENT]
            if sum(float(bits) for bits, _, release in spent if release == name) > asked.budget:
                await self._store.update([(self._key(each), field, None) for each in self.names], self._life)
                await self.refresh()
                return False
        return True

    def _merged(self, name: str, fields: Fields) -> Iterable[Change]:
        """Yield the changes that add `fields`. A taint is joined with one that differs only in its origins."""
        key, had = self._key(name), self._maps[name]
        if _ID not in had:
            yield key, _ID, (self._first_id() if name == self.names[0] else secrets.token_hex(8)).encode()
            if self._store.lost_at:
                yield key, _AFTER_LOSS, b"%r" % self._store.lost_at
        for field, value in fields.items():
            if field[:1] == _TAINT and field not in had:
                new = _taint(field)
                alike = [each for each in had if each[:1] == _TAINT and _taint(each)[:2] == new[:2]]
                field = _TAINT + join([new, *map(_taint, alike)])[0].text.encode()
                yield from ((key, each, None) for each in alike if each != field)
            # Many calls share a remembering agent's one context, and each has a purpose and a patient of its own.
            if had.get(field) != value and (name != EVERYTHING or field not in (_PURPOSE, _PATIENT)):
                yield key, field, value

    def _names(self, maps: Mapping[str, Fields]) -> list[str]:
        return [
            name
            for name, fields in maps.items()
            if (not fields or _ID in fields or not _links(fields)) and not (name == OWN_SESSION and self.unlinked)
        ]

    def _first_id(self) -> str:
        self._new_id = self._new_id or secrets.token_hex(8)
        return self._new_id

    def _summarise(self) -> None:
        """Most reads find nothing new, and after most writes nobody asks, so the work is left to `summary`."""
        if self._maps != self._last_read:
            self._last_read, self._summary = {**self._maps}, None

    def _summarised(self, maps: Mapping[str, Fields]) -> Summary:
        names = self._names(maps)
        if EVERYTHING not in maps and not any(maps.values()):
            return Summary(Derivation(unlinked=self.unlinked), self._first_id() if names else None)
        taints, reads, said = [], dict[tuple[str, Label], str](), dict[bytes, set[bytes]]()
        for fields in maps.values():
            for field, value in fields.items():
                if field[:1] == _TAINT:
                    taints.append(taint := _taint(field))
                    # An audit id begins with its time.
                    reads[taint[:2]] = max(value.decode(), reads.get(taint[:2], ""))
        for fields in map(maps.__getitem__, names):
            for field in fields.keys() & (_ID, _PURPOSE, _PATIENT):
                said.setdefault(field, set()).add(fields[field])
        elsewhere = EVERYTHING in maps or any(_ELSEWHERE in fields for fields in maps.values())
        ids = sorted(map(bytes.decode, said.get(_ID, ())))
        # Contexts that disagree on the purpose or the patient say nothing of it.
        purpose, patient = (
            said[each].pop().decode() if len(said.get(each, ())) == 1 else None for each in (_PURPOSE, _PATIENT)
        )
        ids += [self._first_id() for name in names[:1] if _ID not in maps[name]]
        named = "*" if len(ids) > _MOST_NAMED else " ".join(ids) or None
        return Summary(Derivation(join(taints), reads, elsewhere, self.unlinked), named, purpose, patient)

    def _key(self, name: str) -> bytes:
        return key_of(self.agent, name)


def key_of(agent: str, name: str) -> bytes:
    return f"read\0{agent}\0{name}".encode()


def unfinished_key(agent: str) -> bytes:
    return f"unfinished\0{agent}".encode()


def new_table() -> str:
    """Of two tables that calls made at once for one context, all later calls take the earlier."""
    return f"{time.time_ns():016x}{secrets.token_hex(8)}"


def session_name(task: str | None, session: str | None) -> str | None:
    return f"session {session}" if session else f"task {task}" if task else None


def work_of(traceparent: str | None) -> str | None:
    found = _TRACEPARENT.fullmatch((traceparent or "").strip())
    return found and f"work {found[1]}"


async def new_traceparent(store: Store, agent: str, wanted: str | None) -> str:
    """Return the `traceparent` for new work: the caller's own, unless that trace id has been used here before.

    So a caller that picks another's trace id neither joins that work nor adds to it.
    """
    if wanted and (work := work_of(wanted)):
        key, claim = key_of(agent, work), _CLAIM + secrets.token_bytes(8)
        if not (await store.fields(key))[0] and [*(await store.update([(key, claim, b"1")], 3600, read=[key]))[0]] == [
            claim
        ]:
            return wanted.strip()
    # With the time first, the newest work lies side by side in the store, and a commit writes fewer pages.
    ids = secrets.token_hex(20)
    return f"00-{int(time.time()) % 2**32:08x}{ids[:24]}-{ids[24:]}-01"


async def traceparent_for_a_fetch(store: Store, agent: str, wanted: str | None, work: str | None) -> str | None:
    """A call that begins no work is part of its task's `work`. Without one, the caller's trace must name no work."""
    if work is not None and work != work_of(wanted):
        return f"00-{work.removeprefix('work ')}-{secrets.token_hex(8)}-01"
    named = work_of(wanted)
    return wanted if named and (named == work or not (await store.fields(key_of(agent, named)))[0]) else None


async def context_of_own_call(store: Store, agent: Principal, life: float, traceparent: str | None) -> Context:
    """Return where a call out of the node's own agent comes from."""
    name, remembered = agent.name, remembered_by(agent)
    if work := work_of(traceparent):
        (fields,) = await store.fields(key_of(name, work))
        if _ID in fields or _links(fields):
            return await Context(store, name, life, [work, *remembered]).refresh(needed=True)
        if not fields:
            # The trace is the agent's own. A callee that calls back in it must not make it the id of other work.
            await store.update([(key_of(name, work), _CLAIM, b"1")], life)
    (ends,) = await store.fields(unfinished_key(name))
    unfinished = [*map(bytes.decode, ends)]
    # The call may as well come from the agent's own session, so it carries what was read there too.
    context = await Context(
        store, name, life, [*unfinished, OWN_SESSION, *remembered], unlinked=bool(unfinished)
    ).refresh()
    if store.lost_at is not None:
        raise lost()
    over = {work.decode() for work, end in ends.items() if end != UNTIL_SETTLED and float(end) < store.time()}
    if expired := [work for work in unfinished if work in over or context.is_gone(work)]:
        await store.update([(unfinished_key(name), work.encode(), None) for work in expired], life)
        return await context_of_own_call(store, agent, life, None)
    return context


def remembered_by(agent: Principal) -> list[str]:
    return [EVERYTHING] if "remembers:true" in agent.attributes else []


def derived_from_labels(snapshot: Snapshot, leg: Leg, labels: Iterable[Label], derivation: Derivation) -> Derivation:
    """Add the taints of what the leg's recipient once gave to its sender."""
    taints = [each for label in labels for each in taints_of(snapshot.policy, label, leg.recipient, leg.sender)]
    return derivation._replace(taints=join([*derivation.taints, *taints])) if taints else derivation


def lost() -> Unavailable:
    return Unavailable(
        "context.lost", "this node no longer knows what its agent has read here; see `partseal state status`"
    )


def _links(fields: Fields) -> list[str]:
    return [key[1:].decode() for key in fields if key[:1] == _LINK]


def _tables(fields: Fields) -> list[str]:
    return [key[1:].decode() for key in fields if key[:1] == _TABLE]


@lru_cache(maxsize=1024)
def _taint(field: bytes) -> Taint:
    return Taint.parse(field[1:].decode())
