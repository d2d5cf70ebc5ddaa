"""Refusals that no ordinary journey meets."""

import asyncio

import pytest
from cryptography import x509

from partseal.crypto.frames import MEDIA_TYPE
from partseal.keys.authority.operations import AuthorityAdmin
from partseal.keys.home import Folder
from partseal.model.errors import Denied
from partseal.model.part import EXTENSION
from partseal.node.call import Call
from partseal.node.calls import handle
from partseal.node.exchange import Incoming
from tests.support.network import (
    artifact_update,
    bill,
    edit_policy,
    message,
    refusal,
    rpc,
    scan,
    status_update,
    task_of,
    text,
    withheld,
)
from tests.support.streams import TASK, stream, with_webhook

FRAMES = {"content-type": MEDIA_TYPE, "a2a-extensions": EXTENSION}


async def test_a_packet_without_a_message_runs_once_and_nothing_may_follow_it(net):
    agent, client = await net.edge("physician"), net.sealing("intake", "physician")
    task = task_of(await client.post("/", json=message(text("hi"))))
    task_of(await client.post("/", json=rpc("CancelTask", {"id": task["id"]})))
    packet, again = bytes(net.seen["physician"][-1]), net.plain("intake", "physician")
    assert refusal(await again.post("/", content=packet * 2, headers=FRAMES))[1] == "packet.malformed"
    assert refusal(await again.post("/", content=packet, headers=FRAMES)) == (409, "message.replayed")
    assert len(agent.calls) == 2


async def test_text_outside_the_parts_is_filtered_again_where_it_arrives(net, monkeypatch):
    monkeypatch.setattr("partseal.core.asides.filtered", lambda snapshot, item, names: item)
    agent = await net.edge("physician")
    agent.script = lambda call: {"task": TASK | {"metadata": {"note": "123-45-6789"}}}
    sent = message(text("hi"), metadata={"note": "123-45-6789"})
    task = task_of(await net.sealing("intake", "physician").post("/", json=sent))
    assert task["metadata"] == agent.messages[0]["metadata"] == {"note": "[REDACTED]"}


async def test_a_denied_part_in_a_list_becomes_a_notice(net, connect):
    agent, client = await connect("intake", "billing")
    task = task_of(await client.post("/", json=message(text("hi"))))
    agent.tasks[task["id"]]["artifacts"][0]["parts"] = [bill()]
    (listed,) = task_of(await client.post("/", json=rpc("ListTasks", {})))["tasks"]
    assert withheld(listed["artifacts"][0]["parts"][0]) == "reader.not-allowed"


async def test_a_reader_by_the_policy_alone_gets_a_refusal_and_no_ciphertext(net):
    edit_policy(net, "role: clinician, clearance", "role: [clinician, radiologist], clearance")
    agent = await net.edge("physician")
    response = await net.sealing("intake", "physician").post("/", json=message(scan()))
    assert (refusal(response), agent.calls) == ((403, "part.unopenable"), [])


async def test_a_part_that_is_denied_once_it_is_opened_is_withheld_on_the_record(net, tmp_path):
    lax = tmp_path / "lax.yaml"
    lax.write_text((net.home / "policy.yaml").read_text())
    edit_policy(net, "action: redact", "action: block", add="\ndenied-parts: withhold\n")
    edit_policy(net, "words: project nightingale", "words: codename")
    agent = await net.edge("physician")
    client = net.sealing("intake", "physician", policy=str(lax))
    task_of(await client.post("/", json=message(text("the codename"), text("hi"))))
    assert [withheld(part) for part in agent.parts] == ["content.blocked", None]
    (part,) = (await net.entries("physician"))[1]["parts"]
    assert (part["outcome"], part.get("opened", False)) == ("withheld", False)


async def test_a_stream_ends_when_its_callers_certificate_is_revoked(net):
    agent = await net.edge("physician")
    certificate = x509.load_pem_x509_certificate(Folder.find(net.home, "intake").cert.read_bytes())

    async def script(call):
        with AuthorityAdmin(net.home) as admin:
            admin.revoke_certificate(certificate.serial_number)
        await net.node("physician").catch_up()
        yield artifact_update(TASK, [text("private")], lastChunk=True)

    agent.script = script
    assert refusal(await net.plain("intake", "physician").post("/", json=stream())) == (403, "principal.revoked")


async def test_an_agent_that_falls_silent_ends_its_stream(net):
    agent, done = await net.edge("physician", limits={"stream_idle_timeout": 2}), asyncio.Event()

    async def script(call):
        yield {"task": TASK}
        await done.wait()

    agent.script = script
    response = await net.plain("intake", "physician").post("/", json=stream(), timeout=30)
    done.set()
    assert "upstream.timeout" in response.text


async def test_a_reply_over_the_limit_is_refused(net):
    agent = await net.edge("physician", limits={"max_body": 20_000})
    agent.answer = lambda _: [text("word " * 5000)]
    response = await net.plain("intake", "physician").post("/", json=message(text("hi")))
    assert refusal(response) == (502, "reply.too-large")


