"""`audit patient`, and how the other commands tell what became of a part and what they could not read."""

import csv
import io
import json
import shutil
import time

import pytest

from partseal.audit.entry import Entry
from partseal.cli.audit_options import Where
from partseal.keys.authority.founding import create_home
from tests.keys.authority.test_emergency import as_an_edge_would
from tests.support.audit import NODES, NOTE, SECOND, Hospital, decision, part, sql
from tests.support.authority import TEXT, make_home
from tests.support.programs import free_port

READERS = ["coordinator", "radiologist", "billing"]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("made")
    principals = "".join(f"  {name}: {{org: mercy}}\n" for name in NODES[1:])
    (folder / "policy.yaml").write_text(
        "version: 1\nmodalities: {text: {match: {media: text/*}}}\nprincipals:\n" + principals
    )
    create_home(folder / "home", folder / "policy.yaml")
    hospital = Hospital(Where(folder / "home").sources(), int(time.time() - 7200) * SECOND)
    hospital.admit("MRN-1", "same")
    hospital.admit("MRN-2", "same")
    hospital.add("billing", decision("crashed", recipient="billing", patient_id="MRN-3"))
    stopped = decision("stopped", recipient="billing", patient_id="MRN-3")
    hospital.deliver("billing", stopped, hospital.add("billing", stopped), "stopped")
    hospital.add("billing", stopped._replace(decision="deny", rules=("label.lowered",), parts=(part(),)))
    hospital.write()
    return folder / "home"


@pytest.fixture
def home(made, tmp_path):
    return shutil.copytree(made, tmp_path / "home")


@pytest.fixture
def audit(partseal, home):
    return lambda *words: partseal("audit", *words, "--home", home)


def lines(ran):
    return [json.loads(line) for line in ran.out.splitlines()]


def rows(ran):
    return [*csv.DictReader(io.StringIO(ran.out.removeprefix("\ufeff")))]


def source_of(home, node):
    return next(each for each in Where(home).sources() if each.node == node)


def test_each_read_is_a_line_and_the_coverage_is_on_standard_error(audit):
    ran = audit("patient", "MRN-1 ", "--json", "--since", "last 24 hours ")
    assert (ran.code, [line["reader"] for line in lines(ran)]) == (0, READERS)
    assert lines(ran)[0].keys() >= {"time", "message_id", "what", "why", "rule"}
    assert "Covers the logs of: authority, billing, coordinator, core-gateway, intake, radiologist." in ran.err
    assert [row["reader"] for row in rows(audit("patient", "MRN-1", "--format", "csv")) if row["reader"]] == READERS
    assert "medical-imaging: readers role:radiologist" in audit("patient", "MRN-1").out
    assert audit("patient", "MRN-1", "--json", "--since", "past hour").out == ""
    assert "No message names this patient" in audit("patient", "mrn-1").err
    assert len(lines(audit("query", "--json", "--message", "crashed "))) == 1
    assert audit("trace", "crashed ").code == 0


def test_what_was_stopped_or_may_have_arrived_is_never_called_read(audit):
    ran = audit("patient", "MRN-3", "--json")
    assert ran.out == "" and "billing cannot tell whether billing got it" in ran.err
    assert [line["status"] for line in lines(audit("patient", "MRN-3", "--json", "--all"))][:2] == [
        "unknown",
        "stopped",
    ]
    exported = {
        form: audit("export", "--patient", "MRN-3", "--event", "decision", "--decision", "allow", "--format", form)
        for form in ("jsonl", "csv", "ocsf", "fhir")
    }
    assert [line["parts"][0]["fate"] for line in lines(exported["jsonl"])] == ["unknown", "stopped"]
    assert [(row["status"], row["rules"]) for row in rows(exported["csv"])] == [
        ("unknown", ""),
        ("stopped", "label.lowered"),
    ]
    assert [line["status_id"] for line in lines(exported["ocsf"])] == [0, 2]
    assert [line.get("outcome") for line in lines(exported["fhir"])] == [None, "4"]
    assert "not known whether it reached billing" in audit("trace", "crashed").out


