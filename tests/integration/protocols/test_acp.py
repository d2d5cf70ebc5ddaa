"""acp-sdk's own server and client, with partseal between them."""

import base64
import json
import uuid

import pytest

from tests.support.network import SCAN, edit_policy
from tests.support.outbound import SSN, Server, start_edge

FILE = {"content_type": "application/dicom", "content_encoding": "base64", "content": base64.b64encode(SCAN).decode()}
BILL = {"content": "Invoice 1042 is overdue", "content_category": "financial"}


def run_of(*parts, agent="echo", **fields):
    parts = [{"content_type": "text/plain", **part} for part in parts or [{"content": "hello"}]]
    return {"agent_name": agent, "input": [{"role": "user", "parts": parts}], **fields}


def said(messages):
    return "".join(part["content"] for message in messages for part in message["parts"])


async def test_agents_are_discovered(sdks, reach):
    clinic, _ = await reach("acp")
    assert await sdks("acp_discover", url=clinic) == [["echo", "spell", "ask", "linger"], "Waits for an answer."]


async def test_each_part_is_judged_by_itself(sdks, reach):
    clinic, vendor = await reach("acp")
    cited = {"content": f"is {SSN}", "metadata": {"kind": "citation", "title": f"of {SSN}"}}
    record = {"content_type": "application/json", "content": json.dumps({"n": SSN})}
    refusal = await sdks("acp_run", url=vendor, agent="echo", parts=[cited, FILE], mode="sync")
    assert refusal["code"] == "invalid_input" and "reader.not-allowed (part 1)" in refusal["message"]
    assert await sdks("seen") == []
    run = await sdks("acp_run", url=clinic, agent="echo", parts=[cited, record, FILE], mode="sync")
    text, data, scan = await sdks("seen")
    assert (text["content"], text["metadata"]["title"]) == ("is [REDACTED]", "of [REDACTED]")
    assert json.loads(data["content"]) == {"n": "[REDACTED]"}
    assert scan["content"] == run["output"][0]["parts"][-1]["content"] == FILE["content"]


async def test_a_denied_part_is_withheld_with_all_that_describes_it(net, sdks, reach):
    edit_policy(net, "denied-parts: refuse", "denied-parts: withhold")
    _, vendor = await reach("acp")
    parts = [{**FILE, "name": "left-lung.dcm"}, BILL, {"content": "hello"}]
    await sdks("acp_run", url=vendor, agent="echo", parts=parts, mode="sync")
    seen = await sdks("seen")
    assert [part["content"] for part in seen] == [*["[withheld by partseal: reader.not-allowed]"] * 2, "hello"]
    assert "name" not in seen[0]


@pytest.mark.parametrize("pieces", ["parts", "messages"])
async def test_a_number_in_pieces_is_redacted_in_every_mode(sdks, reach, pieces):
    _, vendor = await reach("acp")
    asked = {"url": vendor, "agent": "spell", "parts": [{"content": pieces}]}
    texts = [said((await sdks("acp_run", **asked, mode="sync"))["output"])]
    for mode in ("stream", "async"):
        events = await sdks("acp_run", **asked, mode=mode)
        texts.append("".join(each["part"]["content"] for each in events if each["type"] == "message.part"))
        texts.append(said(each["message"] for each in events if each["type"] == "message.completed"))
        texts.append(said(events[-1]["run"]["output"]))
        begun = said(each["message"] for each in events if each["type"] == "message.created")
        assert begun == ("" if pieces == "parts" else texts[0])
    assert {*texts} == {"The number is [REDACTED]."}


@pytest.mark.parametrize("stream", [False, True])
async def test_a_run_is_resumed(sdks, reach, stream):
    clinic, _ = await reach("acp")
    answers = await sdks("acp_resume", url=clinic, text=f"it is {SSN}", stream=stream)
    assert answers == ["Is it [REDACTED]?", "Thanks for: it is [REDACTED]"]
    assert await sdks("seen") == ["it is [REDACTED]"]


async def test_a_run_is_cancelled(sdks, reach):
    clinic, _ = await reach("acp")
    assert await sdks("acp_cancel", url=clinic) == "cancelled"


