"""However an artifact is cut up, fetched or resumed, its chunks keep its label and its filters."""

import pytest

from tests.support.network import (
    artifact_update,
    bill,
    content_of,
    edit_policy,
    events_of,
    message,
    raw,
    refusal,
    rpc,
    status_update,
    task_of,
    text,
    withheld,
)
from tests.support.streams import TASK, chunks_of, joined, stream

WITHHOLD = "\ndenied-parts: withhold\n"


@pytest.mark.parametrize("pieces", [["SSN 123-45-6789", " later"], ["SSN 123-45-", "6789", " later"]])
async def test_a_blocking_filter_ends_the_stream_and_refuses_the_stored_task(net, connect, pieces):
    edit_policy(net, "action: redact", "action: block")
    agent, client = await connect("intake", "physician")
    agent.chunks = [[text(piece)] for piece in pieces]
    events = events_of(await client.post("/", json=stream()))
    assert "content.blocked" in events[-1]["error"]["message"]
    assert joined(chunks_of(events[:-1])) in ("", "SSN ")
    fetched = await client.post("/", json=rpc("GetTask", {"id": events[0]["result"]["task"]["id"]}))
    assert refusal(fetched) == (403, "content.blocked")


async def test_a_blocking_filter_refuses_a_part_and_withholds_an_aside(net, connect):
    edit_policy(net, "action: redact", "action: block")
    agent, client = await connect("intake", "physician")
    assert refusal(await client.post("/", json=message(text("SSN 123-45-6789")))) == (403, "content.blocked")
    assert agent.calls == []
    task_of(await client.post("/", json=message(text("hi"), metadata={"note": "123-45-6789", "ward": 7})))
    assert agent.messages[0]["metadata"] == {"partseal": {"withheld": "content.blocked"}, "ward": 7}


@pytest.mark.parametrize("pieces", [["SSN 123-45-6789", " and", " later"], ["SSN 123-45-", "6789 and", " later"]])
async def test_shadow_mode_lets_the_rest_of_a_blocked_stream_through(net, pieces):
    edit_policy(net, "action: redact", "action: block")
    agent = await net.edge("physician", shadow=True)
    agent.chunks = [[text(piece)] for piece in pieces]
    client = net.plain("intake", "physician")
    events = events_of(await client.post("/", json=stream()))
    assert joined(chunks_of(events)) == "SSN [REDACTED] and later"
    entries = await net.entries("physician")
    assert {(*entry["rules"], entry["shadow"]) for entry in entries if "rules" in entry} == {("content.blocked", True)}
    task = task_of(await client.post("/", json=rpc("GetTask", {"id": events[0]["result"]["task"]["id"]})))
    assert joined(task["artifacts"][0]["parts"]) == "SSN [REDACTED] and later"


async def test_shadow_mode_records_a_denied_run_and_lets_it_through(net):
    agent = await net.edge("billing", shadow=True)
    agent.chunks = [[bill("Balance: ")], [text("twelve")]]
    events = events_of(await net.plain("intake", "billing").post("/", json=stream()))
    assert joined(chunks_of(events)) == "Balance: twelve"
    assert [entry.get("shadow", False) for entry in await net.entries("billing")] == [False, False, True]


@pytest.mark.parametrize(
    "chunks",
    [
        [text("SSN 123-45-", content_category="conversation"), text("6789", content_category="conversation")],
        [text("SSN 123") | {"mediaType": "text/csv"}, text("-45-"), text("6789") | {"mediaType": "text/csv"}],
        [raw(b"SSN 123-45-", "application/json"), raw(b"6789", "application/json")],
    ],
)
async def test_filters_see_across_chunks_that_repeat_their_category_or_type(net, chunks):
    agent, client = await net.edge("physician"), net.plain("intake", "physician")
    agent.chunks = [[chunk] for chunk in chunks]
    assert joined(chunks_of(events_of(await client.post("/", json=stream())))) == "SSN [REDACTED]"
    (end,) = await net.entries("physician", "stream-end")
    assert sum(part.get("redactions", 0) for part in end["parts"]) == 1
    stored = task_of(await client.post("/", json=message(text("go"))))
    assert joined(stored["artifacts"][0]["parts"]) == "SSN [REDACTED]"


@pytest.mark.parametrize("charset", ["utf-16-le", "utf-16-be"])
async def test_a_streamed_file_is_filtered_in_its_own_charset(net, charset):
    agent = await net.edge("physician")
    agent.chunks = [[raw("\ufeffSSN 123-45-6789".encode(charset), "text/plain")]]
    events = events_of(await net.plain("intake", "physician").post("/", json=stream()))
    assert b"".join(map(content_of, chunks_of(events))).decode("utf-16") == "SSN [REDACTED]"


async def test_the_parts_of_one_event_keep_their_own_text(net):
    agent = await net.edge("physician")
    agent.chunks = [[text("room 12"), text(" is free.")]]
    events = events_of(await net.plain("intake", "physician").post("/", json=stream()))
    assert chunks_of(events) == agent.chunks[0]


