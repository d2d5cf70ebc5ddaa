"""Regions in stored and live video, through real nodes."""

import base64

import pytest

from benchmarks.video import composed, filmed, head, shows, watched
from partseal.content import video_regions
from partseal.content.regions import Mark, Region
from partseal.core import regions
from partseal.transformers.video import keyframes
from tests.content.test_video_regions import PLAIN, apart, driving, is_grey
from tests.support.journeys import job
from tests.support.media import decoded, encoded, photo
from tests.support.network import (
    answer_of,
    content_of,
    edit_policy,
    events_of,
    message,
    raw,
    refusal,
    rpc,
    task_of,
    text,
    withheld,
)
from tests.support.streams import chunks_of

PLATE = {"kind": "plate", "x": 10, "y": 20, "w": 32, "h": 16}
SCENES = [composed(PLAIN, head(), 40 + at * 12, 40, 32) for at in range(3)]


def protect(net, kind, more=""):
    """Clinicians, such as the physician, see this kind of region in videos and BMP pictures. Billing does not."""
    clip = f"clip: {{match: {{media: [video/*, image/bmp]}}, regions: {{{kind}: role:clinician}}, derived: none{more}}}"
    edit_policy(net, "modalities:\n", f"modalities:\n  {clip}\n")


def still(picture, **metadata):
    return raw(encoded(picture, "BMP"), "image/bmp", **metadata)


def plate_is_filled(picture, at):
    return is_grey(picture, (10 + at * 10, 20, 42 + at * 10, 36))


async def streamed(net, connect, name):
    client = getattr(net, connect)(name, "radiologist")
    sent = message(text("show me"))
    events = events_of(await client.post("/", json=sent | {"method": "SendStreamingMessage"}))
    return client, events


@pytest.mark.parametrize("connect", ["plain", "sealing"])
async def test_a_reader_of_faces_gets_the_video_itself_and_another_gets_it_filled(net, connect):
    protect(net, "face")
    readers = {name: await net.edge(name) for name in ("physician", "billing")}
    video = filmed([picture for picture, _, _ in SCENES])
    for name in readers:
        task_of(await getattr(net, connect)("intake", name).post("/", json=message(raw(video, "video/mp4"))))
    assert content_of(readers["physician"].parts[0]) == video
    frames = watched(content_of(readers["billing"].parts[0]))
    assert [shows(frame, *scene[1:]) for frame, scene in zip(frames, SCENES, strict=True)] == [False] * 3


@pytest.mark.parametrize("connect", ["plain", "sealing"])
async def test_a_transformer_gets_a_video_filled_and_its_key_frame_comes_back_whole(net, connect):
    protect(net, "plate")
    edit_policy(net, "takes: photo\n    may: resize", "takes: clip\n    may: keyframes\n    produces: image/jpeg")
    edit_policy(net, "media: [image/jpeg, image/png]", "media: image/png")
    edit_policy(net, "video/*, image/bmp", "video/*, image/jpeg")
    agent = await net.edge("thumbnailer")
    agent.answer = lambda sent: [raw(keyframes(content_of(sent["parts"][0]))[0], "image/jpeg")]
    part = raw(filmed(driving(3)), "video/mp4", regions=[PLATE])
    for name in ("physician", "billing"):
        (output,) = answer_of(await getattr(net, connect)(name, "thumbnailer").post("/", json=job("keyframes", part)))
        assert all(plate_is_filled(each, at) for at, each in enumerate(watched(content_of(agent.parts[0]))))
        picture = decoded(content_of(output))
        if name == "billing":
            assert plate_is_filled(picture, 0)
        else:
            assert apart(picture, driving()[0], (10, 20, 42, 36)) < 12 and output["metadata"]["regions"]


@pytest.mark.parametrize("connect", ["plain", "sealing"])
async def test_a_region_that_one_chunk_declares_is_followed_through_the_next_ones(net, connect):
    protect(net, "plate")
    agent, pictures = await net.edge("radiologist"), driving()
    agent.chunks = [
        [still(pictures[0], regions=[PLATE])],
        [still(pictures[1])],
        [raw(filmed(pictures[2:4]), "video/mp4")],
        [still(pictures[4])],
        [still(pictures[5], regions=[])],
    ]

    def filled(parts):
        frames = [frame for part in parts for frame in _frames(part)]
        return [plate_is_filled(each, at) for at, each in enumerate(frames)]

    for name, expected in (("billing", [True] * 5 + [False]), ("physician", [False] * 6)):
        client, events = await streamed(net, connect, name)
        assert filled(chunks_of(events)) == expected
        fetched = await client.post("/", json=rpc("GetTask", {"id": events[0]["result"]["task"]["id"]}))
        assert filled(answer_of(fetched)) == expected


