"""The ways in which a probe can end."""

from enum import StrEnum
from typing import ClassVar


class Result(StrEnum):
    """In the order in which they decide a dimension."""

    FAIL = "fail"
    INCONCLUSIVE = "inconclusive"
    PASS = "pass"  # noqa: S105
    SKIPPED = "skipped"


class NotPassed(Exception):
    """Ends a probe. The text is its evidence, so it never quotes a credential or the body of an answer."""

    result: ClassVar[Result]


class Failed(NotPassed):
    result = Result.FAIL


class Inconclusive(NotPassed):
    result = Result.INCONCLUSIVE


class Skipped(NotPassed):
    result = Result.SKIPPED
