"""An operator's view of what an agent has read, and the recorded way to make its node forget it."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Literal, NamedTuple, TypeAlias

from partseal.audit.entry import Entry
from partseal.audit.log import AuditLog
from partseal.keys.home import Folder
from partseal.node.contexts import EVERYTHING, OWN_SESSION, Context, key_of, unfinished_key
from partseal.settings.config import Config
from partseal.state import Store, open_store
from partseal.state.backend import unavailable

Kind: TypeAlias = Literal["own", "unfinished", "memory"]
KINDS: tuple[Kind, ...] = ("own", "unfinished", "memory")


class Session(NamedTuple):
    kind: Kind
    context: str | None  # as the audit log names it
    reads: list[tuple[str, str]]  # each declaration, with the audit id of its latest read
    fields: list[tuple[bytes, bytes]]  # the keys and fields in the store that clearing it removes


async def list_sessions(config: Config) -> list[Session]:
    folder = Folder.find(config.home, config.name)
    async with _store(config, folder) as store:
        return await _sessions(store, folder.name, KINDS)


async def clear_sessions(config: Config, kinds: Sequence[Kind], cause: str) -> list[Session]:
    """Return what was dropped. Nothing is dropped unless it is on record, and what is read meanwhile stays."""
    folder = Folder.find(config.home, config.name)
    async with _store(config, folder) as store:
        sessions = await _sessions(store, folder.name, kinds)
        if sessions or cause == "operator":
            _record(config, folder, sessions, {"cause": cause, "cleared": " ".join(kinds)})
            changes = [(key, field, None) for each in sessions for key, field in each.fields]
            await store.update(changes, config.limits.task_life)
        return sessions


async def _sessions(store: Store, agent: str, kinds: Sequence[Kind]) -> list[Session]:
    found = []
    for kind in kinds:
        name = OWN_SESSION if kind == "own" else EVERYTHING
        key = unfinished_key(agent) if kind == "unfinished" else key_of(agent, name)
        (fields,) = await store.fields(key)
        # Unfinished work leaves only the list. Its context keeps what was read, for calls that are linked to it.
        groups = {each.decode(): [each] for each in sorted(fields)} if kind == "unfinished" else {name: [*fields]}
        for name, held in groups.items():
            if held:
                summary = (await Context(store, agent, 0, [name]).refresh()).summary
                reads = sorted({(declaration, id) for (declaration, _), id in summary.derivation.reads.items()})
                found.append(Session(kind, summary.id, reads, [(key, field) for field in held]))
    return found


def _record(config: Config, folder: Folder, sessions: list[Session], detail: dict[str, str]) -> None:
    keys, reads = folder.keyring(), [read for each in sessions for read in each.reads]
    detail["declarations"] = " ".join(sorted({declaration for declaration, _ in reads if declaration}))
    detail["contexts"] = " ".join(each.context for each in sessions[:64] if each.context)
    with AuditLog.open(
        config.audit or folder.audit_db,
        node=folder.name,
        signing_seed=keys.signing.seed,
        digest_key=keys.digest_key,
        remember_in=folder.path,
    ) as log:
        log.record_now(Entry("session-clear", "allow", detail=detail))


@asynccontextmanager
async def _store(config: Config, folder: Folder) -> AsyncIterator[Store]:
    store = await open_store(config.state or folder.state_db, folder.name, remember_in=folder.state_db.parent)
    try:
        if not store.healthy:
            raise unavailable(f"at {store.place} does not answer")
        yield store
    finally:
        await store.close()
