"""A caller's deadline, which goes from node to node and on to the agent in gRPC's header."""

import re
import time

from partseal.protocols.messages import Headers

HEADER = "grpc-timeout"

_TIMEOUT = re.compile(r"([0-9]{1,8})([HMSmun])")
_UNITS = {"H": 3600, "M": 60, "S": 1, "m": 1e-3, "u": 1e-6, "n": 1e-9}
_MOST = 99_999_999


def seconds_in(headers: Headers) -> float | None:
    found = HEADER in headers and _TIMEOUT.fullmatch(headers[HEADER])
    return int(found[1]) * _UNITS[found[2]] if found else None


def passed_on(headers: Headers, since: float) -> Headers:
    """Return the header that says what is left of the deadline in `headers`, which came at the perf_counter `since`."""
    if (seconds := seconds_in(headers)) is None:
        return {}
    left = max(1, int((since + seconds - time.perf_counter()) * 1000))
    return {HEADER: f"{left}m" if left <= _MOST else f"{min(left // 1000, _MOST)}S"}
