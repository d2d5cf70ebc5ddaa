"""Why something was refused, in words. The page and `audit trace` both ask here.

A node records the cause of each denial with the part: who fails what, and the policy's lines at that moment. So a
later policy never changes the answer. Where an entry has no cause, the words say only what its rule means.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from partseal.audit import terms
from partseal.audit.outcomes import FAILURES, Step
from partseal.audit.query import Filter
from partseal.audit.records import Record, name_of

_OF_THE_POLICY = {
    "part.undeclared": "no declaration of the policy matches its type",
    "category.undeclared": "it states a category that the policy does not have for it",
    "principal.unknown": "the policy does not know the sender, the recipient or a node",
    "sender.not-allowed": "its sender may not send this kind of part",
    "purpose.not-allowed": "the purpose is missing, is not allowed, or is not the one that the data was given for",
    "node.not-allowed": "a node on the way may not carry it",
    "node.not-certified": "a node on the way lacks the certification that it needs",
    "node.caches": "a node on the way caches, and the part is no-cache",
    "reader.not-allowed": "one who would get it may not read it",
    "content.blocked": "a filter with `action: block` found something",
    "part.too-large": "it is larger than is allowed",
    "transform.not-permitted": "the transformer may not do this job, or its output is not what was permitted",
}
_OF_A_PART = {
    **_OF_THE_POLICY,
    "label.lowered": "once it was open, it needed more protection than its sender's label gave it",
    "part.sealed": "it is sealed for somebody else, and the recipient is no relay",
    "part.unopenable": "this node's keys do not fit it",
    "part.unreadable": "it must be searched, and could not be read",
    "part.missing": "it did not arrive with the rest of its message",
    "part.withheld": "an earlier node kept it back",
    "picture.metadata": "its metadata must be stripped, and could not be",
    "reference.unknown": "it refers to content that this node never saw",
    "route.none": "no path to the recipient is both known and allowed",
}
_MEANINGS = {
    **_OF_A_PART,
    "alert.undelivered": "the alert could not be raised, so no key was released",
    "audit.unavailable": "the node could not write its log, so it forwarded nothing",
    "emergency.not-allowed": "this principal may not break the glass on this part",
    "emergency.not-needed": "the part is not sealed",
    "engine.unavailable": "the policy engine gave no answer, so nothing was allowed",
    "identity.missing": "the caller showed no certificate or token",
    "keys.stale": "the node had not heard from the authority for too long",
    "message.expired": "the message was too old, or was meant to last too long",
    "message.replayed": "this message had been seen before",
    "message.tampered": "the message was changed on the way",
    "part.tampered": "it was changed after it was signed",
    "policy.refused": "the new policy could not be used, so the last good one stayed in force",
    "policy.waiting": "the new policy is weaker, and waits for `partseal policy apply`",
    "principal.revoked": "a principal on the path, or its certificate, has been revoked",
    "rate.exceeded": "the caller was past its rate",
    "route.unreachable": "a node was down, and no other allowed path was left",
    "sender.not-spoken-for": "a node signed for a peer that it may not speak for",
    "signature.invalid": "a signature did not hold",
    "task.not-found": "the task does not exist, or is somebody else's",
    "upstream.unreachable": "the agent or the next node could not be reached",
    "upstream.timeout": "the agent or the next node did not answer in time",
}
# Most other rules are a subject and a fault, such as `token.expired`.
_FAULTS = {
    "malformed": "could not be read, or could be read in two ways",
    "invalid": "was not valid",
    "expired": "had expired",
    "revoked": "had been revoked",
    "untrusted": "was not from a trusted source",
    "reused": "had been used before",
    "missing": "was missing",
    "unknown": "was not known to this node",
    "not-yours": "was somebody else's",
    "too-large": "was past a limit of size",
    "too-long": "was past a limit of length",
    "too-deep": "was nested too deeply",
    "too-slow": "took too long",
    "busy": "had no room for more work",
    "failed": "failed",
    "unavailable": "could not be used at that time",
}


class Refusal(NamedTuple):
    rule: str
    part: str | None  # its place and kind, or None for the message as a whole
    text: str
    lines: list[str]  # of the policy as it stood then, each after its file, line and column
    lacks_line: bool  # the rule is one of the policy's, but the entry does not say which line

    def __str__(self) -> str:
        note = ". The entry does not record the policy's line" if self.lacks_line else ""
        return f"{self.part + ': ' if self.part else ''}{self.text} ({self.rule}){note}"


def refusals_of(step: Step) -> list[Refusal]:
    """Return why the entry's message or any of its parts was refused at this node, or would be outside shadow mode."""
    return [each for record in (step.record, step.refusal) if record for each in _refusals(record)]


def went_wrong(step: Step) -> bool:
    return step.status in FAILURES or bool(step.record.rules or step.withheld)


def only_refusals(wanted: Filter) -> Filter:
    """Widen a search for denials to the allowed messages that had a part withheld."""
    if wanted.decision != "deny" or wanted.any_of is not None:
        return wanted
    marks = {(terms.DECISION, "deny"), *((terms.RULE, rule) for rule in (terms.ANY_CAUSE, *_OF_A_PART))}
    return wanted._replace(decision=None, any_of=frozenset(marks))


def _refusals(record: Record) -> Iterator[Refusal]:
    named = set()
    for part in record.parts:
        causes = {each["rule"]: each for each in part.get("why", ())}
        for rule in dict.fromkeys((*part.get("rules", ()), *causes)):
            named.add(rule)
            yield _refusal(rule, f"part {part['index']}, {name_of(part) or 'of no known type'}", causes.get(rule, {}))
    yield from (_refusal(rule, None, {}) for rule in record.fields.get("rules", ()) if rule not in named)


def _refusal(rule: str, part: str | None, cause: dict[str, Any]) -> Refusal:
    text, lines = cause.get("text") or meaning(rule), cause.get("lines", [])
    return Refusal(rule, part, text, lines, rule in _OF_THE_POLICY and not (cause.get("text") or lines))


def meaning(rule: str) -> str:
    subject, _, fault = rule.partition(".")
    if rule in _MEANINGS:
        return _MEANINGS[rule]
    if subject == "team":
        return "a team's own Rego denies it"
    if fault == "too-many":
        return f"there were too many {subject.removesuffix('s')}s"
    return f"the {subject} {_FAULTS[fault]}" if fault in _FAULTS else "the entry records only the rule's name"
