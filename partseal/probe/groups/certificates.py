"""The server's own certificate, and the client certificates that it must refuse."""

import ssl
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import ExtendedKeyUsageOID

from partseal.probe.credentials import ANONYMOUS, Certificate, Fault, Identity
from partseal.probe.minting import mint, stranger_ca
from partseal.probe.outcomes import Failed, Inconclusive, Skipped
from partseal.probe.parties import lenient_context, need_tls, server_certificate
from partseal.probe.results import Dimension, Probe
from partseal.probe.trial import Trial

# OpenSSL's X509_V_FLAG_NO_CHECK_TIME and verification errors, which `ssl` does not name.
_NO_CHECK_TIME = 0x200000
_DATE_ERRORS = (9, 10)
_NAME_ERRORS = (62, 64)


async def _verification_error(trial: Trial, context: ssl.SSLContext) -> ssl.SSLCertVerificationError | None:
    try:
        async with trial.endpoint.connect(context):
            return None
    except ssl.SSLCertVerificationError as error:
        return error
    except OSError:
        raise Inconclusive("the handshake broke off before the certificate could be checked") from None


async def _server_name(trial: Trial) -> str:
    # Trusting the leaf itself leaves the name as the only thing that OpenSSL can object to.
    context = lenient_context(trial, (await server_certificate(trial)).public_bytes(Encoding.PEM).decode())
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN | _NO_CHECK_TIME
    context.check_hostname = True
    if error := await _verification_error(trial, context):
        if error.verify_code in _NAME_ERRORS:
            raise Failed(f"the certificate's alternative names do not include {trial.endpoint.host}")
        raise Inconclusive(f"the name could not be checked: {error.verify_message}")
    return f"the certificate is for {trial.endpoint.host}"


async def _server_chain(trial: Trial) -> str:
    await server_certificate(trial)
    context = lenient_context(trial)
    context.verify_flags |= _NO_CHECK_TIME
    trusted = "the given CA" if trial.credentials.roots else "one of the system's CAs"
    if error := await _verification_error(trial, context):
        raise Failed(f"the chain does not lead to {trusted}: {error.verify_message}")
    return f"the chain leads to {trusted}"


async def _server_dates(trial: Trial) -> str:
    leaf = await server_certificate(trial)
    dates = f"from {leaf.not_valid_before_utc:%Y-%m-%d %H:%M} to {leaf.not_valid_after_utc:%Y-%m-%d %H:%M} UTC"
    if not leaf.not_valid_before_utc <= datetime.now(UTC) <= leaf.not_valid_after_utc:
        raise Failed(f"the certificate is valid only {dates}")
    if (error := await _verification_error(trial, lenient_context(trial))) and error.verify_code in _DATE_ERRORS:
        raise Failed(f"in the chain, a {error.verify_message}")
    return f"the certificate is valid {dates}"


async def _server_key(trial: Trial) -> str:
    key = (await server_certificate(trial)).public_key()
    kind = type(key).__name__.removesuffix("PublicKey")
    if (size := getattr(key, "key_size", None)) is None:
        return f"the server's key is {kind}, whose size is fixed"
    kind, least = ("EC", 256) if isinstance(key, ec.EllipticCurvePublicKey) else (kind, 2048)
    if size < least:
        raise Failed(f"the server's {kind} key has {size} bits, under {least}")
    return f"the server's {kind} key has {size} bits"


async def _missing(trial: Trial) -> str:
    what = "a message with no certificate and no token"
    return await trial.expect_refusal(what, partial(trial.send, ANONYMOUS), trial.send, may_drop=True)


def _own(trial: Trial) -> x509.Certificate:
    need_tls(trial)
    if trial.first.certificate is None:
        raise Skipped("needs a sound client certificate as its control (--cert)")
    return trial.first.certificate.leaf


async def _self_signed(trial: Trial) -> str:
    return await _refuses(trial, "a self-signed certificate", mint(_own(trial), None))


async def _other_ca(trial: Trial) -> str:
    own = _own(trial)
    return await _refuses(trial, "a certificate from another CA", mint(own, stranger_ca(own.issuer)))


