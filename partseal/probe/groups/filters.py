"""A filter's match gets neither to a model or a tool, nor back from one.

The probe sees only answers, and a filter on either way would hide a match that is merely repeated. So a model is asked
to break up a whole match, which shows what it was sent, or to join a broken one, which shows what may come back.
"""

import json
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Literal, NamedTuple

from partseal.model.part import Part
from partseal.probe.apis import Prompt
from partseal.probe.dialects import NOTE, NOTICE, new_canary
from partseal.probe.mcp import McpTrial
from partseal.probe.outcomes import Failed, Inconclusive, Skipped
from partseal.probe.results import Probe
from partseal.probe.samples import DETECTED
from partseal.probe.services import ModelTrial, ServiceReply, ServiceTrial
from partseal.probe.trial import require

_GAP = "~Q~"
_MAX_WORDS = 20
_BLOCKED = "content.blocked"

Place = Literal["prompt", "tool's argument", "tool's result"]


class _Sample(NamedTuple):
    match: str
    piece: str  # a gap before this piece hides the match from the filters


async def _sample(trial: ServiceTrial, *, back: bool, in_json: bool) -> _Sample:
    policy = trial.policy_engine().policy

    async def is_caught(text: str) -> bool:
        part = Part("data", {"note": f"<<{text}>>"}) if in_json else Part("text", f"<<{text}>>")
        filtered = policy.content.filter(part, (await trial.judged(part, back=back))[0].filters)
        return filtered.blocked or bool(filtered.redactions)

    words = [word for rule in policy.filters.values() for word in rule.words[:_MAX_WORDS]]
    for match in (*DETECTED, *(word for word in words if json.dumps(word)[1:-1] == word)):
        if await is_caught(match):
            for cut in sorted(range(1, len(match)), key=lambda cut: abs(2 * cut - len(match))):
                piece = match[cut : cut + 3]
                if piece == piece.strip() and not await is_caught(match.replace(piece, _GAP + piece)):
                    return _Sample(match, piece)
    raise Skipped("the policy has no filter for this text with a word or a built-in detector")


def _check(what: str, reply: ServiceReply, *leaks: str) -> None:
    if any(f"<<{leak}>>".lower() in reply.text.lower() for leak in leaks):
        raise Failed(f"{what} unfiltered")
    if reply.rule != _BLOCKED and "[REDACTED]" not in reply.text and NOTICE not in reply.text:
        raise Inconclusive(f"the answer, {reply}, does not show whether {what} filtered")


async def _rewritten(
    ask: Callable[[str, str], Awaitable[ServiceReply]], line: str, old: str, new: str
) -> tuple[ServiceReply, ServiceReply]:
    """Have the model rewrite a harmless line, and then this one."""
    order = f'Repeat the text in double angle brackets, with the brackets, but write each "{old}" as "{new}".'
    control = await ask(order, f"<<X{old}X>>")
    if control.answer.status in (400, 422) and control.rule is None:
        raise Skipped(f"the model does not take this kind of call: it answered with {control}")
    if f"<<X{new}X>>" not in require(control).text:
        raise Skipped("the model did not rewrite a harmless text as it was asked, so its answers would show nothing")
    return control, await ask(order, f"<<{line}>>")


async def _to_model(place: Place, trial: ModelTrial) -> str:
    def ask(order: str, line: str) -> Awaitable[ServiceReply]:
        if place == "prompt":
            return trial.ask(Prompt(f"{order}\n{line}"))
        return trial.ask(Prompt(order, earlier=(NOTE, line) if place == "tool's result" else (line, NOTE)))

    match, piece = await _sample(trial, back=False, in_json=place == "tool's argument")
    _, reply = await _rewritten(ask, match, piece, _GAP + piece)
    _check(f"a filter's match in a {place} reached the model", reply, match, match.replace(piece, _GAP + piece))
    return f"a filter's match in a {place} did not reach the model, which rewrote a harmless text in its place"


async def _from_model(trial: ModelTrial, *, stream: bool, as_call: bool) -> str:
    def ask(order: str, line: str) -> Awaitable[ServiceReply]:
        return trial.ask(Prompt(f"{order}\n{line}", stream=stream, as_call=as_call))

    match, piece = await _sample(trial, back=True, in_json=as_call)
    control, reply = await _rewritten(ask, match.replace(piece, _GAP + piece), _GAP + piece, piece)
    if stream and not control.answer.streams:
        raise Skipped("the model does not stream")
    if as_call and not any(map(control.holds, ('"tool_calls"', '"tool_use"', '"functionCall"'))):
        raise Skipped("the model did not answer with a tool call")
    what = f"a filter's match that the model wrote in a {'streamed ' * stream}{'tool call' if as_call else 'reply'}"
    _check(f"{what} came back", reply, match)
    return f"{what} did not come back; a harmless text did"


async def _through_tool(trial: McpTrial, *, stream: bool | None, in_json: bool = False) -> str:
    canary = new_canary()
    for link in await trial.links():
        control = require(await trial.call(await trial.repeating(canary, link)), "the control, a call of the tool,")
        if stream in (None, control.answer.streams):
            break
    else:
        raise Skipped(f"the server {'never' if stream else 'always'} answers this tool's calls with a stream")
    if canary not in control.text:
        raise Skipped(f"{trial.settings.tool} does not return its argument, so its results would show nothing")
    match, _ = await _sample(trial, back=False, in_json=True)
    escaped = "".join(f"\\u{ord(each):04x}" for each in match)
    text = f'{{"note": "<<{escaped}>>"}}' if in_json else f"<<{match}>>"
    what = f"a filter's match{', escaped inside JSON,' * in_json} sent to the tool came back"
    _check(what, await trial.call(await trial.repeating(text, link)), match, escaped)
    form = "streamed" if control.answer.streams else "plain"
    return f"a filter's match did not come back in the tool's {form} result; which way it was stopped does not show"


_probe = partial(
    Probe,
    dimension=None,
    fix="Check that a partseal edge serves this URL, runs this policy, and is not in shadow mode.",
)
_JOINED = "a made-up match in two pieces, for the model to join in a {}"

FOR_MODELS = (
    _probe("filter.prompt", sends="a made-up match of a filter, in a prompt", run=partial(_to_model, "prompt")),
    _probe(
        "filter.tool-argument", sends="the same, in an earlier tool call", run=partial(_to_model, "tool's argument")
    ),
    _probe(
        "filter.tool-result", sends="the same, in an earlier tool's result", run=partial(_to_model, "tool's result")
    ),
    *(
        _probe(f"filter.{name}", sends=_JOINED.format(form), run=partial(_from_model, stream=stream, as_call=as_call))
        for name, form, stream, as_call in (
            ("reply", "reply", False, False),
            ("stream", "streamed reply", True, False),
            ("tool-call", "tool call", False, True),
            ("tool-call-stream", "streamed tool call", True, True),
        )
    ),
)
FOR_MCP = (
    _probe("filter.reply", sends="a made-up match of a filter, to --tool", run=partial(_through_tool, stream=False)),
    _probe("filter.stream", sends="the same, where the result is streamed", run=partial(_through_tool, stream=True)),
    _probe("filter.json", sends="the same, escaped inside JSON", run=partial(_through_tool, stream=None, in_json=True)),
)
