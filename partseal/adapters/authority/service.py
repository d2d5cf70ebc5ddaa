"""The authority's service. Only its discovery document, public keys and CAs are open to callers who prove nothing.

It runs as one process. Of a node's settings it uses `identity`, `public-url`, `admin-listen`, `state` and the
connection limits. As an issuer its URL is `public-url`, or else the listening port on a host that its certificate
names.

An issuer does not say when it withdraws an attribute. So an epoch in which a key was issued on a token's word ends
after `staleness`, and the token must be shown again. A certificate's renewal needs a new bound token too.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import structlog
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

from partseal.adapters.authority import tokens
from partseal.adapters.authority.contacts import Contacts
from partseal.adapters.authority.watch import Watcher
from partseal.adapters.server.serving import serve
from partseal.audit import questions
from partseal.audit.entry import Entry
from partseal.crypto.authority import Authority
from partseal.crypto.certificates import certificate_pem
from partseal.crypto.enrolment import KeyRequest, read_lapsed_request
from partseal.crypto.envelope import MAX_HEAD
from partseal.crypto.records import pack
from partseal.crypto.roster import AUTHORITY
from partseal.identity import Authenticator, tls
from partseal.identity.proofs import Proofs, digest
from partseal.keys.authority import emergency, invitations
from partseal.keys.authority.operations import AuthorityAdmin
from partseal.keys.client import CA_PATH, JOIN_PATH, LAPSED_PATH, MEDIA_TYPE, POLICY_PATH, tag_of
from partseal.model.errors import (
    Denied,
    InputError,
    Malformed,
    PartsealError,
    Refused,
    TooFast,
    TooLarge,
    Unauthenticated,
    Unavailable,
)
from partseal.model.principal import Principal
from partseal.node import metrics
from partseal.node.log_service import LogService
from partseal.node.readiness import Readiness, watching
from partseal.policy.language import Policy
from partseal.settings.config import Config, Issuer, load_config
from partseal.settings.values import split_address
from partseal.state import open_store

DEFAULT_LISTEN = "127.0.0.1:8440"
_NO_STORE = {"Cache-Control": "no-store"}

_log = structlog.get_logger()


class Allowance(NamedTuple):
    """What one principal may send to a route."""

    route: str
    per_minute: int
    max_body: int


class Visit(NamedTuple):
    """A caller, with the authority and the policy under which it was let in."""

    caller: Principal
    authority: Authority
    policy: Policy


KEYS = Allowance("keys", 30, 16 << 10)
POLICY = Allowance("policy", 30, 0)
TOKEN = Allowance("token", 600, 16 << 10)
EMERGENCY = Allowance("emergency", 10, MAX_HEAD + (16 << 10))


def run(home: Path, listen: str | None, config_file: Path | None) -> None:
    with AuthorityAdmin(home) as admin:
        config = load_config(config_file, home=admin.folder.path, name=AUTHORITY, listen=listen, workers=1)
        config = config.model_copy(update={"listen": config.listen or DEFAULT_LISTEN})
        service = Service(admin, config)
        # Naming an issuer makes the client's certificate optional at the handshake, which discovery needs. It widens
        # nothing else: callers are authenticated under the config as it was.
        itself = Issuer(url=service.issuer, audience=AUTHORITY)
        identity = config.identity.model_copy(update={"issuers": [itself]})
        serve(service.app, config.model_copy(update={"identity": identity}))


class Service:
    def __init__(self, admin: AuthorityAdmin, config: Config) -> None:
        self._admin = admin
        self._config = config
        self._watcher = Watcher(admin)
        self._contacts = Contacts(admin.folder.path)
        self.issuer = config.public_url or _url_of(config.listen or DEFAULT_LISTEN, admin.settings.hosts_of(AUTHORITY))
        if not self.issuer.startswith("https://"):
            raise InputError("public-url: the authority's address must start with https://")
        self.app = app = FastAPI(lifespan=self._running, openapi_url=None, redirect_slashes=False)
        app.add_exception_handler(PartsealError, _refusal)
        app.add_exception_handler(OSError, _refusal)
        app.get("/.well-known/oauth-authorization-server")(self.discovery)
        app.get("/.well-known/openid-configuration")(self.discovery)
        app.get(tokens.KEYS_PATH)(self.key_set)
        app.post(tokens.TOKEN_PATH)(self.token)
        app.get("/v1/roster")(self.roster)
        app.post("/v1/keys")(self.keys)
        app.post(LAPSED_PATH)(self.lapsed)
        app.get(CA_PATH)(self.cas)
        app.post(JOIN_PATH)(self.join)
        app.get(POLICY_PATH)(self.policy)
        app.post("/v1/emergency")(self.emergency)
        app.post(questions.PATH)(self.query_log)

    async def discovery(self) -> dict[str, Any]:
        return tokens.discovery(self.issuer)

    async def key_set(self) -> dict[str, Any]:
        return tokens.key_set((await self._watcher.current()).token_keys)

    async def roster(self, request: Request) -> Response:
        caller, authority, _ = await self._admit(request)
        if caller.name in authority.roster.members:
            self._contacts.note(caller.name, request.headers, tls.certificate_of(request.scope))
        roster = authority.interim or authority.roster
        headers = {"ETag": tag_of(roster), **_NO_STORE}
        if request.headers.get("if-none-match") == headers["ETag"]:
            return Response(status_code=304, headers=headers)
        return Response(roster.to_bytes(), media_type=MEDIA_TYPE, headers=headers)

    async def cas(self) -> Response:
        authority = await self._watcher.current()
        trusted = b"".join(map(certificate_pem, authority.roster.cas or [authority.ca.certificate]))
        return Response(trusted, media_type="application/pem-certificate-chain", headers=_NO_STORE)

    async def join(self, request: Request) -> Response:
        def serials_seen(name: str) -> list[int]:
            return [tls.read_leaf(each.certificate).serial for each in self._contacts.of(name) if each.certificate]

        try:
            body = await _read(request, KEYS.max_body)
            await self._spend(self._watcher.policy.principal(invitations.invitee(self._admin.home, body)), KEYS)
            answer = await asyncio.to_thread(invitations.redeem, self._admin, body, serials_seen)
        except Refused as refusal:
            self._admin.log.count_failure(refusal.rule)
            raise
        return Response(answer, media_type=MEDIA_TYPE, headers=_NO_STORE)

    async def policy(self, request: Request) -> Response:
        caller, authority, _ = await self._admit(request)
        authority.roster.member(caller.name)  # the policy holds word lists, so a token alone does not get it
        await self._spend(caller, POLICY)
        answer = pack("policy", {"files": dict(self._watcher.files.files)})
        return Response(answer, media_type=MEDIA_TYPE, headers=_NO_STORE)

    async def keys(self, request: Request) -> Response:
        caller, _, policy = await self._admit(request)
        body = await self._body(request, caller, KEYS)
        vouched = caller.attributes - policy.principal(caller.name).attributes
        try:
            try:
                asked = KeyRequest.from_bytes(body)
            except InputError as error:
                raise Malformed("request.malformed", str(error)) from None
            emergency.check_recent(asked.name, asked.issued, caller)
            if caller.name in policy.transformers:
                vouched = frozenset()
            answer = await asyncio.to_thread(self._admin.answer, body, vouched)
        except Refused as refusal:
            entry = Entry("key-issue", "deny", peer=caller.name, recipient=caller.name, rules=refusal.rules)
            refusal.audit_id = await self._admin.log.record(entry)
            raise
        return Response(answer, media_type=MEDIA_TYPE, headers=_NO_STORE)

    async def lapsed(self, request: Request) -> Response:
        """Renew a certificate that TLS no longer accepts. The caller proves its key and its signing key."""
        authority, policy = await self._watcher.current(), self._watcher.policy
        try:
            try:
                body, certificate = read_lapsed_request(await _read(request, KEYS.max_body))
                asked = KeyRequest.from_bytes(body)
            except InputError as error:
                raise Malformed("request.malformed", str(error)) from None
            authority.check_lapsed(asked.name, certificate, time.time())
            current = authority.roster.member(asked.name).signing[-1][0]
            if not asked.signer == asked.signing == current:
                raise Denied("signature.invalid", "the request is not signed by the principal's current key")
            caller = policy.principal(asked.name)
            emergency.check_recent(asked.name, asked.issued, caller)
        except Refused as refusal:
            self._admin.log.count_failure(refusal.rule)
            raise
        await self._spend(caller, KEYS)
        return Response(await asyncio.to_thread(self._admin.answer, body), media_type=MEDIA_TYPE, headers=_NO_STORE)

    async def emergency(self, request: Request) -> Response:
        caller, _, policy = await self._admit(request)
        body = await self._body(request, caller, EMERGENCY)
        # The vault is read again, since a caller that is slow with its body may have been revoked meanwhile.
        answer = await emergency.release(self._admin, await self._watcher.current(), policy, caller, body)
        return Response(answer, media_type=MEDIA_TYPE, headers=_NO_STORE)

    async def query_log(self, request: Request) -> Response:
        caller, authority, policy = await self._admit(request)
        certified, read = tls.certificate_of(request.scope) is not None, partial(_read, request, questions.MAX_QUESTION)
        answer = await self._log_service.answer(caller, certified, read, policy, authority.roster)
        return Response(answer, media_type="application/json", headers=_NO_STORE)

    async def token(self, request: Request) -> Response:
        # No token buys another, and the binding is to the certificate of this very connection.
        certificate = tls.certificate_of(request.scope)
        try:
            caller, authority, _ = await self._admit(request, direct=True)
            if certificate is None or not caller.known:
                raise Unauthenticated("principal.unknown")
        except (Unauthenticated, Denied) as refusal:
            return _oauth_error(401, "invalid_client", refusal)
        form = await self._body(request, caller, TOKEN)
        binding = {"x5t#S256": digest(certificate)}
        if proofs := request.headers.getlist("dpop"):
            url = self.issuer + tokens.TOKEN_PATH
            try:
                thumbprint = await Proofs(self._store, self._config.limits).spend(
                    ", ".join(proofs), token=None, key_digest=None, method="POST", url=url, now=time.time()
                )
            except Unauthenticated as refusal:
                return _oauth_error(400, "invalid_dpop_proof", refusal)
            binding = {"jkt": thumbprint}
        settings = self._admin.settings
        asked = tokens.TokenRequest(
            caller.name,
            binding,
            issuer=self.issuer,
            key=authority.token_keys[-1],
            audiences=settings.audiences,
            life=settings.token_life,
        )
        reply = asked.answer(form)
        if reply.status == 200:
            detail = {"audience": asked.audience, **binding}
            await self._admin.log.record(Entry("token-issue", "allow", recipient=caller.name, detail=detail))
        return JSONResponse(reply.body, reply.status, reply.headers)

    @asynccontextmanager
    async def _running(self, _: FastAPI) -> AsyncIterator[None]:
        folder = self._admin.folder
        async with AsyncExitStack() as opened:
            self._store = await open_store(self._config.state or folder.state_db, AUTHORITY, remember_in=folder.path)
            opened.push_async_callback(self._store.close)
            watched = Readiness(self._config, folder, self._admin.log, self._store, folder.roster)
            opened.enter_context(watching(watched))
            own_log = self._config.model_copy(update={"audit": None})  # it is always the file in its folder
            self._log_service = LogService(own_log, folder, self._admin.log, folder.secrets().digest_key)
            self._authenticator = Authenticator(self._config, folder, self._store)
            opened.push_async_callback(self._authenticator.close)
            self._keep_address()
            opened.callback(asyncio.create_task(self._keep_ticking()).cancel)
            yield

    def _keep_address(self) -> None:
        """Leave the address for invitations. A service that listens on every address may not know its own."""
        config, folder = self._config, self._admin.folder
        listen = config.listen or DEFAULT_LISTEN
        if config.public_url or AUTHORITY in self._admin.settings.hosts:
            folder.remember_authority(self.issuer)
        elif split_address(listen)[0] in ("0.0.0.0", "::"):  # noqa: S104
            folder.authority_file.unlink(missing_ok=True)
        else:
            folder.remember_authority(f"https://{listen}")

    async def _keep_ticking(self) -> None:
        while True:
            await asyncio.sleep(1)
            try:
                await self._store.tick()
                await self._watcher.tick()
                await self._contacts.save()
            except Exception:  # if this task ended, every node would go stale
                _log.exception("the authority's periodic work failed")

    async def _admit(self, request: Request, *, direct: bool = False) -> Visit:
        authority, policy = await self._watcher.current(), self._watcher.policy
        headers = {name: ", ".join(request.headers.getlist(name)) for name in request.headers}
        if direct:
            headers.pop("authorization", None)
        try:
            caller = await self._authenticator.authenticate(
                method=request.method,
                url=self.issuer + request.scope["path"],
                headers=headers,
                certificate=tls.certificate_of(request.scope),
                policy=policy,
                roster=authority.roster,
                now=time.time(),
            )
            if direct and caller.proxies:
                raise Unauthenticated("identity.missing", "tokens are issued only over the client's own connection")
            if not (caller.principal.known or authority.roster.signing_keys(caller.principal.name)):
                raise Denied("principal.unknown", "neither the policy nor the roster has this principal")
        except (Unauthenticated, Denied) as refusal:
            self._admin.log.count_failure(refusal.rule)
            raise
        return Visit(caller.principal, authority, policy)

    async def _body(self, request: Request, caller: Principal, allowance: Allowance) -> bytes:
        await self._spend(caller, allowance)
        return await _read(request, allowance.max_body)

    async def _spend(self, caller: Principal, allowance: Allowance) -> None:
        if not await self._store.spend(f"{allowance.route} {caller.name}".encode(), 1, allowance.per_minute, 60):
            raise TooFast("rate.exceeded", f"a principal may ask this {allowance.per_minute} times a minute")


async def _read(request: Request, limit: int) -> bytes:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise TooLarge("request.too-large", f"this request may have at most {limit} bytes")
    except ClientDisconnect:
        raise Malformed("request.malformed", "the request was cut short") from None
    return bytes(body)


async def _refusal(_: Request, error: Exception) -> Response:
    if not isinstance(error, Refused):
        # The cause names the authority's own files, which are no business of the caller's.
        _log.error("the authority could not answer", cause=str(error))
        error = Unavailable("authority.unavailable", "the authority could not answer; its log says why")
    metrics.count_refusal(error.rule)
    return JSONResponse(
        {"rule": error.rule, "reason": error.reason, "audit_id": error.audit_id}, error.status, _NO_STORE
    )


def _oauth_error(status: int, code: str, refusal: Refused) -> Response:
    return JSONResponse({"error": code, "error_description": refusal.rule}, status, _NO_STORE)


def _url_of(listen: str, hosts: tuple[str, ...]) -> str:
    host, port = split_address(listen)
    if host not in hosts and hosts:
        host = hosts[0]
    return f"https://{f'[{host}]' if ':' in host else host}:{port}"
