"""What a call to a model or a tool costs: `python -m benchmarks.outbound [--only ROW] [--json]`.

An edge, and LiteLLM's proxy or IBM's ContextForge, each stand as one process in front of the same mock, over plain HTTP
on loopback. Each checks a bearer token, and redacts SSNs both ways with its own filter. Every request and every reply
holds one: the mock refuses a request that still has it, and the run stops unless each reply is whole without it. The
edge also labels, decides and keeps its durable audit log. The others' settings are in `outbound_site`.

No two prompts are alike. The edge reads a fast stream 16 times a second and judges what came together as one, so its
cost depends on the model's speed. Tokens come 10 ms apart in the row `stream`, 50 ms apart in `trickle`, where most are
judged alone, and as fast as the mock can write in `burst`.

CPU is the user and system time of a gateway's process. After a round to warm up they take turns, and a ratio is the
median of the rounds' ratios. The slower one makes fewer calls in a round.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import outbound_workload as work
from benchmarks.outbound_site import CHAT, Gateway, Site, load
from benchmarks.rows import Match, Ratio, Result, cpu, main, take_turns

MODEL, TOOLS = f"/to/model{CHAT}", "/to/ehr"
_A_FIFTH = 0.2


class Effort(NamedTuple):
    rounds: int = 5
    calls: int = 400  # of the edge in one round
    connections: int = 8
    seconds_a_token: float = 0.01
    turns: int = 200


class Player(NamedTuple):
    gateway: Gateway
    new_call: Callable[[], work.Call]
    calls: int


async def chat(folder: Path, effort: Effort) -> Result:
    """A 4 KB chat call, beside LiteLLM's proxy"""
    with Site(folder) as site:
        ours = Player(site.edge().to(MODEL), work.chat, effort.calls)
        theirs = Player(site.litellm(), work.chat, effort.calls // 4)
        match = await play(site, {"edge": ours, "LiteLLM": theirs}, effort)
    return Result(match, [Ratio("CPU", match.ratio(cpu), at_most=_A_FIFTH)])


async def stream(folder: Path, effort: Effort) -> Result:
    """A stream of 500 tokens, at 100 a second, beside LiteLLM's proxy"""
    with Site(folder, effort.seconds_a_token) as site:
        effort = effort._replace(rounds=min(effort.rounds, 3), connections=effort.connections // 2)
        calls = effort.connections * (1 if effort.seconds_a_token else 2)
        ours = Player(site.edge().to(MODEL), work.stream, calls * (1 if effort.seconds_a_token else 4))
        match = await play(site, {"edge": ours, "LiteLLM": Player(site.litellm(), work.stream, calls)}, effort)
    return Result(match, [Ratio("CPU", match.ratio(cpu), at_most=_A_FIFTH)])


async def trickle(folder: Path, effort: Effort) -> Result:
    """The same, at 20 tokens a second"""
    return await stream(folder, effort._replace(rounds=1, seconds_a_token=5 * effort.seconds_a_token))


async def burst(folder: Path, effort: Effort) -> Result:
    """The same, with tokens that come all at once"""
    return await stream(folder, effort._replace(seconds_a_token=0))


async def tool(folder: Path, effort: Effort) -> Result:
    """An MCP tool call, beside ContextForge"""
    with Site(folder) as site:
        ours = Player(site.edge().to(TOOLS), work.tool, effort.calls)
        theirs = Player(await site.contextforge(), partial(work.tool, "ehr-lookup"), effort.calls // 10)
        match = await play(site, {"edge": ours, "ContextForge": theirs}, effort)
    return Result(match, [Ratio("CPU", match.ratio(cpu), at_most=_A_FIFTH)])


async def history(folder: Path, effort: Effort) -> Result:
    """A 4 KB turn after 200 turns of 1 KB that the edge has seen, beside the same after two"""
    with Site(folder) as site:
        edge, players = site.edge().to(MODEL), {}
        for turns in (effort.turns, 2):
            players[f"after {turns} turns"] = Player(edge, await _continuing(edge, turns), effort.calls // 2)
        match = await play(site, players, effort)
        unseen = await load(edge, lambda: work.chat(_turns(effort.turns)), effort.connections, effort.connections)
    return Result(match, [Ratio("CPU", match.ratio(cpu))], {"cpu_us_if_the_long_history_is_new": cpu(unseen)})


ROWS = {row.__name__: row for row in (chat, stream, trickle, burst, tool, history)}


async def play(site: Site, players: dict[str, Player], effort: Effort) -> Match:
    loads = {name: partial(load, *player, effort.connections) for name, player in players.items()}
    await take_turns(loads, 1)
    match = await take_turns(loads, effort.rounds)
    site.require_recorded((effort.rounds + 1) * next(iter(players.values())).calls)
    return match


def _turns(count: int) -> list[dict]:
    return [
        {"role": ("assistant", "user")[(count - number) % 2], "content": work.prose(1024)} for number in range(count)
    ]


async def _continuing(edge: Gateway, turns: int) -> Callable[[], work.Call]:
    """Send a conversation once, and return what makes its next turn."""
    earlier = _turns(turns)
    await load(edge, lambda: work.chat()._replace(body={"model": work.MODEL, "messages": earlier}), 1, 1)
    return partial(work.chat, earlier)


if __name__ == "__main__":
    main("outbound", __doc__, ROWS, Effort())
