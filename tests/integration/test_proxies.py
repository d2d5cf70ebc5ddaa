"""Real nginx and real Envoy end TLS in front of an edge."""

import asyncio
import json
import time
from urllib.parse import quote

import pytest
from joserfc import jwt
from joserfc.jwk import ECKey

from partseal.keys.authority.operations import AuthorityAdmin
from tests.support.network import (
    SCAN,
    answer_of,
    content_of,
    edit_policy,
    events_of,
    message,
    refusal,
    rpc,
    scan,
    task_of,
    text,
    withheld,
)
from tests.support.proxies import behind_envoy, behind_nginx

PROXIES = pytest.mark.parametrize("proxy", ["nginx", "envoy"])


async def start(net, proxy, **options):
    agent = await {"nginx": behind_nginx, "envoy": behind_envoy}[proxy](net, **options)
    return agent, net.url("proxy") + ("/radiology" if proxy == "nginx" else "")


def sealing(net, url, proxy="core-gateway"):
    return net.sealing("intake", "radiologist", peers={"radiologist": {"url": url, "proxy": proxy}})


def claiming_to_be(net, name):
    certificate = quote((net.home / "principals" / name / "cert.pem").read_text())
    return {"x-client-cert": certificate, "x-forwarded-client-cert": f'Cert="{certificate}"'}


@PROXIES
async def test_a_partseal_peer_sends_streams_and_fetches_through_the_proxy(net, proxy):
    agent, url = await start(net, proxy)
    intake = sealing(net, url)
    task = task_of(await intake.post("/", json=message(scan(), text("a private note"))))
    assert content_of(agent.parts[0]) == SCAN and agent.headers[-1]["partseal-caller"] == "intake"
    assert answer_of(await intake.post("/", json=rpc("GetTask", {"id": task["id"]}))) == [text("noted")]
    events = events_of(await intake.post("/", json=message(text("hello"), method="SendStreamingMessage")))
    assert events[-1]["result"]["statusUpdate"]["status"]["state"] == "TASK_STATE_COMPLETED"

    # A packet is always posted, whatever the method of the call inside it.
    card = await intake.get("/.well-known/agent-card.json")
    assert card.json()["supportedInterfaces"][0]["url"].rstrip("/") == "partseal://radiologist"
    if proxy == "nginx":
        assert net.seen["radiologist"] and not any(b"private" in body for body in net.seen["radiologist"])


@PROXIES
async def test_the_proxy_counts_as_a_node(net, proxy):
    edit_policy(net, "zone: internal, certified: [hipaa, pci],", "zone: internal,")
    agent, url = await start(net, proxy)
    plain = net.plain("intake")
    assert refusal(await plain.post(url, json=message(scan()))) == (403, "node.not-certified")
    assert refusal(await sealing(net, url).post("/", json=message(scan()))) == (403, "node.not-certified")
    assert not agent.calls

    agent.answer = lambda _: [scan()]
    response = await plain.post(url, json=message(text("hello")))
    assert response.status_code == 403 and "node.not-certified" in response.text and len(agent.calls) == 1


@PROXIES
async def test_a_sender_that_does_not_expect_the_proxy_sends_it_nothing(net, proxy):
    agent, url = await start(net, proxy)
    for expected in (None, "public-edge"):
        assert refusal(await sealing(net, url, expected).post("/", json=message(text("hello"))))[0] == 503
    assert not agent.headers and not await net.entries("radiologist")


@PROXIES
async def test_a_forged_identity_is_replaced_on_the_way(net, proxy):
    agent, url = await start(net, proxy)
    researcher, forged = net.plain("researcher"), claiming_to_be(net, "intake")
    assert refusal(await researcher.post(url, json=message(scan()), headers=forged)) == (403, "sender.not-allowed")
    assert answer_of(await researcher.post(url, json=message(text("hello")), headers=forged))
    assert [headers["partseal-caller"] for headers in agent.headers] == ["researcher"]


async def test_a_forwarded_identity_counts_only_from_the_configured_proxy(net):
    agent, _ = await start(net, "nginx")
    direct, forged = net.plain("researcher", at="radiologist"), claiming_to_be(net, "intake")
    assert refusal(await direct.post("/", json=message(scan()), headers=forged)) == (403, "sender.not-allowed")
    alone = await net.plain("core-gateway", at="radiologist").post("/", json=message(text("hello")))
    assert refusal(alone) == (401, "identity.missing") and not agent.calls


async def test_an_nginx_that_is_not_configured_is_the_caller_itself(net):
    agent, url = await start(net, "nginx", changes=[("principals/core-gateway", "principals/public-edge")])
    assert refusal(await net.plain("intake").post(url, json=message(scan()))) == (403, "sender.not-allowed")
    assert [entry["peer"] for entry in await net.entries("radiologist")] == ["public-edge"] and not agent.calls


