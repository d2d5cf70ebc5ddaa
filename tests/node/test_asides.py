"""What a message holds besides its parts, on real nodes. tests/core has the same for many more inputs."""

import json

import pytest

from partseal.audit.query import Filter, Logs
from partseal.crypto.frames import EncapsulationCache, FrameReader
from partseal.node import forwarding
from partseal.protocols.a2a.document import Dialect
from tests.support.core import CARD
from tests.support.dialects import answer_in, call_in, said, texts_in, whole_task
from tests.support.journeys import portrait, sealer_of
from tests.support.network import bill, edit_policy, message, refusal, rpc, task_of, text
from tests.support.streams import WITH_CARDS, logs_of

WITHHELD = {"partseal": {"withheld": "reader.not-allowed"}}


def answers(agent, dialect, answer):
    failed = "error" in answer and dialect in (Dialect.REST, Dialect.REST_03)
    agent.script = lambda _: (500 if failed else 200, {}, answer_in(dialect, answer))


async def ask(client, dialect, name):
    call = call_in(dialect, messageId=f"{dialect} {name}")
    return await client.post(call.target, content=call.body, headers={"a2a-version": dialect[:3], **call.headers})


async def test_a_card_number_outside_the_parts_is_withheld_and_the_rest_goes_on(net, connect):
    edit_policy(net, "modalities:", WITH_CARDS)
    agent, client = await connect("intake", "billing")
    for dialect in Dialect:
        answers(agent, dialect, {"error": f"declined: {CARD}"})
        got = (await ask(client, dialect, "error")).text
        assert "declined" not in got and "reader.not-allowed" in got and "partseal refused" not in got
        asides = {"metadata": {"card": CARD, "ward": 7}, "summary": CARD, "artifact": {"description": CARD}}
        answers(agent, dialect, whole_task(text("noted"), **asides))
        got = await ask(client, dialect, "task")
        assert CARD not in got.text and '"ward":7' in got.text and texts_in(got.json()) == ["noted"]
    assert CARD not in str(await net.entries("billing"))


async def test_a_callers_card_number_outside_the_parts_does_not_reach_the_agent(net, connect):
    edit_policy(net, "modalities:", WITH_CARDS)
    agent, client = await connect("billing", "physician")
    task_of(await client.post("/", json=message(text("hi"), metadata={"card": CARD}, more=CARD, agentId="coder")))
    (got,) = agent.messages
    assert CARD not in str(got) and (got["metadata"], got["agentId"]) == (WITHHELD, "coder")


async def test_a_copied_reply_has_its_own_label_and_a_copied_file_goes_through(connect):
    agent, client = await connect("intake", "billing")
    copies = {"reply": json.dumps({"artifacts": [{"parts": [bill()]}]}), "file": json.dumps(portrait(regions=()))}
    agent.script = lambda _: whole_task(text("noted"), metadata={"reply": copies["reply"]})
    assert task_of(await client.post("/", json=message(text("hi"))))["metadata"] == WITHHELD
    sent = message(text("hi"), metadata=copies)
    task_of(await client.post("/", json=sent))
    assert agent.messages[-1]["metadata"]["reply"] == copies["reply"]


async def test_a_picture_in_an_aside_goes_to_a_reader_of_all_of_it(connect):
    agent, client = await connect("physician", "radiologist")
    metadata = {"file": json.dumps(portrait(regions=()))}
    agent.script = lambda _: whole_task(text("noted"), metadata=metadata)
    assert task_of(await client.post("/", json=message(text("hi"))))["metadata"] == metadata


