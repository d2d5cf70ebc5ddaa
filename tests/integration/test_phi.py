"""The phi detector in real nodes: it redacts or blocks what it should, and leaves the protocols' own words alone."""

import socket
import threading

import openai
import pytest

from partseal.content.phi import prose
from partseal.keys.authority.founding import create_home
from tests.support.network import Network, answer_of, events_of, message, refusal, text
from tests.support.openai_mock import OpenAIMock
from tests.support.phi import phi_model  # noqa: F401

POLICY = """
principals:
  intake: {clearance: high}
  agent: {clearance: high}
  model: {clearance: high}
modalities:
  text:
    match: {media: [text/*, application/json]}
    filter: {detectors: phi, action: ACTION}
"""
PIECES = ("Ask Dr. Oka", "for about Ma", "ry John", "son on Mar", "ch 3.")


@pytest.fixture
async def net(phi_model, tmp_path, request):  # noqa: F811
    (tmp_path / "policy.yaml").write_text(POLICY.replace("ACTION", request.param))
    create_home(tmp_path / "home", tmp_path / "policy.yaml")
    network = Network(tmp_path / "home")
    yield network
    await network.close()


@pytest.mark.parametrize("net", ["redact"], indirect=True)
async def test_parts_metadata_and_streams_are_redacted_off_the_event_loop(net, monkeypatch):
    threads, find = set(), prose.find_dates
    monkeypatch.setattr(prose, "find_dates", lambda *texts: threads.add(threading.current_thread()) or find(*texts))
    agent = await net.edge("agent")
    agent.chunks = [[text(each)] for each in PIECES]
    sent = message(text("Is Adaeze Okonkwo well?"), metadata={"note": "from Tupelo"}, method="SendStreamingMessage")
    events = [each["result"] for each in events_of(await net.plain("intake", "agent").post("/", json=sent))]
    parts = [part for each in events for part in each.get("artifactUpdate", {}).get("artifact", {}).get("parts", ())]
    assert "".join(part["text"] for part in parts) == "Ask [REDACTED] about [REDACTED] on [REDACTED]."
    assert (agent.parts[0]["text"], agent.messages[0]["metadata"]["note"]) == ("Is [REDACTED] well?", "from [REDACTED]")
    assert threads
    assert threading.current_thread() not in threads


@pytest.mark.parametrize("net", ["block"], indirect=True)
async def test_a_tasks_ids_and_timestamps_block_nothing(net):
    agent, client = await net.edge("agent"), net.plain("intake", "agent")
    task = {"id": "task-20250131-1234567", "contextId": "ctx-9876543"}
    task["status"] = {"state": "TASK_STATE_COMPLETED", "timestamp": "2025-01-31T10:00:00Z"}
    agent.script = lambda _: {"task": {**task, "artifacts": [{"artifactId": "art-7654321", "parts": [text("fine")]}]}}
    assert (
        answer_of(await client.post("/", json=message(text("hello"), messageId="1738317600123")))[0]["text"] == "fine"
    )
    assert refusal(await client.post("/", json=message(text("hello Mary Johnson")))) == (403, "content.blocked")
    assert refusal(await client.post("/", json=message(text("hello"), messageId="mrn-1234567"))) == (
        403,
        "content.blocked",
    )


@pytest.mark.parametrize("net", ["block"], indirect=True)
async def test_a_models_name_and_tool_calls_ids_block_nothing(net, tmp_path):
    (tmp_path / "key").write_text("key")
    service = {"url": await net.serve("model", mock := OpenAIMock("key")) + "/v1", "dialect": "openai"}
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    await net.gateway("agent", outbound_listen=address, services={"model": service | {"key-file": tmp_path / "key"}})
    token = (net.home / "principals" / "agent" / "agent.token").read_text().strip()
    client = await net.keep("agent", openai.AsyncOpenAI(base_url=f"http://{address}/to/model", api_key=token))
    call = {
        "id": "call-1234567",
        "type": "function",
        "function": {"name": "get_dose", "arguments": '{"drug": "Lasix"}'},
    }
    messages = [
        {"role": "user", "content": "What is the dose?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "40 mg"},
    ]
    mock.say("Give 40 mg.")
    reply = await client.chat.completions.create(model="ours-2024-08-06", messages=messages, seed=12345678)
    assert (reply.choices[0].message.content, mock.body["model"]) == ("Give 40 mg.", "ours-2024-08-06")
    assert mock.body["messages"][2]["tool_call_id"] == call["id"]
