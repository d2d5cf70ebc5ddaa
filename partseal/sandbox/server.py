"""The fork server: it imports one module, then forks a confined child for each call. It never reads a call itself.

Its standard input is a socket, on which each call arrives as two more: the child's channel, and a lifeline. When the
caller closes the lifeline, or dies, the child is killed.
"""

import os
import selectors
import signal
import socket
from importlib import import_module
from pkgutil import resolve_name
from typing import Any, NoReturn

from partseal.model.errors import InputError, MissingExtra, PartsealError, Refused
from partseal.sandbox import frames
from partseal.sandbox.confinement import Confinement, forbid_core_dumps


def main() -> None:
    control = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    forbid_core_dumps()
    with control.makefile("rb") as stream:
        plan = frames.read(stream)
    try:
        import_module(plan["module"])
        if plan["prepare"]:
            resolve_name(plan["prepare"][0])(*plan["prepare"][1:])
        confinement = Confinement(unsafe=plan["unsafe"], reads=plan["reads"], hidden=plan["hidden"])
        confinement.close_sockets()
    except Exception as error:  # No input has been read, so the error's text cannot quote it.
        cause = error if isinstance(error, PartsealError) else InputError(f"{type(error).__name__}: {error}")
        control.sendall(frames.frame(_failure(cause)))
        return
    control.sendall(frames.frame({"result": None}))
    _serve(control, confinement)


def _serve(control: socket.socket, confinement: Confinement) -> None:
    waiting = selectors.PollSelector()
    waiting.register(control, selectors.EVENT_READ)
    while waiting.get_map():
        for key, _ in waiting.select():
            if key.fileobj is not control:
                os.kill(key.data, signal.SIGKILL)
                os.waitpid(key.data, 0)
                os.close(waiting.unregister(key.fd).fd)
            elif descriptors := socket.recv_fds(control, 1, 2)[1]:
                channel, lifeline = descriptors
                if not (child := os.fork()):
                    _child(channel, [lifeline, *(each.fd for each in waiting.get_map().values())], confinement)
                os.close(channel)
                waiting.register(lifeline, selectors.EVENT_READ, child)
            else:
                waiting.unregister(control)


def _child(channel: int, others: list[int], confinement: Confinement) -> NoReturn:
    try:
        for descriptor in others:
            os.close(descriptor)
        with open(channel, "rb", closefd=False) as requests, open(channel, "wb", closefd=False) as answers:
            name, arguments, seconds, memory = frames.read(requests)
            confinement.enter(seconds, memory)
            try:
                answer = frames.frame({"result": resolve_name(name)(*arguments)})
            except Exception as error:
                answer = frames.frame(_failure(error))
            answers.write(answer)
    finally:
        os._exit(0)


def _failure(error: Exception) -> dict[str, Any]:
    if isinstance(error, Refused):
        kind = next(each for each in type(error).__mro__ if each.__module__ == Refused.__module__)
        return {"error": kind.__name__, "arguments": [error.rule, error.reason]}
    if isinstance(error, MissingExtra):
        return {"error": "MissingExtra", "arguments": error.args}
    if isinstance(error, PartsealError):
        return {"error": "InputError", "arguments": [str(error)]}
    if isinstance(error, MemoryError):
        return {"error": "TooLarge", "arguments": ["sandbox.too-large", "reading it needs more memory than is allowed"]}
    # The error's text may quote the input, so only its type is given.
    return {"error": "Malformed", "arguments": ["sandbox.failed", f"reading it raised {type(error).__name__}"]}


if __name__ == "__main__":
    main()
