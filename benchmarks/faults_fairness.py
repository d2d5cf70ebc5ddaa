"""One bad caller: it floods an edge that has default settings, in one way after another, and others must be served."""

import asyncio
import gzip
import json
import resource
import socket
import sqlite3
import time
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path
from uuid import uuid4

import aiohttp
import psutil

from benchmarks import faults_fairness_agent
from benchmarks.faults_agent import VERSION, send
from benchmarks.gateway_workload import HOSPITAL
from partseal.demo.checks import Check
from partseal.demo.stage import Stage
from partseal.keys.home import Folder

SIZE, UNIT = 62, "MiB in each large body"
EDGE, BAD, GOOD = "physician", "intake", "billing"
MIB = 2**20
CAP = 1024 * MIB
ENGLISH = "The patient was seen at the hospital and her state is stable. "
FRENCH = "L\u2019élève a été reçu à l\u2019hôpital, où sa sœur Éloïse était déjà hospitalisée depuis 3 jours. "


async def run(folder, size, only=None):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 16384) if hard > 0 else 16384, hard))
    figures, checks = {}, []
    with Stage(folder, HOSPITAL) as stage:
        stage.start("agent", faults_fairness_agent.__name__, stage.port("agent"))
        for flood in only or FLOODS:
            stage.gateway(EDGE, upstream=stage.url("agent", "http"))
            stage.wait()
            connector = aiohttp.TCPConnector(limit=0)
            async with aiohttp.ClientSession(headers=VERSION, connector=connector) as session:
                checks += await flood(Edge(stage, session, figures), size)
            stage.kill(EDGE)
    return figures, checks


class Edge:
    def __init__(self, stage, session, figures):
        self.stage, self.session, self.figures = stage, session, figures
        self.tls = {name: stage.tls(name) for name in (BAD, GOOD)}

    def post(self, name, body, **headers):
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {"content-type": "application/json", **headers}
        data = pieces(body) if len(body) > MIB else body
        if len(body) > MIB and not headers.pop("chunked", False):
            headers["content-length"] = str(len(body))
        headers.pop("chunked", None)
        return self.session.post(self.stage.url(EDGE), data=data, headers=headers, ssl=self.tls[name])

    async def status(self, name, body, **headers):
        try:
            async with self.post(name, body, **headers) as response:
                async for _ in response.content.iter_any():
                    pass
                return response.status
        except (aiohttp.ClientError, OSError):
            return 0

    async def small_calls(self, going_on, call=lambda: send({"text": "A short note."})):
        """Return how long each took, in order of length, and how many failed."""
        seconds, failed = [], 0
        while going_on(len(seconds)):
            start = time.perf_counter()
            failed += await self.status(GOOD, call()) != 200
            seconds.append(time.perf_counter() - start)
        return sorted(seconds), failed

    async def served(self, beside, **options):
        try:
            seconds, failed = await asyncio.wait_for(self.small_calls(lambda made: made < 20, **options), 30)
        except TimeoutError:
            return Check(f"Others are served beside {beside}", False, "20 calls took over 30 s")
        return Check(f"Others are served beside {beside}", not failed, f"{failed} failed, {seconds[-1]:.2f} s at most")

    async def until_the_agent_holds_no_more(self):
        counts = [-1, -2, 0]
        while len({*counts[-3:]}) > 1 or not counts[-1]:
            await asyncio.sleep(0.5)
            async with self.session.get(self.stage.url("agent", "http")) as response:
                counts.append(int(await response.text()))
        return counts[-1]

    def peak(self):
        status = Path(f"/proc/{self.stage.pid(EDGE)}/status")
        if not status.exists():
            return psutil.Process(self.stage.pid(EDGE)).memory_info().rss
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024


