"""OAuth 2 access tokens (RFC 9068), bound to a certificate (RFC 8705) or to a DPoP key (RFC 9449)."""

from __future__ import annotations

import hashlib
import math
import re
import ssl
from collections.abc import Callable, Mapping
from functools import partial
from types import NoneType
from typing import TYPE_CHECKING, Any, NamedTuple

from cachetools import LRUCache
from joserfc.errors import ExpiredTokenError, InvalidClaimError
from joserfc.jwk import Key
from joserfc.jwt import ClaimsOption, JWTClaimsRegistry

from partseal.identity import tls
from partseal.identity.issuers import IssuerKeys, discovery_url
from partseal.identity.proofs import UNREADABLE, Proofs, Signed, digest
from partseal.model.errors import InputError, Unauthenticated
from partseal.model.formula import fold
from partseal.model.part import Json
from partseal.model.principal import Delegation, Principal
from partseal.policy.attributes import principal_from
from partseal.settings.config import ALGORITHMS, Config, Issuer

if TYPE_CHECKING:
    from partseal.crypto.roster import Roster
    from partseal.keys.home import Folder
    from partseal.policy.language import Policy
    from partseal.state import Store

_MAX_REMEMBERED = 4096
_ESSENTIAL = {
    "rfc9068": ("exp", "sub", "client_id", "iat", "jti"),
    "keycloak": ("exp", "azp", "iat", "jti"),
    "jwt": ("exp",),
}
# Keycloak says what a token is for in the claim "typ", and by default not in the header.
_KEYCLOAK_ACCESS = ("Bearer", "DPoP")
_KEYCLOAK_OTHER = ("ID", "Refresh", "Offline", "Logout")
# What a principal's name cannot hold, and a percent sign that could be taken for the escape of one.
_ESCAPED = re.compile(r"[/\\]|^\.|%(?=2[5ef]|5c)")
_TYPES = ("jwt", "at+jwt", "application/jwt", "application/at+jwt")
_RFC9068_TYPES = ("at+jwt", "application/at+jwt")
_RFC9068_CLAIMS: dict[str, type | tuple[type, ...]] = {"scope": (str, NoneType), "auth_time": (int, float), "amr": list}


class _Token(NamedTuple):
    """A token that was verified. It holds until it expires or its issuer's keys change."""

    issuer: str
    key_id: str | None
    keys: list[Key]
    verified: float  # under a clock that is then set back, the token may not be valid yet
    expires: float
    principal: Principal  # with the issuer's attributes alone, and known only if it gave any
    delegation: Delegation | None
    certificate_digest: str | None
    key_digest: str | None


