import base64
import hashlib
import json
import shutil
import ssl
import sys
import time
import uuid

import httpx
import pytest
from authlib.integrations.httpx_client import OAuth2Client
from joserfc import jwt
from joserfc.jwk import ECKey, KeySet

from partseal.crypto import certificates
from partseal.crypto.enrolment import key_request
from partseal.crypto.keyring import Secrets
from partseal.crypto.roster import Roster
from partseal.identity import Authenticator
from partseal.keys.authority.operations import AuthorityAdmin
from partseal.keys.client import AuthorityClient
from partseal.keys.home import Folder
from partseal.model.errors import Denied, InputError, Unauthenticated
from partseal.policy.language import load_policy
from partseal.settings.config import load_config
from partseal.state import open_store
from tests.support.authority import (
    POLICY,
    authority_at,
    client_of,
    keyring,
    make_home,
    moved_out,
    opens,
    recorded,
    sealed,
)
from tests.support.programs import free_port, serving

ISSUER, ISSUER_KEY = "https://issuer.test", ECKey.generate_key("P-256")
GRANT = {"grant_type": "client_credentials"}
EXTRA = "".join(f"  {name}: {{org: mercy}}\n" for name in ("leaver", "thief", "flooder", "roamer", "locum"))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    made = make_home(tmp_path_factory.mktemp("service"), POLICY.replace("modalities:", EXTRA + "modalities:"))
    (made / "authority" / "settings.yaml").write_text("audiences: [partseal, https://records.test]")
    return made


@pytest.fixture(scope="module")
def url(home):
    (home.parent / "issuer.json").write_text(json.dumps({"keys": [ISSUER_KEY.as_dict(private=False)]}))
    issuer = {"url": ISSUER, "audience": "keys", "keys": "issuer.json", "attributes": {"role": "roles"}}
    (home.parent / "config.json").write_text(json.dumps({"identity": {"issuers": [issuer]}}))
    with authority_at(home, "--config", home.parent / "config.json") as address:
        yield address


def call(home, name, method, address, **options):
    with client_of(home, name) as client:
        return client.request(method, address, **options)


def digest(data):
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")


def der(folder):
    return ssl.PEM_cert_to_DER_cert(folder.cert.read_text())


def vouch(folder, key=ISSUER_KEY, **claims):
    now = int(time.time())
    usual = {"iss": ISSUER, "aud": "keys", "sub": folder.name, "client_id": "c", "iat": now, "exp": now + 600}
    bound = {"jti": "1", "roles": ["billing"], "cnf": {"x5t#S256": digest(der(folder))}}
    folder.token_file.write_text(jwt.encode({"alg": "ES256", "typ": "at+jwt"}, usual | bound | claims, key) + "\n")


def proof(key, target, signer=None, typ="dpop+jwt", **claims):
    usual = {"jti": str(uuid.uuid4()), "htm": "POST", "htu": target, "iat": int(time.time())}
    return jwt.encode({"alg": "ES256", "typ": typ, "jwk": key.as_dict(private=False)}, usual | claims, signer or key)


async def node_says(home, url, place, headers, certificate):
    """Return who a real node, which trusts the authority as its issuer, takes the caller to be."""
    identity = {"issuers": [{"url": url, "audience": "partseal"}]}
    config = load_config(home=home, name="physician", authority=url, identity=identity)
    folder, store = Folder.find(home, "physician"), await open_store(place / "state.db", "physician")
    authenticator = Authenticator(config, folder, store)
    try:
        known = {"policy": load_policy(folder.policy), "roster": folder.keyring().roster, "now": time.time()}
        caller = await authenticator.authenticate(
            method="POST", url="https://node.test/", headers=headers, certificate=certificate, **known
        )
        return caller.principal.name
    finally:
        await authenticator.close()
        await store.close()


@pytest.mark.parametrize("route", ["GET /v1/roster", "POST /v1/keys", "POST /v1/emergency", "POST /v1/token"])
def test_a_caller_without_a_certificate_gets_nothing(home, url, route):
    method, path = route.split()
    assert call(home, None, method, url + path, data=GRANT).status_code == 401


def test_an_unchanged_roster_is_not_sent_again(home, url):
    with client_of(home, "billing") as client:
        first = client.get(f"{url}/v1/roster")
        assert "billing" in Roster(first.content).names
        assert client.get(f"{url}/v1/roster", headers={"If-None-Match": first.headers["etag"]}).status_code == 304


def test_a_revoked_principal_is_refused_on_a_connection_that_is_already_open(home, url):
    with client_of(home, "leaver") as client, AuthorityAdmin(home) as admin:
        assert client.get(f"{url}/v1/roster").status_code == 200
        admin.revoke("leaver")
        assert client.get(f"{url}/v1/roster").status_code == 401
        assert client.post(f"{url}/v1/token", data=GRANT).json()["error"] == "invalid_client"


