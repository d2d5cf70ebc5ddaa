"""Load a policy. A Policy exists only for a file in which nothing is wrong; otherwise every problem is reported."""

from __future__ import annotations

import difflib
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, lru_cache, partial
from pathlib import Path, PurePosixPath
from typing import Any

from partseal.content.rules import ContentRules, FilterRule, Scope
from partseal.content.team_detectors import DetectorRule
from partseal.model.errors import InputError
from partseal.model.formula import Formula, fold
from partseal.model.label import ENCRYPTED, FETCHED, TOKENISED, UNKNOWN_REFERENCE, Facts, Label
from partseal.model.part import Json
from partseal.model.principal import Principal
from partseal.policy import addresses, categories, detectors, grammar, origins
from partseal.policy.attributes import FIXED, BadAttributes, principal_from
from partseal.policy.compiler import compile_policy, follows
from partseal.policy.destinations import Destination, Outlet
from partseal.policy.document import shown
from partseal.policy.grammar import Declaration, PolicyFile, Transformer
from partseal.policy.releases import PREFIX, release_from
from partseal.policy.source import BadValue, Keys, Problem, Problems, Source, closest, read_bytes
from partseal.policy.team_rego import TeamModule, read_team_module

__all__ = ["Declaration", "Policy", "Transformer", "load_policy", "parse_policy", "principal_from"]

MAX_TEAM_MODULES = 32

_OPAQUE = {
    TOKENISED: "a prompt given as token ids",
    UNKNOWN_REFERENCE: "an id that was not made through this edge",
    ENCRYPTED: "an end-to-end encrypted message",
    FETCHED: "a protocol document that the agent would fetch",
}


