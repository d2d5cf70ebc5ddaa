import random

import pytest

from partseal.audit import lineage
from partseal.audit.disclosures import PatientReport
from partseal.audit.entry import Entry
from partseal.audit.journey import trace
from partseal.audit.lineage import Bounds, back, forward
from partseal.audit.query import Filter, Logs
from partseal.model.errors import InputError
from partseal.model.label import ASIDE, Label
from tests.support.audit import NOTE, SCAN, SECOND, Hospital, decision, fill, part


@pytest.fixture
def hospital(sources):
    return Hospital(sources, 1_790_000_000 * SECOND)


@pytest.fixture
def walk(hospital, sources):
    def run(way, message_id, *, without=None, **bounds):
        hospital.write()
        with Logs([source for source in sources if source.node != without]) as logs:
            return way(logs, message_id, Bounds(**bounds))

    return run


def names(found):
    return [link.step.record.fields["message_id"] for link in found.links]


def test_a_chart_is_followed_through_a_model_and_across_nodes_and_back(hospital, walk):
    hospital.summarise()
    made = walk(forward, "fetch")
    assert [(name, link.depth, link.readers) for name, link in zip(names(made), made.links, strict=True)] == [
        ("prompt", 1, ["model"]),
        ("prompt", 2, ["radiologist"]),
        ("leak", 1, []),
        ("summary", 1, ["coordinator"]),
        ("flag", 2, ["intake"]),
    ]
    assert [each["release"] for link in made.links for each in link.releases] == ["triage"]
    sources = walk(back, "flag")
    assert names(sources) == ["summary", "fetch", "fetch", "prompt", "prompt"]
    assert made.cuts == sources.cuts == names(walk(back, "unrelated")) == []


@pytest.mark.parametrize("seed", range(4))
def test_random_flows_give_exactly_what_each_context_had_read_though_no_read_is_named(hospital, walk, seed):
    chance, known, made_from = random.Random(seed), {}, {}
    for number in range(30):
        ends = [(node, chance.choice("abc")) for node in chance.sample(["intake", "billing", "coordinator"], 2)]
        made_from[name := f"m{number}"] = set(known.get(ends[0], ()))
        hospital.tell(ends[0][0], ends[1][0], name, ends[0][1], ends[1][1])
        known.setdefault(ends[1], set()).update({name}, made_from[name])
    assert max(map(len, made_from.values())) > 3
    for name, expected in made_from.items():
        assert sorted(names(walk(back, name))) == sorted(expected)
        assert sorted(names(walk(forward, name))) == sorted(each for each in made_from if name in made_from[each])


def test_a_read_that_another_context_names_is_followed_through_the_read_that_replaced_it(hospital, walk):
    _, first = hospital.tell("intake", "billing", "first", "i", "a")
    _, second = hospital.tell("intake", "billing", "second", "i", "a", replaces=[first])
    hospital.tell("billing", "model", "referring", "b", sources=[second])
    assert names(walk(forward, "first")) == ["referring"]
    assert names(walk(back, "referring")) == ["first", "second"]


@pytest.mark.parametrize("several", ["a b", "*"])
def test_an_unlinked_call_carries_each_context_and_its_result_joins_them_all(hospital, walk, several):
    hospital.tell("intake", "billing", "secret", "i", "a")
    hospital.tell("billing", "model", "before", "b")
    hospital.tell("billing", "model", "call", several)
    hospital.tell("model", "billing", "call", read=several, direction="reply")
    hospital.tell("billing", "model", "after", "b")
    made = walk(forward, "secret")
    assert names(made) == ["call", "call", "after"]
    assert [link.basis for link in made.links] == ["unlinked", "answer", "unlinked"]
    assert names(walk(back, "after")) == ["call", "call", "secret"]


def test_clearing_a_session_ends_it(hospital, walk):
    for name in ("old", "new"):
        hospital.tell("intake", "billing", name, "i", "own")
        hospital.tell("billing", "model", f"from {name}", "own")
        hospital.add("billing", Entry("session-clear", "allow", context="own"))
    assert (names(walk(forward, "old")), names(walk(back, "from new"))) == (["from old"], ["new"])


def test_what_was_sealed_refused_or_undelivered_was_not_read(hospital, walk):
    hospital.tell("intake", "billing", "sealed", "i", "a", parts=(part(SCAN, "sealed"),))
    hospital.tell("intake", "billing", "refused", None, "a", rules=("reader.not-allowed",))
    _, lost = hospital.tell("intake", "billing", "lost", "i", "a")
    hospital.add("billing", Entry("delivery", "allow", "lost", detail={"of": lost, "outcome": "unreachable"}))
    hospital.tell("intake", "billing", "shadowed", "i", "a", shadow=True, parts=())
    hospital.tell("billing", "model", "later", "a")
    assert [names(walk(forward, name)) for name in ("sealed", "refused", "lost")] == [[], [], []]
    assert names(walk(back, "later")) == ["shadowed"]


