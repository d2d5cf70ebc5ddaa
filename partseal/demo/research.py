"""The end of the hospital's story: records reach a researcher, but only by way of the de-identifier."""

import asyncio
import json
from io import BytesIO
from pathlib import Path
from typing import Any

import httpx
import pydicom
from a2a.types import Part
from rich.console import Console

import partseal
from partseal.demo.agents import received
from partseal.demo.checks import Check
from partseal.demo.evidence import entries, refusal_of, try_to_send
from partseal.demo.stage import Stage
from partseal.model.errors import Refused

NOTE = "Maria Alvarez, born 03/14/1962, has had chest pain since starting metoprolol 25 mg."

_SAMPLES = Path(pydicom.__file__).parent / "data" / "test_files"
_HOSPITALS_NAME = slice(12, 24), slice(5, 80)  # where the ultrasound's pixels show it
_NETWORK = {"links": [{"between": ["deidentifier", name]} for name in ("archive", "researcher")]}


def run(folder: Path, console: Console) -> list[Check]:
    with Stage(folder, Path(__file__).with_suffix(".yaml")) as stage:
        network = folder / "network.json"
        network.write_text(json.dumps(_NETWORK, indent=2) + "\n")
        agent = stage.transformer("deidentifier", "deidentify", "--uid-key", folder / "uid.key")
        stage.gateway("deidentifier", upstream=agent, peers=stage.urls("archive", "researcher"), network=network)
        stage.gateway("researcher", upstream=stage.agent("researcher"))
        stage.wait()
        console.print("\n  archive --> deidentifier --> researcher")
        checks = asyncio.run(_story(stage, network))
    for line in dict.fromkeys((folder / "logs" / "deidentifier-agent.log").read_text().splitlines()):
        if line.startswith("deidentify refuses"):
            console.print(f"  Skipped, since {line}", markup=False, soft_wrap=True)
    return checks


async def _story(stage: Stage, network: Path) -> list[Check]:
    ecg, ultrasound = (
        Part(raw=(_SAMPLES / name).read_bytes(), media_type="application/dicom")
        for name in ("waveform_ecg.dcm", "examples_rgb_color.dcm")
    )
    direct = await _share(stage, ecg, peers=stage.urls("researcher"))
    planned = {"peers": stage.urls("deidentifier"), "network": network}
    got = [await _share(stage, part, **planned) for part in (ecg, ultrasound, Part(text=NOTE))]
    given, released = sum(isinstance(each, Part) for each in got), len(entries(stage.home, "deidentifier", "release"))
    return [
        Check(
            "A researcher is refused the ECG as it is",
            isinstance(direct, Refused) and "reader.not-allowed" in direct.rules,
            str(direct) if isinstance(direct, Refused) else "it arrived",
        ),
        _ecg(ecg, got[0]),
        _unless_skipped("ultrasound", got[1]) or _ultrasound(ultrasound, got[1]),
        _unless_skipped("note", got[2]) or _note(got[2]),
        Check("Each release is in the audit log", given == released > 0, f"{given} parts, {released} releases"),
    ]


async def _share(stage: Stage, part: Part, **settings: Any) -> Part | Refused:
    """Return what the researcher's agent got."""
    transport = partseal.PartsealTransport(home=stage.home, name="archive", **settings)
    async with httpx.AsyncClient(transport=transport) as http:
        response = await try_to_send(http, "partseal://researcher/", [part], {"purpose_of_use": "research"})
    return refusal_of(response) or received(stage.folder, "researcher")[-1].parts[0]


def _unless_skipped(name: str, got: Part | Refused) -> Check | None:
    if isinstance(got, Refused) and got.rule == "transform.not-installed":
        return Check(f"The {name} is refused, as it cannot be cleaned here", True, str(got))
    return None


def _ecg(sent: Part, got: Part | Refused) -> Check:
    claim = "The researcher gets the ECG without its identifiers"
    if isinstance(got, Refused):
        return Check(claim, False, str(got))
    old, new = (pydicom.dcmread(BytesIO(each.raw)) for each in (sent, got))
    identifiers = (old.PatientID, old.PatientBirthDate, old.StudyDate, old.StudyInstanceUID, old.InstitutionName)
    left = sum(each.encode() in got.raw for each in identifiers)
    same = new.WaveformSequence[0].WaveformData == old.WaveformSequence[0].WaveformData
    seen = f"{left} of {len(identifiers)} values left; the trace is {'the same' if same else 'changed'}"
    return Check(claim, same and not left and new.PatientIdentityRemoved == "YES", seen)


def _ultrasound(sent: Part, got: Part | Refused) -> Check:
    claim = "The text in the ultrasound's pixels is gone"
    if isinstance(got, Refused):
        return Check(claim, False, str(got))
    old, new = (pydicom.dcmread(BytesIO(each.raw)).pixel_array for each in (sent, got))
    held = old[_HOSPITALS_NAME].any() and not new[_HOSPITALS_NAME].any()
    return Check(claim, bool(held), f"{(old != new).mean():.0%} of the pixels changed")


def _note(got: Part | Refused) -> Check:
    text = str(got) if isinstance(got, Refused) else got.text
    held = "metoprolol 25 mg" in text and not any(each in text for each in ("Maria", "Alvarez", "03/14"))
    return Check("The note arrives without the name and the date", held, text)
