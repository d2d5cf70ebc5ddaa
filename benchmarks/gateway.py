"""What a call costs, each row beside its baseline: `python -m benchmarks.gateway [--only ROW] [--json]`.

The request is an A2A 1.0 SendMessage of about 1 KB over JSON-RPC and TLS 1.3, with a client certificate, a new message
id, a purpose and a patient id. Its three parts are a note, a record of vital signs and a small PNG. The reply is what
an a2a-sdk agent gives: a finished task with new ids, the whole request again in its history, and one artifact of text.
So every call has seven parts to judge. In the row `middleware` the artifact repeats the three parts, which makes nine,
and in the row `image` the PNG has 10 MB, in the request and again in the reply.

Every contender is a real process on loopback, under the tests' policy for a hospital and with default settings. The
run stops unless a node refuses an undeclared type and a repeated message, filters a number out, gives the right answer
to every call, and has every decision in its audit log. The logs go under TMPDIR, or /var/tmp: keep that on a disk.

Contenders take turns for several rounds. A figure is the median of the rounds, and a ratio the median of the rounds'
ratios. CPU is the user and system time of a contender's processes, with all their threads. The load and the agent share
the machine with them, so throughput and latency mean little on a busy one. The gateway and Envoy have one worker each,
except in the row `cores`, while OPA may always use every core. Small calls count as stalled if their p99 is over half
the time of the large one.
"""

from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.gateway_load import Contender, cpu_seconds, load
from benchmarks.gateway_site import CALLER, RECIPIENT, Site, require_checks
from benchmarks.gateway_workload import USUAL_DECLARATIONS, USUAL_PRINCIPALS, large, write_grown_policy
from benchmarks.rows import Match, Ratio, Result, cpu, main, take_turns


class Effort(NamedTuple):
    rounds: int = 5
    calls: int = 2000  # of one contender in one round
    connections: int = 32
    principals: int = 1000
    declarations: int = 200


async def proxy(folder: Path, effort: Effort) -> Result:
    """A small call through the gateway, beside a proxy on the same stack and TLS that checks nothing"""
    with Site(folder) as site:
        match = await play([site], site.edge(), site.bare_proxy(), effort)
    return Result(match, [Ratio("CPU", match.ratio(cpu), at_most=2)])


async def records(folder: Path, effort: Effort) -> Result:
    """A node with nothing judged: that proxy with only parsing, replay and task records, and the audit log"""
    with Site(folder) as site:
        ours, theirs = site.recording_proxy(), site.bare_proxy()
        site.wait()
        await _take_turns(ours, theirs, effort._replace(rounds=1))
        match = await _take_turns(ours, theirs, effort)
        site.require_recorded((effort.rounds + 1) * effort.calls, RECIPIENT)
    return Result(match, [Ratio("CPU", match.ratio(cpu))])


async def envoy(folder: Path, effort: Effort, workers: int = 1) -> Result:
    """The same, beside Envoy asking OPA about the request and the reply"""
    with Site(folder) as site:
        ours, theirs = site.edge(workers=workers), site.envoy_with_opa(workers)
        site.wait()
        await require_checks(theirs, replay=False)
        match = await play([site], ours, theirs, effort)
    throughput = Ratio("throughput", match.ratio(lambda each: each.calls_per_second), at_least=1.8)
    return Result(match, [throughput, Ratio("CPU", match.ratio(cpu), at_most=0.33)])


async def cores(folder: Path, effort: Effort) -> Result:
    """The same, with two workers for the gateway and two for Envoy"""
    return await envoy(folder, effort, workers=2)


