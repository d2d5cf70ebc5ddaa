"""An agent as a child process. It has a process group of its own, so that all which it starts can be ended with it."""

import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Self

from partseal.model.errors import InputError

_TO_THE_GROUP = (signal.SIGINT, signal.SIGQUIT)  # as a terminal sends them
_TO_THE_AGENT = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_GRACE = 2  # seconds between SIGTERM and SIGKILL, for what is left of the group
# This runs beside the agent, and its input closes if this process is killed outright.
_WATCHDOG = f'read line; kill -s TERM -- "-$0" && sleep {_GRACE} && kill -s KILL -- "-$0"'


def check_program(program: str) -> None:
    if not program or shutil.which(program) is None:
        raise InputError(f"{program}: this program was not found, or cannot be run")


class AgentProcess:
    """`before` runs just before the agent starts. `status` is its exit status, as a shell would give it."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], before: Callable[[], object]) -> None:
        self._command, self._environment, self._before = command, environment, before
        self._agent: subprocess.Popen[bytes] | None = None
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._signals: list[int] = []
        self.status = 128 + signal.SIGTERM  # if the edge is stopped before the agent starts

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end_group()

    def start(self) -> None:
        self._before()
        for number in (*_TO_THE_GROUP, *_TO_THE_AGENT):
            # What `nohup` ignores stays ignored, for the agent too.
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, lambda number, _: self._signals.append(number))
        self._agent = agent = subprocess.Popen(self._command, env=self._environment, process_group=0)
        self._watchdog = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, str(agent.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.defpath},
            start_new_session=True,
        )
        self._resume(agent.pid)

    def has_ended(self) -> bool:
        """Pass on the signals that have come, and say whether the agent and its group are gone."""
        if (agent := self._agent) is None:
            return True
        while self._signals:
            number = self._signals.pop(0)
            with suppress(ProcessLookupError):
                (os.killpg if number in _TO_THE_GROUP else os.kill)(agent.pid, number)
        pid, status = os.waitpid(agent.pid, os.WNOHANG | os.WUNTRACED)
        if not pid:
            return False
        if os.WIFSTOPPED(status):
            if os.WSTOPSIG(status) != signal.SIGSTOP and os.isatty(0):
                # Ctrl-Z stopped the agent, and the shell waits for this process to stop too.
                _hand_terminal(agent.pid, os.getpgrp())
                os.killpg(0, signal.SIGTSTP)
                self._resume(agent.pid)
            return False
        agent.returncode = code = os.waitstatus_to_exitcode(status)
        self.status = code if code >= 0 else 128 - code
        self._end_group()
        return True

    def _resume(self, group: int) -> None:
        _hand_terminal(os.getpgrp(), group)
        with suppress(OSError):
            os.killpg(group, signal.SIGCONT)

    def _end_group(self) -> None:
        agent, self._agent = self._agent, None
        if agent is None:
            return
        _hand_terminal(agent.pid, os.getpgrp())
        with suppress(OSError):
            os.killpg(agent.pid, signal.SIGTERM)
            deadline = time.monotonic() + _GRACE
            while time.monotonic() < deadline:
                time.sleep(0.02)
                agent.poll()
                os.killpg(agent.pid, 0)
            os.killpg(agent.pid, signal.SIGKILL)
        if self._watchdog is not None:
            with self._watchdog:
                self._watchdog.kill()


def _hand_terminal(holder: int, to: int) -> None:
    """If the group `holder` has the terminal, let the other read it and get its Ctrl-C."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
    with suppress(OSError):
        if os.tcgetpgrp(0) == holder:
            os.tcsetpgrp(0, to)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
