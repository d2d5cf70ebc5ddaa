"""The services that this node's agent may call. Their real keys are added here, and the agent never has them."""

import asyncio
import os
import shutil
import time
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from yarl import URL

from partseal.model.errors import InputError
from partseal.node.exchange import Agent, Answer, Read
from partseal.node.links import Links
from partseal.node.upstream_key import Key
from partseal.protocols.conversations import Conversations
from partseal.protocols.messages import HttpRequest, Limits, content_type
from partseal.protocols.service import ServiceCodec
from partseal.settings.config import SERVICE_DIALECTS, Config, Service
from partseal.settings.egress import proxy_for

if TYPE_CHECKING:
    from partseal.node.stdio import StdioServer

_JOINS_DELTAS = ("openai", "anthropic")
_READS_AT_ONCE = 16  # a stream's first, so that its first words never wait
_BETWEEN_READS = 1 / 16
_BACKLOG = 8192  # bytes in one read


class Services:
    """A node that stands in front of a server has a codec under its own name too."""

    def __init__(self, config: Config, limits: Limits, links: Links) -> None:
        self._links = links
        self.conversations = Conversations()
        self._codecs = {name: _codec(each.dialect, limits, each.routes) for name, each in config.services.items()}
        if config.upstream_dialect in SERVICE_DIALECTS:
            self._codecs[config.name] = _codec(config.upstream_dialect, limits, config.upstream_routes)
        for name, codec in self._codecs.items():
            codec.upstream = str((config.services[name].url if name in config.services else config.upstream) or "")
        self._started = {name: _stdio(name, each, limits) for name, each in config.services.items() if each.command}
        self._asks: dict[str, Agent] = {name: server.ask for name, server in self._started.items()}
        keys = keys_of(config)
        for name, service in config.services.items():
            if service.url:
                send = partial(self._send, name, str(URL(service.url)), proxy_for(URL(service.url)))
                self._asks[name] = partial(keys[name].ask, send, hide=True) if name in keys else send

    def codec(self, name: str) -> ServiceCodec | None:
        return self._codecs.get(name)

    async def ask(self, name: str, request: HttpRequest, caller: str) -> Answer:
        answer = await self._asks[name](request, caller)
        if self._codecs[name].name in _JOINS_DELTAS and content_type(answer.headers)[0] == "text/event-stream":
            return answer._replace(read=paced(answer.read))
        return answer

    async def close(self) -> None:
        await asyncio.gather(*(server.close() for server in self._started.values()))

    async def _send(self, name: str, base: str, proxy: URL | None, request: HttpRequest, caller: str) -> Answer:
        path, mark, query = request.target.partition("?")
        url = URL((base if path == "/" else base.rstrip("/") + path) + mark + query, encoded=True)
        context = self._links.service_tls.get(name)
        return await self._links.send(request.method, url, request.headers, request.body, context, proxy=proxy)


def paced(read: Read) -> Read:
    """Read a fast stream 16 times a second. Judging costs the same for one token as for several that came together."""
    reads, due = 0, 0.0

    async def gathered() -> bytes:
        nonlocal reads, due
        if (wait := due - time.monotonic()) > 0:
            await asyncio.sleep(wait)
        chunk, reads = await read(), reads + 1
        if reads >= _READS_AT_ONCE and len(chunk) < _BACKLOG:
            due = time.monotonic() + _BETWEEN_READS
        return chunk

    return gathered


def keys_of(config: Config) -> dict[str, Key]:
    return {
        name: Key(place, f'key-{"env" if each.key_env else "file"} of "{name}"', each.key_header, each.dialect, config)
        for name, each in config.services.items()
        if (place := each.key_file or each.key_env)
    }


def _stdio(name: str, service: Service, limits: Limits) -> "StdioServer":
    from partseal.node.stdio import StdioServer

    (program, *arguments), folder = service.command or [], service.cwd or os.curdir
    if not os.path.isdir(folder):
        raise InputError(f"services.{name}.cwd: {folder} is not a folder")
    found = shutil.which(os.path.join(folder, program) if os.sep in program else program, path=service.env.get("PATH"))
    if found is None:
        raise InputError(f"services.{name}.command: its program was not found, or cannot be run")
    in_folder = ["/bin/sh", "-c", 'cd "$0" && exec "$@"', os.path.abspath(folder)]
    return StdioServer([*in_folder, os.path.abspath(found), *arguments], service.env, limits)


def _codec(dialect: str, limits: Limits, routes: list[str]) -> ServiceCodec:
    """A node loads only the codecs that it uses."""
    codec: ServiceCodec = import_module(f"partseal.protocols.{dialect}.codec").Codec(limits, tuple(routes))
    return codec
