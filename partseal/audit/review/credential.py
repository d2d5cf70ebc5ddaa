"""Signing in on loopback with one shared credential. A script may send it as a bearer token."""

from ipaddress import ip_address
from urllib.parse import parse_qsl, urlsplit

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from partseal.audit.review.gate import Arrival
from partseal.audit.review.sessions import same_secret
from partseal.model.errors import TooLarge, Unauthenticated
from partseal.model.principal import Principal

_MAX_FORM = 16 * 1024


class CredentialSignIn:
    address = "localhost or 127.0.0.1"
    provider: str | None = None

    def __init__(self, credential: str, reviewer: str) -> None:
        self._credential, self._reviewer = credential, Principal(reviewer)

    def is_own_host(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name == "localhost" or ip_address(name).is_loopback
        except ValueError:
            return False

    async def step(self, request: Request) -> Arrival | Response:
        if request.method != "POST":
            return RedirectResponse("/", 303)
        body = b""
        async for chunk in request.stream():
            if len(body := body + chunk) > _MAX_FORM:
                raise TooLarge("review.too-large", "That form is too large")
        form = dict(parse_qsl(body.decode(errors="replace")))
        request.state.onward = form.get("onward", "/")
        return Arrival(self.bearer(form.get("credential", "")), request.state.onward)

    def bearer(self, token: str) -> Principal:
        if not same_secret(token.strip(), self._credential):
            raise Unauthenticated("review.credential", "That is not the credential")
        return self._reviewer

    def name_of(self, who: Principal) -> str:
        return who.name

    def check(self, who: Principal) -> None:
        """The policy has no say: whoever started the command can read the logs anyway."""
