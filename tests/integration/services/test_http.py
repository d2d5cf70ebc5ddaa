"""Any HTTP API, through a real edge."""

import json

import httpx
import pytest

from partseal.protocols.forms import read_form
from partseal.protocols.messages import Limits
from tests.support import outbound
from tests.support.network import SCAN, edit_policy
from tests.support.outbound import ROUTES, SSN, Server, rule_of, start_api

net, outbound_home = outbound.net, outbound.outbound_home
JSON, EVENTS = {"content-type": "application/json"}, {"content-type": "text/event-stream"}
UPLOAD = {"files": {"scan": ("ct.dcm", SCAN, "application/dicom")}, "data": {"note": f"of {SSN}"}}


@pytest.mark.parametrize(
    ("sent", "arrives"),
    [
        ({"json": {"a": [f"is {SSN}"], "n": 1}}, b'{"a":["is [REDACTED]"],"n":1}'),
        ({"content": f"is {SSN}", "headers": {"content-type": "text/plain; x=y"}}, b"is [REDACTED]"),
        ({"data": {"a": f"is {SSN}"}}, b"a=is+%5BREDACTED%5D"),
    ],
)
async def test_a_body_is_filtered_and_no_header_of_the_callers_goes_on(net, sent, arrives):
    api, edge = await start_api(net)
    edge.headers.update({"x-note": SSN, "cookie": "a=b", "accept": f"text/{SSN}, application/json"})
    assert (await edge.post("/to/api/send", **sent)).status_code == 200
    (call,) = api.calls
    assert (call.body, call.headers["accept"]) == (arrives, "application/json")
    assert {*call.headers} == {"host", "accept", "authorization", "content-type", "content-length"}
    assert ";" not in call.headers["content-type"]


@pytest.mark.parametrize("charset", ["utf-16", "iso-8859-1"])
async def test_a_filtered_text_is_in_the_charset_that_its_header_names(net, charset):
    api, edge = await start_api(net)
    headers, body = {"content-type": f"text/plain; charset={charset}"}, f"é {SSN}".encode(charset)
    api.reply = 200, headers, body
    got = await edge.post("/to/api/send", content=body, headers=headers)
    assert (
        got.text == httpx.Response(200, headers=api.calls[0].headers, content=api.calls[0].body).text == "é [REDACTED]"
    )


async def test_the_path_and_the_query_are_content(net):
    api, edge = await start_api(net)
    assert (await edge.get(f"/to/api/items/{SSN}?q={SSN}&q=%C3%A9&key=its-own")).status_code == 200
    assert (await edge.get(f"/to/api/items/1?{SSN}=1")).status_code == 403
    assert [call.target for call in api.calls] == ["/items/%5BREDACTED%5D?q=%5BREDACTED%5D&q=%C3%A9&key=its-own"]


async def test_only_the_listed_routes_are_reached(net):
    api, edge = await start_api(net)
    for path in ("send", "items", "items/", "items/1/2", "admin"):
        assert rule_of(await edge.get(f"/to/api/{path}")) == (404, "route.unknown")
    for segment in ("%2e%2e", "a%2Fb", "a%252Fb", "a%5Cb", "..;x", "a%00"):
        assert rule_of(await edge.get(f"/to/api/items/{segment}")) == (400, "request.ambiguous")
    assert api.calls == []


@pytest.mark.parametrize("sent", [UPLOAD, {"content": SCAN}, {"content": SCAN, "headers": {"content-type": "a/b"}}])
async def test_a_scan_never_goes_to_a_vendor(net, sent):
    vendor, edge = await start_api(net, "vendor")
    assert (await edge.post("/to/vendor/send", **sent)).status_code == 403
    assert vendor.calls == []


@pytest.mark.parametrize("name", ["api", "vendor"])
async def test_an_upload_arrives_whole_or_as_a_notice(net, name):
    edit_policy(net, "denied-parts: refuse", "denied-parts: withhold")
    server, edge = await start_api(net, name)
    assert (await edge.post(f"/to/{name}/send", **UPLOAD)).status_code == 200
    (call,) = server.calls
    note, scan = read_form(call.body, call.headers, Limits())
    assert note["value"] == "of [REDACTED]"
    if name == "api":
        assert (scan["value"], scan["filename"], call.headers["cache-control"]) == (SCAN, "ct.dcm", "no-store")
    else:
        assert scan["value"].startswith(b"[withheld by partseal") and b"ct.dcm" not in call.body


@pytest.mark.parametrize(
    ("status", "media_type", "body", "arrives"),
    [
        (200, "application/json", f'["{SSN}"]'.encode(), b'["[REDACTED]"]'),
        (200, "application/dicom", SCAN, SCAN),
        (429, "text/plain", f"not {SSN}".encode(), b"not [REDACTED]"),
        (500, "application/json", f"oops {SSN}".encode(), b"oops [REDACTED]"),
        (204, "text/plain", b"", b""),
    ],
    ids=range(5),
)
async def test_a_reply_of_any_type_is_filtered(net, status, media_type, body, arrives):
    api, edge = await start_api(net)
    api.reply = status, {"content-type": media_type, "retry-after": "7", "set-cookie": "a=b", "link": SSN}, body
    got = await edge.get("/to/api/items/1")
    assert (got.status_code, got.content, got.headers["content-type"]) == (status, arrives, media_type)
    assert got.headers["retry-after"] == "7" and "set-cookie" not in got.headers and SSN not in str(got.headers)


async def test_events_are_filtered_across_their_joins(net):
    api, edge = await start_api(net)
    pieces = [b"data: %s\n\n" % each for each in (b"It is 53", b"6-9", b"0-43", b"99, as\ndata: filed")]
    api.reply = 200, EVENTS, *pieces, b'event: end\ndata: {"of": "%s"}\n\n' % SSN.encode()
    *texts, last, _ = (await edge.get("/to/api/items/1")).text.split("\n\n")
    assert "".join(texts).replace("data: ", "") == "It is [REDACTED], as\nfiled"
    assert last == 'event: end\ndata: {"of":"[REDACTED]"}'


async def test_a_route_is_a_tool_that_labels_its_results(net):
    api, edge = await start_api(net)
    api.reply = 200, JSON, b'{"note": "stable"}'
    assert (await edge.get("/to/api/items/1")).status_code == 200
    assert (await edge.get("/to/api/charts/1")).status_code == 403


async def test_destinations_are_found_in_the_body_the_query_and_the_path(net):
    api, edge = await start_api(net)
    inside, outside = "ada@mercy.example", "eve@vendor.example"
    assert (await edge.get("/to/api/items/all")).status_code == 200
    for to, status in ((inside, 200), (outside, 403)):
        responses = [
            await edge.post("/to/api/mail", json={"to": to}),
            await edge.post("/to/api/mail", data={"to": [inside, to]}),
            await edge.post("/to/api/mail", json={"to": inside}, params={"to": to}),
            await edge.put(f"/to/api/users/{to}/note", json={"to": inside}),
        ]
        assert [each.status_code for each in responses] == [status] * 4
    assert len(api.calls) == 5


async def test_in_front_of_a_server(net):
    server = await net.edge("api", Server(), upstream_dialect="http", upstream_routes=ROUTES)
    server.reply = 200, JSON, json.dumps({"note": SSN}).encode()
    assert (await net.plain("peer", "api").get("/charts/1")).json() == {"note": "[REDACTED]"}
    assert (await net.plain("vendor", "api").get("/charts/1")).status_code == 403
    assert rule_of(await net.plain("peer", "api").get("/admin")) == (404, "route.unknown")
