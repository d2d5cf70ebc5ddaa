"""Go on after a log was lost. The loss is the first thing recorded, and nothing that is left is destroyed."""

import time
from typing import NamedTuple

from partseal.audit.backends import open_store, set_aside
from partseal.audit.encoding import Encoder
from partseal.audit.entry import Entry
from partseal.audit.seen import Lost
from partseal.audit.signers import signer_of
from partseal.audit.sources import Source
from partseal.audit.tree import Tree
from partseal.audit.verification import verify_log
from partseal.model.errors import Unavailable


class Accepted(NamedTuple):
    known: int  # entries that the node had written
    kept: int  # entries of the log that it goes on with
    set_aside: list[str]  # the new names of files or tables that could not be used


def accept_loss(source: Source, by: str) -> Accepted | None:
    """Go on with what is left if that verifies, or else with a new log. None if nothing is lost."""
    seen = source.seen()
    try:
        seen.require_kept()
        return None
    except Lost as error:
        lost = error
    if not (source.signing_seed and source.digest_key):
        raise Unavailable("audit.unavailable", f"the keys of {source.node} are not here, so its log cannot be written")
    report = verify_log(source)
    usable = report.exists and all(problem.kind == "lost" for problem in report.problems)
    moved = [] if usable else set_aside(source.location, source.node, f"lost_{time.time_ns() // 1000}")
    key = signer_of(source.signing_seed)
    with open_store(source.location, source.node, write=True) as store:
        Tree(store).start(key, int(time.time()))
        kept = store.size()
        detail: dict[str, str | int] = {"known": lost.known, "last_hash": seen.stored().hash, "kept": kept}
        entry = Entry("log-loss-accepted", "allow", origin=by, detail=detail)
        _, row = Encoder(source.node, source.digest_key).encode(entry)
        number = store.append([row])
        Tree(store).sign(key, int(time.time()))
    seen.begin_anew(number, row[2])
    return Accepted(lost.known, kept, moved)
