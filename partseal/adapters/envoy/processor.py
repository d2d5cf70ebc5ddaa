"""The edge as Envoy's external processor. Envoy keeps both connections, and passes on only what this node gives it.

Envoy takes a gRPC stream that ends well as leave to go on alone, so none ends well before its call is answered.

Only a principal that `identity.proxies` lists as `envoy` is served, and it must report its body modes in
`protocol_config`. The node cannot tell when `failure_mode_allow` is on or `disallow_is_error` is off. It can reach its
agent only in the place of a caller's request, so it can neither register the agent's card nor run a job on the way.
"""

import asyncio
from functools import partial

import structlog
from envoy_data_plane.envoy.extensions.filters.http.ext_proc.v3 import ProcessingModeBodySendMode as BodyMode
from envoy_data_plane.envoy.service.ext_proc.v3 import ProcessingRequest
from grpclib import GRPCError, Status
from yarl import URL

from partseal.adapters.edge import serve_call
from partseal.adapters.envoy.call import EnvoyCall, Messages
from partseal.adapters.gateway import Gateway
from partseal.identity import tls
from partseal.model.errors import Refused, Unauthenticated, Unavailable
from partseal.node import metrics
from partseal.node.exchange import Answer, Unreachable
from partseal.protocols.messages import HttpRequest
from partseal.settings.config import Config

log = structlog.get_logger("partseal")


class ExternalProcessor(Gateway):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._agent = _out_of_reach
        self._host = URL(config.public_url or "").host_port_subcomponent or "localhost"
        self._reported: set[str] = set()

    async def process(self, messages: Messages, certificate: bytes | None) -> None:
        """Judge one HTTP call. `certificate` is that of the gRPC client."""
        call = EnvoyCall(messages, self._config.limits.caller_timeout, self._host)
        # Shielded, since the pipeline records how a call ended even when Envoy has dropped it.
        judging = asyncio.create_task(self._judge(call, certificate))
        try:
            await asyncio.shield(judging)
        finally:
            call.drop()
            await judging
        if not call.answered:
            raise GRPCError(Status.ABORTED, "partseal did not finish this call")

    async def _judge(self, call: EnvoyCall, certificate: bytes | None) -> None:
        try:
            proxy = self._proxy(certificate)
            first = await call.begin()
            self._check_modes(first)
            agent = partial(self.node.links.upstream_key.ask, call.ask_agent) if self.node else None
            await serve_call(self.node, agent, call.scope(proxy), call.receive, call.send)
        except Refused as error:
            metrics.count_refusal(error.rule)
            if self.node is not None:
                self.node.audit.count_failure(error.rule)
            await call.refuse(error)
        except Exception as error:
            # Only the type: an exception's text may quote content.
            log.error("call failed", error=type(error).__name__)
        finally:
            if call.fault is not None:
                self._report(call.fault)
        if not call.answered:
            await call.refuse(Unavailable("node.failed", "this node could not finish the call"))

    def _proxy(self, certificate: bytes | None) -> bytes:
        """Whoever makes this gRPC call gets the agent's plaintext and speaks as the agent, so it must be the proxy."""
        if certificate is not None:
            proxy = self._config.identity.proxies.get(tls.peer_name(certificate, self._config))
            if proxy is not None and proxy.format == "envoy":
                return certificate
        raise Unauthenticated("proxy.unknown", "only a principal that identity.proxies lists as envoy may call")

    def _check_modes(self, first: ProcessingRequest) -> None:
        modes = first.protocol_config
        if first.observability_mode:
            fault = "observability_mode is on, so Envoy ignores every decision"
        elif first.request_headers is None:
            fault = "request_header_mode must be SEND"
        elif modes is None or {modes.request_body_mode, modes.response_body_mode} != {BodyMode.FULL_DUPLEX_STREAMED}:
            fault = "request_body_mode and response_body_mode must be FULL_DUPLEX_STREAMED"
        else:
            return
        self._report(fault)
        raise Unavailable("envoy.misconfigured", fault)

    def _report(self, fault: str) -> None:
        if fault not in self._reported:
            self._reported.add(fault)
            log.error("Envoy's ext_proc filter is misconfigured", cause=fault)


async def _out_of_reach(request: HttpRequest, caller: str) -> Answer:
    raise Unreachable("behind ext_proc a node cannot call its agent, so it cannot register the agent's card")