async def test_a_webhook_set_for_one_task_takes_no_notification_of_another(net, connect):
    sink, agent, client, task, own, _, notify = await with_webhook(net, connect)
    other = task_of(await client.post("/", json=message(text("hi"))))
    task_of(await client.post("/", json=rpc("CreateTaskPushNotificationConfig", own | {"taskId": task["id"]})))
    url = agent.calls[-1]["params"]["url"]
    assert [await notify(status_update(each), url) for each in (other, task)] == [404, 204]
    assert len(sink.posts) == 1


async def test_the_agents_webhook_addresses_outlive_a_restart_of_its_edge(net):
    addresses = []
    for _ in range(2):
        await net.edge("physician", webhook_hosts=["127.0.0.1"])
        addresses.append(net.node("physician").push_url)
        await net.stop("physician")
        await net.stop("physician-agent")
    assert addresses[0] == addresses[1]


async def test_somebody_elses_webhook_is_never_shown(net, connect):
    _, agent, _, _, _, given, _ = await with_webhook(net, connect)
    other = net.plain("physician", "billing")
    task = task_of(await other.post("/", json=message(text("hi"))))
    agent.script = lambda call: {"configs": [given]}
    listed = task_of(await other.post("/", json=rpc("ListTaskPushNotificationConfigs", {"taskId": task["id"]})))
    assert listed["configs"] == []


async def test_a_revoked_node_serves_nobody(net):
    agent = await net.edge("physician")
    with AuthorityAdmin(net.home) as admin:
        admin.revoke("physician")
    await net.node("physician").catch_up()
    response = await net.plain("intake", "physician").post("/", json=message(text("hi")))
    assert (refusal(response), agent.calls) == ((401, "principal.revoked"), [])


async def test_a_routing_node_is_nobodys_recipient(net):
    await net.gateway("core-gateway", "physician")
    client = net.plain("intake", "core-gateway")
    for path in ("/", f"/to/{'n' * 257}/"):
        assert refusal(await client.post(path, json=message(text("hi")))) == (404, "route.unknown")
    assert refusal(await client.post("/to/billing/", json=message(text("hi")))) == (404, "route.none")


@pytest.mark.parametrize("key", ["purpose_of_use", "patient_id"])
@pytest.mark.parametrize("value", [["treatment"], "x" * 257], ids=["a list", "too long"])
async def test_a_purpose_or_patient_must_be_a_short_text(net, key, value):
    await net.edge("physician")
    response = await net.plain("intake", "physician").post("/", json=message(text("hi"), metadata={key: value}))
    assert refusal(response) == (400, "metadata.malformed") and key in response.text


async def test_a_proof_must_be_text(net):
    await net.edge("physician")
    response = await net.plain("intake", "physician").post("/", json=message(text("hi", partseal={"proof": 7})))
    assert refusal(response) == (400, "part.malformed")


async def test_a_stranger_is_not_passed_through_uninspected(net):
    edit_policy(net, "  researcher:", "  former-researcher:")
    agent = await net.edge("physician", pass_routes=["GET /healthz"])
    response = await net.plain("researcher", "physician").get("/healthz")
    assert (refusal(response), agent.headers) == ((403, "principal.unknown"), [])


async def test_frames_that_hold_no_packet_are_refused(net):
    await net.edge("physician")
    response = await net.plain("intake", "physician").post("/", content=b"", headers=FRAMES)
    assert refusal(response) == (400, "packet.malformed")


@pytest.mark.parametrize("headers", [FRAMES, {"content-type": "application/json"}], ids=["frames", "JSON"])
async def test_a_caller_that_drips_its_body_is_timed_out(net, headers):
    async def read():
        await asyncio.sleep(0.05)
        return next(dripping, b"\0")

    dripping = iter([b"\x01\0\x01"])
    await net.edge("physician", limits={"caller_timeout": 0.3})
    outgoing = await handle(net.node("physician"), Incoming("POST", "/", headers, read, "https://node"), own=True)
    assert outgoing.status == 408 and b"caller.timeout" in outgoing.body


async def test_a_webhook_whose_url_cannot_be_read_is_refused(net):
    agent = await net.edge("physician", webhook_hosts=["127.0.0.1"])
    sent = message(text("hi"), configuration={"taskPushNotificationConfig": {"url": "https://127.0.0.1:port/"}})
    response = await net.plain("intake", "physician").post("/", json=sent)
    assert (refusal(response), agent.calls) == ((403, "webhook.not-allowed"), [])


async def test_a_stranger_cannot_take_a_context(net):
    edit_policy(net, "  researcher:", "  former-researcher:")
    await net.edge("physician")
    sent = message(text("hi"), contextId="ward-7")
    assert refusal(await net.plain("researcher", "physician").post("/", json=sent)) == (403, "principal.unknown")
    task_of(await net.plain("intake", "physician").post("/", json=sent))


async def test_a_revocation_that_comes_with_new_keys_in_the_middle_of_a_call_counts(net):
    await net.edge("physician")
    node, peer = net.node("physician"), net.node("physician").policy.engine.policy.principal("intake")
    call = Call(node, Incoming("POST", "/", {}, None, "https://physician"))
    call.admit(peer)
    with AuthorityAdmin(net.home) as admin:
        admin.revoke("intake")
    assert await call.catch_up()
    with pytest.raises(Denied, match="revoked"):
        call.renew()