def test_a_part_that_was_passed_on_sealed_is_followed_to_its_reader(hospital, walk):
    hospital.tell("ehr", "intake", "source", read="i")
    note, scan = hospital.made(NOTE, "both"), hospital.made(SCAN, "both")
    hospital.tell("intake", "coordinator", "both", "i", "c", parts=(note, scan._replace(outcome="sealed")))
    hospital.tell("coordinator", "radiologist", "onward", "elsewhere", "r", parts=(scan,))
    hospital.tell("coordinator", "model", "of the note", "c")
    hospital.tell("radiologist", "model", "of the scan", "r")
    assert names(walk(forward, "both")) == ["of the note", "of the scan"]
    assert names(walk(forward, "both", part=scan.part_id)) == ["of the scan"]
    assert names(walk(forward, "source")) == ["both", "of the note", "of the scan"]
    assert names(walk(back, "of the scan")) == ["onward", "source"]


def test_an_earlier_event_of_a_reply_does_not_derive_from_a_later_read(hospital, walk):
    hospital.tell("billing", "intake", "task", "b", "i", direction="reply")
    hospital.tell("intake", "model", "early", "i")
    hospital.tell("coordinator", "billing", "secret", "c", "b")
    hospital.tell("billing", "intake", "task", "b", "i", direction="reply")
    hospital.tell("intake", "model", "late", "i")
    assert names(walk(forward, "secret")) == ["task", "late"]
    assert [names(walk(back, name)) for name in ("early", "late")] == [["task"], ["task", "secret"]]


def test_a_streams_end_is_no_second_read_and_no_gap_but_shows_that_it_went_on(hospital, walk, sources):
    route = {"direction": "reply", "patient_id": "P"}
    hospital.tell("billing", "intake", "stream", "b", "i", **route)
    hospital.tell("coordinator", "billing", "secret", "c", "b")
    end = decision("stream", origin="billing", recipient="intake", parts=(part(NOTE),), **route)
    hospital.add("billing", end._replace(event="stream-end", context="b", next="intake"))
    hospital.add("intake", end._replace(event="stream-end", context="i"))
    hospital.tell("intake", "model", "later", "i")
    assert names(walk(forward, "secret")) == ["stream", "later"]
    assert names(walk(back, "later")) == ["stream", "secret"]
    with Logs(sources) as logs:
        journey, report = trace(logs, "stream"), PatientReport(logs, Filter(patient="P"))
    assert (journey.gaps, [lane.hops for lane in journey.lanes]) == ([], [[0, 1]])
    assert [access.fate for access in report.accesses() if access.record.fields["message_id"] == "stream"] == ["read"]


def test_a_trace_says_why_it_may_be_incomplete(hospital, walk, monkeypatch):
    hospital.summarise()
    hospital.tell("billing", "model", "orphan", "b", sources=["0" * 22, "junk"])
    hospital.add("intake", decision("unheard", next="transcriber"))
    assert walk(forward, "fetch", limit=5, depth=2).cuts == []
    assert walk(forward, "fetch", limit=4).cuts == ["there are more than 4 links"]
    shallow = walk(forward, "fetch", depth=1)
    assert (names(shallow), shallow.cuts) == (["prompt", "leak", "summary"], ["there is more beyond depth 1"])
    for way, name in ((forward, "fetch"), (back, "flag")):
        assert walk(way, name, without="coordinator").cuts == ["the log of coordinator is not here"]
    assert "transcriber recorded nothing" in walk(forward, "unheard").cuts[0]
    assert "pruned" in walk(back, "orphan").cuts[0]
    monkeypatch.setattr(lineage, "_WORK_OF_A_SEARCH", 20_000)
    assert "more entries" in walk(forward, "fetch").cuts[0]


def test_a_long_chain_of_reads_does_not_keep_a_trace_from_the_next_node(hospital, walk, monkeypatch):
    latest = []
    for number in range(100):
        latest = hospital.tell("intake", "billing", f"m{number}", "i", "b", replaces=latest)[1:]
    hospital.tell("billing", "coordinator", "summary", "b", "c", sources=latest)
    hospital.tell("coordinator", "model", "prompt", "c")
    monkeypatch.setattr(lineage, "_LEAST_WORK", 500)
    found = walk(forward, "m0", limit=5)
    assert names(found) == ["summary", "prompt"] and "more entries" in found.cuts[0]


def test_asides_and_references_are_named_as_such(hospital, sources):
    parts = (
        part(NOTE)._replace(types=(ASIDE, "text/plain")),
        part(NOTE, index=1)._replace(types=(ASIDE,), label=Label()),
        part(SCAN, index=2)._replace(types=("application/vnd.partseal.reference",)),
    )
    hospital.add("intake", decision(parts=tuple(each._replace(opened=True) for each in parts), patient_id="P"))
    hospital.write()
    with Logs(sources) as logs:
        lanes, [access] = trace(logs, "m").lanes, PatientReport(logs, Filter(patient="P")).accesses()
    expected = ["aside (text)", "aside", "reference (medical-imaging)"]
    assert [lane.name for lane in lanes] == access.what == expected


def test_an_outsize_entry_is_found_by_each_of_its_contexts_and_sources(source):
    contexts = [f"Context{number:032}" for number in range(64)]
    [read] = fill(source, [decision("read", context=contexts[0])])
    fill(source, [decision("call", purpose="x" * 9000, context=" ".join(contexts), derives_from=(read,))])
    with Logs([source]) as logs:
        for asked in ({"context": f" {contexts[-1]} "}, {"derives_from": read.upper()}):
            assert [each.fields["message_id"] for each in logs.oldest(Filter.parse(asked))] == ["call"]
    for asked in ({"context": "a b"}, {"derives_from": "m1"}):
        with pytest.raises(InputError):
            Filter.parse(asked)
