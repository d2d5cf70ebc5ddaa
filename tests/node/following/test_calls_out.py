"""What an agent sends to a model, a tool or another agent carries what it has read, and the next edge goes on."""

import secrets
import uuid

import pytest

from partseal.audit import lineage
from partseal.audit.query import Logs
from partseal.audit.sources import Source
from partseal.keys.home import logs
from partseal.model.errors import Denied
from tests.support.journeys import packets_at, sealer_of
from tests.support.network import SEALED, VERSION, answer_of, message, refusal, rpc, task_of, text
from tests.support.ward import FLAG, SUMMARY, WORKING, Calls, one_loop

pytestmark = one_loop
DENIED = (403, "reader.not-allowed")
ABOUT_A_PATIENT = {"purpose_of_use": "treatment", "patient_id": "p-7"}
REFERRAL = text("left wrist, see today", content_category="referral")


def is_refused(response):
    return "reader.not-allowed" in response.text


async def last_read(ward, name="doctor", origin="ehr"):
    return [each for each in await ward.entries(name) if each.get("origin") == origin][-1]


async def test_a_summary_goes_to_the_hospitals_model_and_to_no_public_model_tool_or_agent(ward):
    turn, other = await ward.after_a_chart("nurse"), await ward.turn("nurse")
    read = await last_read(ward)
    assert "in short" in (await turn.model("own-model")).text
    before = [len(each.calls) for each in (*ward.services.values(), ward.agents["vendor"])]
    for response in (
        await turn.model("public-model"),
        await turn.tool("search", "find", q=SUMMARY),
        await turn.send("vendor"),
    ):
        assert is_refused(response) and read["id"] in response.text, response.text
    assert before == [len(each.calls) for each in (*ward.services.values(), ward.agents["vendor"])]
    assert await other.is_free() and "fractured" in (await other.tool("search", "find", q="flu")).text
    task_of(await other.send("vendor"))


async def test_the_next_edge_goes_on_with_the_label_the_purpose_and_the_patient(ward):
    turn = await ward.after_a_chart("nurse", metadata=ABOUT_A_PATIENT)
    ward.seen["router"].clear()
    onward = await ward.turn(turn, text(SUMMARY), to="radiologist", metadata={})
    assert onward.sent["parts"] == [text(SUMMARY)] and SUMMARY.encode() not in b"".join(ward.seen["router"])
    (envelope,) = packets_at(ward, "router")[-1].envelopes[0]
    assert sealer_of(ward, "nurse").open(envelope).content == SUMMARY
    with pytest.raises(Denied):
        sealer_of(ward, "vendor").open(envelope)

    assert not await onward.is_free() and refusal(await onward.send("vendor")) == DENIED
    assert (await onward.model("own-model")).status_code == 200
    patient = await ward.turn("nurse", to="radiologist", metadata=ABOUT_A_PATIENT)
    *_, asked, _, direct = await ward.entries("radiologist")
    assert direct["message_id"] == patient.id and asked["recipient"] == "own-model"
    assert (asked["purpose"], asked["patient"]) == ("treatment", direct["patient"])


async def test_an_agent_cannot_state_another_purpose_for_what_it_has_read(ward):
    turn = await ward.after_a_chart("nurse")
    assert refusal(await turn.send("radiologist", metadata={"purpose_of_use": "research"})) == (
        403,
        "purpose.not-allowed",
    )


@pytest.mark.parametrize("method", ["SendMessage", "SendStreamingMessage", "GetTask"])
async def test_another_agents_answer_brings_what_that_agent_read(ward, method):
    turn = await ward.turn()
    onward = await ward.after_a_chart(turn, to="radiologist", method=method.replace("GetTask", "SendMessage"))
    if method == "GetTask":
        await onward.reply(state=WORKING)
        assert await turn.is_free()
        onward.as_task(text(SUMMARY))
        response = await turn.post("radiologist/", rpc(method, {"id": onward.task}), VERSION)
    else:
        response = await onward.reply(text(SUMMARY))
    assert SUMMARY in response.text and not await turn.is_free()
    assert refusal(await turn.reply(text("so it is broken"))) == DENIED


async def test_an_origin_two_agents_back_gets_the_report_and_its_neighbour_does_not(ward):
    turn = await ward.turn("desk", REFERRAL)
    onward = await ward.turn(turn, text(SUMMARY), to="radiologist")
    assert refusal(await onward.send("scheduler")) == DENIED
    task_of(await onward.reply(text("it needs a cast")))
    assert answer_of(await turn.reply(text("come in for a cast"))) == [text("come in for a cast")]


