"""What is wrong with a document, and where. A fault names fields of the protocol, never the document's own text."""

from partseal.model.errors import BadUpstream, Malformed, Refused, TooLarge

AMBIGUOUS = "request.ambiguous"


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
