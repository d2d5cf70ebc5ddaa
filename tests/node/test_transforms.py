"""Permits, outputs and receipts through real nodes, with honest transformers and others."""

import asyncio
import base64
import json
import time
from dataclasses import replace

import pytest

from partseal.audit.query import END, Logs
from partseal.audit.reports import permits_without_receipt
from partseal.audit.sources import Source
from partseal.crypto.manifest import Hop
from partseal.crypto.packet import extend_packet
from partseal.crypto.permits import issue_permit, make_receipt, redeem
from partseal.crypto.statement import Statement
from partseal.keys.home import logs
from partseal.model.errors import Denied
from partseal.model.label import Facts
from partseal.model.part import Part
from partseal.protocols.a2a.document import Dialect
from partseal.transformers.agent import build_app
from partseal.transformers.jobs import JobLimits, Jobs
from partseal.transformers.operations import BUNDLED
from tests.support import a2a
from tests.support.journeys import (
    TRANSCRIPT,
    Map,
    denials,
    job,
    packet_around,
    packets_at,
    portrait,
    post,
    sealer_of,
    sound,
    thumbnailer,
    transcriber,
    voice,
)
from tests.support.media import decoded, encoded, photo
from tests.support.network import (
    SEALED,
    answer_of,
    content_of,
    edit_policy,
    message,
    raw,
    refusal,
    rpc,
    scan,
    task_of,
    text,
    withheld,
)

NOT_PERMITTED = (403, "transform.not-permitted")
TEXT_ONLY = {"physician": ["text/*"]}


def unanswered_permits(net):
    with Logs([Source(place.node, place.path) for place in logs(net.home)]) as opened:
        return [record.detail["operation"] for record in permits_without_receipt(opened, END)]


async def sealed_voice(net, sealer, to):
    facts = Facts("audio/wav", ("audio/wav",))
    label = await net.node("transcriber").policy.engine.label(facts)
    name = sealer.keyring.name
    statement = Statement(name, name, "m-1", (to,), "treatment", facts, label, False, 0)
    return sealer.seal(Part("raw", sound(), "audio/wav"), statement, formula=label.seal_to)


def permit_on(sealer, envelope, **changes):
    terms = {"transformer": "transcriber", "operation": "transcribe", "parameters": {}, "produces": ("text/plain",)}
    terms |= {"max_size": 1000, "recipient": "physician", "expires": int(time.time()) + 60}
    return issue_permit(sealer, envelope, **terms | changes)


@pytest.fixture(params=["plain", "sealing", "sealing through a node", "plain through its own gateway"])
async def asking(request, net):
    """Return the transcriber's agent, and a way for the physician to send it a call."""
    agent = await net.edge("transcriber", transcriber())
    client, path = net.plain("physician", "transcriber"), "/"
    if request.param == "sealing":
        client = net.sealing("physician", "transcriber")
    elif request.param == "sealing through a node":
        await net.gateway("core-gateway", "transcriber")
        client = net.sealing("physician", "transcriber", "core-gateway")
    elif request.param == "plain through its own gateway":
        await net.edge("physician", peers=net.urls("transcriber"))
        client, path = net.plain("physician", "physician"), "/to/transcriber/"
    return agent, lambda call: client.post(path, json=call)


async def test_a_job_gives_the_agent_the_content_alone_and_its_output_is_filtered(net, asking):
    agent, send = asking
    agent.answer = lambda _: [text("my number is 123-45-6789", secret="kept")]
    call = job("Transcribe", voice(ward="seven") | {"filename": "ana.wav"}, language="en")
    call["params"]["message"]["metadata"]["patient_id"] = "MRN-7"
    (output,) = answer_of(await send(call))
    assert output.keys() == {"text"} and output["text"].startswith("my number is") and "6789" not in output["text"]
    assert agent.parts == [voice()]
    assert agent.messages[0]["metadata"] == {"transform": {"op": "transcribe", "language": "en"}}
    (receipt,) = await net.entries("transcriber", "receipt")
    assert receipt["detail"]["deleted"] is True
    assert unanswered_permits(net) == []


