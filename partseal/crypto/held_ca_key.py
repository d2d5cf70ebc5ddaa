"""A CA's key in custody, in the shape that `cryptography` needs to sign a certificate with it."""

from typing import Any, NoReturn, Self

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from partseal.custody.keys import HeldKey


class HeldCaKey(ec.EllipticCurvePrivateKey):
    def __init__(self, held: HeldKey) -> None:
        self.held = held
        self._public = ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), held.public)

    def sign(self, data: Any, signature_algorithm: ec.EllipticCurveSignatureAlgorithm) -> bytes:
        if not isinstance(signature_algorithm.algorithm, hashes.SHA256):
            raise ValueError("a key in custody signs only with SHA-256")
        return self.held.sign(bytes(data))

    def public_key(self) -> ec.EllipticCurvePublicKey:
        return self._public

    @property
    def curve(self) -> ec.EllipticCurve:
        return self._public.curve

    @property
    def key_size(self) -> int:
        return self._public.key_size

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def _refuse(self, *arguments: object, **options: object) -> NoReturn:
        raise TypeError("a key in custody only signs")

    exchange = private_numbers = private_bytes = _refuse