class Policy:
    """Names of principals, declarations and transformers are folded. `source` knows the line of every key."""

    def __init__(
        self,
        source: Source,
        file: PolicyFile,
        principals: Mapping[str, Principal],
        team: Mapping[str, TeamModule],
        outlets: Mapping[str, Outlet],
    ) -> None:
        self.source = source
        self._file = file
        self.principals = principals
        self.team_modules = team  # by the path under `rego:`
        self.declarations = {grammar.word(name): each for name, each in file.modalities.items()}
        self.transformers = {grammar.word(name): each for name, each in file.transformers.items()}
        self.releases = {
            grammar.word(name): release_from(grammar.word(name), each) for name, each in file.releases.items()
        }
        self.lifts_labels = bool(self.releases) or any(each.derived for each in self.declarations.values())
        self.outlets = outlets  # `passes-on`, by service
        self.withhold_denied = file.denied_parts == "withhold"
        self.withhold_missing = file.missing_parts == "withhold"
        self.urgent_senders = file.urgent_senders
        self.reviewers = file.reviewers
        self.filters = {
            name: FilterRule(rule.words, rule.patterns, rule.detectors, rule.action)
            for name, declaration in self.declarations.items()
            if (rule := declaration.filter)
        }
        self.detectors = {detectors.spelt(name): DetectorRule(**dict(each)) for name, each in file.detectors.items()}
        self.stripping = frozenset(name for name, each in self.declarations.items() if each.picture_metadata)
        # Every `match`, and every `unless`.
        matches = [each.match for each in self.declarations.values()]
        self.conditions = origins.with_exceptions(matches)
        self._tools = sorted({pattern for each in self.conditions for pattern in each.tool})
        self._asks_origin = bool(self._tools) or any(each.from_ for each in self.conditions)
        self._formulas_met = lru_cache(1024)(partial(origins.formulas_met, self.conditions))
        self._patterns_met = lru_cache(1024)(partial(origins.patterns_met, self._tools))
        self.free_categories = categories.free(matches, file.categories)
        self.categories = frozenset(self.free_categories).union(*(match.category for match in matches))
        detects = {detector for each in self.conditions for detector in each.detects}
        declared = {pattern for match in matches for pattern in match.media}
        scopes = {
            name: Scope(each.match.media, each.allow_unread, name, each.match.holds_around)
            for name, each in self.declarations.items()
        }
        detecting = [
            scopes[name]
            for name, each in self.declarations.items()
            if each.match.detects or (each.match.unless and each.match.unless.detects)
        ]
        self.content = ContentRules(
            self.filters,
            sorted(detects),
            self._vocabulary(),
            declared,
            self.detectors,
            self.stripping,
            scopes=scopes,
            detecting=detecting,
        )

    def principal(self, name: str) -> Principal:
        """Return the principal of that name, or a stranger with no attributes."""
        if found := self.principals.get(name):
            return found
        name = fold(name)
        return self.principals.get(name) or Principal(name, known=False)

    def may_review(self, who: Principal) -> bool:
        return bool(self.reviewers and self.reviewers.satisfied_by(who.attributes))

    def with_origin(self, facts: Facts, origin: Principal, tool: str | None = None) -> Facts:
        """Return the facts with what `match.from` and `match.tool` ask about. `tool` is the one whose result it is."""
        if not self._asks_origin:
            return facts
        # A long name is not kept, so that a caller cannot fill the memory with them.
        met = self._patterns_met if len(tool or "") <= grammar.MAX_NAME else self._patterns_met.__wrapped__
        return facts._replace(origin=self._formulas_met(origin.attributes), tool=() if tool is None else met(tool))

    def destinations(self, service: Principal, tool: str, arguments: Json) -> tuple[Principal, ...] | None:
        """Return whom a call would pass its arguments on to, or None if the tool passes nothing on.

        Each is named by the policy's pattern. An unknown, missing or unreadable destination is the public.
        """
        outlet = self.outlets.get(service.name)
        return None if outlet is None else outlet.reached(tool, arguments)

    def denial_reason(self, label: Label, facts: Facts, rules: tuple[str, ...]) -> str:
        """Return words to add to a refusal, or "". They hold the policy's own spellings, and never the sender's."""
        if "part.undeclared" in rules and facts.stated in _OPAQUE:
            return f"{_OPAQUE[facts.stated]} cannot be inspected; to allow that, declare {facts.stated}"
        if "category.undeclared" not in rules:
            return ""
        return categories.hint((each.match for each in self.declarations.values()), self.free_categories, facts)

    def weaker_detectors(self, other: Policy) -> list[str]:
        """Name its own detectors that may protect less here than they do in `other`."""
        matching = {name for each in self.conditions for name in each.detects}
        return detectors.changed(other.detectors, self.detectors, matching)

    def without_team_rego(self) -> Policy:
        return Policy(self.source, self._file, self.principals, {}, self.outlets) if self.team_modules else self

    def formulas(self) -> Iterator[tuple[Keys, Formula]]:
        """Yield every formula for principals, with its keys. `reviewers` is for people, whom a policy need not list."""
        stated: list[tuple[Keys, object]] = [(("urgent-senders",), self.urgent_senders)]
        for name, declaration in self.declarations.items():
            keys = ("modalities", name)
            stated += [
                ((*keys, key), getattr(declaration, key)) for key in ("senders", "nodes", "readers", "emergency")
            ]
            match = declaration.match
            stated += [((*keys, "match", "from"), match.from_)]
            stated += [((*keys, "match", "unless", "from"), match.unless and match.unless.from_)]
            stated += [
                ((*keys, "derived", key), getattr(declaration.derived, key, None)) for key in ("nodes", "readers")
            ]
            stated += [((*keys, "regions", kind), readers) for kind, readers in declaration.regions.items()]
        for name, release in self._file.releases.items():
            keys = ("releases", name)
            stated += [((*keys, "by"), release.by)]
            stated += [((*keys, "becomes", key), getattr(release.becomes, key, None)) for key in ("nodes", "readers")]
        stated += [(("transformers", name, "requires"), each.requires) for name, each in self.transformers.items()]
        stated += [(("principals", name, "speaks-for"), each.speaks_for) for name, each in self.principals.items()]
        return ((keys, each) for keys, each in stated if isinstance(each, Formula))

    def _vocabulary(self) -> set[str]:
        words = {*self.categories, *(kind for each in self.declarations.values() for kind in each.regions)}
        return words.union(
            *(each.leaves() for _, each in self.formulas()), *(each.attributes for each in self.principals.values())
        )

    @cached_property
    def rego(self) -> Mapping[str, str]:
        """The compiled policy: each file's text, by its path in a bundle."""
        return compile_policy(
            self.declarations, self.free_categories, self.transformers, self.urgent_senders, self.team_modules.values()
        )

    @cached_property
    def digest(self) -> str:
        """The same for two files that mean the same, whatever their comments, order and spelling."""
        meaning = [
            self.rego,
            self.filters | {f"{name} strips": FilterRule() for name in sorted(self.stripping)},
            {name: [sorted(each.attributes), str(each.speaks_for)] for name, each in self.principals.items()},
            {name: each.max_output for name, each in self.transformers.items()},
            [self.withhold_denied, self.withhold_missing],
            {name: follows(each.derived).as_dict() for name, each in self.declarations.items() if each.derived},
            {
                name: [
                    each.lifts,
                    str(each.by),
                    each.transformer,
                    follows(each.becomes).as_dict(),
                    each.budget,
                    each.schema,
                ]
                for name, each in self.releases.items()
            },
            {
                name: [
                    each.tools,
                    sorted((pattern, sorted(who.attributes)) for pattern, who in each.destinations),
                    each.discloses,
                ]
                for name, each in self.outlets.items()
            },
            *([self.detectors] if self.detectors else []),
        ]
        if unread := {name: each.allow_unread for name, each in self.declarations.items() if each.allow_unread}:
            meaning.append(unread)
        if self.reviewers:
            meaning.append(f"reviewers {self.reviewers}")
        return hashlib.sha256(json.dumps(meaning, sort_keys=True).encode()).hexdigest()


