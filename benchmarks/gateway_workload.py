"""What the gateway benchmark sends, what must come back, and the policies that judge it."""

import json
import os
import random
from base64 import b64encode
from copy import deepcopy
from io import BytesIO
from pathlib import Path
from uuid import uuid4

import orjson
from PIL import Image
from ruamel.yaml import YAML

HOSPITAL = Path(__file__).parents[1] / "tests" / "support" / "hospital.yaml"
_USUAL = YAML(typ="safe").load(HOSPITAL)
USUAL_PRINCIPALS, USUAL_DECLARATIONS = len(_USUAL["principals"]), len(_USUAL["modalities"])

NOTE = (
    "Patient is a 67-year-old woman seen on 2026-03-14 for a slow-healing wound on the left shin, 3.2 cm across, with "
    "mild redness and no fever. She takes metformin 500 mg twice a day. Please review the photo and advise on dressing."
)
VITALS = {"pulse": 78, "pressure": "132/84", "temperature": 36.9, "allergies": ["penicillin"], "ward": "B2"}
FINDING = (
    "The wound shows early granulation and no sign of deep infection. Clean it with saline, use a foam dressing, and "
    "change that every 3 days. Review in 2 weeks, or sooner if the redness spreads."
)


def picture(side: int) -> dict:
    """Return a part that holds a real PNG of noise, which takes three bytes a pixel."""
    out = BytesIO()
    Image.frombytes("RGB", (side, side), random.Random(side).randbytes(3 * side * side)).save(
        out, "PNG", compress_level=0
    )
    return {"raw": b64encode(out.getvalue()).decode(), "mediaType": "image/png", "filename": "wound.png"}


SMALL = [{"text": NOTE}, {"data": VITALS}, picture(8)]
UNDECLARED = [*SMALL[:2], {"raw": b64encode(b"%PDF-1.7\n%%EOF").decode(), "mediaType": "application/pdf"}]
WITH_SSN = [{"text": f"{NOTE} SSN 123-45-6789."}, *SMALL[1:]]


def large() -> list[dict]:
    return [*SMALL[:2], picture(1826)]


def new_message(parts: list[dict]) -> dict:
    metadata = {"purpose_of_use": "treatment", "patient_id": f"MRN-{random.randrange(10**7):07}"}
    return {"messageId": str(uuid4()), "role": "ROLE_USER", "parts": parts, "metadata": metadata}


def request_of(message: dict) -> bytes:
    return orjson.dumps({"jsonrpc": "2.0", "id": str(uuid4()), "method": "SendMessage", "params": {"message": message}})


def reply_to(request: bytes) -> bytes:
    """Return what an a2a-sdk agent would: a finished task, with the request in its history and one artifact."""
    call, fresh = orjson.loads(request), os.urandom(48).hex()
    task, context, artifact = (
        f"{fresh[at : at + 8]}-{fresh[at + 8 : at + 12]}-4{fresh[at + 13 : at + 16]}-a{fresh[at + 17 : at + 20]}-"
        f"{fresh[at + 20 : at + 32]}"
        for at in (0, 32, 64)
    )
    result = {
        "id": task,
        "contextId": context,
        "status": {"state": "TASK_STATE_COMPLETED", "timestamp": "2026-03-14T09:30:00.123456Z"},
        "artifacts": [{"artifactId": artifact, "parts": [{"text": FINDING}]}],
        "history": [{**call["params"]["message"], "contextId": context, "taskId": task}],
    }
    return orjson.dumps({"result": {"task": result}, "id": call["id"], "jsonrpc": "2.0"})


def check_reply(message: dict, status: int, body: bytes, *, echo: bool = False) -> None:
    """Raise unless this is the whole answer to that very message."""
    task = orjson.loads(body).get("result", {}).get("task") if status == 200 else None
    if not task or not (
        task["status"]["state"] == "TASK_STATE_COMPLETED"
        and task["history"][0]["messageId"] == message["messageId"]
        and task["history"][0]["parts"] == message["parts"]
        and task["artifacts"][0]["parts"] == (message["parts"] if echo else [{"text": FINDING}])
    ):
        raise RuntimeError(f"a wrong answer, with status {status}: {body[:300]!r}")


def write_grown_policy(path: Path, clinics: int, studies: int = 0) -> list[str]:
    """Write the hospital's policy with more principals and declarations, no two alike, and return those principals."""
    policy = deepcopy(_USUAL)
    names = [f"clinic-{number}" for number in range(clinics)]
    for number, name in enumerate(names):
        attributes = {"org": "mercy", "role": "clinician", "clearance": "high", "certified": "hipaa"}
        policy["principals"][name] = attributes | {"team": f"t{number % 50}", "site": f"s{number // 50}"}
    media = ["text/*", "application/json", "image/png", "audio/*"]
    for number in range(studies):
        declaration = {
            "match": {"media": media[number % 4], "category": f"study-{number}"},
            "confidentiality": "moderate",
            "readers": f"org:mercy AND (team:t{number % 50} OR site:s0)",
        }
        if number % 4 == 0:
            word = "".join(random.Random(number).choices("abcdefghiklmnoprstuvw", k=9))
            declaration["filter"] = {"action": "redact", "words": [f"trial {word}"], "detectors": "us-ssn"}
        policy["modalities"][f"study-{number}"] = declaration
    path.write_text(json.dumps(policy))
    return names
