"""Keys over the years: rotation under load, a revocation in a large home, and a clock that jumps.

In each, `sender` calls `reader` through a node of each, and the reader must open what the sender's node has sealed.
The clock's scenario needs libfaketime and curl.
"""

import asyncio
import json
import os
import shutil
import sys
import time
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import aiohttp

from benchmarks import faults_agent
from benchmarks.faults_agent import VERSION, send
from partseal.crypto.certificates import issued_by
from partseal.demo.checks import Check
from partseal.demo.evidence import logs_verify
from partseal.demo.stage import Stage
from partseal.keys.home import Folder

PATIENCE = 120.0
NOTE = {"text": "a note"}


def faketime_library():
    return next(Path("/usr/lib").glob("**/faketime/libfaketimeMT.so.1"), None)


async def rotation(folder, size):
    """The sender's node runs from the home. The reader's has moved away, and follows the service."""
    with staged(folder) as stage:
        far = Folder.find(shutil.move(stage.home / "principals" / "reader", folder / "far"), "reader")
        near = Folder.find(stage.home, "sender")
        stage.start("authority", "partseal", "authority", "serve", *serving(stage))
        start_nodes(stage, home=far.path, authority=stage.url("authority"))
        renewed = 0
        async with calling(stage) as old:
            for _ in range(size):
                await authority(stage, "rotate-wrapping-key")
                await authority(stage, "rotate-ca")
                newest = near.roster().cas[0]
                renewed += await eventually(lambda ca=newest: issued_by(far.certificate(), ca))
                await more(old)
        async with calling(stage) as new:
            await more(new)
        await authority(stage, "rotate-ca", "--finish")
        await eventually(lambda: all(each.ca.read_text().count("BEGIN") == 1 for each in (near, far)))
        async with calling(stage) as last:
            await more(last)
        stage.stop()
        return {}, [
            none_failed("for a client that keeps its first certificate and CA file", old),
            none_failed("with the new files, before and after the old CAs go", new + last),
            Check("The node on another host takes up each CA", renewed == size, f"{renewed} of {size}"),
            logs_verify(stage.home, ["sender", "authority"]),
        ]


async def bystander(folder, size):
    started = time.monotonic()
    with staged(folder, size) as stage:
        made = time.monotonic() - started
        far = shutil.move(stage.home / "principals" / "far", folder / "far")
        stage.start("authority", "partseal", "authority", "serve", *serving(stage))
        stage.gateway("far", upstream=stage.url("reader-agent", "http"), home=far, authority=stage.url("authority"))
        start_nodes(stage)
        async with calling(stage) as near_calls, calling(stage, "far") as far_calls:
            await more(near_calls)
            started = time.monotonic()
            await authority(stage, "revoke", "bystander-0")
            revoked = time.monotonic() - started
            await more(near_calls, 40)
            await more(far_calls)
    return {"init": f"{made:.1f} s", "revoke": f"{revoked:.1f} s"}, [
        none_failed("to a node in the home", near_calls),
        none_failed("to a node that follows the service", far_calls),
    ]


async def clock(folder, size):
    """Nothing but the two nodes runs, and no command is given."""
    if not (library := faketime_library()):
        return {}, [Check("libfaketime is installed", False, "it is not")]
    offset = folder / "clock"
    faked = {"LD_PRELOAD": str(library), "FAKETIME_TIMESTAMP_FILE": str(offset), "FAKETIME_CACHE_DURATION": "1"}
    faked |= {"FAKETIME_DONT_FAKE_MONOTONIC": "1", "FAKETIME_FORCE_MONOTONIC_FIX": "0", "NO_FAKE_STAT": "1"}
    checks = []

    async def works(days, claim, *, restart=False):
        if restart:
            stage.stop()
        offset.with_suffix(".next").write_text(f"+{days}d")
        offset.with_suffix(".next").replace(offset)
        if restart:
            start_nodes(stage)
        started = time.monotonic()
        while not (held := await curl(stage)) and time.monotonic() - started < PATIENCE:
            await asyncio.sleep(0.5)
        checks.append(Check(claim, held, f"after {time.monotonic() - started:.1f} s"))

    with staged(folder) as stage, mock.patch.dict(os.environ, faked):
        await works(size, f"Nodes that start after {size} days renew by themselves", restart=True)
        await works(2 * size, f"Running nodes renew when {size} more have passed")
        await works(4000, "They replace a CA that has expired")
        await works(0, "They recover when the clock is corrected")
    return {}, checks


