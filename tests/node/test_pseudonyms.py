"""Stand-ins through real edges: for models, tools and other agents."""

import asyncio
import json
import shutil
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import anthropic
import openai
import pytest
from google import genai

from partseal.content.matching import STAND_IN
from partseal.keys.authority.founding import create_home
from partseal.node import contexts, pseudonyms
from tests.support.network import (
    VERSION,
    Agent,
    Network,
    answer_of,
    content_of,
    edit_policy,
    events_of,
    message,
    raw,
    rpc,
    task_of,
    text,
)
from tests.support.openai_mock import OpenAIMock, Turn
from tests.support.outbound import KEY, Server, service, start_edge, token_of
from tests.support.vendors import Claude, Gemini

POLICY = r"""
principals:
  agent: {org: mercy}
  peer: {org: mercy}
  other: {org: mercy}
  api: {org: mercy}
  vendor: {}
modalities:
  text:
    match: {media: [text/*, application/json]}
    filter:
      detectors: [us-ssn, email]
      words: [Ada Lovelace]
      patterns: ['Dr\. \w+', 'alias "\w+"']
      action: pseudonymise
  note:
    match: {media: text/*, category: note}
    readers: org:mercy
"""
SSN, OTHER_SSN = "536-90-4399", "219-09-9999"
NOTE = f"Ada Lovelace (ada@example.org), SSN {SSN}, has a cough."
JSON, MCP = {"content-type": "application/json"}, {"accept": "application/json, text/event-stream"}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pseudonyms")
    (folder / "policy.yaml").write_text(POLICY)
    create_home(folder / "home", folder / "policy.yaml")
    return folder / "home"


@pytest.fixture
async def net(home, tmp_path):
    network = Network(shutil.copytree(home, tmp_path / "home"))
    (network.home / "real.key").write_text(KEY)
    yield network
    await network.close()


def holds_no_value(sent):
    return not any(value in str(sent) for value in (SSN, "Lovelace", "ada@"))


def user(content):
    return {"role": "user", "content": content}


class Model(OpenAIMock):
    """It repeats the last message, a character at a time."""

    def __init__(self, net):
        super().__init__()
        self.net, self.script = net, lambda _: Turn(tuple(self.heard))

    @property
    def heard(self):
        return self.body.get("input") or self.body["messages"][-1]["content"]

    async def start(self, **settings):
        if not hasattr(self, "services"):
            self.services = {"vendor": await service(self.net, "vendor", self, "openai")}
        self.edge = await start_edge(self.net, self.services, **settings)
        options = {"api_key": token_of(self.net), "max_retries": 0, "http_client": self.edge}
        self.client = openai.AsyncOpenAI(base_url=f"{self.edge.base_url}/to/vendor", **options)
        return self

    async def ask(self, *messages, stream=False, **more):
        messages = [user(each) if isinstance(each, str) else each for each in messages]
        reply = await self.client.chat.completions.create(model="m", messages=messages, stream=stream, **more)
        if stream:
            return "".join([chunk.choices[0].delta.content or "" async for chunk in reply])
        return reply.choices[0].message.content


@pytest.fixture
async def model(net):
    return await Model(net).start()


@pytest.mark.parametrize("stream", [False, True])
async def test_a_model_gets_stand_ins_and_the_agent_gets_the_values_back(net, model, stream):
    assert await model.ask(NOTE, stream=stream) == NOTE
    assert STAND_IN.sub(lambda found: found[0][:-11], model.heard) == "TERM (EMAIL), SSN SSN, has a cough."
    asked, *answered = await net.entries("agent")
    restored = [entry["detail"] for entry in await net.entries("agent", "restore")]
    assert asked["parts"][0]["redactions"] == sum(each["values"] for each in restored) == 3
    assert {each["of"] for each in restored} <= {each["id"] for each in answered}
    (session,) = await net.node("agent").store.fields(contexts.key_of("agent", contexts.OWN_SESSION))
    assert asked["context"] == session[b"i1"].decode()
    stored = b"".join(path.read_bytes() for path in (net.home / "principals").rglob("*") if path.is_file())
    assert b"pseudonyms 1" in stored and not any(each in stored for each in (SSN.encode(), b"ada@example"))


