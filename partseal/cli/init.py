"""`partseal init`."""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

from partseal.cli.options import JsonOption
from partseal.crypto.certificates import TRUST_DOMAIN


def init(
    home: Annotated[Path, typer.Argument(envvar="PARTSEAL_HOME", help="A new or empty folder.")],
    policy: Annotated[Path | None, typer.Option(help="The policy; by default, the health-care starter.")] = None,
    trust_domain: Annotated[str, typer.Option(help="The host part of every SPIFFE id.")] = TRUST_DOMAIN,
    as_json: JsonOption = False,
) -> None:
    """Make a working set-up: the policy, a key authority, and keys and a certificate for each principal."""
    from partseal.crypto.roster import AUTHORITY, Roster
    from partseal.keys.authority import wrapping
    from partseal.keys.authority.founding import create_home
    from partseal.keys.home import POLICY, PRINCIPALS, ROSTER
    from partseal.keys.keyfiles import read_file
    from partseal.policy.document import shown

    create_home(home, policy, trust_domain)
    roster = read_file(home / ROSTER, Roster)
    names = [name for name in roster.names if name != AUTHORITY]
    key_file = home / wrapping.DEFAULT_KEY
    if as_json:
        wrapping_key = str(key_file) if key_file.exists() else None
        report = {"home": str(home), "principals": names, "fingerprint": roster.fingerprint}
        print(json.dumps(report | {"wrapping_key": wrapping_key}))
        return
    lines = [
        f"Made {home}, with keys for {len(names)} principal{'s' * (len(names) != 1)}: {', '.join(names) or 'none'}",
        f"  policy      {home / POLICY}",
        f"  principals  {home / PRINCIPALS}/NAME/ (each runs alone; give it only to that principal)",
        f"  authority   {home / AUTHORITY}/ (it can open all that is sealed to attributes; keep it off gateways)",
    ]
    if key_file.exists():
        advice = f"Move {key_file} elsewhere, and set {wrapping.VARIABLE}."
        lines.append(f"The vault's wrapping key lies beside it. {advice}")
    lines.append(f"After changing the policy's principals: partseal authority sync --home {shlex.quote(str(home))}")
    print("\n".join(shown(line, 2000) for line in lines))
