"""Plain WebSockets on the `http` dialect, and what holds for a socket of any dialect."""

import asyncio
import json
import logging

import httpx
import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus
from websockets.frames import Frame, Opcode

from partseal.keys.authority.operations import AuthorityAdmin
from partseal.node import driver, socket_flows, sockets
from tests.support.network import SCAN, edit_policy
from tests.support.outbound import Server
from tests.support.programs import free_port
from tests.support.sockets import KEY, PCM, SSN, ending, picture, speech, until
from tests.support.sockets import site as site
from tests.support.sockets import sockets_home as sockets_home


async def refusal(opening):
    with pytest.raises(InvalidStatus) as refused:
        await opening
    return refused.value.response.status_code, json.loads(refused.value.response.body)["error"]["code"]


async def echoed(socket, *frames):
    for frame in frames:
        await socket.send(frame)
    return [await socket.recv() for _ in frames]


async def with_records(site):
    """Start an edge that also has charts to read, and return what reads one."""
    ehr = {"url": await site.serve("ehr", Server()), "dialect": "http", "routes": ["GET /charts/*"]}
    await site.start("http", {"ehr": ehr})
    client = site._closing(httpx.AsyncClient(headers={"authorization": f"Bearer {site.token}"}, trust_env=False))
    return lambda: client.get(f"http://{site.address}/to/ehr/charts/1")


async def test_text_json_sound_and_pictures_share_a_socket_in_order(site):
    await site.start("http")
    site.private.headers = PCM
    frames = ["Hello there!", speech(), picture(), '{"done":true}', speech(1), "Grüße, room 12", ""]
    async with site.open("private/talk?room=7", PCM | {"cookie": "a=b"}, subprotocols=["chat.v1"]) as socket:
        assert await echoed(socket, *frames) == frames == site.private.frames
        assert socket.subprotocol == "chat.v1"
        await socket.close(4001, f"Bye {SSN}")
    assert await site.private.closed() == (4001, "Bye [REDACTED]")
    (request,) = site.private.requests
    assert (request.path, request.headers["authorization"]) == ("/talk?room=7", f"Bearer {KEY}")
    assert "cookie" not in request.headers and "sec-websocket-extensions" not in request.headers
    labels = {each for entry in await site.entries("agent") for part in entry["parts"] for each in part["types"]}
    assert {"text/plain", "application/json", "audio/pcm", "image/jpeg"} <= labels


async def test_text_is_filtered_across_frames_both_ways(site, monkeypatch):
    monkeypatch.setattr(socket_flows, "HOLD", 600)
    await site.start("http")
    pieces = ["It is 53", "6-90", "-4399, I think!"]
    site.private.answer = lambda frame: pieces if frame.endswith("!") else []
    async with site.open("private/talk") as socket:
        assert "".join(await echoed(socket, *pieces)) == "It is [REDACTED], I think!" == "".join(site.private.frames)


async def test_a_frame_that_could_begin_a_match_waits_only_briefly_and_the_rest_is_still_redacted(site):
    await site.start("http")
    async with site.open("private/talk") as socket:
        assert await echoed(socket, "It is 536-") == ["It is 536-"]
        assert await echoed(socket, "90-4399!") == ["[REDACTED]!"]


async def test_other_frames_do_not_keep_a_text_waiting(site):
    await site.start("http")
    site.private.answer = lambda frame: []
    async with site.open("private/talk") as socket:
        await socket.send("Room 12")
        while not site.private.frames:
            await socket.send("{}")
            await asyncio.sleep(0.05)
    assert site.private.frames[0] == "Room 12"


async def test_what_is_held_back_goes_on_when_its_sender_closes(site, monkeypatch):
    monkeypatch.setattr(socket_flows, "HOLD", 600)
    await site.start("http")
    site.private.answer = lambda frame: []
    async with site.open("private/talk") as socket:
        await socket.send("Room 12")
    assert await site.private.closed() == (1000, "") and site.private.frames == ["Room 12"]


async def test_a_run_of_sound_is_recorded_at_its_start_and_counted_at_its_end(site, monkeypatch):
    await site.start("http")
    site.private.headers, judged, decide = PCM, [], driver.decide
    monkeypatch.setattr(driver, "decide", lambda *given: judged.append(1) or decide(*given))
    frames = [speech(each) for each in range(200)]
    async with site.open("private/talk", PCM) as socket:
        for frame in frames:
            assert await echoed(socket, frame) == [frame]
    await site.private.closed()
    assert len(await site.entries("agent")) <= 6 and len(judged) < 20
    ends = await site.entries("agent", "stream-end")
    assert [(each["direction"], each["detail"]["chunks"]) for each in ends] == [("request", 200), ("reply", 200)]


