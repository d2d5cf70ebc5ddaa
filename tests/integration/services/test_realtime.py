"""OpenAI's own Realtime client, unchanged, through a real edge."""

import asyncio
import base64
import json
from contextlib import asynccontextmanager

import openai
import pytest
from openai.types.realtime import RealtimeClientEvent, RealtimeServerEvent
from pydantic import TypeAdapter

from partseal.node import driver
from tests.support.network import edit_policy
from tests.support.sockets import KEY, SSN, ending, picture, speech, until
from tests.support.sockets import site as site
from tests.support.sockets import sockets_home as sockets_home

CLIENT, SERVER = TypeAdapter(RealtimeClientEvent), TypeAdapter(RealtimeServerEvent)
PLACE = {"response_id": "resp_1", "item_id": "item_1", "output_index": 0, "content_index": 0}
DONE = {"type": "response.done", "event_id": "e0", "response": {"id": "resp_1", "status": "completed"}}
PICTURE = {"type": "input_image", "image_url": f"data:image/jpeg;base64,{base64.b64encode(picture()).decode()}"}
REMOTE = {"type": "mcp", "server_label": "web", "server_url": "https://tools.example"}


def event(kind, **fields):
    return {"type": f"response.{kind}", "event_id": "event_7", **PLACE, **fields}


def sound(number):
    return base64.b64encode(speech(number)).decode()


def said(*content):
    blocks = [{"type": "input_text", "text": each} if type(each) is str else each for each in content]
    return {"type": "message", "role": "user", "content": blocks}


async def start(site, *answer):
    await site.start("openai")
    for service in (site.private, site.cheap):
        service.check = CLIENT.validate_json
        service.answer = lambda frame: [*answer, DONE] if json.loads(frame)["type"] == "response.create" else []


@asynccontextmanager
async def session(site, name="private"):
    client = openai.AsyncOpenAI(base_url=f"http://{site.address}/to/{name}", api_key=site.token)
    async with client, client.realtime.connect(model="gpt-realtime") as connection:
        yield connection


async def respond(connection):
    """Return the events of one response, or of its refusal, each checked against the SDK's own types."""
    await connection.response.create()
    return await rest(connection)


async def rest(connection):
    events = []
    while not events or events[-1]["type"] not in ("response.done", "error"):
        SERVER.validate_json(frame := await connection.recv_bytes())
        events.append(json.loads(frame))
    return events


def deltas(events, kind):
    return [each["delta"] for each in events if each["type"] == f"response.{kind}.delta"]


async def test_a_spoken_turn_goes_unchanged_and_needs_few_entries(site):
    answer = [event("output_audio.delta", delta=sound(each)) for each in range(40)]
    answer += [event("output_audio_transcript.delta", delta="Good morning!"), event("output_audio.done")]
    await start(site, *answer)
    settings = {"type": "realtime", "instructions": "Be brief", "output_modalities": ["audio"]}
    settings |= {"audio": {"input": {"turn_detection": {"type": "server_vad", "threshold": 0.5}}}}
    settings |= {"tools": [{"type": "function", "name": "get_chart", "parameters": {"type": "object"}}]}
    async with session(site) as connection:
        await connection.session.update(session=settings)
        for number in range(40):
            await connection.input_audio_buffer.append(audio=sound(number), event_id=f"mine_{number}")
        await connection.input_audio_buffer.commit()
        assert await respond(connection) == [*answer, DONE]
    update, *appended, _, _ = site.private.events
    assert update["session"] == settings
    assert [(each["audio"], each["event_id"]) for each in appended] == [(sound(n), f"mine_{n}") for n in range(40)]
    (request,) = site.private.requests
    assert (request.path, request.headers["authorization"]) == ("/realtime?model=gpt-realtime", f"Bearer {KEY}")
    assert len(await site.entries("agent")) < 12


@pytest.mark.parametrize("kind", ["output_audio_transcript", "output_text"])
async def test_a_transcript_is_filtered_across_events_and_speech_does_not_wait_for_it(site, kind):
    pieces = [event(f"{kind}.delta", delta=each) for each in ("It is 53", "6-90-", "4399, room 12")]
    whole = f"It is {SSN}, room 12"
    answer = pieces[0], event("output_audio.delta", delta=sound(0)), *pieces[1:]
    await start(site, *answer, event(f"{kind}.done", **{"text" if kind == "output_text" else "transcript": whole}))
    async with session(site) as connection:
        await connection.conversation.item.create(item=said(f"Mine is {SSN[:6]}", f"{SSN[6:]}!"))
        events = await respond(connection)
    assert "".join(deltas(events, kind)) == "It is [REDACTED], room 12" in events[-2].values()
    assert [each["delta"] for each in events[:2]] == ["It is ", sound(0)]
    assert "".join(each["text"] for each in site.private.events[0]["item"]["content"]) == "Mine is [REDACTED]!"


