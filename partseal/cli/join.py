"""`partseal authority invite` and `partseal join`: a new host in two commands."""

import inspect
import json
import os
import sys
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import urlsplit

import typer

from partseal.cli.gateway import gateway
from partseal.cli.options import HomeOption, JsonOption
from partseal.model.errors import InputError

if TYPE_CHECKING:
    from partseal.crypto.invitation import Invitation

_MAX_LIFE = 30 * 86400
_MAX_TEXT = 1 << 20


def invite(
    name: Annotated[str, typer.Argument(help="A principal in the policy.")],
    home: HomeOption,
    hosts: Annotated[
        list[str] | None, typer.Option("--host", help="A name or address at which others call it. Repeatable.")
    ] = None,
    url: Annotated[
        str | None,
        typer.Option("--authority", envvar="PARTSEAL_AUTHORITY", help="The service's address; by default, its own."),
    ] = None,
    life: Annotated[str, typer.Option(help="How long the invitation is good, up to 30 days.")] = "1h",
    replace: Annotated[bool, typer.Option("--replace", help="Joining revokes the keys that it has.")] = False,
    cancel: Annotated[bool, typer.Option("--cancel", help="Withdraw its invitation instead.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Print an invitation with which one host can run `partseal join`, once. Keep it secret until then."""
    from partseal.crypto.certificates import check_host
    from partseal.keys.authority import invitations
    from partseal.keys.authority.hosts import invited_hosts
    from partseal.keys.authority.operations import AuthorityAdmin
    from partseal.keys.client import known_address
    from partseal.policy.attributes import principal_from
    from partseal.policy.document import shown
    from partseal.settings.values import is_loopback

    name = principal_from(name, {}).name
    named = list(dict.fromkeys(check_host(host.strip()) for each in hosts or () for host in each.split(",")))
    with AuthorityAdmin(home) as admin:
        if cancel:
            if not invitations.cancel(admin, name):
                raise InputError(f"{name!r} has no open invitation; if a host has used one, revoke the principal")
            print(json.dumps({"cancelled": name}) if as_json else shown(f"Cancelled the invitation for {name}.", 2000))
            return
        if not url:
            url, elsewhere = known_address(admin.folder), not all(map(is_loopback, named))
            if not url or (elsewhere and is_loopback(urlsplit(url).hostname or "")):
                raise InputError(
                    "give the address at which the host reaches the service: --authority https://HOST:PORT"
                )
        made, kept = invitations.invite(admin, name, url.strip(), life=_seconds(life), hosts=named, replace=replace)
        certified = admin.settings.hosts.get(name) or named or invited_hosts(admin.home).get(name)
    certified = certified or ["only loopback, since no --host is given"]
    ends = datetime.fromtimestamp(kept.expires, UTC)
    if as_json:
        print(json.dumps({"invitation": made.to_text(), "name": name, "authority": url, "expires": ends.isoformat()}))
        return
    print(made.to_text())
    note = f"With this, one host can `partseal join` as {name} at {url}, until {ends:%Y-%m-%d %H:%M} UTC."
    print(shown(f"{note} Its certificate will name {', '.join(certified)}.", 2000), file=sys.stderr)


def join(
    invitation: Annotated[
        list[str] | None,
        typer.Argument(
            envvar="PARTSEAL_INVITATION", help="A file that holds it, - for standard input, or the invitation itself."
        ),
    ] = None,
    no_start: Annotated[bool, typer.Option("--no-start", help="Only enrol, for `run` or the middleware.")] = False,
    signing_key: Annotated[
        str | None, typer.Option(metavar="URL", help="Make its signing key at this pkcs11: or transit:// URL.")
    ] = None,
    **options: Any,
) -> None:
    """Make this host's keys in the new folder --home, enrol them, and run as `gateway` does. Later, it only runs."""
    from partseal.keys import joining
    from partseal.keys.home import Folder
    from partseal.model.formula import fold
    from partseal.policy.document import shown
    from partseal.settings.config import load_config

    path = load_config(options["config"], home=options["home"], name="joining").home.absolute()
    enrolled = joining.is_enrolled(path)
    given = _read(" ".join(invitation or ()), needed=not enrolled)
    name = given.name if given else Folder.alone(path).name
    wanted = options["name"] or name
    with suppress(InputError):
        wanted = options["name"] or load_config(options["config"], home=path).name
    if fold(wanted.strip()) != name:
        raise InputError(f"the settings are for {wanted!r}, but this host is {name!r}")
    if given and joining.join(path, given, signing_key):
        note = (
            f"Joined as {name}, under the authority {Folder.alone(path).roster().fingerprint}. Its keys are in {path}."
        )
        print(shown(note, 2000), file=sys.stderr)
    if not no_start:
        options.update(home=path, name=name)
        gateway(**options)


# typer reads the signature, so this gives `join` every option of `gateway`.
join.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [*list(inspect.signature(join).parameters.values())[:-1], *inspect.signature(gateway).parameters.values()]
)
join.__annotations__ |= gateway.__annotations__


def _read(given: str, *, needed: bool) -> "Invitation | None":
    """No error repeats the argument unless it names a file, since it may be a damaged invitation."""
    from partseal.crypto.invitation import Invitation, is_invitation
    from partseal.keys.keyfiles import read_file, text_of

    def parse(data: bytes) -> Invitation | None:
        text = text_of(data[:_MAX_TEXT])
        return Invitation.from_text(text) if text or needed else None

    if given == "-":
        return parse(sys.stdin.buffer.read(_MAX_TEXT))
    if os.path.exists(given):
        return read_file(Path(given), parse)
    if is_invitation(given):
        return Invitation.from_text(given)
    if needed:
        cause = "that is neither an invitation nor a file" if given else "this host has not joined yet"
        raise InputError(
            f"{cause}; give what `partseal authority invite` printed: in a file, as - on standard input, "
            "or in PARTSEAL_INVITATION"
        )
    return None


def _seconds(life: str) -> float:
    from pydantic import TypeAdapter

    from partseal.settings.values import Seconds

    with suppress(ValueError):
        if 1 <= (seconds := TypeAdapter[float](Seconds).validate_python(life)) <= _MAX_LIFE:
            return seconds
    raise InputError("--life: give a time from 1s to 30 days, such as 10 min or 24h")
