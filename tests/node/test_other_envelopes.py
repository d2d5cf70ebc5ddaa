"""The multimodal envelope and the legacy message, from callers and to agents, through real nodes."""

import base64
import json

import cbor2
import pytest

from tests.support.a2a import b64
from tests.support.media import encoded, photo
from tests.support.network import SCAN, TREATMENT, bill, message, raw, refusal, scan, text

PICTURE = encoded(photo().resize((16, 16)))
HINT = {"region_of_interest": [0, 0, 8, 8]}


def multimodal(*items):
    head = {"protocol_version": "a2a/1.1", "extensions": ["multimodal_routing_v1"], "metadata": TREATMENT}
    return {**head, "multimodal_payload": [*items]}


def item(modality, data, encoding="utf-8", **more):
    return {"modality": modality, "encoding": encoding, "data": data, **more}


def refusal_in_rest(response):
    return response.status_code, response.json()["error"]["details"][0]["metadata"]["rule"]


@pytest.fixture(params=["at its edge", "across nodes"])
def calling(request, net):
    """Return a way to start the radiologist, which gives its agent and a way for the physician to call it."""

    async def start(name="radiologist", **settings):
        agent = await net.edge(name, **settings)
        if request.param == "at its edge":
            client, path = net.plain("physician", name), "/"
        else:
            await net.gateway("core-gateway", name)
            await net.edge("physician", peers=net.urls("core-gateway"), routes={name: ["core-gateway"]})
            client, path = net.plain("physician", "physician"), f"/to/{name}/"
        return agent, lambda **options: client.post(path, **options)

    return start


@pytest.mark.parametrize("in_cbor", [False, True])
async def test_a_multimodal_caller_reaches_an_a2a_agent_and_is_answered_in_its_own_envelope(calling, in_cbor):
    agent, post = await calling()
    agent.answer = lambda _: [text("SSN 123-45-6789"), raw(PICTURE, "image/png", **HINT)]
    picture = item("image/png", *((PICTURE, "binary") if in_cbor else (b64(PICTURE), "base64")), metadata=HINT)
    sent = multimodal(item("text/plain", "look"), picture)
    if in_cbor:
        response = await post(content=cbor2.dumps(sent), headers={"content-type": "application/cbor"})
    else:
        response = await post(json=sent)
    assert agent.parts == [text("look") | {"mediaType": "text/plain"}, raw(PICTURE, "image/png", **HINT)]
    said, shown = (cbor2.loads if in_cbor else json.loads)(response.content)["multimodal_payload"]
    assert shown == picture and said["data"].startswith("SSN") and "6789" not in said["data"]


async def test_an_envelope_is_judged_like_any_message(calling):
    agent, post = await calling("billing")
    for sent in (multimodal(item("text/plain", b64(SCAN), "base64")), {"data": b64(SCAN), "metadata": TREATMENT}):
        assert refusal_in_rest(await post(json=sent)) == (403, "reader.not-allowed")
    assert agent.calls == []


async def test_a_legacy_message_is_upgraded_by_sniffing_and_its_answer_goes_down_unless_it_has_a_label(calling):
    agent, post = await calling()
    response = await post(json={"data": b64(SCAN), "metadata": TREATMENT})
    assert agent.parts == [scan()] and response.json() == {"data": b64(b"noted")}
    agent.answer = lambda _: [text("private", security={"cache": "no-cache"})]
    assert refusal_in_rest(await post(json={"data": b64(b"hello")})) == (403, "envelope.loses-label")


async def test_an_a2a_caller_reaches_an_agent_that_speaks_only_the_multimodal_envelope(calling):
    agent, post = await calling(upstream_dialect="multimodal")
    agent.script = lambda _: (200, {}, json.dumps(multimodal(item("image/png", b64(PICTURE), "base64"))).encode())
    response = await post(json=message(text("look", **HINT), scan()))
    expected = [item("text/plain", "look", metadata=HINT), item("application/dicom", b64(SCAN), "base64")]
    assert agent.calls[0]["multimodal_payload"] == expected
    assert response.json()["result"]["message"]["parts"] == [raw(PICTURE, "image/png")]


async def test_an_a2a_caller_reaches_a_legacy_agent_only_with_what_that_form_can_hold(calling):
    agent, post = await calling("billing", upstream_dialect="legacy")
    agent.script = lambda _: (200, {}, json.dumps({"data": b64(b"paid")}).encode())
    response = await post(json=message(text("hello")))
    assert base64.b64decode(agent.calls[0]["data"]) == b"hello"
    assert response.json()["result"]["message"]["parts"] == [text("paid")]
    assert refusal(await post(json=message(bill()))) == (403, "envelope.loses-label")
    assert refusal(await post(json=message(text("a"), text("b")))) == (403, "envelope.loses-parts")
    assert len(agent.calls) == 1


async def test_a_legacy_agents_answer_is_sniffed_before_it_is_released(calling):
    agent, post = await calling(upstream_dialect="legacy")
    agent.script = lambda _: (200, {}, json.dumps({"data": b64(SCAN)}).encode())
    assert refusal(await post(json=message(text("the scan, please")))) == (403, "reader.not-allowed")
