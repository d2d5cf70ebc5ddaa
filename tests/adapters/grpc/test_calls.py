"""grpcio's client in front of a gateway, and a scripted grpcio server behind it."""

import asyncio
import inspect
import json
import ssl
import sys
import time
import uuid

import grpc
import pytest
from a2a.types import (
    Artifact,
    GetTaskRequest,
    Message,
    Part,
    Role,
    SendMessageResponse,
    StreamResponse,
    Task,
    TaskArtifactUpdateEvent,
    TaskState,
    TaskStatus,
    a2a_pb2_grpc,
)
from cryptography import x509
from google.rpc import error_details_pb2, status_pb2
from joserfc import jwt
from joserfc.jwk import ECKey

from partseal import PartsealMiddleware
from partseal.adapters.gateway import Gateway
from partseal.adapters.server import lifespan
from partseal.keys.authority.operations import AuthorityAdmin
from partseal.keys.home import Folder
from partseal.model.errors import InputError
from partseal.settings.config import load_config
from tests.support.grpc_agent import channel_to, grpc_server, request
from tests.support.network import SCAN, TREATMENT, message, refusal, text
from tests.support.programs import free_port
from tests.support.stock_agent import StockAgent, until

Code = grpc.StatusCode
HELLO = Part(text="hello")
CANARY = "canary-4f1d9b27e6"
SEND = "/lf.a2a.v1.A2AService/SendMessage"


def said(*parts):
    return SendMessageResponse(message=Message(message_id=str(uuid.uuid4()), role=Role.ROLE_AGENT, parts=parts))


def begun():
    return StreamResponse(task=Task(id="t", context_id="c", status=TaskStatus(state=TaskState.TASK_STATE_WORKING)))


def chunk(content):
    artifact = Artifact(artifact_id=str(uuid.uuid4()), parts=[Part(text=content)])
    update = TaskArtifactUpdateEvent(task_id="t", context_id="c", artifact=artifact, last_chunk=True)
    return StreamResponse(artifact_update=update)


class Scripted(a2a_pb2_grpc.A2AServiceServicer):
    def __init__(self):
        self.requests, self.metadata, self.ended = [], [], 0
        self.script = lambda context: said(Part(text="noted"))

    def note(self, sent, context):
        self.requests.append(sent)
        self.metadata.append(dict(context.invocation_metadata()))
        self.time_left = context.time_remaining()

    async def SendMessage(self, sent, context):
        self.note(sent, context)
        try:
            answer = self.script(context)
            return await answer if inspect.isawaitable(answer) else answer
        finally:
            self.ended += 1

    async def SendStreamingMessage(self, sent, context):
        self.note(sent, context)
        try:
            async for event in self.script(context):
                yield event
        finally:
            self.ended += 1


class Site:
    """`radiologist`, with gRPC on both sides."""

    def __init__(self, net):
        self.net, self.agent, self.address = net, Scripted(), f"127.0.0.1:{free_port()}"

    async def start(self, credentials=None, **settings):
        self.port = await self.net.keep("agent", grpc_server(self.agent, credentials))
        upstream = f"{'grpcs' if credentials else 'grpc'}://127.0.0.1:{self.port}"
        await self.net.gateway("radiologist", upstream=upstream, grpc_listen=self.address, **settings)
        return self.stub("intake")

    def stub(self, name, **options):
        return a2a_pb2_grpc.A2AServiceStub(channel_to(self.net, self.address, name, **options))

    def raw(self, data, method=SEND):
        return channel_to(self.net, self.address, "intake").unary_unary(method)(data)


@pytest.fixture
def site(net):
    return Site(net)


async def failure(call):
    """Return a failed call's status, and what its ErrorInfo says."""
    with pytest.raises(grpc.aio.AioRpcError) as raised:
        await call
    status = status_pb2.Status.FromString(raised.value.trailing_metadata().get("grpc-status-details-bin") or b"")
    info = error_details_pb2.ErrorInfo()
    if status.details:
        assert status.details[0].Unpack(info) and status.code == raised.value.code().value[0]
    return raised.value.code(), {"reason": info.reason, **info.metadata, "text": raised.value.details()}


