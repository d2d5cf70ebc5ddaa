"""The access that one policy gives and another does not.

Both engines are asked about every kind of part, for every listed principal, and for the least attributes that satisfy
each formula, since a token can bring a principal that no policy lists. What cannot be compared counts as gained.

A kind of part is a media type with each category and detector that bears on it; `text/x-other` stands for a type that
only `text/*` names. A new principal or attribute is a gain, since a sender can seal to any attribute. So is a
protection that goes: sealing, signing, audit, a filter's word, a purpose or a size. A rewritten filter pattern counts
as one gone and one added.
"""

from collections.abc import AsyncIterator, Iterator
from itertools import islice, product
from typing import Any, NamedTuple

from partseal.content.sniffing import falls_under
from partseal.model.formula import Formula, fold, least_sets, parse
from partseal.model.label import Facts, Label, PartPath
from partseal.model.principal import Principal, holding
from partseal.policy import origins
from partseal.policy.access import (
    CARRY,
    MAX_EXCEPTIONS,
    READ,
    RECEIVE,
    SEND,
    Access,
    describe,
    exception_terms,
    kinds_of_part,
    purpose_for,
)
from partseal.policy.engine import Engine
from partseal.policy.language import Policy
from partseal.policy.outflows import wider
from partseal.policy.weakening import relabelled

MAX_TEAM_TRIALS = 2000

_BURDENS = {"caches:true", "remembers:true"}


class Change(NamedTuple):
    gained: bool
    what: str
    principals: tuple[str, ...] = ()
    example: dict[str, Any] | None = None  # a part and a path, in a case file's words


async def compare(old: Access, new: Access) -> list[Change]:
    """Return what is gained, then what is lost. A loss is a gain seen from the other side."""
    groups: dict[tuple[Label, Label], list[Facts]] = {}
    for kind in kinds_of_part(old.policy, new.policy):
        groups.setdefault((await old.label(kind), await new.label(kind)), []).append(kind)
    changes = []
    matches = [each.match for side in (old, new) for each in side.policy.declarations.values()]
    if old.policy.declarations != new.policy.declarations and any(
        len(exception_terms(match for match in matches if falls_under(media, match.media))) > MAX_EXCEPTIONS
        for media in {kind.stated for kinds in groups.values() for kind in kinds}
    ):
        changes.append(Change(True, "the declarations changed, and have too many exceptions to compare"))
    if old.policy.declarations != new.policy.declarations and origins.too_many(matches):
        changes.append(Change(True, "the declarations changed, and have too many origins or tools to compare"))
    for gained, tight, loose in ((True, old, new), (False, new, old)):
        for labels, kinds in groups.items():
            before, after = labels if gained else labels[::-1]
            changes += [each async for each in _abilities(gained, tight, loose, before, after, kinds)]
            if not (before.undeclared or after.undeclared):
                for what, example in _protections(gained, tight.policy, loose.policy, before, after):
                    shown = {**await _example(loose, after, kinds[0]), **example}
                    changes.append(Change(gained, f"{describe(kinds)}: {what}", (), shown))
                changes += [each async for each in _derived(gained, tight, loose, before, after, kinds)]
        named = {name for change in changes if change.gained == gained for name in change.principals}
        changes += _attributes(gained, tight.policy, loose.policy, named)
        changes += [Change(gained, what, (name,)) for name, what in relabelled(tight.policy, loose.policy, gained)]
        changes += [Change(gained, what) for what in wider(tight.policy, loose.policy, gained)]
        changes += _settings(gained, tight.policy, loose.policy)
    return changes


