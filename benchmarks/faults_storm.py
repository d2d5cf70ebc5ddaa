"""Fail-storm: eight agents in a ring, three of which are killed with their nodes, and restarted, over and over.

Each agent's node is its edge, and carries its neighbours' messages too. Every live agent keeps sending to the others:
notes, which all may read, and records, which half of them may read and one node may not carry. When a node is down,
the only other way round the ring is often a forbidden one.
"""

import asyncio
import itertools
import json
import random
import statistics
import time
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import aiohttp

from benchmarks import faults_agent
from benchmarks.faults_agent import VERSION, id_of, received, send
from partseal.audit.query import entries_of
from partseal.demo.checks import Check
from partseal.demo.evidence import logs_verify
from partseal.demo.stage import Stage
from partseal.keys.home import Folder

SIZE, UNIT = 10, "rounds of kills"
RING = [f"agent-{number}" for number in range(8)]
READERS = RING[::2]
UNTRUSTED = RING[3]
KILLED = 3
DOWN, UP = 2.0, 2.0  # seconds from a kill to the restart, and from recovery to the next kill
PAUSE = 0.25  # between two messages of one agent
PATIENCE = 180.0
NOTE = {"text": "a note"}
RECORD = {"text": "a record", "metadata": {"content_category": "record"}}
POLICY = {
    "version": 1,
    "principals": {
        name: {
            "clearance": "moderate",
            "role": "reader" if name in READERS else "other",
            "zone": "outer" if name == UNTRUSTED else "inner",
        }
        for name in RING
    },
    "modalities": {
        "note": {"match": {"media": "text/*"}, "confidentiality": "low"},
        "record": {
            "match": {"media": "text/*", "category": "record"},
            "readers": "role:reader",
            "nodes": "zone:inner",
            "derived": "none",  # or an agent's notes would be records too, once it had read an answer to one
        },
    },
}
NETWORK = {"links": [{"between": [RING[number - 1], name], "cost": 1} for number, name in enumerate(RING)]}


class Sent(NamedTuple):
    id: str
    sender: str
    recipient: str
    record: bool
    succeeded: bool

    @property
    def allowed(self):
        return not self.record or self.recipient in READERS


async def run(folder, size):
    for name, content in (("policy.json", POLICY), ("network.json", NETWORK)):
        (folder / name).write_text(json.dumps(content))
    with Stage(folder, folder / "policy.json") as stage:
        for name in RING:
            start(stage, name)
        stage.wait()
        async with aiohttp.ClientSession(headers=VERSION, timeout=aiohttp.ClientTimeout(PATIENCE)) as session:
            traffic = Traffic(stage, session)
            before = await traffic.everybody_to_everybody()
            during, recoveries = await storm(stage, traffic, size)
            after = await traffic.everybody_to_everybody()
        stage.stop()
        delivered = {name: [message["messageId"] for message in received(stage, name)] for name in RING}
        logs = {name: entries_of(Folder.find(stage.home, name).audit_db, name) for name in RING}
        checks = [*judge(traffic.sent, delivered, logs), recovered(before, after), logs_verify(stage.home, RING)]

    figures = {"success during the storm": f"{success_rate(during):.1%} of {len(during)} allowed messages"}
    for what, seconds in zip(("the restart", "its ports' opening"), zip(*recoveries, strict=True), strict=True):
        figures[f"recovery, from {what} to an agent's first message in and out"] = (
            f"median {statistics.median(seconds):.2f} s, longest {max(seconds):.2f} s"
        )
    return figures, checks


def start(stage, name):
    place = RING.index(name)
    neighbours = stage.urls(RING[place - 1], RING[(place + 1) % len(RING)])
    upstream = faults_agent.start(stage, name, keep=True)
    stage.gateway(name, upstream=upstream, peers=neighbours, network=stage.folder / "network.json")


async def storm(stage, traffic, rounds):
    """Return the allowed messages that were sent meanwhile, and how long each killed agent took to recover."""
    chance, recoveries, first, over = random.Random(1), [], len(traffic.sent), asyncio.Event()
    async with asyncio.TaskGroup() as senders:
        for name in RING:
            senders.create_task(traffic.keep_sending(name, over))
        for _ in range(rounds):
            await asyncio.sleep(UP)
            victims = chance.sample(RING, KILLED)
            for name in victims:
                stage.kill(name)
                stage.kill(f"{name}-agent")
            traffic.dead.update(victims)
            await asyncio.sleep(DOWN)
            for name in victims:
                start(stage, name)
            async with asyncio.timeout(PATIENCE):
                recoveries += await asyncio.gather(*(recovery(stage, traffic, name, victims) for name in victims))
        over.set()
    return [each for each in traffic.sent[first:] if each.allowed], recoveries