@PROXIES
@pytest.mark.parametrize("revoked", ["intake", "core-gateway"])
async def test_revoking_the_caller_or_the_proxy_holds_on_an_open_connection(net, proxy, revoked):
    agent, url = await start(net, proxy)
    intake = net.plain("intake")
    assert answer_of(await intake.post(url, json=message(text("hello"))))
    with AuthorityAdmin(net.home) as admin:
        admin.revoke(revoked)
    await net.node("radiologist").catch_up()
    assert refusal(await intake.post(url, json=message(text("hello"))))[0] == 401 and len(agent.calls) == 1


@pytest.mark.parametrize(
    "changes", [(), [("location ~ ^/radiology(/|$)", "location /radiology/"), ("//partseal;", "//partseal/;")]]
)
async def test_the_card_has_the_prefix_once_whether_or_not_nginx_takes_it_off(net, changes):
    _, url = await start(net, "nginx", changes=changes)
    intake = net.plain("intake")
    interface, added = (await intake.get(url + "/.well-known/agent-card.json")).json()["supportedInterfaces"]
    assert (interface["url"], added["url"]) == (url + "/", url + "/partseal/rest")
    assert answer_of(await intake.post(interface["url"], json=message(text("hello")))) == [text("noted")]


@PROXIES
async def test_a_chunked_body_passes(net, proxy):
    async def in_chunks(body):
        for start in range(0, len(body), 5000):
            yield body[start : start + 5000]

    agent, url = await start(net, proxy)
    body, headers = in_chunks(json.dumps(message(scan())).encode()), {"content-type": "application/json"}
    assert answer_of(await net.plain("intake").post(url, content=body, headers=headers)) == [text("noted")]
    assert content_of(agent.parts[0]) == SCAN
    # Many agents' servers, such as WSGI's, cannot read a chunked request.
    assert "content-length" in agent.headers[0] and "transfer-encoding" not in agent.headers[0]


@PROXIES
async def test_the_callers_host_header_does_not_reach_the_agent(net, proxy):
    agent, url = await start(net, proxy)
    assert answer_of(await net.plain("intake").post(url, json=message(text("hi")), headers={"host": "secret.test"}))
    assert "secret" not in str(agent.headers)


@PROXIES
async def test_a_token_of_the_greatest_size_passes(net, proxy, tmp_path):
    key, issuer = ECKey.generate_key("P-256"), "https://issuer.test"
    (tmp_path / "keys.json").write_text(json.dumps({"keys": [key.as_dict(private=False)]}))
    trusted = {"url": issuer, "audience": "a", "keys": tmp_path / "keys.json", "profile": "jwt"}
    identity = {"proxies": {"core-gateway": proxy}, "issuers": [trusted], "allow_bearer": True}
    _, url = await start(net, proxy, identity=identity)
    claims = {"iss": issuer, "aud": "a", "sub": "intake", "exp": time.time() + 600, "groups": "g" * 12000}
    headers = {"authorization": "Bearer " + jwt.encode({"alg": "ES256"}, claims, key)}
    assert answer_of(await net.plain("intake").post(url, json=message(text("hello")), headers=headers))


@PROXIES
async def test_a_proxy_takes_up_its_new_certificate_on_both_sides(net, proxy):
    lasting = {"nginx": ("keepalive_time 30s", "keepalive_time 1s"), "envoy": ("duration: 30s", "duration: 1s")}
    _, url = await start(net, proxy, changes=[lasting[proxy]])
    assert answer_of(await net.plain("intake").post(url, json=message(text("hello"))))
    with AuthorityAdmin(net.home) as admin:
        admin.add("core-gateway", replace=True)  # which revokes the old certificate
    await net.node("radiologist").catch_up()
    async with asyncio.timeout(20):
        while (await net.plain("intake").post(url, json=message(text("hello")))).status_code != 200:
            await asyncio.sleep(0.1)
    assert answer_of(await sealing(net, url).post("/", json=message(text("hello"))))


async def test_a_stream_is_not_held_back_by_an_nginx_that_buffers_by_default(net):
    async def script(call):
        yield agent.usual(call)[0]
        await asyncio.Event().wait()

    agent, url = await start(net, "nginx", changes=[("proxy_buffering off;", "")])
    agent.script = script
    async with net.plain("intake").stream("POST", url, json=message(text("go"), method="SendStreamingMessage")) as got:
        assert "TASK_STATE_SUBMITTED" in await anext(got.aiter_lines())


async def test_a_plain_peer_sends_through_a_routing_node_and_gets_notices_for_sealed_replies(net):
    agent = await net.edge("radiologist")
    await net.gateway("core-gateway", "radiologist")
    (part,) = answer_of(await net.plain("intake", at="core-gateway").post("/to/radiologist/", json=message(scan())))
    assert content_of(agent.parts[0]) == SCAN and agent.headers[-1]["partseal-caller"] == "intake"
    assert withheld(part) == "part.sealed"
