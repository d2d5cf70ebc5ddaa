import asyncio
import base64
import hashlib
import json
import ssl
import time
import uuid
from urllib.parse import quote

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st
from joserfc import jws
from joserfc.jwk import ECKey, OctKey, OKPKey, RSAKey

from partseal.identity import issuers, tokens
from partseal.identity.proofs import MAX_LENGTH
from partseal.model.errors import InputError, Unauthenticated
from partseal.policy.language import load_policy
from partseal.settings.config import load_config
from partseal.state import open_store
from tests.support.clinic import POLICY, Certificate, Door, der_of, make_home, pem_of, refused
from tests.support.manual import blocks
from tests.support.programs import ROOT, free_port

HOLDER = ECKey.generate_key("P-256")
PUBLIC = HOLDER.as_dict(private=False)


def encoded(content):
    return base64.urlsafe_b64encode(content).decode().rstrip("=")


def hashed(content):
    return encoded(hashlib.sha256(content).digest())


def signed(header, claims, key):
    """A field whose value is None is left out."""
    header, claims = ({name: value for name, value in each.items() if value is not None} for each in (header, claims))
    return jws.serialize_compact(header, json.dumps(claims), key, algorithms=[header["alg"]])


def signed_as_written(header, payload, key):
    """Sign what a JOSE library would refuse to."""
    text = f"{encoded(json.dumps(header).encode())}.{encoded(payload.encode())}"
    return f"{text}.{encoded(jws.JWSRegistry().get_alg('ES256').sign(text.encode(), key))}"


def proof(token, key=HOLDER, header=None, **changes):
    claims = {"jti": uuid.uuid4().hex, "htm": "POST", "htu": Door.URL, "iat": int(time.time())}
    fields = {"typ": "dpop+jwt", "alg": "ES256", "jwk": key.as_dict(private=False)} | (header or {})
    return signed(fields, claims | {"ath": hashed(token.encode())} | changes, key)


class Issuer:
    """An OpenID provider on loopback."""

    def __init__(self, folder):
        self.port, self.plain_port = free_port(), free_port()
        self.url = f"https://127.0.0.1:{self.port}/realm/"
        self.keys = [self.new_key()]
        self.metadata = {"issuer": self.url, "jwks_uri": f"{self.url}keys"}
        self.fetches, self.status = 0, 200
        root = Certificate(ca=True)
        self.ca = root.save(folder / "issuer-ca.pem")
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.load_cert_chain(Certificate(issuer=root).save(folder / "issuer.pem"))

    @staticmethod
    def new_key():
        return ECKey.generate_key("P-256", auto_kid=True)

    def key_set(self):
        return {"keys": [{"kty": "unheard-of"}, *(key.as_dict(private=False) for key in self.keys)]}

    async def answer(self, request):
        if request.path == "/realm/.well-known/openid-configuration":
            return web.json_response(self.metadata)
        if request.path == "/realm/moved":
            raise web.HTTPFound(f"http://127.0.0.1:{self.plain_port}/keys")
        self.fetches += 1
        return web.json_response(self.key_set(), status=self.status)

    def token(self, key=None, header=None, **changes):
        key, now = key or self.keys[-1], int(time.time())
        claims = {"iss": self.url, "aud": "node", "sub": "alice", "client_id": "c", "jti": "1", "iat": now}
        fields = {"typ": "at+jwt", "alg": "ES256", "kid": key.kid} | (header or {})
        return signed(fields, claims | {"exp": now + 20000} | changes, key)

    def bearer(self, *arguments, **changes):
        return {"authorization": f"Bearer {self.token(*arguments, **changes)}"}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return make_home(tmp_path_factory.mktemp("tokens"))


@pytest.fixture
async def issuer(tmp_path, monkeypatch):
    monkeypatch.setattr(issuers, "_TIMEOUT", 60)
    made = Issuer(tmp_path)
    runner = web.ServerRunner(web.Server(made.answer))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", made.port, ssl_context=made.context).start()
    await web.TCPSite(runner, "127.0.0.1", made.plain_port).start()
    yield made
    await runner.cleanup()


@pytest.fixture
async def store(tmp_path):
    opened = await open_store(tmp_path / "state.db", "node")
    yield opened
    await opened.close()


