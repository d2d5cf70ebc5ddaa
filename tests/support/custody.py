"""Real custodians: a SoftHSM token, and a transit server on loopback."""

import os
import signal
import ssl
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from textwrap import dedent

import httpx
import psutil
import pytest

from tests.support.programs import free_port, missing, program, serving

PIN, TOKEN = "pin-73195-secret", "token-86420-secret"


class Custodian:
    def url(self, name=None):
        return self.template.format(name or f"key-{uuid.uuid4().hex[:8]}")

    @contextmanager
    def frozen(self):
        stopped = self.processes()
        assert stopped
        for each in stopped:
            each.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            for each in stopped:
                with suppress(psutil.NoSuchProcess):
                    each.send_signal(signal.SIGCONT)


class SoftHsm(Custodian):
    secret = PIN

    def __init__(self, folder):
        modules = [Path(each, "softhsm", "libsofthsm2.so") for each in ("/usr/lib", "/usr/lib64", "/usr/local/lib")]
        self.module = next(filter(Path.exists, modules), None) or missing("SoftHSM")
        self.config, self.tokens, self.credential = folder / "softhsm2.conf", folder / "tokens", folder / "pin"
        self.tokens.mkdir()
        self.config.write_text(f"directories.tokendir = {self.tokens}\nlog.level = ERROR\n")
        self.credential.write_text(f"{PIN}\n")
        command = [program("softhsm2-util"), "--init-token", "--free", "--label", "my token", "--pin", PIN]
        environment = os.environ | {"SOFTHSM2_CONF": str(self.config)}
        subprocess.run([*command, "--so-pin", "12345678"], env=environment, check=True, capture_output=True)
        self.template = f"pkcs11:token=my%20token;object={{}}?module-path={self.module}&pin-source={self.credential}"

    def run(self, code):
        """Run code with a `session` on the token, as its administrator would, and return what it prints."""
        login = f'session = lib("{self.module}").get_token(token_label="my token").open(rw=True, user_pin="{PIN}")'
        script = f"from pkcs11 import Attribute as A, KeyType, ObjectClass, lib\n{login}\n{dedent(code)}"
        return subprocess.check_output([sys.executable, "-c", script], text=True)

    def processes(self):
        """Return the children that this process has started for modules."""
        found = []
        for each in psutil.Process().children():
            with suppress(psutil.NoSuchProcess):
                found += [each] if "partseal.custody.pkcs11_session" in each.cmdline() else []
        return found

    @contextmanager
    def frozen(self):
        """A module that is started afresh hangs too, as it reads its settings from a pipe."""
        kept = self.config.rename(self.config.with_suffix(".kept"))
        os.mkfifo(self.config)
        try:
            with super().frozen():
                yield
        finally:
            kept.replace(self.config)


class Transit(Custodian):
    secret = TOKEN

    def __init__(self, folder, port, process):
        self.credential, self.ca, self._process = folder / "token", folder / "vault-ca.pem", process
        self.credential.write_text(f"{TOKEN}\n")
        self.address = f"127.0.0.1:{port}"
        self.template = f"transit://{self.address}/transit/{{}}?token-source={self.credential}&ca={self.ca}"

    def processes(self):
        return [psutil.Process(self._process.pid)]

    def ask(self, method, path, **body):
        options = {"verify": ssl.create_default_context(cafile=self.ca), "trust_env": False, "timeout": 60}
        url = f"https://{self.address}/v1/{path}"
        return httpx.request(method, url, json=body or None, headers={"x-vault-token": TOKEN}, **options)


@pytest.fixture(scope="module")
def softhsm(tmp_path_factory):
    if find_spec("pkcs11") is None:
        missing("the pkcs11 extra")
    token = SoftHsm(tmp_path_factory.mktemp("softhsm"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SOFTHSM2_CONF", str(token.config))
        yield token


@pytest.fixture(scope="module")
def transit(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("transit"), free_port()
    command = [program("vault"), "server", "-dev-tls", f"-dev-tls-cert-dir={folder}", "-dev-no-store-token"]
    command += [f"-dev-root-token-id={TOKEN}", f"-dev-listen-address=127.0.0.1:{port}"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with serving(command, port, env={"HOME": str(folder), "PATH": os.defpath}, **quiet) as process:
        server, deadline = Transit(folder, port, process), time.monotonic() + 90
        while not server.ask("POST", "sys/mounts/transit", type="transit").is_success:
            assert time.monotonic() < deadline
            time.sleep(0.1)
        yield server


@pytest.fixture(params=["softhsm", "transit"])
def custodian(request):
    return request.getfixturevalue(request.param)