async def test_a_stream_of_responses_is_restored_in_its_deltas_and_in_its_whole_texts(model):
    async with model.client.responses.stream(model="m", input=NOTE) as stream:
        deltas = [event.delta async for event in stream if event.type == "response.output_text.delta"]
        assert "".join(deltas) == (await stream.get_final_response()).output_text == NOTE
    assert holds_no_value(model.body)


async def test_what_the_model_wrote_itself_is_filtered_and_a_right_guess_tells_it_nothing(model):
    await model.ask(SSN)
    stand_in = model.heard
    model.say(f"{stand_in} {SSN} {OTHER_SSN} SSN_bcdfghjklm")
    restored, guessed, invented, made_up = (await model.ask(SSN)).split()
    assert (restored, made_up) == (SSN, "SSN_bcdfghjklm")
    assert STAND_IN.fullmatch(guessed) and STAND_IN.fullmatch(invented) and len({guessed, invented, stand_in}) == 3


@pytest.mark.parametrize("stream", [False, True])
async def test_history_becomes_the_same_stand_ins_where_no_detector_would_know_the_values(model, stream):
    note = {"role": "system", "content": "SSN 536904399, seen by Dr. Wu"}
    await model.ask(note)
    number, doctor = STAND_IN.findall(model.heard)
    model.say(*f"1{number}2 and x{doctor}y")
    said = await model.ask(note, "?", stream=stream)
    assert said == "15369043992 and x Dr. Wu y"
    # Without the note, only the edge's own table can know them.
    await model.ask({"role": "assistant", "content": said}, "?")
    assert model.body["messages"][0]["content"] == f"1{number}2 and x {doctor} y"


async def test_a_restored_value_is_replaced_in_a_part_that_has_no_filter(net):
    edit_policy(net, "[text/*, application/json]}", "text/*}", add="  data: {match: {media: application/json}}\n")
    model = await Model(net).start()
    await model.ask(SSN)
    arguments = json.dumps({"ssn": model.heard}, separators=(",", ":"))
    model.call("find", *arguments)
    async with model.client.chat.completions.stream(model="m", messages=[user(SSN)]) as stream:
        (call,) = (await stream.get_final_completion()).choices[0].message.tool_calls
    assert json.loads(call.function.arguments) == {"ssn": SSN}
    again = {"id": call.id, "type": "function", "function": {"name": "find", "arguments": call.function.arguments}}
    await model.ask({"role": "assistant", "tool_calls": [again]}, "?")
    assert model.body["messages"][0]["tool_calls"][0]["function"]["arguments"] == arguments


@pytest.mark.parametrize("stream", [False, True])
async def test_an_answer_in_json_stays_valid(model, stream):
    await model.ask('alias "Bob"')
    model.say(*(written := json.dumps({"who": model.heard})))
    said = await model.ask("?", stream=stream)
    assert json.loads(said) == {"who": 'alias "Bob"'}
    await model.ask(said)
    assert model.heard == written


async def test_stand_ins_outlive_a_restart_but_not_their_context(net, model):
    await asyncio.gather(*(model.ask(SSN) for _ in range(4)))
    (first,) = {each.body["messages"][0]["content"] for each in model.requests}
    await net.stop("agent")
    await model.start()
    model.say(first)
    assert await model.ask("who?") == SSN == await model.ask(SSN) and model.heard == first
    await net.node("agent").store.delete(contexts.key_of("agent", contexts.OWN_SESSION))
    model.say(first)
    assert await model.ask(SSN) == first != model.heard


async def test_a_table_of_the_first_version_still_opens():
    sample = json.loads((Path(__file__).parents[1] / "samples" / "v2" / "pseudonyms.json").read_text())

    async def fields(key):
        return [{tag.encode(): bytes.fromhex(record) for tag, record in sample["maps"][key.hex()].items()}]

    table = table_with(bytes.fromhex(sample["digest_key"]), SimpleNamespace(fields=fields))
    await table.of_context(SimpleNamespace(tables=one_table))
    assert [*table.pseudonyms.originals.items()] == [(table._tag(SSN), ("SSN", SSN, ()))]


async def one_table():
    return ["t"], ["t"]


def table_with(key, store):
    call = Mock(
        **{"node.store": store, "node.config.limits.task_life": 1e10, "snapshot.sealer.keyring.digest_key": key}
    )
    call.leg.sender.name = "agent"
    return pseudonyms.Table(call, frozenset({"SSN"}), "t")


