"""`partseal run` in an empty folder."""

import asyncio
import base64
import io
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from PIL import Image

from partseal.adapters.launch.environment import agent_environment
from partseal.adapters.launch.home import HOME, find_settings, own_home, prepare
from partseal.adapters.launch.providers import PROVIDERS, find_providers
from partseal.keys.home import Folder
from partseal.model.errors import InputError
from partseal.model.part import Part
from partseal.policy.language import load_policy
from tests.support.network import Network
from tests.support.openai_mock import OpenAIMock, Turn
from tests.support.programs import ROOT

KEY, EMAIL, SSN = "sk-the-real-key-0123456789", "ada.canary@example.org", "536-90-4399"
SECRET, OWNER = "AKIAIOSFODNN7EXAMPLE", "Owner Of The Camera"
NOWHERE = "http://127.0.0.1:1"
CHAT = """
import json, os, sys, httpx
def chat(*content, **more):
    body = {"model": "m", "messages": [{"role": "user", "content": content[0]}, *content[1:]], **more}
    headers = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    return httpx.post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json=body, headers=headers, timeout=120)
"""


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    for provider in PROVIDERS.values():
        for variable in (*provider.url_variables, *provider.key_variables, *provider.bearer_variables):
            monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
async def mock(tmp_path, monkeypatch):
    network, mock = Network(tmp_path), OpenAIMock(KEY)
    monkeypatch.setenv("OPENAI_BASE_URL", await network.serve("gpt", mock) + "/v1")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    yield mock
    await network.close()