def test_keys_go_only_to_a_caller_that_also_holds_its_own_signing_key(home, url):
    billing, own = keyring(home, "billing"), keyring(home, "thief")
    for request, rule in [
        (key_request(billing.secrets, now=time.time(), roster=billing.roster), "request.not-yours"),
        (key_request(Secrets.generate("thief"), now=time.time()), "signature.invalid"),
        (key_request(own.secrets, now=time.time() - 3600, roster=own.roster), "request.expired"),
        (b"\xff" * 99, "request.malformed"),
    ]:
        refusal = call(home, "thief", "POST", f"{url}/v1/keys", content=request).json()
        entry = recorded(home, "key-issue")[-1]
        assert (refusal["rule"], refusal["audit_id"], entry["decision"]) == (rule, entry["id"], "deny")


def test_size_and_rate_are_limited(home, url):
    with client_of(home, "flooder") as client:
        assert client.post(f"{url}/v1/keys", content=bytes(20_000)).status_code == 413
    with client_of(home, "flooder") as client:
        assert any(client.post(f"{url}/v1/emergency", content=b"").status_code == 429 for _ in range(200))


def test_a_folder_that_stands_alone_syncs_by_command(partseal, home, url):
    folder = moved_out(home, "roamer")
    with AuthorityAdmin(home) as admin:
        admin.rotate()
    part = sealed(keyring(home, "intake"), "id:roamer")
    assert not opens(folder.keyring(), part)
    assert "--authority" in partseal("authority", "sync", "--home", folder.path).err
    assert partseal("authority", "sync", "--home", folder.path, "--authority", url).code == 0
    assert opens(folder.keyring(), part) and recorded(home, "key-issue")[-1]["recipient"] == "roamer"


def test_a_trusted_issuers_attributes_last_until_they_must_be_shown_again(partseal, home, url, monkeypatch):
    folder, part = moved_out(home, "locum"), sealed(keyring(home, "intake"), "role:billing AND org:mercy")
    sync = ("authority", "sync", "--home", folder.path, "--authority", url)
    vouch(folder, ECKey.generate_key("P-256"))
    assert "token.invalid" in partseal(*sync).err and not opens(folder.keyring(), part)
    vouch(folder)
    assert partseal(*sync).code == 0 and opens(folder.keyring(), part)
    assert recorded(home, "key-issue")[-1]["detail"]["from_issuer"] == "role:billing"

    later = shutil.copytree(home, home.parent / "later", ignore=shutil.ignore_patterns("*.db*", "log-*", ".*"))
    then = time.time() + 86400
    monkeypatch.setattr(time, "time", lambda: then)
    with AuthorityAdmin(later) as admin:
        admin.keep_fresh()
    sender = keyring(later, "intake")
    assert not opens(folder.keyring().with_roster(sender.roster), sealed(sender))


def test_no_issuer_gets_a_transformer_a_key(partseal, home, url):
    folder = moved_out(home, "thumbnailer")
    vouch(folder, roles=["intake"])
    assert partseal("authority", "sync", "--home", folder.path, "--authority", url).code == 0
    assert not opens(folder.keyring(), sealed(keyring(home, "intake"), "role:intake"))


def test_nothing_is_sent_to_another_principal_that_poses_as_the_authority(home):
    thief, port = Folder.find(home, "thief"), free_port()
    command = [sys.executable, "-m", "uvicorn", "--factory", "starlette.applications:Starlette", "--port", port]
    with (
        serving([*command, "--ssl-certfile", thief.cert, "--ssl-keyfile", thief.key], port),
        pytest.raises(Denied, match=r"authority\.impostor"),
    ):
        AuthorityClient(Folder.find(home, "billing"), f"https://127.0.0.1:{port}").renew(b"request")


@pytest.mark.parametrize("address", ["http://127.0.0.1:1", "127.0.0.1:1", "https://:1", "https://127.0.0.1:x"])
def test_a_bad_address_is_named(home, address):
    with pytest.raises(InputError, match="https://HOST:PORT"):
        AuthorityClient(Folder.find(home, "billing"), address)


async def test_a_stock_oauth_client_gets_a_token_that_only_its_certificate_can_use(home, url, tmp_path):
    billing = Folder.find(home, "billing")
    metadata = call(home, None, "GET", f"{url}/.well-known/oauth-authorization-server").json()
    context = ssl.create_default_context(cafile=billing.ca)
    context.load_cert_chain(billing.cert, billing.key)
    with OAuth2Client(
        "billing", token_endpoint_auth_method="none", verify=context, trust_env=False, timeout=60
    ) as client:
        token = client.fetch_token(metadata["token_endpoint"], **GRANT)["access_token"]
    published = call(home, None, "GET", metadata["jwks_uri"]).json()
    assert not any("d" in key for key in published["keys"])
    decoded = jwt.decode(token, KeySet.import_key_set(published), ["ES256"])
    assert decoded.header["typ"] == "at+jwt" and decoded.claims["exp"] - decoded.claims["iat"] == 300
    assert token not in json.dumps(recorded(home, "token-issue")) and recorded(home, "token-issue")
    with AuthorityAdmin(home) as admin:
        admin.rotate()  # a token outlives one rotation
    headers = {"authorization": f"Bearer {token}"}
    assert await node_says(home, url, tmp_path, headers, der(billing)) == "billing"
    with pytest.raises(Unauthenticated, match=r"token\.not-yours"):
        await node_says(home, url, tmp_path, headers, der(Folder.find(home, "thief")))


