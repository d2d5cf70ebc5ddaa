"""What a changed policy weakens, found by comparing declarations and asking no engine.

It errs towards reporting: what cannot be shown to be as strict counts as weaker. Principals may come and go, and be
given attributes, unless the change is one that a cut-off file would make. No finding quotes a filter's word.
"""

from collections.abc import Iterable, Iterator
from itertools import product

from partseal.content.sniffing import falls_under
from partseal.model.formula import Formula, implies
from partseal.policy import strictness
from partseal.policy.grammar import NO_NEEDS, Conditions, Declaration, Match, Transformer
from partseal.policy.language import Policy
from partseal.policy.origins import covers
from partseal.policy.outflows import wider
from partseal.policy.strictness import formula_kept

_Kind = tuple[str, str | None, str | None]  # a media pattern, a category and a detector


def weakenings(old: Policy, new: Policy) -> list[str]:
    """Return a sentence for each way in which `new` may be weaker than `old`."""
    checks = (_declarations, _new_kinds, _categories, _transformers, _principals, _team_rules, _detectors, wider)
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
                lost = strictness.lost(before, [*covering.values()])
                lost = lost or _lost_in_following(new, name, before, covering)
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


def _lost_in_following(new: Policy, name: str, before: Declaration, covering: dict[str, Declaration]) -> list[str]:
    """What followed must still follow, from declarations that no release lifts sooner than it did this one."""
    lifts = [(), *(each.lifts for each in new.releases.values() if name not in each.lifts)]
    staying = ([each.following for key, each in covering.items() if key not in lifted] for lifted in lifts)
    found = (key for needs in staying for key in strictness.lost(before.following, [NO_NEEDS, *needs]))
    return [f"{key} for what is made from it" for key in found]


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


def _detectors(old: Policy, new: Policy) -> Iterator[str]:
    yield from (f"detector {name} has changed, and may protect less" for name in new.weaker_detectors(old))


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
        "requires": before.requires is None or formula_kept(before.requires, [after.requires]),
    }
    return [f"`{key.replace('_', '-')}`" for key, was in before if getattr(after, key) != was and not kept.get(key)]


def _principals(old: Policy, new: Policy) -> Iterator[str]:
    if _widened(old.urgent_senders, new.urgent_senders):
        yield "`urgent-senders` is wider"
    if new.reviewers and not (old.reviewers and implies(new.reviewers, old.reviewers)):
        yield "`reviewers` is wider"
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
