import json
import shutil
import ssl
import subprocess
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import uvicorn
from joserfc.jwk import RSAKey
from starlette.requests import Request
from starlette.responses import PlainTextResponse

from partseal.adapters.review.sign_in import ProviderSignIn
from partseal.audit.review.gate import Gate
from partseal.audit.sources import reviewers_log
from partseal.cli.audit_options import Where
from partseal.keys.authority.founding import create_home
from partseal.settings.sign_in import load_sign_in
from tests.support.audit import wait_until
from tests.support.npm import node_with
from tests.support.programs import free_port, program, serving

PROVIDER = Path(__file__).parent / "provider"
SECRET = "a secret: with+signs/that%need&escaping"
POLICY = """\
reviewers: role:privacy
modalities: {text: {match: {media: text/*}, confidentiality: low}}
principals:
  intake: {role: privacy}
"""
PEOPLE = {
    "officer": {"email": "Officer@mercy.example", "email_verified": True, "groups": ["privacy", "Ward 3"]},
    "deputy": {"email": "deputy@mercy.example", "groups": "privacy"},
    "clerk": {"email": "clerk@mercy.example", "email_verified": True, "groups": ["billing"]},
    "unverified": {"email": "officer@mercy.example", "email_verified": False, "groups": ["privacy"]},
    "intake": {},
}


@pytest.fixture(scope="session")
def provider(tmp_path_factory):
    """The npm package oidc-provider, with a certificate that serves the page too. To a browser they are two sites."""
    folder, port, key = tmp_path_factory.mktemp("provider"), free_port(), RSAKey.generate_key(auto_kid=True)
    words = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout key.pem -out cert.pem"
    names = ["-addext", "subjectAltName=DNS:localhost,IP:127.0.0.1"]
    subprocess.run([program("openssl"), *words.split(), *names], cwd=folder, check=True, capture_output=True)
    (folder / "client.secret").write_text(f"{SECRET}\n")
    (folder / "policy.yaml").write_text(POLICY)
    create_home(folder / "home", folder / "policy.yaml")
    page_port = free_port()
    client = {"redirect_uris": [f"https://127.0.0.1:{page_port}/sign-in"]}
    clients = [
        client | {"client_id": "review", "client_secret": SECRET},
        client | {"client_id": "public", "token_endpoint_auth_method": "none"},
    ]
    settings = {"port": port, "cert": "cert.pem", "key": "key.pem", "clients": clients, "people": PEOPLE}
    (folder / "provider.json").write_text(json.dumps(settings | {"jwks": {"keys": [key.as_dict(private=True)]}}))
    with serving([node_with(PROVIDER), PROVIDER / "serve.mjs", "provider.json"], port, cwd=folder):
        yield SimpleNamespace(folder=folder, url=f"https://localhost:{port}", key=key, page_port=page_port)


async def whoami(scope, receive, send):
    await PlainTextResponse(Request(scope).state.reviewer)(scope, receive, send)


class Site:
    """A home and its sign-in file. `start` serves a gate, round an app that says who is signed in."""

    def __init__(self, provider, folder, stack):
        self.provider, self._stack = provider, stack
        self.folder = shutil.copytree(provider.folder, folder / "site")
        self.home, self.url = self.folder / "home", f"https://127.0.0.1:{provider.page_port}"

    def file(self, **changes):
        settings = {
            "public_url": self.url,
            "cert": "cert.pem",
            "key": "key.pem",
            "ca": "cert.pem",
            "issuer": self.provider.url,
            "client_id": "review",
            "client_secret_file": "client.secret",
            "scopes": "[email, groups]",
            "name_claim": "email",
            "attributes": "{role: groups}",
        }
        lines = (f"{name.replace('_', '-')}: {value}\n" for name, value in (settings | changes).items() if value)
        (path := self.folder / "sign-in.yaml").write_text("".join(lines))
        return path

    def start(self, **changes):
        way = ProviderSignIn(load_sign_in(self.file(**changes)), self.home)
        log = self._stack.enter_context(reviewers_log(Where(self.home).sources()))
        self._stack.enter_context(_served(Gate(whoami, way, log), self.provider.page_port, way.tls))

    def client(self):
        tls = ssl.create_default_context(cafile=self.folder / "cert.pem")
        client = httpx.Client(base_url=self.url, verify=tls, trust_env=False, timeout=60, follow_redirects=True)
        return self._stack.enter_context(client)

    def callback(self, client, account, **changes):
        """Sign in at the provider, and return where it sends the browser. `changes` alter the request to it."""
        asked = httpx.URL(client.get("/sign-in?onward=/permits", follow_redirects=False).headers["location"])
        form = client.get(asked.copy_merge_params(changes))
        reply = client.post(form.url, data={"account": account}, follow_redirects=False)
        return client.send(reply.next_request, follow_redirects=False).next_request.url

    def sign_in(self, account, **changes):
        client = self.client()
        return client, client.get(self.callback(client, account, **changes))

    def edit_policy(self, old, new):
        file = self.home / "policy.yaml"
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))


@contextmanager
def _served(app, port, tls):
    options = {"lifespan": "off", "log_config": None, "access_log": False, "timeout_graceful_shutdown": 1}
    server = uvicorn.Server(uvicorn.Config(app, port=port, ssl_context_factory=lambda *_: tls, **options))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        wait_until(lambda: server.started)
        yield
    finally:
        server.should_exit = True
        thread.join()


@pytest.fixture
def site(provider, tmp_path):
    with ExitStack() as stack:
        yield Site(provider, tmp_path, stack)
