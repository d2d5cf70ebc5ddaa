"""The main job: a note, a CT scan and a bill cross a hospital's agent network in one message."""

import asyncio
import base64
import hashlib
import socket
import ssl
from io import BytesIO
from pathlib import Path

import httpx
import pydicom
from a2a.types import Message, Part
from rich import box
from rich.console import Console
from rich.table import Table

import partseal
from partseal.content.sniffing import sniff
from partseal.crypto.frames import MEDIA_TYPE, EncapsulationCache, FrameReader
from partseal.crypto.packet import Packet
from partseal.demo import research
from partseal.demo.agents import received, send
from partseal.demo.checks import Check
from partseal.demo.evidence import call, logs_verify, refusal_of, try_to_send
from partseal.demo.stage import Stage
from partseal.model.errors import InputError, Refused
from partseal.model.part import EXTENSION, SEALED_MEDIA_TYPE

SSN = "123-45-6789"
NOTE = f"Chest pain since Monday. CT attached. Patient's SSN is {SSN}."
BILL = "Invoice 1042: CT of the chest, 380.00 USD"
METADATA = {"purpose_of_use": "treatment", "patient_id": "MRN-0042"}

_MAX_SCAN = 32 << 20
_TASK_NOT_FOUND = -32001


def run(folder: Path, console: Console, scan: Path | None = None) -> list[Check]:
    image = read_scan(scan)
    with Stage(folder) as stage:
        readers = ("radiologist", "billing")
        ends = stage.urls("coordinator", *readers)
        for name in readers:
            stage.gateway(name, upstream=stage.agent(name))
        stage.agent_with_middleware("coordinator", "--passes", *readers, peers=stage.urls(*readers))
        for name in ("core-gateway", "public-edge"):
            stage.start(name, "partseal.demo.wiretap", stage.settings(name, peers=ends), folder / "seen" / name)
        count = stage.wait()
        console.print(f"\n{count} processes on loopback. Between nodes: TLS 1.3 with client certificates.\n")
        console.print("  intake --> core-gateway --> coordinator --+--> radiologist")
        console.print("             (routing node)   (relay)       +--> billing")
        checks = asyncio.run(_story(stage, image))
    console.print(_journey(stage))
    checks.append(logs_verify(stage.home, ["intake", "core-gateway", "public-edge", "coordinator", *readers]))
    return checks + research.run(folder / "research", console)


async def _story(stage: Stage, image: bytes) -> list[Check]:
    parts = [
        Part(text=NOTE),
        Part(raw=image, media_type="application/dicom", filename="chest.dcm"),
        Part(text=BILL, metadata={"content_category": "financial"}),
    ]
    async with _sender(stage, "intake", "core-gateway") as http:
        task = await send(http, "partseal://coordinator", parts, METADATA)
    frames, packet = _captured(stage)
    return [
        *_arrivals(stage, image),
        _wrong_key(stage, packet),
        _nothing_in_the_clear(stage, image),
        await _caching_edge(stage, parts),
        await _replay(stage, frames),
        await _foreign_task(stage, task.id),
        _old_tls(stage),
    ]


def _sender(stage: Stage, name: str, through: str) -> httpx.AsyncClient:
    transport = partseal.PartsealTransport(
        home=stage.home, name=name, peers=stage.urls(through), routes={"coordinator": [through]}
    )
    return httpx.AsyncClient(transport=transport)


def _arrivals(stage: Stage, image: bytes) -> list[Check]:
    note, *held = _first_message(stage, "coordinator").parts
    (scan,), (bill,) = _first_message(stage, "radiologist").parts, _first_message(stage, "billing").parts
    sealed = [part.media_type == SEALED_MEDIA_TYPE and not _shows(part.raw, image) for part in held]
    return [
        Check("The note arrives with its SSN redacted", SSN not in note.text and "Chest pain" in note.text, note.text),
        Check(
            "The coordinator holds the scan and the bill sealed",
            sealed == [True, True],
            " and ".join(f"{len(part.raw):,}" for part in held) + " bytes of ciphertext",
        ),
        Check(
            "The radiologist opens the scan byte for byte",
            scan.raw == image,
            f"{len(scan.raw):,} bytes, SHA-256 {hashlib.sha256(scan.raw).hexdigest()[:16]}...",
        ),
        Check("Billing opens the bill", bill.text == BILL, bill.text),
    ]


def _wrong_key(stage: Stage, packet: Packet) -> Check:
    """The radiologist's key is the control: it shows that what was captured is whole."""
    captured = stage.folder / "seen" / "scan.sealed"
    captured.write_bytes(packet.envelopes[1][0].to_bytes())
    claim = "Billing's key fails on the captured scan"
    partseal.open_file(captured, BytesIO(), home=stage.home, name="radiologist")
    try:
        partseal.open_file(captured, BytesIO(), home=stage.home, name="billing")
    except Refused as refusal:
        return Check(claim, True, refusal.reason)
    return Check(claim, False, "it opened")


def _nothing_in_the_clear(stage: Stage, image: bytes) -> Check:
    seen = b"".join(path.read_bytes() for path in sorted((stage.folder / "seen" / "core-gateway").iterdir()))
    leaked = _shows(seen, image) or any(each.encode() in seen for each in ("Chest pain", "chest.dcm", "took 1 part"))
    return Check(
        "No plaintext is in the bytes that the routing node saw",
        len(seen) > len(image) and not leaked,
        f"{'some' if leaked else 'none'} in {len(seen):,} bytes, looking for it raw and in base64",
    )


