"""The stock Python SDK on both sides of the codec."""

import base64
import json

import httpx
import pytest
from a2a.client.errors import A2AClientError
from a2a.client.transports.jsonrpc import JsonRpcTransport
from a2a.client.transports.rest import RestTransport
from a2a.compat.v0_3.jsonrpc_transport import CompatJsonRpcTransport
from a2a.compat.v0_3.rest_transport import CompatRestTransport
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore
from a2a.types import AgentCard, GetTaskRequest, Message, Part, Role, SendMessageRequest
from a2a.utils.errors import A2AError, InvalidRequestError, TaskNotFoundError
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.applications import Starlette

from partseal.model.errors import Denied, NotFound
from partseal.protocols.a2a.decoding import decode_reply, restore_request
from partseal.protocols.a2a.document import Dialect
from partseal.protocols.a2a.refusals import refusal, refusal_event
from partseal.protocols.messages import HttpReply, HttpRequest
from tests.support.a2a import LIMITS, b64, decoded, post, rpc, send
from tests.support.json_values import OBJECTS, TEXTS, VALUES

NEW, REST, OLD, OLD_REST = Dialect
CLIENTS = {NEW: JsonRpcTransport, REST: RestTransport, OLD: CompatJsonRpcTransport, OLD_REST: CompatRestTransport}
HELLO = Message(message_id="m", role=Role.ROLE_USER, parts=[Part(text="hello")])


class Agent(AgentExecutor):
    def __init__(self):
        self.seen = []
        handler = DefaultRequestHandler(agent_executor=self, task_store=InMemoryTaskStore(), agent_card=AgentCard())
        routes = create_jsonrpc_routes(handler, "/", enable_v0_3_compat=True)
        self.app = Starlette(routes=routes + create_rest_routes(handler, enable_v0_3_compat=True, path_prefix="/rest"))

    async def execute(self, context, event_queue):
        self.seen.append(Message())
        self.seen[-1].CopyFrom(context.message)
        self.seen[-1].ClearField("task_id")
        await event_queue.enqueue_event(HELLO)

    async def cancel(self, context, event_queue):
        raise NotImplementedError

    async def ask(self, request):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(self.app), base_url="http://agent.test") as http:
            return await http.request(request.method, request.target, headers=request.headers, content=request.body)


def client_of(dialect, answer):
    """Return the SDK's client for a dialect, whose calls are decoded and handed to `answer`."""

    def handle(request):
        call = decoded(
            HttpRequest(request.method, request.url.raw_path.decode(), dict(request.headers), request.content)
        )
        status, headers, body = answer(call)
        return httpx.Response(status, headers=headers, content=body)

    url = "http://agent.test/rest" if "rest" in dialect else "http://agent.test/"
    return CLIENTS[dialect](httpx.AsyncClient(transport=httpx.MockTransport(handle)), AgentCard(), url)


def denied():
    error = Denied("reader.not-allowed", part=1)
    error.audit_id = "gateway/17"
    return error


@pytest.mark.parametrize("dialect", Dialect)
async def test_the_stock_client_shows_the_rule_the_part_and_the_audit_id(dialect):
    client, said = client_of(dialect, lambda call: refusal(denied(), call)), r"not-allowed \(part 1\).*gateway/17"
    with pytest.raises(InvalidRequestError, match=said):
        await client.send_message(SendMessageRequest(message=HELLO))
    with pytest.raises(InvalidRequestError, match=said):
        await anext(client.send_message_streaming(SendMessageRequest(message=HELLO)))


@pytest.mark.parametrize("dialect", Dialect)
async def test_the_stock_client_sees_a_refusal_in_mid_stream(dialect):
    client = client_of(
        dialect, lambda call: (200, {"content-type": "text/event-stream"}, refusal_event(denied(), call))
    )
    with pytest.raises((A2AError, A2AClientError), match=r"reader\.not-allowed"):
        await anext(client.send_message_streaming(SendMessageRequest(message=HELLO)))


@pytest.mark.parametrize("dialect", Dialect)
async def test_somebody_elses_task_is_the_dialects_own_task_not_found(dialect):
    error, calls = NotFound("task.not-found", "it is somebody else's"), []
    error.audit_id = "gateway/17"
    with pytest.raises(TaskNotFoundError):
        await client_of(dialect, lambda call: calls.append(call) or refusal(error, call)).get_task(
            GetTaskRequest(id="t")
        )
    calls[0].headers["a2a-version"] = dialect[:3]
    ours, its_own = refusal(error, calls[0]), await Agent().ask(calls[0].encode())
    assert (ours.status, json.loads(ours.body)["error"]) == (its_own.status_code, its_own.json()["error"])


@st.composite
def spelt_parts(draw, dialect):
    """A part of any kind, in any of the spellings that the SDK takes."""
    kind, content = draw(st.sampled_from(["text", "raw", "url", "data"])), draw(st.binary(max_size=9))
    snake, media_type, name = draw(st.booleans()), draw(st.sampled_from(["", "image/png", "a/b; c=d"])), draw(TEXTS)
    file = {"mime_type" if snake else "mimeType": media_type, "name": name}
    if dialect in (NEW, REST):
        raw = draw(st.sampled_from([b64(content), base64.urlsafe_b64encode(content).decode().rstrip("=")]))
        part = {kind: draw({"raw": st.just(raw), "data": VALUES}.get(kind, TEXTS)), "filename": name}
        part["media_type" if snake else "mediaType"] = media_type
    elif kind == "text":
        part = {"text": draw(TEXTS)}
    elif kind == "data":
        part = {"data": draw(OBJECTS) if dialect is OLD else {"data": draw(OBJECTS)}}
    elif dialect is OLD:
        part = {"file": file | ({"bytes": b64(content)} if kind == "raw" else {"uri": draw(TEXTS)})}
    else:
        twice = b64(b64(content).encode())
        part = {"file": file | ({"fileWithBytes": twice} if kind == "raw" else {"file_with_uri": draw(TEXTS)})}
    return part | draw(st.fixed_dictionaries({}, optional={"metadata": OBJECTS}))


@pytest.mark.parametrize("dialect", Dialect)
@settings(max_examples=40)
@given(data=st.data())
async def test_the_agent_sees_the_same_message_directly_and_through_the_codec(dialect, data):
    parts = data.draw(st.lists(spelt_parts(dialect), min_size=1, max_size=3))
    request = send(*parts, dialect=dialect, contextId="c", metadata=data.draw(OBJECTS))
    call, agent = decoded(request), Agent()
    rebuilt = restore_request(call.skeleton(), LIMITS)
    for slot, source in zip(rebuilt.slots, call.slots, strict=True):
        slot.put(source.part)
    for each in (request, call.encode(), rebuilt.encode()):
        await agent.ask(each)
    direct, passed_on, carried = agent.seen
    assert direct == passed_on == carried
    assert [part.raw for part in direct.parts] == [s.part.content if s.part.kind == "raw" else b"" for s in call.slots]


async def test_an_error_of_the_stock_agent_is_a_shape_that_we_know():
    for request in (
        send(role=None),
        send(dialect=REST, role=None),
        send(dialect=OLD, role=None),
        post(rpc("ListTasks", {})),
    ):
        call = decoded(request)
        answer = await Agent().ask(call.encode())
        assert decode_reply(call, HttpReply(answer.status_code, dict(answer.headers), answer.content), LIMITS).is_error
