import asyncio
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from partseal.crypto.envelope import Envelope
from partseal.crypto.sealer import Sealer
from partseal.keys.authority.emergency import emergency_request, read_release, release
from partseal.keys.authority.operations import AuthorityAdmin
from partseal.model.errors import Denied, Unavailable
from partseal.model.formula import parse
from partseal.model.label import Facts, Label
from partseal.model.part import Part
from partseal.policy.engine import start_engine
from partseal.policy.language import load_policy
from tests.support.authority import (
    TEXT,
    authority_at,
    edit_policy,
    keyring,
    make_home,
    moved_out,
    opens,
    recorded,
    sealed,
)

NOTE = Facts("text/plain")
REASON = "cardiac arrest in bay 3"


@pytest.fixture
def home(tmp_path):
    return make_home(tmp_path)


@pytest.fixture
def alerts(home):
    """What the authority posts to its alert URL. The receiver answers with `alerts.status`."""

    class Received(list):
        status = 204

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response_only(received.status)
            self.end_headers()

    received = Received()
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        (home / "authority" / "settings.yaml").write_text(f"alert-url: http://127.0.0.1:{server.server_port}/alerts")
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield received
        server.shutdown()


def as_an_edge_would(home, facts=NOTE, **lies):
    async def labelled():
        engine = await start_engine(load_policy(home / "policy.yaml"))
        try:
            return await engine.label(facts)
        finally:
            await engine.close()

    label = asyncio.run(labelled())
    to = "billing" if label.end_to_end else None
    return sealed(
        keyring(home, "intake"),
        label.seal_to.text,
        to=to,
        facts=facts._replace(claims=()),
        label=label._replace(**lies),
    )


def ask(home, part, name="physician", signer=None, age=0):
    keys, policy = keyring(home, name), load_policy(home / "policy.yaml")
    request = emergency_request(signer or keys, part, REASON, time.time() - age)
    with AuthorityAdmin(home) as admin:
        answer = asyncio.run(release(admin, admin.authority(), policy, policy.principal(name), request))
    return read_release(keys, part, answer)[0]


def break_glass(partseal, place, part, *options, reason=REASON):
    (place / "part").write_bytes(part.to_bytes())
    usual = ("--as", "physician", "--reason", reason, "--out", place / "opened", "--json")
    return partseal("authority", "emergency", place / "part", *usual, *options)


def test_the_service_records_alerts_and_releases(partseal, home, alerts, tmp_path):
    part, diary = as_an_edge_would(home), as_an_edge_would(home, Facts("text/plain", categories=("diary",)))
    folder = moved_out(home, "physician")
    assert not opens(folder.keyring(), part)
    with open(tmp_path / "log", "wb") as log, authority_at(home, stderr=log) as url:
        refused = break_glass(partseal, tmp_path, diary, "--home", folder.path, "--authority", url)
        assert refused.code == 1 and "emergency.not-allowed" in refused.err and not (tmp_path / "opened").exists()
        ran = break_glass(partseal, tmp_path, part, "--home", folder.path, "--authority", url)
    assert ran.code == 0 and (tmp_path / "opened").read_text() == TEXT
    denied, allowed = recorded(home, "emergency")
    assert (denied["decision"], allowed["decision"], allowed["detail"]) == ("deny", "allow", {"reason": REASON})
    assert allowed["id"] == json.loads(ran.out)["audit_id"] and allowed["parts"][0]["part_id"] == part.id.hex()
    assert [(alert["audit_id"], alert["principal"], alert["reason"]) for alert in alerts] == [
        (allowed["id"], "physician", REASON)
    ]
    logged = (tmp_path / "log").read_text()
    assert "emergency access" in logged and REASON not in logged


def test_it_works_in_a_home_without_the_service_and_for_earlier_eras(partseal, home, tmp_path):
    part = as_an_edge_would(home)
    with AuthorityAdmin(home) as admin:
        admin.rotate()
        admin.revoke("intake")
    ran = break_glass(partseal, tmp_path, part, "--home", home)
    assert ran.code == 0 and json.loads(ran.out)["audit_id"] and (tmp_path / "opened").read_text() == TEXT


@pytest.mark.parametrize("reason", [" \t", "...", "x" * 501])
def test_a_reason_must_be_stated(partseal, home, tmp_path, reason):
    ran = break_glass(partseal, tmp_path, sealed(keyring(home, "intake")), "--home", home, reason=reason)
    assert ran.code == 2 and "state the reason" in ran.err


