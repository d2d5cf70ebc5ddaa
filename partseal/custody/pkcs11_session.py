"""The child process that loads a PKCS#11 module, logs in, and answers its parent until the pipe closes."""

import hashlib
import os
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import pkcs11
from pkcs11 import Attribute, KeyType, Mechanism, MechanismFlag, ObjectClass

from partseal.custody.custodian import Kind
from partseal.custody.urls import Unusable

_TYPES = {"ed25519": KeyType.EC_EDWARDS, "p256": KeyType.EC, "aes256": KeyType.AES}
_NAMES = {"ed25519": "an Ed25519", "p256": "an ECDSA P-256", "aes256": "an AES-256"}
# Each curve as DER: its object identifier, and for Ed25519 also the name that PKCS#11 3.0 allows.
_CURVES = {
    "ed25519": (b"\x06\x03\x2b\x65\x70", b"\x13\x0cedwards25519"),
    "p256": (b"\x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07",),
}
_POINT_SIZES = {"ed25519": 32, "p256": 65}
_KEPT_INSIDE = {Attribute.PRIVATE: True, Attribute.SENSITIVE: True, Attribute.EXTRACTABLE: False}
_NONCE = 12


class Session:
    def __init__(self, path: str, wanted: dict[str, bytes], pin: str) -> None:
        try:
            library = pkcs11.lib(path)
        except pkcs11.PKCS11Error as error:
            raise Unusable(f"the file in module-path does not load or start ({type(error).__name__})") from None
        tokens = [
            token
            for token in (slot.get_token() for slot in library.get_slots(token_present=True))
            if token.flags & pkcs11.TokenFlag.TOKEN_INITIALIZED and wanted.items() <= _describe(library, token).items()
        ]
        if len(tokens) != 1:
            raise Unusable("several tokens match the URL; add token or serial" if tokens else "there is no such token")
        self._session = tokens[0].open(rw=not tokens[0].flags & pkcs11.TokenFlag.WRITE_PROTECTED, user_pin=pin)

    def provide(self, kind: Kind, label: str | None, key_id: bytes | None, _: bytes) -> bytes:
        if not self._find(None, label, key_id):
            self._generate(kind, label, key_id or os.urandom(16))
        key = self._key(kind, label, key_id)
        if kind == "aes256":
            if key[Attribute.VALUE_LEN] != 32:
                raise Unusable(f"it must be {_NAMES[kind]} key")
            return b""
        # The two halves of a pair share an id, and need not share a label.
        public = self._find(ObjectClass.PUBLIC_KEY, label, key_id) or (
            key.id and self._find(ObjectClass.PUBLIC_KEY, None, key.id)
        )
        if not public:
            raise Unusable("the token does not hold its public key")
        if public[0][Attribute.EC_PARAMS] not in _CURVES[kind]:
            raise Unusable(f"it must be {_NAMES[kind]} key")
        # The point is at the end, whether or not the module puts it in an OCTET STRING.
        return bytes(public[0][Attribute.EC_POINT][-_POINT_SIZES[kind] :])

    def sign(self, kind: Kind, label: str | None, key_id: bytes | None, message: bytes) -> Any:
        key = self._key(kind, label, key_id)
        if kind == "ed25519":
            return key.sign(message, mechanism=Mechanism.EDDSA)
        return key.sign(hashlib.sha256(message).digest(), mechanism=Mechanism.ECDSA)

    def encrypt(self, kind: Kind, label: str | None, key_id: bytes | None, secret: bytes) -> Any:
        nonce = os.urandom(_NONCE)
        return nonce + self._key(kind, label, key_id).encrypt(secret, **_gcm(nonce))

    def decrypt(self, kind: Kind, label: str | None, key_id: bytes | None, data: bytes) -> Any:
        key = self._key(kind, label, key_id)
        # SoftHSM reports a tag that does not match as a general error.
        with suppress(pkcs11.EncryptedDataInvalid, pkcs11.EncryptedDataLenRange, pkcs11.GeneralError):
            return key.decrypt(data[_NONCE:], **_gcm(data[:_NONCE]))
        return None

    def _generate(self, kind: Kind, label: str | None, key_id: bytes) -> None:
        named: dict[str, Any] = {"label": label, "id": key_id, "store": True}
        if kind == "aes256":
            uses = MechanismFlag.ENCRYPT | MechanismFlag.DECRYPT
            self._session.generate_key(KeyType.AES, 256, capabilities=uses, template=_KEPT_INSIDE, **named)
        else:
            self._session.generate_keypair(
                _TYPES[kind],
                mechanism=Mechanism.EC_EDWARDS_KEY_PAIR_GEN if kind == "ed25519" else Mechanism.EC_KEY_PAIR_GEN,
                capabilities=MechanismFlag.SIGN | MechanismFlag.VERIFY,
                public_template={Attribute.EC_PARAMS: _CURVES[kind][0]},
                private_template=_KEPT_INSIDE,
                **named,
            )

    def _key(self, kind: Kind, label: str | None, key_id: bytes | None) -> Any:
        found = self._find(ObjectClass.SECRET_KEY if kind == "aes256" else ObjectClass.PRIVATE_KEY, label, key_id)
        if len(found) > 1:
            raise Unusable("several keys match the URL; add id")
        if not found and not self._find(None, label, key_id):
            raise Unusable("there is no such key")
        if not found or found[0].key_type != _TYPES[kind]:
            raise Unusable(f"it must be {_NAMES[kind]} key")
        return found[0]

    def _find(self, of_class: ObjectClass | None, label: str | None, key_id: bytes | None) -> list[Any]:
        wanted = {Attribute.CLASS: of_class, Attribute.LABEL: label, Attribute.ID: key_id}
        return list(self._session.get_objects({name: value for name, value in wanted.items() if value is not None}))


def _gcm(nonce: bytes) -> dict[str, Any]:
    return {"mechanism": Mechanism.AES_GCM, "mechanism_param": pkcs11.GCMParams(nonce)}


def _describe(library: Any, token: Any) -> dict[str, bytes]:
    """Return what RFC 7512 can say of a token."""
    facts = {
        "token": token.label,
        "manufacturer": token.manufacturer_id,
        "model": token.model,
        "slot-id": str(token.slot.slot_id),
        "slot-description": token.slot.slot_description,
        "slot-manufacturer": token.slot.manufacturer_id,
        "library-description": library.library_description,
        "library-manufacturer": library.manufacturer_id,
    }
    return {name: value.encode() for name, value in facts.items()} | {"serial": token.serial}


def serve(parent: Connection) -> None:
    session = None
    parent.send(None)
    while True:
        path, token, pin, action, kind, label, key_id, data = parent.recv()
        try:
            session = session or Session(path, token, pin)
            parent.send(("done", getattr(session, action)(kind, label and label.decode(), key_id, data)))
        except (pkcs11.PinIncorrect, pkcs11.PinInvalid, pkcs11.PinLenRange):
            parent.send(("wrong PIN", None))
        except Exception as error:
            cause = str(error) if isinstance(error, Unusable) else f"the module reported {type(error).__name__}"
            parent.send(("failed", cause))


if __name__ == "__main__":
    with suppress(EOFError, OSError):
        serve(Connection(int(sys.argv[1])))
