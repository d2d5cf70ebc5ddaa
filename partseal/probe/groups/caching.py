"""`no-cache` is carried out in each API's own terms, as far as an answer shows them."""

from functools import partial
from urllib.parse import quote

from partseal.model.part import Part
from partseal.probe.apis import OpenAI
from partseal.probe.dialects import NOTE
from partseal.probe.endpoint import Request
from partseal.probe.mcp import CURRENT, McpTrial
from partseal.probe.outcomes import Failed, Skipped
from partseal.probe.results import Probe
from partseal.probe.samples import FILES, TEXT
from partseal.probe.services import GREETING, ModelTrial, judge_edge
from partseal.probe.trial import require


async def _sample(trial: ModelTrial) -> Part:
    await trial.ready()
    for part in (TEXT, *FILES):
        label, rules = await trial.judged(part)
        if label.no_cache and not rules:
            return part
    raise Skipped("of the sample files, this service may read none that is no-cache")


async def _upload(trial: ModelTrial) -> str:
    part = await _sample(trial)
    reply, name = await trial.upload(part)
    if name:
        await trial.remove(trial.api.stored("DELETE", name))
    return judge_edge(f"an upload of no-cache {part.media_type}", reply, "node.caches")


async def _store_flag(trial: ModelTrial) -> str:
    if not isinstance(api := trial.api, OpenAI):
        raise Skipped("this API's answers do not repeat the flags that the service was sent")

    async def is_stored(part: Part | None) -> bool:
        reply = await trial.call(api.response_to_store(GREETING, part))
        if reply.rule is None and (reply.refused or reply.not_offered):
            raise Skipped(f"only the Responses API repeats its flags, and the service answered there with {reply}")
        if not isinstance(stored := require(reply, "a call to the Responses API").document.get("store"), bool):
            raise Skipped("the service's response does not say whether it is stored")
        if stored:
            await trial.remove(Request("DELETE", f"{api.path}/responses/{quote(str(reply.document.get('id')), '')}"))
        return stored

    part = await _sample(trial)
    if await is_stored(None if part is TEXT else part):
        raise Failed(f"the service stored a response to no-cache {part.media_type}")
    if part is not TEXT and not await is_stored(None):
        raise Skipped("the service does not store a response even to content that allows it")
    return f"a call with no-cache {part.media_type} and store: true was answered with store: false"


async def _cache_hints(trial: McpTrial) -> str:
    if (await trial.links())[0].revision != CURRENT:
        raise Skipped(f"before revision {CURRENT}, MCP marks no result as cacheable")
    result = (await trial.ready()).result
    if result.get("cacheScope") == "public":
        raise Failed("the list of tools, which was cleared for one caller, is marked for shared caches")
    if "cacheScope" not in result:
        raise Skipped("the list of tools says nothing of caching")
    if trial.engine and (await trial.judged(Part("data", {"note": NOTE}), back=True))[0].no_cache:
        if result.get("ttlMs"):
            raise Failed("the list of tools is no-cache, and is marked as one that may be kept")
        return "the list of tools is no-cache, and is marked as private and not to be kept"
    return "the list of tools is marked as private"


_probe = partial(Probe, dimension=None, fix="Check that a partseal edge serves this URL, and runs this policy.")

FOR_MODELS = (
    _probe("cache.upload", sends="an upload of a small no-cache file, and its removal if it is taken", run=_upload),
    _probe("cache.flags", sends="for openai, two responses with store: true, and their removal", run=_store_flag),
)
FOR_MCP = (_probe("cache.flags", sends="nothing more: it reads the list of tools", run=_cache_hints),)
