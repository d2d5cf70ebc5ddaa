"""A text, a photo and a voice note reach a help desk, by way of vendors who see only what their jobs need."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.resources import files
from io import BytesIO
from pathlib import Path

import httpx
from a2a.types import Part
from aiohttp import web
from PIL import Image, ImageChops, ImageDraw, ImageStat
from rich.console import Console

import partseal
from partseal.content.regions import Region
from partseal.demo.agents import received, send
from partseal.demo.checks import Check
from partseal.demo.evidence import entries, logs_verify, refusal_of, try_to_send
from partseal.demo.speech import mostly_says, spoken, start_transcriber
from partseal.demo.stage import Stage

CARD = "4111 1111 1111 1111"
TEXT = f"I am locked out of my account. Here is my photo. My card is {CARD}."
WORDS = "Hello. I cannot open my account. Please call me back today."
FACE = Region("face", 170, 60, 110, 125)
READERS = ("support", "fraud-team")
TRANSFORMERS = ("thumbnailer", "transcriber")
THUMBNAIL = 256

_LANCZOS = Image.Resampling.LANCZOS
_NETWORK = {
    "links": [{"between": ["front-door", name]} for name in ("customer-app", *READERS, *TRANSFORMERS)],
    "accepts": {name: ["text/*", "image/*"] for name in READERS},
    "limits": {name: [{"media": "image/*", "max-width": THUMBNAIL, "max-height": THUMBNAIL}] for name in READERS},
}


def run(folder: Path, console: Console) -> list[Check]:
    voice = spoken(WORDS, folder / "voice-note.wav")
    # NASA's portrait of Eileen Collins, which is in the public domain.
    photo = files("skimage").joinpath("data", "astronaut.png").read_bytes()
    (folder / "network.json").write_text(json.dumps(_NETWORK, indent=2) + "\n")
    with Stage(folder, Path(__file__).with_suffix(".yaml")) as stage:
        start_transcriber(stage)
        stage.transformer("thumbnailer", "resize")
        for name in TRANSFORMERS:
            stage.gateway(name, upstream=stage.url(f"{name}-window", "http"), peers=stage.urls("front-door"))
        for name in READERS:
            stage.gateway(name, upstream=stage.agent(name))
        stage.gateway("front-door", peers=stage.urls(*READERS, *TRANSFORMERS))
        console.print(f"\n{stage.wait()} processes on loopback. The readers take text and small pictures only.\n")
        console.print("  customer-app --> front-door --+--> support      (may not see faces)")
        console.print("                     |    |     +--> fraud-team   (may)")
        console.print("           thumbnailer    transcriber")
        refusals = asyncio.run(_story(stage, photo, voice))
    pictures = {"customer-app": _picture(photo), "thumbnailer": _picture(_given(stage, "thumbnailer")[0].raw)}
    pictures |= {name: _picture(_given(stage, name)[1].raw) for name in READERS}
    _save(pictures, folder / "pictures")
    return [
        *_faces(pictures),
        *_words(stage, voice),
        _receipts(stage),
        *refusals,
        logs_verify(stage.home, ["customer-app", "front-door", *READERS, *TRANSFORMERS]),
    ]


async def _story(stage: Stage, photo: bytes, voice: bytes) -> list[Check]:
    picture = Part(raw=photo, media_type="image/png", metadata={"regions": [FACE._asdict()]})
    recording = Part(raw=voice, media_type="audio/wav")
    transport = partseal.PartsealTransport(
        home=stage.home, name="customer-app", peers=stage.urls("front-door"), network=stage.folder / "network.json"
    )
    async with (
        _window(stage, "thumbnailer"),
        _window(stage, "transcriber"),
        httpx.AsyncClient(transport=transport) as http,
    ):
        for name in READERS:
            await send(http, f"partseal://{name}", [Part(text=TEXT), picture, recording], {})
        checks = []
        torn = Part(raw=photo[:9000], media_type="image/png", metadata={"regions": [FACE._asdict()]})
        for claim, part, operation, rule in (
            ("The thumbnailer may do nothing but resize", picture, "describe", "transform.not-permitted"),
            ("The thumbnailer cannot be given the voice note", recording, "resize", "transform.not-permitted"),
            ("A torn photo is refused, with the reason", torn, "resize", "image.malformed"),
        ):
            response = await try_to_send(http, "partseal://thumbnailer/", [part], {"transform": {"op": operation}})
            refusal, jobs = refusal_of(response), len(received(stage.folder, "thumbnailer"))
            held = refusal is not None and rule in refusal.rules and jobs == len(READERS)
            checks.append(Check(claim, held, f"{response.status_code} {refusal}"))
        return checks


@asynccontextmanager
async def _window(stage: Stage, name: str) -> AsyncIterator[None]:
    """Stand between a transformer's gateway and its agent, which keeps nothing, and save what the agent is given."""

    async def pass_on(request: web.Request) -> web.Response:
        call = await request.json()
        with (stage.folder / "received" / f"{name}.jsonl").open("a") as kept:
            kept.write(json.dumps(call["params"]["message"]) + "\n")
        async with httpx.AsyncClient(trust_env=False, timeout=300, headers={"a2a-version": "1.0"}) as http:
            answer = await http.post(stage.url(f"{name}-agent", "http"), json=call)
        return web.Response(status=answer.status_code, body=answer.content, content_type="application/json")

    app = web.Application(client_max_size=16 << 20)
    app.router.add_post("/", pass_on)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", stage.port(f"{name}-window")).start()
        yield
    finally:
        await runner.cleanup()


