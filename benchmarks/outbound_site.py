"""Start an edge, LiteLLM's proxy or ContextForge in front of the mock, and put calls through it."""

import asyncio
import json
import os
import secrets
import sqlite3
import subprocess
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import NamedTuple

import aiohttp
import orjson

from benchmarks.gateway_load import Round, cpu_seconds
from benchmarks.outbound_workload import MODEL, REVISION, Call, check
from partseal.adapters.outbound import agent_token
from partseal.demo.stage import Stage
from partseal.keys.home import Folder
from partseal.model.errors import PartsealError

ROOT = Path(__file__).parents[1]
CHAT = "/v1/chat/completions"

_ADMIN = "admin@example.com"
_OTHER_DETECTORS = "bsn credit_card email phone ip_address date_of_birth passport driver_license bank_account"


class Gateway(NamedTuple):
    url: str
    token: str
    processes: dict[str, int]  # whose CPU counts, by name

    def to(self, path: str) -> "Gateway":
        return self._replace(url=self.url + path)

    def session(self) -> aiohttp.ClientSession:
        headers = {"authorization": f"Bearer {self.token}", "content-type": "application/json"}
        headers |= {"accept": "application/json, text/event-stream", "mcp-protocol-version": REVISION}
        return aiohttp.ClientSession(headers=headers | {"partseal-purpose": "treatment", "accept-encoding": "identity"})


