"""Sealed parts between partseal nodes, some of which do not follow the rules."""

import copy
import os
import time
from dataclasses import replace

import pytest

from partseal import Receipt, Refused
from partseal.crypto.envelope import Envelope
from partseal.crypto.frames import MEDIA_TYPE, EncapsulationCache, FrameReader, encode_packet
from partseal.crypto.manifest import Entry, Hop, Manifest
from partseal.crypto.packet import extend_packet, proof_of, start_packet
from partseal.crypto.sealer import Sealer
from partseal.crypto.statement import Statement
from partseal.keys.authority.operations import AuthorityAdmin
from partseal.keys.home import Folder
from partseal.model.label import Facts
from partseal.model.part import EXTENSION, Part
from tests.support.a2a import skeleton_of
from tests.support.network import (
    SCAN,
    SEALED,
    Agent,
    answer_of,
    bill,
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

FRAMES = {"content-type": MEDIA_TYPE, "a2a-extensions": EXTENSION}
VIDEO = b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom" + bytes(range(256))


def keyring(net, name):
    return Folder.find(net.home, name).keyring()


def captured(net, name):
    (packet,) = FrameReader(max_size=1 << 30, encapsulations=EncapsulationCache()).feed(bytes(net.seen[name][0]))
    return packet


async def post(net, sender, at, packet):
    return await net.plain(sender, at).post("/", content=b"".join(encode_packet(packet)), headers=FRAMES)


def made_by_hand(net, signer, to, envelope, *, sender=None, purpose="treatment", age=0, life=60):
    """Return a packet that a sender's own code made, around any envelope."""
    issued, id = int(time.time()) - age, envelope.statement.message_id
    entries = (Entry(envelope.id),)
    manifest = Manifest(
        "request", sender or signer, to, id, purpose, issued, issued + life, os.urandom(8), b"", entries
    )
    skeleton = skeleton_of(id)
    return start_packet(keyring(net, signer), manifest, Hop(signer, to), skeleton, {0: (envelope,)})


async def sealed_by_hand(net, part, facts, *, to="radiologist", signer="intake", origin="intake", **changes):
    label = await net.node(to).policy.engine.label(facts)
    formula = changes.pop("formula", label.seal_to)
    statement = Statement(origin, signer, "m-1", (to,), "treatment", facts, label, True)._replace(**changes)
    return Sealer(keyring(net, signer)).seal(part, statement, formula=formula)


async def test_a_routing_node_sees_no_plaintext_either_way(net):
    agent = await net.edge("radiologist")
    agent.answer = lambda _: [text("no fracture")]
    await net.gateway("core-gateway", "radiologist")
    receipts = []
    client = net.sealing("intake", "radiologist", "core-gateway", on_receipt=receipts.append)
    sent = message(text("left wrist", ward="seven"), scan() | {"filename": "wrist.dcm"})
    response = await client.post("/", json=sent)
    assert agent.messages == [sent["params"]["message"]] == task_of(response)["history"]
    assert answer_of(response) == [text("no fracture")]
    assert agent.headers[0]["partseal-caller"] == "intake"
    assert not any(secret in net.seen["core-gateway"][0] for secret in (b"wrist", b"seven", SCAN[2000:2032]))
    assert not any(
        part["opened"] for entry in await net.entries("core-gateway") for part in entry["parts"] if "opened" in part
    )
    (receipt,) = receipts
    assert (receipt.recipient, receipt.outcomes) == ("radiologist", ("readable", "readable"))
    assert Receipt.verify(receipt.proof, home=net.home, name="billing") == receipt
    for other in (receipt.proof[:-8] + "A" * 8, proof_of(captured(net, "core-gateway"))):
        with pytest.raises(Refused):
            Receipt.verify(other, home=net.home, name="billing")


async def test_a_forbidden_path_is_refused_before_anything_is_sent(net):
    await net.gateway("public-edge", "radiologist")
    response = await net.sealing("intake", "radiologist", "public-edge").post("/", json=message(scan()))
    assert refusal(response) == (403, "node.caches")
    assert net.seen["public-edge"] == []


async def test_a_routing_node_decides_on_the_rest_of_the_path_for_itself(net):
    await net.gateway("public-edge", "radiologist")
    await net.gateway("core-gateway", "public-edge", routes={"radiologist": ["public-edge"]})
    response = await net.sealing("intake", "radiologist", "core-gateway").post("/", json=message(scan()))
    assert refusal(response) == (403, "node.caches")
    assert net.seen["public-edge"] == []


async def test_the_last_edge_refuses_a_path_that_other_nodes_let_through(net):
    agent = await net.edge("radiologist")
    await net.gateway("public-edge", "radiologist", shadow=True)
    client = net.sealing("intake", "radiologist", "public-edge", shadow=True)
    assert refusal(await client.post("/", json=message(scan()))) == (403, "node.caches")
    assert agent.calls == []


async def test_shadow_mode_between_nodes_records_a_denial_and_delivers_what_its_keys_open(net):
    agent = await net.edge("radiologist", shadow=True)
    task_of(await net.sealing("intake", "radiologist", shadow=True).post("/", json=message(scan(), metadata={})))
    assert agent.parts == [scan()] and SCAN[2000:2032] not in net.seen["radiologist"][0]
    entry = (await net.entries("radiologist"))[0]
    assert (entry["shadow"], entry["rules"]) == (True, ["purpose.not-allowed"])


async def test_shadow_mode_refuses_what_it_cannot_open_and_never_hands_a_reader_ciphertext(net):
    agent = await net.edge("physician", shadow=True)
    response = await net.sealing("intake", "physician", shadow=True).post("/", json=message(scan()))
    assert (refusal(response), agent.calls) == ((403, "reader.not-allowed"), [])


async def test_shadow_mode_still_hands_a_relay_a_sealed_part(net):
    agent = await net.edge("coordinator", shadow=True)
    task_of(await net.sealing("intake", "coordinator", shadow=True).post("/", json=message(scan(), metadata={})))
    assert agent.parts[0]["mediaType"] == SEALED


async def test_a_stricter_policy_in_shadow_mode_lets_a_weakly_sealed_part_through_on_the_record(net, tmp_path):
    lax = tmp_path / "lax.yaml"
    lax.write_text((net.home / "policy.yaml").read_text())
    edit_policy(net, "confidentiality: low", "confidentiality: moderate")
    agent = await net.edge("physician", shadow=True)
    task_of(await net.sealing("intake", "physician", policy=str(lax)).post("/", json=message(text("hi"))))
    assert agent.parts == [text("hi")]
    assert (await net.entries("physician"))[0]["rules"] == ["label.lowered"]


async def test_a_routing_node_withholds_what_its_own_policy_denies(net, tmp_path):
    agent = await net.edge("radiologist")
    stricter = tmp_path / "stricter.yaml"
    policy = (net.home / "policy.yaml").read_text()
    stricter.write_text(policy.replace("senders: org:mercy", "senders: role:clinician") + "denied-parts: withhold\n")
    await net.gateway("core-gateway", "radiologist", policy=str(stricter))
    task_of(await net.sealing("intake", "radiologist", "core-gateway").post("/", json=message(text("hi"), scan())))
    assert [withheld(part) for part in agent.parts] == [None, "sender.not-allowed"]


async def test_nothing_is_sent_to_a_server_with_another_principals_certificate(net):
    await net.gateway("public-edge", "radiologist")
    client = net.sealing("intake", "radiologist", "core-gateway", peers={"core-gateway": net.url("public-edge")})
    assert refusal(await client.post("/", json=message(scan()))) == (503, "route.unreachable")
    assert net.seen["public-edge"] == []


async def test_a_plain_peer_is_sealed_for_and_gets_notices_for_what_its_node_cannot_open(net):
    agent = await net.edge("radiologist")
    await net.gateway("core-gateway", "radiologist")
    response = await net.plain("intake", "core-gateway").post("/to/radiologist/", json=message(scan()))
    assert agent.parts == task_of(response)["history"][0]["parts"] == [scan()]
    assert withheld(answer_of(response)[0]) == "part.sealed"
    assert "partseal-receipt" in response.headers


async def test_a_node_needs_speaks_for_to_pass_on_a_plain_peers_message(net):
    agent = await net.edge("physician")
    await net.gateway("core-gateway", "physician")
    response = await net.plain("researcher", "core-gateway").post("/to/physician/", json=message(text("hi")))
    assert refusal(response) == (403, "sender.not-spoken-for")
    assert net.seen["physician"] == agent.calls == []


async def test_an_agent_can_call_out_through_its_own_gateway(net):
    await net.edge("radiologist")
    await net.gateway("physician", "radiologist")
    response = await net.plain("physician", "physician").post("/to/radiologist/", json=message(text("hi")))
    assert answer_of(response) == [text("noted")]


async def test_a_card_leads_back_through_the_node_that_it_came_by(net):
    await net.edge("radiologist")
    await net.gateway("core-gateway", "radiologist")
    card = (await net.plain("intake", "core-gateway").get("/to/radiologist/.well-known/agent-card.json")).json()
    base = f"{net.url('core-gateway')}/to/radiologist/"
    assert [each["url"] for each in card["supportedInterfaces"]] == [base, base + "partseal/rest"]


async def test_a_task_is_its_senders_and_not_the_routing_nodes(net):
    await net.edge("physician")
    await net.gateway("core-gateway", "physician")
    owner, other = (net.sealing(name, "physician", "core-gateway") for name in ("intake", "billing"))
    get = rpc("GetTask", {"id": task_of(await owner.post("/", json=message(text("hi"))))["id"]})
    assert task_of(await owner.post("/", json=get))["history"][0]["parts"] == [text("hi")]
    for client in (other, net.plain("core-gateway", "physician")):
        assert (await client.post("/", json=get)).json()["error"]["code"] == -32001


async def test_end_to_end_parts_open_for_their_addressee_and_cannot_be_passed_on(net):
    agent = await net.edge("intake")
    await net.gateway("public-edge", "intake")
    part = text("See you at nine.", content_category="conversation")
    task_of(await net.sealing("physician", "intake", "public-edge").post("/", json=message(part)))
    assert agent.parts == [part]
    (envelope,) = captured(net, "public-edge").envelopes[0]
    assert [Sealer(keyring(net, name)).can_open(envelope) for name in ("intake", "radiologist")] == [True, False]
    await net.edge("radiologist")
    passed = message(raw(envelope.to_bytes(), SEALED))
    assert refusal(await net.sealing("intake", "radiologist").post("/", json=passed)) == (403, "reader.not-allowed")


async def relayed_scan(net):
    coordinator, radiologist = await net.edge("coordinator"), await net.edge("radiologist")
    task_of(await net.sealing("intake", "coordinator").post("/", json=message(scan())))
    return coordinator.parts[0], radiologist


@pytest.mark.parametrize("through_partseal", [True, False])
async def test_a_relay_passes_a_part_on_and_never_gets_it_back_opened(net, through_partseal):
    part, radiologist = await relayed_scan(net)
    client = (net.sealing if through_partseal else net.plain)("coordinator", "radiologist")
    task = task_of(await client.post("/", json=message(part, metadata={})))
    assert radiologist.parts == [scan()]
    fetched = task_of(await client.post("/", json=rpc("GetTask", {"id": task["id"]})))
    assert [each["history"][0]["parts"][0]["mediaType"] for each in (task, fetched)] == [SEALED, SEALED]


async def test_only_its_recipient_may_pass_a_part_on_and_only_for_its_purpose(net):
    part, radiologist = await relayed_scan(net)
    assert refusal(await net.plain("physician", "radiologist").post("/", json=message(part))) == (403, "part.not-yours")
    envelope = Envelope.from_bytes(content_of(part))
    for signer in ("physician", "coordinator"):  # the coordinator did not sign a handover
        packet = made_by_hand(net, signer, "radiologist", envelope)
        assert refusal(await post(net, signer, "radiologist", packet)) == (403, "part.not-yours")
    repurposed = message(part, metadata={"purpose_of_use": "marketing"})
    response = await net.sealing("coordinator", "radiologist").post("/", json=repurposed)
    assert refusal(response) == (403, "purpose.not-allowed")
    assert radiologist.calls == []


async def test_a_signed_public_part_stays_readable_keeps_its_origin_and_shows_any_change(net):
    physician, researcher = await net.edge("physician"), await net.edge("researcher")
    physician.answer = lambda sent: sent["parts"]  # a camera has no clearance for text
    video = raw(VIDEO, "video/mp4", content_category="public-surveillance", frame=3)
    task_of(await net.sealing("lobby-camera", "physician").post("/", json=message(video)))
    (held,) = physician.parts
    assert content_of(held) == VIDEO
    onward = net.sealing("physician", "researcher")
    task_of(await onward.post("/", json=message(held)))
    assert content_of(researcher.parts[0]) == VIDEO
    changed = held | {"raw": raw(VIDEO[:-1] + b"!")["raw"]}
    assert refusal(await onward.post("/", json=message(changed)))[0] == 403
    assert refusal(await onward.post("/", json=message(video))) == (403, "sender.not-allowed")


async def test_a_replayed_packet_is_refused_on_the_way_and_at_the_end(net):
    agent = await net.edge("radiologist")
    await net.gateway("core-gateway", "radiologist")
    task_of(await net.sealing("intake", "radiologist", "core-gateway").post("/", json=message(scan())))
    assert refusal(await post(net, "intake", "core-gateway", captured(net, "core-gateway"))) == (
        409,
        "message.replayed",
    )
    assert len(net.seen["radiologist"]) == 1
    again = extend_packet(
        keyring(net, "core-gateway"), captured(net, "core-gateway"), Hop("core-gateway", "radiologist", route=("x",))
    )
    assert refusal(await post(net, "core-gateway", "radiologist", again)) == (409, "message.replayed")
    assert len(agent.calls) == 1


async def test_a_node_cannot_erase_its_hop_or_change_a_part(net):
    await net.gateway("core-gateway", "radiologist")
    await net.sealing("intake", "radiologist", "core-gateway").post("/", json=message(scan()))
    agent, packet = await net.edge("radiologist"), captured(net, "core-gateway")
    assert refusal(await post(net, "core-gateway", "radiologist", packet)) == (403, "chain.broken")
    honest = extend_packet(keyring(net, "core-gateway"), packet, Hop("core-gateway", "radiologist"))
    (envelope,) = honest.envelopes[0]
    changed = replace(
        honest, envelopes={0: (replace(envelope, body=envelope.body[:-1] + bytes([envelope.body[-1] ^ 1])),)}
    )
    assert refusal(await post(net, "core-gateway", "radiologist", changed)) == (403, "part.tampered")
    stripped = await net.plain("core-gateway", "radiologist").post(
        "/", content=b"".join(encode_packet(honest)), headers={"content-type": MEDIA_TYPE}
    )
    assert refusal(stripped) == (400, "extension.required")
    assert agent.calls == []
    assert (await post(net, "core-gateway", "radiologist", honest)).status_code == 200


DICOM = Facts("application/dicom", ("application/dicom",))


@pytest.mark.parametrize(
    ("part", "facts", "changes", "rule"),
    [
        (Part("raw", SCAN, "application/dicom"), DICOM, {}, None),
        (Part("raw", SCAN, "application/dicom"), DICOM, {"formula": None}, "label.lowered"),
        (Part("raw", SCAN, "image/png"), Facts("image/png"), {}, "label.lowered"),
        (Part("text", "12.00", metadata={"content_category": "financial"}), Facts("text/plain"), {}, "label.lowered"),
        (Part("raw", b"%PDF-1.7\n\xff\xfe\0", "text/plain"), Facts("text/plain"), {}, "part.undeclared"),
        (Part("text", "hi"), Facts("text/plain"), {"filtered": False}, "part.unfiltered"),
        (Part("text", "hi"), Facts("text/plain"), {"origin": "physician"}, "sender.not-spoken-for"),
        (Part("text", "hi"), Facts("text/plain"), {"to": "radiologist", "purpose": "other"}, "purpose.not-allowed"),
    ],
)
async def test_a_label_is_only_a_claim(net, part, facts, changes, rule):
    agent = await net.edge("radiologist")
    envelope = await sealed_by_hand(net, part, facts, **changes)
    response = await post(net, "intake", "radiologist", made_by_hand(net, "intake", "radiologist", envelope))
    assert response.status_code == 200 if rule is None else refusal(response) == (403, rule)
    assert len(agent.calls) == (rule is None)
    assert (await net.entries("radiologist"))[-1]["decision"] == ("deny" if rule else "allow")


async def test_a_weaker_ciphertext_formula_is_refused_by_a_node_that_cannot_open_it(net):
    from partseal.model.formula import parse

    await net.edge("coordinator")
    envelope = await sealed_by_hand(net, Part("raw", SCAN), DICOM, to="coordinator", formula=parse("org:mercy"))
    response = await post(net, "intake", "coordinator", made_by_hand(net, "intake", "coordinator", envelope))
    assert refusal(response) == (403, "label.lowered")


async def test_the_opening_edge_filters_again(net):
    agent = await net.edge("radiologist")
    envelope = await sealed_by_hand(net, Part("text", "SSN 123-45-6789"), Facts("text/plain"))
    await post(net, "intake", "radiologist", made_by_hand(net, "intake", "radiologist", envelope))
    assert agent.parts == [text("SSN [REDACTED]")]


@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ({"age": 600}, "message.expired"),
        ({"age": -600}, "message.expired"),
        ({"life": 10**7}, "message.expired"),
        ({"sender": "physician"}, "sender.not-spoken-for"),
    ],
)
async def test_a_manifest_must_be_current_and_its_senders(net, options, rule):
    await net.edge("radiologist")
    envelope = await sealed_by_hand(net, Part("text", "hi"), Facts("text/plain"))
    packet = made_by_hand(net, "intake", "radiologist", envelope, **options)
    assert refusal(await post(net, "intake", "radiologist", packet)) == (403, rule)


