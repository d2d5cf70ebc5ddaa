"""Compile a policy to Rego on the library in `rego/`.

Users' names and values reach the Rego only as escaped string literals, and as identifiers made of [a-z0-9_]. The output
depends on a policy's meaning alone, and is laid out as `opa fmt` would.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from itertools import count
from pathlib import Path
from typing import Any

from partseal.model.formula import Formula
from partseal.model.label import Label
from partseal.policy.grammar import Conditions, Declaration, Needs, Security, Transformer
from partseal.policy.team_rego import TeamModule

INDEX = "partseal/index/data.json"

_NOTICE = "# Written by `partseal policy compile`. Change the policy, not this file."
_LONGEST_LINE = 120
_LONGEST_FILE = 450


def compile_policy(
    declarations: Mapping[str, Declaration],
    free_categories: Mapping[str, tuple[str, ...]],
    transformers: Mapping[str, Transformer],
    urgent_senders: Formula | None,
    team_modules: Iterable[TeamModule],
) -> dict[str, str]:
    """Return every file of the compiled policy, by path. Each module comes after those that it uses."""
    teams = sorted(team_modules)
    declared = _identifiers(declarations, "part")
    permitted = _identifiers(transformers, "by")
    # The embedded engine evaluates every rule of a set or object that it touches. With this index it touches only the
    # rules that may match, so a decision costs the same under 200 declarations as under 7.
    by_media: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, rule in declared.items():
        for pattern in declarations[name].match.media:
            for category in declarations[name].match.category or ("",):
                by_media[pattern][category].append(rule)
    index = {
        "declarations": by_media,
        "categories": free_categories,
        "uses_categories": bool(free_categories) or any(each.match.category for each in declarations.values()),
        "transformers": {f"id:{name}": rule for name, rule in permitted.items()},
    }
    modules = {
        **{f"partseal/teams/{module.team}/{module.team}.rego": module.text for module in teams},
        **_package(
            "declarations", [_rule(rule, _declared(name, declarations[name])) for name, rule in declared.items()]
        ),
        **_package(
            "transformers",
            [_rule(rule, _permitted(transformers[name], declarations)) for name, rule in permitted.items()],
        ),
        **_package(
            "settings",
            [
                _rule("urgent_senders", [circuit(urgent_senders)] if urgent_senders else []),
                *(
                    f"team_denials contains rule if some rule in data.partseal.teams.{each.team}.deny\n"
                    for each in teams
                ),
                *([] if teams else ["team_denials := set()\n"]),
            ],
        ),
        **_library(),
    }
    # Every answer carries the fingerprint, so a node knows that an OPA server decided by this policy and no other.
    fingerprint = hashlib.sha256(json.dumps([index, modules], sort_keys=True).encode()).hexdigest()
    return {**modules, INDEX: literal({**index, "fingerprint": fingerprint}, indent=2, sort_keys=True) + "\n"}


def claim(security: Security) -> Label:
    """Return what a declaration, or a sender, says in so many words. Rego works out what that implies."""
    return Label(
        confidentiality=security.confidentiality,
        compliance=security.compliance,
        no_cache=security.cache is not None,
        nodes=_formulas(security.nodes),
        readers=_formulas(security.readers),
        end_to_end=security.readers == "recipient",
    )


def follows(needs: Needs) -> Label:
    return claim(needs)._replace(purposes=needs.purposes, every_access=needs.audit is not None)


def says(name: str, declaration: Declaration) -> Label:
    return follows(declaration)._replace(
        declarations=(name,),
        senders=_formulas(declaration.senders),
        signed=declaration.integrity is not None,
        filters=(name,) if declaration.filter or declaration.picture_metadata else (),
        regions=tuple(sorted(declaration.regions.items())),
        max_size=declaration.max_size,
        emergency=_formulas(declaration.emergency),
    )


@lru_cache(maxsize=1024)
def circuit(formula: Formula) -> list[list[tuple[str, int]]]:
    """Return the formula as switches between numbered points: AND in series, and OR in parallel.

    Entry n lists the (attribute, point) steps that leave point n. The formula holds if the principal's attributes lead
    from point 0 to point 1. Rego cannot recurse, and this form, unlike a normal form, is as small as the formula.
    """
    points: list[list[tuple[str, int]]] = [[], []]

    def connect(part: Formula, start: int, end: int) -> None:
        if part.operator == "atom":
            points[start].append((part.attribute, end))
        for position, operand in enumerate(part.operands, 1):
            if part.operator == "or" or position == len(part.operands):
                connect(operand, start, end)
            else:
                points.append([])
                start, before = len(points) - 1, start
                connect(operand, before, start)

    connect(formula, 0, 1)
    return points


def literal(value: Any, **layout: Any) -> str:
    """Return JSON that is also Rego. Input is spelt the same way, since the embedded engine compares spellings."""
    text = json.dumps(value, ensure_ascii=False, **layout)
    if text.isascii():
        return text
    return re.sub("[\x80-\uffff]", lambda each: each[0] if each[0].isprintable() else f"\\u{ord(each[0]):04x}", text)


def _formulas(stated: object) -> tuple[Formula, ...]:
    return (stated,) if isinstance(stated, Formula) else ()


def _declared(name: str, declaration: Declaration) -> dict[str, Any]:
    return {"match": _conditions(declaration.match), **says(name, declaration).as_dict()}


def _conditions(given: Conditions) -> dict[str, Any]:
    stated = {**dict(given), "from_": None, "from": [each.text for each in _formulas(given.from_)]}
    return {key: _conditions(each) if isinstance(each, Conditions) else each for key, each in stated.items() if each}


def _permitted(transformer: Transformer, declarations: Mapping[str, Declaration]) -> dict[str, Any]:
    named = [declarations[name] for name in transformer.takes if name in declarations]
    taken = sorted({pattern for each in named for pattern in each.match.media})
    return {
        "may": transformer.may,
        "takes": transformer.takes,
        "produces": transformer.produces or taken,
        "keeps_type": not transformer.produces,
        "requires": [circuit(each) for each in _formulas(transformer.requires)],
        "retain_none": transformer.retain_none,
    }


def _identifiers(names: Iterable[str], prefix: str) -> dict[str, str]:
    """The prefix keeps a name from being a keyword, a built-in or a test."""
    found: dict[str, str] = {}
    taken = set()
    for name in sorted(names):
        stem = "_".join([prefix, *re.findall("[a-z0-9]+", name[:48])])
        found[name] = next(each for n in count(1) if (each := stem if n == 1 else f"{stem}_{n}") not in taken)
        taken.add(found[name])
    return found


def _rule(name: str, value: Any) -> str:
    lines = [f"{name} := {literal(value)}"]
    if isinstance(value, dict):
        lines = [f"{name} := {{", *(f"\t{literal(key)}: {literal(each)}," for key, each in value.items()), "}"]
    return "".join(
        f"{line} # regal ignore:line-length\n" if len(line.encode()) > _LONGEST_LINE else f"{line}\n" for line in lines
    )


def _package(name: str, rules: list[str]) -> dict[str, str]:
    files: list[str] = []
    for rule in rules:
        if not files or files[-1].count("\n") > _LONGEST_FILE:
            files.append(f"{_NOTICE}\npackage partseal.{name}\n")
        files[-1] += f"\n{rule}"
    return {f"partseal/{name}/{name}{f'_{n}' if n > 1 else ''}.rego": text for n, text in enumerate(files, 1)}


@cache
def _library() -> dict[str, str]:
    package = Path(__file__).parents[1]
    # A wheel has the library inside the package, and a checkout beside it.
    root = package / "rego" if (package / "rego").is_dir() else package.parent / "rego"
    paths = [f"partseal/{name}/{name}.rego" for name in ("formula", "media", "shape", "label", "decide")]
    return {path: (root / path).read_text(encoding="utf-8") for path in paths}
