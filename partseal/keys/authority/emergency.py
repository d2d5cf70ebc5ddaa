"""Emergency access: the key of one part, for a stated reason, on the record. There is no standing emergency key."""

from __future__ import annotations

import asyncio
import time
from pathlib import Path
from typing import NamedTuple

import structlog
from yarl import URL

from partseal.audit.entry import Entry, PartRecord
from partseal.crypto import recipient
from partseal.crypto.authority import Authority
from partseal.crypto.envelope import Envelope
from partseal.crypto.keyring import Keyring
from partseal.crypto.records import pack, sized, typed, unpacked
from partseal.crypto.sealer import release_key
from partseal.crypto.signing import SIGNATURE_SIZE, key_id_of, verify
from partseal.crypto.verification import verify_envelope
from partseal.keys import files
from partseal.keys.authority.operations import AuthorityAdmin
from partseal.keys.client import AuthorityClient
from partseal.keys.home import Folder
from partseal.model.errors import Denied, InputError, Malformed, Refused, Unavailable
from partseal.model.label import Label
from partseal.model.principal import Principal
from partseal.policy.engine import start_engine
from partseal.policy.language import Policy
from partseal.settings.egress import proxy_for

MAX_REASON = 500
REQUEST_LIFE = 300

_DOMAIN = b"emergency"
_ALERT_TIMEOUT = 10

_log = structlog.get_logger()


def break_glass(sealed: Path, out: Path, *, home: Path, name: str, reason: str, url: str | None) -> str:
    """Get one part's key from the authority's service, or from a HOME's vault, and open it. Return the audit id."""
    folder = Folder.find(home, name)
    keyring = folder.keyring()
    head = files.read_head(sealed)
    request = emergency_request(keyring, head, reason, time.time())
    if out.is_dir() or not out.parent.is_dir():
        raise InputError(f"{out}: no file can be written there")  # before anybody is woken for it
    if url or folder.home is None:
        answer = AuthorityClient(folder, url).emergency(request)
    else:
        with AuthorityAdmin(folder.home) as admin:
            policy = admin.policy().policy
            answer = asyncio.run(release(admin, admin.authority(), policy, policy.principal(folder.name), request))
    key, audit_id = read_release(keyring, head, answer)
    files.open_file(sealed, out, home=home, name=name, key=key)
    return audit_id


def emergency_request(keyring: Keyring, head: Envelope, reason: str, now: float) -> bytes:
    fields = {"name": keyring.name, "issued": int(now), "reason": _stated(reason), "part": head.head_bytes()}
    body = pack("emergency request body", fields)
    return pack("emergency request", {"body": body, "signature": keyring.signing.sign(_DOMAIN, body)})


def read_release(keyring: Keyring, head: Envelope, answer: bytes) -> tuple[bytes, str]:
    with unpacked("emergency release", answer) as fields:
        own = {key.key_id: key for key in keyring.secrets.recipient}[fields["key_id"]]
        return own.unwrap(typed(fields["wrapped"], bytes), _DOMAIN + head.id), typed(fields["audit_id"], str)


async def release(admin: AuthorityAdmin, authority: Authority, policy: Policy, caller: Principal, data: bytes) -> bytes:
    """Answer an authenticated principal's request. The key leaves only after the record and the alert."""
    entry = Entry(
        "emergency", "deny", origin=caller.name, peer=caller.name, recipient=caller.name, policy=policy.digest
    )
    try:
        reason, head = _read_request(authority, caller, data)
        entry = entry._replace(detail={"reason": reason})
        verify_envelope(authority.roster, head, body=False, live=False)
        statement = head.statement
        label = await _label(policy, head)
        types = tuple(dict.fromkeys((statement.facts.stated, *statement.facts.sniffed)))
        part = PartRecord(
            0, "denied", label, types, size=statement.size, origin=statement.origin, part_id=head.id.hex()
        )
        entry = entry._replace(message_id=statement.message_id, purpose=statement.purpose, parts=(part,))
        _check_allowed(policy, caller, head, label)
        key = await asyncio.to_thread(_part_key, authority, head)
    except Refused as refusal:
        refusal.audit_id = await admin.log.record(entry._replace(rules=refusal.rules))
        raise
    allowed = entry._replace(decision="allow", parts=(part._replace(outcome="readable", opened=True),))
    audit_id = await admin.log.record(allowed)
    try:
        await _alert(admin, _Alert(audit_id, caller.name, reason, head.id.hex(), statement.origin, label.declarations))
    except Unavailable as refusal:
        refusal.audit_id = await admin.log.record(entry._replace(rules=refusal.rules, detail={"of": audit_id}))
        raise
    public = authority.roster.member(caller.name).recipient
    wrapped = recipient.wrap(public, key, _DOMAIN + head.id)
    return pack("emergency release", {"audit_id": audit_id, "key_id": key_id_of(public), "wrapped": wrapped})


