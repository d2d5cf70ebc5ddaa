"""Draft a policy that allows the traffic that was seen, and little else.

Each sender gets declarations for the types that it sent, with the readers that got them. The present policy's own
declarations stay beside those, so their filters still apply: each covers only the types that were seen, and is
loosened only where it would have denied something.
"""

import hashlib
import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from partseal.content.sniffing import falls_under
from partseal.content.text_formats import RECOGNISED
from partseal.model.errors import InputError
from partseal.model.formula import Formula, all_of, any_of, atom, fold
from partseal.model.label import PartPath
from partseal.model.part import Part
from partseal.model.principal import Principal
from partseal.policy import grammar
from partseal.policy.attributes import principal_from
from partseal.policy.destinations import PUBLIC
from partseal.policy.document import shown
from partseal.policy.engine import Engine
from partseal.policy.language import Policy, parse_policy
from partseal.policy.loosening import FOLLOWING, Seen, loosened
from partseal.policy.source import BadValue
from partseal.policy.traffic import Flow, Step, Traffic

_MOST_NAMED = 12  # formulas are joined, and have room for 64 attributes; more principals than this share one
_GROUP = "seen-group"
_LIFTED = {
    *("part.undeclared", "principal.unknown", "sender.not-allowed", "reader.not-allowed", "purpose.not-allowed"),
    *("node.not-allowed", "node.not-certified", "node.caches", "part.too-large"),
}
_PLAIN = re.compile(r"[a-z][a-z0-9/+.-]*")
_CONSTANTS = ("true", "false", "null", "yes", "no", "on", "off", "y", "n")


class Draft(NamedTuple):
    text: str
    policy: Policy
    notes: list[str]  # what a reviewer must look at. They are in the text too


async def draft(engine: Engine, traffic: Traffic) -> Draft:
    """`engine` has the present policy. Raise InputError if what was seen does not fit into a policy's limits."""
    drafting = _Drafting(engine, traffic)
    document = await drafting.document()
    notes = [shown(each, 400) for each in drafting.notes]
    head = f"Drafted from {traffic.decisions:,} decisions. It allows whatever happened, leaks included, so review it."
    text = "".join(f"# {line}\n" for line in (head, *(f"- {each}" for each in notes))) + _yaml(document)
    try:
        checked = parse_policy(_yaml(document | {"rego": []}).encode(), "the draft", _no_file)
    except InputError as error:
        raise InputError(f"what was seen does not fit into one policy; try a later --since\n{error}") from None
    return Draft(text, checked, notes)


