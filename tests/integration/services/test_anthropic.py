"""Anthropic's own client, unchanged, through a real edge."""

import base64
import json

import anthropic
import httpx2
import pytest
from starlette.responses import JSONResponse, Response

from tests.support.network import SCAN
from tests.support.vendors import PDF, PURPOSE, SCAN64, SSN, WAV, Claude, claude_events
from tests.support.vendors import site as site
from tests.support.vendors import vendors_home as vendors_home

MARKER = {"cache_control": {"type": "ephemeral"}}
THINKING = {"type": "thinking", "thinking": "Let me look at it.", "signature": "c2ln"}
CALL = {"type": "tool_use", "id": "toolu_1", "name": "get_chart", "input": {"who": "Ann"}}
NOTICE = "[withheld by partseal"


def client(site, name="private", **options):
    options = {"api_key": site.token, "max_retries": 0, **options}
    return anthropic.AsyncAnthropic(base_url=site.base(name), default_headers=PURPOSE, **options)


def text(content, **more):
    return {"type": "text", "text": content, **more}


def document(content):
    data = base64.b64encode(content).decode()
    return {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": data}}


def user(*blocks):
    return {"role": "user", "content": [*blocks]}


def after_a_call(result="well"):
    answer = {"type": "tool_result", "tool_use_id": "toolu_1", "content": [text(result)]}
    return [user(text("Look")), {"role": "assistant", "content": [THINKING, CALL]}, user(answer)]


async def ask(site, messages, name="private", streamed=False, **more):
    async with client(site, name) as claude:
        asked = {"model": "claude-1", "max_tokens": 9, "messages": messages, **more}
        if not streamed:
            return await claude.beta.messages.create(**asked)
        async with claude.beta.messages.stream(**asked) as stream:
            return await stream.get_final_message()


def blocks_of(message):
    return [block.to_dict(exclude_none=True) for block in message.content]


both_ways = pytest.mark.parametrize("streamed", [False, True])


@both_ways
async def test_a_call_and_its_reply_go_unchanged(site, streamed):
    await site.start(Claude)
    where = {"document_index": 0, "document_title": "T", "start_char_index": 0, "end_char_index": 4}
    cited = text("It is so.", citations=[{"type": "char_location", "cited_text": "so", **where}])
    hidden = {"type": "redacted_thinking", "data": "ZW5j"}
    site.private.answer = [{"type": "compaction", "content": "So far"}, THINKING, hidden, text("Well. "), cited, CALL]
    tools = [{"name": "get_chart", "description": "A chart", "input_schema": {"type": "object"}, **MARKER}]
    more = {"system": [text("Be brief", **MARKER)], "tools": tools, "stop_sequences": ["END"]}
    reply = await ask(site, after_a_call(), streamed=streamed, betas=["a-2025-01-01", "b"], **more)
    assert (blocks_of(reply), reply.stop_reason, reply.usage.input_tokens) == (site.private.answer, "tool_use", 9)
    asked = {"model": "claude-1", "max_tokens": 9, "messages": after_a_call(), **more}
    assert {"stream": streamed} | site.private.body == asked | {"stream": streamed}
    headers = site.private.requests[0].headers
    assert headers["anthropic-beta"] == "a-2025-01-01,b" and site.token not in str(headers)
    assert "partseal-purpose" not in headers


async def test_a_scan_goes_to_the_allowed_model_and_never_to_the_other(site):
    await site.start(Claude)
    scan = [user({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": SCAN64}})]
    with pytest.raises(anthropic.PermissionDeniedError, match="partseal refused") as refused:
        await ask(site, scan, "cheap")
    assert refused.value.response.headers["x-should-retry"] == "false" and not site.cheap.requests
    await ask(site, scan)
    assert site.private.body["messages"] == scan


async def test_a_call_that_the_cheap_model_may_not_read_goes_to_its_alternative(site):
    await site.start(Claude, alternatives=["private"])
    await ask(site, [user(document(PDF))], "cheap")
    assert site.private.body["model"] == "large" and not site.cheap.requests


@both_ways
async def test_an_ssn_is_redacted_both_ways_and_across_pieces(site, streamed):
    await site.start(Claude)
    site.private.answer = [text(f"It is {SSN}, or 123-45"), text("-6789."), CALL | {"input": {"ssn": SSN}}]
    asked = [*after_a_call(f"SSN {SSN}"), user(text("123-"), text("45-"), text("6789"))]
    reply = await ask(site, asked, streamed=streamed, system=f"Mind {SSN}")
    assert "".join(block.text for block in reply.content[:2]) == "It is [REDACTED], or [REDACTED]."
    assert reply.content[2].input == {"ssn": "[REDACTED]"}
    assert b"6789" not in site.private.bodies[0] and site.private.body["system"] == "Mind [REDACTED]"


@both_ways
async def test_signed_thinking_goes_unchanged_or_not_at_all(site, streamed):
    await site.start(Claude)
    site.private.answer = [THINKING | {"thinking": f"It is {SSN}"}, text("Done")]
    with pytest.raises(anthropic.APIStatusError, match="permission_error"):
        await ask(site, [user(text("Hi"))], streamed=streamed)
    assert len(site.private.requests) == 1


@both_ways
async def test_a_notice_takes_the_place_of_thinking_that_cannot_go(site, streamed):
    await site.start(Claude, withhold=True)
    site.private.answer = [THINKING | {"thinking": f"It is {SSN}"}, text("Done")]
    notice, done = blocks_of(await ask(site, [user(text("Hi"))], streamed=streamed))
    assert notice.keys() == {"type", "text"} and notice["text"].startswith(NOTICE) and done == text("Done")


async def test_a_conversation_stays_valid_with_notices_on_every_turn(site):
    await site.start(Claude, withhold=True)
    asked = [*after_a_call(), user(document(PDF), text("And?"))]
    asked[2]["content"][0]["content"] = [
        {"type": "image", "source": document(SCAN)["source"] | {"media_type": "image/png"}}
    ]
    for _ in range(2):
        await ask(site, asked, "cheap")
        turns = site.cheap.body["messages"]
        assert turns[2]["content"][0]["content"][0]["text"].startswith(NOTICE)
        assert turns[3]["content"][0]["source"]["data"].startswith(NOTICE) and turns[3]["content"][1] == text("And?")
        asked = [*asked, {"role": "assistant", "content": "noted"}, user(text("More"))]


async def test_no_cache_takes_out_every_marker_and_refuses_an_upload(site):
    await site.start(Claude)
    site.private.reply = lambda request: _returns({"id": "msg_1", "content": []})
    sound = {"type": "document", "source": {"type": "base64", "media_type": "audio/wav", "data": _b64(WAV)}}
    asked = [user(sound | MARKER)]
    for _ in range(2):
        await ask(site, asked, system=[text("Be brief", **MARKER)], thread={"type": "create"}, **MARKER)
        assert b"cache_control" not in site.private.bodies[-1] and "thread" not in site.private.body
        asked = [*asked, user(text("More", **MARKER))]
    async with client(site) as claude:
        with pytest.raises(anthropic.PermissionDeniedError, match="no-cache"):
            await claude.files.upload(file=("a.wav", WAV, "audio/wav"))
    assert len(site.private.requests) == 2


async def test_a_file_s_id_has_the_file_s_label(site):
    await site.start(Claude)
    async with client(site) as claude:
        file = await claude.files.upload(file=("a.pdf", PDF, "application/pdf"))
    by_id = [user({"type": "document", "source": {"type": "file", "file_id": file.id}})]
    await ask(site, by_id)
    search = [{"type": "web_search_20250305", "name": "web_search"}]
    with pytest.raises(anthropic.PermissionDeniedError, match="the public"):
        await ask(site, by_id, tools=search)
    with pytest.raises(anthropic.PermissionDeniedError):
        await ask(site, by_id, "cheap")
    assert len(site.private.requests) == 2 and not site.cheap.requests


async def test_files_counting_and_models(site):
    await site.start(Claude)
    async with client(site) as claude:
        file = await claude.files.upload(file=("a.txt", f"SSN {SSN}".encode(), "text/plain"))
        assert site.private.files[file.id] == b"SSN [REDACTED]"
        site.private.files[file.id] = SSN.encode()
        assert await (await claude.files.download(file.id)).read() == b"[REDACTED]"
        assert (await claude.files.retrieve_metadata(file.id)).created_at.year == 2026
        assert [each.id async for each in claude.files.list(limit=5)] == [file.id]
        assert (await claude.files.delete(file.id)).type == "file_deleted"
        assert [each.display_name async for each in claude.models.list()] == ["One"]
        counted = await claude.messages.count_tokens(model="claude-1", messages=[user(text(SSN))])
        assert counted.input_tokens == 7 and SSN.encode() not in site.private.bodies[-1]
        with pytest.raises(anthropic.NotFoundError, match="/v1/messages/batches"):
            await claude.messages.batches.list()


async def test_a_provider_s_errors_pass_through_filtered(site):
    await site.start(Claude)
    headers = {"retry-after": "7", "request-id": "req_1", "anthropic-ratelimit-tokens-remaining": "0", "x-own": "a"}
    error = {"type": "error", "error": {"type": "rate_limit_error", "message": f"Slow down, {SSN}"}}
    site.private.answer = JSONResponse(error, 429, headers)
    with pytest.raises(anthropic.RateLimitError, match=r"Slow down, \[REDACTED\]") as failed:
        await ask(site, [user(text("Hi"))])
    assert {name: failed.value.response.headers.get(name) for name in headers} == headers | {"x-own": None}
    site.private.answer = Response(status_code=307, headers={"location": site.url("cheap", "http")})
    with pytest.raises(anthropic.InternalServerError, match="redirect") as failed:
        await ask(site, [user(text("Hi"))])
    assert failed.value.response.headers["x-should-retry"] == "false" and not site.cheap.requests
    site.private.answer, site.private.events = None, [next(claude_events([])), error]
    with pytest.raises(anthropic.APIStatusError, match=r"Slow down, \[REDACTED\]"):
        await ask(site, [user(text("Hi"))], streamed=True)


async def test_a_process_without_the_token_gets_401(site):
    await site.start(Claude)
    async with client(site, api_key="another") as claude:
        with pytest.raises(anthropic.AuthenticationError):
            await claude.models.list()


async def test_in_front_of_a_server_a_file_belongs_to_its_caller(site):
    await site.in_front_of(Claude)

    def caller(name):
        http = httpx2.AsyncClient(verify=site.client_tls(name), trust_env=False)
        return anthropic.AsyncAnthropic(base_url=site.url("private"), api_key="own", http_client=http)

    site.private.answer = [text(f"It is {SSN}")]
    async with caller("doctor") as doctor, caller("nurse") as nurse:
        async with doctor.messages.stream(model="m", max_tokens=9, messages=[user(text(SSN))]) as stream:
            assert await stream.get_final_text() == "It is [REDACTED]"
        assert SSN not in json.dumps(site.private.body)
        file = await doctor.files.upload(file=("a.txt", b"mine", "text/plain"))
        assert await (await doctor.files.download(file.id)).read() == b"mine"
        with pytest.raises(anthropic.NotFoundError):
            await nurse.files.download(file.id)


async def _returns(value):
    return value


def _b64(content):
    return base64.b64encode(content).decode()
