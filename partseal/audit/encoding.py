"""Turn an entry into the bytes that are stored and hashed.

This runs three times a call, so whatever repeats from call to call is encoded once and remembered.
"""

import time
import unicodedata
from collections.abc import Mapping
from functools import lru_cache
from hashlib import blake2b
from random import getrandbits
from threading import Lock
from typing import Any, TypeAlias

import orjson
from cachetools import FIFOCache, cached

from partseal.audit.entry import Entry, PartRecord
from partseal.audit.merkle import leaf_hash
from partseal.audit.terms import ANY_CAUSE, CONTEXT, MESSAGE, PART, PATIENT, RULE, SOURCE, UNSTATED, term, terms_of
from partseal.model.formula import Formula
from partseal.model.label import Label

VERSION = 1
MAX_TEXT = 1024

# Microseconds since the epoch, search terms, leaf hash, tag and body.
Row: TypeAlias = tuple[int, str, bytes, bytes, bytes]

_CACHED_BYTES = 1 << 20
_USUAL_SIZE = 4096
_HEAD = "event decision direction operation origin peer recipient next purpose rules policy shadow".split()  # noqa: SIM905


def content_digest(key: bytes, content: bytes) -> str:
    return _keyed(key, b"partseal content", content).hex()


def patient_token(patient_id: str) -> str:
    """Return what stands for a patient's id between nodes. It hides the id, but not from somebody who can guess it."""
    return blake2b(_normalised(patient_id), digest_size=16, person=b"partseal patient").hexdigest()


def patient_digest(key: bytes, token: str) -> str:
    """Return what a log stores of a patient's token."""
    return _keyed(key, b"partseal token", token.encode()).hex()


def patient_digests(key: bytes, patient_id: str) -> tuple[str, str]:
    """Return each digest that a log may hold for this patient: the first release made its own from the id itself."""
    return patient_digest(key, patient_token(patient_id)), _keyed(
        key, b"partseal patient", _normalised(patient_id)
    ).hex()


def _normalised(patient_id: str) -> bytes:
    return unicodedata.normalize("NFC", patient_id.strip()).encode(errors="surrogatepass")


def tag_of(key: bytes, leaf: bytes) -> bytes:
    """Return what shows that the node wrote an entry. Without it, a node would sign whatever was slipped in."""
    return _keyed(key, b"partseal entry", leaf)


def _keyed(key: bytes, purpose: bytes, data: bytes) -> bytes:
    hasher = _hasher(key, purpose).copy()
    hasher.update(data)
    return hasher.digest()


@lru_cache(maxsize=48)
def _hasher(key: bytes, purpose: bytes) -> blake2b:
    return blake2b(key=key, digest_size=16, person=purpose)


def time_of(audit_id: str) -> int:
    """Return the time, in microseconds, that an audit id starts with. ValueError if it is none."""
    if len(audit_id) != 22:
        raise ValueError("an audit id has 22 hex digits")
    return int(audit_id, 16) >> 32


