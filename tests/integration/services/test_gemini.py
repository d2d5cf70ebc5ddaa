"""Google's own client, unchanged, through a real edge."""

import json

import httpx
import pytest
from google import genai
from google.genai import errors, types
from starlette.responses import JSONResponse, Response

from tests.support.network import SCAN
from tests.support.vendors import PDF, PURPOSE, SCAN64, SSN, WAV, Gemini, gemini_response
from tests.support.vendors import site as site
from tests.support.vendors import vendors_home as vendors_home

MODEL = "gemini-1"
CALL = {"functionCall": {"name": "get_chart", "args": {"who": "Ann"}}, "thoughtSignature": "c2ln"}
NOTICE = "[withheld by partseal"
LETTER = types.Part.from_bytes(data=PDF, mime_type="application/pdf")
SCAN_PART = types.Part.from_bytes(data=SCAN, mime_type="application/dicom")


def client(site, name="private", key=None):
    http = site._closing(httpx.AsyncClient(trust_env=False))
    options = types.HttpOptions(base_url=site.base(name), headers=PURPOSE, httpx_async_client=http)
    site.client = genai.Client(api_key=key or site.token, http_options=options)
    return site.client.aio


def after_a_call(result="well"):
    answer = {"functionResponse": {"name": "get_chart", "response": {"output": result}}}
    turns = ("user", {"text": "Look"}), ("model", CALL), ("user", answer)
    return [{"role": role, "parts": [part]} for role, part in turns]


async def ask(site, contents, name="private", streamed=False, **config):
    """Return the parts of the reply."""
    if type(contents) is list and type(contents[0]) is dict:
        contents = [types.Content.model_validate_json(json.dumps(each)) for each in contents]
    models, asked = client(site, name).models, {"model": MODEL, "contents": contents, "config": config}
    if not streamed:
        return (await models.generate_content(**asked)).parts
    return [part async for each in await models.generate_content_stream(**asked) for part in each.parts]


async def post(site, verb, body, name="private"):
    async with httpx.AsyncClient(trust_env=False, headers={"x-goog-api-key": site.token, **PURPOSE}) as http:
        return await http.post(f"{site.base(name)}/v1beta/models/{MODEL}:{verb}", json=body)


def said(parts, thought=None):
    return "".join(part.text or "" for part in parts if part.thought is thought)


both_ways = pytest.mark.parametrize("streamed", [False, True])


@both_ways
async def test_a_call_and_its_reply_go_unchanged(site, streamed):
    await site.start(Gemini)
    site.private.answer = [{"text": "Let me see", "thought": True}, {"text": "It is so."}, CALL]
    tools = [{"function_declarations": [{"name": "get_chart", "description": "A chart"}]}]
    parts = await ask(site, after_a_call(), streamed=streamed, tools=tools, system_instruction="Be brief", top_p=0.5)
    assert (said(parts, True), said(parts)) == ("Let me see", "It is so.")
    assert (parts[-1].function_call.args, parts[-1].thought_signature) == ({"who": "Ann"}, b"sig")
    body = site.private.body
    assert (body["contents"], body["generationConfig"]) == (after_a_call(), {"topP": 0.5})
    assert body["tools"][0]["functionDeclarations"][0]["description"] == "A chart" and "store" not in body


async def test_a_scan_goes_to_the_allowed_model_and_never_to_the_other(site):
    await site.start(Gemini)
    with pytest.raises(errors.ClientError, match="403 PERMISSION_DENIED"):
        await ask(site, SCAN_PART, "cheap")
    snake = {"contents": {"parts": {"inline_data": {"mime_type": "text/plain", "data": SCAN64}}}}
    assert (await post(site, "generateContent", snake, "cheap")).status_code == 403
    await ask(site, SCAN_PART)
    assert SCAN64.encode() in site.private.bodies[0] and not site.cheap.requests


async def test_a_call_that_the_cheap_model_may_not_read_goes_to_its_alternative(site):
    await site.start(Gemini, alternatives=["private"])
    await ask(site, SCAN_PART, "cheap")
    assert site.private.requests[0].url.path.endswith("/models/large:generateContent") and not site.cheap.requests


@both_ways
async def test_an_ssn_is_redacted_both_ways_and_across_pieces(site, streamed):
    await site.start(Gemini)
    call = {"functionCall": {"name": "f", "args": {"ssn": SSN}}}
    site.private.answer = [{"text": f"Is it {SSN}", "thought": True}, {"text": f"It is {SSN}."}, call]
    parts = await ask(site, after_a_call(SSN), streamed=streamed, system_instruction=f"Mind {SSN}")
    assert (said(parts, True), said(parts)) == ("Is it [REDACTED]", "It is [REDACTED].")
    assert parts[-1].function_call.args == {"ssn": "[REDACTED]"}
    assert b"6789" not in site.private.bodies[0] and site.private.bodies[0].count(b"[REDACTED]") == 2


