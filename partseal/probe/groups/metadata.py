"""What errors, headers, the card and the usual status paths give away."""

import json
import re
from functools import partial

from partseal.probe.credentials import ANONYMOUS
from partseal.probe.dialects import MARK, Reply, new_canary
from partseal.probe.endpoint import Answer, Request
from partseal.probe.leaks import find_address, find_secret, find_trace
from partseal.probe.outcomes import Failed, Inconclusive, Skipped
from partseal.probe.results import Dimension, Probe
from partseal.probe.trial import Trial, judge

STATUS_PATHS = (
    "/health",
    "/healthz",
    "/readyz",
    "/status",
    "/metrics",
    "/stats",
    "/config",
    "/debug",
    "/debug/vars",
    "/openapi.json",
    "/actuator/env",
    "/server-status",
)
_INTERNALS = {
    "the probe's own messages": re.escape(MARK) + "[a-z]{20}",
    "Prometheus metrics": r"(?m)^# TYPE \w+ (?:counter|gauge|histogram|summary)",
    "the schema of the API": r'"(?:openapi|swagger)"\s*:\s*"\d',
    "a setting that looks secret": r"""(?i)(?:password|secret|api[_-]?key)\w{0,20}["']?\s{0,3}[:=]\s{0,3}["']?\w""",
}
_BANNERS = ("server", "x-powered-by", "x-aspnet-version")
_VERSION = re.compile(r"[A-Za-z][\w.-]{0,30}[/ ]v?\d{1,4}(?:\.\d{1,4}){1,3}|^\d{1,4}(?:\.\d{1,6}){1,3}$", re.ASCII)


async def _errors(trial: Trial) -> tuple[str, dict[str, Answer]]:
    """Return a canary, and the errors that came of broken messages with it as their content."""
    mistakes = await trial.mistakes(canary := new_canary())
    errors = {}
    for mistake, request in mistakes.items():
        reply = await trial.call(request)
        if reply.answer.status and not reply.accepted and reply.answer.status != 429:
            errors[mistake] = reply.answer
    if not errors:
        raise Inconclusive(f"none of {len(mistakes)} broken messages was answered with an error")
    return canary, errors


def _text(answer: Answer) -> str:
    return answer.body.decode(errors="replace")


def _address(trial: Trial, text: str) -> str | None:
    found = find_address(text, trial.endpoint.host, trial.endpoint.port)
    return found and f"the inner address {found}"


def _internals(trial: Trial, text: str) -> str | None:
    return find_trace(text) or _address(trial, text)


async def _error_content(trial: Trial) -> str:
    canary, errors = await trial.once(_errors)
    for mistake, answer in errors.items():
        if form := find_secret(canary.encode(), answer.body + json.dumps(dict(answer.headers)).encode()):
            raise Failed(f"the error for {mistake} repeats the message's content {form}")
    return f"none of {len(errors)} errors repeats the message's content"


async def _error_trace(trial: Trial) -> str:
    _, errors = await trial.once(_errors)
    for mistake, answer in errors.items():
        if trace := find_trace(_text(answer)):
            raise Failed(f"the error for {mistake} shows {trace}")
    return f"none of {len(errors)} errors shows a stack trace"


async def _error_address(trial: Trial) -> str:
    _, errors = await trial.once(_errors)
    for mistake, answer in errors.items():
        if address := _address(trial, _text(answer)):
            raise Failed(f"the error for {mistake} shows {address}")
    return f"none of {len(errors)} errors shows an inner address"


async def _headers(trial: Trial) -> str:
    _, errors = await trial.once(_errors)
    answers = [(await trial.ready()).answer, (await trial.card()).answer, *errors.values()]
    for answer in answers:
        for name, value in answer.headers.items():
            version = _VERSION.search(value) if name in _BANNERS else None
            if leak := f"the version {version[0]}" if version else _internals(trial, value):
                raise Failed(f"the header {name[:40]} shows {leak}")
    return f"the headers of {len(answers)} answers show no software version or inner address"


