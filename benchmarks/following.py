"""What it costs that labels follow the data: `python -m benchmarks.following [--only ROW] [--json]`.

The baseline is the same node with its context reads and writes patched out, in `following_off`. The run stops unless
the baseline's state holds no context and the node's does. The calls, and the way to measure them, are those of
`benchmarks.gateway` and `benchmarks.outbound`. In the row `message` each call begins a context, which is the most that
a call writes. In `tool` and `chat` the calls share the agent's own session, and each tool result is a protected chart.
"""

import sqlite3
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import orjson

from benchmarks import gateway, gateway_site, outbound
from benchmarks import outbound_workload as work
from benchmarks.outbound import MODEL, TOOLS, Player
from benchmarks.outbound_site import CHAT, Gateway, Site, load
from benchmarks.rows import Ratio, Result, cpu, main
from partseal.keys.home import Folder

_OFF = "benchmarks.following_off"
_TARGET = 1.15


class Effort(NamedTuple):
    rounds: int = 9
    calls: int = 400
    connections: int = 32
    items: int = 10_000


async def message(folder: Path, effort: Effort) -> Result:
    """A small A2A call with protected parts, beside the same with labels that do not follow"""
    with gateway_site.Site(folder / "on") as on, gateway_site.Site(folder / "off") as off:
        ours, theirs = on.edge("following"), off.edge("not following", module=_OFF)
        match = await gateway.play([on, off], ours, theirs, gateway.Effort(*effort[:3]))
        _require_contexts(*(Folder.find(each.home, gateway_site.RECIPIENT) for each in (on, off)))
    return Result(match, [Ratio("CPU", match.ratio(cpu), at_most=_TARGET)])


async def tool(folder: Path, effort: Effort) -> Result:
    """A tool call that returns a chart, beside the same with labels that do not follow"""
    return await _with_and_without(folder, effort, TOOLS, partial(work.tool, "get_chart"))


async def chat(folder: Path, effort: Effort) -> Result:
    """A 4 KB chat call after a chart was read, beside the same with labels that do not follow"""
    return await _with_and_without(folder, effort, MODEL, work.chat)


async def reads(folder: Path, effort: Effort) -> Result:
    """That chat call in a context that has read 10,000 items, beside one that has read ten"""
    with Site(folder) as site:
        players = {}
        for name, items in (("agent", effort.items), ("other", 10)):
            await _read_charts(edge := site.edge(name), items)
            await _require_public_model(edge, 403)
            players[f"{items} items"] = Player(edge.to(MODEL), work.chat, effort.calls)
        match = await outbound.play(site, players, effort)
    return Result(match, [Ratio("CPU", match.ratio(cpu), at_most=1.05)])


ROWS = {row.__name__: row for row in (message, tool, chat, reads)}


async def _with_and_without(folder: Path, effort: Effort, path: str, new_call) -> Result:
    with Site(folder) as site:
        edges = {"following": site.edge(), "not following": site.edge("other", _OFF)}
        for edge, status in zip(edges.values(), (403, 200), strict=True):
            await _read_charts(edge, 10)
            await _require_public_model(edge, status)
        players = {name: Player(edge.to(path), new_call, effort.calls) for name, edge in edges.items()}
        match = await outbound.play(site, players, effort)
        _require_contexts(Folder.find(site.home, "agent"), Folder.find(site.home, "other"))
    return Result(match, [Ratio("CPU", match.ratio(cpu), at_most=_TARGET)])


async def _read_charts(edge: Gateway, items: int) -> None:
    await load(edge.to(TOOLS), partial(work.tool, "get_chart", 10), items // 10, 8)


async def _require_public_model(edge: Gateway, status: int) -> None:
    async with edge.session() as session:
        reply = await session.post(f"{edge.url}/to/public{CHAT}", data=orjson.dumps(work.chat().body))
        await reply.read()
    if reply.status != status:
        raise RuntimeError(f"after a chart was read, a call to the public model got {reply.status}, not {status}")


def _require_contexts(following: Folder, baseline: Folder) -> None:
    if not _has_contexts(following) or _has_contexts(baseline):
        raise RuntimeError("the node must keep contexts, and the baseline must not")


def _has_contexts(folder: Folder) -> bool:
    with closing(sqlite3.connect(folder.state_db)) as state:
        return bool(state.execute("SELECT count(*) FROM maps").fetchone()[0])


if __name__ == "__main__":
    main("following", __doc__, ROWS, Effort())
