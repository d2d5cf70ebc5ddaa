"""Permits give a transformer one part's key for one job; receipts tie its output back to the origin.

That a permit is used only once needs shared state, and that an output has a permitted type needs sniffing. Both are the
enforcing edge's to check, by `Permit.id` and `Permit.produces`.
"""

from collections.abc import Mapping

import orjson

from partseal.crypto import cbor, encapsulation
from partseal.crypto.envelope import Envelope
from partseal.crypto.sealer import Sealer
from partseal.crypto.statement import MAX_PERMIT, PERMIT, Permit, Receipt
from partseal.crypto.verification import not_permitted, verify_permit
from partseal.model.errors import Denied
from partseal.model.part import Json, Part

__all__ = ["Permit", "Receipt", "issue_permit", "make_receipt", "redeem", "verify_receipt"]


def issue_permit(
    sealer: Sealer,
    envelope: Envelope,
    *,
    transformer: str,
    operation: str,
    parameters: Mapping[str, Json],
    produces: tuple[str, ...],
    max_size: int,
    recipient: str,
    expires: int,
) -> Permit:
    """Return a permit for a part that `sealer` has just sealed. Its key opens no attachment and no other part.

    The parameters are signed but not encrypted: every node on the way, and every reader of the output, sees them.
    """
    keyring = sealer.keyring
    if envelope.statement.signer != keyring.name:
        raise not_permitted("only the edge that sealed a part can permit a transform of it")
    if envelope.end_to_end is not None or envelope.statement.receipt is not None:
        raise not_permitted("an end-to-end part or a transformer's output cannot be transformed")
    key_id, public = keyring.roster.recipient_key(transformer)
    try:
        given = orjson.dumps(dict(parameters))
    except orjson.JSONEncodeError:
        raise cbor.malformed("permit") from None
    parties = [keyring.name, keyring.signing.key_id, transformer, key_id]
    job = [operation, given, envelope.id, produces, max_size, recipient, expires]
    terms = cbor.encode([*parties, *job], MAX_PERMIT, "permit")
    wrapped = encapsulation.wrap(sealer.part_key(envelope) if envelope.sealed else b"", public, _context(terms))
    permit = Permit.from_terms(terms, cbor.digest(b"wrapped key", wrapped), b"", wrapped)
    return permit._replace(signature=keyring.signing.sign(PERMIT, permit.id))


def redeem(sealer: Sealer, permit: Permit, envelope: Envelope, now: float) -> Part:
    """Return the part, if the permit is its sealing edge's, for this very part and this transformer, and still good."""
    keyring = sealer.keyring
    sealer.verify(envelope)
    verify_permit(keyring.roster, permit, envelope.signed)
    if permit.transformer != keyring.name:
        raise not_permitted("the permit is another transformer's")
    if not now < permit.expires:
        raise not_permitted("the permit has expired")
    try:
        key = encapsulation.unwrap(permit.wrapped, keyring, permit.transformer_key_id, _context(permit.terms))
        return sealer.open(envelope, key=key)
    except Denied:
        raise not_permitted("the permit's key does not open the part") from None


def make_receipt(permit: Permit, envelope: Envelope, deleted: bool) -> Receipt:
    """Return what goes into the statement of each output. Signing that statement signs the receipt."""
    return Receipt(permit._replace(wrapped=b""), envelope.signed, deleted)


def verify_receipt(sealer: Sealer, output: Envelope) -> None:
    """Raise Denied unless `output` has a receipt that leads back to its origin. `Sealer.verify` checks any receipt."""
    if output.statement.receipt is None:
        raise not_permitted("the part has no receipt")
    sealer.verify(output, body=False)


def _context(terms: bytes) -> bytes:
    return cbor.digest(b"permit terms", terms)
