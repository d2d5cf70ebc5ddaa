"""Everything about a part that can be checked with the roster alone. No pairing happens here.

This shows who signed what. Whether a signer may speak for an origin or a holder, and whether a label is strict enough,
are questions for the policy.
"""

from functools import lru_cache
from hashlib import sha256

from partseal.crypto import signing
from partseal.crypto.body import rounded
from partseal.crypto.envelope import HANDOVER, Envelope
from partseal.crypto.roster import Roster
from partseal.crypto.statement import PERMIT, STATEMENT, Permit, Receipt, SignedStatement
from partseal.model.errors import Denied

# Only successful signature checks are cached. The roster is asked for the key every time, so a revocation takes
# effect at once.
_verify_once = lru_cache(maxsize=4096)(signing.verify)


def verify_envelope(roster: Roster, envelope: Envelope, *, body: bool = True, live: bool = True) -> None:
    """Raise Denied unless the statement, receipt, attachments, handovers and (with `body`) the digests all hold.

    `live=False` is for what was stored: it accepts signers who have been revoked since.
    """
    _verify_one(roster, envelope, body, live)
    signed = envelope.signed
    statement = signed.statement
    inherited: tuple[bytes, ...] = ()
    if statement.receipt is not None:
        _verify_receipt(roster, statement.receipt, signed, live)
        inherited = statement.receipt.signed_input.attachment_ids
    if envelope.attachments or signed.attachment_ids:
        if tuple(each.id for each in envelope.attachments) != signed.attachment_ids:
            raise tampered("its attachments are not the signed ones")
        for each in envelope.attachments:
            # Otherwise anyone could pass on a part that was never addressed to it, as an attachment to its own.
            own = each.statement[:3] == statement[:3] or each.id in inherited
            if not own or each.signed.attachment_ids or each.attachments or each.handovers or each.statement.receipt:
                raise tampered("an attachment belongs to another part")
            _verify_one(roster, each, body, live)
    previous, holders = signed.id, statement.to
    for handover in envelope.handovers:
        if handover.holder not in holders:
            raise not_yours()
        previous, holders = handover.id(previous), handover.to
        check_not_revoked(roster, handover.holder, live)
        public = roster.signing_key(handover.signer, handover.key_id, live=live)
        _verify_once(public, HANDOVER, previous, handover.signature)


def verify_permit(roster: Roster, permit: Permit, signed_input: SignedStatement, *, live: bool = True) -> None:
    """Raise Denied unless the principal that signed this very input also signed the permit. Time is not checked."""
    statement = signed_input.statement
    if permit.input != signed_input.id or permit.signer != statement.signer or statement.receipt is not None:
        raise not_permitted("the permit is not the sealing edge's for this part")
    public = roster.signing_key(permit.signer, permit.key_id, live=live)
    try:
        _verify_once(public, PERMIT, permit.id, permit.signature)
    except Denied:
        raise not_permitted("the permit's signature does not hold") from None


def check_body(signed: SignedStatement, size: int, digest: bytes) -> None:
    if size != signed.body_size or digest != signed.body_digest:
        raise tampered("its body is not the signed one")


def check_not_revoked(roster: Roster, name: str, live: bool = True) -> None:
    """For a principal that another signs for, whose own key is never looked up."""
    if live and roster.is_revoked(name):
        raise Denied("principal.revoked", "the principal that was spoken for is revoked")


def tampered(reason: str) -> Denied:
    return Denied("part.tampered", reason)


def not_yours() -> Denied:
    return Denied("part.not-yours", "only an addressed recipient may pass a part on")


def not_permitted(reason: str) -> Denied:
    return Denied("transform.not-permitted", reason)


def _verify_one(roster: Roster, envelope: Envelope, body: bool, live: bool) -> None:
    signed = envelope.signed
    _verify_statement(roster, signed, live)
    if signed.encapsulation_id != (None if envelope.encapsulation is None else envelope.encapsulation.id):
        raise tampered("its encapsulation is not the signed one")
    intact = envelope.intact
    if body and not (intact is not None and intact[0] is envelope.body and intact[1] == signed.id):
        check_body(signed, len(envelope.body), sha256(envelope.body).digest())
        envelope.intact = envelope.body, signed.id


def _verify_statement(roster: Roster, signed: SignedStatement, live: bool) -> None:
    statement = signed.statement
    _verify_once(roster.signing_key(statement.signer, signed.key_id, live=live), STATEMENT, signed.id, signed.signature)
    if statement.origin != statement.signer:
        check_not_revoked(roster, statement.origin, live)


def _verify_receipt(roster: Roster, receipt: Receipt, output: SignedStatement, live: bool) -> None:
    _verify_statement(roster, receipt.signed_input, live)
    verify_permit(roster, receipt.permit, receipt.signed_input, live=live)
    permit, given, made = receipt.permit, receipt.input, output.statement
    if made.signer != permit.transformer or made.to != (permit.recipient,):
        raise not_permitted("the output is not from the permit's transformer to the permit's recipient")
    if (made.origin, made.message_id, made.purpose) != (given.origin, given.message_id, given.purpose):
        raise not_permitted("the output does not keep its input's origin, message and purpose")
    if made.size > rounded(permit.max_size):
        raise not_permitted("the output is larger than the permit allows")
