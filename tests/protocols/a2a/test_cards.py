import copy
import json

import pytest
import rfc8785
from a2a.client.card_resolver import parse_agent_card
from a2a.compat.v0_3.types import AgentCard as OldCard
from a2a.server.request_handlers.response_helpers import agent_card_to_dict
from a2a.utils.signing import create_agent_card_signer, create_signature_verifier
from joserfc import jws
from joserfc.jwk import ECKey, KeySet, OctKey
from jwt import PyJWK

from partseal.model.errors import BadUpstream
from partseal.model.part import EXTENSION
from partseal.protocols.a2a.cards import CardSigner, rewrite_card
from partseal.protocols.a2a.decoding import Routes
from partseal.protocols.a2a.document import Operation
from partseal.protocols.messages import HttpRequest
from tests.support.a2a import answered, decoded

AGENT = "http://agent.internal:8000"
GATEWAY = "https://gateway.test"
SIGNER = CardSigner(bytes(range(32)))
AGENT_KEY = ECKey.generate_key("P-256")
TRUSTED = KeySet([ECKey.generate_key("P-256", private=False), ECKey.import_key(AGENT_KEY.as_dict(private=False))])
SCHEMES = {
    "mtls": {"mtlsSecurityScheme": {"description": "A client certificate"}},
    "oidc": {"openIdConnectSecurityScheme": {"openIdConnectUrl": "https://issuer.test/"}},
}


def interface(url, binding="JSONRPC", version="1.0", **more):
    return {"url": url, "protocolBinding": binding, "protocolVersion": version, **more}


def card_of(*interfaces, **fields):
    skill = {"id": "s", "name": "s", "description": "d", "tags": ["t"]}
    modes = {"defaultInputModes": ["text/plain"], "defaultOutputModes": ["text/plain"]}
    card = {"name": "a", "description": "d", "version": "1", "capabilities": {}, "skills": [skill], **modes, **fields}
    return card | ({"supportedInterfaces": list(interfaces)} if interfaces else {})


def rewritten(card, **settings):
    usual = {"base_url": GATEWAY, "routes": Routes(), "schemes": SCHEMES, "signer": None, "trusted": None, "push": True}
    return rewrite_card(card, **usual | settings)


def urls(card):
    return [each["url"] for each in card["supportedInterfaces"]]


def signed_by_the_sdk(card, key=None, algorithm="ES256"):
    sign = create_agent_card_signer(
        key or AGENT_KEY.as_pem(private=True), {"kid": "a", "alg": algorithm, "typ": "JOSE"}
    )
    return json.loads(json.dumps(agent_card_to_dict(sign(parse_agent_card(copy.deepcopy(card))))))


def verify_with_the_sdk(card):
    key = PyJWK(SIGNER.public_keys()["keys"][0])
    create_signature_verifier(lambda kid, jku: key, ["EdDSA"])(parse_agent_card(copy.deepcopy(card)))


@pytest.mark.parametrize("name", ["card", "v1.0-rest-extcard", "v0.3-rest-extcard"])
def test_a_real_card_names_the_gateway_alone_and_the_sdk_verifies_it(shared, name):
    card = json.loads((shared / "a2a-captures" / f"{name}.resp.json").read_text())
    before, served = copy.deepcopy(card), rewritten(card, signer=SIGNER)
    assert card == before
    assert "127.0.0.1" not in json.dumps(served)
    read = parse_agent_card(copy.deepcopy(served))
    assert {each.url for each in read.supported_interfaces} == {f"{GATEWAY}/", f"{GATEWAY}/rest"}
    assert read.security_schemes["mtls"].HasField("mtls_security_scheme")
    assert [[*each.schemes] for each in read.security_requirements] == [["mtls"], ["oidc"]]
    assert [each.uri for each in read.capabilities.extensions] == ["urn:example:partseal:v1", EXTENSION]
    verify_with_the_sdk(served)
    if "url" in card:
        assert OldCard.model_validate(served).security_schemes["mtls"].root.type == "mutualTLS"


