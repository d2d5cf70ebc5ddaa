import asyncio
import sqlite3
import subprocess
import sys
import threading
import time

import psycopg
import pytest

from partseal.audit import floods, log, writer
from partseal.audit.backends import open_store
from partseal.audit.encoding import patient_token
from partseal.audit.entry import Entry
from partseal.audit.log import AuditLog
from partseal.audit.query import entries_of
from partseal.audit.verification import verify_log
from partseal.model.errors import InputError, Unavailable
from tests.support.audit import NOTE, SCAN, decision, fill, numbered, part, source_at, sql, verifier_of, wait_until
from tests.support.programs import ROOT, free_port


def stored(source):
    return entries_of(source.location, source.node)


def events(source):
    return [entry["event"] for entry in stored(source)]


def tick_until(audit, condition):
    return wait_until(lambda: asyncio.run(audit.tick()) or condition())


@pytest.fixture
def impatient(monkeypatch):
    for module in ("sqlite", "postgres"):
        monkeypatch.setattr(f"partseal.audit.{module}.LOCK_WAIT", 0.05)


async def test_an_entry_is_stored_whole_by_the_time_its_id_is_returned(source):
    scan = part(rules=("a.b",), origin="intake", part_id="ab", first_message_id="m0", digest="cd", redactions=2)
    fields = {"task_id": "t", "operation": "send", "peer": "p", "next": "n", "purpose": "treatment", "policy": "ef"}
    with source.log() as audit:
        audit_id = await audit.record(decision(parts=(scan,), rules=("a.b",), shadow=True, detail={"n": 1}, **fields))
        [entry] = stored(source)
    assert abs(entry.pop("time") / 1e6 - time.time()) < 300
    assert entry == fields | {
        "v": 1,
        "id": audit_id,
        "node": "edge",
        "event": "decision",
        "decision": "deny",
        "message_id": "m",
        "direction": "request",
        "origin": "intake",
        "recipient": "radiologist",
        "rules": ["a.b"],
        "shadow": True,
        "detail": {"n": 1},
        "parts": [
            {"index": 0, "outcome": "readable", "label": SCAN.as_dict(), "types": ["application/dicom"]}
            | {"rules": ["a.b"], "size": 526_000, "origin": "intake", "part_id": "ab", "first_message_id": "m0"}
            | {"digest": "cd", "redactions": 2}
        ],
    }


def test_remembered_encodings_never_leak_into_another_entry(tmp_path):
    source = source_at(tmp_path / "audit.db")
    changes = [{name: "x"} for name in Entry._fields[:13] if name not in ("decision", "rules", "message_id")]
    changes += [{"decision": "deny"}, {"rules": ["x"]}, {"shadow": True}]
    in_parts = [{"outcome": "x"}, {"types": ["x"]}, {"rules": ["x"]}, {"origin": "x"}, {"opened": True}, {"index": 4}]

    def changed(value, change):
        return value._replace(**{name: tuple(new) if type(new) is list else new for name, new in change.items()})

    fill(source, [decision(parts=(part(), *(changed(part(), each) for each in in_parts), part(NOTE)))])
    fill(source, [decision(), *(changed(decision(), change) for change in changes)])
    many, _, *entries = stored(source)
    assert all(change.items() <= entry.items() for change, entry in zip(changes, entries, strict=True))
    assert many["parts"][1:-1] == [many["parts"][0] | change for change in in_parts]
    assert many["parts"][-1]["label"] == NOTE.as_dict()


def test_patients_and_content_are_stored_only_as_keyed_digests(tmp_path):
    one, other = source_at(tmp_path / "one.db", "one"), source_at(tmp_path / "other.db", "other")
    with one.log() as audit, other.log() as elsewhere:
        entry = decision(patient_id="MRN-4711")
        audit.record_now(entry)
        audit.record_now(decision(patient_digest=audit.patient_digest(patient_token(" MRN-4711"))))
        assert audit.digest(b"MRN-4711") not in (
            elsewhere.digest(b"MRN-4711"),
            audit.patient_digest(patient_token("MRN-4711")),
        )
        assert elsewhere.patient_digest(patient_token("MRN-4711")) != audit.patient_digest(patient_token("MRN-4711"))
    assert [each["patient"] for each in stored(one)] == [audit.patient_digest(patient_token("MRN-4711"))] * 2
    assert b"MRN-4711" not in one.location.read_bytes() + repr(entry).encode()
    assert one.location.stat().st_mode & 0o777 == 0o600


def test_odd_text_is_stored_as_text_and_outsize_text_is_cut(source):
    ids = ["'); DROP TABLE entries; --", "a\0b", "{bytes} ? %s", "名前", "\ud800", "x" * 10**6]
    with source.log() as audit:
        for message_id in ids:
            audit.record_now(decision(message_id, detail={"n": 2**70 if message_id == "\ud800" else 1}))
    assert [entry["message_id"] for entry in stored(source)] == [*ids[:4], "\\ud800", "x" * 1024 + "…"]
    assert verify_log(source).ok