async def refused(call):
    code, facts = await failure(call)
    return code, facts.get("rule")


async def test_a_denial_has_its_status_its_rule_and_its_record(site, net):
    stub = await site.start()
    code, facts = await failure(stub.SendMessage(request(Part(raw=SCAN, media_type="application/dicom"))))
    (entry,) = await net.entries("radiologist")
    assert (code, site.agent.requests) == (Code.PERMISSION_DENIED, [])
    assert (entry["decision"], facts["rule"]) == ("deny", entry["rules"][0]) and facts["auditId"]

    await stub.SendMessage(sent := request(Part(text="SSN 123-45-6789")))
    assert [*site.agent.requests[0].message.parts] == [Part(text="SSN [REDACTED]")]
    assert (await failure(stub.SendMessage(sent)))[0] == Code.ALREADY_EXISTS
    code, facts = await failure(stub.GetTask(GetTaskRequest(id="unknown")))
    assert (code, facts) == (Code.NOT_FOUND, {"reason": "TASK_NOT_FOUND", "text": "Task not found"})
    unsupported = stub.SendMessage(request(HELLO), metadata=[("a2a-version", "99.0")])
    assert await refused(unsupported) == (Code.FAILED_PRECONDITION, "version.unsupported")
    assert await refused(site.raw(b"\x12\x7fshort")) == (Code.INVALID_ARGUMENT, "request.malformed")
    assert (await failure(site.raw(b"", "/a2a.v1.A2AService/SendMessage")))[0] == Code.UNIMPLEMENTED


async def test_unknown_fields_and_unnamed_metadata_pass_in_neither_direction(site):
    await site.start(pass_headers=["x-named"])
    unknown = b"\xfa\x07" + bytes([len(CANARY)]) + CANARY.encode()

    async def script(context):
        await context.send_initial_metadata([("x-early", CANARY), ("a2a-extensions", "urn:example")])
        context.set_trailing_metadata([("x-late", CANARY)])
        return said(Part.FromString(HELLO.SerializeToString() + unknown))

    site.agent.script = script
    data = request(Part.FromString(HELLO.SerializeToString() + unknown)).SerializeToString() + unknown
    metadata = {"x-named": "yes", "x-other": CANARY, "x-other-bin": CANARY.encode(), "partseal-caller": CANARY}
    call = channel_to(site.net, site.address, "intake").unary_unary(SEND)(data, metadata=[*metadata.items()])
    answer, back = await call, [*await call.initial_metadata(), *await call.trailing_metadata()]
    assert data.count(CANARY.encode()) == 2 and [*SendMessageResponse.FromString(answer).message.parts] == [HELLO]
    assert CANARY not in str((answer, back, site.agent.requests[0].SerializeToString(), site.agent.metadata))
    assert site.agent.metadata[0].items() >= {"x-named": "yes", "partseal-caller": "intake"}.items()
    assert ("a2a-extensions", "urn:example") in back


@pytest.mark.parametrize(
    "code", [Code.UNIMPLEMENTED, Code.ABORTED, Code.RESOURCE_EXHAUSTED], ids=lambda each: each.name
)
async def test_an_agents_error_keeps_its_status_and_is_filtered(site, code):
    stub = await site.start()

    async def late(context):
        yield begun()
        await context.abort(code, "Größe 100%, SSN 123-45-6789")

    expected = code, {"reason": "", "text": "Größe 100%, SSN [REDACTED]"}
    site.agent.script = lambda context: context.abort(code, "Größe 100%, SSN 123-45-6789")
    assert await failure(stub.SendMessage(request(HELLO))) == expected
    site.agent.script = late
    stream = stub.SendStreamingMessage(request(HELLO))
    assert (await stream.read()).task.id == "t" and await failure(stream.read()) == expected


