"""Read the manual's examples, and run a page's in order as somebody at a terminal would.

| block | is |
| --- | --- |
| `sh`, `python` | run |
| `console` | run, and must print what it shows. A first line of `...` stands for what is left out |
| any, after "Save this as `NAME`:" | saved under that name |
| `shell` | not run, since it needs another machine or program; its partseal commands must parse |
"""

import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tests.support.programs import ROOT, free_port, program

_BLOCK = re.compile(r"(?:Save this as `([^`]+)`:\n\n)?^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
_PORT = re.compile(r"(?:(?<=127\.0\.0\.1:)|(?<=port=))\d{4}\b")
_AWAIT = 'await_port() { until (: < "/dev/tcp/127.0.0.1/$1") 2> /dev/null; do kill -0 $!; sleep 0.1; done; }\n'


class Block(NamedTuple):
    saved_as: str
    language: str
    text: str


def blocks(page, *languages):
    found = [Block(*each) for each in _BLOCK.findall(page.read_text())]
    return [block for block in found if not languages or block.language in languages]


def commands(page):
    """Yield the arguments of each partseal command in the page's blocks."""
    for block in blocks(page, "sh", "shell", "console"):
        for rest in re.findall(r"(?:^|[$|] )partseal ([^|&>#\n]*)", block.text.replace("\\\n", ""), re.MULTILINE):
            yield shlex.split(rest)


def every_command(command, words=()):
    """Yield the name and the definition of each command under this one."""
    if not hasattr(command, "list_commands"):
        yield " ".join(words), command
        return
    for name in command.list_commands(None):
        yield from every_command(command.get_command(None, name), (*words, name))


def follow(page, folder):
    """Run the page in `folder`, with free ports for the usual ones, and return all that it printed."""
    ports, steps = {}, blocks(page)
    if any("curl " in block.text for block in steps):
        program("curl")

    def local(text):
        return _PORT.sub(lambda usual: ports.setdefault(usual[0], str(free_port())), text)

    (folder / "examples").mkdir()
    for example in (ROOT / "examples").glob("*.*"):
        (folder / "examples" / example.name).write_text(local(example.read_text()))
    said = _run(_AWAIT + local("".join(map(_script, steps))), folder)
    for block in blocks(page, "console"):
        for _, shown in _exchanges(block):
            assert _words(shown.removeprefix("...")) in _words(said), said
    return said


def _script(block):
    if block.saved_as:
        return f"cat > {block.saved_as} <<'END'\n{block.text}END\n"
    if block.language == "python":
        return f"python - <<'END'\n{block.text}END\n"
    if block.language == "console":
        # What it shows is compared, and that may be a negative answer.
        return "".join(f"{command} || test $? = 1\n" for command, _ in _exchanges(block))
    if block.language == "sh":
        return re.sub(r".* &\n", _awaited, block.text.replace("\\\n", ""))
    return ""


def _awaited(server):
    """Wait for a server that is started in the background. Without --listen it is the example agent."""
    address = re.search(r"--listen (\S+)", server[0])
    return f"{server[0]}address={address[1] if address else '127.0.0.1:9000'}; await_port ${{address#*:}}\n"


def _exchanges(block):
    return re.findall(r"^\$ ([^\n]*)\n(.*?)(?=^\$ |\Z)", block.text.replace("\\\n", ""), re.DOTALL | re.MULTILINE)


def _words(text):
    return " ".join(text.replace("─", "").split())


def _run(script, folder):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PARTSEAL_")}
    environment |= {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "COLUMNS": "160"}
    with (folder / "said").open("w") as out:
        shell = subprocess.Popen(
            ["bash", "-eo", "pipefail", "-c", f"trap 'echo \"failed: $BASH_COMMAND\"' ERR\n{script}"],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=out,
            process_group=0,
        )
        try:
            with suppress(subprocess.TimeoutExpired):
                shell.wait(800)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    said = (folder / "said").read_text(errors="replace")
    assert shell.wait() == 0, said
    return said