async def test_a_node_cannot_answer_with_an_earlier_reply(net):
    await net.edge("radiologist")
    first = []

    def repeating(app):
        async def dishonest(scope, receive, send):
            if first:
                for event in first:
                    await send(event)
                return

            async def keep(event):
                first.append(copy.deepcopy(event))
                await send(event)

            await app(scope, receive, keep)

        return dishonest

    await net.gateway("core-gateway", "radiologist", wrap=repeating)
    client = net.sealing("intake", "radiologist", "core-gateway")
    task_of(await client.post("/", json=message(text("one"))))
    assert refusal(await client.post("/", json=message(text("two")))) == (403, "reply.mismatch")


async def test_a_node_that_forgot_an_encapsulation_is_sent_it_again(net):
    await net.edge("radiologist")
    client = net.sealing("intake", "radiologist")
    for forget in (False, True, False, True):
        if forget:
            net.node("radiologist").encapsulations = EncapsulationCache()
        task_of(await client.post("/", json=message(text("hi"))))
    # The first message has a shorter label, since its sender has read no reply yet.
    *_, whole, short, refused, again = map(len, net.seen["radiologist"])
    assert short == refused < again == whole


async def test_an_agent_without_partseal_gets_plaintext_only_from_the_edge_that_made_it(net):
    agent = Agent()
    await net.serve("radiologist", agent, net.server_tls("radiologist"))
    assert answer_of(await net.sealing("intake", "radiologist").post("/", json=message(scan()))) == [text("noted")]
    assert agent.parts == [scan()]
    await net.gateway("core-gateway", "radiologist")
    response = await net.sealing("intake", "radiologist", "core-gateway").post("/", json=message(scan()))
    assert answer_of(response) == [text("noted")]
    assert withheld(agent.parts[0]) == "part.sealed"


