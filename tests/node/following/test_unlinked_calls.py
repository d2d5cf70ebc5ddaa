"""A call that does not say which work it is for carries all of the agent's unfinished work."""

import asyncio
import json
import re
import time

import pytest
import pytest_asyncio

from partseal.node import metrics
from partseal.node.sessions import KINDS, clear_sessions
from tests.support.network import answer_of, refusal, task_of, text
from tests.support.ward import SUMMARY, WORKING, Calls, one_loop

pytestmark = one_loop


@pytest_asyncio.fixture(autouse=True, loop_scope="module")
async def _forgotten(ward):
    await ward.node("doctor").store.tick()
    await clear_sessions(ward.node("doctor").config, KINDS, "operator")


def unlinked_calls():
    found = re.search(rb"^partseal_unlinked_calls_total (\S+)", metrics.exposition(), re.MULTILINE)
    return float(found[1]) if found else 0


@pytest.mark.parametrize("trace", [None, "nonsense", f"00-{'ab' * 16}-{'cd' * 8}-01"])
async def test_it_is_refused_for_any_unfinished_read_and_the_refusal_and_a_metric_say_why(ward, trace):
    calls = Calls(ward.calls().client, trace and {"traceparent": trace})
    turn, before = await ward.after_a_chart(), unlinked_calls()
    response = await calls.model("public-model")
    assert response.status_code == 403 and "no traceparent" in response.text and unlinked_calls() == before + 1
    await turn.reply()
    assert await calls.is_free() and unlinked_calls() == before + 1


async def test_its_result_joins_all_unfinished_work_and_none_that_comes_later(ward):
    turns = [await ward.turn(), await ward.turn()]
    await ward.calls().read_chart()
    assert [refusal(await turn.reply(text(SUMMARY)))[0] for turn in turns] == [403, 403]
    assert answer_of(await (await ward.turn()).reply(text("hello"))) == [text("hello")]


async def test_it_gives_no_context_anothers_purpose_or_patient(ward):
    other = await ward.turn("nurse", metadata={})
    await ward.turn("nurse", metadata={"purpose_of_use": "treatment", "patient_id": "p-7"})
    assert (await ward.calls().model("own-model")).status_code == 200
    await other.model("own-model")
    assert not {"purpose", "patient"} & {key for key, value in (await ward.entries("doctor"))[-1].items() if value}


async def test_a_task_is_unfinished_until_it_is_seen_to_settle(ward):
    turn = await ward.after_a_chart()
    task_of(await turn.reply(state=WORKING))
    assert not await ward.calls().is_free()
    turn.as_task()
    task_of(await ward.fetch("desk", "GetTask", id=turn.task))
    assert await ward.calls().is_free()


@pytest.mark.parametrize("method", ["SendMessage", "SendStreamingMessage"])
async def test_a_call_that_breaks_off_stays_unfinished_for_a_time(ward, monkeypatch, method):
    async def break_off():
        turn = await ward.after_a_chart(method=method)
        if method == "SendMessage":
            await turn.answer((200, {"content-length": "99"}, b"{"))
        else:
            await turn.answer({"nonsense": True})

    with monkeypatch.context() as patched:
        patched.setattr("partseal.node.work._AFTER_A_BREAK", -1)
        await break_off()
    assert await ward.calls().is_free()
    await break_off()
    assert not await ward.calls().is_free()
    later = time.time() + 7200
    monkeypatch.setattr(time, "time", lambda: later)
    monkeypatch.setattr(time, "time_ns", lambda: int(later * 1e9))
    assert not await ward.calls().is_free()  # a clock that jumps does not end it


async def test_an_error_finishes_the_work(ward):
    turn = await ward.after_a_chart()
    await turn.answer(
        (200, {}, json.dumps({"jsonrpc": "2.0", "id": 1, "error": {"code": 1, "message": "no"}}).encode())
    )
    assert await ward.calls().is_free()


async def test_with_no_work_it_is_the_agents_own_session_which_linked_work_does_not_share(ward):
    calls = Calls(ward.calls().client, {"partseal-purpose": "treatment"})
    await calls.read_chart()
    assert not await calls.is_free()
    turn = await ward.turn()
    assert await turn.is_free() and not await calls.is_free()


async def test_a_hundred_contexts_at_once_are_each_judged_by_their_own_reads(ward):
    async def work(number, turn):
        if number % 2:
            await turn.read_chart()
        return await turn.is_free(), (await turn.reply(text(SUMMARY))).status_code

    before, turns = unlinked_calls(), await asyncio.gather(*(ward.turn() for _ in range(100)))
    outcomes = await asyncio.gather(*map(work, range(100), turns))
    assert outcomes == [(True, 200), (False, 403)] * 50 and unlinked_calls() == before