def load_policy(path: Path) -> Policy:
    """Read a policy file, or raise one InputError that names the file, line, column and cause of each problem."""
    path = Path(path)
    return parse_policy(read_bytes(path), str(path), lambda name: (read_bytes(path.parent / name), path.parent / name))


def parse_policy(content: bytes, name: str, read: Callable[[str], tuple[bytes, object]]) -> Policy:
    """`read` gives the bytes of a file that the policy names under `rego`, and what to call it in errors."""
    source = Source(content, name)
    shaped = source.shaped(PolicyFile)
    # These checks look at the unvalidated data, so that one run reports their problems along with the grammar's.
    problems: list[Problem] = []
    principals = _principals(source, _section(shaped, "principals"), problems)
    team = _team_modules(source, shaped.get("rego") if isinstance(shaped, dict) else None, read, problems)
    problems += _bad_names(source, shaped)
    problems += _bad_references(source, shaped)
    problems += detectors.problems(source, shaped)
    listed = {name: _destinations(source, shaped, name, principals, problems) for name in _section(shaped, "passes-on")}
    file = source.check(PolicyFile, shaped, problems)
    outlets = {
        grammar.word(name): Outlet(each.tools, listed[name], each.discloses) for name, each in file.passes_on.items()
    }
    try:
        return Policy(source, file, principals, team, outlets)
    except InputError as error:
        raise Problems([source.problem(("modalities",), str(error))]) from None


def _section(shaped: Any, *keys: str) -> dict[str, Any]:
    for key in keys:
        shaped = shaped.get(key) if isinstance(shaped, dict) else None
    return shaped if isinstance(shaped, dict) else {}


def _principals(source: Source, section: dict[str, Any], problems: list[Problem]) -> dict[str, Principal]:
    found = (_principal(source, ("principals", name), name, _section(section, name), problems) for name in section)
    return {each.name: each for each in found if each}


def _principal(
    source: Source, place: Keys, name: str, section: dict[str, Any], problems: list[Problem]
) -> Principal | None:
    # The grammar reports what is not a list of text.
    stated = {
        key: values
        for key, values in section.items()
        if isinstance(values, list) and all(isinstance(value, str) for value in values)
    }
    for key in stated:
        if (meant := _fixed_attribute_like(fold(key))) and f"{fold(key)}:" not in _folded_text(source):
            cause = f'unknown key "{shown(key)}" in {".".join(map(shown, place))}'
            problems.append(source.problem((*place, key), cause, meant))
    try:
        return principal_from(name, stated)
    except BadAttributes as bad:
        for attribute, error in bad.found:
            keys = place if attribute is None else (*place, attribute)
            problems.append(source.problem(keys, f"{'.'.join(map(shown, keys))}: {error}", error.suggestion))
        return None


def _destinations(
    source: Source, shaped: Any, service: str, principals: Mapping[str, Principal], problems: list[Problem]
) -> list[Destination]:
    place = ("passes-on", service, "destinations")
    found: dict[addresses.Address, Principal] = {}
    for key, stated in _section(shaped, *place).items():
        if not isinstance(stated, str):
            who = _principal(source, (*place, key), "it", _section(stated), problems)
            held = who.attributes - {"id:it"} if who else frozenset()
        elif who := principals.get(fold(stated.strip())):
            held = who.attributes
        else:
            cause = f'destination {shown(key)}: "{shown(stated)}" is not under principals'
            problems.append(source.problem((*place, key), cause, closest(stated, principals)))
            continue
        for text in map(str.strip, key.split(",")):
            try:
                if (pattern := addresses.pattern(text)) in found:
                    raise BadValue("it is listed twice")
                # A destination gets plaintext or nothing, so it is never a relay.
                found[pattern] = Principal(text, held - {"relays:true"})
            except BadValue as error:
                problems.append(source.problem((*place, key), f"destination {shown(text)}: {error}", error.suggestion))
    return [Destination(*each) for each in found.items()]