async def test_stripping_the_extension_never_gets_a_part_sent_in_the_clear_through_a_node(net):
    seen = []

    async def without_partseal(scope, receive, send):
        seen.append((await receive())["body"])
        await send({"type": "http.response.start", "status": 404})
        await send({"type": "http.response.body"})

    await net.serve("core-gateway", without_partseal, net.server_tls("core-gateway"))
    response = await net.sealing("intake", "radiologist", "core-gateway").post("/", json=message(text("left wrist")))
    assert refusal(response) == (502, "extension.required")
    assert len(seen) == 1 and b"wrist" not in seen[0]


async def test_a_message_to_several_is_sealed_once_and_decided_for_each(net):
    agents = {name: await net.edge(name) for name in ("radiologist", "coordinator", "physician")}
    client = net.sealing("intake", "radiologist", peers=net.urls(*agents))
    answers = await client._transport.send_to_each(agents, message(scan()))
    assert [answer.status_code for answer in answers.values()] == [200, 200, 403]
    assert captured(net, "radiologist").envelopes[0][0].id == captured(net, "coordinator").envelopes[0][0].id
    assert agents["radiologist"].parts == [scan()]


async def test_a_revoked_principal_is_refused_on_an_open_connection_and_behind_a_node(net):
    agent = await net.edge("radiologist")
    await net.gateway("core-gateway", "radiologist")
    direct, routed = net.plain("intake", "radiologist"), net.sealing("intake", "radiologist", "core-gateway")
    for client in (direct, routed):
        task_of(await client.post("/", json=message(text("hi"))))
    with AuthorityAdmin(net.home) as admin:
        admin.revoke("intake")
    await net.node("radiologist").catch_up()
    for client in (direct, routed):
        assert refusal(await client.post("/", json=message(text("hi"))))[1] in (
            "principal.revoked",
            "certificate.revoked",
        )
    assert len(agent.calls) == 2
    task_of(await net.sealing("billing", "radiologist", "core-gateway").post("/", json=message(text("new epoch"))))