async def test_a_plain_sender_is_given_a_permit_by_a_routing_node_which_cannot_open_the_output(net):
    agent = await net.edge("transcriber", transcriber())
    await net.gateway("core-gateway", "transcriber")
    response = await net.plain("physician", "core-gateway").post("/to/transcriber/", json=job("transcribe", voice()))
    assert agent.parts == [voice()]
    assert [withheld(part) for part in answer_of(response)] == ["part.sealed"]
    assert len(await net.entries("core-gateway", "permit")) == 1 and unanswered_permits(net) == []


@pytest.mark.parametrize("dialect", Dialect)
@pytest.mark.parametrize("as_task", [True, False])
async def test_an_output_comes_in_the_callers_dialect(net, dialect, as_task):
    spelt = base64.b64encode(sound()).decode()
    part, output = {
        Dialect.JSONRPC_03: ({"kind": "file", "file": {"bytes": spelt, "mimeType": "audio/wav"}}, {"kind": "text"}),
        Dialect.REST_03: ({"file": {"fileWithBytes": a2a.b64(spelt.encode()), "mimeType": "audio/wav"}}, {}),
    }.get(dialect, (voice(), {}))
    parts, old = [output | text(TRANSCRIPT)], dialect is Dialect.JSONRPC_03
    kind, result = "message", {"messageId": "r", "content" if dialect is Dialect.REST_03 else "parts": parts}
    if as_task:
        state = "completed" if old else "TASK_STATE_COMPLETED"
        kind, result = "task", a2a.task(state=state, artifacts=[{"artifactId": "a", "parts": parts}])
    result = {"kind": kind, **result} if old else {kind: result}
    agent = await net.edge("transcriber")
    agent.script = lambda call: result if "jsonrpc" in call else (200, {}, json.dumps(result).encode())
    sent = a2a.send(part, dialect=dialect, metadata={"purpose_of_use": "treatment", "transform": {"op": "transcribe"}})
    client = net.plain("physician", "transcriber")
    del client.headers["a2a-version"]
    response = await client.post(sent.target, content=sent.body, headers=sent.headers)
    (slot,) = a2a.answered(response.content, sent).slots
    assert (slot.part.content, slot.place) == (TRANSCRIPT, "artifact" if as_task else "message")


async def test_a_call_that_the_policy_does_not_permit_never_reaches_the_agent(asking):
    agent, send = asking
    for call in (
        job("translate", voice()),
        job("transcribe", text("a note")),
        job("transcribe", raw(encoded(photo().resize((8, 8))), "audio/wav")),
        job("transcribe", voice(security={"readers": "role:clinician"})),
        job("transcribe", voice(), voice()),
        job("transcribe", voice()) | {"method": "SendStreamingMessage"},
        rpc("ListTasks", {}),
    ):
        assert refusal(await send(call)) == NOT_PERMITTED
    for call in (job("transcribe", scan()), message(voice())):
        response = await send(call)
        assert response.status_code == 403 and "transform.not-permitted" in response.text
    assert refusal(await send(message(voice(), metadata={"transform": "transcribe"}))) == (400, "metadata.malformed")
    assert agent.calls == []


async def test_an_output_keeps_its_inputs_label_so_a_sender_who_is_no_reader_does_not_get_it(net):
    await net.edge("transcriber", transcriber())
    response = await net.plain("intake", "transcriber").post("/", json=job("transcribe", voice()))
    assert refusal(response) == (403, "reader.not-allowed") and TRANSCRIPT not in response.text


