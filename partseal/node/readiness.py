"""Why a node cannot serve calls, and how long its certificates and keys have left. No cause names a path."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from cryptography import x509

from partseal.audit.log import AuditLog
from partseal.crypto.roster import Roster
from partseal.identity import tls
from partseal.keys.client import followed_address
from partseal.keys.home import Folder
from partseal.settings.config import Config
from partseal.state import Store

_DAY = 86400


class Readiness:
    """`roster` gives the one in force. All else is read when asked for, so that every worker gives the same answer."""

    def __init__(
        self, config: Config, folder: Folder, audit: AuditLog, store: Store, roster: Callable[[], Roster]
    ) -> None:
        self._config, self._name, self._audit, self._store, self._roster = config, folder.name, audit, store, roster
        self._follows = followed_address(folder, config.authority)
        files = tls.files_of(config, folder)
        self._chain, self._trusted = _Certificates(files.cert), _Certificates(files.ca)

    def causes(self) -> Iterator[str]:
        """Yield each cause as `RULE: TEXT`, under the rule that refused calls get."""
        store, roster, now = self._store, self._roster(), time.time()
        if failure := self._audit.failure:
            yield f"audit.unavailable: {failure}"
        if failure := self._audit.key_failure:
            yield f"custody.unavailable: {failure}"
        if store.failure:
            yield f"state.unavailable: the state store {store.failure}"
        # An agent's own calls are refused until the loss is accepted, however long ago it was.
        if store.lost_at and (self._config.outbound_listen or store.since_loss() < self._config.limits.replay_window):
            yield "state.lost: the state store has lost records; see `partseal state accept-loss`"
        if now > self._keys_end():
            yield "keys.stale: the key authority has been out of reach for too long"
        if roster.is_revoked(self._name):
            yield "principal.revoked: this node has been revoked"
        if chain := self._chain.current():
            if roster.is_revoked_certificate(chain[0].serial_number):
                yield "certificate.revoked: this node's certificate is revoked"
            if problem := next(filter(None, (_out_of_date(each, now) for each in chain)), None):
                yield f"certificate.expired: this node's certificate {problem}"
            # While two CAs are trusted, one of them may have run out.
            trusted = self._trusted.current()
            issuers = [each for each in trusted if each.subject == chain[-1].issuer] or trusted
            if issuers and all(problems := [_out_of_date(each, now) for each in issuers]):
                yield f"certificate.expired: the CA's certificate {problems[0]}"

    def days_left(self) -> Iterator["DaysLeft"]:
        now = time.time()
        for kind, certificates in (("node", self._chain), ("ca", self._trusted)):
            for number, each in enumerate(certificates.current(), 1):
                name = kind if number == 1 else f"{kind}-{number}"
                yield DaysLeft("certificate", name, (each.not_valid_after_utc.timestamp() - now) / _DAY)
        yield DaysLeft("key", "sealing", (self._keys_end() - now) / _DAY)

    def _keys_end(self) -> float:
        """Keys have no date of their own. A node that follows an authority stops sealing when its roster is stale."""
        return (self._follows and self._roster().fresh_until) or math.inf


class DaysLeft(NamedTuple):
    kind: str
    name: str
    days: float


_watched: list[Readiness] = []


@contextmanager
def watching(readiness: Readiness) -> Iterator[None]:
    """Have this process's admin port report on a node, whatever app it is inside of."""
    _watched.append(readiness)
    try:
        yield
    finally:
        _watched.remove(readiness)


def causes() -> list[str]:
    return [*dict.fromkeys(cause for each in _watched for cause in each.causes())]


def days_left() -> list[DaysLeft]:
    """Of several nodes in one process, the least."""
    found = sorted((left for each in _watched for left in each.days_left()), reverse=True)
    return sorted({left[:2]: left for left in found}.values())


class _Certificates:
    """A PEM file's certificates. Like the node's own listener, it keeps the last that could be read."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stamp: object = None
        self._found: list[x509.Certificate] = []
        self.current()

    def current(self) -> list[x509.Certificate]:
        if (stamp := tls.file_stamp(self._path)) != self._stamp:
            with suppress(OSError, ValueError):
                self._found, self._stamp = x509.load_pem_x509_certificates(self._path.read_bytes()), stamp
        return self._found


def _out_of_date(certificate: x509.Certificate, now: float) -> str | None:
    if now > certificate.not_valid_after_utc.timestamp():
        return f"expired on {certificate.not_valid_after_utc:%Y-%m-%d %H:%M} UTC"
    if now < certificate.not_valid_before_utc.timestamp():
        return f"is not valid until {certificate.not_valid_before_utc:%Y-%m-%d %H:%M} UTC; check the clock"
    return None
