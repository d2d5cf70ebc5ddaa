"""Ask Rego for labels and decisions, and remember the answers.

No rule is repeated here: this module turns values into Rego's input, and checks and turns back what it answers. An
error, a time-out, no answer or an answer of another shape raises Unavailable, and is never remembered.
"""

from __future__ import annotations

import asyncio
import json
from collections.abc import Iterable
from typing import Any, Protocol, get_args

import structlog

from partseal.model.errors import InputError, Malformed, TooLarge, Unavailable
from partseal.model.formula import MAX_LEAVES, Formula, FormulaError, all_of, parse
from partseal.model.label import Decision, Facts, Label, Outcome, PartPath, Taint
from partseal.model.principal import Principal
from partseal.policy.compiler import INDEX, circuit
from partseal.policy.embedded_rego import RESERVED, EmbeddedRego
from partseal.policy.following import readers_of, with_taints
from partseal.policy.language import Policy
from partseal.policy.team_types import RULE_NAME
from partseal.policy.turns import SharedCache, Turns

CACHE_ENTRIES = 8192
TIMEOUT = 10.0
MAX_VALUES = 4096
MAX_TEXT = 64 << 10

_Question = tuple[Label, PartPath, bool, bool, tuple[str, ...]]

_log = structlog.get_logger()


class Evaluator(Protocol):
    async def start(self) -> None: ...

    async def evaluate(self, entry_point: str, given: Any) -> Any:
        """Return the entry point's result, or None if it has none."""

    async def close(self) -> None: ...


async def start_engine(policy: Policy, opa_url: str | None = None) -> Engine:
    """Return an engine that has just answered. Raise InputError for Rego that does not run, Unavailable for no OPA."""
    if opa_url is None:
        return await Engine.start(policy, EmbeddedRego(policy.rego))
    from partseal.policy.opa import OpaServer

    return await Engine.start(policy, OpaServer(policy.rego, opa_url))


class Engine:
    """One policy's labels and decisions. An answer is remembered under the whole of what Rego was asked."""

    def __init__(self, policy: Policy, evaluator: Evaluator) -> None:
        self.policy = policy
        self.evaluator = evaluator
        self._fingerprint = json.loads(policy.rego[INDEX])["fingerprint"]
        self._labels: SharedCache[Facts, Label] = SharedCache(CACHE_ENTRIES)
        self._decisions: SharedCache[_Question, Decision] = SharedCache(CACHE_ENTRIES)
        # The embedded engine answers one question at a time, and a server several.
        self._turns = Turns(1 if isinstance(evaluator, EmbeddedRego) else 8)

    @classmethod
    async def start(cls, policy: Policy, evaluator: Evaluator) -> Engine:
        engine, stranger = cls(policy, evaluator), Principal("", known=False)
        try:
            await evaluator.start()
            try:
                await engine.decide(Label(), PartPath(stranger, (), stranger))
            except Unavailable:
                if not isinstance(evaluator, EmbeddedRego):
                    raise
                raise InputError("the Rego fails on a trial decision") from None
        except BaseException as error:
            await evaluator.close()
            if type(error) is InputError and policy.team_modules:
                names = ", ".join(module.name for module in policy.team_modules.values())
                raise InputError(f"{policy.source.place('rego')}: {error}; see {names}") from None
            raise
        return engine

    async def label(self, facts: Facts) -> Label:
        """Return what the part needs. Raise TooLarge if that is more than a ciphertext's formula can say."""
        if (label := self.known_label(facts)) is not None:
            return label
        async with self._turns.next():
            if (label := self.known_label(facts)) is None:
                answer, small = await self._ask("label", "label", facts_input(facts))
                label = _fitting(with_taints(self.policy, _label(answer), facts.claims))
                if small:
                    self._labels.keep(facts, label)
        return label

    async def decide(
        self, label: Label, path: PartPath, size: int = 0, blocked: bool = False, *, took: tuple[str, ...] = ()
    ) -> Decision:
        """Return the decision for a label that `label` gave.

        `took` holds the part's own types. A transformer with no `produces` is held to them; without them, it is held
        to the types of the declarations that it takes.
        """
        key = _question(label, path, size, blocked, took)
        if (decision := self._decisions.get(key)) is not None:
            return decision
        async with self._turns.next():
            if (decision := self._decisions.get(key)) is None:
                answer, small = await self._ask("decide", "decision", path_input(*key))
                decision = _decision(answer)
                if small:
                    self._decisions.keep(key, decision)
        return decision

    def known_label(self, facts: Facts) -> Label | None:
        """Return what `label` would, if that is remembered."""
        return self._labels.get(facts)

    def known_decision(
        self, label: Label, path: PartPath, size: int = 0, blocked: bool = False, took: tuple[str, ...] = ()
    ) -> Decision | None:
        """Return what `decide` would, if that is remembered."""
        return self._decisions.get(_question(label, path, size, blocked, took))

    async def close(self) -> None:
        await self.evaluator.close()

    async def _ask(self, entry_point: str, field: str, given: dict[str, Any]) -> tuple[Any, bool]:
        """Also say whether the question is small enough to remember, which bounds the caches in bytes."""
        text = json.dumps(given, ensure_ascii=False)
        if len(text) > MAX_TEXT or text.count(",") > MAX_VALUES:
            raise TooLarge("label.too-large", "the part's labels and path are too large to decide on")
        if RESERVED.search(text):
            raise Malformed("label.malformed", "a purpose, category or attribute holds a Unicode noncharacter")
        try:
            async with asyncio.timeout(TIMEOUT):
                result = await self.evaluator.evaluate(entry_point, given)
        except Exception as error:
            # Only the type is logged: an engine's message may quote its input.
            _log.warning("policy engine failed", entry_point=entry_point, error=type(error).__name__)
            raise _no_answer() from None
        if not isinstance(result, dict) or result.get("fingerprint") != self._fingerprint:
            raise _no_answer()
        return result.get(field), len(text) <= MAX_TEXT // 8