async def test_a_long_error_of_an_http_agent_is_cut_to_what_clients_take(site, net):
    agent = await net.edge("radiologist", grpc_listen=site.address)
    error = {"jsonrpc": "2.0", "id": 1, "error": {"code": -32005, "message": "ö " * 20000}}
    agent.script = lambda call: (200, {}, json.dumps(error).encode())
    code, facts = await failure(site.stub("intake").SendMessage(request(HELLO)))
    assert (code, facts["reason"], facts["text"][:3]) == (Code.INVALID_ARGUMENT, "CONTENT_TYPE_NOT_SUPPORTED", "ö ö")


@pytest.mark.parametrize("compression", [*grpc.Compression], ids=lambda each: each.name)
async def test_a_large_message_passes_and_one_past_the_limit_does_not(site, compression):
    await site.start(limits={"max_body": "8 MiB"})
    stub, large = site.stub("intake", compression=compression), Part(text="many words " * 450_000)
    site.agent.script = lambda context: said(Part(text=large.text + "!"))
    assert (await stub.SendMessage(request(large))).message.parts[0].text == large.text + "!"
    assert [*site.agent.requests[0].message.parts] == [large]
    assert await refused(stub.SendMessage(request(large, large))) == (Code.RESOURCE_EXHAUSTED, "body.too-large")
    site.agent.script = lambda context: said(large, large)
    assert await refused(stub.SendMessage(request(HELLO))) == (Code.RESOURCE_EXHAUSTED, "reply.too-large")


async def test_a_message_of_very_many_values_is_refused_before_it_is_parsed(site, monkeypatch):
    stub = await site.start(limits={"max_memory": "24 MiB"})
    monkeypatch.setattr("partseal.protocols.a2a.protobuf.to_json", None)
    assert await refused(stub.SendMessage(request(*[Part()] * 50_000))) == (Code.RESOURCE_EXHAUSTED, "body.too-costly")


async def test_a_deadline_reaches_the_agent_across_nodes_and_ends_its_work(site, net):
    stub = await site.start()
    await net.gateway("core-gateway", "radiologist", grpc_listen=(router := f"127.0.0.1:{free_port()}"))
    await stub.SendMessage(request(HELLO))
    assert site.agent.time_left is None
    routed = request(HELLO)
    routed.tenant = "to/radiologist/acme"
    far = a2a_pb2_grpc.A2AServiceStub(channel_to(net, router, "intake", compression=grpc.Compression.Gzip))
    await far.SendMessage(routed, timeout=200)
    # grpcio rounds a deadline up.
    assert 100 < site.agent.time_left < 205 and site.agent.requests[-1].tenant == "acme"

    site.agent.script = lambda context: asyncio.Event().wait()
    assert (await failure(stub.SendMessage(request(HELLO), timeout=1)))[0] == Code.DEADLINE_EXCEEDED
    await until(lambda: site.agent.ended == len(site.agent.requests))


async def test_what_the_agent_reads_by_grpc_follows_what_it_sends_out(site, net):
    physician = await net.edge("physician")
    outbound = f"127.0.0.1:{free_port()}"
    stub = await site.start(outbound_listen=outbound, peers=net.urls("physician"))
    token = (Folder.find(net.home, "radiologist").path / "agent.token").read_text().strip()

    async def script(context):
        headers = {"authorization": f"Bearer {token}", "traceparent": site.agent.metadata[-1]["traceparent"]}
        url = f"http://{outbound}/to/physician/"
        answers.append(await net.plain("intake").post(url, json=message(text("a finding")), headers=headers))
        return said(Part(text="noted"))

    site.agent.script, answers = script, []
    await stub.SendMessage(request(HELLO))
    await stub.SendMessage(request(Part(raw=SCAN, media_type="application/dicom"), metadata=TREATMENT))
    assert [each.status_code for each in answers] == [200, 403] and len(physician.messages) == 1


async def test_the_middleware_takes_grpc_for_its_app(site, net):
    app = PartsealMiddleware(StockAgent().app, home=net.home, name="radiologist", grpc_listen=site.address)
    await net.keep("app", lifespan.running(app))
    answer = await site.stub("intake").SendMessage(request(HELLO))
    assert [*answer.task.artifacts[0].parts] == [HELLO, Part(text="SSN [REDACTED]")]


