"""`partseal run` points the live clients of the SDKs at the edge."""

import asyncio
import json
import os
import sys

from tests.integration.services.test_live import script
from tests.support.programs import ROOT
from tests.support.sockets import KEY, SSN, Service
from tests.support.sockets import site as site
from tests.support.sockets import sockets_home as sockets_home

AGENT = f"""
import asyncio, openai
from google import genai

async def main():
    async with openai.AsyncOpenAI().realtime.connect(model="m") as connection:
        await connection.session.update(session={{"type": "realtime", "instructions": "Mind {SSN}"}})
        print((await connection.recv()).type)
    client = genai.Client()
    async with client.aio.live.connect(model="m", config={{"system_instruction": "Mind {SSN}"}}):
        print("set up")

asyncio.run(main())
"""


async def test_both_clients_reach_their_service_through_the_edge_and_past_a_proxy(site):
    realtime, live = Service(), Service()
    realtime.answer = lambda frame: [{"type": "session.updated", "event_id": "e", "session": {"type": "realtime"}}]
    script(live)
    services = {
        name: {"url": await service.start(site), "dialect": dialect, "key-file": "real.key"}
        for name, dialect, service in (("private", "openai", realtime), ("cheap", "gemini", live))
    }
    (settings := site.home / "agent.json").write_text(json.dumps({"home": ".", "as": "agent", "services": services}))
    environment = {"PATH": os.defpath, "PYTHONPATH": str(ROOT), "https_proxy": site.url("nobody", "http")}
    command = ["-m", "partseal", "run", "--config", settings, "--", sys.executable, "-c", AGENT]
    process = await asyncio.create_subprocess_exec(sys.executable, *command, env=environment, stdout=-1, stderr=-1)
    printed, complaints = await process.communicate()
    assert printed.decode().splitlines() == ["session.updated", "set up"], complaints.decode()
    for service in (realtime, live):
        assert "Mind [REDACTED]" in service.frames[0] and KEY in str(service.requests[0].headers)
