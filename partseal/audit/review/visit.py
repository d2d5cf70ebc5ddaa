"""One request by one reviewer: what was asked, the record of the read, and the page that answers it.

Every link lies under the session's own path, and none holds a patient's id.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlencode

from fastapi import Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse

from partseal.audit.coverage import Gap
from partseal.audit.log import AuditLog
from partseal.audit.query import Filter, Logs
from partseal.audit.review.rendering import render
from partseal.audit.review.tokens import Tokens
from partseal.audit.review.watch import Watch
from partseal.audit.sources import read_entry
from partseal.model.errors import Denied, InputError, TooLarge

ROWS = 50
_MAX_FORM = 16 * 1024
_FILTERS = tuple(name for name in Filter._fields if name != "any_of")


class Site(NamedTuple):
    watch: Watch
    log: AuditLog
    tokens: Tokens


class Page(NamedTuple):
    """Some rows of a list, and the links to those before and after them."""

    rows: Sequence[Any]
    first: int
    total: int
    previous: str | None
    next: str | None


class Visit:
    def __init__(self, site: Site, request: Request, form: Mapping[str, str] | None = None) -> None:
        self.site, self.request = site, request
        self.reviewer: str = request.state.reviewer
        self.given: Mapping[str, str] = request.query_params if form is None else form
        self._root: str = request.scope["root_path"]
        self.path = request.scope["path"].removeprefix(self._root)

    @cached_property
    def asked(self) -> dict[str, str]:
        """The filters, with the patient's id in the place of its token."""
        asked = {name: text for name in _FILTERS if (text := self.given.get(name, "")).strip()}
        if (token := self.given.get("for")) and "patient" not in asked:
            if (patient := self.site.tokens.read("patient", self.reviewer, token)) is None:
                raise InputError("this link to a patient has expired, or is another reviewer's; enter the id again")
            asked["patient"] = patient
        return asked

    def link(self, path: str, present: Mapping[str, object] | None = None, **changes: object) -> str:
        values = {name: value for name, value in {**(present or {}), **changes}.items() if value}
        if patient := values.pop("patient", None):
            values["for"] = self.site.tokens.make("patient", self.reviewer, str(patient))
        return self._root + (f"{path}?{urlencode(values)}" if values else path)

    def go_to(self, path: str, present: Mapping[str, object] | None = None, **changes: object) -> Response:
        return RedirectResponse(self.link(path, present, **changes), 303)

    def require_own_form(self) -> None:
        """Raise Denied for a post that another site, or another port of this host, made the browser send."""
        if self.site.tokens.read("form", self.reviewer, self.given.get("token", "")) != self._root:
            raise Denied("review.forged", "this form is too old, or did not come from this page; load it again")

    def reading(self, what: str, **more: str) -> Logs:
        """Record the read, and only then open the logs."""
        self.site.log.record_now(read_entry(self.reviewer, what, self.asked | more))
        return self.logs()

    def logs(self) -> Logs:
        """A search cannot see that an entry was removed, so what the last check found counts as a gap too."""
        verdict = self.site.watch.verdict()
        logs = Logs(self.site.watch.sources, tolerant=True, person=self.reviewer)
        for report in verdict.failed if verdict else ():
            problem = report.problems[0]
            logs.passed_over.add(Gap(report.node, f"it failed its check: {problem.text}", problem.entry, problem.entry))
        return logs

    def number(self, name: str, default: int) -> int:
        text = self.given.get(name, "").strip().replace(",", "") or str(default)
        if not (text.isascii() and text.isdecimal() and len(text) < 19):
            raise InputError(f"`{name}` must be a whole number")
        return int(text)

    def page_of(self, rows: Sequence[Any], name: str = "page") -> Page:
        """Each list on a page has its own `name` in the URL, so that paging one leaves the others where they are."""
        last = max(len(rows) - 1, 0) // ROWS + 1
        at = min(max(self.number(name, 1), 1), last)
        previous, following = (
            f"{self.link(self.path, {**self.given, name: to})}#{name}" if 1 <= to <= last else None
            for to in (at - 1, at + 1)
        )
        return Page(rows[(at - 1) * ROWS : at * ROWS], (at - 1) * ROWS + 1, len(rows), previous, following)

    def show(self, page: str, logs: Logs | None = None, status: int = 200, **values: Any) -> Response:
        """Give the `logs` that the page was made from, so that it says what it covers."""
        shared = {
            "page": page,
            "link": self.link,
            "reviewer": self.reviewer,
            "token": self.site.tokens.make("form", self.reviewer, self._root),
            "verdict": self.site.watch.verdict(),
            "coverage": logs.coverage() if logs else None,
            "asked": {} if page == "error" else self.asked,
        }
        return HTMLResponse(render(f"{page}.html", **shared | values), status)


async def form_of(request: Request) -> dict[str, str]:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _MAX_FORM:
            raise TooLarge("review.too-large", "the form is too long")
    return dict(parse_qsl(body.decode(errors="replace")))
