"""`partseal authority status`."""

import json
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import typer

from partseal.cli.options import HomeOption, JsonOption

if TYPE_CHECKING:
    from partseal.keys.authority.drift import NodeStanding


def status(home: HomeOption, as_json: JsonOption = False) -> None:
    """Show each principal, and what its nodes last ran on. Exit 1 if one has drifted, or needs `sync` or `apply`."""
    from partseal.keys.authority import drift, invitations
    from partseal.keys.authority.standing import standing, waiting_changes
    from partseal.policy.document import shown

    roster, rows = standing(home)
    policy, waiting = drift.policy_digest(home), waiting_changes(home)
    nodes = drift.nodes_of(home, roster, policy)
    invited = {name: _moment(each.expires) for name, each in invitations.pending(home, roster).items()}
    width = max(map(len, [*(row.name for row in rows), *invited]))
    head = f"Authority {roster.fingerprint}, roster {roster.version} of {_minute(_moment(roster.issued))}"
    lines = [f"{head}, epoch {roster.epoch}, policy {_short(policy)}"]
    if len(roster.cas) > 1:
        lines.append("An earlier CA is still trusted.")
    for row in rows:
        ends = f"certificate until {row.certificate_ends[:10]}" if row.certificate_ends else ""
        unheard = "no contact" if row.state == "keys elsewhere" and not nodes.get(row.name) else ""
        facts = "; ".join(filter(None, [ends, unheard, *row.problems]))
        lines.append(f"  {row.name:{width}}  {row.state:14}  {facts}".rstrip())
        lines += [f"    {_line(node)}" for node in nodes.get(row.name, ())]
    lines += [f"  {name:{width}}  {'invited':14}  until {_minute(ends)}" for name, ends in invited.items()]
    drifted = any(node.drift and not node.silent for each in nodes.values() for node in each)
    if drifted:
        lines.append("Run `partseal authority sync` here, and then on each host that still differs.")
    report = {
        "fingerprint": roster.fingerprint,
        "roster": roster.version,
        "epoch": roster.epoch,
        "issued": roster.issued,
        "policy": policy,
        "principals": [row._asdict() | {"nodes": [each._asdict() for each in nodes.get(row.name, ())]} for row in rows],
        "invited": invited,
        "policy_waiting": waiting,
    }
    print(json.dumps(report) if as_json else "\n".join(shown(line, 2000) for line in lines + waiting_lines(waiting)))
    if waiting or drifted or any(row.problems for row in rows):
        raise typer.Exit(1)


def waiting_lines(waiting: list[str]) -> list[str]:
    from partseal.policy.in_force import WAITING

    return [f"{WAITING.capitalize()}:", *(f"  {each}" for each in waiting)] if waiting else []


def _line(node: "NodeStanding") -> str:
    certificate = (
        f"{node.certificate[-8:]} until {(node.certificate_ends or '')[:10]}" if node.certificate else "unknown"
    )
    facts = f"policy {_short(node.policy)}, roster {node.roster or 'unknown'}, certificate {certificate}"
    heard = f"last contact {_minute(node.last_contact)}{' (silent)' if node.silent else ''}"
    return "; ".join([f"{node.node or 'a client'}: {facts}, {heard}", *node.drift])


def _short(digest: str | None) -> str:
    return digest.rpartition(":")[2][:12] if digest else "unknown"


def _moment(seconds: int) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()


def _minute(moment: str) -> str:
    return f"{moment[:10]} {moment[11:16]} UTC"
