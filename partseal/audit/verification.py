"""Check a log against its own signatures and its witnesses', in one pass and in constant memory.

The node's folder says how far its log had got. Without a witness, nothing here can show that both were rolled back, or
that the log was rewritten by somebody who holds its key.

Given only a witness's key, it counts the cosignatures that the nodes keep. Given its URL too, it asks the witness. If
that cannot be reached, or has not heard from a node for too long, the log is neither confirmed nor taken as damaged.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from partseal.audit.backends import open_store
from partseal.audit.checkpoints import Checkpoint, Verifier, origin_of
from partseal.audit.cosigning import last_witnessed
from partseal.audit.inspection import Damage, Inspection
from partseal.audit.remote import RemoteLog
from partseal.audit.remote_verification import read_through
from partseal.audit.seen import Lost
from partseal.audit.sources import Source, Unreached
from partseal.audit.store import BLOCK, Store, StoreFailed
from partseal.audit.tree import Tree
from partseal.model.errors import BadUpstream, Denied, InputError, Malformed, Refused

SILENCE = 600


class Witnesses(NamedTuple):
    """Whose cosignatures count, where to ask for the latest, and for how many seconds a node may stay away."""

    keys: Sequence[Verifier] = ()
    urls: Sequence[str] = ()
    silence: int = SILENCE


class Problem(NamedTuple):
    kind: str
    text: str
    entry: int | None = None  # the first entry that cannot be trusted

    @property
    def is_damage(self) -> bool:
        """False where the check could only not be finished, as when a witness or a node is down."""
        return self.kind not in ("unreached", "silent")


@dataclass
class Report:
    """`witnessed`, `signed` (only by the node) and `unsigned` count the kept entries before the first bad one."""

    node: str
    place: str
    exists: bool = False
    entries: int = 0
    pruned: int = 0
    witnessed: int = 0
    signed: int = 0
    unsigned: int = 0
    signed_at: int | None = None
    witnessed_at: int | None = None
    problems: list[Problem] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems

    @property
    def failed(self) -> bool:
        return any(problem.is_damage for problem in self.problems)

    def as_json(self) -> dict[str, object]:
        problems = [problem._asdict() for problem in self.problems]
        return {**vars(self), "ok": self.ok, "failed": self.failed, "problems": problems}


def doubts(reports: Iterable[Report]) -> dict[str, list[str]]:
    """Return each thing that kept a check from being finished, with the nodes whose checks it kept."""
    found: dict[str, list[str]] = {}
    for report in reports:
        for problem in report.problems:
            if not problem.is_damage:
                found.setdefault(problem.text, []).append(report.node)
    return found


def verify_log(
    source: Source,
    witnesses: Witnesses | None = None,
    *,
    advance: Callable[[int], object] = lambda entries: None,
    now: float | None = None,
) -> Report:
    """Return what was found. A log that cannot be read is a problem, not an error. Nothing is written."""
    witnesses = witnesses or Witnesses()
    report = Report(source.node, source.place)
    # The witnesses are asked first, so that a log that grows meanwhile is never taken for one that was cut short.
    now = now or time.time()
    held, heard = _ask_witnesses(source, witnesses, report) if source.witnessed else ([], {})
    try:
        try:
            if not source.remote:
                source.seen().require_kept()
        except Lost as lost:
            report.problems.append(Problem("lost", lost.what))
        if source.remote and (log := RemoteLog.open(source)):
            with closing(log):
                report.exists = True
                _verify_remote(source, log, witnesses, held, report, advance)
        elif not source.remote and (store := source.store()):
            with store:
                report.exists = True
                _Verification(source, store, witnesses, report).run(held, advance)
        elif held:
            seen = max(checkpoint.size for checkpoint in held)
            report.problems.append(Problem("missing", f"the log is gone, but a witness saw {seen:,} entries", 1))
    except Unreached as error:
        report.problems.append(Problem("unreached", f"not checked: {error.reason}"))
    except (StoreFailed, InputError) as error:
        report.problems.append(Problem("unreadable", error.reason if isinstance(error, Refused) else str(error)))
    for url, when in heard.items():
        # Anybody can post an old checkpoint to a witness again, so the node's own date counts too.
        if 0 < witnesses.silence < (away := now - min(when, report.signed_at or when)):
            report.problems.append(Problem("silent", f"{url} has not heard from this node for {away:,.0f} seconds"))
    report.problems.sort(
        key=lambda problem: (not problem.is_damage, problem.entry is None, problem.kind == "rewritten", problem.entry)
    )
    return report


def entries_in(source: Source) -> int:
    """Return how many entries `verify_log` will advance over."""
    with suppress(StoreFailed, InputError), open_store(source.location, source.node) as store:
        return store.size() - store.first() + 1
    return 0


def _verify_remote(
    source: Source,
    log: RemoteLog,
    witnesses: Witnesses,
    held: Sequence[Checkpoint],
    report: Report,
    advance: Callable[[int], object],
) -> None:
    assert log.checkpoint is not None
    good, witnessed = log.size(), 0
    report.pruned = pruned = max(log.head.first - 1, 0)
    report.entries, report.unsigned = max(log.head.size, good) - pruned, max(log.head.size - good, 0)
    report.problems += (Problem("unsigned", gap.cause, gap.first) for gap in log.gaps())
    try:
        report.signed_at = log.checkpoint.signed_at(source.keys)
        for checkpoint in (*held, *map(Checkpoint.parse, log.head.cosigned)):
            if times := checkpoint.cosigners(witnesses.keys):
                if not log.extends(checkpoint.verified(source.keys)):
                    raise Damage("rewritten", f"the log is not as the witness {min(times)} saw it", 1)
                witnessed = max(witnessed, checkpoint.size)
                report.witnessed_at = max(report.witnessed_at or 0, *times.values())
        read_through(log, advance)
    except Damage as damage:
        report.problems.append(Problem(damage.kind, damage.text, damage.entry))
        good = min(good, (damage.entry or 1) - 1)
    except (Denied, Malformed) as error:
        report.problems.append(Problem("checkpoint", error.reason))
        good = 0
    report.witnessed = max(min(witnessed, good) - pruned, 0)
    report.signed = max(good - pruned, 0) - report.witnessed


def _ask_witnesses(source: Source, witnesses: Witnesses, report: Report) -> tuple[list[Checkpoint], dict[str, int]]:
    """Return the checkpoints that the witnesses hold, and when each last cosigned."""
    held, heard = [], {}
    for url in witnesses.urls:
        try:
            if checkpoint := last_witnessed(url, origin_of(source.node)):
                checkpoint.verified(source.keys)
                if not (times := checkpoint.cosigners(witnesses.keys)):
                    raise Denied("witness.unknown", "its cosignature is not by any of the witness keys given")
                held.append(checkpoint)
                heard[url] = max(times.values())
        except BadUpstream as error:
            report.problems.append(Problem("unreached", f"the witness at {url} could not be asked ({error.reason})"))
        except Refused as error:
            report.problems.append(Problem("witness", f"{url}: {error.reason}"))
    return held, heard


class _Verification:
    def __init__(self, source: Source, store: Store, witnesses: Witnesses, report: Report) -> None:
        self._source, self._store, self._witnesses, self._report = source, store, witnesses, report
        self._tree = Tree(store)
        self._signed = self._witnessed = 0

    def run(self, held: Sequence[Checkpoint], advance: Callable[[int], object]) -> None:
        # Whatever is read later covers at least what was read earlier, so the node may go on appending.
        self._step(self._check_checkpoints)
        self._step(lambda: self._check_cosigned(held))
        inspection = Inspection(self._store, self._source.digest_key, self._signed)
        self._step(inspection.check_tiles)
        self._step(lambda: inspection.check_entries(advance))

        report, pruned = self._report, max(inspection.first - 1, 0)
        good = min([inspection.size, *(problem.entry - 1 for problem in report.problems if problem.entry)])
        witnessed, signed = (max(pruned, min(size, good)) for size in (self._witnessed, self._signed))
        report.entries, report.pruned = inspection.size - pruned, pruned
        report.witnessed, report.signed, report.unsigned = witnessed - pruned, signed - witnessed, max(good - signed, 0)

    def _step(self, check: Callable[[], None]) -> None:
        try:
            check()
        except Damage as damage:
            self._report.problems.append(Problem(damage.kind, damage.text, damage.entry))
        except (Denied, Malformed) as error:
            self._report.problems.append(Problem("checkpoint", error.reason))

    def _check_checkpoints(self) -> None:
        checkpoint = None
        for checkpoint in self._stored():
            checkpoint.verified(self._source.keys)
            self._check_root(checkpoint, "a checkpoint")
            self._report.signed_at = checkpoint.signed_at(self._source.keys)
        if checkpoint is None and self._store.size() and not self._tree.latest():
            raise Damage("checkpoint", "the log has entries, but its checkpoints were removed", 1)

    def _check_cosigned(self, held: Sequence[Checkpoint]) -> None:
        for checkpoint in sorted((*held, *self._tree.cosigned()), key=lambda each: each.size):
            if times := checkpoint.cosigners(self._witnesses.keys):
                checkpoint.verified(self._source.keys)
                self._check_root(checkpoint, f"the witness {min(times)}", since=self._witnessed)
                self._witnessed = checkpoint.size
                self._report.witnessed_at = max(self._report.witnessed_at or 0, *times.values())

    def _check_root(self, checkpoint: Checkpoint, who: str, since: int | None = None) -> None:
        size, covered = checkpoint.size, self._tree.size()
        if size > covered:
            text = f"the log was cut short or rolled back: it ends at entry {covered:,}, but {who} saw {size:,}"
            raise Damage("truncated", text, covered + 1)
        if self._tree.subtree(0, size) != checkpoint.root:
            first = min(size, (self._signed if since is None else since) + 1)
            raise Damage("rewritten", f"entries {first:,} to {size:,} are not all as {who} saw them", first)
        self._signed = max(self._signed, size)

    def _stored(self) -> Iterator[Checkpoint]:
        sql = f"SELECT serial, CAST(note AS {{bytes}}) FROM checkpoints WHERE serial > ? ORDER BY serial LIMIT {BLOCK}"  # noqa: S608
        rows = self._store.run(sql, -(2**63))
        while rows:
            yield from (Checkpoint.parse(note or b"") for _, note in rows)
            rows = self._store.run(sql, rows[-1][0])
