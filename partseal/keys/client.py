"""A principal's calls to the authority's service. They block, and are rare: nodes make them from a thread."""

import http.client
import ssl
from contextlib import closing, suppress
from urllib.parse import urlsplit

import orjson

from partseal.crypto.certificates import read_key, spiffe_id
from partseal.crypto.enrolment import lapsed_request
from partseal.crypto.records import MAX_SIZE
from partseal.crypto.roster import AUTHORITY, Roster
from partseal.keys.home import Folder
from partseal.keys.keyfiles import read_file, text_of
from partseal.model.errors import Denied, InputError, Unavailable
from partseal.policy.document import shown

MEDIA_TYPE = "application/cbor"
LAPSED_PATH = "/v1/lapsed"
_POLL_TIMEOUT = 3.0
_ISSUE_TIMEOUT = 30.0


class HungUp(Unavailable):
    """The authority proved itself and then hung up, which is how TLS 1.3 refuses a client's certificate."""


class AuthorityClient:
    def __init__(self, folder: Folder, url: str | None) -> None:
        if not (url := url or known_address(folder)):
            raise InputError(
                f"{folder.path}: this folder stands alone, so give the authority's address with --authority"
            )
        try:
            parts = urlsplit(url)
            if parts.scheme != "https" or not parts.hostname or parts.username or parts.query or parts.fragment:
                raise ValueError
            self._host, self._port = parts.hostname.encode("idna").decode(), parts.port or 443
            if not (url.isprintable() and parts.path.isascii()) or " " in url:
                raise ValueError
        except ValueError:
            raise InputError("the authority's address must be like https://HOST:PORT") from None
        self._prefix = parts.path.rstrip("/")
        self._folder, self._url = folder, url
        self._identity = ("URI", spiffe_id(folder.roster().trust_domain, AUTHORITY))

    def roster(self, known: Roster) -> bytes:
        """Return the authority's roster, not yet verified."""
        return self._call("GET", "/v1/roster", None, {"If-None-Match": tag_of(known)}) or known.to_bytes()

    def renew(self, request: bytes) -> bytes:
        return self._call("POST", "/v1/keys", request, self._credentials())

    def renew_lapsed(self, request: bytes) -> bytes:
        """Renew without showing the certificate in TLS, which would refuse it."""
        folder = self._folder
        body = lapsed_request(request, read_file(folder.cert, bytes), read_file(folder.key, read_key))
        return self._call("POST", LAPSED_PATH, body, {"Content-Type": MEDIA_TYPE})

    def emergency(self, request: bytes) -> bytes:
        return self._call("POST", "/v1/emergency", request, self._credentials())

    def _credentials(self) -> dict[str, str]:
        headers = {"Content-Type": MEDIA_TYPE}
        if self._folder.token_file.exists():
            headers["Authorization"] = f"Bearer {read_file(self._folder.token_file, _token)}"
        return headers

    def _call(self, method: str, path: str, body: bytes | None, headers: dict[str, str]) -> bytes:
        timeout = _POLL_TIMEOUT if body is None else _ISSUE_TIMEOUT
        proven = False
        try:
            context = self._tls(with_certificate=path != LAPSED_PATH)
            connection = http.client.HTTPSConnection(self._host, self._port, timeout=_POLL_TIMEOUT, context=context)
            with closing(connection):
                connection.connect()
                # Every principal's certificate is good for a server, so the name is checked before anything is sent.
                if self._identity not in (connection.sock.getpeercert() or {}).get("subjectAltName", ()):
                    raise Denied("authority.impostor", "the server's certificate is not the authority's")
                proven = True
                connection.sock.settimeout(timeout)
                connection.request(method, self._prefix + path, body, headers)
                reply = connection.getresponse()
                answer = reply.read(MAX_SIZE + 1)
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            failure = HungUp if proven and not isinstance(error, TimeoutError) else Unavailable
            raise failure("authority.unreachable", f"{self._host}:{self._port}: {cause}") from None
        self._folder.remember_authority(self._url)
        if reply.status in (200, 304):
            return answer
        kind = Unavailable if reply.status >= 500 else Denied
        with suppress(ValueError, LookupError, TypeError):
            refusal = orjson.loads(answer)
            raise kind(shown(refusal["rule"]), shown(refusal["reason"], 400))
        raise kind("authority.refused", f"it answered {reply.status}")

    def _tls(self, *, with_certificate: bool) -> ssl.SSLContext:
        context = ssl.create_default_context(cafile=self._folder.ca)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        context.check_hostname = False  # the SPIFFE id is checked instead
        if with_certificate:
            context.load_cert_chain(self._folder.cert, self._folder.key, password="")  # never prompt
        return context


def known_address(folder: Folder) -> str | None:
    return read_file(folder.authority_file, text_of) if folder.authority_file.exists() else None


def tag_of(roster: Roster) -> str:
    return f'"{roster.authority.hex()}-{roster.version}-{roster.issued}"'


def _token(data: bytes) -> str:
    token = text_of(data)
    if not (0 < len(token) <= 16384 and token.isascii() and token.isprintable()):
        raise InputError("it must hold one access token, on one line")
    return token