async def test_a_tenant_cannot_name_one_recipient_and_then_another(site):
    await site.start()
    data = request(HELLO).SerializeToString() + GetTaskRequest(tenant="to/physician").SerializeToString()
    assert await refused(site.raw(data)) == (Code.INVALID_ARGUMENT, "request.ambiguous")


@pytest.mark.parametrize("streams", [False, True])
async def test_a_cancelled_call_is_cancelled_at_the_agent_and_frees_its_place(site, net, streams):
    stub = await site.start(limits={"max_streams": 1, "max_calls": 1})

    async def endless(context):
        yield begun()
        await asyncio.Event().wait()

    site.agent.script = endless if streams else lambda context: asyncio.Event().wait()
    for number in (1, 2):
        call = (stub.SendStreamingMessage if streams else stub.SendMessage)(request(HELLO))
        await (call.read() if streams else until(lambda: len(site.agent.requests) == number))  # noqa: B023
        call.cancel()
        await until(lambda: site.agent.ended == number)  # noqa: B023
    outcomes = [each["detail"]["outcome"] for each in await net.entries("radiologist", "delivery")]
    assert outcomes[0] == ("delivered" if streams else "failed")


async def test_a_caller_that_does_not_read_holds_the_agent_back_and_then_loses_the_stream(site):
    stub, sent = await site.start(limits={"caller_timeout": 2}), 0

    async def flood(context):
        nonlocal sent
        yield begun()
        while sent < 400:
            sent += 1
            yield chunk("word " * 100_000)

    site.agent.script = flood
    call = stub.SendStreamingMessage(request(HELLO))
    await call.read()
    await until(lambda: site.agent.ended)
    assert sent < 200

    async def read_all():
        while await call.read() is not grpc.aio.EOF:
            pass

    assert (await failure(read_all()))[0] == Code.CANCELLED


async def test_a_revocation_ends_a_stream_and_the_next_call_on_its_connection(site, net):
    stub = await site.start()
    certificate = x509.load_pem_x509_certificate(Folder.find(net.home, "intake").cert.read_bytes())
    revoked = asyncio.Event()

    async def script(context):
        yield begun()
        await revoked.wait()
        yield chunk("private")

    site.agent.script = script
    call = stub.SendStreamingMessage(request(HELLO))
    await call.read()
    with AuthorityAdmin(net.home) as admin:
        admin.revoke_certificate(certificate.serial_number)
    await net.node("radiologist").catch_up()
    revoked.set()
    assert await refused(call.read()) == (Code.PERMISSION_DENIED, "principal.revoked")
    assert await refused(stub.SendMessage(request(HELLO))) == (Code.UNAUTHENTICATED, "certificate.revoked")


async def test_one_listener_takes_certificates_and_tokens_and_passes_no_token_on(site, tmp_path):
    key, issuer = ECKey.generate_key("P-256"), "https://issuer.test"
    (tmp_path / "keys.json").write_text(json.dumps({"keys": [key.as_dict(private=False)]}))
    trusted = {
        "url": issuer,
        "audience": "a",
        "keys": tmp_path / "keys.json",
        "profile": "jwt",
        "principals": "billing",
    }
    certified = await site.start(identity={"issuers": [trusted], "allow_bearer": True})
    token = jwt.encode({"alg": "ES256"}, {"iss": issuer, "aud": "a", "sub": "billing", "exp": time.time() + 600}, key)
    stranger = site.stub(None)
    await certified.SendMessage(request(HELLO))
    await stranger.SendMessage(request(HELLO), metadata=[("authorization", f"Bearer {token}")])
    assert await refused(stranger.SendMessage(request(HELLO))) == (Code.UNAUTHENTICATED, "identity.missing")
    forged = stranger.SendMessage(request(HELLO), metadata=[("authorization", f"Bearer {token[:-8]}AAAAAAAA")])
    assert (await failure(forged))[0] == Code.UNAUTHENTICATED
    assert [each["partseal-caller"] for each in site.agent.metadata] == ["intake", "billing"]
    assert token not in str(site.agent.metadata)