async def sealed(folder: Path, effort: Effort) -> Result:
    """The same call sealed and signed between two nodes, beside the bare proxy"""
    with Site(folder) as site:
        effort = effort._replace(calls=effort.calls // 2)
        match = await play([site], site.sealed_pair(), site.bare_proxy(), effort, (CALLER, "radiologist"))
    ratios = [
        Ratio(f"CPU of the {node} node", match.ratio(lambda each, node=node: each.cpu_us[node], cpu), at_most=4)
        for node in ("first", "last")
    ]
    return Result(match, ratios)


async def middleware(folder: Path, effort: Effort) -> Result:
    """The middleware in an a2a-sdk echo agent, beside that agent alone on the same server and TLS"""
    with Site(folder) as site:
        # Many short rounds, since the difference is small beside the noise.
        effort = effort._replace(rounds=2 * effort.rounds + 1, calls=effort.calls // 9)
        match = await play([site], site.echo_agent(middleware=True), site.echo_agent(middleware=False), effort)
    return Result(match, [Ratio("CPU", match.ratio(cpu), at_most=1.12)])


async def image(folder: Path, effort: Effort) -> Result:
    """A 10 MB image in JSON, one at a time, beside the bare proxy"""
    with Site(folder) as site:
        ours, theirs, parts = site.edge(), site.bare_proxy(), large()
        effort = effort._replace(calls=max(1, effort.calls // 600), connections=1)
        match = await play([site], ours, theirs, effort, parts=parts)
        crowded = await _take_turns(ours, theirs, effort, parts=parts, beside=True)
    # A small call that is stalled waits about as long as the large one takes.
    stall = median(each.beside_p99_ms / each.median_ms for each, _ in crowded.rounds)
    ratios = [
        Ratio("time", match.ratio(lambda each: each.median_ms), at_most=3),
        Ratio("p99 of small calls beside it, to its own time", stall, at_most=0.5),
        Ratio("p99 of small calls beside it, to the proxy's", crowded.ratio(lambda each: each.beside_p99_ms)),
    ]
    beside = {"small_calls_p99_ms": median(each.beside_p99_ms for each, _ in crowded.rounds)}
    return Result(match, ratios, beside)


async def policy(folder: Path, effort: Effort) -> Result:
    """1,000 principals and 200 declarations, with a caller of its own on each connection, beside the hospital policy"""
    callers = write_grown_policy(folder / "callers.json", clinics=effort.connections)
    with Site(folder / "large", folder / "callers.json") as grown, Site(folder / "hospital") as hospital:
        # The rest are in the policy but get no keys: a thousand folders would take most of the run to make.
        clinics, studies = effort.principals - USUAL_PRINCIPALS, effort.declarations - USUAL_DECLARATIONS
        write_grown_policy(grown.home / "policy.yaml", clinics=clinics, studies=studies)
        ours, theirs = grown.edge("large policy", callers), hospital.edge("hospital policy")
        grown.wait()
        start_up = cpu_seconds(ours)["gateway"]
        first = await load(ours._replace(callers=ours.callers[:1]), 1, 1)
        cold = await load(ours._replace(callers=ours.callers[1:]), effort.connections - 1, effort.connections - 1)
        match = await play([grown, hospital], ours, theirs, effort)
    also = {
        "start_up_cpu_s": start_up,
        "first_call_ms": first.median_ms,
        "new_caller_first_call_cpu_ms": cold.joint_cpu_us / 1e3,
    }
    return Result(match, [Ratio("CPU once warm", match.ratio(cpu), at_most=1.2)], also)


ROWS = {row.__name__: row for row in (proxy, records, envoy, cores, sealed, middleware, image, policy)}


async def play(
    sites: list[Site], ours: Contender, theirs: Contender, effort: Effort, nodes: tuple = (RECIPIENT,), **work
) -> Match:
    """Measure a contender of the first site, once it is warm and has shown that its checks are on."""
    for site in sites:
        site.wait()
    await require_checks(ours)
    await _take_turns(ours, theirs, effort._replace(rounds=1), **work)
    match = await _take_turns(ours, theirs, effort, **work)
    sites[0].require_recorded((effort.rounds + 1) * effort.calls, *nodes)
    return match


async def _take_turns(ours: Contender, theirs: Contender, effort: Effort, **work) -> Match:
    players = {each.name: partial(load, each, effort.calls, effort.connections, **work) for each in (ours, theirs)}
    return await take_turns(players, effort.rounds)


if __name__ == "__main__":
    main("gateway", __doc__, ROWS, Effort())
