"""OAuth 2 access tokens for teams that have no issuer: client credentials over mutual TLS (RFC 8705), as RFC 9068 JWTs.

A token names its principal and carries no attributes, so a change of policy counts at once. It is always bound: to the
key of a DPoP proof if one came with the request, and otherwise to the certificate.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple
from urllib.parse import parse_qsl

from authlib.oauth2.rfc6749 import AuthorizationServer, ClientMixin, InvalidRequestError, OAuth2Error, OAuth2Request
from authlib.oauth2.rfc6749.grants import ClientCredentialsGrant
from authlib.oauth2.rfc6749.requests import BasicOAuth2Payload
from authlib.oauth2.rfc9068 import JWTBearerTokenGenerator
from cryptography.hazmat.primitives.asymmetric import ec
from joserfc.jwk import ECKey

from partseal.crypto.certificates import key_pem
from partseal.model.formula import fold
from partseal.settings.config import ALGORITHMS

TOKEN_PATH = "/v1/token"  # noqa: S105
KEYS_PATH = "/v1/jwks.json"

_METHOD = "tls_client_auth"


class TokenReply(NamedTuple):
    status: int
    body: dict[str, Any]
    headers: dict[str, str]


def discovery(issuer: str) -> dict[str, Any]:
    """Return the metadata of RFC 8414."""
    return {
        "issuer": issuer,
        "token_endpoint": issuer + TOKEN_PATH,
        "jwks_uri": issuer + KEYS_PATH,
        "grant_types_supported": [_Grant.GRANT_TYPE],
        "response_types_supported": [],
        "token_endpoint_auth_methods_supported": [_METHOD],
        "tls_client_certificate_bound_access_tokens": True,
        "dpop_signing_alg_values_supported": list(ALGORITHMS),
    }


def key_set(keys: Sequence[ec.EllipticCurvePrivateKey]) -> dict[str, Any]:
    return {"keys": [_jwk(key).as_dict(private=False) for key in keys]}


class TokenRequest(AuthorizationServer):  # type: ignore[misc]
    """One request of a principal that TLS has authenticated. `binding` becomes the token's `cnf`."""

    def __init__(
        self,
        name: str,
        binding: Mapping[str, str],
        *,
        issuer: str,
        key: ec.EllipticCurvePrivateKey,
        audiences: Sequence[str],
        life: float,
    ) -> None:
        super().__init__()
        self.name, self.binding, self.audience = name, binding, audiences[0]
        self._url, self._key, self._audiences = issuer + TOKEN_PATH, key, audiences
        self.register_client_auth_method(_METHOD, self._client_of)
        self.register_grant(_Grant)
        self.register_token_generator("default", _Generator(issuer, "ES256", expires_generator=int(life)))

    def answer(self, form: bytes) -> TokenReply:
        reply: TokenReply = self.create_token_response(form)
        if reply.status == 200 and "jkt" in self.binding:
            reply.body["token_type"] = "DPoP"  # noqa: S105
        return reply

    def create_oauth2_request(self, form: bytes) -> Any:
        try:
            pairs = parse_qsl(form.decode("ascii"), errors="strict", max_num_fields=32)
        except ValueError:
            raise InvalidRequestError("The body must be application/x-www-form-urlencoded.") from None
        fields = dict(pairs)
        if len(fields) < len(pairs) or "grant_type" not in fields:
            raise InvalidRequestError("The request needs a grant_type, and no parameter may stand twice.")
        if fields["grant_type"] != _Grant.GRANT_TYPE:
            raise OAuth2Error("Only client_credentials is offered.", error="unsupported_grant_type")
        self.audience = fields.get("resource") or fields.get("audience") or self.audience
        if self.audience not in self._audiences:
            raise OAuth2Error("The authority's settings do not list this audience.", error="invalid_target")
        request = OAuth2Request("POST", self._url)
        request.payload = BasicOAuth2Payload(fields)
        return request

    def resolve_jwks(self) -> ECKey:
        return _jwk(self._key)

    def handle_response(self, status: int, body: dict[str, Any], headers: list[tuple[str, str]]) -> TokenReply:
        return TokenReply(status, body, dict(headers))

    def save_token(self, token: object, request: object) -> None:
        """A token is checked by its signature alone, so none is kept."""

    def send_signal(self, name: str, *args: object, **kwargs: object) -> None:
        """Nothing listens."""

    def _client_of(self, _query: object, request: Any) -> _Client | None:
        return _Client(self.name) if fold(request.payload.client_id or self.name) == self.name else None


class _Grant(ClientCredentialsGrant):  # type: ignore[misc]
    TOKEN_ENDPOINT_AUTH_METHODS: ClassVar[list[str]] = [_METHOD]


class _Generator(JWTBearerTokenGenerator):  # type: ignore[misc]
    def get_audiences(self, *_: object, request: object = None) -> Any:
        return self.server.audience

    def get_extra_claims(self, *_: object, request: object = None) -> dict[str, Any]:
        return {"cnf": dict(self.server.binding)}


class _Client(ClientMixin):  # type: ignore[misc]
    def __init__(self, name: str) -> None:
        self._name = name

    def get_client_id(self) -> str:
        return self._name

    def check_endpoint_auth_method(self, method: str, endpoint: str) -> bool:
        return method == _METHOD

    def check_grant_type(self, grant_type: str) -> bool:
        return bool(grant_type == _Grant.GRANT_TYPE)

    def get_allowed_scope(self, scope: str | None) -> str | None:
        # A node may map scopes to attributes, so a principal must never get to choose one.
        return None if scope else ""


def _jwk(key: ec.EllipticCurvePrivateKey) -> ECKey:
    jwk = ECKey.import_key(key_pem(key), {"use": "sig", "alg": "ES256"})
    jwk.ensure_kid()
    return jwk
