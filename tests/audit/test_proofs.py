import json
import shutil
from pathlib import Path

import pytest

from partseal.audit.checkpoints import COSIGNATURE
from partseal.audit.encoding import Encoder
from partseal.audit.proofs import Bundle, check, prove, read_bundle
from partseal.audit.query import Filter, Logs
from partseal.audit.sources import read_keys
from partseal.audit.store import BLOCK
from partseal.audit.verification import Witnesses, verify_log
from partseal.audit.witness import Witness
from partseal.model.errors import Denied, InputError
from tests.support.audit import decision, fill, numbered, source_at, sql, write

SAMPLES = Path(__file__).parents[1] / "samples" / "v1" / "audit"


def bundle_of(source, **wanted):
    with Logs([source]) as logs:
        return prove(logs, logs.oldest(Filter(**wanted)))


def test_a_bundle_is_small_shows_no_other_entry_and_verifies_with_public_keys(source):
    fill(source, numbered(2 * BLOCK + 9))
    bundle = bundle_of(source, message="m1500")
    [proven] = check(bundle, source.keys)
    assert (proven.record.number, proven.record.fields["message_id"]) == (1500, "m1500")
    assert len(bundle.model_dump_json()) < 2000 and bundle.model_dump_json().count("message_id") == 1


@pytest.mark.parametrize(
    "change", [("radiologist", "billing"), ('"number":3', '"number":4'), ('"proof":["', '"proof":["!')]
)
def test_a_changed_bundle_is_refused(tmp_path, change):
    source = source_at(tmp_path / "audit.db")
    fill(source, numbered(5))
    changed = Bundle.model_validate_json(bundle_of(source, message="m3").model_dump_json().replace(*change))
    with pytest.raises(Denied, match="not in the signed log"):
        check(changed, source.keys)


def test_a_bundle_needs_the_key_of_the_node_that_its_entries_name(tmp_path):
    source, other = source_at(tmp_path / "audit.db"), source_at("", "other")
    write(source, [Encoder("other", source.digest_key).encode(decision())])
    with pytest.raises(Denied, match="not signed by any key"):
        check(bundle_of(source), other.keys)
    with pytest.raises(Denied, match="another node's"):
        check(bundle_of(source), source.keys + other.keys)


def test_an_unsigned_or_edited_entry_is_not_proved(source):
    fill(source, numbered(2))
    fill(source, [decision("late")], sign=False)
    with pytest.raises(Denied, match="not signed yet"):
        bundle_of(source, message="late")
    edited = Encoder("edge", source.digest_key).encode(decision("m1"))[1][-1]
    sql(source, ("UPDATE entries SET body = ? WHERE number = 1", edited))
    with pytest.raises(Denied, match="not in the signed tree"):
        bundle_of(source, message="m1")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps({"format": "partseal-audit-proof", "version": 2}), "later partseal"),
        (json.dumps({"format": "partseal-audit-proof", "version": 1, "logs": []}), "not a proof from"),
        ("[" * 100_000, "not a proof from"),
        ("", "not a proof from"),
    ],
    ids=["later", "empty", "deep", "blank"],
)
def test_a_file_that_is_no_bundle_is_refused(tmp_path, text, cause):
    (tmp_path / "proof.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_bundle(tmp_path / "proof.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_version_1_bundle_verifies_however_its_files_were_saved(tmp_path, encoding):
    for name in ("keys.txt", "proof.json"):
        (tmp_path / name).write_text((SAMPLES / name).read_text("utf-8"), encoding, newline="\r\n")
    keys = read_keys(tmp_path / "keys.txt")
    [proven] = check(read_bundle(tmp_path / "proof.json"), keys, [key for key in keys if key.kind == COSIGNATURE])
    assert (proven.record.number, proven.record.fields["message_id"]) == (1020, "m1020")


def test_the_version_1_log_verifies_is_searched_and_grows(tmp_path):
    source = source_at(shutil.copy(SAMPLES / "audit.db", tmp_path))
    witness = Witness(Path(shutil.copy(SAMPLES / "witness.db", tmp_path)), lambda: source.keys)
    report = verify_log(source, Witnesses([witness.verifier]))
    assert (report.problems, report.pruned, report.witnessed, report.signed) == ([], 1015, 15, 1)
    with source.log() as audit:
        audit.record_now(decision("new", patient_id="MRN-1020"))
    with Logs([source]) as logs:
        assert [record.number for record in logs.oldest(Filter(patient="MRN-1020"))] == [1020, 1032]
    assert verify_log(source).signed == 17
