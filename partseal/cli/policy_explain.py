"""`partseal policy explain`: how a policy decides a real message or file."""

import asyncio
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from partseal.cli.options import JsonOption
from partseal.cli.policy_output import OpaOption, PolicyArgument, counted, report, running, say
from partseal.content.claims import with_stated
from partseal.model.errors import InputError, Malformed, TooLarge
from partseal.model.formula import fold
from partseal.model.label import Facts, PartPath, Taint, Transform
from partseal.model.part import Part
from partseal.policy import explanation
from partseal.policy.explanation import Explanation, Read, summary, taint_summary
from partseal.policy.language import Policy, load_policy
from partseal.policy.source import read_bytes

MAX_INPUT = 1 << 30

_ENVELOPE_KEYS = {"jsonrpc", "multimodal_payload"}


def explain(
    file: PolicyArgument,
    content: Annotated[Path, typer.Argument(metavar="INPUT", help="An A2A request or message in JSON, or any file.")],
    sender: Annotated[str, typer.Option("--from", help="The sender.")],
    recipient: Annotated[str, typer.Option("--to", help="The recipient.")],
    via: Annotated[list[str] | None, typer.Option(help="A node on the way. Repeat it, in order.")] = None,
    purpose: Annotated[str | None, typer.Option(help="By default, the message's purpose_of_use.")] = None,
    media: Annotated[str | None, typer.Option(help="Take INPUT as one file that states this type.")] = None,
    category: Annotated[str | None, typer.Option(help="Give every part this content_category.")] = None,
    transform: Annotated[str | None, typer.Option(metavar="OP", help="The operation asked of the recipient.")] = None,
    tool: Annotated[str | None, typer.Option(help="Take each part as a result of this tool.")] = None,
    calls: Annotated[
        str | None, typer.Option(metavar="TOOL", help="Take INPUT as the arguments of this tool of the recipient.")
    ] = None,
    read: Annotated[
        list[str] | None,
        typer.Option(metavar="[ORIGIN=]WHAT", help="A file or a declaration that the sender has read. Repeat it."),
    ] = None,
    opa: OpaOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show each part's types, label and outcome, and the policy's lines behind them. Exit 1 if a part is denied."""
    policy = load_policy(file)
    try:
        parts, metadata = _read(content, media)
        if calls or read:
            parts = [
                _as_data(content, part) if calls or part.media_type == "application/json" else part for part in parts
            ]
        if category:
            parts = [part._replace(metadata={**(part.metadata or {}), "content_category": category}) for part in parts]
        job = metadata.get("transform")
        operation = _word(transform or (job.get("op") if isinstance(job, dict) else None))
        path = PartPath(
            policy.principal(sender),
            tuple(map(policy.principal, via or ())),
            policy.principal(recipient),
            _word(purpose or metadata.get("purpose_of_use")),
            transform=Transform(operation) if operation else None,
        )
        reads = [each for text in read or () for each in _reads(policy, text)]
        found = asyncio.run(_explain(policy, parts, metadata, path, reads, tool, calls, opa))
    except (Malformed, TooLarge) as error:
        raise InputError(f"{content}: a node would refuse this before deciding: {error}") from None
    denied = sum(each.decision.outcome == "denied" for each in found)
    verdict = "allowed" if not denied else "withheld in part" if policy.withhold_denied else "refused"
    if as_json:
        report(True, {"message": verdict, "digest": policy.digest, "parts": [each.as_dict() for each in found]})
    else:
        for index, each in enumerate(found):
            _show(index, each)
        say(f"The message is {verdict}: {denied} of {counted(len(found), 'part')} denied.")
    raise typer.Exit(1 if denied else 0)


async def _explain(
    policy: Policy,
    parts: list[Part],
    metadata: Mapping[str, Any],
    path: PartPath,
    reads: list[Read],
    tool: str | None,
    calls: str | None,
    opa: str | None,
) -> list[Explanation]:
    def in_place(facts: Facts) -> Facts:
        return policy.with_origin(with_stated(facts, metadata), path.sender, tool)

    async with running(policy, opa) as engine:
        try:
            taints = await explanation.taints_after(engine, path.sender, reads)
        except InputError as error:
            raise InputError(f"--read: {error}") from None
        return [
            await explanation.explain(
                engine,
                in_place(policy.content.facts(part, in_place=in_place)),
                path._replace(urgency=_word((part.metadata or {}).get("urgency"))),
                len(part.as_bytes()),
                part,
                tool,
                taints=taints,
                calls=calls,
            )
            for part in parts
        ]


def _reads(policy: Policy, text: str) -> list[Read]:
    origin, _, what = ("", "", text) if Path(text).exists() else text.rpartition("=")
    if fold(what.strip()) in policy.declarations or not Path(what).exists():
        return [Read(fold(what.strip()), origin.strip())]
    parts, metadata = _read(Path(what), None)
    return [Read(with_stated(policy.content.facts(part), metadata), origin.strip()) for part in parts]


def _word(value: object) -> str | None:
    return fold(value.strip()) or None if isinstance(value, str) else None


def _read(path: Path, media: str | None) -> tuple[list[Part], Mapping[str, Any]]:
    content = read_bytes(path, MAX_INPUT)
    if len(content) > MAX_INPUT:
        raise InputError(f"{path}: the file is over the limit of {MAX_INPUT >> 30} GiB")
    try:
        tree = None if media else json.loads(content)
    except (ValueError, RecursionError):
        if b'"jsonrpc"' in content[:4096] or b'"messageId"' in content[:4096]:
            raise InputError(f"{path}: this looks like a message but is not JSON; --media takes it as a file") from None
        tree = None
    if isinstance(tree, dict):
        # json.loads guesses the encoding; the decoder must see the text itself, duplicate keys and all.
        text = content.decode(json.detect_encoding(content), "surrogatepass").encode("utf-8", "surrogatepass")
        message = tree.get("message", tree.get("request", tree))
        if tree.keys() & _ENVELOPE_KEYS:
            return _decode(path, "/", text)
        if isinstance(message, dict) and message.keys() & {"parts", "content"} and "role" in message:
            return _decode_message(path, message, text if message is not tree else b'{"message":%s}' % text)
    return [
        Part("raw", content, media or ("application/json" if isinstance(tree, dict | list) else None), path.name)
    ], {}


def _as_data(path: Path, part: Part) -> Part:
    """A JSON file stands for a data part where its value matters: to a release, and for its destinations."""
    if part.filename != path.name:
        return part
    try:
        return Part("data", json.loads(part.content), metadata=part.metadata)
    except (ValueError, RecursionError):
        raise InputError(f"{path}: expected JSON") from None


def _decode_message(path: Path, message: dict[str, Any], body: bytes) -> tuple[list[Part], Mapping[str, Any]]:
    parts = message.get("parts")
    if isinstance(parts, list) and any(isinstance(part, dict) and "kind" in part for part in parts):
        return _decode(path, "/", b'{"jsonrpc":"2.0","id":1,"method":"message/send","params":%s}' % body)
    return _decode(path, "/message:send" if "parts" in message else "/v1/message:send", body)


def _decode(path: Path, target: str, body: bytes) -> tuple[list[Part], Mapping[str, Any]]:
    from partseal.protocols.a2a.decoding import decode_request
    from partseal.protocols.messages import HttpRequest, Limits

    request = HttpRequest("POST", target, {"content-type": "application/json"}, body)
    decoded = decode_request(request, Limits(body=MAX_INPUT))
    if not decoded.slots:
        raise InputError(f"{path}: this request has no parts")
    return [slot.part for slot in decoded.slots], decoded.metadata


def _show(index: int, found: Explanation) -> None:
    facts, decision = found.facts, found.decision
    say(f"part {index}: {decision.outcome}", colour="red" if decision.outcome == "denied" else "green")
    types = [f"{each} ({'sniffed' if each in facts.sniffed else 'stated'})" for each in found.types]
    rows = {
        "types": [f"{', '.join(types)}; {counted(found.size, 'byte')}"],
        "category": [", ".join(facts.categories)],
        "detected": [", ".join(facts.detected)],
        "label": [summary(found.label)],
        "from": [
            *(f"{line.place}  {line.declaration}  {line.key}: {line.value}" for line in found.lines),
            *(f"the sender's own security: {summary(each)}" for each in facts.claims),
        ],
        "derives from": [taint_summary(Taint.parse(text)) for text in found.label.taints],
        "release": [found.release or ""],
        "passed on to": [", ".join(found.destinations or ())],
        "filters": [f"found {found.redactions}" if found.redactions else ""],
        "rules": [f"{rule}: {text}" + (f" ({', '.join(at)})" if at else "") for rule, text, at in found.reasons],
        "obligations": [", ".join(() if decision.rules else decision.obligations)],
        "regions": [", ".join(decision.regions)],
    }
    for heading, lines in rows.items():
        say(*(f"  {'' if number else heading:<12} {line}" for number, line in enumerate(lines) if line))
    say("")