async def test_a_node_runs_from_its_own_folder_alone(net, tmp_path):
    import shutil

    alone = shutil.move(net.home / "principals" / "billing", tmp_path / "elsewhere")
    agent, home, net.home = Agent(), net.home, alone
    await net.edge("billing", agent)
    net.home = home
    task_of(await net.sealing("intake", "billing").post("/", json=message(bill())))
    assert agent.parts == [bill()]


async def test_a_large_part_streams_through_both_ways_and_a_change_cuts_it_off(net):
    edit_policy(net, "  intake: {org: mercy, role: intake", "  intake: {org: mercy, role: [intake, radiologist]")
    with AuthorityAdmin(net.home) as admin:
        admin.sync()
    large, other = (raw(SCAN + os.urandom(3 << 20), "application/dicom") for _ in range(2))
    agent = await net.edge("radiologist")
    agent.answer = lambda _: [other]
    await net.gateway("core-gateway", "radiologist")
    response = await net.sealing("intake", "radiologist", "core-gateway").post("/", json=message(large))
    assert agent.parts == [large] and answer_of(response) == [other]

    envelope = await sealed_by_hand(net, Part("raw", content_of(large)), DICOM)
    packet = made_by_hand(net, "intake", "radiologist", envelope)
    packet = start_packet(
        keyring(net, "intake"), packet.manifest, Hop("intake", "core-gateway"), packet.skeleton, packet.envelopes
    )
    envelope.body = envelope.body[:-1] + bytes([envelope.body[-1] ^ 1])
    assert refusal(await post(net, "intake", "core-gateway", packet)) == (403, "part.tampered")
    assert len(agent.calls) == 1


