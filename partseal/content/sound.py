"""Decode a recording's sound, up to a limit of length, and silence spans of it. Call this only in a sandbox."""

from collections.abc import Iterator, Sequence
from io import BytesIO
from typing import Any

import av
import numpy
from av.container import InputContainer, OutputContainer

from partseal.content.recordings import is_cover, opened, unreadable, written
from partseal.model.errors import TooLarge

MAX_SECONDS = 600
MAX_TRACKS = 8
RATE = 16_000
_SAME = 0.9  # the correlation from which two channels carry the same voices
# FFmpeg's own encoders for these are experimental, or its muxer does not take them.
_ENCODERS = {"opus": "libopus", "vorbis": "libopus", "speex": "libopus", "mp3": "libmp3lame", "mp2": "libmp3lame"}


def sound_samples(data: bytes) -> Any:
    """Return the first sound track as one channel of floats, RATE a second."""
    with opened(data) as container:
        if not container.streams.audio:
            raise unreadable("it has no sound")
        return _samples(container, 0, "mono")[0]


def voices(data: bytes) -> Iterator[tuple[int, Any]]:
    """Yield each channel that differs from the others, with its track's number. A call often has a speaker in each."""
    with opened(data) as container:
        count = len(container.streams.audio)
    if count > MAX_TRACKS:
        raise TooLarge("recording.too-long", f"a recording may have at most {MAX_TRACKS} sound tracks")
    for track in range(count):
        with opened(data, hidden=True) as container:
            channels = _samples(container, track, None)
        kept: list[Any] = []
        for channel in filter(numpy.any, channels):
            if not any(_are_alike(channel, each) for each in kept):
                kept.append(channel)
                yield track, channel


def silence(data: bytes, media_type: str, spans: Sequence[Sequence[float]]) -> bytes:
    """Each span is a track's number, and two times as `voices` counts them. Pictures and subtitles are copied."""
    with opened(data, hidden=True) as source, written(out := BytesIO(), media_type) as file:
        file.metadata.update(source.metadata)
        changed = {source.streams.audio[int(track)].index: int(track) for track, _, _ in spans}
        streams = [
            each for each in source.streams if each.type in ("audio", "video", "subtitle") and not is_cover(each)
        ]
        targets: dict[int, Any] = {}
        for each in streams:
            copies = each.index not in changed
            targets[each.index] = file.add_stream_from_template(each, opaque=True) if copies else _encoder(file, each)
            targets[each.index].metadata.update(each.metadata)
        clocks = dict.fromkeys(changed, 0.0)
        for packet in source.demux(streams):
            index = packet.stream.index
            if index in changed:
                own = [span[1:] for span in spans if span[0] == changed[index]]
                frame: Any
                for frame in packet.decode():
                    file.mux(targets[index].encode(_silenced(frame, clocks[index], own)))
                    clocks[index] += frame.samples / frame.sample_rate
            elif packet.size:
                packet.stream = targets[index]
                file.mux(packet)
        for index in changed:
            file.mux(targets[index].encode(None))
    return out.getvalue()


def _samples(container: InputContainer, track: int, layout: str | None) -> Any:
    if container.streams.audio[track].codec_context is None:
        raise unreadable("its sound is in a codec that is not supported")
    pieces: list[Any] = []
    count, resampler = 0, av.AudioResampler("fltp", layout, RATE)
    for frame in container.decode(audio=track):
        # Counted as it is decoded, since a few kilobytes can hold hours.
        count += frame.samples * RATE // frame.sample_rate
        if count > MAX_SECONDS * RATE:
            raise TooLarge("recording.too-long", f"a recording may last at most {MAX_SECONDS // 60} minutes")
        pieces += (each.to_ndarray() for each in resampler.resample(frame))
    pieces += (each.to_ndarray() for each in resampler.resample(None))
    return numpy.nan_to_num(numpy.concatenate(pieces, axis=1)) if pieces else numpy.zeros((1, 0), "float32")


def _are_alike(one: Any, other: Any) -> bool:
    """They must be so in every second, or a loud voice in both would hide a short remark in one."""
    seconds = ((one[at : at + RATE], other[at : at + RATE]) for at in range(0, len(one), RATE))
    return all(not a.any() or abs(a @ b) > _SAME * numpy.linalg.norm(a) * numpy.linalg.norm(b) for a, b in seconds)


def _encoder(file: OutputContainer, like: Any) -> Any:
    decoder = like.codec_context
    name = _ENCODERS.get(decoder.codec.canonical_name, decoder.codec.canonical_name)
    stream: Any = file.add_stream(name, 48_000 if name == "libopus" else decoder.sample_rate)
    stream.layout = f"{decoder.channels}c"
    if decoder.format.name in [each.name for each in stream.codec_context.codec.audio_formats or ()]:
        stream.format = decoder.format.name
    if decoder.bit_rate and name != "libopus":
        stream.bit_rate = decoder.bit_rate
    return stream


def _silenced(frame: Any, time: float, spans: Sequence[Sequence[float]]) -> Any:
    samples = frame.to_ndarray().copy()
    step = 1 if frame.format.is_planar else frame.layout.nb_channels
    for span in spans:
        start, end = (max(0, round((each - time) * frame.sample_rate)) * step for each in span)
        samples[:, start:end] = 128 if samples.dtype == numpy.uint8 else 0
    made = av.AudioFrame.from_ndarray(samples, frame.format.name, f"{frame.layout.nb_channels}c")
    made.sample_rate, made.pts, made.time_base = frame.sample_rate, frame.pts, frame.time_base
    return made