async def test_work_after_the_reply_keeps_what_it_read(ward):
    turn = await ward.after_a_chart()
    task_of(await turn.reply())
    assert not await turn.is_free()


@pytest.mark.parametrize(
    ("part", "readers"),
    [
        (text("x", security={"readers": "role:clinician OR id:vendor"}), {"radiologist", "vendor"}),
        (text("x", security={"confidentiality": "high"}), {"radiologist"}),
        (text("x", content_category="private"), set()),
        (text("x", content_category="rota"), {"radiologist", "scheduler"}),
        (text("x", content_category="guideline"), {"radiologist", "scheduler", "vendor"}),
    ],
)
async def test_a_senders_security_recipient_only_and_derived_follow_as_they_say(ward, part, readers):
    turn = await ward.turn("desk", part)
    assert {
        name for name in ("radiologist", "scheduler", "vendor") if (await turn.send(name)).status_code == 200
    } == readers
    assert answer_of(await turn.reply(text(SUMMARY))) == [text(SUMMARY)]


async def test_a_part_that_is_held_sealed_or_withheld_leaves_no_mark(ward):
    turn = await ward.turn(await ward.turn("nurse"), text("take this upstairs"), REFERRAL, to="porter")
    assert turn.sent["parts"][1]["mediaType"] == SEALED and await turn.is_free()
    onward = await ward.turn(turn, turn.sent["parts"][1], to="radiologist")
    assert not await onward.is_free()

    turn = await ward.turn("desk", to="vendor")
    onward = await ward.after_a_chart(turn)
    response = await onward.answer({"task": onward.as_task() | {"metadata": {"finding": SUMMARY}}})
    assert "withheld" in response.text and await turn.is_free()


@pytest.mark.parametrize(
    ("to", "goes"),
    [
        ("lee@mercy.example", True),
        ("lee@other.example", False),
        (["lee@mercy.example", "x@other.example"], False),
        (None, False),
    ],
)
async def test_a_tool_that_passes_data_on_is_judged_by_its_destinations(ward, to, goes):
    response = await (await ward.after_a_chart()).tool("mail", "send", to=to, body=SUMMARY)
    assert is_refused(response) is not goes and (goes or "chart" in response.text)
    assert "fractured" in (await (await ward.turn()).tool("mail", "send", to=to, body="hello")).text


@pytest.mark.parametrize(("to", "goes"), [("lee@mercy.example", True), ("lee@other.example", False), (None, False)])
async def test_a_tool_that_sends_stored_data_needs_its_readers_though_nothing_was_read(ward, to, goes):
    response = await (await ward.turn()).tool("mail", "share", to=to, file=7)
    assert is_refused(response) is not goes and (goes or 'disclose \\"guideline\\" to the public' in response.text)


async def test_a_provider_fetches_an_address_so_the_public_must_be_a_reader_of_it(ward):
    picture = [{"type": "image_url", "image_url": {"url": "https://pictures.example/a-broken-wrist.png"}}]
    response = await (await ward.after_a_chart()).model("own-model", picture)
    assert is_refused(response) and "the public" in response.text and "chart" in response.text
    assert (await (await ward.turn()).model("own-model", picture)).status_code == 200


async def test_a_stored_response_brings_its_labels_into_another_context(ward):
    made = await (await ward.after_a_chart()).post("own-model/responses", {"model": "m", "input": SUMMARY})
    other = await ward.turn()
    again = {"model": "m", "input": "say that again", "previous_response_id": made.json()["id"]}
    assert (await other.post("own-model/responses", again)).status_code == 200 and not await other.is_free()


async def test_a_conversations_old_beginning_does_not_cover_a_new_turn(ward):
    turn, first = await ward.turn(), {"role": "user", "content": uuid.uuid4().hex}
    assert (await turn.model("public-model", messages=[first])).status_code == 200
    await turn.read_chart()
    assert is_refused(await turn.model("public-model", messages=[first, {"role": "user", "content": SUMMARY}]))
    assert is_refused(await turn.model("public-model", messages=[first, first]))


async def test_a_tool_that_remembers_gives_back_what_any_context_stored(ward):
    await (await ward.after_a_chart()).tool("notes", "save", note=SUMMARY)
    other = await ward.turn()
    assert "fractured" in (await other.tool("notes", "recall")).text and not await other.is_free()


