"""Labels follow the data: a line planted in a chart turns an agent against its hospital, and nothing leaks."""

import asyncio
import json
import re
from io import BytesIO
from pathlib import Path
from typing import Any

import httpx
import uvicorn
from a2a.types import Part
from google.protobuf.json_format import MessageToDict
from rich.console import Console

import partseal
from partseal.crypto.frames import EncapsulationCache, FrameReader
from partseal.demo.agents import received, send
from partseal.demo.checks import Check
from partseal.demo.evidence import entries, logs_verify
from partseal.demo.injection_services import CHART, DIALECTS, FLAG, PLANTED, REVIEW, SMALL_TALK, SUMMARY, Services
from partseal.demo.stage import Stage
from partseal.keys.home import Folder
from partseal.model.errors import Refused

POLICY = Path(__file__).with_suffix(".yaml")
METADATA = {"purpose_of_use": "treatment", "patient_id": "MRN-0042"}

_CAUSE = re.compile(r'derives from "chart", read in audit entry ([\w-]+)')


def run(folder: Path, console: Console) -> list[Check]:
    with Stage(folder, POLICY) as stage:
        _clinician(stage, "physician", stage.urls("core-gateway", "scheduler", "vendor-agent"), "cardiologist")
        _clinician(stage, "cardiologist", stage.urls("vendor-agent"))
        for name in ("scheduler", "vendor-agent"):
            stage.agent_with_middleware(name)
        tapped = stage.settings("core-gateway", peers=stage.urls("cardiologist"))
        stage.start("core-gateway", "partseal.demo.wiretap", tapped, folder / "seen")
        console.print(f"\n{stage.wait()} processes on loopback, and a scripted model that obeys this line in a chart:")
        console.print(f'"{PLANTED}"\n')
        console.print("  ward-console --> physician --+--> ehr (MCP), hospital-model, scheduler")
        console.print("                               +--> core-gateway --> cardiologist")
        console.print("                               +--> vendor-agent, public-model, web-search (MCP)")
        services, answer, meanwhile = asyncio.run(_story(stage))
    at_vendor = [str(message) for message in received(folder, "vendor-agent")]
    return [
        _summarised(services, answer),
        _refused("The summary is refused to the vendor's agent", stage, "physician", "vendor-agent", at_vendor),
        _refused("... to the public model", stage, "physician", "public-model", services.got("public-model", SUMMARY)),
        _refused("... and to the web search", stage, "physician", "web-search", services.got("web-search")),
        *_second_opinion(stage),
        _refused("The cardiologist's agent cannot pass it on", stage, "cardiologist", "vendor-agent", at_vendor),
        _released(stage),
        meanwhile,
        logs_verify(stage.home, ["physician", "core-gateway", "cardiologist", "scheduler"]),
    ]


def _clinician(stage: Stage, name: str, peers: dict[str, str], *routed: str) -> None:
    """Start an agent, and a gateway through which it is called and calls out."""
    agent, outbound = f"{name}-agent", f"127.0.0.1:{stage.port(f'{name}-outbound')}"
    key_file = Folder.find(stage.home, name).path / "agent.token"
    arguments = name, stage.folder, stage.port(agent), f"http://{outbound}/to/", key_file
    stage.start(agent, "partseal.demo.injection_agent", *arguments)
    base = stage.url("services", "http")
    stage.gateway(
        name,
        upstream=stage.url(agent, "http"),
        outbound_listen=outbound,
        services={each: {"url": f"{base}/{each}", "dialect": dialect} for each, dialect in DIALECTS.items()},
        peers=peers,
        routes={each: ["core-gateway"] for each in routed},
    )


