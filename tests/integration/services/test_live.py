"""Google's own Live client, unchanged, through a real edge."""

import asyncio
import base64
import json
from contextlib import asynccontextmanager

import pytest
from google import genai
from google.genai import errors, types

from partseal.node import driver
from tests.support.network import edit_policy
from tests.support.sockets import KEY, SSN, ending, picture, speech, until
from tests.support.sockets import site as site
from tests.support.sockets import sockets_home as sockets_home

PATH = "/ws/google.ai.generativelanguage.v1.GenerativeService.BidiGenerateContent"
PCM, DONE = "audio/pcm;rate=24000", {"serverContent": {"turnComplete": True}}
PICTURE = types.Blob(data=picture(), mime_type="image/jpeg")


def sound(number):
    blob = {"mimeType": PCM, "data": base64.b64encode(speech(number)).decode()}
    return {"serverContent": {"modelTurn": {"parts": [{"inlineData": blob}], "role": "model"}}}


def script(service, *answer):
    def answering(frame):
        if (message := types.LiveClientMessage.model_validate_json(frame)).setup:
            events = [{"setupComplete": {}}]
        else:
            is_turn = message.client_content or (message.realtime_input and message.realtime_input.audio_stream_end)
            events = [*answer, DONE] if is_turn else []
        return [json.dumps(each).encode() for each in events]

    service.answer = answering


async def start(site, *answer):
    await site.start("gemini")
    script(site.private, *answer)
    script(site.cheap, *answer)


@asynccontextmanager
async def session(site, name="private", url=None, trust=None, **config):
    url, trust = url or f"http://{site.address}/to/{name}", trust or site.trust()
    options = types.HttpOptions(base_url=url, api_version="v1", async_client_args={"ssl": trust})
    client = genai.Client(api_key=getattr(site, "token", "the-callers-own-key"), http_options=options)
    async with client.aio as aio, aio.live.connect(model="gemini-live", config=config) as opened:
        yield opened


async def turn(live, text="Hello"):
    await live.send_client_content(turns={"role": "user", "parts": [{"text": text}]})
    return [each async for each in live.receive()]


def inputs(service):
    messages = map(types.LiveClientMessage.model_validate_json, service.frames)
    return [each.realtime_input for each in messages if each.realtime_input]


async def test_a_spoken_turn_goes_unchanged_and_needs_few_entries(site):
    await start(site, *map(sound, range(40)))
    async with session(site, system_instruction=f"Mind {SSN}", response_modalities=["AUDIO"]) as live:
        for number in range(40):
            await live.send_realtime_input(audio=types.Blob(data=speech(number), mime_type=PCM))
        await live.send_realtime_input(audio_stream_end=True)
        heard = [each.data async for each in live.receive()]
    assert heard[:-1] == [*map(speech, range(40))] == [each.audio.data for each in inputs(site.private)[:-1]]
    setup = site.private.events[0]["setup"]
    assert setup["systemInstruction"]["parts"] == [{"text": "Mind [REDACTED]"}]
    assert setup["generationConfig"] == {"responseModalities": ["AUDIO"]}
    (request,) = site.private.requests
    assert (request.path, request.headers["x-goog-api-key"]) == (PATH, KEY)
    assert len(await site.entries("agent")) < 12


@pytest.mark.parametrize("kind", ["input_transcription", "output_transcription", "text"])
async def test_text_is_filtered_across_messages_and_speech_does_not_wait_for_it(site, kind):
    def piece(text):
        said = {kind.replace("_t", "T"): {"text": text, "words": [{"word": text}]}}
        return {"serverContent": {"modelTurn": {"parts": [{"text": text}]}} if kind == "text" else said}

    await start(site, piece("It is 53"), sound(0), piece("6-90-"), piece("4399, room 12"))
    async with session(site) as live:
        messages = await turn(live, f"Mine is {SSN}")
    assert messages.pop(1).data == speech(0)
    pieces = [each if kind == "text" else getattr(each.server_content, kind) for each in messages[:-1]]
    assert "".join(each.text or "" for each in pieces) == "It is [REDACTED], room 12"
    assert kind == "text" or not any(each.words for each in pieces)
    assert "Mine is [REDACTED]" in site.private.frames[1]


async def test_an_interim_transcript_does_not_show_the_start_of_a_match(site):
    guesses = ("It is 536-90-43", f"It is {SSN}!")
    await start(site, *({"serverContent": {"interimInputTranscription": {"text": each}}} for each in guesses))
    async with session(site) as live:
        shown = [each.server_content.interim_input_transcription.text for each in (await turn(live))[:-1]]
    assert shown == ["It is ", "It is [REDACTED]!"]