@pytest.mark.parametrize("damage", ["substr(body, 1, 40)", "X'ff00'", "replace(body, 'treatment', 'marketing')"])
def test_one_damaged_entry_is_marked_and_all_the_rest_is_given(audit, home, tmp_path, damage):
    whole = audit("export", "--node", "coordinator")
    sql(source_of(home, "coordinator"), f"UPDATE entries SET body = {damage} WHERE number = 1")
    ran = audit("export", "--node", "coordinator", "--out", tmp_path / "out")
    *given, marker = map(json.loads, (tmp_path / "out").read_text().splitlines())
    assert (ran.code, marker["event"], marker["number"]) == (1, "unreadable", 1)
    assert [each for each in given if each["number"] > 1] == lines(whole)[1:]
    for words in (("patient", "MRN-1"), ("query", "--json"), ("trace", "same"), ("export", "--format", "fhir")):
        ran = audit(*words)
        assert ran.code == 1 and "radiologist" in ran.out and "NOT COVERED: coordinator, entry 1" in ran.err


def test_a_bad_page_of_a_file_costs_only_its_own_entries(audit, home):
    hospital, source = Hospital(Where(home).sources(), int(time.time() - 60) * SECOND), source_of(home, "transcriber")
    for number in range(200):
        hospital.add("transcriber", decision(f"number {number}"))
    hospital.write()
    data = bytearray(source.location.read_bytes())
    page = data.index(b"number 100") // 8192 * 8192
    data[page : page + 8192] = bytes(8192)
    source.location.write_bytes(data)
    ran = audit("export", "--node", "transcriber")
    given = [line["message_id"] for line in lines(ran)]
    assert ran.code == 1 and len(given) > 170 and {"number 0", "number 199"} <= {*given} and "number 100" not in given


@pytest.mark.parametrize("content", [None, b"not a database" * 999], ids=["gone", "overwritten"])
def test_a_log_that_should_exist_and_cannot_be_read_fails_the_report(audit, home, content):
    path = source_of(home, "billing").location
    path.write_bytes(content) if content else path.unlink()
    ran = audit("patient", "MRN-1", "--json")
    assert (ran.code, [line["reader"] for line in lines(ran)]) == (1, READERS[:2])
    assert "NOT COVERED: billing" in ran.err


def test_a_node_that_has_written_a_log_is_missed_even_if_nothing_points_to_it(audit, home):
    source = source_of(home, "transcriber")
    with source.log() as log:
        log.record_now(Entry("policy-change", "allow"))
    assert audit("patient", "MRN-1").code == 0
    source.location.unlink()
    ran = audit("patient", "MRN-1", "--format", "csv")
    assert ran.code == 1 and rows(ran)[-1]["what"].startswith("NOT COVERED: transcriber")


def test_a_sealed_part_counts_once_each_time_that_it_is_really_opened(partseal, tmp_path):
    home = make_home(tmp_path)
    envelope = as_an_edge_would(home)
    (tmp_path / "part").write_bytes(envelope.to_bytes())
    with source_of(home, "intake").log() as log:
        carried = part(NOTE, "sealed", part_id=envelope.id.hex(), origin="intake", first_message_id="m1")
        log.record_now(decision("m1", parts=(carried,), patient_id="P"))

    def run(name, *words):
        return partseal(*words, tmp_path / "part", "--as", name, "--out", tmp_path / name, "--home", home).code

    emergency = ("authority", "emergency", "--reason")
    assert (run("billing", "open"), run("physician", "open"), run("physician", *emergency, "unconscious")) == (0, 1, 0)
    assert (tmp_path / "physician").read_text() == TEXT and run("auditor", *emergency, "curious") == 1
    (home / "authority" / "settings.yaml").write_text(f"alert-url: http://127.0.0.1:{free_port()}/")
    assert run("physician", *emergency, "nobody could be alerted") != 0
    found = lines(partseal("audit", "patient", "P", "--json", "--home", home))
    assert [(line["reader"], line["how"], line["why"]) for line in found] == [
        ("billing", "open", "not stated"),
        ("physician", "emergency", "unconscious"),
    ]


def test_a_reply_that_the_first_release_refused_once_it_was_open_is_not_read(audit, home):
    """That release recorded no delivery for it, but only the refusal."""
    hospital = Hospital(Where(home).sources(), int(time.time() - 60) * SECOND)
    scan = part(opened=True, part_id="ab")
    reply = decision(direction="reply", origin="radiologist", recipient="intake", parts=(scan,), patient_id="old")
    hospital.add("intake", reply)
    hospital.add(
        "intake", reply._replace(decision="deny", rules=("label.lowered",), parts=(scan._replace(opened=False),))
    )
    hospital.write()
    assert {line["status"] for line in lines(audit("patient", "old", "--json", "--all"))} == {"stopped"}