@pytest.fixture
async def door(home, issuer, store):
    doors = []

    def make(allow_bearer=True, proxies=None, **settings):
        trusted = {"url": issuer.url, "audience": "node", "ca": issuer.ca, "principals": ["alice", "bob"]} | settings
        doors.append(Door(home, store, issuers=[trusted], allow_bearer=allow_bearer, proxies=proxies))
        return doors[-1]

    yield make
    for each in doors:
        await each.authenticator.close()


async def test_a_bare_bearer_token_needs_the_opt_in(door, issuer, home):
    assert (await door().knock(**issuer.bearer())).principal == door().policy.principals["alice"]
    for certificate in (None, der_of(home, "alice")):
        with refused("token.unbound"):
            await door(allow_bearer=False).knock(certificate, **issuer.bearer())


@pytest.mark.parametrize(
    "changes",
    [
        {"iss": "https://127.0.0.1:1/"},
        {"iss": ["a"]},
        {"aud": "another"},
        {"aud": ["nodes", "x"]},
        {"aud": "a node"},
        *({claim: None} for claim in ("iss", "aud", "exp", "sub", "client_id", "iat", "jti")),
        {"exp": "9999999999"},
        {"exp": 10**400},
        {"nbf": 2**40},
        {"iat": 2**40},
        {"sub": 7},
        {"scope": ["a"]},
        {"auth_time": "1"},
        {"amr": "pwd"},
        {"sub": " alice"},
        {"sub": "a\nb"},
        {"cnf": {}},
        {"cnf": {"jwk": {}}},
        {"cnf": {"jkt": ""}},
        {"cnf": {"kid": "a"}},
        {"cnf": {"kc-jkt-type": "DPoP"}},
        {"cnf": {"x5t#S256": ""}},
        {"cnf": {"x5t#S256": 0}},
        {"padding": "a" * MAX_LENGTH},
        {"header": {"crit": ["typ"]}},
        {"header": {"typ": "JWT"}},
        {"header": {"typ": None}},
        {"key": OctKey.import_key(b"0" * 32), "header": {"alg": "HS256"}},
        {"key": Issuer.new_key()},
    ],
    ids=lambda changes: str(changes)[:24].partition("<")[0],
)
async def test_a_token_with_one_fault_is_refused(door, issuer, changes):
    with refused("token.invalid"):
        await door().knock(**issuer.bearer(**changes))


async def test_an_unsigned_altered_or_doubled_token_is_refused(door, issuer, home):
    good, node = issuer.token(), door()
    head, claims, signature = good.split(".")
    unsigned = encoded(b'{"alg":"none","typ":"at+jwt"}')
    altered = f"{head}.{issuer.token(sub='bob').split('.')[1]}.{signature}"
    for value in (
        f"{unsigned}.{claims}.",
        f"{head}.{claims}.",
        altered,
        f"{good}, Bearer {good}",
        "",
        "é",
        "a" * 20000,
    ):
        with refused("token.invalid"):
            await node.knock(der_of(home, "alice"), authorization=f"Bearer {value}")
    with refused("token.invalid"):
        await node.knock(authorization=f"Basic {good}")
    assert await node.knock(authorization=f"bearer  {good}")


async def test_a_token_that_was_accepted_expires_after_the_clock_skew(door, issuer):
    node, now = door(), int(time.time())
    headers = issuer.bearer(exp=now + 100, aud=["other", "node"])
    assert await node.knock(now=now + 125, **headers)
    with refused("token.expired"):
        await node.knock(now=now + 135, **headers)


async def test_a_token_that_was_accepted_while_the_clock_was_ahead_is_judged_again(door, issuer):
    node, now = door(), int(time.time())
    headers = issuer.bearer(nbf=now + 200, exp=now + 400)
    assert await node.knock(now=now + 250, **headers)
    with refused("token.invalid"):
        await node.knock(now=now, **headers)


async def test_a_caller_expires_with_its_token_or_certificate_whichever_is_first(door, issuer):
    node, now, certificate = door(), int(time.time()), Certificate(life=1000).der
    for shown in (None, certificate):
        assert (await node.knock(shown, **issuer.bearer(exp=now + 100))).expires == now + 130
    assert (await node.knock(certificate, **issuer.bearer())).expires == pytest.approx(now + 1000, abs=100)