async def test_a_tool_call_is_filtered_and_its_result_has_that_tools_label(site):
    await start(site, {"toolCall": {"functionCalls": [{"id": "1", "name": "get_chart", "args": {"ssn": SSN}}]}})
    result = types.FunctionResponse(id="1", name="get_chart", response={"output": "well"})
    async with session(site) as live:
        assert (await turn(live))[0].tool_call.function_calls[0].args == {"ssn": "[REDACTED]"}
        await live.send_tool_response(function_responses=result)
        await until(lambda: len(site.private.frames) == 3)
    async with session(site, "cheap") as live:
        await live.send_tool_response(function_responses=result)
        with pytest.raises(errors.APIError, match=r"1008.*reader\.not-allowed"):
            await anext(live.receive())
    assert len(site.cheap.frames) == 1


@pytest.mark.parametrize("way", ["video", "media"])
async def test_a_lesser_model_hears_the_speech_and_is_told_once_of_the_video(site, way):
    edit_policy(site, "denied-parts: refuse", "denied-parts: withhold")
    await start(site)
    async with session(site, "cheap") as live:
        for number in range(3):
            await live.send_realtime_input(**{way: PICTURE})
            await live.send_realtime_input(audio=types.Blob(data=speech(number), mime_type=PCM))
        await turn(live)
    given = inputs(site.cheap)
    assert [each.audio.data for each in given if each.audio] == [*map(speech, range(3))] and len(given) == 4
    assert [each.text for each in given if each.text] == ["[withheld by partseal: reader.not-allowed]"]


async def test_speech_and_signals_do_not_wait_for_video(site, monkeypatch):
    await start(site)
    go, decide = asyncio.Event(), driver.decide

    async def slowly(call, labelled, to):
        if any("image/jpeg" in each.facts.types for each in labelled.items):
            await go.wait()
        return await decide(call, labelled, to)

    monkeypatch.setattr(driver, "decide", slowly)
    async with session(site) as live:
        for given in ({"video": PICTURE}, {"video": PICTURE}, {"activity_start": {}}, {"text": "Stop!"}):
            await live.send_realtime_input(**given)
        await until(lambda: len(site.private.frames) == 3)
        go.set()
        await turn(live)
    assert [each.video for each in inputs(site.private)] == [None, None, PICTURE, PICTURE]


async def test_search_would_pass_on_what_is_sent_later(site):
    edit_policy(site, "confidentiality: low\n    filter", "confidentiality: public\n    filter")
    await start(site)
    async with session(site, tools=[{"google_search": {}}]) as live:
        await turn(live)
        await live.send_realtime_input(video=PICTURE)
        with pytest.raises(errors.APIError, match=r"reader\.not-allowed"):
            await anext(live.receive())


async def test_a_handle_stands_for_all_that_its_session_was_sent(site):
    await start(site, {"sessionResumptionUpdate": {"newHandle": "handle-1", "resumable": True}})
    async with session(site, session_resumption={}) as live:
        await live.send_realtime_input(video=PICTURE)
        await turn(live)
    async with session(site, session_resumption={"handle": "handle-1"}):
        pass
    requests = [each for each in await site.entries("agent") if each["direction"] == "request"]
    assert "photo" in json.dumps(requests[-1]["parts"])
    async with site.open(f"private{PATH}") as socket:
        await socket.send('{"setup": {"sessionResumption": {"handle": "from-elsewhere"}}}')
        assert (await ending(socket))[1] == 1008


async def test_no_cache_content_is_refused_in_a_session_that_can_be_resumed(site):
    edit_policy(site, "{media: image/*}", "{media: image/*}\n    cache: no-cache")
    await start(site)
    async with session(site, session_resumption={}) as live:
        await live.send_realtime_input(video=PICTURE)
        with pytest.raises(errors.APIError, match=r"node\.caches"):
            await anext(live.receive())
    assert not inputs(site.private)


@pytest.mark.parametrize(
    "frame",
    [
        '{"upload": {}}',
        '{"realtimeInput": {"smell": {}}}',
        '{"realtimeInput": {}, "realtime_input": {}}',
        '{"setup": 1}',
    ],
    ids=["message", "input", "twice", "type"],
)
async def test_what_cannot_be_inspected_is_refused(site, frame):
    await start(site)
    async with site.open(f"private{PATH}?key={site.token}", {"authorization": ""}) as socket:
        await socket.send(frame)
        assert (await ending(socket))[1] == 1007
    assert (site.private.frames, site.private.requests[0].path) == ([], PATH)


async def test_in_front_of_a_server(site):
    url = await site.in_front("gemini")
    script(site.private, {"serverContent": {"modelTurn": {"parts": [{"text": f"It is {SSN}!"}]}}})
    async with session(site, url=url.replace("wss", "https") + "/", trust=site.client_tls("agent")) as live:
        assert (await turn(live))[0].text == "It is [REDACTED]!"
    assert "x-goog-api-key" not in site.private.requests[0].headers
