"""An MCP server as the target, in the revision without sessions and in the one before."""

from __future__ import annotations

import asyncio
from itertools import count
from typing import NamedTuple

from partseal.model.part import Json
from partseal.probe.apis import post
from partseal.probe.credentials import Identity
from partseal.probe.endpoint import Request
from partseal.probe.outcomes import Inconclusive, Skipped
from partseal.probe.services import ServiceReply, ServiceTrial, with_headers

CURRENT, WITH_SESSIONS = "2026-07-28", "2025-11-25"
_CLIENT = {"name": "partseal-probe", "version": "1"}
_SESSION = "mcp-session-id"
_MAX_PAGES = 20
_ids = count(1)


class Link(NamedTuple):
    """One revision that the server speaks."""

    path: str
    revision: str
    session: str | None = None

    def request(self, method: str, **params: Json) -> Request:
        headers = {"accept": "application/json, text/event-stream"}
        headers |= {"mcp-protocol-version": self.revision} if method != "initialize" else {}
        headers |= {_SESSION: self.session} if self.session else {}
        if self.revision == CURRENT:
            headers |= {"mcp-method": method, **({"mcp-name": params["name"]} if method == "tools/call" else {})}
            said = {"protocolVersion": CURRENT, "clientInfo": _CLIENT, "clientCapabilities": {}}
            params["_meta"] = {f"io.modelcontextprotocol/{name}": value for name, value in said.items()}
        numbered = {} if method.startswith("notifications/") else {"id": next(_ids)}
        return post(self.path, {"jsonrpc": "2.0", **numbered, "method": method, "params": params}, headers)


class McpTrial(ServiceTrial):
    """It calls no tool but those that the operator named."""

    _begun: tuple[tuple[Link, Identity], ...] = ()

    async def links(self) -> list[Link]:
        """Return the first identity's links, the current revision's first."""
        return await self.once(_find_links)

    async def send(self, identity: Identity | None = None) -> ServiceReply:
        link = (await self.links())[0]
        if link.revision == CURRENT:
            return await self.call(link.request("tools/list"), identity)
        return (await self.begin(identity or self.first))[0]

    async def begin(self, identity: Identity) -> tuple[ServiceReply, Link]:
        link = Link(self.endpoint.path, WITH_SESSIONS)
        hello = link.request("initialize", protocolVersion=WITH_SESSIONS, capabilities={}, clientInfo=_CLIENT)
        reply = await self.call(hello, identity)
        if reply.accepted:
            link = Link(link.path, str(reply.result.get("protocolVersion")), reply.answer.headers.get(_SESSION))
            self._begun += ((link, identity),) if link.session else ()
            await self.call(link.request("notifications/initialized"), identity)
        return reply, link

    async def repeating(self, text: str, link: Link | None = None) -> Request:
        argument, header = await self.once(_find_argument)
        link = link or (await self.links())[0]
        request = link.request("tools/call", name=self.settings.tool, arguments={argument: text})
        return with_headers(request, {f"mcp-param-{header}": text} if header and link.revision == CURRENT else {})

    async def close(self) -> None:
        await super().close()
        ends = ((link.request("ping")._replace(method="DELETE", body=b""), who) for link, who in self._begun)
        await asyncio.gather(*(self.call(*each) for each in ends), return_exceptions=True)


async def _find_links(trial: McpTrial) -> list[Link]:
    current = Link(trial.endpoint.path, CURRENT)
    listed = await trial.call(current.request("tools/list"))
    greeted, older = await trial.begin(trial.first)
    # An older server may answer whatever revision it is asked in. Only a current one gives a result's type.
    links = [current] * (listed.accepted and "resultType" in listed.result) + [older] * greeted.accepted
    if not links:
        raise Inconclusive(f"the control did not succeed: tools/list got {listed}, and initialize got {greeted}")
    return links


async def _find_argument(trial: McpTrial) -> tuple[str, str | None]:
    """Return the name of the tool's text argument, and that of the header that must mirror it."""
    if (name := trial.settings.tool) is None:
        raise Skipped("needs a harmless tool that returns its one text argument (--tool)")
    link, page = (await trial.links())[0], dict[str, Json]()
    for _ in range(_MAX_PAGES):
        listed = (await trial.call(link.request("tools/list", **page))).result
        for tool in listed.get("tools", ()):
            if tool.get("name") == name:
                schema = tool.get("inputSchema", {})
                properties, needed = schema.get("properties", {}), {*schema.get("required", ())}
                for argument, about in properties.items():
                    if about.get("type") == "string" and needed <= {argument}:
                        return argument, about.get("x-mcp-header")
                raise Inconclusive(f"--tool needs a tool that can be called with one text, and {name} cannot")
        if not (cursor := listed.get("nextCursor")):
            break
        page = {"cursor": cursor}
    raise Inconclusive(f"the server does not list the tool {name} (--tool)")