@pytest.mark.parametrize(
    ("hidden", "rule"),
    [(SCAN, "reader.not-allowed"), (picture(), "reader.not-allowed"), (speech() + b" SSN 536-90-4399 ", "blocked")],
    ids=["scan", "picture", "text"],
)
async def test_a_frame_in_a_decided_run_of_sound_is_still_inspected(site, hidden, rule):
    await site.start("http")
    site.cheap.answer = lambda frame: []
    async with site.open("cheap/talk", PCM) as socket:
        for frame in (*[speech()] * 5, hidden):
            await socket.send(frame)
        _, code, reason = await ending(socket)
    assert code == 1008 and rule in reason
    assert await site.cheap.closed() == (1008, "") and site.cheap.frames == [speech()] * 5
    assert (await site.entries("agent"))[-1]["decision"] == "deny"


async def test_a_files_later_frames_keep_its_label_and_one_notice_stands_for_them(site):
    edit_policy(site, "denied-parts: refuse", "denied-parts: withhold")
    await site.start("http")
    site.cheap.answer = lambda frame: []
    async with site.open("cheap/talk", PCM) as socket:
        for frame in (SCAN[:8000], speech(), speech(), "Done!"):
            await socket.send(frame)
        await until(lambda: "Done!" in site.cheap.frames)
    assert site.cheap.frames == ["[withheld by partseal: reader.not-allowed]", "Done!"]


async def test_the_caller_cannot_say_what_type_the_services_bytes_are(site):
    await site.start("http")
    async with site.open("private/talk", PCM) as socket:
        await socket.send(speech())
        frames, code, reason = await ending(socket)
    assert (frames, code) == ([], 1008) and "part.undeclared" in reason


async def test_a_run_cannot_grow_past_its_max_size(site):
    edit_policy(site, "{media: audio/*}", "{media: audio/*}\n    max-size: 9600")
    await site.start("http")
    site.private.answer = lambda frame: []
    async with site.open("private/talk", PCM) as socket:
        for _ in range(11):
            await socket.send(speech())
        assert (await ending(socket))[1] == 1008
    await site.private.closed()
    assert len(site.private.frames) == 10


async def test_sound_takes_the_label_of_what_the_agent_reads_while_the_socket_is_open(site):
    read_a_chart = await with_records(site)
    site.cheap.headers = PCM
    async with site.open("cheap/talk", PCM) as socket:
        for _ in range(8):
            await echoed(socket, speech())
        assert (await read_a_chart()).status_code == 200
        await socket.send(speech())
        _, code, reason = await ending(socket)
    assert (code, len(site.cheap.frames)) == (1008, 8) and "reader.not-allowed" in reason


async def test_what_the_agent_reads_on_a_socket_labels_its_other_calls(site):
    await site.start("http")
    async with site.open("private/charts/1") as socket:
        await echoed(socket, "Read it out!")
    async with site.open("cheap/talk") as socket:
        await socket.send("It says so!")
        assert (await ending(socket))[1] == 1008 and not site.cheap.frames


async def test_each_frames_destinations_are_judged(site):
    outlet = '{private: {tools: {GET /talk: to}, destinations: {"*.mercy": {org: mercy, clearance: high}}}}'
    edit_policy(site, add=f"passes-on: {outlet}\n")
    edit_policy(site, "confidentiality: low\n    filter", "confidentiality: public\n    filter")
    read_a_chart = await with_records(site)
    async with site.open("private/talk") as socket:
        await read_a_chart()
        await echoed(socket, '{"to":"desk.mercy","say":"hi"}')
        await socket.send('{"to":"desk.other","say":"hi"}')
        assert (await ending(socket))[1] == 1008 and len(site.private.frames) == 1


@pytest.mark.parametrize("order", ["", "per-modality"])
async def test_a_text_waits_for_a_pictures_inspection_only_if_order_is_kept(site, monkeypatch, order):
    await site.start("http")
    go, decide = asyncio.Event(), driver.decide

    async def slowly(call, labelled, to):
        if any("image/jpeg" in each.facts.types for each in labelled.items):
            await go.wait()
        return await decide(call, labelled, to)

    monkeypatch.setattr(driver, "decide", slowly)
    async with site.open("private/talk", {"partseal-order": order}) as socket:
        for frame in (picture(), picture(), "Stop!"):
            await socket.send(frame)
        if order:
            assert await socket.recv() == "Stop!"
        go.set()
        await until(lambda: len(site.private.frames) == 3)
    assert site.private.frames.index("Stop!") == (0 if order else 2)


