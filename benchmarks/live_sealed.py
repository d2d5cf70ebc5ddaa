"""What an A2A stream costs, beside a bare relay: `python -m benchmarks.live_sealed [--only ROW] [--json]`.

An agent streams one artifact over JSON-RPC: 20 ms frames of 16-bit sound at 16 kHz, or a word in each event. The bare
relay is the gateway benchmark's bare proxy, and passes on each read as it is. Every process is real, on loopback, with
default settings and the tests' policy for a hospital, which seals speech between nodes and filters text. The run stops
unless every frame or word arrives, and each node's log has counted them all.

In the table a "call" is one frame or event, and its time runs from the agent's write to the listener's read. CPU for
frames is that of calls under way. For words it is that of whole calls, from the request to the last record. The number
of streams for a worker is 20 ms divided by its CPU for a frame, so it leaves no room for anything else.
"""

import asyncio
import sqlite3
import time
from base64 import b64decode
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import aiohttp
import orjson
import psutil

from benchmarks.gateway_load import Contender, Round, cpu_seconds
from benchmarks.gateway_workload import HOSPITAL, new_message
from benchmarks.live_sealed_servers import STAMP, frame, token
from benchmarks.rows import Match, Ratio, Result, cpu, main, take_turns
from partseal.demo.stage import Stage
from partseal.keys.home import Folder

SPEAKER, ROUTER, LISTENER = "physician", "core-gateway", "radiologist"
APART = 0.02

_SERVERS = "benchmarks.live_sealed_servers"
_OPENING = 50  # frames, after which a call counts as under way


class Effort(NamedTuple):
    rounds: int = 3
    streams: int = 10  # few, since a node that falls behind reads several frames at once, which flatters it
    frames: int = 300  # of one stream in one round
    events: int = 500
    hour: int = 180_000


class Site(Stage):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, HOSPITAL)
        self.start("agent", _SERVERS, "speaker", self.port("agent"))
        self.gateway(SPEAKER, upstream=self.url("agent", "http"))
        self.start("billing", _SERVERS, "relay", self.settings("billing", upstream=self.url("agent", "http")))
        self.edge = self._contender("gateway", SPEAKER, gateway=SPEAKER)
        self.bare = self._contender("bare relay", "billing", relay="billing")

    def sealed_path(self) -> Contender:
        self.gateway(ROUTER, peers=self.urls(SPEAKER))
        self.gateway(LISTENER, peers=self.urls(ROUTER), routes={SPEAKER: [ROUTER]})
        path = self._contender("three nodes", LISTENER, sealing=SPEAKER, routing=ROUTER, opening=LISTENER)
        return path._replace(path=f"/to/{SPEAKER}/")

    def require_counted(self, chunks: int, *nodes: str) -> None:
        sql = "SELECT sum(body ->> '$.detail.chunks') FROM entries WHERE body ->> 'event' = 'stream-end'"
        for node in nodes:
            with closing(sqlite3.connect(Folder.find(self.home, node).audit_db)) as log:
                if (log.execute(sql).fetchone()[0] or 0) < chunks:
                    raise RuntimeError(f"{node} did not count every chunk")

    def _contender(self, name: str, entrance: str, **processes: str) -> Contender:
        pids = {role: self.pid(each) for role, each in processes.items()}
        return Contender(name, self.port(entrance), [self.tls(LISTENER)], pids)


async def edge(folder: Path, effort: Effort) -> Result:
    """Speech through one gateway to a plain listener"""
    with Site(folder) as site:
        match = await _play(site, site.edge, effort, partial(_frames, effort=effort))
        site.require_counted(effort.rounds * effort.streams * effort.frames, SPEAKER)
    return Result(match, [Ratio("CPU", match.ratio(cpu), at_most=3)], _delay_and_streams(match))


async def sealed(folder: Path, effort: Effort) -> Result:
    """Speech sealed at the speaker's edge, carried by a routing node, and opened at the listener's"""
    with Site(folder) as site:
        match = await _play(site, site.sealed_path(), effort, partial(_frames, effort=effort))
        site.require_counted(effort.rounds * effort.streams * effort.frames, SPEAKER, ROUTER, LISTENER)
    ratios = [
        Ratio(f"CPU of the {node} node", match.ratio(lambda each, node=node: each.cpu_us[node], cpu), at_most=most)
        for node, most in (("sealing", 5), ("routing", 3), ("opening", 5))
    ]
    return Result(match, ratios, _delay_and_streams(match))


async def events(folder: Path, effort: Effort) -> Result:
    """Streams of 500 words through one gateway, 5 ms apart, and then with no pause"""
    with Site(folder) as site:
        match = await _play(site, site.edge, effort, partial(_words, effort=effort, apart=0.005))
        burst = await _play(site, site.edge, effort, partial(_words, effort=effort, apart=0))
        site.require_counted(2 * effort.rounds * effort.streams * effort.events, SPEAKER)
    ratios = [Ratio("CPU", match.ratio(cpu), at_most=3), Ratio("CPU with no pause", burst.ratio(cpu), at_most=3)]
    return Result(match, ratios, {"cpu_us_with_no_pause": median(cpu(ours) for ours, _ in burst.rounds)})


