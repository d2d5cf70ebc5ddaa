"""Why a part was decided as it was: the policy's lines behind its label, and who on the path fails which of them.

The outcome and the rules come from the engine. This module only finds the words for them.
"""

from collections.abc import Iterable, Iterator, Sequence
from os.path import basename
from typing import Any, NamedTuple

from partseal.content.pseudonyms import numbered
from partseal.model.errors import Cause, InputError
from partseal.model.formula import Formula, all_of
from partseal.model.label import ASIDE, STRAY_CATEGORY, Decision, Facts, Label, PartPath, Taint
from partseal.model.part import Part
from partseal.model.principal import Principal
from partseal.policy.compiler import says
from partseal.policy.document import shown
from partseal.policy.engine import Engine
from partseal.policy.following import claim_of, disclosed, join, readers_of, release_for, taints_of
from partseal.policy.grammar import Needs
from partseal.policy.language import Policy
from partseal.policy.releases import PREFIX
from partseal.policy.source import closest

# For each rule, the keys of a declaration that can bring it about. "high" is `confidentiality: high`.
_CAUSES = {
    "sender.not-allowed": ("senders",),
    "purpose.not-allowed": ("purposes", "compliance"),
    "node.not-allowed": ("nodes",),
    "node.not-certified": ("high", "compliance"),
    "node.caches": ("cache", "high", "compliance"),
    "reader.not-allowed": ("readers", "confidentiality", "compliance"),
    "content.blocked": ("filter",),
    "part.too-large": ("max-size",),
}
_TEAM = "a team's own Rego denies it"


class Line(NamedTuple):
    place: str
    declaration: str
    key: str
    value: str


class Reason(NamedTuple):
    rule: str
    text: str
    places: tuple[str, ...]


class Read(NamedTuple):
    """Something that the sender has already read: a part, or any part under one declaration."""

    what: Facts | str
    origin: str | None = None
    tool: str | None = None


class Explanation(NamedTuple):
    facts: Facts
    size: int
    label: Label
    lines: tuple[Line, ...]
    decision: Decision
    reasons: tuple[Reason, ...]
    redactions: int = 0
    filtered: Part | None = None
    release: str | None = None
    destinations: tuple[str, ...] | None = None

    @property
    def types(self) -> tuple[str, ...]:
        return self.facts.types

    def as_dict(self) -> dict[str, Any]:
        """Return JSON values, without the part's content."""
        return {
            "types": self.types,
            **{key: value for key, value in self.facts._asdict().items() if key != "claims"},
            "size": self.size,
            "label": self.label.as_dict(),
            "lines": [line._asdict() for line in self.lines],
            **self.decision._asdict(),
            "reasons": [reason._asdict() for reason in self.reasons],
            "redactions": self.redactions,
            "derives_from": [
                {"declaration": each.declaration, "needs": each.needs.as_dict(), "origins": sorted(each.origins)}
                for each in map(Taint.parse, self.label.taints)
            ],
            "release": self.release,
            "destinations": self.destinations,
        }


async def explain(
    engine: Engine,
    facts: Facts,
    path: PartPath,
    size: int,
    part: Part | None = None,
    tool: str | None = None,
    *,
    taints: Sequence[Taint] = (),
    calls: str | None = None,
) -> Explanation:
    """Label, filter and decide as an edge does. Without `part`, there is no content to filter.

    The part is a result of `tool`, or the arguments of the recipient's tool `calls`. The sender has `taints`.
    """
    policy, release = engine.policy, None
    value = part.content if part and part.kind == "data" else None
    reached = policy.destinations(path.recipient, calls, value) if calls else None
    if part and part.kind == "data" and (released := release_for(policy, taints, path.sender, value)):
        # As at an edge, a release is used only where it is needed and enough.
        paths = [path._replace(recipient=each) for each in (path.recipient, *(reached or ()))]
        before, after = [await _outcomes(engine, each, paths) for each in (taints, released[1])]
        if before != {"readable"} and "denied" not in after:
            release, taints = released[0].name, released[1]
    facts = policy.with_origin(facts, path.sender, tool)
    label = await engine.label(facts._replace(claims=(*facts.claims, claim_of(taints))) if taints else facts)
    content = numbered(policy.filters.values()).rules(policy.content)
    filtered, blocked, redactions = content.filter(part, label.filters) if part else (None, False, 0)
    decision = await engine.decide(label, path, size, blocked, took=facts.types)
    for onward in [path._replace(recipient=each, forwarded=True) for each in reached or ()]:
        if not decision.rules and (there := await engine.decide(label, onward, size)).rules:
            path, decision = onward, there
    if not decision.rules and (stored := disclosed(policy, path.recipient, calls)):
        held = await engine.label(Facts(ASIDE, claims=(claim_of(stored),)))
        for onward in [PartPath(path.recipient, (), each, path.purpose) for each in reached or ()]:
            if not decision.rules and (there := await engine.decide(held, onward, 0)).rules:
                path, label, decision = onward, held, there
    lines = (*_lines(policy, label), *_inherited_lines(policy, label), *_exceptions(policy, label, facts))
    reasons = [
        Reason(rule, _why(policy, rule, label, facts, path, size) or _TEAM, _places(policy, rule, lines, path))
        for rule in decision.rules
    ]
    names = None if reached is None else tuple(each.name for each in reached)
    return Explanation(facts, size, label, lines, decision, tuple(reasons), redactions, filtered, release, names)