class Tokens:
    def __init__(self, config: Config, folder: Folder, store: Store) -> None:
        self._issuers = {issuer.url: issuer for issuer in config.identity.issuers}
        self._config = config
        self._keys = {
            url: IssuerKeys(each, _reaching(each, config, folder), direct=config.is_authority(each))
            for url, each in self._issuers.items()
        }
        self._allow_bearer = config.identity.allow_bearer
        self._skew = config.limits.clock_skew
        self._proofs = Proofs(store, config.limits)
        self._verified: LRUCache[bytes, _Token] = LRUCache(_MAX_REMEMBERED)
        self.challenge = f'DPoP algs="{" ".join(ALGORITHMS)}", Bearer realm="partseal"'
        bound = "An access token" + ("." if self._allow_bearer else ", bound to a certificate or a DPoP key.")
        self.schemes: dict[str, Json] = {
            "oidc" + (f"-{number}" if number > 1 else ""): {
                "openIdConnectSecurityScheme": {"description": bound, "openIdConnectUrl": discovery_url(issuer)}
            }
            for number, issuer in enumerate(self._issuers.values(), 1)
        }

    async def principal(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        certificate: bytes | None,
        holder: str | None,
        policy: Policy,
        roster: Roster,
        now: float,
    ) -> tuple[Principal, float, Delegation | None]:
        """Return the token's principal, with the policy's and the issuer's attributes, its expiry and its `act`.

        `holder` is the principal that `certificate` names, if any. Raises Unauthenticated.
        """
        scheme, _, text = headers["authorization"].partition(" ")
        scheme, text = scheme.lower(), text.strip(" ")
        if scheme not in ("bearer", "dpop") or not text.isascii():
            raise _invalid("expected one Authorization header, with the scheme Bearer or DPoP")
        token = await self._token(text, now)
        if token.certificate_digest and (certificate is None or digest(certificate) != token.certificate_digest):
            raise Unauthenticated(
                "token.not-yours", "the token is bound to a certificate that this caller did not show"
            )
        if (scheme == "dpop") != (token.key_digest is not None):
            raise _invalid("the scheme must be DPoP for a token that is bound to a key, and Bearer for any other")
        if token.key_digest:
            proof = headers.get("dpop", "")
            await self._proofs.spend(proof, token=text, key_digest=token.key_digest, method=method, url=url, now=now)
        elif not (token.certificate_digest or self._allow_bearer):
            raise Unauthenticated("token.unbound", "the token must be bound to a certificate or a DPoP key")
        # A caller whose own certificate has the name gets only attributes from the issuer.
        if token.principal.name != holder:
            self._check_name(token.principal.name, self._issuers[token.issuer], policy, roster)
        listed = policy.principal(token.principal.name)
        if token.principal.known:
            listed = listed._replace(attributes=listed.attributes | token.principal.attributes, known=True)
        return listed, token.expires, token.delegation

    async def close(self) -> None:
        for keys in self._keys.values():
            await keys.close()

    def _check_name(self, name: str, issuer: Issuer, policy: Policy, roster: Roster) -> None:
        """Whoever can choose a name at an issuer must not thereby become somebody else here."""
        if name in issuer.principals or self._config.is_authority(issuer):
            return
        longer = (fold(each.name_prefix) for each in self._issuers.values())
        if (
            policy.principal(name).known
            or name in roster.members
            or name in self._config.identity.spiffe_ids.values()
            or any(name.startswith(prefix) and len(prefix) > len(fold(issuer.name_prefix)) for prefix in longer)
        ):
            cause = 'its name belongs to a principal or another issuer, and is not among its own issuer\'s "principals"'
            raise Unauthenticated("token.name-taken", f"the token does not hold: {cause}")

    async def _token(self, text: str, now: float) -> _Token:
        place = hashlib.sha256(text.encode()).digest()
        token = self._verified.get(place)
        if (
            not token
            or not token.verified - self._skew <= now <= token.expires
            or await self._keys[token.issuer].current(token.key_id, now) is not token.keys
        ):
            token = self._verified[place] = await self._verify(text, now)
        return token

    async def _verify(self, text: str, now: float) -> _Token:
        try:
            signed = Signed(text, ALGORITHMS)
            issuer = self._issuers.get(signed.claims["iss"])
        except UNREADABLE:
            raise _invalid("it is not a signed JWT that names its issuer") from None
        if issuer is None:
            raise _invalid("this node does not trust its issuer")
        if signed.header.get("alg") not in issuer.algorithms:
            raise _invalid("its algorithm is not one of those listed for its issuer")
        key_id = signed.header.get("kid")
        keys = await self._keys[issuer.url].current(key_id, now)
        if not any(key_id in (None, key.kid) and signed.is_signed_by(key) for key in keys):
            raise _invalid("it is not signed by a current key of its issuer")
        self._check_claims(signed, issuer, now)
        expires = signed.claims["exp"] + self._skew
        who = principal_of(signed.claims, issuer), _delegation(signed.claims)
        return _Token(issuer.url, key_id, keys, now, expires, *who, *_binding(signed.claims))

    def _check_claims(self, signed: Signed, issuer: Issuer, now: float) -> None:
        profile: str = issuer.profile
        if profile == "rfc9068" and signed.claims.get("typ") in _KEYCLOAK_ACCESS:
            profile = "keycloak"
        options = {name: ClaimsOption(essential=True) for name in _ESSENTIAL[profile]}
        options["aud"] = ClaimsOption(essential=True, value=issuer.audience)
        if str(signed.header.get("typ", "jwt")).lower() not in _TYPES or signed.claims.get("typ") in _KEYCLOAK_OTHER:
            raise _invalid("it is not an access token")
        try:
            if profile == "rfc9068":
                _check_rfc9068(signed)
            JWTClaimsRegistry(int(now), int(self._skew), **options).validate(signed.claims)
            if not math.isfinite(signed.claims["exp"]):
                raise ValueError
        except ExpiredTokenError:
            raise Unauthenticated("token.expired", "the token has expired") from None
        except (*UNREADABLE, OverflowError) as error:
            claim = getattr(error, "claim", None)
            raise _invalid(f'its "{claim}" is missing or wrong' if claim else "a claim is wrong") from None


