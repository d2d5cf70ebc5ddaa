"""Kill -9 under load, over and over: an edge that calls models, tools and a peer, and the edge of that peer.

Fourteen callers keep one call each under way: every protocol, whole and streamed. A kill comes up to 30 ms after a call
of a random kind has reached the server. Each A2A caller then sends its last two messages again, under their ids.
"""

import asyncio
import json
import multiprocessing
import os
import random
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import aiohttp
import psutil

from benchmarks.faults_agent import VERSION
from benchmarks.faults_protocols import ANSWER, KINDS, SERVICES, Server, call_of, new_tag
from benchmarks.faults_storm import PATIENCE, listens
from partseal.adapters.outbound import agent_token
from partseal.audit.encoding import patient_digest, patient_token
from partseal.audit.query import entries_of
from partseal.cli.gateway import serve_node
from partseal.demo.checks import Check
from partseal.demo.evidence import logs_verify
from partseal.demo.stage import Stage
from partseal.keys.home import Folder
from partseal.settings.config import load_config

SIZE, UNIT = 1000, "kills"
NEAR, FAR, STRANGER = "near", "far", "plain"
POLICY = {
    "version": 1,
    "principals": {name: {"clearance": "high"} for name in (NEAR, FAR, STRANGER, *SERVICES)},
    "modalities": {
        "text": {"match": {"media": ["text/*", "application/json"]}, "confidentiality": "moderate", "derived": "none"}
    },
}
# Each node is forked from a process that has imported these and done nothing else, which makes a start cheap.
_IMPORTED = [
    __name__,
    "partseal.adapters.gateway",
    "partseal.adapters.server.serving",
    "regopy",
    *(f"partseal.protocols.{name}.codec" for name in SERVICES),
]


@dataclass
class Sent:
    protocol: str
    streams: bool
    tag: str
    answered: bool = False  # some of the answer's content came back

    @property
    def kind(self):
        return self.protocol, self.streams

    @property
    def nodes(self):
        return {"a2a": (FAR,), "sealed a2a": (NEAR, FAR)}.get(self.protocol, (NEAR,))


async def run(folder, size):
    (folder / "policy.json").write_text(json.dumps(POLICY))
    with Stage(folder, folder / "policy.json") as stage:
        server, nodes = Server(), Nodes(stage)
        await server.start(stage.port("server"))
        try:
            await asyncio.gather(nodes.start(NEAR), nodes.start(FAR))
            async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(PATIENCE)) as session:
                callers = Callers(stage, session)
                in_flight = await storm(nodes, server, callers, size)
                for sent in callers.to_repeat():
                    callers.repeats[await callers.send(sent)] += 1
                last = [await callers.send(callers.new(*kind)) for kind in KINDS]
        finally:
            nodes.stop()
            await server.runner.cleanup()
        recorded = {name: allowed_in(Folder.find(stage.home, name), callers.sent) for name in (NEAR, FAR)}
        checks = [
            Check("Each kill lands on calls in flight", min(in_flight) > 0, f"{sum(in_flight):,} calls in all"),
            *judge(callers.sent, server.given, recorded, callers.repeats),
            Check("Every protocol works afterwards", last == [200] * len(KINDS), f"{last.count(200)} of {len(last)}"),
            logs_verify(stage.home, (NEAR, FAR)),
        ]
    delivered = Counter(each.protocol for each in callers.sent if server.given[each.tag])
    return {
        "requests delivered": ", ".join(f"{protocol} {count:,}" for protocol, count in delivered.items()),
        "streams that broke after some content": f"{callers.cut:,}",
        "CPU of the nodes, for each kill": f"{nodes.cpu / size:.2f} s",
    }, checks


async def storm(nodes, server, callers, kills):
    """Return how many calls were in flight through the node at each kill."""
    chance, in_flight = random.Random(1), []
    for number in range(1, kills + 1):
        victim, over, arrivals = chance.choice((NEAR, NEAR, FAR)), asyncio.Event(), asyncio.Queue()
        server.arrived, awaited = arrivals.put_nowait, chance.choice(KINDS)
        async with asyncio.timeout(PATIENCE), asyncio.TaskGroup() as group:
            for kind in KINDS:
                group.create_task(callers.keep_sending(kind, over))
            while (sent := callers.under_way.get(await arrivals.get())) is None or sent.kind != awaited:
                pass
            await asyncio.sleep(chance.uniform(0, 0.03))
            in_flight.append(sum(victim in each.nodes for each in callers.under_way.values()))
            nodes.kill(victim)
            over.set()
        await nodes.start(victim)
        if number % 100 == 0:
            print(f"{number} kills so far", file=sys.stderr, flush=True)
    return in_flight


