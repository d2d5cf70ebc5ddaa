"""What a check found."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """A fault stops calls or lets them go unguarded. A warning may do so later, or could not be settled."""

    check: str
    status: Literal["ok", "warning", "fault"]
    text: str
    advice: str = ""


def ok(check: str, text: str) -> Finding:
    return Finding(check, "ok", text)


def warning(check: str, text: str, advice: str) -> Finding:
    return Finding(check, "warning", text, advice)


def fault(check: str, text: object, advice: str) -> Finding:
    return Finding(check, "fault", " ".join(map(str.strip, str(text).split("\n"))), advice)
