"""Who is at the other end: the server that ends TLS, and the principal that messages to the URL are for."""

import re
import ssl
from urllib.parse import unquote

from cryptography import x509

from partseal.model.formula import fold
from partseal.probe.credentials import principal_in
from partseal.probe.outcomes import Inconclusive, Skipped
from partseal.probe.trial import Trial

_ROUTED = re.compile(r"(.*/)to/([^/]+)/?")


async def recipient(trial: Trial) -> str:
    name = trial.settings.recipient or routed_to(trial)[1] or await server_name(trial)
    if name is None:
        raise Skipped("the server's certificate names no principal, so this needs --recipient")
    return name


def routed_to(trial: Trial) -> tuple[str, str | None]:
    """Split a gateway's `/to/NAME` path into the gateway's own path and that name."""
    found = _ROUTED.fullmatch(trial.endpoint.path)
    return (found[1], fold(unquote(found[2]))) if found else (trial.endpoint.path, None)


async def server_name(trial: Trial) -> str | None:
    return principal_in(await server_certificate(trial)) if trial.endpoint.tls else None


async def server_certificate(trial: Trial) -> x509.Certificate:
    """Return the server's certificate, unverified."""
    need_tls(trial)
    return await trial.once(_fetch_certificate)


def need_tls(trial: Trial) -> None:
    if not trial.endpoint.tls:
        raise Skipped("the URL does not use TLS")


def lenient_context(trial: Trial, roots: str | None = None) -> ssl.SSLContext:
    """Return a context that minds neither names nor key sizes. It is for handshakes only, never for a request."""
    context = trial.endpoint.new_context(trial.first.certificate, roots)
    context.set_ciphers("DEFAULT:@SECLEVEL=0")
    context.check_hostname = False
    return context


async def _fetch_certificate(trial: Trial) -> x509.Certificate:
    context = lenient_context(trial)
    context.verify_mode = ssl.CERT_NONE
    try:
        async with trial.endpoint.connect(context) as (_, writer):
            return x509.load_der_x509_certificate(writer.get_extra_info("ssl_object").getpeercert(True) or b"")
    except (OSError, ValueError):
        raise Inconclusive("the control, a handshake without any check, gave no certificate") from None
