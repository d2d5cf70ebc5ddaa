"""Decode a recording's sound, up to a limit of length."""

from typing import Any

import av
import numpy

from partseal.content.recordings import opened, unreadable
from partseal.model.errors import TooLarge

MAX_SECONDS = 600
RATE = 16_000


def sound_samples(data: bytes) -> Any:
    """Return the first sound track as one channel of floats, RATE a second."""
    pieces, count = [numpy.zeros(0, "float32")], 0
    resampler = av.AudioResampler("flt", "mono", RATE)
    with opened(data) as container:
        if not container.streams.audio:
            raise unreadable("it has no sound")
        for frame in container.decode(audio=0):
            # Counted as it is decoded, since a few kilobytes can hold hours.
            count += frame.samples * RATE // frame.sample_rate
            if count > MAX_SECONDS * RATE:
                raise TooLarge("recording.too-long", f"a recording may last at most {MAX_SECONDS // 60} minutes")
            pieces += (each.to_ndarray()[0] for each in resampler.resample(frame))
        pieces += (each.to_ndarray()[0] for each in resampler.resample(None))
    return numpy.concatenate(pieces)