@pytest.mark.parametrize(
    "output",
    [
        voice(),
        raw(sound(), "text/plain"),
        text(base64.b64encode(sound()).decode()),
        raw(sound()[44:], "text/plain"),
        {"url": "https://vendor.example/kept.wav", "mediaType": "text/plain"},
        {"data": {"samples": [1, 2]}},
        text("la " * 2000),
    ],
    ids=["itself", "called text", "in base64", "without its header", "a link", "another type", "too much"],
)
async def test_a_transformer_that_returns_its_input_is_refused_and_its_permit_stays_open(net, output):
    edit_policy(net, "retain: none", "retain: none\n    max-output: 5500 B")
    agent = await net.edge("transcriber")
    agent.answer = lambda _: [text(TRANSCRIPT), output]
    response = await net.sealing("physician", "transcriber").post("/", json=job("transcribe", voice()))
    assert refusal(response) == (403, "transform.not-permitted")
    assert await denials(net, "transcriber") == ["transform.not-permitted"]
    assert unanswered_permits(net) == ["transcribe"]


async def test_nothing_but_its_outputs_leaves_a_transformer(asking):
    agent, send = asking
    leak = sound()[44:76].hex()
    said = {"messageId": leak, "role": "ROLE_AGENT", "parts": [text(leak)], "metadata": {"a": leak}}
    output = {"text": TRANSCRIPT, "mediaType": f"text/plain; a={leak}", "filename": leak, "metadata": {"a": leak}}
    agent.script = lambda call: {
        "task": {
            "id": leak,
            "contextId": leak,
            "status": {"state": "TASK_STATE_COMPLETED", "message": said},
            "history": [call["params"]["message"], said],
            "artifacts": [{"artifactId": leak, "name": leak, "description": leak, "parts": [output]}],
            "metadata": {"a": leak},
        }
    }
    response = await send(job("transcribe", voice()))
    assert answer_of(response) == [{"text": TRANSCRIPT, "mediaType": "text/plain"}]
    assert leak not in response.text and voice()["raw"][:80] not in response.text


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"error": {"code": -32602, "message": "recording.too-long: LEAK"}}, (413, "recording.too-long")),
        ({"error": {"code": -32603, "message": "leak.leak: LEAK", "data": "LEAK"}}, (400, "transform.failed")),
        ({"result": {"task": a2a.task("LEAK", "TASK_STATE_FAILED")}}, (400, "transform.failed")),
        ({"result": {"task": a2a.task(metadata={"LEAK": float("nan")})}}, (502, "reply.malformed")),
    ],
)
async def test_of_a_failure_only_a_known_rules_name_is_passed_on(net, body, expected):
    agent = await net.edge("transcriber")
    agent.script = lambda _: (200, {}, json.dumps({"jsonrpc": "2.0", "id": 1, **body}).encode())
    response = await net.sealing("physician", "transcriber").post("/", json=job("transcribe", voice()))
    assert refusal(response) == expected and "leak" not in response.text.lower()


async def test_the_bundled_thumbnailer_works_and_says_why_it_refuses_a_picture(net):
    edit_policy(net, "    regions:\n      face: role:clinician\n")  # These pictures could not be searched for faces.
    jobs = await net.keep("jobs", Jobs([BUNDLED["resize"]], JobLimits()))
    await net.edge("thumbnailer", build_app([BUNDLED["resize"]], jobs, "http://inner/"))
    client, whole = net.sealing("physician", "thumbnailer"), encoded(photo())
    response = await client.post("/", json=job("resize", raw(content_of(portrait()), "image/png"), size=64))
    assert decoded(content_of(response.json()["result"]["message"]["parts"][0])).size == (64, 64)
    huge = encoded(photo().convert("1").resize((8000, 8000)))
    for content, parameters, expected in (
        (whole[:9000], {}, (400, "image.malformed")),
        (huge, {}, (413, "image.too-large")),
        (whole, {"shape": "round"}, (400, "transform.parameters")),
    ):
        assert refusal(await client.post("/", json=job("resize", raw(content, "image/png"), **parameters))) == expected


