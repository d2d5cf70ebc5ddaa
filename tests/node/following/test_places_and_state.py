"""Labels follow wherever partseal plugs in, across workers, replicas and restarts. What is lost is refused."""

import asyncio
import shutil
import sqlite3
from contextlib import ExitStack, closing

import pytest

from partseal import PartsealMiddleware
from partseal.adapters.server import lifespan
from partseal.keys.home import Folder
from partseal.node.contexts import key_of, work_of
from tests.support.journeys import Map, job
from tests.support.network import Agent, answer_of, message, refusal, rpc, task_of, text
from tests.support.places import with_lifespan
from tests.support.proxies import behind_envoy
from tests.support.valkey import Valkey
from tests.support.ward import FLAG, SUMMARY, WORKING, Calls, Played

DENIED, LOST = (403, "reader.not-allowed"), (503, "context.lost")
REFERRAL = text("left wrist, see today", content_category="referral")


async def test_middleware_links_a_transports_calls_with_no_trace_header(own_ward):
    ward = own_ward
    agent = ward.agents["doctor"] = Played()
    app = PartsealMiddleware(with_lifespan(agent), home=ward.home, name="doctor", **await ward.calling_out("doctor"))
    await ward.keep("doctor", lifespan.running(app))
    await ward.serve("doctor", app, ward.server_tls("doctor"))
    vendor = await ward.edge("vendor")
    client = ward.sealing("doctor", "vendor")

    async def send(turn, headers=None):
        sending = client.post("/", json=message(text(SUMMARY)), headers=headers)
        return await asyncio.create_task(sending, context=turn.variables.copy())

    read, clean = await ward.after_a_chart(), await ward.turn()
    assert refusal(await send(read)) == refusal(await send(read, clean.headers)) == DENIED and not vendor.calls
    task_of(await send(clean))
    assert refusal(await read.reply(text(SUMMARY))) == refusal(await send(read)) == DENIED

    # What comes back through the transport goes into the work that sent it.
    vendor.answer = lambda _: [text("for you alone", security={"readers": "id:doctor"})]
    task_of(await send(clean))
    assert refusal(await clean.reply(text(SUMMARY))) == DENIED


async def test_a_client_with_only_a_transport_has_one_session_that_outlives_it(own_ward):
    ward = own_ward
    (await ward.edge("radiologist")).answer = lambda _: [REFERRAL]
    await ward.edge("vendor")
    async with ward.sealing("nurse", "vendor") as to_vendor, ward.sealing("nurse", "radiologist") as to_radiologist:
        task_of(await to_vendor.post("/", json=message(text("hello"))))
        task_of(await to_radiologist.post("/", json=message(text("any referrals?"))))
        assert refusal(await to_vendor.post("/", json=message(text(SUMMARY)))) == DENIED
    assert refusal(await ward.sealing("nurse", "vendor").post("/", json=message(text(SUMMARY)))) == DENIED


async def test_envoy_gives_the_agent_its_trace_and_judges_replies_by_what_was_read(own_ward):
    ward = own_ward
    agent = ward.agents["radiologist"] = Played()
    await behind_envoy(ward, agent, **await ward.calling_out("radiologist"))
    client = ward.client("desk", "proxy")
    read, clean = await ward.after_a_chart(client, to="radiologist"), await ward.turn(client, to="radiologist")
    assert not await read.is_free() and await clean.is_free()
    assert refusal(await read.reply(text(SUMMARY))) == DENIED
    assert answer_of(await clean.reply(text("hello"))) == [text("hello")]


