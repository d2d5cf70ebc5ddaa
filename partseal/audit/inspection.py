"""Compare a log's entries with its tree, and with every column and index that a query relies on."""

import hmac
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NoReturn

from partseal.audit.encoding import tag_of
from partseal.audit.merkle import HASH_SIZE, leaf_hash
from partseal.audit.records import Record
from partseal.audit.store import BLOCK, SEGMENT, Store, StoreFailed
from partseal.audit.terms import terms_of
from partseal.audit.tree import Tree
from partseal.model.errors import Denied

_UNSIGNED_SPAN = 600 * 10**6


class Damage(Exception):
    def __init__(self, kind: str, text: str, entry: int | None = None) -> None:
        self.kind, self.text, self.entry = kind, text, entry


def stored_entry(store: Store, number: int, digest_key: bytes | None) -> tuple[bytes | None, str | None]:
    """Return an entry's bytes as they are now, if there are any, and in words what is wrong with them."""
    sql = "SELECT CAST(hash AS {bytes}), CAST(tag AS {bytes}), CAST(body AS {bytes}) FROM entries WHERE number = ?"
    try:
        if not (rows := store.run(sql, number)):
            return None, "The log does not hold this entry: it was removed, pruned, or never written."
        at = (number - 1) % BLOCK * HASH_SIZE
        in_tree = Tree(store).leaves((number - 1) // BLOCK)[at : at + HASH_SIZE]
    except StoreFailed as error:
        return None, f"This entry cannot be read: {error.reason}."
    leaf, tag, body = (each or b"" for each in rows[0])
    if leaf_hash(body) != leaf or in_tree not in (b"", leaf):
        return body, "This is not the entry that was written here. Do not trust what it says."
    if digest_key and not hmac.compare_digest(tag_of(digest_key, leaf), tag):
        return body, "This node did not write this entry. Do not trust what it says."
    return body, None


class Inspection:
    """Looks at the entries that the log has when this is made. The first `signed` are under a good checkpoint."""

    def __init__(self, store: Store, digest_key: bytes | None, signed: int) -> None:
        self._store, self._digest_key, self._signed = store, digest_key, signed
        self._tree = Tree(store)
        self._indexed = store.indexed()
        self._covered = self._tree.size()
        self.size = store.size()
        self.first = store.first()
        self._pruned = 0
        self._unsigned_since: int | None = None
        self._postings: tuple[int, dict[int, set[str]]] = (-1, {})
        sql = "SELECT CAST(hash AS {bytes}) FROM entries WHERE number > ? AND number <= ?"
        self._sightings = {leaf: 0 for (leaf,) in store.run(sql, signed, signed + BLOCK)}

    def check_tiles(self) -> None:
        """Check the stored inner hashes, through which the checkpoints were compared, against the leaves."""
        for block in range(self._covered // BLOCK):
            leaves = self._tree.leaves(block)
            if len(leaves) != BLOCK * HASH_SIZE or self._tree.nodes(block) != self._tree.due_nodes(block, leaves):
                first, last = block * BLOCK + 1, (block + 1) * BLOCK
                raise Damage("rewritten", f"the tree over entries {first:,} to {last:,} was changed", first)
        if self._indexed > (full := self._covered // BLOCK):
            raise Damage("index", "the search index has blocks that the tree does not", full * BLOCK + 1)

    def check_entries(self, advance: Callable[[int], object]) -> None:
        if self.first < 1:
            raise Damage("inserted", "an entry was inserted before entry 1", 1)
        for block in range((self.first - 1) // BLOCK, (self.size + BLOCK - 1) // BLOCK):
            advance(self.check_block(block))
        if self.first - 1 > self._pruned:
            self._removed(self._pruned + 1)
        if self.size < self._covered:
            self._removed(self.size + 1)

    def check_block(self, block: int) -> int:
        start = block * BLOCK
        first, last = max(start + 1, self.first), min(start + BLOCK, self.size)
        leaves = self._tree.leaves(block)
        rows = self._store.run(
            "SELECT number, time, CAST(terms AS TEXT), CAST(hash AS {bytes}), CAST(tag AS {bytes}),"
            " CAST(body AS {bytes}) FROM entries WHERE number > ? AND number <= ? ORDER BY number",
            first - 1,
            last,
        )
        posted, earliest, latest = self._index_of(block) if block < self._indexed else (None, 0, 2**63)
        for number, row in enumerate(rows, first):
            if row[0] != number:
                self._removed(number)
            leaf, at = leaf_hash(row[5] or b""), (number - start - 1) * HASH_SIZE
            if number <= self._covered and leaf != leaves[at : at + HASH_SIZE]:
                self._out_of_place(number, leaf, leaves[at:])
            fields = self._check_row(number, leaf, row)
            terms = terms_of(fields)
            if row[1] != fields["time"] or set((row[2] or "").split()) != terms:
                raise Damage("column", f"the time or search terms of entry {number:,} are not the entry's own", number)
            if not earliest <= fields["time"] <= latest or not (posted is None or terms <= posted):
                raise Damage("index", f"the search index hides entry {number:,}", number)
        if len(rows) <= last - first:
            self._removed(first + len(rows))
        return len(rows)

    def _check_row(self, number: int, leaf: bytes, row: Any) -> dict[str, Any]:
        if leaf != row[3]:
            raise Damage("edited", f"entry {number:,} was edited", number)
        if self._digest_key and not hmac.compare_digest(tag_of(self._digest_key, leaf), row[4] or b""):
            raise Damage("inserted", f"entry {number:,} was not written by this node", number)
        if leaf in self._sightings:
            self._sightings[leaf] += 1
            if self._sightings[leaf] > 1:
                raise Damage("inserted", f"entry {number:,} is a copy of an earlier one", number)
        try:
            fields = Record.read(self._store.node, number, row[5]).fields
        except Denied:
            raise Damage("unreadable", f"entry {number:,} is not a version 1 entry", number) from None
        if number > self._signed:
            self._unsigned_since = self._unsigned_since or fields["time"]
            if fields["time"] - self._unsigned_since > _UNSIGNED_SPAN:
                text = f"the node wrote for over ten minutes after entry {self._signed:,}, and no checkpoint covers it"
                raise Damage("unsigned", text, self._signed + 1)
        elif fields["event"] == "prune" and isinstance(through := fields.get("detail", {}).get("through"), int):
            self._pruned = max(self._pruned, through)
        return fields

    def _index_of(self, block: int) -> tuple[set[str], int, int]:
        segment = block // SEGMENT
        if self._postings[0] != segment:
            by_block: dict[int, set[str]] = defaultdict(set)
            self._postings = segment, by_block
            for term, holder in self._store.run("SELECT term, block FROM postings WHERE segment = ?", segment):
                by_block[holder].add(term)
        times = self._store.run("SELECT earliest, latest FROM blocks WHERE block = ?", block)
        earliest, latest = times[0] if times and all(type(each) is int for each in times[0]) else (0, -1)
        return self._postings[1][block], earliest, latest

    def _removed(self, number: int) -> NoReturn:
        raise Damage("removed", f"entry {number:,} was removed", number)

    def _out_of_place(self, number: int, found: bytes, leaves: bytes) -> NoReturn:
        leaves += self._tree.leaves((number - 1) // BLOCK + 1)
        expected, later = leaves[:HASH_SIZE], leaves[HASH_SIZE:]
        [(now,)] = self._store.run("SELECT min(number) FROM entries WHERE hash = ? AND number > ?", expected, number)
        if now is None and found in later:
            self._removed(number)
        if now is None:
            raise Damage("edited", f"entry {number:,} was edited", number)
        if now == number + 1 and found not in later:
            raise Damage("inserted", f"an entry was inserted as number {number:,}", number)
        raise Damage("reordered", f"entry {number:,} was moved, and now stands at {now:,}", number)