async def test_only_the_listed_algorithms_count(door, issuer):
    issuer.keys = [RSAKey.generate_key(2048, auto_kid=True), OKPKey.generate_key("Ed25519", auto_kid=True)]
    rsa, edwards = (
        issuer.bearer(key, {"alg": alg}) for key, alg in zip(issuer.keys, ("RS256", "Ed25519"), strict=True)
    )
    for node, good, bad in ((door(), rsa, edwards), (door(algorithms="Ed25519"), edwards, rsa)):
        assert await node.knock(**good)
        with refused("token.invalid", "algorithm"):
            await node.knock(**bad)


async def test_the_jwt_profile_takes_plain_jwts_but_no_other_kind(door, issuer):
    node = door(profile="jwt")
    assert await node.knock(**issuer.bearer(header={"typ": "JWT"}, client_id=None, jti=None))
    for changes in ({"header": {"typ": "logout+jwt"}}, {"typ": "ID"}, {"exp": None}, {"aud": None}):
        with refused("token.invalid"):
            await node.knock(**issuer.bearer(**changes))


async def test_only_mapped_claims_become_attributes(door, issuer):
    mapping = {"role": "realm.roles", "clearance": "https://x.example/level", "may": "scope"}
    node = door(attributes=mapping, name_claim="user", name_prefix="sso-")
    claims = {"realm": {"roles": ["Nurse", "a OR b"]}, "https://x.example/level": "low", "scope": "read write"}
    caller = (await node.knock(**issuer.bearer(user="Alice", certified="hipaa", **claims))).principal
    assert (caller.name, caller.known, caller.speaks_for) == ("sso-alice", True, None)
    assert caller.attributes == {
        *("id:sso-alice", "role:nurse", "role:a or b", "may:read", "may:write"),
        *("clearance:public", "clearance:low"),
    }
    assert not (await node.knock(**issuer.bearer(user="carol"))).principal.known
    with refused("token.invalid"):
        await node.knock(**issuer.bearer(user="carol", **{"https://x.example/level": "cosmic"}))


async def test_a_listed_principal_keeps_the_policys_attributes_and_can_be_revoked(door, issuer, home):
    node = door(attributes={"role": "roles"})
    headers = issuer.bearer(roles=["nurse"])
    assert (await node.knock(**headers)).principal.attributes >= {"org:mercy", "role:intake", "role:nurse"}
    node.revoke(name="alice")
    with refused("principal.revoked"):
        await node.knock(**headers)
    with refused("principal.revoked"):
        await node.knock(Certificate("spiffe://partseal.local/alice").der, **issuer.bearer(sub="bob"))


@pytest.mark.parametrize(("prefix", "name"), [("", "alice"), ("", "ALICE"), ("", "node"), ("al", "ice")])
async def test_an_issuer_cannot_take_a_principals_name_unless_it_is_listed(door, issuer, home, prefix, name):
    node = door(principals="Bob", name_prefix=prefix)
    for certificate in (None, der_of(home, "bob")):
        with refused("token.name-taken", "principals"):
            await node.knock(certificate, **issuer.bearer(sub=name))
    assert (await door(principals="Bob").knock(**issuer.bearer(sub="bob"))).principal.known


async def test_a_name_is_taken_by_the_policy_the_roster_or_a_spiffe_id_alone(door, issuer, home, tmp_path):
    trusted = {"url": issuer.url, "audience": "node", "ca": issuer.ca}
    node = Door(home, issuers=[trusted], allow_bearer=True, spiffe_ids={"spiffe://a.example/b": "dave"})
    assert await node.knock(**issuer.bearer(sub="carol"))
    (tmp_path / "policy.yaml").write_text(POLICY.replace("alice", "carol"))
    node.policy = load_policy(tmp_path / "policy.yaml")
    for name in ("alice", "carol", "dave"):
        with refused("token.name-taken"):
            await node.knock(**issuer.bearer(sub=name))


async def test_an_issuer_may_add_attributes_to_the_holder_of_a_certificate(door, issuer, home):
    node = door(principals=[], attributes={"role": "roles"})
    caller = await node.knock(der_of(home, "alice"), **issuer.bearer(roles=["nurse"]))
    assert caller.principal.attributes >= {"id:alice", "role:intake", "role:nurse"}