async def test_a_session_goes_on_and_its_history_is_read_through_the_edge(sdks, reach):
    clinic, _ = await reach("acp")
    session = await sdks("acp_session", url=clinic)
    assert session["said"] == ["After 0 messages: one", "After 2 messages: two", "After 4 messages: three"]
    assert session["history"] == ["one", session["said"][0], "two", session["said"][1]]
    assert all(url.startswith(f"{clinic}/resources/") for url in session["urls"])


async def test_runs_and_sessions_answer_only_to_their_owner(net, reach):
    await reach("acp")
    owner, other = net.plain("agent", "clinic"), net.plain("peer", "clinic")
    run = (await owner.post("/runs", json=run_of())).json()
    waiting = (await owner.post("/runs", json=run_of(agent="ask"))).json()["run_id"]
    session = run["session_id"]
    resource = (await owner.get(f"/sessions/{session}")).json()["history"][0]
    resume = {"await_resume": {"type": "message", "message": run_of()["input"][0]}, "mode": "sync"}
    calls = [
        *(("GET", f"/runs/{run['run_id']}{rest}", None) for rest in ("", "/events")),
        ("GET", f"/sessions/{session}", None),
        ("GET", resource, None),
        *(("POST", "/runs", run_of(session_id=each)) for each in (session, session.upper(), uuid.UUID(session).hex)),
        ("POST", "/runs", run_of(session={"id": session, "history": [resource]})),
        ("POST", f"/runs/{waiting}", resume),
    ]
    for method, path, body in calls:
        refused = await other.request(method, path, json=body)
        assert (refused.status_code, refused.json()["code"]) == (404, "not_found")
        assert (await owner.request(method, path, json=body)).status_code == 200
    assert (await other.post(f"/runs/{waiting}/cancel")).status_code == 404
    own = (await other.post("/runs", json=run_of())).json()["session_id"]
    assert (await other.get(resource.replace(session, own))).status_code == 404
    assert (await other.post("/runs", json=run_of(session={"id": own, "history": [resource]}))).status_code == 400


async def test_what_a_session_was_sent_follows_into_all_that_is_read_from_it(net, sdks):
    await net.gateway("clinic", upstream=sdks.url("acp"), upstream_dialect="acp")
    owner = net.plain("agent", "clinic")
    clean = (await owner.post("/runs", json=run_of())).json()
    first = (await owner.post("/runs", json=run_of(BILL))).json()

    async def labels(method, path, body=None):
        before = len(await net.entries("clinic"))
        answer = (await owner.request(method, path, json=body)).raise_for_status()
        replies = [each for each in (await net.entries("clinic"))[before:] if each["recipient"] == "agent"]
        return answer.json(), "bill" in json.dumps(replies)

    later, follows = await labels("POST", "/runs", run_of(session_id=first["session_id"]))
    assert follows and (await labels("GET", f"/runs/{later['run_id']}"))[1]
    history = (await owner.get(f"/sessions/{first['session_id']}")).json()["history"]
    assert (await labels("GET", history[-1]))[1]
    assert not (await labels("GET", f"/runs/{clean['run_id']}"))[1]


async def test_an_agent_at_work_on_an_async_run_cannot_tell_a_vendor(net, sdks):
    vendor = {"url": await net.serve("vendor", Server()), "dialect": "http", "routes": ["POST /send"]}
    edge = await start_edge(net, {"vendor": vendor}, upstream=sdks.url("acp"), upstream_dialect="acp")
    caller = net.plain("peer", "agent")
    run = (await caller.post("/runs", json=run_of(BILL, agent="linger", mode="async"))).json()["run_id"]
    assert (await caller.get(f"/runs/{run}")).json()["status"] in ("created", "in-progress")
    assert (await edge.post("/to/vendor/send", json={"in": "its own words"})).status_code == 403
    await caller.post(f"/runs/{run}/cancel")
    while (await caller.get(f"/runs/{run}")).json()["status"] != "cancelled":
        pass
    while (await edge.post("/to/vendor/send", json={"in": "its own words"})).status_code != 200:
        pass


async def test_a_refusal_ends_a_stream_with_an_error_event(net, sdks, reach):
    edit_policy(net, "action: redact", "action: block")
    _, vendor = await reach("acp")
    refusal = await sdks("acp_run", url=vendor, agent="spell", parts=[{"content": "parts"}], mode="stream")
    assert "content.blocked" in refusal["message"]