@pytest.mark.parametrize("sharing", ["a file", "Valkey"])
async def test_two_gateways_of_one_agent_share_reads_unfinished_work_and_budgets(own_ward, tmp_path, sharing):
    ward = own_ward
    with ExitStack() as running:
        settings = {"state": running.enter_context(Valkey(tmp_path)).url} if sharing == "Valkey" else {}
        await ward.start("doctor", **settings)
        await ward.start("doctor", "other", **settings)
        there = ward.calls(at="other")
        turn, clean = await ward.turn(), await ward.turn()
        await Calls(there.client, turn.headers).read_chart()
        assert not await turn.is_free() and not await there.is_free()
        assert await Calls(there.client, clean.headers).is_free()
        assert refusal(await turn.reply(text(SUMMARY))) == DENIED
        assert refusal(await ward.fetch("desk", "GetTask", "other", id=turn.task)) == DENIED

        turns = [await ward.turn(at=at, contextId=turn.context) for at in ("doctor", "other") * 3]
        released = [(await each.reply({"data": FLAG})).status_code for each in turns[:2]]
        at_once = await asyncio.gather(*(each.reply({"data": FLAG}) for each in turns[2:]))
        assert released == [200, 200] and sum(each.status_code == 200 for each in at_once) <= 1
        await ward.finish_turns()
        for name in ("doctor", "other"):
            await ward.stop(name)


@pytest.mark.parametrize("fate", ["kept", "emptied", "gone back"])
async def test_a_restart_keeps_every_read_and_a_store_that_lost_some_refuses_their_contexts(own_ward, tmp_path, fate):
    ward, database = own_ward, Folder.find(own_ward.home, "doctor").state_db
    await ward.start("doctor")
    turn = await ward.turn()
    task_of(await turn.reply(state=WORKING))
    with closing(sqlite3.connect(database)) as live, closing(sqlite3.connect(tmp_path / "older.db")) as older:
        live.backup(older)
    await turn.read_chart()
    turn.as_task(text(SUMMARY))
    await ward.stop("doctor")
    for path in database.parent.glob(f"{database.name}*") if fate != "kept" else ():
        path.unlink()
    if fate == "gone back":
        shutil.copy(tmp_path / "older.db", database)
    await ward.start("doctor")

    for calls in (Calls(ward.calls().client, turn.headers), ward.calls()):
        response = await calls.model("public-model")
        status, rule = DENIED if fate == "kept" else LOST
        assert response.status_code == status and rule in response.text
    client = ward.plain("desk", "doctor")
    fetched = await client.post("/", json=rpc("GetTask", {"id": turn.task}))
    assert SUMMARY not in fetched.text and not ward.services["public-model"].calls
    assert fate == "emptied" or refusal(fetched) == (DENIED if fate == "kept" else LOST)
    if fate != "kept":
        calls = len(ward.agents["doctor"].calls)
        assert "error" in (await client.post("/", json=message(text("and?"), contextId=turn.context))).json()
        assert len(ward.agents["doctor"].calls) == calls


async def test_a_context_that_is_gone_refuses_its_task_and_its_work(own_ward):
    ward = own_ward
    await ward.start("doctor")
    first = await ward.after_a_chart()
    await first.reply(text(SUMMARY))
    later = await ward.turn(contextId=first.context)
    await ward.node("doctor").store.delete(key_of("doctor", work_of(first.headers["traceparent"])))
    assert refusal(await ward.client("desk").post("/", json=message(text("more"), contextId=first.context))) == LOST
    assert refusal(await ward.fetch("desk", "GetTask", id=first.task)) == LOST
    assert (await later.model("public-model")).status_code == 503 and refusal(await later.reply(text(SUMMARY))) == LOST


async def test_a_context_lasts_as_long_as_its_owner_keeps_the_session(own_ward):
    ward = own_ward
    await ward.start("doctor")
    first = await ward.after_a_chart()
    await first.reply()

    async def expiry():
        await ward.node("doctor").store.tick()
        with closing(sqlite3.connect(Folder.find(ward.home, "doctor").state_db)) as state:
            rows = state.execute("SELECT key, value FROM maps WHERE field = 0")
            (found,) = (value for key, value in rows if key.endswith(first.context.encode()))
        return found

    # A message that is refused renews the session too.
    before, denied = await expiry(), message({"raw": "AAAA", "mediaType": "audio/wav"}, contextId=first.context)
    assert (await ward.client("desk").post("/", json=denied)).status_code == 403
    assert await expiry() > before


