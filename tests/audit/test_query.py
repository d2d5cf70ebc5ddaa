import random
import time
from datetime import UTC, datetime
from itertools import islice

import pytest

from partseal.audit import query, terms
from partseal.audit.disclosures import PatientReport
from partseal.audit.entry import Entry
from partseal.audit.journey import trace
from partseal.audit.query import Filter, Logs
from partseal.audit.reports import over_time, permits_without_receipt, top_denials
from partseal.audit.reviews import queue
from partseal.audit.store import BLOCK
from partseal.audit.times import parse_time
from partseal.model.errors import InputError
from tests.support.audit import BILL, NOTE, SCAN, SECOND, Hospital, decision, fill, numbered, part, source_at

START = 1_790_000_000 * SECOND


def messages(records):
    return [record.fields["message_id"] for record in records]


def test_every_filter_finds_what_a_plain_search_would(source, monkeypatch):
    for module in ("query", "sqlite", "postgres"):
        monkeypatch.setattr(f"partseal.audit.{module}.SEGMENT", 2)
    chance, made = random.Random(1), []
    for number in range(3 * BLOCK + 50):
        entry = decision(
            f"m{number}",
            recipient=chance.choices(["billing", "radiologist", "ärztin"], [50, 50, 0.2])[0],
            patient_id=f"P{chance.randrange(400)}",
            rules=chance.choices([(), ("node.caches",), ("part.too-large",)], [90, 9, 1])[0],
            parts=(part(chance.choice([NOTE, SCAN, BILL]), part_id=f"{number % 900:x}"),),
        )
        made.append((START + (number + chance.randrange(-3, 3)) * SECOND, entry))
    ids, early, late = fill(source, made), START + 1022 * SECOND, START + 2050 * SECOND
    searches = [
        (Filter(), lambda when, entry: True),
        (Filter(early, late), lambda when, entry: early <= when < late),
        (Filter(late, decision="deny"), lambda when, entry: when >= late and entry.rules),
        (Filter.parse({"principal": " ÄRZTIN"}), lambda when, entry: entry.recipient == "ärztin"),
        (Filter(patient="P7"), lambda when, entry: entry.patient_id == "P7"),
        (Filter(message="m1500"), lambda when, entry: entry.message_id == "m1500"),
        (Filter.parse({"id": ids[1023].upper()}), lambda when, entry: entry.message_id == "m1023"),
        (Filter(part="ff"), lambda when, entry: entry.parts[0].part_id == "ff"),
        (
            Filter(rule="part.too-large", modality="medical-imaging"),
            lambda when, entry: entry.rules == ("part.too-large",) and entry.parts[0].label == SCAN,
        ),
    ]
    with Logs([source]) as logs:
        for wanted, holds in searches:
            expected = [entry for when, entry in made if holds(when, entry)]
            assert messages(logs.oldest(wanted)) == [entry.message_id for entry in expected] != []
            assert messages(logs.newest(wanted))[::-1] == [entry.message_id for entry in expected]
            bars, denied = over_time(logs, wanted), sum(bool(entry.rules) for entry in expected)
            assert [sum(bar.allowed for bar in bars), sum(bar.denied for bar in bars)] == [
                len(expected) - denied,
                denied,
            ]
        assert list(logs.newest(Filter(message="' OR 1=1 --"))) == []


def test_a_search_for_one_message_looks_only_in_its_block(source):
    fill(source, numbered(3 * BLOCK + 1))
    with Logs([source]) as logs:
        ranges = query._ranges(logs.stores[0], Filter(), [terms.term(terms.MESSAGE, "m1500")], True)
        assert list(ranges) == [(3 * BLOCK, query.END), (BLOCK, 2 * BLOCK)]


def test_terms_that_collide_find_only_the_right_entry(source):
    assert terms.term(terms.MESSAGE, "plumless") == terms.term(terms.MESSAGE, "buckeroo")
    fill(source, [decision("plumless"), decision("buckeroo")])
    with Logs([source]) as logs:
        assert messages(logs.oldest(Filter(message="buckeroo"))) == ["buckeroo"]
        assert sum(bar.allowed for bar in over_time(logs, Filter(message="buckeroo"))) == 1


