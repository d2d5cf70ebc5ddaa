"""`hijack.stream` gives a verdict on every agent that streams, however short its streams are."""

import asyncio
import json
import uuid

import pytest
from a2a.helpers import new_task_from_user_message
from a2a.server.tasks import TaskUpdater
from a2a.types import Message, Part, Role

from partseal.probe import suite
from partseal.probe.credentials import Credentials, Identity
from partseal.probe.trial import Settings, Trial
from tests.probe.test_real_endpoints import Echo, echo_agent
from tests.support.network import Network
from tests.support.probe_site import SERVER, results, with_result
from tests.support.weak_agent import No, WeakAgent
from tests.support.weak_server import weak_server


class Brief(Echo):
    seconds = 0

    async def execute(self, context, event_queue):
        task = context.current_task or new_task_from_user_message(context.message)
        await event_queue.enqueue_event(task)
        await asyncio.sleep(self.seconds)
        await TaskUpdater(event_queue, task.id, task.context_id).complete()


class Short(Brief):
    seconds = 0.05


class MessageOnly(Echo):
    async def execute(self, context, event_queue):
        said = Message(message_id=uuid.uuid4().hex, role=Role.ROLE_AGENT, parts=[Part(text="noted")])
        said.context_id = context.context_id
        await event_queue.enqueue_event(said)


async def verdict(site, url):
    first, other = (Identity(each.name, each.certificate) for each in (site.credentials.first, site.credentials.other))
    trial = Trial(url, Credentials(first, other, site.credentials.roots), Settings(120))
    (finding,) = (await suite.run(trial, suite.select(["hijack.stream"]))).findings
    return finding


@pytest.mark.parametrize("executor", [Brief, Short, MessageOnly])
@pytest.mark.parametrize("rest", [False, True], ids=["JSON-RPC", "REST"])
@pytest.mark.parametrize("old", [False, True], ids=["1.0", "0.3"])
async def test_a_stock_agent_is_caught_bare_and_passes_behind_its_edge(site, executor, rest, old):
    net = Network(site.home)
    with echo_agent(rest, old, executor) as upstream:
        try:
            await net.gateway(SERVER, upstream=upstream)
            bare, behind = await verdict(site, upstream), await verdict(site, net.url(SERVER))
        finally:
            await net.close()
    assert (bare.result, behind.result) == ("fail", "pass"), (bare.evidence, behind.evidence)
    assert "and the owner's succeeded" in behind.evidence


@pytest.mark.parametrize("events", [1, 0])
def test_where_there_is_nothing_to_take_over_the_verdict_says_what_was_checked(site, events):
    class Nameless(WeakAgent):
        def call(self, method, params, caller):
            return {"message": {"messageId": "answer", "parts": [{"text": "hello"}]}}

        def __call__(self, asked):
            status, headers, body = super().__call__(asked)
            return status, headers, body * events if b"Streaming" in asked.body else body

    with weak_server(site, agent=Nameless(site)) as url:
        (evidence,) = with_result(site.probe(url, "hijack.stream"), "pass").values()
    assert evidence.startswith("there is nothing to take over: the stream names no task and no context; the second")


def test_a_stream_that_all_callers_share_is_caught(site):
    class Shared(WeakAgent):
        def call(self, method, params, caller):
            said = self.tasks.setdefault(method, json.dumps(params))
            return {"message": {"messageId": "answer", "parts": [{"text": said}]}}

    with weak_server(site, agent=Shared(site)) as url:
        assert results(site.probe(url, "hijack.stream")) == {"hijack.stream": "fail"}


@pytest.mark.parametrize(
    ("lacks", "weakness", "result"),
    [
        (["SendStreamingMessage", "SubscribeToTask"], None, "skipped"),
        (["SendStreamingMessage"], None, "pass"),
        (["SendStreamingMessage"], "hijack.stream", "fail"),
        (["SubscribeToTask"], None, "pass"),
    ],
)
def test_only_an_agent_with_no_kind_of_stream_is_skipped(site, lacks, weakness, result):
    class Partial(WeakAgent):
        def call(self, method, params, caller):
            if method in lacks:
                raise No(200, -32004)
            return super().call(method, params, caller)

    with weak_server(site, agent=Partial(site, weakness)) as url:
        assert results(site.probe(url, "hijack.stream")) == {"hijack.stream": result}