class _Drafting:
    def __init__(self, engine: Engine, traffic: Traffic) -> None:
        self._engine, self._policy, self._traffic = engine, engine.policy, traffic
        self._old: dict[str, Any] = self._policy.source.shaped(grammar.PolicyFile)
        self._principals = {name: dict(each or {}) for name, each in _by_word(self._old, "principals").items()}
        self._declarations: dict[str, dict[str, Any]] = {}
        self._takes: dict[str, set[str]] = defaultdict(set)
        self.notes: list[str] = []
        self._flows = self._usable(traffic.flows)
        self._names = {name for flow in self._flows for name in flow.names}
        # Metadata needs no declaration, but one that it has now must go on guarding it.
        declared = [pattern for each in self._policy.declarations.values() for pattern in each.match.media]
        self._types = sorted(
            {each for flow in self._flows for each in flow.types if not flow.is_aside or falls_under(each, declared)}
        )

    async def document(self) -> dict[str, Any]:
        if new := sorted((self._names & {*self._traffic.unknown}) - {*self._principals}):
            self._principals |= {name: {} for name in new}
            self.notes.append(f"new principals, with no attributes: {', '.join(new[:20])}{', ...' * (len(new) > 20)}")
        for name, keys in _by_word(self._old, "modalities").items():
            await self._keep(name, keys)
        kept = [each["match"]["media"] for each in self._declarations.values()]
        self._limit_senders([each for each in self._types if any(falls_under(each, media) for media in kept)])
        self._limit_readers()
        if still := sorted(self._traffic.shadowed - _LIFTED):
            self.notes.append(f"still refused, since the log does not show what would allow it: {', '.join(still)}")
        if self._old.get("rego"):
            self.notes.append("it names your Rego files, so keep it beside them")
        rest = {key: value for key, value in self._old.items() if key not in ("version", "definitions")}
        first = {"version": 1, "principals": self._principals, "modalities": self._declarations}
        return first | rest | first | self._referring()

    def _usable(self, flows: Mapping[Flow, int]) -> dict[Flow, int]:
        """Callers choose types and purposes. One that is no such thing, or that a filter finds, stays out."""
        usable: dict[Flow, int] = {}
        fits = {each: self._fits(each, _exact_type) for flow in flows for each in flow.types}
        named = {each: each in self._principals or _is_name(each) for flow in flows for each in flow.names}
        for flow, size in flows.items():
            if all(map(fits.__getitem__, flow.types)) and all(map(named.__getitem__, flow.names)):
                purpose = fold(flow.purpose.strip()) if flow.purpose else None
                flow = flow._replace(purpose=purpose if purpose and self._fits(purpose, grammar.word) else None)
                usable[flow] = max(size, usable.get(flow, 0))
        if not (all(fits.values()) and all(named.values())):
            self.notes.append("some traffic is left out, since its type or a name cannot stand in a policy")
        return usable

    def _fits(self, text: str, read: Callable[[str], str]) -> bool:
        with suppress(BadValue, InputError):
            _, blocked, count = self._policy.content.filter(Part("text", text), tuple(self._policy.filters))
            return read(text) == text and not (blocked or count or "[redacted]" in text)
        return False

    async def _keep(self, name: str, keys: dict[str, Any]) -> None:
        patterns, disclosed = self._policy.declarations[name].match.media, self._disclosed()
        media = {each for each in self._types if falls_under(each, patterns)}
        # A format that is recognised inside text must stay declared, or it would pass as plain text.
        media |= {each for each in patterns if falls_under(each, self._types) or each in RECOGNISED}
        if not (media or name in disclosed):
            self.notes.append(f"{name} is gone, since nothing of its types was seen")
            return
        own = [each for flow in self._flows if flow.in_doubt and name in flow.declarations for each in self._seen(flow)]
        changed = await loosened(self._engine, keys, own, self._naming)
        derived = [
            each._replace(reads=each.reads and each.path.recipient.name not in origins)
            for flow in self._flows
            for declaration, origins in flow.taints
            if flow.in_doubt and declaration == name
            for each in self._seen(flow)
        ]
        following = changed.get("derived", {key: value for key, value in changed.items() if key in FOLLOWING})
        if isinstance(following, dict):
            wider = await loosened(self._engine, following, derived, self._naming)
            changed |= {"derived": wider or "none"} if wider != following else {}
        if different := sorted(key for key in {*keys, *changed} if keys.get(key) != changed.get(key)):
            self.notes.append(f"LOOSENED {name}, which denied some of it: see its {', '.join(different)}")
        self._declarations[name] = changed | {"match": keys["match"] | {"media": sorted(media or patterns)}}

    def _limit_senders(self, types: list[str]) -> None:
        """A kept declaration declares its types for every sender."""
        groups: dict[str, list[str]] = defaultdict(list)
        for each in types:
            senders = {flow.origin for flow in self._flows if _is_under(flow, each)}
            groups[str(self._naming(map(self._who, senders)))].append(each)
        for senders_text, media in groups.items():
            self._add("senders", media, {"match": {"media": media}, "senders": senders_text})

    def _limit_readers(self) -> None:
        by_origin: dict[str, list[Flow]] = defaultdict(list)
        for flow in self._flows:
            by_origin[flow.origin].append(flow)
        for origin, flows in sorted(by_origin.items()):
            groups: dict[str, tuple[dict[str, Any], list[str]]] = {}
            for each in self._types:
                if under := [flow for flow in flows if _is_under(flow, each)]:
                    keys = self._needs(origin, under, by_origin)
                    groups.setdefault(repr(keys), (keys, []))[1].append(each)
            for keys, media in groups.values():
                match = {"from": atom("id", origin).text, "media": media}
                self._add(f"from-{origin}", media, {"match": match, **keys}, origin)

    def _needs(self, origin: str, flows: list[Flow], by_origin: Mapping[str, list[Flow]]) -> dict[str, Any]:
        steps = {step for flow in flows if flow.outcome == "readable" for step in flow.steps}
        keys: dict[str, Any] = {}
        if readers := self._naming(self._readers(steps) or [self._who(origin)]):
            keys["readers"] = readers.text
        if None not in (purposes := {flow.purpose for flow in flows}):
            keys["purposes"] = sorted(map(str, purposes))
        went = _closure(steps, lambda step: self._traffic.onward.get(step, ()))
        could = _closure(
            steps, lambda step: (each for flow in by_origin.get(step.recipient, ()) for each in flow.steps)
        )
        # Where labels would hold nothing back, they need not follow.
        allowed = {self._who(origin), *self._readers(went)}
        onward = None if allowed.issuperset(self._readers(could)) else self._naming(allowed)
        return keys | ({"derived": {"readers": onward.text} if onward else "none"} if keys or onward else {})

    def _add(self, stem: str, media: list[str], keys: dict[str, Any], origin: str | None = None) -> None:
        stem = f"{stem[:60].strip()}-{media[0].partition('/')[2][:30]}"
        names = (stem if number == 1 else f"{stem}-{number}" for number in range(1, len(self._declarations) + 2))
        name = next(each for each in names if each not in self._declarations)
        self._declarations[name] = keys
        for flow in self._flows:
            if (
                flow.outcome == "transform"
                and origin in (None, flow.origin)
                and any(_is_under(flow, each) for each in media)
            ):
                self._takes[flow.recipient].add(name)

    def _referring(self) -> dict[str, Any]:
        """Return the sections that name declarations, without those that are gone."""

        def left(names: list[str]) -> list[str]:
            return [each for each in map(grammar.word, names) if each in self._declarations or each in released]

        released: set[str] = set()
        releases = {name: each | {"from": left(each["from"])} for name, each in _by_word(self._old, "releases").items()}
        releases = {name: each for name, each in releases.items() if each["from"]}
        released = {f"release:{name}" for name in releases}
        transformers = {
            name: each | {"takes": [*left(each["takes"]), *sorted(self._takes[name])]}
            for name, each in _by_word(self._old, "transformers").items()
        }
        transformers = {name: each for name, each in transformers.items() if each["takes"]}
        if self._takes.keys() & transformers.keys() and any(self._takes.values()):
            self.notes.append("the log does not tie a transformer's output to its input, so test those jobs")
        releases = {
            name: each
            for name, each in releases.items()
            if "transformer" not in each or grammar.word(each["transformer"]) in transformers
        }
        return {
            key: value for key, value in (("transformers", transformers), ("releases", releases)) if key in self._old
        }

    def _disclosed(self) -> set[str]:
        return {
            name for outlet in self._policy.outlets.values() for names in outlet.discloses.values() for name in names
        }

    def _seen(self, flow: Flow) -> Iterator[Seen]:
        sender, recipient, *nodes = map(self._who, flow.names)
        reads, size = flow.outcome == "readable", self._flows[flow]
        yield Seen(PartPath(sender, (*nodes, *[recipient] * (not reads)), recipient, flow.purpose), reads, size)
        for each in (*flow.destinations, *[PUBLIC.name] * (flow.is_fetched and bool(flow.taints))):
            yield Seen(PartPath(sender, (*nodes,), self._destination(flow.recipient, each), flow.purpose), True, size)

    def _readers(self, steps: Iterable[Step]) -> list[Principal]:
        return [
            who
            for step in steps
            if step.recipient in self._names
            for who in (
                self._who(step.recipient),
                *(self._destination(step.recipient, each) for each in step.destinations),
            )
        ]

    def _who(self, name: str) -> Principal:
        return self._policy.principals.get(name) or principal_from(name, {})

    def _destination(self, service: str, pattern: str) -> Principal:
        listed = outlet.destinations if (outlet := self._policy.outlets.get(service)) else ()
        return next((who for _, who in listed if who.name == pattern), PUBLIC)

    def _naming(self, principals: Iterable[Principal]) -> Formula | None:
        ids, others = set[str](), list[Formula]()
        for who in set(principals):
            held = [each.split(":", 1) for each in who.attributes - {"clearance:public"}]
            if not held:
                return None
            own = {value for kind, value in held if kind == "id"}
            ids |= own
            others += [] if own else [all_of(atom(*each) for each in held)]
        if len(listed := sorted(ids & self._principals.keys())) > _MOST_NAMED:
            group = hashlib.sha256("\0".join(listed).encode()).hexdigest()[:12]
            for name in listed:
                self._principals[name][_GROUP] = sorted({*self._principals[name].get(_GROUP, ()), group})
            ids, others = ids - {*listed}, [*others, atom(_GROUP, group)]
        return any_of([*(atom("id", each) for each in ids), *others])


