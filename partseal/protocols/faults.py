"""What is wrong with a document, and where. A fault names fields, and never quotes a value."""

import re

from partseal.model.errors import BadUpstream, Malformed, Refused, TooLarge, UnsupportedType

AMBIGUOUS = "request.ambiguous"

_PLAIN_NAME = re.compile(r"[A-Za-z_$@][A-Za-z_.\[\]-]{0,39}[0-9]{0,3}")


class Fault(Exception):
    """Raised inside this package only. Whoever knows which side sent the bytes turns it into a refusal."""

    def __init__(self, cause: str, *path: str | int, rule: str = "request.malformed") -> None:
        super().__init__(cause)
        self.cause = cause
        self.rule = rule
        self.path = list(path)
        self.part: int | None = None

    def within(self, step: str | int) -> "Fault":
        self.path.insert(0, step)
        return self

    def __str__(self) -> str:
        place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in self.path).lstrip(".")
        return f"{place}: {self.cause}" if place else self.cause

    def of_caller(self) -> Refused:
        return Malformed(self.rule, str(self), part=self.part)

    def of_agent(self) -> Refused:
        return BadUpstream("reply.malformed", str(self), part=self.part)


class PastLimit(Fault):
    def of_caller(self) -> Refused:
        return TooLarge(self.rule, str(self))

    def of_agent(self) -> Refused:
        return BadUpstream("reply.too-large", str(self))


class WrongType(Fault):
    def of_caller(self) -> Refused:
        return UnsupportedType("request.content-type", str(self))


class UnknownField(Fault):
    """A field that cannot be passed on. Its name may be content, so only its own sender is told it."""

    def __init__(self, name: str, cause: str, *, rule: str = "field.unknown") -> None:
        super().__init__(f"a field {cause}", rule=rule)
        self._named = f'the field "{name}" {cause}' if _PLAIN_NAME.fullmatch(name) else self.cause

    def of_caller(self) -> Refused:
        self.cause = self._named
        return super().of_caller()
