"""The record of which version of a policy file is in force. A weaker version waits until an operator applies it.

Half a file can be a valid, looser policy. So whoever uses a policy file keeps a copy of the last version that it took,
in HOME and in its own folder, and the newest copy in reach counts. With no copy yet, the file is taken as it is.
"""

from __future__ import annotations

import asyncio
import fcntl
import hashlib
import json
import os
import tempfile
import time
from base64 import b64decode, b64encode
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import structlog

from partseal.model.errors import InputError
from partseal.policy.engine import start_engine
from partseal.policy.language import Policy, parse_policy
from partseal.policy.source import read_bytes
from partseal.policy.weakening import weakenings

POLICY = "policy.yaml"
FORMAT = 1
WAITING = "a change that weakens the policy waits for `partseal policy apply`; until then none of it is in force"

_RECORD = "policy-in-force"

_log = structlog.get_logger()


class PolicyFiles(NamedTuple):
    """A policy, with the very bytes that it was read from, by their path in a HOME."""

    policy: Policy
    files: Mapping[str, bytes]

    @classmethod
    def read(cls, path: Path) -> PolicyFiles:
        files = {POLICY: read_bytes(path)}

        def named(name: str) -> tuple[bytes, Path]:
            return files.setdefault(name, read_bytes(path.parent / name)), path.parent / name

        return cls(parse_policy(files[POLICY], str(path), named), files)


class _Record(NamedTuple):
    since: int  # in nanoseconds, and higher than that of the record that it replaced
    source: str | None  # None is the policy.yaml of the HOME or folder, wherever that is moved
    files: Mapping[str, bytes]


