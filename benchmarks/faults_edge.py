"""What the scenarios of a lost log, a failing store and a wrong clock share: one edge, its agent, and its operator."""

import asyncio
import json
import sys
import time
from contextlib import asynccontextmanager, suppress

import aiohttp

from benchmarks.faults_agent import VERSION
from benchmarks.faults_kills import FAR, POLICY, STRANGER
from benchmarks.faults_protocols import ANSWER, Server, call_of, new_tag
from benchmarks.faults_storm import PATIENCE
from partseal.demo.stage import Stage
from partseal.keys.home import Folder


class Edge:
    def __init__(self, stage, server, session):
        self.stage, self.server, self._session = stage, server, session
        self.folder, self._tls = Folder.find(stage.home, FAR), stage.tls(STRANGER)

    async def start(self, **settings):
        admin = f"127.0.0.1:{self.stage.port('admin')}"
        self.stage.gateway(FAR, upstream=self.stage.url("server", "http"), admin_listen=admin, **settings)
        await asyncio.to_thread(self.stage.wait)

    async def send(self, tag=None, *, streams=False):
        """Return the status, or 0 if the call broke."""
        path, body = call_of("a2a", streams, tag or new_tag())
        with suppress(aiohttp.ClientError, OSError):
            async with self.post(path, body) as response:
                return 0 if ANSWER not in await response.text() and response.status == 200 else response.status
        return 0

    def post(self, path, body):
        return self._session.post(self.stage.url(FAR) + path, json=body, headers=VERSION, ssl=self._tls)

    async def admin(self, path):
        async with self._session.get(self.stage.url("admin", "http") + path) as response:
            return response.status, await response.text()

    async def until_readiness(self, cause=None):
        """Return the seconds until /readyz gives 503 with this cause, or else 200. None if it does not."""
        began = time.monotonic()
        while time.monotonic() < began + 60:
            status, text = await self.admin("/readyz")
            if (status == 503 and cause in text) if cause else status == 200:
                return time.monotonic() - began
            await asyncio.sleep(0.1)
        return None

    async def operator(self, *words):
        """Run a command, and return its status and output."""
        command = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "partseal", *map(str, words), stdout=-1, stderr=asyncio.subprocess.STDOUT
        )
        output, _ = await command.communicate()
        return command.returncode, output.decode()

    def accept_loss(self, of):
        return self.operator(of, "accept-loss", "--config", self.stage.folder / "nodes" / f"{FAR}.json")


@asynccontextmanager
async def edge_in(folder):
    (folder / "policy.json").write_text(json.dumps(POLICY))
    with Stage(folder, folder / "policy.json") as stage:
        server = Server()
        await server.start(stage.port("server"))
        try:
            async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(PATIENCE)) as session:
                yield Edge(stage, server, session)
        finally:
            await server.runner.cleanup()