async def test_stored_data_chunks_keep_the_label_of_their_first(net):
    edit_policy(net, add=WITHHOLD)
    agent = await net.edge("billing")
    agent.chunks = [[{"data": {"row": 1}, "metadata": {"content_category": "financial"}}], [{"data": {"row": 2}}]]
    task = task_of(await net.plain("intake", "billing").post("/", json=message(text("go"))))
    assert [*map(withheld, task["artifacts"][0]["parts"])] == ["reader.not-allowed"] * 2


@pytest.mark.parametrize("method", ["SendMessage", "SendStreamingMessage"])
@pytest.mark.parametrize("sent", [text(" is"), bill(" is"), bill("Balance")])
async def test_a_chunk_that_happens_to_equal_a_sent_part_does_not_free_the_rest(net, connect, sent, method):
    edit_policy(net, add=WITHHOLD)
    agent, client = await connect("intake", "billing")
    agent.chunks = [[bill("Balance")], [text(" is")], [text(" twelve")]]
    response = await client.post("/", json=message(sent, method=method))
    parts = chunks_of(events_of(response)) or task_of(response)["artifacts"][0]["parts"]
    assert [*map(withheld, parts[1:])] == ["reader.not-allowed"] * 2


@pytest.mark.parametrize(
    "first",
    [
        artifact_update(TASK, [bill("Balance: ")], lastChunk=True),
        {
            "task": TASK
            | {
                "status": {"state": "TASK_STATE_INPUT_REQUIRED"},
                "artifacts": [{"artifactId": "a", "parts": [bill("Balance: ")]}],
            }
        },
    ],
)
async def test_a_chunk_keeps_the_label_of_an_artifact_that_seemed_finished(net, first):
    edit_policy(net, add=WITHHOLD)
    agent = await net.edge("billing")
    agent.script = lambda call: [first, artifact_update(TASK, [text("twelve")], append=True)]
    events = events_of(await net.plain("intake", "billing").post("/", json=stream()))
    assert withheld(chunks_of(events)[-1]) == "reader.not-allowed"


@pytest.mark.parametrize("setting", ["", WITHHOLD])
@pytest.mark.parametrize("again", [rpc("SubscribeToTask", {"id": "t"}), stream(taskId="t")])
async def test_a_stream_that_joins_an_artifact_midway_gets_none_of_it(net, again, setting):
    edit_policy(net, add=setting)
    agent, client = await net.edge("billing"), net.plain("intake", "billing")
    agent.script = lambda call: {"task": TASK}
    task_of(await client.post("/", json=message(text("go"))))
    appended = [artifact_update(TASK, [text(each)], append=True) for each in ("twelve", "dollars")]
    agent.script = lambda call: appended
    response = await client.post("/", json=again)
    assert "part.out-of-order" in response.text and "twelve" not in response.text and "dollars" not in response.text


@pytest.mark.parametrize("subscribes", [False, True])
async def test_a_first_chunk_may_say_append_when_the_whole_task_was_seen(net, subscribes):
    agent, client = await net.edge("physician"), net.plain("intake", "physician")
    events = [artifact_update(TASK, [text("hello")], append=True), status_update(TASK)]
    if subscribes:
        agent.script = lambda call: {"task": TASK}
        task_of(await client.post("/", json=message(text("go"))))
    agent.script = lambda call: [{"task": TASK}] * subscribes + events
    response = await client.post("/", json=rpc("SubscribeToTask", {"id": "t"}) if subscribes else stream())
    assert joined(chunks_of(events_of(response))) == "hello"


async def test_a_stream_forgets_old_artifacts_and_then_refuses_to_continue_them(net, monkeypatch):
    monkeypatch.setattr("partseal.core.labeller.MAX_RUNS", 1)
    agent, client = await net.edge("physician"), net.plain("intake", "physician")

    def update(name, **flags):
        event = artifact_update(TASK, [text("x")], **flags)
        event["artifactUpdate"]["artifact"]["artifactId"] = name
        return event

    agent.script = lambda call: [update("a", lastChunk=True), update("b", lastChunk=True), update("a", append=True)]
    assert "part.out-of-order" in events_of(await client.post("/", json=stream()))[2]["error"]["message"]
    agent.script = lambda call: [update("a"), update("b")]
    assert "stream.too-many-artifacts" in events_of(await client.post("/", json=stream()))[1]["error"]["message"]


async def test_an_artifact_that_repeats_a_whole_message_is_an_echo_part_by_part(net, connect):
    agent, client = await connect("intake", "billing")
    agent.answer = lambda sent: sent["parts"]
    parts = [bill("one"), bill("two"), text("thanks")]
    task = task_of(await client.post("/", json=message(*parts)))
    assert task["artifacts"][0]["parts"] == parts
    fetched = task_of(await client.post("/", json=rpc("GetTask", {"id": task["id"]})))
    assert fetched["artifacts"][0]["parts"] == fetched["history"][0]["parts"]
