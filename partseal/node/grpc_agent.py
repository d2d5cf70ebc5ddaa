"""An agent that speaks gRPC, as one that speaks JSON-RPC and serves a card. Needs the `grpc` extra.

grpcio does its own TLS, which also accepts version 1.2.
"""

import asyncio
import re
import ssl
from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import grpc
import orjson

from partseal.identity import tls
from partseal.keys.home import Folder
from partseal.model.errors import BadUpstream
from partseal.model.part import Json
from partseal.node import deadlines
from partseal.node.exchange import Answer, Unreachable, agent_too_slow, heavy, reader
from partseal.protocols.a2a import protobuf
from partseal.protocols.a2a.statuses import STATUSES, Status
from partseal.protocols.a2a.translation import GRPC, GRPC_SERVICE, JSONRPC, PATHS
from partseal.protocols.faults import Fault
from partseal.protocols.messages import Headers, HttpRequest, Limits
from partseal.settings.config import Config

_CONNECTING, _RECONNECTING = 5.0, 0.5  # seconds
_OPTIONS = {
    "grpc.enable_http_proxy": 0,
    "grpc.enable_retries": 0,
    "grpc.service_config_disable_resolution": 1,
    "grpc.use_local_subchannel_pool": 1,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 250,
    # A window that grew with the bandwidth would let an agent run far ahead of a slow caller.
    "grpc.http2.bdp_probe": 0,
}
_ABOUT_HTTP = frozenset({"accept", "accept-encoding", "connection", "content-length", "content-type", "host", "te"})
_METADATA = re.compile(r"(?!grpc-)[0-9a-z_.-]+(?<!-bin)\0[ -~]*")
_CARD = re.compile(r".*/\.well-known/agent(-card)?\.json(\?.*)?")
_JSON = {"content-type": "application/json"}
# For each capability, a call that changes nothing, and the error of an agent that lacks it.
_PROBES = {"streaming": ("SubscribeToTask", -32004), "pushNotifications": ("GetTaskPushNotificationConfig", -32003)}