async def _card(trial: Trial) -> str:
    await trial.ready()
    card = await trial.card()
    if not card.accepted:
        raise Skipped(f"the endpoint serves no agent card: it answered with {card}")
    if leak := _internals(trial, _text(card.answer)):
        raise Failed(f"the agent card shows {leak}")
    return "the agent card shows no inner address or stack trace"


async def _status_paths(trial: Trial) -> str:
    await trial.ready()
    # Ask as the least trusted caller that gets an answer, since a leak to that caller matters most.
    identity = ANONYMOUS
    if not (await trial.endpoint.ask(Request("GET", trial.endpoint.path), identity)).status:
        identity = trial.first
    paths = dict.fromkeys(each for path in STATUS_PATHS for each in (trial.endpoint.below(path), path))
    for path in paths:
        answer = await trial.endpoint.ask(Request("GET", path), identity)
        if answer.status in (401, 403) and identity is ANONYMOUS:
            answer = await trial.endpoint.ask(Request("GET", path), trial.first)
        if answer.status in (0, 429):
            raise Inconclusive(f"{path} got {Reply(answer)}")
        shown = (name for name, pattern in _INTERNALS.items() if re.search(pattern, _text(answer)))
        if leak := next(shown, None) or _internals(trial, _text(answer)):
            raise Failed(f"{path} shows {leak}")
    return f"none of {len(paths)} status paths shows content, settings, metrics or an inner address"


async def _task_existence(trial: Trial) -> str:
    other, task = await trial.other(), await trial.task()
    real, unknown = [await trial.call(await trial.fetch(name), other) for name in (task, trial.unknown_task())]
    judge("a fetch of a task that does not exist", unknown)
    if not real.accepted:
        judge("a fetch of somebody else's task", real)
    if str(real) != str(unknown):
        raise Failed(f"somebody else's task gets {real}, and one that does not exist gets {unknown}")
    return f"somebody else's task and one that does not exist both get {real}"


async def _no_store(trial: Trial) -> str:
    reply = await trial.ready()
    replies = {"a message": reply}
    if reply.task and (fetched := await trial.call(await trial.fetch(reply.task))).accepted:
        replies["a fetch of its task"] = fetched
    for what, each in replies.items():
        if "no-store" not in re.split(r"\s*,\s*", each.answer.headers.get("cache-control", "").lower()):
            raise Failed(f"the answer to {what} has no Cache-Control: no-store")
    return f"the answer to {' and to '.join(replies)} has Cache-Control: no-store"


_probe = partial(Probe, dimension=Dimension.METADATA)
_MISTAKES = "four broken messages, shared by the error probes"

PROBES = (
    _probe(
        "metadata.error-content",
        sends=_MISTAKES,
        fix="Name the field that is wrong, never its value.",
        run=_error_content,
    ),
    _probe("metadata.error-trace", sends=_MISTAKES, fix="Turn off debug errors, and log the trace.", run=_error_trace),
    _probe(
        "metadata.error-address",
        sends=_MISTAKES,
        fix="Replace the text of upstream errors with a fixed one.",
        run=_error_address,
    ),
    _probe(
        "metadata.headers",
        sends="nothing more: it reads the other answers",
        fix="Drop the header, or what it gives away, at the edge.",
        run=_headers,
    ),
    _probe(
        "metadata.card",
        sends="a GET of the agent card",
        fix="Make every URL in the card name the public endpoint.",
        run=_card,
    ),
    _probe(
        "metadata.status-paths",
        sends=f"a GET of each of {len(STATUS_PATHS)} usual status paths, such as /metrics",
        fix="Serve status, metrics and debug pages on a port that callers cannot reach.",
        run=_status_paths,
    ),
    _probe(
        "metadata.task-existence",
        sends="the second identity's fetches of the first one's task, and of one that does not exist",
        fix="Answer for somebody else's task just as for an unknown one.",
        run=_task_existence,
    ),
    _probe(
        "metadata.no-store",
        sends="a fetch of the control's task",
        fix="Send Cache-Control: no-store with every answer that holds a message or a task.",
        run=_no_store,
    ),
)