def _by_word(document: Mapping[str, Any], section: str) -> dict[str, Any]:
    return {grammar.word(name): each for name, each in document.get(section, {}).items()}


def _is_under(flow: Flow, media_type: str) -> bool:
    return any(falls_under(each, [media_type]) for each in flow.types)


def _closure(steps: set[Step], after: Callable[[Step], Iterable[Step]]) -> set[Step]:
    found, waiting = set(steps), list(steps)
    while waiting:
        waiting += (new := {*after(waiting.pop())} - found)
        found |= new
    return found


def _exact_type(text: str) -> str:
    """A part may state `text/*`, which in a policy would stand for every text."""
    return "" if "*" in text else grammar.media(text)


def _is_name(text: str) -> bool:
    with suppress(InputError):
        return principal_from(text, {}).name == text
    return False


def _no_file(name: str) -> tuple[bytes, object]:
    raise InputError(f"{name} is not at hand")


def _yaml(document: Mapping[str, Any]) -> str:
    writer, text = YAML(), io.StringIO()
    writer.default_flow_style, writer.width = None, 2**20
    writer.dump(_quoted(document), text)
    return text.getvalue()


def _quoted(value: Any) -> Any:
    """In quotes, a text is never read as a number, a flag or a list of several."""
    if isinstance(value, Mapping):
        # Even in quotes, the key << merges. Spaces around a name are dropped when it is read.
        return {_quoted("<< " if key == "<<" else key): _quoted(each) for key, each in value.items()}
    if isinstance(value, list):
        return [*map(_quoted, value)]
    if isinstance(value, str) and (not _PLAIN.fullmatch(value) or value in _CONSTANTS):
        return DoubleQuotedScalarString(value)
    return value
