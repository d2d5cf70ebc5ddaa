"""The official client, unchanged, through a real edge to a strict mock."""

import base64
import io
import json
import shutil
import socket
import wave
from types import SimpleNamespace

import openai
import pytest
from PIL import Image

from partseal.keys.authority.founding import create_home
from tests.support.network import SCAN, Network, edit_policy
from tests.support.openai_mock import OpenAIMock

POLICY = """
version: 1
denied-parts: refuse
principals:
  agent: {org: mercy, clearance: high, certified: hipaa}
  other: {org: mercy, clearance: high, certified: hipaa}
  baa: {org: mercy, clearance: high, certified: hipaa}
  cheap: {org: vendor, clearance: low}
modalities:
  text:
    match: {media: [text/*, application/json]}
    confidentiality: low
    filter: {action: redact, detectors: us-ssn, words: project nightingale}
  chart:
    match: {tool: get_chart}
    readers: org:mercy
  scan:
    match: {media: application/dicom}
    cache: no-cache
    readers: org:mercy
  photo:
    match: {media: image/png}
    readers: org:mercy
  voice:
    match: {media: audio/*}
    readers: org:mercy
"""
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
SSN, KEY = "536-90-4399", "sk-the-real-key"
PIECES = ("It is 53", "6-9", "0-43", "99, as", " filed.")
CLEAN = "It is [REDACTED], as filed."
SCAN_URL = "data:application/dicom;base64," + base64.b64encode(SCAN).decode()
CHAT_SCAN = {"type": "file", "file": {"file_data": SCAN_URL, "filename": "ct.dcm"}}
INPUT_SCAN = {"type": "input_file", "file_data": SCAN_URL, "filename": "ct.dcm"}
TOOL = {"name": "lookup", "description": f"Such as {SSN}", "parameters": {"type": "object"}}


def png():
    Image.new("RGB", (4, 4)).save(saved := io.BytesIO(), "PNG")
    return saved.getvalue()


def wav():
    with wave.open(saved := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(160))
    return saved.getvalue()


def user(*content):
    return {"role": "user", "content": content[0] if type(content[0]) is str else [*content]}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("openai")
    (folder / "policy.yaml").write_text(POLICY)
    create_home(folder / "home", folder / "policy.yaml")
    return folder / "home"


@pytest.fixture
async def net(home, tmp_path):
    network = Network(shutil.copytree(home, tmp_path / "home"))
    yield network
    await network.close()


@pytest.fixture
def start(net, tmp_path):
    """Start the agent's edge. `baa` and `cheap` are clients, each with its server as `mock`."""

    async def start(withhold=False, **more):
        if withhold:
            edit_policy(net, "denied-parts: refuse", "denied-parts: withhold")
        (tmp_path / "key").write_text(KEY)
        mocks = {name: OpenAIMock(KEY) for name in ("baa", "cheap")}
        services = {
            name: {"url": await net.serve(name, mock) + "/v1", "dialect": "openai", "key-file": tmp_path / "key"}
            | more.get(name, {})
            for name, mock in mocks.items()
        }
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        await net.gateway("agent", outbound_listen=address, services=services)
        token = (net.home / "principals" / "agent" / "agent.token").read_text().strip()
        edge = SimpleNamespace(url=f"http://{address}/to", token=token)
        for name, mock in mocks.items():
            client = await net.keep("agent", openai.AsyncOpenAI(base_url=f"{edge.url}/{name}", api_key=token))
            client.mock = mock
            setattr(edge, name, client)
        return edge

    return start


async def chat(client, *messages, stream=False, **more):
    """Return the reply's first choice, as the SDK puts it together."""
    if not stream:
        return (await client.chat.completions.create(model="m", messages=messages, **more)).choices[0]
    async with client.chat.completions.stream(model="m", messages=messages, **more) as events:
        return (await events.get_final_completion()).choices[0]