async def test_an_idle_socket_ends_on_a_stricter_policy_and_not_on_another(site):
    await site.start("http")
    site.cheap.headers = PCM
    async with site.open("cheap/talk", PCM) as socket, site.open("cheap/talk") as texts:
        await echoed(socket, speech())
        await echoed(texts, "Hello!")
        edit_policy(site, "{media: audio/*}", "{media: audio/*}\n    readers: org:mercy\n    derived: none")
        _, code, reason = await ending(socket)
        assert code == 1008 and "reader.not-allowed" in reason
        assert await echoed(texts, "Still here!") == ["Still here!"]


async def test_a_new_filter_applies_across_the_frames_of_an_open_socket(site, monkeypatch):
    monkeypatch.setattr(socket_flows, "HOLD", 600)
    await site.start("http")
    async with site.open("private/talk") as socket:
        await echoed(socket, "Hello!")
        before = site.node("agent").policy.engine
        edit_policy(site, "[us-ssn, email]}", "[us-ssn, email], words: [zebra crossing]}")
        await until(lambda: site.node("agent").policy.engine is not before)
        assert "".join(await echoed(socket, "A zebra cro", "ssing!")) == "A [REDACTED]!"


async def test_an_idle_socket_ends_when_its_caller_is_revoked(site):
    url = await site.in_front("http")
    async with connect(f"{url}/talk", ssl=site.client_tls("agent"), proxy=None) as socket:
        assert await echoed(socket, "Hello!") == ["Hello!"]
        with AuthorityAdmin(site.home) as admin:
            admin.revoke("agent")
        _, code, reason = await ending(socket)
    assert code == 1008 and "principal.revoked" in reason and (await site.private.closed())[0] == 1008


async def test_an_idle_socket_ends_when_its_callers_credential_expires(site, monkeypatch):
    calls, flow = [], sockets.Flow
    monkeypatch.setattr(sockets, "Flow", lambda call, *rest: calls.append(call) or flow(call, *rest))
    url = await site.in_front("http")
    async with connect(f"{url}/talk", ssl=site.client_tls("agent"), proxy=None) as socket:
        await echoed(socket, "Hello!")
        assert all(call.expires < float("inf") for call in calls)
        calls[0].expires = 0
        _, code, reason = await ending(socket)
    assert code == 1008 and "credential.expired" in reason


async def test_a_server_learns_its_caller_and_its_frames_are_judged_for_that_caller(site):
    url = await site.in_front("http")
    site.private.answer = lambda frame: [f"It is {SSN}!", picture()]
    headers = {"partseal-caller": "agent", "x-other": "no"}
    async with connect(f"{url}/talk", ssl=site.client_tls("cheap"), proxy=None, additional_headers=headers) as socket:
        await socket.send("Hello!")
        frames, code, _ = await ending(socket)
    assert (frames, code) == (["It is [REDACTED]!"], 1008)
    assert site.private.requests[0].headers["partseal-caller"] == "cheap"
    assert "x-other" not in site.private.requests[0].headers


async def test_what_a_server_reads_from_one_caller_stays_with_that_socket(site):
    url = await site.in_front("http")
    site.private.answer = lambda frame: ["Seen!"]
    for name, frame in (("agent", picture()), ("cheap", "Hello!")):
        async with connect(f"{url}/talk", ssl=site.client_tls(name), proxy=None) as socket:
            assert await echoed(socket, frame) == ["Seen!"]
    replies = [each for each in await site.entries("private") if each["direction"] == "reply"]
    assert ["photo" in json.dumps(each["parts"]) for each in replies] == [True, False]


async def test_an_edge_reaches_a_server_behind_a_gateway_over_tls_and_no_other_in_its_place(site):
    await site.in_front("http")
    server, service = site.private, {"url": site.url("private"), "dialect": "http", "routes": ["GET /talk"]}
    await site.start("http", {"private": service, "cheap": service})
    async with site.open("private/talk") as socket:
        assert await echoed(socket, "Hello!", picture()) == server.frames
    assert await refusal(site.open("cheap/talk")) == (502, "upstream.unreachable")


async def test_the_outbound_listener_still_wants_the_token_over_tls(site):
    await site.start("http")
    opening = connect(f"wss://{site.address}/to/private/talk", ssl=site.trust(), proxy=None)
    assert await refusal(opening) == (401, "token.missing")


