"""Sealing, opening and inspecting files. A source or an output is a path or a binary stream, of any size.

A file's name is not stored. Opening evaluates no rule of the policy, so an image's protected regions stay filled.
`progress(step, done, total)` is told how far the work is. A refusal raises Refused, a bad argument InputError, and a
file that cannot be read or written OSError.
"""

import os
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from partseal.audit.entry import Entry, PartRecord
from partseal.audit.log import AuditLog
from partseal.crypto import envelope
from partseal.crypto.envelope import Envelope
from partseal.crypto.roster import Roster
from partseal.crypto.sealer import Sealer
from partseal.crypto.statement import Statement
from partseal.crypto.verification import verify_envelope
from partseal.keys.filestreams import Place, Progress, Scan, reading, writing
from partseal.keys.home import ROSTER, Folder, is_home
from partseal.keys.keyfiles import read_file
from partseal.keys.renewal import current_keyring
from partseal.model.errors import SYNC, Denied, InputError, Malformed, TooLarge
from partseal.model.formula import Formula, FormulaError, fold, parse
from partseal.model.label import UNSTATED, Facts, Label
from partseal.model.part import Part
from partseal.policy.document import shown

_NOT_A_READER = "reader.not-allowed"
_CHUNK = 256 << 10


class SealedFile(NamedTuple):
    """What anyone who holds a sealed file can see. Unless `verified`, all of it is only what the file claims."""

    id: str
    verified: bool
    sealed: bool  # False for a public part, which is only signed
    readers: str | None  # the formula that the ciphertext needs
    recipient: str | None  # the principal whose own key it needs
    epoch: int
    signer: str
    origin: str  # where this is not the signer, it is the signer's word
    signer_revoked: bool  # its key has been revoked, so it may have been made by whoever holds that key now
    size: int  # of the content; rounded up below 64 KiB
    message_id: str
    to: tuple[str, ...]
    purpose: str | None
    types: tuple[str, ...]
    label: dict[str, Any]
    attachments: int
    can_open: bool | None = None  # None when no principal was named
    audit_id: str | None = None  # of the entry that recorded the opening


def seal_file(
    source: Place,
    out: Place,
    *,
    home: str | os.PathLike[str],
    name: str,
    readers: str | None = None,
    to: str | None = None,
    authority: str | None = None,
    progress: Progress | None = None,
) -> SealedFile:
    """Seal and sign a file as `name`, in one pass. Opening needs a key that fits `readers`, and the own key of `to`.

    No declaration of the policy is applied. The sealer can open the result only if it is a reader itself.
    It first asks for revocations at `authority`, which by default is the service that the folder last reached.
    """
    if readers is None and to is None:
        raise InputError("say who may open it: give readers (a formula), to (one principal), or both")
    formula = None if readers is None else _formula(readers)
    sealer = _sealer(home, name, authority, sealing=True)
    keyring = sealer.keyring
    roster = keyring.roster
    roster.signing_key(keyring.name, keyring.signing.key_id, live=True)
    recipient = None if to is None else fold(to.strip())
    if recipient is not None and recipient not in roster.names:
        raise InputError(f"no principal is called {recipient!r}; there are: {shown(', '.join(roster.names), 1000)}")
    label = Label(
        readers=() if formula is None else (formula,),
        end_to_end=recipient is not None,
        own_readers=True,
        sealed=True,
        seal_to=formula,
    )
    facts = Facts(UNSTATED)
    statement = Statement(keyring.name, keyring.name, str(uuid.uuid4()), (), None, facts, label, filtered=False)
    with reading(source, "sealing", progress) as given, writing(out, given, private=False) as write:
        content = iter(lambda: given.read(_CHUNK), b"")
        head = sealer.seal_stream(Part("raw", b""), content, statement, write, formula=formula, end_to_end=recipient)
    return _describe(head, roster)._replace(can_open=sealer.can_open(head))


def open_file(
    source: Place,
    out: Place,
    *,
    home: str | os.PathLike[str],
    name: str,
    key: bytes | None = None,
    authority: str | None = None,
    progress: Progress | None = None,
) -> SealedFile:
    """Write the content of a sealed file, or of a sealed part saved from a message, or raise Refused.

    No byte is written until the whole file has matched its signature and the opening is in the audit log of `name`.
    On failure a path is left as it was. A key that does not fit is told what was needed; every other fault in the file
    gives one and the same error. `key` is that one part's key, released in an emergency. `authority` is as for
    `seal_file`.
    """
    folder = Folder.find(Path(home), name)
    sealer = Sealer(current_keyring(folder, authority, sealing=False))
    keyring = sealer.keyring
    with (
        reading(source, "verifying", progress, twice=True) as given,
        writing(out, given, private=True) as write,
        AuditLog.open(
            folder.audit_db, node=keyring.name, signing_seed=keyring.signing.seed, digest_key=keyring.digest_key
        ) as log,
    ):
        verified = audit_id = None
        try:
            scan = Scan(given)
            sealer.verify(scan.head, body=False, live=False)
            verified = scan.head
            if key is None and not sealer.can_open(verified):
                raise Denied(_NOT_A_READER, _needs(verified, keyring.name) + _cure(verified, folder, keyring.roster))
            _, content = sealer.open_stream(verified, scan.body("opening"), key=key, live=False)
            audit_id = log.record_now(_opening(keyring.name, verified, (), emergency=key is not None))
            for chunk in content:
                write(chunk)
        except (Denied, Malformed, TooLarge) as cause:
            error = cause if cause.rule == _NOT_A_READER else _unopenable()
            entry = _opening(keyring.name, verified, cause.rules, emergency=key is not None)
            if audit_id is not None:
                entry = entry._replace(detail={**(entry.detail or {}), "of": audit_id})
            error.audit_id = log.record_now(entry)
            raise error from None
    return _describe(verified, keyring.roster)._replace(can_open=sealer.can_open(verified), audit_id=audit_id)