def test_the_key_opens_that_one_part(home):
    sealer, statement = Sealer(keyring(home, "intake")), as_an_edge_would(home).statement
    first, twin = (sealer.seal(Part("text", TEXT), statement, formula=statement.label.seal_to) for _ in range(2))
    assert first.encapsulation is twin.encapsulation
    key, physician = ask(home, first), keyring(home, "physician")
    assert opens(physician, first, key) and not opens(physician, twin, key)


@pytest.mark.parametrize(
    "facts",
    [
        Facts("text/plain", categories=("diary",)),
        Facts("text/plain", categories=("conversation",)),
        Facts("text/plain", sniffed=("image/png",)),
        Facts("text/plain", claims=(Label(readers=(parse("id:billing"),), own_readers=True),)),
    ],
    ids=["another declaration is silent", "end to end", "a sniffed type is silent", "the sender's own readers"],
)
def test_every_matching_declaration_must_allow_it_whatever_the_origin_claims(home, facts):
    with pytest.raises(Denied, match=r"emergency\.not-allowed"):
        ask(home, as_an_edge_would(home, facts, emergency=(parse("role:clinician"),)))


@pytest.mark.parametrize("name", ["intake", "thumbnailer"])
def test_only_the_named_may_break_the_glass_and_never_a_transformer(home, name):
    with pytest.raises(Denied, match="this principal may not"):
        ask(home, as_an_edge_would(home), name)


def test_both_the_signed_label_and_the_present_policy_must_allow_it(home):
    allowed_then = as_an_edge_would(home)
    edit_policy(home, "    emergency: role:clinician\n", "    # none\n")
    shut_then = as_an_edge_would(home)
    with pytest.raises(Denied, match=r"emergency\.not-allowed"):
        ask(home, allowed_then)
    edit_policy(home, "    # none\n", "    emergency: role:clinician\n")
    with pytest.raises(Denied, match=r"emergency\.not-allowed"):
        ask(home, shut_then)


def test_a_forged_statement_or_request_is_refused_and_recorded(home):
    part, physician = as_an_edge_would(home), keyring(home, "physician")
    forged = Envelope(part.signed._replace(signature=bytes(64)), part.encapsulation, part.body)
    impostor = physician.with_roster(physician.roster)
    impostor.signing = keyring(home, "billing").signing
    for arguments in ({"part": forged}, {"part": part, "signer": impostor}, {"part": part, "age": 3600}):
        with pytest.raises(Denied):
            ask(home, **arguments)
    rules = [entry["rules"] for entry in recorded(home, "emergency")]
    assert rules == [["signature.invalid"], ["signature.invalid"], ["request.expired"]]


def test_a_part_that_is_not_sealed_has_no_key_to_release(home):
    statement = as_an_edge_would(home).statement
    with pytest.raises(Denied, match=r"emergency\.not-needed"):
        ask(home, Sealer(keyring(home, "intake")).seal(Part("text", TEXT), statement, formula=None))


def test_no_key_is_made_for_an_epoch_or_authority_that_there_never_was(home):
    with AuthorityAdmin(home) as admin:
        authority = admin.authority()
    roster = authority.roster
    for era, epoch in ((roster.authority, roster.epoch + 1), (b"none", roster.epoch)):
        with pytest.raises(Denied, match=r"authority\.unknown"):
            authority.key_for(era, epoch, ["role:billing"])
    with pytest.raises(Denied, match=r"authority\.unknown"):
        roster.authority_key(b"none")


def test_no_key_leaves_without_its_alert(home, alerts):
    alerts.status = 500
    with pytest.raises(Unavailable, match=r"alert\.undelivered"):
        ask(home, as_an_edge_would(home))
    assert recorded(home, "emergency")[-1]["rules"] == ["alert.undelivered"]


def test_no_key_leaves_without_its_record(home, monkeypatch):
    async def unrecorded(*_):
        raise Unavailable("audit.unavailable")

    monkeypatch.setattr("partseal.audit.log.AuditLog.record", unrecorded)
    with pytest.raises(Unavailable, match=r"audit\.unavailable"):
        ask(home, as_an_edge_would(home))


def test_a_declaration_about_the_parts_origin_must_allow_it_too(home):
    part = as_an_edge_would(home)
    assert ask(home, part)
    edit_policy(home, "  diary:\n", "  from-intake:\n    match: {media: text/*, from: id:intake}\n  diary:\n")
    with pytest.raises(Denied, match=r"emergency\.not-allowed"):
        ask(home, part)
