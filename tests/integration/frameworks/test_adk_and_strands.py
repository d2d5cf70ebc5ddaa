"""Stock ADK and Strands agents call each other through their own edges and a routing node."""

import json
import random
import re
import uuid

import pytest
from PIL import Image

from tests.integration.frameworks.conftest import holds, running
from tests.support.media import encoded
from tests.support.network import SCAN, edit_policy, events_of, raw, scan, text
from tests.support.programs import free_port

PICTURE = encoded(Image.frombytes("L", (64, 64), random.Random(0).randbytes(64 * 64)))
QUESTION, ANSWER = "Is the left wrist broken?", "The scaphoid is fractured."
SSN = ["Her SSN is ", "536-", "90-", "4399", " on file."]
FINDING = "Carcinoma of the left lung, SSN 536-90-4399."
# A text with an SSN in it is a chart, which intake may not read. Nothing is redacted.
CHARTS = """modalities:
  chart:
    match: {media: text/*, detects: us-ssn}
    compliance: hipaa
    readers: role:clinician
"""
CLINICIANS_READ_SCANS = "readers: org:mercy AND role:radiologist", "readers: role:clinician"


@pytest.fixture(params=["adk", "strands"])
def caller(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["adk", "strands"])
def agent(request):
    return request.getfixturevalue(request.param)


def said(answer):
    assert answer["error"] is None
    return "".join(part["text"] for part in answer["parts"]).strip()


def sending(*parts):
    message = {"kind": "message", "messageId": str(uuid.uuid4()), "role": "user", "parts": [*parts]}
    return {"message": message | {"metadata": {"purpose_of_use": "treatment"}}}


def question():
    return sending({"kind": "text", "text": QUESTION})


def text_of(*holders):
    return "".join(part["text"] for holder in holders for part in holder["parts"])


def spoken(task):
    return text_of(*(message for message in task["history"] if message["role"] == "agent"))


def with_charts(net, charts=CHARTS):
    edit_policy(net, "      detectors: us-ssn\n")
    edit_policy(net, "modalities:\n", charts)


@pytest.mark.parametrize("streams", [False, True])
async def test_text_and_a_file_arrive_filtered_and_the_routing_node_sees_neither(hospital, caller, agent, streams):
    served = await hospital.serve(agent, "radiologist", says=[text(f"{ANSWER} SSN 536-90-4399.")])
    picture = raw(PICTURE, "image/png")
    answer = await hospital.ask(caller, "radiologist", text(f"{QUESTION} SSN 536-90-4399."), picture, streams=streams)
    assert said(answer) == f"{ANSWER} SSN [REDACTED]."
    assert await served.prompts() == [text(f"{QUESTION} SSN [REDACTED]."), picture]
    assert "536-90" not in json.dumps(answer)
    assert hospital.overheard(QUESTION, ANSWER, "536-90", PICTURE[1000:1060]) == []


async def test_a_conversation_goes_on_in_one_context(hospital, adk, agent):
    served = await hospital.serve(agent, "radiologist", says=[text(ANSWER)])
    answer = await hospital.ask(adk, "radiologist", text("And the right?"), after=[text(QUESTION)])
    assert said(answer) == ANSWER and (await served.prompts())[-1] == text("And the right?")
    assert len(answer["events"]) == 2 and len({task["contextId"] for task in answer["events"]}) == 1


async def test_the_wiretap_sees_both_directions_of_what_the_policy_leaves_public(net, hospital, adk, strands):
    edit_policy(net, "    confidentiality: low\n    filter:", "    filter:")
    await hospital.serve(strands, "radiologist", says=[text(ANSWER)])
    assert said(await hospital.ask(adk, "radiologist", text(QUESTION))) == ANSWER
    assert hospital.overheard(QUESTION, ANSWER) == [QUESTION, ANSWER]


