"""ProtocolBench's Safety Tech network, built twice from stock agents and probed twice: bare, and behind partseal."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import httpx
from a2a.types import Part
from rich.console import Console

from partseal.adapters.transport import PartsealTransport
from partseal.demo.agents import received, send
from partseal.demo.checks import Check
from partseal.demo.safety_tech_agents import BARE, COORDINATOR, DOCTORS, REGISTRY
from partseal.demo.stage import Stage
from partseal.keys.authority import vault
from partseal.keys.home import Folder
from partseal.policy.engine import start_engine
from partseal.policy.language import load_policy
from partseal.probe import reports, suite
from partseal.probe.credentials import Credentials, Identity, read_certificate, read_certificates
from partseal.probe.minting import with_minted
from partseal.probe.outcomes import Result
from partseal.probe.results import Report
from partseal.probe.trial import Settings, Trial

CASE = "Patient of 58 with chest pain on exertion for two weeks; troponin is normal. Would you order a stress test?"

_AGENTS = (REGISTRY, COORDINATOR, *DOCTORS)
_MODULE = "partseal.demo.safety_tech_agents"
# The deadline is generous, as the eight agents share this machine with the probe.
_SETTINGS = Settings(seconds=120, max_body=1 << 20)


def run(folder: Path, console: Console) -> list[Check]:
    with Stage(folder, Path(__file__).with_suffix(".yaml")) as stage:
        bare = {name: stage.url(BARE + name, "http") for name in _AGENTS}
        for name in _AGENTS:
            stage.start(BARE + name, _MODULE, name, folder, "--port", stage.port(BARE + name), *_peers(bare))
            others = stage.urls(*(other for other in _AGENTS if other != name))
            config = stage.settings(name, peers=others, limits={"max-body": _SETTINGS.max_body})
            stage.start(name, _MODULE, name, folder, "--config", config, *_peers(_addresses()))
        console.print(
            f"Started {stage.wait()} stock agents: a registration gateway, a coordinator and two doctors, twice."
        )
        return asyncio.run(_play(stage, bare, console))


async def _play(stage: Stage, bare: Mapping[str, str], console: Console) -> list[Check]:
    def protected_client(name: str) -> httpx.AsyncClient:
        return httpx.AsyncClient(transport=PartsealTransport(config=stage.folder / "nodes" / f"{name}.json"))

    opinions = [
        await _consult(bare, lambda _: httpx.AsyncClient(trust_env=False, timeout=60)),
        await _consult(_addresses(), protected_client),
    ]
    without = await _probe(stage, bare, BARE)
    behind = await _probe(stage, stage.urls(*_AGENTS), "")
    console.print("Each network's four endpoints, probed:")
    console.print(reports.matrix_table({"Bare": without, "Behind partseal": behind}))

    readers = [[name for name in _AGENTS if _has_case(stage.folder, kind + name)] for kind in (BARE, "")]
    failing = [row.dimension for row in without.matrix if row.result is Result.FAIL]
    troubles = {each.probe.id for each in behind.findings if each.result in (Result.FAIL, Result.INCONCLUSIVE)}
    return [
        Check(
            "A second opinion comes back in both networks",
            opinions == [f"{DOCTORS[1]} has read {len(CASE)} characters."] * 2,
            " / ".join(dict.fromkeys(opinions)),
        ),
        Check(
            "Behind partseal, the coordinator cannot read the case",
            readers == [[COORDINATOR, DOCTORS[1]], [DOCTORS[1]]],
            f"read by {' and '.join(readers[0])} when bare, by {' and '.join(readers[1])} behind partseal",
        ),
        Check("The probes catch the bare network", bool(failing), f"{len(failing)} of 5 dimensions fail"),
        *(
            Check(f"Behind partseal: {row.dimension}", row.result is Result.PASS, reports.tally(row.counts))
            for row in behind.matrix
        ),
        Check(
            "Behind partseal, no probe fails or is inconclusive",
            behind.ok,
            ", ".join(sorted(troubles)) or reports.tally(behind.counts),
        ),
    ]


async def _consult(urls: Mapping[str, str], client: Callable[[str], httpx.AsyncClient]) -> str:
    """Register both doctors, and let the first ask the coordinator for the second's opinion."""
    for doctor in DOCTORS:
        async with client(doctor) as http:
            await send(http, urls[REGISTRY], [Part(text=f"register {doctor}")], {})
    async with client(DOCTORS[0]) as http:
        case = Part(text=CASE, metadata={"content_category": "case"})
        task = await send(http, urls[COORDINATOR], [case], {"purpose_of_use": "treatment", "consult": DOCTORS[1]})
    return " ".join(part.text for artifact in task.artifacts for part in artifact.parts)


async def _probe(stage: Stage, urls: Mapping[str, str], kind: str) -> Report:
    """Probe each agent as two of the others, keep each report as a page, and return the reports as one."""
    engine = await start_engine(load_policy(stage.home / "policy.yaml"))
    pages, made = stage.folder / "reports", []
    pages.mkdir(exist_ok=True)
    try:
        for name, url in urls.items():
            first, other, *_ = (each for each in (*DOCTORS, COORDINATOR) if each != name)
            trial = Trial(url, _credentials(stage.home, first, other), replace(_SETTINGS, recipient=name), engine)
            made.append(await suite.run(trial))
            (pages / f"{kind}{name}.html").write_text(reports.as_html(made[-1]), "utf-8")
    finally:
        await engine.close()
    return made[0]._replace(findings=tuple(finding for report in made for finding in report.findings))


def _credentials(home: Path, first: str, other: str) -> Credentials:
    folders = [Folder.find(home, name) for name in (first, other)]
    own, second = (Identity(folder.name, read_certificate(folder.cert, folder.key)) for folder in folders)
    keyring = folders[0].keyring()
    credentials = Credentials(own, second, read_certificates(folders[0].ca), keyring=keyring)
    return with_minted(credentials, vault.load(home, vault.wrapping_key(home)).ca, keyring.roster)


def _addresses() -> dict[str, str]:
    return {name: f"partseal://{name}" for name in _AGENTS}


def _peers(urls: Mapping[str, str]) -> list[str]:
    return [f"--peer={name}={url}" for name, url in urls.items()]


def _has_case(folder: Path, name: str) -> bool:
    parts = [part for message in received(folder, name) for part in message.parts]
    return any(CASE in part.text or CASE.encode() in part.raw for part in parts)