async def respond(client, *items, stream=False, **more):
    """Return the response, and all of its events."""
    if not stream:
        return await client.responses.create(model="m", input=[*items], **more), []
    async with client.responses.stream(model="m", input=[*items], **more) as events:
        seen = [event async for event in events]
        return await events.get_final_response(), seen


both_ways = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])


@both_ways
async def test_chat_redacts_an_ssn_in_both_directions(start, stream):
    cheap = (await start()).cheap
    cheap.mock.say(*PIECES)
    choice = await chat(cheap, {"role": "system", "content": "Be brief."}, user(f"Is it {SSN}?"), stream=stream)
    assert (choice.message.content, choice.finish_reason) == (CLEAN, "stop")
    assert [each["content"] for each in cheap.mock.body["messages"]] == ["Be brief.", "Is it [REDACTED]?"]
    assert cheap.mock.requests[0].headers["authorization"] == f"Bearer {KEY}"


@both_ways
async def test_responses_redacts_an_ssn_in_both_directions_and_in_every_repeat(start, stream):
    cheap = (await start()).cheap
    cheap.mock.say(*PIECES)
    response, events = await respond(cheap, user(f"Is it {SSN}?"), instructions=f"Not {SSN}", stream=stream)
    assert response.output_text == CLEAN
    assert (cheap.mock.body["input"], cheap.mock.body["instructions"]) == (
        [user("Is it [REDACTED]?")],
        "Not [REDACTED]",
    )
    assert "".join(each.delta for each in events if each.type == "response.output_text.delta") == CLEAN * stream
    assert "4399" not in repr(events)


@both_ways
async def test_legacy_completions_are_filtered(start, stream):
    cheap = (await start()).cheap
    cheap.mock.say(*PIECES)
    reply = await cheap.completions.create(model="m", prompt=[f"Is it {SSN}?"], stream=stream)
    assert "".join(each.choices[0].text for each in ([each async for each in reply] if stream else [reply])) == CLEAN
    assert cheap.mock.body["prompt"] == ["Is it [REDACTED]?"]


async def test_an_ssn_that_lies_across_two_blocks_is_redacted(start):
    cheap = (await start()).cheap
    await chat(cheap, user(*({"type": "text", "text": piece} for piece in PIECES)))
    assert "".join(each["text"] for each in cheap.mock.body["messages"][0]["content"]) == CLEAN


@both_ways
async def test_a_chat_tool_calls_arguments_are_judged_whole_and_stay_valid(start, stream):
    cheap = (await start()).cheap
    cheap.mock.call("lookup", '{"ssn": "53', "\\u0036-90-", '4399", "n": 1}')
    tools = [{"type": "function", "function": TOOL | {"strict": True}}]
    (call,) = (await chat(cheap, user("Go"), tools=tools, stream=stream)).message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("lookup", {"ssn": "[REDACTED]", "n": 1})
    assert cheap.mock.body["tools"][0]["function"]["description"] == "Such as [REDACTED]"


@both_ways
async def test_a_responses_tool_calls_arguments_are_judged_whole_and_stay_valid(start, stream):
    cheap = (await start()).cheap
    cheap.mock.call("lookup", '{"ssn": "53', "\\u0036-90-", '4399", "n": 1}')
    tools = [{"type": "function", "strict": False, **TOOL}]
    response, events = await respond(cheap, user("Go"), tools=tools, stream=stream)
    deltas = [each.delta for each in events if each.type == "response.function_call_arguments.delta"]
    for arguments in (response.output[0].arguments, *deltas):
        assert json.loads(arguments) == {"ssn": "[REDACTED]", "n": 1}
    assert len(deltas) == stream and "4399" not in repr(events)


