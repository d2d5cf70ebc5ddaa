"""Remove old entries. Their hashes stay, so the rest still verifies, and a signed entry says how many went.

The log is verified first. Earlier proofs still hold. SQLite reuses the space, but does not shrink the file.
"""

from partseal.audit.backends import open_store
from partseal.audit.entry import Entry
from partseal.audit.sources import Source
from partseal.audit.store import BLOCK, SEGMENT, Store
from partseal.audit.tree import Tree
from partseal.audit.verification import verify_log
from partseal.model.errors import Denied


def prunable(store: Store, before: int) -> int:
    """Return how many entries, from the oldest on, were made before that time."""
    size, first = store.size(), store.first()
    [(kept,)] = store.run("SELECT coalesce(min(number), ?) FROM entries WHERE time >= ?", size + 1, before)
    return max(0, min(int(kept), size + 1) - first)


def prune(source: Source, before: int, by: str) -> int:
    """Remove the entries made before that time, and return how many. Denied if the log does not verify."""
    with open_store(source.location, source.node) as store:
        count = prunable(store, before)
        through = store.first() - 1 + count
    if not count:
        return 0
    if problems := verify_log(source).problems:
        raise Denied("audit.inconsistent", f"{source.node} is not pruned, to keep the evidence: {problems[0].text}")
    with source.log() as log:
        log.record_now(Entry("prune", "allow", origin=by, detail={"through": through}))
        with open_store(source.location, source.node) as store:
            recorded = store.size()
    with open_store(source.location, source.node, write=True) as store:
        latest = Tree(store).latest()
        if latest is None or latest.size < recorded:
            raise Denied("audit.unsigned", f"{source.node} is not pruned, since its log could not be signed")
        # Oldest first and a little at a time: a running node is not locked out, and a crash leaves no hole.
        for last in range(through - count, through, BLOCK):
            store.run("DELETE FROM entries WHERE number <= ?", min(last + BLOCK, through))
        for segment in range((through - count) // BLOCK // SEGMENT, through // BLOCK // SEGMENT + 1):
            store.run("DELETE FROM postings WHERE segment = ? AND block < ?", segment, through // BLOCK)
    return count