@pytest.fixture
def made(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", NOWHERE)
    return prepare(HOME, None)[0]


async def run(script, **variables):
    command = [sys.executable, "-m", "partseal", "run", "--", sys.executable, "-c", CHAT + script]
    options = {"capture_output": True, "text": True, "stdin": subprocess.DEVNULL, "env": os.environ | variables}
    return await asyncio.to_thread(subprocess.run, command, timeout=300, **options)


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


async def test_an_ordinary_agent_works_while_secrets_and_identifiers_stay_behind(mock):
    exif, photo = Image.Exif(), io.BytesIO()
    exif[315] = OWNER
    Image.new("RGB", (8, 8)).save(photo, "JPEG", exif=exif)
    picture = {
        "type": "image_url",
        "image_url": {"url": f"data:image/jpeg;base64,{base64.b64encode(photo.getvalue()).decode()}"},
    }

    def model(request):
        first = request.body["messages"][0]["content"]
        word = first.split()[1] if isinstance(first, str) else "seen"
        return (
            Turn(
                (),
                (
                    (
                        "send",
                        ('{"to": "' + word[:8], word[8:] + '"}'),
                    ),
                ),
            )
            if "tools" in request.body
            else Turn((word,))
        )

    mock.script = model
    ran = await run(f"""
text, tools = "Mail {EMAIL} about {SSN} and {SECRET}", [{{"type": "function", "function": {{"name": "send"}}}}]
asked = chat(text, tools=tools).json()["choices"][0]["message"]
call = asked["tool_calls"][0]
result = {{"role": "tool", "tool_call_id": call["id"], "content": "sent to {EMAIL}"}}
streamed = chat(text, {{"role": "assistant", "tool_calls": [call]}}, result, stream=True).text
events = [json.loads(line[6:]) for line in streamed.splitlines() if line.startswith("data: {{")]
print(json.loads(call["function"]["arguments"])["to"], chat([{picture}]).status_code)
print("".join(choice["delta"].get("content") or "" for event in events for choice in event["choices"]))
sound = {{"format": "wav", "data": "UklGRiQAAABXQVZFZm10IA=="}}
print(chat([{{"type": "input_audio", "input_audio": sound}}]).status_code)
print(httpx.post(os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages", headers={{"x-api-key": "its own"}}).status_code)
print(dict(os.environ), file=sys.stderr); sys.exit(7)
""")
    assert (ran.returncode, ran.stdout) == (7, f"{EMAIL} 200\n{EMAIL}\n403\n401\n"), ran.stderr
    sent = b"".join(each.raw for each in mock.requests).decode() + ran.stderr
    assert len(mock.requests) == 3 and [each for each in (EMAIL, SSN, SECRET, KEY) if each in sent] == []
    url = mock.body["messages"][0]["content"][0]["image_url"]["url"]
    assert OWNER.encode() not in base64.b64decode(url.partition(",")[2])
    for said in (
        "partseal: guarding calls to openai (127.0.0.1:",
        "puts stand-ins for credit-card, email",
        "log: .partseal/principals/agent/audit.db",
        "partseal: refused a call to openai: part.undeclared",
        "no declaration matches audio/wav\n  to allow it: add its type",
        "token.missing",
    ):
        assert said in ran.stderr
    assert ran.stderr.count("a filter changed a call to openai") == 1
    assert [each for each in Path().rglob("*") if each.is_file() and KEY.encode() in each.read_bytes()] == []
    subprocess.run(["git", "init", "-q"], check=True)
    assert subprocess.check_output(["git", "status", "--porcelain"]) == b""


async def test_two_first_runs_share_one_home_and_a_later_one_takes_edits_and_a_new_key(mock):
    script = 'print(chat("on project nightingale, 536-90-4399").status_code)'
    both = await asyncio.gather(run(script), run(script))
    assert [each.stdout for each in both] == ["200\n"] * 2 and os.listdir() == [".partseal"]
    assert sum("(new;" in each.stderr for each in both) == 1
    edit(HOME / "policy.yaml", "# words:", "words:")
    mock.key = "sk-another-key-0123456789"
    assert (await run(script, OPENAI_API_KEY=mock.key)).stdout == "200\n"
    assert "nightingale" not in str(mock.body)
    edit(HOME / "policy.yaml", "[us-ssn, ", "[")
    ran = await run(script, OPENAI_API_KEY=mock.key)
    assert "NOT IN FORCE" in ran.stderr and "policy apply --home .partseal --yes" in ran.stderr
    assert ran.stdout == "200\n" and SSN not in str(mock.body)


@pytest.mark.parametrize(
    ("variables", "program", "said"),
    [
        ({"OPENAI_API_KEY": " "}, "true", "no model provider was found: export OPENAI_API_KEY"),
        ({"OPENAI_BASE_URL": NOWHERE}, "./absent", "./absent: this program was not found"),
        ({"ANTHROPIC_BASE_URL": "localhost:1"}, "true", "ANTHROPIC_BASE_URL: expected a URL"),
        ({"GEMINI_API_BASE": "http://model.invalid"}, "true", "GEMINI_API_BASE: plain HTTP would show"),
    ],
)
def test_a_run_that_cannot_start_says_why_and_leaves_nothing(partseal, monkeypatch, variables, program, said):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    ran = partseal("run", "--", program)
    assert ran.code == 2 and ran.err.startswith(said) and os.listdir() == []


def test_providers_are_found_as_their_sdks_find_them():
    variables = {"OPENAI_API_KEY": "a", "ANTHROPIC_AUTH_TOKEN": "b", "GEMINI_API_KEY": "c", "GOOGLE_API_KEY": "d"}
    found = find_providers(variables | {"OPENAI_BASE_URL": "", "GEMINI_API_BASE": f"{NOWHERE}/v1beta/ "})
    assert {name: (each.url, each.key_env, each.key_header) for name, each in found.items()} == {
        "openai": ("https://api.openai.com/v1", "OPENAI_API_KEY", None),
        "anthropic": ("https://api.anthropic.com", "ANTHROPIC_AUTH_TOKEN", "authorization"),
        "gemini": (NOWHERE, "GOOGLE_API_KEY", None),
    }


def test_an_added_provider_is_taken_and_the_users_own_service_wins(made, monkeypatch):
    monkeypatch.setenv("GEMINI_BASE_URL", NOWHERE)
    monkeypatch.setenv("GEMINI_API_KEY", KEY)
    monkeypatch.setenv("MINE", "short")
    with (HOME / "settings.yaml").open("a") as file:
        file.write(f"services: {{local: {{dialect: openai, url: '{NOWHERE}/mine', key-env: MINE}}}}\n")
    settings, is_new = prepare(HOME, None)
    assert not is_new and [*settings.services] == ["local", "gemini"]
    environment = agent_environment(settings.model_copy(update={"outbound_listen": "h:1"}), "T", os.environ)
    assert [environment.get(name) for name in ("GEMINI_API_KEY", "GOOGLE_API_KEY", "MINE")] == ["T", None, None]
    monkeypatch.delenv("GEMINI_BASE_URL")
    assert find_settings(None, None, None) == settings
    monkeypatch.delenv("MINE")
    with pytest.raises(InputError, match='key-env of "local" is not set'):
        agent_environment(settings, "T", os.environ)


def test_a_home_that_lay_unused_gets_a_new_certificate_and_its_ignore_file_back(made, monkeypatch):
    folder = Folder.find(HOME, "agent")
    later = folder.certificate().not_valid_after_utc.timestamp() + 60
    (HOME / ".gitignore").unlink()
    monkeypatch.setattr(time, "time", lambda: later)
    prepare(HOME, None)
    assert folder.certificate().not_valid_after_utc.timestamp() > later and (HOME / ".gitignore").exists()


def test_options_that_name_another_set_up_make_none(partseal):
    assert own_home(None, Path("fresh"), None) == Path("fresh")
    assert own_home(Path("agent.yaml"), None, None) is own_home(None, None, "radiologist") is None
    Path("theirs/principals").mkdir(parents=True)
    assert own_home(None, Path("theirs"), None) is None
    assert partseal("session", "list").err.startswith("`partseal run` has made no set-up in .partseal")


def test_the_starter_passes_its_checks_and_its_cases(partseal):
    assert partseal("policy", "new", "agent").code == partseal("policy", "check", "policy.yaml", "--strict").code == 0
    assert partseal("policy", "test", "policy.yaml", "policy.cases.yaml", "--strict").code == 0


def test_the_starter_knows_a_secret_by_its_field(made):
    arguments = {"db_password": "a1b2c3d4e5", "apiKey": "f6a7b8c9d0", "order": "a1b2c3d4e5"}
    filtered = load_policy(HOME / "policy.yaml").content.filter(Part("data", arguments), ("secrets",))
    assert filtered.part.content == arguments | dict.fromkeys(("db_password", "apiKey"), "[REDACTED]")
