import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx
import pytest

from partseal.audit.backends import open_store
from partseal.audit.checkpoints import COSIGNATURE, Verifier
from partseal.audit.cosigning import cosign
from partseal.audit.query import entries_of
from partseal.cli.audit_options import Where
from partseal.keys.authority.founding import create_home
from tests.support.audit import NODES, SECOND, Hospital, decision, fill, sql
from tests.support.postgres import postgres_server
from tests.support.programs import free_port

MARKUP = "[red]x[/red]\x1b[2J"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    (folder / "policy.yaml").write_text(
        "version: 1\nmodalities: {text: {match: {media: text/*}}}\nprincipals:\n"
        + "".join(f"  {name}: {{org: mercy}}\n" for name in NODES[1:])
    )
    create_home(folder / "home", folder / "policy.yaml")
    hospital = Hospital(Where(folder / "home").sources(), int(time.time() - 7200) * SECOND)
    scan = hospital.admit("MRN-1", "m1")
    hospital.admit("MRN-2", "m2", silent="core-gateway")
    hospital.refuse("node.caches", "radiologist")
    hospital.add("intake", decision(MARKUP, purpose=MARKUP))
    hospital.break_glass(scan, "unconscious")
    hospital.write()
    return folder / "home"


@pytest.fixture
def home(made, tmp_path):
    return shutil.copytree(made, tmp_path / "home")


@pytest.fixture
def audit(partseal, home):
    return lambda *words: partseal("audit", *words, "--home", home)


def source_of(home, node):
    return next(source for source in Where(home).sources() if source.node == node)


def lines(ran):
    assert ran.code == 0, ran.err
    return [json.loads(line) for line in ran.out.splitlines()]


@contextmanager
def running(*words, **environment):
    command = [sys.executable, "-m", "partseal", "audit", *map(str, words), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | environment) as process:
        try:
            yield lambda: json.loads(process.stdout.readline())
        finally:
            process.terminate()


def test_verify_covers_every_log_and_exits_1_naming_the_first_bad_entry(audit, home):
    [report] = lines(audit("verify", "--json"))
    assert (report["ok"], len(report["logs"]), report["without_log"]) == (True, 6, ["transcriber"])
    sql(source_of(home, "billing"), "UPDATE entries SET body = replace(body, 'allow', 'deny') WHERE number > 1")
    ran = audit("verify")
    assert ran.code == 1 and "billing: entry 2 was edited" in ran.out


