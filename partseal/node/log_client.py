"""A reviewer's side of the log service: find the fleet's logs, and ask each node over mutual TLS, or its database.

Addresses come from the reviewer's settings, and then from the `peers` of each node that answers. An address proves
nothing: the certificate there must be that node's, and its checkpoints must be signed by its key in the roster.
"""

import hashlib
import http.client
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import orjson
from pydantic import ValidationError

from partseal.audit import questions
from partseal.audit.answers import answer
from partseal.audit.checkpoints import SIGNATURE, Verifier, origin_of
from partseal.audit.coverage import logs_written
from partseal.audit.questions import Neighbours, Question
from partseal.audit.sources import Channel, Remote, Source, Unreached
from partseal.audit.store import StoreFailed
from partseal.crypto.roster import AUTHORITY, Roster
from partseal.identity import tls
from partseal.keys.client import known_address
from partseal.keys.home import Folder
from partseal.model.errors import InputError, PartsealError, Refused, Unauthenticated
from partseal.protocols.messages import HttpReply
from partseal.settings.config import Config, Peer

CONNECT_TIMEOUT = 5.0
ANSWER_TIMEOUT = 20.0
_AT_ONCE = 16


def fleet_sources(config: Config, local: Sequence[Source], databases: Sequence[str], person: str) -> list[Source]:
    """Return at least one source for each principal of the roster. `local` serves for those with no address."""
    fleet = _Fleet(config, databases, person)
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        fleet.discover(pool)
        found = pool.map(lambda name: fleet.sources(name, [e for e in local if e.node == name]), fleet.roster.names)
        return [source for each in found for source in each]


class _Fleet:
    def __init__(self, config: Config, databases: Sequence[str], person: str) -> None:
        self.config, self._databases, self._person = config, databases, person
        self.folder = Folder.find(config.home, config.name)
        self.roster = self.folder.roster()
        self.context = tls.client_context(config, self.folder)
        self.context.check_hostname = False  # the SPIFFE id is checked instead
        self._peers = dict(config.peers)
        if url := config.authority or known_address(self.folder):
            self._peers.setdefault(AUTHORITY, Peer(url=url))
        self._expected = {AUTHORITY, *(name for route in config.routes.values() for name in route)}
        self._heard: dict[str, Neighbours | None] = {}

    def discover(self, pool: ThreadPoolExecutor) -> None:
        while names := sorted((self._peers.keys() & {*self.roster.names}) - self._heard.keys()):
            for name, heard in zip(names, [*pool.map(self._neighbours, names)], strict=True):
                self._heard[name] = heard
                if heard:
                    self._learn(heard)
        # A newer roster may have named them by now.
        if unknown := sorted(self.config.peers.keys() - {*self.roster.names}):
            raise InputError(f"the peer {unknown[0]!r} is not in the roster, which has: {', '.join(self.roster.names)}")

    def sources(self, name: str, local: Sequence[Source]) -> list[Source]:
        heard, peer = self._heard.get(name), self._peers.get(name)
        if peer is None and any(each.digest_key and _is_written(each, self.folder) for each in local):
            return [*local]
        keys = _verifiers(name, self.roster.signing_keys(name))
        base = (local[0] if local else Source(name, Path(os.devnull, "audit.db")))._replace(keys=keys)

        def source(*channels: Callable[[], Channel], which: str = "", folder_log: bool = False) -> Source:
            stem = hashlib.sha256(f"{name} {which}".encode()).hexdigest()[:24]
            memory = self.folder.path / "reviewed" / f"{stem}.checkpoint"
            remote = Remote(
                place=peer.url if peer and which in ("", "folder") else "PostgreSQL" if channels else "no address",
                channels=channels,
                memory=memory,
                live_keys=_live_verifiers(name, self.roster),
                person=self._person,
                expected=name in self._expected or any(each.remote for each in local) or memory.exists(),
                folder_log=folder_log,
                knows_folder_log=bool(heard and heard.has_folder_log),
            )
            return base._replace(remote=remote, witnessed=not which)

        node = [partial(_NodeChannel, self, name, peer)] if peer else []
        stored = [Source(name, url) for url in self._databases]
        databases = [partial(_DatabaseChannel, each) for each in stored if _may_exist(each)]
        # The database stands in for a node that is down. Beside a node that writes elsewhere, it is another log.
        same = [] if heard and not heard.in_database else databases[:1]
        return [
            source(*node, *same),
            *([source(*node, which="folder", folder_log=True)] if heard and heard.has_folder_log else []),
            *(source(each, which=f"database {at}") for at, each in enumerate(databases) if at >= len(same)),
        ]

    def _neighbours(self, name: str) -> Neighbours | None:
        """A failure is left for the search itself to meet and report."""
        question = Question(visit=secrets.token_hex(16), about=questions.AskNeighbours())
        with suppress(StoreFailed, ValidationError), closing(_NodeChannel(self, name, self._peers[name])) as channel:
            return Neighbours.model_validate_json(channel.ask(question))
        return None

    def _learn(self, heard: Neighbours) -> None:
        with suppress(PartsealError):
            self.roster = self.roster.updated(heard.roster)
            self.folder.remember(self.roster)
        self._expected.update(heard.nodes, heard.peers)
        for name, (url, proxy) in heard.peers.items():
            with suppress(ValidationError):
                self._peers.setdefault(name, Peer(url=url, proxy=proxy))


