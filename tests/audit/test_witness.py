import sqlite3
import time
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest
from nacl.signing import SigningKey

from partseal.audit import merkle
from partseal.audit.backends import open_store
from partseal.audit.checkpoints import COSIGNATURE, Checkpoint, Verifier, origin_of
from partseal.audit.cosigning import cosign, last_witnessed
from partseal.audit.log import AuditLog
from partseal.audit.proofs import check, prove
from partseal.audit.query import Filter, Logs
from partseal.audit.verification import Witnesses, verify_log
from partseal.audit.witness import Witness, witness_app
from partseal.model.errors import Denied, InputError, Refused
from tests.support.audit import decision, fill, numbered, served, source_at, sql, verifier_of
from tests.support.programs import free_port

EDGE = source_at("")
LEAVES = b"".join(merkle.leaf_hash(bytes([number])) for number in range(9))
WIPE = [f"DELETE FROM {table}" for table in ("entries", "tiles", "checkpoints", "cosigned")]


@pytest.fixture
def witness(tmp_path):
    return Witness(tmp_path / "witness.db", lambda: EDGE.keys, "witness.example")


@pytest.fixture
def witnesses(witness):
    with served(witness_app(witness)) as url:
        yield Witnesses([witness.verifier], [url])


def request(old, size, *, leaves=LEAVES, node="edge", seed=EDGE.signing_seed, proof=None):
    def subtree(start, end):
        return merkle.root_of(leaves[32 * start : 32 * end])

    note = Checkpoint.unsigned(origin_of(node), size, subtree(0, size)).signed(SigningKey(seed)).to_bytes()
    proof = merkle.consistency_proof(subtree, old, size) if proof is None else proof
    return b"old %d\n%b\n%b" % (old, b"".join(b64encode(each) + b"\n" for each in proof), note)


def witnessed(source, witnesses, entries):
    keys = {"signing_seed": source.signing_seed, "digest_key": source.digest_key}
    with AuditLog.open(source.location, node=source.node, witnesses=witnesses.urls, **keys) as audit:
        for entry in entries:
            audit.record_now(entry)


def forget(source):
    """Whoever can change a log can also remove the note of how far it had got."""
    if path := source.seen().path:
        path.unlink()


def kinds(source, witnesses, **options):
    return [problem.kind for problem in verify_log(source, witnesses, **options).problems]


def test_the_witness_answers_as_the_protocol_says(witnesses):
    forked, key = LEAVES[32:] + LEAVES[:32], SigningKey(EDGE.signing_seed)
    steps = [
        (b"old 0\n\n" + Checkpoint.unsigned(origin_of("edge"), 0, bytes(32)).signed(key).to_bytes(), 422),
        (request(0, 3, proof=[bytes(32)]), 422),
        (request(0, 0), 200),
        (request(0, 3), 200),
        (request(3, 3), 200),
        (request(3, 3, leaves=forked), 422),
        (request(3, 7, leaves=forked), 422),
        (request(3, 7, proof=[]), 422),
        (request(3, 2, proof=[]), 400),
        (request(3, 7, node="stranger"), 404),
        (request(3, 7, seed=bytes(32)), 403),
        (request(3, 7).replace(b"\n7\n", b"\n8\n"), 403),
        (b"old 03\n\n", 400),
        (b"x" * 200_000, 413),
        (request(3, 7), 200),
        (request(3, 9), 409),
    ]
    with httpx.Client(base_url=witnesses.urls[0], trust_env=False) as client:
        replies = [client.post("/add-checkpoint", content=body) for body, _ in steps]
    assert [reply.status_code for reply in replies] == [status for _, status in steps]
    assert (replies[-1].text, replies[-1].headers["content-type"]) == ("7\n", "text/x.tlog.size")
    cosigned = Checkpoint.parse(request(0, 7).removeprefix(b"old 0\n\n") + replies[-2].content)
    assert list(cosigned.cosigners(witnesses.keys)) == ["witness.example"]


def test_of_two_forks_offered_at_once_only_one_is_cosigned(witness):
    def offer(turn):
        try:
            return witness.add_checkpoint(request(0, 1, leaves=LEAVES[32 * turn :]), 1)
        except Refused:
            return None

    with ThreadPoolExecutor(8) as pool:
        assert sum(answer is not None for answer in pool.map(offer, range(8))) == 1


def test_a_witness_keeps_its_key_and_its_memory(witness, tmp_path):
    witness.add_checkpoint(request(0, 5), 1)
    again = Witness(tmp_path / "witness.db", lambda: EDGE.keys)
    assert again.verifier == witness.verifier and (tmp_path / "witness.db").stat().st_mode & 0o777 == 0o600
    with pytest.raises(Refused, match="conflict"):
        again.add_checkpoint(request(0, 2), 2)
    fill(source_at(tmp_path / "audit.db"), [])
    for state, name in (("witness.db", "another"), ("audit.db", None), ("new.db", "two words")):
        with pytest.raises(InputError):
            Witness(tmp_path / state, lambda: EDGE.keys, name)


