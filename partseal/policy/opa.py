"""Rego on an OPA server, through opa-python-client.

If the server has loaded this very policy as a bundle, it is only asked. Otherwise the policy is uploaded under a root
named for its fingerprint, so that nodes on different versions can share a server, and again if the server forgets it.

Earlier versions stay on the server until it restarts. Whoever can write to the server decides for the node.
"""

import asyncio
import json
import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from partseal.model.errors import InputError, Unavailable, from_extra
from partseal.policy.compiler import INDEX
from partseal.policy.document import shown
from partseal.policy.team_rego import moved

TIMEOUT = 2.0
UPLOAD_TIMEOUT = 30.0


class OpaServer:
    def __init__(self, files: Mapping[str, str], url: str) -> None:
        with from_extra("`engine: opa`", "opa"):
            from opa_client.opa_async import AsyncOpaClient
        host, port, secure = _address(url)
        token = os.environ.get("OPA_TOKEN")
        self._client = AsyncOpaClient(host, port, ssl=secure, token=token, retries=0, timeout=UPLOAD_TIMEOUT)
        self._files = files
        self._index = json.loads(files[INDEX])
        self._root = "partseal"
        self._loading = asyncio.Lock()

    async def start(self) -> None:
        from opa_client.errors import RegoParseError

        await self._client.__aenter__()
        try:
            await self._load()
        except RegoParseError as error:
            raise InputError(f"OPA refused the policy: {shown(error, 300)}") from None
        except Exception as error:
            raise Unavailable("engine.unavailable", f"OPA did not take the policy ({type(error).__name__})") from None

    async def evaluate(self, entry_point: str, given: Any) -> Any:
        result = await self._query(f"{self._root}.{entry_point}.result", given)
        if not isinstance(result, dict) or result.get("fingerprint") != self._index["fingerprint"]:
            await self._load()
            result = await self._query(f"{self._root}.{entry_point}.result", given)
        return result

    async def close(self) -> None:
        await self._client.close_connection()

    async def _query(self, path: str, given: Any) -> Any:
        async with asyncio.timeout(TIMEOUT):
            # Without this parameter, a built-in's error makes a denial vanish.
            answer = await self._client.query_rule(given, path, query_params={"strict-builtin-errors": "true"})
        return answer.get("result")

    async def _load(self) -> None:
        """Find the policy on the server, or put it there."""
        uploaded = f"partseal_{self._index['fingerprint'][:24]}"
        async with self._loading:
            for root in ("partseal", uploaded):
                if await self._query(f"{root}.index.fingerprint", {}) == self._index["fingerprint"]:
                    self._root = root
                    return
            for path, text in self._files.items():
                if path != INDEX:
                    await self._client.update_policy_from_string(
                        moved(text, uploaded), uploaded + path.removeprefix("partseal"), rego_compat=False
                    )
            # Last, because no answer has a fingerprint without it: half a policy decides nothing.
            await self._client.update_or_create_data(self._index, f"{uploaded}/index")
            self._root = uploaded


def _address(url: str) -> tuple[str, int, bool]:
    try:
        parts = urlsplit(url)
        host, secure = parts.hostname, parts.scheme == "https"
        if host and parts.scheme in ("http", "https") and parts.path in ("", "/") and "@" not in parts.netloc:
            return f"[{host}]" if ":" in host else host, parts.port or (443 if secure else 80), secure
    except ValueError:
        pass
    raise InputError("OPA's URL must look like http://127.0.0.1:8181, with no path; a token goes in OPA_TOKEN")
