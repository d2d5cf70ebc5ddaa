"""The process of one job: it gets ready, gives up what it must not have, reads one input, answers, and ends.

It speaks frames of CBOR on its standard input and output. The limits keep an honest function, or a decoder that is fed
a hostile file, from keeping or hoarding anything. They are no sandbox for hostile code.

A job sees no `PARTSEAL_*` variable, cannot write a byte to a file and dumps no core, and what it prints is thrown away.
Its memory is limited on Linux only. Freed memory is not wiped, and may be swapped out.
"""

import ctypes
import math
import os
import resource
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import cbor2

from partseal.model.errors import InputError, PartsealError, Refused
from partseal.transformers.operations import Function, Operation

MAX_OUTPUT = 48 << 20  # which is 64 MiB in base64
_PR_SET_DUMPABLE = 4


def forbid_core_dumps() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Linux ignores that limit when it pipes dumps to a collector, as most distributions have it do.
    if sys.platform == "linux" and ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0):
        raise InputError("core dumps cannot be turned off")


def frame(value: object) -> bytes:
    body = cbor2.dumps(value)
    return len(body).to_bytes(4) + body


def main() -> None:
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(nowhere, 1)
    forbid_core_dumps()
    plan = _read(requests)
    try:
        functions = _prepare([Operation(*each) for each in plan["operations"]], plan["model"])
    except Exception as error:  # No input has been read yet, so the error's text cannot quote it.
        cause = str(error) if isinstance(error, PartsealError) else f"{type(error).__name__}: {error}"
        _end(answers, {"rule": "transform.failed", "reason": cause})
    # From here on, what a library prints may quote the input.
    os.dup2(nowhere, 2)
    answers.write(frame({}))
    answers.flush()
    job = _read(requests)
    _set_limits(job["seconds"], plan["memory"])
    _end(answers, _run(functions[job["operation"]], job["data"], job["parameters"]))


def _prepare(operations: list[Operation], model: str | None) -> dict[str, Function]:
    # The current folder is searched last, so that a file in it cannot shadow a library.
    sys.path.append(os.getcwd())
    functions = {operation.name: Function(operation) for operation in operations}
    if speech := sys.modules.get("partseal.transformers.speech"):
        speech.prepare(model)
    return functions


def _set_limits(seconds: float, memory: int) -> None:
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    # The agent ends a job that is late. This ends one whose agent has died.
    signal.alarm(math.ceil(seconds) + 1)
    if sys.platform == "linux":
        limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + memory
        # A lower limit that is already in force stays.
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def _run(function: Function, data: bytes, parameters: dict[str, Any]) -> dict[str, Any]:
    try:
        result = function(data, parameters)
    except Refused as error:
        return {"rule": error.rule, "reason": error.reason}
    except MemoryError:
        return {"rule": "transform.too-large", "reason": "the job needs more memory than it may have"}
    except Exception as error:  # The error's text may quote the input, so only its type is given.
        return {"rule": "transform.failed", "reason": f"the operation raised {type(error).__name__}"}
    outputs = list(result) if isinstance(result, list | tuple) else [result]
    if not outputs or not all(isinstance(output, bytes | str) for output in outputs):
        return {"rule": "transform.failed", "reason": "the operation must return bytes, a str, or a list of them"}
    return {"outputs": outputs}


def _read(stream: BinaryIO) -> Any:
    size = int.from_bytes(stream.read(4))
    if not size:
        os._exit(0)
    return cbor2.loads(stream.read(size))


def _end(stream: BinaryIO, answer: dict[str, Any]) -> None:
    stream.write(frame(answer))
    stream.flush()
    # `_exit` skips exit handlers, which could otherwise run with the input still in memory.
    os._exit(0)


if __name__ == "__main__":
    main()
