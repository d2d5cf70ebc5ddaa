"""Live sound and video as A2A artifacts: the shortcut for later chunks, frames between nodes, and a stream's end."""

import asyncio
import base64
import json
import random
import struct
from functools import partial

import pytest

import partseal
from partseal.adapters.asgi import respond
from partseal.crypto import live
from partseal.keys.authority.operations import AuthorityAdmin
from partseal.model.errors import Unavailable
from partseal.node import driver, shortcuts
from partseal.node.call import Call
from partseal.node.exchange import Outgoing
from tests.support.network import (
    SCAN,
    artifact_update,
    content_of,
    edit_policy,
    events_of,
    message,
    raw,
    rpc,
    status_update,
    text,
)
from tests.support.streams import TASK, WITH_CARDS, chunks_of, joined, stream


def sound(count, seed=0):
    noise = random.Random(seed)
    return [noise.randbytes(640) for _ in range(count)]


def updates(parts, artifact="a"):
    made = [artifact_update(TASK, [part], append=bool(number)) for number, part in enumerate(parts)]
    for each in made:
        each["artifactUpdate"]["artifact"]["artifactId"] = artifact
    return made


def speaking(frames, media_type="audio/pcm"):
    return [{"task": TASK}, *updates([raw(each, media_type) for each in frames]), status_update(TASK)]


def last_error(events):
    return events[-1].get("error", {}).get("message", "")


@pytest.fixture
def staged(monkeypatch):
    """The names of the nodes that took a stream's event through the stages, once for each."""
    names, decide = [], driver.decide

    async def counting(call, labelled, to):
        names.extend([call.node.name] * (call.leg.direction == "reply"))
        return await decide(call, labelled, to)

    monkeypatch.setattr(driver, "decide", counting)
    return names


async def routed(net, change=lambda body: body, speaker="physician", listener="radiologist"):
    """Return an agent, and a listener behind a routing node. `change` takes each piece that that node sends back."""

    def wrap(app):
        async def changing(scope, receive, send):
            async def changed(event):
                await send({**event, "body": change(event["body"])} if event.get("body") else event)

            await app(scope, receive, changed)

        return changing

    agent = await net.edge(speaker)
    await net.gateway("core-gateway", speaker, wrap=wrap)
    return agent, net.sealing(listener, speaker, "core-gateway")


def frames_in(body):
    found = []
    while body[:1] == bytes([live.MARK]):
        end = live.OVERHEAD + int.from_bytes(body[1:5])
        found, body = [*found, live.Frame.from_bytes(body[:end])], body[end:]
    return found


async def test_a_call_is_decided_at_its_start_and_counted_at_its_end(net, connect, staged):
    agent, client = await connect("radiologist", "physician")
    frames = sound(200)
    for calls, media_type in enumerate(["audio/pcm", "audio/L16;rate=16000", "audio/opus", "audio/PCMU"], 1):
        agent.script = lambda call, media_type=media_type: speaking(frames, media_type)
        parts = chunks_of(events_of(await client.post("/", json=stream())))
        assert [*map(content_of, parts)] == frames and {part["mediaType"] for part in parts} == {media_type}
        for name in {*staged}:
            assert staged.count(name) <= 6 * calls
            assert len([each for each in await net.entries(name) if each["direction"] == "reply"]) <= 3 * calls
            assert [end["detail"]["chunks"] for end in await net.entries(name, "stream-end")] == [200] * calls


async def test_a_routing_node_carries_numbered_frames_that_it_cannot_read(net):
    wire = []
    agent, client = await routed(net, lambda body: wire.append(body) or body)
    spoken = sound(50)
    agent.script = lambda call: speaking(spoken)
    assert len(chunks_of(events_of(await client.post("/", json=stream())))) == 50
    frames = [frame for body in wire for frame in frames_in(body)]
    assert len(frames) == 47 and len({frame.continues for frame in frames}) == 1
    assert [frame.sequence for frame in frames] == sorted({frame.sequence for frame in frames})
    assert min(frame.time for frame in frames) > 1e12 and max(len(frame.encoded) for frame in frames) < 900
    assert not any(each[:24] in b"".join(wire) for each in spoken)


