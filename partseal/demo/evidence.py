"""Checks and calls that several scenarios share."""

import json
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from uuid import uuid4

import httpx
from a2a.types import Part
from google.protobuf.json_format import MessageToDict

from partseal.audit.query import entries_of
from partseal.demo.checks import Check
from partseal.keys.home import Folder
from partseal.model.errors import Refused
from partseal.protocols.a2a.refusals import read_refusal
from partseal.protocols.messages import HttpReply


async def call(http: httpx.AsyncClient, url: str, method: str, params: Mapping[str, Any]) -> httpx.Response:
    """Make one JSON-RPC call. Unlike the stock client, this shows the whole of a refusal."""
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    return await http.post(url, json=body, headers={"a2a-version": "1.0"}, timeout=120)


async def try_to_send(
    http: httpx.AsyncClient, url: str, parts: Iterable[Part], metadata: Mapping[str, Any]
) -> httpx.Response:
    message = {"messageId": str(uuid4()), "role": "ROLE_USER", "parts": [MessageToDict(part) for part in parts]}
    return await call(http, url, "SendMessage", {"message": {**message, "metadata": metadata}})


def refusal_of(response: httpx.Response) -> Refused | None:
    return read_refusal(HttpReply(response.status_code, dict(response.headers), response.content))


def entries(home: Path, node: str, event: str) -> list[dict[str, Any]]:
    return [entry for entry in entries_of(Folder.find(home, node).audit_db, node) if entry["event"] == event]


def logs_verify(home: Path, nodes: Sequence[str]) -> Check:
    """Run `partseal audit verify` as a user would. Each of `nodes` must have a log with entries in it."""
    command = [sys.executable, "-m", "partseal", "audit", "verify", "--home", str(home), "--json"]
    ran = subprocess.run(command, capture_output=True, text=True, check=False)
    sizes = {log["node"]: log["entries"] for log in json.loads(ran.stdout or "{}").get("logs", ())}
    held = ran.returncode == 0 and all(sizes.get(node) for node in nodes)
    seen = f"{sum(sizes.values())} entries in {sum(map(bool, sizes.values()))} logs"
    return Check("Every node's audit log verifies", held, seen if held else ran.stderr.strip() or seen)