def _frames(part):
    return watched(content_of(part)) if part["mediaType"].startswith("video/") else [decoded(content_of(part))]


@pytest.mark.parametrize("between", [[], [text("a caption")], [{"data": {"n": 1}}]], ids=["nothing", "text", "data"])
async def test_a_picture_keeps_the_regions_of_the_one_before_whatever_stands_between(net, between):
    protect(net, "plate")
    agent, pictures = await net.edge("radiologist"), driving()
    agent.answer = lambda _: [still(pictures[0], regions=[PLATE]), *between, still(pictures[1])]
    first, *_, last = answer_of(await net.plain("billing", "radiologist").post("/", json=message({"data": {}})))
    assert [plate_is_filled(decoded(content_of(each)), at) for at, each in enumerate((first, last))] == [True, True]


async def test_a_picture_of_something_else_in_the_same_artifact_keeps_no_region(net):
    protect(net, "plate")
    agent, other = await net.edge("radiologist"), still(photo().resize((128, 80)))
    agent.answer = lambda _: [still(driving()[0], regions=[PLATE]), other]
    first, second = answer_of(await net.plain("billing", "radiologist").post("/", json=message(text("both"))))
    assert plate_is_filled(decoded(content_of(first)), 0) and second == other


async def test_a_face_is_filled_in_each_picture_of_a_live_artifact(net):
    protect(net, "face")
    agent = await net.edge("radiologist")
    agent.chunks = [[still(picture)] for picture, _, _ in SCENES] + [[raw(b"", "image/bmp")]]
    *parts, _ = chunks_of((await streamed(net, "sealing", "billing"))[1])
    assert [shows(_frames(part)[0], *scene[1:]) for part, scene in zip(parts, SCENES, strict=True)] == [False] * 3


@pytest.mark.parametrize("later", ["fragment", "another shape"])
@pytest.mark.parametrize("connect", ["plain", "sealing"])
async def test_a_chunk_that_cannot_be_followed_is_only_for_readers_of_the_region(net, connect, later):
    protect(net, "plate")
    video = filmed(driving(), movflags="frag_keyframe+empty_moov")
    chunk = video[video.index(b"moof") - 4 :] if later == "fragment" else filmed(driving(2, size=(80, 128)))
    agent = await net.edge("radiologist")
    agent.chunks = [[raw(video, "video/mp4", regions=[PLATE])], [raw(chunk, "video/mp4")]]
    _, events = await streamed(net, connect, "billing")
    assert len(chunks_of(events[:-1])) == 1 and "region.unsupported" in events[-1]["error"]["message"]
    assert [content_of(each) for each in chunks_of((await streamed(net, connect, "physician"))[1])] == [video, chunk]


async def test_a_video_that_cannot_be_read_is_only_for_those_who_may_see_faces(net):
    protect(net, "face")
    readers = {name: await net.edge(name) for name in ("physician", "billing")}
    torn = raw(filmed(driving(), movflags="empty_moov+skip_trailer")[:-200], "video/mp4")
    assert refusal(await net.plain("intake", "billing").post("/", json=message(torn))) == (403, "recording.malformed")
    task_of(await net.plain("intake", "physician").post("/", json=message(torn)))
    assert readers["billing"].calls == [] and readers["physician"].parts == [torn]


async def test_a_video_in_metadata_is_withheld_from_those_who_may_not_see_its_regions(net):
    protect(net, "face")
    agent, spelt = await net.edge("billing"), base64.b64encode(filmed(driving(2))).decode()
    sent = message(text("hello"))
    sent["params"]["message"]["metadata"] = {"clip": spelt}
    task_of(await net.plain("intake", "billing").post("/", json=sent))
    assert spelt not in str(agent.calls) and withheld(agent.messages[0])


async def test_an_original_is_not_handed_over_if_it_holds_what_the_filled_video_did_not(net, monkeypatch):
    protect(net, "plate", ", filter: {words: bluebird-project, action: block}")
    agent, cut = await net.edge("physician"), video_regions.cut
    tagged = filmed(driving(2), prepare=lambda file, _: file.metadata.update(title="bluebird-project"))
    tracked = video_regions.track(tagged, [Mark(Region(**PLATE))], None)
    # The sender's edge filters one video, and seals another.
    monkeypatch.setattr(regions.video_regions, "cut", lambda *_: cut(tagged, tracked, ()))
    part = raw(filmed(driving(2)), "video/mp4", regions=[PLATE])
    task_of(await net.sealing("intake", "physician").post("/", json=message(part)))
    got = content_of(agent.parts[0])
    assert b"bluebird-project" not in got and not plate_is_filled(watched(got)[0], 0)