def flipped(frame, place):
    data = bytearray(frame.encoded)
    data[place] ^= 1
    return bytes(data)


def renumbered(frame):
    return frame.encoded[:9] + (frame.sequence + 1).to_bytes(8) + frame.encoded[17:]


DAMAGE = {
    "dropped": (lambda frame, before: b"", "reply.mismatch"),
    "repeated": (lambda frame, before: before.encoded + frame.encoded, "reply.mismatch"),
    "reordered": (lambda frame, before: renumbered(frame) + frame.encoded, "reply.mismatch"),
    "renumbered": (lambda frame, before: renumbered(before), "signature.invalid"),
    "time": (lambda frame, before: flipped(frame, 32), "signature.invalid"),
    "body": (lambda frame, before: flipped(frame, 200), "signature.invalid"),
    "signature": (lambda frame, before: flipped(frame, -1), "signature.invalid"),
    "of-no-packet": (lambda frame, before: flipped(frame, 17), "reply.mismatch"),
    "oversize": (lambda frame, before: flipped(frame, 1), "format.too-large"),
}


async def test_a_damaged_frame_ends_the_stream_and_nothing_after_it_is_heard(net):
    def change(body):
        out = []
        for frame in frames_in(body):
            seen.append(frame)
            out.append(harm(frame, seen[-2]) if len(seen) == 10 else frame.encoded)
        return b"".join(out) if out else body

    agent, client = await routed(net, change)
    spoken = sound(13)
    agent.script = lambda call: speaking(spoken)
    for damage, (harm, rule) in DAMAGE.items():  # noqa: B007
        seen = []
        events = events_of(await client.post("/", json=stream()))
        assert rule in last_error(events) and [*map(content_of, chunks_of(events))] == spoken[:12], damage


async def test_a_cut_off_end_is_noticed(net):
    seen = []

    def cut(body):
        seen.extend(frames := frames_in(body))
        return body if frames or not seen else b""

    agent, client = await routed(net, cut)
    agent.script = lambda call: speaking(sound(20))
    assert "reply.cut-short" in last_error(events_of(await client.post("/", json=stream())))


async def test_a_routing_node_passes_on_no_frame_with_a_bad_signature(net, monkeypatch):
    seal, wire = live.FrameSealer.seal, []

    def badly(self, part, continues, sequence, now):
        frame = seal(self, part, continues, sequence, now)
        return frame._replace(encoded=flipped(frame, -1)) if frame.sequence > continues + 5 else frame

    monkeypatch.setattr(live.FrameSealer, "seal", badly)
    monkeypatch.setattr("partseal.node.replies._HEARTBEAT", 1e9)
    agent, client = await routed(net, lambda body: wire.extend(frames_in(body)) or body)
    agent.script = lambda call: speaking(sound(20))
    await client.post("/", json=stream())
    assert len(wire) == 5 and (await net.entries("core-gateway"))[-1]["rules"] == ["signature.invalid"]


async def test_speech_pictures_and_text_share_a_stream_and_each_keeps_its_own_label(net, staged):
    edit_policy(net, "modalities:", "modalities:\n  film: {match: {media: video/h264}, readers: 'org:mercy'}")
    agent, client = await routed(net)
    runs = {
        "speech": [raw(each, "audio/pcm") for each in sound(30)],
        "film": [raw(each * 20, "video/h264") for each in sound(30, seed=1)],
        "words": [text("word ")] * 30,
    }
    mixed = [each for three in zip(*(updates(runs[name], name) for name in runs), strict=True) for each in three]
    agent.script = lambda call: [{"task": TASK}, *mixed, status_update(TASK)]
    events = events_of(await client.post("/", json=stream()))
    assert [event["result"] for event in events[1:-1]] == mixed and staged.count("radiologist") < 20
    (end,) = await net.entries("core-gateway", "stream-end")
    assert sorted(part["label"]["declarations"] for part in end["parts"]) == [["film"], ["text"], ["voice"]]


