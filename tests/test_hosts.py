"""docs/hosts.md, with each host in a network namespace of its own.

All of it runs inside new user, network, mount and process namespaces. So it has no way out to any real network, and the
kernel removes its processes and interfaces when it ends, however it ends.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.manual import blocks
from tests.support.programs import ROOT, missing, program

PAGE = ROOT / "docs" / "hosts.md"
HOSTS = dict(re.findall(r"^\| `([\w-]+)` \| (10\.[\d.]+) \|", PAGE.read_text(), re.MULTILINE))

# Each host has a folder, and keeps its variables from one block to the next. `scp` copies between the folders.
PRELUDE = r"""
scp() { cp "$1" "../${2%%:*}/${2#*:}"; }
await_port() { until (: < "/dev/tcp/${1%:*}/${1#*:}") 2> /dev/null; do kill -0 $!; sleep 0.2; done; }
await() { for _ in $(seq 100); do "$@" > /dev/null && return; sleep 1; done; "$@"; }
witnessed() {
  "$@" --json > verified.json &&
    python -c 'import json, sys; logs = json.load(open("verified.json"))["logs"]
sys.exit([(log["witnessed"] > 0, log["signed"], log["unsigned"]) for log in logs] != [(True, 0, 0)])'
}
export -f scp await_port await witnessed
on() {
  (cd "$1" && ip netns exec "$1" bash -eo pipefail -c \
    '. ./variables; trap "echo \"failed: \$BASH_COMMAND\"" ERR; eval "$0"; export -p > variables' "$(cat)")
}
mount -t tmpfs tmpfs /run
ip link add switch type bridge
ip link set switch up
plug() {
  ip netns add "$1"
  ip link add "port${2##*.}" type veth peer name eth0 netns "$1"
  ip link set "port${2##*.}" master switch up
  ip -n "$1" address add "$2/24" dev eth0
  ip -n "$1" link set eth0 up
  ip -n "$1" link set lo up
}
"""
AFTERWARDS = {
    "core-gateway": "partseal audit query --json > entries.json",
    "authority": "partseal authority status --json > status.json",
}


def isolated(*command):
    spaces = ["--user", "--map-root-user", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"]
    return [program("unshare"), *spaces, *command]


def on(host, commands):
    return f"on {host} <<'END'\n{commands}\nEND\n"


def awaited(server):
    """Wait for a server as a person would. Without --listen it is the example agent."""
    addresses = re.findall(r"-listen (\S+)", server[0]) or ["127.0.0.1:9000"]
    output = "".join(f"await test -s {file}\n" for file in re.findall(r"> (\S+)", server[0]))
    return server[0] + "".join(f"await_port {address}\n" for address in addresses) + output


def script():
    steps = [PRELUDE, *(f"plug {host} {address}\n" for host, address in HOSTS.items())]
    for block in blocks(PAGE):
        hosts, _, commands = block.text.removeprefix("# ").partition("\n")
        commands = re.sub(r".* &\n", awaited, commands.replace("\\\n", ""))
        pause = f"await witnessed {commands}" if "audit verify" in commands else ""
        steps += [on(host, pause + commands) for host in hosts.split(", ")]
    return "".join([*steps, *(on(*each) for each in AFTERWARDS.items())])


@pytest.mark.timeout(900)
def test_five_hosts_join_and_carry_a_sealed_message_under_a_witness(tmp_path):
    folders = [
        Path(sys.executable).parent,
        *(Path(program(name)).parent for name in ("ip", "curl")),
        *os.get_exec_path(),
    ]
    environment = {name: value for name, value in os.environ.items() if not re.match("(?i)PARTSEAL_|.*_PROXY", name)}
    environment |= {"PATH": os.pathsep.join(map(str, folders)), "COLUMNS": "160"}
    tried = subprocess.run(isolated(program("ip"), "link", "add", "type", "veth"), capture_output=True, text=True)
    if tried.returncode:
        missing(f"the right to make network namespaces ({tried.stderr.strip()})")
    for host in HOSTS:
        (tmp_path / host).mkdir()
        (tmp_path / host / "variables").touch()
        (tmp_path / host / "examples").symlink_to(ROOT / "examples")

    with (tmp_path / "said").open("w") as out:
        # The first process ends with the script, or when this one dies and so closes the pipe.
        command = isolated("bash", "-c", 'cat <&0 & timeout 800 bash -e -c "$0" < /dev/null & wait -n', script())
        options = {"cwd": tmp_path, "env": environment, "stdin": subprocess.PIPE, "stdout": out, "stderr": out}
        with subprocess.Popen(command, **options) as ran:
            ran.wait()
    said = (tmp_path / "said").read_text(errors="replace")
    assert ran.returncode == 0, said

    assert len(HOSTS) == 5 and "intake wrote: Fracture of the left radius." in said
    assert said.count("Logs verified") == 4
    carried = (tmp_path / "core-gateway" / "entries.json").read_text()
    assert '"carried"' in carried and '"read"' not in carried
    assert not [*(tmp_path / "authority" / "home" / "principals").glob("*/secrets.cbor")]
    status = json.loads((tmp_path / "authority" / "status.json").read_text())
    seen = {row["name"]: [(node["policy"], node["drift"]) for node in row["nodes"]] for row in status["principals"]}
    nodes = ["intake", "core-gateway", "radiologist"]
    assert seen == {"authority": []} | {name: [(status["policy"], [])] for name in nodes}
