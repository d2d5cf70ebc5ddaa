"""Fill the page's templates. Every value is escaped, and cannot hide behind control characters."""

import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined, pass_context
from markupsafe import Markup

from partseal.audit.export import visible
from partseal.audit.records import EPOCH, name_of, types_of


def render(template: str, **values: Any) -> str:
    return _templates.get_template(template).render(values, now=time.time(), zone=time.strftime("%Z"))


@pass_context
def _link(page: Mapping[str, Any], path: str, present: Mapping[str, str] | None = None, **changes: object) -> str:
    query = urlencode({name: value for name, value in {**(present or {}), **changes}.items() if value})
    return f"{page['root']}{path}" + (f"?{query}" if query else "")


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
_templates.globals.update(link=_link, name_of=name_of, types_of=types_of)
_templates.filters.update(local=_local, size=_size, number="{:,}".format)