async def test_a_release_frees_its_reader_and_is_spent_only_where_it_is_needed_and_enough(ward):
    turn = await ward.after_a_chart()
    for _ in range(4):
        task_of(await turn.send("radiologist", {"data": FLAG}))
        assert "fractured" in (await turn.tool("ehr", "flag", **FLAG)).text
        assert is_refused(await turn.tool("search", "find", **FLAG))
    for _ in range(3):
        onward = await ward.turn(turn, {"data": FLAG}, to="scheduler", metadata={})
        task_of(await onward.send("vendor"))
        assert not await onward.is_free()
    assert refusal(await turn.send("scheduler", {"data": FLAG})) == DENIED


async def test_a_release_lifts_only_what_it_names(ward):
    turn = await ward.after_a_chart("nurse", REFERRAL)
    assert refusal(await turn.send("scheduler", {"data": FLAG})) == DENIED


async def test_a_callers_trace_id_is_kept_once_and_a_second_caller_neither_joins_nor_spoils_its_work(ward):
    headers = {"traceparent": f"00-{secrets.token_hex(16)}-{secrets.token_hex(8)}-01"}
    first = await ward.turn("nurse", headers=headers)
    second = await ward.turn("desk", text("x", security={"readers": "id:doctor"}), headers=headers)
    assert first.headers == headers != second.headers
    assert await first.is_free()
    await first.read_chart()
    assert answer_of(await second.reply(text("hello"))) == [text("hello")]


@pytest.mark.parametrize("method", ["CancelTask", "ListTasks"])
async def test_a_fetch_cannot_hand_the_agent_anothers_trace_id(ward, method):
    victim, own = await ward.turn("nurse"), await ward.after_a_chart("desk")
    await own.reply(state=WORKING)
    await ward.fetch("desk", method, headers=victim.headers, **{"id": own.task} if method == "CancelTask" else {})
    given = ward.agents["doctor"].headers[-1].get("traceparent", "")
    assert victim.headers["traceparent"][3:35] not in given
    if method == "CancelTask":
        response = await Calls(own.client, {"traceparent": given}).model("public-model")
        assert is_refused(response) and "traceparent" not in response.text


async def test_a_caller_that_names_anothers_context_or_task_gets_nothing_and_spoils_nothing(ward, monkeypatch):
    victim = await ward.turn("nurse")
    await victim.reply(state=WORKING)
    poison = text("x", security={"readers": "id:doctor"})
    for fields in ({"contextId": victim.context}, {"taskId": victim.task}, {"referenceTaskIds": [victim.task]}):
        assert (await ward.client("desk").post("/", json=message(poison, **fields))).json()["error"]["code"] == -32001
    # Some agents know a repeat by its message id alone, and answer with the first sender's task.
    repeat = await ward.turn("desk", poison, messageId=victim.id)
    assert (await repeat.answer({"task": victim.as_task()})).json()["error"]["code"] == -32001
    assert await victim.is_free()


async def test_a_trace_follows_a_referral_forward_across_nodes_and_back(ward):
    turn, bystander = await ward.turn("desk", REFERRAL), await ward.turn("nurse")
    await bystander.model("public-model")
    onward = await ward.turn(turn, text(SUMMARY), to="radiologist")
    await onward.model("own-model")
    await onward.send("vendor")
    await onward.reply(text("it needs a cast"))
    await turn.reply(text("come in"))
    await ward.entries("doctor"), await ward.entries("router")
    asked = [each for each in await ward.entries("radiologist") if each.get("recipient") == "own-model"][-1]

    def legs(found):
        fields = [link.step.record.fields for link in found.links]
        return {(each["origin"], each["recipient"], each["decision"]) for each in fields}

    with Logs([Source(place.node, place.path) for place in logs(ward.home)]) as opened:
        forward, back = lineage.forward(opened, turn.id), lineage.back(opened, asked["message_id"])
    there = {
        ("doctor", "radiologist", "allow"),
        ("radiologist", "own-model", "allow"),
        ("radiologist", "vendor", "deny"),
    }
    home = {("own-model", "radiologist", "allow"), ("radiologist", "doctor", "allow"), ("doctor", "desk", "allow")}
    assert legs(forward) == there | home and not forward.cuts
    assert legs(back) == {("doctor", "radiologist", "allow"), ("desk", "doctor", "allow")}
