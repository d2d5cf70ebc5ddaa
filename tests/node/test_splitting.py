"""One message whose parts take different paths."""

import asyncio

import pytest

from partseal import PartsealTransport
from partseal.audit.encoding import patient_token
from partseal.crypto.packet import verify_proof
from tests.support.journeys import (
    HOSPITAL_LINKS,
    SPARE_GATEWAY,
    TRANSCRIPT,
    Map,
    add_principals,
    packets_at,
    portrait,
    post,
    sealer_of,
    thumbnailer,
    transcriber,
    voice,
)
from tests.support.network import (
    TREATMENT,
    answer_of,
    edit_policy,
    events_of,
    message,
    refusal,
    scan,
    task_of,
    text,
    withheld,
)

TOKEN = patient_token("MRN-7").encode()
PATIENT = {**TREATMENT, "patient_id": "MRN-7"}


def swallowing(app):
    """A node that says that it has passed each piece on, and has not."""

    async def answer(scope, receive, send):
        while (await receive()).get("more_body"):
            pass
        await send({"type": "http.response.start", "status": 202, "headers": []})
        await send({"type": "http.response.body"})

    return answer


async def split(net, *, edge=None, public=None, **settings):
    hospital = Map(net)
    agent = await net.edge("radiologist", **edge or {})
    await hospital.start("core-gateway")
    await hospital.start("public-edge", **public or {})
    return agent, net.sealing("intake", "radiologist", **hospital("intake"), **settings)


async def test_parts_come_together_in_order_and_the_cheap_path_sees_no_metadata(net):
    receipts = []
    agent, client = await split(net, on_receipt=receipts.append)
    agent.answer = lambda _: [text("done")]
    call = message(text("one"), scan(), text("three"), scan(), metadata=PATIENT, contextId="ward-seven")
    response = await client.post("/", json=call)
    assert agent.messages == [call["params"]["message"]] == task_of(response)["history"]
    (cheap,), (certified,) = packets_at(net, "public-edge"), packets_at(net, "core-gateway")
    assert ([*cheap.envelopes], [*certified.envelopes]) == ([0, 2], [1, 3, 4])
    assert not any(secret in net.seen["public-edge"][0] for secret in (TOKEN, b"ward-seven", b"dicom"))
    (receipt,) = receipts
    assert receipt.outcomes == ("readable",) * 4
    signed = verify_proof(sealer_of(net, "billing").keyring.roster, receipt.proof)
    assert (signed.sender, signed.answers, len(signed.receipts)) == ("radiologist", cheap.manifest_id, 4)


async def test_a_split_message_can_be_answered_with_a_stream(net):
    agent, client = await split(net)
    response = await client.post("/", json=message(text("one"), scan(), method="SendStreamingMessage"))
    assert len(events_of(response)) == 3 and agent.parts == [text("one"), scan()]


async def test_the_metadata_takes_a_path_that_is_fit_for_a_part_which_goes_by_a_transformer(net):
    hospital = Map(net, accepts={"physician": ["text/*"]})
    await net.edge("transcriber", transcriber(), **hospital("transcriber"))
    agent = await net.edge("physician")
    agent.answer = lambda _: [text("not for a cache", security={"cache": "no-cache"})]
    await hospital.start("core-gateway", "public-edge")
    client = net.sealing("intake", "physician", **hospital("intake"))
    response = await client.post("/", json=message(text("listen"), voice(), metadata=PATIENT))
    assert agent.parts == [text("listen"), text(TRANSCRIPT)] and answer_of(response)[0]["text"] == "not for a cache"
    assert [name for name, seen in net.seen.items() if TOKEN in b"".join(seen)] == ["physician", "core-gateway"]
    assert len(await net.entries("intake", "permit")) == 1


async def test_the_metadata_does_not_fall_back_to_the_cheap_path(net):
    hospital = Map(net)
    await net.edge("radiologist")
    await hospital.start("public-edge")
    client = net.sealing("intake", "radiologist", **hospital("intake"))
    response = await client.post("/", json=message(text("one"), scan(), metadata=PATIENT))
    assert refusal(response) == (503, "route.unreachable")
    assert TOKEN not in b"".join(net.seen["public-edge"])


async def test_parts_that_have_no_path_in_common_still_arrive(net):
    add_principals(net, "card-gateway: {certified: pci}")
    network = Map(
        net, [(end, node, 1) for end in ("intake", "radiologist") for node in ("card-gateway", "core-gateway")]
    )
    agent = await net.edge("radiologist")
    await network.start("card-gateway", "core-gateway")
    parts = [text("paid", security={"nodes": "id:card-gateway"}), scan()]
    response = await net.sealing("intake", "radiologist", **network("intake")).post("/", json=message(*parts))
    assert agent.parts == parts and packets_at(net, "core-gateway")[0].hops[0].lead
    # The answer derives from both, so no path may carry it.
    assert refusal(response) == (403, "node.not-allowed") and "the agent did run" in response.text