def causes(
    policy: Policy, rules: Iterable[str], label: Label, facts: Facts, path: PartPath, size: int
) -> tuple[Cause, ...]:
    """Return what a node records of a denial: the words, and the policy's lines as they stand at this moment."""
    found = []
    for rule in rules:
        text, lines = _why(policy, rule, label, facts, path, size), (*_quoted(policy, rule, label, path),)
        if not (text or lines) and (lines := (*_team_lines(policy, rule),)):
            text = _TEAM
        if text or lines:
            found.append(Cause(rule, text, lines))
    return tuple(found)


async def _outcomes(engine: Engine, taints: Sequence[Taint], paths: Sequence[PartPath]) -> set[str]:
    label = await engine.label(Facts(ASIDE, claims=(claim_of(taints),)))
    return {(await engine.decide(label, path, 0)).outcome for path in paths}


async def taints_after(engine: Engine, agent: Principal, reads: Sequence[Read]) -> tuple[Taint, ...]:
    """Return the taints of an agent that has read these. Raise InputError for a name that the policy lacks."""
    policy, found = engine.policy, list[Taint]()
    for what, name, tool in reads:
        origin = policy.principal(name or "")
        if name and not origin.known:
            raise _unknown("principal", name, policy.principals)
        if isinstance(what, Facts):
            label = await engine.label(policy.with_origin(what, origin, tool))
        elif what in policy.declarations:
            label = says(what, policy.declarations[what])
        else:
            raise _unknown("declaration", what, policy.declarations)
        if label.undeclared:
            raise InputError("no agent can have read this part, since its type or category is undeclared")
        found += taints_of(policy, label, origin, agent)
    return join(found)


def _unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    hint = f'; did you mean "{shown(meant)}"?' if (meant := closest(name, known)) else ""
    return InputError(f'the policy has no {kind} "{shown(name)}"{hint}')


def taint_summary(taint: Taint) -> str:
    origins = f"; or its origin, {', '.join(sorted(taint.origins))}" if taint.origins else ""
    return f"{taint.declaration or 'the security of a sender'}: {summary(taint.needs)}{origins}"


def summary(label: Label) -> str:
    """Return the label in the policy language's words."""
    said = [label.confidentiality, *label.compliance]
    said += [f"{key} {all_of(held)}" for key in ("senders", "nodes", "readers") if (held := getattr(label, key))]
    said += [] if label.purposes is None else [f"purposes {', '.join(label.purposes) or '(none)'}"]
    said += [f"region {kind} for {readers}" for kind, readers in label.regions]
    said += [] if label.max_size is None else [f"max-size {label.max_size:,} bytes"]
    said += [f"emergency {all_of(label.emergency)}"] if label.emergency else []
    flags = {"end to end": label.end_to_end, "no-cache": label.no_cache, "signed": label.signed}
    said += [name for name, holds in {**flags, "every-access": label.every_access}.items() if holds]
    return "; ".join(said)


def _lines(policy: Policy, label: Label) -> Iterator[Line]:
    source = policy.source
    for name in label.declarations:
        if declaration := policy.declarations.get(name):
            keys = [field.replace("_", "-") for field in declaration.model_fields_set]
            for key in sorted(keys, key=lambda key: source.problem(("modalities", name, key), "")):
                value = _spelt(getattr(declaration, key.replace("-", "_")))
                yield Line(source.place("modalities", name, key), name, key, value)


