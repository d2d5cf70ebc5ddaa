"""Flat memory: a node's resident size must not grow with the number of calls that it has served.

Every call ends at one edge. Most come from a plain peer, and one in five sealed, through its sender's gateway and a
routing node. Among them are streams, refusals, repeats and new connections, and each has ids of its own. The first
quarter is not counted, since the caches and SQLite's pages fill in it.
"""

import asyncio
from collections import Counter
from uuid import uuid4

import aiohttp
import psutil

from benchmarks import faults_agent
from benchmarks.faults_agent import VERSION, send
from benchmarks.gateway_workload import HOSPITAL
from partseal.demo.checks import Check
from partseal.demo.stage import Stage

SIZE, UNIT = 200_000, "calls"
NODES = ("intake", "core-gateway", "radiologist")
CALLERS = 16
QUARTERS = 4
MIB = 2**20
ALLOWED_GROWTH = 4 * MIB  # at the full size, 28 bytes for each call at the edge
FILLING = 16 * MIB  # what a shorter run may grow by besides, since its first quarter does not fill the caches


async def run(folder, size):
    with Stage(folder, HOSPITAL) as stage:
        stage.gateway("radiologist", upstream=faults_agent.start(stage, "radiologist", keep=False))
        stage.gateway("core-gateway", peers=stage.urls("radiologist"))
        stage.gateway("intake", peers=stage.urls("core-gateway"), routes={"radiologist": ["core-gateway"]})
        stage.wait()
        sizes, statuses, tls = {name: [] for name in NODES}, Counter(), stage.tls("intake")
        async with aiohttp.ClientSession(headers=VERSION) as session:
            for quarter in range(QUARTERS):
                numbers = iter(range(size * quarter // QUARTERS, size * (quarter + 1) // QUARTERS))
                await asyncio.gather(*(make_calls(stage, session, tls, numbers, statuses) for _ in range(CALLERS)))
                for name in NODES:
                    sizes[name].append(own_memory(stage.pid(name)))

    figures = {f"{name}, MiB after each quarter": ", ".join(f"{n / MIB:.1f}" for n in sizes[name]) for name in NODES}
    wrong = sum(count for (expected, status), count in statuses.items() if status != expected)
    answered = Check("Every call gets the answer that is due", not wrong, f"{wrong} of {statuses.total()} did not")
    return figures, [answered, *(flat(name, sizes[name], size) for name in NODES)]


def own_memory(pid):
    """Leave out the pages of libraries. Linux may drop those at any time, and that would hide a leak."""
    memory = psutil.Process(pid).memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def flat(name, sizes, calls):
    growth, allowed = max(sizes[1:]) - sizes[0], ALLOWED_GROWTH + (FILLING if calls < SIZE else 0)
    claim = f"{name} grows by at most {allowed // MIB} MiB after the first quarter"
    return Check(claim, growth <= allowed, f"{growth / MIB:+.1f} MiB, {max(sizes[1:]) / sizes[0]:.3f} times")


async def make_calls(stage, session, tls, numbers, statuses):
    plain, sealed = stage.url("radiologist"), f"{stage.url('intake')}/to/radiologist/"
    done = None
    for number in numbers:
        kind = number // 5 % 100
        parts = ({"text": f"Note {uuid4()}. " * 20}, {"data": {"visit": number}})
        call, expected = send(*parts, metadata={"patient_id": str(number)}), 200
        if kind < 4:
            call["method"] = "SendStreamingMessage"
        elif kind == 4:
            call, expected = send({"text": str(uuid4()), "metadata": {"content_category": "financial"}}), 403
        elif kind == 5 and done:
            call, expected = done, 409
        headers = {"connection": "close"} if kind == 6 else None
        async with session.post(plain if number % 5 else sealed, json=call, headers=headers, ssl=tls) as response:
            finished = b"TASK_STATE_COMPLETED" in await response.read()
        statuses[expected, response.status if finished or response.status != 200 else None] += 1
        done = call if response.status == 200 else done
