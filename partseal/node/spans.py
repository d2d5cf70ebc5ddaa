"""OpenTelemetry spans, so that a decision shows in the caller's own trace. They hold names and rules, and no content.

In a program that has set OpenTelemetry up, its provider gets them. Otherwise the usual OTEL_EXPORTER_OTLP variables
say where they go. With neither, nothing is loaded.
"""

import os
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import structlog

from partseal.core.snapshot import Leg
from partseal.model.errors import MissingExtra, Refused

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


class Spans:
    def __init__(self, node: str, tracer: "Tracer", close: Callable[[], object] = tuple) -> None:
        self._node, self._tracer, self.close = node, tracer, close

    def emit(self, leg: Leg, traceparent: str | None, seconds: float, refusal: Refused | None) -> None:
        """Emit the span of a call that has just ended. A host program's tracer that fails does not change the call."""
        try:
            self._emit(leg, traceparent, seconds, refusal)
        except Exception as error:
            structlog.get_logger("partseal").warning("a span was not sent", error=type(error).__name__)

    def _emit(self, leg: Leg, traceparent: str | None, seconds: float, refusal: Refused | None) -> None:
        from opentelemetry.trace import StatusCode
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        now = time.time_ns()
        # A stranger's name and a refusal's reason can hold what a caller chose, so they stay out.
        said = {
            "node": self._node,
            "direction": leg.direction,
            "sender": leg.sender.name if leg.sender.known else None,
            "recipient": leg.recipient.name if leg.recipient.known else None,
            "decision": "deny" if refusal else "allow",
            "rules": refusal and " ".join(refusal.rules),
            "audit_id": refusal and refusal.audit_id,
        }
        span = self._tracer.start_span(
            f"partseal {leg.operation or 'call'}",
            TraceContextTextMapPropagator().extract({"traceparent": traceparent}) if traceparent else None,
            attributes={f"partseal.{key}": value for key, value in said.items() if isinstance(value, str) and value},
            start_time=now - int(seconds * 1e9),
        )
        if refusal:
            span.set_status(StatusCode.ERROR, refusal.rule)
        span.end(now)


def open_spans(node: str) -> Spans | None:
    if "opentelemetry.sdk.trace" in sys.modules:
        from opentelemetry import trace

        if not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            return Spans(node, trace.get_tracer("partseal"))
    if not any(map(os.environ.get, _ENDPOINTS)) or os.environ.get("OTEL_TRACES_EXPORTER") == "none":
        return None
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        # The variables may be meant for the agent alone.
        structlog.get_logger("partseal").warning(str(MissingExtra("sending spans", "otel")))
        return None
    provider = TracerProvider(resource=Resource.create({"service.name": "partseal", "service.instance.id": node}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return Spans(node, provider.get_tracer("partseal"), provider.shutdown)