async def compare_teams(old: Engine, new: Engine, old_access: Access, new_access: Access) -> list[Change]:
    """Teams' Rego can only be tried, not compared: a module that went or changed is a gain, and a new one a loss."""
    before, after = ({each.team: each.text for each in side.policy.team_modules.values()} for side in (old, new))
    changes = []
    for gained, tight, loose, access, ours, theirs in (
        (True, old, new, new_access, before, after),
        (False, new, old, old_access, after, before),
    ):
        if teams := [team for team, text in ours.items() if theirs.get(team) != text]:
            verb = "may no longer deny what it did" if gained else "may deny more"
            changes.append(
                Change(gained, f"the Rego of {', '.join(teams)} {verb}", (), await _trial(tight, loose, access))
            )
    return changes


async def _derived(
    gained: bool, tight: Access, loose: Access, before: Label, after: Label, kinds: list[Facts]
) -> AsyncIterator[Change]:
    """Compare what follows from a part, as it is and after each release, wherever that is not just its label."""
    sides = (tight.policy, before), (loose.policy, after)
    replaced = any(policy.declarations[name].derived for policy, label in sides for name in label.declarations)
    releases = (each for each in loose.policy.releases.values() if {*each.lifts} & {*after.declarations})
    for release in [*([None] if replaced else []), *releases]:
        was = await tight.derived(before, release and tight.policy.releases.get(release.name))
        now = await loose.derived(after, release)
        what = f"what is made from {describe(kinds)}" + (f", after release {release.name}" if release else "")
        if was != now:
            async for change in _abilities(gained, tight, loose, was, now, kinds, what):
                yield change._replace(example=None)
            for lost, _ in _protections(gained, tight.policy, loose.policy, was, now):
                yield Change(gained, f"{what}: {lost}")


async def _abilities(
    gained: bool, tight: Access, loose: Access, before: Label, after: Label, kinds: list[Facts], made: str = ""
) -> AsyncIterator[Change]:
    pairs = [
        (tight.policy.principal(name), principal)
        for name, principal in loose.policy.principals.items()
        if before != after
        or tight.policy.principal(name) != principal
        or tight.policy.transformers.get(name) != loose.policy.transformers.get(name)
    ]
    found: dict[str, list[Principal]] = {}
    for was, now in pairs:
        more = await loose.abilities(after, now) - await tight.abilities(before, was)
        for ability in sorted(more - {RECEIVE} if READ in more else more):
            found.setdefault(ability, []).append(now)
    if before != after and not after.undeclared:
        for least in _least_principals(after):
            if least is None:
                if _formulas(before) != _formulas(after):
                    yield Change(gained, f"{describe(kinds)}: its formulas changed, and are too large to compare")
                break
            more = await loose.abilities(after, least) - await tight.abilities(before, least)
            for ability in sorted(more - {RECEIVE}):
                found.setdefault(ability, [least])
    for ability, principals in found.items():
        if made and ability == SEND:
            continue
        example = await _example(loose, after, kinds[0], ability, principals[0].name)
        what = f"{'can now' if gained else 'can no longer'} {ability} {made or describe(kinds)}"
        yield Change(gained, what, tuple(each.name for each in principals), example)


def _formulas(label: Label) -> list[tuple[Formula, ...]]:
    regions = [tuple(each for name, each in label.regions if name == kind) for kind in dict(label.regions)]
    return [label.senders, label.emergency, label.nodes, label.readers, *((*label.readers, *each) for each in regions)]


def _least_principals(label: Label) -> Iterator[Principal | None]:
    """Yield a principal for each least way to take each role, or None where there are too many."""
    certified = ["certified:hipaa"] if label.compliance else []
    node = certified or (["certified:anything"] if label.confidentiality == "high" else [])
    caches = [] if label.no_cache else ["caches:true"]
    reader = [f"clearance:{label.confidentiality}", *certified]
    for role, formulas in enumerate(_formulas(label)):
        extras = [[]] if role < 2 else [node, node + caches] if role == 2 else [reader, reader + caches]
        terms = least_sets(formulas)
        if terms is None:
            yield None
        else:
            yield from (holding({*term, *extra}) for extra in extras for term in terms)


