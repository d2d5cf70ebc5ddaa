"""Labels follow the data: what an agent takes on by reading, and what that asks of all that it then makes.

    taints = join((*taints, *taints_of(policy, label, origin, agent)))    for each item that the agent reads
    facts = facts._replace(claims=(*facts.claims, claim_of(taints)))      for each item that it emits

A taint only ever gets stricter in a join. It is lifted by `release_for` and `output_claim`, and by nothing else.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from partseal.model.errors import TooLarge
from partseal.model.formula import Formula, FormulaError, all_of, any_of, atom, parse, simplified
from partseal.model.label import FOLLOWING, Label, Taint
from partseal.model.part import Json
from partseal.model.principal import LEVELS, Principal
from partseal.policy.bounded import canonical
from partseal.policy.compiler import follows
from partseal.policy.language import Policy
from partseal.policy.releases import PREFIX, Release

__all__ = ["Release", "Taint", "claim_of", "join", "output_claim", "release_for", "taints_of"]

MAX_TAINTS = 128
MAX_TEXT = 16 << 10

_CACHE_ENTRIES = 1024
_NOTHING = Label()
_NOBODY = frozenset[str]()
_CLEARANCES = {atom("clearance", level): level for level in LEVELS[1:]}
_HIPAA = atom("certified", "hipaa")


@lru_cache(_CACHE_ENTRIES)
def taints_of(policy: Policy, label: Label, origin: Principal, reader: Principal) -> tuple[Taint, ...]:
    """Return what `reader` takes on by reading an item with this label from `origin`."""
    found = [*map(Taint.parse, label.taints), *_unexplained(policy, label)]
    for name in label.declarations:
        if declaration := policy.declarations.get(name):
            found.append(Taint(name, follows(declaration.following), _NOBODY))
    taken = []
    for declaration_name, asked, earlier in found:
        needs = _as_read_by(reader, asked)
        origins = [*map(policy.principal, earlier - {origin.name}), *([origin] if origin.known else [])]
        gate = _of_a_reader(needs)
        outsiders = (each.name for each in origins if not all(one.satisfied_by(each.attributes) for one in gate))
        taken.append(Taint(declaration_name, needs, frozenset(outsiders)))
    return join(taken)


def join(taints: Iterable[Taint]) -> tuple[Taint, ...]:
    """Return the taints in order, each once. Two that differ only in their origins keep those that both have."""
    return _join(tuple(taints))


@lru_cache(_CACHE_ENTRIES)
def _join(taints: tuple[Taint, ...]) -> tuple[Taint, ...]:
    origins: dict[tuple[str, Label], frozenset[str]] = {}
    for declaration, needs, its in taints:
        if needs != _NOTHING:
            origins[declaration, needs] = origins.get((declaration, needs), its) & its
    return tuple(sorted((Taint(*key, each) for key, each in origins.items()), key=lambda taint: taint.text))


def claim_of(taints: Iterable[Taint]) -> Label:
    """Return the claim for all that an agent with these taints emits. The engine refuses one that is too large."""
    return _claim(tuple(taints))


def disclosed(policy: Policy, service: Principal, tool: str | None) -> tuple[Taint, ...]:
    """Return what protects the stored data that this tool sends. Neither `derived` nor a release lifts that."""
    names = outlet.disclosed_by(tool) if tool and (outlet := policy.outlets.get(service.name)) else ()
    return join(Taint(name, _as_read_by(service, _declared(policy, [name])), _NOBODY) for name in names)


def release_for(
    policy: Policy, taints: Iterable[Taint], agent: Principal, value: Json
) -> tuple[Release, tuple[Taint, ...], Json] | None:
    """Return the release that a data value fits, the taints that are left, and the value in canonical form.

    Only that form may be sent, and the caller counts `bits` against the context's `budget`.
    """
    for release, left in _open_to(policy, tuple(taints), agent) if policy.releases else ():
        if release.fits(value):
            return release, left, canonical(value)
    return None


@lru_cache(_CACHE_ENTRIES)
def output_claim(policy: Policy, input_label: Label, transformer: str) -> tuple[Label, str | None]:
    """Return the claim for the output of a permitted job, and the name of the release if one applied."""
    names = {*input_label.declarations, *input_label.inherited}
    own = [each for each in policy.releases.values() if each.transformer == transformer and names & {*each.lifts}]
    if not own or input_label.end_to_end or input_label.own_readers:
        return input_label, None
    release = min(own, key=lambda each: (len(names - {*each.lifts}), each.name))
    kept = tuple(name for name in input_label.declarations if name not in release.lifts)
    declared = _declared(policy, kept)
    carried = (each for each in map(Taint.parse, input_label.taints) if each.declaration not in release.lifts)
    becomes = Taint(PREFIX + release.name, _implied(follows(release.becomes)), _NOBODY)
    taints = join([*carried, *_unexplained(policy, input_label), becomes])
    needs = _joined([declared, *(each.needs for each in taints)])._replace(readers=declared.readers, own_readers=False)
    claim = input_label._replace(
        **{field: getattr(needs, field) for field in FOLLOWING},
        declarations=kept,
        taints=tuple(each.text for each in taints),
        every_reader=tuple(sorted(_credentials(declared))) if taints else (),
        sealed=False,
        seal_to=None,
    )
    return claim, release.name


def with_taints(policy: Policy, label: Label, claims: Sequence[Label]) -> Label:
    """Return a label from Rego with what it does not work out, since that takes building formulas."""
    security = {text for claim in claims for text in claim.security}
    if policy.lifts_labels:
        # The join hides a sender's own `security` behind a declaration that asks the same, and that may be lifted.
        own = (_following(claim) for claim in claims if not (claim.declarations or claim.taints))
        security.update(Taint("", needs, _NOBODY).text for needs in own if needs != _NOTHING)
    taints = join(Taint.parse(text) for claim in claims for text in claim.taints)
    label = label._replace(taints=tuple(each.text for each in taints), security=tuple(sorted(security)))
    texts = (*label.taints, *label.security)
    if len(texts) > MAX_TAINTS or sum(len(text.encode()) for text in texts) > MAX_TEXT:
        raise TooLarge("label.too-large", "the part derives from too many differently protected parts")
    if not taints:
        return label
    needs = readers_of(label.taints, (*label.readers, *label.every_reader))
    return label._replace(
        sealed=label.end_to_end or bool(needs),
        seal_to=all_of(needs) if needs else None,
        emergency=label.emergency and _emergency(policy, label.emergency, taints),
    )


@lru_cache(_CACHE_ENTRIES)
def readers_of(taints: tuple[str, ...], own: tuple[Formula, ...] = ()) -> tuple[Formula, ...]:
    """Return what a reader must satisfy: `own`, and for each taint its needs or being one of its origins.

    Nobody has two names. So each need is written once, with the origins that every taint which asks it has.
    """
    exempt = {each: _NOBODY for formula in own for each in formula.conjuncts()}
    for taint in map(Taint.parse, taints):
        for need in (each for formula in _of_a_reader(taint.needs) for each in formula.conjuncts()):
            exempt[need] = exempt.get(need, taint.origins) & taint.origins
    for lower, higher in ((a, b) for rank, a in enumerate(_CLEARANCES) for b in [*_CLEARANCES][rank + 1 :]):
        if lower in exempt and higher in exempt and exempt[higher] <= exempt[lower]:
            del exempt[lower]
    groups: dict[frozenset[str], list[Formula]] = {}
    for need, origins in exempt.items():
        groups.setdefault(origins, []).append(need)
    gates = [any_of([all_of(needs), *(atom("id", name) for name in origins)]) for origins, needs in groups.items()]
    return simplified(all_of(gates)).conjuncts() if gates else ()


@lru_cache(_CACHE_ENTRIES)
def _claim(taints: tuple[Taint, ...]) -> Label:
    taints = join(taints)
    # Readers stay inside the taints, where each has its origins.
    needs = _joined([each.needs for each in taints])
    return needs._replace(readers=(), own_readers=False, taints=tuple(each.text for each in taints))


@lru_cache(_CACHE_ENTRIES)
def _open_to(policy: Policy, taints: tuple[Taint, ...], agent: Principal) -> list[tuple[Release, tuple[Taint, ...]]]:
    """Return each release by schema that would lift something, with what it leaves. Those that lift most come first."""
    found = []
    for release in policy.releases.values():
        lifted = [each for each in taints if each.declaration in release.lifts]
        if lifted and release.bits and agent.known and (not release.by or release.by.satisfied_by(agent.attributes)):
            origins = frozenset.intersection(*(each.origins for each in lifted))
            becomes = Taint(PREFIX + release.name, _as_read_by(agent, follows(release.becomes)), origins)
            left = join([*(each for each in taints if each not in lifted), becomes])
            found.append(((-len(lifted), release.bits, release.name), release, left))
    return [(release, left) for _, release, left in sorted(found, key=lambda each: each[0])]


def _unexplained(policy: Policy, label: Label) -> list[Taint]:
    """Return the sender's own `security`, and what the label asks beyond that, its declarations and its taints."""
    stated = [Taint.parse(text).needs for text in label.security]
    own = _joined([_declared(policy, label.declarations), *stated])
    known = _joined([own, *(Taint.parse(text).needs for text in label.taints)])
    # A taint lets its origins read, so it cannot explain what the label asks of every reader.
    credentials = {*label.every_reader} - {_HIPAA} if own.compliance else {*label.every_reader}
    levels = [level for each, level in _CLEARANCES.items() if each in credentials and _above(level, own)]
    levels += [label.confidentiality] if _above(label.confidentiality, known) else []
    # Without a record of which readers the sender named, it may have been any of them.
    unrecorded = label.own_readers and not any(each.own_readers for each in stated)
    readers = {*label.readers} - {*(() if unrecorded else own.readers)} | credentials - {_HIPAA, *_CLEARANCES}
    rest = Label(
        confidentiality=max(levels, key=LEVELS.index, default="public"),
        compliance=tuple(
            sorted({*label.compliance} - {*known.compliance} | ({"hipaa"} if _HIPAA in credentials else set()))
        ),
        no_cache=label.no_cache and not known.no_cache,
        nodes=tuple(sorted({*label.nodes} - {*known.nodes})),
        readers=tuple(sorted(readers)),
        end_to_end=label.end_to_end and (unrecorded or not own.end_to_end),
        purposes=None if label.purposes == known.purposes else label.purposes,
        every_access=label.every_access and not known.every_access,
    )
    return [Taint("", _following(each), _NOBODY) for each in (*stated, rest)]