async def test_a_table_drops_what_was_used_longest_ago_and_what_has_expired(net, model, monkeypatch):
    monkeypatch.setattr(pseudonyms, "MAX_VALUES", 2)
    clock, stand_ins = [time.time()], []
    monkeypatch.setattr(pseudonyms, "time", type("Clock", (), {"time": lambda: clock[0]}))
    for name in "abac":
        clock[0] += 100
        await model.ask(f"{name}@example.org")
        stand_ins.append(model.heard)
    assert await model.ask(" ".join(stand_ins[1:])) == f"{stand_ins[1]} a@example.org c@example.org"
    clock[0] += net.node("agent").config.limits.task_life + 1
    assert await model.ask(stand_ins[0]) == stand_ins[0]


async def test_claude_keeps_its_signed_thinking_and_gets_the_same_history_back(net):
    mock = Claude(KEY)
    edge = await start_edge(net, {"vendor": await service(net, "vendor", mock, "anthropic")})
    async with anthropic.AsyncAnthropic(base_url=f"{edge.base_url}/to/vendor", api_key=token_of(net)) as client:
        await client.messages.create(model="m", max_tokens=9, messages=[user(NOTE)])
        heard = mock.body["messages"][0]["content"]
        mock.answer = written = [
            {"type": "thinking", "thinking": heard, "signature": "c2ln"},
            {"type": "text", "text": heard},
            {"type": "tool_use", "id": "t1", "name": "save", "input": {"note": heard}},
        ]
        async with client.messages.stream(model="m", max_tokens=9, messages=[user(NOTE)]) as stream:
            thinking, said, call = blocks = (await stream.get_final_message()).content
        assert (thinking.thinking, said.text, call.input) == (heard, NOTE, {"note": NOTE})
        result = user([{"type": "tool_result", "tool_use_id": "t1", "content": "saved"}])
        history = [user(NOTE), {"role": "assistant", "content": [each.to_dict(exclude_none=True) for each in blocks]}]
        await client.messages.create(model="m", max_tokens=9, messages=[*history, result])
    assert mock.body["messages"][:2] == [user(heard), {"role": "assistant", "content": written}]


async def test_only_the_model_that_signed_a_block_gets_it_back_with_a_match_in_it(net):
    filter_only_what_the_agent_writes(net)
    mocks = {"vendor": Claude(KEY), "api": Claude(KEY)}
    edge = await start_edge(net, {name: await service(net, name, mock, "anthropic") for name, mock in mocks.items()})
    mocks["vendor"].answer = [block := {"type": "thinking", "thinking": "As Dr. Who would", "signature": "c2ln"}]

    async def send(name, *blocks):
        messages = [user("?"), *[{"role": "assistant", "content": [*blocks]}, user("?")] * len(blocks)]
        body = {"model": "m", "max_tokens": 9, "messages": messages}
        return await edge.post(f"/to/{name}/v1/messages", json=body, headers={"anthropic-version": "2023-06-01"})

    assert (await send("vendor")).json()["content"] == [block]
    for _ in range(2):
        assert (await send("vendor", block)).is_success and mocks["vendor"].body["messages"][1]["content"] == [block]
    assert "content.blocked" in (await send("api", block)).text
    assert "content.blocked" in (await send("vendor", block | {"thinking": SSN})).text


async def test_gemini_streams_a_text_and_a_call(net):
    mock = Gemini(KEY)
    edge = await start_edge(net, {"vendor": await service(net, "vendor", mock, "gemini")})
    async with genai.Client(api_key=token_of(net), http_options={"base_url": f"{edge.base_url}/to/vendor"}).aio as aio:
        await aio.models.generate_content(model="m", contents=NOTE)
        heard = mock.body["contents"][0]["parts"][0]["text"]
        mock.answer = [{"text": heard}, {"functionCall": {"name": "save", "args": {"note": heard}}}]
        mock.events = [
            {"candidates": [{"content": {"role": "model", "parts": [part]}}]}
            for part in (*({"text": each} for each in heard), mock.answer[1])
        ]
        parts = [each.parts[0] async for each in await aio.models.generate_content_stream(model="m", contents=NOTE)]
    assert "".join(part.text or "" for part in parts) == NOTE and parts[-1].function_call.args == {"note": NOTE}
    assert holds_no_value(mock.bodies)


