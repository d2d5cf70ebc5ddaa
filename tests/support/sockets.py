"""An edge with WebSocket services that keep what they are sent."""

import asyncio
import io
import json
import math
import random
import shutil
import ssl
import struct

import pytest
from PIL import Image
from websockets.asyncio.client import connect
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed

from partseal.keys.authority.founding import create_home
from tests.support.network import Network
from tests.support.programs import free_port

POLICY = """
version: 1
denied-parts: refuse
principals:
  agent: {org: mercy, clearance: high}
  ehr: {org: mercy, clearance: high}
  private: {org: mercy, clearance: high}
  cheap: {org: vendor, clearance: low}
modalities:
  text:
    match: {media: [text/*, application/json]}
    confidentiality: low
    filter: {action: redact, detectors: [us-ssn, email]}
  voice:
    match: {media: audio/*}
    confidentiality: low
  photo:
    match: {media: image/*}
    readers: org:mercy
  chart:
    match: {tool: [get_chart, "GET /charts/*"]}
    readers: org:mercy
  scan:
    match: {media: application/dicom}
    cache: no-cache
    readers: org:mercy
"""
SSN, KEY = "536-90-4399", "sk-the-real-key-0123456789"
ROUTES = ["GET /talk", "GET /charts/*"]
PCM = {"content-type": "audio/pcm"}


def speech(number=0):
    """Return 20 ms of a noisy tone, at 24 kHz."""
    noise = random.Random(number)
    return struct.pack("<480h", *(int(3000 * math.sin(at / 9) + noise.gauss(0, 200)) for at in range(480)))


def picture():
    Image.new("RGB", (16, 16), "red").save(out := io.BytesIO(), "JPEG")
    return out.getvalue()


class Service:
    """`answer(frame)` gives the frames that answer one, and `check(frame)` raises for one that the API would refuse."""

    def __init__(self):
        self.requests, self.frames, self.faults, self.connections = [], [], [], []
        self.answer, self.check, self.handshake = lambda frame: [frame], lambda frame: None, lambda connection: None
        self.headers, self.reads = {}, asyncio.Event()
        self.reads.set()

    @property
    def events(self):
        return [*map(json.loads, self.frames)]

    async def start(self, net):
        def note(connection, request):
            self.requests.append(request)
            return self.handshake(connection)

        options = {
            "process_request": note,
            "process_response": lambda _, __, response: response.headers.update(self.headers),
            "select_subprotocol": lambda _, offered: next(iter(offered), None),
        }
        server = await net.keep(
            "services", serve(self._talk, "127.0.0.1", 0, max_size=None, close_timeout=1, **options)
        )
        return f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"

    async def closed(self):
        """Return the code and the reason that ended the latest connection."""
        await (connection := self.connections[-1]).wait_closed()
        return connection.close_code, connection.close_reason

    async def _talk(self, connection):
        self.connections.append(connection)
        try:
            while await self.reads.wait():
                self.frames.append(frame := await connection.recv())
                self.check(frame)
                for each in self.answer(frame):
                    await connection.send(json.dumps(each) if type(each) is dict else each)
        except ConnectionClosed:
            pass
        except Exception as fault:
            self.faults.append(fault)


class Site(Network):
    """The agent's edge, with one service that may read everything and one that may read little."""

    async def start(self, dialect, more=None, **settings):
        self.private, self.cheap, self.address = Service(), Service(), f"127.0.0.1:{free_port()}"
        common = {"dialect": dialect, "key-file": str(self.home / "real.key")}
        common |= {"routes": ROUTES} if dialect == "http" else {}
        services = {name: {"url": await getattr(self, name).start(self), **common} for name in ("private", "cheap")}
        await self.gateway("agent", outbound_listen=self.address, services=services | (more or {}), **settings)
        self.token = (self.home / "principals" / "agent" / "agent.token").read_text()

    async def in_front(self, dialect, **settings):
        """Start the server `private` behind a gateway of its own, and return that one's URL."""
        self.private = Service()
        settings |= {"upstream_routes": ROUTES} if dialect == "http" else {}
        await self.gateway("private", upstream=await self.private.start(self), upstream_dialect=dialect, **settings)
        self.listeners["private"].takes_sockets = self.gateways["private"].takes_sockets
        return self.url("private", "wss")

    def open(self, path, headers=None, **options):
        headers = {"authorization": f"Bearer {self.token}", **(headers or {})}
        return connect(f"ws://{self.address}/to/{path}", additional_headers=headers, proxy=None, **options)

    def trust(self):
        return ssl.create_default_context(cafile=self.home / "principals" / "agent" / "ca.pem")


async def ending(connection):
    """Return the frames that are still to come, and then the closing code and reason."""
    frames = []
    try:
        while True:
            frames.append(await connection.recv())
    except ConnectionClosed:
        return frames, connection.close_code, connection.close_reason


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.01)


@pytest.fixture(scope="session")
def sockets_home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sockets")
    (folder / "policy.yaml").write_text(POLICY)
    create_home(folder / "home", folder / "policy.yaml")
    return folder / "home"


@pytest.fixture
async def site(sockets_home, tmp_path):
    site = Site(shutil.copytree(sockets_home, tmp_path / "home"))
    (site.home / "real.key").write_text(KEY)
    yield site
    await site.close()
    assert not [fault for name in ("private", "cheap") if hasattr(site, name) for fault in getattr(site, name).faults]
