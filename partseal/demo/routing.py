"""One message's parts each find the cheapest compliant path, and another when a node dies."""

import asyncio
import json
from itertools import groupby
from pathlib import Path
from typing import Any
from uuid import uuid4

import httpx
from a2a.types import Part
from google.protobuf.json_format import MessageToDict
from rich.console import Console

import partseal
from partseal.demo.agents import received
from partseal.demo.checks import Check
from partseal.demo.evidence import entries, logs_verify, refusal_of
from partseal.demo.hospital import METADATA, read_scan
from partseal.demo.speech import mostly_says, spoken, start_transcriber
from partseal.demo.stage import STARTERS, Stage
from partseal.node.directory import REGISTRY_PATH
from partseal.policy.source import read_yaml

NOTE = "Fell on the stairs. Scan and voice note attached."
WORDS = "Hello. The patient is waiting in the second room. Thank you very much."
TEXT, SCAN, VOICE = range(3)
CARDS = {"radiologist": ["*/*"], "physician": ["text/plain"]}
LINKS = [
    *(("public-edge", name, 1) for name in ("intake", *CARDS)),
    *(("core-gateway", name, 5) for name in ("intake", *CARDS)),
    *(("spare-gateway", name, 8) for name in ("intake", *CARDS)),
    *((name, "transcriber", 2) for name in ("core-gateway", "spare-gateway")),
]
NODES = ("intake", "public-edge", "core-gateway", "spare-gateway", "transcriber", *CARDS)

_REGISTRY = "core-gateway"


def run(folder: Path, console: Console) -> list[Check]:
    voice = Part(raw=spoken(WORDS, folder / "voice-note.wav"), media_type="audio/wav")
    parts = [Part(text=NOTE), Part(raw=read_scan(None), media_type="application/dicom"), voice]
    links = [{"between": [one, other], "cost": cost} for one, other, cost in LINKS]
    (folder / "network.json").write_text(json.dumps({"links": links}, indent=2) + "\n")
    with Stage(folder, _write_policy(folder / "policy.json")) as stage:
        stage.gateway("transcriber", upstream=start_transcriber(stage), **_settings(stage, "transcriber"))
        for name, modes in CARDS.items():
            stage.gateway(name, upstream=stage.agent(name, "--accepts", *modes), **_settings(stage, name))
        for name in ("core-gateway", "spare-gateway"):
            stage.gateway(name, **_settings(stage, name))
        tapped = stage.settings("public-edge", peers=stage.urls(*CARDS))
        stage.start("public-edge", "partseal.demo.wiretap", tapped, folder / "seen")
        console.print(f"\n{stage.wait()} processes on loopback. No route is configured: each is planned.\n")
        console.print("           +-- public-edge    (cost 1 a link; caches) --+")
        console.print("  intake --+-- core-gateway   (cost 5; certified) ------+-- radiologist")
        console.print("           +-- spare-gateway  (cost 8; certified) ------+-- physician (takes text only)")
        console.print("               both gateways reach the transcriber (cost 2)")
        checks = asyncio.run(_story(stage, parts))
    return [*checks, _cheap_path(stage), logs_verify(stage.home, NODES)]


async def _story(stage: Stage, parts: list[Part]) -> list[Check]:
    registered = await _registered(stage)
    receipts: list[partseal.Receipt] = []
    settings = _settings(stage, "intake")
    async with partseal.PartsealTransport(home=stage.home, name="intake", on_receipt=receipts.append, **settings) as at:

        async def send(*recipients: str) -> tuple[str, httpx.Response]:
            message = {"messageId": str(uuid4()), "role": "ROLE_USER", "parts": [*map(MessageToDict, parts)]}
            params = {"message": {**message, "metadata": METADATA}}
            call = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": params}
            return str(message["messageId"]), (await at.send_to_each(recipients, call))[recipients[0]]

        first, _ = await send(*CARDS)
        checks = [registered, *_first_message(stage, first, parts), _receipts(receipts)]
        stage.kill("core-gateway")
        second, _ = await send("radiologist")
        checks.append(_went("With that gateway killed, the scan takes the spare", stage, second, SCAN, "spare-gateway"))
        stage.kill("spare-gateway")
        _, response = await send("radiologist")
    refusal, arrived = refusal_of(response), [[*sent.parts] for sent in received(stage.folder, "radiologist")]
    refused = refusal is not None and refusal.rule == "route.unreachable" and arrived == [parts, parts]
    return [*checks, Check("With both killed, the message is refused", refused, f"{response.status_code} {refusal}")]


