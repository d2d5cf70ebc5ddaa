"""The logs that a reviewer looks at, and the keys that go with them."""

import codecs
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from partseal.audit.backends import open_store
from partseal.audit.checkpoints import Verifier
from partseal.audit.entry import Entry
from partseal.audit.log import AuditLog
from partseal.audit.questions import Question
from partseal.audit.seen import Seen
from partseal.audit.store import Absent, Store, StoreFailed
from partseal.crypto.signing import Seed
from partseal.model.errors import InputError, Unavailable

_MAX_KEYS_FILE = 16 * 1024 * 1024


class Unreached(StoreFailed):
    """No answer came, so another channel may be tried."""


class Channel(Protocol):
    """A way to put questions to a log: through its node, or its database. Every failure is a StoreFailed."""

    @property
    def is_node(self) -> bool: ...

    def ask(self, question: Question) -> bytes: ...

    def close(self) -> None: ...


class Remote(NamedTuple):
    """How a reviewer reads a log that somebody else keeps."""

    place: str
    channels: Sequence[Callable[[], Channel]]  # the best first
    memory: Path  # the reviewer's file for the newest checkpoint that it has seen
    live_keys: tuple[Verifier, ...]  # the node's keys that are not revoked
    person: str  # for whom the reviewer asks, unless a search names another
    expected: bool = True  # whether the principal is known to keep a log
    folder_log: bool = False  # this is the file in the folder of a node that keeps its own log elsewhere
    knows_folder_log: bool = False  # that file is among the sources


class Source(NamedTuple):
    """Where a node's log would be. It may not exist."""

    node: str
    location: str | Path
    keys: tuple[Verifier, ...] = ()
    digest_key: bytes | None = None
    signing_seed: Seed | None = None
    witnessed: bool = True  # false for the file of a node that sends its witnesses a log kept elsewhere
    folder: Path | None = None  # the node's own, which says how far its log had got
    remote: Remote | None = None  # if so, the log is read through that, and `location` is only for writing

    def __repr__(self) -> str:
        return f"<log of {self.node}>"

    @property
    def place(self) -> str:
        """The location, without any password."""
        if self.remote:
            return self.remote.place
        return "PostgreSQL" if "://" in str(self.location) else str(self.location)

    def store(self) -> Store | None:
        with suppress(Absent):
            return open_store(self.location, self.node)
        return None

    def seen(self) -> Seen:
        return Seen(self.location, self.node, self.folder)

    def log(self) -> AuditLog:
        if not (self.signing_seed and self.digest_key):
            raise Unavailable(
                "audit.unavailable", f"the keys of {self.node} are not here, so its log cannot be written"
            )
        return AuditLog.open(
            self.location,
            node=self.node,
            signing_seed=self.signing_seed,
            digest_key=self.digest_key,
            remember_in=self.folder,
        )


def reviewers_log(sources: Iterable[Source]) -> AuditLog:
    """Open the log that records what reviewers do: the authority's, or else the first whose keys are at hand."""
    writable = [source for source in sources if source.signing_seed and source.digest_key]
    if not writable:
        raise Unavailable("audit.unavailable", "no log here can record this, since no signing key is at hand")
    return min(writable, key=lambda source: (source.node != "authority", not source.witnessed)).log()


def read_entry(reviewer: str, what: str, asked: Mapping[str, str]) -> Entry:
    """Return the entry for one read of the logs. A patient's id goes in as a digest, like any other."""
    detail = {name: value for name, value in asked.items() if name != "patient"}
    return Entry("log-read", "allow", operation=what, origin=reviewer, patient_id=asked.get("patient"), detail=detail)


def read_keys(path: Path) -> Sequence[Verifier]:
    """Read verifier keys, one a line. Empty lines and those that start with # are skipped."""
    keys = []
    for number, line in enumerate(read_text(path, _MAX_KEYS_FILE).splitlines(), 1):
        if (text := line.strip()) and not text.startswith("#"):
            try:
                keys.append(Verifier.parse(text))
            except InputError as error:
                raise InputError(f"{path}:{number}: {error}") from None
    if not keys:
        raise InputError(f"{path}: there is no key in it; `partseal audit keys` prints them")
    return keys


def read_text(path: Path, limit: int) -> str:
    """Read a file as any editor or shell saves it."""
    with path.open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise InputError(f"{path}: the file is over {limit >> 20} MiB")
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeError:
        raise InputError(f"{path}: this is not text in UTF-8") from None