@lru_cache(maxsize=1)
def _folded_text(source: Source) -> str:
    return fold(str(_section(source.data)))


@lru_cache(maxsize=1024)
def _fixed_attribute_like(key: str) -> str | None:
    """Any attribute may be invented, but `cahces: true` must not pass for one, unless a formula asks for it."""
    if key.replace("_", "-") in FIXED or key.startswith("member"):
        return None
    return next(iter(difflib.get_close_matches(key[:80], FIXED, n=1, cutoff=0.8)), None)


def _bad_names(source: Source, shaped: Any) -> Iterator[Problem]:
    places: list[tuple[str, ...]] = [("principals",), ("modalities",), ("transformers",), ("releases",), ("passes-on",)]
    places += [("passes-on", name, "tools") for name in _section(shaped, "passes-on")]
    places += [("modalities", name, "regions") for name in _section(shaped, "modalities")]
    for place in places:
        seen: dict[str, str] = {}
        for name in _section(shaped, *place):
            try:
                first = seen.setdefault(grammar.word(name), name)
            except BadValue as error:
                if what := {"modalities": "declaration", "releases": "release"}.get(".".join(place)):
                    yield source.problem((*place, name), f"a {what}'s name: {error}")
                continue
            if first != name:
                yield source.problem(
                    (*place, name), f'duplicate key "{shown(name)}": it is the same as "{shown(first)}"'
                )


def _bad_references(source: Source, shaped: Any) -> Iterator[Problem]:
    principals = {fold(name.strip()) for name in _section(shaped, "principals")}
    declarations = {fold(name.strip()) for name in _section(shaped, "modalities")}
    declarations |= {PREFIX + fold(name.strip()) for name in _section(shaped, "releases")}
    transformers = {fold(name.strip()) for name in _section(shaped, "transformers")}
    for section, what in (("transformers", "transformer"), ("passes-on", "service")):
        for name in _section(shaped, section):
            if fold(name.strip()) not in principals:
                cause = f'{what} "{shown(name)}" is not under principals'
                yield source.problem((section, name), cause, closest(name, principals))
    places: list[tuple[str, ...]] = [("transformers", name, "takes") for name in _section(shaped, "transformers")]
    places += [("releases", name, "from") for name in _section(shaped, "releases")]
    for name in _section(shaped, "passes-on"):
        places += [("passes-on", name, "discloses", tool) for tool in _section(shaped, "passes-on", name, "discloses")]
    for place in places:
        named = _section(shaped, *place[:-1]).get(place[-1])
        for index, each in enumerate(named if isinstance(named, list) else ()):
            if isinstance(each, str) and fold(each.strip()) not in declarations:
                cause = f'{".".join(map(shown, place))}: there is no declaration "{shown(each)}"'
                yield source.problem((*place, index), cause, closest(each, declarations))
    for name in _section(shaped, "releases"):
        named = _section(shaped, "releases", name).get("transformer")
        if isinstance(named, str) and fold(named.strip()) not in transformers:
            cause = f'releases.{shown(name)}.transformer: "{shown(named)}" is not under transformers'
            yield source.problem(("releases", name, "transformer"), cause, closest(named, transformers))


def _team_modules(
    source: Source, names: Any, read: Callable[[str], tuple[bytes, object]], problems: list[Problem]
) -> dict[str, TeamModule]:
    modules: dict[str, TeamModule] = {}
    for index, name in enumerate(names if isinstance(names, list) else ()):
        if not isinstance(name, str):
            continue
        try:
            path = PurePosixPath(name.replace("\\", "/"))
            if path.is_absolute() or ".." in path.parts or path.suffix != ".rego" or not name.isprintable():
                raise InputError("expected the relative path of a .rego file, beside or under the policy")
            if index == MAX_TEAM_MODULES:
                raise InputError(f"a policy may name at most {MAX_TEAM_MODULES} files")
            if index > MAX_TEAM_MODULES:
                break
            content, called = read(str(path))
            module = read_team_module(content, str(called))
            if any(other.team == module.team for other in modules.values()):
                raise InputError(f"another file already has the package partseal.teams.{module.team}")
            modules[str(path)] = module
        except Problems as found:
            problems += found.problems
        except InputError as error:
            problems.append(source.problem(("rego", index), f"rego: {error}"))
    return modules