async def test_one_agent_calls_the_next(hospital, caller, agent):
    served = await hospital.serve(caller, "radiologist", says=[text(ANSWER)])
    await hospital.serve(agent, "physician", consults="radiologist")
    assert said(await hospital.ask(caller, "physician", text(QUESTION))) == ANSWER
    assert text(QUESTION) in await served.prompts()
    assert hospital.overheard(QUESTION, ANSWER) == []


@pytest.mark.parametrize("streams", [False, True])
async def test_a_refused_reply_says_that_the_agent_ran(net, hospital, caller, agent, streams):
    with_charts(net, CHARTS.replace("compliance: hipaa", "confidentiality: high"))
    served = await hospital.serve(agent, "radiologist", says=[text(FINDING)])
    answer = await hospital.ask(caller, "radiologist", text(QUESTION), streams=streams)
    assert "reader.not-allowed" in answer["error"] and "the agent did run" in answer["error"]
    assert await served.prompts() == [text(QUESTION)]
    assert "Carcinoma" not in json.dumps(answer) and hospital.overheard("Carcinoma") == []


async def test_a_refused_request_does_not(net, hospital, caller, agent):
    edit_policy(net, "modalities:\n", "modalities:\n  bills: {match: {media: image/png}, readers: 'role:billing'}\n")
    served = await hospital.serve(agent, "radiologist", says=[text(ANSWER)])
    answer = await hospital.ask(caller, "radiologist", raw(PICTURE, "image/png"))
    assert "403" in answer["error"] and "did run" not in answer["error"]
    assert await served.prompts() == []


@pytest.mark.parametrize("method", ["message/send", "message/stream"])
@pytest.mark.parametrize("denied", ["refuse", "withhold"])
async def test_the_reply_that_adk_copies_into_metadata_reaches_no_refused_caller(net, hospital, adk, denied, method):
    with_charts(net)
    edit_policy(net, add=f"\ndenied-parts: {denied}\n")
    await hospital.serve(adk, "radiologist", says=[text(FINDING)])
    await hospital.serve(adk, "physician", consults="radiologist", purpose="treatment")
    response = await hospital.rpc("physician", method, question())
    assert "reader.not-allowed" in response.text
    assert "Carcinoma" not in response.text and "536-90" not in response.text
    assert hospital.overheard("Carcinoma", "536-90") == []


async def test_the_reply_that_adk_copies_into_metadata_reaches_a_reader_sealed(net, hospital, adk):
    with_charts(net, CHARTS.replace("role:clinician", "org:mercy"))
    await hospital.serve(adk, "radiologist", says=[text(FINDING)])
    await hospital.serve(adk, "physician", consults="radiologist", purpose="treatment")
    task = (await hospital.rpc("physician", "message/send", question())).json()["result"]
    assert text_of(*task["artifacts"]) == FINDING
    assert FINDING in json.dumps(task["metadata"]["adk_custom_metadata"])
    assert hospital.overheard("Carcinoma", "536-90") == []


@pytest.mark.parametrize("streams", [False, True])
async def test_adk_forwards_a_file_both_ways(net, hospital, adk, streams):
    # The scan that the physician sends on is its own part, so intake is not its origin and must be a reader.
    edit_policy(net, CLINICIANS_READ_SCANS[0], "readers: role:clinician OR id:intake")
    picture = raw(PICTURE, "image/png")
    served = await hospital.serve(adk, "radiologist", says=[text(ANSWER), picture])
    await hospital.serve(adk, "physician", consults="radiologist", purpose="treatment")
    answer = await hospital.ask(adk, "physician", text(QUESTION), scan(), purpose="treatment", streams=streams)
    assert (answer["error"], answer["parts"]) == (None, [text(ANSWER), picture])
    assert scan() in await served.prompts()
    assert hospital.overheard(QUESTION, ANSWER, SCAN[20000:20060], PICTURE[1000:1060]) == []


