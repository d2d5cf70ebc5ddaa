"""A log's stored Merkle tree and checkpoints.

A block's tile holds its leaf hashes. Once it is full it also holds the hash of each perfect subtree that ends with it,
lowest first, so that any proof reads only a few tiles.
"""

from contextlib import suppress

from partseal.audit.checkpoints import SIGNATURE, Checkpoint, Verifier, origin_of
from partseal.audit.merkle import HASH_SIZE, node_hash, root_of, split
from partseal.audit.signers import Signer
from partseal.audit.store import BLOCK, Store
from partseal.model.errors import Denied


class Tree:
    def __init__(self, store: Store) -> None:
        self._store = store

    def size(self) -> int:
        """Return how many entries the tree covers. The newest may not be in it yet."""
        last = self._store.run("SELECT block, length(leaves) FROM tiles ORDER BY block DESC LIMIT 1")
        return last[0][0] * BLOCK + (last[0][1] or 0) // HASH_SIZE if last else 0

    def subtree(self, start: int, end: int) -> bytes:
        """Return the hash of a range of leaves that is a node of some tree. Denied if its hashes are gone."""
        width = end - start
        if width >= BLOCK and width.bit_count() == 1:
            level = (width // BLOCK).bit_length() - 1
            return _hashes(self.nodes(end // BLOCK - 1), level, 1)
        if width < BLOCK:
            return root_of(_hashes(self.leaves(start // BLOCK), start % BLOCK, width))
        middle = split(start, end)
        return node_hash(self.subtree(start, middle), self.subtree(middle, end))

    def leaves(self, block: int) -> bytes:
        return self._bytes("SELECT CAST(leaves AS {bytes}) FROM tiles WHERE block = ?", block)

    def nodes(self, block: int) -> bytes:
        return self._bytes("SELECT CAST(nodes AS {bytes}) FROM tiles WHERE block = ?", block)

    def latest(self) -> Checkpoint | None:
        note = self._bytes("SELECT CAST(note AS {bytes}) FROM checkpoints ORDER BY serial DESC LIMIT 1")
        return Checkpoint.parse(note) if note else None

    def cosigned(self) -> list[Checkpoint]:
        """Return the checkpoint that each witness last cosigned, as the node keeps it."""
        return [Checkpoint.parse(note) for (note,) in self._store.run("SELECT CAST(note AS {bytes}) FROM cosigned")]

    def grow(self, size: int) -> None:
        """Take the entries up to `size` into the tree, and index each block that they fill."""
        while self.size() < size:
            with self._store.locked():
                if (have := self.size()) < size:
                    self._extend(have, min(size, (have // BLOCK + 1) * BLOCK))

    def start(self, key: Signer, now: int) -> None:
        """Sign a new log while it is empty, so that a log with entries and no checkpoint is a damaged one."""
        if self._is_new():
            checkpoint = signed(self._unsigned(0), key, now)
            with self._store.locked():
                if self._is_new():
                    self._insert(checkpoint)

    def sign(self, key: Signer, now: int, earlier: Checkpoint | None = None) -> Checkpoint:
        """Sign all the entries so far. Denied if that would contradict the stored checkpoint, or `earlier`."""
        self.grow(self._store.size())
        with self._store.locked():
            draft, latest = self._draft(earlier)
            self._replace(latest, checkpoint := signed(draft, key, now), key)
        return checkpoint

    def draft(self, earlier: Checkpoint | None) -> tuple[Checkpoint, Checkpoint | None]:
        """Begin `sign` for a key that is too slow to use under the lock. Also return the stored checkpoint."""
        self.grow(self._store.size())
        with self._store.locked():
            return self._draft(earlier)

    def keep(self, checkpoint: Checkpoint, after: Checkpoint | None, key: Signer) -> None:
        """Store a signed draft, unless another process has meanwhile stored one that covers as much."""
        with self._store.locked():
            latest = self.latest()
            if latest is None or latest == after or latest.size < checkpoint.size:
                self._draft(checkpoint)  # the log may have been replaced meanwhile
                self._replace(latest, checkpoint, key)

    def due_nodes(self, block: int, leaves: bytes) -> bytes:
        """Return what a full tile's `nodes` must be, given the tiles before it."""
        end, width, nodes = (block + 1) * BLOCK, BLOCK, [root_of(_hashes(leaves, 0, BLOCK))]
        while end % (2 * width) == 0:
            nodes.append(node_hash(self.subtree(end - 2 * width, end - width), nodes[-1]))
            width *= 2
        return b"".join(nodes)

    def _is_new(self) -> bool:
        return not self._store.size() and not self._store.run("SELECT 1 FROM checkpoints LIMIT 1")

    def _unsigned(self, size: int) -> Checkpoint:
        return Checkpoint.unsigned(origin_of(self._store.node), size, self.subtree(0, size))

    def _draft(self, earlier: Checkpoint | None) -> tuple[Checkpoint, Checkpoint | None]:
        size, latest = self.size(), self.latest()
        for before in {earlier or latest, latest}:
            if not before or before.size > self._store.size() or self.subtree(0, before.size) != before.root:
                raise Denied("audit.inconsistent", "the log no longer holds what was signed before")
        return self._unsigned(size), latest

    def _replace(self, latest: Checkpoint | None, checkpoint: Checkpoint, key: Signer) -> None:
        self._insert(checkpoint)
        # One checkpoint a block is kept. So is any that this key did not sign, for a verifier to judge.
        if latest and latest.size // BLOCK == checkpoint.size // BLOCK:
            with suppress(Denied):
                latest.verified([Verifier(checkpoint.origin, SIGNATURE, bytes(key.verify_key))])
                self._store.run("DELETE FROM checkpoints WHERE serial = (SELECT max(serial) - 1 FROM checkpoints)")

    def _insert(self, checkpoint: Checkpoint) -> None:
        sql = "INSERT INTO checkpoints SELECT coalesce(max(serial), 0) + 1, ? FROM checkpoints"
        self._store.run(sql, checkpoint.to_bytes())

    def _extend(self, have: int, size: int) -> None:
        block, full = have // BLOCK, size % BLOCK == 0
        start = block * BLOCK
        # A full block is read from its start, since the index needs the terms of all of it.
        after = max(start, min(have, self._store.first() - 1)) if full else have
        hashes, terms, earliest, latest = self._store.digest_of(after, size)
        leaves = self.leaves(block) + _hashes(hashes, have - after, size - have)
        self._store.run(
            "INSERT INTO tiles VALUES (?, ?, ?)"
            " ON CONFLICT (block) DO UPDATE SET nodes = excluded.nodes, leaves = excluded.leaves",
            block,
            self.due_nodes(block, leaves) if full else b"",
            _hashes(leaves, 0, size - start),
        )
        if full:
            self._store.post(block, sorted(set(terms.split())))
            self._store.run("INSERT INTO blocks VALUES (?, ?, ?)", block, earliest, latest)

    def _bytes(self, sql: str, *values: object) -> bytes:
        found = self._store.run(sql, *values)
        return (found[0][0] or b"") if found else b""


def signed(draft: Checkpoint, key: Signer, now: int) -> Checkpoint:
    return draft.signed(key).cosigned(draft.origin, key, now)


def _hashes(stored: bytes, first: int, count: int) -> bytes:
    found = stored[first * HASH_SIZE : (first + count) * HASH_SIZE]
    if len(found) != count * HASH_SIZE:
        raise Denied("audit.inconsistent", "entries or hashes are missing from the log; run `partseal audit verify`")
    return found