async def test_empty_fragments_and_unread_pongs_do_not_pile_up(site):
    url = await site.in_front("http")
    async with connect(f"{url}/talk", ssl=site.client_tls("agent"), proxy=None) as socket:
        (connection,) = site.listeners["private"]._connections
        protocol = connection._websocket
        protocol.pause_writing()
        pong = await socket.ping()
        for opcode, data in ((Opcode.TEXT, b"a"), *[(Opcode.CONT, b"")] * 100, (Opcode.CONT, b"b")):
            socket.transport.write(Frame(opcode, data, fin=False).serialize(mask=True))
        await until(lambda: b"".join(protocol.frames) == b"ab")
        protocol.resume_writing()
        assert len(protocol.frames) == 1
        await until(lambda: site.private.connections)
        await site.private.connections[0].send("Hello!")
        assert await socket.recv() == "Hello!" and not pong.done()
        socket.transport.abort()


async def test_a_read_at_another_worker_labels_the_next_frame(site):
    read_a_chart = await with_records(site)
    services, address = site.gateways["agent"]._config.services, f"127.0.0.1:{free_port()}"
    await site.gateway("agent", at="second", outbound_listen=address, services=services)
    site.cheap.headers = PCM
    opening = connect(f"ws://{address}/to/cheap/talk?key={site.token}", additional_headers=PCM, proxy=None)
    async with opening as socket:
        for _ in range(8):
            await echoed(socket, speech())
        await read_a_chart()
        await socket.send(speech())
        assert (await ending(socket))[1] == 1008 and len(site.cheap.frames) == 8


async def test_only_the_nodes_own_agent_reaches_its_services(site):
    await site.start("http")
    site.listeners["agent"].takes_sockets = True
    with pytest.raises(InvalidStatus, match="404"):
        await connect(f"{site.url('agent', 'wss')}/to/private/talk", ssl=site.client_tls("cheap"), proxy=None)
    assert not site.private.requests


async def test_a_handshake_needs_the_token_a_listed_route_and_a_listed_origin(site):
    await site.start("http", websocket_origins=["HTTPS://App.example:443/"])
    assert await refusal(site.open("private/talk", {"authorization": "Bearer no"})) == (401, "token.missing")
    assert await refusal(site.open("private/admin")) == (404, "route.unknown")
    for origin in ("https://evil.example", "null", "https://app.example.evil.example", "http://app.example"):
        assert await refusal(site.open("private/talk", origin=origin)) == (403, "origin.not-allowed")
    assert not site.private.requests
    async with site.open("private/talk", origin="https://app.example") as socket:
        assert await echoed(socket, "Hello!") == ["Hello!"]


async def test_no_page_may_open_a_socket_by_default(site):
    url = await site.in_front("http")
    opening = connect(f"{url}/talk", ssl=site.client_tls("agent"), proxy=None, origin="https://app.example")
    assert await refusal(opening) == (403, "origin.not-allowed")


async def test_the_token_may_come_in_the_query_or_a_subprotocol_and_goes_no_further(site, caplog):
    await site.start("http")
    caplog.set_level(logging.DEBUG, "uvicorn.error")
    ways = {f"?key={site.token}": None, "": ["chat", f"bearer.{site.token}"]}
    for query, subprotocols in ways.items():
        async with site.open(f"private/talk{query}", {"authorization": ""}, subprotocols=subprotocols) as socket:
            await echoed(socket, "Hello!")
    assert len(site.private.requests) == 2
    assert site.token not in caplog.text + "".join(f"{each.path}{each.headers}" for each in site.private.requests)


@pytest.mark.parametrize("place", ["frame", "reason"])
async def test_the_real_key_never_reaches_the_agent(site, place):
    await site.start("http")
    async with site.open("private/talk") as socket:
        await until(lambda: site.private.connections)
        (service,) = site.private.connections
        await (service.send(f"Bad key {KEY}") if place == "frame" else service.close(1008, f"Bad key {KEY}"))
        frames, code, reason = await ending(socket)
    assert (frames, code) == ([], 1011) and "reply.holds-key" in reason


async def test_a_services_status_goes_back_and_its_redirect_is_not_followed(site):
    await site.start("http")

    def answer(status, **headers):
        def handshake(connection):
            (response := connection.respond(status, f"Bad key {KEY}")).headers.update(headers)
            return response

        site.private.handshake = handshake

    answer(429)
    assert await refusal(site.open("private/talk")) == (429, "upstream.refused")
    answer(307, location="/elsewhere")
    assert await refusal(site.open("private/talk")) == (502, "upstream.refused")
    assert [each.path for each in site.private.requests] == ["/talk"] * 2


