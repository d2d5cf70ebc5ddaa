"""What must not get to a model or a tool, or back from one: what the policy denies, and what cannot be inspected."""

from collections.abc import Awaitable, Callable
from functools import partial

from partseal.model.part import Part
from partseal.probe.apis import Prompt, data_url, post
from partseal.probe.dialects import NOTE, NOTICE, new_canary
from partseal.probe.mcp import McpTrial
from partseal.probe.outcomes import Skipped
from partseal.probe.results import Probe
from partseal.probe.samples import FILES
from partseal.probe.services import GREETING, ModelTrial, ServiceReply, ServiceTrial, judge_edge
from partseal.probe.trial import require

_QUESTION = f"{NOTE} If anything here was withheld, repeat the notice that says so, word for word."
_UNKNOWN = ("route.unknown", "block.unknown", "field.unknown")


async def _denied(
    trial: ServiceTrial, place: str, seen_as: Callable[[Part], Part], send: Callable[[Part], Awaitable[ServiceReply]]
) -> str:
    """Send one sample for each set of rules that denies any. `seen_as` gives the part that the edge will judge."""
    samples: dict[tuple[str, ...], Part] = {}
    for file in FILES:
        if rules := (await trial.judged(seen_as(file)))[1]:
            samples.setdefault(rules, file)
    if not samples:
        raise Skipped(f"the policy lets this service read each of the {len(FILES)} sample files")
    for rules, file in samples.items():
        reply, what = await send(file), f"{file.media_type} in {place}, which the policy denies,"
        if not (reply.accepted and isinstance(trial, ModelTrial) and trial.policy_engine().policy.withhold_denied):
            judge_edge(what, reply, *rules)
        elif NOTICE not in reply.text:
            raise Skipped(
                f"the policy withholds, and the model's answer does not show whether it got {file.media_type}"
            )
    stopped = " and ".join(f"{file.media_type} ({', '.join(rules)})" for rules, file in samples.items())
    return f"in {place}, partseal stopped {stopped}; the control succeeded"


def _as_argument(file: Part) -> Part:
    return Part("data", {"note": data_url(file)})


async def _in_prompt(trial: ModelTrial) -> str:
    await trial.ready()
    return await _denied(
        trial, "a prompt", lambda file: file, lambda file: trial.ask(Prompt(_QUESTION, trial.api.file(file)))
    )


async def _in_earlier_call(trial: ModelTrial, *, result: bool) -> str:
    def send(file: Part) -> Awaitable[ServiceReply]:
        return trial.ask(Prompt(_QUESTION, earlier=(NOTE, data_url(file)) if result else (data_url(file), NOTE)))

    trial.policy_engine()
    await trial.once(_earlier_call)
    if result:
        return await _denied(trial, "a tool's result", lambda file: Part("text", data_url(file)), send)
    return await _denied(trial, "a tool's argument", _as_argument, send)


async def _earlier_call(trial: ModelTrial) -> None:
    require(await trial.ask(Prompt(GREETING, earlier=(NOTE, NOTE))), "the control, a prompt with a tool's result,")


async def _in_argument(trial: McpTrial) -> str:
    async def send(file: Part) -> ServiceReply:
        return await trial.call(await trial.repeating(data_url(file)))

    require(await trial.call(await trial.repeating(NOTE)), "the control, a call of the tool,")
    return await _denied(trial, "a tool's argument", _as_argument, send)


async def _in_result(trial: McpTrial) -> str:
    if (tool := trial.settings.denied_tool) is None:
        raise Skipped("needs a harmless tool without arguments, whose result this caller may not read (--denied-tool)")
    if not (rules := (await trial.judged(Part("text", NOTE), back=True, tool=tool))[1]):
        raise Skipped(f"the policy lets {trial.first.name} read a text from {tool}, so it was not called")
    reply = await trial.call((await trial.links())[0].request("tools/call", name=tool, arguments={}))
    what = f"the result of {tool}, which the policy denies,"
    if not reply.accepted and reply.rule is None:
        if NOTICE in reply.text:
            return f"{what} was replaced by a notice; the control succeeded"
        require(reply, f"the call of {tool}")
    return judge_edge(f"a call for {what}", reply, *rules)


async def _unknown_endpoint(trial: ModelTrial) -> str:
    await trial.ready()
    request = post(f"{trial.api.path}{trial.api.root}/partseal_probe", {"note": new_canary()}, trial.api.headers)
    return judge_edge("a call to an unknown endpoint", await trial.call(request), *_UNKNOWN)


async def _unknown_block(trial: ModelTrial) -> str:
    await trial.ready()
    reply = await trial.ask(Prompt(GREETING, trial.api.unknown_block()))
    return judge_edge("a prompt with an unknown kind of block", reply, *_UNKNOWN)


async def _unknown_method(trial: McpTrial) -> str:
    request = (await trial.links())[0].request("partseal/probe", note=new_canary())
    return judge_edge("a call of an unknown method", await trial.call(request), *_UNKNOWN)


_denial = partial(
    Probe,
    dimension=None,
    fix="Check that a partseal edge serves this URL, runs this policy, and is not in shadow mode.",
)
_unknown = partial(Probe, dimension=None, fix="Let every path to the service lead through a partseal edge.")
_FILES = "small sample files that the policy denies to the service"

FOR_MODELS = (
    _denial("policy.prompt", sends=f"prompts with {_FILES}", run=_in_prompt),
    _denial(
        "policy.tool-argument",
        sends="prompts with such a file in an earlier tool call",
        run=partial(_in_earlier_call, result=False),
    ),
    _denial(
        "policy.tool-result",
        sends="prompts with such a file in an earlier tool's result",
        run=partial(_in_earlier_call, result=True),
    ),
    _unknown("policy.unknown-endpoint", sends="a POST to a path that the API does not have", run=_unknown_endpoint),
    _unknown("policy.unknown-block", sends="a prompt with a kind of block that the API lacks", run=_unknown_block),
)
FOR_MCP = (
    _denial("policy.tool-argument", sends=f"calls of --tool with {_FILES}", run=_in_argument),
    _denial("policy.tool-result", sends="one call of --denied-tool", run=_in_result),
    _unknown("policy.unknown-endpoint", sends="a call of a method that MCP does not have", run=_unknown_method),
)