class _NodeChannel:
    is_node = True

    def __init__(self, fleet: _Fleet, name: str, peer: Peer) -> None:
        self._fleet, self._expected, self._url = fleet, peer.proxy or name, urlsplit(peer.url)
        self._connection: http.client.HTTPSConnection | None = None

    def ask(self, question: Question) -> bytes:
        body, deadline = question.model_dump_json().encode(), time.monotonic() + ANSWER_TIMEOUT
        while (reply := self._post(body)).status == 429 and time.monotonic() < deadline:  # the node's `rate`
            time.sleep(0.5)
        if reply.status != 200:
            raise (Unreached if reply.status >= 500 else StoreFailed)(f"it refused: {_refusal(reply)}")
        return reply.body

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _post(self, body: bytes) -> HttpReply:
        try:
            try:
                reply = self._exchange(body) if self._connection else None
            except (ConnectionError, http.client.NotConnected):  # the node has closed a connection that was idle
                reply = None
            if reply is None:
                self._connect()
                reply = self._exchange(body)
        except (OSError, ValueError, http.client.HTTPException) as error:
            self.close()
            cause = "too slow" if isinstance(error, TimeoutError) else getattr(error, "strerror", None)
            raise Unreached(f"no answer from {self._url.netloc}: {cause or 'the connection broke'}") from None
        return reply

    def _connect(self) -> None:
        self.close()
        fleet, url = self._fleet, self._url
        self._connection = connection = http.client.HTTPSConnection(
            url.hostname or "", url.port or 443, timeout=CONNECT_TIMEOUT, context=fleet.context
        )
        connection.connect()
        connection.auto_open = False  # a connection that it opened again by itself would go unchecked
        connection.sock.settimeout(ANSWER_TIMEOUT)
        certificate, name = connection.sock.getpeercert(binary_form=True) or b"", None
        with suppress(Unauthenticated):
            name = tls.peer_name(certificate, fleet.config)
        if name != self._expected or fleet.roster.is_revoked_certificate(tls.read_leaf(certificate).serial):
            self.close()
            raise Unreached(f"the certificate at {url.netloc} is revoked, or another principal's")

    def _exchange(self, body: bytes) -> HttpReply:
        connection, late = self._connection, threading.Event()
        assert connection is not None

        def cut_off(held: socket.socket | None) -> None:
            late.set()
            with suppress(OSError, TypeError):
                socket.socket.shutdown(held, socket.SHUT_RDWR)  # type: ignore[arg-type]

        # A socket's own time-out starts again with each byte.
        (deadline := threading.Timer(ANSWER_TIMEOUT, cut_off, [connection.sock])).start()
        try:
            path = self._url.path.rstrip("/") + questions.PATH
            connection.request("POST", path, body, {"content-type": "application/json"})
            reply = connection.getresponse()
            if len(content := reply.read(questions.MAX_ANSWER + 1)) > questions.MAX_ANSWER:
                raise StoreFailed("its answer is too large")
            return HttpReply(reply.status, {}, content)
        finally:
            deadline.cancel()
            if late.is_set():
                raise TimeoutError


class _DatabaseChannel(NamedTuple):
    """The reviewer works out the proofs itself, from a database that it trusts no more than a node."""

    source: Source
    is_node: bool = False

    def ask(self, question: Question) -> bytes:
        try:
            return answer(self.source, question.about).model_dump_json().encode()
        except Refused as error:
            raise StoreFailed(error.reason) from None
        except ValidationError:
            raise StoreFailed("its log in PostgreSQL is damaged") from None

    def close(self) -> None:
        pass


def _refusal(reply: HttpReply) -> str:
    with suppress(ValueError, LookupError, TypeError):
        return "{rule}: {reason}".format_map(orjson.loads(reply.body))
    return f"status {reply.status}"


def _is_written(source: Source, own: Folder) -> bool:
    """The reviewer's own log is about to be, since the read is recorded there."""
    return source.node == own.name or logs_written(source) > 0 or _may_exist(source)


def _may_exist(source: Source) -> bool:
    with suppress(StoreFailed):
        if (store := source.store()) is None:
            return False
        store.close()
    return True


def _verifiers(name: str, keys: Sequence[bytes]) -> tuple[Verifier, ...]:
    return tuple(Verifier(origin_of(name), SIGNATURE, key) for key in keys)


def _live_verifiers(name: str, roster: Roster) -> tuple[Verifier, ...]:
    member = roster.members[name]
    return _verifiers(name, [key for key, at in member.signing if at == member.enrolment and not member.revoked])