async def hour(folder: Path, effort: Effort) -> Result:
    """An hour's frames in one sealed call, as fast as the listener takes them"""
    with Site(folder) as site:
        path, grown = site.sealed_path(), {}
        site.wait()
        ours = await _long_call(path, effort.hour, grown)
        match = Match((path.name, site.bare.name), [(ours, await _long_call(site.bare, effort.hour, {}))])
        site.require_counted(effort.hour, SPEAKER, ROUTER, LISTENER)
    ratios = [Ratio(f"memory of the {node} node, end to minute 6", grown[node], at_most=1.05) for node in grown]
    return Result(match, ratios)


ROWS = {row.__name__: row for row in (edge, sealed, events, hour)}


async def _play(site: Site, ours: Contender, effort: Effort, load) -> Match:
    site.wait()
    for each in (ours, site.bare):
        for kind in ("frames", "tokens"):
            _ = [event async for event in _listen(each, kind, 10, 0)]
    return await take_turns({each.name: partial(load, each) for each in (ours, site.bare)}, effort.rounds)


async def _listen(contender: Contender, of: str, count: int, apart: float):
    """Yield each chunk's part, with the time at which it came."""
    message = new_message([{"data": {"of": of, "count": count, "apart": apart}}])
    call = {"jsonrpc": "2.0", "id": 1, "method": "SendStreamingMessage", "params": {"message": message}}
    url, options = f"https://127.0.0.1:{contender.port}{contender.path}", {"ssl": contender.callers[0], "json": call}
    async with (
        aiohttp.ClientSession(headers={"a2a-version": "1.0"}, timeout=aiohttp.ClientTimeout(sock_read=120)) as http,
        http.post(url, **options) as reply,
    ):
        result = {}
        async for line in reply.content:
            if line.startswith(b"data:"):
                came, result = time.monotonic_ns(), orjson.loads(line[5:]).get("result") or {"error": line}
                if "artifactUpdate" in result:
                    yield result["artifactUpdate"]["artifact"]["parts"][0], came
        if "statusUpdate" not in result:
            raise RuntimeError(f"{contender.name} did not finish the stream: {reply.status} {result}")


async def _delays(contender: Contender, count: int, apart: float):
    """Yield each frame's delay in milliseconds, once it is known to be the right frame."""
    number = 0
    async for part, came in _listen(contender, "frames", count, apart):
        heard = b64decode(part["raw"])
        if heard[: STAMP.start] != frame(number):
            raise RuntimeError(f"{contender.name} changed a frame")
        number += 1
        yield (came - int.from_bytes(heard[STAMP])) / 1e6
    if number != count:
        raise RuntimeError(f"{contender.name} lost a frame")


async def _frames(contender: Contender, effort: Effort) -> Round:
    """Measure from when the last call is under way until the first is nearly over."""
    delays, marks, opening = [], [], effort.streams

    async def listen(number: int) -> None:
        nonlocal opening
        await asyncio.sleep(APART * number / effort.streams)
        heard = 0
        async for delay in _delays(contender, effort.frames, APART):
            heard += 1
            opening -= heard == _OPENING
            if len(marks) == 1:
                delays.append(delay)
            if (not marks and not opening) or (len(marks) == 1 and heard >= effort.frames - 2):
                marks.append((time.perf_counter(), cpu_seconds(contender)))

    await asyncio.gather(*map(listen, range(effort.streams)))
    return _round(*marks, delays)


async def _words(contender: Contender, effort: Effort, apart: float) -> Round:
    async def listen() -> None:
        said = "".join([part["text"] async for part, _ in _listen(contender, "tokens", effort.events, apart)])
        if said != "".join(map(token, range(effort.events))):
            raise RuntimeError(f"{contender.name} changed the words")

    before = time.perf_counter(), cpu_seconds(contender)
    await asyncio.gather(*(listen() for _ in range(effort.streams)))
    return _round(before, (time.perf_counter(), cpu_seconds(contender)), [0.0] * effort.streams * effort.events)


async def _long_call(contender: Contender, count: int, grown: dict[str, float]) -> Round:
    before, delays, sizes = (time.perf_counter(), cpu_seconds(contender)), [], []
    async for delay in _delays(contender, count, 0):
        delays.append(delay)
        if len(delays) in (count // 10, count - 1):
            sizes.append({name: psutil.Process(pid).memory_info().rss for name, pid in contender.processes.items()})
    grown |= {name: sizes[1][name] / sizes[0][name] for name in contender.processes}
    return _round(before, (time.perf_counter(), cpu_seconds(contender)), delays)


def _round(before: tuple, after: tuple, delays: list[float]) -> Round:
    spent = {name: (after[1][name] - before[1][name]) / len(delays) * 1e6 for name in after[1]}
    p99 = sorted(delays)[len(delays) * 99 // 100]
    return Round(spent, len(delays) / (after[0] - before[0]), median(delays), p99)


def _delay_and_streams(match: Match) -> dict[str, float]:
    busiest = median(max(ours.cpu_us.values()) for ours, _ in match.rounds)
    return {
        "added_delay_at_p99_ms": median(ours.p99_ms - theirs.p99_ms for ours, theirs in match.rounds),
        "streams_for_the_busiest_worker": APART * 1e6 / (busiest or 1e-9),
    }


if __name__ == "__main__":
    main("live_sealed", __doc__, ROWS, Effort())