class _Alert(NamedTuple):
    audit_id: str
    principal: str
    reason: str
    part_id: str
    origin: str
    declarations: tuple[str, ...]


def _stated(reason: str) -> str:
    reason = " ".join(reason.split())
    if not any(each.isalnum() for each in reason) or len(reason) > MAX_REASON:
        raise InputError(f"state the reason for emergency access, in at most {MAX_REASON} characters")
    return reason.encode(errors="backslashreplace").decode()


def _read_request(authority: Authority, caller: Principal, data: bytes) -> tuple[str, Envelope]:
    # The caller's own signature, so that neither a stolen TLS key nor a proxy can break the glass in its name.
    signer = authority.roster.member(caller.name).signing[-1][0]
    try:
        with unpacked("emergency request", data) as outer, unpacked("emergency request body", outer["body"]) as fields:
            verify(signer, _DOMAIN, outer["body"], sized(outer["signature"], SIGNATURE_SIZE))
            check_recent(fields["name"], typed(fields["issued"], int), caller)
            return _stated(typed(fields["reason"], str)), Envelope.from_head(typed(fields["part"], bytes))
    except InputError as error:
        raise Malformed("request.malformed", str(error)) from None


def check_recent(name: object, issued: int, caller: Principal) -> None:
    if name != caller.name:
        raise Denied("request.not-yours", "the request is another principal's")
    if not time.time() - REQUEST_LIFE <= issued <= time.time() + REQUEST_LIFE:
        raise Denied("request.expired", "the request's time is too far from the authority's; check both clocks")


async def _label(policy: Policy, head: Envelope) -> Label:
    engine = await start_engine(policy)
    try:
        facts = policy.with_origin(head.statement.facts, policy.principal(head.statement.origin))
        return await engine.label(facts._replace(claims=(head.statement.label,)))
    finally:
        await engine.close()


def _check_allowed(policy: Policy, caller: Principal, head: Envelope, label: Label) -> None:
    # Neither side can loosen the other: the origin cannot claim it, and a later policy cannot open what was promised
    # to stay shut.
    signed = head.statement.label.emergency
    if head.end_to_end is not None or not (label.emergency and signed):
        raise Denied("emergency.not-allowed", "nobody may break the glass on this part")
    named = all(formula.satisfied_by(caller.attributes) for formula in (*label.emergency, *signed))
    if not (named and caller.known) or caller.name in policy.transformers:
        raise Denied("emergency.not-allowed", "this principal may not break the glass on this part")


def _part_key(authority: Authority, head: Envelope) -> bytes:
    if head.formula is None:
        raise Denied("emergency.not-needed", "this part is not sealed")
    return release_key(authority.roster, authority.key_for(head.authority, head.epoch, head.formula.leaves()), head)


async def _alert(admin: AuthorityAdmin, alert: _Alert) -> None:
    # The reason may name a patient, so it stays out of the operational log.
    _log.critical("emergency access", audit_id=alert.audit_id, principal=alert.principal, part_id=alert.part_id)
    if url := admin.settings.alert_url:
        import httpx

        try:
            proxy = proxy_for(URL(url))
            # With a transport of its own, httpx takes no proxy from the environment.
            transport = httpx.AsyncHTTPTransport(proxy=str(proxy) if proxy else None)
            async with (
                asyncio.timeout(_ALERT_TIMEOUT),
                httpx.AsyncClient(timeout=_ALERT_TIMEOUT, transport=transport) as client,
                client.stream("POST", url, json={"event": "emergency", **alert._asdict()}) as reply,
            ):
                reply.raise_for_status()
        except (httpx.HTTPError, httpx.InvalidURL, OSError):
            raise Unavailable("alert.undelivered", "the alert could not be raised, so no key is released") from None
