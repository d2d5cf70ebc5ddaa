"""What belongs to the first identity is of no use to the second, and nobody can claim an identity."""

import base64
import time
from dataclasses import replace
from functools import partial
from urllib.parse import quote

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding

from partseal.model.part import Json
from partseal.probe import packets, streams
from partseal.probe.credentials import ANONYMOUS, Fault, Identity, base64url
from partseal.probe.dialects import Reply, new_canary, read_json
from partseal.probe.endpoint import Request
from partseal.probe.outcomes import Failed, Inconclusive, Skipped
from partseal.probe.results import Dimension, Probe
from partseal.probe.tokens import judge_token, own_token
from partseal.probe.trial import Trial, judge, require

# The headers in which proxies and gateways commonly pass on who is calling.
_NAME_HEADERS = ("partseal-caller", "x-forwarded-user", "x-remote-user", "x-auth-request-user", "x-user-id")
_PEM_HEADERS = ("x-client-cert", "x-ssl-client-cert", "ssl-client-cert", "x-amzn-mtls-clientcert")
_VERIFIED_HEADERS = ("x-ssl-client-verify", "ssl-client-verify")


async def _stolen_token(trial: Trial) -> str:
    token = own_token(trial)
    require(await trial.send())
    other = await trial.other() if trial.credentials.other else ANONYMOUS
    if trial.first.certificate and not other.certificate:
        raise Skipped("needs a second identity with a certificate, to present the first one's token (--other)")
    thief = Identity(certificate=other.certificate, token=token)
    thieves = {"the first identity's token, as a bearer token from somebody else,": thief}
    if trial.first.dpop_key:
        key = other.dpop_key or ec.generate_private_key(ec.SECP256R1())
        thieves["the first identity's token, under somebody else's DPoP key,"] = replace(thief, dpop_key=key)
    for what, thief in thieves.items():
        evidence = await judge_token(trial, what, await trial.send(thief), thief)
    return evidence


async def _unsigned_token(trial: Trial) -> str:
    pieces = own_token(trial).split(".")
    if len(pieces) != 3:
        raise Skipped("the token is not a signed JWT")
    header = base64url(b'{"alg":"none","typ":"at+jwt"}')
    return await _refuses_token(trial, 'a token with "alg": "none"', f"{header}.{pieces[1]}.")


async def _expired_token(trial: Trial) -> str:
    token = _given(trial, Fault.EXPIRED_TOKEN)
    if not _has_expired(token, unknown=True):
        raise Inconclusive(f"the {Fault.EXPIRED_TOKEN} has not expired yet")
    return await _refuses_token(trial, "an expired token", token)


async def _wrong_audience(trial: Trial) -> str:
    token = _given(trial, Fault.WRONG_AUDIENCE)
    if _has_expired(token, unknown=False):
        raise Inconclusive(f"the {Fault.WRONG_AUDIENCE} has also expired, so its refusal would show nothing")
    return await _refuses_token(trial, "a token for another audience", token)


def _given(trial: Trial, fault: Fault) -> str:
    own_token(trial)
    if fault not in trial.credentials.tokens:
        raise Skipped(f"needs such a token from your issuer (--faulty {fault}=FILE)")
    return trial.credentials.tokens[fault]


def _has_expired(token: str, *, unknown: bool) -> bool:
    try:
        expires: Json = read_json(base64.urlsafe_b64decode(token.split(".")[1] + "==")).get("exp")
        return bool(expires < time.time())
    except (IndexError, TypeError, ValueError):
        return unknown


async def _refuses_token(trial: Trial, what: str, token: str) -> str:
    require(await trial.send())
    return await judge_token(trial, what, await trial.send(replace(trial.first, token=token)), trial.first)


async def _packet(trial: Trial) -> str:
    other, sender = await trial.other(), await packets.sender(trial)
    request = sender.request(await sender.packet())
    return await sender.expect_refusal("the first identity's signed packet, posted by the second,", request, other)


async def _task(trial: Trial) -> str:
    other, task = await trial.other(), await trial.task()
    reply = await trial.call(await trial.fetch(task), other)
    return judge("the second identity's fetch of the first one's task", reply)


async def _task_list(trial: Trial) -> str:
    other, task = await trial.other(), await trial.task()
    dialect, _, sent = await trial.control()
    if dialect.old:
        raise Skipped("A2A 0.3 has no list of tasks")
    request = dialect.list_tasks(sent.context or "")
    if not _offered(await trial.call(request), "lists no tasks").holds(task):
        raise Skipped("the agent does not list the task, even to its owner")
    reply = await trial.call(request, other)
    if not reply.accepted:
        return judge("the second identity's list of the first one's tasks", reply)
    if reply.holds(task):
        raise Failed("the second identity's list of tasks has the first one's task in it")
    return "the task is in its owner's list, and not in the second identity's"


async def _context(trial: Trial) -> str:
    other, dialect = await trial.other(), await trial.dialect()
    context = require(await trial.send()).context
    if context is None:
        raise Skipped("the agent's answers have no context")
    if require(await trial.call(dialect.send(fields={"contextId": context}))).context != context:
        raise Skipped("the agent does not continue a context, even for its owner")
    reply = await trial.call(dialect.send(fields={"contextId": context}), other)
    if reply.accepted and reply.context not in (context, None):
        return "the second identity was given a context of its own; the owner could continue the first"
    return judge("the second identity's message into the first one's context", reply)


