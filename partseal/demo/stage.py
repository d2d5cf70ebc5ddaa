"""A scenario's processes: started together on loopback, and all ended with it."""

import json
import os
import socket
import ssl
import subprocess
import sys
import time
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from partseal.keys.authority.founding import create_home
from partseal.keys.home import Folder
from partseal.model.errors import PartsealError

STARTERS = Path(__file__).parents[1] / "policy" / "starters"

_TIME_TO_START = 120


class Stage:
    """Everything lies under `folder`: the set-up in home/, and each process's settings and output."""

    def __init__(self, folder: Path, policy: Path = STARTERS / "health-care.yaml") -> None:
        self.folder, self.home = folder, folder / "home"
        self._ports: dict[str, int] = {}
        self._held: list[socket.socket] = []
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        for name in ("logs", "nodes", "received"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        create_home(self.home, policy)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        self.stop()

    def port(self, name: str) -> int:
        """Return the loopback port of the process `name`, which need not have been started yet."""
        if name not in self._ports:
            # Bound but not listening, so that no other connection is given this port and its server can still have it.
            holder = socket.socket()
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
            self._ports[name] = holder.getsockname()[1]
            if sys.platform == "linux":
                self._held.append(holder)
            else:
                holder.close()
        return self._ports[name]

    def url(self, name: str, scheme: str = "https") -> str:
        return f"{scheme}://127.0.0.1:{self.port(name)}"

    def urls(self, *names: str) -> dict[str, str]:
        return {name: self.url(name) for name in names}

    def settings(self, name: str, **settings: Any) -> Path:
        """Write a node's settings file, and return its path."""
        fields = {"home": "../home", "as": name, "listen": f"127.0.0.1:{self.port(name)}"}
        fields |= {key.replace("_", "-"): value for key, value in settings.items()}
        path = self.folder / "nodes" / f"{name}.json"
        path.write_text(json.dumps(fields, indent=2, default=str) + "\n")
        return path

    def gateway(self, name: str, **settings: Any) -> None:
        self.start(name, "partseal", "gateway", "--config", self.settings(name, **settings))

    def agent(self, name: str, *arguments: object) -> str:
        """Start a stock agent on plain HTTP, for a gateway to stand in front of, and return its URL."""
        process = f"{name}-agent"
        self.start(process, "partseal.demo.agents", name, self.folder, "--port", self.port(process), *arguments)
        return self.url(process, "http")

    def transformer(self, name: str, *arguments: object) -> str:
        """Start a bundled transformer's agent, and return its URL."""
        process = f"{name}-agent"
        self.start(process, "partseal", "transformer", *arguments, "--listen", f"127.0.0.1:{self.port(process)}")
        return self.url(process, "http")

    def agent_with_middleware(self, name: str, *arguments: object, **settings: Any) -> None:
        self.start(
            name, "partseal.demo.agents", name, self.folder, "--config", self.settings(name, **settings), *arguments
        )

    def start(self, name: str, module: str, *arguments: object, python: str = sys.executable) -> None:
        """Start `python -m module`. It is expected to listen on `port(name)`."""
        environment = {key: value for key, value in os.environ.items() if not key.startswith("PARTSEAL_")}
        # A demo reads only its own files, so it also runs where there is no sandbox. Where there is one, it is used.
        environment["PARTSEAL_UNSAFE_NO_SANDBOX"] = "true"
        with (self.folder / "logs" / f"{name}.log").open("ab") as log:
            command = [python, "-m", module, *map(str, arguments)]
            self._processes[name] = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
            )

    def wait(self) -> int:
        """Wait until every process listens, and return how many there are."""
        deadline = time.monotonic() + _TIME_TO_START
        for name, process in self._processes.items():
            while not _listens(self.port(name)):
                if process.poll() is not None or time.monotonic() > deadline:
                    said = (self.folder / "logs" / f"{name}.log").read_text(errors="replace").strip().splitlines()
                    raise PartsealError(f"{name} did not start: {said[-1] if said else 'it said nothing'}")
                time.sleep(0.05)
        return len(self._processes)

    def pid(self, name: str) -> int:
        return self._processes[name].pid

    def kill(self, name: str) -> None:
        process = self._processes.pop(name)
        process.kill()
        process.wait()

    def stop(self) -> None:
        for process in self._processes.values():
            process.terminate()
        for process in self._processes.values():
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        self._processes.clear()
        while self._held:
            self._held.pop().close()

    def tls(self, name: str) -> ssl.SSLContext:
        """Return what a stock client needs to call a node as the principal `name`."""
        folder = Folder.find(self.home, name)
        context = ssl.create_default_context(cafile=folder.ca)
        context.load_cert_chain(folder.cert, folder.key)
        return context


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