async def test_each_piece_fails_over_by_itself(net):
    add_principals(net, SPARE_GATEWAY)
    hospital = Map(net, [*HOSPITAL_LINKS, ("intake", "spare-gateway", 7), ("spare-gateway", "radiologist", 7)])
    agent = await net.edge("radiologist")
    await hospital.start("spare-gateway")
    client = net.sealing("intake", "radiologist", **hospital("intake"))
    task_of(await client.post("/", json=message(text("one"), scan())))
    assert agent.parts == [text("one"), scan()]


@pytest.mark.parametrize("lost", ["swallowed", "no path left", "late"])
@pytest.mark.parametrize("policy", ["refuse", "withhold"])
async def test_a_missing_part_fails_the_message_or_leaves_a_notice(net, policy, lost):
    def slow(app):
        async def answer(scope, receive, send):
            await asyncio.sleep(0.3)
            await app(scope, receive, send)

        return answer

    edit_policy(net, add=f"missing-parts: {policy}\n")
    hospital = Map(net)
    agent = await net.edge("radiologist", limits={"piece_timeout": 0.1 if lost == "late" else 30})
    await hospital.start("core-gateway", wrap=slow)
    if lost != "no path left":
        await hospital.start("public-edge", **({"wrap": swallowing} if lost == "swallowed" else {}))
    receipts = []
    client = net.sealing("intake", "radiologist", on_receipt=receipts.append, **hospital("intake"))
    response = await client.post("/", json=message(text("one", security={"nodes": "zone:public"}), scan()))
    if policy == "withhold":
        assert withheld(agent.parts[0]) == "part.missing" and agent.parts[1] == scan()
        assert receipts[0].outcomes == ("withheld", "readable")
    else:
        assert refusal(response) == ((503, "route.unreachable") if lost == "no path left" else (403, "part.missing"))
        assert agent.calls == []


async def test_a_quick_jobs_output_waits_for_a_slow_jobs(net):
    async def slowly(call):
        while not net.seen["physician"]:
            await asyncio.sleep(0.05)
        await asyncio.sleep(1)
        return slow.usual(call)

    links = [(name, "physician", 1) for name in ("intake", "thumbnailer", "transcriber")]
    links += [("intake", name, 1) for name in ("thumbnailer", "transcriber")]
    star = Map(net, links, accepts={"physician": ["text/*", "image/*"]}, limits={"physician": [{"max-width": 64}]})
    await net.edge("thumbnailer", thumbnailer(), **star("thumbnailer"))
    slow = await net.edge("transcriber", transcriber(), **star("transcriber"))
    slow.script = slowly
    agent = await net.edge("physician", limits={"piece_timeout": 0.1})
    task_of(await net.sealing("intake", "physician", **star("intake")).post("/", json=message(portrait(), voice())))
    assert agent.parts[0]["mediaType"] == "image/png" and agent.parts[1] == text(TRANSCRIPT)


async def test_a_sender_can_leave_only_so_much_waiting(net):
    hospital = Map(net)
    agent = await net.edge("radiologist", limits={"max_body": 64 << 10, "piece_timeout": 3600})
    await hospital.start("public-edge")
    client = net.sealing("intake", "radiologist", **hospital("intake"))
    # The last piece never comes, since its gateway is down.
    rules = [refusal(await client.post("/", json=message(text("la " * 20000), scan())))[1] for _ in range(5)]
    assert rules == ["route.unreachable"] * 4 + ["pieces.too-many"] and agent.calls == []


async def test_a_piece_cannot_be_sent_twice_and_a_message_runs_once(net):
    agent, client = await split(net)
    call = message(text("one"), scan())
    task_of(await client.post("/", json=call))
    piece, lead = packets_at(net, "radiologist")
    assert refusal(await post(net, piece)) == (409, "message.replayed")
    assert (await post(net, lead)).status_code in (403, 409)
    assert refusal(await client.post("/", json=call)) == (409, "message.replayed")
    assert len(agent.calls) == 1


async def test_the_last_edge_judges_each_piece_on_its_own_path(net, tmp_path):
    stricter = tmp_path / "stricter.yaml"
    policy = (net.home / "policy.yaml").read_text()
    stricter.write_text(
        policy.replace("    confidentiality: low\n", "    confidentiality: low\n    cache: no-cache\n", 1)
    )
    agent, client = await split(net, edge={"policy": str(stricter)})
    assert refusal(await client.post("/", json=message(text("one"), scan()))) == (403, "node.caches")
    assert agent.calls == []


async def test_a_message_to_several_is_sealed_once_and_planned_for_each(net):
    hospital = Map(net, accepts={"physician": ["text/*"]})
    await net.edge("transcriber", transcriber(), **hospital("transcriber"))
    agents = {name: await net.edge(name) for name in ("physician", "radiologist")}
    await hospital.start("core-gateway", "public-edge")
    async with PartsealTransport(home=net.home, name="intake", **hospital("intake")) as transport:
        answers = await transport.send_to_each(agents, message(text("listen"), voice()))
    assert [each.status_code for each in answers.values()] == [200, 200]
    assert agents["physician"].parts == [text("listen"), text(TRANSCRIPT)]
    assert agents["radiologist"].parts == [text("listen"), voice()]
    assert len({packets_at(net, name)[0].manifest.entries for name in agents}) == 1
