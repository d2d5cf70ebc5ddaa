"""The SDK's own client on each binding, in front of the SDK's own agent on each other."""

import asyncio

import pytest
from a2a.types import (
    CancelTaskRequest,
    DeleteTaskPushNotificationConfigRequest,
    GetExtendedAgentCardRequest,
    GetTaskPushNotificationConfigRequest,
    GetTaskRequest,
    ListTaskPushNotificationConfigsRequest,
    ListTasksRequest,
    Part,
    SubscribeToTaskRequest,
    TaskPushNotificationConfig,
    TaskState,
)
from a2a.utils.errors import InvalidRequestError, TaskNotCancelableError, TaskNotFoundError, UnsupportedOperationError

from partseal.model.errors import InputError
from partseal.settings.config import load_config
from tests.support.grpc_agent import BINDINGS, request, send, stock_agent, stock_clients
from tests.support.network import SCAN, message, refusal, rpc, text
from tests.support.programs import free_port

HELLO, REDACTED = Part(text="hello"), Part(text="SSN [REDACTED]")
FILE = Part(raw="Größe >>>???".encode(), media_type="text/plain", filename="size.txt")
CARD = "/.well-known/agent-card.json"


def listening():
    return {"grpc_listen": f"127.0.0.1:{free_port()}"}


async def use_every_operation(agent, client, streaming):
    task = await send(client, HELLO, FILE)
    assert [*task.artifacts[0].parts] == [HELLO, FILE, REDACTED] and [*agent.messages[-1].parts] == [HELLO, FILE]
    fetched = await client.get_task(GetTaskRequest(id=task.id, history_length=0))
    assert fetched.artifacts == task.artifacts and task.history and not fetched.history
    listed = await client.list_tasks(ListTasksRequest(context_id=task.context_id, include_artifacts=True, page_size=7))
    assert [each.artifacts for each in listed.tasks] == [task.artifacts] and listed.page_size == 7

    # The agent finishes only once its artifact has arrived, so a buffer on the way would hold this for ever.
    agent.may_finish.clear()
    async with asyncio.timeout(60):
        async for event in streaming.send_message(request(HELLO)):
            if event.HasField("artifact_update"):
                assert [*event.artifact_update.artifact.parts] == [HELLO, REDACTED]
                agent.may_finish.set()
    assert event.status_update.status.state == TaskState.TASK_STATE_COMPLETED

    asking = await send(client, Part(text="ask"))
    wanted = TaskPushNotificationConfig(id="mine", task_id=asking.id, url="http://127.0.0.1:1/hook", token="t")
    await client.create_task_push_notification_config(wanted)
    which = {"id": "mine", "task_id": asking.id}
    assert await client.get_task_push_notification_config(GetTaskPushNotificationConfigRequest(**which)) == wanted
    await client.delete_task_push_notification_config(DeleteTaskPushNotificationConfigRequest(**which))
    left = await client.list_task_push_notification_configs(ListTaskPushNotificationConfigsRequest(task_id=asking.id))
    assert not left.configs
    events = streaming.subscribe(SubscribeToTaskRequest(id=asking.id))
    assert (await anext(events)).task.id == asking.id
    await events.aclose()
    assert (await client.cancel_task(CancelTaskRequest(id=asking.id))).status.state == TaskState.TASK_STATE_CANCELED

    with pytest.raises(TaskNotCancelableError):
        await client.cancel_task(CancelTaskRequest(id=task.id))
    with pytest.raises(UnsupportedOperationError):
        await anext(streaming.subscribe(SubscribeToTaskRequest(id=task.id)))
    with pytest.raises(TaskNotFoundError):
        await client.get_task(GetTaskRequest(id="unknown"))
    with pytest.raises(InvalidRequestError, match="partseal refused this call"):
        await send(client, Part(raw=SCAN, media_type="application/dicom"))  # for no purpose


@pytest.mark.parametrize("agents", [*BINDINGS, "grpc://"])
async def test_a_caller_on_any_binding_reaches_an_agent_on_any_other(net, agents):
    agent, http, grpc = await stock_agent(net, "GRPC" if agents == "grpc://" else agents)
    upstream = grpc if agents == "grpc://" else http
    await net.gateway("radiologist", upstream=upstream, webhook_hosts=["127.0.0.1:1"], **listening())
    card = await net.plain("intake", "radiologist").get(CARD)
    assert sorted(each["protocolBinding"] for each in card.json()["supportedInterfaces"]) == sorted(BINDINGS)
    assert "inner.invalid" not in card.text
    for binding in BINDINGS:
        await use_every_operation(agent, *await stock_clients(net, "intake", net.url("radiologist"), binding))


