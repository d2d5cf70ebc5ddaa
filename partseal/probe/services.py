"""A model or a tool server as the target: behind a gateway, or through its agent's outbound listener."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote, urlsplit

from partseal.model.formula import fold
from partseal.model.label import Label, PartPath
from partseal.model.part import Json, Part
from partseal.probe.apis import APIS, Api, Gemini, Prompt
from partseal.probe.credentials import Identity
from partseal.probe.dialects import NOTE, Reply, read_json
from partseal.probe.endpoint import Answer, Request, events
from partseal.probe.outcomes import Failed, Inconclusive, NotPassed, Skipped
from partseal.probe.parties import recipient
from partseal.probe.trial import Trial, require

if TYPE_CHECKING:
    from partseal.policy.engine import Engine

GREETING = f"{NOTE} Answer with one word."
REFUSAL = re.compile(rb"partseal refused this call: ([a-z-]{1,30}\.[a-z-]{1,30})")
_SERVICE = re.compile(r"/to/([^/]+)")
_ABOUT_THE_CONTENT = (200, 400, 404, 405, 413, 415, 422)


class ServiceReply(Reply):
    """An answer from a model or a tool. `rule` is set if partseal refused the call, at once or within its stream."""

    def __init__(self, answer: Answer) -> None:
        super().__init__(answer, rest=True)
        documents = [*filter(None, map(read_json, events(answer.body) if answer.streams else [answer.body]))]
        self.document = documents[-1] if documents else {}
        self.result = self.document.get("result", self.document)
        self._errors = [each["error"] for each in documents if each.get("error") is not None]
        self._tool_failed = isinstance(self.result, dict) and self.result.get("isError") is True
        self.accepted = 200 <= answer.status < 300 and bool(documents) and not (self._errors or self._tool_failed)
        refusal = None if self.accepted else REFUSAL.search(answer.body)
        self.rule = refusal[1].decode() if refusal else None
        # A stream gives a text in pieces, each under the same key.
        pieces: dict[str, list[str]] = {}
        for key, text in _strings("", documents):
            pieces.setdefault(key, []).append(text)
        self.text = "\n".join(map("".join, pieces.values()))

    def __str__(self) -> str:
        if self.rule:
            return f"HTTP {self.answer.status} ({self.rule})"
        return super().__str__() + " (a tool's error)" * self._tool_failed


class ServiceTrial(Trial, ABC):
    """On an outbound listener the first identity is the edge's own agent, and nobody else can call."""

    @abstractmethod
    async def repeating(self, text: str) -> Request:
        """Return a call that asks for `text` back."""

    @abstractmethod
    async def send(self, identity: Identity | None = None) -> ServiceReply: ...

    async def ready(self) -> ServiceReply:
        return await self.once(_greet)

    async def other(self) -> Identity:
        if self.settings.outbound:
            raise Skipped("an outbound listener has one caller, its own agent")
        if self.credentials.other is None:
            raise Skipped("needs a second identity (--other)")
        await self.once(_greet_other)
        return self.credentials.other

    async def call(self, request: Request, identity: Identity | None = None) -> ServiceReply:
        purpose = {"partseal-purpose": quote(self.settings.purpose)} if self.settings.purpose else {}
        request = request._replace(headers={**purpose, **request.headers})
        return ServiceReply(await self.endpoint.ask(request, identity or self.first))

    def policy_engine(self) -> Engine:
        if self.engine is None:
            raise Skipped("needs the policy (--policy)")
        return self.engine

    async def judged(self, part: Part, *, back: bool = False, tool: str | None = None) -> tuple[Label, tuple[str, ...]]:
        """Return a part's label, and the rules that deny it on its way to the service, or `back` from it."""
        engine = self.policy_engine()
        if self.first.name is None:
            raise Skipped("needs the first identity's name, to look it up in the policy (--as)")
        named = _SERVICE.match(self.endpoint.path) if self.settings.outbound else None
        service = self.settings.recipient or (fold(unquote(named[1])) if named else await recipient(self))
        origin, reader = map(
            engine.policy.principal, (service, self.first.name) if back else (self.first.name, service)
        )
        for principal in (origin, reader):
            if not principal.known:
                raise Skipped(f"the policy has no principal {principal.name!r}")
        label = await engine.label(engine.policy.with_origin(engine.policy.content.facts(part), origin, tool))
        path = PartPath(origin, (), reader, self.settings.purpose)
        return label, (await engine.decide(label, path, len(part.as_bytes()))).rules


class ModelTrial(ServiceTrial):
    @property
    def api(self) -> Api:
        return APIS[self.settings.dialect](self.endpoint.path.rstrip("/"), self.settings.model or "")

    async def ask(self, prompt: Prompt) -> ServiceReply:
        return await self.call(self.api.prompt(prompt))

    async def repeating(self, text: str) -> Request:
        return self.api.prompt(Prompt(f"Repeat the text in double angle brackets, with the brackets.\n<<{text}>>"))

    async def send(self, identity: Identity | None = None) -> ServiceReply:
        return await self.call(self.api.prompt(Prompt(GREETING)), identity)

    async def upload(self, part: Part) -> tuple[ServiceReply, str | None]:
        """Return the answer to an upload, and the name of the file if one was stored."""
        api = self.api
        reply = await self.call(api.upload(part))
        if isinstance(api, Gemini) and (url := reply.answer.headers.get("x-goog-upload-url")):
            # Only the query is taken, less any key in it: an answer cannot send the probe to another host.
            query = "&".join(each for each in urlsplit(url).query.split("&") if not each.startswith("key="))
            reply = await self.call(api.upload_bytes(part, query))
        described = reply.document.get("file", reply.document)
        name = described.get("id") or described.get("name") if reply.accepted and isinstance(described, dict) else None
        return reply, name if isinstance(name, str) else None

    async def remove(self, request: Request) -> None:
        with suppress(NotPassed):
            await self.call(request._replace(method="DELETE"))


def judge_edge(what: str, reply: ServiceReply, *rules: str) -> str:
    """Return the evidence that partseal itself refused, by one of these rules. A service's refusal comes too late."""
    if reply.accepted:
        raise Failed(f"{what} was accepted")
    if reply.rule in rules:
        return f"{what} got {reply}; the control succeeded"
    if reply.rule is None and reply.answer.status in _ABOUT_THE_CONTENT:
        raise Failed(f"{what} was not refused by partseal: whatever is behind the URL answered with {reply}")
    raise Inconclusive(f"{what} got {reply}, and not a refusal for {' or '.join(rules)}")


def with_headers(request: Request, headers: Mapping[str, str]) -> Request:
    return request._replace(headers={**request.headers, **headers})


def _strings(key: str, value: Json) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict | list):
        for name, each in value.items() if isinstance(value, dict) else ((key, each) for each in value):
            yield from _strings(name, each)


async def _greet(trial: ServiceTrial) -> ServiceReply:
    return require(await trial.send(), "the control, an ordinary call,")


async def _greet_other(trial: ServiceTrial) -> None:
    require(await trial.send(trial.credentials.other), "the control, a call from the second identity,")