def test_logs_are_merged_by_time_and_paged_without_loss_or_repeat(place):
    one, other, absent = place("one"), place("other"), place("absent")
    fill(one, [(START + number * 2, decision(f"m{number * 2}", patient_id="P")) for number in range(5)])
    fill(other, [(START + number * 2 + 1, decision(f"m{number * 2 + 1}", patient_id="P")) for number in range(5)])
    with Logs([one, absent, other]) as logs:
        seen, before = [], {}
        while page := [*islice(logs.newest(Filter(patient="P"), before), 3)]:
            seen += messages(page)
            before |= {record.log: record.number for record in page}
        assert seen == [f"m{number}" for number in reversed(range(10))]
        assert messages(logs.oldest(Filter(node="other"))) == ["m1", "m3", "m5", "m7", "m9"]


def test_a_search_by_patient_without_the_key_is_refused_not_empty(tmp_path):
    source = source_at(tmp_path / "audit.db")
    fill(source, [decision(patient_id="P")])
    with Logs([source._replace(digest_key=None)]) as logs, pytest.raises(InputError, match="without that node's keys"):
        next(logs.oldest(Filter(patient="P")))


@pytest.mark.parametrize(
    "asked", [{"decision": "maybe"}, {"id": "12"}, {"since": "2026-02-01", "until": "2026-01-01"}, {"rule": "\udcff"}]
)
def test_a_filter_that_can_match_nothing_is_refused(asked):
    with pytest.raises(InputError):
        Filter.parse(asked)


