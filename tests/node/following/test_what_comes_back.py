"""All that an agent says to its caller carries what it has read in that context."""

import json
import uuid

import httpx
import pytest

from tests.support.network import answer_of, events_of, raw, refusal, task_of, text, withheld
from tests.support.ward import DONE, FLAG, SUMMARY, WORKING, one_loop

pytestmark = one_loop
DENIED = (403, "reader.not-allowed")
REFERRAL = text("left wrist, see today", content_category="referral")


def said(*parts):
    return {"messageId": str(uuid.uuid4()), "role": "ROLE_AGENT", "parts": [*parts]}


def status(turn, state=WORKING, **more):
    return {"statusUpdate": {**turn.ids, "status": {"state": state, **more}}}


def chunk(turn, part, name="a"):
    return {"artifactUpdate": {**turn.ids, "artifact": {"artifactId": name, "parts": [part]}, "lastChunk": True}}


def error(**fields):
    return 200, {}, json.dumps({"jsonrpc": "2.0", "id": 1, "error": {"code": -32603, **fields}}).encode()


PLACES = {
    "artifact": lambda turn: {"task": turn.as_task(text(SUMMARY))},
    "message": lambda turn: {"message": said(text(SUMMARY))},
    "data": lambda turn: {"message": said({"data": {"finding": SUMMARY}})},
    "url": lambda turn: {"message": said({"url": f"https://files.example/{SUMMARY}", "mediaType": "text/plain"})},
    "status": lambda turn: {"task": turn.as_task() | {"status": {"state": DONE, "message": said(text(SUMMARY))}}},
    "history": lambda turn: {"task": turn.as_task() | {"history": [turn.sent | {"parts": [text(SUMMARY)]}]}},
    "metadata": lambda turn: {"task": turn.as_task() | {"metadata": {"finding": SUMMARY}}},
    "metadata in the history": lambda turn: {
        "task": turn.as_task() | {"history": [turn.sent | {"metadata": {"finding": SUMMARY}}]}
    },
    "error": lambda turn: error(message=SUMMARY),
    "error's data": lambda turn: error(message="failed", data={"finding": SUMMARY}),
}


@pytest.mark.parametrize("place", PLACES)
async def test_no_place_in_a_reply_gives_a_summary_to_one_who_may_not_read_the_chart(ward, place):
    for caller, reads, gets in (("desk", True, False), ("desk", False, True), ("nurse", True, True)):
        turn = await (ward.after_a_chart if reads else ward.turn)(caller)
        assert (SUMMARY in (await turn.answer(PLACES[place](turn))).text) is gets, (caller, reads)


async def test_a_refusal_names_the_read(ward):
    response = await (await ward.after_a_chart()).reply(text(SUMMARY))
    read = [each for each in await ward.entries("doctor") if each.get("origin") == "ehr"][-1]
    assert refusal(response) == DENIED and read["id"] in response.text and "chart" in response.text
    assert "traceparent" not in response.text


@pytest.mark.parametrize(
    "event", [lambda turn: status(turn, message=said(text(SUMMARY))), lambda turn: chunk(turn, text(SUMMARY), "b")]
)
async def test_a_stream_is_free_until_the_read_and_not_after(ward, event):
    turn = await ward.turn(method="SendStreamingMessage")
    before = len(await ward.entries("doctor"))
    turn.emit({"task": turn.as_task(state=WORKING)}, chunk(turn, text("looking.")))
    while len(await ward.entries("doctor")) < before + 2:
        pass
    await turn.read_chart()
    response = await turn.answer(event(turn), status(turn, DONE))
    assert "looking." in response.text and SUMMARY not in response.text
    assert "reader.not-allowed" in json.dumps(events_of(response)[-1])


async def test_a_read_before_a_streams_first_event_stays_with_the_context_that_it_names(ward):
    turn = await ward.after_a_chart(method="SendStreamingMessage")
    await turn.answer({"task": turn.as_task()})
    assert not await (await ward.turn(contextId=turn.context)).is_free()