async def test_more_runs_than_a_node_keeps_still_arrive(net):
    agent, client = await routed(net)
    runs = [updates([raw(each, "audio/pcm") for each in sound(6, number)], f"a{number}") for number in range(20)]
    mixed = [*runs[0][:5], *(each for turn in zip(*runs[1:], strict=True) for each in turn), runs[0][5]]
    agent.script = lambda call: [{"task": TASK}, *mixed]
    assert [event["result"] for event in events_of(await client.post("/", json=stream()))[1:]] == mixed


ODD_CHUNKS = {
    "scan": SCAN,
    "pdf": b"%PDF-1.7\n%%EOF",
    "prose": b"my number is 536-90-4399, thank you",
    "among-samples": sound(1)[0] + b" 536-90-4399 " + sound(1)[0],
    "card": sound(1)[0] + b" 4111 1111 1111 1111 " + sound(1)[0],
    "empty": b"",
}
TOKENS = [
    "the ",
    "pro",
    "ject ",
    "night",
    "ingale",
    " 536",
    "-90-",
    "4399",
    " 4111 1111",
    " 1111 1111 ",
    "é",
    "\n",
    '"',
]


async def with_and_without_the_shortcut(net, connect, monkeypatch, *scripts):
    agent, client = await connect("radiologist", "physician")

    async def outcomes():
        found = []
        for script in scripts:
            agent.script = lambda call, script=script: script
            events = events_of(await client.post("/", json=stream()))
            found.append((chunks_of(events), last_error(events).partition(" (audit")[0][:60]))
        return found

    short = await outcomes()
    monkeypatch.setattr(shortcuts.EventShortcut, "take", lambda *_: None)
    assert short == await outcomes()
    return short


async def test_an_odd_chunk_in_a_call_fares_as_it_would_in_the_stages(net, connect, monkeypatch):
    edit_policy(net, "modalities:", WITH_CARDS)
    scripts = [speaking([*sound(8), odd, *sound(3)]) for odd in ODD_CHUNKS.values()]
    found = dict(zip(ODD_CHUNKS, await with_and_without_the_shortcut(net, connect, monkeypatch, *scripts), strict=True))
    assert all(len(found[name][0]) == 8 and found[name][1] for name in ("pdf", "among-samples", "card"))
    assert b"536-90-4399" not in b"".join(map(content_of, found["prose"][0])) and len(found["empty"][0]) == 12


async def test_tokens_fare_as_they_would_in_the_stages(net, connect, monkeypatch):
    edit_policy(net, "modalities:", WITH_CARDS)
    choose = random.Random(1)
    texts = [["so "] * 4 + [each for each in TOKENS if choose.random() < 0.85] + ["end "] * 3 for _ in range(4)]
    scripts = [[{"task": TASK}, *updates([*map(text, each)]), status_update(TASK)] for each in texts]
    found = await with_and_without_the_shortcut(net, connect, monkeypatch, *scripts)
    whole = "".join(joined(parts) for parts, _ in found)
    assert "[REDACTED]" in whole and "536-90-4399" not in whole and any(error for _, error in found)


async def test_sound_that_the_policy_searches_takes_the_stages_frame_by_frame(net, staged, monkeypatch):
    monkeypatch.setattr("partseal.content.rules.ContentRules.could_detect", lambda *_: True)
    agent = await net.edge("physician")
    agent.script = lambda call: speaking(sound(8))
    await net.plain("radiologist", "physician").post("/", json=stream())
    assert len(staged) == 10


async def test_a_stream_of_frames_stops_when_the_log_is_lost(net, monkeypatch):
    agent = await net.edge("physician")

    async def lost():
        raise Unavailable("audit.unavailable", "gone")

    async def lose_the_log():
        monkeypatch.setattr("partseal.node.watch._TRUSTED", -1)
        monkeypatch.setattr(net.node("physician").audit, "confirm", lost)

    (event,) = await interrupted(agent, net.plain("radiologist", "physician"), lose_the_log, MORE)
    assert "audit.unavailable" in last_error([event])