async def served_certificate(site, context):
    context.set_alpn_protocols(["h2"])
    _, writer = await asyncio.open_connection(*site.address.split(":"), ssl=context)
    writer.transport.abort()
    return writer.get_extra_info("ssl_object").getpeercert(binary_form=True)


async def test_tls_is_version_1_3_with_a_client_certificate_and_takes_up_a_renewal(site, net):
    await site.start()
    assert (await failure(site.stub(None).SendMessage(request(HELLO))))[0] == Code.UNAVAILABLE
    older = net.client_tls("intake")
    older.maximum_version = ssl.TLSVersion.TLSv1_2
    with pytest.raises((ssl.SSLError, ConnectionError)):
        await served_certificate(site, older)
    before = await served_certificate(site, net.client_tls("intake"))
    with AuthorityAdmin(net.home) as admin:
        admin.add("radiologist", replace=True)
    async with asyncio.timeout(60):
        while await served_certificate(site, net.client_tls("intake")) == before:
            await asyncio.sleep(0.1)


async def test_a_stopping_node_lets_a_call_finish(site, net):
    port, may_finish = await net.keep("agent", grpc_server(site.agent)), asyncio.Event()

    async def script(context):
        await may_finish.wait()
        return said(Part(text="noted"))

    site.agent.script = script
    hosting = lifespan.Hosting(1, [])
    config = load_config(home=net.home, name="physician", upstream=f"grpc://127.0.0.1:{port}", grpc_listen=site.address)
    async with lifespan.running(Gateway(config), hosting):
        stopping = site.stub("intake")
        call = stopping.SendMessage(request(HELLO))
        await until(lambda: site.agent.requests)
        draining = asyncio.create_task(hosting.listeners[0].drain(60))
        await asyncio.sleep(0)
        assert (await failure(stopping.SendMessage(request(HELLO))))[0] == Code.UNAVAILABLE
        may_finish.set()
        assert (await call).message.parts[0].text == "noted" and await draining == 0


async def test_an_agent_with_tls_sees_the_nodes_certificate_and_key(site, net, tmp_path):
    folder = Folder.find(net.home, "physician")
    pair = [(folder.key.read_bytes(), folder.cert.read_bytes())]
    (tmp_path / "key").write_text(CANARY)
    credentials = grpc.ssl_server_credentials(pair, folder.ca.read_bytes(), require_client_auth=True)
    stub = await site.start(credentials, upstream_key_file=tmp_path / "key")
    site.agent.script = lambda context: said(Part(text=context.auth_context()["peer_uri"][0].decode()))
    assert (await stub.SendMessage(request(HELLO))).message.parts[0].text.endswith("/radiologist")
    assert site.agent.metadata[0]["authorization"] == f"Bearer {CANARY}"
    site.agent.script = lambda context: context.abort(Code.UNAUTHENTICATED, "no")
    assert await refused(stub.SendMessage(request(HELLO))) == (Code.INTERNAL, "upstream.unauthorized")


async def test_a_message_that_found_the_agent_down_can_be_sent_again(site, net):
    await site.start()
    await net.stop("agent")
    client, sent = net.plain("intake", "radiologist"), message(text("hello"))
    response = await client.post("/", json=sent)
    assert refusal(response) == (502, "upstream.unreachable") and f"127.0.0.1:{site.port}" not in response.text
    await net.keep("agent", grpc_server(site.agent, port=site.port))
    async with asyncio.timeout(60):
        while (response := await client.post("/", json=sent)).status_code == 502:
            pass
    assert response.json()["result"]["message"]["parts"] == [text("noted")]


@pytest.mark.parametrize("setting", ["grpc_listen", "upstream"])
async def test_without_the_extra_the_start_fails_and_names_it(net, monkeypatch, setting):
    for module in ("partseal.adapters.grpc.listener", "partseal.node.grpc_agent"):
        monkeypatch.setitem(sys.modules, module, None)
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(InputError, match="needs the `grpc` extra"):
        await net.gateway("radiologist", **{setting: f"grpc://{address}" if setting == "upstream" else address})