async def _registered(stage: Stage) -> Check:
    """Each edge shows the registry its agent's card, a moment after it starts."""
    async with asyncio.timeout(60), httpx.AsyncClient(verify=stage.tls("intake"), trust_env=False, timeout=60) as http:
        while len(listed := (await http.get(stage.url(_REGISTRY) + REGISTRY_PATH)).json()) <= len(CARDS):  # noqa: ASYNC110
            await asyncio.sleep(0.2)
    takes, (converts,) = listed["physician"]["stated"]["takes"], listed["transcriber"]["stated"]["converts"]
    return Check(
        "The registry has read the agents' own cards",
        takes == converts["to"] == CARDS["physician"],
        f"the physician takes {', '.join(takes)}; the transcriber can {converts['op']}",
    )


def _first_message(stage: Stage, message_id: str, parts: list[Part]) -> list[Check]:
    ((*whole,), (note, scan, transcript)) = (received(stage.folder, name)[0].parts for name in CARDS)
    by_transcriber = ("core-gateway", "transcriber", "core-gateway")
    return [
        _went("The text takes the cheap public edge", stage, message_id, TEXT, "public-edge"),
        _went("The scan takes the certified gateway", stage, message_id, SCAN, "core-gateway"),
        Check(
            "The radiologist gets one message, whole and in order",
            whole == parts,
            ", ".join(part.media_type or "text" for part in whole),
        ),
        _went("The voice note goes by the transcriber", stage, message_id, VOICE, *by_transcriber, to="physician"),
        Check(
            "The text-only physician gets its words, and no scan",
            note.text == NOTE and not scan.raw and mostly_says(transcript.text, WORDS),
            f"{scan.text} {transcript.text}",
        ),
    ]


def _went(claim: str, stage: Stage, message_id: str, index: int, *nodes: str, to: str = "radiologist") -> Check:
    """Tell a part's path from the audit logs: which nodes allowed it, and when."""
    allowed = sorted(
        (entry["time"], node)
        for node in NODES
        for entry in entries(stage.home, node, "decision")
        if [entry.get(key) for key in ("message_id", "recipient", "direction")] == [message_id, to, "request"]
        and entry["decision"] == "allow"
        and any(part["index"] == index for part in entry.get("parts", ()))
    )
    path = [node for node, _ in groupby(node for _, node in allowed)]
    return Check(claim, path == ["intake", *nodes, to], " -> ".join(path))


def _receipts(receipts: list[partseal.Receipt]) -> Check:
    outcomes = {receipt.recipient: receipt.outcomes for receipt in sorted(receipts)}
    return Check(
        "The sender has a signed receipt for each part",
        outcomes == {"radiologist": ("readable",) * 3, "physician": ("readable", "withheld", "transform")},
        "; ".join(f"{name}: {', '.join(each)}" for name, each in outcomes.items()),
    )


def _cheap_path(stage: Stage) -> Check:
    seen = b"".join(path.read_bytes() for path in (stage.folder / "seen").iterdir())
    found = [each for each in (NOTE, METADATA["patient_id"], "application/dicom", "audio/wav") if each.encode() in seen]
    return Check(
        "The public edge never saw plaintext, the patient's id, the scan or the voice note",
        b"text/plain" in seen and not found,
        f"{', '.join(found) or 'none of them'} in {len(seen):,} bytes",
    )


def _settings(stage: Stage, name: str) -> dict[str, Any]:
    neighbours = {each for link in LINKS if name in link for each in link[:2]} | {_REGISTRY}
    peers = stage.urls(*sorted(neighbours - {name}))
    return {"network": stage.folder / "network.json", "registry": _REGISTRY, "peers": peers}


def _write_policy(path: Path) -> Path:
    """The health-care starter with a second gateway, and notices for the parts that one recipient may not have."""
    policy = read_yaml(STARTERS / "health-care.yaml").data
    policy["principals"]["spare-gateway"] = policy["principals"]["core-gateway"]
    path.write_text(json.dumps({**policy, "denied-parts": "withhold"}, indent=2) + "\n")
    return path