class Encoder:
    def __init__(self, node: str, digest_key: bytes) -> None:
        self._node = node
        self._digest_key = digest_key

    def encode(self, entry: Entry, now: int | None = None) -> tuple[str, Row]:
        """Return a new audit id and the row. Text that JSON cannot hold is escaped; an outsize entry's is cut short."""
        now = now or time.time_ns() // 1000
        audit_id = f"{now << 32 | getrandbits(32):022x}"
        try:
            body, terms = self._serialise(entry, audit_id, now)
            unusual = len(body) > _USUAL_SIZE + MAX_TEXT * len(entry.parts)
        except (UnicodeEncodeError, orjson.JSONEncodeError):
            unusual = True
        if unusual:
            # A list of contexts that was cut short would lose links, so each is cut by itself.
            context = entry.context and " ".join(map(_sanitised, entry.context.split()))
            entry = _sanitised(entry)._replace(patient_id=entry.patient_id, context=context)
            body, terms = self._serialise(entry, audit_id, now)
        leaf = leaf_hash(body)
        return audit_id, (now, terms, leaf, tag_of(self._digest_key, leaf), body)

    def _serialise(self, entry: Entry, audit_id: str, now: int) -> tuple[bytes, str]:
        head, terms = _head(self._node, entry)
        fields: dict[str, Any] = {"id": audit_id, "time": now}
        if (message_id := entry.message_id) is not None:
            fields["message_id"] = message_id
            terms += " " + term(MESSAGE, message_id)
        if entry.task_id is not None:
            fields["task_id"] = entry.task_id
        patient = (
            entry.patient_digest
            if entry.patient_id is None
            else patient_digest(self._digest_key, patient_token(entry.patient_id))
        )
        if patient is not None:
            fields["patient"] = patient
            terms += " " + term(PATIENT, patient)
        if entry.context:
            fields["context"] = entry.context
            for context in entry.context.split():
                terms += " " + term(CONTEXT, context)
                if entry.circumstances.own_session and entry.circumstances.patient_unstated:
                    terms += " " + term(UNSTATED, context)
        if entry.derives_from:
            fields["derives_from"] = entry.derives_from
            for source in entry.derives_from:
                terms += " " + term(SOURCE, source)
        if entry.detail:
            fields["detail"] = dict(entry.detail)
        if entry.parts:
            fields["parts"] = parts = []
            for part in entry.parts:
                index, _, _, _, _, size, _, part_id, first, digest, _, redactions, why = part
                common, part_terms, _, _ = _part(part)
                if part_terms not in terms:
                    terms += part_terms
                encoded = common.copy()
                encoded["index"], encoded["size"] = index, size
                if part_id is not None:
                    encoded["part_id"] = part_id
                    terms += " " + term(PART, part_id)
                if first is not None:
                    encoded["first_message_id"] = first
                    if first != message_id:
                        terms += " " + term(MESSAGE, first)
                if digest is not None:
                    encoded["digest"] = digest
                if redactions:
                    encoded["redactions"] = redactions
                if why:
                    encoded["why"] = [cause._asdict() for cause in why]
                    terms += " " + term(RULE, ANY_CAUSE)
                parts.append(encoded)
        return head + orjson.dumps(fields)[1:], terms


@cached(
    FIFOCache(_CACHED_BYTES, getsizeof=lambda found: len(found[0])),
    key=lambda node, entry: (node, entry[:2], entry[4:13], entry.shadow, entry.circumstances),
    lock=Lock(),
)
def _head(node: str, entry: Entry) -> tuple[bytes, str]:
    """Return the start of an entry's JSON, with the fields that repeat from call to call, and their search terms."""
    fields = {"v": VERSION, "node": node} | {name: value for name in _HEAD if (value := getattr(entry, name))}
    fields |= {name: value for name, value in entry.circumstances._asdict().items() if value}
    return orjson.dumps(fields)[:-1] + b",", " ".join(sorted(terms_of(fields)))


@cached(
    FIFOCache(_CACHED_BYTES, getsizeof=lambda found: found[2]),
    # Hashing a label is slow, and the engine hands out the same few objects again and again.
    key=lambda part: (id(part.label), part.outcome, part.types, part.rules, part.origin, part.opened),
    lock=Lock(),
)
def _part(part: PartRecord) -> tuple[dict[str, Any], str, int, Label]:
    """Return a part's fields that repeat, their search terms and size, and the label, whose id must stay in use."""
    fields: dict[str, Any] = {"index": 0, "outcome": part.outcome, "label": part.label.as_dict()}
    fields |= {name: value for name in ("types", "rules", "origin", "opened") if (value := getattr(part, name))}
    part_terms = "".join(" " + each for each in sorted(terms_of({"parts": [fields]})))
    size = len(orjson.dumps(fields))
    fields["label"] = orjson.Fragment(orjson.dumps(fields["label"]))
    return fields, part_terms, size, part.label


def _sanitised(value: Any) -> Any:
    if isinstance(value, str):
        text = value[:MAX_TEXT].encode(errors="backslashreplace").decode()
        return text + "…" if len(value) > MAX_TEXT else text
    if isinstance(value, tuple) and not isinstance(value, Formula):
        items = [_sanitised(each) for each in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, Mapping):
        return {_sanitised(name): _sanitised(each) for name, each in value.items()}
    return str(value) if isinstance(value, int) and not -(2**63) <= value < 2**63 else value
