"""The values behind stand-ins, kept encrypted in the state store: one table for each writer and context."""

import hmac
import time
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from hashlib import blake2b

import orjson
from nacl.secret import Aead

from partseal.content.matching import TAG_LENGTH, TAG_LETTERS
from partseal.content.pseudonyms import MAX_VALUES, Original, Pseudonyms, kinds_of
from partseal.core.message import Item, Message
from partseal.model.label import Label
from partseal.node.call import Call
from partseal.node.contexts import Change, Context, new_table, session_name
from partseal.node.exchange import heavy
from partseal.policy.language import Policy

_PADDING = 64
_FRESH = 60  # for how many seconds a value's time of use is not written again


def table_of(call: Call, *, like: "Table | None" = None) -> "Table | None":
    """Return an empty table for the leg's sender, or None if the policy pseudonymises nothing."""
    kinds = _kinds(call.snapshot.policy)
    return Table(call, kinds, like.id if like else new_table()) if kinds and call.leg.sender.known else None


class Table:
    """Until it is tied to a context, it stores nothing, and its stand-ins are stable for as long as its `id` is."""

    def __init__(self, call: Call, kinds: frozenset[str], table: str) -> None:
        self.id, self.pseudonyms = table, Pseudonyms(kinds, self._tag)
        self._store, self._life = call.node.store, call.node.config.limits.task_life
        self._writer, self._agent = call.leg.sender.name, call.leg.recipient.name
        secret, writer = call.snapshot.sealer.keyring.digest_key, self._writer.encode()
        self._tag_key = blake2b(writer, key=secret, person=b"partseal tag", digest_size=32).digest()
        self._box = Aead(blake2b(writer, key=secret, person=b"partseal values", digest_size=32).digest())
        self._prefix = (
            b"pseudonyms 1\0" + blake2b(writer, key=secret, person=b"partseal table", digest_size=16).digest()
        )
        self._stored: dict[str, dict[bytes, bytes]] = {}  # by table: each tag's time of use, and its ciphertext
        self._opened: dict[bytes, Original] = {}
        self._written: Sequence[str] = ()
        self._sessions: set[str] | None = None  # those of an A2A caller that are known to lead here

    async def of_context(self, context: Context) -> None:
        """For what this node's own agent writes. It may be called again, to take in what other calls have added."""
        tables, self._written = await context.tables()
        self.id = min(self._written, default=self.id)
        await self._load(tables)

    async def of_caller(self, request: Message, *, a2a: bool) -> None:
        """For what a plain peer writes. An A2A caller's first message learns its context only from the reply."""
        names = [*filter(None, [session_name(None, request.session), session_name(request.task, None)])]
        self._sessions = set() if a2a else None
        keys = [*map(self._session_key, names or ([] if a2a else [""]))]
        maps = await self._store.fields(*keys)
        self.id = min(_tables(maps), default=self.id)
        if keys:
            # Reading back gives calls that began together the same table.
            maps = await self._store.update([(key, self.id.encode(), b"1") for key in keys], self._life, read=keys)
        tables = _tables(maps) or [self.id]
        self.id = min(tables)
        self._written = [self.id]
        await self._load(tables)

    async def with_signed_known(self, request: Message) -> Message:
        """A signed block cannot take a stand-in. One that goes back unchanged to its own author needs none."""
        signed = {at: self._signed_key(item) for at, item in enumerate(request.items) if item.fixed}
        known = {at for at, fields in zip(signed, await self._store.fields(*signed.values()), strict=True) if fields}
        items = [item._replace(known=(Label(),)) if at in known else item for at, item in enumerate(request.items)]
        return request._replace(items=items) if known else request

    async def answered(self, reply: Message) -> None:
        """Note a reply's signed blocks, and lead the tasks and contexts that it names to this table."""
        if signed := [(self._signed_key(item), b"signed", b"1") for item in reply.items if item.fixed]:
            await self._store.update(signed, self._life)
        if self._sessions is not None and not reply.listing:
            names = {
                name
                for task, session in reply.creates
                for name in (session_name(task, None), session_name(None, session))
                if name and name not in self._sessions
            }
            await self._store.update([(self._session_key(name), self.id.encode(), b"1") for name in names], self._life)
            self._sessions |= names

    async def save(self) -> None:
        """Store the values that were used. Past the bound, those that were used longest ago go."""
        now, used, changes = int(time.time()), self.pseudonyms.used, list[Change]()
        for table in self._written if used else ():
            stored, key = self._stored.setdefault(table, {}), self._prefix + table.encode()
            new = {tag.encode(): self._sealed(tag, now) for tag in used if not self._is_stored(stored, tag, now)}
            if new:
                stored |= new
                oldest = sorted((field for field in stored if field.decode() not in used), key=stored.__getitem__)
                over = len(stored) - MAX_VALUES
                gone = [field for rank, field in enumerate(oldest) if rank < over or self._expired(stored[field], now)]
                changes += [(key, field, value) for field, value in (new | dict.fromkeys(gone)).items()]
                for field in gone:
                    del stored[field]
        if changes:
            await self._store.update(changes, self._life)

    def _tag(self, value: str) -> str:
        number = int.from_bytes(hmac.digest(self._tag_key, f"{self.id}\0{value}".encode(), "sha256"))
        base = len(TAG_LETTERS)
        return "".join(TAG_LETTERS[number // base**place % base] for place in range(TAG_LENGTH))

    async def _load(self, tables: Sequence[str]) -> None:
        maps = await self._store.fields(*(self._prefix + table.encode() for table in tables))
        changed = [stored for table, stored in zip(tables, maps, strict=True) if stored != self._stored.get(table)]
        self._stored = {table: {**stored} for table, stored in zip(tables, maps, strict=True)}
        await heavy(1024 * sum(map(len, changed)), self._open, changed)

    def _open(self, maps: Iterable[Mapping[bytes, bytes]]) -> None:
        now = time.time()
        for tag, record in (each for stored in maps for each in stored.items()):
            if record not in self._opened and not self._expired(record, now):
                kind, value, taints = orjson.loads(self._box.decrypt(record[8:], tag + record[:8]))
                original = self._opened[record] = Original(kind, value, tuple(taints))
                self.pseudonyms.add(tag.decode(), original)

    def _sealed(self, tag: str, now: int) -> bytes:
        original, when = self.pseudonyms.originals[tag], now.to_bytes(8)
        plain = orjson.dumps([*original])
        record = when + self._box.encrypt(plain + b" " * (-len(plain) % _PADDING), tag.encode() + when)
        self._opened[record] = original
        return record

    def _is_stored(self, stored: Mapping[bytes, bytes], tag: str, now: int) -> bool:
        record = stored.get(tag.encode(), b"")
        return self._opened.get(record) == self.pseudonyms.originals[tag] and int.from_bytes(record[:8]) + _FRESH > now

    def _expired(self, record: bytes, now: float) -> bool:
        return int.from_bytes(record[:8]) + self._life < now

    def _signed_key(self, item: Item) -> bytes:
        digest = hmac.digest(self._tag_key, b"\0" + item.part.as_bytes(), "sha256")
        return self._session_key(f"signed {digest.hex()}")

    def _session_key(self, name: str) -> bytes:
        return self._prefix + f"\0{self._agent}\0{name}".encode()


@lru_cache(maxsize=4)
def _kinds(policy: Policy) -> frozenset[str]:
    return kinds_of(policy.filters.values())


def _tables(maps: Iterable[Mapping[bytes, bytes]]) -> list[str]:
    return sorted({field.decode() for fields in maps for field in fields})
