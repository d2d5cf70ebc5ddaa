"""What the logs show to have passed, reduced to what a policy decides by. It holds no content."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from partseal.audit.records import Record, types_of
from partseal.model.errors import Malformed
from partseal.model.label import UNSTATED, Taint
from partseal.policy.traffic import Flow, Step, Traffic

_ANY_CONTEXT = "*"
_ELSEWHERE = ""  # seen in another log than the agent's own, which does not know its contexts
_PASSED = ("readable", "denied", "sealed", "transform")  # in an entry that passed, shadow mode let a denied part go


def traffic_of(records: Iterable[Record], policy_digest: str) -> Traffic:
    """`records` are decisions. One that was made under the policy with this digest needs no second look if it held."""
    sizes: dict[Flow, int] = {}
    unknown, known, rules, logged, handed_to = (set[str]() for _ in range(5))
    read: dict[str, dict[str, set[Step]]] = defaultdict(lambda: defaultdict(set))  # by agent and context
    sent: dict[str, dict[str, set[Step]]] = defaultdict(lambda: defaultdict(set))
    count = 0
    for record in records:
        fields = record.fields
        if not (record.passed and fields.get("origin") and fields.get("recipient")):
            continue
        count, node, is_current = count + 1, fields["node"], fields.get("policy") == policy_digest
        rules.update(record.rules if fields.get("shadow") else ())
        logged.add(node)
        handed_to.add(fields.get("next", ""))
        for flow, size in _flows(record, is_current):
            sizes[flow] = max(size, sizes.get(flow, 0))
            (known if is_current and "principal.unknown" not in record.rules else unknown).update(flow.names)
            if flow.outcome != "readable":
                continue
            for agent, side in ((flow.recipient, read), (flow.origin, sent)):
                for context in (fields.get("context") or _ANY_CONTEXT).split() if agent == node else [_ELSEWHERE]:
                    side[agent][context].update(flow.steps)
    onward: dict[Step, set[Step]] = defaultdict(set)
    for agent in logged:
        anywhere, everywhere = sent[agent].get(_ANY_CONTEXT, set()), _union(sent[agent], but=_ELSEWHERE)
        for context, steps in read[agent].items():
            for step in steps if context != _ELSEWHERE else ():
                onward[step] |= everywhere if context == _ANY_CONTEXT else anywhere | sent[agent].get(context, set())
    # A node whose own log is not here may have put anything that it read into anything that it sent.
    for agent in handed_to - logged:
        for step in _union(read[agent]):
            onward[step] |= _union(sent[agent])
    return Traffic(count, sizes, dict(onward), frozenset(unknown - known), frozenset(rules))


def _flows(record: Record, is_current: bool) -> Iterator[tuple[Flow, int]]:
    fields = record.fields
    sender, recipient = fields["origin"], fields["recipient"]
    between = {fields["node"], fields.get("peer", ""), fields.get("next", "")} - {sender, recipient, ""}
    leg = Flow(sender, recipient, (), tuple(sorted(between)), fields.get("purpose"), (*fields.get("destinations", ()),))
    # Ordinary metadata is not listed, and any message may have had some.
    yield leg._replace(types=("text/plain",), is_aside=True), 0
    # A2A's operations are the ones with capitals.
    to_a_service = record.direction == "request" and not fields.get("operation", "A")[0].isupper()
    for part in record.parts:
        if part["outcome"] in _PASSED:
            origin, types = part.get("origin", sender), types_of(part)
            flow = leg._replace(
                origin=origin,
                types=tuple(each for each in types if each != UNSTATED or len(types) == 1),
                purpose=leg.purpose if origin == sender else None,
                outcome="readable" if part["outcome"] == "denied" else part["outcome"],
                is_fetched=to_a_service and "text/uri-list" in types,
                declarations=(*part["label"].get("declarations", ()),),
                taints=(*_taints(part["label"]),),
                in_doubt=part["outcome"] == "denied" or not is_current,
            )
            yield flow, part.get("size", 0)


def _taints(label: dict[str, Any]) -> Iterator[tuple[str, frozenset[str]]]:
    for text in label.get("taints", ()):
        with suppress(Malformed):  # the log cuts a very long one short
            taint = Taint.parse(text)
            yield taint.declaration, taint.origins


def _union(by_context: dict[str, set[Step]], but: str | None = None) -> set[Step]:
    return {step for context, steps in by_context.items() if context != but for step in steps}