@pytest.mark.parametrize("dialect", ["mcp", "http"])
async def test_a_tool_gets_stand_ins_and_its_result_is_restored(net, dialect):
    server, arguments = Server(), {"note": NOTE, "ssn": 536904399, "ada@example.org": 1}

    async def repeat():
        sent = json.loads(server.calls[-1].body)
        result = {"jsonrpc": "2.0", "id": 1, "result": {"content": [], "structuredContent": sent.get("params")}}
        return 200, JSON, json.dumps(result if dialect == "mcp" else sent).encode()

    server.reply = repeat
    edge = await start_edge(net, {"api": await service(net, "api", server, dialect)})
    if dialect == "mcp":
        reply = await edge.post("/to/api", json=rpc("tools/call", {"name": "t", "arguments": arguments}), headers=MCP)
        got = reply.json()["result"]["structuredContent"]["arguments"]
    else:
        got = (await edge.post("/to/api/send", json=arguments)).json()
    assert got == arguments | {"ssn": "536904399"}
    assert holds_no_value(server.calls[-1].body) and b"536904399" not in server.calls[-1].body


async def test_a_stand_in_in_a_request_is_never_restored(net):
    server, model = Server(), Model(net)
    model.services = {
        "vendor": await service(net, "vendor", model, "openai"),
        "api": await service(net, "api", server),
    }
    await (await model.start()).ask(SSN)
    await model.edge.post("/to/api/send", json=[model.heard, SSN])
    assert json.loads(server.calls[-1].body) == [model.heard] * 2


def parrot():
    agent = Agent()
    agent.answer = lambda sent: [{**part, "filename": "copy"} for part in sent["parts"]]
    return agent


@pytest.fixture(params=["plain", "sealed"])
async def peers(net, request):
    agent = await net.edge("agent", parrot())
    plain = request.param == "plain"
    return agent, *(net.plain(name, "agent") if plain else net.sealing(name, "agent") for name in ("peer", "other"))


async def test_an_agent_gets_stand_ins_and_only_their_writer_gets_the_values(peers):
    agent, peer, other = peers
    parts = [text(NOTE), {"data": {"to": SSN}}, raw(NOTE.encode(), "text/plain")]
    task = task_of(await peer.post("/", json=message(*parts)))
    assert holds_no_value(agent.parts) and holds_no_value(content_of(agent.parts[2]))
    fetched = task_of(await peer.post("/", json=rpc("GetTask", {"id": task["id"]})))
    for shown in (task, fetched):
        said, data, file = shown["artifacts"][0]["parts"]
        assert (said["text"], data["data"], content_of(file).decode()) == (NOTE, {"to": SSN}, NOTE)
        assert shown["history"][0]["parts"][0]["text"] == NOTE
    heard = agent.parts[0]["text"]
    assert answer_of(await other.post("/", json=message(text(heard))))[0]["text"] == heard
    await other.post("/", json=message(text(NOTE)))
    assert not {*STAND_IN.findall(heard)} & {*STAND_IN.findall(agent.parts[0]["text"])}


async def test_an_artifact_is_restored_across_its_chunks(peers):
    agent, peer, _ = peers
    context = task_of(await peer.post("/", json=message(text(NOTE))))["contextId"]
    agent.chunks = [[text(each)] for each in agent.parts[0]["text"]]
    events = events_of(await peer.post("/", json=message(text("?"), method="SendStreamingMessage", contextId=context)))
    updates = [each["result"]["artifactUpdate"] for each in events if "artifactUpdate" in each["result"]]
    assert "".join(part["text"] for each in updates for part in each["artifact"]["parts"]) == NOTE
    fetched = await peer.post("/", json=rpc("GetTask", {"id": updates[0]["taskId"]}))
    assert "".join(part["text"] for part in answer_of(fetched)) == NOTE


