"""Search terms: short marks, derived from an entry, that let a query skip entries without reading them.

Terms can collide, so they only narrow a search. Whatever they find is checked against the entry itself.
"""

from collections.abc import Iterator, Mapping
from typing import Any
from zlib import crc32

from partseal.model.formula import fold

EVENT, DECISION, PRINCIPAL, MODALITY, RULE, MESSAGE, PATIENT, PART, CONTEXT, SOURCE, UNSTATED = "EDWLRMPTCSU"
ANY_CAUSE = "*"  # stands for a rule, whichever it is, that denied a part


def term(kind: str, value: str) -> str:
    # The kind is an upper-case letter and the rest is lower-case hex, so a term never matches across two others.
    return f"{kind}{crc32(value.encode()):08x}"


def terms_of(fields: Mapping[str, Any]) -> set[str]:
    return {term(kind, value) for kind, value in searchable(fields)}


def searchable(fields: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the kind and value of everything that a stored entry can be found by."""
    for kind, name in _OF_ENTRY:
        if name in fields:
            yield kind, fields[name]
    for name in ("on_behalf_of", "acted_by"):
        if name in fields:
            yield PRINCIPAL, fold(fields[name])
    for rule in fields.get("rules", ()):
        yield RULE, rule
    for context in fields.get("context", "").split():
        yield CONTEXT, context
        if "own_session" in fields and "patient_unstated" in fields:
            yield UNSTATED, context
    for audit_id in fields.get("derives_from", ()):
        yield SOURCE, audit_id
    for part in fields.get("parts", ()):
        for kind, name in _OF_PART:
            if name in part:
                yield kind, part[name]
        for rule in part.get("rules", ()):
            yield RULE, rule
        if "why" in part:
            yield RULE, ANY_CAUSE
        for declaration in part["label"].get("declarations", ()):
            yield MODALITY, fold(declaration)


_OF_ENTRY = (
    (EVENT, "event"),
    (DECISION, "decision"),
    (MESSAGE, "message_id"),
    (PATIENT, "patient"),
    *((PRINCIPAL, name) for name in ("origin", "peer", "recipient", "next")),
)
_OF_PART = ((PRINCIPAL, "origin"), (MESSAGE, "first_message_id"), (PART, "part_id"))
