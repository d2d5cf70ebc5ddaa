"""Serve an ASGI app as a principal: TLS 1.3, client certificates, workers, time-outs, an admin port and a drain."""

import asyncio
import ctypes
import gc
import inspect
import resource
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, Protocol

import structlog
import uvloop

from partseal.adapters.server import lifespan
from partseal.adapters.server.admin import Admin
from partseal.adapters.server.listener import Listener, bind, listen
from partseal.adapters.server.workers import STOP_SIGNALS, Parent, Workers
from partseal.identity import tls
from partseal.keys.home import Folder
from partseal.model.errors import InputError
from partseal.node import metrics
from partseal.node.logs import configure_logging
from partseal.settings.config import Config, Limits

_ADMIN_LIMITS = Limits(max_connections=128, max_headers=16384)
_TIME_TO_STOP = 15  # after the drain, for a worker to close its log and its store
_YOUNG_OBJECTS = 10_000
_SWITCH_INTERVAL = 0.0005  # a call takes the lock dozens of times, and by default waits 5 ms for a busy thread
_M_ARENA_MAX = -8
_log = structlog.get_logger()


class Companion(Protocol):
    """A program that starts once the node takes calls, and whose end is the node's."""

    def start(self) -> None: ...

    def has_ended(self) -> bool: ...


def serve(
    app: Callable[..., Any], config: Config, listener: type[Listener] = Listener, companion: Companion | None = None
) -> None:
    """Serve `app` at `config.listen` until SIGTERM or SIGINT, let calls finish, and return.

    `app` is an ASGI app, or a function without arguments that makes one in each worker. The client's verified
    certificate is in the scope's `tls` extension: checking revocation and deciding are the app's work. If the app has
    a `ready()` method, the admin port asks it. Raises InputError if the node cannot start.
    """
    if config.listen is None and (config.outbound_listen is None or config.upstream or config.ext_proc):
        raise InputError('"listen" is not set: give --listen, set PARTSEAL_LISTEN, or put it in the config file')
    folder = Folder.find(config.home, config.name)
    folder.finish_renewal()
    configure_logging()
    _share_freed_memory()
    _allow_open_files(3 * config.limits.max_connections)
    for shared in filter(None, (config.outbound_listen, config.grpc_listen)):
        # Workers share this port, and would share it unnoticed with another node that has it.
        bind(shared).close()
    with ExitStack() as opened:
        sockets = [opened.enter_context(bind(each)) for each in (config.listen, config.admin_listen) if each]

        def work(parent: Parent | None) -> None:
            uvloop.run(_Worker(config, folder, listener).run(app, sockets, parent))

        def started() -> None:
            _open(sockets, config)
            if companion:
                companion.start()

        if config.workers == 1 and companion is None:
            metrics.count_as(0)
            work(None)
        else:
            grace = config.limits.drain_timeout + _TIME_TO_STOP
            Workers(work, sockets).run(config.workers, grace, started, companion.has_ended if companion else bool)


class _Worker:
    def __init__(self, config: Config, folder: Folder, listener: type[Listener]) -> None:
        self._config = config
        self._kind = listener
        self._folder = folder
        self._stamp = tls.stamp(config, folder)
        self._context = tls.server_context(config, folder)
        self._stopping = asyncio.Event()
        self._listeners: list[Listener] = []

    async def run(self, app: Any, sockets: list[socket.socket], parent: Parent | None) -> None:
        app = app() if _is_factory(app) else app
        ready = getattr(app, "ready", lambda: True)
        admin = Admin(lambda: not self._stopping.is_set() and ready())
        hosting = lifespan.Hosting(self._config.workers, [])
        async with lifespan.running(app, hosting) as state:
            traffic = self._kind(app, self._config.limits, self._context, state)
            health = Listener(admin, _ADMIN_LIMITS, None, {})
            self._listeners = [traffic] * bool(self._config.listen) + [health] * bool(self._config.admin_listen)
            self._reload_certificates(traffic)  # a node that starts with an expired certificate has just renewed it
            self._listen_for_the_end(parent)
            # What exists now lives as long as the worker, and looking at it again would only lengthen each pause.
            gc.freeze()
            # Calls free their own objects, but at the default of 700 a few at once would set off a collection.
            gc.set_threshold(_YOUNG_OBJECTS)
            sys.setswitchinterval(_SWITCH_INTERVAL)
            if parent:
                parent.report_ready()
                await self._wait_for_the_others(parent)
            else:
                _open(sockets, self._config)
            if not self._stopping.is_set():
                for listener, bound in zip(self._listeners, sockets, strict=True):
                    await listener.start(bound)
            ticking = asyncio.create_task(self._keep_ticking(traffic))
            await self._stopping.wait()
            deadline, cut_off = time.monotonic() + self._config.limits.drain_timeout, 0
            for listener in hosting.listeners:
                if listener.context:  # it takes callers, as the first does
                    listener.stop_accepting()
                    listener.end_connections()
            # The agent's own listeners go last, since it may need a model to finish a call that it has taken.
            for listener in (traffic, *hosting.listeners):
                cut_off += await listener.drain(deadline - time.monotonic())
            if cut_off:
                _log.warning("calls were cut off at the end of the drain", calls=cut_off)
            ticking.cancel()
            await health.drain(0)

    async def _wait_for_the_others(self, parent: Parent) -> None:
        loop, all_ready = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(parent.all_ready, all_ready.set)
        waits = [asyncio.create_task(event.wait()) for event in (all_ready, self._stopping)]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        loop.remove_reader(parent.all_ready)
        for each in waits:
            each.cancel()

    def _listen_for_the_end(self, parent: Parent | None) -> None:
        loop = asyncio.get_running_loop()
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                loop.add_signal_handler(number, self._stopping.set)
        if parent:
            loop.add_reader(parent.lifeline, self._orphaned, parent)

    def _orphaned(self, parent: Parent) -> None:
        asyncio.get_running_loop().remove_reader(parent.lifeline)
        for listener in self._listeners:
            listener.stop_accepting()  # at once, so that a new parent can have the ports
        self._stopping.set()

    async def _keep_ticking(self, traffic: Listener) -> None:
        while True:
            await asyncio.sleep(min(1, self._config.limits.header_timeout / 2))
            for listener in self._listeners:
                listener.tick()
            self._reload_certificates(traffic)

    def _reload_certificates(self, traffic: Listener) -> None:
        stamp = tls.stamp(self._config, self._folder)
        if stamp == self._stamp:
            return
        self._stamp = stamp
        try:
            context = tls.server_context(self._config, self._folder)
        except InputError as error:  # perhaps only one of the pair is written yet
            _log.warning("keeping the certificate that is in use", cause=str(error))
            return
        if set(self._context.get_ca_certs(True)) - set(context.get_ca_certs(True)):
            traffic.end_connections()  # any of them may rest on the CA that was withdrawn
        self._context = traffic.context = context
        _log.info("reloaded the certificate")


def _open(sockets: list[socket.socket], config: Config) -> None:
    for each in sockets:
        listen(each)
    _log.info("listening", node=config.name, address=config.listen or config.outbound_listen, workers=config.workers)


def _is_factory(app: Any) -> bool:
    """An ASGI app needs its three arguments. A wrapper that takes any number is taken for an app."""
    parameters = inspect.signature(app).parameters.values()
    return all(each.default is not each.empty or each.kind is each.VAR_KEYWORD for each in parameters)


def _share_freed_memory() -> None:
    """glibc gives each thread a heap of its own, in which what one large body freed is of no use to the next."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)


def _allow_open_files(wanted: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))