def test_no_token_buys_another(home, url):
    thief = Folder.find(home, "thief")
    vouch(thief, sub="physician")
    headers = {"Authorization": f"Bearer {thief.token_file.read_text().strip()}"}
    thief.token_file.unlink()
    token = call(home, "thief", "POST", f"{url}/v1/token", data=GRANT, headers=headers).json()["access_token"]
    keys = KeySet.import_key_set(call(home, None, "GET", f"{url}/v1/jwks.json").json())
    assert jwt.decode(token, keys, ["ES256"]).claims["sub"] == "thief"


def test_a_strangers_good_certificate_gets_nothing(home, url, tmp_path):
    key, context = certificates.new_key(), ssl.create_default_context(cafile=home / "ca.pem")
    with AuthorityAdmin(home) as admin:
        certificate = admin.authority().ca.issue("stranger", key.public_key(), now=time.time(), life=3600)
    (tmp_path / "both.pem").write_bytes(certificates.certificate_pem(certificate) + certificates.key_pem(key))
    context.load_cert_chain(tmp_path / "both.pem")
    with httpx.Client(verify=context, trust_env=False, timeout=60) as client:
        assert client.get(f"{url}/v1/roster").json()["rule"] == "principal.unknown"
        assert client.post(f"{url}/v1/token", data=GRANT).status_code == 401


async def test_a_dpop_proof_binds_the_token_to_its_key_and_works_once(home, url, tmp_path):
    key = ECKey.generate_key("P-256")
    asking = {"data": GRANT, "headers": {"DPoP": proof(key, f"{url}/v1/token")}}
    reply = call(home, "billing", "POST", f"{url}/v1/token", **asking)
    token = reply.json()["access_token"]
    assert reply.json()["token_type"] == "DPoP" and reply.headers["cache-control"] == "no-store"
    headers = {"authorization": f"DPoP {token}", "dpop": proof(key, "https://node.test/", ath=digest(token.encode()))}
    assert await node_says(home, url, tmp_path, headers, None) == "billing"
    assert call(home, "billing", "POST", f"{url}/v1/token", **asking).json()["error"] == "invalid_dpop_proof"


@pytest.mark.parametrize(
    "fault",
    [
        *({"htm": "GET"}, {"htu": "https://node.test/"}, {"htu": 1}, {"iat": 1}, {"iat": 10**400}, {"iat": "now"}),
        *({"jti": None}, {"typ": "jwt"}, {"signer": ISSUER_KEY}),
    ],
    ids=lambda fault: next(iter(fault)),
)
def test_a_faulty_dpop_proof_gets_no_token(home, url, fault):
    headers = {"DPoP": proof(ECKey.generate_key("P-256"), f"{url}/v1/token", **fault)}
    reply = call(home, "billing", "POST", f"{url}/v1/token", data=GRANT, headers=headers)
    assert (reply.status_code, reply.json()["error"]) == (400, "invalid_dpop_proof")


@pytest.mark.parametrize(
    ("form", "error"),
    [
        (b"grant_type=client_credentials&resource=https://records.test&client_id=Billing", None),
        (b"grant_type=client_credentials&client_id=physician", "invalid_client"),
        (b"grant_type=client_credentials&resource=https://other.test", "invalid_target"),
        (b"grant_type=client_credentials&scope=admin", "invalid_scope"),
        (b"grant_type=client_credentials&grant_type=password", "invalid_request"),
        (b"grant_type=%22%0A", "unsupported_grant_type"),
        (b"\xff", "invalid_request"),
        (b"", "invalid_request"),
    ],
)
def test_token_requests_get_oauths_own_errors(home, url, form, error):
    reply = call(home, "billing", "POST", f"{url}/v1/token", content=form)
    assert (reply.status_code, reply.json().get("error")) == (400 if error else 200, error)


def test_a_broken_policy_stops_start_up(partseal, tmp_path):
    home = make_home(tmp_path)
    (home / "policy.yaml").write_text("version: 1\nprinciples: {}")
    ran = partseal("authority", "serve", "--home", home, "--listen", f"127.0.0.1:{free_port()}")
    assert ran.code == 2 and "policy.yaml:2:1" in ran.err
