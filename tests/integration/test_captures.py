"""Every captured exchange of the stock SDK, played through running nodes to an agent that answers as it did then."""

import json
import re

import httpx
import pytest
from starlette.requests import Request
from starlette.responses import Response

from tests.support.network import edit_policy
from tests.support.places import PLACES, plug_in
from tests.support.stock_agent import Webhook

SSN = "123-45-6789"
PAGE_TOKEN = r'"nextPageToken": ?"([^"]+)"'
FILTER = "    filter:\n      action: redact\n      detectors: us-ssn\n      words: project nightingale\n"


class Playback:
    def __init__(self):
        self.reply = self.got = self.hook = None

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        self.got = request, await request.body()
        status, media_type, body = self.reply
        # Like a real agent, it shows the webhook that it was given.
        if found := re.search(r'"url":\s*"(http://127[^"]+)"', self.got[1].decode()):
            self.hook = found[1]
        await Response(re.sub(r"http://127[^\"]+/sink", self.hook or "", body), status, None, media_type)(
            scope, receive, send
        )


def meaning(body):
    """Return the JSON of a body or of each event, less the nulls that an error spells out."""
    texts = re.findall(r"^data: (.*)", body, re.MULTILINE) or [body or "null"]
    trees = [json.loads(each) for each in texts]
    for tree in trees:
        if isinstance(tree, dict) and "error" in tree:
            tree["error"] = {name: value for name, value in tree["error"].items() if value is not None}
    return trees


async def play(net, shared, place):
    """Yield the name of each capture and, for each of its bodies, what it was and what came out of partseal."""
    folder, used = shared / "a2a-captures", {"INDEX.json"}
    index = json.loads((folder / "INDEX.json").read_text())
    edit_policy(net, "[image/jpeg, image/png]", "[image/jpeg, image/png, application/pdf]")
    edit_policy(net, "    regions:\n      face: role:clinician\n")  # These pictures could not be searched for faces.
    agent, webhook = Playback(), Webhook()
    http, url = await plug_in(net, place, agent, **await webhook.start(net))
    del http.headers["a2a-version"]

    def body(name, side):
        files = [*folder.glob(f"{name}.{side}.*")]
        used.update(file.name for file in files)
        # The captures share one message id, which would make replays of them.
        content = files[0].read_text().replace('"m-1"', f'"{name}"') if files else ""
        return re.sub(r"http://127[^\"]+/sink", webhook.url.replace("hook", "sink"), content)

    # A notification was captured before the send that asked for it had ended.
    for name in sorted(index, key=lambda name: (name.split("-")[:2], "webhook" in name)):
        entry, sent, answer = index[name], body(name, "req"), body(name, "resp")
        headers = {key: value for key, value in entry["request_headers"].items() if key not in ("host", "connection")}
        if "webhook" in name:
            async with httpx.AsyncClient(verify=False, trust_env=False, timeout=60) as agents_own:
                posted = await agents_own.post(agent.hook, content=sent, headers=headers)
            assert posted.status_code == entry["status"], (name, posted.text)
            assert webhook.tokens[-1] == headers["x-a2a-notification-token"]
            yield name, [(sent, json.dumps(webhook.bodies[-1]))]
            continue
        agent.reply, agent.got = (entry["status"], entry["response_headers"]["content-type"], answer), None
        target = entry["path"] + (f"?{entry['query']}" if entry["query"] else "")
        response = await http.request(entry["method"], url + target, content=sent, headers=headers)
        assert response.status_code == entry["status"] and agent.got, (name, response.text)
        request, got = agent.got
        assert (request.method, request.url.path, request.url.query) == (entry["method"], entry["path"], entry["query"])
        for header in ("a2a-version", "a2a-extensions", "x-a2a-extensions"):
            assert request.headers.get(header) == headers.get(header), name
        assert "/sink" not in got.decode() and "dummy-token" not in got.decode(), name
        if "card" in name:
            assert url in response.text and entry["request_headers"]["host"] not in response.text, name
            assert json.loads(response.text).get("result", response.json())["name"] in answer
            continue
        if agent.hook:
            got = got.replace(agent.hook.encode(), webhook.url.replace("hook", "sink").encode())
            got = got.replace(agent.hook.rpartition("/")[2].encode(), b"dummy-token")
        # A list counts what is on its page, so as not to count other callers' tasks.
        answer = re.sub(r'"totalSize":\d+', '"totalSize":2', answer)
        if token := re.search(PAGE_TOKEN, answer):
            stand_in = re.search(PAGE_TOKEN, response.text)[1]
            assert stand_in != token[1], name
            answer = answer.replace(token[1], stand_in)
        yield name, [(sent, got.decode()), (answer, response.text)]
    assert used == {file.name for file in folder.iterdir()}


@pytest.mark.parametrize("place", PLACES)
async def test_every_capture_keeps_its_meaning_in_both_directions(net, shared, place):
    edit_policy(net, FILTER, "")
    async for name, bodies in play(net, shared, place):
        for was, came in bodies:
            assert meaning(came) == meaning(was), name


@pytest.mark.parametrize("place", ["gateway", "transport"])
async def test_no_capture_gets_a_filtered_number_through(net, shared, place):
    redacted = set()
    async for name, bodies in play(net, shared, place):
        for was, came in bodies:
            # Between the texts of a stream's chunks there is only JSON.
            joined = [re.sub(r'"}.*?"text": ?"', "", each, flags=re.DOTALL) for each in (was, came)]
            assert SSN not in came + joined[1], name
            if SSN in was + joined[0]:
                assert "[REDACTED]" in came, name
                redacted.add(name.split("-", 2)[2])
    assert redacted >= {"error", "chunks", "push", "push-webhook1"}
