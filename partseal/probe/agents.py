"""An ANP, Agora or ACP agent as the target: just enough of each to write the probes' calls and read their answers."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING
from urllib.parse import quote, urlsplit
from uuid import uuid4

from partseal.model.part import Json
from partseal.probe.credentials import Credentials, Identity
from partseal.probe.dialects import Reply, marked, new_canary
from partseal.probe.endpoint import Answer, Request
from partseal.probe.outcomes import Inconclusive, Skipped
from partseal.probe.services import REFUSAL
from partseal.probe.trial import Settings, Trial, cut_off, require

if TYPE_CHECKING:
    from partseal.policy.engine import Engine

_MAX_INTERFACES = 16


class AgentReply(Reply):
    """Agora reports an error with the status 200, and so does ACP for a run that failed."""

    def __init__(self, answer: Answer, *, rest: bool = True) -> None:
        super().__init__(answer, rest=rest)
        self._declined = answer.status == 200 and self.document.get("status") == "error"
        self.accepted = self.accepted and not self._declined

    def __str__(self) -> str:
        if not self.accepted and (rule := REFUSAL.search(self.answer.body)):
            return f"HTTP {self.answer.status} ({rule[1].decode()})"
        return super().__str__() + " (an error)" * self._declined

    @property
    def refused(self) -> bool:
        return self._declined or super().refused

    @property
    def task(self) -> str | None:
        return self._id("run_id")

    @property
    def context(self) -> str | None:
        return self._id("session_id") or self._id("conversationId")

    def _id(self, name: str) -> str | None:
        found = self.document.get(name)
        return found if isinstance(found, str) and 0 < len(found) <= 256 else None


class AgentTrial(Trial, ABC):
    """`task` is what a caller can name again: an ACP run, or an Agora conversation."""

    @abstractmethod
    async def saying(self, content: Json, context: str | None = None) -> Request:
        """Return a message with `content` where its text belongs."""

    async def message(self, canary: str | None = None) -> Request:
        return await self.saying(marked(canary).content)

    async def begin(self) -> str:
        """Return the id of a new context of the first identity's."""
        if (context := require(await self.send()).context) is None:
            raise Skipped("the agent's answers name no session")
        return context

    async def mistakes(self, canary: str) -> dict[str, Request]:
        return {
            "cut-off JSON": cut_off(await self.saying(canary), canary),
            "a part of the wrong type": await self.saying({"note": canary}),
            "a body that is no object": (await self.message())._replace(body=json.dumps([canary]).encode()),
        }

    async def ready(self) -> Reply:
        return await self.once(_greet)

    async def other(self) -> Identity:
        if self.credentials.other is None:
            raise Skipped("needs a second identity (--other)")
        await self.once(_greet_other)
        return self.credentials.other

    def unknown_task(self) -> str:
        return str(uuid4())

    async def read(self, answer: Answer) -> Reply:
        return AgentReply(answer)

    async def call(self, request: Request, identity: Identity | None = None) -> Reply:
        return await self.read(await self.endpoint.ask(request, identity or self.first))

    async def get(self, path: str) -> Reply:
        return AgentReply(await self.endpoint.ask(self.request(path), self.first))

    def request(self, path: str, body: Json = None) -> Request:
        headers = {"partseal-purpose": quote(self.settings.purpose)} if self.settings.purpose else {}
        if body is None:
            return Request("GET", path, headers)
        return Request("POST", path, headers | {"content-type": "application/json"}, json.dumps(body).encode())