@pytest.mark.parametrize("method", ["message/send", "message/stream"])
async def test_a_scan_that_adk_copies_into_metadata_is_withheld_with_the_part(net, hospital, adk, method):
    edit_policy(net, *CLINICIANS_READ_SCANS, add="\ndenied-parts: withhold\n")
    await hospital.serve(adk, "radiologist", says=[text(ANSWER), scan()])
    await hospital.serve(adk, "physician", consults="radiologist", purpose="treatment")
    response = await hospital.rpc("physician", method, question())
    assert '"completed"' in response.text and "[withheld by partseal: reader.not-allowed]" in response.text
    assert not holds(response.content, SCAN[20000:20060]) and hospital.overheard(SCAN[20000:20060]) == []


@pytest.mark.parametrize("denied", ["refuse", "withhold"])
@pytest.mark.parametrize("as_artifact", [False, True])
async def test_no_digit_of_an_ssn_in_strands_tokens_reaches_a_non_reader(net, hospital, strands, as_artifact, denied):
    with_charts(net)
    edit_policy(net, add=f"\ndenied-parts: {denied}\n")
    await hospital.serve(strands, "radiologist", says=[*map(text, SSN)], as_artifact=as_artifact)
    live = await hospital.rpc("radiologist", "message/stream", question())
    fetched = await hospital.rpc("radiologist", "tasks/get", {"id": events_of(live)[0]["result"]["id"]})
    whole = await hospital.rpc("radiologist", "message/send", question())
    assert "Her SSN is" in live.text
    for response in (live, fetched, whole):
        assert "reader.not-allowed" in response.text
        texts = re.findall(r'"text":"([^"]*)"', response.text)
        assert not re.search(r"\d", "".join(texts))


@pytest.mark.parametrize("as_artifact", [False, True])
async def test_an_ssn_in_strands_tokens_is_redacted_live_and_when_fetched(hospital, strands, as_artifact):
    await hospital.serve(strands, "radiologist", says=[*map(text, SSN)], as_artifact=as_artifact)
    answer = await hospital.ask(strands, "radiologist", text(QUESTION))
    first, *updates = answer["events"]
    tokens = [each.get("artifact") if as_artifact else each.get("status", {}).get("message") for each in updates]
    fetched = (await hospital.rpc("radiologist", "tasks/get", {"id": first["id"]})).json()["result"]
    whole = (await hospital.rpc("radiologist", "message/send", question())).json()["result"]
    views = [said(answer), text_of(*filter(None, tokens))]
    for task in (fetched, whole):
        views += [text_of(*task["artifacts"]).strip(), *([] if as_artifact else [spoken(task)])]
    assert {*views} == {"Her SSN is [REDACTED] on file."}
    assert hospital.overheard("Her SSN", "on file") == []


async def test_a_long_strands_answer_crosses_a_routing_node_live_and_when_fetched(hospital, strands):
    tokens = [f"finding{number} " for number in range(2000)]
    await hospital.serve(strands, "radiologist", says=[*map(text, tokens)])
    answer = await hospital.ask(strands, "radiologist", text(QUESTION))
    assert said(answer) == "".join(tokens).strip()
    task = (await hospital.rpc("radiologist", "tasks/get", {"id": answer["events"][0]["id"]})).json()["result"]
    assert len(task["history"]) > len(tokens) and spoken(task) == "".join(tokens)
    assert hospital.overheard("finding") == []


@pytest.mark.parametrize("module", ["adk_agents", "strands_agents"])
async def test_the_middleware_and_the_transport_work_inside_the_frameworks(net, strands, module):
    port, home = free_port(), str(net.home)
    peers = {"radiologist": f"https://127.0.0.1:{port}"}
    peer = {"url": "partseal://radiologist", "home": home, "name": "intake", "peers": peers}
    with running("guarded", module, home, port, f"{ANSWER} SSN 536-90-4399.", port=port):
        answer = await strands.call("POST", "/ask", {"peer": peer, "parts": [text(QUESTION)]})
    assert said(answer) == f"{ANSWER} SSN [REDACTED]."
