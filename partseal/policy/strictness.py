"""Whether some declarations ask all that another did, key by key."""

from collections.abc import Callable, Sequence
from typing import Any

from partseal.model.formula import Formula, all_of, fold, implies
from partseal.model.principal import LEVELS
from partseal.policy.grammar import Needs


def lost(before: Needs, covering: Sequence[Needs]) -> list[str]:
    """Name what `before` asked and the join of `covering` does not."""
    hipaa = any("hipaa" in each.compliance for each in covering)
    found = []
    for key, asked in before:
        stated = [value for each in covering if (value := getattr(each, key)) is not None]
        if key == "emergency":
            # The glass may be broken only if every matching declaration allows it.
            kept = len(stated) < len(covering) or (asked is not None and implies(all_of(stated), asked))
        elif key == "allow_unread":
            allowed = {reason for each in covering for reason in getattr(each, key)}
            if before.searches and (more := allowed - {*asked}):  # type: ignore[attr-defined]
                found.append(f"the search of files, by `allow-unread: {', '.join(sorted(more))}`")
            continue
        elif key in ("match", "derived") or asked is None or (hipaa and key in ("confidentiality", "cache", "audit")):
            kept = True
        else:
            kept = _KEEPS[key](asked, stated) if key in _KEEPS else asked in stated
        if not kept:
            quoted = isinstance(asked, Formula | str | int)
            found.append(f"`{key.replace('_', '-')}{f': {asked}' if quoted else ''}`")
    return found


def formula_kept(asked: object, stated: list[Any]) -> bool:
    formulas = [each for each in stated if isinstance(each, Formula)]
    return asked in stated or (isinstance(asked, Formula) and bool(formulas) and implies(all_of(formulas), asked))


def _filter_kept(asked: Any, stated: list[Any]) -> bool:
    def sought(rule: Any) -> set[tuple[str, str]]:
        lists = {"word": map(fold, rule.words), "pattern": rule.patterns, "detector": rule.detectors}
        return {(kind, each) for kind, listed in lists.items() for each in listed}

    as_strict = _ACTIONS[_ACTIONS.index(asked.action) :]
    return sought(asked) <= {each for rule in stated if rule.action in as_strict for each in sought(rule)}


_ACTIONS = ("pseudonymise", "redact", "block")  # a stand-in still shows which values are the same
_KEEPS: dict[str, Callable[[Any, list[Any]], bool]] = {
    **dict.fromkeys(("readers", "nodes", "senders"), formula_kept),
    "confidentiality": lambda asked, stated: max(map(LEVELS.index, stated)) >= LEVELS.index(asked),
    "compliance": lambda asked, stated: {*asked} <= set().union(*stated),
    "cache": lambda _, stated: bool(stated),
    "purposes": lambda asked, stated: bool(stated) and {*stated[0]}.intersection(*stated) <= {*asked},
    "max_size": lambda asked, stated: any(each <= asked for each in stated),
    "filter": _filter_kept,
    "regions": lambda asked, stated: all(
        formula_kept(readers, [each.get(kind) for each in stated]) for kind, readers in asked.items()
    ),
}
