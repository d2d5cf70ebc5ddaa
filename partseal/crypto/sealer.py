"""Sealing and opening parts with one principal's keys."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from io import BytesIO
from threading import Lock
from typing import Final, NamedTuple

from cachetools import TTLCache

from partseal.crypto import body as bodies
from partseal.crypto import cbor, fabeo
from partseal.crypto.body import Chunk
from partseal.crypto.encapsulation import Encapsulation, derive_part_key
from partseal.crypto.envelope import HANDOVER, MAX_HANDOVERS, Envelope, Handover, Writer
from partseal.crypto.keyring import Keyring
from partseal.crypto.live import FrameOpener, FrameSealer, FrameVerifier, derive_frame_key
from partseal.crypto.roster import Roster
from partseal.crypto.statement import (
    SALT_SIZE,
    STATEMENT,
    SignedStatement,
    Statement,
    digest_header,
    encode_header,
    statement_id,
)
from partseal.crypto.verification import not_yours, tampered, verify_envelope
from partseal.model.errors import Denied
from partseal.model.formula import Formula
from partseal.model.part import Part

REUSE_SECONDS = 60.0
_SECRET_SECONDS = 300.0
_CACHED = 1024


class _Prepared(NamedTuple):
    """What is fixed before a part's body is written."""

    encapsulation: Encapsulation | None
    key: bytes | None
    header: bytes
    header_digest: bytes
    attachment_ids: tuple[bytes, ...]


