import time

import pytest
from nacl.signing import SigningKey

from partseal.audit import pruning
from partseal.audit.backends import open_store
from partseal.audit.encoding import Encoder, tag_of
from partseal.audit.entry import Entry
from partseal.audit.merkle import leaf_hash
from partseal.audit.pruning import prune
from partseal.audit.query import entries_of
from partseal.audit.store import BLOCK
from partseal.audit.tree import Tree
from partseal.audit.verification import verify_log
from partseal.model.errors import Denied
from tests.support.audit import SECOND, decision, fill, numbered, source_at, sql

SIZE = BLOCK + 20
REPLACE = "UPDATE entries SET time = ?, terms = ?, hash = ?, tag = ?, body = ? WHERE number = ?"


def first_problem(source):
    problem = verify_log(source).problems[0]
    return problem.kind, problem.entry


def forged(source, key=None):
    """Return a row that is right in every way that a forger with this digest key can manage."""
    return Encoder(source.node, key or source.digest_key).encode(decision("forged"))[1]


def shifted(start, by):
    return (
        f"UPDATE entries SET number = -(number + {by}) WHERE number >= {start}",
        "UPDATE entries SET number = -number WHERE number < 0",
    )


def tamperings(source, at):
    swap = "UPDATE entries SET number = {} WHERE number = {}".format
    insert = ("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?)", at, *forged(source))
    return {
        "edit the text": ("edited", [("UPDATE entries SET body = ? WHERE number = ?", forged(source)[-1], at)]),
        "edit every column": ("edited", [(REPLACE, *forged(source), at)]),
        "remove": ("removed", [f"DELETE FROM entries WHERE number = {at}"]),
        "remove and close the gap": ("removed", [f"DELETE FROM entries WHERE number = {at}", *shifted(at, -1)]),
        "swap neighbours": ("reordered", [swap(-1, at), swap(at, at + 1), swap(at + 1, -1)]),
        "swap far apart": ("reordered", [swap(-1, at), swap(at, SIZE), swap(SIZE, -1)]),
        "insert": ("inserted", [*shifted(at, 1), insert]),
        "change the time": ("column", [f"UPDATE entries SET time = time - 1 WHERE number = {at}"]),
        "change the terms": ("column", [f"UPDATE entries SET terms = substr(terms, 11) WHERE number = {at}"]),
    }


def test_a_whole_log_verifies_and_its_entries_are_counted(source):
    fill(source, numbered(SIZE))
    fill(source, numbered(3), sign=False)
    steps = []
    report = verify_log(source, advance=steps.append)
    assert (report.ok, report.entries, report.witnessed, report.signed, report.unsigned) == (True, SIZE + 3, 0, SIZE, 3)
    assert steps == [BLOCK, 23]


@pytest.mark.parametrize("at", [1, BLOCK, BLOCK + 7])
def test_each_tampering_is_found_and_its_first_entry_named(source, at):
    fill(source, numbered(SIZE))
    sql(source, "CREATE TABLE whole AS SELECT * FROM entries")
    for name, (kind, statements) in tamperings(source, at).items():
        sql(source, "DELETE FROM entries", "INSERT INTO entries SELECT * FROM whole", *statements)
        report = verify_log(source)
        assert (report.problems[0].kind, report.problems[0].entry, report.signed) == (kind, at, at - 1), name


@pytest.mark.parametrize(
    ("statement", "found"),
    [
        ("DELETE FROM entries WHERE number > 1040", ("removed", 1041)),
        ("DELETE FROM entries WHERE number < 30", ("removed", 1)),
        ("DELETE FROM entries", ("removed", 1)),
        ("UPDATE entries SET number = 0 WHERE number = 5", ("inserted", 1)),
        (
            "INSERT INTO entries SELECT 1045, time, terms, hash, tag, body FROM entries WHERE number = 9",
            ("inserted", 1045),
        ),
        ("DELETE FROM postings WHERE term LIKE 'D%'", ("index", 1)),
        ("UPDATE blocks SET latest = earliest - 1", ("index", 1)),
        ("INSERT INTO blocks VALUES (5, 0, 0)", ("index", 1025)),
        ("DELETE FROM checkpoints", ("checkpoint", 1)),
        ("UPDATE checkpoints SET note = 'x'", ("checkpoint", None)),
        ("DELETE FROM tiles WHERE block = 1", ("truncated", 1025)),
        ("UPDATE tiles SET nodes = substr(leaves, 1, 32) WHERE block = 0", ("rewritten", 1)),
        ("DROP TABLE tiles", ("unreadable", None)),
    ],
)
def test_damage_to_any_table_is_found(source, statement, found):
    fill(source, numbered(SIZE))
    sql(source, statement)
    assert first_problem(source) == found


def test_an_entry_and_its_leaf_changed_together_are_found_by_the_tree_above(source):
    fill(source, numbered(SIZE))
    row, [(leaves,)] = forged(source), sql(source, "SELECT leaves FROM tiles WHERE block = 0")
    sql(source, (REPLACE, *row, 1), ("UPDATE tiles SET leaves = ? WHERE block = 0", row[2] + leaves[32:]))
    assert ("rewritten", 1) in [(problem.kind, problem.entry) for problem in verify_log(source).problems]


def test_an_edit_is_found_before_the_entry_is_signed(source):
    fill(source, numbered(3), sign=False)
    sql(source, ("UPDATE entries SET body = ? WHERE number = 2", forged(source)[-1]))
    assert first_problem(source) == ("edited", 2)