def _escape(tight: Formula | None, loose: Formula | None) -> str | None:
    """Name somebody who satisfies `loose` and not `tight`. None is the formula that nobody satisfies."""
    if loose is None or loose == tight:
        return None
    if (terms := least_sets([loose])) is None:
        return "perhaps others (the formula is too large to compare)"
    holders = map(holding, terms)
    return next((each.name for each in holders if not (tight and tight.satisfied_by(each.attributes))), None)


def _protections(
    gained: bool, tight: Policy, loose: Policy, before: Label, after: Label
) -> Iterator[tuple[str, dict[str, Any]]]:
    lost = _guards(tight, before) - _guards(loose, after)
    # Redaction lies between a stand-in and a block, and is named only where it is all that changed.
    lost -= {"redacted" + each[each.index(" ") :] for each in lost if each.startswith(("filtered for", "blocked for"))}
    for what in sorted(lost):
        yield f"{'no longer' if gained else 'now'} {what}", {}
    may = "may now" if gained else "may no longer"
    if (strict := _unread(tight, before)) is not None:
        for reason in sorted((_unread(loose, after) or set()) - strict):
            yield f"{may} pass with a file unread ({reason})", {}
    if before.purposes is not None:
        more = ["any purpose"] if after.purposes is None else sorted({*after.purposes} - {*before.purposes})
        if more:
            yield f"{may} be sent for {', '.join(more)}", {"purpose": "any" if after.purposes is None else more[0]}
    if before.max_size is not None and (after.max_size is None or after.max_size > before.max_size):
        yield f"{may} be over {before.max_size:,} bytes", {"size": before.max_size + 1}


def _unread(policy: Policy, label: Label) -> set[str] | None:
    """Return why a file may stay unread, or None if nothing asks to read it."""
    declared = (policy.declarations[name] for name in label.declarations if name in policy.declarations)
    allowed = [{*map(str, each.allow_unread)} for each in declared if each.searches]
    return set.intersection(*allowed) if allowed else None


def _guards(policy: Policy, label: Label) -> set[str]:
    flags = {
        "sealed between nodes": label.sealed,
        "sealed end to end": label.end_to_end,
        "signed by its origin": label.signed,
        "audited on every access": label.every_access,
        "kept from caches": label.no_cache,
        "in need of a stated purpose": purpose_for(label),
    }
    guards = {name for name, holds in flags.items() if holds}
    guards.update(f"cut apart at its {kind} regions" for kind, _ in label.regions)
    if policy.stripping.intersection(label.filters):
        guards.add("stripped of its pictures' metadata")
    for rule in (policy.filters[name] for name in label.filters if name in policy.filters):
        sought = [
            *(f'"{fold(word)}"' for word in rule.words),
            *(f"/{each}/" for each in rule.patterns),
            *rule.detectors,
        ]
        guards.update(f"filtered for {each}" for each in sought)
        guards.update(f"redacted for {each}" for each in sought if rule.action != "pseudonymise")
        guards.update(f"blocked for {each}" for each in sought if rule.action == "block")
    return guards


def _attributes(gained: bool, tight: Policy, loose: Policy, named: set[str]) -> Iterator[Change]:
    """An attribute that no declaration asks for still opens what a sender seals to it."""
    for name in sorted((tight.principals.keys() & loose.principals.keys()) - named):
        if more := sorted(loose.principals[name].attributes - tight.principals[name].attributes - _BURDENS):
            yield Change(gained, f"{'now' if gained else 'no longer'} holds {', '.join(more)}", (name,))


