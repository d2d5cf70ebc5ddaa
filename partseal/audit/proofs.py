"""Bundles that prove chosen entries to somebody who has only public keys. They show no other entry."""

from base64 import b64decode, b64encode
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from partseal.audit.checkpoints import Checkpoint, Verifier, node_of
from partseal.audit.export import visible
from partseal.audit.merkle import inclusion_proof, leaf_hash, verify_inclusion
from partseal.audit.query import Logs
from partseal.audit.questions import Conditions, Included
from partseal.audit.records import Record
from partseal.audit.remote import RemoteLog
from partseal.audit.sources import read_text
from partseal.audit.tree import Tree
from partseal.model.errors import Denied, InputError

MAX_ENTRIES = 10_000
_MAX_FILE = 128 * 1024 * 1024


class _Model(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class _Inclusion(_Model):
    number: int = Field(ge=1)
    entry: str
    proof: list[str] = Field(max_length=64)


class _Signed(_Model):
    checkpoint: str
    entries: list[_Inclusion] = Field(min_length=1, max_length=MAX_ENTRIES)


class Bundle(_Model):
    format: Literal["partseal-audit-proof"]
    version: Literal[1]
    logs: list[_Signed] = Field(min_length=1, max_length=MAX_ENTRIES)


class Proven(NamedTuple):
    record: Record
    witnesses: dict[str, int]


def prove(logs: Logs, records: Iterable[Record]) -> Bundle:
    """Prove each entry against a cosigned checkpoint where one covers it, and else against the node's latest."""
    signed = []
    for log, group in groupby(sorted(records, key=lambda each: (each.log, each.number)), lambda each: each.log):
        if remote := logs.remotes.get(log):
            signed.append(_proven_by(remote, group))
            continue
        tree, chosen = Tree(logs.stores[log]), [*group]
        subtree = lru_cache(maxsize=4096)(tree.subtree)
        for checkpoint in _checkpoints(tree):
            entries = []
            for record in (each for each in chosen if each.number <= checkpoint.size):
                proof = inclusion_proof(subtree, record.number - 1, checkpoint.size)
                verify_inclusion(leaf_hash(record.body), record.number - 1, checkpoint.size, proof, checkpoint.root)
                entries.append(_inclusion(record, proof))
            if entries:
                signed.append(_Signed(checkpoint=checkpoint.to_bytes().decode(), entries=entries))
            chosen = chosen[len(entries) :]
        if chosen:
            cause = f"entry {chosen[0].number} of {logs.sources[log].node} is not signed yet; try again soon"
            raise Denied("audit.unsigned", cause)
    return Bundle(format="partseal-audit-proof", version=1, logs=signed)


def read_bundle(path: Path) -> Bundle:
    try:
        return Bundle.model_validate_json(read_text(path, _MAX_FILE))
    except ValidationError as error:
        # Another version may differ in any other way, so that is looked at first.
        problem = min(error.errors(), key=lambda each: each["loc"] != ("version",))
        if problem["loc"] == ("version",) and type(problem["input"]) is int:
            raise InputError(f"{path}: the proof's version is not 1; it needs a later partseal") from None
        place = visible(".".join(map(str, problem["loc"]))[:80])
        raise InputError(
            f"{path}: this is not a proof from `audit prove`: {place and place + ': '}{problem['msg']}"
        ) from None


def check(bundle: Bundle, keys: Sequence[Verifier], witnesses: Sequence[Verifier] = ()) -> list[Proven]:
    """Return the entries, or raise. If `witnesses` are given, one of them must have cosigned each entry.

    A bundle shows that these entries are in the logs. It cannot show that the logs hold no others.
    """
    proven = []
    for signed in bundle.logs:
        checkpoint = Checkpoint.parse(signed.checkpoint.encode())
        checkpoint.verified(keys)
        node, cosigners = node_of(checkpoint.origin), checkpoint.cosigners(witnesses)
        if witnesses and not cosigners:
            raise Denied("audit.unwitnessed", f"none of these witnesses cosigned the checkpoint of {node}")
        for each in signed.entries:
            body = each.entry.encode()
            try:
                proof = [b64decode(text, validate=True) for text in each.proof]
                verify_inclusion(leaf_hash(body), each.number - 1, checkpoint.size, proof, checkpoint.root)
            except (ValueError, Denied):
                raise Denied("audit.not-included", f"entry {each.number} is not in the signed log of {node}") from None
            record = Record.read(node, each.number, body)
            if record.fields["node"] != node:
                raise Denied("audit.not-included", f"entry {each.number} of {node} claims to be another node's")
            proven.append(Proven(record, cosigners))
    return sorted(proven, key=lambda each: each.record.fields["time"])


def _proven_by(remote: RemoteLog, records: Iterable[Record]) -> _Signed:
    """Use the proofs that the node gives, which are against its latest checkpoint."""
    assert remote.checkpoint is not None
    entries, size, root = [], remote.size(), remote.checkpoint.root
    for record in records:
        given = remote.included(Conditions(), record.number - 1, record.number)
        proof = next((each.proof for each in given if isinstance(each, Included)), [])
        verify_inclusion(leaf_hash(record.body), record.number - 1, size, proof, root)
        entries.append(_inclusion(record, proof))
    return _Signed(checkpoint=remote.checkpoint.to_bytes().decode(), entries=entries)


def _inclusion(record: Record, proof: Iterable[bytes]) -> _Inclusion:
    hashes = [b64encode(each).decode() for each in proof]
    return _Inclusion(number=record.number, entry=record.body.decode(), proof=hashes)


def _checkpoints(tree: Tree) -> list[Checkpoint]:
    """Return the checkpoints to prove against, the best first. Witnesses of the same one are put together."""
    merged: dict[str, Checkpoint] = {}
    for each in sorted(tree.cosigned(), key=lambda each: -each.size):
        earlier = merged.get(each.text, each).signatures
        merged[each.text] = each._replace(signatures=tuple(dict.fromkeys((*earlier, *each.signatures))))
    return [*merged.values(), *filter(None, [tree.latest()])]