class Sealer:
    """Thread-safe. Its caches belong to its one keyring, so none outlives a change of keys, epoch or roster."""

    def __init__(self, keyring: Keyring) -> None:
        self.keyring: Final = keyring
        self._lock = Lock()
        self._current: TTLCache[tuple[str | None, str | None], tuple[Encapsulation, bytes]] = TTLCache(
            _CACHED, REUSE_SECONDS
        )
        # Secrets are kept in two caches, so that having sealed something never counts as being able to open it.
        self._made: TTLCache[bytes, bytes] = TTLCache(_CACHED, _SECRET_SECONDS)
        self._opened: TTLCache[bytes, bytes] = TTLCache(_CACHED, _SECRET_SECONDS)

    def seal(
        self,
        part: Part,
        statement: Statement,
        *,
        formula: Formula | None,
        end_to_end: str | None = None,
        attachments: tuple[Envelope, ...] = (),
    ) -> Envelope:
        """Return the part signed, and sealed so that opening needs both `formula` and the own key of `end_to_end`.

        With neither it stays clear. The kind, media type, file name and metadata go inside with the content.
        """
        attachment_ids = tuple([each.id for each in attachments]) if attachments else ()
        prepared = self._prepare(statement, formula, end_to_end, attachment_ids)
        if prepared.key is None and statement.label.signed:
            part = bodies.normalised(part)
        length, body, body_digest = bodies.whole(prepared.key, part)
        signed = self._sign(statement, prepared, length, len(body), body_digest)
        return Envelope(signed, prepared.encapsulation, body, attachments, (), (body, signed.id))

    def seal_stream(
        self,
        part: Part,
        content: Iterable[Chunk],
        statement: Statement,
        out: Callable[[Chunk], object],
        *,
        formula: Formula | None,
        end_to_end: str | None = None,
    ) -> Envelope:
        """Write `seal(...).to_bytes()` in one pass, and return the head. `part` gives all but the content."""
        prepared = self._prepare(statement, formula, end_to_end, ())
        writer = Writer(out, prepared.encapsulation, prepared.header)
        signed = self._sign(
            statement, prepared, *bodies.write(prepared.key, bodies.describe(part), content, writer.write)
        )
        writer.close(signed)
        return Envelope(signed, prepared.encapsulation, b"")

    def verify(self, envelope: Envelope, *, body: bool = True, live: bool = True) -> None:
        """See `verify_envelope`."""
        if envelope.frame is None:
            verify_envelope(self.keyring.roster, envelope, body=body, live=live)
        else:
            self.frame_verifier(envelope).verify(envelope.frame)

    def can_open(self, envelope: Envelope) -> bool:
        """Say whether the keys fit, without a pairing and without verifying anything."""
        encapsulation = envelope.encapsulation
        if encapsulation is None:
            return True
        with self._lock:
            opened = encapsulation.id in self._opened
        return opened or encapsulation.fits(self.keyring)

    def open(self, envelope: Envelope, *, key: bytes | None = None, live: bool = True) -> Part:
        """Verify the envelope, then return its part. `key` is that one part's, from a permit or the authority."""
        if envelope.frame is not None:
            return self.frame_opener(envelope).open(envelope.frame)
        self.verify(envelope, live=live)
        part, content = self._read(envelope, bodies.slices(envelope.body), key)
        out = BytesIO()
        for chunk in content:
            out.write(chunk)
        return bodies.with_content(part, out.getvalue())

    def open_stream(
        self, head: Envelope, body: Iterable[Chunk], *, key: bytes | None = None, live: bool = True
    ) -> tuple[Part, Iterator[Chunk]]:
        """Return the part without content, and the content in pieces. The caller has checked `body` by its digest."""
        self.verify(head, body=False, live=live)
        return self._read(head, body, key)

    def part_key(self, envelope: Envelope) -> bytes:
        """Return the key of one part, which this Sealer has just sealed or can open."""
        self.verify(envelope, body=False, live=False)
        encapsulation = envelope.encapsulation
        if encapsulation is None:
            raise fabeo.unopenable()
        with self._lock:
            made = self._made.get(encapsulation.id) if envelope.statement.signer == self.keyring.name else None
        return derive_part_key(made or self._secret(encapsulation), envelope.signed.header_digest)

    def frame_sealer(self, envelope: Envelope) -> FrameSealer | None:
        """For a part that this Sealer has just sealed, and only once. None if its secret is no longer at hand."""
        key = None
        if envelope.encapsulation is not None:
            with self._lock:
                secret = self._made.get(envelope.encapsulation.id)
            if secret is None:
                return None
            key = derive_frame_key(secret, envelope.signed.header_digest)
        return FrameSealer(envelope.signed, key, self.keyring.signing)

    def frame_verifier(self, envelope: Envelope) -> FrameVerifier:
        return FrameVerifier(envelope.signed, self._signers_key(envelope))

    def frame_opener(self, envelope: Envelope) -> FrameOpener:
        public, locked = self._signers_key(envelope), envelope.encapsulation
        key = None if locked is None else derive_frame_key(self._secret(locked), envelope.signed.header_digest)
        return FrameOpener(envelope.signed, public, key)

    def hand_over(self, envelope: Envelope, holder: str, to: tuple[str, ...]) -> Envelope:
        """Return the same part with this principal's signed word that `holder` passes it on to `to`."""
        if holder not in envelope.holders:
            raise not_yours()
        if len(envelope.handovers) >= MAX_HANDOVERS:
            raise cbor.too_large("part", MAX_HANDOVERS, "handovers")
        signing = self.keyring.signing
        handover = Handover(holder, self.keyring.name, to, signing.key_id, b"")
        link = envelope.id
        for each in (*envelope.handovers, handover):
            link = each.id(link)
        handover = handover._replace(signature=signing.sign(HANDOVER, link))
        return replace(envelope, handovers=(*envelope.handovers, handover))

    def _signers_key(self, envelope: Envelope) -> bytes:
        roster = self.keyring.roster
        verify_envelope(roster, envelope, body=False)
        return roster.signing_key(envelope.statement.signer, envelope.signed.key_id, live=True)

    def _prepare(
        self, statement: Statement, formula: Formula | None, recipient: str | None, attachment_ids: tuple[bytes, ...]
    ) -> _Prepared:
        keyring = self.keyring
        if statement.signer != keyring.name or statement.facts.claims:
            raise ValueError("a statement names its real signer, and its facts hold no claims")
        encapsulation = secret = None
        if formula is not None or recipient is not None:
            encapsulation, secret = self._encapsulation(formula, recipient)
        salt = os.urandom(SALT_SIZE)
        header = encode_header(
            statement, salt, encapsulation and encapsulation.id, keyring.signing.key_id, attachment_ids
        )
        header_digest = digest_header(header)
        key = None if secret is None else derive_part_key(secret, header_digest)
        return _Prepared(encapsulation, key, header, header_digest, attachment_ids)

    def _encapsulation(self, formula: Formula | None, recipient: str | None) -> tuple[Encapsulation, bytes]:
        wanted = (None if formula is None else formula.text, recipient)
        with self._lock:
            found = self._current.get(wanted)
        if found is None:
            found = Encapsulation.make(self.keyring.roster, formula, recipient)
            with self._lock:
                self._made[found[0].id] = found[1]
                self._current[wanted] = found
        return found

    def _sign(
        self, statement: Statement, prepared: _Prepared, length: int, body_size: int, body_digest: bytes
    ) -> SignedStatement:
        encapsulation, _, header, header_digest, attachment_ids = prepared
        size = bodies.stated_size(length, statement.label.max_size)
        signed_id = statement_id(header_digest, size, body_size, body_digest)
        signing = self.keyring.signing
        return SignedStatement(
            signed_id,
            statement._replace(size=size),
            header,
            header_digest,
            signing.key_id,
            encapsulation and encapsulation.id,
            attachment_ids,
            body_size,
            body_digest,
            signing.sign(STATEMENT, signed_id),
        )

    def _secret(self, encapsulation: Encapsulation) -> bytes:
        with self._lock:
            secret = self._opened.get(encapsulation.id)
        if secret is None:
            keyring = self.keyring
            secret = encapsulation.secret(
                keyring.roster, keyring.attribute_keys(encapsulation.authority, encapsulation.epoch), keyring
            )
            with self._lock:
                self._opened[encapsulation.id] = secret
        return secret

    def _read(self, envelope: Envelope, body: Iterable[Chunk], key: bytes | None) -> tuple[Part, Iterator[Chunk]]:
        if envelope.encapsulation is None:
            key = None
        elif key is None:
            key = derive_part_key(self._secret(envelope.encapsulation), envelope.signed.header_digest)
        part, content = bodies.read(key, body)
        return part, _of_stated_size(content, envelope.statement)


def release_key(roster: Roster, key: fabeo.AttributeKey, envelope: Envelope) -> bytes:
    """Return one stored part's key, for the authority to release. Only the envelope's head is needed."""
    verify_envelope(roster, envelope, body=False, live=False)
    if envelope.encapsulation is None or envelope.end_to_end is not None:
        raise Denied("part.unopenable", "only a part that is sealed to a formula alone has a key to release")
    return derive_part_key(envelope.encapsulation.secret(roster, [key]), envelope.signed.header_digest)


def _of_stated_size(content: Iterable[Chunk], statement: Statement) -> Iterator[Chunk]:
    """Nodes decided by the stated size, so the content has to bear it out."""
    length = 0
    for chunk in content:
        length += len(chunk)
        if length > statement.size:
            break
        yield chunk
    if bodies.stated_size(length, statement.label.max_size) != statement.size:
        raise tampered("its content is not of the stated size")