@pytest.mark.parametrize("form", ["", "?alt=sse"])
async def test_log_probabilities_do_not_repeat_what_was_redacted(site, form):
    await site.start(Gemini)
    site.private.events = [
        gemini_response([{"text": token}], logprobsResult={"chosenCandidates": [{"token": token}]})
        for token in ("It is ", "123-4", "5-67", "89", ".")
    ]
    reply = await post(site, f"streamGenerateContent{form}", {"contents": [{"parts": [{"text": "Hi"}]}]})
    events = [json.loads(each[5:]) for each in reply.text.split("\r\n") if each] if form else reply.json()
    assert "".join(each["candidates"][0]["content"]["parts"][0]["text"] for each in events) == "It is [REDACTED]."
    assert not any(piece in reply.text for piece in ("123", "5-67", "89"))
    assert ("logprobsResult" in reply.text) == bool(form)


async def test_a_conversation_stays_valid_with_notices_on_every_turn(site):
    await site.start(Gemini, withhold=True)
    scan = {"inlineData": {"mimeType": "application/dicom", "data": SCAN64}}
    asked = [*after_a_call(), {"role": "user", "parts": [scan, {"text": "And?"}]}]
    asked[2]["parts"][0]["functionResponse"]["parts"] = [scan]
    for _ in range(2):
        await ask(site, asked, "cheap")
        turns = site.cheap.body["contents"]
        assert turns[2]["parts"][0]["functionResponse"]["response"]["notice"].startswith(NOTICE)
        assert turns[3]["parts"][0]["text"].startswith(NOTICE) and turns[3]["parts"][1] == {"text": "And?"}
        asked = [*asked, {"role": "user", "parts": [{"text": "More"}]}]
    with pytest.raises(errors.ClientError, match="403"):
        await client(site, "cheap").models.embed_content(model=MODEL, contents=SCAN_PART)


async def test_no_cache_turns_off_storage_and_refuses_a_cache(site):
    await site.start(Gemini)
    sound = types.Part.from_bytes(data=WAV, mime_type="audio/wav")
    await ask(site, sound, store=True)
    assert (site.private.body["store"], site.private.body["cacheControl"]) == (False, {"mode": "OFF"})
    with pytest.raises(errors.ClientError, match="no-cache"):
        await client(site).caches.create(model=MODEL, config={"contents": [sound]})
    assert len(site.private.requests) == 1


async def test_a_cache_s_name_has_the_label_of_what_it_holds(site):
    await site.start(Gemini)
    caches = client(site).caches
    cache = await caches.create(model=MODEL, config={"contents": [LETTER], "ttl": "60s"})
    assert (await caches.update(name=cache.name, config={"ttl": "90s"})).name == cache.name
    await ask(site, "And?", cached_content=cache.name)
    with pytest.raises(errors.ClientError, match="the public"):
        await ask(site, "And?", cached_content=cache.name, tools=[{"google_search": {}}])
    with pytest.raises(errors.ClientError, match="403"):
        await ask(site, "And?", cached_content="cachedContents/unseen")
    assert len(site.private.requests) == 3


async def test_counting_embeddings_and_models(site):
    await site.start(Gemini)
    models = client(site).models
    assert (await models.count_tokens(model=MODEL, contents=SSN)).total_tokens == 7
    embedded = await models.embed_content(model=MODEL, contents=SSN, config={"title": SSN})
    assert embedded.embeddings[0].values == [0.123456789, -0.5]
    assert [body.count(b"[REDACTED]") for body in site.private.bodies] == [1, 2]
    assert [each.display_name async for each in await models.list()] == ["One"]
    unknown = await post(site, "predict", {})
    assert unknown.status_code == 404 and "route.unknown" in unknown.json()["error"]["message"]


async def test_a_provider_s_errors_pass_through_filtered(site):
    await site.start(Gemini)
    error = {"error": {"code": 429, "status": "RESOURCE_EXHAUSTED", "message": f"Slow down, {SSN}"}}
    site.private.answer = JSONResponse(error, 429, {"retry-after": "7"})
    with pytest.raises(errors.ClientError, match=r"429 RESOURCE_EXHAUSTED.*down, \[REDACTED\]") as failed:
        await ask(site, "Hi")
    assert failed.value.response.headers["retry-after"] == "7"
    site.private.answer = Response(status_code=307, headers={"location": site.url("cheap", "http")})
    with pytest.raises(errors.ServerError, match="redirect"):
        await ask(site, "Hi")
    site.private.answer, site.private.events = (
        None,
        [gemini_response([{"text": "So. "}]), gemini_response([{"odd": 1}])],
    )
    with pytest.raises(errors.ServerError, match="odd"):
        await ask(site, "Hi", streamed=True)
    with pytest.raises(errors.ClientError, match="401"):
        await client(site, key="another").models.list()


async def test_in_front_of_a_server_a_cache_belongs_to_its_caller(site):
    await site.in_front_of(Gemini)
    doctor, nurse = site.plain("doctor", "private"), site.plain("nurse", "private")
    prompt = {"contents": [{"parts": [{"text": SSN}]}]}
    name = (await doctor.post("/v1beta/cachedContents", json=prompt)).json()["name"]
    path, body = f"/v1beta/models/{MODEL}:generateContent?key=own", prompt | {"cached_content": name}
    assert [(await each.post(path, json=body)).status_code for each in (doctor, nurse)] == [200, 404]
    assert not any(SSN.encode() in each for each in site.private.bodies)