async def test_an_issuer_cannot_take_the_name_of_another_issuers_user(home, issuer):
    first = {"url": issuer.url, "audience": "node", "ca": issuer.ca}
    second = {"url": "https://127.0.0.1:1", "audience": "node"}
    with pytest.raises(InputError, match="name-prefix"):
        Door(home, issuers=[first, second])
    shared = Door(home, issuers=[each | {"name-prefix": ""} for each in (first, second)], allow_bearer=True)
    assert await shared.knock(**issuer.bearer(sub="lab-carol"))
    with refused("token.name-taken"):
        node = Door(home, issuers=[first, second | {"name-prefix": "Lab-"}], allow_bearer=True)
        await node.knock(**issuer.bearer(sub="lab-carol"))


async def test_a_slash_in_a_name_is_escaped_and_no_two_names_become_one(door, issuer):
    node, subjects = door(), ["f:ldap/carol", "f:ldap%2Fcarol", "CORP\\carol", "../a", "100%"]
    names = [(await node.knock(**issuer.bearer(sub=each))).principal.name for each in subjects]
    assert names == ["f:ldap%2fcarol", "f:ldap%252fcarol", "corp%5ccarol", "%2e.%2fa", "100%"]


@pytest.mark.filterwarnings("ignore:EdDSA is deprecated")
async def test_the_manuals_example_takes_keycloaks_access_tokens_and_not_its_id_tokens(home, issuer, store, tmp_path):
    (example,) = [each.text for each in blocks(ROOT / "docs/identity.md", "yaml") if "realm_access" in each.text]
    (tmp_path / "node.yaml").write_text(example)
    (trusted,) = load_config(tmp_path / "node.yaml", home=home, name="node").identity.issuers
    node = Door(home, store, issuers=[trusted.model_copy(update={"url": issuer.url, "ca": issuer.ca})])
    issuer.keys, holder = [RSAKey.generate_key(2048, auto_kid=True)], OKPKey.generate_key("Ed25519")
    claims = {
        "typ": "DPoP",
        "sub": "f:7c1e:ward/carol",
        "azp": "intake-app",
        "client_id": None,
        "aud": ["radiology", "account"],
        "realm_access": {"roles": ["offline_access", "nurse"]},
        "org": "mercy",
        "cnf": {"jkt": holder.thumbprint(), "kc-jkt-type": "DPoP"},
    }

    def knock(key=holder, **changes):
        token = issuer.token(header={"typ": "JWT", "alg": "RS256"}, **claims | changes)
        return node.knock(authorization=f"DPoP {token}", dpop=proof(token, key, {"alg": "EdDSA"}))

    assert (await knock()).principal.attributes >= {"role:nurse", "org:mercy"}
    for changes in ({"typ": "ID"}, {"typ": None}, {"cnf": claims["cnf"] | {"kc-jkt-type": "other"}}):
        with refused("token.invalid"):
            await knock(**changes)
    with refused("proof.invalid"):
        await knock(OKPKey.generate_key("Ed25519"))


async def test_a_token_bound_to_a_certificate_works_only_with_it(door, issuer, home):
    node = door(proxies={"front": "nginx"})
    own, nameless = der_of(home, "bob"), Certificate().der
    headers = issuer.bearer(cnf={"x5t#S256": hashed(own)})
    assert (await node.knock(own, **headers)).principal.name == "alice"
    assert await door(allow_bearer=False).knock(nameless, **issuer.bearer(cnf={"x5t#S256": hashed(nameless)}))
    passed = await node.knock(der_of(home, "front"), **headers, **{"x-client-cert": quote(pem_of(home, "bob"))})
    assert [each.name for each in (passed.principal, *passed.proxies)] == ["alice", "front"]
    for other in (None, der_of(home, "alice"), der_of(home, "front")):
        with refused("token.not-yours"):
            await node.knock(other, **headers)


async def test_a_dpop_proof_works_once_among_all_workers(door, issuer):
    token = issuer.token(cnf={"jkt": HOLDER.thumbprint()})
    headers = {"authorization": f"DPoP {token}", "dpop": proof(token)}
    workers = [door(allow_bearer=False), door(allow_bearer=False)]
    results = await asyncio.gather(*(each.knock(**headers) for each in workers * 3), return_exceptions=True)
    assert sorted(getattr(each, "rule", "let in") for each in results) == ["let in"] + ["proof.reused"] * 5
    respelt = "HTTPS://Node.Example:443/rest/message%3Asend?page=2"
    assert await workers[0].knock(**headers | {"dpop": proof(token, htu=respelt)})