async def test_the_agent_gets_its_own_values_back_across_events(site):
    edit_policy(site, "action: redact", "action: pseudonymise")
    await start(site)

    def repeat(frame):
        if "response.create" not in frame:
            return []
        text = site.private.events[0]["item"]["content"][0]["text"]
        return [*(event("output_text.delta", delta=text[at : at + 5]) for at in range(0, len(text), 5)), DONE]

    site.private.answer = repeat
    async with session(site) as connection:
        await connection.conversation.item.create(item=said(f"Mine is {SSN}!"))
        assert "".join(deltas(await respond(connection), "output_text")) == f"Mine is {SSN}!"
    assert SSN not in site.private.frames[0]


async def test_a_servers_random_event_ids_are_replaced_in_a_run_of_sound(site):
    random_id = "event_CZ3kq8Lw0PbT5mYxA1vRd"
    await start(site, *(event("output_audio.delta", delta=sound(n), event_id=f"{random_id}{n}") for n in range(9)))
    async with session(site) as connection:
        events = await respond(connection)
    assert deltas(events, "output_audio") == [*map(sound, range(9))]
    assert len({each["event_id"] for each in events}) == 10 and random_id not in events[-2]["event_id"]


async def test_what_the_user_said_is_filtered_with_its_log_probabilities(site):
    heard = {"event_id": "e1", "item_id": "item_0", "content_index": 0}
    kind, usage = "conversation.item.input_audio_transcription", {"type": "duration", "seconds": 1}
    tokens = [{"token": each, "bytes": [*each.encode()], "logprob": 0} for each in ("536-", "90-", "4399")]
    pieces = [heard | {"type": f"{kind}.delta", "delta": each["token"], "logprobs": [each]} for each in tokens]
    await start(
        site, *pieces, heard | {"type": f"{kind}.completed", "transcript": SSN, "logprobs": tokens, "usage": usage}
    )
    async with session(site) as connection:
        events = await respond(connection)
    assert [each.get("delta") or each["transcript"] for each in events[:-1]] == ["[REDACTED]"] * 2
    assert not any(each.get("logprobs") for each in events)


async def test_a_tool_call_is_judged_whole_and_its_result_has_that_tools_label(site):
    arguments, call = json.dumps({"ssn": SSN}), {"call_id": "call_1"}
    pieces = [event("function_call_arguments.delta", delta=each, **call) for each in (arguments[:12], arguments[12:])]
    await start(site, *pieces, event("function_call_arguments.done", arguments=arguments, name="get_chart", **call))
    for name, last in (("private", "response.done"), ("cheap", "error")):
        async with session(site, name) as connection:
            events = await respond(connection)
            assert deltas(events, "function_call_arguments") == [events[1]["arguments"]] == ['{"ssn":"[REDACTED]"}']
            await connection.conversation.item.create(item={"type": "function_call_output", "output": "well", **call})
            assert (await (respond if name == "private" else rest)(connection))[-1]["type"] == last
    assert len(site.private.frames) == 3 and len(site.cheap.frames) == 1


async def test_a_picture_goes_to_the_allowed_model_and_never_to_the_other(site):
    await start(site)
    async with session(site) as connection:
        await connection.conversation.item.create(item=said("Look", PICTURE))
        await respond(connection)
    assert [each["type"] for each in site.private.events] == ["conversation.item.create", "response.create"]
    assert site.private.events[0]["item"] == said("Look", PICTURE)
    async with session(site, "cheap") as connection:
        await connection.conversation.item.create(item=said("Look", PICTURE))
        assert (await connection.recv()).error.code == "reader.not-allowed" and not site.cheap.frames


async def test_a_notice_takes_a_withheld_pictures_place(site):
    edit_policy(site, "denied-parts: refuse", "denied-parts: withhold")
    await start(site)
    async with session(site, "cheap") as connection:
        await connection.conversation.item.create(item=said("Look", PICTURE))
        await respond(connection)
    assert site.cheap.events[0]["item"] == said("Look", "[withheld by partseal: reader.not-allowed]")


async def test_a_cancel_does_not_wait_for_a_picture(site, monkeypatch):
    await start(site)
    go, decide = asyncio.Event(), driver.decide

    async def slowly(call, labelled, to):
        if any("image/jpeg" in each.facts.types for each in labelled.items):
            await go.wait()
        return await decide(call, labelled, to)

    monkeypatch.setattr(driver, "decide", slowly)
    async with session(site) as connection:
        await connection.conversation.item.create(item=said(PICTURE))
        await connection.response.cancel()
        await connection.response.create()
        await until(lambda: site.private.frames)
        go.set()
        await rest(connection)
    kinds = [each["type"] for each in site.private.events]
    assert kinds == ["response.cancel", "conversation.item.create", "response.create"]