def _check_rfc9068(signed: Signed) -> None:
    if str(signed.header.get("typ")).lower() not in _RFC9068_TYPES:
        raise InvalidClaimError("typ")
    for name, kind in _RFC9068_CLAIMS.items():
        if name in signed.claims and not isinstance(signed.claims[name], kind):
            raise InvalidClaimError(name)


def _reaching(issuer: Issuer, config: Config, folder: Folder) -> Callable[[], ssl.SSLContext]:
    """An issuer under a private CA, as the authority is, may ask for the node's certificate. A public one gets none."""
    ca = issuer.ca or (folder.ca if config.is_authority(issuer) else None)
    if ca is None:
        return ssl.create_default_context
    context = partial(tls.context_of, ssl.PROTOCOL_TLS_CLIENT, tls.files_of(config, folder)._replace(ca=ca))
    context()  # a file that is wrong should stop the start
    return context


def principal_of(claims: dict[str, Any], issuer: Issuer) -> Principal:
    """Return whom verified claims name, with the attributes that they give, or raise Unauthenticated."""
    name = _claim(claims, issuer.name_claim)
    # A name is trimmed and folded, and " admin" at the issuer must not become the policy's "admin".
    if not isinstance(name, str) or not name or name != name.strip():
        raise _invalid(f'its "{issuer.name_claim}" is missing or wrong')
    attributes: dict[str, object] = {}
    for attribute, claim in issuer.attributes.items():
        value = _claim(claims, claim)
        if claim in ("scope", "scp") and isinstance(value, str):
            value = value.split()
        if value not in (None, "", []):
            attributes[attribute] = value
    if cleared := _clearances(attributes, issuer):
        attributes = {name: value for name, value in attributes.items() if not _is(name, "clearance")} | {
            "clearance": cleared
        }
    name = _ESCAPED.sub(lambda found: f"%{ord(found[0]):x}", fold(issuer.name_prefix + name))
    try:
        return principal_from(name, attributes)._replace(known=bool(attributes))
    except InputError:
        raise _invalid("its name, or a claim that gives an attribute, is not one that a policy could hold") from None


def _clearances(attributes: dict[str, object], issuer: Issuer) -> list[object]:
    """Return the levels that the token's roles map to, with any that it states. The highest counts."""

    def values(kind: str) -> list[object]:
        stated = (value for name, value in attributes.items() if _is(name, kind))
        return [each for value in stated for each in (value if isinstance(value, list) else [value])]

    roles = {fold(role.strip()) for role in values("role") if isinstance(role, str)}
    return [*values("clearance"), *(level for role, level in issuer.clearances.items() if role in roles)]


def _is(attribute: str, kind: str) -> bool:
    return fold(attribute.strip()) == kind


def _delegation(claims: dict[str, Any]) -> Delegation | None:
    """Only the outermost `act` is the current actor. A token that cannot say who acts for whom is refused."""
    if (act := claims.get("act")) is None:
        return None
    subject, actor = claims.get("sub"), isinstance(act, dict) and (act.get("sub") or act.get("client_id"))
    if not (isinstance(subject, str) and isinstance(actor, str) and subject and actor):
        raise _invalid('with "act", it needs a "sub", and so does its "act"')
    return Delegation(subject, actor)


def _claim(claims: dict[str, Any], path: str) -> object:
    """Find a claim by its name, or by a path with dots. The name comes first, since many are URLs."""
    if path in claims:
        return claims[path]
    found: object = claims
    for step in path.split("."):
        found = found.get(step) if isinstance(found, dict) else None
    return found


def _binding(claims: dict[str, Any]) -> tuple[str | None, str | None]:
    if "cnf" not in claims:
        return None, None
    bound = claims["cnf"]
    if isinstance(bound, dict) and "jkt" in bound and bound.get("kc-jkt-type") == "DPoP":
        bound = {name: value for name, value in bound.items() if name != "kc-jkt-type"}  # Keycloak's note on "jkt"
    # A binding that is not understood must not turn the token into a bearer's.
    if not isinstance(bound, dict) or not bound or not bound.keys() <= {"x5t#S256", "jkt"}:
        raise _invalid('its "cnf" must hold "x5t#S256" or "jkt", and nothing else')
    if not all(isinstance(value, str) and value for value in bound.values()):
        raise _invalid('its "cnf" is wrong')
    return bound.get("x5t#S256"), bound.get("jkt")


def _invalid(cause: str) -> Unauthenticated:
    return Unauthenticated("token.invalid", f"the token does not hold: {cause}")
