"""Loosen one declaration just far enough for parts that it would have denied."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from partseal.model.formula import Formula, any_of
from partseal.model.label import ASIDE, Facts, Label, PartPath
from partseal.model.principal import Principal
from partseal.policy import grammar
from partseal.policy.compiler import follows
from partseal.policy.engine import Engine

FOLLOWING = tuple(grammar.Needs.model_fields)


class Seen(NamedTuple):
    path: PartPath
    reads: bool  # false for a recipient that need be no reader: a relay, a transformer, or the origin of a taint
    size: int


async def loosened(
    engine: Engine,
    keys: Mapping[str, Any],
    seen: Sequence[Seen],
    naming: Callable[[Iterable[Principal]], Formula | None],
) -> dict[str, Any]:
    """Return a declaration's keys, or a `derived`'s, changed where they deny something that was seen.

    No principal gains an attribute, since that would open other declarations too, and would claim a certification.
    `naming` gives the formula for just these principals, or None if the public is among them.
    """
    keys, readers = dict(keys), (await _label(engine, keys)).seal_to

    async def drop_if_it_denies(key: str) -> Any:
        label = await _label(engine, {key: keys[key]} if key in keys else {})
        for path, reads, _ in seen if key in keys else ():
            if {*(await engine.decide(label, path)).rules} - (set() if reads else {"reader.not-allowed"}):
                return keys.pop(key)
        return None

    def widen(key: str, formula: Formula | None, who: Iterable[Principal]) -> None:
        if formula and (lacking := [each for each in who if not formula.satisfied_by(each.attributes)]):
            more = naming(lacking)
            keys.pop(key, None) if more is None else keys.update({key: any_of([formula, more]).text})

    # What a key implies is spelt out, so that only the part of it that denies is lost.
    if compliance := await drop_if_it_denies("compliance"):
        keys |= {"confidentiality": "high", "audit": "every-access"}
    if (level := await drop_if_it_denies("confidentiality")) == "high":
        keys.setdefault("cache", "no-cache")
    await drop_if_it_denies("cache")
    if readers and str(keys.get("readers")).strip().lower() != "recipient":
        keys |= {"readers": readers.text} if compliance or level else {}
        widen("readers", readers, [path.recipient for path, reads, _ in seen if reads])
    if "senders" in keys:
        widen("senders", grammar.formula(keys["senders"]), [each.path.sender for each in seen])
    if "nodes" in keys:
        widen("nodes", grammar.formula(keys["nodes"]), [node for each in seen for node in each.path.nodes])
    if "purposes" in keys:
        stated, listed = {each.path.purpose for each in seen}, {*map(grammar.word, keys["purposes"])}
        if None in stated:
            del keys["purposes"]
        elif not stated <= listed:
            keys["purposes"] = sorted(listed.union(filter(None, stated)))
    if "max-size" in keys and (largest := max((each.size for each in seen), default=0)) > grammar.size(
        keys["max-size"]
    ):
        keys["max-size"] = largest
    return keys


async def _label(engine: Engine, keys: Mapping[str, Any]) -> Label:
    needs = grammar.Needs.model_validate({key: value for key, value in keys.items() if key in FOLLOWING})
    return await engine.label(Facts(ASIDE, claims=(follows(needs),)))
