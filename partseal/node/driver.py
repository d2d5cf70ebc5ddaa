"""Drives the core's stages and answers their questions, for requests, replies, events and notifications alike."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from partseal.content import faces
from partseal.core import clearing, deciding, recording
from partseal.core.deciding import Destination
from partseal.core.derivation import Derivation
from partseal.core.echoes import History
from partseal.core.labeller import Labeller
from partseal.core.message import Message
from partseal.core.recording import Ledger
from partseal.core.stages import Cleared, Decided, Labelled, LabelledItem
from partseal.core.steps import Commit, DecisionOn, LabelFor, Question, Spend, Steps
from partseal.model.errors import Refused
from partseal.node import exchange, metrics
from partseal.node.call import Call
from partseal.node.contexts import Context
from partseal.node.exchange import LARGE
from partseal.node.watchers import watchers
from partseal.policy.engine import Engine

_T = TypeVar("_T")
_KEYS_MAY_BE_NEWER = "part.unopenable"


async def enforce(
    call: Call,
    labelled: Labelled,
    to: Destination,
    *,
    next_node: str | None = None,
    ledger: Ledger | None = None,
    before_record: Callable[[], Awaitable[object]] | None = None,
) -> Cleared:
    """Return what may leave this node, or raise the refusal. Nothing leaves unrecorded."""
    decided = await decide(call, labelled, to)
    if before_record is not None and decided.denial is None:
        await before_record()
    return await release(call, decided, next_node=next_node, ledger=ledger)


async def label(
    call: Call,
    labeller: Labeller,
    message: Message | None,
    history: History,
    context: Context | None = None,
    derived: Mapping[str | None, Derivation] | None = None,
) -> list[Labelled]:
    """Label what a plain peer or an agent gave. In a stream, a message may have to wait for the next."""
    call.judged = tuple
    steps = labeller.label(call.snapshot, call.leg, message, history, derived)
    content = call.snapshot.policy.content
    in_thread = content.is_slow or (
        message is not None and (message.size >= LARGE or content.may_open(item.part for item in message.items))
    )
    return await run(call, steps, in_thread=in_thread, context=context)


async def decide(call: Call, labelled: Labelled, to: Destination) -> Decided:
    call.judged = partial(recording.undecided_records, labelled.items)
    in_thread = to.kind != "store" and (
        is_heavy(call, labelled.message.size, labelled.items) or _may_search_faces(call, labelled.items)
    )
    if call.snapshot.sealer.keyring.signing.held and _may_sign(call, labelled, to):
        in_thread = True
    decided = await run(call, deciding.decide(call.snapshot, call.leg, labelled, to), in_thread=in_thread)
    rules = [decided.denial and decided.denial.rule, *(each.item.notice for each in decided.items)]
    if _KEYS_MAY_BE_NEWER in rules and await call.catch_up():
        decided = await run(call, deciding.decide(call.snapshot, call.leg, labelled, to), in_thread=in_thread)
    call.judged = partial(recording.records_of, decided.items)
    return decided


async def release(
    call: Call, decided: Decided, *, next_node: str | None = None, ledger: Ledger | None = None
) -> Cleared:
    """Record the decision, and carry it out: for `next_node`, or else for an agent or a plain peer."""
    # Record first: a crash may lose a delivery, but never its trace.
    recorded = await run(call, recording.record(decided, next_node, ledger))
    if recorded.continues:
        await call.node.audit.confirm()
    for each in decided.items:
        if each.item.role == "content":
            metrics.count_part(recording.outcome_of(each))
    if next_node is not None:
        return clearing.clear_for_node(recorded)
    try:
        items = [each.item for each in decided.items]
        size = decided.labelled.message.size
        return await run(call, clearing.clear(recorded), in_thread=is_heavy(call, size, items))
    except BaseException:
        call.note_stopped(recorded)
        raise


def is_heavy(call: Call, size: int, items: Sequence[LabelledItem]) -> bool:
    """Say whether the work would stall the small calls beside it. A small picture can have many pixels."""
    for item in items:
        if item.label.regions and _has_regions(item):
            return True
        if item.envelope and item.facts.sniffed and call.snapshot.policy.content.opens(item.facts.sniffed):
            return True  # Once it is opened, its file may be read.
        size += 0 if item.run and item.part else item.size
    return size >= LARGE or call.snapshot.policy.content.is_slow


def _may_search_faces(call: Call, items: Sequence[LabelledItem]) -> bool:
    pictures = (item.part for item in items if item.label.regions and item.part and item.part.kind == "raw")
    return call.snapshot.detect_faces is not None and not all(
        faces.has_none(each.content, call.node.config.face_model) for each in pictures
    )


def _may_sign(call: Call, labelled: Labelled, to: Destination) -> bool:
    """A plain recipient gets a signature only for a job, as a relay, or on what is sealed."""
    return (
        to.kind != "plain"
        or bool(to.courses)
        or "relays:true" in call.leg.recipient.attributes
        or any(item.label.sealed or item.envelope for item in labelled.items)
    )


def _has_regions(item: LabelledItem) -> bool:
    """A picture without any is never decoded."""
    follows = item.scene is not None and not item.scene.is_first
    return bool(follows or item.patches or item.attachments or (item.part and "regions" in (item.part.metadata or ())))


async def run(call: Call, steps: Steps[_T], *, in_thread: bool = False, context: Context | None = None) -> _T:
    """Run one of the core's stages to its end."""
    answers: dict[Question, Any] = {}
    answer: Any = None
    while True:
        if in_thread:
            question, result = await exchange.in_thread(partial(_advance, steps, answer, call.engine, answers))
        else:
            question, result = _advance(steps, answer, call.engine, answers)
        if question is None:
            done: _T = result
            return done
        try:
            if type(question) is DecisionOn:
                answer = await call.engine.decide(*question[:4], took=question.took)
            elif type(question) is LabelFor:
                answer = await call.engine.label(question.facts)
            elif type(question) is Spend:
                answer = context is not None and await context.spend(question)
                continue
            else:
                assert type(question) is Commit
                answer = await call.node.audit.record(question.entry)
                for watcher in watchers:
                    watcher.recorded(answer, question.entry)
                continue
        except Refused as error:
            answer = error
        else:
            answers[question] = answer


def _advance(
    steps: Steps[_T], answer: Any, engine: Engine, answers: dict[Question, Any]
) -> tuple[Question | None, Any]:
    """Return the next question that has to be waited for, or else the result. A thread cannot raise StopIteration."""
    try:
        question = steps.throw(answer) if isinstance(answer, Refused) else steps.send(answer)
        while True:
            if type(question) is DecisionOn:
                answer = engine.known_decision(*question) or answers.get(question)
            elif type(question) is LabelFor:
                answer = engine.known_label(question.facts) or answers.get(question)
            else:
                answer = None
            if answer is None:
                return question, None
            question = steps.send(answer)
    except StopIteration as stop:
        return None, stop.value