def _settings(gained: bool, tight: Policy, loose: Policy) -> Iterator[Change]:
    can = "can now" if gained else "can no longer"
    for name, principal in loose.principals.items():
        was = tight.principal(name)
        others = [
            other
            for other in (loose.principals if principal.speaks_for else ())
            if other != name
            and principal.may_speak_for(loose.principal(other))
            and not was.may_speak_for(tight.principal(other))
        ]
        if whom := ", ".join(others) or _escape(was.speaks_for, principal.speaks_for):
            yield Change(gained, f"{can} speak for {whom}", (name,))
        if not was.known:
            yield Change(gained, f"{can} call a node", (name,))
    urgent = [name for name in loose.principals if _is_urgent(loose, name) and not _is_urgent(tight, name)]
    if who := tuple(urgent or filter(None, [_escape(tight.urgent_senders, loose.urgent_senders)])):
        yield Change(gained, f"{can} claim high urgency", who)
    reviewing = [
        name
        for name, each in loose.principals.items()
        if loose.may_review(each) > tight.may_review(tight.principal(name))
    ]
    if who := tuple(reviewing or filter(None, [_escape(tight.reviewers, loose.reviewers)])):
        yield Change(gained, f"{can} read the audit logs", who)
    for name in sorted(tight.transformers.keys() & loose.transformers.keys()):
        strict, lax = tight.transformers[name], loose.transformers[name]
        if strict.retain_none and not lax.retain_none:
            yield Change(gained, f"{can} keep its input", (name,))
        if lax.max_output > strict.max_output:
            yield Change(gained, f"{can} produce over {strict.max_output:,} bytes", (name,))
        if strict.requires and (lax.requires is None or _escape(strict.requires, lax.requires)):
            yield Change(gained, f"{can} work without {strict.requires}", (name,))
    for name in loose.weaker_detectors(tight):
        yield Change(gained, f"detector {name} may protect {'less' if gained else 'more'}")
    for key in ("denied", "missing"):
        if getattr(loose, f"withhold_{key}") and not getattr(tight, f"withhold_{key}"):
            yield Change(gained, f"a message with a {key} part {can} go on without it")


def _is_urgent(policy: Policy, name: str) -> bool:
    return bool(policy.urgent_senders and policy.urgent_senders.satisfied_by(policy.principal(name).attributes))


async def _example(access: Access, label: Label, kind: Facts, ability: str = "", name: str = "") -> dict[str, Any]:
    who = await access.who(label)
    wanted = [parse(text) for text in kind.origin]
    who[SEND] = [
        one for one in who[SEND] if all(f.satisfied_by(access.policy.principal(one).attributes) for f in wanted)
    ]
    sender = name if ability == SEND else next((each for each in who[SEND] if each != name), None)
    recipient = next((each for each in who[READ] if each not in (name, sender)), None)
    sender = sender or next(iter(who[SEND]), "an allowed sender")
    recipient = name if ability not in ("", SEND, CARRY) else recipient or next(iter(who[READ]), "a reader")
    return _case(kind, sender, [name] if ability == CARRY else [], recipient, purpose_for(label))


def _case(kind: Facts, sender: str, via: list[str], recipient: str, purpose: str | None) -> dict[str, Any]:
    stated = {"from": sender, "via": via, "to": recipient, "purpose": purpose, "media": kind.stated}
    stated |= {"category": list(kind.categories), "detected": list(kind.detected)}
    stated["tool"] = min(kind.tool, key=lambda pattern: ("*" in pattern, -len(pattern)), default="").replace("*", "x")
    return {key: value for key, value in stated.items() if value}


async def _trial(tight: Engine, loose: Engine, access: Access) -> dict[str, Any] | None:
    """Look among the direct deliveries that the declarations allow for one that only `tight` denies."""
    rows = await access.matrix()
    for row in rows:
        kind, labels = row.kinds[0], (await tight.label(row.kinds[0]), row.label)
        trials = product(row.who[SEND], row.who[RECEIVE], row.label.purposes or [purpose_for(row.label)])
        for sender, recipient, purpose in islice(trials, 1 + MAX_TEAM_TRIALS // len(rows)):
            for engine, label in zip((tight, loose), labels, strict=True):
                path = PartPath(engine.policy.principal(sender), (), engine.policy.principal(recipient), purpose)
                if ((await engine.decide(label, path)).outcome == "denied") != (engine is tight):
                    break
            else:
                return _case(kind, sender, [], recipient, purpose)
    return None