class GrpcAgent:
    """`url` starts with grpc://, or with grpcs:// for TLS with this node's certificate."""

    def __init__(self, url: str, config: Config, folder: Folder) -> None:
        self._url, self._config, self._folder = urlsplit(url), config, folder
        self._limits = Limits(config.limits.max_body, config.limits.max_depth)
        self._channels: list[Any] = []  # the last is in use; calls may still be under way on the others
        self._stamp: object = None
        self.renew()

    def renew(self) -> None:
        """Make new calls with a renewed certificate."""
        secure = self._url.scheme == "grpcs"
        stamp = secure and tls.stamp(self._config, self._folder)
        if stamp == self._stamp:
            return
        options = [*_OPTIONS.items(), ("grpc.max_receive_message_length", min(self._limits.body, 2**31 - 1))]
        target = f"dns:///{self._url.netloc}"
        if secure:
            self._channels.append(grpc.aio.secure_channel(target, self._credentials(), options))
        else:
            self._channels.append(grpc.aio.insecure_channel(target, options))
        self._stamp = stamp

    async def close(self) -> None:
        for channel in self._channels:
            await channel.close()

    async def ask(self, request: HttpRequest, caller: str) -> Answer:
        if request.method == "GET" and _CARD.fullmatch(request.target):
            return await self._card(request.headers)
        if request.target != PATHS[JSONRPC]:
            return Answer(404, {}, reader(b""), bool)
        name, data = await heavy(len(request.body) * protobuf.SLOWER_THAN_JSON, _as_protobuf, request.body)
        return await self._call(name, data, request.headers)

    async def _call(self, name: str, data: bytes, headers: Headers) -> Answer:
        method, channel = protobuf.METHODS[name], await self._connected()
        start = (channel.unary_stream if method.streams else channel.unary_unary)(GRPC_SERVICE + name)
        call = start(data, metadata=_metadata(headers), timeout=deadlines.seconds_in(headers))
        try:
            first = await self._as_json(method, await (call.read() if method.streams else call))
            said = [*await call.initial_metadata(), *(() if method.streams else await call.trailing_metadata())]
        except grpc.aio.AioRpcError as error:
            status = self._status(error)
            # These two are about this node, and the caller is told so as it is with any other agent.
            refused = status.name in ("UNAUTHENTICATED", "PERMISSION_DENIED")
            return _whole(STATUSES[status.name] if refused else 200, {"error": status.as_jsonrpc()})
        except BaseException:
            call.cancel()
            raise
        if not method.streams:
            return Answer(200, _JSON | _extensions(said), reader(first), bool)
        unread, ended = [first], not first

        async def read() -> bytes:
            nonlocal ended
            if ended:
                return b""
            try:
                event = unread.pop() if unread else await self._as_json(method, await call.read())
            except grpc.aio.AioRpcError as error:
                event, ended = orjson.dumps({"error": self._status(error).as_jsonrpc()}), True
            return event and b"data: %s\n\n" % event

        return Answer(200, {"content-type": "text/event-stream", **_extensions(said)}, read, call.cancel)

    async def _card(self, headers: Headers) -> Answer:
        """gRPC has no public card. Give the extended one, or else what can be found out by asking."""
        headers = {"a2a-version": "1.0", **headers}
        answer = await self._call("GetExtendedAgentCard", b"", headers)
        if answer.status != 200:
            return answer
        if (card := orjson.loads(await answer.read()).get("result")) is None:
            able = {name: await self._code_of(method, headers) != code for name, (method, code) in _PROBES.items()}
            card = {"name": self._config.name, "description": "", "version": "", "capabilities": able}
            card |= {"defaultInputModes": ["*/*"], "defaultOutputModes": ["*/*"], "skills": []}
        interfaces = card.setdefault("supportedInterfaces", [])
        if not any(each.get("protocolBinding", "").upper() == GRPC for each in interfaces):
            interfaces.append({"url": self._url.netloc, "protocolBinding": GRPC, "protocolVersion": "1.0"})
        return _whole(200, card)

    async def _code_of(self, method: str, headers: Headers) -> Json:
        data = protobuf.to_protobuf(protobuf.METHODS[method].request, dict.fromkeys(("id", "taskId"), "no-such-task"))
        answer = await self._call(method, data, headers)
        try:
            return orjson.loads((await answer.read()).removeprefix(b"data: ") or b"{}").get("error", {}).get("code")
        finally:
            answer.close()

    async def _connected(self) -> Any:
        """Connect before the call, so that a message that never left is known, and may be sent again."""
        channel, states = self._channels[-1], grpc.ChannelConnectivity
        with suppress(TimeoutError):
            async with asyncio.timeout(_CONNECTING):
                while (state := channel.get_state(try_to_connect=True)) is not states.READY:
                    # This state lasts until the next attempt succeeds, though the agent may be back already.
                    async with asyncio.timeout(_RECONNECTING if state is states.TRANSIENT_FAILURE else None):
                        await channel.wait_for_state_change(state)
                return channel
        raise Unreachable("the agent took no gRPC connection")

    async def _as_json(self, method: protobuf.Method, data: Any) -> bytes:
        """Return b"" for the end of a stream."""

        def convert() -> bytes:
            protobuf.count_values(method.reply, data, self._limits)
            return orjson.dumps({"result": protobuf.to_json(method.reply, data)})

        try:
            return b"" if data is grpc.aio.EOF else await heavy(len(data) * protobuf.SLOWER_THAN_JSON, convert)
        except Fault as fault:
            raise fault.of_agent() from None

    def _status(self, error: Any) -> Status:
        """Return the agent's own error. Raise those that grpcio makes up, whose texts name the agent's address."""
        name, text = error.code().name, error.details() or ""
        details = protobuf.read_details(
            dict(tuple(error.trailing_metadata() or ())).get("grpc-status-details-bin", b"")
        )
        if name == "DEADLINE_EXCEEDED" and not details:
            raise agent_too_slow() from None
        if name == "UNAVAILABLE" and not details:
            raise BadUpstream("upstream.failed", "the connection to the agent broke, or it is unavailable") from None
        if name == "RESOURCE_EXHAUSTED" and text.rstrip(")").endswith(f" vs. {self._limits.body}"):
            raise BadUpstream("reply.too-large", f"a reply may have at most {self._limits.body} bytes") from None
        return Status(name, text, details)

    def _credentials(self) -> Any:
        context, files = tls.client_context(self._config, self._folder), tls.files_of(self._config, self._folder)
        context.load_default_certs()
        trusted = "".join(map(ssl.DER_cert_to_PEM_cert, context.get_ca_certs(True)))
        return grpc.ssl_channel_credentials(trusted.encode(), files.key.read_bytes(), files.cert.read_bytes())


def _as_protobuf(body: bytes) -> tuple[str, bytes]:
    tree = orjson.loads(body)
    if (name := tree["method"]) not in protobuf.METHODS:
        raise Unreachable("the agent speaks only gRPC, into which A2A 0.3 is not translated")
    try:
        return name, protobuf.to_protobuf(protobuf.METHODS[name].request, tree["params"])
    except Fault as fault:
        raise Unreachable(f"the agent speaks only gRPC, and this call {fault}") from None


def _metadata(headers: Headers) -> list[tuple[str, str]]:
    return [pair for pair in headers.items() if pair[0] not in _ABOUT_HTTP and _METADATA.fullmatch("\0".join(pair))]


def _extensions(metadata: Iterable[tuple[str, Any]]) -> Headers:
    named = ", ".join(value for name, value in metadata if name == "a2a-extensions")
    return {"a2a-extensions": named} if named else {}


def _whole(status: int, tree: Json) -> Answer:
    return Answer(status, {**_JSON}, reader(orjson.dumps(tree)), bool)
