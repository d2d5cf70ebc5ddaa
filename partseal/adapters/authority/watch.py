"""What the serving authority knows, kept current while commands and editors change HOME under it."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from threading import Lock

import structlog

from partseal.crypto.authority import Authority
from partseal.keys.authority import vault
from partseal.keys.authority.operations import AuthorityAdmin
from partseal.keys.authority.publishing import Undelivered
from partseal.keys.authority.settings import SETTINGS, load_settings
from partseal.keys.keyfiles import Stamp, stamp
from partseal.model.errors import PartsealError, Unavailable
from partseal.node import metrics
from partseal.policy.in_force import WAITING

_RETRY = 15.0
_CERTIFICATE_CHECK = 60.0

_log = structlog.get_logger()


class Watcher:
    """A broken policy stops start-up. Later, it leaves the last good one in force, as a weaker one does."""

    def __init__(self, admin: AuthorityAdmin) -> None:
        self.admin = admin
        self._audit = admin.log  # opened here, before several threads want it
        self._source_stamps: list[Stamp] = []
        self._waiting: list[str] = []
        self._read_policy()
        # One principal's broken folder must not keep the service from everybody else. The first tick reports it.
        for work in (admin.sync, admin.keep_fresh):
            with suppress(Undelivered):
                work()
        self._vault_stamp = stamp(admin.home / vault.VAULT)
        self._authority = admin.authority()
        self._not_before: dict[str, float] = {}
        self._renewed = 0.0
        self._reading = Lock()

    async def current(self) -> Authority:
        """Do what `authority` does, off the event loop if the vault has changed: its key may be in custody."""
        if stamp(self.admin.home / vault.VAULT) == self._vault_stamp:
            return self._authority
        return await asyncio.to_thread(self.authority)

    def authority(self) -> Authority:
        """Return the authority as the vault has it at this moment, so that a revocation counts from the next call."""
        with self._reading:
            if (found := stamp(self.admin.home / vault.VAULT)) != self._vault_stamp:
                try:
                    self._authority = self.admin.authority()
                except PartsealError as error:
                    _log.error("the vault cannot be read", cause=str(error))
                    raise Unavailable("authority.unavailable", "the authority cannot read its vault") from None
                self._vault_stamp = found
            return self._authority

    async def tick(self) -> None:
        admin = self.admin
        if self._stamps() != self._source_stamps:
            await self._attempt("following the policy", self._follow)
        await self._attempt("signing the roster", self._freshen)
        await self._attempt("renewing certificates", self._renew)
        await self._audit.tick()
        admin.done.clear()

    def _stamps(self) -> list[Stamp]:
        paths = [self.admin.home / name for name in (str(SETTINGS), *self.files.files)]
        return [stamp(path) for path in paths + self.admin.in_force.paths]

    def _read_policy(self) -> None:
        self.files = self.admin.policy()
        self.policy, waiting = self.files.policy, self.admin.waiting
        if waiting and waiting != self._waiting:
            _log.warning(WAITING, weakens=waiting[:20])
        metrics.policies_waiting(bool(waiting) - bool(self._waiting))
        self._waiting = waiting

    def _follow(self) -> None:
        stamps = self._stamps()
        self._read_policy()
        self.admin.settings = load_settings(self.admin.home)
        self.admin.sync()
        self._source_stamps = stamps

    def _renew(self) -> None:
        # The interval is the wall clock's, so that a jump either way is seen at once.
        if abs(time.time() - self._renewed) >= _CERTIFICATE_CHECK:
            self.admin.renew_certificates()
            self._renewed = time.time()

    def _freshen(self) -> None:
        admin, authority = self.admin, self.authority()
        self._audit.use_key(admin.folder.secrets().signing_key(authority.roster).seed)
        if admin.needs_freshening(authority, time.time()):
            admin.keep_fresh()

    async def _attempt(self, what: str, work: Callable[[], None]) -> None:
        if time.monotonic() >= self._not_before.get(what, 0):
            try:
                await asyncio.to_thread(work)
            except (PartsealError, OSError) as error:
                _log.error(f"the authority failed at {what}", cause=str(error))
                self._not_before[what] = time.monotonic() + _RETRY
