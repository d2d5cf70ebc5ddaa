"""The operation `keyframes`."""

from collections.abc import Iterator
from typing import Annotated

import av
from av.container import InputContainer
from PIL import Image
from pydantic import Field

from partseal.content import images
from partseal.content.frame_times import frame_exif
from partseal.content.recordings import opened, unreadable
from partseal.transformers.pictures import Format, Quality, Size


def keyframes(
    data: bytes,
    *,
    count: Annotated[int, Field(ge=1, le=64)] = 4,
    size: Size = (1024, 1024),
    format: Format = "JPEG",
    quality: Quality = 85,
) -> list[bytes]:
    """Return at most `count` of the video's own key frames, spread evenly over them and turned upright."""
    with opened(data) as container:
        total = sum(1 for _ in _key_packets(container))
        start = float((container.streams.video[0].start_time or 0) * (container.streams.video[0].time_base or 0))
    wanted = {index * total // count for index in range(count)}
    pictures = []
    with opened(data) as container:
        for index, packet in enumerate(_key_packets(container)):
            if index in wanted:
                decoder = container.streams.video[0].codec_context
                # A decoder may hold a frame back until it is drained.
                for frame in [*decoder.decode(packet), *decoder.decode(None)][:1]:
                    picture = frame.to_image().rotate(frame.rotation, expand=True)  # type: ignore[no-untyped-call]
                    picture.thumbnail(size, Image.Resampling.LANCZOS)
                    pictures.append(
                        images.save(picture, format, quality, exif=frame_exif(max(0, (frame.time or 0) - start)))
                    )
                decoder.flush_buffers()
    if not pictures:
        raise unreadable("it has no key frame")
    return pictures


def _key_packets(container: InputContainer) -> Iterator["av.Packet[av.VideoStream]"]:
    if not container.streams.video or container.streams.video[0].codec_context is None:
        raise unreadable("it has no video that can be decoded")
    stream = container.streams.video[0]
    images.check_size(stream.width, stream.height)
    stream.codec_context.thread_count = 1
    stream.codec_context.options = {"max_pixels": str(images.MAX_PIXELS)}
    return (packet for packet in container.demux(stream) if packet.is_keyframe and packet.size)