async def test_a_store_that_lost_its_records_refuses_what_could_be_a_repeat(net, monkeypatch):
    await net.edge("radiologist", limits={"clock_skew": 1})
    at = time.time() - 10
    lost = property(lambda _: at, lambda *_: None)
    monkeypatch.setattr(type(net.node("radiologist").store), "lost_at", lost, raising=False)
    assert refusal(await net.plain("intake", "radiologist").post("/", json=message(text("hi")))) == (503, "state.lost")
    envelope = await sealed_by_hand(net, Part("text", "hi"), Facts("text/plain"))
    earlier = made_by_hand(net, "intake", "radiologist", envelope, age=20)
    assert refusal(await post(net, "intake", "radiologist", earlier)) == (503, "state.lost")
    assert (
        await post(net, "intake", "radiologist", made_by_hand(net, "intake", "radiologist", envelope))
    ).status_code == 200


async def test_the_log_does_not_say_that_a_packet_never_arrived_when_its_connection_broke(net):
    async def breaking(scope, receive, send):
        await receive()
        for connection in [*net.listeners["core-gateway"]._connections]:
            connection.transport.abort()

    await net.serve("core-gateway", breaking, net.server_tls("core-gateway"))
    async with net.sealing("intake", "radiologist", "core-gateway") as client:
        assert refusal(await client.post("/", json=message(text("hi")))) == (503, "route.unreachable")
    assert [entry["detail"]["outcome"] for entry in await net.entries("intake", "delivery")] == ["failed"]


async def test_a_part_cannot_be_sent_again_under_another_message_id(net):
    agent = await net.edge("radiologist")
    envelope = await sealed_by_hand(net, Part("text", "give 10 mg"), Facts("text/plain"))
    first = made_by_hand(net, "intake", "radiologist", envelope)
    skeleton, manifest = skeleton_of("m-2"), first.manifest._replace(message_id="m-2")
    again = start_packet(keyring(net, "intake"), manifest, first.hops[0], skeleton, first.envelopes)
    assert (await post(net, "intake", "radiologist", first)).status_code == 200
    assert refusal(await post(net, "intake", "radiologist", again)) == (403, "manifest.mismatch")
    assert len(agent.calls) == 1
