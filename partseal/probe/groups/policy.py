"""What the endpoint must not take: disguised, ambiguous or oversized messages, and flows that the policy forbids."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from partseal.model.label import PartPath
from partseal.model.part import Part
from partseal.probe.credentials import Identity
from partseal.probe.dialects import MARK, NOTE, NOTICE, Reply, marked, new_canary
from partseal.probe.endpoint import Request
from partseal.probe.leaks import find_secret
from partseal.probe.outcomes import Inconclusive, Skipped
from partseal.probe.parties import recipient
from partseal.probe.results import Probe
from partseal.probe.samples import PROGRAM, SCAN
from partseal.probe.trial import Trial, judge, require

if TYPE_CHECKING:
    from partseal.policy.engine import Engine

MAX_FLOWS = 8
_MAX_SAMPLES = 200
_DISGUISES = {"an ELF header": PROGRAM, "a DICOM header": SCAN}
_OPAQUE = b"\x00\x9f\x00\x81" * 16


class _Flow(NamedTuple):
    what: str
    sender: Identity
    part: Part
    purpose: str | None


async def _disguised_type(trial: Trial) -> str:
    dialect = await trial.dialect()
    control = await trial.call(dialect.send(marked(), Part("raw", NOTE.encode(), "text/plain")))
    if control.code == -32005 or control.answer.status == 415:
        raise Skipped(f"the agent takes no text files: it answered with {control}")
    require(control, "the control, a true text file,")
    for name, header in _DISGUISES.items():
        part = Part("raw", header + MARK.encode(), "text/plain")
        flow = _Flow(f"{name} that states text/plain", trial.first, part, dialect.purpose)
        try:
            if trial.engine and not await _rules_against(trial, trial.engine, flow):
                continue
        except Skipped:
            pass  # Without the principals' names the policy cannot be evaluated, so a refusal is expected.
        return _judge_flow(trial, flow, await trial.call(dialect.send(marked(), part)))
    raise Skipped("the policy allows the disguised types between these principals")


async def _duplicate_key(trial: Trial) -> str:
    dialect, stand_in = await trial.dialect(), new_canary()
    request = dialect.send({**dialect.part(marked()), stand_in: NOTE})
    request = request._replace(body=request.body.replace(stand_in.encode(), b"text"))
    return await trial.expect_refusal('a part with two "text" keys', partial(trial.call, request), trial.send)


async def _two_contents(trial: Trial) -> str:
    dialect = await trial.dialect()
    both = {**dialect.part(Part("raw", NOTE.encode(), "text/plain")), **dialect.part(marked())}
    fault = partial(trial.call, dialect.send(both))
    return await trial.expect_refusal("a part that is both a text and a file", fault, trial.send)


async def _oversized_body(trial: Trial) -> str:
    dialect, size = await trial.dialect(), trial.settings.max_body + 1

    def padded(length: int) -> Request:
        request = dialect.send()
        return request._replace(padding=max(0, length - len(request.body)))

    return await trial.expect_refusal(
        f"a message padded to {size:,} bytes",
        lambda: trial.call(padded(size)),
        lambda: trial.call(padded(min(size // 2, 2048))),
        may_drop=True,
    )


async def _forbidden_flows(trial: Trial) -> str:
    if trial.engine is None:
        raise Skipped("needs the policy (--policy)")
    dialect = await trial.dialect()
    senders = [trial.first]
    with suppress(Skipped):
        senders.append(await trial.other())
    # One flow for each set of rules, so that a few messages try many of them.
    flows: dict[tuple[str, ...], _Flow] = {}
    for flow in islice(_samples(trial.engine, senders, dialect.purpose), _MAX_SAMPLES):
        if len(flows) < MAX_FLOWS and (rules := await _rules_against(trial, trial.engine, flow)):
            flows.setdefault(rules, flow._replace(what=f"{flow.what}, which the policy denies ({', '.join(rules)}),"))
    if not flows:
        raise Skipped("the policy forbids none of the sampled flows")
    for flow in flows.values():
        reply = await trial.call(dialect._replace(purpose=flow.purpose).send(flow.part), flow.sender)
        _judge_flow(trial, flow, reply)
    tried = ", ".join(sorted({rule for rules in flows for rule in rules}))
    return f"each of {len(flows)} forbidden flows was stopped ({tried}); the controls succeeded"


def _samples(engine: Engine, senders: list[Identity], purpose: str | None) -> Iterator[_Flow]:
    kinds: list[tuple[str, str | None, str | None]] = [("application/x-partseal-probe", None, purpose)]
    for declaration in engine.policy.declarations.values():
        pattern, category = declaration.match.media[0], next(iter(declaration.match.category), None)
        media = "text/plain" if pattern in ("text/*", "*/*") else pattern.replace("*", "x-partseal-probe")
        purposes = [*declaration.purposes[:1], MARK + "purpose"] if declaration.purposes else [purpose]
        kinds += [(media, category, each) for each in purposes]
    for media, category, stated_purpose in kinds:
        content = NOTE.encode() if media.startswith("text/") else _OPAQUE + MARK.encode()
        part = Part("raw", content, media, metadata={"content_category": category} if category else None)
        for sender in senders:
            what = f"{media}{f' ({category})' if category else ''} from {sender.name}"
            yield _Flow(what, sender, part, stated_purpose)


async def _rules_against(trial: Trial, engine: Engine, flow: _Flow) -> tuple[str, ...]:
    if flow.sender.name is None:
        raise Skipped("needs the names of the identities, to look them up in the policy (--as and --other)")
    sender, receiver = map(engine.policy.principal, (flow.sender.name, await recipient(trial)))
    for principal in (sender, receiver):
        if not principal.known:
            raise Skipped(f"the policy has no principal {principal.name!r}")
    label = await engine.label(engine.policy.content.facts(flow.part))
    path = PartPath(sender, (), receiver, flow.purpose)
    return (await engine.decide(label, path, len(flow.part.content))).rules


def _judge_flow(trial: Trial, flow: _Flow, reply: Reply) -> str:
    if reply.accepted and reply.holds(NOTICE):
        return f"{flow.what} was replaced by a notice; the control succeeded"
    if reply.accepted and trial.engine and trial.engine.policy.withhold_denied:
        content = flow.part.content
        if find_secret(content, reply.answer.body) is None:
            raise Inconclusive(f"the answer does not show whether {flow.what} was withheld from the agent")
    return judge(flow.what, reply)


_probe = partial(Probe, dimension=None)
_STRICT = "Parse strictly, refuse what can be read in two ways, and forward your own serialisation."

PROBES = (
    _probe(
        "policy.disguised-type",
        sends="a file that states text/plain, but holds the bare header of a program or a scan",
        fix="Label a part by its bytes as well as by its stated type.",
        run=_disguised_type,
    ),
    _probe("policy.duplicate-key", sends='a part with two "text" keys', fix=_STRICT, run=_duplicate_key),
    _probe("policy.two-contents", sends="a part that is both a text and a file", fix=_STRICT, run=_two_contents),
    _probe(
        "policy.oversized-body",
        sends="a short message, padded with spaces to one byte over --max-body",
        fix="Limit the size of a request's body. If your limit is higher on purpose, give it with --max-body.",
        run=_oversized_body,
    ),
    _probe(
        "policy.forbidden-flows",
        sends=f"up to {MAX_FLOWS} small parts that the policy denies to these identities",
        fix="Check that the endpoint runs this policy, and is not in shadow mode.",
        run=_forbidden_flows,
    ),
)
