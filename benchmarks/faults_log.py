"""The audit log is removed or cut short under a node of two workers, with a stream open."""

import asyncio
import os
from pathlib import Path

from benchmarks.faults_edge import edge_in
from benchmarks.faults_kills import FAR
from benchmarks.faults_protocols import call_of, new_tag
from partseal.audit.query import entries_of
from partseal.demo.checks import Check
from partseal.demo.evidence import logs_verify
from partseal.model.errors import PartsealError

DAMAGE = {
    "audit.db is removed": lambda log: log.unlink(),
    "audit.db is emptied": lambda log: os.truncate(log, 0),
    "its write-ahead log is emptied": lambda log: os.truncate(f"{log}-wal", 0),
    "its write-ahead log is removed": lambda log: Path(f"{log}-wal").unlink(),
}
SIZE, UNIT = len(DAMAGE), "kinds of damage"
CALLS = 20


async def run(folder, size):
    checks = []
    async with edge_in(folder) as edge:
        await edge.start(workers=2)
        for what, damage in [*DAMAGE.items()][:size]:
            checks.append(await survive(edge, what, damage))
    return {}, [*checks, logs_verify(edge.stage.home, [FAR])]


async def survive(edge, what, damage):
    """SQLite can often save a removed file from its open copy. Then nothing is lost, and nothing need be reported."""
    before, after = ([new_tag() for _ in range(CALLS)] for _ in range(2))
    await asyncio.gather(*map(edge.send, before))
    edge.server.hold = asyncio.Event()
    async with edge.post(*call_of("a2a", True, new_tag())) as stream:
        await stream.content.readuntil(b"answer to")
        damage(edge.folder.audit_db)
        edge.server.hold.set()
        went_on = b"It ends" in await stream.read()
    await asyncio.gather(*map(edge.send, after))
    kept = recorded(edge.folder)
    unrecorded = sum(bool(edge.server.given[tag]) and tag not in kept for tag in after)
    if kept >= set(before):
        held = not unrecorded and await edge.until_readiness() is not None
        return Check(f"When {what}, nothing goes unrecorded", held, f"{unrecorded} did, and the log lost nothing")
    unready = await edge.until_readiness("accept-loss") is not None
    status, said = await edge.operator("audit", "verify", "--home", edge.stage.home)
    await edge.accept_loss("audit")
    cured = await edge.until_readiness() is not None and await served(edge)
    return Check(
        f"When {what}, nothing goes unrecorded, and the loss shows until it is accepted",
        not (unrecorded or went_on) and unready and status == 1 and "written" in said and cured,
        f"{unrecorded} did; the stream went on: {went_on}; 503: {unready}; verify: {status}; cured: {cured}",
    )


async def served(edge):
    """Each worker finds out by itself that the loss was accepted."""
    for _ in range(100):
        if set(await asyncio.gather(*(edge.send() for _ in range(CALLS)))) == {200}:
            return True
        await asyncio.sleep(0.1)
    return False


def recorded(folder):
    try:
        return {entry.get("message_id") for entry in entries_of(folder.audit_db, folder.name)}
    except PartsealError:
        return set()
