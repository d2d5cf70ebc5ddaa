"""A running node: its keys, policy, log, state and links, kept current. The pipeline borrows them for each call.

A node that cannot record its own start does not start. It does start while the state store is down.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress

import structlog
from yarl import URL

from partseal.audit.entry import Entry
from partseal.audit.log import AuditLog
from partseal.crypto.frames import EncapsulationCache
from partseal.crypto.sealer import Sealer
from partseal.identity import Authenticator, tls
from partseal.keys.home import Folder
from partseal.keys.renewal import LiveKeys
from partseal.model.errors import InputError, PartsealError, TooFast
from partseal.node import metrics, parsers, readiness
from partseal.node.cards import Cards
from partseal.node.directory import Directory
from partseal.node.exchange import signing
from partseal.node.gate import Gate
from partseal.node.links import Links
from partseal.node.log_service import LogService
from partseal.node.memory import Memory
from partseal.node.services import Services
from partseal.node.shares import Shares
from partseal.node.spans import open_spans
from partseal.policy.bundle import LivePolicy
from partseal.policy.in_force import WAITING
from partseal.protocols.a2a.codec import A2A
from partseal.protocols.a2a.decoding import Routes
from partseal.protocols.a2a.translation import with_own_paths
from partseal.protocols.messages import Headers, Limits
from partseal.settings.config import Config
from partseal.settings.egress import proxy_for
from partseal.state import Store, open_store

log = structlog.get_logger("partseal")

# Any other header could carry a credential, a forged identity or content that no filter has seen.
_TRACE_HEADERS = frozenset(
    {"traceparent", "tracestate", "x-request-id", "b3"}
    | {f"x-b3-{name}" for name in ("traceid", "spanid", "parentspanid", "sampled", "flags")}
)
_MAX_PASSED_HEADER = 512


class Node:
    """Make one with `start`, which raises InputError rather than run on a broken set-up."""

    policy: LivePolicy
    store: Store
    audit: AuditLog
    log_service: LogService
    authenticator: Authenticator
    links: Links
    services: Services
    cards: Cards
    directory: Directory

    def __init__(self, config: Config) -> None:
        self.config = config
        self.folder = Folder.find(config.home, config.name)
        self.name = self.folder.name
        self.keys = LiveKeys(self.folder, config.authority)
        self.sealer = Sealer(self.keys.keyring)
        limits, usual = config.limits, Routes()
        self.limits = Limits(limits.max_body, limits.max_depth, limits.max_parts)
        listed = Routes(
            usual.jsonrpc if config.jsonrpc_paths is None else tuple(config.jsonrpc_paths),
            usual.rest if config.rest_paths is None else tuple(config.rest_paths),
        )
        self.routes = with_own_paths(listed)
        self.a2a = A2A(self.limits, self.routes)
        self.gate = Gate(limits.max_calls, limits.caller_timeout)
        self.memory = Memory(limits.memory, limits.caller_timeout)
        self.encapsulations = EncapsulationCache()
        self.push_url: str | None = None
        self.resources = AsyncExitStack()
        self.spans = open_spans(self.name)
        if self.spans:
            self.resources.push_async_callback(asyncio.to_thread, self.spans.close)
        self._passed = _TRACE_HEADERS.union(config.pass_headers)
        self._streams = Shares(limits.max_streams)
        self._waiting: list[str] = []

    @classmethod
    async def start(cls, config: Config) -> Node:
        node = cls(config)
        try:
            await node._open()
        except BaseException:
            await node.close()
            raise
        return node

    async def close(self) -> None:
        await self.resources.aclose()

    async def catch_up(self) -> bool:
        """Look for new keys now, since a peer has used one that is unknown here. Say whether there were any."""
        before = self.sealer
        await self.keys.catch_up()
        self._use_keys()
        return self.sealer is not before

    def is_revoked(self, certificate: bytes) -> bool:
        return self.sealer.keyring.roster.is_revoked_certificate(tls.read_leaf(certificate).serial)

    def passed_headers(self, headers: Headers) -> Headers:
        """Return those of a caller's headers that go on with its call."""
        return {
            name: value
            for name in self._passed.intersection(headers)
            if (value := headers[name]).isascii() and (len(value) <= _MAX_PASSED_HEADER or name not in _TRACE_HEADERS)
        }

    def open_stream(self, owner: str = "") -> None:
        if not self._streams.take(owner):
            raise TooFast("streams.too-many", "this caller has its share of the node's streams open")
        metrics.streams(+1)

    def close_stream(self, owner: str = "") -> None:
        self._streams.give(owner)
        metrics.streams(-1)

    def every_second(self, chore: Callable[[], Awaitable[object]]) -> None:
        """Keep doing `chore` until the node closes. Each has its own task, so a slow one delays no other."""
        task = asyncio.create_task(_repeat(chore))

        async def stop() -> None:
            task.cancel()
            await asyncio.wait([task])

        self.resources.push_async_callback(stop)

    async def _open(self) -> None:
        config, folder, opened = self.config, self.folder, self.resources
        self.policy = await LivePolicy.start(
            config.policy or str(folder.policy),
            bundle_key=config.bundle_key,
            opa_url=config.opa_url,
            state_dir=folder.path,
            home=folder.home,
            proxy=_proxy(config.policy or ""),
        )
        opened.push_async_callback(self.policy.close)
        if self.name not in self.policy.engine.policy.principals:
            raise InputError(f'{config.policy or folder.policy}: this policy has no principal "{self.name}"')
        opened.push_async_callback(self.keys.close)
        await self.keys.refresh(self.policy.engine.policy.digest)
        keyring = self.keys.keyring
        self.audit = await signing(
            keyring,
            AuditLog.open,
            config.audit or folder.audit_db,
            node=self.name,
            signing_seed=keyring.signing.seed,
            digest_key=keyring.digest_key,
            witnesses=config.witnesses,
            remember_in=folder.path,
        )
        opened.callback(self.audit.close)
        self.log_service = LogService(config, folder, self.audit, keyring.digest_key)
        self.store = await open_store(config.state or folder.state_db, self.name, remember_in=folder.state_db.parent)
        opened.push_async_callback(self.store.close)
        watched = readiness.Readiness(config, folder, self.audit, self.store, lambda: self.keys.keyring.roster)
        opened.enter_context(readiness.watching(watched))
        self.authenticator = Authenticator(config, folder, self.store)
        opened.push_async_callback(self.authenticator.close)
        self.links = Links(config, folder, lambda: self.sealer.keyring.roster)
        opened.push_async_callback(self.links.close)
        self.services = Services(config, self.limits, self.links)
        opened.push_async_callback(self.services.close)
        for name in config.services:
            if name not in self.policy.engine.policy.principals:
                raise InputError(f'the service "{name}" is no principal of the policy: add it under `principals`')
        self.cards = Cards(config, keyring, self.routes, self.authenticator.schemes)
        self.directory = Directory(config, self.name, self.policy, self.store, self.links, self.cards, self.limits)
        self.detect_faces = parsers.prepare(config, self.policy.engine.policy)
        self._use_keys()
        await self.audit.record(self._policy_entry("start"))
        self._report_waiting(self.policy.waiting)
        opened.callback(self._report_waiting, [])
        for chore in (
            self._refresh_keys,
            self._refresh_policy,
            self.directory.refresh,
            self.audit.tick,
            self.store.tick,
        ):
            self.every_second(chore)

    async def _refresh_keys(self) -> None:
        await self.keys.refresh(self.policy.engine.policy.digest)
        self._use_keys()
        self.links.renew()

    def _use_keys(self) -> None:
        keyring = self.keys.keyring
        if keyring is not self.sealer.keyring:
            self.sealer = Sealer(keyring)
            self.audit.use_key(keyring.signing.seed)
            self.cards.use_key(keyring)

    async def _refresh_policy(self) -> None:
        try:
            changed = await self.policy.refresh()
        except InputError:
            self.audit.note(self._policy_entry("reload")._replace(decision="deny", rules=("policy.refused",)))
            raise
        self._report_waiting(self.policy.waiting)
        if changed:
            await self.audit.record(self._policy_entry("reload"))
            log.info("a new policy is in force", policy=self.policy.engine.policy.digest)

    def _report_waiting(self, waiting: list[str]) -> None:
        before, self._waiting = self._waiting, waiting
        metrics.policies_waiting(bool(waiting) - bool(before))
        if waiting and waiting != before:
            self.audit.note(self._policy_entry("reload")._replace(decision="deny", rules=("policy.waiting",)))
            log.warning(WAITING, weakens=waiting[:20])

    def _policy_entry(self, cause: str) -> Entry:
        # `patient_tokens` tells a reviewer that this log can be searched without the patient's id itself.
        detail: dict[str, str | bool] = {"cause": cause, "shadow": self.config.shadow, "patient_tokens": True}
        return Entry("policy-change", "allow", policy=self.policy.engine.policy.digest, detail=detail)


def _proxy(location: str) -> URL | None:
    with suppress(ValueError):  # reading the policy reports a bad URL
        return proxy_for(URL(location))
    return None


async def _repeat(chore: Callable[[], Awaitable[object]]) -> None:
    reported = None
    while True:
        await asyncio.sleep(1)
        try:
            await chore()
            reported = None
        except Exception as error:
            # Only our own errors are known to hold no content.
            cause = str(error) if isinstance(error, PartsealError) else type(error).__name__
            if cause != reported:
                # A full disk must not end the chore, or the node would never hear of a revocation again.
                with suppress(OSError, ValueError):
                    log.warning("keeping what is in use", chore=chore.__name__.strip("_"), cause=cause)
            reported = cause