class AnpTrial(AgentTrial):
    """The URL is that of the agent's description, with or without its /ad.json."""

    def __init__(self, url: str, credentials: Credentials, settings: Settings, engine: Engine | None = None) -> None:
        super().__init__(url, credentials, settings, engine)
        folder, _, name = self.endpoint.path.rpartition("/")
        self._description = self.endpoint.path if name.endswith(".json") else self.endpoint.below("/ad.json")
        self.endpoint.path = folder or "/" if name.endswith(".json") else self.endpoint.path

    async def card(self) -> Reply:
        return await self.once(AnpTrial._describe)

    async def saying(self, content: Json, context: str | None = None) -> Request:
        path, parameter = await self.once(AnpTrial._find_method)
        call = {"jsonrpc": "2.0", "id": new_canary(), "method": self.settings.tool, "params": {parameter: content}}
        return self.request(path, call)

    async def task(self) -> str:
        raise Skipped("an ANP call leaves no task to fetch")

    async def read(self, answer: Answer) -> Reply:
        return AgentReply(answer, rest=False)

    async def _describe(self) -> Reply:
        return await self.get(self._description)

    async def _find_method(self) -> tuple[str, str]:
        """Return the path of the method's server, and the name of its parameter."""
        description = require(await self.card(), "the control, a fetch of the agent's description,").document
        for entry in _objects(description, "interfaces")[:_MAX_INTERFACES]:
            interface = entry.get("content") or entry.get("definition")
            if not isinstance(interface, dict) and isinstance(entry.get("url"), str):
                interface = (await self.get(_path(entry["url"]))).document
            for method in _objects(interface, "methods"):
                servers = _objects(method, "servers") or _objects(interface, "servers")
                if method.get("name") == self.settings.tool and servers and (params := _objects(method, "params")):
                    return _path(servers[0]["url"]), params[0]["name"]
        raise Inconclusive("the agent's interfaces have no method of that name with a parameter (--tool)")


class AgoraTrial(AgentTrial):
    async def card(self) -> Reply:
        return AgentReply(Answer(404))

    async def saying(self, content: Json, context: str | None = None, **fields: Json) -> Request:
        path = self.endpoint.below(f"/conversations/{quote(context, safe='')}") if context else self.endpoint.path
        return self.request(path, {"protocolHash": None, "protocolSources": [], "body": content, **fields})

    async def begin(self) -> str:
        if (name := require(await self.call(await self.saying(marked().content, multiround=True))).context) is None:
            raise Skipped("the agent begins no conversations")
        return name

    async def task(self) -> str:
        return await self.once(AgoraTrial.begin)

    async def fetch(self, task: str) -> Request:
        return await self.saying(marked().content, task)


class AcpTrial(AgentTrial):
    async def card(self) -> Reply:
        return await self.once(AcpTrial._list)

    async def saying(self, content: Json, context: str | None = None) -> Request:
        message = {"role": "user", "parts": [{"content_type": "text/plain", "content": content}]}
        run = {"agent_name": self.settings.agent or await self._only_agent(), "input": [message], "mode": "sync"}
        return self.request(self.endpoint.below("/runs"), run | ({"session_id": context} if context else {}))

    async def task(self) -> str:
        return await self.once(AcpTrial._find_run)

    async def fetch(self, task: str) -> Request:
        return self.request(self.endpoint.below(f"/runs/{quote(task, safe='')}"))

    async def _list(self) -> Reply:
        return await self.get(self.endpoint.below("/agents"))

    async def _only_agent(self) -> Json:
        agents = _objects(require(await self.card(), "the control, a fetch of the list of agents,").document, "agents")
        if len(agents) != 1:
            raise Inconclusive(f"the server lists {len(agents)} agents, so name the one to run (--agent)")
        return agents[0].get("name")

    async def _find_run(self) -> str:
        if (run := (await self.ready()).task) is None:
            raise Inconclusive("the control's answer names no run")
        require(await self.call(await self.fetch(run)), "the control, a fetch by the run's owner,")
        return run


AGENT_TRIALS: Mapping[str, type[AgentTrial]] = {"anp": AnpTrial, "agora": AgoraTrial, "acp": AcpTrial}


def _objects(holder: Json, name: str) -> list[dict[str, Json]]:
    listed = holder.get(name) if isinstance(holder, dict) else None
    return [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []


def _path(url: str) -> str:
    """Only the path is taken: a description cannot send the probe to another host."""
    return quote(urlsplit(url).path, safe="/%:") or "/"


async def _greet(trial: AgentTrial) -> Reply:
    reply = require(await trial.send(), "the control, an ordinary message,")
    if not reply.document.keys() & {"result", "body", "run_id"}:
        raise Inconclusive(f"the control, an ordinary message, got {reply} with no answer of this protocol in it")
    return reply


async def _greet_other(trial: AgentTrial) -> None:
    require(await trial.send(trial.credentials.other), "the control, a message from the second identity,")
