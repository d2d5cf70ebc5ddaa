"""The admin port: health, readiness and metrics over plain HTTP. It changes nothing and shows no content."""

from collections.abc import Callable
from typing import Any

from partseal.node import metrics, readiness
from partseal.policy.in_force import WAITING

_NO_NODE = "node.not-ready: the node is starting or stopping, or its app says that it is not ready\n"


class Admin:
    def __init__(self, ready: Callable[[], bool]) -> None:
        self._ready = ready

    async def __call__(self, scope: dict[str, Any], _receive: Any, send: Any) -> None:
        status, body = self._answer(scope["method"], scope["path"])
        headers = [
            (b"content-type", b"text/plain; version=0.0.4; charset=utf-8"),
            (b"content-length", b"%d" % len(body)),
            (b"cache-control", b"no-store"),
        ]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    def _answer(self, method: str, path: str) -> tuple[int, bytes]:
        match method in ("GET", "HEAD") and path:
            case "/healthz":
                return 200, b"alive\n"
            case "/readyz":
                note = f"{WAITING}\n".encode() if metrics.policy_waits() else b""
                causes = "".join(f"{cause}\n" for cause in readiness.causes())
                if not causes and self._ready():
                    return 200, b"ready\n" + note
                return 503, f"not ready\n{causes or _NO_NODE}".encode() + note
            case "/metrics":
                return 200, metrics.exposition(readiness.days_left())
        return 404, b"the admin port has GET /healthz, /readyz and /metrics\n"
