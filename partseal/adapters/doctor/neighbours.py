"""Whether the peers, the services and the authority answer, as whom, and what time they say that it is."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from email.utils import parsedate_to_datetime

from yarl import URL

from partseal.adapters.doctor.findings import Finding, fault, ok, warning
from partseal.adapters.doctor.keys import SET_THE_CLOCK
from partseal.crypto.roster import AUTHORITY, Roster
from partseal.keys.client import followed_address
from partseal.keys.home import Folder
from partseal.model.errors import BadUpstream, InputError, PartsealError
from partseal.model.part import EXTENSION
from partseal.node.exchange import Answer
from partseal.node.links import Links
from partseal.node.services import Services, keys_of
from partseal.protocols.messages import HttpRequest, Limits
from partseal.settings.config import Config, Identity, Peer, Service
from partseal.settings.egress import proxy_for
from partseal.settings.values import is_url

_TIMEOUT = 10
# Listing the models costs nothing, and shows whether the key is good.
_MODELS = {"openai": "/models", "anthropic": "/v1/models", "gemini": "/v1beta/models"}


async def neighbours(config: Config, folder: Folder, roster: Roster) -> AsyncIterator[Finding]:
    """Each gets connections of its own, so that one's bad CA file hides nothing about the others."""
    bare = config.model_copy(update={"peers": {}, "services": {}, "upstream": None, "upstream_key_file": None})
    checks = [_peer(bare, folder, roster, name, each) for name, each in config.peers.items()]
    if url := followed_address(folder, config.authority):
        own = bare.model_copy(update={"identity": Identity()})
        checks.append(_peer(own, folder, roster, AUTHORITY, Peer.model_construct(url=url.rstrip("/"))))
    checks += [_service(bare, folder, roster, name, each) for name, each in config.services.items()]
    others = [("opa-url", config.opa_url), *(("witnesses", each) for each in config.witnesses)]
    others += [("issuers", each.keys or each.url) for each in config.identity.issuers]
    checks += [_listens(setting, URL(url)) for setting, url in others if url and is_url(url)]
    for found in await asyncio.gather(*checks):
        for each in found:
            yield each


async def _peer(bare: Config, folder: Folder, roster: Roster, name: str, peer: Peer) -> list[Finding]:
    check, who = "authority" if name == AUTHORITY else "peer", f"{name} at {peer.url}"
    method, path = ("GET", "/v1/roster") if name == AUTHORITY else ("OPTIONS", "/")
    try:
        async with _links(bare.model_copy(update={"peers": {name: peer}}), folder, roster) as links:
            asking = {"a2a-extensions": EXTENSION}
            answer = await _ask(links.send(method, URL(peer.url + path), asking, b"", links[name].context))
    except PartsealError as error:
        return [_unreached(check, who, error)]
    if answer.status in (401, 403):
        found = fault(
            check, f"{who} turns this node away", "see its log; it may not know this node, or have revoked it"
        )
    elif answer.status in (502, 503, 504):
        found = fault(check, f"{who} answers {answer.status}", "run `partseal doctor` there")
    else:
        found = ok(check, f"{who} answers, and proves who it is")
    return [found, *_clock(bare, name, answer)]


async def _service(bare: Config, folder: Folder, roster: Roster, name: str, service: Service) -> list[Finding]:
    config, who = bare.model_copy(update={"services": {name: service}}), f"{name} at {service.url}"
    try:
        has_key = bool(keys_of(config))
    except InputError:  # the check of the keys reports it
        keyless = service.model_copy(update={"key_file": None, "key_env": None})
        config, has_key = bare.model_copy(update={"services": {name: keyless}}), False
    path = _MODELS.get(service.dialect)
    headers = {"anthropic-version": "2023-06-01"} if service.dialect == "anthropic" else {}
    try:
        async with _links(config, folder, roster) as links:
            services = Services(config, Limits(config.limits.max_body), links)
            if service.command:
                return [ok("service", f"the program of {name} is there")]
            request = HttpRequest("GET" if path else "OPTIONS", path or "/", headers, b"")
            answer = await _ask(services.ask(name, request, config.name))
    except PartsealError as error:
        return [_unreached("service", who if service.url else name, error)]
    place = service.key_env or service.key_file
    if answer.status == 401 and (has_key or not place):
        advice = f"put a good key in {place}" if place else "give it a key"
        found = fault("service", f"{who} {'refuses its' if place else 'wants a'} key", advice)
    elif path and has_key and answer.status in (400, 403):
        found = warning("service", f"{who} answers {answer.status}", f"check that the key in {place} is good")
    elif answer.status in (502, 503, 504):
        found = fault("service", f"{who} answers {answer.status}", "see why it is down, or try again later")
    else:
        found = ok("service", f"{who} answers")
    return [found, *_clock(config, name, answer)]


async def _listens(setting: str, url: URL) -> list[Finding]:
    if proxy_for(url):
        return []
    try:
        async with asyncio.timeout(_TIMEOUT):
            (await asyncio.open_connection(url.host, url.port))[1].close()
    except OSError:
        return [fault("peer", f"{url.origin()} takes no connection", f"start it, or mend its URL in `{setting}`")]
    return [ok("peer", f"{url.origin()}, of `{setting}`, takes connections")]


@asynccontextmanager
async def _links(config: Config, folder: Folder, roster: Roster) -> AsyncIterator[Links]:
    links = Links(config, folder, lambda: roster)
    try:
        yield links
    finally:
        await links.close()


async def _ask(asking: Awaitable[Answer]) -> Answer:
    try:
        answer = await asyncio.wait_for(asking, _TIMEOUT)
    except TimeoutError:
        raise BadUpstream("upstream.timeout", f"no answer came in {_TIMEOUT} seconds") from None
    answer.close()
    return answer


def _unreached(check: str, who: str, error: PartsealError) -> Finding:
    if not isinstance(error, BadUpstream):
        return fault(check, f"{who} cannot be called: {error}", "mend that file or setting")
    if "TLS" in error.reason:
        advice = "check that the URL is the right one's, that its CA is trusted here, and both clocks"
        return fault(check, f"{who} did not prove in TLS who it is", advice)
    if error.rule == "upstream.failed":
        advice = "check the URL's scheme, and that it trusts this node's certificate"
        return fault(check, f"{who} hung up", advice)
    cause = error.reason.removeprefix("the agent or next node ")
    return fault(check, f"{who}: {cause}", "start it, or mend its URL, the proxy or the firewall")


def _clock(config: Config, name: str, answer: Answer) -> list[Finding]:
    with suppress(KeyError, ValueError):
        apart = parsedate_to_datetime(answer.headers["date"]).timestamp() - time.time()
        if abs(apart) > config.limits.clock_skew:
            side = "ahead of" if apart > 0 else "behind"
            return [fault("clock", f"the clock of {name} is {abs(apart):,.0f} seconds {side} this one", SET_THE_CLOCK)]
    return []