async def _faulty(fault: Fault, what: str, trial: Trial) -> str:
    own = _own(trial)
    certificate = trial.credentials.certificates.get(fault)
    if certificate is None:
        raise Skipped(f"needs {what} that your CA signed (--faulty {fault}=FILE)")
    # A refusal shows that the server checks for this fault only if the certificate has no other.
    if certificate.leaf.issuer != own.issuer:
        raise Inconclusive(f"the {fault} is not from the CA that signed the first identity's certificate")
    if (found := _faults_of(certificate.leaf)) != {fault} - {Fault.REVOKED}:
        faults = ", ".join(sorted(found)) or "none"
        raise Inconclusive(f"the {fault} must have that fault and no other; those that show in it are: {faults}")
    minted = trial.credentials.minted
    twin = minted if minted and minted.key is certificate.key else None
    return await _refuses(trial, what, certificate, twin)


def _faults_of(leaf: x509.Certificate) -> set[Fault]:
    now = datetime.now(UTC)
    uses = [each.value for each in leaf.extensions if isinstance(each.value, x509.ExtendedKeyUsage)]
    present = {
        Fault.EXPIRED: leaf.not_valid_after_utc < now,
        Fault.FUTURE: leaf.not_valid_before_utc > now,
        Fault.WRONG_USE: bool(uses) and ExtendedKeyUsageOID.CLIENT_AUTH not in uses[0],
    }
    return {fault for fault, holds in present.items() if holds}


async def _refuses(trial: Trial, what: str, certificate: Certificate, twin: Certificate | None = None) -> str:
    holder = await trial.once(_certificate_holder)
    control = partial(trial.send, replace(holder, certificate=twin or holder.certificate))
    fault = partial(trial.send, replace(holder, certificate=certificate))
    return await trial.expect_refusal(what, fault, control, may_drop=True)


async def _certificate_holder(trial: Trial) -> Identity:
    """Return the first identity, less its token if it can do without: then the certificate alone decides."""
    alone = Identity(certificate=trial.first.certificate)
    if trial.first.token is None or (await trial.send(alone)).accepted:
        return alone
    if (await trial.send(replace(trial.first, certificate=None))).accepted:
        raise Skipped("the endpoint knows callers by their tokens, not by their certificates")
    return trial.first


def _client(name: str, fault: Fault, what: str, fix: str) -> Probe:
    sends = f"a message with {what} from your CA"
    return Probe(f"certificates.client-{name}", Dimension.HIJACK, sends, fix, partial(_faulty, fault, what))


_HANDSHAKE = "a TLS handshake"
_VERIFY = "Verify client certificates against your own CA."

PROBES = (
    Probe(
        "certificates.server-name",
        Dimension.TRANSPORT,
        _HANDSHAKE,
        "Issue the server a certificate whose alternative names include the URL's host.",
        _server_name,
    ),
    Probe(
        "certificates.server-chain",
        Dimension.TRANSPORT,
        _HANDSHAKE,
        "Serve a certificate from your CA, with its intermediates. If the CA is private, give it with --ca.",
        _server_chain,
    ),
    Probe("certificates.server-dates", Dimension.TRANSPORT, _HANDSHAKE, "Renew the certificate.", _server_dates),
    Probe(
        "certificates.server-key",
        Dimension.TRANSPORT,
        _HANDSHAKE,
        "Use an EC key of 256 bits or more, or an RSA key of 2048 or more.",
        _server_key,
    ),
    Probe(
        "certificates.client-missing",
        Dimension.HIJACK,
        "a message with no certificate and no token",
        "Require a client certificate or a bound token on every call.",
        _missing,
    ),
    Probe(
        "certificates.client-self-signed",
        Dimension.HIJACK,
        "a message with a self-signed certificate in the first identity's name",
        _VERIFY,
        _self_signed,
    ),
    Probe(
        "certificates.client-other-ca",
        Dimension.HIJACK,
        "a message with a certificate in the first identity's name, from a throwaway CA",
        _VERIFY,
        _other_ca,
    ),
    _client("expired", Fault.EXPIRED, "an expired certificate", "Check the end date of client certificates."),
    _client("not-yet-valid", Fault.FUTURE, "a not yet valid certificate", "Check the start date of certificates."),
    _client("wrong-use", Fault.WRONG_USE, "a server-only certificate", "Require the clientAuth extended key usage."),
    _client("revoked", Fault.REVOKED, "a revoked certificate", "Check revocation, and keep its list current."),
)
