"""Live audio over WebSocket, beside a bare relay: a call is one 20 ms frame through the edge, and one back.

The frames are 24 kHz PCM. The policy filters text, and gives the voice readers, so its label follows. Every answer is
checked. `streams a worker` is what one core's time would carry, at 50 frames a second each way.
"""

import asyncio
import base64
import math
import random
import secrets
import struct
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import aiohttp
import orjson
import psutil
from aiohttp import WSMsgType

from benchmarks.gateway_load import Round, cpu_seconds
from benchmarks.outbound_site import Gateway
from benchmarks.rows import Match, Ratio, Result, cpu, main, take_turns
from partseal.adapters.outbound import agent_token
from partseal.demo.stage import Stage
from partseal.keys.home import Folder

_FRAME_SECONDS = 0.02
_AN_HOUR = 180_000
_WARM_UP = 8  # frames, which begin the runs and put them on record


class Effort(NamedTuple):
    streams: int = 10
    frames: int = 150  # of each stream, in one round
    rounds: int = 3
    long_call: int = _AN_HOUR


class Dialect(NamedTuple):
    path: str
    frame: Callable[[bytes], bytes]
    kind: WSMsgType = WSMsgType.TEXT
    spelt: Callable[[bytes], bytes] = base64.b64encode  # the sound, as it stands in an answer


def _append(sound: bytes) -> bytes:
    return orjson.dumps({"type": "input_audio_buffer.append", "audio": base64.b64encode(sound).decode()})


def _input(sound: bytes) -> bytes:
    blob = {"data": base64.urlsafe_b64encode(sound).decode(), "mimeType": "audio/pcm;rate=24000"}
    return orjson.dumps({"realtimeInput": {"audio": blob}})


_DIALECTS = {
    "http": Dialect("/talk", bytes, WSMsgType.BINARY, bytes),
    "openai": Dialect("/realtime?model=m", _append),
    "gemini": Dialect("/ws/google.ai.generativelanguage.v1beta.GenerativeService.BidiGenerateContent", _input),
}