def _inherited_lines(policy: Policy, label: Label) -> Iterator[Line]:
    for name in label.inherited:
        if declaration := policy.declarations.get(name):
            place, needs = ("modalities", name, *(["derived"] if declaration.derived else [])), declaration.following
        elif release := policy.releases.get(name.removeprefix(PREFIX)):
            place, needs = ("releases", release.name, "becomes"), release.becomes
        else:
            continue
        for key, value in needs:
            if value and value != "public" and (name not in label.declarations or "derived" in place):
                yield Line(policy.source.place(*place, key), name, key, _spelt(value))


def _exceptions(policy: Policy, label: Label, facts: Facts) -> Iterator[Line]:
    for name, declaration in policy.declarations.items():
        if declaration.match.unless and name not in label.declarations and declaration.match.is_about(facts):
            value = f"{_spelt(declaration.match.unless)}; the part fits this, so it does not match"
            yield Line(policy.source.place("modalities", name, "match", "unless"), name, "unless", value)


def _spelt(value: Any) -> str:
    if type(value) is Needs:
        return _spelt({key: each for key, each in value if key in value.model_fields_set}) or "none"
    if hasattr(value, "model_fields_set"):
        # A filter's words may themselves be secret, so they are counted and not shown.
        value = {key.rstrip("_"): len(each) if key in ("words", "patterns") else each for key, each in value if each}
    if isinstance(value, dict):
        return "; ".join(
            f"{key} ({_spelt(each)})" if key == "unless" else f"{key} {_spelt(each)}" for key, each in value.items()
        )
    return ", ".join(value) if type(value) is tuple else str(value)


def _places(policy: Policy, rule: str, lines: tuple[Line, ...], path: PartPath) -> tuple[str, ...]:
    if rule == "transform.not-permitted":
        return (policy.source.place("transformers", path.recipient.name),) if policy.transformers else ()
    if rule not in (*_CAUSES, "part.undeclared", "category.undeclared", "principal.unknown"):
        return (policy.source.place("rego"),)
    return tuple(line.place for line in _behind(rule, lines))


def _behind(rule: str, lines: Iterable[Line]) -> Iterator[Line]:
    keys = _CAUSES.get(rule, ())
    return (line for line in lines if line.key in keys or (line.key == "confidentiality" and line.value in keys))


def _quoted(policy: Policy, rule: str, label: Label, path: PartPath) -> Iterator[str]:
    """Yield the lines behind a rule, each as its place and what it says. A filter's words are only counted."""
    for line in _behind(rule, (*_lines(policy, label), *_inherited_lines(policy, label))):
        yield f"{basename(line.place)} {line.declaration}, {line.key}: {line.value}"
    if rule == "transform.not-permitted" and (transformer := policy.transformers.get(path.recipient.name)):
        place = policy.source.place("transformers", path.recipient.name)
        yield f"{basename(place)} {path.recipient.name}: {_spelt(transformer)}"
    for each in _at_fault(policy, rule, label, path):
        if each.name in policy.principals:
            held = ", ".join(sorted(each.attributes - {f"id:{each.name}", "clearance:public"}))
            yield f"{basename(policy.source.place('principals', each.name))} {each.name} has {held or 'no attributes'}"


def _team_lines(policy: Policy, rule: str) -> Iterator[str]:
    for module in policy.team_modules.values():
        name, lines = basename(module.name), enumerate(module.text.split("\n"), 1)
        yield from (f"{name}:{number} gives {rule}" for number, line in lines if f'"{rule}"' in line)


def _at_fault(policy: Policy, rule: str, label: Label, path: PartPath) -> list[Principal]:
    """Return those on the path who fail a rule. A relay that is no reader, and a transformer, count as nodes."""
    to = path.recipient
    is_reader = path.echo or not _why_no_reader(policy, label, path)
    nodes = (*path.nodes, *[to] * bool(path.transform or ("relays:true" in to.attributes and not is_reader)))
    match rule:
        case "sender.not-allowed":
            return [path.sender] * _fails(path.sender, label.senders)
        case "reader.not-allowed":
            return [to] * (not is_reader)
        case "node.not-allowed":
            return [each for each in nodes if _fails(each, label.nodes)]
        case "node.not-certified":
            needed = "certified:hipaa" if "hipaa" in label.compliance else "certified:"
            return [each for each in nodes if not _is_certified(each, needed)]
        case "node.caches":
            return [each for each in (*path.nodes, to) if "caches:true" in each.attributes]
    return []


