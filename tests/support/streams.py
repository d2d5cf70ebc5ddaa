"""Streams and webhooks on the `net` fixture."""

import json

import httpx

from partseal.cli.audit_options import Where
from tests.support.network import content_of, message, task_of, text

TASK = {"id": "t", "contextId": "c", "status": {"state": "TASK_STATE_WORKING"}}
WITH_CARDS = """modalities:
  card: {match: {media: [text/*, application/json], detects: credit-card}, readers: "role:billing"}"""


def logs_of(net, *names):
    return [source for source in Where(home=net.home).sources() if source.node in names]


def stream(**fields):
    return message(text("go"), method="SendStreamingMessage", **fields)


def chunks_of(events):
    updates = [event.get("result", event).get("artifactUpdate") for event in events]
    return [part for update in updates if update for part in update["artifact"]["parts"]]


def joined(parts):
    return "".join(part["text"] if "text" in part else content_of(part).decode() for part in parts)


class Sink:
    def __init__(self):
        self.posts, self.headers, self.status = [], [], 204

    async def __call__(self, scope, receive, send):
        self.posts.append(json.loads((await receive())["body"]))
        self.headers.append(dict(scope["headers"]))
        await send({"type": "http.response.start", "status": self.status})
        await send({"type": "http.response.body"})


async def with_webhook(net, connect):
    sink = Sink()
    url = await net.serve("sink", sink)
    agent, client = await connect("intake", "billing", webhook_hosts=[url.removeprefix("http://")])
    own = {"url": f"{url}/hook", "token": "callers-token"}
    task = task_of(await client.post("/", json=message(text("go"), configuration={"taskPushNotificationConfig": own})))
    given = agent.calls[0]["params"]["configuration"]["taskPushNotificationConfig"]

    async def notify(event, url=given["url"]):
        async with httpx.AsyncClient(trust_env=False) as http:
            return (await http.post(url, json=event, timeout=60)).status_code

    return sink, agent, client, task, own, given, notify
