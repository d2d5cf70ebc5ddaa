"""What the probes of one run share: the endpoint, the controls, and the rule for what counts as a refusal."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar
from urllib.parse import quote, urlsplit

from partseal.model.label import PartPath
from partseal.model.part import Json
from partseal.probe.credentials import Credentials, Identity
from partseal.probe.dialects import Dialect, Reply, marked, new_canary, read_json
from partseal.probe.endpoint import Answer, Endpoint, Request
from partseal.probe.outcomes import Failed, Inconclusive, Skipped

if TYPE_CHECKING:
    from partseal.policy.engine import Engine

T = TypeVar("T")
R = TypeVar("R", bound=Reply)
Exchange = Callable[[], Awaitable[Reply]]

_CARD = "/.well-known/agent-card.json"
_MAX_DIALECTS = 8


@dataclass(frozen=True)
class Settings:
    seconds: float = 15  # for the whole run
    allow_tls12: bool = False
    max_body: int = 64 << 20
    purpose: str | None = None
    recipient: str | None = None  # by default, the principal in the server's certificate
    dialect: str = "a2a"
    outbound: bool = False  # the URL is a service's, on an edge's outbound listener
    inbound: str | None = None  # that edge's A2A URL
    model: str | None = None
    tool: str | None = None  # one that returns its text argument
    denied_tool: str | None = None  # one whose result the first identity may not read
    agent: str | None = None  # the ACP agent to run


class Control(NamedTuple):
    """An ordinary message from the first identity, which the endpoint accepted."""

    dialect: Dialect
    canary: str
    reply: Reply


class Trial:
    """Speaks A2A. For another protocol, a subclass spells the calls and reads the answers."""

    def __init__(self, url: str, credentials: Credentials, settings: Settings, engine: Engine | None = None) -> None:
        self.endpoint = Endpoint(url, credentials, settings.seconds / 2)
        self.credentials = credentials
        self.first = credentials.first
        self.settings = settings
        self.engine = engine
        self._shared: dict[Hashable, asyncio.Task[Any]] = {}

    async def once(self, work: Callable[[Self], Coroutine[Any, Any, T]]) -> T:
        """Return what `work` returns, or raise what it raises, doing it once for all the probes."""
        if work not in self._shared:
            self._shared[work] = asyncio.create_task(work(self))
        result: T = await asyncio.shield(self._shared[work])
        return result

    async def close(self) -> None:
        for task in self._shared.values():
            task.cancel()
        await asyncio.gather(*self._shared.values(), return_exceptions=True)

    async def control(self) -> Control:
        return await self.once(_find_control)

    async def ready(self) -> Reply:
        """Return the answer to an ordinary call, or raise Inconclusive."""
        return (await self.control()).reply

    async def dialect(self) -> Dialect:
        return (await self.control()).dialect

    async def card(self) -> Reply:
        return await self.once(_fetch_card)

    async def other(self) -> Identity:
        """Return the second identity, once the endpoint has accepted a message from it."""
        if self.credentials.other is None:
            raise Skipped("needs a second identity (--other)")
        await self.once(_greet_other)
        return self.credentials.other

    async def task(self) -> str:
        """Return the id of a task that the first identity made, and can fetch."""
        return await self.once(_find_task)

    def unknown_task(self) -> str:
        return new_canary()

    async def message(self, canary: str | None = None) -> Request:
        """Return a new, ordinary message."""
        return (await self.dialect()).send(marked(canary))

    async def fetch(self, task: str) -> Request:
        return (await self.dialect()).get_task(task)

    async def mistakes(self, canary: str) -> dict[str, Request]:
        """Return broken messages with the canary as their content, each under the name of its mistake."""
        dialect = await self.dialect()
        return {
            "cut-off JSON": cut_off(dialect.send({"text": canary}), canary),
            "a part of the wrong type": dialect.send({"text": {"note": canary}}),
            "parts that are no list": dialect.send(fields={dialect.parts_field: canary}),
            "an unknown task": dialect.send(marked(canary), fields={"taskId": new_canary()}),
        }

    async def read(self, answer: Answer) -> Reply:
        return Reply(answer, rest=(await self.dialect()).rest)

    async def call(self, request: Request, identity: Identity | None = None) -> Reply:
        await self.control()
        return await self.read(await self.endpoint.ask(request, identity or self.first))

    async def send(self, identity: Identity | None = None) -> Reply:
        """Send a new, ordinary message."""
        return await self.call(await self.message(), identity)

    async def expect_refusal(self, what: str, fault: Exchange, control: Exchange, *, may_drop: bool = False) -> str:
        """Return the evidence that `fault` is refused where `control` succeeds.

        Some servers refuse a handshake or a large body by hanging up. With `may_drop` that counts, but only when it
        happens twice, each time between two controls that succeed.
        """
        require(await control())
        reply = await fault()
        if not (may_drop and reply.answer.ending == "dropped"):
            return judge(what, reply)
        require(await control())
        if (reply := await fault()).answer.ending != "dropped":
            return judge(what, reply)
        require(await control())
        return f"{what} was cut off twice, between three controls that succeeded"


def cut_off(request: Request, canary: str) -> Request:
    return request._replace(body=request.body[: request.body.index(canary.encode()) + len(canary) + 1])


def require(reply: R, what: str = "the control") -> R:
    if not reply.accepted:
        raise Inconclusive(f"{what} did not succeed: it got {reply}")
    return reply


def judge(what: str, reply: Reply) -> str:
    """Return the evidence that a faulty exchange was refused. Its control must have succeeded already."""
    if reply.accepted:
        raise Failed(f"{what} was accepted")
    if not reply.refused:
        raise Inconclusive(f"{what} got {reply}, which is neither a success nor a refusal")
    return f"{what} got {reply}; the control succeeded"


def interfaces(card: dict[str, Json]) -> list[dict[str, Json]]:
    """Return each entry of an agent card that names a URL."""
    lists = (card.get(name) for name in ("supportedInterfaces", "additionalInterfaces"))
    entries = [*(entry for listed in lists if isinstance(listed, list) for entry in listed), card]
    return [entry for entry in entries if isinstance(entry, dict) and isinstance(entry.get("url"), str)]


async def _fetch_card(trial: Trial) -> Reply:
    for path in dict.fromkeys((trial.endpoint.below(_CARD), _CARD)):
        reply = Reply(await trial.endpoint.ask(Request("GET", path), trial.first), rest=True)
        if reply.accepted:
            break
    return reply


async def _find_control(trial: Trial) -> Control:
    first_reply = None
    for dialect in _dialects(trial, read_json((await trial.card()).answer.body))[:_MAX_DIALECTS]:
        canary = new_canary()
        reply = Reply(await trial.endpoint.ask(dialect.send(marked(canary)), trial.first), rest=dialect.rest)
        if reply.accepted and (reply.task or reply.message):
            return Control(dialect, canary, reply)
        first_reply = first_reply or reply
    detail = " with no task or message in it" if first_reply and first_reply.answer.status == 200 else ""
    raise Inconclusive(f"the control, an ordinary message, did not succeed: it got {first_reply}{detail}")


def _dialects(trial: Trial, card: dict[str, Json]) -> list[Dialect]:
    """List what to try: JSON-RPC at the URL, the card's paths below the URL, then REST at the URL."""
    base, purpose = trial.endpoint.path, trial.settings.purpose
    places = [(False, base)]
    for entry in interfaces(card):
        binding = entry.get("protocolBinding") or entry.get("transport") or entry.get("preferredTransport")
        try:
            # Only the path is taken: a card cannot send the probe to another host.
            path = quote(urlsplit(entry["url"]).path, safe="/%:") or "/"
        except ValueError:
            continue
        if binding in (None, "JSONRPC", "HTTP+JSON") and path.startswith(trial.endpoint.below("/")):
            places.append((binding == "HTTP+JSON", path))
    places.append((True, base))
    return [Dialect(rest, old, path, purpose) for rest, path in dict.fromkeys(places) for old in (False, True)]


async def _greet_other(trial: Trial) -> None:
    other, engine = trial.credentials.other, trial.engine
    reply = await trial.send(other)
    if reply.refused and engine and other and other.name:
        principal = engine.policy.principal(other.name)
        label = await engine.label(engine.policy.content.facts(marked()))
        decision = await engine.decide(label, PartPath(principal, (), principal, trial.settings.purpose))
        if principal.known and decision.rules:
            rules = ", ".join(decision.rules)
            raise Skipped(f"the policy lets {other.name} exchange no text ({rules}), so this needs another --other")
    require(reply, "the control, a message from the second identity,")


async def _find_task(trial: Trial) -> str:
    dialect, _, reply = await trial.control()
    if reply.task is None:
        raise Skipped("the agent answers with a message, so there is no task")
    fetched = await trial.call(dialect.get_task(reply.task))
    if fetched.not_offered:
        raise Skipped(f"the agent keeps no tasks: their owner's fetch got {fetched}")
    require(fetched, "the control, a fetch by the task's owner,")
    return reply.task
