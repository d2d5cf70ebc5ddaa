"""A node's wall clock jumps forward under load, and is corrected. It needs libfaketime."""

import asyncio
import os
from pathlib import Path
from unittest.mock import patch

from benchmarks.faults_edge import edge_in
from benchmarks.faults_kills import FAR
from benchmarks.faults_protocols import new_tag
from partseal.demo.checks import Check
from partseal.demo.evidence import logs_verify
from partseal.keys.keyfiles import write_file
from partseal.model.errors import PartsealError

SIZE, UNIT = 1500, "calls during the jump"  # enough for the store to be swept
LIMITS = {"rate": 1000, "burst": 1000}


async def run(folder, size):
    if not (library := libfaketime()):
        raise PartsealError("this needs libfaketime: install the package of that name")
    offset = folder / "offset"
    faked = {"LD_PRELOAD": str(library), "FAKETIME_TIMESTAMP_FILE": str(offset), "FAKETIME_CACHE_DURATION": "1"}

    async def start():
        with patch.dict(os.environ, faked, DONT_FAKE_MONOTONIC="1", FAKETIME_FORCE_MONOTONIC_FIX="0", NO_FAKE_STAT="1"):
            await edge.start(limits=LIMITS)

    async def set_clock(days):
        """Wait until the node's own reckoning of its certificate has moved."""
        write_file(offset, b"+%dd\n" % days)
        async with asyncio.timeout(120):
            while abs(await days_left(edge) - (left - days)) > 0.5:
                await asyncio.sleep(0.1)

    async def has_task(tag):
        call = {"jsonrpc": "2.0", "id": 1, "method": "GetTask", "params": {"id": f"t-{tag}"}}
        edge.server.given[tag] -= 1  # a fetch is no second run
        async with edge.post("/", call) as response:
            return "result" in await response.json()

    write_file(offset, b"+0\n")
    async with edge_in(folder) as edge:
        # Without the authority the node cannot renew its certificate. The scenario `expiry` has one that can.
        (edge.stage.home / "authority").rename(folder / "authority")
        await start()
        left, early = await days_left(edge), [new_tag() for _ in range(20)]
        await asyncio.gather(*map(edge.send, early))
        await set_clock(70)  # past the life of every record, but not of the certificates
        for _ in range(0, size, 20):
            await asyncio.gather(*(edge.send() for _ in range(20)))
        during = await asyncio.gather(*map(edge.send, early[:10]))
        edge.stage.kill(FAR)
        await start()
        during += [await edge.send(early[0]), await edge.send()]
        await set_clock(400)
        expired = await edge.until_readiness("certificate.expired")
        await set_clock(0)
        ready, after = await edge.until_readiness(), await asyncio.gather(*map(edge.send, early))
        fresh, owned = await asyncio.gather(*(edge.send() for _ in range(20))), await has_task(early[-1])
    doubled = sum(count > 1 for count in edge.server.given.values())
    refused = during == [409] * 11 + [200] and set(after) == {409}
    return {}, [
        Check(
            "A repeat is refused during the jump, a restart in it, and after", refused and not doubled, f"{doubled} ran"
        ),
        Check("A task still answers to its owner", owned, str(owned)),
        Check(
            "The rate limit lets calls through afterwards", set(fresh) == {200}, f"{fresh.count(200)} of {len(fresh)}"
        ),
        Check(
            "/readyz is 503 past the certificate's end, and 200 again", None not in (expired, ready), f"{left:.0f} days"
        ),
        logs_verify(edge.stage.home, [FAR]),
    ]


def libfaketime():
    return next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)


async def days_left(edge):
    _, text = await edge.admin("/metrics")
    return float(text.partition('partseal_certificate_days_left{certificate="node"}')[2].split()[0])
