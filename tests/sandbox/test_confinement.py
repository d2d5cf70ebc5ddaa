"""What a parser or a job can reach. Every target is a file, a socket or a process that the test has made."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from partseal import sandbox
from partseal.model.errors import InputError, Unavailable
from partseal.sandbox import confinement, readable
from partseal.transformers.jobs import JobLimits, Jobs
from partseal.transformers.operations import choose
from tests.sandbox import attempts
from tests.support.programs import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
NOBODY = 65534
HOMES = ("home", "library/home", "library/package/home", "library/package/data/home")


@pytest.fixture
def targets(monkeypatch):
    """Homes in the working folder, in a folder on the path, and in a package. Anyone may read them."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o777)
        files = [folder / home / "principals/intake/secrets.cbor" for home in HOMES]
        files += [folder / "openai.txt", folder / "library/package/openai.key"]
        for path in (
            *files,
            *(folder / home / "roster.cbor" for home in HOMES),
            folder / "library/package/__init__.py",
        ):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        found = {"folder": str(folder), "files": [*map(str, files)], "forks": False}
        for name, family, kind in (
            ("tcp", socket.AF_INET, socket.SOCK_STREAM),
            ("udp", socket.AF_INET, socket.SOCK_DGRAM),
            ("unix", socket.AF_UNIX, socket.SOCK_STREAM),
            ("unix datagrams", socket.AF_UNIX, socket.SOCK_DGRAM),
        ):
            listener = stack.enter_context(socket.socket(family, kind))
            listener.bind(("127.0.0.1", 0) if family == socket.AF_INET else str(folder / name))
            if kind == socket.SOCK_STREAM:
                listener.listen()
            found[name] = listener.getsockname()[1] if family == socket.AF_INET else listener.getsockname()
        other = stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
        monkeypatch.chdir(folder)
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), str(folder / "library")]))
        for each in (folder, folder / "library"):
            monkeypatch.syspath_prepend(each)
        yield found | {"pid": other.pid}


def python(code, *arguments):
    command = [sys.executable, "-B", "-c", code, *arguments]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=120).stdout)


async def run(function, data, **limits):
    (operation,) = choose([function], ["*/*"], ["text/plain"])
    async with Jobs([operation], JobLimits(**limits)) as jobs:
        return (await jobs.run(operation, data.encode(), {}))[0]


def test_without_the_sandbox_the_attempts_work(targets):
    code = """if True:
        import json, sys
        from tests.sandbox import attempts
        targets = json.loads(sys.argv[1])
        attempts.start_a_thread_and_connect(targets["tcp"])
        print(json.dumps(attempts.worked(targets)))"""
    # The machine itself may forbid these two.
    assert len({*python(code, json.dumps(targets)), "io_uring", "ptrace"}) == len(targets["files"]) + 16


def test_a_parser_reaches_no_key_process_or_network(targets):
    # A plan of its own starts a new server, with the path as it is now.
    assert sandbox.call(attempts.worked, targets, prepare=["builtins:str", targets["folder"]]) == []


@pytest.mark.parametrize("forks", [False, True], ids=["this kernel", "a kernel that confines one thread"])
async def test_a_job_reaches_no_key_process_or_network(targets, forks):
    Path("mine.py").write_text(f"""if True:
        from partseal.sandbox import confinement
        from tests.sandbox.attempts import job, start_a_thread_and_connect
        start_a_thread_and_connect({targets["tcp"]})
        confinement._ALL_THREADS_SINCE += {1000 * forks}""")
    forks = forks or confinement.landlock.landlock_abi_version() < confinement._ALL_THREADS_SINCE
    assert await run("mine:job", json.dumps(targets | {"forks": forks})) == "[]"


def test_confinement_needs_no_root(targets):
    """Root gives up its id only after the imports, since this Python may lie where nobody else can read."""
    code = f"""if True:
        import json, os, sys, sysconfig, pyseccomp, encodings.idna
        from partseal.sandbox.confinement import Confinement
        from tests.sandbox import attempts
        targets = json.loads(sys.argv[1])
        sysconfig.get_paths()
        if not os.getuid():
            os.setgroups([]); os.setgid({NOBODY}); os.setuid({NOBODY})
        assert all(open(path).read() == "" for path in targets["files"])
        Confinement(unsafe=False, programs=True).enter(60, 1 << 30)
        print(json.dumps(attempts.worked(targets)))"""
    assert python(code, json.dumps(targets)) == []


async def test_a_job_still_has_threads_programs_imports_and_the_files_that_it_is_given(targets):
    Path("words").write_text("hello")
    assert await run("tests.sandbox.attempts:ordinary_job", "words", reads=(".",)) == "HELLO"
    in_homes = [f"read {path}" for path in targets["files"][: len(HOMES)]]
    worked = json.loads(await run("tests.sandbox.attempts:job", json.dumps(targets), reads=(".",)))
    assert worked and not {*worked} & {*in_homes}


def test_a_home_or_a_hidden_file_among_installed_packages_is_left_out(targets, monkeypatch):
    library = Path("library").absolute()
    monkeypatch.setattr(readable, "_installation", lambda: [str(library)])
    monkeypatch.setattr(readable, "_import_folders", list)
    shutil.rmtree(library / "package/data")
    allowed = readable.readable([], [str(library / "package/openai.key")])
    assert [path for path in allowed if path.is_relative_to(library)] == [library / "package/__init__.py"]


def test_a_hidden_file_is_hidden_from_a_server_that_already_runs(targets, monkeypatch):
    monkeypatch.setattr(sandbox.calls._state, "hidden", frozenset())
    secret = Path("library/package/secret").absolute()
    secret.touch()
    arguments, prepare = targets | {"files": [str(secret)]}, ["builtins:str", targets["folder"]]
    assert sandbox.call(attempts.worked, arguments, prepare=prepare) == [f"read {secret}"]
    sandbox.hide(secret)
    assert sandbox.call(attempts.worked, arguments, prepare=prepare) == []


async def test_without_landlock_nothing_runs_unless_the_operator_says_so(monkeypatch):
    monkeypatch.setattr(confinement, "missing", lambda: "Landlock is off")
    with pytest.raises(InputError, match=r"a transformer needs a sandbox, but Landlock is off\. .*UNSAFE_NO_SANDBOX"):
        await run("tests.support.transformer_functions:shout", "a")
    with pytest.raises(Unavailable, match="Landlock is off"):
        confinement.Confinement(unsafe=False)
    monkeypatch.setenv("PARTSEAL_UNSAFE_NO_SANDBOX", "true")
    monkeypatch.chdir(ROOT)
    assert await run("tests.support.transformer_functions:shout", "a") == "A"
