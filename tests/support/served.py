"""A small ASGI app under `serve`, in a process of its own: `python -m tests.support.served CONFIG`."""

import asyncio
import json
import os
import sys
from pathlib import Path

from partseal.adapters.server.serving import serve
from partseal.identity import tls
from partseal.model.errors import InputError, PartsealError
from partseal.node import metrics
from partseal.settings.config import load_config


class App:
    """Files beside the config steer it: `broken` stops a start, `unready` fails readiness, `go` ends /wait."""

    def __init__(self, config, folder):
        self.config = config
        self.folder = folder

    def ready(self):
        return not (self.folder / "unready").exists()

    async def __call__(self, scope, receive, send):
        if scope["type"] == "lifespan":
            await receive()
            if (self.folder / "broken").exists():
                raise InputError("policy.yaml:3:1: it is broken")
            (self.folder / f"started.{os.getpid()}").touch()
            await send({"type": "lifespan.startup.complete"})
            await receive()
            (self.folder / f"stopped.{os.getpid()}").touch()
            await send({"type": "lifespan.shutdown.complete"})
            return
        while (await receive()).get("more_body"):
            pass
        if scope["path"] == "/crash":
            raise ValueError(scope["query_string"].decode())
        if scope["path"] == "/wait":
            (self.folder / "waiting").touch()
            while not (self.folder / "go").exists():
                await asyncio.sleep(0.02)
        certificate = tls.certificate_of(scope)
        seen = {
            "pid": os.getpid(),
            "caller": certificate and tls.peer_name(certificate, self.config),
            "headers": [name.decode() for name, _ in scope["headers"]],
        }
        body = bytes(24 * 2**20) if scope["path"] == "/large" else json.dumps(seen).encode()
        metrics.count_call("send", 200, 0.002)
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % len(body))]})
        await send({"type": "http.response.body", "body": body})


if __name__ == "__main__":
    path = Path(sys.argv[1])
    try:
        settings = load_config(path)
        serve(lambda: App(settings, path.parent), settings)
    except PartsealError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