SCENARIOS = {
    "rotation": SimpleNamespace(run=rotation, SIZE=3, UNIT="rotations"),
    "bystander": SimpleNamespace(run=bystander, SIZE=2000, UNIT="principals"),
    "expiry": SimpleNamespace(run=clock, SIZE=91, UNIT="days"),
}


def staged(folder, bystanders=1):
    names = ["sender", "reader", "far", *(f"bystander-{number}" for number in range(bystanders))]
    policy = {
        "version": 1,
        "principals": {name: {"role": "staff", "clearance": "high"} for name in names},
        "modalities": {"note": {"match": {"media": "text/*"}, "readers": "role:staff"}},
    }
    (folder / "policy.json").write_text(json.dumps(policy))
    return Stage(folder, folder / "policy.json")


def serving(stage):
    return "--home", stage.home, "--listen", f"127.0.0.1:{stage.port('authority')}"


def start_nodes(stage, **reader):
    upstream = faults_agent.start(stage, "reader", keep=False)
    stage.gateway("reader", upstream=upstream, **reader)
    stage.gateway("sender", upstream=upstream, peers=stage.urls("reader", "far"))
    stage.wait()


async def authority(stage, *arguments):
    await output_of(sys.executable, "-m", "partseal", "authority", *arguments, "--home", stage.home, check=True)


async def curl(stage):
    own = Folder.find(stage.home, "sender")
    files = ("--cacert", own.ca, "--cert", own.cert, "--key", own.key)
    headers = ("-H", "content-type: application/json", "-H", "a2a-version: 1.0")
    url = f"{stage.url('sender')}/to/reader/"
    return b"noted" in await output_of(
        "curl", "-s", "--noproxy", "*", *files, *headers, "-d", json.dumps(send(NOTE)), url
    )


async def output_of(*command, check=False):
    process = await asyncio.create_subprocess_exec(*map(str, command), stdout=asyncio.subprocess.PIPE)
    output, _ = await process.communicate()
    if check and process.returncode:
        raise RuntimeError(f"{command} ended with {process.returncode}")
    return output


@asynccontextmanager
async def calling(stage, to="reader"):
    """Keep calling with the sender's files as they are now. Each call makes a connection, and so a handshake."""
    outcomes, context, over = [], stage.tls("sender"), asyncio.Event()

    async def keep_calling(session):
        while not over.is_set():
            try:
                async with session.post(f"{stage.url('sender')}/to/{to}/", json=send(NOTE), ssl=context) as reply:
                    text = await reply.text()
                    outcomes.append(None if "noted" in text and NOTE["text"] in text else text[:300])
            except (aiohttp.ClientError, OSError) as error:
                outcomes.append(repr(error))
            await asyncio.sleep(0.05)

    connector, timeout = aiohttp.TCPConnector(force_close=True), aiohttp.ClientTimeout(PATIENCE)
    async with aiohttp.ClientSession(headers=VERSION, connector=connector, timeout=timeout) as session:
        task = asyncio.create_task(keep_calling(session))
        try:
            yield outcomes
        finally:
            over.set()
            await task


async def more(outcomes, count=25):
    wanted = len(outcomes) + count
    await eventually(lambda: len(outcomes) >= wanted)


async def eventually(condition):
    with suppress(TimeoutError):
        async with asyncio.timeout(PATIENCE):
            while not condition():
                await asyncio.sleep(0.05)
            return True
    return False


def none_failed(which, outcomes):
    failures = list(filter(None, outcomes))
    seen = f"{len(failures)} of {len(outcomes)} failed" + (f"; first: {failures[0]}" if failures else "")
    return Check(f"No call fails {which}", bool(outcomes) and not failures, seen)
