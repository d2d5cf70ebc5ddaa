"""The SDKs' agents, each behind a gateway and called through its caller's edge."""

import os
import shutil

import httpx
import pytest

from partseal.keys.authority.founding import create_home
from partseal.keys.home import Folder
from tests.support.network import Network
from tests.support.outbound import start_edge, token_of
from tests.support.programs import ROOT, free_port, missing, serving

PYTHON = ROOT / ".venv-protocols" / "bin" / "python"
POLICY = """
version: 1
denied-parts: refuse
principals:
  agent: {org: mercy, role: clerk}
  peer: {org: mercy, role: clerk}
  clinic: {org: mercy, role: doctor}
  vendor: {org: vendor}
modalities:
  text:
    match: {media: [text/*, application/json]}
    filter: {action: redact, detectors: us-ssn}
  chart:
    match: {tool: "get_*", from: "id:vendor"}
    readers: role:doctor
  bill:
    match: {category: financial}
    readers: org:mercy
  scan:
    match: {media: application/dicom}
    cache: no-cache
    readers: org:mercy
"""


class Sdks:
    def __init__(self, ports):
        self.ports = ports

    def url(self, name):
        return f"http://127.0.0.1:{self.ports[name]}"

    async def __call__(self, function, **arguments):
        async with httpx.AsyncClient(timeout=120, trust_env=False) as http:
            return (await http.post(f"{self.url('control')}/{function}", json=arguments)).raise_for_status().json()


@pytest.fixture(scope="session")
def sdk_process():
    if not PYTHON.exists():
        missing("the SDKs of ANP, Agora and ACP: run `make protocols`")
    ports = {}
    for name in ("anp", "agora", "acp", "anp-guarded", "anp-named", "control"):
        while name not in ports:
            ports |= {} if (port := free_port()) in ports.values() else {name: port}
    command = [PYTHON, "-m", "tests.integration.protocols.sdk_clients", *ports.values()]
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    with serving(command, ports["agora"], cwd=ROOT, env=environment):
        yield Sdks(ports)


@pytest.fixture
async def sdks(sdk_process):
    await sdk_process("seen")
    return sdk_process


@pytest.fixture(scope="session")
def protocols_home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("protocols")
    (folder / "policy.yaml").write_text(POLICY)
    create_home(folder / "home", folder / "policy.yaml")
    return folder / "home"


@pytest.fixture
async def net(protocols_home, tmp_path):
    network = Network(shutil.copytree(protocols_home, tmp_path / "home"))
    yield network
    await network.close()


@pytest.fixture
def reach(net, sdks):
    """Return the URLs for an SDK's client: of the clinic, behind its gateway, and of a vendor, without one."""

    async def start(dialect, upstream=None, **settings):
        upstream = upstream or sdks.url(dialect)
        await net.gateway("clinic", upstream=upstream, upstream_dialect=dialect, **settings)
        clinic = {"url": net.url("clinic"), "ca": str(Folder.find(net.home, "clinic").ca), "dialect": dialect}
        edge = await start_edge(net, {"clinic": clinic, "vendor": {"url": upstream, "dialect": dialect}})
        return [f"{edge.base_url}/token/{token_of(net)}/to/{name}" for name in ("clinic", "vendor")]

    return start


@pytest.fixture
async def http():
    async with httpx.AsyncClient(timeout=120, trust_env=False) as client:
        yield client