@pytest.mark.parametrize("method", ["GetTask", "CancelTask", "ListTasks"])
async def test_a_later_fetch_carries_what_was_read_after_the_reply(ward, method):
    for caller, reads, gets in (("desk", True, False), ("desk", False, True), ("nurse", True, True)):
        turn, words = await ward.turn(caller), uuid.uuid4().hex
        task_of(await turn.reply(state=WORKING))
        if reads:
            await turn.read_chart()
        turn.as_task(text(words))
        response = await ward.fetch(caller, method, **{} if method == "ListTasks" else {"id": turn.task})
        assert (words in response.text) is gets, (caller, reads, response.text)


async def test_a_list_withholds_only_the_tasks_that_derive_from_the_chart(ward):
    ward.agents["doctor"].tasks.clear()
    await (await ward.after_a_chart()).reply(text(SUMMARY))
    await (await ward.turn()).reply(text("we open at nine"))
    tasks = (await ward.fetch("desk", "ListTasks")).json()["result"]["tasks"]
    assert [withheld(each["artifacts"][0]["parts"][0]) for each in tasks] == ["reader.not-allowed", None]
    assert [each["history"][0]["parts"] for each in tasks] == [[text("how is the patient?")]] * 2
    read = [each for each in await ward.entries("doctor") if each.get("origin") == "ehr"][-1]
    assert read["id"] in (await ward.entries("doctor"))[-1]["derives_from"]


@pytest.mark.parametrize("set_later", [False, True])
@pytest.mark.parametrize(
    "event", [lambda turn: chunk(turn, text(SUMMARY)), lambda turn: {"message": said(text(SUMMARY))}]
)
async def test_a_push_notification_carries_what_was_read(ward, set_later, event):
    hook = {"url": ward.url("webhook", "http")}
    for reads, expected in ((False, 204), (True, 403)):
        turn = await ward.turn(configuration=None if set_later else {"taskPushNotificationConfig": hook})
        task_of(await turn.reply(state=WORKING))
        if set_later:
            await ward.fetch("desk", "CreateTaskPushNotificationConfig", taskId=turn.task, **hook)
        url = (
            ward.agents["doctor"].calls[-1]["params"] if set_later else turn.configuration["taskPushNotificationConfig"]
        )["url"]
        if reads:
            await turn.read_chart()
        ward.webhook.calls.clear()
        async with httpx.AsyncClient(trust_env=False, verify=False) as client:
            assert (await client.post(url, json=event(turn))).status_code == expected
        assert (SUMMARY in str(ward.webhook.calls)) is not reads


@pytest.mark.parametrize(
    "naming",
    [
        lambda turn: {"contextId": turn.context},
        lambda turn: {"taskId": turn.task},
        lambda turn: {"referenceTaskIds": [turn.task]},
        lambda turn: {"referenceTaskIds": [turn.task], "contextId": str(uuid.uuid4())},
    ],
)
async def test_a_later_turn_carries_what_an_earlier_one_read(ward, naming):
    first = await ward.after_a_chart()
    await first.reply(state="TASK_STATE_INPUT_REQUIRED")
    later = await ward.turn(**naming(first))
    assert not await later.is_free()
    assert refusal(await later.reply(text(SUMMARY))) == DENIED
    assert not await (await ward.turn(contextId=later.context)).is_free()


async def test_an_earlier_task_carries_what_a_later_one_in_its_context_read(ward):
    first = await ward.turn()
    await first.reply(state=WORKING)
    await ward.after_a_chart(contextId=first.context)
    first.as_task(text(SUMMARY))
    assert refusal(await ward.fetch("desk", "GetTask", id=first.task)) == DENIED and not await first.is_free()


async def test_a_later_turn_keeps_the_purpose_and_the_patient(ward):
    first = await ward.after_a_chart("nurse", metadata={"purpose_of_use": "treatment", "patient_id": "p-7"})
    await first.reply()
    later = await ward.turn("nurse", contextId=first.context, metadata={})
    assert answer_of(await later.reply(text(SUMMARY))) == [text(SUMMARY)]
    entries = await ward.entries("doctor")
    asked = next(each for each in entries if each.get("message_id") == first.id)
    assert (entries[-1]["purpose"], entries[-1].get("patient")) == ("treatment", asked["patient"])