class InForce:
    """One policy file's record. `folders` may each keep a copy: the HOME first, and then a principal's folder."""

    def __init__(self, source: Path, folders: Sequence[Path]) -> None:
        self.source = Path(os.path.abspath(source))
        own = not folders or self.source.resolve() == (folders[0] / POLICY).resolve()
        self._elsewhere = None if own else str(self.source)
        suffix = "" if own else "." + hashlib.sha256(os.fsencode(self.source)).hexdigest()[:16]
        self.paths = [folder / f"{_RECORD}{suffix}.json" for folder in folders]
        self._held: _Record | None = None
        self._stamps: object = None

    @classmethod
    def every(cls, home: Path, folders: Sequence[Path]) -> list[InForce]:
        """Return the record of HOME's own policy, and of each file elsewhere that a node of it has run on."""
        places = [home, *folders]
        records = (_read(path) for place in places for path in place.glob(f"{_RECORD}.*.json"))
        elsewhere = sorted({Path(each.source) for each in records if each and each.source})
        return [cls(source, places) for source in (home / POLICY, *filter(Path.exists, elsewhere))]

    def take(self, offered: PolicyFiles) -> tuple[PolicyFiles, list[str]]:
        """Return the policy to use, and what `offered` weakens if that is why it has to wait."""
        with self._locked():
            held = _newest(self._held, *map(_read, self.paths))
            chosen, waiting = offered, []
            if held and held.files != offered.files:
                before = self._parsed(held)
                if self._has_changed(offered):
                    # Another process may have applied the newer file, and this older one must not replace it.
                    self._stamps = None
                    return before, []
                if waiting := weakenings(before.policy, offered.policy):
                    chosen = before
            self._held = held if held and held.files == chosen.files else self._after(held, chosen)
            failures = []
            for path in self.paths:
                try:
                    if _read(path) != self._held:
                        self._write(path, self._held)
                except OSError as error:
                    failures.append(f"{path}: {error.strerror}")
            if failures and len(failures) == len(self.paths):
                _log.warning("the policy in force is not recorded, so a restart may take a weaker one", cause=failures)
            self._stamps = self._stamped()
            return chosen, waiting

    def changed(self) -> bool:
        """Whether somebody else has written the record since the last time that this was asked, or since `take`."""
        before, self._stamps = self._stamps, self._stamped()
        return before != self._stamps

    def waiting(self, offered: PolicyFiles) -> list[str]:
        """Return what `offered` weakens for the user of any of the folders. It writes nothing."""
        shared, *own = map(_read, self.paths)
        held = {each.since: each for each in (shared, *(_newest(shared, each) for each in own)) if each}
        found = []
        for record in held.values():
            if record.files != offered.files:
                try:
                    found += weakenings(self._parsed(record).policy, offered.policy)
                except InputError:
                    found.append("this release cannot read the policy that was in force, so it cannot be compared")
        return list(dict.fromkeys(found))

    def apply(self, offered: PolicyFiles) -> None:
        """Put exactly these bytes in force, whatever they weaken."""
        with self._locked():
            record = self._after(_newest(*map(_read, self.paths)), offered)
            for path in self.paths:
                if path == self.paths[0] or os.path.exists(path):
                    try:
                        self._write(path, record)
                    except OSError as error:
                        raise InputError(f"{path}: {error.strerror}") from None

    def _after(self, held: _Record | None, chosen: PolicyFiles) -> _Record:
        if chosen.policy.team_modules:
            # Were Rego that no node can start on recorded, then mending it would be a weakening.
            with ThreadPoolExecutor(1) as thread:
                thread.submit(asyncio.run, _prove(chosen.policy)).result()
        return _Record(max(time.time_ns(), held.since + 1 if held else 0), self._elsewhere, chosen.files)

    def _parsed(self, record: _Record) -> PolicyFiles:
        called = f"{self.source}, as it is in force"
        try:
            policy = parse_policy(record.files[POLICY], called, lambda name: (record.files[name], name))
        except (InputError, KeyError):
            cause = "this release cannot read the version that was in force; `partseal policy apply` takes this one"
            raise InputError(f"{self.source}: {cause}") from None
        return PolicyFiles(policy, record.files)

    def _has_changed(self, offered: PolicyFiles) -> bool:
        places = {name: self.source.parent / name for name in offered.files} | {POLICY: self.source}
        return any(read_bytes(places[name]) != content for name, content in offered.files.items())

    def _write(self, path: Path, record: _Record) -> None:
        files = {name: b64encode(content).decode() for name, content in record.files.items()}
        # A principal's folder is private. In HOME, the copy is no more readable than the policy with its word lists.
        mode = self.source.stat().st_mode & 0o644 if path.parent.stat().st_mode & 0o077 else 0o644
        write_json(path, {"format": FORMAT, **record._asdict(), "files": files}, mode)

    def _stamped(self) -> object:
        stats = (os.stat(path) for path in self.paths if os.path.exists(path))
        return [(each.st_ino, each.st_mtime_ns) for each in stats]

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Lock the folder itself, which needs no right to write. Some network file systems cannot, and go without."""
        descriptor = None
        with suppress(OSError, IndexError):
            descriptor = os.open(self.paths[0].parent, os.O_RDONLY)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        try:
            yield
        finally:
            if descriptor is not None:
                os.close(descriptor)


async def _prove(policy: Policy) -> None:
    await (await start_engine(policy)).close()


def write_json(path: Path, value: object, mode: int = 0o644) -> None:
    """Replace a file whole, or not at all."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "w") as file:
            os.fchmod(descriptor, mode)
            json.dump(value, file)
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def _newest(*records: _Record | None) -> _Record | None:
    return max(filter(None, records), key=lambda record: record.since, default=None)


def _read(path: Path) -> _Record | None:
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] == FORMAT and type(stored["since"]) is int and isinstance(stored["source"], str | None):
            files = {name: b64decode(content, validate=True) for name, content in stored["files"].items()}
            return _Record(stored["since"], stored["source"], files)
    except (FileNotFoundError, PermissionError):
        return None  # a copy that another account keeps to itself is out of reach, and one's own then counts
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise InputError(f"{path}: damaged, or from a later release; deleting it may let a weaker policy in once")