@pytest.mark.parametrize("agents", ["HTTP+JSON", "GRPC"])
async def test_a_routing_nodes_card_leads_a_caller_on_any_binding_to_the_agent(net, agents):
    agent, http, _ = await stock_agent(net, agents)
    await net.gateway("radiologist", upstream=http)
    await net.gateway("core-gateway", "radiologist", **listening())
    for binding in BINDINGS:
        client, streaming = await stock_clients(net, "intake", f"{net.url('core-gateway')}/to/radiologist", binding)
        note = Part(text="a note that no wire may show")
        task = await send(client, note)
        assert task.artifacts[0].parts[0] == note and [*agent.messages[-1].parts] == [note]
        assert (await client.get_task(GetTaskRequest(id=task.id))).status == task.status
        *_, last = [each async for each in streaming.send_message(request(HELLO))]
        assert last.status_update.status.state == TaskState.TASK_STATE_COMPLETED
    assert net.seen["radiologist"] and not any(note.text.encode() in body for body in net.seen["radiologist"])


@pytest.mark.parametrize("agents", BINDINGS)
async def test_a_caller_that_reads_no_card_is_translated_too(net, agents):
    agent, http, _ = await stock_agent(net, agents)
    await net.gateway("radiologist", upstream=http)
    client = net.plain("intake", "radiologist")
    by_rest = await client.post("/rest/message:send", json=message(text("one"))["params"])
    by_jsonrpc = await client.post("/a2a/jsonrpc", json=message(text("two")))
    assert by_rest.json()["task"]["artifacts"][0]["parts"][0] == text("one")
    assert by_jsonrpc.json()["result"]["task"]["artifacts"][0]["parts"][0] == text("two")
    assert len(agent.messages) == 2


async def test_the_extended_card_names_each_listener_whichever_it_is_asked_on(net):
    _, _, grpc = await stock_agent(net, "GRPC", extended=True)
    settings = {"listen": net.url("radiologist").removeprefix("https://"), **listening()}
    await net.gateway("radiologist", upstream=grpc, **settings)
    for binding in BINDINGS:
        client, _ = await stock_clients(net, "intake", net.url("radiologist"), binding)
        card = await client.get_extended_agent_card(GetExtendedAgentCardRequest())
        assert card.name == "stock" and [each.url for each in card.supported_interfaces] == [
            f"{net.url('radiologist')}/partseal/jsonrpc",
            f"{net.url('radiologist')}/partseal/rest",
            settings["grpc_listen"],
        ]


@pytest.mark.parametrize(
    ("settings", "address"),
    [
        ({}, "localhost:{port}"),
        ({"listen": "127.0.0.2:1"}, "127.0.0.1:{port}"),
        ({"public_url": "https://front.example/a"}, "front.example:{port}"),
        ({"grpc_public_address": "grpc.example:443"}, "grpc.example:443"),
    ],
    ids=["host", "other-interface", "public-url", "public-address"],
)
async def test_the_card_gives_the_grpc_address_at_which_its_reader_finds_the_node(net, settings, address):
    await net.edge("radiologist", grpc_listen=f"127.0.0.1:{(port := free_port())}", **settings)
    card = (await net.plain("intake", "radiologist").get(CARD, headers={"host": "localhost:1"})).json()
    assert card["supportedInterfaces"][-1]["url"] == address.format(port=port)


async def test_a_call_in_0_3_is_not_translated(net):
    agent, _, grpc = await stock_agent(net, "GRPC")
    await net.gateway("radiologist", upstream=grpc)
    old = rpc("message/send", {"message": {"messageId": "m", "role": "user", "parts": [text("hello")]}})
    response = await net.plain("intake", "radiologist").post("/", json=old, headers={"a2a-version": "0.3"})
    assert (response.json()["error"]["code"], agent.messages) == (-32009, [])


async def test_a_tenant_whose_path_is_not_listed_does_not_reach_a_rest_agent(net):
    agent, http, _ = await stock_agent(net, "HTTP+JSON")
    await net.gateway("radiologist", upstream=http)
    sent = message(text("hello"))
    sent["params"]["tenant"] = "admin"
    response = await net.plain("intake", "radiologist").post("/partseal/jsonrpc", json=sent)
    assert (refusal(response), agent.messages) == ((502, "upstream.unreachable"), [])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"upstream": "grpc://agent"}, "has a port and no path"),
        ({"upstream": "grpc://agent:1/a2a"}, "has a port and no path"),
        ({"upstream": "grpc://agent:1", "upstream_dialect": "legacy"}, "starts with http"),
        ({"grpc_listen": "127.0.0.1:1", "upstream_dialect": "mcp"}, "gRPC is for A2A"),
        ({"grpc_listen": "127.0.0.1:1", "listen": "127.0.0.1:1"}, "a port of its own"),
        ({"grpc_listen": "127.0.0.1:1", "ext_proc": True}, 'leave "grpc-listen" out'),
        ({"grpc_public_address": "front.example:1"}, 'needs "grpc-listen"'),
    ],
)
def test_settings_that_cannot_work_say_why(settings, cause):
    with pytest.raises(InputError, match=cause):
        load_config(home="home", name="a", **settings)