async def test_an_origin_gets_what_derives_from_its_own_part_unless_it_also_drew_on_a_chart(ward):
    assert answer_of(await (await ward.turn("desk", REFERRAL)).reply(text(SUMMARY))) == [text(SUMMARY)]
    assert refusal(await (await ward.after_a_chart("desk", REFERRAL)).reply(text(SUMMARY))) == DENIED


async def test_a_caller_cannot_offer_yes_and_no_and_get_one_back(ward):
    offered = text("yes"), text("no")
    turn = await ward.after_a_chart("desk", *offered)
    assert refusal(await turn.reply(text("yes"))) == DENIED
    assert refusal(await ward.fetch("desk", "GetTask", id=turn.task)) == DENIED
    later = await ward.turn("desk", text("again"), taskId=turn.task)
    assert refusal(await later.reply(text("no"))) == DENIED

    turn = await ward.after_a_chart("desk", *offered)
    assert refusal(await turn.answer({"message": said(*offered)})) == DENIED
    turn = await ward.after_a_chart("desk", metadata={"purpose_of_use": "treatment", "yes": "yes", "no": "no"})
    assert "yes" not in (await turn.answer({"task": turn.as_task() | {"history": [], "metadata": {"yes": "yes"}}})).text

    turn = await ward.after_a_chart("desk", *offered)
    assert task_of(await turn.reply())["history"][0]["parts"] == [*offered]
    mixed = [*offered, {"data": {"ward": 3}}, raw(b"GIF89a" + bytes(32), "image/gif"), text("thanks")]
    later = await ward.turn("desk", *mixed, taskId=turn.task)
    for response in (await later.reply(), await ward.fetch("desk", "GetTask", id=turn.task)):
        assert [each["parts"] for each in task_of(response)["history"]] == [[*offered], mixed]


async def test_a_flag_is_released_on_the_record_and_a_fetch_spends_nothing_more(ward):
    turn = await ward.after_a_chart()
    assert answer_of(await turn.reply({"data": FLAG})) == [{"data": FLAG}]
    entry = (await ward.entries("doctor", "release"))[-1]
    assert (entry["message_id"], entry["detail"]["release"], entry["detail"]["bits"]) == (turn.id, "triage", 2)
    for _ in range(4):
        assert answer_of(await ward.fetch("desk", "GetTask", id=turn.task)) == [{"data": FLAG}]
        listed = (await ward.fetch("desk", "ListTasks")).json()["result"]["tasks"]
        assert listed[-1]["artifacts"][0]["parts"] == [{"data": FLAG}]
    assert [(await turn.send("scheduler", {"data": FLAG})).status_code for _ in range(3)] == [200, 200, 403]


@pytest.mark.parametrize(
    "part",
    [
        {"data": FLAG | {"note": SUMMARY}},
        {"data": FLAG | {"slot": SUMMARY}},
        {"data": FLAG, "metadata": {"note": SUMMARY}},
        {"data": FLAG, "filename": SUMMARY},
        {"data": FLAG, "mediaType": "application/json; note=wrist"},
        text(json.dumps(FLAG)),
    ],
)
async def test_only_a_bare_value_that_fits_is_released(ward, part):
    assert refusal(await (await ward.after_a_chart()).reply(part)) == DENIED


async def test_a_contexts_budget_holds_across_turns_fetches_and_lists(ward):
    turn = await ward.after_a_chart()
    for _ in range(3):
        task_of(await turn.reply({"data": FLAG}))
        turn = await ward.turn(contextId=turn.context)
    assert refusal(await turn.reply({"data": FLAG})) == DENIED
    assert refusal(await ward.fetch("desk", "GetTask", id=turn.task)) == DENIED
    listed = (await ward.fetch("desk", "ListTasks")).json()["result"]["tasks"]
    assert [withheld(each["artifacts"][0]["parts"][0]) for each in listed[-2:]] == [None, "reader.not-allowed"]


async def test_the_same_flag_again_in_a_stream_is_counted_again(ward):
    turn = await ward.after_a_chart(method="SendStreamingMessage")
    flags = [chunk(turn, {"data": FLAG}, name) for name in "abcde"]
    response = await turn.answer({"task": turn.as_task(state=WORKING)}, *flags, status(turn, DONE))
    assert response.text.count("urgent") == 3