async def _caching_edge(stage: Stage, parts: list[Part]) -> Check:
    claim = "The route through the caching public edge is refused"
    # Intake has read a reply about the scan by now, and would be refused for that. The physician has read nothing.
    async with _sender(stage, "physician", "public-edge") as http:
        response = await try_to_send(http, "partseal://coordinator/", parts, METADATA)
    refusal, seen = refusal_of(response), list((stage.folder / "seen" / "public-edge").iterdir())
    held = response.status_code == 403 and refusal is not None and "node.caches" in refusal.rules and not seen
    return Check(claim, held, f"{response.status_code} {refusal}; the edge saw {len(seen)} calls")


async def _replay(stage: Stage, frames: bytes) -> Check:
    before = len(received(stage.folder, "coordinator"))
    headers = {"content-type": MEDIA_TYPE, "a2a-extensions": EXTENSION}
    async with httpx.AsyncClient(verify=stage.tls("intake"), trust_env=False) as http:
        response = await http.post(stage.url("core-gateway"), content=frames, headers=headers)
    once = len(received(stage.folder, "coordinator")) == before
    seen = f"{response.status_code} {refusal_of(response)}"
    return Check("The same bytes, sent again, are refused", response.status_code == 409 and once, seen)


async def _foreign_task(stage: Stage, task_id: str) -> Check:
    answers = {}
    for name in ("intake", "physician"):
        async with httpx.AsyncClient(verify=stage.tls(name), trust_env=False) as http:
            answers[name] = await call(http, stage.url("coordinator"), "GetTask", {"id": task_id})
    own, other = answers["intake"].json(), answers["physician"].json()
    held = own.get("result", {}).get("id") == task_id and other.get("error", {}).get("code") == _TASK_NOT_FOUND
    told = other.get("error", {}).get("message", "everything")
    return Check("Another caller cannot fetch the task", held, f'the physician is told "{told}"; intake gets it')


def _old_tls(stage: Stage) -> Check:
    def handshake(newest: ssl.TLSVersion) -> str | None:
        context = stage.tls("intake")
        context.maximum_version = newest
        with socket.create_connection(("127.0.0.1", stage.port("core-gateway")), 10) as connection:
            try:
                with context.wrap_socket(connection, server_hostname="127.0.0.1") as secured:
                    return secured.version()
            except (ssl.SSLError, ConnectionError):
                return None

    old, new = handshake(ssl.TLSVersion.TLSv1_2), handshake(ssl.TLSVersion.TLSv1_3)
    seen = f"{old or 'no handshake'} when 1.2 is the newest offered; {new or 'none'} with the same certificate"
    return Check("A TLS 1.2 connection is refused", old is None and new == "TLSv1.3", seen)


def _journey(stage: Stage) -> Table:
    """What each party had of each part, from what it was really given."""
    names = ("coordinator", "radiologist", "billing")
    table = Table("Part", "core-gateway", *names, box=box.SIMPLE_HEAD, pad_edge=False)
    carried = _captured(stage)[1].envelopes
    at = {name: _first_message(stage, name).parts for name in names}
    for index, (name, reader) in enumerate((("note", ""), ("CT scan", "radiologist"), ("bill", "billing"))):
        cells = ["sealed" if carried[index][0].sealed else "readable", _state(at["coordinator"][index])]
        table.add_row(name, *cells, *(_state(at[each][0]) if each == reader else "-" for each in names[1:]))
    return table


def _state(part: Part) -> str:
    return "sealed" if part.media_type == SEALED_MEDIA_TYPE else "[green]readable[/]"


def _shows(seen: bytes, image: bytes) -> bool:
    """Say whether any of the plaintext is in `seen`, raw or in base64 at any alignment."""
    samples = [image[start : start + 48] for start in range(128, len(image) - 48, max(48, len(image) // 64))]
    for secret in (NOTE.encode()[:36], SSN.encode(), BILL.encode(), *(each for each in samples if len({*each}) > 8)):
        encoded = (base64.b64encode(secret[shift:])[:-4] for shift in range(3))
        if secret in seen or any(each in seen for each in encoded):
            return True
    return False


def _captured(stage: Stage) -> tuple[bytes, Packet]:
    """Return the message as the routing node got it."""
    frames = max((path.read_bytes() for path in (stage.folder / "seen" / "core-gateway").glob("*.request")), key=len)
    (packet,) = FrameReader(max_size=len(frames), encapsulations=EncapsulationCache()).feed(frames)
    return frames, packet


def _first_message(stage: Stage, name: str) -> Message:
    return received(stage.folder, name)[0]


def read_scan(path: Path | None) -> bytes:
    path = path or Path(pydicom.__file__).parent / "data" / "test_files" / "CT_small.dcm"
    if path.stat().st_size > _MAX_SCAN:
        raise InputError(f"{path}: the demo takes a scan of at most {_MAX_SCAN >> 20} MiB")
    image = path.read_bytes()
    if "application/dicom" not in sniff(image):
        raise InputError(f"{path}: this is not a DICOM file")
    return image