def _emergency(policy: Policy, own: tuple[Formula, ...], taints: Iterable[Taint]) -> tuple[Formula, ...]:
    """Whoever breaks the glass must be able to read each input, or to break the glass on it."""
    formulas = {*own}
    for taint in taints:
        declaration = None if taint.needs.own_readers else policy.declarations.get(taint.declaration)
        if needs := readers_of((taint.text,)):
            glass = [declaration.emergency] if declaration and declaration.emergency else []
            try:
                formulas.add(parse(any_of([all_of(needs), *glass]).text))
            except FormulaError:
                return ()
    return tuple(sorted(formulas))


def _declared(policy: Policy, names: Iterable[str]) -> Label:
    return _joined([follows(policy.declarations[name]) for name in names if name in policy.declarations])


def _following(claim: Label) -> Label:
    """Return the fields that follow, of what no declaration asks."""
    needs = Label(**{field: getattr(claim, field) for field in FOLLOWING})
    return _implied(needs._replace(own_readers=bool(claim.readers) or claim.end_to_end))


def _as_read_by(reader: Principal, needs: Label) -> Label:
    if needs.end_to_end:
        readers = tuple(sorted({*needs.readers, atom("id", reader.name)}))
        needs = needs._replace(readers=readers, end_to_end=False, own_readers=True)
    return _implied(needs)


