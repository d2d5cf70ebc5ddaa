"""The Merkle tree of RFC 6962: roots, proofs of inclusion and consistency, and their checks. No I/O."""

from collections.abc import Callable, Sequence
from hashlib import sha256
from typing import TypeAlias

from partseal.model.errors import Denied

HASH_SIZE = 32
EMPTY_ROOT = sha256().digest()

# Gives the hash of the leaves from `start` up to, but not including, `end`.
Subtree: TypeAlias = Callable[[int, int], bytes]


def leaf_hash(body: bytes) -> bytes:
    return sha256(b"\0" + body).digest()


def node_hash(left: bytes, right: bytes) -> bytes:
    return sha256(b"\1" + left + right).digest()


def root_of(hashes: bytes) -> bytes:
    """Return the root over hashes that lie end to end."""
    pair = 2 * HASH_SIZE
    while len(hashes) > HASH_SIZE:
        paired = len(hashes) - len(hashes) % pair
        level = [sha256(b"\1" + hashes[at : at + pair]).digest() for at in range(0, paired, pair)]
        hashes = b"".join(level) + hashes[paired:]
    return hashes or EMPTY_ROOT


def split(start: int, end: int) -> int:
    """Return where a range of two or more leaves divides: after the largest power of two that is short of it."""
    return start + (1 << (end - start - 1).bit_length() - 1)


def inclusion_proof(subtree: Subtree, index: int, size: int) -> list[bytes]:
    return [subtree(start, end) for start, end in _siblings(index, size)]


def verify_inclusion(leaf: bytes, index: int, size: int, proof: Sequence[bytes], root: bytes) -> None:
    """Raise Denied unless `leaf` is at `index` in the tree of this size and root."""
    if not 0 <= index < size or any(len(each) != HASH_SIZE for each in (leaf, *proof)):
        raise Denied("audit.not-included", "the proof is not well formed")
    siblings = _siblings(index, size)
    if len(proof) != len(siblings):
        raise Denied("audit.not-included", "the proof has the wrong length")
    for (start, _), sibling in zip(siblings, proof, strict=True):
        leaf = node_hash(leaf, sibling) if start > index else node_hash(sibling, leaf)
    if leaf != root:
        raise Denied("audit.not-included", "the entry is not in the signed tree")


def consistency_proof(subtree: Subtree, old: int, new: int) -> list[bytes]:
    if old in (0, new):
        return []
    return [subtree(start, end) for start, end in _consistency_nodes(old, new) if (start, end) != (0, old)]


def verify_consistency(old: int, old_root: bytes, new: int, new_root: bytes, proof: Sequence[bytes]) -> None:
    """Raise Denied unless the new tree starts with the old one. An empty old tree proves nothing, and is refused."""
    if not 0 < old <= new or any(len(each) != HASH_SIZE for each in proof):
        raise Denied("audit.inconsistent", "the proof is not well formed")
    shared, *siblings = _consistency_nodes(old, new)
    hashes = [old_root, *proof] if shared == (0, old) else proof
    if len(hashes) != len(siblings) + 1:
        raise Denied("audit.inconsistent", "the proof has the wrong length")
    before = after = hashes[0]
    for (start, _), sibling in zip(siblings, hashes[1:], strict=True):
        if start >= old:
            after = node_hash(after, sibling)
        else:
            before, after = node_hash(sibling, before), node_hash(sibling, after)
    if (before, after) != (old_root, new_root):
        raise Denied("audit.inconsistent", "the new tree does not start with the old one")


def _siblings(index: int, size: int) -> list[tuple[int, int]]:
    """Return the ranges beside the path from a leaf to the root, lowest first."""
    start, end, ranges = 0, size, []
    while end - start > 1:
        middle = split(start, end)
        ranges.append((middle, end) if index < middle else (start, middle))
        start, end = (start, middle) if index < middle else (middle, end)
    return ranges[::-1]


def _consistency_nodes(old: int, new: int) -> list[tuple[int, int]]:
    """Return the largest subtree that ends where the old tree does, then the ranges beside its path to the root."""
    start, end, ranges = 0, new, []
    while end != old:
        middle = split(start, end)
        ranges.append((middle, end) if old <= middle else (start, middle))
        start, end = (start, middle) if old <= middle else (middle, end)
    return [(start, end), *ranges[::-1]]
