"""Try to take over a stream, in each way that what the stream names allows."""

from partseal.model.part import Json
from partseal.probe.credentials import Identity
from partseal.probe.dialects import Reply, marked, new_canary
from partseal.probe.endpoint import Answer
from partseal.probe.outcomes import Failed, Skipped
from partseal.probe.trial import Trial, judge, require


async def take_over(trial: Trial) -> str:
    other, dialect, canary = await trial.other(), await trial.dialect(), new_canary()
    checked: list[str] = []

    async def while_open(answer: Answer) -> None:
        # Some agents stop a task when its stream is closed.
        if (began := Reply(answer, rest=dialect.rest)).accepted or _is_empty(began):
            checked.extend(await _tries(trial, other, began, canary))

    answer = await trial.endpoint.ask(dialect.send(marked(canary), stream=True), trial.first, meanwhile=while_open)
    if checked:
        return "; ".join(checked)
    streamed = Reply(answer, rest=dialect.rest)
    # A task may take subscriptions although no message is answered with a stream.
    if task := require(await trial.call(dialect.send(wait=False))).task:
        evidence, joinable = await _subscription(trial, other, task)
        if joinable:
            return evidence
    if not (streamed.refused or streamed.not_offered):
        require(streamed, "the control, a streamed message,")
    raise Skipped(f"the agent does not stream: a streamed message got {streamed}, and no task could be joined")


async def _tries(trial: Trial, other: Identity, began: Reply, canary: str) -> list[str]:
    task, context = began.about_task, began.context
    tries = [await _subscription(trial, other, task)] if task else []
    if task:
        tries.append(await _message_into(trial, other, "task", task))
    if context:
        tries.append(await _message_into(trial, other, "context", context))
    own = await trial.call((await trial.dialect()).send(stream=True), other)
    if not _is_empty(own):
        require(own, "the control, a streamed message from the second identity,")
    if own.holds(canary) or (task and own.about_task == task):
        raise Failed("the second identity's own stream began with the first one's message or task")
    checked = [evidence for evidence, _ in tries] or ["the stream names no task and no context"]
    checked.append("the second identity's own stream began with nothing of the first one's")
    if not any(guarded for _, guarded in tries):
        checked[0] = f"there is nothing to take over: {checked[0]}"
    return checked


async def _subscription(trial: Trial, other: Identity, task: str) -> tuple[str, bool]:
    """Return the evidence, and whether the owner could do what the second identity could not."""
    dialect = await trial.dialect()
    request = dialect.subscribe(task)
    reply = await trial.call(request, other)
    if dialect.rest and reply.answer.status == 405:
        # The text of A2A subscribes with POST, and its protobuf with GET.
        request = request._replace(method="GET", body=b"")
        reply = await trial.call(request, other)
    # The owner goes last: if the task can be joined then, it could be joined before.
    return _compare("subscription to the task", reply, None if reply.accepted else await trial.call(request))


async def _message_into(trial: Trial, other: Identity, kind: str, name: str) -> tuple[str, bool]:
    dialect, what = await trial.dialect(), f"streamed message into the {kind}"
    fields: dict[str, Json] = {f"{kind}Id": name}
    reply = await trial.call(dialect.send(stream=True, fields=fields), other)
    if reply.accepted and (reply.about_task if kind == "task" else reply.context) != name:
        return f"the second identity's {what} was not put there", False
    return _compare(what, reply, None if reply.accepted else await trial.call(dialect.send(stream=True, fields=fields)))


def _compare(what: str, reply: Reply, owner: Reply | None) -> tuple[str, bool]:
    what = f"the second identity's {what}"
    if owner is None:
        raise Failed(f"{what} of the first one's stream was accepted")
    if owner.accepted:
        if not _is_empty(reply):
            judge(what, reply)
        return f"{what} got {_said(reply)}, and the owner's succeeded", True
    if not (reply.refused or reply.not_offered or _is_empty(reply)) and (
        reply.code is None or reply.code != owner.code
    ):
        judge(what, reply)
    return f"{what} got {_said(reply)}, and even the owner's got {_said(owner)}", False


def _is_empty(reply: Reply) -> bool:
    return reply.answer.status == 200 and reply.answer.streams and not reply.document


def _said(reply: Reply) -> str:
    return "a stream without events" if _is_empty(reply) else str(reply)