def test_verify_draws_a_progress_bar_on_a_terminal(audit, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "100%" in audit("verify").err


def test_query_prints_every_entry_with_a_message_id_and_a_decision(audit, home):
    total = sum(len(entries_of(source.location, source.node)) for source in Where(home).sources())
    found = lines(audit("query", "--json"))
    assert len(found) == total and all("message_id" in line and line["decision"] in ("allow", "deny") for line in found)
    [denial] = lines(audit("query", "--json", "--decision", "Denied", "--since", "yesterday", "--principal", "Intake"))
    assert denial["rules"] == ["node.caches"]
    assert lines(audit("query", "--json", "--id", denial["id"])) == [denial]
    assert [line["message_id"] for line in lines(audit("query", "--json", "--node", "intake", "--limit", 1))] == [
        MARKUP
    ]


def test_a_read_is_recorded_and_one_that_cannot_be_is_refused(audit, home):
    assert len(lines(audit("query", "--json", "--patient", "MRN-1", "--event", "decision"))) == 3
    authority = source_of(home, "authority")
    read = entries_of(authority.location, "authority")[-1]
    assert (read["event"], read["detail"]) == ("log-read", {"event": "decision"}) and "MRN-1" not in str(read)
    sql(authority, "CREATE TRIGGER full BEFORE INSERT ON entries BEGIN SELECT raise(ABORT, 'full'); END")
    for words in (["query"], ["trace", "m1"], ["export"], ["prove", "--message", "m1", "--out", home / "proof"]):
        ran = audit(*words)
        assert (ran.code, "intake" in ran.out, "cannot be recorded" in ran.err) == (1, False, True)
        assert audit(*words, "--unsafe-unrecorded").code == 0


def test_one_principals_folder_is_enough_for_its_own_log(partseal, home, tmp_path):
    folder = shutil.move(home / "principals" / "billing", tmp_path / "alone")
    assert {line["node"] for line in lines(partseal("audit", "query", "--json", "--home", folder))} == {"billing"}
    assert [log["signed"] for log in lines(partseal("audit", "verify", "--json", "--home", folder))[0]["logs"]] == [5]


def test_text_from_a_log_cannot_steer_the_terminal(audit):
    for words in (["query"], ["trace", MARKUP]):
        out = audit(*words).out
        assert r"[red]x[/red]\x1b[2J" in out and "\x1b" not in out


def test_follow_shows_new_entries_also_of_a_log_that_appears_later(home):
    with running("query", "--home", home, "--follow", "--limit", 1, "--event", "decision") as next_line:
        assert next_line()["message_id"] == MARKUP
        for node in ("intake", "transcriber"):
            fill(source_of(home, node), [decision(f"new at {node}")])
            assert next_line()["message_id"] == f"new at {node}"


def test_trace_follows_a_message_both_ways_and_says_where_it_stops(audit, home):
    hospital = Hospital(Where(home).sources(), int(time.time()) * SECOND)
    chart = hospital.summarise()
    hospital.write()
    out = audit("trace", chart).out
    assert "It was made from: nothing on record." in out and "Cut short" not in out
    assert "└ radiologist → vendor  request  text: stopped  deny reader.not-allowed  message=leak" in out
    assert "    └ coordinator → intake  request  text: carried  allow  read by intake  release triage, 2 bits" in out
    assert "Cut short: there are more than 2 links." in audit("trace", "fetch", "--limit", 2).out
    [found] = lines(audit("trace", "flag", "--json", "--direction", "back", "--depth", 1))
    assert "forward" not in found and not found["back"]["complete"]
    assert [(link["message_id"], link["basis"]) for link in found["back"]["links"]] == [("summary", "named")]
    assert "no part with that id" in audit("trace", "flag", "--part", "ab").err
    named = lines(audit("query", "--json", "--derives-from", chart, "--context", "r"))
    assert [(line["message_id"], line["derives_from"]) for line in named] == [("prompt", [chart])] * 2
    assert audit("verify").code == 0


def test_trace_exits_1_for_a_silent_hop_or_an_unknown_message(audit):
    [journey] = lines(audit("trace", "m1", "--json"))
    assert (len(journey["steps"]), journey["gaps"]) == (8, [])
    ran = audit("trace", "m2")
    assert ran.code == 1 and "intake handed it to core-gateway, which recorded nothing" in ran.out
    assert audit("trace", "m3").code == 1


def test_an_auditor_with_only_public_keys_checks_a_bundle_and_a_copy_of_a_log(audit, partseal, home, tmp_path):
    keys, bundle, copy = tmp_path / "keys.txt", tmp_path / "proof.json", tmp_path / "copy.db"
    keys.write_text(audit("keys").out)
    [made] = lines(audit("prove", "--message", "m1", "--out", bundle, "--json"))
    shutil.copy(source_of(home, "billing").location, copy)
    shutil.rmtree(home)
    assert len(lines(partseal("audit", "check", bundle, "--keys", keys, "--json"))) == made["entries"] == 11
    assert lines(partseal("audit", "verify", "--keys", keys, "--log", copy, "--json"))[0]["logs"][0]["signed"] == 4
    bundle.write_text(bundle.read_text().replace("treatment", "marketing"))
    assert partseal("audit", "check", bundle, "--keys", keys)[:2] == (1, "")


def test_an_export_is_private_and_never_replaces_a_log(audit, home, tmp_path):
    assert audit("export", "--format", "CSV", "--rule", "node.caches", "--out", tmp_path / "out.csv").code == 0
    assert len((tmp_path / "out.csv").read_text().splitlines()) == 2
    assert (tmp_path / "out.csv").stat().st_mode & 0o777 == 0o600
    assert audit("export", "--out", source_of(home, "billing").location).code == 2
    assert audit("verify").code == 0


def test_prune_only_counts_until_told_yes(audit):
    words = ("prune", "--before", "1 hour ago", "--node", "billing", "--json")
    assert [lines(audit(*words, *more))[0]["entries"] for more in ([], ["--yes"], [])] == [4, 4, 0]
    assert audit("verify").code == 0


def test_an_emergency_access_is_marked_as_reviewed(audit):
    [access] = lines(audit("query", "--event", "emergency", "--json"))
    assert audit("review", access["id"], "--note", "Justified").code == 0
    [review] = lines(audit("query", "--event", "emergency-review", "--json"))
    assert review["detail"] == {"of": access["id"], "note": "Justified"}
    assert audit("review", review["id"], "--note", "x").code == 2


def test_the_witness_command_shows_a_log_that_was_removed(audit, home, tmp_path):
    billing = source_of(home, "billing")
    with running("witness", "--state", tmp_path / "w.db", "--home", home, "--listen", "127.0.0.1:0") as next_line:
        witness = next_line()
        with open_store(billing.location, "billing", write=True) as store:
            cosign(store, witness["url"])
        words = ("verify", "--witness", witness["url"], "--witness-key", witness["key"], "--silence", 0)
        assert sum(log["witnessed"] for log in lines(audit(*words, "--json"))[0]["logs"]) == 4
        billing.location.unlink()
        ran = audit(*words)
    assert ran.code == 1 and "billing: the log is gone" in ran.out


def test_a_witness_that_is_down_is_neither_a_pass_nor_tampering(audit):
    key = Verifier("witness.example", COSIGNATURE, bytes(32))
    ran = audit("verify", "--witness", f"http://127.0.0.1:{free_port()}", "--witness-key", str(key))
    assert ran.code == 2 and "FAILED" not in ran.out and "No damage was found" in ran.out
    assert ran.out.count("could not be asked") == 1


def test_serve_makes_up_a_credential_and_asks_for_it(home):
    with running("serve", "--home", home, "--listen", "localhost:0", PARTSEAL_REVIEW_CREDENTIAL="") as next_line:
        site = next_line()
        with httpx.Client(base_url=site["url"], trust_env=False, timeout=60) as client:
            assert client.get("/").status_code == 401
            assert "node.caches" in client.get("/", headers={"authorization": f"Bearer {site['credential']}"}).text


def test_logs_in_postgres_are_found_by_one_url(audit, home, monkeypatch):
    with postgres_server() as server:
        moved = source_of(home, "billing")._replace(location=server.url())
        fill(moved, [decision("in postgres")])
        monkeypatch.setenv("PARTSEAL_AUDIT", server.url())
        assert [line["node"] for line in lines(audit("query", "--message", "in postgres", "--json"))] == ["billing"]
        sql(moved, "DELETE FROM entries")
        ran = audit("verify", "--json")
    assert ran.code == 1 and "entry 1 was removed" in ran.out and server.password not in ran.out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["query", "--since", "01/12/2026"], "more than one day"),
        (["query", "--patient", ""], "--patient is empty"),
        (["query", "--node", "nobody"], "no node 'nobody'"),
        (["verify", "--log", "nowhere.db"], "no audit log here"),
        (["verify", "--log", "."], "this is a folder"),
        (["verify", "--witness", "http://127.0.0.1:9"], "needs --witness-key"),
        (["prove", "--out", "proof.json"], "choose the entries"),
        (["export", "--out", "no/such/folder.csv"], "folder does not exist"),
        (["prune", "--before", "2999-01-01", "--yes"], "in the future"),
        (["serve", "--listen", "0.0.0.0:0"], "only on loopback"),
        (["serve", "--listen", "127.0.0.1"], "an IP address and a port"),
    ],
)
def test_bad_input_exits_2_and_names_the_cause(audit, words, cause):
    ran = audit(*words)
    assert ran.code == 2 and cause in ran.err


def test_a_short_credential_is_refused(audit, monkeypatch):
    monkeypatch.setenv("PARTSEAL_REVIEW_CREDENTIAL", "secret")
    assert audit("serve")[::2] == (2, "PARTSEAL_REVIEW_CREDENTIAL must have at least 20 characters\n")
