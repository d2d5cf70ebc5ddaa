"""A principal's calls to the authority's service. They block, and are rare: nodes make them from a thread."""

import http.client
import ssl
from collections.abc import Callable
from contextlib import closing, suppress
from urllib.parse import urlsplit

import orjson
from cryptography import x509

from partseal.crypto.certificates import certificate_pem, read_key, spiffe_id
from partseal.crypto.enrolment import lapsed_request
from partseal.crypto.invitation import Invitation, pin_of
from partseal.crypto.records import MAX_SIZE
from partseal.crypto.roster import AUTHORITY, Roster
from partseal.keys.home import Folder
from partseal.keys.keyfiles import read_file, text_of
from partseal.model.errors import Denied, InputError, Unavailable
from partseal.policy.document import shown

MEDIA_TYPE = "application/cbor"
LAPSED_PATH = "/v1/lapsed"
JOIN_PATH = "/v1/join"
CA_PATH = "/v1/ca.pem"
POLICY_PATH = "/v1/policy"
JOINED = "invitation.used"  # in a folder: the digest of the invitation with which it joined
_ROSTER_PATH = "/v1/roster"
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
        split_url(url)
        self._folder, self._url = folder, url
        self._identity = spiffe_id(folder.roster().trust_domain, AUTHORITY)
        self.report: dict[str, str] = {}  # the headers in which a node says what it runs on

    def roster(self, known: Roster) -> bytes:
        """Return the authority's roster, not yet verified."""
        headers = {"If-None-Match": tag_of(known), **self.report}
        return self._call("GET", _ROSTER_PATH, None, headers) or known.to_bytes()

    def policy(self) -> bytes:
        return self._call("GET", POLICY_PATH, None, {})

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
        def tls() -> ssl.SSLContext:
            context = _context()
            context.load_verify_locations(self._folder.ca)
            if path != LAPSED_PATH:
                context.load_cert_chain(self._folder.cert, self._folder.key, password="")  # never prompt
            return context

        reply = _exchange(self._url, tls, self._identity, method, path, body, headers)
        self._folder.remember_authority(self._url)
        return _answer(*reply)


class InvitedClient:
    """The calls of a host that has only an invitation. Its secret goes only to a server under the CA that it pins."""

    def __init__(self, invitation: Invitation) -> None:
        self._url = invitation.url
        unverified = _context()
        unverified.verify_mode = ssl.CERT_NONE  # this call sends nothing, and its answer is checked against the pin
        answer = _answer(*_exchange(self._url, lambda: unverified, None, "GET", CA_PATH, None, {}))
        pinned = []
        with suppress(ValueError, x509.InvalidVersion):
            pinned = [each for each in x509.load_pem_x509_certificates(answer) if pin_of(each) == invitation.ca]
        if not pinned:
            raise Denied("authority.impostor", "the server lacks the invitation's CA, or that CA has been retired")
        self.ca = pinned[0]

    def join(self, request: bytes) -> bytes:
        context = _context()
        context.load_verify_locations(cadata=certificate_pem(self.ca).decode())
        names = self.ca.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        identity = f"{names.get_values_for_type(x509.UniformResourceIdentifier)[0]}/{AUTHORITY}"
        headers = {"Content-Type": MEDIA_TYPE}
        return _answer(*_exchange(self._url, lambda: context, identity, "POST", JOIN_PATH, request, headers))


def split_url(url: str) -> tuple[str, int, str]:
    """Return the host, port and path of the service's address."""
    with suppress(ValueError):
        parts = urlsplit(url)
        plain = url.isprintable() and parts.path.isascii() and " " not in url
        if (
            plain
            and parts.scheme == "https"
            and parts.hostname
            and not (parts.username or parts.query or parts.fragment)
        ):
            return parts.hostname.encode("idna").decode(), parts.port or 443, parts.path.rstrip("/")
    raise InputError("the authority's address must be like https://HOST:PORT")


def has_joined(folder: Folder) -> bool:
    return (folder.path / JOINED).exists()


def followed_address(folder: Folder, configured: str | None) -> str | None:
    """Return the service that a node follows. A folder that has joined hears of revocations in no other way."""
    return configured or (known_address(folder) if has_joined(folder) else None)


def known_address(folder: Folder) -> str | None:
    return read_file(folder.authority_file, text_of) if folder.authority_file.exists() else None


def tag_of(roster: Roster) -> str:
    return f'"{roster.authority.hex()}-{roster.version}-{roster.issued}"'


def _context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    context.check_hostname = False  # the SPIFFE id is checked instead
    return context


def _exchange(
    url: str,
    tls: Callable[[], ssl.SSLContext],
    identity: str | None,
    method: str,
    path: str,
    body: bytes | None,
    headers: dict[str, str],
) -> tuple[int, bytes]:
    host, port, prefix = split_url(url)
    proven = False
    try:
        with closing(http.client.HTTPSConnection(host, port, timeout=_POLL_TIMEOUT, context=tls())) as connection:
            connection.connect()
            # Every principal's certificate is good for a server, so the name is checked before anything is sent.
            if identity and ("URI", identity) not in (connection.sock.getpeercert() or {}).get("subjectAltName", ()):
                raise Denied("authority.impostor", "the server's certificate is not the authority's")
            proven = True
            connection.sock.settimeout(_POLL_TIMEOUT if path == _ROSTER_PATH else _ISSUE_TIMEOUT)
            connection.request(method, prefix + path, body, headers)
            reply = connection.getresponse()
            return reply.status, reply.read(MAX_SIZE + 1)
    except (OSError, http.client.HTTPException) as error:
        cause = getattr(error, "strerror", None) or type(error).__name__
        failure = HungUp if proven and not isinstance(error, TimeoutError) else Unavailable
        raise failure("authority.unreachable", f"{host}:{port}: {cause}") from None


def _answer(status: int, body: bytes) -> bytes:
    if status in (200, 304):
        return body
    kind = Unavailable if status >= 500 else Denied
    with suppress(ValueError, LookupError, TypeError):
        refusal = orjson.loads(body)
        raise kind(shown(refusal["rule"]), shown(refusal["reason"], 400))
    raise kind("authority.refused", f"it answered {status}")


def _token(data: bytes) -> str:
    token = text_of(data)
    if not (0 < len(token) <= 16384 and token.isascii() and token.isprintable()):
        raise InputError("it must hold one access token, on one line")
    return token