def _fails(principal: Principal, formulas: Iterable[Formula]) -> bool:
    return not all(each.satisfied_by(principal.attributes) for each in formulas)


def _is_certified(principal: Principal, needed: str) -> bool:
    return any(needed in (each, each.partition(":")[0] + ":") for each in principal.attributes)


def _why(policy: Policy, rule: str, label: Label, facts: Facts, path: PartPath, size: int) -> str:
    """Return "" unless this label and path show the rule's cause. A planner's rule may be about another path."""
    who = ", ".join(dict.fromkeys(each.name for each in _at_fault(policy, rule, label, path)))
    match rule:
        case "node.not-allowed" if who:
            return f"{who} does not satisfy {all_of(label.nodes)}"
        case "node.not-certified" if who:
            return f"{who} {'lacks certified:hipaa' if label.compliance else 'has no certification'}"
        case "node.caches" if who:
            return f"{who} caches, and the part is no-cache"
        case "sender.not-allowed" if who:
            return f"{who} does not satisfy {all_of(label.senders)}"
        case "reader.not-allowed" if who:
            return _why_no_reader(policy, label, path)
        case "part.undeclared" if types := [each for each in label.undeclared if each != STRAY_CATEGORY]:
            return f"no declaration matches {', '.join(types)}"
        case "category.undeclared":
            cause = "its category is not named by a declaration that matches it, nor listed under `categories`"
            return "; ".join(filter(None, (cause, policy.denial_reason(label, facts, (rule,)))))
        case "principal.unknown":
            strangers = [f'"{each.name}"' for each in (path.sender, *path.nodes, path.recipient) if not each.known]
            return f"the policy has no principal {', '.join(dict.fromkeys(strangers))}" if strangers else ""
        case "purpose.not-allowed":
            given = f'the purpose is "{shown(path.purpose)}"' if path.purpose else "no purpose is stated"
            return given + ("" if label.purposes is None else f"; allowed: {', '.join(label.purposes) or 'none'}")
        case "content.blocked":
            return "a filter with `action: block` found something"
        case "part.too-large" if label.max_size is not None and size > label.max_size:
            return f"it has {size:,} bytes, and may have {label.max_size:,}"
        case "transform.not-permitted" if path.transform or path.recipient.name in policy.transformers:
            return _why_no_transform(policy, label, path)
    return ""


def _why_no_reader(policy: Policy, label: Label, path: PartPath) -> str:
    name = path.recipient.name
    if name in policy.transformers:
        return f"{name} is a transformer, and so never a reader"
    needs = label.seal_to.conjuncts() if label.seal_to else ()
    if lacks := [each for each in needs if not each.satisfied_by(path.recipient.attributes)]:
        unmet = (text for text in label.taints if _fails(path.recipient, readers_of((text,))))
        read = [Taint.parse(text).declaration or "a part with its sender's own security" for text in unmet]
        since = f"; the sender has read {', '.join(dict.fromkeys(read))}" if read else ""
        return f"{name} lacks {all_of(lacks)}{since}"
    return f"it is sealed end to end, and {name} is not the addressee" if label.end_to_end and path.forwarded else ""


def _why_no_transform(policy: Policy, label: Label, path: PartPath) -> str:
    name, job = path.recipient.name, path.transform
    if not (transformer := policy.transformers.get(name)):
        return f"{name} is not a transformer"
    if job is None:
        return f"{name} is a transformer, and no operation was asked for"
    if job.operation not in transformer.may:
        return f"{name} may only {', '.join(transformer.may)}"
    needed = (*label.declarations, *label.inherited_restricted)
    if untaken := [each for each in needed if each not in transformer.takes]:
        return f"{name} does not take {', '.join(untaken)}"
    if label.end_to_end or label.own_readers or any(Taint.parse(each).needs.own_readers for each in label.taints):
        return "the part is end to end, or its sender named its readers"
    if transformer.requires and not transformer.requires.satisfied_by(path.recipient.attributes):
        return f"{name} does not satisfy {transformer.requires}"
    if f"clearance:{label.confidentiality}" not in path.recipient.attributes:
        return f"{name} lacks clearance:{label.confidentiality}"
    return f"{name} must pass the node rules, and may produce only {', '.join(transformer.produces) or 'what it took'}"