def test_the_report_counts_witnessed_locally_signed_and_unsigned_entries(source, witnesses):
    witnessed(source, witnesses, numbered(2))
    witnessed(source, witnesses, numbered(3))
    fill(source, numbered(2))
    fill(source, numbered(1), sign=False)
    for given in (witnesses, witnesses._replace(urls=())):
        report = verify_log(source, given)
        assert (report.problems, report.witnessed, report.signed, report.unsigned) == ([], 5, 2, 1)
    assert verify_log(source).witnessed == 0


@pytest.mark.parametrize(("size", "kind"), [(0, "truncated"), (3, "truncated"), (5, "rewritten"), (8, "rewritten")])
def test_only_a_witness_shows_a_log_made_anew_with_the_nodes_own_key(source, witnesses, size, kind):
    witnessed(source, witnesses, numbered(5))
    sql(source, *WIPE)
    forget(source)
    fill(source, numbered(size))
    assert verify_log(source).ok
    with open_store(source.location, source.node, write=True) as store, pytest.raises(Refused):
        cosign(store, witnesses.urls[0])
    assert kinds(source, witnesses) == [kind]


def test_a_witness_shows_a_restored_backup_and_a_missing_log(tmp_path, witnesses):
    source = source_at(tmp_path / "audit.db")
    witnessed(source, witnesses, numbered(2))
    backup = source.location.read_bytes()
    witnessed(source, witnesses, numbered(2))
    source.location.write_bytes(backup)
    forget(source)
    assert verify_log(source).ok
    assert verify_log(source, witnesses).problems[0][::2] == ("truncated", 3)
    source.location.unlink()
    assert kinds(source, witnesses) == ["missing"]


def test_a_witness_shows_a_silent_node_even_if_its_last_checkpoint_is_posted_again(tmp_path, witness, witnesses):
    source, later = source_at(tmp_path / "audit.db"), time.time() + 3600
    witnessed(source, witnesses, numbered(2))
    assert kinds(source, witnesses) == kinds(source, witnesses._replace(silence=0), now=later) == []
    witness.add_checkpoint(b"old 2\n\n" + sql(source, "SELECT note FROM checkpoints")[0][0], int(later))
    assert kinds(source, witnesses, now=later) == ["silent"]


def test_a_witness_that_is_down_stops_no_traffic_and_neither_confirms_nor_accuses(tmp_path, witnesses):
    source, down = source_at(tmp_path / "audit.db"), witnesses._replace(urls=[f"http://127.0.0.1:{free_port()}"])
    witnessed(source, down, [decision()])
    report = verify_log(source, down)
    assert (report.signed, report.ok, report.failed, kinds(source, down)) == (1, False, False, ["unreached"])


def test_an_answer_by_another_witness_than_the_expected_one_fails_verification(tmp_path, witnesses):
    source = source_at(tmp_path / "audit.db")
    witnessed(source, witnesses, [decision()])
    assert kinds(source, witnesses._replace(keys=[Verifier("witness.example", COSIGNATURE, bytes(32))])) == ["witness"]


def test_a_bundle_carries_the_cosignature_and_can_be_held_to_it(source, witnesses):
    witnessed(source, witnesses, numbered(2))
    fill(source, numbered(1, first=3))
    with Logs([source]) as logs:
        early, every = (prove(logs, logs.oldest(wanted)) for wanted in (Filter(message="m2"), Filter()))
    assert [list(each.witnesses) for each in check(early, source.keys, witnesses.keys)] == [["witness.example"]]
    assert len(check(every, source.keys)) == 3
    with pytest.raises(Denied, match="none of these witnesses"):
        check(every, source.keys, witnesses.keys)


def test_a_witness_has_no_checkpoint_for_a_log_that_it_never_saw(witnesses):
    assert last_witnessed(witnesses.urls[0], origin_of("edge")) is None


def test_a_witnesss_name_holds_no_control_character(tmp_path):
    with pytest.raises(InputError, match="name"):
        Witness(tmp_path / "new.db", lambda: EDGE.keys, "witness\x1b.example")


def test_a_witness_does_not_start_on_the_state_of_a_later_version(witness, tmp_path):
    with closing(sqlite3.connect(tmp_path / "witness.db", isolation_level=None)) as database:
        database.execute("UPDATE witness SET version = 2")
    with pytest.raises(InputError, match="later partseal"):
        Witness(tmp_path / "witness.db", lambda: EDGE.keys)


def test_a_witness_cannot_accuse_a_node_with_a_checkpoint_that_the_node_never_signed(tmp_path):
    dishonest = Witness(tmp_path / "witness.db", lambda: [verifier_of("edge", bytes(32))])
    dishonest.add_checkpoint(request(0, 5, seed=bytes(32)), int(time.time()))
    with served(witness_app(dishonest)) as url:
        assert kinds(source_at(tmp_path / "audit.db"), Witnesses([dishonest.verifier], [url])) == ["witness"]


def test_a_kept_cosignature_counts_only_beside_the_nodes_own_signature(tmp_path, witnesses):
    source = source_at(tmp_path / "audit.db")
    witnessed(source, witnesses, numbered(2))
    kept = Checkpoint.parse(sql(source, "SELECT note FROM cosigned")[0][0])
    sql(source, ("UPDATE cosigned SET note = ?", kept._replace(signatures=kept.signatures[-1:]).to_bytes()))
    report = verify_log(source, witnesses._replace(urls=()))
    assert ([problem.kind for problem in report.problems], report.witnessed) == (["checkpoint"], 0)
