"""Signed checkpoints, as C2SP's signed-note, tlog-checkpoint and tlog-cosignature define them. No I/O."""

import re
from base64 import b64decode, b64encode
from collections.abc import Iterable
from hashlib import sha256
from typing import NamedTuple
from urllib.parse import quote, unquote

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.mldsa import MLDSA44PublicKey
from nacl.exceptions import CryptoError
from nacl.signing import VerifyKey

from partseal.audit.signers import Signer
from partseal.model.errors import Denied, InputError, Malformed

SIGNATURE, COSIGNATURE, ML_DSA_COSIGNATURE = 1, 4, 6  # signed-note's signature types
MAX_NOTE = 128 * 1024

_KEY_SIZES = {SIGNATURE: 32, COSIGNATURE: 32, ML_DSA_COSIGNATURE: 1312}
_ORIGIN = "partseal/audit/"
_LINE = r"— ([^\s+\x00-\x1f]+) ([A-Za-z0-9+/]{7,}={0,2})\n"
_NOTE = re.compile(
    r"(?P<text>(?P<origin>[^\x00-\x1f]+)\n(?P<size>0|[1-9][0-9]{0,17})\n(?P<root>[A-Za-z0-9+/]{43}=)\n"
    rf"(?:[^\x00-\x1f]+\n)*)\n(?P<lines>(?:{_LINE}){{1,100}})"
)


def origin_of(node: str) -> str:
    return _ORIGIN + quote(node, safe="")


def node_of(origin: str) -> str:
    return unquote(origin.removeprefix(_ORIGIN))


class Verifier(NamedTuple):
    """A named public key: a log's (SIGNATURE) or a witness's (either kind of cosignature)."""

    name: str
    kind: int
    public: bytes

    @classmethod
    def parse(cls, text: str) -> "Verifier":
        try:
            name, key_id, encoded = text.strip().split("+", 2)
            material = b64decode(encoded, validate=True)
            verifier = cls(name, material[0], material[1:])
        except (ValueError, IndexError):
            raise InputError("a verifier key looks like NAME+8 hex digits+base64") from None
        if len(verifier.public) != _KEY_SIZES.get(verifier.kind):
            raise InputError("only Ed25519 verifier keys, and ML-DSA-44 ones for a witness, can be used")
        if verifier.key_id.hex() != key_id.lower():
            raise InputError("the verifier key's id does not fit its name and key: was it copied whole?")
        return verifier

    @property
    def cosigns(self) -> bool:
        return self.kind != SIGNATURE

    @property
    def key_id(self) -> bytes:
        return sha256(self.name.encode() + bytes((10, self.kind)) + self.public).digest()[:4]

    def __str__(self) -> str:
        return f"{self.name}+{self.key_id.hex()}+{b64encode(bytes((self.kind,)) + self.public).decode()}"


class Checkpoint(NamedTuple):
    """A log's size and root, with signatures that are not yet verified."""

    origin: str
    size: int
    root: bytes
    text: str
    signatures: tuple[tuple[str, bytes], ...] = ()

    @classmethod
    def unsigned(cls, origin: str, size: int, root: bytes) -> "Checkpoint":
        return cls(origin, size, root, f"{origin}\n{size}\n{b64encode(root).decode()}\n")

    @classmethod
    def parse(cls, note: bytes) -> "Checkpoint":
        try:
            if len(note) <= MAX_NOTE and (found := _NOTE.fullmatch(note.decode())):
                lines = tuple((name, b64decode(value)) for name, value in re.findall(_LINE, found["lines"]))
                return cls(found["origin"], int(found["size"]), b64decode(found["root"]), found["text"], lines)
        except ValueError:
            pass
        raise Malformed("checkpoint.malformed", "this is not a signed checkpoint")

    def to_bytes(self) -> bytes:
        return (self.text + "\n").encode() + self.signature_lines()

    def signature_lines(self) -> bytes:
        return "".join(f"— {name} {b64encode(value).decode()}\n" for name, value in self.signatures).encode()

    def signed(self, key: Signer) -> "Checkpoint":
        signature = key.sign(self.text.encode()).signature
        return self._with_signature(Verifier(self.origin, SIGNATURE, bytes(key.verify_key)), signature)

    def cosigned(self, name: str, key: Signer, now: int) -> "Checkpoint":
        signature = now.to_bytes(8) + key.sign(self._timestamped_message(now)).signature
        return self._with_signature(Verifier(name, COSIGNATURE, bytes(key.verify_key)), signature)

    def verified(self, keys: Iterable[Verifier]) -> "Checkpoint":
        """Return it with only the signatures of its own log's keys. Denied if there is none, or a bad one."""
        own = [key for key in keys if key.kind == SIGNATURE and key.name == self.origin]
        good = tuple((key.name, key.key_id + signature) for key, signature in self._verified_signatures(own))
        if not good:
            raise Denied("checkpoint.unsigned", "the checkpoint is not signed by any key of its log")
        return self._replace(signatures=good)

    def cosigners(self, keys: Iterable[Verifier]) -> dict[str, int]:
        """Return when each of these witnesses cosigned, for those that did. Denied for a bad cosignature."""
        checked = self._verified_signatures(key for key in keys if key.cosigns)
        return {key.name: int.from_bytes(signature[:8]) for key, signature in checked}

    def signed_at(self, keys: Iterable[Verifier]) -> int | None:
        """Return when the log says that it signed. A node dates a checkpoint by cosigning it itself."""
        own = (key._replace(kind=COSIGNATURE) for key in keys if key.name == self.origin)
        return self.cosigners(own).get(self.origin)

    def _with_signature(self, verifier: Verifier, signature: bytes) -> "Checkpoint":
        return self._replace(signatures=(*self.signatures, (verifier.name, verifier.key_id + signature)))

    def _timestamped_message(self, when: int) -> bytes:
        return f"cosignature/v1\ntime {when}\n{self.text}".encode()

    def _subtree_message(self, cosigner: str, timestamp: bytes) -> bytes:
        """Return what an ML-DSA witness signs. A name of over 255 bytes cannot be signed, and raises ValueError."""
        name, origin = (bytes([len(each)]) + each for each in (cosigner.encode(), self.origin.encode()))
        return b"subtree/v1\n\0" + name + timestamp + origin + bytes(8) + self.size.to_bytes(8) + self.root

    def _verified_signatures(self, keys: Iterable[Verifier]) -> list[tuple[Verifier, bytes]]:
        known = {(key.name, key.key_id): key for key in keys}
        found = [(key, value[4:]) for name, value in self.signatures if (key := known.get((name, value[:4])))]
        for key, signature in found:
            try:
                if key.kind == SIGNATURE:
                    VerifyKey(key.public).verify(self.text.encode(), signature)
                elif key.kind == COSIGNATURE:
                    VerifyKey(key.public).verify(
                        self._timestamped_message(int.from_bytes(signature[:8])), signature[8:]
                    )
                else:
                    message = self._subtree_message(key.name, signature[:8])
                    MLDSA44PublicKey.from_public_bytes(key.public).verify(signature[8:], message)
            except (CryptoError, InvalidSignature, ValueError):
                raise Denied("checkpoint.forged", f"the signature of {key.name} does not hold") from None
        return found
