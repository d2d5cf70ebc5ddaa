"""The SDKs' own clients, with only their TLS settings changed, in front of the SDK's own agent."""

import asyncio
import json
import subprocess
import uuid
from pathlib import Path

import pytest
from a2a.client import A2ACardResolver, ClientConfig, ClientFactory
from a2a.types import (
    CancelTaskRequest,
    GetTaskPushNotificationConfigRequest,
    GetTaskRequest,
    Message,
    Part,
    Role,
    SendMessageRequest,
    TaskPushNotificationConfig,
    TaskState,
)

from tests.support.network import edit_policy
from tests.support.npm import node_with
from tests.support.places import PLACES, plug_in
from tests.support.programs import ROOT
from tests.support.stock_agent import INTERFACES, StockAgent, Webhook

JS = Path(__file__).parent / "js"
HELLO = Part(text="hello")
PICTURE = Part(raw=b"\x89PNG\r\n\x1a\n\xfb\xff", media_type="image/png")
REDACTED = "SSN [REDACTED]"


def request(*parts, **fields):
    return SendMessageRequest(message=Message(message_id=str(uuid.uuid4()), role=Role.ROLE_USER, parts=parts, **fields))


async def send(client, *parts, **fields):
    (answer,) = [each async for each in client.send_message(request(*parts, **fields))]
    return answer.task


async def clients(http, url, binding, version):
    """Return a client that does not stream and one that does, for one interface of the card as it is served."""
    card = await A2ACardResolver(http, url).get_agent_card()
    (chosen,) = [i for i in card.supported_interfaces if (i.protocol_binding, i.protocol_version) == (binding, version)]
    assert chosen.url.rstrip("/") == url + ("" if binding == "JSONRPC" else "/rest")
    del card.supported_interfaces[:]
    card.supported_interfaces.append(chosen)
    settings = {"httpx_client": http, "supported_protocol_bindings": [binding]}
    return [ClientFactory(ClientConfig(streaming=streams, **settings)).create(card) for streams in (False, True)]


@pytest.mark.parametrize("place", PLACES)
async def test_the_python_client_sends_streams_gets_cancels_and_is_pushed_to_in_every_dialect(net, place):
    edit_policy(net, "    regions:\n      face: role:clinician\n")  # This picture could not be searched for faces.
    agent, webhook = StockAgent(), Webhook()
    http, url = await plug_in(net, place, agent.app, **await webhook.start(net))
    del http.headers["a2a-version"]
    for binding, version in INTERFACES:
        client, streaming = await clients(http, url, binding, version)

        task = await send(client, HELLO, PICTURE)
        assert task.status.state == TaskState.TASK_STATE_COMPLETED
        assert [*task.artifacts[0].parts] == [HELLO, PICTURE, Part(text=REDACTED)]
        assert (await client.get_task(GetTaskRequest(id=task.id))).artifacts == task.artifacts

        # The agent finishes only once its artifact has arrived, so a buffer on the way would hold this for ever.
        agent.may_finish.clear()
        async with asyncio.timeout(60):
            async for event in streaming.send_message(request(HELLO)):
                if event.HasField("artifact_update"):
                    assert [part.text for part in event.artifact_update.artifact.parts] == ["hello", REDACTED]
                    agent.may_finish.set()
        assert event.status_update.status.state == TaskState.TASK_STATE_COMPLETED

        asking = await send(client, Part(text="ask"))
        cancelled = await client.cancel_task(CancelTaskRequest(id=asking.id))
        assert cancelled.status.state == TaskState.TASK_STATE_CANCELED

        webhook.bodies.clear()
        asking = await send(client, Part(text="ask"))
        wanted = TaskPushNotificationConfig(id="mine", task_id=asking.id, url=webhook.url, token=binding + version)
        await client.create_task_push_notification_config(wanted)
        which = GetTaskPushNotificationConfigRequest(id="mine", task_id=asking.id)
        assert await client.get_task_push_notification_config(which) == wanted
        await send(client, HELLO, task_id=asking.id, context_id=asking.context_id)
        pushed = await webhook.until_completed()
        assert REDACTED in pushed and "123-45-6789" not in pushed and webhook.tokens[-1] == wanted.token


@pytest.fixture(scope="session")
def node():
    return node_with(JS)


async def run_with_recipe(net, node, gateway, script, *arguments):
    """Run a script after the manual's TLS recipe, with only its address and folder filled in. Return its JSON."""
    recipe = net.home / "partseal-tls.mjs"
    shown = (ROOT / "examples" / "partseal-tls.mjs").read_text()
    filled = shown.replace("127.0.0.1:8443", gateway.removeprefix("https://"))
    recipe.write_text(filled.replace('"home/', f'"{net.home}/'))
    command = [node, "--import", recipe, JS / script, *arguments]
    ran = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, timeout=120)
    assert ran.returncode == 0, ran.stderr
    return json.loads(ran.stdout)


async def test_the_recipe_serves_every_http_client_of_node_and_only_for_the_gateway(net, node):
    await net.edge("radiologist", StockAgent().app)
    await net.edge("physician", StockAgent().app)
    gateway, other = net.url("radiologist"), net.url("physician")
    saw = await run_with_recipe(net, node, gateway, "http-clients.mjs", gateway, other)
    assert saw == {name: [200, "untrusted"] for name in ("fetch", "undici", "https")}


@pytest.mark.parametrize("binding", ["JSONRPC", "HTTP+JSON"])
async def test_the_javascript_client_sends_streams_gets_cancels_and_is_pushed_to(net, node, binding):
    agent, webhook = StockAgent(), Webhook()
    _, url = await plug_in(net, "gateway", agent.app, **await webhook.start(net))
    saw = await run_with_recipe(net, node, url, "client.mjs", url, binding, webhook.url)

    assert saw["binding"] == binding
    assert [*agent.messages[0].parts] == [HELLO, PICTURE]
    picture = {"raw": "iVBORw0KGgr7/w==", "mediaType": "image/png"}
    assert saw["sent"]["artifacts"][0]["parts"] == [{"text": "hello"}, picture, {"text": REDACTED}]
    assert saw["fetched"]["artifacts"] == saw["sent"]["artifacts"]
    assert [kind for event in saw["events"] for kind in event] == ["task", "artifactUpdate", "statusUpdate"]
    assert saw["events"][1]["artifactUpdate"]["artifact"]["parts"][-1] == {"text": REDACTED}
    assert saw["cancelled"]["status"]["state"] == "TASK_STATE_CANCELED"
    pushed = await webhook.until_completed()
    assert REDACTED in pushed and "123-45-6789" not in pushed and set(webhook.tokens) == {"mine"}


@pytest.mark.parametrize("place", ["gateway", "middleware"])
async def test_files_go_whole_between_the_javascript_client_and_the_python_agent_in_0_3_rest(net, node, place):
    agent, texts = StockAgent(), ["hello, world", "test", "aGVsbG8gd29ybGQh"]

    async def as_uvicorn_serves_it(scope, receive, send):
        async def named(event):
            await send(event | {"headers": [*event.get("headers", ()), (b"server", b"uvicorn")]})

        await agent.app(scope, receive, named)

    _, url = await plug_in(net, place, as_uvicorn_serves_it if place == "gateway" else agent.app)
    saw = await run_with_recipe(net, node, url, "files-03.mjs", f"{url}/rest", *texts)
    assert [[part.raw.decode() for part in message.parts] for message in agent.messages] == [texts, texts]
    assert saw == {"sent": texts, "streamed": texts}