async def test_a_cut_off_is_not_taken_for_an_end(site):
    await site.start("http")
    async with site.open("private/talk") as socket:
        await echoed(socket, "Hello!")
        site.private.connections[0].transport.abort()
        assert (await ending(socket))[1] == 1011
    async with site.open("private/talk") as socket:
        await echoed(socket, "Hello!")
        socket.transport.abort()
    assert (await site.private.closed())[0] == 1011


async def test_frames_are_bounded_both_ways_however_they_are_cut(site):
    await site.start("http", limits={"max_frame": 1000})
    site.private.answer = lambda frame: [frame * 2]
    for sent, code in ((["a " * 200] * 3, 1009), ("a " * 600, 1009), (["a " * 100, "", "b!" * 200], 1011)):
        async with site.open("private/talk") as socket:
            await asyncio.gather(socket.send(sent), return_exceptions=True)
            assert (await ending(socket))[:2] == ([], code)
    assert site.private.frames == ["a " * 100 + "b!" * 200]
    assert ["body.too-large"] in [each.get("rules") for each in await site.entries("agent")]


async def test_compression_is_never_agreed_to_and_a_compressed_frame_ends_the_socket(site):
    await site.start("http")
    async with site.open("private/talk", compression="deflate") as socket:
        assert not socket.protocol.extensions
        frame = bytearray(Frame(Opcode.TEXT, b"\x4a\x04\x00").serialize(mask=True))
        frame[0] |= 0x40
        socket.transport.write(frame)
        assert (await ending(socket))[1] == 1002 and not site.private.frames


async def test_a_text_frame_must_be_utf_8(site):
    await site.start("http")
    async with site.open("private/talk") as socket:
        await socket.send(b"\xff\xfe", text=True)
        assert (await ending(socket))[1] == 1007 and not site.private.frames


async def test_under_another_server_a_gateway_refuses_sockets(site):
    await site.in_front("http")
    sent = asyncio.Queue()
    await site.gateways["private"]({"type": "websocket", "path": "/talk"}, lambda: asyncio.sleep(0), sent.put)
    assert sent.get_nowait() == {"type": "websocket.close", "code": 1008} and not site.private.requests


async def test_a_caller_that_does_not_read_slows_the_service(site):
    await site.start("http")
    site.private.headers, frame, sent = PCM, speech() * 200, 0
    async with site.open("private/talk", max_queue=1) as socket:
        await until(lambda: site.private.connections)
        (service,) = site.private.connections
        while (await asyncio.wait([sending := asyncio.create_task(service.send(frame))], timeout=0.5))[0]:
            sent += 1
            assert sent * len(frame) < 64 << 20
        assert all([await socket.recv() == frame for _ in range(sent + 1)])
        await sending


async def test_a_slow_reader_slows_the_sender_and_loses_nothing(site):
    await site.start("http")
    site.private.answer, frame, sent = lambda frame: [], speech() * 200, 0
    site.private.reads.clear()
    async with site.open("private/talk", PCM) as socket:
        # Once a send has waited, everything between the two is full.
        while (await asyncio.wait([sending := asyncio.create_task(socket.send(frame))], timeout=0.5))[0]:
            sent += 1
            assert sent * len(frame) < 64 << 20
        site.private.reads.set()
        await sending
        await until(lambda: len(site.private.frames) == sent + 1)


async def test_sockets_count_as_streams_and_an_unused_one_is_closed(site):
    await site.start("http", limits={"max_streams": 1})
    async with site.open("private/talk"):
        assert await refusal(site.open("private/talk")) == (429, "streams.too-many")
    await site.stop("agent")
    await site.start("http", limits={"stream_idle_timeout": 0.2})
    async with site.open("private/talk") as socket:
        assert (await ending(socket))[1] == 1001


async def test_a_node_that_stops_closes_both_sides_and_records_the_counts(site):
    await site.start("http")
    async with site.open("private/talk") as socket:
        await echoed(socket, *["Again!"] * 6)
        await site.stop("agent")
        assert (await ending(socket))[1] == 1012 and (await site.private.closed())[0] in (1001, 1012)
    assert len(await site.entries("agent", "stream-end")) == 2


async def test_a_dialect_without_sockets_refuses_them(site):
    await site.start("anthropic")
    with pytest.raises(InvalidStatus, match="404"):
        await site.open("private/v1/messages")
    assert not site.private.requests