async def test_neither_a_wiretap_nor_another_reader_gets_an_aside_or_a_webhooks_credentials(net):
    def wiretap(app):
        async def tapped(scope, receive, send):
            async def sending(event):
                back.extend(event.get("body", b""))
                await send(event)

            await app(scope, receive, sending)

        return tapped

    back, hook = bytearray(), {"url": "https://hooks.example/mine", "token": "tok-1"}
    hook["authentication"] = {"scheme": "Bearer", "credentials": "cred-2"}
    agent = await net.edge("physician", webhook_hosts=["hooks.example"])
    await net.gateway("core-gateway", "physician", wrap=wiretap)
    client = net.sealing("intake", "physician", "core-gateway")
    agent.script = lambda _: whole_task(text("noted"), metadata={"note": "right knee"}, artifact={"name": "knee"})
    metadata = {"note": "left knee", "patient_id": "MRN-204815"}
    sent = message(text("hi"), metadata=metadata, configuration={"taskPushNotificationConfig": hook}, more="knee")
    assert task_of(await client.post("/", json=sent))["metadata"] == {"note": "right knee"}
    assert agent.messages[0]["metadata"] == metadata
    given = agent.calls[0]["params"]["configuration"]["taskPushNotificationConfig"]
    agent.script = lambda _: {"id": "h", "taskId": "t", **given}
    shown = await client.post("/", json=rpc("GetTaskPushNotificationConfig", {"id": "h", "taskId": "t"}))
    assert shown.json()["result"] == {"id": "h", "taskId": "t", **hook}

    forth = b"".join(net.seen["core-gateway"])
    words = (b"knee", b"204815", b"hooks.example", b"tok-1", b"cred-2")
    assert not [word for word in words if word in forth + back]
    frames, other = FrameReader(max_size=1 << 20, encapsulations=EncapsulationCache()), sealer_of(net, "radiologist")
    packets = frames.feed(bytes(forth + back))
    opened = [other.open(each) for packet in packets for (each,) in packet.envelopes.values() if other.can_open(each)]
    assert len(packets) == 4 and [part.content for part in opened] == ["hi", "noted"]


@pytest.mark.parametrize("marks", [{"content_category": "financial"}, {"security": {"readers": "role:billing"}}])
async def test_a_label_around_the_parts_applies_to_them(connect, marks):
    agent, client = await connect("intake", "physician")
    assert refusal(await client.post("/", json=message(text("hi"), metadata=marks))) == (403, "reader.not-allowed")
    assert agent.calls == []
    knee = text("left knee")
    for answer in (
        {"message": said(knee, metadata=marks)},
        whole_task(knee, metadata=marks),
        whole_task(knee, artifact={"metadata": marks}),
    ):
        agent.script = lambda _, answer=answer: answer
        assert refusal(await client.post("/", json=message(text("hi")))) == (403, "reader.not-allowed")


async def test_the_refusal_of_a_near_miss_suggests_the_spelling(connect):
    _, client = await connect("intake", "billing")
    response = await client.post("/", json=message(text("hi", content_category="financal")))
    assert refusal(response) == (403, "category.undeclared") and '"financial"' in response.json()["error"]["message"]


async def test_an_answer_of_true_is_no_echo_of_1(connect):
    agent, client = await connect("intake", "physician")
    agent.script = lambda _: {"message": said({"data": {"ok": True}}, metadata={"ok": True})}
    response = await client.post("/", json=message({"data": {"ok": 1}}, metadata={"ok": 1}))
    assert response.text.count('{"ok":true}') == 2


async def test_the_patient_search_finds_every_node_though_a_filter_redacts_the_id(net):
    edit_policy(net, "      detectors: us-ssn\n", "      patterns: 'MRN-\\d{6}'\n")
    agent = await net.edge("physician")
    await net.gateway("core-gateway", "physician")
    client = net.sealing("intake", "physician", "core-gateway")
    for patient in ("MRN-204815", "MRN-999999"):
        task_of(
            await client.post("/", json=message(text("hi"), metadata={"patient_id": patient}, messageId=patient[:5]))
        )
    assert agent.messages[0]["metadata"] == {"patient_id": "[REDACTED]"}
    with Logs(logs_of(net, "intake", "core-gateway", "physician")) as logs:
        found = [each.fields for each in logs.oldest(Filter(patient="MRN-204815", event="decision"))]
    assert {each["message_id"] for each in found} == {"MRN-2"}
    assert len({(each["node"], each["direction"]) for each in found}) == 6


@pytest.mark.parametrize(
    "change",
    [
        lambda outline, skeleton: (outline, skeleton.replace(b'"treatment"', b'"research"')),
        lambda outline, skeleton: (outline._replace(operation="get-task"), skeleton),
        lambda outline, skeleton: (outline._replace(streams=True), skeleton),
        lambda outline, skeleton: (outline._replace(task="another"), skeleton),
    ],
    ids=["purpose", "operation", "streams", "task"],
)
async def test_a_skeleton_must_say_what_its_manifest_and_outline_do(net, monkeypatch, change):
    agent, honest = await net.edge("physician"), forwarding.with_outline
    monkeypatch.setattr(forwarding, "with_outline", lambda *both: honest(*change(*both)))
    assert (
        refusal(await net.sealing("intake", "physician").post("/", json=message(text("hi"))))[1] == "manifest.mismatch"
    )
    assert agent.calls == []