@pytest.mark.parametrize(
    "path", ["/.well-known/agent-card.json", "/.well-known/agent.json", "/a2a/.well-known/agent-card.json"]
)
def test_every_card_path_gives_a_card_that_can_be_replaced(path):
    request = HttpRequest("GET", path, {}, b"")
    reply = answered(card_of(interface(AGENT)), request)
    reply.card = rewritten(reply.card)
    assert decoded(request).operation is Operation.CARD
    assert urls(json.loads(reply.encode().body)) == [f"{GATEWAY}/"]


def test_interfaces_that_cannot_be_inspected_are_removed():
    card = card_of(
        interface("agent.internal:50051", "GRPC"),
        interface(f"{AGENT}/", "WEBSOCKET"),
        interface(f"{AGENT}/unlisted"),
        interface(f"{AGENT}/", version="2.0"),
        interface(f"{AGENT}/rest", "HTTP+JSON", tenant="unlisted"),
        interface(f"{AGENT}/rest?from=agent.internal", "HTTP+JSON"),
        url="agent.internal:50051",
        preferredTransport="GRPC",
        additional_interfaces=[{"url": f"{AGENT}/a2a", "transport": "JSONRPC"}],
        endpoints={"direct": AGENT},
    )
    served = rewritten(card)
    assert urls(served) == [f"{GATEWAY}/rest"]
    assert (served["url"], served["preferredTransport"]) == (f"{GATEWAY}/a2a", "JSONRPC")
    assert "agent.internal" not in json.dumps(served)


def test_a_card_with_no_interface_left_is_refused_with_the_remedy():
    with pytest.raises(BadUpstream, match="jsonrpc-paths"):
        rewritten(card_of(interface(f"{AGENT}/unlisted")))


@pytest.mark.parametrize("prefix", ["/agents/x", "/a2a"])
@pytest.mark.parametrize("stated", [AGENT, "{gateway}{prefix}"])
def test_the_path_prefix_stands_once(prefix, stated):
    start = stated.format(gateway=GATEWAY, prefix=prefix)
    card = card_of(interface(f"{start}/"), interface(f"{start}/rest", "HTTP+JSON"))
    served = rewritten(card, base_url=f"{GATEWAY}{prefix}/")
    assert urls(served) == [f"{GATEWAY}{prefix}/", f"{GATEWAY}{prefix}/rest"]
    assert rewritten(served, base_url=f"{GATEWAY}{prefix}") == served
    assert urls(rewritten(served, base_url="https://edge.test/to/a"))[1] == "https://edge.test/to/a/rest"


def test_an_agent_under_a_path_of_its_own_is_served_at_the_gateways_root():
    card = card_of(interface(f"{AGENT}/agents/x/rest", "HTTP+JSON"))
    assert urls(rewritten(card, agent_root="/agents/x")) == [f"{GATEWAY}/rest"]
    assert urls(rewritten(card, base_url=f"{GATEWAY}/agents/x")) == [f"{GATEWAY}/agents/x/rest"]


def test_the_agents_schemes_and_unrelayed_push_are_not_announced():
    card = card_of(interface(AGENT), securitySchemes={"key": {"type": "apiKey"}}, security=[{"key": []}])
    card["skills"][0]["security"] = [{"key": []}]
    card["capabilities"] = {"pushNotifications": True, "extensions": [{"uri": EXTENSION, "params": {"limits": []}}]}
    served = rewritten(card, push=False)
    assert "key" not in json.dumps(served)
    assert served["capabilities"]["pushNotifications"] is False
    assert [each["params"] for each in served["capabilities"]["extensions"]] == [{"limits": [], "url": GATEWAY}]