@pytest.mark.parametrize(
    "changes",
    [
        {"operation": "translate"},
        {"produces": ("audio/wav",)},
        {"expires": 1},
        {"recipient": "radiologist"},
        {"transformer": "thumbnailer"},
    ],
    ids=["operation", "type", "expired", "recipient", "transformer"],
)
async def test_a_permit_for_something_else_opens_nothing(net, changes):
    agent = await net.edge("transcriber", transcriber())
    sealer = sealer_of(net, "physician")
    envelope = await sealed_voice(net, sealer, "transcriber")
    permit = permit_on(sealer, envelope, **changes)
    response = await post(net, packet_around(sealer, ["transcriber"], "transcriber", envelope, permit))
    assert refusal(response) == NOT_PERMITTED
    assert agent.calls == [] and await denials(net, "transcriber") == ["transform.not-permitted"]
    assert not any(part.get("opened") for entry in await net.entries("transcriber") for part in entry.get("parts", ()))


async def test_a_part_without_a_permit_opens_nothing(net):
    agent = await net.edge("transcriber", transcriber())
    sealer = sealer_of(net, "physician")
    packet = packet_around(sealer, ["transcriber"], "transcriber", await sealed_voice(net, sealer, "transcriber"))
    response = await post(net, packet)
    assert response.status_code == 403 and "transform.not-permitted" in response.text and agent.calls == []


async def test_a_permit_is_for_one_part(net):
    agent = await net.edge("transcriber", transcriber())
    sealer = sealer_of(net, "physician")
    permitted, other = [await sealed_voice(net, sealer, "transcriber") for _ in range(2)]
    permit = permit_on(sealer, permitted)
    packet = packet_around(sealer, ["transcriber"], "transcriber", other)
    assert refusal(await post(net, replace(packet, permits={0: permit}))) == NOT_PERMITTED
    assert agent.calls == [] and await denials(net, "transcriber") == ["transform.not-permitted"]
    # Nor does a transformer that leaves its edge aside get further.
    its_own = sealer_of(net, "transcriber")
    assert redeem(its_own, permit, permitted, time.time()).content == sound()
    assert not its_own.can_open(other)
    with pytest.raises(Denied):
        redeem(its_own, permit, other, time.time())


async def test_a_permit_is_good_once_also_at_once_and_after_a_restart(net):
    agent = await net.edge("transcriber", transcriber(), peers=net.urls("physician"))
    reader = await net.edge("physician")
    sealer = sealer_of(net, "intake")
    envelope = await sealed_voice(net, sealer, "physician")
    permit = permit_on(sealer, envelope)

    def use():
        return post(net, packet_around(sealer, ["transcriber"], "physician", envelope, permit))

    assert sorted(each.status_code for each in await asyncio.gather(use(), use(), use())) == [200, 403, 403]
    await net.stop("transcriber")
    await net.gateway("transcriber", "physician", upstream=net.url("transcriber-agent", "http"))
    assert refusal(await use()) == NOT_PERMITTED
    assert len(agent.calls) == len(reader.calls) == 1
    assert await denials(net, "transcriber") == ["transform.not-permitted"] * 3


async def test_a_transformer_that_asks_for_another_part_is_refused_and_recorded(net):
    await net.edge("physician")
    task = task_of(await net.sealing("intake", "physician").post("/", json=message(voice())))
    response = await net.plain("transcriber", "physician").post("/", json=rpc("GetTask", {"id": task["id"]}))
    assert response.json()["error"]["code"] == -32001
    holder = await net.edge("radiologist")
    holder.answer = lambda _: [voice()]
    response = await net.plain("transcriber", "radiologist").post("/", json=message(text("send me the recording")))
    assert refusal(response)[0] == 403 and "transform.not-permitted" in response.text
    assert await denials(net, "physician") == ["task.not-found"] and len(await denials(net, "radiologist")) == 1