async def test_a_size_limit_counts_every_frame(net):
    edit_policy(net, "      media: audio/*\n", "      media: audio/*\n    max-size: 6400 B\n")
    agent, client = await net.edge("physician"), net.plain("radiologist", "physician")
    agent.script = lambda call: speaking(sound(20))
    events = events_of(await client.post("/", json=stream()))
    assert len(chunks_of(events)) == 10 and "part.too-large" in last_error(events)


async def test_a_label_that_rose_holds_for_chunks_of_the_earlier_shape(net):
    edit_policy(net, add="denied-parts: withhold\n")
    agent, client = await net.edge("physician"), net.plain("radiologist", "physician")
    parts = [text("word ")] * 6 + [text("sum ", content_category="financial")] + [text("unpaid-invoice ")] * 3
    agent.script = lambda call: [{"task": TASK}, *updates(parts)]
    response = await client.post("/", json=stream())
    assert "word" in response.text and "unpaid-invoice" not in response.text


async def test_quiet_samples_are_not_taken_for_a_picture_or_a_number(net):
    edit_policy(net, "modalities:", WITH_CARDS)
    agent = await net.edge("physician")
    like_a_jpeg = struct.pack(">320h", *[-40, -32, -20, -9] * 80)
    like_a_card = struct.pack("<320h", *([*b"4111111111111111"] + [32] * 4) * 16)
    frames = [like_a_jpeg, like_a_card, bytes(640), *sound(4), like_a_jpeg, like_a_card]
    agent.script = lambda call: speaking(frames, "audio/L16")
    parts = chunks_of(events_of(await net.plain("radiologist", "physician").post("/", json=stream())))
    (end,) = await net.entries("physician", "stream-end")
    assert [*map(content_of, parts)] == frames and [part["types"] for part in end["parts"]] == [["audio/l16"]]


async def test_signed_video_is_in_the_clear_and_anybody_can_check_each_frame(net):
    edit_policy(net, "modalities:", "modalities:\n  ticket: {match: {media: application/x-ticket}}")
    agent, _ = await routed(net, speaker="lobby-camera")
    film = sound(8)
    parts = [raw(each, "video/h264", content_category="public-surveillance") for each in film]
    agent.script = lambda call: [{"task": TASK}, *updates(parts)]
    asked = message(raw(b"\0", "application/x-ticket"), method="SendStreamingMessage", metadata={})
    seen = chunks_of(events_of(await net.plain("billing", "core-gateway").post("/to/lobby-camera/", json=asked)))
    assert [*map(content_of, seen)] == film
    verify = partial(partseal.verify_part, home=net.home, name="researcher")
    for part, other in zip(seen, film[::-1], strict=True):
        assert verify(content_of(part), part["mediaType"], part["metadata"]) == "lobby-camera"
        for forged in (other, "video/h264", part["metadata"]), (content_of(part), "video/h264", parts[0]["metadata"]):
            with pytest.raises(partseal.Refused):
                verify(*forged)


async def interrupted(agent, client, happen, rest=()):
    """Return the events after `happen`, which comes when eight frames have been heard. Without `rest`, none is sent."""
    go_on = asyncio.Event()

    async def script(call):
        for each in speaking(sound(8))[:-1]:
            yield each
        await go_on.wait()
        for each in rest:
            yield each

    agent.script = script
    async with asyncio.timeout(100), client.stream("POST", "/", json=stream()) as response:
        events = (json.loads(line[5:]) async for line in response.aiter_lines() if line.startswith("data:"))
        for _ in range(9):
            assert "result" in await anext(events)
        await happen()
        if rest:
            go_on.set()
        return [event async for event in events]


async def revoke(net, name):
    with AuthorityAdmin(net.home) as admin:
        admin.revoke(name)
    for each in net.gateways:
        await net.node(each).catch_up()


async def apply(net, old, new):
    edit_policy(net, old, new)
    for each in net.gateways:
        await net.node(each).policy.refresh()


MORE = speaking(sound(12, seed=2))[2:]


