"""In how many frames a protected face still shows, and how fast a video is filled: `python -m benchmarks.video`.

Each clip moves one face over a photograph, at 480 by 270 and 25 frames a second, in H.264. The faces are NASA's
portrait of Eileen Collins and crops from Labeled Faces in the Wild (Huang, Ramesh, Berg and Learned-Miller), which
scikit-image ships. Where the face is, is known from composing the clip. It shows in a frame if over a tenth of it is
left unfilled. The tracker's rules were chosen on these clips, and no background is one in which the detector
sees a false face. An argument gives the number of faces for each row.
"""

import sys
import time
from io import BytesIO

import av
import numpy
from PIL import Image
from skimage import data

from partseal.content import images, regions, tracking, video_cutting
from partseal.content.faces import detector

SIZE, RATE = (480, 270), 25
BACKGROUNDS = ("brick", "rocket", "grass", "gravel")


def head(index=0):
    """Return a head, and the box of its face from brow to chin."""
    if index == 0:
        return Image.fromarray(data.astronaut()).crop((145, 35, 305, 195)), (37, 45, 125, 140)
    return Image.fromarray((data.lfw_subset()[index] * 255).astype("uint8")).convert("RGB"), (0, 0, 25, 25)


def composed(background, who, x, y, width, angle=0):
    """Return the background with a face of this width centred here, the face's mask, and its whole area."""
    picture, box = who
    scale = width / (box[2] - box[0])
    side, mask = round(picture.width * scale), Image.new("L", picture.size)
    mask.paste(255, box)
    picture, mask, shape = (
        each.resize((side, side), Image.Resampling.BICUBIC).rotate(angle, Image.Resampling.BICUBIC, expand=True)
        for each in (picture, mask, Image.new("L", picture.size, 255))
    )
    place = round(x - picture.width / 2), round(y - picture.height / 2)
    frame, placed = background.copy(), Image.new("L", background.size)
    frame.paste(picture, place, shape)
    placed.paste(mask, place)
    return frame, numpy.asarray(placed) > 127, int((numpy.asarray(mask) > 127).sum())


def filmed(pictures, container="mp4", codec="libx264", prepare=None, **options):
    out = BytesIO()
    with av.open(out, "w", container, options=options) as file:
        quality = {"crf": "23", "preset": "veryfast"} if codec == "libx264" else {"b": "2M"}
        stream = file.add_stream(codec, RATE, quality, width=pictures[0].width, height=pictures[0].height)
        stream.codec_context.thread_count = 1
        if prepare:
            prepare(file, stream)
        for picture in pictures:
            file.mux(stream.encode(av.VideoFrame.from_image(picture)))
        file.mux(stream.encode(None))
    return out.getvalue()


def watched(video):
    with av.open(BytesIO(video)) as file:
        return [frame.to_image() for frame in file.decode(video=0)]


def shows(picture, mask, area):
    is_grey = numpy.abs(numpy.asarray(picture.convert("RGB")).astype(int) - 128).max(axis=2) <= 6
    return (mask & ~is_grey).sum() > area / 10


def _photograph(index, size=SIZE):
    return Image.fromarray(getattr(data, BACKGROUNDS[index % 4])()).convert("RGB").resize(size)


def _crossing(who, index):
    return [composed(_photograph(index), who, -40 + at * 14, 135 + at % 5, 64) for at in range(40)]


def _panning(who, index):
    wide = _photograph(index, (720, 270))
    return [composed(wide.crop((at * 4, 0, at * 4 + 480, 270)), who, 400 - at * 9, 120, 24 + at) for at in range(30)]


def _tilted(who, index):
    return [composed(_photograph(index), who, 240, -60 + at * 8, 56, 100 + at * 3) for at in range(30)]


def _cuts(who, index):
    shots = [(-999, 64, 0), (120, 110, 0), (-999, 64, 0), (360, 40, 180)]
    return [
        composed(_photograph(index + shot), who, x + at, 135, width, angle)
        for shot, (x, width, angle) in enumerate(shots)
        for at in range(4)
    ]


def _behind_a_post(who, index):
    scenes = [composed(_photograph(index), who, 130 + at * 7, 135, 56) for at in range(32)]
    for picture, mask, _ in scenes:
        picture.paste("navy", (205, 0, 275, 270))
        mask[:, 205:275] = False
    return scenes


def _stored(pictures):
    video = filmed(pictures)
    start = time.process_time()
    boxes = tracking.track(video, True, (), True, None, False)["boxes"]
    filled, _ = video_cutting.cut(video, "video/mp4", boxes, ["face"])
    seconds = time.process_time() - start
    return watched(filled), seconds


def _live(pictures):
    filled, seconds, state = [], 0, None
    for picture in pictures:
        chunk, start = images.save(picture, "JPEG", 85), time.process_time()
        found = tracking.track(chunk, False, (), True, state, True)
        state, boxes = found["state"], [(kind, x, y, r - x, b - y) for kind, x, y, r, b in found["boxes"][0]]
        chunk = regions._cut(chunk, boxes)[0] if boxes else chunk
        seconds += time.process_time() - start
        filled.append(Image.open(BytesIO(chunk)))
    return filled, seconds


def main(faces=2):
    # The work runs in this process, so that its CPU time can be read.
    tracking.load(True, detector().path())
    print("| the face | frames with it | shows in | of the rest, filled | frames a CPU second |\n" + "| --- " * 5 + "|")
    for name, compose, fill in (
        ("enters, crosses and leaves", _crossing, _stored),
        ("grows from 24 pixels, while the camera pans", _panning, _stored),
        ("enters on its side, and turns", _tilted, _stored),
        ("is in shots of 4 frames, once upside down", _cuts, _stored),
        ("passes behind a post", _behind_a_post, _stored),
        ("enters, crosses and leaves, in live JPEGs", lambda *given: _crossing(*given)[::2], _live),
    ):
        present = shown = count = seconds = 0
        greyed = []
        for index in range(int(faces)):
            scenes = compose(head(index), index)
            filled, took = fill([picture for picture, _, _ in scenes])
            for after, (before, mask, area) in zip(filled, scenes, strict=True):
                present += mask.sum() > area / 10
                shown += shows(after, mask, area)
                changed = numpy.abs(numpy.asarray(after).astype(int) - numpy.asarray(before)).max(axis=2) > 32
                greyed.append((changed & (numpy.abs(numpy.asarray(after) - 128.0).max(axis=2) <= 6))[~mask].mean())
            count, seconds = count + len(scenes), seconds + took
        print(f"| {name} | {present} | {shown} | {numpy.mean(greyed):.0%} | {count / seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