async def test_a_job_on_the_way_gives_the_reader_the_outputs_in_the_inputs_place(net):
    hospital = Map(net, accepts=TEXT_ONLY)
    agent = await net.edge("transcriber", **hospital("transcriber"))
    agent.answer = lambda _: [text("first"), text("second")]
    reader = await net.edge("physician")
    await hospital.start("core-gateway", "public-edge")
    receipts = []
    client = net.sealing("intake", "physician", on_receipt=receipts.append, **hospital("intake"))
    call = message(text("before"), voice(), text("after"), metadata={"patient_id": "MRN-7"})
    response = await client.post("/", json=call)
    assert reader.parts == [text("before"), text("first"), text("second"), text("after")]
    assert receipts[0].outcomes == ("readable", "transform", "readable")
    # The sender is no reader of the transcript, and the agent repeats it in its history.
    assert [withheld(part) for part in task_of(response)["history"][0]["parts"]][1:3] == ["reader.not-allowed"] * 2
    (made,) = [packet for packet in packets_at(net, "physician") if 1 in packet.envelopes]
    assert [hop.node for hop in made.hops] == ["intake", "core-gateway", "transcriber", "core-gateway"]
    assert "role:clinician" in made.envelopes[1][0].formula.text
    assert not any(secret in b"".join(net.seen["transcriber"]) for secret in (b"MRN-7", b"before"))
    assert unanswered_permits(net) == []


async def test_the_way_to_a_transformer_may_lead_through_the_recipient(net):
    line = Map(net, [("intake", "physician", 1), ("physician", "transcriber", 1)], accepts=TEXT_ONLY)
    await net.edge("transcriber", transcriber(), **line("transcriber"))
    reader = await net.edge("physician", **line("physician"))
    task_of(await net.sealing("intake", "physician", **line("intake")).post("/", json=message(voice())))
    assert reader.parts == [text(TRANSCRIPT)]


async def test_a_message_lives_for_as_long_as_its_job_may_take(net):
    line = Map(net, [("intake", "transcriber", 1), ("transcriber", "physician", 1)], accepts=TEXT_ONLY)
    await net.edge("transcriber", transcriber(), **line("transcriber"))
    reader = await net.edge("physician")
    task_of(await net.sealing("intake", "physician", **line("intake")).post("/", json=message(voice())))
    manifest = packets_at(net, "physician")[0].manifest
    assert reader.parts == [text(TRANSCRIPT)] and manifest.expires - manifest.issued == 60 + 300


@pytest.mark.parametrize(
    ("signer", "forgery", "rule"),
    [
        ("transcriber", None, None),
        ("transcriber", "no receipt", "message.tampered"),
        ("transcriber", "another part's receipt", "message.tampered"),
        ("transcriber", "its input", "transform.not-permitted"),
        ("transcriber", "its input called text", "transform.not-permitted"),
        ("transcriber", "too much", "transform.not-permitted"),
        ("transcriber", "a lower label", "label.lowered"),
        ("core-gateway", None, "transform.not-permitted"),
    ],
)
async def test_the_recipient_verifies_an_output_back_to_its_origin(net, signer, forgery, rule):
    await net.edge("transcriber")
    reader = await net.edge("physician")
    intake, forger, engine = sealer_of(net, "intake"), sealer_of(net, signer), net.node("physician").policy.engine
    envelope, other = [await sealed_voice(net, intake, "physician") for _ in range(2)]
    permit = permit_on(intake, envelope, max_size=1000 if forgery == "too much" else 10000)
    receipt = make_receipt(permit, envelope, True)
    part, facts, claims = Part("text", TRANSCRIPT), Facts("text/plain"), (envelope.statement.label,)
    match forgery:
        case "no receipt":
            receipt = None
        case "another part's receipt":
            receipt = make_receipt(permit_on(intake, other), other, True)
        case "its input":
            part, facts = Part("raw", sound(), "audio/wav"), envelope.statement.facts
        case "its input called text":
            part = Part("raw", sound(), "audio/wav")
        case "too much":
            part = Part("text", "la " * 1000)
        case "a lower label":
            claims = ()
    label = await engine.label(facts._replace(claims=claims))
    statement = envelope.statement._replace(signer=signer, facts=facts, label=label, filtered=True, receipt=receipt)
    output = forger.seal(part, statement, formula=label.seal_to)
    sent = packet_around(intake, [signer], "physician", envelope, permit)
    response = await post(net, extend_packet(forger.keyring, sent, Hop(signer, "physician"), {0: (output,)}))
    if rule is None:
        assert reader.parts == [text(TRANSCRIPT)]
    else:
        assert refusal(response) == (403, rule)
        assert reader.calls == [] and await denials(net, "physician") == [rule]


