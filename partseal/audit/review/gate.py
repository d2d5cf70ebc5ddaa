"""Who may see the review page. Only the sign-in pages and the style sheet are open to all.

The app behind the gate finds the reviewer's name in `request.state.reviewer`. It must begin every link, form and
redirect with the scope's `root_path`, which is the session's. A POST to `sign-out` under that path ends the session.
"""

from collections.abc import Mapping
from typing import NamedTuple, Protocol
from urllib.parse import quote

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from partseal.audit.entry import Entry
from partseal.audit.log import AuditLog
from partseal.audit.review.rendering import render
from partseal.audit.review.sessions import LIFE, Session, Sessions, root_of
from partseal.model.errors import Denied, Refused, Unauthenticated
from partseal.model.principal import Principal

HEADERS = {
    "content-security-policy": (
        "default-src 'none'; style-src 'self'; img-src data:; "
        "form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "cache-control": "no-store",
    "referrer-policy": "no-referrer",
    "x-content-type-options": "nosniff",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
}


class Arrival(NamedTuple):
    who: Principal
    onward: str  # the page that was asked for before signing in
    spent: str | None = None  # the name of a cookie that has done its job


class SignIn(Protocol):
    """A way for reviewers to prove who they are."""

    address: str  # where to open the page, in words
    provider: str | None  # the name of the site that they sign in at, if it is not this one

    def is_own_host(self, host: str) -> bool:
        """Tell whether a Host header names this server. Another name would let a web site's own scripts in."""

    async def step(self, request: Request) -> Arrival | Response:
        """Answer a request for /sign-in, or raise Refused."""

    def bearer(self, token: str) -> Principal:
        """Return whom a script's token stands for, or raise Unauthenticated."""

    def name_of(self, who: Principal) -> str:
        """Return the name to record."""

    def check(self, who: Principal) -> None:
        """Raise Refused unless this person may review now. It is asked before every view, and may block."""


class Gate:
    def __init__(self, app: ASGIApp, sign_in: SignIn, log: AuditLog) -> None:
        self._app, self._sign_in, self._log = app, sign_in, log
        self._sessions = Sessions()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
        elif scope["type"] == "http":
            request = Request(scope, receive)
            try:
                answer = await self._answer(request)
            except Refused as refusal:
                if isinstance(refusal, Unauthenticated):
                    self._log.count_failure(refusal.rule)
                answer = self._sign_in_page(request, refusal)
            await answer(scope, receive, with_headers)

    async def _answer(self, request: Request) -> ASGIApp:
        path = request.scope["path"]
        if not self._sign_in.is_own_host(request.headers.get("host", "")):
            return PlainTextResponse(f"Open this page as {self._sign_in.address}.\n", 421)
        if request.method not in ("GET", "HEAD") and _is_from_elsewhere(request.headers):
            return PlainTextResponse("This page takes forms only from itself.\n", 403)
        if path == "/style.css":
            return self._app
        if path == "/sign-in":
            step = await self._sign_in.step(request)
            return await self._begin(request, step) if isinstance(step, Arrival) else step
        root = root_of(path)
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if session := self._sessions.resume(root, request.cookies):
            if (request.method, path) == ("POST", f"{root}/sign-out"):
                return self._end(session)
            who = session.who
        elif scheme.lower() == "bearer" and not root:
            who = self._sign_in.bearer(token)
        else:
            return self._sign_in_page(request)
        await self._check(who, session)
        request.scope["root_path"] = root
        request.state.reviewer = self._sign_in.name_of(who)
        return self._app

    async def _check(self, who: Principal, session: Session | None = None) -> None:
        try:
            await run_in_threadpool(self._sign_in.check, who)
        except Denied as refusal:
            if session:
                self._sessions.end(session)
            name = self._sign_in.name_of(who)
            self._log.note(Entry("authentication", "deny", operation="review", origin=name, rules=refusal.rules))
            raise

    async def _begin(self, request: Request, arrival: Arrival) -> Response:
        await self._check(arrival.who)
        name = self._sign_in.name_of(arrival.who)
        await self._log.record(Entry("authentication", "allow", operation="review", origin=name))
        session = self._sessions.begin(arrival.who)
        response = RedirectResponse(f"{session.root}/{arrival.onward.removeprefix('/')}", 303)
        # Lax, since a browser withholds a Strict cookie on the way back from a provider. No other site knows the path.
        secure = request.scope["scheme"] == "https"
        response.set_cookie(session.cookie, session.secret, LIFE, path=session.root, secure=secure, httponly=True)
        if arrival.spent:
            response.delete_cookie(arrival.spent, secure=secure)
        return response

    def _end(self, session: Session) -> Response:
        self._sessions.end(session)
        response = RedirectResponse("/", 303)
        response.delete_cookie(session.cookie, session.root)
        return response

    def _sign_in_page(self, request: Request, refusal: Refused | None = None) -> Response:
        path = request.scope["path"]
        if path == "/sign-in" or request.method != "GET":
            onward = getattr(request.state, "onward", "/")
        else:
            query = request.scope["query_string"].decode("latin-1")
            onward = f"{quote(path.removeprefix(root_of(path)))}?{query}".rstrip("?")
        cause = refusal.reason if refusal else "That session has ended, or is not this browser's" * bool(root_of(path))
        page = render("sign-in.html", onward=onward, cause=cause, provider=self._sign_in.provider)
        return HTMLResponse(page, refusal.status if refusal else 401, {"www-authenticate": "Bearer"})


def _is_from_elsewhere(headers: Mapping[str, str]) -> bool:
    """Another port of this host is the same site, so SameSite does not stop its forms."""
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    # With no referrer, a browser gives the page's own forms the origin "null".
    return headers.get("origin", "null").rpartition("://")[2] not in ("null", headers.get("host"))
