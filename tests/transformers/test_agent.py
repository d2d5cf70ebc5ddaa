import asyncio
import base64
import gc
import subprocess
import sys
from contextlib import contextmanager
from importlib.util import find_spec

import httpx
import pytest
from a2a import types as a2a
from a2a.client import create_client

from partseal.content.regions import Region, cut, restore
from partseal.routing.registry import read_card
from partseal.transformers.agent import build_app
from partseal.transformers.jobs import JobLimits, Jobs
from partseal.transformers.operations import BUNDLED
from tests.support.media import FACE, decoded, encoded, photo, recording
from tests.support.programs import ROOT, free_port, missing, program, serving


@contextmanager
def started(*arguments):
    port = free_port()
    command = [sys.executable, "-m", "partseal", "transformer", *arguments, "--listen", f"127.0.0.1:{port}"]
    options = {"base_url": f"http://127.0.0.1:{port}", "timeout": 240, "trust_env": False}
    with serving(command, port, cwd=ROOT), httpx.Client(**options) as client:
        yield client


@pytest.fixture(scope="module")
def agent():
    with started("resize", "transcode", "keyframes") as client:
        yield client


def raw(data, media_type, **more):
    return {"raw": base64.b64encode(data).decode(), "mediaType": media_type, **more}


def call(client, method, parameters):
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": parameters}
    return client.post("/", json=body, headers={"A2A-Version": "1.0"})


def send(client, transform, *parts):
    message = {"messageId": "m", "role": "ROLE_USER", "parts": parts, "metadata": {"transform": transform}}
    return call(client, "SendMessage", {"message": message})


def outputs(reply):
    return reply.json()["result"]["message"]["parts"]


def test_the_card_says_what_each_operation_takes_and_gives(agent):
    card = agent.get("/.well-known/agent-card.json").json()
    skills = {skill["id"]: skill for skill in card["skills"]}
    assert [*skills] == ["resize", "transcode", "keyframes"]
    assert "video/mp4" in skills["keyframes"]["inputModes"]
    assert skills["keyframes"]["outputModes"] == ["image/jpeg", "image/png"]
    assert {"image/png", "video/mp4"} <= {*card["defaultInputModes"]}
    registered = read_card(card)
    assert registered.can_convert("keyframes", "video/webm", "image/jpeg")
    assert not registered.can_convert("resize", "video/webm", "image/jpeg")


async def test_the_stock_client_gets_a_thumbnail_into_which_the_face_goes_back(agent):
    filled, (patch,) = cut(encoded(photo()), [Region(**FACE)])
    message = a2a.Message(message_id="m", role=a2a.Role.ROLE_USER, parts=[a2a.Part(raw=filled)])
    message.metadata.update({"transform": {"op": "resize", "width": 128, "height": 128}})
    async with await create_client(str(agent.base_url)) as client:
        (reply,) = [each async for each in client.send_message(a2a.SendMessageRequest(message=message))]
    (part,) = reply.message.parts
    assert part.media_type == "image/png"
    assert decoded(part.raw).getpixel((56, 30)) == (128, 128, 128)
    expected = photo().resize((128, 128), 1).getpixel((56, 30))
    assert decoded(restore(part.raw, [patch.data])).getpixel((56, 30)) == expected


def test_each_output_states_its_real_type(agent):
    transform = {"op": "Transcode", "params": {"format": "webp"}}
    assert [part["mediaType"] for part in outputs(send(agent, transform, raw(encoded(photo()), "image/jpg")))] == [
        "image/webp"
    ]
    frames = outputs(send(agent, "keyframes", raw(recording("mp4", video="libx264"), "video/mp4")))
    assert [part["mediaType"] for part in frames] == ["image/jpeg"] * 2


def test_a_job_that_cannot_be_done_is_an_error_with_its_cause(agent):
    picture, video = raw(encoded(photo()), "image/png"), raw(recording("mp4", video="libx264"), "video/mp4")
    for transform, parts, cause in [
        ("resize", [video], "resize takes image/png"),
        ("resize", [picture, picture], "exactly one part"),
        ("resize", [{"url": "https://example.invalid/a.png", "mediaType": "image/png"}], "not a URL"),
        ("resize", [raw(encoded(photo())[:999], "image/png")], "image.malformed"),
        ("transcribe", [picture], "one of: resize, transcode, keyframes"),
        (None, [picture], "transform.op"),
    ]:
        assert cause in send(agent, transform, *parts).json()["error"]["message"]


async def test_no_input_stays_in_the_agent_whether_its_job_succeeds_or_fails():
    picture = encoded(photo().resize((37, 37)))
    async with Jobs([BUNDLED["resize"]], JobLimits()) as jobs:
        app = build_app([BUNDLED["resize"]], jobs, "http://agent/")
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://agent") as client:
            assert outputs(await send(client, {"size": 8}, raw(picture, "image/png")))
            assert "error" in (await send(client, {"size": 0}, raw(picture, "image/png"))).json()
            assert not (await call(client, "ListTasks", {})).json()["result"].get("tasks")
        await asyncio.sleep(0.2)
        gc.collect()
        kinds = (a2a.Message, a2a.Task, a2a.SendMessageRequest, a2a.Part)
        held = {
            id(each): each for holder in gc.get_objects() for each in gc.get_referents(holder) if type(each) in kinds
        }
        assert not [type(each) for each in held.values() if picture in each.SerializeToString()]


def test_a_function_of_ones_own_is_a_transformer():
    with started("tests.support.transformer_functions:shout", "--takes", "text/*", "--gives", "text/plain") as agent:
        assert outputs(send(agent, {"op": "shout", "times": 2}, {"text": "ab"})) == [
            {"text": "ABAB", "mediaType": "text/plain"}
        ]


def test_whisper_transcribes_speech():
    if not find_spec("torch"):
        missing("the speech extra: run make speech")

    def spoken(text):
        return subprocess.run(
            [program("espeak-ng"), "-s", "140", "--stdout", text], capture_output=True, check=True
        ).stdout

    speech = spoken("Hello. I would like to change my address. Thank you very much.")
    with started("transcribe", "--model", "openai/whisper-tiny") as agent:
        (part,) = outputs(send(agent, {"op": "transcribe"}, raw(speech, "audio/x-wav")))
        assert part["mediaType"] == "text/plain"
        assert "change my address" in part["text"].lower()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["blur"], "unknown operation 'blur'"),
        (["resize", "--listen", "agent.example.invalid:9000"], "loopback"),
        (["resize", "--listen", "0.0.0.0:0"], "loopback"),
        (["resize", "--model", "x"], "only for transcribe"),
        (["mine:blur"], "--takes"),
        (["resize", "--takes", "png"], "no media type"),
    ],
)
def test_bad_usage_names_its_cause(partseal, arguments, cause):
    ran = partseal("transformer", *arguments)
    assert ran.code == 2
    assert cause in ran.err
