"""FABEO (Riepel and Wee, CCS 2022), ciphertext-policy, on BLS12-381, as a key encapsulation.

A key recovers the secret only if its own attributes satisfy the formula and include the epoch; pieces of different
keys do not combine. The Fujisaki-Okamoto transform makes any changed ciphertext fail. This code is unaudited, not
constant-time and not post-quantum, and the holder of the master key can recover every secret.
"""

from __future__ import annotations

import hmac
import secrets
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from functools import cache, cached_property, lru_cache
from hashlib import shake_256
from itertools import count
from operator import add, mul
from typing import Any, TypeVar

from py_arkworks_bls12381 import GT, G1Point, G2Point, Scalar

from partseal.crypto import cbor, gt
from partseal.model.errors import Denied
from partseal.model.formula import MAX_LEAVES, Formula

_ATTRIBUTE_TAG = b"PARTSEAL-V01-ATTRIBUTE-with-BLS12381G1_XMD:SHA-256_SSWU_RO_"
_BASE_TAG = b"PARTSEAL-V01-BASE-with-BLS12381G1_XMD:SHA-256_SSWU_RO_"
_SEED, _G1, _G2 = 32, 48, 96
_MAX_KEY = 8 << 20
_USES_BEFORE_TABLE = 16

_Point = TypeVar("_Point", G1Point, G2Point)


class PublicKey:
    """Y = e(g1, g2)^alpha. Its order is checked when it is first used to a power, so loading many keys is cheap."""

    def __init__(self, element: bytes) -> None:
        self._element = element
        self.fingerprint = cbor.digest(b"authority", element)

    def to_bytes(self) -> bytes:
        return cbor.encode([1, self._element], _MAX_KEY, "public key")

    @classmethod
    def from_bytes(cls, data: bytes) -> PublicKey:
        (element,) = _stored(data, (cbor.BYTES,), "public key")
        if len(element) != gt.SIZE:
            raise cbor.malformed("public key")
        return cls(element)

    def power(self, exponent: int) -> GT:
        return _powers_of(self._element)(exponent)


class MasterKey:
    def __init__(self, alpha: int) -> None:
        self.alpha = alpha

    @cached_property
    def public(self) -> PublicKey:
        return PublicKey(gt.encode(gt.power(GT(), self.alpha)))

    @cached_property
    def point(self) -> G1Point:
        return G1Point() * Scalar(self.alpha)

    def to_bytes(self) -> bytes:
        return cbor.encode([1, self.alpha.to_bytes(32)], _MAX_KEY, "master key")

    @classmethod
    def from_bytes(cls, data: bytes) -> MasterKey:
        (alpha,) = _stored(data, (cbor.BYTES,), "master key")
        if len(alpha) != 32 or not 0 < int.from_bytes(alpha) < gt.ORDER:
            raise cbor.malformed("master key")
        return cls(int.from_bytes(alpha))


class AttributeKey:
    """K = alpha*g1 + r*B, L = r*g2, and r*H(a) for each attribute, compressed. Points are checked on use."""

    def __init__(self, root: bytes, blind: bytes, pieces: Mapping[str, bytes]) -> None:
        self.root, self.blind, self.pieces = root, blind, pieces
        self.attributes = frozenset(pieces)

    def fits(self, formula: Formula, epoch: int) -> bool:
        return epoch_attribute(epoch) in self.attributes and formula.satisfied_by(self.attributes)

    def to_bytes(self) -> bytes:
        return cbor.encode([1, self.root, self.blind, sorted(self.pieces.items())], _MAX_KEY, "attribute key")

    @classmethod
    def from_bytes(cls, data: bytes) -> AttributeKey:
        root, blind, pairs = _stored(data, (cbor.BYTES, cbor.BYTES, cbor.LIST), "attribute key")
        pieces = dict(cbor.record(pair, (cbor.TEXT, cbor.BYTES), "attribute key") for pair in pairs)
        if len(blind) != _G2 or any(len(point) != _G1 for point in (root, *pieces.values())):
            raise cbor.malformed("attribute key")
        return cls(root, blind, pieces)


