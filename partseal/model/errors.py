"""Every error that partseal raises on purpose. None of them holds content, a key or a token."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar, NamedTuple


class Cause(NamedTuple):
    """Why one rule denied a part, for the audit log. A caller is not told, since it quotes the policy."""

    rule: str
    text: str
    lines: tuple[str, ...] = ()


SYNC = "run `partseal authority sync` at the authority, and then for this folder if it lies elsewhere"


class PartsealError(Exception):
    """The base of partseal's errors. Its text is safe to show and to log."""


class InputError(PartsealError):
    """A file, argument or setting is unusable. The text names the place and the cause; commands exit 2."""


class MissingExtra(InputError):
    """Something needs an optional dependency that is not installed."""

    def __init__(self, what: str, extra: str) -> None:
        super().__init__(what, extra)

    def __str__(self) -> str:
        what, extra = self.args
        return f"{what} needs the `{extra}` extra: in a clone, run pip install '.[{extra}]'"


@contextmanager
def from_extra(what: str, extra: str) -> Iterator[None]:
    """Raise MissingExtra if an import in this block fails."""
    try:
        yield
    except ImportError:
        raise MissingExtra(what, extra) from None


class Refused(PartsealError):
    """A message, part or request was refused. Commands exit 1, and nodes answer with `status`."""

    status: ClassVar[int] = 403

    def __init__(self, rule: str, reason: str = "", *, part: int | None = None, rules: tuple[str, ...] = ()) -> None:
        super().__init__(rule, reason)
        self.rule = rule
        self.rules = rules or (rule,)
        self.reason = reason
        self.part = part
        self.why: tuple[Cause, ...] = ()  # about `part`
        self.audit_id: str | None = None
        self.agent_ran = False  # whether it is the reply that was refused, so that sending again would run it twice

    def __str__(self) -> str:
        place = "" if self.part is None else f" (part {self.part})"
        reason = f": {self.reason}" if self.reason else ""
        ran = " (the agent did run; its reply was refused)" if self.agent_ran else ""
        return f"{', '.join(self.rules)}{place}{reason}{ran}"


class Malformed(Refused):
    """The input cannot be read, or can be read in more than one way."""

    status = 400


class Unauthenticated(Refused):
    """The caller did not prove who it is."""

    status = 401


class Denied(Refused):
    """The policy says no, or a signature, digest or key does not hold."""


class NotFound(Refused):
    """It does not exist, or it is somebody else's. Callers cannot tell which."""

    status = 404


class TimedOut(Refused):
    """The caller was too slow."""

    status = 408


class Replayed(Refused):
    """This message has been seen before."""

    status = 409
    task_id: str | None = None  # the task that the message began; set it only for the message's first sender


class TooLarge(Refused):
    """The input is past a limit of size, count or nesting."""

    status = 413


class UnsupportedType(Malformed):
    """The body's Content-Type is none that can be inspected."""

    status = 415


class TooFast(Refused):
    """The caller is past its rate, or the node has no room for another call."""

    status = 429


class BadUpstream(Refused):
    """The agent or the next node did not answer, or answered with something that cannot be inspected."""

    status = 502


class Unavailable(Refused):
    """The node cannot decide or cannot record, so it forwards nothing."""

    status = 503
