"""The cost of sealing and opening, in CPU time, as ratios to baselines measured in the same run.

cover-crypt is shown beside it if it is installed (`pip install cover-crypt`). It is another kind of scheme: its
attributes are fixed at set-up, its keys grow with their combinations, and it signs nothing.
"""

import os
import time
from collections.abc import Callable
from functools import partial
from hashlib import sha256
from itertools import count
from uuid import uuid4

from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from py_arkworks_bls12381 import GT, G1Point, G2Point

from partseal.crypto.authority import Authority
from partseal.crypto.enrolment import KeyRequest, key_request
from partseal.crypto.envelope import Envelope
from partseal.crypto.keyring import Keyring, Secrets
from partseal.crypto.sealer import Sealer
from partseal.crypto.signing import verify
from partseal.crypto.statement import Statement
from partseal.model.formula import Formula, all_of, atom, parse
from partseal.model.label import Facts, Label
from partseal.model.part import Part

TEN = all_of(atom(f"axis{number}", "yes") for number in range(10))
SMALL = Part("raw", os.urandom(1024))
LARGE = Part("raw", os.urandom(64 << 20))
ROUNDS = 31

# Makes one round's inputs, untimed, and returns the calls to time.
Work = Callable[[], list[Callable[[], object]]]


def main() -> None:
    keyring = _keyring()
    sealer = Sealer(keyring)
    signing, fresh = keyring.signing, count()
    check = partial(verify, signing.public, b"test", b"")

    def new_formula() -> Formula:
        return parse(" AND ".join(f"new:{next(fresh)}" for _ in range(10)))

    def new_statement() -> Statement:
        return _STATEMENT._replace(message_id=str(uuid4()))

    seal_small = partial(sealer.seal, SMALL, formula=TEN)

    def received(part: Part, by: Sealer = sealer) -> Envelope:
        return Envelope.from_bytes(_seal(by, part).to_bytes())

    def verified() -> Envelope:
        envelope = received(SMALL)
        sealer.verify(envelope, body=False)
        return envelope

    pairing = _each(5, G1Point, lambda point: GT.pairing(point, G2Point()))
    print(f"{'In pairings':66}{'measured':>9}  target")
    for title, work, target in [
        ("seal, ten attributes", _each(4, lambda: Sealer(keyring), lambda new: _seal(new, SMALL)), 6),
        ("seal, ten attributes never hashed before", _each(4, new_formula, lambda new: _seal(sealer, SMALL, new)), 6),
        ("open, ten attributes", _each(4, lambda: received(SMALL, Sealer(keyring)), sealer.open), 9),
        ("seal and sign 1 KB, encapsulation reused", _each(200, new_statement, seal_small), 0.05),
        ("open 1 KB, encapsulation reused, signature already verified", _each(200, verified, sealer.open), 0.05),
        ("verify and open 1 KB, encapsulation reused", _each(200, lambda: received(SMALL), sealer.open), 0.05),
        ("of which: one Ed25519 signature", _each(200, bytes, lambda data: signing.sign(b"test", data)), None),
        ("of which: verifying one", _each(200, lambda: signing.sign(b"test", b""), check), None),
        *_cover_crypt(),
    ]:
        ratio = _ratio(work, pairing)
        verdict = "" if target is None else f"at most {target}: {'met' if ratio <= target else 'NOT met'}"
        print(f"  {title:64}{ratio:9.3f}  {verdict}")

    cipher = AESGCM(os.urandom(32))
    plain = _each(1, lambda: LARGE.content, lambda data: sha256(cipher.encrypt(os.urandom(12), data, None)).digest())
    print("Speed on 64 MiB, where AES-256-GCM followed by SHA-256 is 1")
    for title, work in [
        ("seal, digest included", _each(1, lambda: LARGE, lambda part: _seal(sealer, part))),
        ("open, digest included", _each(1, lambda: received(LARGE), sealer.open)),
    ]:
        speed = 1 / _ratio(work, plain)
        print(f"  {title:64}{speed:9.3f}  at least 0.8: {'met' if speed >= 0.8 else 'NOT met'}")


def _keyring() -> Keyring:
    authority, secrets = Authority.create(time.time()), Secrets.generate("reader")
    authority.enrol(KeyRequest.from_bytes(key_request(secrets, now=time.time())))
    authority.assign("reader", frozenset(TEN.leaves()))
    roster = authority.sign(time.time())
    return Keyring(secrets, roster, authority.grant("reader").unwrap(secrets))


_STATEMENT = Statement(
    "reader", "reader", "m-1", ("reader",), None, Facts("text/plain"), Label(sealed=True, seal_to=TEN), filtered=True
)


def _seal(sealer: Sealer, part: Part, formula: Formula = TEN) -> Envelope:
    return sealer.seal(part, _STATEMENT, formula=formula)


def _cover_crypt() -> list[tuple[str, Work, None]]:
    try:
        from cloudproof_cover_crypt import CoverCrypt, Policy, PolicyAxis
    except ImportError:
        print("  (cover-crypt is not installed)")
        return []
    policy, scheme = Policy(), CoverCrypt()
    for number in range(10):
        policy.add_axis(PolicyAxis(f"axis{number}", ["yes", "no"], hierarchical=False))
    master, public = scheme.generate_master_keys(policy)
    access = " && ".join(f"axis{number}::yes" for number in range(10))
    key = scheme.generate_user_secret_key(master, access, policy)

    def encrypt(data: bytes = SMALL.content) -> bytes:
        return scheme.encrypt(policy, access, public, data)

    assert scheme.decrypt(key, encrypt())[0] == SMALL.content
    return [
        ("cover-crypt: encrypt 1 KB, ten attributes", _each(10, lambda: SMALL.content, encrypt), None),
        ("cover-crypt: decrypt 1 KB, ten attributes", _each(10, encrypt, lambda data: scheme.decrypt(key, data)), None),
    ]


def _each(times: int, prepare: Callable, act: Callable) -> Work:
    return lambda: [partial(act, prepare()) for _ in range(times)]


def _ratio(work: Work, baseline: Work) -> float:
    """Return the median ratio of rounds that alternate, so that a busy machine slows both alike."""
    return sorted(_cost(work) / _cost(baseline) for _ in range(ROUNDS))[ROUNDS // 2]


def _cost(work: Work) -> float:
    calls = work()
    start = time.process_time()
    for call in calls:
        call()
    return (time.process_time() - start) / len(calls)


if __name__ == "__main__":
    main()
