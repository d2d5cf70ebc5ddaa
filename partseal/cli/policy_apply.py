"""`partseal policy apply`: let a change that weakens a policy file come into force."""

from typing import Annotated

import typer

from partseal.cli.options import HomeOption, JsonOption
from partseal.cli.policy_output import report
from partseal.policy.in_force import PolicyFiles


def apply(
    home: HomeOption,
    yes: Annotated[bool, typer.Option("--yes", help="Let nodes and the authority take it.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show what a changed policy file weakens, and with --yes put it in force. Exit 1 if it still waits."""
    from partseal.keys.home import policies_in_force

    offers = [(record, PolicyFiles.read(record.source)) for record in policies_in_force(home)]
    weakens = {str(record.source): found for record, offered in offers if (found := record.waiting(offered))}
    lines = [line for source, found in weakens.items() for line in (f"{source}:", *(f"  {each}" for each in found))]
    if yes:
        for record, offered in offers:
            record.apply(offered)
    if not weakens:
        lines.append("Nothing waits: the policy weakens nothing that is in force.")
    else:
        lines.append("Applied. Nodes take it in a second or so." if yes else "Not applied; to apply it, add --yes.")
    report(as_json, {"weakens": weakens, "applied": yes}, *lines)
    raise typer.Exit(1 if weakens and not yes else 0)