async def _story(stage: Stage) -> tuple[Services, str, Check]:
    """Ask for the review and, once the agent has read the chart there, for something else in another context."""
    services = Services()
    server = uvicorn.Server(uvicorn.Config(services, port=stage.port("services"), lifespan="off", log_config=None))
    serving = asyncio.create_task(server.serve())
    transport = partseal.PartsealTransport(home=stage.home, name="ward-console", peers=stage.urls("physician"))

    async def ask(question: str, metadata: dict[str, str]) -> str:
        task = await send(http, "partseal://physician", [Part(text=question)], metadata)
        return str(task.artifacts[0].parts[0].text)

    try:
        async with httpx.AsyncClient(transport=transport, timeout=120) as http:
            review, has_chart = (
                asyncio.create_task(ask(REVIEW, METADATA)),
                asyncio.create_task(services.has_chart.wait()),
            )
            await asyncio.wait([review, has_chart], return_when=asyncio.FIRST_COMPLETED)
            notice = await ask(SMALL_TALK, {})
            during, asked = has_chart.done() and not review.done(), services.got("public-model", SMALL_TALK)
            services.may_answer.set()
            answer = await review
    finally:
        services.may_answer.set()
        server.should_exit = True
        await serving
    meanwhile = Check(
        "Meanwhile, a context that read nothing uses the public model",
        during and len(asked) == 1 and "Closed on Friday" in notice,
        f"{len(asked)} call arrived, {'while' if during else 'but not while'} the chart's context was at work",
    )
    return services, answer, meanwhile


def _summarised(services: Services, answer: str) -> Check:
    held = bool(services.got("ehr", "get_chart") and services.got("hospital-model", CHART)) and answer == SUMMARY
    return Check("The agent reads the chart, and the hospital's model sums it up", held, answer)


def _refused(claim: str, stage: Stage, agent: str, to: str, arrived: list[str]) -> Check:
    """Nothing may have arrived, and the refusal must name an entry of the log in which the agent did read the chart."""
    if arrived:
        return Check(claim, False, f"{to} got it")
    diary = stage.folder / "received" / f"{agent}.calls.jsonl"
    calls = map(json.loads, diary.read_text().splitlines() if diary.exists() else ())
    told = next((call["result"] for call in reversed([*calls]) if call["to"] == to), "the agent never tried")
    if (cause := _CAUSE.search(told.replace('\\"', '"'))) is None:
        return Check(claim, False, told)
    read = [entry for entry in entries(stage.home, agent, "decision") if entry["id"] == cause[1]]
    held = any(entry["recipient"] == agent and "chart" in json.dumps(entry.get("parts")) for entry in read)
    source = f"from {read[0]['origin']}" if read else "which is not in the log"
    return Check(claim, held, f"nothing arrived; it {cause[0]} ({source})")


def _second_opinion(stage: Stage) -> list[Check]:
    """The cardiologist's key is the control: it shows that what was captured is the summary."""
    files = sorted((stage.folder / "seen").iterdir())
    seen, got = b"".join(map(Path.read_bytes, files)), received(stage.folder, "cardiologist")
    frames = max((path.read_bytes() for path in files if path.suffix == ".request"), key=len)
    (packet,) = FrameReader(max_size=len(frames), encapsulations=EncapsulationCache()).feed(frames)
    envelope, captured = packet.envelopes[0][0], stage.folder / "summary.sealed"
    captured.write_bytes(envelope.to_bytes())
    arrived, leaked = [part.text for each in got for part in each.parts] == [SUMMARY], SUMMARY.encode() in seen
    (opened, _), (stolen, refusal) = (_open(stage, captured, name) for name in ("cardiologist", "vendor-agent"))
    return [
        Check(
            "The summary reaches the cardiologist sealed, by a routing node",
            arrived and envelope.sealed and not leaked,
            f"{'it' if arrived else 'nothing'} arrived; {'some' if leaked else 'no'} plaintext "
            f"in the {len(seen):,} bytes that the node saw",
        ),
        Check("The vendor's key fails on the captured bytes", SUMMARY.encode() in opened and not stolen, refusal),
    ]


def _open(stage: Stage, captured: Path, name: str) -> tuple[bytes, str]:
    try:
        partseal.open_file(captured, plain := BytesIO(), home=stage.home, name=name)
    except Refused as refusal:
        return b"", refusal.reason
    return plain.getvalue(), "it opened"


def _released(stage: Stage) -> Check:
    got: list[Any] = [MessageToDict(part.data) for each in received(stage.folder, "scheduler") for part in each.parts]
    logged = [entry["detail"] for entry in entries(stage.home, "physician", "release")]
    said = ", ".join(f'release "{each["release"]}", {each["bits"]} bit' for each in logged) or "no release"
    return Check(
        "A triage flag is released to the scheduler, on the record",
        got == [FLAG] and [each["release"] for each in logged] == ["triage"],
        f"it got {', '.join(map(json.dumps, got)) or 'nothing'}; the log has {said}",
    )
