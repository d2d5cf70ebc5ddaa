"""`partseal policy suggest`: draft a policy from what the logs saw."""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from partseal.cli.gateway import ConfigOption, NodeHomeOption
from partseal.cli.options import JsonOption
from partseal.cli.policy_output import report, running
from partseal.model.errors import InputError
from partseal.policy.language import Policy, load_policy

if TYPE_CHECKING:
    from partseal.policy.suggestion import Draft
    from partseal.policy.traffic import Traffic


def suggest(
    home: NodeHomeOption = None,
    config: ConfigOption = None,
    policy: Annotated[Path | None, typer.Option(help="The policy to begin from; by default the home's.")] = None,
    since: Annotated[str | None, typer.Option(help="From this time on: 2026-12-01, yesterday, 3 hours ago.")] = None,
    out: Annotated[Path | None, typer.Option(help="A new file for the draft, in place of standard output.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Draft a policy that allows what the logs saw pass, as in shadow mode, and little else. It reads no content."""
    from partseal.adapters.launch.home import find_settings
    from partseal.audit.query import Filter, Logs
    from partseal.audit.traffic import traffic_of
    from partseal.cli.audit_options import Where, record_read
    from partseal.keys.home import POLICY
    from partseal.settings.values import is_url

    elsewhere = None
    if config or not home:
        settings = find_settings(config, home, None)
        if policy is None and (settings.bundle_key or is_url(settings.policy or "")):
            raise InputError("this node runs on a bundle; give the policy's own file with --policy")
        home, policy = settings.home, policy or (Path(settings.policy) if settings.policy else None)
        elsewhere = [settings.audit] if settings.audit else None
    asked = {"event": "decision"} | ({"since": since} if since else {})
    sources, wanted = Where(home, elsewhere).at_hand(), Filter.parse(asked)
    present = load_policy(policy or home / POLICY)
    record_read(sources, "suggest", asked, unrecorded=False)
    with Logs(sources) as logs:
        traffic = traffic_of(logs.oldest(wanted), present.digest)
    if not traffic.decisions:
        raise InputError(f"{home}: the logs show no traffic; set `shadow: true` in the settings, and run the agent")
    text, drafted, notes = asyncio.run(_draft(present, traffic))
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.open("xb") as file:
            file.write(text.encode())
    if as_json or out:
        names = {"principals": [*drafted.principals], "declarations": [*drafted.declarations]}
        report(
            as_json, {"decisions": traffic.decisions, **names, "notes": notes, "policy": text}, *notes, f"wrote {out}"
        )
    else:
        typer.echo(text.encode(), nl=False)


async def _draft(present: Policy, traffic: "Traffic") -> "Draft":
    from partseal.policy.suggestion import draft

    async with running(present.without_team_rego()) as engine:
        return await draft(engine, traffic)
