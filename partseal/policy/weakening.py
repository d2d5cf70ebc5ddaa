"""What a changed policy weakens, found by comparing declarations and asking no engine.

It errs towards reporting: what cannot be shown to be as strict counts as weaker. Principals may come and go, and be
given attributes, unless the change is one that a cut-off file would make. No finding quotes a filter's word.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from typing import Any

from partseal.content.sniffing import falls_under
from partseal.model.formula import Formula, all_of, fold, implies
from partseal.model.principal import LEVELS
from partseal.policy.grammar import Conditions, Declaration, Match, Transformer
from partseal.policy.language import Policy
from partseal.policy.origins import covers

_Kind = tuple[str, str | None, str | None]  # a media pattern, a category and a detector


def weakenings(old: Policy, new: Policy) -> list[str]:
    """Return a sentence for each way in which `new` may be weaker than `old`."""
    checks = (_declarations, _new_kinds, _categories, _transformers, _principals, _team_rules)
    return list(dict.fromkeys(found for check in checks for found in check(old, new)))


def relabelled(tight: Policy, loose: Policy, gained: bool = True) -> Iterator[tuple[str, str]]:
    """Yield each principal whose changed attributes take its parts out of a declaration, with words for that."""
    for name in sorted(tight.principals.keys() & loose.principals.keys()):
        held = tight.principals[name].attributes, loose.principals[name].attributes
        for declaration, each in loose.declarations.items() if held[0] != held[1] else ():
            asked, excepted = each.match.from_, each.match.unless and each.match.unless.from_
            if (asked and asked.satisfied_by(held[0]) > asked.satisfied_by(held[1])) or (
                excepted and excepted.satisfied_by(held[0]) < excepted.satisfied_by(held[1])
            ):
                yield name, f"{'no longer' if gained else 'now'} has its parts labelled {declaration}"


def _declarations(old: Policy, new: Policy) -> Iterator[str]:
    """Each kind of part that a declaration matched must still get all that it asked, from whichever declarations."""
    for name, before in old.declarations.items():
        if (after := new.declarations.get(name)) == before:
            continue
        change = "is gone" if after is None else "has changed" if after.match == before.match else "matches other parts"
        for kind in _kinds(before.match):
            if covering := _covering(new, before.match, kind):
                lost = _lost(before, [*covering.values()])
                lost += [
                    f"protection from transformer {each}"
                    for each, transformer in new.transformers.items()
                    if name not in transformer.takes and covering.keys() <= {*transformer.takes}
                ]
                yield from (f"declaration {name} {change}, and weakens {each}" for each in lost)
            elif any(_overlap(kind[0], media) for each in new.declarations.values() for media in each.match.media):
                yield f"declaration {name} {change}, and no longer covers {_described(kind)}"
            elif after is None and name == next(reversed(old.declarations)):
                # Its parts would be denied, which is stricter, but mending the file would then be a weakening.
                yield f"declaration {name} is gone from the end of the file, which may be cut off"


def _new_kinds(old: Policy, new: Policy) -> Iterator[str]:
    """A part that no declaration matched was denied, and a new declaration may be only half written."""
    for name, after in new.declarations.items():
        if name not in old.declarations or old.declarations[name].match != after.match:
            for kind in _kinds(after.match):
                if not (_covering(old, after.match, kind) or _covered_in_two(old, after.match, kind)):
                    yield f"declaration {name} lets through {_described(kind)}, which may have been undeclared"


def _covered_in_two(policy: Policy, match: Match, kind: _Kind) -> bool:
    """Whether one declaration has this kind of part with an exception, and others have what it excepts."""
    for unless in {each.match.unless for each in policy.declarations.values()}:
        if unless and _covering(policy, match.model_copy(update={"unless": unless}), kind):
            excepted = ((kind[0] if falls_under(kind[0], each[:1]) else each[0], *each[1:]) for each in _kinds(unless))
            if all(_covering(policy, match, each) for each in excepted):
                return True
    return False


def _categories(old: Policy, new: Policy) -> Iterator[str]:
    """Where a policy uses categories, a part that states an unknown one is denied."""
    if old.categories and not new.categories:
        yield "the policy no longer uses categories, so a part may state any"
    for category, media in new.free_categories.items() if old.categories else ():
        if not all(falls_under(each, old.free_categories.get(category, ())) for each in media):
            yield f"category {category} now needs no declaration"


def _kinds(match: Conditions) -> Iterable[_Kind]:
    return product(match.media, match.category or [None], match.detects or [None])


def _described(kind: _Kind) -> str:
    media, category, detector = kind
    return media + (f" of category {category}" if category else "") + (f" with {detector}" if detector else "")


def _covering(policy: Policy, match: Match, kind: _Kind) -> dict[str, Declaration]:
    """Return the declarations that are sure to match every part of this kind that `match` does."""
    media, category, detector = kind
    return {
        name: each
        for name, each in policy.declarations.items()
        if (not each.match.category or category in each.match.category)
        and (not each.match.detects or detector in each.match.detects)
        and falls_under(media, each.match.media)
        and (not each.match.from_ or (match.from_ is not None and implies(match.from_, each.match.from_)))
        and (not each.match.tool or (bool(match.tool) and all(covers(each.match.tool, one) for one in match.tool)))
        and each.match.unless in (None, match.unless)
    }


def _overlap(one: str, other: str) -> bool:
    # A pattern such as image/* also has types such as image/svg+xml, which fall under their base types.
    pairs = ((one, other), (other, one))
    return any(
        falls_under(media.replace("/*", f"/x{end}"), [pattern]) for media, pattern in pairs for end in ("+json", "+xml")
    )


def _lost(before: Declaration, covering: Sequence[Declaration]) -> list[str]:
    """Name what `before` asked and the join of `covering` does not."""
    hipaa = any("hipaa" in each.compliance for each in covering)
    lost = []
    for key, asked in before:
        stated = [value for each in covering if (value := getattr(each, key)) is not None]
        if key == "emergency":
            # The glass may be broken only if every matching declaration allows it.
            kept = len(stated) < len(covering) or (asked is not None and implies(all_of(stated), asked))
        elif key in ("match", "derived") or asked is None or (hipaa and key in ("confidentiality", "cache", "audit")):
            kept = True
        else:
            kept = _KEEPS[key](asked, stated) if key in _KEEPS else asked in stated
        if not kept:
            quoted = isinstance(asked, Formula | str | int)
            lost.append(f"`{key.replace('_', '-')}{f': {asked}' if quoted else ''}`")
    return lost


def _formula_kept(asked: object, stated: list[Any]) -> bool:
    formulas = [each for each in stated if isinstance(each, Formula)]
    return asked in stated or (isinstance(asked, Formula) and bool(formulas) and implies(all_of(formulas), asked))


def _filter_kept(asked: Any, stated: list[Any]) -> bool:
    def sought(rule: Any) -> set[tuple[str, str]]:
        lists = {"word": map(fold, rule.words), "pattern": rule.patterns, "detector": rule.detectors}
        return {(kind, each) for kind, listed in lists.items() for each in listed}

    return sought(asked) <= {each for rule in stated if rule.action in (asked.action, "block") for each in sought(rule)}


_KEEPS: dict[str, Callable[[Any, list[Any]], bool]] = {
    **dict.fromkeys(("readers", "nodes", "senders"), _formula_kept),
    "confidentiality": lambda asked, stated: max(map(LEVELS.index, stated)) >= LEVELS.index(asked),
    "compliance": lambda asked, stated: {*asked} <= set().union(*stated),
    "cache": lambda _, stated: bool(stated),
    "purposes": lambda asked, stated: bool(stated) and {*stated[0]}.intersection(*stated) <= {*asked},
    "max_size": lambda asked, stated: any(each <= asked for each in stated),
    "filter": _filter_kept,
    "regions": lambda asked, stated: all(
        _formula_kept(readers, [each.get(kind) for each in stated]) for kind, readers in asked.items()
    ),
}


def _transformers(old: Policy, new: Policy) -> Iterator[str]:
    for name in sorted(old.transformers.keys() - new.transformers.keys()):
        if name in new.principals:
            yield f"{name} is no longer a transformer, so it may become a reader"
    for name, after in new.transformers.items():
        if name not in old.transformers:
            yield f"transformer {name} is new"
        elif looser := _looser_keys(old.transformers[name], after):
            yield f"transformer {name} weakens {', '.join(looser)}"


def _looser_keys(before: Transformer, after: Transformer) -> list[str]:
    kept = {
        "may": {*after.may} <= {*before.may},
        "takes": {*after.takes} <= {*before.takes},
        "produces": bool(after.produces) and {*after.produces} <= {*before.produces},
        "retain": after.retain_none,
        "max_output": after.max_output <= before.max_output,
        "requires": before.requires is None or _formula_kept(before.requires, [after.requires]),
    }
    return [f"`{key.replace('_', '-')}`" for key, was in before if getattr(after, key) != was and not kept.get(key)]


def _principals(old: Policy, new: Policy) -> Iterator[str]:
    if _widened(old.urgent_senders, new.urgent_senders):
        yield "`urgent-senders` is wider"
    yield from (f"{name} {what}" for name, what in relabelled(old, new))
    for name, before in old.principals.items():
        if (after := new.principals.get(name, before)) == before:
            continue
        lost, gained = before.attributes - after.attributes, after.attributes - before.attributes
        if "caches:true" in lost:
            yield f"{name} is no longer said to cache, so it may get no-cache parts"
        if _widened(before.speaks_for, after.speaks_for):
            yield f"{name} speaks for more principals"
        for short, whole in product(sorted(gained), sorted(lost)):
            if whole.startswith(short):
                yield f"{name} has {short} for {whole}, which may be cut off"


def _widened(before: Formula | None, after: Formula | None) -> bool:
    return before is not None and after is not None and not implies(after, before)


def _team_rules(old: Policy, new: Policy) -> Iterator[str]:
    """A module is as strict if it has only gained denials, and rules under names that it did not have."""
    now = {module.team: {*module.rules} for module in new.team_modules.values()}
    for path, module in old.team_modules.items():
        names, after = {name for name, _ in module.rules} - {"deny"}, now.get(module.team, set())
        if {*module.rules} - after or any(name in names for name, _ in after - {*module.rules}):
            yield f"a rule of {path} is gone or has changed, so it may no longer deny what it did"
