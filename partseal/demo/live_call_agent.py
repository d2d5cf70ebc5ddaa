"""A stock a2a-sdk agent that dictates to whoever calls: 20 ms frames of sound, and each word as a caption.

Run as `python -m partseal.demo.live_call_agent PORT`. Its voice is a hum for each word, so it needs no speech engine.
"""

import asyncio
import math
import struct
import sys
import zlib
from collections.abc import Iterator
from itertools import cycle, islice

from a2a.helpers import new_task_from_user_message
from a2a.server.agent_execution import AgentExecutor, RequestContext
from a2a.server.events import EventQueue
from a2a.server.tasks import TaskUpdater
from a2a.types import Part

from partseal.demo.agents import serve_agent, stock_app

DICTATION = (
    "the scan shows a small shadow at the base of the left lung which was not there in spring and since she has "
    "coughed for six weeks I would like you to compare the two before we speak to her and"
)
WORDS = 600  # three minutes, so that only the revocation can end the call
FRAMES_OF_A_WORD = 15

_RATE, _SAMPLES = 16000, 320


def speech() -> Iterator[tuple[str, list[bytes]]]:
    """Yield each word, with its frames of 16-bit sound."""
    length = FRAMES_OF_A_WORD * _SAMPLES
    for word in islice(cycle(DICTATION.split()), WORDS):
        step = math.tau * (110 + zlib.crc32(word.encode()) % 90) / _RATE
        wave = [int(9000 * math.sin(math.pi * at / length) * math.sin(step * at) ** 3) for at in range(length)]
        yield word, [struct.pack(f"<{_SAMPLES}h", *wave[at : at + _SAMPLES]) for at in range(0, length, _SAMPLES)]


class _Speaker(AgentExecutor):
    async def execute(self, context: RequestContext, event_queue: EventQueue) -> None:
        if context.message is None:
            return
        task = new_task_from_user_message(context.message)
        await event_queue.enqueue_event(task)
        updater = TaskUpdater(event_queue, task.id, task.context_id)
        for number, (word, frames) in enumerate(speech()):
            for place, frame in enumerate(frames):
                sound = Part(raw=frame, media_type="audio/pcm")
                await updater.add_artifact([sound], "speech", append=bool(number or place))
                await asyncio.sleep(_SAMPLES / _RATE)
            await updater.add_artifact([Part(text=f"{word} ")], "captions", append=bool(number))
        await updater.complete()

    async def cancel(self, context: RequestContext, event_queue: EventQueue) -> None:
        await TaskUpdater(event_queue, context.task_id or "", context.context_id or "").cancel()


if __name__ == "__main__":
    serve_agent(stock_app("physician", f"http://127.0.0.1:{sys.argv[1]}", _Speaker()), int(sys.argv[1]), None)
