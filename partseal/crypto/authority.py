"""The key authority's secrets and rules, without any I/O.

An attribute key opens what is sealed in the epochs that it names. Whenever a principal loses something, a new epoch
begins, and only current principals get keys for it. They get keys for every earlier epoch as well.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass, field

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec

from partseal.crypto import certificates, fabeo
from partseal.crypto.certificates import CertificateAuthority
from partseal.crypto.enrolment import KeyRequest
from partseal.crypto.held_ca_key import HeldCaKey
from partseal.crypto.keyring import Grant
from partseal.crypto.records import pack, pack_held, sized, typed, unpack_held, unpacked
from partseal.crypto.roster import AUTHORITY, Contents, Era, Member, Roster, endorse
from partseal.crypto.signing import SigningKey, key_id_of
from partseal.model.errors import Denied, InputError, TooLarge

MAX_SIGNING_KEYS = 256  # for one enrolment, so that no principal can bloat the roster
_EPOCHS_PER_KEY = 64
# Once every principal has a certificate from the new CA, programs have this long to load theirs.
CA_OVERLAP = 7 * 86400


@dataclass(repr=False)
class Authority:
    """Changes collect in `draft`, and count from the next `sign`."""

    masters: list[fabeo.MasterKey]  # one for each era
    roster_key: SigningKey
    token_keys: list[ec.EllipticCurvePrivateKey]  # the one before, if any, and the current one
    ca: CertificateAuthority
    roster: Roster
    attributes: dict[str, frozenset[str]] = field(default_factory=dict)  # what the policy last gave each principal
    vouched_since: int | None = None  # when this epoch's first key for an issuer's attributes was issued
    interim: Roster | None = None  # what nodes are given in place of `roster`, until its epoch's keys have gone out
    earlier_cas: list[x509.Certificate] = field(default_factory=list)
    unrenewed: set[str] = field(default_factory=set)  # who has had no certificate from the newest CA
    last_renewed: int = 0  # when the last of the others got one

    def __post_init__(self) -> None:
        self.draft = self.roster.contents

    @classmethod
    def create(cls, now: float, trust_domain: str = certificates.TRUST_DOMAIN, ca_key: str | None = None) -> Authority:
        master, public = fabeo.setup()
        key = SigningKey.generate()
        era = Era(key.public, b"", public.to_bytes(), 1)
        roster = Contents(trust_domain, 0, int(now), None, 1, (era,), {}, frozenset()).signed_by(key)
        ca = CertificateAuthority.create(trust_domain, now, ca_key)
        return cls([master], key, [certificates.new_key()], ca, roster)

    def sign(self, now: float, staleness: float | None = None) -> Roster:
        self._sign(self.draft, now, staleness)
        self.draft = self.roster.contents
        return self.roster

    def sign_interim(self, now: float, staleness: float) -> None:
        """If the draft begins an epoch, first sign all else that it changes. A new era is never urgent, and waits."""
        if self.draft.epoch != self.roster.epoch and self.interim is None:
            if self.draft.eras == self.roster.contents.eras:
                self._sign(self.draft._replace(epoch=self.roster.epoch), now, staleness, interim=True)
            self.interim = self.roster

    def enrol(self, request: KeyRequest, hosts: Sequence[str] = certificates.LOOPBACK) -> None:
        """Accept a principal's keys. If it had others, they and their certificates are revoked."""
        old = self.draft.members.get(request.name, Member())
        if old.signing and not old.revoked:
            self.new_epoch()
        enrolment = old.enrolment + 1
        self._add_keys(request, old._replace(enrolment=enrolment, revoked=False, hosts=tuple(hosts)))

    def accept(self, request: KeyRequest) -> bool:
        """Check that a request is signed by its principal's current key. Return True if it rotates that key."""
        member = self.roster.member(request.name)
        if request.signer != member.signing[-1][0]:
            raise Denied("signature.invalid", "the request is not signed by the principal's current key")
        if (request.signing, request.recipient) == (request.signer, member.recipient):
            return False
        if sum(enrolment == member.enrolment for _, enrolment in member.signing) >= MAX_SIGNING_KEYS:
            raise TooLarge("key.too-many", f"a principal may rotate {MAX_SIGNING_KEYS} times; replace its keys")
        self._add_keys(request, member)
        return True

    def assign(self, name: str, attributes: Set[str]) -> bool:
        """Set the attributes that a principal's keys hold. Return True if they changed."""
        before = self.attributes.get(name, frozenset())
        if before == attributes:
            return False
        self.attributes[name] = frozenset(attributes)
        if not before <= attributes:
            self.new_epoch()
        self._put(name, self.draft.members[name]._replace(changed=self.roster.version + 1))
        return True

    def set_hosts(self, name: str, hosts: Sequence[str]) -> None:
        self._put(name, self.draft.members[name]._replace(hosts=tuple(hosts)))

    def revoke(self, name: str) -> None:
        """Revoke a principal. It need not be enrolled: a token or another CA's certificate may be all that it has."""
        member = self.draft.members.get(name, Member())
        if member.signing and not member.revoked:
            self.new_epoch()
        self.attributes.pop(name, None)
        self._put(name, member._replace(revoked=True))

    def revoke_certificate(self, serial: int) -> None:
        self.draft = self.draft._replace(revoked_certificates=self.draft.revoked_certificates | {serial})

    def new_epoch(self) -> None:
        """Begin an epoch with the next roster. Several reasons for one still make one."""
        # A restore may start from an interim roster, and then keys for the epoch after it are already out.
        self.draft = self.draft._replace(epoch=self.roster.epoch + 1 + self.roster.contents.interim)
        self.vouched_since = None

    def rotate(self) -> None:
        """Begin an era: a new master secret, roster key and token key. Earlier masters stay, for earlier epochs."""
        master, public = fabeo.setup()
        key = SigningKey.generate()
        self.new_epoch()
        era = Era(key.public, endorse(self.roster_key, key), public.to_bytes(), self.draft.epoch)
        self.draft = self.draft._replace(eras=(*self.draft.eras, era))
        self.masters.append(master)
        self.roster_key = key
        self.token_keys = [self.token_keys[-1], certificates.new_key()]

    def rotate_ca(self, now: float, place: str | None = None) -> bool:
        """Issue from a new CA, and trust it beside those that are trusted now. `place` is its key's URL, or "file".

        If that is the present key, only its URL changes, and the result is False.
        """
        key = certificates.new_ca_key(place, self.ca.held)
        if key.public_key() == self.ca.key.public_key():
            self.ca = self.ca._replace(key=key)
            return False
        if any(key.public_key() == each.public_key() for each in self.earlier_cas):
            raise InputError("an earlier CA had that key; name a new one")
        trusted = self.draft.cas or (certificates.certificate_pem(self.ca.certificate),)
        self.earlier_cas += [each for each in (self.ca.certificate, *self.roster.cas) if each not in self.earlier_cas]
        self.ca = self.ca.successor(key, now, links=len(trusted) + 1)
        self.draft = self.draft._replace(cas=(certificates.certificate_pem(self.ca.certificate), *trusted))
        self.unrenewed = {AUTHORITY, *self.current()}
        return True

    def ca_is_due(self, now: float) -> bool:
        """It is near its end, or this is a restored backup that lacks the key of the newest CA."""
        newest = self.roster.cas[0] if self.roster.cas else self.ca.certificate
        return newest != self.ca.certificate or certificates.ca_is_due(newest, now)

    def awaited(self) -> list[str]:
        """Return the principals for whose sake an earlier CA is still trusted."""
        return sorted(name for name in self.unrenewed if not self.draft.members[name].revoked)

    def may_retire_cas(self, now: float) -> bool:
        self.last_renewed = min(self.last_renewed, int(now))  # the clock was ahead, and has been corrected
        return len(self.draft.cas) > 1 and not self.awaited() and now >= self.last_renewed + CA_OVERLAP

    def retire_cas(self) -> None:
        self.draft = self.draft._replace(cas=self.draft.cas[:1])
        self.unrenewed = set()

    def check_lapsed(self, name: str, certificate: x509.Certificate, now: float) -> None:
        """Raise Denied unless this was `name`'s certificate, and nothing but its dates or its CA's keep it from TLS."""
        trusted, serial = self.roster.cas or [self.ca.certificate], certificate.serial_number
        series = self.roster.series(name, self.roster.member(name).enrolment)
        issuer = next((ca for ca in (*trusted, *self.earlier_cas) if certificates.issued_by(certificate, ca)), None)
        if issuer is None or serial >> certificates.SERIAL_RANDOM_BITS != series:
            raise Denied("certificate.untrusted", "this authority did not issue that certificate to this principal")
        if self.roster.is_revoked_certificate(serial):
            raise Denied("certificate.revoked", "the certificate is revoked")
        if issuer in trusted and certificates.in_date(certificate, now) and certificates.in_date(issuer, now):
            raise Denied("certificate.current", "the certificate is still good, so it must be shown in TLS")

    def catch_up(self, roster: bytes) -> None:
        """After a restore, take over a roster that was signed after the backup was made."""
        newest = self.roster.updated(roster)
        if len(newest.contents.eras) != len(self.masters):
            raise InputError("the authority was rotated after this backup was made, so the backup lacks its keys")
        self.roster, self.draft = newest, newest.contents

    def grant(self, name: str, attributes: Set[str] | None = None) -> Grant:
        """Issue a principal's keys for every epoch so far, for the policy's attributes unless others are given."""
        held = self.attributes.get(name, frozenset()) if attributes is None else attributes
        return Grant.wrap(name, self.roster, self._keys(held) if held else {})

    def key_for(self, authority: bytes, epoch: int, attributes: Iterable[str]) -> fabeo.AttributeKey:
        """Return a key for the authority's own use on one part. It must never be handed out."""
        for era, master, epochs in self._eras():
            if era.id == authority and epoch in epochs:
                return fabeo.issue(master, [*attributes, fabeo.epoch_attribute(epoch)])
        raise Denied("authority.unknown", "it was not sealed in any epoch of this authority")

    def certify(self, name: str, public: ec.EllipticCurvePublicKey, now: float, life: float) -> x509.Certificate:
        member = self.roster.member(name)
        series = self.roster.series(name, member.enrolment)
        certificate = self.ca.issue(name, public, now=now, life=life, hosts=member.hosts, series=series)
        if name in self.unrenewed:
            self.unrenewed.discard(name)
            self.last_renewed = int(now)
        return certificate

    def current(self) -> list[str]:
        """Return the principals that are enrolled and not revoked."""
        return [name for name, member in self.draft.members.items() if name != AUTHORITY and not member.revoked]

    def to_bytes(self) -> bytes:
        """Return every secret, unencrypted."""
        fields = {
            "masters": [master.to_bytes() for master in self.masters],
            "roster_key": self.roster_key.seed,
            "token_keys": [certificates.key_pem(key) for key in self.token_keys],
            "ca_key": pack_held(self.ca.held) if self.ca.held else certificates.key_pem(self.ca.key),
            "ca": certificates.certificate_pem(self.ca.certificate),
            "roster": self.roster.to_bytes(),
            "attributes": {name: sorted(held) for name, held in self.attributes.items()},
            "vouched_since": self.vouched_since,
            "interim": self.interim and self.interim.to_bytes(),
            "ca_links": [certificates.certificate_pem(each) for each in self.ca.links],
            "earlier_cas": [certificates.certificate_pem(each) for each in self.earlier_cas],
            "unrenewed": sorted(self.unrenewed),
            "last_renewed": self.last_renewed,
        }
        return pack("authority", fields, 2 if self.ca.held else 1)

    @classmethod
    def from_bytes(cls, data: bytes) -> Authority:
        with unpacked("authority", data) as fields:
            roster = Roster(fields["roster"])
            ca = x509.load_pem_x509_certificate(fields["ca"])
            links = tuple(map(x509.load_pem_x509_certificate, fields.get("ca_links", ())))
            stored = fields["ca_key"]
            ca_key = HeldCaKey(unpack_held(stored, "p256")) if type(stored) is dict else certificates.read_key(stored)
            return cls(
                [fabeo.MasterKey.from_bytes(master) for master in fields["masters"]],
                SigningKey(sized(fields["roster_key"], 32)),
                [certificates.read_key(pem) for pem in fields["token_keys"]],
                CertificateAuthority(roster.trust_domain, ca_key, ca, links),
                roster,
                {name: frozenset(held) for name, held in typed(fields["attributes"], dict).items()},
                fields["vouched_since"],
                Roster(fields["interim"]) if fields.get("interim") else None,
                [x509.load_pem_x509_certificate(pem) for pem in fields.get("earlier_cas", ())],
                set(fields.get("unrenewed", ())),
                fields.get("last_renewed", 0),
            )

    def _sign(self, draft: Contents, now: float, staleness: float | None, *, interim: bool = False) -> None:
        fresh_until = None if staleness is None else int(now) + int(staleness)
        draft = draft._replace(
            version=self.roster.version + 1, issued=int(now), fresh_until=fresh_until, interim=interim
        )
        # `updated` is the check that nodes make, so the authority never publishes a roster that they would refuse.
        self.roster = self.roster.updated(draft.signed_by(self.roster_key).to_bytes())

    def _add_keys(self, request: KeyRequest, member: Member) -> None:
        if any(key_id_of(public) == key_id_of(request.signing) for public, _ in member.signing):
            raise Denied("key.reused", "the principal has had this signing key before; make new keys")
        signing = (*member.signing, (request.signing, member.enrolment))
        changed = self.roster.version + 1
        self._put(request.name, member._replace(signing=signing, recipient=request.recipient, changed=changed))

    def _put(self, name: str, member: Member) -> None:
        if self.draft.members.get(name) != member:
            self.draft = self.draft._replace(members={**self.draft.members, name: member})

    def _eras(self) -> list[tuple[Era, fabeo.MasterKey, range]]:
        eras = self.roster.contents.eras
        ends = [*(era.first_epoch for era in eras[1:]), self.roster.epoch + 1]
        return [
            (era, master, range(era.first_epoch, end))
            for era, master, end in zip(eras, self.masters, ends, strict=True)
        ]

    def _keys(self, attributes: Set[str]) -> dict[bytes, list[fabeo.AttributeKey]]:
        return {
            era.id: [
                fabeo.issue(master, [*attributes, *map(fabeo.epoch_attribute, epochs[at : at + _EPOCHS_PER_KEY])])
                for at in range(0, len(epochs), _EPOCHS_PER_KEY)
            ]
            for era, master, epochs in self._eras()
        }
