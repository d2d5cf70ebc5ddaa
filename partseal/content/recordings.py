"""Open sound and video that cannot be trusted, and write them again. Call this only in a sandbox."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO

import av
from av.container import InputContainer, OutputContainer
from av.stream import Disposition, Stream

from partseal.content.images import MAX_PIXELS
from partseal.model.errors import Malformed

# FFmpeg also reads playlists, which would make it open the files and URLs that a sender names.
_OPTIONS = {
    "format_whitelist": "mov,matroska,ogg,avi,flv,mpeg,mpegts,wav,mp3,aac,flac,aiff,amr,asf",
    "protocol_whitelist": "none",
    "max_pixels": str(MAX_PIXELS),
}
# FFmpeg's names for the formats that it does not call by their media subtype.
_MUXERS = {
    "quicktime": "mov",
    "3gpp": "3gp",
    "x-msvideo": "avi",
    "x-flv": "flv",
    "mp2t": "mpegts",
    "x-ms-asf": "asf",
    "x-ms-wma": "asf",
    "aac": "adts",
    "audio/mpeg": "mp3",
}


@contextmanager
def opened(data: bytes, *, hidden: bool = False) -> Iterator[InputContainer]:
    """With `hidden`, what an edit list leaves out is read too."""
    options = _OPTIONS | {"ignore_editlist": "1"} if hidden else _OPTIONS
    try:
        with av.open(BytesIO(data), "r", options=options, metadata_errors="ignore") as container:
            yield container
    except MemoryError:
        raise
    except av.FFmpegError:
        raise unreadable("it is damaged, or in a format that is not supported") from None


@contextmanager
def written(out: BytesIO, media_type: str) -> Iterator[OutputContainer]:
    """The same streams give the same bytes."""
    name = media_type.partition("/")[2]
    with av.open(out, "w", _MUXERS.get(media_type, _MUXERS.get(name, name)), options={"fflags": "+bitexact"}) as file:
        yield file


def is_cover(stream: Stream) -> bool:
    return Disposition.attached_pic in stream.disposition


def has_sound(data: bytes) -> bool:
    with opened(data) as container:
        return bool(container.streams.audio)


def unreadable(cause: str) -> Malformed:
    return Malformed("recording.malformed", f"this recording cannot be read: {cause}")
