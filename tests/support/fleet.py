"""Gateways as real processes, for tests that stop, starve or multiply them. Agents run in the test's own process."""

import asyncio
import os
import shutil
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import httpx
import psutil
import uvicorn

from partseal.audit.query import entries_of
from partseal.crypto.frames import MEDIA_TYPE, encode_packet
from partseal.crypto.manifest import Entry, Hop, Manifest
from partseal.crypto.packet import start_packet
from partseal.crypto.sealer import Sealer
from partseal.crypto.statement import Statement
from partseal.demo.stage import Stage
from partseal.keys.home import Folder
from partseal.model.part import EXTENSION, Part
from partseal.policy.engine import start_engine
from partseal.policy.language import load_policy
from tests.support.a2a import skeleton_of
from tests.support.authority import eventually
from tests.support.network import VERSION, Agent, message, text
from tests.support.policies import HOSPITAL


class Site(Stage):
    """A hospital under `hospital.yaml`."""

    def __init__(self, folder):
        super().__init__(folder, HOSPITAL)
        self.agents, self._clients = {}, []
        self._ending = ExitStack()

    def __exit__(self, *raised):
        # Clients first, or a gateway would wait for them to end TLS.
        for client in self._clients:
            client.close()
        with self._ending:
            self.stop()

    def serve(self, name, app):
        """Serve an ASGI app on plain HTTP, and return its URL."""
        config = uvicorn.Config(app, port=self.port(name), lifespan="off", interface="asgi3", log_config=None)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, daemon=True)
        thread.start()
        self._ending.callback(thread.join, 30)
        self._ending.callback(setattr, server, "should_exit", True)
        eventually(lambda: server.started)
        return self.url(name, "http")

    def edge(self, name, at=None, **settings):
        """Start a gateway of `name` as the process `at`, and return the agent that all its gateways share."""
        if name not in self.agents:
            self.agents[name] = Agent()
            self.serve(f"{name}-agent", self.agents[name])
        at = at or name
        admin = f"127.0.0.1:{self.port(f'{at}-admin')}"
        self.gateway(at, upstream=self.url(f"{name}-agent", "http"), admin_listen=admin, **{"as": name}, **settings)
        return self.agents[name]

    def copy_of(self, name, at):
        """Return a copy of a principal's folder, as another machine would have it."""
        return shutil.copytree(Folder.find(self.home, name).path, self.folder / "machines" / at)

    def client(self, name, at, timeout=120, **options):
        client = httpx.Client(
            base_url=self.url(at), verify=self.tls(name), headers=VERSION, timeout=timeout, trust_env=False, **options
        )
        self._clients.append(client)
        return client

    def readiness(self, at):
        return httpx.get(self.url(f"{at}-admin", "http") + "/readyz", trust_env=False, timeout=60)

    def ready(self, at):
        return self.readiness(at).status_code == 200

    def entries(self, name, event, log=None):
        found = entries_of(log or Folder.find(self.home, name).audit_db, name)
        return [entry for entry in found if entry["event"] == event]

    def sealed(self, to, *parts):
        """Return a message of intake's, signed and sealed but not sent."""
        return Sealed(self.home, to, parts or [Part("text", "hello")])


class Sealed:
    def __init__(self, home, to, parts):
        self.id, self.to = os.urandom(8).hex(), to
        self.sealer = Sealer(Folder.find(home, "intake").keyring())
        self.envelopes = asyncio.run(self._seal(load_policy(home / "policy.yaml"), parts))
        self._skeleton = skeleton_of(self.id, len(parts))
        now, entries = int(time.time()), tuple(Entry(each.id) for each in self.envelopes)
        self._manifest = Manifest("request", "intake", to, self.id, None, now, now + 600, os.urandom(8), b"", entries)

    def post(self, client, *, via=None, permits=None, **split):
        hop = Hop("intake", via or self.to, **split)
        envelopes = {index: (each,) for index, each in enumerate(self.envelopes)}
        packet = start_packet(self.sealer.keyring, self._manifest, hop, self._skeleton, envelopes, permits)
        headers = {"content-type": MEDIA_TYPE, "a2a-extensions": EXTENSION}
        return client.post("/", content=b"".join(encode_packet(packet)), headers=headers)

    async def _seal(self, policy, parts):
        engine, envelopes = await start_engine(policy), []
        for part in parts:
            label = await engine.label(facts := policy.content.facts(part))
            statement = Statement("intake", "intake", self.id, (self.to,), None, facts, label, True)
            envelopes.append(self.sealer.seal(part, statement, formula=label.seal_to))
        await engine.close()
        return envelopes


