"""Run each job in a process that has seen no other job, and that has ended before the job's answer is given."""

import asyncio
import os
import signal
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from partseal import sandbox
from partseal.model.errors import InputError, Malformed, TooFast, TooLarge, Unavailable
from partseal.model.part import Json
from partseal.sandbox.frames import HEADER, decode, frame
from partseal.transformers.operations import Operation

MAX_OUTPUT = 48 << 20  # which is 64 MiB in base64
MAX_WAITING = 32
_SECONDS_TO_GET_READY = 300  # for any process but the first, which may have a model to download


class JobLimits(NamedTuple):
    seconds: float | None = None  # None leaves it to the operation
    memory: int = 2048 << 20  # beyond what the process has when it is ready, model included
    at_once: int = 1
    reads: tuple[str, ...] = ()  # files and folders that a job may read, besides code


class Jobs:
    """Processes are started ahead of their jobs, since loading a model takes longer than most jobs do."""

    def __init__(self, operations: Sequence[Operation], limits: JobLimits, model: str | None = None) -> None:
        self._limits = limits
        plan = {"operations": operations, "memory": limits.memory, "model": model, "reads": limits.reads}
        self._plan = frame(plan | {"unsafe": sandbox.is_unsafe()})
        self._spares: asyncio.Queue[asyncio.Task[Process]] = asyncio.Queue()
        self._waiting = 0

    async def __aenter__(self) -> "Jobs":
        """Raise InputError if the operations cannot be loaded, or not be confined."""
        sandbox.require("a transformer")
        first = asyncio.create_task(self._start(None))
        await first
        self._spares.put_nowait(first)
        for _ in range(self._limits.at_once - 1):
            self._add_spare()
        return self

    async def __aexit__(self, *_: object) -> None:
        while not self._spares.empty():
            await _discard(self._spares.get_nowait())

    async def run(self, operation: Operation, data: bytes, parameters: Mapping[str, Json]) -> list[bytes | str]:
        """Return the outputs, or raise a Refused that quotes nothing of the input."""
        if self._waiting >= MAX_WAITING:
            raise TooFast("transform.busy", "too many jobs are waiting")
        self._waiting += 1
        try:
            spare = await self._spares.get()
        finally:
            self._waiting -= 1
        seconds = self._limits.seconds or operation.seconds
        job = {"operation": operation.name, "data": data, "parameters": parameters, "seconds": seconds}
        try:
            process = await spare
            async with asyncio.timeout(seconds):
                answer = await _exchange(process, frame(job))
        except TimeoutError:
            raise TooLarge("transform.too-slow", f"the job was ended after {seconds:g} seconds") from None
        except (InputError, EOFError, OSError):
            raise Unavailable("transform.failed", "the job's process ended without an answer") from None
        finally:
            try:
                await _discard(spare)
            finally:
                self._add_spare()
        match answer:
            case {"outputs": [*outputs]} if all(isinstance(each, bytes | str) for each in outputs):
                return outputs
            case {"rule": str(rule), "reason": str(reason)}:
                raise Malformed(rule, reason)
        raise Unavailable("transform.failed", "the job's process ended without an answer")

    def _add_spare(self) -> None:
        self._spares.put_nowait(asyncio.create_task(self._start(_SECONDS_TO_GET_READY)))

    async def _start(self, seconds: float | None) -> Process:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PARTSEAL_")}
        # glibc reserves 64 MiB of addresses for each thread's heap, which would count as the job's memory.
        environment["MALLOC_ARENA_MAX"] = "2"
        command = (sys.executable, "-B", "-P", "-m", "partseal.transformers.worker")
        process = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, env=environment, start_new_session=True
        )
        try:
            async with asyncio.timeout(seconds):
                answer = await _exchange(process, self._plan)
            if answer:
                raise InputError(answer["reason"])
        except BaseException as error:
            await _end(process)
            if isinstance(error, EOFError | OSError):
                raise InputError("the process for jobs ended before it was ready") from None
            raise
        return process


async def _exchange(process: Process, request: bytes) -> Any:
    if process.stdin is None or process.stdout is None or process.returncode is not None:
        raise EOFError
    process.stdin.write(request)
    await process.stdin.drain()
    size = int.from_bytes(await process.stdout.readexactly(HEADER))
    if size > MAX_OUTPUT:
        raise TooLarge("transform.too-large", f"a job's outputs may have at most {MAX_OUTPUT >> 20} MiB")
    return decode(await process.stdout.readexactly(size))


async def _discard(spare: asyncio.Task[Process]) -> None:
    spare.cancel()
    (process,) = await asyncio.gather(spare, return_exceptions=True)
    if isinstance(process, Process):
        await _end(process)


async def _end(process: Process) -> None:
    # Kill the whole process group, so that no child of the job survives with a copy of the input.
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    # The pipes must be emptied before the process counts as ended.
    with suppress(TimeoutError, OSError):
        async with asyncio.timeout(10):
            await process.communicate()
