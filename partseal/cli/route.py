"""`partseal route`: the cheapest compliant path for a part, and why each cheaper one was ruled out."""

import asyncio
import json
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from partseal.cli.options import JsonOption
from partseal.model.errors import InputError

if TYPE_CHECKING:
    from partseal.model.label import Facts
    from partseal.policy.language import Policy
    from partseal.routing.network import Network
    from partseal.routing.planner import Explanation, Reason, Trip

_MEANINGS = {
    "route.none": "no compliant path is left",
    "route.not-accepted": "does not take this type",
    "route.max-size": "takes nothing so large",
    "route.max-width": "takes nothing so wide",
    "route.max-height": "takes nothing so high",
    "route.max-seconds": "takes nothing so long",
    "route.max-characters": "takes nothing so long",
    "category.undeclared": "the policy does not declare that category for the part's type",
    "link.encrypted": "the link is not encrypted",
    "link.authenticated": "the link's ends are not authenticated",
    "link.intact": "the link does not keep seals and signatures intact",
    "link.no-store": "the link may store the part",
    "link.max-size": "the link carries nothing so large",
    "node.caches": "may store a part that is no-cache",
    "node.not-allowed": "fails the part's `nodes`",
    "node.not-certified": "lacks the certification that the part needs",
    "part.too-large": "the part is over its max-size",
    "part.undeclared": "no declaration matches the part",
    "principal.unknown": "the policy does not know a principal on the path",
    "purpose.not-allowed": "the purpose is missing or not listed",
    "reader.not-allowed": "the recipient is no reader of the part",
    "sender.not-allowed": "the sender fails the part's `senders`",
    "transform.not-permitted": "the policy permits no such job on the part",
}


class Language(StrEnum):
    MERMAID = "mermaid"
    DOT = "dot"