async def test_calls_in_flight_share_commits_and_a_lone_call_waits_for_no_timer(source, monkeypatch):
    monkeypatch.setattr(writer, "_NOTE_DELAY", 3600)
    with source.log() as audit:
        store, commits = audit._writer._store, []
        monkeypatch.setattr(store, "append", lambda rows, real=store.append: commits.append(len(rows)) or real(rows))
        await audit.record(decision())
        audit.note(Entry("delivery", "allow"))
        ids = await asyncio.gather(*map(audit.record, numbered(300)))
    assert (commits, len(set(ids))) == ([1, 256, 45], 300)


def test_a_note_is_stored_soon_without_anybody_waiting(source):
    with source.log() as audit:
        audit.note(Entry("delivery", "allow"))
        assert wait_until(lambda: events(source)) == ["delivery"]


async def test_a_cancelled_call_does_not_disturb_those_beside_it(source):
    with source.log() as audit:
        gone, kept = (asyncio.create_task(audit.record(entry)) for entry in numbered(2))
        await asyncio.sleep(0)
        gone.cancel()
        assert await kept == stored(source)[1]["id"]


async def test_an_entry_that_cannot_be_encoded_fails_alone(source):
    odd = Entry("decision", "allow", detail={"odd": object()})
    with source.log() as audit:
        audit.note(odd)
        failed, kept = await asyncio.gather(audit.record(odd), audit.record(decision()), return_exceptions=True)
    assert isinstance(failed, TypeError)
    assert {entry["event"]: entry.get("detail", entry["id"]) for entry in stored(source)} == {
        "decision": kept,
        "outage": {"refused": 0, "lost": 1},
    }


def test_a_closed_log_refuses(source):
    with source.log() as audit:
        pass
    with pytest.raises(Unavailable):
        audit.record_now(decision())


async def test_a_locked_database_refuses_without_stalling_the_loop_and_then_recovers(source, impatient):
    with source.log() as audit, open_store(source.location, source.node, write=True) as rival:
        with rival.locked():
            audit.note(Entry("delivery", "allow"))
            recording = asyncio.create_task(audit.record(decision()))
            await asyncio.sleep(0)
            assert not recording.done()
            with pytest.raises(Unavailable) as refusal:
                await recording
            assert (refusal.value.status, audit.healthy) == (503, False)
        wait_until(lambda: audit.healthy)
        await audit.record(decision())
    assert events(source) == ["delivery", "outage", "decision"]
    assert stored(source)[1]["detail"] == {"refused": 1, "lost": 0}


def test_notes_are_bounded_in_an_outage_and_the_lost_ones_counted(source, impatient, monkeypatch):
    monkeypatch.setattr(writer, "_NOTE_DELAY", 3600)
    monkeypatch.setattr(writer, "MAX_NOTES", 3)
    with source.log() as audit:
        for entry in numbered(10):
            audit.note(entry)
    assert [entry.get("detail") for entry in stored(source)] == [None, None, None, {"refused": 0, "lost": 7}]


async def test_a_commit_that_hangs_is_refused_in_time(source, monkeypatch):
    released = threading.Event()
    with source.log() as audit, monkeypatch.context() as patch:
        patch.setattr(log, "TIMEOUT", 0.05)
        patch.setattr(audit._writer._store, "append", lambda rows: released.wait() and 0)
        with pytest.raises(Unavailable):
            await audit.record(decision())
        with pytest.raises(Unavailable):
            audit.record_now(decision())
        released.set()


def child(script, source):
    start = f"from tests.support.audit import *\nsource = source_at({str(source.location)!r})\n"
    return subprocess.Popen([sys.executable, "-c", start + script], cwd=ROOT, stdout=subprocess.PIPE, text=True)


FULL_DISK = """
import resource
from partseal.model.errors import Unavailable
with source.log() as audit:
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, resource.RLIM_INFINITY))
    try:
        while True:
            print("id", audit.record_now(decision()))
    except Unavailable:
        assert not audit.healthy
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    wait_until(lambda: audit.healthy)
    print("id", audit.record_now(decision()))
"""


def test_a_full_disk_refuses_and_the_log_recovers_when_there_is_room(tmp_path):
    source = source_at(tmp_path / "audit.db")
    with child(FULL_DISK, source) as process:
        ids = [line.split()[1] for line in process.stdout if line.startswith("id ")]
    assert process.returncode == 0
    assert [entry["id"] for entry in stored(source) if entry["event"] == "decision"] == ids
    assert events(source)[-2:] == ["outage", "decision"] and verify_log(source).ok


UNDER_LOAD = """
import asyncio
async def calls(audit):
    while True:
        print("id", await audit.record(decision()), flush=True)
        await audit.tick()
async def main():
    audit = source.log()
    await asyncio.gather(*(calls(audit) for _ in range(16)))
asyncio.run(main())
"""


