"""A log that is removed, cut short or replaced, under its node or while that is down."""

import os
import shutil
import sqlite3
import threading
import time
from contextlib import closing

import psycopg
import pytest

from partseal.audit import postgres as postgres_store
from partseal.audit import pruning, writer
from partseal.audit.query import entries_of
from partseal.audit.recovery import accept_loss
from partseal.audit.verification import verify_log
from partseal.cli.audit_options import Where
from partseal.model.errors import InputError, Unavailable
from tests.support.audit import decision, fill, numbered, source_at, sql, wait_until
from tests.support.authority import make_home
from tests.support.programs import ROOT


def beside(path, suffix):
    return path.with_name(path.name + suffix)


def remove_all(path, _):
    for each in path.parent.glob(f"{path.name}*"):
        each.unlink()


DAMAGE = {
    "removed": lambda path, _: path.unlink(),
    "all removed": remove_all,
    "emptied": lambda path, _: os.truncate(path, 0),
    "halved": lambda path, _: os.truncate(path, path.stat().st_size // 2),
    "wal emptied": lambda path, _: os.truncate(beside(path, "-wal"), 0),
    "wal halved": lambda path, _: os.truncate(beside(path, "-wal"), beside(path, "-wal").stat().st_size // 2),
    "older copy moved in": lambda path, older: older.replace(path),
    "older copy written in": lambda path, older: shutil.copyfile(older, path),
}


def ids(source):
    return [entry["id"] for entry in entries_of(source.location, source.node)]


def kinds(source):
    return {problem.kind for problem in verify_log(source).problems}


@pytest.fixture
def filled(tmp_path):
    """A log of 400 entries, and a copy from when it had 100."""
    source = source_at(tmp_path / "audit.db")
    fill(source, numbered(100))
    older = shutil.copy(source.location, tmp_path / "older")
    fill(source, numbered(300))
    return source, older


@pytest.mark.parametrize("damage", DAMAGE)
async def test_nothing_is_recorded_or_confirmed_until_the_loss_is_accepted(filled, damage):
    source, older = filled
    with source.log() as audit, source.log() as other_worker:
        for entry in numbered(10):
            await audit.record(entry)
        await audit.confirm()
        DAMAGE[damage](source.location, older)
        for refused in (audit.confirm(), audit.record(decision()), other_worker.record(decision())):
            with pytest.raises(Unavailable):
                await refused
        wait_until(lambda: "accept-loss" in audit.failure and "accept-loss" in other_worker.failure)
        assert "lost" in kinds(source)
        with pytest.raises(InputError, match="had written 410 entries"):
            source.log()

        assert accept_loss(source, "user:ada").known == 410
        wait_until(lambda: audit.healthy and other_worker.healthy)
        later = {await audit.record(decision()), await other_worker.record(decision())}
    assert later <= set(ids(source)) and verify_log(source).ok
    [accepted] = [each for each in entries_of(source.location, source.node) if each["event"] == "log-loss-accepted"]
    assert (accepted["origin"], accepted["detail"]["known"]) == ("user:ada", 410)
    assert accept_loss(source, "user:ada") is None


@pytest.mark.parametrize("suffix", ["-wal", "-shm"])
def test_a_removed_write_ahead_log_is_saved_from_the_open_file(filled, suffix):
    source, _ = filled
    with source.log() as audit:
        told = [audit.record_now(decision())]
        beside(source.location, suffix).unlink()
        told.append(audit.record_now(decision()))
        assert ids(source)[-2:] == told


def test_a_commit_during_which_the_file_goes_is_not_durable(filled, monkeypatch):
    source, _ = filled
    with source.log() as audit:
        store = audit._writer._store
        monkeypatch.setattr(store, "append", lambda rows, real=store.append: source.location.unlink() or real(rows))
        with pytest.raises(Unavailable):
            audit.record_now(decision())


def test_an_older_copy_is_found_at_start_and_kept_and_the_right_one_ends_the_matter(filled, tmp_path):
    source, older = filled
    source.log().close()
    with source.log() as audit:
        audit.record_now(decision())
    whole = shutil.copy(source.location, tmp_path / "whole")
    shutil.copy(older, source.location)
    with pytest.raises(InputError, match="ends at entry 100, but its node had written 401"):
        source.log()
    shutil.copy(whole, source.location)
    source.log().close()

    shutil.copy(older, source.location)
    fill(source, numbered(500))
    with pytest.raises(InputError, match="replaced by another"):
        source.log()
    assert accept_loss(source, "user:ada") == (401, 600, [])


def test_ordinary_upkeep_is_no_loss(filled):
    source, _ = filled
    with source.log() as audit:
        audit.record_now(decision())
        assert pruning.prune(source, time.time_ns() // 1000, "user:ada") == 401
        for statement in ("VACUUM", "PRAGMA wal_checkpoint(TRUNCATE)"):
            with closing(sqlite3.connect(source.location)) as connection:
                connection.execute(statement)
            audit.record_now(decision())
    assert verify_log(source).ok


def test_a_home_can_be_moved_and_still_knows_its_log(tmp_path):
    (tmp_path / "a").mkdir()
    with source_at(tmp_path / "a" / "audit.db").log() as audit:
        audit.record_now(decision())
    moved = source_at((tmp_path / "a").rename(tmp_path / "b") / "audit.db")
    assert verify_log(moved).ok
    moved.location.unlink()
    assert kinds(moved) == {"lost"}


@pytest.mark.parametrize(
    "statement",
    ["DROP SCHEMA {} CASCADE", "DROP TABLE {}.entries", "TRUNCATE {}.entries", "TRUNCATE {0}.log, {0}.entries"],
)
async def test_a_postgres_log_that_is_dropped_or_emptied(postgres, tmp_path, statement, monkeypatch):
    source = source_at(postgres.new_database())._replace(folder=tmp_path)
    with source.log() as audit, source.log() as streaming:
        await audit.record(decision())
        await streaming.record(decision())
        with psycopg.connect(source.location, autocommit=True) as connection:
            connection.execute(statement.format(postgres_store.schema_of(source.node)))
        monkeypatch.setattr(postgres_store, "_TRUSTED_FOR", 3600)  # so that the commit itself must notice
        with pytest.raises(Unavailable):
            await audit.record(decision())
        monkeypatch.setattr(postgres_store, "_TRUSTED_FOR", 0)
        with pytest.raises(Unavailable):
            await streaming.confirm()
        assert "lost" in kinds(source)
        assert accept_loss(source, "user:ada").known == 2
        wait_until(lambda: audit.healthy and streaming.healthy)
        await audit.record(decision())
    assert verify_log(source).ok and sql(source, "SELECT count(*) FROM log") == [(1,)]


def test_a_log_that_does_not_answer_is_unhealthy_until_it_does(filled, monkeypatch):
    source, released = filled[0], threading.Event()
    monkeypatch.setattr(writer, "STALLED", 0.05)
    with source.log() as audit:
        store = audit._writer._store
        monkeypatch.setattr(store, "append", lambda rows, real=store.append: released.wait() and real(rows))
        audit.note(decision())
        assert wait_until(lambda: audit.failure) == "the audit log does not answer"
        released.set()
        wait_until(lambda: audit.healthy)


def test_the_stored_sample_is_read_and_an_unreadable_file_is_named(tmp_path):
    source = source_at(tmp_path / "audit.db")
    shutil.copy(ROOT / "tests" / "samples" / "v2" / "log.seen", source.seen().path)
    with pytest.raises(InputError, match="is gone, but its node had written 7 entries"):
        source.log()
    source.seen().path.write_text("[]")
    with pytest.raises(InputError, match=r"\.seen: this file is unreadable"):
        source.log()


def test_the_commands_report_and_accept_the_loss_of_the_authoritys_log(tmp_path, partseal):
    home = make_home(tmp_path)
    (home / "authority" / "audit.db").unlink()
    verified = partseal("audit", "verify", "--home", home)
    assert verified.code == 1 and "is gone" in verified.out
    assert "That is recorded" in partseal("audit", "accept-loss", "--home", home, "--as", "authority").out
    assert partseal("audit", "verify", "--home", home).code == 0
    assert partseal("audit", "accept-loss", "--home", home, "--as", "nobody").code == 2


def test_verify_reports_a_dropped_postgres_log(tmp_path, postgres, partseal):
    home, url = make_home(tmp_path), postgres.new_database()
    source = Where(home).sources()[-1]._replace(location=url)
    with source.log() as audit:
        audit.record_now(decision())
    sql(source, f"DROP SCHEMA {postgres_store.schema_of(source.node)} CASCADE")
    verified = partseal("audit", "verify", "--home", home, "--log", url)
    assert verified.code == 1 and "is gone" in verified.out