@pytest.mark.parametrize(
    ("is_routed", "cause", "speaks"),
    [
        *[
            (False, "radiologist", False),
            (False, "physician", False),
            (False, "policy", False),
            (False, "policy", True),
        ],
        *[(True, "radiologist", True), (True, "core-gateway", False), (True, "policy", False)],
    ],
)
async def test_a_revocation_or_a_stricter_policy_ends_a_call_at_once(net, is_routed, cause, speaks):
    if is_routed:
        agent, client = await routed(net)
    else:
        agent, client = await net.edge("physician"), net.plain("radiologist", "physician")
    voice = "cache: no-cache\n    readers: role:"
    stricter = partial(apply, net, f"{voice}clinician", f"{voice}billing")
    happen = stricter if cause == "policy" else partial(revoke, net, cause)
    (event,) = await interrupted(agent, client, happen, MORE if speaks else ())
    rule = "reader.not-allowed" if cause == "policy" else "principal.revoked"
    # Between nodes, any of them may be the first to hang up.
    assert (is_routed and "error" in event) or rule in last_error([event])
    assert is_routed or (await net.entries("physician"))[-1]["rules"] == [rule]


async def test_an_expiry_ends_an_idle_call(net, monkeypatch):
    calls, admit = [], Call.admit
    monkeypatch.setattr(Call, "admit", lambda call, *given: calls.append(call) or admit(call, *given))
    agent = await net.edge("physician")

    async def expire():
        calls[-1].expires = 0

    assert "credential.expired" in last_error(await interrupted(agent, net.plain("radiologist", "physician"), expire))


@pytest.mark.parametrize("change", ["policy", "keys"])
async def test_a_change_that_does_not_concern_a_call_is_recorded_and_the_call_goes_on(net, connect, staged, change):
    agent, client = await connect("radiologist", "physician")

    async def happen():
        await (revoke(net, "researcher") if change == "keys" else apply(net, "512 MiB", "256 MiB"))
        staged.clear()

    events = await interrupted(agent, client, happen, MORE)
    assert [event["result"] for event in events] == MORE and 2 <= staged.count("physician") <= 4


async def test_what_the_agent_reads_during_a_call_holds_for_its_next_frame(net):
    agent = await net.edge("radiologist")
    client = net.plain("physician", "radiologist")

    async def read_a_scan():
        agent.script = lambda call: {"task": {**TASK, "id": "other"}}
        asked = stream(contextId="c")
        asked["method"], asked["params"]["message"]["parts"] = "SendMessage", [raw(SCAN, "application/dicom")]
        asked["params"]["message"]["parts"][0]["metadata"] = {"security": {"confidentiality": "high"}}
        await client.post("/", json=asked)

    await interrupted(agent, client, read_a_scan, MORE)
    (end,) = await net.entries("radiologist", "stream-end")
    assert [part["label"]["confidentiality"] for part in end["parts"]] == ["moderate", "high"]


async def test_a_slow_listener_slows_the_speaker_and_a_cancel_does_not_wait(net):
    agent, client = await routed(net)
    made, frame = 0, base64.b64encode(sound(1)[0] * 100).decode()

    async def speak():
        nonlocal made
        yield {"task": TASK}
        for made in range(1, 3000):
            yield artifact_update(TASK, [{"raw": frame, "mediaType": "audio/pcm"}], append=made > 1)

    agent.script = lambda call: TASK if call["method"] == "CancelTask" else speak()
    async with client.stream("POST", "/", json=stream()):
        while (before := made) != (await asyncio.sleep(0.5), made)[1]:
            pass
        assert before < 1500
        assert (await client.post("/", json=rpc("CancelTask", {"id": "t"}))).json()["result"]["id"] == "t"


async def test_a_listener_that_takes_nothing_loses_its_stream():
    closed = []

    async def body():
        try:
            yield b"frame"
        finally:
            closed.append(True)

    async def send(event):
        if event.get("more_body"):
            await asyncio.Event().wait()

    await respond(Outgoing(200, {}, body()), asyncio.Event().wait, send, patience=0.01)
    assert closed