def facts_input(facts: Facts) -> dict[str, Any]:
    # What a claim says of sealing is worked out afresh, and its taints are joined by `with_taints`.
    claims = [
        claim._replace(sealed=False, seal_to=None, taints=(), security=()).as_dict()
        | ({"derived": True} if claim.taints else {})
        for claim in facts.claims
    ]
    return {**facts._asdict(), "claims": claims}


def path_input(label: Label, path: PartPath, oversize: bool, blocked: bool, took: tuple[str, ...]) -> dict[str, Any]:
    needs = label._asdict()
    del needs["max_size"], needs["emergency"], needs["seal_to"], needs["taints"], needs["security"]
    needs |= {
        "derived": bool(label.taints),
        "inherited": label.inherited_restricted,
        "inherited_readers": readers_of(label.taints),
        "inherited_own_readers": any(Taint.parse(text).needs.own_readers for text in label.taints),
    }
    for key in ("senders", "nodes", "readers", "every_reader", "inherited_readers"):
        needs[key] = [circuit(each) for each in needs[key]]
    needs["regions"] = {}
    for kind, readers in label.regions:
        needs["regions"].setdefault(kind, []).append(circuit(readers))
    return {
        **path._asdict(),
        "label": needs,
        "sender": _principal(path.sender),
        "nodes": [_principal(node) for node in path.nodes],
        "recipient": _principal(path.recipient),
        "transform": path.transform and {**path.transform._asdict(), "took": took},
        "oversize": oversize,
        "blocked": blocked,
    }


def sealable(formulas: Iterable[Formula]) -> Formula:
    """Return the conjunction, or raise TooLarge if another node's parser would refuse it."""
    try:
        return parse(all_of(formulas).text)
    except FormulaError as error:
        raise TooLarge("label.too-large", f"the part's readers cannot be sealed together: {error}") from None


def _principal(principal: Principal) -> dict[str, Any]:
    return {"attributes": sorted(principal.attributes), "known": principal.known}


def _label(answer: Any) -> Label:
    if not isinstance(answer, dict) or answer.keys() != {*Label._fields} - {"taints", "security"}:
        raise _no_answer()
    # A null is left out only where it means "no limit"; anywhere else it fails as a wrong type.
    fields = {key: value for key, value in answer.items() if value is not None or key not in ("purposes", "max_size")}
    try:
        seal_to = Label.from_dict({"readers": fields.pop("seal_to")}).readers
        label = Label.from_dict(fields)
    except Malformed:
        raise _no_answer() from None
    return label._replace(seal_to=all_of(seal_to) if seal_to else None)


def _fitting(label: Label) -> Label:
    seal_to = [label.seal_to] if label.seal_to else []
    if label.regions:
        # A patch is sealed to the part's formula and to those of every region that it lies in.
        sealable([*seal_to, *(readers for _, readers in label.regions)])
    if any(sum(1 for each in group for _ in each.leaves()) > 4 * MAX_LEAVES for group in (label.nodes, label.senders)):
        raise TooLarge("label.too-large", f"the part's nodes or senders have over {4 * MAX_LEAVES} attributes")
    return label._replace(seal_to=sealable(seal_to) if seal_to else None)


def _decision(answer: Any) -> Decision:
    if not isinstance(answer, dict) or answer.keys() != {*Decision._fields}:
        raise _no_answer()
    outcome, rules, obligations, regions = (answer[key] for key in Decision._fields)
    if not all(isinstance(each, list) for each in (rules, obligations, regions)):
        raise _no_answer()
    if outcome not in get_args(Outcome) or (outcome == "denied") != bool(rules):
        raise _no_answer()
    if not all(isinstance(each, str) for each in obligations + regions):
        raise _no_answer()
    # A team's rule can compute any value, and a rule's name goes into logs, metrics and replies.
    names = {rule if isinstance(rule, str) and RULE_NAME.fullmatch(rule) else "team.denied" for rule in rules}
    return Decision(outcome, tuple(sorted(names)), tuple(sorted(obligations)), tuple(sorted(regions)))


def _no_answer() -> Unavailable:
    return Unavailable("engine.unavailable", "the policy engine gave no usable answer")


def _question(label: Label, path: PartPath, size: int, blocked: bool, took: tuple[str, ...]) -> _Question:
    return label, path, label.max_size is not None and size > label.max_size, blocked, took
