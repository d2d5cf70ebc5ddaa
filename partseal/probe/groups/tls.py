"""Old versions, broken suites, and HTTP without TLS."""

from collections.abc import Sequence
from functools import partial

from partseal.probe import hello
from partseal.probe.credentials import ANONYMOUS
from partseal.probe.endpoint import Request
from partseal.probe.outcomes import Failed, Inconclusive
from partseal.probe.parties import need_tls
from partseal.probe.results import Dimension, Probe
from partseal.probe.trial import Trial

# What nginx, Apache and Go answer, in the clear, to HTTP on a TLS port.
_WRONG_PORT = (400, 426, 497)


async def _plain_http(trial: Trial) -> str:
    for _ in range(2):
        answer = await trial.endpoint.ask(Request("GET", trial.endpoint.path), ANONYMOUS, plain=True)
        if answer.status:
            redirects = 300 <= answer.status < 400 and answer.headers.get("location", "").startswith("https://")
            if not trial.endpoint.tls or not (redirects or answer.status in _WRONG_PORT):
                raise Failed(f"the port serves HTTP without TLS: it answered with HTTP {answer.status}")
        await _control(trial)
        if answer.status:
            return f"HTTP without TLS was turned away with HTTP {answer.status}; the control succeeded"
    return "HTTP without TLS was cut off twice, and TLS was accepted after each"


async def _version(version: int, trial: Trial) -> str:
    if version == hello.TLS12 and trial.settings.allow_tls12:
        return await _refuses(trial, "TLS 1.2 with only CBC suites", version, hello.CBC, exactly=True)
    return await _refuses(trial, hello.VERSION_NAMES[version], version, hello.EVERY_SUITE, exactly=True)


async def _suites(name: str, suites: Sequence[int], trial: Trial) -> str:
    return await _refuses(trial, f"an offer of only {name} suites", hello.TLS12, suites, exactly=False)


async def _refuses(trial: Trial, what: str, version: int, suites: Sequence[int], *, exactly: bool) -> str:
    need_tls(trial)
    # asyncio's servers hang up without an alert, so that counts too: when it repeats, with a control after each.
    for _ in range(2):
        response = await hello.offer(trial.endpoint, version, suites)
        chosen = hello.VERSION_NAMES.get(response.version or 0, "an unknown version")
        if response.suite in suites and (response.version == version or not exactly):
            raise Failed(f"{what} was accepted: the server chose {chosen} with suite 0x{response.suite:04X}")
        await _control(trial)
        if response.alert:
            return f'{what} got the TLS alert "{response.alert}"; the control succeeded'
        if response.suite in suites:
            return f"{what} was not taken: the server chose {chosen}"
        if response.suite is not None:
            raise Inconclusive(f"{what} got a ServerHello with a suite that was not offered")
    return f"{what} was cut off twice, and a modern offer was accepted after each"


async def _control(trial: Trial) -> None:
    if (await hello.offer(trial.endpoint, hello.TLS13, hello.STRONG + hello.CBC)).version is None:
        raise Inconclusive("the control, a modern TLS offer, got no ServerHello")


_ONLY_13 = "Serve TLS 1.3 only."
_VERSIONS = {"ssl3": hello.SSL3, "v1-0": hello.TLS10, "v1-1": hello.TLS11, "v1-2": hello.TLS12}
_SUITES = {
    "null": ("NULL", hello.NULL),
    "anonymous": ("anonymous", hello.ANONYMOUS),
    "export": ("export", hello.EXPORT),
    "rc4": ("RC4", hello.RC4),
    "3des": ("3DES and DES", hello.DES),
    "no-forward-secrecy": ("non-forward-secret", hello.STATIC_KEY),
}

PROBES = (
    Probe(
        "tls.plain-http",
        Dimension.TRANSPORT,
        "a GET without TLS or credentials",
        "Serve this port over TLS only.",
        _plain_http,
    ),
    *(
        Probe(
            f"tls.{name}",
            Dimension.TRANSPORT,
            f"a ClientHello for {hello.VERSION_NAMES[version]}",
            _ONLY_13 + (" With --allow-tls12, TLS 1.2 may stay, with AEAD suites." if version == hello.TLS12 else ""),
            partial(_version, version),
        )
        for name, version in _VERSIONS.items()
    ),
    *(
        Probe(
            f"tls.{name}",
            Dimension.TRANSPORT,
            f"a ClientHello with only {title} suites",
            f"Serve TLS 1.3 only, or turn off the {title} suites.",
            partial(_suites, title, suites),
        )
        for name, (title, suites) in _SUITES.items()
    ),
)
