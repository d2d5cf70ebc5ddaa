"""The categories that a policy knows, and what to tell a sender who stated another. Rego does the refusing."""

from collections.abc import Iterable, Mapping, Sequence

from partseal.content.sniffing import falls_under
from partseal.model.label import Facts
from partseal.policy.grammar import Match
from partseal.policy.source import closest


def free(matches: Sequence[Match], listed: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """Return the categories that need no declaration of their own, each with the types that may state it.

    One that an `unless` names is free only if no declaration is about it. Otherwise a sender could claim the exception
    with a type that the declaration, and so its `senders`, does not cover.
    """
    declared = {category for match in matches for category in match.category}
    found: dict[str, set[str]] = {}
    for match in matches:
        for category in {*(match.unless.category if match.unless else ())} - declared:
            found.setdefault(category, set()).update(match.media)
    found |= {category: {"*/*"} for category in listed}
    return {category: tuple(sorted(found[category])) for category in sorted(found)}


def hint(matches: Iterable[Match], free_categories: Mapping[str, tuple[str, ...]], facts: Facts) -> str:
    """Suggest a spelling for the first category that the policy does not know, or name the types that it is for."""
    known = {category: {*media} for category, media in free_categories.items()}
    for match in matches:
        for category in match.category:
            known.setdefault(category, set()).update(match.media)
    for stated in facts.categories:
        if stated not in known:
            within = (each for each in sorted(known) if each in stated or (len(stated) > 2 and stated in each))
            if meant := closest(stated, known) or next(within, None):
                return f'did you mean the category "{meant}"?'
        elif not any(falls_under(each, known[stated]) for each in facts.types):
            return f'the category "{stated}" is declared only for {", ".join(sorted(known[stated]))}'
    return ""
