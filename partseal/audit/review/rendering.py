"""Fill the page's templates. Every value is escaped, and cannot hide behind control characters."""

import time
from datetime import timedelta
from itertools import chain
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from partseal.audit.coverage import Coverage
from partseal.audit.export import visible
from partseal.audit.outcomes import FAILURES
from partseal.audit.records import EPOCH, Record, name_of, types_of
from partseal.audit.refusals import refusals_of, went_wrong
from partseal.audit.verification import doubts


def render(template: str, **values: Any) -> str:
    return _templates.get_template(template).render(values, now=time.time(), zone=time.strftime("%Z"))


def _is_damaged(coverage: Coverage, record: Record) -> bool:
    gaps = (gap for gap in coverage.gaps if gap.node == record.fields["node"])
    return any(gap.first and gap.last and gap.first <= record.number <= gap.last for gap in gaps)


def _local(microseconds: float, pattern: str = "%Y-%m-%d %H:%M:%S") -> str:
    return (EPOCH + timedelta(microseconds=microseconds)).astimezone().strftime(pattern)


def _size(count: int) -> str:
    unit = max(0, min((count.bit_length() - 1) // 10, 3))
    return f"{count / 1024**unit:,.0f} {('B', 'KiB', 'MiB', 'GiB')[unit]}"


def _shown(value: object) -> object:
    return visible(value) if isinstance(value, str) and not isinstance(value, Markup) else value


_templates = Environment(
    loader=PackageLoader("partseal.audit.review"),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=_shown,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(name_of=name_of, types_of=types_of, is_damaged=_is_damaged, doubts=doubts)
_templates.globals.update(FAILURES=FAILURES, refusals_of=refusals_of, went_wrong=went_wrong)
_templates.filters.update(local=_local, size=_size, number="{:,}".format, flat=chain.from_iterable)