async def test_a_dpop_proof_with_one_fault_is_refused(door, issuer):
    token, node, thief = issuer.token(cnf={"jkt": HOLDER.thumbprint()}), door(), Issuer.new_key()
    faults = [
        *({claim: None} for claim in ("jti", "htm", "htu", "iat", "ath")),
        {"jti": ""},
        {"jti": 7},
        {"htm": "GET"},
        *({"htu": Door.URL.replace(*change)} for change in [("node.", "x."), ("https", "http"), ("send", "stream")]),
        {"htu": "https://[/"},
        {"ath": hashed(b"another")},
        {"header": {"typ": "JWT"}},
        {"header": {"jwk": HOLDER.as_dict(private=True)}},
        {"key": thief},
        {"key": thief, "header": {"jwk": HOLDER.as_dict(private=False)}},
    ]
    for text in ["", f"{proof(token)}, {proof(token)}", *(proof(token, **fault) for fault in faults)]:
        with refused("proof.invalid"):
            await node.knock(authorization=f"DPoP {token}", dpop=text)
    now = int(time.time())
    for offset in (-95, 35):
        with refused("proof.expired"):
            await node.knock(now=now, authorization=f"DPoP {token}", dpop=proof(token, iat=now + offset))


async def test_a_token_cannot_change_its_scheme(door, issuer):
    bound, bare = issuer.token(cnf={"jkt": HOLDER.thumbprint()}), issuer.token()
    for scheme, token in (("Bearer", bound), ("DPoP", bare)):
        with refused("token.invalid", "scheme"):
            await door().knock(authorization=f"{scheme} {token}", dpop=proof(token))


async def test_a_proof_is_not_good_again_on_an_emptied_store(door, issuer, tmp_path):
    token, node = issuer.token(cnf={"jkt": HOLDER.thumbprint()}), door()
    headers = {"authorization": f"DPoP {token}", "dpop": proof(token)}
    await node.knock(**headers)
    (tmp_path / "state.db").unlink()
    with refused("proof.reused", "lost"):
        await node.knock(**headers)
    later = int(time.time()) + 40
    assert await node.knock(now=later, **headers | {"dpop": proof(token, iat=later)})


async def test_a_new_key_is_fetched_at_once_and_made_up_ones_do_not_flood_the_issuer(door, issuer):
    node, now = door(), time.time()
    await asyncio.gather(*(node.knock(now=now, **issuer.bearer()) for _ in range(5)))
    issuer.keys.append(Issuer.new_key())
    assert await node.knock(now=now + 6, **issuer.bearer())
    for _ in range(5):
        with refused("token.invalid"):
            await node.knock(now=now + 7, **issuer.bearer(Issuer.new_key()))
    assert issuer.fetches == 2


async def test_a_withdrawn_key_ends_tokens_that_were_accepted(door, issuer):
    node, now, headers = door(), time.time(), issuer.bearer()
    await node.knock(now=now, **headers)
    issuer.keys = [Issuer.new_key()]
    with refused("token.invalid"):
        async with asyncio.timeout(60):
            while await node.knock(now=now + issuers.REFRESH_AFTER + 1, **headers):
                await asyncio.sleep(0.01)


async def test_keys_outlast_an_issuer_that_is_down_only_for_a_while(door, issuer):
    node, now, headers = door(), time.time(), issuer.bearer()
    await node.knock(now=now, **headers)
    issuer.status = 500
    assert await node.knock(now=now + issuers.STALE_AFTER - 10, **headers)
    with refused("issuer.unavailable"):
        await node.knock(now=now + issuers.STALE_AFTER + 10, **headers)
    issuer.status = 200
    assert await node.knock(now=now + issuers.STALE_AFTER + 20, **headers)


