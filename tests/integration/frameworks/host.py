"""Runs one framework's agents for the tests, in the frameworks' own environment.

`python -m tests.integration.frameworks.host MODULE PORT`. MODULE has `serve` and `ask`. A part is `{"text": ...}` or
`{"raw": BASE64, "mediaType": ...}`. A peer is a URL, and the folder with the certificate to show there;
or a `partseal://` URL, and the settings of the transport.
"""

import asyncio
import importlib
import socket
import ssl
import sys
from pathlib import Path

import httpx
import uvicorn
from fastapi import FastAPI

import partseal

framework = importlib.import_module(f"{__package__}.{sys.argv[1]}")
control = FastAPI()
prompts, servers = {}, []


def reach(url, folder=None, **transport):
    """This client is all that a framework needs to call through its gateway, or to be its own edge."""
    if transport:
        return url, httpx.AsyncClient(transport=partseal.PartsealTransport(**transport))
    context = ssl.create_default_context(cafile=Path(folder, "ca.pem"))
    context.load_cert_chain(Path(folder, "cert.pem"), Path(folder, "key.pem"))
    return url, httpx.AsyncClient(verify=context, timeout=120, trust_env=False)


@control.post("/serve")
async def serve(script: dict):
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    if "consults" in script:
        script["consults"] = reach(**script["consults"])
    app = await framework.serve(port, prompts.setdefault(port, []), **script)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    servers.append(asyncio.create_task(server.serve([listener])))
    return port


@control.post("/ask")
async def ask(call: dict):
    url, http = reach(**call.pop("peer"))
    async with http:
        return await framework.ask((url, http), **call)


@control.get("/prompts/{port}")
async def prompts_of(port: int):
    return prompts[port]


uvicorn.run(control, host="127.0.0.1", port=int(sys.argv[2]), log_level="warning")