async def recovery(stage, traffic, name, victims):
    """Return the seconds until the nearest survivor and `name` reach each other: in all, and once it listened."""
    restarted = time.monotonic()
    for process in (name, f"{name}-agent"):
        while not await listens(stage.port(process)):
            await asyncio.sleep(0.02)
    listening = time.monotonic()
    traffic.dead.remove(name)
    nearest = (RING[(RING.index(name) + step) % len(RING)] for step in (1, -1, 2))
    survivor = next(each for each in nearest if each not in victims)
    for ends in ((survivor, name), (name, survivor)):
        while not (await traffic.send(*ends, record=False)).succeeded:
            await asyncio.sleep(0.05)
    return time.monotonic() - restarted, time.monotonic() - listening


async def listens(port):
    with suppress(OSError):
        _, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.close()
        return True
    return False


class Traffic:
    """Sends as each agent would: with its certificate, through its own node."""

    def __init__(self, stage, session):
        self._stage, self._session = stage, session
        self._tls = {name: stage.tls(name) for name in RING}
        self.sent, self.dead = [], set()

    async def send(self, sender, recipient, record):
        call, succeeded = send(RECORD if record else NOTE), False
        url = f"{self._stage.url(sender)}/to/{recipient}/"
        with suppress(aiohttp.ClientError, OSError):
            async with self._session.post(url, json=call, ssl=self._tls[sender]) as response:
                succeeded = response.status == 200 and "noted" in await response.text()
        self.sent.append(sent := Sent(id_of(call), sender, recipient, record, succeeded))
        return sent

    async def everybody_to_everybody(self):
        """Send both kinds of message between all pairs, and return those that the policy allows."""

        async def send_all(sender):
            return [await self.send(sender, *each) for each in choices(sender)]

        return [each for sent in await asyncio.gather(*map(send_all, RING)) for each in sent if each.allowed]

    async def keep_sending(self, sender, over):
        chance, among = random.Random(sender), choices(sender)
        while not over.is_set():
            if sender not in self.dead:
                await self.send(sender, *chance.choice(among))
            await asyncio.sleep(PAUSE)


def choices(sender):
    return list(itertools.product([name for name in RING if name != sender], (False, True)))


def judge(sent, delivered, logs):
    """Compare what was sent with the ids that each agent was given, and with each node's log."""
    by_id = {each.id: each for each in sent}
    deliveries = [(name, by_id[each]) for name, ids in delivered.items() for each in ids]
    tried = sum(not each.allowed for each in sent)
    forbidden = sum(not each.allowed or each.recipient != name for name, each in deliveries)
    yield Check("No forbidden delivery", tried > 0 and not forbidden, f"{forbidden} of {tried} that were tried")

    records = {each.id for each in sent if each.record and UNTRUSTED not in (each.sender, each.recipient)}
    crossed = records & {entry.get("message_id") for entry in logs[UNTRUSTED]}
    yield Check("No record reaches the node that may not carry it", not crossed, f"{len(crossed)} of {len(records)}")

    allowed = {
        (name, entry.get("message_id"))
        for name, entries in logs.items()
        for entry in entries
        if (entry["event"], entry["decision"], entry.get("direction")) == ("decision", "allow", "request")
    }
    unrecorded = sum(not {(name, each.id), (each.sender, each.id)} <= allowed for name, each in deliveries)
    yield Check(
        "Every delivery is in its sender's log and its recipient's",
        bool(deliveries) and not unrecorded,
        f"{unrecorded} of {len(deliveries)} are not",
    )

    times = Counter(each.id for _, each in deliveries)
    doubled, lost = sum(count > 1 for count in times.values()), sum(e.succeeded and not times[e.id] for e in sent)
    yield Check("No answered message is lost, and none doubled", not lost + doubled, f"{lost} lost, {doubled} doubled")


def recovered(before, after):
    first, last = success_rate(before), success_rate(after)
    return Check(
        "The success rate after recovery is at least 99% of that before",
        first > 0 and last >= 0.99 * first,
        f"{first:.1%} before and {last:.1%} after, of {len(after)} allowed messages",
    )


def success_rate(sent):
    return sum(each.succeeded for each in sent) / len(sent)
