"""Let the policy's `reviewers` query this node's log. Each question is recorded before it is answered.

Questions are answered one at a time, in a thread with its own connection, which then rests for as long as it worked.
"""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from cachetools import TTLCache
from pydantic import ValidationError

from partseal.audit import questions, terms
from partseal.audit.answers import answer, lately_handed_to
from partseal.audit.entry import Circumstances, Entry
from partseal.audit.log import AuditLog
from partseal.audit.questions import Question
from partseal.audit.sources import Source
from partseal.audit.store import StoreFailed
from partseal.crypto.roster import AUTHORITY, Roster
from partseal.keys.contact import read_contacts
from partseal.keys.home import Folder
from partseal.model.errors import Denied, Malformed, TooFast, Unavailable
from partseal.model.principal import Principal
from partseal.policy.language import Policy
from partseal.settings.config import Config

_MAX_WAITING = 32
_SIGNING_WAIT = 8.0
_RECORDED_FOR = 600.0  # seconds for which the further pages of a search need no entry of their own
_NAMES = {
    terms.EVENT: "event",
    terms.DECISION: "decision",
    terms.PRINCIPAL: "principal",
    terms.MODALITY: "modality",
    terms.RULE: "rule",
    terms.MESSAGE: "message",
    terms.PART: "part",
    terms.CONTEXT: "context",
    terms.SOURCE: "derives_from",
    terms.UNSTATED: "context",
}


class LogService:
    def __init__(self, config: Config, folder: Folder, log: AuditLog, digest_key: bytes) -> None:
        self._config, self._folder, self._log = config, folder, log
        self._own = Source(folder.name, config.audit or folder.audit_db, digest_key=digest_key, folder=folder.path)
        self._in_folder = self._own._replace(location=folder.audit_db)
        self._recorded: TTLCache[int, str] = TTLCache(4096, _RECORDED_FOR)
        self._turn, self._waiting, self._rested = asyncio.Lock(), 0, 0.0

    async def answer(
        self, caller: Principal, certified: bool, read: Callable[[], Awaitable[bytes]], policy: Policy, roster: Roster
    ) -> bytes:
        """`certified` says that the caller showed a certificate, which a node's own agent does not."""
        if not (certified and caller.known and policy.reviewers and policy.reviewers.satisfied_by(caller.attributes)):
            refusal = Denied("audit.reviewers", "only the policy's `reviewers` may query the log, over mutual TLS")
            entry = Entry("log-read", "deny", origin=caller.name, rules=refusal.rules, policy=policy.digest)
            refusal.audit_id = await self._log.record(entry)
            raise refusal
        if self._waiting >= _MAX_WAITING:
            raise TooFast("audit.busy", "too many queries are waiting")
        self._waiting += 1
        try:
            try:
                question = Question.model_validate_json(await read())
            except ValidationError:
                raise Malformed("audit.question", "this is not a question of version 1") from None
            return (await self._answer(question, caller, policy, roster)).model_dump_json().encode()
        finally:
            self._waiting -= 1

    async def _answer(self, question: Question, caller: Principal, policy: Policy, roster: Roster) -> questions.Message:
        asked, source = question.about, self._in_folder if question.folder_log else self._own
        if isinstance(asked, questions.AskNeighbours):
            return await self._in_turn(self._neighbours, roster)
        if isinstance(asked, questions.AskConsistency):  # only hashes, in a visit that has been recorded
            return await self._in_turn(answer, source, asked)
        audit_id = await self._record(question, caller, policy)
        if not isinstance(asked, questions.AskHead) or question.folder_log:
            return await self._in_turn(answer, source, asked)
        deadline, pause = time.monotonic() + _SIGNING_WAIT, 0.005
        while time.monotonic() < deadline:
            await self._log.sign_soon()
            await asyncio.sleep(pause := min(2 * pause, 0.5))
            head = await self._in_turn(answer, source, asked, audit_id)
            if isinstance(head, questions.Head) and head.receipt:
                return head.model_copy(update={"has_folder_log": self._has_folder_log()})
        raise Unavailable("audit.unsigned", "its log cannot be signed; run `partseal audit verify` where it is")

    async def _record(self, question: Question, caller: Principal, policy: Policy) -> str:
        asked = question.about
        detail: dict[str, str | int] = {"visit": question.visit}
        patients: list[str | None] = [None]
        if isinstance(asked, questions.AskPatient):
            patients = [self._log.patient_digest(asked.token)]
        elif isinstance(asked, questions.AskEntries | questions.AskCounts):
            where = asked.where
            detail |= where.model_dump(include={"since", "until"}, exclude_defaults=True)
            detail |= _named(where.all_of, "") | _named(where.any_of, "any_")
            patients = [value[:64] for kind, value in where.all_of if kind == terms.PATIENT] or patients
            if len(patients) > 1 or any(kind == terms.PATIENT for kind, _ in where.any_of):
                raise Malformed("audit.question", "ask about one patient at a time")
        key = hash((caller.name, question.person, question.folder_log, asked.ask, *patients, *detail.items()))
        if (audit_id := self._recorded.get(key)) is None:
            entry = Entry("log-read", "allow", operation=asked.ask, origin=caller.name, policy=policy.digest)
            entry = entry._replace(
                detail=detail, patient_digest=patients[0], circumstances=Circumstances(on_behalf_of=question.person)
            )
            audit_id = self._recorded[key] = await self._log.record(entry)
        return audit_id

    async def _in_turn(self, work: Callable[..., questions.Message], *arguments: Any) -> questions.Message:
        # Shielded, so that a reviewer who hangs up cannot start a second thread beside the first.
        async def run() -> questions.Message:
            async with self._turn:
                await asyncio.sleep(self._rested - time.monotonic())
                began = time.monotonic()
                try:
                    return await asyncio.to_thread(work, *arguments)
                finally:
                    self._rested = (now := time.monotonic()) + min(now - began, 1.0)

        try:
            return await asyncio.shield(run())
        except StoreFailed as error:
            raise Unavailable(error.rule, error.reason) from None

    def _neighbours(self, roster: Roster) -> questions.Neighbours:
        config = self._config
        peers = {name: (peer.url, peer.proxy) for name, peer in config.peers.items()}
        return questions.Neighbours(
            roster=roster.to_bytes(),
            peers=peers | ({AUTHORITY: (config.authority, None)} if config.authority else {}),
            nodes=sorted(
                lately_handed_to(self._own) | {each.name for each in read_contacts(self._folder.path) if each.node}
            ),
            in_database="://" in str(self._own.location),
            has_folder_log=self._has_folder_log(),
        )

    def _has_folder_log(self) -> bool:
        """`partseal open` writes there, as the node did before its log was moved."""
        path = self._in_folder.location
        if os.path.realpath(path) == os.path.realpath(self._own.location):
            return False
        return os.path.exists(path) or self._in_folder.seen().stored().entries > 0


def _named(wanted: Iterable[tuple[str, str]], prefix: str) -> dict[str, str]:
    values: dict[str, list[str]] = {}
    for kind, value in wanted:
        if kind != terms.PATIENT:
            values.setdefault(prefix + _NAMES.get(kind, kind), []).append(value)
    return {name: " ".join(each) for name, each in values.items()}