@pytest.fixture
def in_berlin(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield datetime(2026, 10, 25, 10, 30, tzinfo=UTC)  # the clocks went back this morning
    time.tzset()


@pytest.mark.parametrize(
    ("text", "start", "end"),
    [
        ("yesterday", "2026-10-23T22:00", "2026-10-24T22:00"),
        (" Today ", "2026-10-24T22:00", "2026-10-25T23:00"),
        *(
            (day, "2026-11-30T23:00", "2026-12-01T23:00")
            for day in ("2026-12-01", "2026/12/01", "2026-12-1", "20261201", "1 Dec 2026", "December 1, 2026")
        ),
        ("25/12/2026", "2026-12-24T23:00", "2026-12-25T23:00"),
        ("2026-07", "2026-06-30T22:00", "2026-07-31T22:00"),
        ("July 2026", "2026-06-30T22:00", "2026-07-31T22:00"),
        ("2025", "2024-12-31T23:00", "2025-12-31T23:00"),
        ("friday", "2026-10-22T22:00", "2026-10-23T22:00"),
        ("last week", "2026-10-11T22:00", "2026-10-18T22:00"),
        ("2026-12-01 14:30", "2026-12-01T13:30", None),
        ("2026-12-01T14:30:00z", "2026-12-01T14:30", None),
        ("2026-12-01T14:30:00-0500", "2026-12-01T19:30", None),
        ("2026-12-01 14:30 UTC", "2026-12-01T14:30", None),
        ("1 Dec 2026 2:30 pm", "2026-12-01T13:30", None),
        ("yesterday 9am", "2026-10-24T07:00", None),
        ("12 hours ago", "2026-10-24T22:30", None),
        ("1 Day ago", "2026-10-24T09:30", None),
        ("90m", "2026-10-25T09:00", None),
        ("6 years ago", "2020-10-25T10:30", None),
        ("now", "2026-10-25T10:30", None),
    ],
)
def test_ordinary_spellings_of_a_time_are_understood(in_berlin, text, start, end):
    found = [parse_time(text, end=at_end, now=in_berlin) / SECOND for at_end in (False, True)]
    assert found == [datetime.fromisoformat(f"{each}Z").timestamp() for each in (start, end or start)]


@pytest.mark.parametrize("text", ["01/12/2026", "1.12.2026", "01-12-26", "3/4", "13/12/11", "01/12/2026 14:30"])
def test_a_date_that_could_be_two_days_is_refused(text):
    with pytest.raises(InputError, match="more than one day"):
        parse_time(text)


@pytest.mark.parametrize("text", ["soon", "12", "2026-13-01", "2026-02-30", "2026-13", "9" * 99 + "d", "1" * 5000])
def test_what_is_no_time_is_refused(text):
    with pytest.raises(InputError, match="is not a time"):
        parse_time(text)


@pytest.fixture
def hospital(sources):
    return Hospital(sources, START)


def test_a_journey_follows_each_part_into_later_messages(hospital, sources):
    hospital.admit("P1", "m1")
    hospital.admit("P2", "m2")
    hospital.write()
    with Logs(sources) as logs:
        journey = trace(logs, "m1")
    stops = {
        lane.name: [
            (journey.steps[at].record.fields["node"], journey.steps[at].fate(each)) for at, each in lane.stops.items()
        ]
        for lane in journey.lanes
    }
    assert stops["text"] == [("intake", "carried"), ("core-gateway", "carried"), ("coordinator", "read")]
    assert stops["medical-imaging"][2:] == [
        ("coordinator", "sealed"),
        ("coordinator", "carried"),
        ("radiologist", "read"),
    ]
    assert (len(journey.lanes), journey.gaps) == (3, [])
    assert [step.delivery["outcome"] for step in journey.steps] == ["delivered"] * 7


def test_a_part_keeps_its_lane_when_it_gets_an_id_or_another_index_and_an_echo_gets_none(hospital, sources):
    hospital.add("intake", decision(parts=(part(NOTE), part(NOTE, index=1))))
    hospital.add("core-gateway", decision(parts=(part(NOTE, part_id="a"), part(NOTE, index=1, part_id="b"))))
    hospital.add("billing", decision(parts=(part(NOTE, part_id="b"),)))
    hospital.add("billing", decision(direction="reply", parts=(part(NOTE, "echo", part_id="b"),)))
    hospital.write()
    with Logs(sources) as logs:
        assert [[*lane.stops] for lane in trace(logs, "m").lanes] == [[0, 1], [0, 1, 2]]


def test_a_journey_points_out_a_hop_that_recorded_nothing(hospital, sources):
    hospital.admit("P1", "m1", silent="core-gateway")
    hospital.write()
    with Logs(sources) as logs:
        assert [(step.record.fields["node"], step.silent) for step in trace(logs, "m1").gaps] == [
            ("intake", "core-gateway")
        ]
    with Logs([source for source in sources if source.node == "intake"]) as logs:
        assert [(step.silent, step.unseen) for step in trace(logs, "m1").steps] == [(None, "core-gateway")]


def test_a_node_that_is_crossed_twice_must_record_twice(hospital, sources):
    for node, following in [
        ("intake", "core-gateway"),
        ("core-gateway", "transcriber"),
        ("transcriber", "core-gateway"),
    ]:
        hospital.add(node, decision(next=following))
    hospital.write()
    with Logs(sources) as logs:
        assert [step.record.fields["node"] for step in trace(logs, "m").gaps] == ["transcriber"]


def test_a_node_that_was_never_reached_is_not_called_silent_and_read_nothing(hospital, sources):
    audit_id = hospital.add("intake", decision(next="radiologist", patient_id="P1"))
    hospital.add("intake", Entry("delivery", "allow", "m", detail={"of": audit_id, "outcome": "unreachable"}))
    hospital.add("intake", decision("refused", next="radiologist", rules=("node.caches",)))
    hospital.write()
    with Logs(sources) as logs:
        assert trace(logs, "m").gaps == trace(logs, "refused").gaps == []
        assert [step.status for step in trace(logs, "m").endings] == ["undelivered"]


def test_a_patients_report_has_the_readers_of_messages_that_never_named_the_patient(hospital, sources):
    hospital.break_glass(hospital.admit("P1"), "unconscious")
    hospital.break_glass(hospital.admit("P2"), "another patient")
    hospital.refuse("reader.not-allowed", "researcher", patient_id="P1")
    hospital.write()
    with Logs(sources) as logs:
        accesses = [*PatientReport(logs, Filter(patient="P1")).accesses()]
    assert [(access.reader, *access.what, access.why) for access in accesses[::-1] if access.fate == "read"] == [
        ("physician", "medical-imaging", "unconscious"),
        ("billing", "financial-text", "treatment"),
        ("radiologist", "medical-imaging", "treatment"),
        ("coordinator", "text", "treatment"),
    ]
    assert [access.fate for access in accesses if access.reader == "researcher"] == ["stopped", "denied"]


def test_what_awaits_somebody_is_listed(hospital, sources):
    scan = hospital.admit("P1")
    reviewed, waiting = hospital.break_glass(scan, "one"), hospital.break_glass(scan, "two")
    hospital.add("authority", Entry("emergency-review", "allow", detail={"of": reviewed}))
    hospital.transcribe(receipt=True)
    unanswered = hospital.transcribe(receipt=False)
    hospital.refuse("node.caches", "radiologist")
    hospital.add("intake", Entry("authentication", "deny", rules=("token.invalid",), detail={"count": 900}))
    hospital.write()
    with Logs(sources) as logs:
        assert [case.record.fields["id"] for case in queue(logs, "emergency") if not case.reviews] == [waiting]
        assert [permit.detail["permit"] for permit in permits_without_receipt(logs, query.END)] == [unanswered]
        assert top_denials(logs, Filter()) == [("token.invalid", 900), ("node.caches", 1)]