async def test_a_plain_callers_stand_ins_hold_in_their_context_on_every_worker_and_in_no_other(net):
    agent = await net.edge("agent", parrot())
    await net.gateway("agent", at="second", upstream=net.url("agent-agent", "http"))
    first, second = net.plain("peer", "agent"), net.plain("peer", "second")
    context = task_of(await first.post("/", json=message(text(SSN))))["contextId"]
    stand_in = agent.parts[0]["text"]
    said = answer_of(await second.post("/", json=message(text(f"{stand_in} {SSN}"), contextId=context)))
    assert (said[0]["text"], agent.parts[0]["text"]) == (f"{SSN} {SSN}", f"{stand_in} {stand_in}")
    said = answer_of(await second.post("/", json=message(text(f"{stand_in} {SSN}"))))
    assert said[0]["text"] == f"{stand_in} {SSN}" and agent.parts[0]["text"].count(stand_in) == 1


def filter_only_what_the_agent_writes(net):
    edit_policy(net, "[text/*, application/json]}", '[text/*, application/json], from: "id:agent"}')
    edit_policy(net, add="  any: {match: {media: [text/*, application/json]}}\n")


async def serving(net, work, **settings):
    """Start an agent that answers with what `work(model, headers)` gives, and return a caller."""
    filter_only_what_the_agent_writes(net)
    agent, model = Agent(), Model(net)

    async def script(call):
        if "message" in call["params"]:
            said = await work(model, {"traceparent": agent.headers[-1]["traceparent"]})
            agent.chunks = [[text(each)] for each in said]
        return agent.usual(call)

    agent.script = script
    await model.start(upstream=await net.serve("agent-agent", agent), **settings)
    return agent, net.plain("peer", "agent")


async def test_each_piece_of_work_has_its_own_stand_ins_and_a_restored_value_does_not_go_on_to_the_caller(net):
    got = []

    async def work(model, headers):
        await model.ask("SSN 536904399", extra_headers=headers)
        got.append(model.heard[4:])
        model.say(" ".join(got))
        got.append(await model.ask("?", extra_headers=headers))
        return got.pop().replace("536904399", "value 536904399")

    _, peer = await serving(net, work)
    first, second = [
        "".join(each["text"] for each in answer_of(await peer.post("/", json=message(text("?"))))) for _ in "12"
    ]
    assert got[0] != got[1] and (first, second) == (f"value {got[0]}", f"{got[0]} value {got[1]}")


async def test_a_restored_value_is_replaced_in_a_stream_a_list_of_tasks_and_a_notification(net):
    async def work(model, _):
        return (await model.ask("SSN 536904399"))[4:]

    url = await net.serve("hook", hook := Server())
    agent, peer = await serving(net, work, webhook_hosts=[url.removeprefix("http://")])
    configuration = {"taskPushNotificationConfig": {"url": url}}
    streamed = await peer.post("/", json=message(text("?"), method="SendStreamingMessage", configuration=configuration))
    (stand_in,) = STAND_IN.findall(streamed.text)
    assert stand_in in (await peer.post("/", json=rpc("ListTasks", {}))).text
    given = agent.calls[0]["params"]["configuration"]["taskPushNotificationConfig"]
    await net.plain("agent").post(given["url"], json={"task": next(iter(agent.tasks.values()))})
    assert stand_in.encode() in hook.calls[0].body


async def test_a_restored_value_carries_the_label_of_the_part_that_it_came_from(net):
    await net.edge("peer", agent := Agent())
    model = Model(net)
    await model.start(peers=net.urls("peer"))
    await model.edge.post("/to/peer/", json=message(text(SSN, content_category="note")), headers=VERSION)
    # The peer's own answer derives from the note, so only what the agent wrote is left to follow.
    store, key = net.node("agent").store, contexts.key_of("agent", contexts.OWN_SESSION)
    await store.update([(key, field, None) for field in (await store.fields(key))[0] if field[:1] == b"t"], 60)
    assert await model.ask("hello") == "hello"
    assert await model.ask(agent.parts[0]["text"]) == SSN
    with pytest.raises(openai.PermissionDeniedError, match="note"):
        await model.ask("hello again")


async def test_a_gateway_in_front_of_a_model_keeps_each_callers_stand_ins_apart(net):
    mock = await net.edge("agent", Model(net), upstream_dialect="openai")

    async def ask(caller, content):
        reply = await net.plain(caller, "agent").post(
            "/chat/completions", json={"model": "m", "messages": [user(content)]}
        )
        return reply.json()["choices"][0]["message"]["content"]

    assert await ask("peer", NOTE) == NOTE and holds_no_value(heard := mock.heard)
    assert await ask("peer", NOTE) == NOTE and mock.heard == heard
    assert await ask("other", heard) == heard
