"""A camera's pictures on a WebSocket are searched as one video."""

from benchmarks.video import composed, head, shows
from partseal.content import video_regions
from tests.content.test_video_regions import PLAIN
from tests.support.media import decoded, encoded
from tests.support.network import edit_policy
from tests.support.sockets import site as site
from tests.support.sockets import sockets_home as sockets_home


async def test_a_face_is_followed_from_picture_to_picture_and_filled_for_a_lesser_reader(site, monkeypatch):
    edit_policy(site, "{media: image/*}\n    readers: org:mercy", "{media: image/*}\n    regions: {face: org:mercy}")
    await site.start("http")
    states, track = [], video_regions.track
    monkeypatch.setattr(video_regions, "track", lambda *given, **more: states.append(given[3]) or track(*given, **more))
    scenes = [composed(PLAIN, head(), 40 + at * 10, 40, 32) for at in range(3)]
    pictures = [encoded(picture, "JPEG") for picture, _, _ in scenes]
    for name in ("cheap", "private"):
        async with site.open(f"{name}/talk") as socket:
            for picture in pictures:
                await socket.send(picture)
                await socket.recv()
    seen = [shows(decoded(each), *scene[1:]) for each, scene in zip(site.cheap.frames, scenes, strict=True)]
    assert seen == [False] * 3 and site.private.frames == pictures
    assert states[0] is None and any(states)
