"""Open sound and video that cannot be trusted."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO

import av
from av.container import InputContainer

from partseal.content.images import MAX_PIXELS
from partseal.model.errors import Malformed

# FFmpeg also reads playlists, which would make it open the files and URLs that a sender names.
_OPTIONS = {
    "format_whitelist": "mov,matroska,ogg,avi,flv,mpeg,mpegts,wav,mp3,aac,flac,aiff,amr,asf",
    "protocol_whitelist": "none",
    "max_pixels": str(MAX_PIXELS),
}


@contextmanager
def opened(data: bytes) -> Iterator[InputContainer]:
    try:
        with av.open(BytesIO(data), "r", options=_OPTIONS, metadata_errors="ignore") as container:
            yield container
    except MemoryError:
        raise
    except av.FFmpegError:
        raise unreadable("it is damaged, or in a format that is not supported") from None


def unreadable(cause: str) -> Malformed:
    return Malformed("recording.malformed", f"this recording cannot be read: {cause}")
