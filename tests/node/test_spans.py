"""A decision shows in the caller's own trace, at an OTLP receiver on loopback."""

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from starlette.requests import Request

from tests.support.ward import SUMMARY, own_ward, ward_home  # noqa: F401


@pytest.fixture
async def collector(own_ward, monkeypatch):  # noqa: F811
    bodies = []

    async def app(scope, receive, send):
        bodies.append(await Request(scope, receive).body())
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body"})

    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", await own_ward.serve("collector", app))
    return bodies


async def test_a_refusal_is_a_span_in_the_agents_trace_without_content(own_ward, collector):  # noqa: F811
    await own_ward.start("doctor")
    turn = await own_ward.after_a_chart()
    refused = await turn.model("public-model")
    await turn.reply()
    await own_ward.stop("doctor")
    exports = [ExportTraceServiceRequest.FromString(body) for body in collector]
    spans = [span for each in exports for span in each.resource_spans[0].scope_spans[0].spans]
    (failed,) = (span for span in spans if span.status.code == span.status.STATUS_CODE_ERROR)
    said = {each.key: each.value.string_value for each in failed.attributes}
    assert [failed.trace_id.hex(), failed.parent_span_id.hex()] == turn.headers["traceparent"].split("-")[1:3]
    assert said["partseal.recipient"] == "public-model" and said["partseal.audit_id"] in refused.text
    assert failed.status.message in refused.text and len(spans) == 3
    assert SUMMARY.encode() not in b"".join(collector) and b"wrist" not in b"".join(collector)


async def test_nothing_is_sent_when_traces_are_turned_off(own_ward, collector, monkeypatch):  # noqa: F811
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "none")
    await own_ward.start("doctor")
    await (await own_ward.turn()).reply()
    await own_ward.stop("doctor")
    assert not collector


async def test_a_caller_that_has_not_authenticated_gets_no_span(own_ward, collector):  # noqa: F811
    await own_ward.start("doctor")
    stranger = await own_ward.calls().client.post("/to/public-model/", headers={"authorization": "Bearer wrong"})
    await own_ward.stop("doctor")
    assert stranger.status_code == 401 and not collector


async def test_a_tracer_that_fails_does_not_change_the_answer(own_ward, collector, monkeypatch):  # noqa: F811
    monkeypatch.setattr("opentelemetry.sdk.trace.Tracer.start_span", lambda *_, **__: 1 / 0)
    await own_ward.start("doctor")
    turn = await own_ward.after_a_chart()
    assert [(await turn.model("public-model")).status_code, (await turn.reply()).status_code] == [403, 200]