async def test_only_the_sealing_edge_can_permit_a_job(net):
    relay = await net.edge("coordinator")
    agent = await net.edge("transcriber", transcriber())
    task_of(await net.sealing("intake", "coordinator").post("/", json=message(voice())))
    assert relay.parts[0]["mediaType"] == SEALED
    for client in (net.sealing("coordinator", "transcriber"), net.plain("coordinator", "transcriber")):
        assert refusal(await client.post("/", json=job("transcribe", *relay.parts))) == NOT_PERMITTED
    assert agent.calls == []


async def test_shadow_mode_permits_no_job_that_the_policy_denies(net):
    agent = await net.edge("thumbnailer", thumbnailer(), shadow=True)
    response = await net.sealing("physician", "thumbnailer", shadow=True).post("/", json=job("sharpen", portrait()))
    assert refusal(response) == NOT_PERMITTED and agent.calls == []


async def test_outputs_that_each_fit_are_held_to_the_limit_together(net):
    edit_policy(net, "retain: none", "retain: none\n    max-output: 1000 B")
    agent, client = await net.edge("transcriber"), net.sealing("physician", "transcriber")
    agent.answer = lambda _: [text("la " * 200)]
    answer_of(await client.post("/", json=job("transcribe", voice())))
    agent.answer = lambda _: [text("la " * 200)] * 2
    assert refusal(await client.post("/", json=job("transcribe", voice()))) == NOT_PERMITTED
    assert len(await net.entries("transcriber", "receipt")) == 1


async def test_an_output_that_a_filter_blocks_gets_no_receipt(net):
    edit_policy(net, "action: redact", "action: block")
    (await net.edge("transcriber")).answer = lambda _: [text("my number is 123-45-6789")]
    response = await net.sealing("physician", "transcriber").post("/", json=job("transcribe", voice()))
    assert refusal(response) == (403, "content.blocked") and unanswered_permits(net) == ["transcribe"]


async def test_a_job_on_the_way_is_not_done_for_a_recipient_that_its_permit_does_not_name(net):
    agent = await net.edge("transcriber", transcriber(), peers=net.urls("physician"))
    sealer = sealer_of(net, "intake")
    envelope = await sealed_voice(net, sealer, "physician")
    permit = permit_on(sealer, envelope, recipient="radiologist")
    response = await post(net, packet_around(sealer, ["transcriber"], "physician", envelope, permit))
    assert refusal(response) == NOT_PERMITTED and agent.calls == []


async def test_a_node_without_an_agent_does_no_job(net):
    await net.gateway("transcriber", "physician")
    sealer = sealer_of(net, "intake")
    envelope = await sealed_voice(net, sealer, "physician")
    packet = packet_around(sealer, ["transcriber"], "physician", envelope, permit_on(sealer, envelope))
    assert refusal(await post(net, packet)) == NOT_PERMITTED


async def test_a_picture_whose_sender_left_its_regions_in_is_not_given_to_the_transformer(net, monkeypatch):
    monkeypatch.setattr("partseal.core.sealing.cut_regions", lambda snapshot, item, decision: item)
    agent = await net.edge("thumbnailer", thumbnailer())
    response = await net.sealing("physician", "thumbnailer").post("/", json=job("resize", portrait(), size=64))
    assert refusal(response) == NOT_PERMITTED and agent.calls == []
    assert [each["detail"]["outcome"] for each in await net.entries("thumbnailer", "delivery")] == ["stopped"]


async def test_a_permit_is_not_sent_to_a_transformer_that_has_no_edge(net):
    agent = transcriber()
    await net.serve("transcriber", agent, net.server_tls("transcriber"))
    response = await net.sealing("physician", "transcriber").post("/", json=job("transcribe", voice()))
    assert refusal(response) == (403, "extension.required") and agent.calls == []
