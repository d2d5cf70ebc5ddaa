"""Headers of a stream, a released value's spelling, uninspected routes, and what `policy explain` says of a release."""

import json

from partseal.model.label import Facts, PartPath
from partseal.model.part import Part
from partseal.policy.explanation import Read, explain, taints_after
from tests.support.ward import FLAG, one_loop

pytestmark = one_loop


async def test_a_streams_request_id_and_rate_limits_reach_the_agent(ward, monkeypatch):
    event = {"id": "chatcmpl-1", "choices": [{"index": 0, "delta": {"content": "hello"}, "finish_reason": "stop"}]}
    headers = {"x-request-id": "req_1", "x-ratelimit-remaining-tokens": "9", "set-cookie": "a=b"}
    body = b"data: %s\n\ndata: [DONE]\n\n" % json.dumps(event).encode()
    monkeypatch.setattr(
        ward.services["own-model"], "script", lambda _: (200, headers | {"content-type": "text/event-stream"}, body)
    )
    response = await (await ward.turn()).model("own-model", stream=True)
    assert "hello" in response.text and [*map(response.headers.get, headers)] == ["req_1", "9", None]


async def test_a_released_value_is_written_in_one_spelling(ward):
    turn = await ward.after_a_chart()
    for flag in (FLAG, dict(reversed(FLAG.items()))):
        assert "fractured" in (await turn.tool("rota-tool", "book", **flag)).text
    first, second = (call["params"]["arguments"] for call in ward.services["rota-tool"].calls)
    assert [*first] == [*second]


async def test_an_uninspected_route_cannot_hand_the_agent_anothers_trace_id(ward):
    await ward.start("nurse", pass_routes=["GET /healthz"])
    victim = await ward.turn(to="nurse")
    assert (await ward.client("scheduler", "nurse").get("/healthz", headers=victim.headers)).status_code == 200
    assert "traceparent" not in ward.agents["nurse"].headers[-1]


async def test_explain_releases_just_where_an_edge_does(ward):
    engine, turn, flag = ward.node("doctor").policy.engine, await ward.after_a_chart(), Part("data", FLAG)
    doctor = engine.policy.principal("doctor")
    taints = await taints_after(engine, doctor, [Read("chart", "ehr", None)])
    for to, release in (("ehr", None), ("search", None), ("rota-tool", "triage")):
        before = len(await ward.entries("doctor", "release"))
        await turn.tool(to, "book", **FLAG)
        assert len(await ward.entries("doctor", "release")) - before == bool(release)
        path = PartPath(doctor, (), engine.policy.principal(to), "treatment")
        assert (await explain(engine, Facts("application/json"), path, 0, flag, taints=taints)).release == release