@both_ways
@pytest.mark.parametrize(("ask", "scan"), [(chat, CHAT_SCAN), (respond, INPUT_SCAN)], ids=["chat", "responses"])
async def test_a_scan_goes_to_the_allowed_model_and_never_to_the_other(start, net, ask, scan, stream):
    edge = await start()
    with pytest.raises(openai.PermissionDeniedError, match=r"reader\.not-allowed.*audit id"):
        await ask(edge.cheap, user(scan), stream=stream)
    assert edge.cheap.mock.requests == [] and len(await net.entries("agent")) == 1
    await ask(edge.baa, user(scan), stream=stream)
    assert SCAN_URL.encode() in edge.baa.mock.requests[0].raw


async def test_a_scan_that_calls_itself_text_is_still_a_scan(start):
    cheap = (await start()).cheap
    disguised = {"type": "image_url", "image_url": {"url": SCAN_URL.replace("application/dicom", "text/plain")}}
    with pytest.raises(openai.PermissionDeniedError):
        await chat(cheap, user(disguised))
    assert cheap.mock.requests == []


@pytest.mark.parametrize(("ask", "scan", "kind"), [(chat, CHAT_SCAN, "text"), (respond, INPUT_SCAN, "input_text")])
async def test_a_notice_takes_a_withheld_blocks_place_on_every_turn(start, ask, scan, kind):
    cheap = (await start(withhold=True)).cheap
    turns = [user({"type": kind, "text": "Read this"}, scan)]
    for _ in range(3):
        await ask(cheap, *turns)
        sent = cheap.mock.body.get("messages") or cheap.mock.body["input"]
        assert [each["text"] for each in sent[0]["content"]] == [
            "Read this",
            "[withheld by partseal: reader.not-allowed]",
        ]
        turns += [{"role": "assistant", "content": "noted"}, user("And?")]


@pytest.mark.parametrize(("ask", "scan", "kind"), [(chat, CHAT_SCAN, "text"), (respond, INPUT_SCAN, "input_text")])
async def test_no_cache_holds_also_when_the_scan_is_in_a_beginning_that_is_not_read_again(start, ask, scan, kind):
    baa = (await start()).baa
    marked = user({"type": kind, "text": "Hello", "prompt_cache_breakpoint": {"mode": "explicit"}})
    caching = {"store": True, "prompt_cache_key": "k", "prompt_cache_retention": "24h", "metadata": {"a": "b"}}
    await ask(baa, marked, **caching)
    assert baa.mock.body.items() >= caching.items() and b"prompt_cache_breakpoint" in baa.mock.requests[-1].raw
    for more in ([], [user("And?")]):
        await ask(baa, marked, user(scan), *more, **caching)
        assert baa.mock.body["store"] is False and b"prompt_cache" not in baa.mock.requests[-1].raw


