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
    wrapping_key: Annotated[str | None, typer.Option(metavar="URL", help="Keep the wrapping key in custody.")] = None,
    ca_key: Annotated[str | None, typer.Option(metavar="URL", help="Keep the CA's key in custody.")] = None,
    signing_key: Annotated[
        list[str] | None, typer.Option(metavar="NAME=URL", help="Keep a principal's signing key in custody.")
    ] = None,
    authority_only: Annotated[
        bool, typer.Option("--authority-only", help="Make no principal's keys: each host joins with its own.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Make a working set-up: the policy, a key authority, and keys and a certificate for each principal."""
    from partseal.cli.policy_output import warn_of_lookalikes
    from partseal.crypto.roster import AUTHORITY, Roster
    from partseal.keys.authority import wrapping
    from partseal.keys.authority.founding import create_home
    from partseal.keys.home import POLICY, PRINCIPALS, ROSTER
    from partseal.keys.keyfiles import read_file
    from partseal.model.errors import InputError
    from partseal.model.formula import fold
    from partseal.policy.document import shown
    from partseal.policy.language import load_policy

    signing_keys = {fold(name.strip()): url for name, _, url in (each.partition("=") for each in signing_key or ())}
    if len(signing_keys) < len(signing_key or ()):
        raise InputError("--signing-key is NAME=URL, and is given once for each principal")
    create_home(
        home,
        policy,
        trust_domain,
        wrapping_key=wrapping_key,
        ca_key=ca_key,
        signing_keys=signing_keys,
        authority_only=authority_only,
    )
    warn_of_lookalikes(load_policy(policy or home / POLICY))
    roster = read_file(home / ROSTER, Roster)
    names = [name for name in roster.names if name != AUTHORITY]
    key_file = home / wrapping.DEFAULT_KEY
    held = wrapping.WrappingKey(home).url
    if as_json:
        report = {"home": str(home), "principals": names, "fingerprint": roster.fingerprint}
        print(json.dumps(report | {"wrapping_key": str(held or key_file) if held or key_file.exists() else None}))
        return
    lines = [
        f"Made {home}, with keys for {len(names)} principal{'s' * (len(names) != 1)}: {', '.join(names) or 'none'}",
        f"  policy      {home / POLICY}",
        f"  principals  {home / PRINCIPALS}/NAME/ (each runs alone; give it only to that principal)",
        f"  authority   {home / AUTHORITY}/ (it can open all that is sealed to attributes; keep it off gateways)",
    ]
    if authority_only:
        lines[0] = f"Made {home}, with an authority and no principal's keys."
        lines[2] = "  principals  none yet: run `partseal authority serve`, and `partseal authority invite NAME`"
    if held:
        lines.append(f"The wrapping key is {held.description}. Keep its URL with your backups.")
    elif key_file.exists():
        advice = f"Move {key_file} elsewhere, and set {wrapping.VARIABLE}."
        lines.append(f"The vault's wrapping key lies beside it. {advice}")
    lines.append(f"After changing the policy's principals: partseal authority sync --home {shlex.quote(str(home))}")
    print("\n".join(shown(line, 2000) for line in lines))