@pytest.mark.parametrize("tool_first", [True, False])
async def test_a_remote_tool_would_pass_on_all_that_the_session_holds(site, tool_first):
    edit_policy(site, "confidentiality: low\n    filter", "confidentiality: public\n    filter")
    await start(site)
    steps = [
        {"type": "conversation.item.create", "item": said(PICTURE)},
        {"type": "session.update", "session": {"type": "realtime", "tools": [REMOTE]}},
    ][:: -1 if tool_first else 1]
    async with session(site) as connection:
        for step in steps:
            await connection.send(step)
        assert (await connection.recv()).error.code == "reader.not-allowed"
    await site.private.closed()
    assert site.private.events == steps[:1]


async def test_no_cache_content_is_refused_in_a_session_that_is_traced(site):
    edit_policy(site, "{media: audio/*}", "{media: audio/*}\n    cache: no-cache")
    await start(site)
    async with session(site) as connection:
        await connection.session.update(session={"type": "realtime", "tracing": "auto"})
        await connection.input_audio_buffer.append(audio=sound(0))
        assert (await connection.recv()).error.code == "node.caches"
    await site.private.closed()
    assert len(site.private.frames) == 1


@pytest.mark.parametrize(
    "frame",
    [
        '{"type": "session.upload", "file": "a"}',
        '{"type": "conversation.item.create", "item": {"type": "message", "content": [{"type": "input_smell"}]}}',
        '{"type": "response.cancel", "type": "response.create"}',
        '{"type": "input_audio_buffer.append", "audio": "not base64!"}',
        '{"type": ["input_audio_buffer.append"]}',
        "[]",
        b"\xff\xfe",
    ],
    ids=["event", "block", "twice", "base64", "type", "list", "bytes"],
)
async def test_what_cannot_be_inspected_is_refused(site, frame):
    await start(site)
    async with site.open("private/v1/realtime") as socket:
        await socket.send(frame)
        (error,), code, _ = await ending(socket)
    assert (SERVER.validate_json(error).type, code, site.private.frames) == ("error", 1007, [])


async def test_a_frame_of_a_decided_run_cannot_carry_text_beside_its_sound(site):
    await start(site)
    async with session(site) as connection:
        for more in ({}, {}, {}, {"note": SSN}, {"event_id": SSN}):
            await connection.send({"type": "input_audio_buffer.append", "audio": sound(0), **more})
        assert (await connection.recv()).error.code == "content.blocked"
    await site.private.closed()
    assert [each.get("note") for each in site.private.events] == [None, None, None, "[REDACTED]"]


async def test_a_run_of_sound_takes_the_label_of_a_new_format(site):
    edit_policy(site, add="  phone: {match: {media: audio/pcmu}, readers: 'org:mercy'}\n")
    await start(site)
    async with session(site, "cheap") as connection:
        for _ in range(4):
            await connection.input_audio_buffer.append(audio=sound(0))
        settings = {"type": "realtime", "audio": {"input": {"format": {"type": "audio/pcmu"}}}}
        await connection.session.update(session=settings)
        await connection.input_audio_buffer.append(audio=sound(0))
        assert (await connection.recv()).error.code == "reader.not-allowed"
    await site.cheap.closed()
    assert len(site.cheap.frames) == 5


async def test_a_services_unknown_event_is_refused_and_its_short_lived_key_is_left_out(site):
    created = {"type": "session.created", "session": {"id": "s", "client_secret": {"value": "ek_short_lived_key"}}}
    await start(site, created, event("thought.delta", delta=SSN))
    async with site.open("private/realtime") as socket:
        await socket.send('{"type": "response.create"}')
        (first, error), code, _ = await ending(socket)
    assert json.loads(first)["session"] == {"id": "s", "client_secret": None}
    assert (json.loads(error)["error"]["code"], code) == ("reply.malformed", 1011)


async def test_a_browsers_subprotocols_are_read_here_and_its_key_goes_no_further(site):
    await start(site)
    offered = ["realtime", f"openai-insecure-api-key.{site.token}", "openai-project.proj_1"]
    async with site.open("private/realtime", {"authorization": ""}, subprotocols=offered) as socket:
        assert socket.subprotocol == "realtime"
    headers = site.private.requests[0].headers
    assert headers["openai-project"] == "proj_1" and site.token not in str(headers)


async def test_in_front_of_a_server(site):
    url = await site.in_front("openai")
    site.private.answer = lambda frame: [event("output_text.delta", delta=f"It is {SSN}!"), DONE]
    client = openai.AsyncOpenAI(websocket_base_url=f"{url}/v1", api_key="the-callers-own-key")
    options = {"ssl": site.client_tls("agent")}
    async with client, client.realtime.connect(model="m", websocket_connection_options=options) as connection:
        assert deltas(await respond(connection), "output_text") == ["It is [REDACTED]!"]
    assert "authorization" not in site.private.requests[0].headers