def test_an_entry_slipped_in_without_the_keys_is_found_though_the_node_then_signs_it(source):
    fill(source, numbered(3))
    sql(source, ("INSERT INTO entries VALUES (4, ?, ?, ?, ?, ?)", *forged(source, bytes(32))))
    source.log().close()
    assert first_problem(source) == ("inserted", 4)


def test_a_rewrite_under_another_key_stays_visible_after_the_node_signs_again(source):
    fill(source._replace(signing_seed=bytes(32)), numbered(3))
    source.log().close()
    assert first_problem(source) == ("checkpoint", None)


@pytest.mark.parametrize(
    "damage", ["DELETE FROM checkpoints", "DELETE FROM entries WHERE number = 3", "DELETE FROM tiles"]
)
def test_a_node_signs_nothing_that_contradicts_what_it_signed(source, damage):
    fill(source, numbered(3))
    sql(source, damage, (REPLACE, *forged(source), 1))
    with open_store(source.location, source.node, write=True) as store, pytest.raises(Denied):
        Tree(store).sign(SigningKey(source.signing_seed), 1)


def test_a_running_node_does_not_sign_a_rollback(source):
    fill(source, numbered(3))
    with open_store(source.location, source.node, write=True) as store:
        earlier = Tree(store).latest()
        sql(source, "DELETE FROM entries", "DELETE FROM tiles", "DELETE FROM checkpoints")
        fill(source, numbered(4))
        with pytest.raises(Denied):
            Tree(store).sign(SigningKey(source.signing_seed), 1, earlier)


def test_a_long_run_without_a_checkpoint_is_no_ordinary_tail(source):
    fill(source, [(SECOND, decision()), (700 * SECOND, decision())], sign=False)
    assert first_problem(source) == ("unsigned", 1)


def test_an_entry_of_a_later_version_is_named(source):
    body = b'{"v":2}'
    fill(source, [])
    row = (1, "", leaf_hash(body), tag_of(source.digest_key, leaf_hash(body)), body)
    sql(source, ("INSERT INTO entries VALUES (1, ?, ?, ?, ?, ?)", *row))
    assert first_problem(source) == ("unreadable", 1)
    with pytest.raises(Denied, match="entry 1 of edge"):
        entries_of(source.location, source.node)


def test_a_file_that_is_no_database_fails_and_one_that_is_absent_does_not(tmp_path):
    source = source_at(tmp_path / "audit.db")
    assert (verify_log(source).exists, verify_log(source).ok) == (False, True)
    source.location.write_bytes(b"junk" * 500)
    assert first_problem(source) == ("unreadable", None)


@pytest.mark.parametrize("column", ["time", "terms", "hash", "tag", "body"])
@pytest.mark.parametrize("value", ["1.5", "'x'", "x'ff00'"])
def test_a_column_of_the_wrong_type_is_a_finding_not_a_crash(tmp_path, column, value):
    source = source_at(tmp_path / "audit.db")
    fill(source, numbered(3))
    sql(source, f"UPDATE entries SET {column} = {value} WHERE number = 2")
    assert first_problem(source)[1] == 2


def aged(count):
    return [(number * SECOND, decision(f"m{number}")) for number in range(1, count + 1)]


def test_pruning_removes_old_entries_and_the_rest_still_verifies_and_grows(source):
    fill(source, aged(SIZE))
    assert [prune(source, cut * SECOND, "user:a") for cut in (11, 11, BLOCK + 11)] == [10, 0, BLOCK]
    fill(source, numbered(BLOCK))
    report = verify_log(source)
    assert (report.problems, report.pruned, report.signed) == ([], BLOCK + 10, BLOCK + 12)
    assert entries_of(source.location, source.node)[0]["message_id"] == f"m{BLOCK + 11}"
    assert sql(source, "SELECT count(*) FROM postings WHERE block = 0") == [(0,)]
    sql(source, f"DELETE FROM entries WHERE number = {BLOCK + 11}")
    assert first_problem(source) == ("removed", BLOCK + 11)


def test_everything_can_be_pruned_but_the_entry_that_says_so(source):
    fill(source, aged(5))
    assert prune(source, int(time.time() * SECOND), "user:a") == 5
    assert [entry["detail"] for entry in entries_of(source.location, source.node)] == [{"through": 5}]
    assert verify_log(source).ok


def test_only_a_signed_entry_excuses_missing_ones(source):
    fill(source, numbered(5))
    fill(source, [Entry("prune", "allow", detail={"through": 2})], sign=False)
    sql(source, "DELETE FROM entries WHERE number <= 2")
    assert first_problem(source) == ("removed", 1)


def test_a_tampered_log_is_not_pruned(source):
    fill(source, aged(5))
    sql(source, "DELETE FROM entries WHERE number = 2")
    with pytest.raises(Denied, match="entry 2 was removed"):
        prune(source, 5 * SECOND, "user:a")
    assert len(entries_of(source.location, source.node)) == 4


@pytest.mark.parametrize("damage", ["DELETE FROM checkpoints", "DELETE FROM tiles WHERE block = 0"])
def test_nothing_is_pruned_until_the_entry_that_says_so_is_signed(source, damage, monkeypatch):
    def damaged_once_verified(source):
        report = verify_log(source)
        sql(source, damage)
        return report

    fill(source, aged(SIZE))
    monkeypatch.setattr(pruning, "verify_log", damaged_once_verified)
    with pytest.raises(Denied, match=r"audit\.unsigned"):
        prune(source, 5 * SECOND, "user:a")
    assert sql(source, "SELECT min(number) FROM entries") == [(1,)]
