"""Operational logs: one line an event on standard error, as JSON unless that is a terminal.

An exception's text may quote what was being handled, so only its type and the places it passed are logged.
"""

import logging
import sys
import traceback
from contextlib import suppress
from typing import Any

import structlog
from structlog.typing import EventDict, Processor

from partseal.model.errors import PartsealError


def configure_logging() -> None:
    """Send partseal's events, and other libraries' warnings, to standard error. A program's own set-up is kept."""
    if structlog.is_configured():
        return
    steps: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso", key="time"),
        _describe_exception,
    ]
    render: Processor = (
        structlog.dev.ConsoleRenderer(timestamp_key="time")
        if sys.stderr.isatty()
        else structlog.processors.JSONRenderer()
    )
    structlog.configure(
        processors=[*steps, render],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=lambda *_: _Lossy(),
    )
    handler = logging.StreamHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            foreign_pre_chain=steps, processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, render]
        )
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING)


class _Lossy:
    """Drops a line that cannot be written. Standard error may be on the very disk whose failure is being reported."""

    def msg(self, line: str) -> None:
        with suppress(OSError, ValueError):
            sys.stderr.write(line + "\n")
            sys.stderr.flush()

    debug = info = warning = error = critical = exception = msg


def _describe_exception(_logger: Any, _method: str, event: EventDict) -> EventDict:
    error = event.pop("exc_info", None)
    error = sys.exception() if error is True else error[1] if isinstance(error, tuple) else error
    if isinstance(error, BaseException):
        event["error"] = str(error) if isinstance(error, PartsealError) else type(error).__name__
        event["trace"] = [
            f"{frame.f_globals.get('__name__')}:{line}" for frame, line in traceback.walk_tb(error.__traceback__)
        ]
        # asyncio puts the failed task's repr, and so the exception's text, on the lines after the first.
        event["event"] = str(event.get("event", "")).partition("\n")[0]
    return event