def _joined(labels: Sequence[Label]) -> Label:
    lists = [{*each.purposes} for each in labels if each.purposes is not None]
    joined = Label(
        confidentiality=max((each.confidentiality for each in labels), key=LEVELS.index, default="public"),
        compliance=tuple(sorted({name for each in labels for name in each.compliance})),
        no_cache=any(each.no_cache for each in labels),
        nodes=tuple(sorted({formula for each in labels for formula in each.nodes})),
        readers=tuple(sorted({formula for each in labels for formula in each.readers})),
        end_to_end=any(each.end_to_end for each in labels),
        own_readers=any(each.own_readers for each in labels),
        purposes=tuple(sorted(set.intersection(*lists))) if lists else None,
        every_access=any(each.every_access for each in labels),
    )
    return _implied(joined)


def _implied(needs: Label) -> Label:
    """Spell out what label.rego would add, so that equal needs are equal values."""
    if "hipaa" in needs.compliance:
        needs = needs._replace(confidentiality="high", every_access=True)
    return needs._replace(no_cache=True) if needs.confidentiality == "high" else needs


def _of_a_reader(needs: Label) -> list[Formula]:
    return [*needs.readers, *_credentials(_implied(needs))]


def _credentials(needs: Label) -> list[Formula]:
    clearance = [each for each, level in _CLEARANCES.items() if level == needs.confidentiality]
    return [*clearance, _HIPAA] if "hipaa" in needs.compliance else clearance


def _above(level: str, needs: Label) -> bool:
    return LEVELS.index(level) > LEVELS.index(needs.confidentiality)
