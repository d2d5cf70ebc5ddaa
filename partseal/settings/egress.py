"""Which calls leave through the company's forward proxy. TLS is tunnelled, so the proxy sees no content."""

from contextlib import suppress
from ipaddress import ip_address, ip_network
from typing import TYPE_CHECKING
from urllib.request import getproxies, proxy_bypass

from yarl import URL

from partseal.model.errors import InputError
from partseal.settings.values import is_loopback, is_url

if TYPE_CHECKING:
    import httpx


def proxy_for(url: URL) -> URL | None:
    """Return the proxy that HTTPS_PROXY and NO_PROXY give for `url`. Loopback and plain HTTP never have one."""
    host = url.raw_host or ""
    if url.scheme != "https" or is_loopback(host) or proxy_bypass(f"{host}:{url.port}") or _in_exempt_range(host):
        return None
    return https_proxy()


def http_client(url: str, timeout: float) -> "httpx.Client":
    """Return a client for `url` that trusts the system's CAs and follows HTTPS_PROXY, or raise InputError."""
    import httpx

    if not url.startswith("https:"):
        # Without TLS there is nothing to verify, and loading the system's roots is slow.
        return httpx.Client(timeout=timeout, verify=False, trust_env=False)  # noqa: S501
    proxy = proxy_for(URL(url))
    try:
        tls = httpx.create_ssl_context()
        tls.load_default_certs()  # a company's own CA is in the system's store
    except OSError:
        raise InputError(
            f"{URL(url).origin()} cannot be verified: SSL_CERT_FILE names no file of certificates"
        ) from None
    return httpx.Client(timeout=timeout, verify=tls, proxy=str(proxy) if proxy else None, trust_env=False)


def https_proxy() -> URL | None:
    """Return the proxy in HTTPS_PROXY, or raise InputError. No error repeats the value, which may hold a password."""
    text = getproxies().get("https", "").strip()
    if not text:
        return None
    with suppress(ValueError):
        proxy = URL(text if is_url(text) else f"http://{text}")
        if proxy.scheme in ("http", "https") and proxy.host:
            return proxy
    raise InputError("HTTPS_PROXY: expected an HTTP proxy, such as http://proxy.example:3128")


def _in_exempt_range(host: str) -> bool:
    """NO_PROXY often lists ranges such as 10.0.0.0/8, which urllib does not read."""
    for entry in getproxies().get("no", "").split(","):
        with suppress(ValueError):
            if ip_address(host) in ip_network(entry.strip(), strict=False):
                return True
    return False
