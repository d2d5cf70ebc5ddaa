"""`partseal policy matrix` and `diff`: who may do what, and how that changes."""

import asyncio
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from partseal.cli.options import JsonOption
from partseal.cli.policy_output import PolicyArgument, report, running, say
from partseal.policy import releases
from partseal.policy.access import CARRY, READ, RECEIVE, SEND, Access, Row, describe
from partseal.policy.difference import Change, compare, compare_teams
from partseal.policy.document import shown
from partseal.policy.language import Policy, load_policy

_MOST_NAMES = 12


def matrix(file: PolicyArgument, as_json: JsonOption = False) -> None:
    """Show who can send, carry and read each kind of part."""
    policy = load_policy(file)
    rows = [_row(row) for row in asyncio.run(_matrix(policy))]
    if as_json:
        report(True, {"kinds": rows})
        return
    table = Table(box=box.SIMPLE_HEAD, leading=1, pad_edge=False)
    for heading in ("part", "send", "carry", "read", "also"):
        table.add_column(heading, overflow="fold")
    for row in rows:
        also = {"hold it sealed": row["sealed"], **{f"{ability} it": names for ability, names in row["other"].items()}}
        if row["derived"] != row[READ]:
            also["read what is made from it"] = row["derived"] or ["its reader and origin alone"]
        also |= {f"after release {name}": names for name, names in row["released"].items()}
        cells = [
            [" + ".join(row["declarations"]), row["part"]],
            *([_names(row[ability], policy)] for ability in (SEND, CARRY, READ)),
            [f"{ability}: {_names(names, policy)}" for ability, names in also.items() if names],
        ]
        table.add_row(*(Text("\n".join(shown(line, len(line)) for line in cell)) for cell in cells))
    Console().print(table)
    say(*map(releases.summary, policy.releases.values()))
    say("Any other part is denied." + (" Your own Rego may deny more than this shows." if policy.team_modules else ""))


def diff(
    old: Annotated[Path, typer.Argument(help="The policy in force.")],
    new: Annotated[Path, typer.Argument(help="The proposed policy.")],
    fail_on_widening: Annotated[bool, typer.Option("--fail-on-widening", help="Exit 1 if anything is gained.")] = False,
    as_json: JsonOption = False,
) -> None:
    """List the access that is gained and lost, with an example of each."""
    changes = asyncio.run(_changes(load_policy(old), load_policy(new)))
    gained, lost = ([each for each in changes if each.gained == side] for side in (True, False))
    if as_json:
        sides = {"gained": gained, "lost": lost}
        keys = ("what", "principals", "example")
        listed = {side: [{key: getattr(each, key) for key in keys} for each in found] for side, found in sides.items()}
        report(True, {"widens": bool(gained), **listed})
    else:
        for change in gained + lost:
            line = " ".join(filter(None, ("+" if change.gained else "-", _some(change.principals), change.what)))
            say(line, colour="red" if change.gained else "green")
            say(*([f"    example: {_example(change.example)}"] if change.example else []))
        say(f"{len(gained)} gained, {len(lost)} lost" if changes else "no access is gained or lost")
    raise typer.Exit(1 if fail_on_widening and gained else 0)


async def _matrix(policy: Policy) -> list[Row]:
    async with running(policy.without_team_rego()) as engine:
        return await Access(engine).matrix()


async def _changes(old: Policy, new: Policy) -> list[Change]:
    async with running(old.without_team_rego()) as old_engine, running(new.without_team_rego()) as new_engine:
        sides = Access(old_engine), Access(new_engine)
        changes = await compare(*sides)
        if old.team_modules or new.team_modules:
            async with running(old) as whole_old, running(new) as whole_new:
                changes += await compare_teams(whole_old, whole_new, *sides)
        return changes


def _row(row: Row) -> dict[str, Any]:
    who = dict(row.who)
    readers, receivers = {*who[READ]}, who.pop(RECEIVE)
    return {
        "part": describe(row.kinds),
        "declarations": row.label.declarations,
        "label": row.label.as_dict(),
        **{ability: who.pop(ability) for ability in (SEND, CARRY, READ)},
        "sealed": [name for name in receivers if name not in readers],
        "other": who,
        "derived": row.derived,
        "released": row.released,
    }


def _names(names: list[str], policy: Policy) -> str:
    listed = {*names}
    others = [name for name in policy.principals if name not in listed]
    if len(others) + 2 < len(names) or (names and not others):
        beyond = [name for name in names if name not in policy.principals]
        return (f"all but {_some(others)}" if others else "all") + (f"; {_some(beyond)}" if beyond else "")
    return _some(names) or "nobody"


def _some(names: list[str] | tuple[str, ...]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more:,} more" if more > 0 else "")


def _example(case: dict[str, Any]) -> str:
    spelt = {key: ", ".join(value) if isinstance(value, list) else value for key, value in case.items()}
    part = [f"{key} {spelt[key]}" for key in ("category", "detected", "tool", "size") if key in spelt]
    path = [f"{key.replace('purpose', 'for')} {spelt[key]}" for key in ("from", "via", "to", "purpose") if key in spelt]
    return " ".join([spelt["media"], *([f"({', '.join(part)})"] if part else []), *path])
