"""Attributes that look like others. Stored policies may hold them, so they are read as typed, with a warning."""

import unicodedata
from collections.abc import Iterator

from partseal.model.formula import fold
from partseal.policy.document import shown
from partseal.policy.language import Policy
from partseal.policy.source import Keys, Problem


def lookalikes(policy: Policy) -> list[Problem]:
    """One that a formula and a principal both spell so is meant, as in "Acme Inc.", unless its twin is used too."""
    held = [*_held(policy)]
    asked = [(keys, attribute) for keys, formula in policy.formulas() for attribute in formula.leaves()]
    in_formulas, on_principals = ({attribute for _, attribute in each} for each in (asked, held))
    found = set()
    for keys, attribute in (*held, *asked):
        kind, _, value = fold(unicodedata.normalize("NFKC", attribute)).partition(":")
        plain = f"{kind.rstrip('.')}:{value.rstrip('.。') or value}"
        is_meant = attribute in in_formulas and attribute in on_principals
        has_twin = plain in in_formulas or plain in on_principals
        if plain != attribute and (has_twin or not (is_meant or attribute.startswith("id:"))):
            cause = f'"{shown(attribute)}" has a full stop at its end, or a letter that only looks plain'
            found.add(policy.source.problem(keys, f'{cause}, so it is not "{shown(plain)}"', plain))
    return sorted(found, key=lambda problem: problem[:4])


def _held(policy: Policy) -> Iterator[tuple[Keys, str]]:
    for name, who in policy.principals.items():
        yield from ((("principals", name, each.partition(":")[0]), each) for each in who.attributes)
    for service, outlet in policy.outlets.items():
        for _, who in outlet.destinations:
            yield from ((("passes-on", service, "destinations", who.name), each) for each in who.attributes)