@pytest.mark.parametrize("ask", [chat, respond])
async def test_a_tools_result_is_labelled_by_the_tool(start, ask):
    def turns(name):
        function = {"name": name, "arguments": "{}"}
        if ask is respond:
            result = {"type": "function_call_output", "call_id": "c", "output": "Stable"}
            return {"type": "function_call", "call_id": "c", **function}, result
        call = {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": function}]}
        return call, {"role": "tool", "tool_call_id": "c", "content": "Stable"}

    cheap = (await start()).cheap
    await ask(cheap, *turns("get_weather"))
    with pytest.raises(openai.PermissionDeniedError):
        await ask(cheap, *turns("get_chart"))


async def test_no_cache_content_is_refused_where_the_provider_must_store_it(start):
    baa = (await start()).baa
    with pytest.raises(openai.PermissionDeniedError, match="no-cache"):
        await baa.files.create(file=("ct.dcm", SCAN, "application/dicom"), purpose="user_data")
    with pytest.raises(openai.PermissionDeniedError, match="no-cache"):
        await respond(baa, user(INPUT_SCAN), background=True)
    with pytest.raises(openai.PermissionDeniedError, match="no-cache"):
        await baa.conversations.create(items=[user(INPUT_SCAN)])
    assert baa.mock.requests == []


@both_ways
async def test_a_response_id_has_the_labels_of_what_it_answered(start, stream):
    baa, search = (await start()).baa, [{"type": "web_search"}]
    photo = {
        "type": "input_image",
        "detail": "auto",
        "image_url": "data:image/png;base64," + base64.b64encode(png()).decode(),
    }
    first, _ = await respond(baa, user(photo), stream=stream)
    await respond(baa, user("And?"), previous_response_id=first.id)
    with pytest.raises(openai.PermissionDeniedError, match="the public"):
        await respond(baa, user("And?"), previous_response_id=first.id, tools=search)
    with pytest.raises(openai.PermissionDeniedError):
        await respond(baa, user("And?"), previous_response_id="resp_made_elsewhere")
    assert len(baa.mock.requests) == 2


async def test_files_are_filtered_and_their_ids_can_be_used(start):
    edge = await start()
    baa = edge.baa
    made = await baa.files.create(file=(f"{SSN}.txt", f"It is {SSN}".encode(), "text/plain"), purpose="user_data")
    assert baa.mock.files[made.id] == ("[REDACTED].txt", "text/plain", b"It is [REDACTED]")
    await respond(baa, user({"type": "input_file", "file_id": made.id}))
    assert (await baa.files.content(made.id)).content == b"It is [REDACTED]"
    assert [each.id async for each in baa.files.list(limit=5)] == [(await baa.files.retrieve(made.id)).id]
    assert (await baa.files.delete(made.id)).deleted
    with pytest.raises(openai.PermissionDeniedError):
        await edge.cheap.files.create(file=("me.png", png(), "image/png"), purpose="vision")


async def test_listing_a_file_does_not_make_it_known(start):
    baa = (await start()).baa
    baa.mock.files["file-x"] = "ct.dcm", "application/dicom", SCAN
    assert [each.id async for each in baa.files.list()] == ["file-x"]
    with pytest.raises(openai.PermissionDeniedError):
        await chat(baa, user({"type": "file", "file": {"file_id": "file-x"}}))


async def test_embeddings_are_made_from_filtered_text_and_token_ids_need_a_declaration(start):
    cheap = (await start()).cheap
    assert (await cheap.embeddings.create(model="m", input=[SSN, "b"])).data[0].embedding == [1.0, 2.0]
    assert cheap.mock.body["input"] == ["[REDACTED]", "b"]
    with pytest.raises(openai.PermissionDeniedError, match=r"part\.undeclared"):
        await cheap.embeddings.create(model="m", input=[[1, 2]])


async def test_audio_goes_only_to_its_readers_and_its_transcript_is_filtered(start):
    edge = await start()
    baa, recording = edge.baa, ("a.wav", wav(), "audio/wav")
    spoken = {"type": "input_audio", "input_audio": {"data": base64.b64encode(wav()).decode(), "format": "wav"}}
    with pytest.raises(openai.PermissionDeniedError):
        await edge.cheap.audio.transcriptions.create(model="m", file=recording)
    with pytest.raises(openai.PermissionDeniedError):
        await chat(edge.cheap, user(spoken))
    baa.mock.say(*PIECES)
    assert (await baa.audio.transcriptions.create(model="m", file=recording, prompt=SSN)).text == CLEAN
    assert baa.mock.body == {"model": "m", "file": ("a.wav", "audio/wav", wav()), "prompt": "[REDACTED]"}
    baa.mock.say(*PIECES)
    assert await baa.audio.translations.create(model="m", file=recording, response_format="text") == CLEAN
    baa.mock.sound = wav()
    assert (await baa.audio.speech.create(model="m", voice="alloy", input=SSN)).content == wav()
    assert baa.mock.body["input"] == "[REDACTED]"


async def test_a_transcripts_segments_words_and_token_ids_do_not_leak_what_was_redacted(start):
    baa = (await start()).baa
    segments = [{"id": 0, "start": 0.0, "end": 1.0, "text": piece, "tokens": [4399]} for piece in PIECES]
    words = [{"word": piece, "start": 0.0, "end": 1.0} for piece in PIECES]
    baa.mock.respond(200, {"text": "".join(PIECES), "segments": segments, "words": words})
    reply = await baa.audio.transcriptions.create(model="m", file=("a.wav", wav()), response_format="verbose_json")
    assert (reply.text, "".join(each.text for each in reply.segments)) == (CLEAN, CLEAN)
    assert reply.words is None and "4399" not in repr(reply)


async def test_pictures_are_drawn_and_edited(start):
    edge = await start()
    baa = edge.baa
    with pytest.raises(openai.PermissionDeniedError):
        await edge.cheap.images.edit(image=("a.png", png(), "image/png"), prompt="Brighter")
    baa.mock.picture = png()
    baa.mock.say(*PIECES)
    (drawn,) = (await baa.images.generate(model="m", prompt=SSN)).data
    assert (base64.b64decode(drawn.b64_json), drawn.revised_prompt) == (png(), CLEAN)
    assert baa.mock.body["prompt"] == "[REDACTED]"
    await baa.images.edit(image=[("a.png", png(), "image/png")], prompt=SSN)
    assert baa.mock.body == {"prompt": "[REDACTED]", "image[]": ("a.png", "image/png", png())}


async def test_models_are_listed_and_other_endpoints_are_refused_by_name(start):
    cheap = (await start()).cheap
    assert [each.id async for each in cheap.models.list()] == ["gpt"]
    assert (await cheap.models.retrieve("meta/llama-3.1")).id == "meta/llama-3.1"
    with pytest.raises(openai.NotFoundError, match="GET /batches is not"):
        await cheap.batches.list()


async def test_a_providers_error_passes_through_filtered(start):
    cheap = (await start()).cheap
    error = {"message": f"Slow down, {SSN}", "type": "tokens", "code": "rate_limit_exceeded"}
    headers = {"retry-after": "7", "x-ratelimit-remaining-tokens": "0", "x-request-id": "req_9", "set-cookie": "a=b"}
    cheap.mock.respond(429, {"error": error}, headers)
    with pytest.raises(openai.RateLimitError) as raised:
        await chat(cheap.with_options(max_retries=0), user("Hello"))
    assert raised.value.body == error | {"message": "Slow down, [REDACTED]"}
    assert {name: raised.value.response.headers.get(name) for name in headers} == headers | {"set-cookie": None}
    cheap.mock.respond(503, b"<h1>Busy</h1>", {"content-type": "text/html", "retry-after-ms": "1"})
    assert (await chat(cheap, user("Hello"))).message.content == "noted"


@pytest.mark.parametrize("reply", [(307, b"", {"location": "/v1/models"}), (200, b"not JSON")])
async def test_a_reply_that_is_refused_is_not_asked_for_again(start, reply):
    cheap = (await start()).cheap
    cheap.mock.respond(*reply)
    with pytest.raises(openai.InternalServerError, match=r"reply\.malformed"):
        await chat(cheap, user("Hello"))
    assert len(cheap.mock.requests) == 1


@pytest.mark.parametrize("ask", [chat, respond])
async def test_a_refusal_in_a_stream_raises_in_the_sdk(start, net, ask):
    edit_policy(net, "action: redact", "action: block")
    cheap = (await start()).cheap
    cheap.mock.say("Well. ", *PIECES)
    with pytest.raises(openai.APIError, match=r"content\.blocked"):
        await ask(cheap, user("Hello"), stream=True)


@pytest.mark.parametrize("ask", [chat, respond])
async def test_a_long_stream_needs_few_audit_entries(start, net, ask):
    cheap = (await start()).cheap
    cheap.mock.say(*["word "] * 100)
    await ask(cheap, user("Hello"), stream=True)
    assert len(await net.entries("agent")) <= 6


async def test_log_probabilities_do_not_spell_what_was_redacted(start):
    def event(piece):
        token = {"token": piece, "bytes": [*piece.encode()], "logprob": -0.25, "top_logprobs": []}
        return {"id": "c", "choices": [{"index": 0, "delta": {"content": piece}, "logprobs": {"content": [token]}}]}

    cheap = (await start()).cheap
    cheap.mock.stream(*map(event, PIECES), "[DONE]")
    events = await cheap.chat.completions.create(model="m", messages=[user("Hello")], stream=True, logprobs=True)
    shown = [each.choices[0].logprobs async for each in events]
    assert [each and each.content[0].token for each in shown] == [None, None, None, None, " filed."]


async def test_reasoning_is_filtered_and_does_not_hold_up_a_long_answer(start):
    deltas = [*({"reasoning_content": piece} for piece in (*PIECES, " 53")), *[{"content": "a "}, {"x": "b "}] * 520]
    cheap = (await start()).cheap
    cheap.mock.stream(*({"id": "c", "choices": [{"index": 0, "delta": each}]} for each in deltas), "[DONE]")
    events = await cheap.chat.completions.create(model="m", messages=[user("Hello")], stream=True)
    got = [each.choices[0].delta.to_dict() async for each in events]
    assert "".join(each.get("reasoning_content", "") for each in got) == CLEAN + " 53"
    assert "".join(each.get("content", "") for each in got) == "a " * 520


async def test_azures_client_works_and_an_alternative_takes_its_deployments_place(start, net):
    more = {"url": net.url("baa", "http"), "key-header": "api-key", "model": "private"}
    edge = await start(baa=more, cheap={"url": net.url("cheap", "http"), "alternatives": ["baa"]})
    options = {"azure_endpoint": f"{edge.url}/cheap", "api_key": edge.token, "api_version": "2024-10-21"}
    async with openai.AsyncAzureOpenAI(**options) as azure:
        await chat(azure, user("Hello"))
        await chat(azure, user(CHAT_SCAN))
    (small,), (large,) = edge.cheap.mock.requests, edge.baa.mock.requests
    assert (small.path, small.query) == ("/openai/deployments/m/chat/completions", "api-version=2024-10-21")
    assert (large.path, large.body["model"]) == ("/openai/deployments/private/chat/completions", "private")
    assert edge.token not in repr([small, large])


async def test_in_front_of_a_server_a_response_belongs_to_its_caller(net):
    mock = await net.edge("baa", OpenAIMock(), upstream_dialect="openai")

    async def client(name):
        transport = openai.DefaultAsyncHttpxClient(verify=net.client_tls(name), trust_env=False)
        return await net.keep(
            "baa", openai.AsyncOpenAI(base_url=net.url("baa") + "/v1", api_key="-", http_client=transport)
        )

    agent, other = await client("agent"), await client("other")
    mock.say(*PIECES)
    first, _ = await respond(agent, user(SSN), stream=True)
    assert (first.output_text, mock.body["input"], mock.requests[0].path) == (
        CLEAN,
        [user("[REDACTED]")],
        "/v1/responses",
    )
    await respond(agent, user("And?"), previous_response_id=first.id)
    with pytest.raises(openai.NotFoundError, match=r"reference\.unknown"):
        await respond(other, user("And?"), previous_response_id=first.id)
    with pytest.raises(openai.NotFoundError, match=r"reference\.unknown"):
        await other.responses.retrieve(first.id)


async def test_in_front_of_a_server_nobody_can_list_the_files_of_all_callers(net):
    mock = await net.edge("baa", OpenAIMock(), upstream_dialect="openai")
    reply = await net.plain("other", "baa").get("/v1/files")
    assert (reply.status_code, reply.json()["error"]["code"], mock.requests) == (403, "reference.not-yours", [])
