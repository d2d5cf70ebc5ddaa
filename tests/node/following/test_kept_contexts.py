"""What is stored of a context stays small, and what was stored in each format's first version still opens."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from partseal.core.message import Item, Message
from partseal.core.snapshot import Leg
from partseal.core.stages import Cleared
from partseal.core.steps import Spend
from partseal.model.label import Label
from partseal.model.part import Part
from partseal.node.contexts import Context, context_of_own_call, key_of
from partseal.node.outbound import ServiceBinding
from partseal.node.tasks import Tasks
from partseal.state import open_store
from tests.support.network import refusal, text
from tests.support.policies import policy_of
from tests.support.ward import POLICY, SUMMARY

SAMPLES = Path(__file__).parents[2] / "samples" / "v2"
DOCTOR, TRACE = policy_of(POLICY).principal("doctor"), "ab" * 16


@pytest.fixture
async def store(tmp_path):
    opened = await open_store(tmp_path / "state.db", "doctor")
    yield opened
    await opened.close()


async def test_ten_thousand_reads_take_no_more_room_than_ten(store):
    policy, sizes = policy_of(POLICY), []
    snapshot, origins = (
        SimpleNamespace(policy=policy),
        [*map(policy.principal, ("desk", "scheduler", "vendor", "nurse"))],
    )
    labels = [Label((name,)) for name in ("text", "referral", "rota")]
    for name, calls, each in (("few", 2, 5), ("many", 100, 100)):
        for call in range(calls):
            read = [(labels[number % 3], origins[number % 4]) for number in range(call * each, (call + 1) * each)]
            context = await Context(store, "doctor", 60, [name]).refresh()
            await context.take(snapshot, Leg(origins[0], DOCTOR), Cleared(Message(None), f"{call:022x}", read=read))
        (fields,) = await store.fields(key_of("doctor", name))
        sizes.append((len(fields), sum(len(key) + len(value) for key, value in fields.items())))
        assert [taint.declaration for taint in context.summary.derivation.taints] == ["referral", "rota", "text"]
    assert sizes[1][0] == sizes[0][0] and sizes[1][1] <= sizes[0][1]


async def test_a_new_taint_is_durable_before_its_read_though_the_id_of_a_repeated_one_is_not(store, monkeypatch):
    monkeypatch.setattr(store, "update_soon", lambda *_: None)  # as if a crash had lost each of those
    policy = policy_of(POLICY)
    snapshot, desk = SimpleNamespace(policy=policy), policy.principal("desk")
    for audit_id, name in (("1", "text"), ("2", "text"), ("3", "referral")):
        context = await Context(store, "doctor", 60, ["own"]).refresh()
        await context.take(snapshot, Leg(desk, DOCTOR), Cleared(Message(None), audit_id, read=[(Label((name,)), desk)]))
        assert audit_id in context.summary.derivation.reads.values()
        if audit_id == "2":
            (fields,) = await store.fields(key_of("doctor", "own"))
            assert b"1" in fields.values() and b"2" not in fields.values()
    kept = (await Context(store, "doctor", 60, ["own"]).refresh()).summary.derivation
    assert [taint.declaration for taint in kept.taints] == ["referral", "text"]


async def test_work_that_begins_one_session_at_the_same_time_is_joined(store):
    policy = policy_of(POLICY)
    snapshot, desk = SimpleNamespace(policy=policy), policy.principal("desk")

    async def read(context, name):
        await context.take(snapshot, Leg(desk, DOCTOR), Cleared(Message(None), "1", read=[(Label((name,)), desk)]))

    async def known_in(name):
        return {each.declaration for each in (await Context(store, "doctor", 60, [name]).refresh()).summary[0].taints}

    works = {name: Context(store, "doctor", 60, [name]) for name in ("text", "rota")}
    for name, context in works.items():
        await read(context, name)
    for name, context in works.items():
        await context.refresh(begun=(name, "session"))
    for name, context in works.items():
        await context.link(name, ["session"])
    await read(await Context(store, "doctor", 60, ["session"]).refresh(), "referral")
    for name in (*works, "session"):
        assert await known_in(name) == {"text", "rota", "referral"}


async def test_what_derives_from_too_much_is_refused_and_never_cut(own_ward):
    ward = own_ward
    await ward.start("doctor")

    def parts(first, count, width):
        others = (
            " OR ".join(f"team:t{number}-{each}" for each in range(width)) for number in range(first, first + count)
        )
        return [text("x", security={"readers": f"role:clinician OR {each}"}) for each in others]

    turn = await ward.turn("nurse", *parts(0, 100, 8))
    response = await turn.model("own-model")
    assert response.status_code == 413 and "label.too-large" in response.text and not ward.services["own-model"].calls
    assert refusal(await turn.reply(text(SUMMARY))) == (413, "label.too-large")
    more = await ward.offer("nurse", *parts(100, 40, 1), contextId=turn.context)
    assert not more.arrived.is_set() and refusal(more.response.result()) == (413, "label.too-large")


async def test_a_tasks_record_names_its_work(store):
    await store.append([(b"task\0doctor\0t-1", (SAMPLES / "task.record").read_bytes())], 60)
    tasks = Tasks(SimpleNamespace(name="doctor", store=store), "doctor", "desk")
    assert (await tasks.owner("t-1"), tasks.history.purpose("t-1")) == ("desk", "treatment")
    assert [turn.work for turn in tasks.history.turns["t-1"]] == [f"work {TRACE}"]


@pytest.mark.parametrize("traceparent", [f"00-{TRACE}-{'cd' * 8}-01", None])
async def test_stored_contexts_give_their_reads_purpose_patient_and_spent_bits(store, traceparent):
    maps = json.loads((SAMPLES / "contexts.json").read_text())
    await store.update([(key.encode(), *map(str.encode, each)) for key in maps for each in maps[key].items()], 60)
    context = await context_of_own_call(store, DOCTOR, 60, traceparent)
    derivation, *said = context.summary
    assert said == ["0011223344556677", "treatment", "5f" * 16]
    assert [(each.declaration, each.origins) for each in derivation.taints] == [("referral", {"desk"})]
    assert [*derivation.reads.values()] == ["0663ea383e035c77d2e9fb"]
    assert derivation.from_elsewhere and derivation.unlinked is (traceparent is None)
    assert [await context.spend(Spend("triage", 2, 4, key, None)) for key in ("aa", "bb", "cc")] == [True, True, False]


async def test_a_references_record_gives_the_labels_of_what_it_stands_for(store):
    await store.append([(b"reference\0own-model\0resp_1", (SAMPLES / "reference.record").read_bytes())], 60)
    call = SimpleNamespace(node=SimpleNamespace(store=store), leg=Leg(DOCTOR, policy_of(POLICY).principal("own-model")))
    item = await ServiceBinding(None, outbound=True)._resolved(call, Item(Part("text", ""), refers="resp_1"))
    assert [(each.declarations, each.inherited) for each in item.known] == [(("text",), ("referral",))]