class Nodes:
    def __init__(self, stage):
        self._stage, self._running, self.cpu = stage, {}, 0.0
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(_IMPORTED)
        server = stage.url("server", "http")
        services = {name: {"url": server + path, "dialect": name} for name, path in SERVICES.items()}
        services["http"]["routes"] = ["POST /look"]
        own = {"listen": None, "outbound_listen": f"127.0.0.1:{stage.port(NEAR)}"}
        self._settings = {
            NEAR: stage.settings(NEAR, services=services, peers=stage.urls(FAR), **own),
            FAR: stage.settings(FAR, upstream=server),
        }

    async def start(self, name):
        output = self._stage.folder / "logs" / f"{name}.log"
        self._running[name] = process = self._context.Process(target=_be_node, args=(self._settings[name], output))
        process.start()
        while not await listens(self._stage.port(name)):
            if not process.is_alive():
                raise RuntimeError(f"{name} did not start: {output.read_text()[-500:]}")
            await asyncio.sleep(0.02)

    def kill(self, name):
        process = self._running.pop(name)
        self.cpu += sum(psutil.Process(process.pid).cpu_times()[:2])
        process.kill()
        process.join()
        process.close()

    def stop(self):
        for process in self._running.values():
            process.terminate()
            process.join()


def _be_node(settings, output):
    os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND), sys.stderr.fileno())
    for name in [each for each in os.environ if each.startswith("PARTSEAL_")]:
        del os.environ[name]
    serve_node(load_config(settings))


class Callers:
    def __init__(self, stage, session):
        self._stage, self._session, self._tls = stage, session, stage.tls(STRANGER)
        self._headers = VERSION | {
            "mcp-protocol-version": "2025-11-25",
            "accept": "application/json, text/event-stream",
        }
        self._token = agent_token(Folder.find(stage.home, NEAR))
        self._again = {kind: [] for kind in KINDS}
        self.sent, self.under_way, self.repeats, self.cut = [], {}, Counter(), 0

    def new(self, protocol, streams):
        self.sent.append(Sent(protocol, streams, new_tag()))
        return self.sent[-1]

    def to_repeat(self):
        return [sent for again in self._again.values() for sent in again]

    async def keep_sending(self, kind, over):
        """Only A2A has message ids. A model's or a tool's call that is sent again is a new call."""
        again, last = self._again[kind], []
        while not over.is_set():
            repeated = bool(again)
            sent = again.pop() if again else self.new(*kind)
            status = await self.send(sent)
            if repeated:
                self.repeats[status] += 1
            last = [*last, sent][-2:]
        if kind[0].endswith("a2a"):
            again += last

    async def send(self, sent):
        """Return the status, or 0 if the call broke."""
        path, body = call_of(sent.protocol, sent.streams, sent.tag)
        headers, came = self._headers | {"partseal-patient": sent.tag}, b""
        if sent.protocol == "a2a":
            url = self._stage.url(FAR) + path
        else:
            url = f"{self._stage.url(NEAR, 'http')}/to/{FAR if FAR in sent.nodes else sent.protocol}{path}"
            headers["authorization"] = f"Bearer {self._token}"
        self.under_way[sent.tag], status = sent, 0
        with suppress(aiohttp.ClientError, OSError):
            async with self._session.post(url, json=body, headers=headers, ssl=self._tls) as response:
                async for chunk in response.content.iter_any():
                    came += chunk
                status = response.status
        del self.under_way[sent.tag]
        answered = ANSWER.encode() in came
        sent.answered |= answered
        self.cut += answered and not status
        return 0 if status == 200 and not answered else status


def allowed_in(folder, sent):
    """Return each (tag, direction) that a log allows with content. A service's call has its tag as the patient."""
    key = folder.secrets().digest_key
    tags = {patient_digest(key, patient_token(each.tag)): each.tag for each in sent}
    return {
        (tags.get(entry.get("patient")) or entry.get("message_id"), entry["direction"])
        for entry in entries_of(folder.audit_db, folder.name)
        if (entry["event"], entry["decision"]) == ("decision", "allow") and entry.get("parts")
    }


def judge(sent, given, recorded, repeats):
    """Compare what the server and the callers got with the log of each node on the way."""
    for direction, delivered in (
        ("request", [each for each in sent if given[each.tag]]),
        ("reply", [each for each in sent if each.answered]),
    ):
        missing = [each for each in delivered if any((each.tag, direction) not in recorded[n] for n in each.nodes)]
        kinds = {each.kind for each in delivered}
        seen = f"{len(missing)} of {len(delivered):,} are not, in {len(kinds)} kinds of call"
        yield Check(
            f"Every {direction} that was delivered is on record", len(kinds) == len(KINDS) and not missing, seen
        )
    doubled = sum(count > 1 for count in given.values())
    seen = f"{doubled} did; of {repeats.total():,} messages that were sent again, {repeats[409]:,} got 409"
    yield Check("Nothing runs twice", repeats[409] > 0 and not doubled, seen)
