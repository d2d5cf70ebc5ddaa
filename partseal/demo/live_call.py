"""Speech streams through a routing node to one listener and not another, until a revocation cuts it off."""

import asyncio
import base64
import time
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from uuid import uuid4

import httpx
from a2a.client import ClientConfig, create_client
from a2a.types import Message, Part, Role, SendMessageRequest
from a2a.utils.errors import A2AError
from rich.console import Console

import partseal
from partseal.demo.checks import Check
from partseal.demo.evidence import entries, logs_verify
from partseal.demo.live_call_agent import FRAMES_OF_A_WORD, WORDS, speech
from partseal.demo.stage import Stage
from partseal.keys.authority.operations import AuthorityAdmin

SPEAKER, ROUTER, LISTENER, OUTSIDER = "physician", "core-gateway", "radiologist", "billing"

_BEFORE_REVOKING = 6 * FRAMES_OF_A_WORD


@dataclass
class _Heard:
    frames: list[bytes] = field(default_factory=list)
    words: str = ""
    error: str = ""
    seconds_after_revoking: float | None = None


def run(folder: Path, console: Console) -> list[Check]:
    with Stage(folder) as stage:
        stage.start("agent", "partseal.demo.live_call_agent", stage.port("agent"))
        stage.gateway(SPEAKER, upstream=stage.url("agent", "http"))
        stage.start(ROUTER, "partseal.demo.wiretap", stage.settings(ROUTER, peers=stage.urls(SPEAKER)), folder / "seen")
        stage.wait()
        console.print("\nA live call: 20 ms frames of sound, with captions.\n")
        console.print("  physician --> core-gateway --+--> radiologist (a clinician, until it is revoked)")
        console.print("                               +--> billing     (no clinician)")
        refused, heard = asyncio.run(_listen(stage, OUTSIDER)), asyncio.run(_listen(stage, LISTENER))
    count, late = len(heard.frames), heard.seconds_after_revoking
    spoken = [*islice(chain.from_iterable(frames for _, frames in speech()), count)]
    return [
        Check(
            "The radiologist hears each frame, in order",
            count >= _BEFORE_REVOKING and heard.frames == spoken,
            f"{count} frames, {count / 50:.1f} s of sound",
        ),
        _unread(folder, spoken),
        Check(
            "Billing is refused before the first frame",
            not refused.frames and "reader.not-allowed" in refused.error,
            refused.error or "no refusal",
        ),
        Check(
            "A revocation cuts the call off in mid-sentence",
            late is not None and bool(heard.error) and count < WORDS * FRAMES_OF_A_WORD,
            f'"{heard.words.strip()}..." and {late or 0:.1f} s after the revocation: {heard.error or "no error"}',
        ),
        _counted(stage, count),
        logs_verify(stage.home, [SPEAKER, ROUTER, LISTENER, OUTSIDER]),
    ]


async def _listen(stage: Stage, name: str) -> _Heard:
    """Call the speaker with the stock client. Whoever hears enough of it is revoked."""
    heard, revoked = _Heard(), None
    message = Message(
        message_id=str(uuid4()),
        role=Role.ROLE_USER,
        parts=[Part(text="Go ahead, I am listening.")],
        metadata={"purpose_of_use": "treatment"},
    )
    edge = partseal.PartsealTransport(home=stage.home, name=name, peers=stage.urls(ROUTER), routes={SPEAKER: [ROUTER]})
    async with httpx.AsyncClient(transport=edge, timeout=120) as http:
        client = await create_client(f"partseal://{SPEAKER}", ClientConfig(httpx_client=http))
        try:
            async for event in client.send_message(SendMessageRequest(message=message)):
                for part in event.artifact_update.artifact.parts:
                    heard.words += part.text
                    heard.frames += [part.raw] if part.raw else []
                if revoked is None and len(heard.frames) >= _BEFORE_REVOKING:
                    with AuthorityAdmin(stage.home) as admin:
                        admin.revoke(name)
                    revoked = time.monotonic()
        except A2AError as error:
            heard.error = str(error).partition(" (the agent did run")[0]
        heard.seconds_after_revoking = revoked and time.monotonic() - revoked
    return heard


def _unread(folder: Path, spoken: list[bytes]) -> Check:
    seen = b"".join(path.read_bytes() for path in sorted((folder / "seen").iterdir()))
    leaked = any(each[300:348] in seen or base64.b64encode(each[300:348]) in seen for each in spoken)
    return Check(
        "The routing node cannot hear it",
        len(seen) > sum(map(len, spoken)) > 0 and not leaked,
        f"{'some' if leaked else 'none'} of the sound is in the {len(seen):,} bytes that it carried",
    )


def _counted(stage: Stage, heard: int) -> Check:
    replies = [each for each in entries(stage.home, ROUTER, "decision") if each["direction"] == "reply"]
    chunks = sum(each["detail"]["chunks"] for each in entries(stage.home, ROUTER, "stream-end"))
    return Check(
        "Its log has the call's start, its changes and a count",
        chunks >= heard and len(replies) < _BEFORE_REVOKING / 4,
        f"{len(replies)} decisions on replies, and {chunks} chunks counted",
    )
