"""Every probe, and the run that takes them through one endpoint within a deadline.

A run tries one A2A dialect, the first that works, and a few samples of the policy's rules. Its messages have ids that
start with `partseal-probe-`. One request is padded to over the largest body, and one webhook, which points at the
endpoint itself, is set and removed again. Reports hold no token, key or answer's body.
"""

from __future__ import annotations

import asyncio
import difflib
import time
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from partseal.model.errors import InputError, PartsealError
from partseal.probe.agents import AGENT_TRIALS
from partseal.probe.apis import APIS
from partseal.probe.credentials import Credentials
from partseal.probe.groups import (
    access,
    agents,
    caching,
    certificates,
    denials,
    derived,
    end_to_end,
    filters,
    hijack,
    metadata,
    policy,
    replay,
    sniffing,
    tls,
)
from partseal.probe.mcp import McpTrial
from partseal.probe.outcomes import NotPassed, Result
from partseal.probe.results import Finding, Probe, Report
from partseal.probe.services import ModelTrial
from partseal.probe.trial import Settings, Trial

if TYPE_CHECKING:
    from partseal.policy.engine import Engine

PROBES: tuple[Probe, ...] = tuple(
    probe
    for group in (tls, certificates, replay, hijack, end_to_end, sniffing, metadata, policy, derived)
    for probe in group.PROBES
)
DIALECTS = ("a2a", "mcp", *APIS, *AGENT_TRIALS)
_AT_ONCE = 6


def trial_for(url: str, credentials: Credentials, settings: Settings, engine: Engine | None) -> Trial:
    kinds: dict[str, type[Trial]] = {"a2a": Trial, "mcp": McpTrial, **AGENT_TRIALS}
    return kinds.get(settings.dialect, ModelTrial)(url, credentials, settings, engine)


def probes_for(settings: Settings) -> tuple[Probe, ...]:
    if settings.dialect == "a2a":
        return PROBES
    if settings.dialect in AGENT_TRIALS:
        return agents.probes_for(settings.dialect, PROBES)
    content: tuple[Probe, ...]
    if settings.dialect == "mcp":
        owned, content = access.SESSION, (*denials.FOR_MCP, *filters.FOR_MCP, *caching.FOR_MCP)
    else:
        owned, content = access.REFERENCE, (*denials.FOR_MODELS, *filters.FOR_MODELS, *caching.FOR_MODELS)
    if settings.outbound:
        return (*access.TOKEN, *access.METADATA, *content, derived.ONWARD)
    tokens = (probe for probe in hijack.PROBES if probe.id.endswith(("token", "audience")))
    return (*tls.PROBES, *certificates.PROBES, *tokens, owned, *access.METADATA, *content)


def select(only: Collection[str] = (), skip: Collection[str] = (), among: Sequence[Probe] = PROBES) -> list[Probe]:
    """Return the probes that `only` names, or all, less those that `skip` names. A name is an id or a group."""
    names = {name for probe in among for name in (probe.id, probe.group)}
    for name in (*only, *skip):
        if name not in names:
            hint = "".join(f'; did you mean "{each}"?' for each in difflib.get_close_matches(name, names, 1))
            raise InputError(
                f"there is no probe or group {name!r} for this kind of target{hint or '; --list shows them'}"
            )

    def named(probe: Probe, chosen: Collection[str]) -> bool:
        return probe.id in chosen or probe.group in chosen

    probes = [probe for probe in among if (not only or named(probe, only)) and not named(probe, skip)]
    if not probes:
        raise InputError("--only and --skip leave no probe to run")
    return probes


async def run(trial: Trial, probes: Sequence[Probe] = PROBES) -> Report:
    """Run the probes. None passes unless the endpoint also accepted an ordinary message."""
    started, clock = time.time(), asyncio.get_running_loop().time
    deadline, turns = clock() + trial.settings.seconds, asyncio.Semaphore(_AT_ONCE)

    async def take(probe: Probe) -> Finding:
        async with turns:
            began = clock()
            result, evidence = await _outcome(trial, probe, deadline)
        for token in trial.credentials.all_tokens():
            evidence = evidence.replace(token, "[token]")
        return Finding(probe, result, "".join(filter(str.isprintable, evidence)), clock() - began)

    try:
        findings = await asyncio.gather(*(take(probe) for probe in probes if not probe.last))
        findings += [await take(probe) for probe in probes if probe.last]
    finally:
        await trial.close()
    url = trial.endpoint.origin + trial.endpoint.path
    return Report(url, started, time.time() - started, trial.endpoint.connections, tuple(findings))


async def _outcome(trial: Trial, probe: Probe, deadline: float) -> tuple[Result, str]:
    try:
        async with asyncio.timeout_at(deadline):
            evidence = await probe.run(trial)
            await trial.ready()
    except NotPassed as ending:
        return ending.result, str(ending)
    except TimeoutError:
        return Result.INCONCLUSIVE, f"the run's {trial.settings.seconds:g} s were up (--timeout)"
    except Exception as error:
        # One odd answer must not cost the other probes their report. Only our own errors are safe to show.
        cause = error if isinstance(error, PartsealError) else type(error).__name__
        return Result.INCONCLUSIVE, f"the probe could not be carried out: {cause}"
    return Result.PASS, evidence