class Site(Stage):
    def __init__(self, folder: Path, dialect: str) -> None:
        super().__init__(folder, Path(__file__).with_name("live_policy.yaml"))
        self.dialect, service = _DIALECTS[dialect], self.url("service", "http")
        (key := folder / "service.key").write_text(secrets.token_hex(16))
        settings = {"url": service, "dialect": dialect, "key-file": key, "routes": ["GET /talk"] * (dialect == "http")}
        self.start("service", "benchmarks.live_servers", self.port("service"))
        self.start("relay", "benchmarks.live_servers", self.port("relay"), service)
        self.gateway(
            "agent", listen=None, outbound_listen=f"127.0.0.1:{self.port('agent')}", services={dialect: settings}
        )
        try:
            self.wait()
        except BaseException:
            self.stop()
            raise
        token, path = agent_token(Folder.find(self.home, "agent")), f"/to/{dialect}{self.dialect.path}"
        self.edge = Gateway(self.url("agent", "http") + path, token, {"edge": self.pid("agent")})
        self.relay = Gateway(self.url("relay", "http"), "", {"relay": self.pid("relay")})
        self._frames = [(self.dialect.frame(each), self.dialect.spelt(each)) for each in _speech(500)]

    async def talk(self, through: Gateway, streams: int, frames: int, pause: float, midway=bool) -> Round:
        """Each stream sends a frame every `pause` seconds, or without one as fast as they are answered."""
        headers, times = {"authorization": f"Bearer {through.token}", "content-type": "audio/pcm"}, []
        async with aiohttp.ClientSession(headers=headers) as session, AsyncExitStack() as stack:
            sockets = [await stack.enter_async_context(session.ws_connect(through.url)) for _ in range(streams)]
            await asyncio.gather(*(self._stream(each, _WARM_UP, 0, 0, [], bool) for each in sockets))
            before, started = cpu_seconds(through), time.perf_counter()
            starts = [pause * number / streams for number in range(streams)]
            pairs = zip(sockets, starts, strict=True)
            await asyncio.gather(*(self._stream(each, frames, pause, start, times, midway) for each, start in pairs))
            seconds, after = time.perf_counter() - started, cpu_seconds(through)
        cpu_us = {name: (after[name] - before[name]) / len(times) * 1e6 for name in after}
        return Round(cpu_us, len(times) / seconds, median(times) * 1e3, sorted(times)[len(times) * 99 // 100] * 1e3)

    async def _stream(self, socket, frames: int, pause: float, start: float, times: list, midway) -> None:
        sent, room, first = asyncio.Queue(), asyncio.Semaphore(50), random.randrange(len(self._frames))

        async def speak() -> None:
            began = time.perf_counter() + start
            for number in range(frames):
                if pause:
                    await asyncio.sleep(began + number * pause - time.perf_counter())
                await room.acquire()
                frame, expected = self._frames[(first + number) % len(self._frames)]
                sent.put_nowait((time.perf_counter(), expected))
                await socket.send_frame(frame, self.dialect.kind)

        async def listen() -> None:
            for number in range(frames):
                kind, data, reason = await socket.receive()
                at, expected = sent.get_nowait()
                times.append(time.perf_counter() - at)
                if kind not in (WSMsgType.TEXT, WSMsgType.BINARY) or not _holds(data, expected):
                    raise RuntimeError(f"frame {number} did not come back: {kind.name} {reason or ''}")
                room.release()
                midway(number)

        await asyncio.gather(speak(), listen())


def _holds(answer: str | bytes, expected: bytes) -> bool:
    answer = answer.encode() if isinstance(answer, str) else answer
    return expected in answer or expected in answer.translate(bytes.maketrans(b"-_", b"+/"))


def _speech(frames: int) -> list[bytes]:
    """Return a voiced sound with noise, which swells from silence to half of full scale and back like syllables."""
    noise, samples = random.Random(0), []
    for at in range(480 * frames):
        voiced = sum(math.sin(at * each / 27) / each for each in (1, 2, 5)) / 1.7
        samples.append(int(16000 * max(0, math.sin(at / 1500)) ** 2 * voiced + noise.gauss(0, 40)))
    return [struct.pack("<480h", *samples[at : at + 480]) for at in range(0, len(samples), 480)]


async def _beside_a_relay(folder: Path, effort: Effort, dialect: str) -> Result:
    with Site(folder, dialect) as site:
        talk = partial(site.talk, streams=effort.streams, frames=effort.frames, pause=_FRAME_SECONDS)
        match = await take_turns({"edge": partial(talk, site.edge), "relay": partial(talk, site.relay)}, effort.rounds)
    also = {
        "ms_added_there_and_back_at_p99": median(ours.p99_ms - bare.p99_ms for ours, bare in match.rounds),
        "streams_a_worker": _FRAME_SECONDS * 1e6 / (median(cpu(ours) for ours, _ in match.rounds) or math.nan),
    }
    return Result(match, [Ratio("CPU", match.ratio(cpu), at_most=3)], also)


async def plain(folder: Path, effort: Effort) -> Result:
    """Binary frames on the http dialect"""
    return await _beside_a_relay(folder, effort, "http")


async def realtime(folder: Path, effort: Effort) -> Result:
    """OpenAI's Realtime events"""
    return await _beside_a_relay(folder, effort, "openai")


async def live(folder: Path, effort: Effort) -> Result:
    """Gemini's Live messages"""
    return await _beside_a_relay(folder, effort, "gemini")


async def hour(folder: Path, effort: Effort) -> Result:
    """An hour's Realtime events each way on one socket, as fast as they go"""
    with Site(folder, "openai") as site:
        edge, sizes = psutil.Process(site.pid("agent")), []

        def weigh(number: int) -> None:
            if (number + 1) % (effort.long_call // 10) == 0:
                sizes.append(edge.memory_info().rss / 2**20)

        ours = await site.talk(site.edge, 1, effort.long_call, 0, weigh)
        bare = await site.talk(site.relay, 1, effort.long_call // 10, 0)
    memory = Ratio("the most memory, to that after six minutes", max(sizes) / sizes[0], at_most=1.05)
    also = {"MiB_after_six_minutes": sizes[0], "MiB_at_the_end": sizes[-1]}
    return Result(Match(("edge", "relay"), [(ours, bare)]), [memory], also)


ROWS = {row.__name__: row for row in (plain, realtime, live, hour)}

if __name__ == "__main__":
    main("live", __doc__, ROWS, Effort())
