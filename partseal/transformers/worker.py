"""The process of one job: it gets ready, gives up what it must not have, reads one input, answers, and ends.

It speaks frames on its standard input and output. Its module is imported before the sandbox closes, so that it can load
a model. A job sees no `PARTSEAL_*` variable, and what it prints is thrown away.
"""

import os
import sys
from typing import Any, BinaryIO

from partseal.model.errors import PartsealError, Refused
from partseal.sandbox import frames
from partseal.sandbox.confinement import Confinement, forbid_core_dumps
from partseal.transformers.operations import Function, Operation


def main() -> None:
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(nowhere, 1)
    forbid_core_dumps()
    plan = _read(requests)
    try:
        functions = _prepare([Operation(*each) for each in plan["operations"]], plan["model"])
        confinement = Confinement(unsafe=plan["unsafe"], reads=plan["reads"], programs=True)
    except Exception as error:  # No input has been read yet, so the error's text cannot quote it.
        cause = str(error) if isinstance(error, PartsealError) else f"{type(error).__name__}: {error}"
        _end(answers, {"rule": "transform.failed", "reason": cause})
    # From here on, what a library prints may quote the input.
    os.dup2(nowhere, 2)
    confinement.close_sockets()
    confinement.leave_threads_behind()
    answers.write(frames.frame({}))
    answers.flush()
    job = _read(requests)
    confinement.enter(job["seconds"], plan["memory"])
    _end(answers, _run(functions[job["operation"]], job["data"], job["parameters"]))


def _prepare(operations: list[Operation], model: str | None) -> dict[str, Function]:
    # The current folder is searched last, so that a file in it cannot shadow a library.
    sys.path.append(os.getcwd())
    functions = {operation.name: Function(operation) for operation in operations}
    if speech := sys.modules.get("partseal.transformers.speech"):
        speech.prepare(model)
    return functions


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
    try:
        return frames.read(stream)
    except EOFError:
        os._exit(0)


def _end(stream: BinaryIO, answer: dict[str, Any]) -> None:
    stream.write(frames.frame(answer))
    stream.flush()
    # `_exit` skips exit handlers, which could otherwise run with the input still in memory.
    os._exit(0)


if __name__ == "__main__":
    main()
