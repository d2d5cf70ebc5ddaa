"""Times as people type them. One that could mean two days is refused."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from typing import Any

from partseal.audit.records import EPOCH
from partseal.model.errors import InputError, from_extra

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_EXAMPLES = "try 2026-12-01, 2026-12-01 14:30, yesterday, 3 hours ago or last 24 hours"


def parse_time(text: str, *, end: bool = False, now: datetime | None = None) -> int:
    """Return microseconds since the epoch. A time without a zone is local.

    A day, a month or a year stands for its start, or with `end` for its end, so `until yesterday` takes in yesterday.
    """
    now = now or datetime.now(UTC)
    spelt = " ".join(text.split())
    try:
        found = _span(spelt, now.astimezone().replace(tzinfo=None), now) if len(spelt) <= 100 else None
        if found:
            return (found[end].astimezone(UTC) - EPOCH) // timedelta(microseconds=1)
    except (ValueError, OverflowError):
        pass
    raise InputError(f"{spelt[:100]!r} is not a time; {_EXAMPLES}")


def _span(text: str, local: datetime, now: datetime) -> tuple[datetime, datetime] | None:
    word = text.lower()
    if word in ("today", "yesterday"):
        return _whole("day", local - timedelta(days=word == "yesterday"))
    if short := re.fullmatch(r"(\d+) ?([smhdw])(?: ago)?", word):
        return (now - timedelta(seconds=int(short[1]) * _UNITS[short[2]]),) * 2
    if counted := re.fullmatch(r"(\d+) ?(second|minute|hour|day|week)s? ago", word):
        # A day ago is the same time by the clock, even across a change to or from summer time.
        base = local if counted[2] in ("day", "week") else now
        return (base - timedelta(seconds=int(counted[1]) * _UNITS[counted[2][0]]),) * 2
    # "last week" is the calendar's, while "past week" and "last 7 days" end now.
    if recent := re.fullmatch(r"(?:in )?(?:the )?(?:(?:last|past) (\d+) ?|past |last (?=hour|minute))([a-z]+)", word):
        start = _span(f"{recent[1] or 1} {recent[2]} ago", local, now)
        return start and (start[0], now)
    if period := re.fullmatch(r"(\d{4})(?:[-/](\d\d?))?", word):
        return _whole(
            "month" if period[2] else "year", datetime.combine(date(int(period[1]), int(period[2] or 1), 1), time())
        )
    if word.isdecimal() and len(word) < 8:
        return None
    with suppress(ValueError):
        return _whole("day", datetime.combine(date.fromisoformat(text), time()))
    with suppress(ValueError):
        return (datetime.fromisoformat(text.upper()),) * 2
    numeric = re.search(r"(?<![\d:./-])(\d\d?)[./ -](\d\d?)(?:[./ -](\d{4}|\d\d))?(?![\d:])", word)
    if numeric and (
        len(numeric[3] or "") != 4 or (int(numeric[1]) != int(numeric[2]) and max(map(int, numeric.group(1, 2))) <= 12)
    ):
        raise InputError(f"{text!r} could mean more than one day; write it as YYYY-MM-DD")
    return _in_words(text, local, now)


def _in_words(text: str, local: datetime, now: datetime) -> tuple[datetime, datetime] | None:
    with from_extra(f"{text!r} is not a plain time ({_EXAMPLES}); reading it", "review"):
        from dateparser.date import DateDataParser

    # Hours are subtracted in UTC, so that a change to or from summer time does not shift the result.
    elapsed = re.search(r"(hour|hr|min|sec)\w* ago$|^now$", text.lower())
    settings: Any = {
        "RELATIVE_BASE": now.astimezone(UTC).replace(tzinfo=None) if elapsed else local,
        "TIMEZONE": "UTC",  # so that it does no conversion: the result is local unless the text names a zone
        "PREFER_DATES_FROM": "past",
        "RETURN_TIME_AS_PERIOD": True,
    }
    if re.match(r"\d{4}\D", text):
        settings["DATE_ORDER"] = "YMD"
    found = DateDataParser(languages=["en"], settings=settings).get_date_data(text)
    if (moment := found.date_obj) is None:
        return None
    if elapsed:
        return (moment.replace(tzinfo=UTC),) * 2
    if re.match(r"\d{4}[-/.]\d\d?[-/.]", text) and moment.month != int(re.split(r"\D", text)[1]):
        return None  # the library swaps day and month to make a date of 2026-13-01
    exact = found.period in ("time", None) or text.lower().endswith(" ago")
    return (moment, moment) if exact else _whole(str(found.period), moment)


def _whole(period: str, moment: datetime) -> tuple[datetime, datetime]:
    start = moment.replace(hour=0, minute=0, second=0, microsecond=0)
    if period == "year":
        return start.replace(month=1, day=1), start.replace(year=start.year + 1, month=1, day=1)
    if period == "month":
        return start.replace(day=1), (start.replace(day=28) + timedelta(days=4)).replace(day=1)
    if period == "week":
        start -= timedelta(days=start.weekday())
    return start, start + timedelta(days=7 if period == "week" else 1)
