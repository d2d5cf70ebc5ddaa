"""The client's edge. The SDK's calls through it, and its streams' back-pressure, are in tests/integration."""

import asyncio
import shutil

import httpx
import pytest
from a2a.client import ClientConfig, create_client
from a2a.types import Message, Part, Role, SendMessageRequest
from a2a.utils.errors import InvalidRequestError

from partseal import InputError, PartsealTransport
from partseal.crypto.packet import verify_proof
from tests.support.network import (
    SCAN,
    VERSION,
    answer_of,
    bill,
    message,
    refusal,
    scan,
    text,
)
from tests.support.stock_agent import StockAgent


async def test_only_ciphertext_leaves_the_client(net):
    agent = await net.edge("radiologist")
    response = await net.sealing("intake", "radiologist").post("/", json=message(text("a private note"), scan()))
    assert answer_of(response) == [text("noted")] and agent.parts == [text("a private note"), scan()]
    (sent,) = net.seen["radiologist"]
    assert b"private" not in sent and SCAN[1000:1032] not in sent


async def test_the_sdk_raises_a_refusal_that_never_left_the_client(net):
    await net.edge("radiologist", StockAgent().app)
    client = await create_client(
        "partseal://radiologist", ClientConfig(httpx_client=net.sealing("intake", "radiologist"))
    )
    net.seen["radiologist"].clear()
    parts = [Part(text="hello"), Part(text="380.00", metadata=bill()["metadata"])]
    request = SendMessageRequest(message=Message(message_id="m", role=Role.ROLE_USER, parts=parts))
    with pytest.raises(InvalidRequestError, match=r"reader\.not-allowed \(part 1\)"):
        await anext(client.send_message(request))
    assert not net.seen["radiologist"]
    assert [entry["decision"] for entry in await net.entries("intake")][-1] == "deny"


async def test_a_mistaken_scheme_fails_both_ways_round(net):
    agent = await net.edge("radiologist")
    with pytest.raises(httpx.UnsupportedProtocol):
        await net.sealing("intake", "radiologist").post(net.url("radiologist"), json=message(text("hello")))
    with pytest.raises(httpx.UnsupportedProtocol):
        await net.plain("intake").post("partseal://radiologist/", json=message(text("hello")))
    assert not agent.headers


@pytest.mark.parametrize("method", ["SendMessage", "SendStreamingMessage"])
async def test_the_receipt_is_the_recipients_signed_word_on_each_part(net, method):
    await net.edge("coordinator")
    receipts, sent = [], message(text("hello"), scan(), method=method)
    await net.sealing("intake", "coordinator", on_receipt=receipts.append).post("/", json=sent)
    (receipt,) = receipts
    assert receipt[:3] == ("coordinator", sent["params"]["message"]["messageId"], ("readable", "sealed"))
    signed = verify_proof(net.node("coordinator").sealer.keyring.roster, receipt.proof)
    assert (signed.sender, signed.message_id) == receipt[:2]


async def test_a_receipt_callback_that_fails_does_not_keep_the_stream(net):
    def fail(receipt):
        raise KeyError("mine")

    await net.edge("radiologist")
    intake = net.sealing("intake", "radiologist", on_receipt=fail, limits={"max_streams": 1})
    kept = []
    for _ in range(2):
        with pytest.raises(KeyError, match="mine") as failure:
            await intake.post("/", json=message(text("hello"), method="SendStreamingMessage"))
        kept.append(failure)


async def test_the_wait_for_an_answer_is_bounded_by_the_settings(net):
    agent = await net.edge("radiologist")
    agent.script = lambda call: asyncio.Event().wait()
    intake = net.sealing("intake", "radiologist", limits={"agent_timeout": 0.5})
    assert refusal(await intake.post("/", json=message(text("hello")))) == (502, "upstream.timeout")


async def test_a_node_that_is_down_is_a_503_and_the_message_may_be_sent_again(net):
    intake, sent = net.sealing("intake", "radiologist"), message(text("hello"))
    assert refusal(await intake.post("/", json=sent)) == (503, "route.unreachable")
    await net.edge("radiologist")
    assert answer_of(await intake.post("/", json=sent)) == [text("noted")]


async def test_broken_settings_or_a_broken_policy_send_nothing(net):
    with pytest.raises(InputError, match='did you mean "peers"'):
        PartsealTransport(home=net.home, name="intake", peer={})
    agent = await net.edge("radiologist")
    broken = shutil.copy(net.home / "policy.yaml", net.home / "broken.yaml")
    broken.write_text(broken.read_text().replace("confidentiality", "confidentialty"))
    with pytest.raises(InputError, match="confidentialty"):
        await net.sealing("intake", "radiologist", policy=str(broken)).post("/", json=message(text("hello")))
    assert not agent.headers


async def test_it_needs_only_its_own_folder_and_can_be_used_again_after_closing(net, tmp_path):
    agent = await net.edge("radiologist")
    own = shutil.copytree(net.home / "principals" / "intake", tmp_path / "alone")
    transport = PartsealTransport(home=own, name="intake", peers=net.urls("radiologist"))
    before = asyncio.all_tasks()
    for _ in range(2):
        async with httpx.AsyncClient(transport=transport, headers=VERSION, timeout=60) as http:
            sending = (http.post("partseal://Radiologist", json=message(text("hello"))) for _ in range(3))
            assert [answer_of(each) for each in await asyncio.gather(*sending)] == [[text("noted")]] * 3
    assert len(agent.calls) == 6
    assert not [task for task in asyncio.all_tasks() - before if "_repeat" in repr(task)]