class Site(Stage):
    def __init__(self, folder: Path, seconds_a_token: float = 0) -> None:
        super().__init__(folder, Path(__file__).with_name("outbound_policy.yaml"))
        self.start("mock", "benchmarks.outbound_mock", self.port("mock"), seconds_a_token)
        self.mock = self.url("mock", "http")

    def edge(self, name: str = "agent", module: str = "partseal") -> Gateway:
        (key := self.folder / "model.key").write_text(secrets.token_hex(16))
        model = {"url": self.mock, "dialect": "openai", "key-file": key}
        services = {"model": model, "public": model, "ehr": {"url": f"{self.mock}/mcp", "dialect": "mcp"}}
        settings = self.settings(name, listen=None, outbound_listen=f"127.0.0.1:{self.port(name)}", services=services)
        self.start(name, module, "gateway", "--config", settings)
        self.wait()
        token = agent_token(Folder.find(self.home, name))
        return Gateway(self.url(name, "http"), token, {"edge": self.pid(name)})

    def litellm(self) -> Gateway:
        """With its own content filter, which runs in its process, and with no database and no access log."""
        key = f"sk-{secrets.token_hex(16)}"
        guard = {"guardrail": "litellm_content_filter", "mode": ["pre_call", "post_call"], "default_on": True}
        guard["patterns"] = [{"pattern_type": "prebuilt", "pattern_name": "us_ssn", "action": "MASK"}]
        model = {"model": f"openai/{MODEL}", "api_base": f"{self.mock}/v1", "api_key": secrets.token_hex(16)}
        settings = {
            "model_list": [{"model_name": MODEL, "litellm_params": model}],
            "guardrails": [{"guardrail_name": "ssn", "litellm_params": guard}],
            "general_settings": {"master_key": key},
            "litellm_settings": {"telemetry": False},
        }
        (self.folder / "litellm.yaml").write_text(json.dumps(settings))
        # These make it read its own copies of the lists that it would otherwise download.
        lists = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
        environment = {f"LITELLM_LOCAL_{each}": "True" for each in lists}
        environment |= {"LITELLM_MODE": "PRODUCTION", "LITELLM_LOG": "ERROR", "HF_HUB_OFFLINE": "1"}
        (self.folder / "quiet.json").write_text('{"version": 1}')
        command = [program_of("litellm", "litellm"), "--config", "litellm.yaml", "--log_config", "quiet.json"]
        self._run("litellm", command, environment)
        return Gateway(self.url("litellm", "http") + CHAT, key, {"litellm": self.pid("litellm")})

    async def contextforge(self) -> Gateway:
        """With its PII plug-in looking for SSNs alone, and with no rate limit and no access log."""
        detectors = {f"detect_{each}": False for each in (*_OTHER_DETECTORS.split(), "medical_record")}
        plugin = {"name": "PIIFilter", "kind": "cpex_pii_filter.pii_filter.PIIFilterPlugin", "mode": "sequential"}
        plugin |= {"hooks": ["tool_pre_invoke", "tool_post_invoke"], "config": detectors | {"detect_ssn": True}}
        (self.folder / "plugins.yaml").write_text(json.dumps({"plugins": [plugin]}))
        keys = ("JWT_SECRET_KEY", "AUTH_ENCRYPTION_SECRET", "PLATFORM_ADMIN_PASSWORD", "DEFAULT_USER_PASSWORD")
        environment = {each: f"aA1!{secrets.token_urlsafe(32)}" for each in (*keys, "BASIC_AUTH_PASSWORD")}
        environment |= {"PLUGINS_ENABLED": "true", "PLUGINS_CONFIG_FILE": "plugins.yaml"}
        environment |= {"DATABASE_URL": "sqlite:///./contextforge.db", "SSRF_ALLOW_LOCALHOST": "true"}
        off = ("RATE_LIMITING_ENABLED", "MCPGATEWAY_CATALOG_ENABLED", "OTEL_ENABLE_OBSERVABILITY")
        environment |= dict.fromkeys(off, "false")
        python = program_of("contextforge", "python")
        self._run("contextforge", [python, "-m", "uvicorn", "mcpgateway.main:app", "--no-access-log"], environment)
        command = [python, "-m", "mcpgateway.utils.create_jwt_token", "--username", _ADMIN, "--admin", "--exp", "60"]
        token = subprocess.run(command, env=environment, cwd=self.folder, capture_output=True, text=True, check=True)
        forge = Gateway(self.url("contextforge", "http"), token.stdout.split()[-1], {"forge": self.pid("contextforge")})
        server = {"name": "ehr", "url": f"{self.mock}/mcp", "transport": "STREAMABLEHTTP"}
        async with forge.session() as session, session.post(f"{forge.url}/gateways", json=server) as reply:
            if not reply.ok:
                raise RuntimeError(f"ContextForge did not take the tool server: {await reply.text()}")
        return forge.to("/mcp/")

    def require_recorded(self, calls: int, name: str = "agent") -> None:
        """Raise unless the edge's log holds an allowing decision for every request and every reply."""
        sql = "SELECT count(*) FROM entries WHERE body ->> 'event' = 'decision' AND body ->> 'decision' = 'allow'"
        with closing(sqlite3.connect(Folder.find(self.home, name).audit_db)) as log:
            if log.execute(sql).fetchone()[0] < 2 * calls:
                raise RuntimeError(f"{name} did not record every call")

    def _run(self, name: str, command: list, environment: dict[str, str]) -> None:
        """It gets none of this shell's variables, so no key, proxy or collector that is set there is used."""
        command = [*map(str, command), "--host", "127.0.0.1", "--port", str(self.port(name))]
        environment = {"PATH": os.defpath, "HOME": str(self.folder), **environment}
        with (self.folder / "logs" / f"{name}.log").open("ab") as log:
            self._processes[name] = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.folder, env=environment)
        self.wait()


def program_of(rival: str, name: str) -> Path:
    if not (path := ROOT / f".venv-{rival}" / "bin" / name).exists():
        raise PartsealError(f"{rival} is not installed: run `make .venv-{rival}/installed`")
    return path


async def load(gateway: Gateway, new_call: Callable[[], Call], calls: int, connections: int) -> Round:
    """Make the calls, and check every answer."""
    waiting, answers, times = [new_call() for _ in range(calls)], [], []

    async def caller() -> None:
        while waiting:
            call, sent = waiting.pop(), time.perf_counter()
            async with session.post(gateway.url, data=orjson.dumps(call.body)) as reply:
                answers.append((call, reply.status, await reply.read()))
            times.append(time.perf_counter() - sent)

    async with gateway.session() as session:
        before, started = cpu_seconds(gateway), time.perf_counter()
        await asyncio.gather(*(caller() for _ in range(connections)))
        seconds = time.perf_counter() - started
        await asyncio.sleep(0.1)  # what a gateway does just after its answer is part of the call
        after = cpu_seconds(gateway)
    for answer in answers:
        check(*answer)
    cpu_us = {name: (after[name] - before[name]) / calls * 1e6 for name in after}
    return Round(cpu_us, calls / seconds, median(times) * 1e3, sorted(times)[calls * 99 // 100] * 1e3)
