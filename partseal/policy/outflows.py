"""What a changed policy lets out that the old one did not, by a release, a destination or a forgotten memory.

`policy diff` and `policy apply` both ask this. What cannot be shown to be as strict counts as wider.
"""

from collections.abc import Iterator

from partseal.model.formula import implies
from partseal.policy.destinations import Outlet
from partseal.policy.language import Policy
from partseal.policy.origins import covers
from partseal.policy.releases import Release
from partseal.policy.strictness import lost

_CACHES = "caches:true"


def wider(tight: Policy, loose: Policy, gained: bool = True) -> Iterator[str]:
    """Yield a sentence for each. Without `gained`, `loose` is the older policy, and the sentences say so."""
    now, no_longer = ("now", "no longer") if gained else ("no longer", "now")
    for name, release in loose.releases.items():
        if name not in tight.releases:
            yield f"release {name} {now} lifts {', '.join(release.lifts)}"
        elif keys := _wider_keys(tight.releases[name], release):
            yield f"release {name} {'widens' if gained else 'narrows'} {', '.join(keys)}"
    for name in sorted(tight.principals.keys() & loose.principals.keys()):
        if "remembers:true" in tight.principals[name].attributes - loose.principals[name].attributes:
            yield f"{name} is {no_longer} said to remember, which makes its contexts one"
        if before := tight.outlets.get(name):
            after = loose.outlets.get(name, Outlet({}, ()))
            for tool, argument in _unchecked(before, after):
                yield f"{name}'s tool {tool} is {no_longer} judged by its destination {argument}"
            for tool, names in before.discloses.items():
                for lifted in sorted({*names} - {*after.discloses.get(tool, ())}):
                    yield f"{name}'s tool {tool} is {no_longer} said to disclose {lifted}"
            for pattern in _opened(before, after):
                yield (
                    f"{name} may {now} pass as much on to {pattern}"
                    if not gained
                    else f"{name} may now pass more on to {pattern}"
                )


def _wider_keys(before: Release, after: Release) -> list[str]:
    kept = {
        "from": {*after.lifts} <= {*before.lifts},
        "by": before.by is None or (after.by is not None and implies(after.by, before.by)),
        "schema": repr(after.schema) == repr(before.schema),  # as text, since Python takes 1 for true
        "transformer": after.transformer == before.transformer,
        "budget": after.budget <= before.budget,
        "becomes": not lost(before.becomes, [after.becomes]),
    }
    return [f"`{key}`" for key, holds in kept.items() if not holds]


def _unchecked(before: Outlet, after: Outlet) -> Iterator[tuple[str, str]]:
    for tool, arguments in before.tools.items():
        named = {each for pattern, its in after.tools.items() if covers([pattern], tool) for each in its}
        yield from ((tool, each) for each in arguments if not named & {each, each.removesuffix("?")})


def _opened(before: Outlet, after: Outlet) -> Iterator[str]:
    """A pattern that comes takes its addresses from the public or another pattern. One that goes leaves them there."""
    old, new = dict(before.destinations), dict(after.destinations)
    for pattern, who in {**old, **new}.items():
        sides = []
        for listed in (old, new):
            others = (each.attributes for key, each in listed.items() if key.kind == pattern.kind and "*" in each.name)
            sides.append([listed[pattern].attributes] if pattern in listed else [frozenset[str](), *others])
        if any(
            now - was - {_CACHES, "clearance:public"} or _CACHES in was - now for was in sides[0] for now in sides[1]
        ):
            yield who.name
