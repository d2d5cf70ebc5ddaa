"""What holds for every command: its help, its exit codes, and a clear error in the place of a traceback."""

import os
import subprocess
import sys

import pytest
import typer

from partseal.cli import app
from tests.support.manual import every_command
from tests.support.programs import ROOT

POLICY = ROOT / "partseal" / "policy" / "starters" / "health-care.yaml"
COMMANDS = dict(every_command(typer.main.get_command(app)))

# These serve until they are stopped, or print a format of their own.
NO_REPORT = {
    "gateway",
    "run",
    "transformer",
    "authority serve",
    "authority request",
    "audit export",
    "audit stream",
    "join",
}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_explains_itself_and_reports_in_json(partseal, name):
    ran = partseal(*name.split(), "--help")
    assert ran.code == 0 and COMMANDS[name].help
    assert ("--json" in ran.out) == (name not in NO_REPORT)
    assert ("--home" in ran.out) <= ("PARTSEAL_HOME" in ran.out)
    assert [each.name for each in COMMANDS[name].params if not each.help] == []


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["init", ""], "an argument"),
        (["audit", "verify", "--home", ""], "--home"),
        (["policy", "compile", POLICY, "--out="], "--out"),
    ],
)
def test_an_empty_argument_never_means_the_current_folder(partseal, tmp_path, monkeypatch, arguments, named):
    monkeypatch.chdir(tmp_path)
    assert partseal(*arguments) == (2, "", f"{named} is empty; is a shell variable not set?\n")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("command", [["new", "finance", "--out"], ["keygen"]])
def test_an_output_is_neither_a_folder_nor_under_a_file(partseal, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "note").touch()
    assert partseal("policy", *command, ".") == (2, "", ".: this is a folder; name a file\n")
    assert partseal("policy", *command, "note/a/b") == (2, "", "note: this is a file, where a folder is needed\n")


@pytest.mark.parametrize(
    "arguments", [["policy", "check", POLICY], ["probe", "--list"], ["init", "home"]], ids=["typer", "rich", "print"]
)
def test_a_closed_pipe_is_silent_and_no_negative_answer(tmp_path, arguments):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as closed:
        command = [sys.executable, "-m", "partseal", *arguments]
        ran = subprocess.run(command, cwd=tmp_path, stdout=closed, stderr=subprocess.PIPE, timeout=120)
    assert (ran.returncode, ran.stderr) == (141, b"")


@pytest.mark.parametrize(
    ("absent", "arguments", "extra"),
    [
        ("partseal.demo.hospital", ["demo"], "demo"),
        ("partseal.transformers.agent", ["transformer", "resize", "--listen", "127.0.0.1:0"], "transformer"),
        (
            "opa_client.opa_async",
            ["policy", "test", POLICY, POLICY.with_suffix(".cases.yaml"), "--opa", "http://127.0.0.1:1"],
            "opa",
        ),
    ],
)
def test_a_missing_extra_is_named(partseal, monkeypatch, absent, arguments, extra):
    monkeypatch.setitem(sys.modules, absent, None)
    ran = partseal(*arguments)
    assert ran.code == 2 and ran.err.endswith(f"needs the `{extra}` extra: in a clone, run pip install '.[{extra}]'\n")


def test_ctrl_c_while_the_program_loads_gives_no_traceback(tmp_path):
    (tmp_path / "typer.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)")
    handled = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    code = f"{handled}; import runpy; runpy.run_module('partseal', run_name='__main__')"
    ran = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (130, "")


@pytest.mark.parametrize("arguments", [["demo"], ["transformer", "resize", "--listen", "127.0.0.1:0"]], ids=str)
def test_an_older_sdk_is_named(partseal, monkeypatch, arguments):
    monkeypatch.setattr("partseal.cli.sdk.version", lambda _: "0.3.26")
    ran = partseal(*arguments)
    assert ran.code == 2 and "needs a2a-sdk 1.x, and this environment has 0.3.26" in ran.err