@pytest.mark.parametrize("fault", ["issuer", "jwks_uri", "padding", "ca"])
async def test_keys_are_not_taken_from_an_issuer_that_does_not_prove_itself(door, issuer, fault):
    issuer.metadata[fault] = {"jwks_uri": f"http://127.0.0.1:{issuer.plain_port}/keys", "padding": "a" * 2**21}.get(
        fault, "x"
    )
    with refused("issuer.unavailable"):
        await door(ca=None if fault == "ca" else issuer.ca).knock(**issuer.bearer())
    assert issuer.fetches == 0


async def test_keys_may_come_from_a_file_of_strong_public_keys(door, issuer, tmp_path):
    path = tmp_path / "keys.json"
    path.write_text(json.dumps(issuer.key_set()), encoding="utf-8-sig")
    assert await door(keys=path).knock(**issuer.bearer())
    assert issuer.fetches == 0
    weak = {"kty": "RSA", "e": "AQAB", "n": encoded(b"\x01" + b"\xff" * 255)}
    for key in (HOLDER.as_dict(private=True), {"kty": "oct", "k": "AAAA"}, weak):
        path.write_text(json.dumps({"keys": [key]}))
        with pytest.raises(InputError, match=r"keys\.json: expected a JSON key set"):
            door(keys=path)


async def test_the_card_and_the_challenge_announce_tokens(door, issuer):
    announced = door().authenticator
    scheme = announced.schemes["oidc"]["openIdConnectSecurityScheme"]
    assert scheme["openIdConnectUrl"] == f"{issuer.url}.well-known/openid-configuration"
    assert announced.challenge.startswith('DPoP algs="ES256 ')


def test_no_shape_of_header_or_claim_gets_past_as_another_error(home, tmp_path):
    source = Issuer(tmp_path)
    (tmp_path / "keys.json").write_text(json.dumps(source.key_set()))
    trusted = {"url": source.url, "audience": "node", "keys": tmp_path / "keys.json", "attributes": {"role": "roles"}}
    node, bound = Door(home, issuers=[trusted]), source.token(cnf={"jkt": HOLDER.thumbprint()})
    values = st.recursive(
        st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | st.sampled_from(["EC", "RSA", "OKP"]),
        lambda inner: (
            st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["kty", "n", "e", "crv", "x"]), inner)
        ),
        max_leaves=5,
    )
    names = st.sampled_from(["alg", "kid", "typ", "jwk", "crit", "iss", "aud", "exp", "sub", "cnf", "roles", "nbf"])

    @given(st.dictionaries(names, values, min_size=1, max_size=2))
    def check(fields):
        head = encoded(json.dumps({"alg": "ES256", "typ": "dpop+jwt"} | fields).encode())
        for headers in (
            source.bearer(**fields),
            {"authorization": f"Bearer {head}.{bound.partition('.')[2]}"},
            {"authorization": f"DPoP {bound}", "dpop": f"{head}.e30.AAAA"},
        ):
            with pytest.raises(Unauthenticated):
                runner.run(node.knock(**headers))

    with asyncio.Runner() as runner:
        check()


async def test_a_redirect_does_not_lead_the_node_to_keys_without_tls(door, issuer):
    issuer.metadata["jwks_uri"] = f"{issuer.url}moved"
    with refused("issuer.unavailable"):
        await door().knock(**issuer.bearer())
    assert issuer.fetches == 0


