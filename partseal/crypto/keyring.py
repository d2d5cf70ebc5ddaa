"""One principal's secrets, and the roster that it trusts."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from cryptography.hazmat.primitives import hpke

from partseal.crypto import fabeo, recipient
from partseal.crypto.recipient import RecipientKey
from partseal.crypto.records import pack, pack_held, sized, typed, unpack_held, unpacked
from partseal.crypto.roster import Roster
from partseal.crypto.signing import HeldSigningKey, SigningKey, key_id_of
from partseal.custody.keys import HeldKey
from partseal.custody.urls import next_place
from partseal.model.errors import InputError


@dataclass(frozen=True)
class Secrets:
    """What a principal makes for itself, oldest key first. The authority needs only the public halves."""

    name: str
    signing: tuple[SigningKey, ...]
    recipient: tuple[RecipientKey, ...]
    digest_key: bytes = field(repr=False)

    @classmethod
    def generate(cls, name: str, signing_key: str | None = None) -> Secrets:
        return cls(name, (), (), os.urandom(32)).rotated(signing_key)

    def rotated(self, signing_key: str | None = None) -> Secrets:
        """Return these secrets with new keys added. The old ones stay, to open what was sealed to them.

        `signing_key` is a URL or "file". By default, the new signing key is made where the last one is.
        """
        last = self.signing[-1].held if self.signing else None
        url = next_place(signing_key, last and last.url)
        key = HeldSigningKey(HeldKey.provide(url, "ed25519")) if url else SigningKey.generate()
        if self.signing and key.public == self.signing[-1].public:
            # A command that failed is being run again, or the same key has a new URL.
            return replace(self, signing=(*self.signing[:-1], key))
        if url and any(key.public == each.public for each in self.signing):
            raise InputError(f"{self.name} has had {url.description} before; name a new one")
        return replace(self, signing=(*self.signing, key), recipient=(*self.recipient, RecipientKey.generate()))

    def without_earlier_seeds(self) -> Secrets:
        """An earlier key still verifies, so its seed would undo custody. A random one keeps the lists in step."""
        earlier = [key if key.held else SigningKey.generate() for key in self.signing[:-1]]
        return replace(self, signing=(*earlier, self.signing[-1]))

    def as_foreign(self) -> Secrets:
        """Return these secrets with no key in custody usable."""
        signing = [
            HeldSigningKey(key.held._replace(url=key.held.url._replace(foreign=True))) if key.held else key
            for key in self.signing
        ]
        return replace(self, signing=tuple(signing))

    def signing_key(self, roster: Roster) -> SigningKey:
        """Return the newest key that the roster lists: one that the authority has not yet accepted signs nothing."""
        held = {key.public: key for key in self.signing}
        for public in reversed(roster.signing_keys(self.name)):
            if public in held:
                return held[public]
        raise InputError(f"the roster lists none of the signing keys of {self.name}")

    def to_bytes(self) -> bytes:
        fields = {
            "name": self.name,
            "digest_key": self.digest_key,
            "signing": [pack_held(key.held) if key.held else key.seed for key in self.signing],
            "recipient": [key.seed for key in self.recipient],
        }
        return pack("secrets file", fields, 2 if any(key.held for key in self.signing) else 1)

    @classmethod
    def from_bytes(cls, data: bytes) -> Secrets:
        with unpacked("secrets file", data) as fields:
            return cls(
                typed(fields["name"], str),
                tuple(map(_signing_key, fields["signing"])),
                tuple(RecipientKey(sized(seed, recipient.SEED_SIZE)) for seed in fields["recipient"]),
                sized(fields["digest_key"], 32),
            )


def _signing_key(stored: object) -> SigningKey:
    return HeldSigningKey(unpack_held(stored, "ed25519")) if type(stored) is dict else SigningKey(sized(stored, 32))


class Grant(NamedTuple):
    """A principal's attribute keys, encrypted to its own key, so that it may be stored or sent anywhere."""

    name: str
    version: int  # of the roster that it was issued under
    epoch: int  # the last that it opens
    key_id: bytes
    wrapped: bytes

    @classmethod
    def wrap(cls, name: str, roster: Roster, keys: Mapping[bytes, Sequence[fabeo.AttributeKey]]) -> Grant:
        public = roster.member(name).recipient
        grant = cls(name, roster.version, roster.epoch, key_id_of(public), b"")
        inner = pack("key list", {"keys": {era: [key.to_bytes() for key in each] for era, each in keys.items()}})
        return grant._replace(wrapped=recipient.wrap(public, inner, grant.to_bytes()))

    def unwrap(self, secrets: Secrets) -> dict[bytes, list[fabeo.AttributeKey]]:
        key = next((key for key in secrets.recipient if key.key_id == self.key_id), None)
        if key is None or self.name != secrets.name:
            raise InputError(f"these attribute keys were issued to a key that {secrets.name} does not hold")
        with unpacked("key list", key.unwrap(self.wrapped, self._replace(wrapped=b"").to_bytes())) as fields:
            return {
                era: [fabeo.AttributeKey.from_bytes(typed(key, bytes)) for key in each]
                for era, each in typed(fields["keys"], dict).items()
            }

    def is_current(self, roster: Roster) -> bool:
        return self.epoch >= roster.epoch and self.version >= roster.members[self.name].changed

    def to_bytes(self) -> bytes:
        return pack("grant", self._asdict())

    @classmethod
    def from_bytes(cls, data: bytes) -> Grant:
        with unpacked("grant", data) as fields:
            return cls(
                typed(fields["name"], str),
                typed(fields["version"], int),
                typed(fields["epoch"], int),
                sized(fields["key_id"], 4),
                typed(fields["wrapped"], bytes),
            )


class Keyring:
    """It never changes: new keys or a new roster make a new keyring."""

    def __init__(
        self, secrets: Secrets, roster: Roster, attribute_keys: Mapping[bytes, Sequence[fabeo.AttributeKey]]
    ) -> None:
        self.name = secrets.name
        self.roster = roster
        self.signing = secrets.signing_key(roster)
        self.digest_key = secrets.digest_key
        self.secrets = secrets
        self._attribute_keys = attribute_keys
        self._recipient = {key.key_id: key.secret for key in secrets.recipient}

    def __repr__(self) -> str:
        return f"<keyring of {self.name}>"

    def attribute_keys(self, authority: bytes, epoch: int) -> Sequence[fabeo.AttributeKey]:
        needed = fabeo.epoch_attribute(epoch)
        return [key for key in self._attribute_keys.get(authority, ()) if needed in key.attributes]

    def recipient_secret(self, key_id: bytes) -> hpke.MLKEM768X25519PrivateKey | None:
        return self._recipient.get(key_id)

    def with_roster(self, roster: Roster) -> Keyring:
        return Keyring(self.secrets, roster, self._attribute_keys)
