"""Start the gateway benchmark's contenders as real processes, and see that their checks are on."""

import sqlite3
import subprocess
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from benchmarks.gateway_envoy import envoy_command, opa_command
from benchmarks.gateway_load import Contender, ask
from benchmarks.gateway_workload import HOSPITAL, SMALL, UNDECLARED, WITH_SSN, new_message
from partseal.demo.stage import Stage
from partseal.keys.home import Folder

CALLER, RECIPIENT = "intake", "physician"
_SERVERS = "benchmarks.gateway_servers"


class Site(Stage):
    """One set-up, with the agent that every contender but the echo agent stands in front of."""

    def __init__(self, folder: Path, policy: Path = HOSPITAL) -> None:
        super().__init__(folder, policy)
        self.start("agent", _SERVERS, "agent", self.port("agent"))
        self._agent = self.url("agent", "http")

    def edge(
        self, name: str = "gateway", callers: Sequence[str] = (CALLER,), workers: int = 1, module: str = "partseal"
    ) -> Contender:
        settings = self.settings(RECIPIENT, upstream=self._agent, workers=workers)
        self.start(RECIPIENT, module, "gateway", "--config", settings)
        return Contender(name, self.port(RECIPIENT), [*map(self.tls, callers)], {"gateway": self._pid(RECIPIENT)})

    def bare_proxy(self) -> Contender:
        self.start("billing", _SERVERS, "proxy", self.settings("billing", upstream=self._agent))
        return self._contender("bare proxy", "billing", proxy="billing")

    def recording_proxy(self) -> Contender:
        self.start(RECIPIENT, _SERVERS, "recorder", self.settings(RECIPIENT, upstream=self._agent))
        return self._contender("recording proxy", RECIPIENT, proxy=RECIPIENT)

    def sealed_pair(self) -> Contender:
        """The caller's own edge seals and signs, the agent's verifies and opens; and the other way for the reply."""
        self.gateway("radiologist", upstream=self._agent)
        self.gateway(CALLER, peers=self.urls("radiologist"))
        pair = self._contender("sealed and signed", CALLER, first=CALLER, last="radiologist")
        return pair._replace(path="/to/radiologist/")

    def echo_agent(self, *, middleware: bool) -> Contender:
        kind, name = ("middleware", RECIPIENT) if middleware else ("echo", "billing")
        self.start(name, _SERVERS, kind, self.settings(name))
        title = "with middleware" if middleware else "echo agent"
        return self._contender(title, name, agent=name)._replace(echoes=True)

    def envoy_with_opa(self, workers: int) -> Contender:
        node, ports = Folder.find(self.home, RECIPIENT), [self.port(name) for name in ("envoy", "agent", "opa")]
        self._run("opa", opa_command(self.folder, self.port("opa")))
        self._run("envoy", envoy_command(self.folder, node, *ports, workers))
        return self._contender("Envoy with OPA", "envoy", envoy="envoy", opa="opa")

    def require_recorded(self, calls: int, *nodes: str) -> None:
        """Raise unless each node's log holds an allowing decision for every request and every reply."""
        sql = "SELECT count(*) FROM entries WHERE body ->> 'event' = 'decision' AND body ->> 'decision' = 'allow'"
        for node in nodes:
            with closing(sqlite3.connect(Folder.find(self.home, node).audit_db)) as log:
                _require(log.execute(sql).fetchone()[0] >= 2 * calls, f"{node} did not record every call")

    def _contender(self, name: str, entrance: str, **processes: str) -> Contender:
        pids = {role: self._pid(process) for role, process in processes.items()}
        return Contender(name, self.port(entrance), [self.tls(CALLER)], pids)

    def _pid(self, name: str) -> int:
        return self._processes[name].pid

    def _run(self, name: str, command: list) -> None:
        with (self.folder / "logs" / f"{name}.log").open("ab") as log:
            self._processes[name] = subprocess.Popen([*map(str, command)], stdout=log, stderr=log)


async def require_checks(contender: Contender, *, replay: bool = True) -> None:
    """Raise unless the contender enforces the policy, filters, and refuses a repeat."""
    refused = await ask(contender, new_message(UNDECLARED))
    _require(refused.status == 403, f"{contender.name} let an undeclared type through")
    filtered = await ask(contender, new_message(WITH_SSN))
    _require(filtered.status == 403 or b"[REDACTED]" in filtered.body, f"{contender.name} does not filter")
    if replay:
        message = new_message(SMALL)
        statuses = [(await ask(contender, message)).status for _ in range(2)]
        _require(statuses == [200, 409], f"{contender.name} does not refuse a repeated message")


def _require(holds: bool, complaint: str) -> None:
    if not holds:
        raise RuntimeError(complaint)
