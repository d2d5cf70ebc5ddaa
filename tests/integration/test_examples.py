"""The files in examples/, run as their guide says, each in a process of its own. Only their ports are changed."""

import re
import shutil
import subprocess
import sys
from contextlib import ExitStack

import httpx
import pytest

from partseal.settings.config import load_config
from tests.support.programs import ROOT, free_port, serving
from tests.support.proxies import EXAMPLES, copy_example, envoy_command, nginx_command

ANSWER = "intake wrote: SSN [REDACTED], chest CT\n"
GUIDE = (ROOT / "docs" / "gateways.md").read_text()


class Site:
    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack
        self.ports = {usual: free_port() for usual in (8443, 8444, 9000)}
        self.url = f"https://127.0.0.1:{self.ports[8443]}"
        for example in EXAMPLES.iterdir():
            if example.is_file():
                copy_example(example.name, folder, self.ports)

    def start(self, usual_port, *command):
        return self.stack.enter_context(serving(command, self.ports[usual_port], cwd=self.folder))

    def gateway(self, usual_port, *arguments):
        return self.start(usual_port, sys.executable, "-m", "partseal", "gateway", "--home", "home", *arguments)

    def run(self, *arguments):
        ran = subprocess.run([sys.executable, *arguments], cwd=self.folder, capture_output=True, text=True, timeout=120)
        assert (ran.returncode, ran.stderr) == (0, "")
        return ran.stdout


@pytest.fixture
def site(hospital_home, tmp_path):
    shutil.copytree(hospital_home, tmp_path / "home")
    with ExitStack() as stack:
        yield Site(tmp_path, stack)


def test_the_middleware_and_the_sealing_client(site):
    server = site.start(8443, sys.executable, "middleware.py")
    assert site.run("client.py") == "receipt from radiologist ('readable',)\n" + ANSWER
    server.terminate()
    assert server.wait(60) == 0


def test_the_gateway_and_the_plain_client(site):
    site.start(9000, sys.executable, "agent.py")
    upstream, listen = f"http://127.0.0.1:{site.ports[9000]}", f"127.0.0.1:{site.ports[8443]}"
    site.gateway(8443, "--as", "radiologist", "--upstream", upstream, "--listen", listen)
    assert site.run("plain_client.py", site.url) == ANSWER


def test_nginx(site):
    site.start(9000, sys.executable, "agent.py")
    site.gateway(8444, "--config", "nginx.node.yaml")
    site.start(8443, *nginx_command(site.folder / "nginx.conf"))
    assert site.run("plain_client.py", site.url + "/radiology") == ANSWER


def test_envoy_with_two_workers_that_stop_cleanly(site):
    site.start(9000, sys.executable, "agent.py")
    admin = f"127.0.0.1:{free_port()}"
    node = site.gateway(8444, "--config", "envoy.node.yaml", "--workers", 2, "--admin-listen", admin)
    site.start(8443, *envoy_command(site.folder / "envoy.yaml"))
    assert site.run("plain_client.py", site.url) == ANSWER
    assert httpx.get(f"http://{admin}/readyz", trust_env=False, timeout=60).status_code == 200
    node.terminate()
    assert node.wait(60) == 0


def test_the_guides_settings_load_and_its_files_exist(tmp_path):
    blocks, named = re.findall(r"```yaml\n(.*?)```", GUIDE, re.DOTALL), re.findall(r"examples/([\w.-]*\w)", GUIDE)
    assert blocks and named and all((EXAMPLES / name).exists() for name in named)
    for block in blocks:
        (tmp_path / "node.yaml").write_text(block)
        assert load_config(tmp_path / "node.yaml", home="home").name