def route(
    file: Annotated[Path, typer.Argument(help="The policy.")],
    network: Annotated[Path, typer.Option(help="The network file: links, and what each agent takes.")],
    sender: Annotated[str, typer.Option("--from", help="The principal that sends the part.")],
    recipient: Annotated[str, typer.Option("--to", help="The principal that is to read it.")],
    media: Annotated[str, typer.Option(help="The part's media type.")],
    purpose: Annotated[str | None, typer.Option(help="The message's purpose_of_use.")] = None,
    category: Annotated[list[str] | None, typer.Option(help="The part's content_category.")] = None,
    size: Annotated[str, typer.Option(help="The part's size, such as 20MiB.")] = "0",
    measure: Annotated[
        list[str] | None, typer.Option(help="Such as width=4000; also height, seconds and characters.")
    ] = None,
    avoid: Annotated[list[str] | None, typer.Option(help="A node that is down.")] = None,
    draw: Annotated[
        Language | None, typer.Option(help="Print a drawing in this language.", case_sensitive=False)
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Find the cheapest path on which a part ends readable. Exit 1, with the reasons, when there is none."""
    from partseal.model.label import Facts
    from partseal.policy import grammar
    from partseal.policy.language import load_policy
    from partseal.routing.drawing import Drawing
    from partseal.routing.network import load_network
    from partseal.routing.planner import Trip

    policy = load_policy(file)
    links = load_network(network, policy)
    start, end = _name(policy, "--from", sender), _name(policy, "--to", recipient)
    down = {_name(policy, "--avoid", name, must_be_known=True) for name in avoid or ()}
    purpose = _read("--purpose", grammar.word, purpose) if purpose else None
    stated = _read("--media", grammar.media, media)
    if "*" in stated:
        raise InputError("--media: a part has one type, such as image/png, and not a pattern")
    facts = Facts(
        stated, categories=tuple(sorted({_read("--category", grammar.word, each) for each in category or ()}))
    )
    trip = Trip(policy.principal(start), start, end, purpose, avoid=down)
    measures = dict(map(_measure, measure or ()))
    found = asyncio.run(_explain(policy, links, facts, _read("--size", grammar.size, size), measures, trip))

    picture = getattr(Drawing(links, found), draw.value)() if draw else None
    if as_json:
        typer.echo(json.dumps(_report(found) | ({"drawing": picture} if picture else {})))
    else:
        typer.echo(picture or "\n".join(_lines(found)))
    raise typer.Exit(int(found.plan is None))


async def _explain(
    policy: "Policy", network: "Network", facts: "Facts", size: int, measures: dict[str, float], trip: "Trip"
) -> "Explanation":
    from partseal.policy.engine import start_engine
    from partseal.routing.planner import PartToPlan, explain

    engine = await start_engine(policy)
    try:
        part = PartToPlan(
            await engine.label(policy.with_origin(facts, trip.sender)), (facts.stated,), size, measures=measures
        )
        return await explain(engine, network, part, trip)
    finally:
        await engine.close()


def _read(option: str, read: Any, text: str) -> Any:
    try:
        return read(text)
    except ValueError as error:
        raise InputError(f"{option}: {error}") from None


def _name(policy: "Policy", option: str, text: str, *, must_be_known: bool = False) -> str:
    from partseal.policy.document import shown
    from partseal.policy.grammar import word
    from partseal.policy.source import closest

    name: str = _read(option, word, text)
    if not policy.principal(name).known:
        hint = f'; did you mean "{shown(near)}"?' if (near := closest(name, policy.principals)) else ""
        complaint = f'{option}: "{shown(text)}" is not a principal of the policy{hint}'
        if must_be_known:
            raise InputError(complaint)
        # A stranger is a question that the policy answers, with principal.unknown.
        typer.echo(complaint, err=True)
    return name


def _measure(text: str) -> tuple[str, float]:
    name, _, amount = (each.strip().lower() for each in text.partition("="))
    digits = amount.replace(".", "", 1)
    if name not in ("width", "height", "seconds", "characters") or not (digits.isascii() and digits.isdigit()):
        raise InputError("--measure: expected width, height, seconds or characters, then = and a number")
    return name, float(amount)


def _report(found: "Explanation") -> dict[str, Any]:
    def reasons(each: "tuple[Reason, ...]") -> list[dict[str, Any]]:
        return [reason._asdict() for reason in each]

    report: dict[str, Any] = {"path": None, "cost": None, "reasons": reasons(found.reasons)}
    if plan := found.plan:
        report = {"path": plan.path, "cost": plan.cost, "guarantees": sorted(plan.guarantees)}
        if plan.transformer:
            job = {"by": plan.transformer, "op": plan.operation, "produces": plan.produces[0]}
            report["transform"] = job | dict(plan.parameters)
    ruled_out = [{"path": each.path, "cost": each.cost, "reasons": reasons(each.reasons)} for each in found.ruled_out]
    return report | {"ruled_out": ruled_out, "more_ruled_out": found.more}


def _lines(found: "Explanation") -> list[str]:
    from partseal.policy.document import shown
    from partseal.routing.network import GUARANTEES

    def walk(path: tuple[str, ...], cost: float) -> str:
        return f"{' -> '.join(shown(name, 100) for name in path)}  (cost {cost})"

    def why(reason: "Reason") -> str:
        place = f" at {' - '.join(shown(name, 100) for name in reason.at)}" if reason.at else ""
        return reason.rule + place + (f": {_MEANINGS[reason.rule]}" if reason.rule in _MEANINGS else "")

    if plan := found.plan:
        lines = [walk(plan.path, plan.cost)]
        if plan.transformer:
            bounds = "".join(f", {name} {value}" for name, value in plan.parameters if name != "format")
            lines.append(f"  {shown(plan.transformer)} does {shown(plan.operation)}, to {plan.produces[0]}{bounds}")
        if plan.guarantees != GUARANTEES:
            lines.append(f"  from end to end, its links guarantee: {', '.join(sorted(plan.guarantees)) or 'nothing'}")
    else:
        lines = ["No route.", *(f"  {why(reason)}" for reason in found.reasons)]
    if found.ruled_out:
        lines += ["", "Ruled out:"]
    for each in found.ruled_out:
        lines += [f"  {walk(each.path, each.cost)}", *(f"    {why(reason)}" for reason in each.reasons)]
    return lines + ["  ... and more"] * found.more