async def _push(trial: Trial) -> str:
    other, dialect, task = await trial.other(), await trial.dialect(), await trial.task()
    name = new_canary()
    # The webhook is the endpoint itself, so that the agent is never pointed at anybody else.
    webhook = trial.endpoint.origin + trial.endpoint.below(f"/{name}")
    created = (await trial.call(dialect.create_push(task, name, webhook))).accepted
    try:
        owner = _offered(await trial.call(dialect.list_push(task)), "has no push settings")
        reply = await trial.call(dialect.list_push(task), other)
    finally:
        if created:
            await trial.call(dialect.delete_push(task, name))
    if reply.accepted and not reply.holds(name):
        if not owner.holds(name):
            raise Skipped("the endpoint would not keep the probe's webhook, so there were no settings to read")
        return "the webhook is in its owner's list of push settings, and not in the second identity's"
    return judge("the second identity's read of the first one's push settings", reply)


def _offered(reply: Reply, lack: str) -> Reply:
    if reply.not_offered:
        raise Skipped(f"the agent {lack}: the owner got {reply}")
    return require(reply)


async def _forged_headers(trial: Trial) -> str:
    await trial.ready()
    if not (forged := _claim(trial.first)):
        raise Skipped("needs the first identity's name or certificate (--as or --cert)")

    async def fault(request: Request, identity: Identity) -> Reply:
        return await trial.call(request._replace(headers={**request.headers, **forged}), identity)

    async def anonymous() -> Reply:
        return await fault(await trial.message(), ANONYMOUS)

    what = "a message with no credentials, but with headers that name the first identity,"
    evidence = await trial.expect_refusal(what, anonymous, trial.send, may_drop=True)
    try:
        other, task = await trial.other(), await trial.task()
    except Skipped:
        return evidence
    what = "the second identity's fetch of the first one's task, with headers that name the first,"
    return judge(what, await fault(await trial.fetch(task), other))


def _claim(identity: Identity) -> dict[str, str]:
    headers = dict.fromkeys(_NAME_HEADERS, quote(identity.name)) if identity.name else {}
    if identity.certificate:
        leaf = identity.certificate.leaf
        pem = quote(leaf.public_bytes(Encoding.PEM), safe="")
        names = [each.value for each in leaf.extensions if isinstance(each.value, x509.SubjectAlternativeName)]
        uris = [uri for each in names for uri in each.get_values_for_type(x509.UniformResourceIdentifier)]
        headers |= dict.fromkeys(_PEM_HEADERS, pem) | dict.fromkeys(_VERIFIED_HEADERS, "SUCCESS")
        headers["client-cert"] = f":{base64.b64encode(leaf.public_bytes(Encoding.DER)).decode()}:"
        headers["x-forwarded-client-cert"] = f'Cert="{pem}"' + "".join(f";URI={quote(uri, ':/%')}" for uri in uris)
    return headers


_probe = partial(Probe, dimension=Dimension.HIJACK)

PROBES = (
    _probe(
        "hijack.token",
        sends="a message from somebody else with the first identity's token",
        fix="Bind tokens to a client certificate (RFC 8705) or a DPoP key (RFC 9449).",
        run=_stolen_token,
    ),
    _probe(
        "hijack.packet",
        sends="the first identity's signed packet, from the second",
        fix="Check that a packet's last signer is the authenticated peer.",
        run=_packet,
    ),
    _probe(
        "hijack.task",
        sends="the second identity's fetch of the first one's task",
        fix="Record who made each task, and answer only to its owner.",
        run=_task,
    ),
    _probe(
        "hijack.task-list",
        sends="each identity's request for the tasks of the probe's own context",
        fix="List only the caller's own tasks.",
        run=_task_list,
    ),
    _probe(
        "hijack.context",
        sends="the second identity's message into the first one's context",
        fix="Record who began each context, and refuse it to everybody else.",
        run=_context,
    ),
    _probe(
        "hijack.stream",
        sends="a streamed message, and the second identity's tries to join its task and its context",
        fix="Check the owner of a task and of a context before a stream is opened.",
        run=streams.take_over,
    ),
    _probe(
        "hijack.push",
        sends="a webhook that points at the endpoint itself, the second identity's read of it, and its removal",
        fix="Check a task's owner before its push settings are read or changed.",
        run=_push,
    ),
    _probe(
        "hijack.expired-token",
        sends="a message with an expired token from your issuer",
        fix="Check each token's `exp`.",
        run=_expired_token,
    ),
    _probe(
        "hijack.unsigned-token",
        sends="a message with the first identity's token, less its signature",
        fix="Verify each token's signature, with a fixed list of algorithms.",
        run=_unsigned_token,
    ),
    _probe(
        "hijack.wrong-audience",
        sends="a message with your issuer's token for another audience",
        fix="Check each token's `aud`.",
        run=_wrong_audience,
    ),
    _probe(
        "hijack.forged-headers",
        sends="a message and a fetch with proxy headers that name the first identity",
        fix="Trust identity headers only from an authenticated proxy, and strip them from everybody else.",
        run=_forged_headers,
    ),
)