def inspect_file(
    source: Place,
    *,
    home: str | os.PathLike[str] | None = None,
    name: str | None = None,
    progress: Progress | None = None,
) -> SealedFile:
    """Say what a sealed file shows without being opened, or raise Refused with what is wrong with it.

    With `home` its signatures are verified. With `name` too, the result says whether that principal's keys fit.
    """
    if home is None and name is not None:
        raise InputError("to check a principal's keys, give its home too")
    sealer = None if home is None or name is None else _sealer(home, name)
    roster = sealer.keyring.roster if sealer else None if home is None else _roster(Path(home))
    with reading(source, "verifying", progress) as given:
        head = Scan(given).head
    if roster is not None:
        verify_envelope(roster, head, body=False, live=False)
    return _describe(head, roster)._replace(can_open=sealer.can_open(head) if sealer else None)


def read_head(source: Place) -> Envelope:
    """Return a sealed file without its bodies. Nothing is verified."""

    def skip(pieces: Iterator[bytes]) -> bytes:
        deque(pieces, maxlen=0)
        return b""

    with reading(source, "reading") as given:
        return envelope.read(given.read, skip)


def _sealer(home: str | os.PathLike[str], name: str, authority: str | None = None, *, sealing: bool = False) -> Sealer:
    return Sealer(current_keyring(Folder.find(Path(home), name), authority, sealing=sealing))


def _roster(home: Path) -> Roster:
    if is_home(home):
        return read_file(home / ROSTER, Roster)
    return current_keyring(Folder.alone(home), None, sealing=False).roster


def _formula(text: str) -> Formula:
    try:
        return parse(text)
    except FormulaError as error:
        raise InputError(f"readers, at character {error.offset + 1}: {error}") from None


def _needs(head: Envelope, name: str) -> str:
    needs = [] if head.formula is None else [f"a key for {head.formula} in epoch {head.epoch}"]
    needs += [] if head.end_to_end is None else [f"the own key of {head.end_to_end}"]
    return shown(f"the keys of {name} do not fit; opening this needs {', and '.join(needs)}", 5000)


def _cure(head: Envelope, folder: Folder, roster: Roster) -> str:
    """Point to `sync` if the policy gives this principal what its keys lack."""
    from partseal.policy.language import load_policy

    if head.formula and head.end_to_end in (None, folder.name) and not roster.is_revoked(folder.name):
        with suppress(InputError):
            policy = load_policy(folder.policy)
            attributes = policy.principal(folder.name).attributes
            if folder.name not in policy.transformers and head.formula.satisfied_by(attributes):
                return f". The policy allows it, so {SYNC}"
    return ""


def _unopenable() -> Denied:
    return Denied(
        "file.unopenable",
        "this is not an intact sealed file of version 1 from this set-up, or its signer is new and this folder needs "
        "`partseal authority sync`; `partseal inspect` can say more",
    )


def _opening(name: str, head: Envelope | None, rules: tuple[str, ...], *, emergency: bool) -> Entry:
    """Return the audit entry. `head` is given only once it is verified, so that a forgery puts nothing in the log."""
    entry = Entry("open", "deny" if rules else "allow", recipient=name, rules=rules)
    if head is None:
        return entry
    said = head.statement
    record = PartRecord(0, "denied" if rules else "readable", said.label, _types(said), rules, said.size, said.origin)
    return entry._replace(
        message_id=said.message_id,
        origin=said.origin,
        purpose=said.purpose,
        parts=(record._replace(part_id=head.id.hex(), first_message_id=said.message_id, opened=not rules),),
        detail={"signer": said.signer, "emergency": emergency},
    )


def _types(statement: Statement) -> tuple[str, ...]:
    return tuple(dict.fromkeys((statement.facts.stated, *statement.facts.sniffed)))


def _describe(head: Envelope, roster: Roster | None) -> SealedFile:
    """`roster` is given only once the signatures have been verified against it."""
    said = head.statement
    revoked = False
    if roster is not None:
        try:
            roster.signing_key(said.signer, head.signed.key_id, live=True)
        except Denied:
            revoked = True
    return SealedFile(
        id=head.id.hex(),
        verified=roster is not None,
        sealed=head.sealed,
        readers=None if head.formula is None else head.formula.text,
        recipient=head.end_to_end,
        epoch=head.epoch,
        signer=said.signer,
        origin=said.origin,
        signer_revoked=revoked,
        size=said.size,
        message_id=said.message_id,
        to=said.to,
        purpose=said.purpose,
        types=_types(said),
        label=said.label.as_dict(),
        attachments=len(head.attachments),
    )
