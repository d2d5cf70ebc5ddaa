"""What the serving authority knows, kept current while commands and editors change HOME under it."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

import structlog

from partseal.crypto.authority import Authority
from partseal.keys.authority import vault
from partseal.keys.authority.operations import Office, Undelivered
from partseal.keys.authority.settings import SETTINGS, load_settings
from partseal.keys.keyfiles import Stamp, stamp
from partseal.model.errors import PartsealError, Unavailable
from partseal.node import metrics
from partseal.policy.in_force import WAITING

_RETRY = 15.0
_CERTIFICATE_CHECK = 60.0

_log = structlog.get_logger()


class Upkeep:
    """A broken policy stops start-up. Later, it leaves the last good one in force, as a weaker one does."""

    def __init__(self, office: Office) -> None:
        self.office = office
        self._audit = office.log  # opened here, before several threads want it
        self._source_stamps: list[Stamp] = []
        self._waiting: list[str] = []
        self._read_policy()
        # One principal's broken folder must not keep the service from everybody else. The first tick reports it.
        for work in (office.sync, office.keep_fresh):
            with suppress(Undelivered):
                work()
        self._vault_stamp = stamp(office.home / vault.VAULT)
        self._authority = office.authority()
        self._not_before: dict[str, float] = {}

    def authority(self) -> Authority:
        """Return the authority as the vault has it at this moment, so that a revocation counts from the next call."""
        if (found := stamp(self.office.home / vault.VAULT)) != self._vault_stamp:
            try:
                self._authority = self.office.authority()
            except PartsealError as error:
                _log.error("the vault cannot be read", cause=str(error))
                raise Unavailable("authority.unavailable", "the authority cannot read its vault") from None
            self._vault_stamp = found
        return self._authority

    async def tick(self) -> None:
        office = self.office
        if self._stamps() != self._source_stamps:
            await self._attempt("following the policy", self._follow)
        await self._attempt("signing the roster", self._freshen)
        await self._attempt("renewing certificates", office.renew_certificates, every=_CERTIFICATE_CHECK)
        await self._audit.tick()
        office.done.clear()

    def _stamps(self) -> list[Stamp]:
        paths = [self.office.home / name for name in (str(SETTINGS), *self._files.files)]
        return [stamp(path) for path in paths + self.office.in_force.paths]

    def _read_policy(self) -> None:
        self._files = self.office.policy()
        self.policy, waiting = self._files.policy, self.office.waiting
        if waiting and waiting != self._waiting:
            _log.warning(WAITING, weakens=waiting[:20])
        metrics.policies_waiting(bool(waiting) - bool(self._waiting))
        self._waiting = waiting

    def _follow(self) -> None:
        stamps = self._stamps()
        self._read_policy()
        self.office.settings = load_settings(self.office.home)
        self.office.sync()
        self._source_stamps = stamps

    def _freshen(self) -> None:
        office, authority = self.office, self.authority()
        self._audit.use_key(office.folder.secrets().signing_key(authority.roster).seed)
        if office.needs_freshening(authority, time.time()):
            office.keep_fresh()

    async def _attempt(self, what: str, work: Callable[[], None], every: float = 0) -> None:
        if time.monotonic() >= self._not_before.get(what, 0):
            try:
                await asyncio.to_thread(work)
            except (PartsealError, OSError) as error:
                _log.error(f"the authority failed at {what}", cause=str(error))
                every = max(every, _RETRY)
            self._not_before[what] = time.monotonic() + every