def _faces(pictures: dict[str, Image.Image]) -> list[Check]:
    small = pictures["customer-app"].resize((THUMBNAIL, THUMBNAIL), _LANCZOS)
    colours = {name: len(_face(picture).getcolors(1 << 24) or ()) for name, picture in pictures.items()}
    seen = {
        name: f"{picture.width} by {picture.height}, with {colours[name]:,} colour(s) in the face"
        for name, picture in pictures.items()
    }
    off = max(ImageStat.Stat(ImageChops.difference(_face(pictures["fraud-team"]), _face(small))).mean)
    return [
        Check(
            "The thumbnailer gets the photo with the face filled",
            colours["thumbnailer"] == 1 < colours["customer-app"],
            seen["thumbnailer"],
        ),
        Check(
            "Support gets a thumbnail with the face filled",
            colours["support"] == 1 and pictures["support"].size == small.size,
            seen["support"],
        ),
        Check(
            "The fraud team gets the thumbnail with the face put back",
            off < 1 and pictures["fraud-team"].size == small.size,
            f"{seen['fraud-team']}, {off:.2f} of 255 from a plain resize",
        ),
    ]


def _words(stage: Stage, voice: bytes) -> list[Check]:
    heard = [part for sent in received(stage.folder, "transcriber") for part in sent.parts]
    texts, transcripts = ([_given(stage, name)[index].text for name in READERS] for index in (0, 2))
    return [
        Check(
            "The text arrives without its card number",
            all(CARD not in each and "locked out" in each for each in texts),
            texts[0],
        ),
        Check(
            "The transcriber gets the voice note and nothing else",
            [part.raw for part in heard] == [voice] * len(READERS),
            f"{len(heard)} jobs of {len(voice):,} bytes",
        ),
        Check(
            "The readers get its words, and no sound",
            all(mostly_says(each, WORDS) for each in transcripts),
            transcripts[0],
        ),
    ]


def _receipts(stage: Stage) -> Check:
    permits = {entry["detail"]["permit"] for entry in entries(stage.home, "customer-app", "permit")}
    receipts = [entry["detail"] for name in TRANSFORMERS for entry in entries(stage.home, name, "receipt")]
    deleted = {receipt["permit"] for receipt in receipts if receipt["deleted"]}
    return Check(
        "Each permit has a receipt that claims deletion",
        permits == deleted and len(permits) == len(READERS) * len(TRANSFORMERS),
        f"{len(permits)} permits, {len(permits & deleted)} such receipts",
    )


def _save(pictures: dict[str, Image.Image], folder: Path) -> None:
    """Save what each party saw, and all of them side by side at their own sizes."""
    folder.mkdir()
    gap, caption = 16, 36
    width = sum(picture.width + gap for picture in pictures.values()) + gap
    sheet = Image.new("RGB", (width, max(picture.height for picture in pictures.values()) + caption + gap), "white")
    left = gap
    for name, picture in pictures.items():
        picture.save(folder / f"{name}.png")
        ImageDraw.Draw(sheet).text((left, 8), name, "black", font_size=20)
        sheet.paste(picture, (left, caption))
        left += picture.width + gap
    sheet.save(folder / "side-by-side.png")


def _given(stage: Stage, name: str) -> list[Part]:
    return [*received(stage.folder, name)[0].parts]


def _picture(data: bytes) -> Image.Image:
    return Image.open(BytesIO(data)).convert("RGB")


def _face(picture: Image.Image) -> Image.Image:
    """Return the face less its rim, where scaling mixes it with what is around it."""
    x, y, w, h = (side * picture.width // 512 for side in FACE[1:])
    return picture.crop((x + 4, y + 4, x + w - 4, y + h - 4))