class Workers:
    """One principal as `--workers 2`, on the embedded defaults."""

    log = None

    def __init__(self, site, name, **settings):
        self.site, self.name, self.places = site, name, (name, name)
        self.agent = site.edge(name, workers=2, **settings)
        self._folder = Folder.find(site.home, name)

    def clients(self, caller):
        """Return a client for each worker. The other is held still while a connection is made, so cannot take it."""

        def avoiding(other):
            def trace(event, _):
                if event == "connection.connect_tcp.started":
                    other.suspend()
                    eventually(lambda: other.status() == psutil.STATUS_STOPPED)
                elif event.endswith(("start_tls.complete", ".failed")):
                    other.resume()

            hooks = {"request": [lambda request: request.extensions.update(trace=trace)]}
            return self.site.client(caller, self.name, event_hooks=hooks)

        first, second = psutil.Process(self.site.pid(self.name)).children()
        return avoiding(second), avoiding(first)

    def store_down(self):
        return locked(self._folder.state_db)

    def log_down(self):
        return locked(self._folder.audit_db)

    def empty_store(self):
        self._folder.state_db.unlink()


class Replicas:
    """One principal on two machines, which share nothing but Valkey and PostgreSQL."""

    def __init__(self, site, name, valkey, postgres, **settings):
        self.site, self.name, self.places = site, name, (f"{name}-1", f"{name}-2")
        self._valkey, self._postgres, self.log = valkey, postgres, postgres.new_database()
        for at in self.places:
            self.agent = site.edge(name, at, home=site.copy_of(name, at), state=valkey.url, audit=self.log, **settings)

    def clients(self, caller):
        return tuple(self.site.client(caller, at) for at in self.places)

    @contextmanager
    def store_down(self):
        self._valkey.run("save")
        with stopped(self._valkey):
            yield

    def log_down(self):
        return stopped(self._postgres)

    def empty_store(self):
        with stopped(self._valkey):
            (self.site.folder / "dump.rdb").unlink(missing_ok=True)


@contextmanager
def stopped(server):
    server.stop()
    try:
        yield
    finally:
        server.start()


@contextmanager
def locked(database):
    with closing(sqlite3.connect(database, timeout=60, isolation_level=None)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


@contextmanager
def load(*clients, content="hello"):
    """Keep each client sending until the block ends. Gives a growing list of (id, status); 0 is a broken connection."""
    over, outcomes = threading.Event(), []

    def keep_sending(client):
        while not over.is_set():
            sent = message(text(content))
            try:
                status = client.post("/", json=sent).status_code
            except httpx.TransportError:
                status = 0
                over.wait(0.05)
            outcomes.append((id_of(sent), status))

    with ThreadPoolExecutor(len(clients)) as pool:
        sending = [pool.submit(keep_sending, client) for client in clients]
        try:
            yield outcomes
        finally:
            over.set()
    for each in sending:
        each.result()


def more(outcomes, count):
    """Wait until `count` more calls have succeeded."""
    start = len(outcomes)
    eventually(lambda: sum(status == 200 for _, status in outcomes[start:]) >= count)


def hello(client, path="/", **fields):
    return client.post(path, json=message(text("hello"), **fields))


def id_of(sent):
    return sent["params"]["message"]["messageId"]


def ids_given(agent):
    return [each["messageId"] for each in agent.messages]