def setup() -> tuple[MasterKey, PublicKey]:
    master = MasterKey(_random_scalar())
    return master, master.public


def issue(master: MasterKey, attributes: Iterable[str]) -> AttributeKey:
    """Return a key for folded `name:value` attributes and the `epoch_attribute` of each epoch that it may open."""
    r, (times_base, times_g2) = _random_scalar(), _tables()
    root = master.point + times_base(r)
    pieces = {attribute: _multiples(attribute)(r).to_compressed_bytes() for attribute in attributes}
    return AttributeKey(root.to_compressed_bytes(), times_g2(r).to_compressed_bytes(), pieces)


def epoch_attribute(epoch: int) -> str:
    """Return the attribute that stands for an epoch. It has no colon, so no policy or token can spell it."""
    return f"epoch {epoch}"


def encapsulate(public: PublicKey, formula: Formula, epoch: int, context: bytes = b"") -> tuple[bytes, bytes]:
    """Return a fresh 32-byte secret and its ciphertext. `context` must be the same when it is opened."""
    return _encapsulate(public, formula, epoch, context, secrets.token_bytes(_SEED))


def decapsulate(
    public: PublicKey, key: AttributeKey, formula: Formula, epoch: int, ciphertext: bytes, context: bytes = b""
) -> bytes:
    """Return the secret, or raise Denied. Sizes and points are checked before any pairing."""
    leaves = _leaves(formula, epoch)
    chosen = _least_set(formula, key.attributes, iter(range(len(leaves))))
    if chosen is None or not key.fits(formula, epoch) or len(ciphertext) != ciphertext_size(formula):
        raise unopenable()
    first_leaf = len(ciphertext) - _G1 * len(leaves)
    shares = G1Point.identity()
    by_occurrence: defaultdict[int, G1Point] = defaultdict(G1Point.identity)
    for index in (*chosen, len(leaves) - 1):
        attribute, occurrence = leaves[index]
        shares += _point(G1Point, ciphertext[first_leaf + _G1 * index :][:_G1])
        by_occurrence[occurrence] += _point(G1Point, key.pieces[attribute])
    c0, *d = (_point(G2Point, ciphertext[_SEED + _G2 * j :][:_G2]) for j in (0, *(j + 1 for j in by_occurrence)))
    blinding = GT.multi_pairing(
        [_point(G1Point, key.root), -shares, *by_occurrence.values()], [c0, _point(G2Point, key.blind), *d]
    )
    # Encapsulating again also checks the points that this key had no use for.
    secret, expected = _encapsulate(public, formula, epoch, context, _mask(ciphertext[:_SEED], blinding))
    if not hmac.compare_digest(expected, ciphertext):
        raise unopenable()
    return secret


def ciphertext_size(formula: Formula) -> int:
    counts = Counter(formula.leaves()).values()
    return _SEED + _G2 * (1 + max(counts)) + _G1 * (sum(counts) + 1)


def unopenable() -> Denied:
    """The one error for every failed decryption."""
    return Denied("part.unopenable", "the part does not open with this key")


def _encapsulate(public: PublicKey, formula: Formula, epoch: int, context: bytes, seed: bytes) -> tuple[bytes, bytes]:
    leaves = _leaves(formula, epoch)
    bound = cbor.encode([public.fingerprint, formula.text, epoch, context, seed], _MAX_KEY, "formula")
    stream = shake_256(cbor.digest(b"fabeo scalars", bound)).digest(64 * (2 * len(leaves) + 1))
    scalars = (int.from_bytes(stream[start : start + 64]) % gt.ORDER for start in range(0, len(stream), 64))

    s = next(scalars)
    # One t for each occurrence number. With a single t, the leaves of a repeated attribute cancel each other.
    t = [next(scalars) for _ in range(1 + max(occurrence for _, occurrence in leaves))]
    formula_share = next(scalars)
    shares = [*_share(formula, formula_share, scalars), (s - formula_share) % gt.ORDER]

    times_base, times_g2 = _tables()
    pieces = [_mask(seed, public.power(s))]
    pieces += (times_g2(scalar).to_compressed_bytes() for scalar in (s, *t))
    pieces += (
        (times_base(share) + _hash(attribute) * Scalar(t[occurrence])).to_compressed_bytes()
        for share, (attribute, occurrence) in zip(shares, leaves, strict=True)
    )
    return cbor.digest(b"fabeo secret", bound), b"".join(pieces)