async def test_an_agent_that_remembers_has_one_context(own_ward):
    ward = own_ward
    await ward.start("diarist")
    earlier = await ward.turn(to="diarist")
    await (await ward.after_a_chart("nurse", to="diarist")).reply()
    later = await ward.turn(to="diarist")
    assert not await later.is_free()
    assert refusal(await earlier.reply(text(SUMMARY))) == refusal(await later.reply(text(SUMMARY))) == DENIED
    assert not await ward.calls("diarist").is_free()
    assert (await ward.client("desk", "diarist").get("/.well-known/agent-card.json")).json()["name"] == "agent"


async def test_a_tool_server_behind_an_edge_cannot_tell_in_a_notification_what_it_read(own_ward):
    ward, tools = own_ward, Agent()

    async def report(call):
        await Calls(ward.calls().client, {"traceparent": tools.headers[-1]["traceparent"]}).read_chart()
        note = b'{"jsonrpc":"2.0","method":"notifications/message","params":{"level":"info","data":"%s"}}'
        return 200, {"content-type": "text/event-stream"}, b"data: %s\n\n" % (note % SUMMARY.encode())

    tools.script = report
    await ward.edge("doctor", tools, upstream_dialect="mcp", **await ward.calling_out("doctor"))
    headers = {"accept": "application/json, text/event-stream", "partseal-purpose": "treatment"}
    for caller, gets in (("nurse", True), ("desk", False)):
        response = await ward.client(caller).post("/", json=rpc("tools/call", {"name": "sum"}), headers=headers)
        assert (SUMMARY in response.text) is gets, response.text


async def test_what_an_agent_sent_from_one_context_marks_another_that_fetches_it_back(own_ward):
    ward, peer = own_ward, Agent()
    await ward.serve("radiologist", peer, ward.server_tls("radiologist"))
    await ward.start("doctor", peers=ward.urls("radiologist"), routes={})
    task = task_of(await (await ward.after_a_chart()).send("radiologist"))
    del peer.tasks[task["id"]]["artifacts"]
    other = await ward.turn()
    fetched = await other.post("radiologist/", rpc("GetTask", {"id": task["id"]}), {"a2a-version": "1.0"})
    assert SUMMARY in fetched.text and not await other.is_free()


async def test_a_transformers_release_lifts_a_declaration_that_matches_by_origin(own_ward):
    ward = own_ward
    links = Map(
        ward, [("archive", "deidentifier", 1), ("deidentifier", "vendor", 1)], accepts={"vendor": ["text/plain"]}
    )
    (await ward.edge("deidentifier", **links("deidentifier"))).answer = lambda _: [text("somebody broke a wrist")]
    await ward.start("vendor")
    letter = {"text": "Ms Rivera broke her wrist", "mediaType": "text/markdown"}
    async with ward.sealing("archive", "vendor") as client:
        assert refusal(await client.post("/", json=message(letter))) == DENIED

    turn = await ward.turn(ward.sealing("archive", "vendor", **links("archive")), letter, to="vendor")
    assert turn.sent["parts"] == [text("somebody broke a wrist")]
    (release,) = await ward.entries("deidentifier", "release")
    assert release["detail"]["release"] == "anonymous"
    # What the release leaves follows in its turn.
    assert not await turn.is_free()

    client = ward.sealing("archive", "deidentifier")
    assert answer_of(await client.post("/", json=job("deidentify", letter))) == [text("somebody broke a wrist")]


async def test_a_transformers_calls_carry_its_input_and_so_do_its_later_outputs_if_it_remembers(own_ward):
    ward, transformer = own_ward, Agent()

    async def ask_a_model(call):
        for headers in ({"traceparent": transformer.headers[-1]["traceparent"]}, {}):
            await Calls(ward.calls("scribe").client, headers).model("public-model")
        return transformer.usual(call)

    async def rewrite(caller, part):
        return await ward.sealing(caller, "scribe").post("/", json=job("rewrite", part))

    transformer.script = ask_a_model
    await ward.edge("scribe", transformer, **await ward.calling_out("scribe"))
    task_of(await rewrite("desk", text("hello")))
    assert len(ward.services["public-model"].calls) == 2
    assert answer_of(await rewrite("nurse", REFERRAL)) == [text("noted")]
    assert len(ward.services["public-model"].calls) == 2
    assert refusal(await rewrite("desk", text("hello"))) == DENIED