async def pieces(body):
    for start in range(0, len(body), MIB // 4):
        yield body[start : start + MIB // 4]


def text_of(size, sentence):
    return sentence * (int(size * MIB) // len(sentence.encode()))


def encoded(call):
    return json.dumps(call, ensure_ascii=False, separators=(",", ":")).encode()


def large_bodies(title, call, count=8, **headers):
    async def flood(edge, size):
        packed = "content-encoding" in headers
        # Each needs an id of its own. A gzip body may have several members, so the rest is compressed only once.
        head, _, rest = encoded(call(size)).partition(b'"messageId":"')
        rest = gzip.compress(rest[36:], 1) if packed else rest[36:]
        starts = [head + b'"messageId":"%s' % str(uuid4()).encode() for _ in range(count)]
        bodies = [(gzip.compress(start) if packed else start) + rest for start in starts]
        calls = asyncio.gather(*(edge.status(BAD, body, **headers) for body in bodies))
        seconds, failed = await edge.small_calls(lambda made: not (made and calls.done()))
        statuses, peak = Counter(await calls), edge.peak()
        edge.figures[title] = f"statuses {dict(statuses)}; beside them p99 {p99(seconds) * 1e3:.0f} ms"
        held = peak < CAP and not failed and {200} <= {*statuses} <= {200, 429}
        seen = f"{peak // MIB} MiB; {failed} of {len(seconds)} failed"
        return [Check(f"Under {title} the node stays below 1 GiB and serves others", held, seen)]

    return flood


def p99(seconds):
    return seconds[len(seconds) * 99 // 100]


async def slow_calls(edge, size):
    calls = [asyncio.create_task(edge.status(BAD, send({"text": "hold"}))) for _ in range(300)]
    edge.figures["slow calls that one caller got"] = await edge.until_the_agent_holds_no_more()
    for call in calls:
        call.cancel()
    return [await edge.served("300 slow calls whose caller hung up")]


def stream(text):
    return send({"text": text}, method="SendStreamingMessage")


async def all_streams(edge, size):
    opened = []
    for _ in range(11):
        opened += await asyncio.gather(*(edge.post(BAD, stream("hold")) for _ in range(100)))
    edge.figures["streams that one caller got"] = sum(each.status == 200 for each in opened)
    return [await edge.served("1,100 streams", call=lambda: stream("A short note."))]


async def bare_connections(edge, size):
    with ExitStack() as opened:
        for _ in range(4200):
            opened.enter_context(socket.create_connection(("127.0.0.1", edge.stage.port(EDGE))))
        return [await edge.served("4,200 bare connections")]


def newly_labelled():
    return send({"text": "A short note."}, metadata={"purpose_of_use": f"p{uuid4().hex[:8]}"})


async def varied_labels(edge, size):
    async def vary():
        while True:
            await edge.status(BAD, newly_labelled())

    alone, _ = await edge.small_calls(lambda made: made < 20, newly_labelled)
    callers = [asyncio.create_task(vary()) for _ in range(200)]
    await asyncio.sleep(2)
    beside, failed = await edge.small_calls(lambda made: made < 20, newly_labelled)
    for each in callers:
        each.cancel()
    times = beside[10] / alone[10]
    claim = "Beside 200 calls with ever new labels, another's new label takes at most 10 times as long"
    return [Check(claim, not failed and times <= 10, f"{times:.1f} times")]


async def french_text(edge, size):
    await edge.small_calls(lambda made: made < 50)
    alone, beside, took = [], [], []
    for ending in ("", "SSN 123-45-6789", ""):
        body = encoded(send({"text": text_of(min(size, 30), FRENCH) + ending}))
        alone += (await edge.small_calls(lambda made: made < 400))[0]
        start, call = time.perf_counter(), asyncio.create_task(edge.status(BAD, body))
        beside += (await edge.small_calls(lambda made, call=call: not (made and call.done())))[0]
        took.append(f"{await call} in {time.perf_counter() - start:.1f} s")
    usual, slowed = p99(sorted(alone)), p99(sorted(beside))
    edge.figures["French text"] = f"{', '.join(took)}; the slowest call beside it took {max(beside) * 1e3:.0f} ms"
    seen = f"{usual * 1e3:.1f} ms alone, {slowed * 1e3:.1f} ms beside it, of {len(beside)} calls"
    return [Check("Beside French text small calls keep their p99 within 5 times", slowed <= 5 * usual, seen)]


async def tiny_requests(edge, size):
    def on_record():
        with closing(sqlite3.connect(Folder.find(edge.stage.home, EDGE).audit_db)) as log:
            return log.execute("SELECT sum(length(body)) FROM entries").fetchone()[0]

    most = 0
    for count in (30, 50, 1024):
        before, body = on_record(), gzip.compress(encoded(send(*[{"text": ""}] * count)))
        await edge.status(BAD, body, **GZIP)
        most = max(most, on_record() - before)
    return [Check("A request of about 200 bytes puts under 32 KiB on record", most < 32768, f"{most:,} bytes")]


async def long_task(edge, size):
    process, task, costs = psutil.Process(edge.stage.pid(EDGE)), None, []
    for _ in range(10):
        before = sum(process.cpu_times()[:2])
        for _ in range(100):
            async with edge.post(BAD, send({"text": str(uuid4())}, **({"taskId": task} if task else {}))) as response:
                task = (await response.json())["result"]["task"]["id"]
        costs.append(sum(process.cpu_times()[:2]) - before)
    seen = f"{costs[1] * 10:.1f} ms and {costs[-1] * 10:.1f} ms of CPU time each"
    return [Check("A task's last hundred messages cost at most twice its second", costs[-1] <= 2 * costs[1], seen)]


GZIP = {"content-encoding": "gzip"}
FLOODS = [
    large_bodies("gzip bodies of text", lambda size: send({"text": text_of(size, ENGLISH)}), 24, **GZIP),
    large_bodies("chunked bodies", lambda size: send({"text": text_of(size, ENGLISH)}), chunked=True),
    large_bodies("French text", lambda size: send({"text": text_of(size, FRENCH)}), 4, **GZIP),
    large_bodies("text with an emoji", lambda size: send({"text": text_of(size / 2, FRENCH) + "🙂"}), 4, **GZIP),
    large_bodies("JSON that swells", lambda size: send({"data": {"a": [{}] * (size * 15_000)}}), **GZIP),
    large_bodies("large replies", lambda size: send({"text": f"say {size}"}), 12),
    large_bodies("large events", lambda size: stream(f"say {size}")),
    slow_calls,
    all_streams,
    bare_connections,
    varied_labels,
    french_text,
    tiny_requests,
    long_task,
]
