"""What signs a checkpoint: a key in memory, or one in custody in the same shape."""

from typing import NamedTuple, TypeAlias

from nacl.signing import SigningKey

from partseal.crypto.signing import Seed
from partseal.custody.keys import HeldKey


class _Signed(NamedTuple):
    signature: bytes


class HeldSigner:
    def __init__(self, held: HeldKey) -> None:
        self.held, self.verify_key = held, held.public

    def sign(self, message: bytes) -> _Signed:
        return _Signed(self.held.sign(message))


Signer: TypeAlias = SigningKey | HeldSigner


def signer_of(seed: Seed) -> Signer:
    return HeldSigner(seed) if isinstance(seed, HeldKey) else SigningKey(seed)