def _leaves(formula: Formula, epoch: int) -> list[tuple[str, int]]:
    """Return each leaf's attribute and how often it came before. The epoch is the last leaf."""
    seen: Counter[str] = Counter()
    leaves = []
    for attribute in formula.leaves():
        leaves.append((attribute, seen[attribute]))
        seen[attribute] += 1
    if len(leaves) > MAX_LEAVES:
        raise cbor.too_large("formula", MAX_LEAVES, "attributes")
    return [*leaves, (epoch_attribute(epoch), 0)]


def _share(formula: Formula, value: int, scalars: Iterator[int]) -> Iterator[int]:
    """Yield each leaf's share of `value`: OR copies it, and AND splits it into a sum."""
    if formula.operator == "atom":
        yield value
        return
    values = [value] * len(formula.operands)
    if formula.operator == "and":
        values = [next(scalars) for _ in formula.operands[1:]]
        values.append((value - sum(values)) % gt.ORDER)
    for operand, each in zip(formula.operands, values, strict=True):
        yield from _share(operand, each, scalars)


def _least_set(formula: Formula, attributes: Set[str], numbers: Iterator[int]) -> list[int] | None:
    """Return the numbers of the fewest leaves whose shares add up to the formula's, or None."""
    if formula.operator == "atom":
        number = next(numbers)
        return [number] if formula.attribute in attributes else None
    found = [each for operand in formula.operands if (each := _least_set(operand, attributes, numbers))]
    if formula.operator == "or":
        return min(found, key=len, default=None)
    return [number for each in found for number in each] if len(found) == len(formula.operands) else None


def _point(group: type[_Point], data: bytes) -> _Point:
    """The library checks the curve and the subgroup, but accepts the identity, which would cancel a pairing."""
    try:
        point = group.from_compressed_bytes(data)
    except ValueError:
        raise unopenable() from None
    if point == group.identity():
        raise unopenable()
    return point


def _mask(seed: bytes, blinding: GT) -> bytes:
    return (int.from_bytes(seed) ^ int.from_bytes(cbor.digest(b"fabeo mask", gt.encode(blinding)))).to_bytes(_SEED)


def _random_scalar() -> int:
    return 1 + secrets.randbelow(gt.ORDER - 1)


def _stored(data: bytes, shape: cbor.Shape, what: str) -> list[Any]:
    return cbor.record(cbor.decode_versioned(data, _MAX_KEY, what), shape, what)


@lru_cache(maxsize=4096)
def _hash(attribute: str) -> G1Point:
    return G1Point.hash_to_curve(attribute.encode(), _ATTRIBUTE_TAG)


@lru_cache(maxsize=256)
def _multiples(attribute: str) -> Callable[[int], G1Point]:
    """A new epoch multiplies a common attribute once for each principal. After a few times, a table is quicker."""
    point, uses = _hash(attribute), count()
    table = cache(lambda: gt.Powers(point, G1Point.identity(), add, 5))
    return lambda r: point * Scalar(r) if next(uses) < _USES_BEFORE_TABLE else table()(r)


@cache
def _base() -> G1Point:
    return G1Point.hash_to_curve(b"", _BASE_TAG)


@cache
def _tables() -> tuple[gt.Powers[G1Point], gt.Powers[G2Point]]:
    # B is multiplied once for each leaf, so its table is worth making larger.
    return gt.Powers(_base(), G1Point.identity(), add, 8), gt.Powers(G2Point(), G2Point.identity(), add)


@lru_cache(maxsize=8)
def _powers_of(element: bytes) -> gt.Powers[GT]:
    try:
        return gt.Powers(gt.decode(element), GT.one(), mul)
    except ValueError:
        raise cbor.malformed("public key") from None