def rsa_key(modulus_bits, exponent):
    modulus = (1 << modulus_bits) - 1
    return {"kty": "RSA", "n": encoded(modulus.to_bytes(-(-modulus_bits // 8))), "e": encoded(exponent.to_bytes(5))}


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        pytest.param({"keys": []}, [], id="no object"),
        pytest.param({"keys": []}, {}, id="no list"),
        pytest.param({"keys": [PUBLIC] * 100}, {"keys": [PUBLIC] * 101}, id="too many"),
        pytest.param({"keys": [], "padding": "a"}, {"keys": [], "padding": "a" * 2**20}, id="too large"),
        pytest.param({"keys": [PUBLIC | {"use": "sig"}]}, {"keys": [PUBLIC | {"use": "enc"}]}, id="for encryption"),
        pytest.param({"keys": [rsa_key(8192, 65537)]}, {"keys": [rsa_key(8193, 65537)]}, id="long modulus"),
        pytest.param({"keys": [rsa_key(2048, 2**32 + 1)]}, {"keys": [rsa_key(2048, 2**33 + 1)]}, id="long exponent"),
    ],
)
async def test_a_key_set_with_one_fault_stops_the_start(door, tmp_path, good, bad):
    path = tmp_path / "keys.json"
    path.write_text(json.dumps(good))
    door(keys=path)
    path.write_text(json.dumps(bad))
    with pytest.raises(InputError, match="expected a JSON key set"):
        door(keys=path)


async def test_an_issuers_ca_file_that_is_wrong_stops_the_start(door, home):
    with pytest.raises(InputError, match="expected PEM"):
        door(ca=home / "policy.yaml")


@pytest.mark.parametrize("name", [None, "", 7, ["alice"]])
async def test_a_name_from_another_claim_than_sub_is_a_text_that_is_not_empty(door, issuer, name):
    with refused("token.invalid", '"user" is missing or wrong'):
        await door(name_claim="user", name_prefix="sso-").knock(**issuer.bearer(user=name))


@pytest.mark.parametrize(("header", "expiry"), [({}, "1e999"), ({"b64": True}, "1e10")], ids=["endless", "b64"])
async def test_a_token_that_never_expires_or_sets_its_own_encoding_is_refused(door, issuer, header, expiry):
    def bearer(header, expiry):
        claims = f'{{"iss": "{issuer.url}", "aud": "node", "sub": "alice", "exp": {expiry}}}'
        return f"Bearer {signed_as_written({'alg': 'ES256'} | header, claims, issuer.keys[0])}"

    node = door(profile="jwt")
    assert await node.knock(authorization=bearer({}, "1e10"))
    with refused("token.invalid"):
        await node.knock(authorization=bearer(header, expiry))


async def test_a_token_that_is_no_text_is_refused(door):
    with refused("token.invalid"):
        await door().knock(authorization="Bearer \udcff")


async def test_a_signed_proof_whose_claims_are_no_object_is_refused(door, issuer):
    token = issuer.token(cnf={"jkt": HOLDER.thumbprint()})
    listed = signed_as_written({"typ": "dpop+jwt", "alg": "ES256", "jwk": PUBLIC}, "[]", HOLDER)
    with refused("proof.invalid"):
        await door().knock(authorization=f"DPoP {token}", dpop=listed)


async def test_only_so_many_tokens_are_remembered(door, issuer, monkeypatch):
    monkeypatch.setattr(tokens, "_MAX_REMEMBERED", 2)
    node = door()
    for number in range(5):
        await node.knock(**issuer.bearer(jti=str(number)))
    assert len(node.authenticator._tokens._verified) <= 2


@pytest.mark.parametrize(
    ("claims", "level"),
    [
        ({"roles": ["porter", " Physician"]}, "high"),
        ({"roles": "porter"}, "low"),
        ({"roles": ["porter"], "level": "moderate"}, "moderate"),
        ({"roles": ["visitor"], "physician": "physician"}, "public"),
    ],
)
async def test_an_issuers_roles_give_the_highest_clearance_that_they_map_to(door, issuer, claims, level):
    node = door(attributes={"role": "roles", "clearance": "level"}, clearances={"PHYSICIAN": "High", "porter": "low"})
    held = (await node.knock(**issuer.bearer(sub="carol", **claims))).principal.attributes
    levels = ["public", "low", "moderate", "high"]
    assert [each for each in levels if f"clearance:{each}" in held] == levels[: levels.index(level) + 1]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"clearances": {"porter": "low"}}, "which claim holds the roles"),
        ({"clearances": {"high": "porter"}, "attributes": {"role": "roles"}}, "ROLE: LEVEL"),
        ({"clearances": {"a": "low", "A": "high"}, "attributes": {"role": "roles"}}, "twice"),
    ],
)
async def test_clearances_that_cannot_mean_what_they_say_stop_the_start(door, settings, cause):
    with pytest.raises(InputError, match=cause):
        door(**settings)


async def test_a_token_says_who_acts_for_whom_or_is_refused(door, issuer):
    assert (await door().knock(**issuer.bearer())).delegation is None
    chain = {"sub": "scribe", "act": {"sub": "earlier"}}
    assert (await door().knock(**issuer.bearer(act=chain))).delegation == ("alice", "scribe")
    for act in ("scribe", {}, {"sub": 1}):
        with refused("token.invalid", '"act"'):
            await door().knock(**issuer.bearer(act=act))