@pytest.mark.parametrize("version", ["1.0", "0.3"])
def test_a_signed_card_is_verified_and_then_signed_by_the_gateway(version):
    schemes = {"key": {"apiKeySecurityScheme": {"location": "header", "name": "k"}}}
    card = card_of(interface(AGENT, version=version), securitySchemes=schemes)
    card["capabilities"] = {"streaming": False, "extensions": [{"uri": "urn:x", "params": {"n": 1.0, "é": [1e21]}}]}
    card = signed_by_the_sdk(card)
    served = rewritten(card, signer=SIGNER, trusted=TRUSTED)
    assert len(served["signatures"]) == 1
    assert served["signatures"] != card["signatures"]
    verify_with_the_sdk(served)
    assert rewritten(served, trusted=KeySet.import_key_set(SIGNER.public_keys()))["name"] == "a"


def test_a_card_that_was_signed_just_as_it_is_served_is_verified():
    card = card_of(url=AGENT, protocolVersion="0.3.0")
    protected, _, signature = jws.serialize_compact({"alg": "ES256"}, rfc8785.dumps(card), AGENT_KEY).split(".")
    served = rewritten(card | {"signatures": [{"protected": protected, "signature": signature}]}, trusted=TRUSTED)
    assert "signatures" not in served


@pytest.mark.parametrize(
    "change",
    [
        {"description": "altered"},
        {"signatures": []},
        {"signatures": [{}]},
        {"signatures": [{"protected": "eyJhbGciOiJub25lIn0", "signature": ""}]},
        {"signatures": [{"protected": "W10", "signature": "é"}]},
    ],
)
def test_an_altered_or_unsigned_card_is_refused_where_keys_are_trusted(change):
    with pytest.raises(BadUpstream, match=r"card\.unverified"):
        rewritten(signed_by_the_sdk(card_of(interface(AGENT))) | change, trusted=TRUSTED)


def test_a_shared_secret_signs_nothing():
    card = signed_by_the_sdk(card_of(interface(AGENT)), b"k" * 32, "HS256")
    with pytest.raises(BadUpstream, match=r"card\.unverified"):
        rewritten(card, trusted=KeySet([OctKey.import_key(b"k" * 32)]))


def test_a_signature_that_was_not_checked_is_neither_kept_nor_vouched_for():
    assert "signatures" not in rewritten(signed_by_the_sdk(card_of(interface(AGENT))), signer=SIGNER)


@pytest.mark.parametrize(
    "fields", [{"supportedInterfaces": "x"}, {"url": "http://["}, {"skills": [1]}, {"URL": AGENT}, {"name": None}]
)
def test_a_card_of_another_shape_is_refused(fields):
    with pytest.raises(BadUpstream, match=r"reply\.malformed: card"):
        rewritten(card_of(interface(AGENT)) | fields)


def test_a_cards_etag_follows_the_card_as_it_is_served():
    def etag(base_url):
        reply = answered(card_of(interface(AGENT)), HttpRequest("GET", "/.well-known/agent-card.json", {}, b""))
        reply.card = rewritten(reply.card, base_url=base_url, signer=SIGNER)
        return reply.encode().headers["etag"]

    assert etag(GATEWAY) == etag(GATEWAY) != etag("https://other.test")
    assert etag(GATEWAY)[0] == etag(GATEWAY)[-1] == '"'


def test_a_0_3_client_reads_the_card_of_a_1_0_agent_that_serves_0_3():
    old = interface(f"{AGENT}/a2a", version="0.3"), interface(f"{AGENT}/rest", "HTTP+JSON", "0.3.0")
    card = {"name": "a", "supportedInterfaces": [interface(AGENT), *old], "skills": [{"id": "s"}]}
    served = rewritten(card | {"capabilities": {"extendedAgentCard": True}}, signer=SIGNER)
    read = OldCard.model_validate(served)
    assert (read.url, read.preferred_transport, read.protocol_version) == (f"{GATEWAY}/a2a", "JSONRPC", "0.3.0")
    assert [(each.url, each.transport) for each in read.additional_interfaces] == [(f"{GATEWAY}/rest", "HTTP+JSON")]
    assert read.supports_authenticated_extended_card and read.security == [{"mtls": []}, {"oidc": []}]
    verify_with_the_sdk(served)


def test_a_card_does_not_offer_0_3_for_an_agent_that_lacks_it():
    assert "url" not in rewritten(card_of(interface(AGENT)))
