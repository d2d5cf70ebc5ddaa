"""What a user gets without any extra.

The environment is made of links to this one's base dependencies, unless BASE_VENV names one that pip has made.
"""

import os
import ssl
import subprocess
import sysconfig
import threading
import tomllib
import venv
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import distribution
from pathlib import Path

import httpx
import orjson
import pytest
from packaging.requirements import Requirement
from PIL import Image

from tests.support.media import encoded
from tests.support.network import raw
from tests.support.programs import ROOT, free_port, serving

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
STARTERS = sorted(path for path in (ROOT / "partseal/policy/starters").glob("*.yaml") if len(path.suffixes) == 1)
VARIABLES = {"PATH": os.defpath}
IMPORT_THE_BASE = """
import importlib, importlib.util, pkgutil
from partseal import *
assert not importlib.util.find_spec("fastapi")
for name in "cli core crypto identity keys model policy routing settings".split():
    package = importlib.import_module(f"partseal.{name}")
    for module in pkgutil.walk_packages(package.__path__, f"partseal.{name}."):
        importlib.import_module(module.name)
for name in "a2a.decoding anthropic.codec gemini.codec mcp.codec openai.codec".split():
    importlib.import_module(f"partseal.protocols.{name}")
import partseal.adapters.gateway, partseal.adapters.outbound, partseal.content.documents.formats, partseal.probe.suite
"""


def files_of(requirements, found):
    """Add what these requirements install, with their own requirements, to `found`."""
    for each in map(Requirement, requirements):
        if each.marker is None or each.marker.evaluate({"extra": ""}):
            installed = distribution(each.name)
            tops = {file.parts[0] for file in installed.files} - {"..", "__pycache__"}
            if not tops <= found.keys():
                found |= {top: installed.locate_file(top) for top in tops}
                files_of(installed.requires or (), found)
    return found


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    if given := os.environ.get("BASE_VENV"):
        return Path(given, "bin", "python")
    folder = tmp_path_factory.mktemp("base")
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for name, target in files_of(PROJECT["dependencies"], {}).items():
        (packages / name).symlink_to(target)
    (packages / "partseal.pth").write_text(str(ROOT))
    (metadata := packages / f"partseal-{PROJECT['version']}.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: partseal\nVersion: {PROJECT['version']}\n")
    return folder / "bin" / "python"


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    return tmp_path_factory.mktemp("place")


@pytest.fixture(scope="module")
def run(python, place):
    """Run partseal in a folder that has a home with the default policy."""

    def run(*arguments, code=0):
        command = [python, "-m", "partseal", *map(str, arguments)]
        ran = subprocess.run(command, cwd=place, env=VARIABLES, capture_output=True, text=True, timeout=240)
        assert ran.returncode == code, ran.stderr
        return ran

    run("init", "home")
    return run


def test_base_modules_import_nothing_from_extras(python, place):
    ran = subprocess.run([python, "-c", IMPORT_THE_BASE], cwd=place, env=VARIABLES, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr


@pytest.mark.parametrize("policy", STARTERS, ids=lambda path: path.stem)
def test_a_starter_policy_checks_passes_its_cases_and_compiles(run, tmp_path, policy):
    run("policy", "check", policy)
    if (cases := policy.with_suffix(".cases.yaml")).exists():
        run("policy", "test", policy, cases)
    run("policy", "compile", policy, "--out", tmp_path / "rego")
    assert [*tmp_path.rglob("*.rego")]


def test_a_file_is_sealed_and_opened(run, place):
    (place / "note.txt").write_text("The scaphoid is fractured.")
    run("seal", "note.txt", "--home", "home", "--as", "intake", "--readers", "org:mercy", "--out", "note.sealed")
    run("open", "note.sealed", "--home", "home", "--as", "physician", "--out", "opened.txt")
    assert (place / "opened.txt").read_text() == "The scaphoid is fractured."


def test_an_agent_runs_behind_its_edge(run, python, place):
    (place / "edge.yaml").write_text("services: {physician: {url: 'http://127.0.0.1:1/v1', dialect: openai}}")
    run(
        "run",
        "--config",
        "edge.yaml",
        "--home",
        "home",
        "--as",
        "intake",
        "--",
        python,
        "-c",
        "raise SystemExit(7)",
        code=7,
    )


class Agent(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.received = self.rfile.read(int(self.headers["content-length"]))
        message = {"messageId": "reply", "role": "ROLE_AGENT", "parts": [{"text": "Thank you."}]}
        body = orjson.dumps({"jsonrpc": "2.0", "id": 1, "result": {"message": message}})
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def test_a_gateway_filters_text_strips_a_picture_and_keeps_a_log(run, python, place):
    exif = Image.Exif()
    exif[0x010E] = "taken in the east ward"
    picture = raw(encoded(Image.new("RGB", (8, 8)), "JPEG", exif=exif), "image/jpeg")
    message = {"messageId": "note", "role": "ROLE_USER", "parts": [{"text": "My SSN is 536-90-4399."}, picture]}
    tls = ssl.create_default_context(cafile=place / "home/ca.pem")
    tls.load_cert_chain(place / "home/principals/intake/cert.pem", place / "home/principals/intake/key.pem")
    with ThreadingHTTPServer(("127.0.0.1", 0), Agent) as agent:
        threading.Thread(target=agent.serve_forever, daemon=True).start()
        port = free_port()
        command = [python, "-m", "partseal", "gateway", "--home", "home", "--as", "physician"]
        command += ["--listen", f"127.0.0.1:{port}", "--upstream", f"http://127.0.0.1:{agent.server_port}"]
        with serving(command, port, cwd=place, env=VARIABLES):
            call = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}}
            with httpx.Client(verify=tls, timeout=240, trust_env=False) as http:
                reply = http.post(f"https://127.0.0.1:{port}/", json=call, headers={"a2a-version": "1.0"})
        agent.shutdown()
    assert "Thank you." in reply.text
    note, stripped = orjson.loads(agent.received)["params"]["message"]["parts"]
    assert note["text"] == "My SSN is [REDACTED]." and len(stripped["raw"]) < len(picture["raw"])
    run("audit", "verify", "--home", "home")
    assert "physician" in run("audit", "query", "--home", "home", "--since", "3 hours ago", "--json").stdout


@pytest.mark.parametrize(
    ("command", "extra"),
    [
        ("authority serve --home home", "authority"),
        ("audit serve --home home", "review"),
        ("audit witness --home home --state witness", "review"),
        ("audit query --home home --since monday", "review"),
        ("probe https://127.0.0.1:{port} --html report.html", "review"),
        ("gateway --home home --as intake --listen 127.0.0.1:{port} --config node.yaml", "routing"),
        ("policy check own.yaml", "custom-rego"),
        ("transformer resize --listen 127.0.0.1:{port}", "transformer"),
        ("transformer keyframes --listen 127.0.0.1:{port}", "video"),
        ("demo", "demo"),
    ],
)
def test_what_needs_an_extra_stops_at_once_and_names_it(run, place, command, extra):
    (place / "network.yaml").write_text("links: [{between: [intake, physician]}]")
    (place / "node.yaml").write_text("network: network.yaml\nupstream: http://127.0.0.1:1")
    (place / "own.yaml").write_text("principals: {intake: {org: mercy}}\nmodalities: {}\nrego: [own.rego]")
    (place / "own.rego").write_text('package partseal.teams.own\n\ndeny contains "always" if true\n')
    (line,) = run(*command.format(port=free_port()).split(), code=2).stderr.splitlines()
    assert line.endswith(f"needs the `{extra}` extra: in a clone, run pip install '.[{extra}]'")