def test_whatever_workers_were_told_is_durable_survives_kill_9(source):
    workers, told = [child(UNDER_LOAD, source) for _ in range(2)], []
    try:
        told += [worker.stdout.readline() for _ in range(1200) for worker in workers]
        assert verify_log(source).problems == []
    finally:
        for worker in workers:
            worker.kill()
            told += worker.stdout.readlines()
            worker.communicate()
    ids = {line[3:-1] for line in told if line.startswith("id ") and line.endswith("\n")}
    assert len(ids) >= 2000 and ids <= {entry["id"] for entry in stored(source)}
    source.log().close()
    report = verify_log(source)
    assert (report.problems, report.unsigned) == ([], 0)


def test_a_postgres_that_crashes_loses_nothing_and_is_used_again(postgres, capfd):
    source = source_at(postgres.new_database())
    with source.log() as audit:
        kept = audit.record_now(decision())
        postgres.stop()
        try:
            with pytest.raises(Unavailable):
                audit.record_now(decision())
            late = source.log()
            assert not late.healthy
        finally:
            postgres.start()
        wait_until(lambda: audit.healthy and late.healthy)
        late.close()
    assert stored(source)[0]["id"] == kept and verify_log(source).ok
    assert postgres.password not in "".join(capfd.readouterr())


def test_postgres_commits_wait_for_the_disk_whatever_the_server_prefers(postgres):
    url = postgres.new_database()
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(f"ALTER DATABASE {connection.info.dbname} SET synchronous_commit = off")
    assert sql(source_at(url), "SHOW synchronous_commit") == [("on",)]


def test_commits_of_every_size_keep_their_order_and_share_a_few_statements(tmp_path):
    size, prepared = 0, []
    with open_store(tmp_path / "audit.db", "edge", write=True) as store:
        store._connection.set_authorizer(lambda action, *_: prepared.append(action) or sqlite3.SQLITE_OK)
        for count in (*range(1, 70), 255, 256):
            rows = [(size + number, "", b"", b"", b"{}") for number in range(1, count + 1)]
            size += count
            assert store.append(rows) == size
        assert store.run("SELECT count(*), sum(number = time) FROM entries") == [(size, size)]
    assert 0 < prepared.count(sqlite3.SQLITE_INSERT) < 10


def test_sqlite_commits_wait_for_the_disk(tmp_path):
    assert sql(source_at(tmp_path / "audit.db"), "PRAGMA synchronous") == [(2,)]


@pytest.mark.parametrize(
    "url", ["postgresql://u:s3cret@[::1/db", "postgresql://u:s3cret@127.0.0.1:{}/db", "x://s3cret"]
)
def test_a_bad_url_is_refused_without_its_password(url):
    with pytest.raises((InputError, Unavailable)) as error:
        open_store(url.format(free_port()), "edge")
    assert "s3cret" not in str(error.value)


def test_a_location_that_can_never_work_stops_start_up(tmp_path):
    (tmp_path / "text.db").write_text("not a database, " * 20)
    fill(source_at(tmp_path / "other.db", "other"), [])
    fill(source_at(tmp_path / "later.db"), [])
    sql(source_at(tmp_path / "later.db"), "UPDATE log SET version = 2")
    causes = {
        "text": "not an audit log",
        "other": "log of 'other'",
        "later": "later partseal",
        "no/where": "cannot make",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            source_at(tmp_path / f"{name}.db").log()
    with pytest.raises(InputError, match="a witness is"):
        AuditLog.open(tmp_path / "a.db", node="a", signing_seed=bytes(32), digest_key=bytes(32), witnesses=["w:80"])


def test_checkpoints_are_signed_on_a_timer_also_when_idle_and_do_not_pile_up(source, monkeypatch):
    monkeypatch.setattr(log, "SIGN_BUSY", 0)
    monkeypatch.setattr(log, "SIGN_IDLE", 0.2)
    with source.log() as audit:
        audit.record_now(decision())
        assert verify_log(source).unsigned == 1
        tick_until(audit, lambda: verify_log(source).signed == 1)
        first = verify_log(source).signed_at
        tick_until(audit, lambda: verify_log(source).signed_at > first)
    assert sql(source, "SELECT count(*) FROM checkpoints") == [(1,)]


def test_a_rotated_key_signs_from_then_on(source):
    with source.log() as audit:
        audit.record_now(decision())
        audit.use_key(bytes(32))
    assert not verify_log(source).ok
    assert verify_log(source._replace(keys=(*source.keys, verifier_of("edge", bytes(32))))).signed == 1


def test_a_flood_of_failures_is_counted_in_full_in_few_entries(tmp_path):
    source = source_at(tmp_path / "audit.db")
    with source.log() as audit:
        for number in range(20_000):
            audit.count_failure(f"rule.{number % 50}", f"peer-{number}")
    assert len(stored(source)) <= 31
    assert sum(entry.get("detail", {"count": 1})["count"] for entry in stored(source)) == 20_000
    assert stored(source)[0]["peer"] == "peer-0"


def test_a_floods_count_is_recorded_when_its_minute_is_over():
    counter = floods.Floods()
    assert sum(len(counter.add("token.invalid", None, 100.0)) for _ in range(25)) == 10
    assert counter.due(159.0) == []
    assert [entry.detail for entry in counter.due(160.0)] == [{"count": 15}]
    assert [entry.detail for entry in counter.add("token.invalid", None, 161.0)] == [None]
