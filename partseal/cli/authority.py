"""`partseal authority`: the key authority's commands, and what a principal asks of it."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from partseal.cli.authority_status import status, waiting_lines
from partseal.cli.join import invite
from partseal.cli.options import HomeOption, JsonOption, NameOption
from partseal.model.errors import InputError, from_extra
from partseal.model.formula import fold

if TYPE_CHECKING:
    from partseal.keys.authority.operations import AuthorityAdmin
    from partseal.keys.home import Folder

app = typer.Typer(no_args_is_help=True, help="Enrol, change and revoke principals, and serve their keys.")

UrlOption = Annotated[
    str | None, typer.Option("--authority", envvar="PARTSEAL_AUTHORITY", help="The address of the authority's service.")
]
OutsideOption = Annotated[bool, typer.Option("--from-issuer", help="It is known from tokens, not from the policy.")]
_PLACE = "A pkcs11: or transit:// URL, or `file`. By default, where the present key is."
SigningKeyOption = Annotated[str | None, typer.Option("--signing-key", metavar="URL", help=_PLACE)]
PlaceOption = Annotated[str | None, typer.Option("--to", metavar="URL", help=_PLACE)]

_ARMOUR = "PARTSEAL KEY REQUEST"


app.command()(status)
app.command()(invite)


@app.command()
def sync(home: HomeOption, url: UrlOption = None, as_json: JsonOption = False) -> None:
    """Apply the policy and the settings to every folder, and renew what is due. A folder alone asks --authority."""
    from partseal.keys.home import Folder, is_home

    if is_home(home):
        with _admin(home, as_json) as admin:
            admin.sync()
        if admin.waiting:
            raise typer.Exit(1)
    else:
        _renew_remotely(Folder.alone(home), url, as_json, rotate=False)


@app.command()
def request(
    folder: Annotated[Path, typer.Argument(help="The principal's folder, on its own machine.")],
    name: NameOption,
    replace: Annotated[bool, typer.Option("--replace", help="Make new keys beside those that it has.")] = False,
    signing_key: SigningKeyOption = None,
) -> None:
    """Make a principal's secret keys where it runs, and print a request that holds only the public ones."""
    from partseal.keys.authority.change import request_enrolment

    text = base64.encodebytes(request_enrolment(folder, _name(name), replace=replace, signing_key=signing_key)).decode()
    print(f"-----BEGIN {_ARMOUR}-----\n{text}-----END {_ARMOUR}-----")


@app.command()
def add(
    name: Annotated[str, typer.Argument(help="A principal in the policy.")],
    home: HomeOption,
    request: Annotated[Path | None, typer.Option(help="What `authority request` printed; else keys are made.")] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Revoke its keys and certificates for new ones.")] = False,
    signing_key: SigningKeyOption = None,
    from_issuer: OutsideOption = False,
    as_json: JsonOption = False,
) -> None:
    """Enrol a principal, and write its folder under HOME/principals."""
    from partseal.crypto.enrolment import KeyRequest
    from partseal.keys.keyfiles import read_file

    asked = read_file(request, lambda data: KeyRequest.from_bytes(_unarmoured(data))) if request else None
    with _admin(home, as_json) as admin:
        admin.add(_name(name), asked, replace=replace, vouched=from_issuer, signing_key=signing_key)


@app.command()
def revoke(
    home: HomeOption,
    name: Annotated[str | None, typer.Argument(help="The principal.")] = None,
    certificate: Annotated[str | None, typer.Option(help="Only this certificate: a PEM file, or a hex serial.")] = None,
    reason: Annotated[str, typer.Option(help="For the audit log.")] = "",
    from_issuer: OutsideOption = False,
    as_json: JsonOption = False,
) -> None:
    """Revoke a principal, or one certificate. It cannot be undone, but `add --replace` enrols a principal afresh."""
    from partseal.keys.authority import invitations

    if (name is None) == (certificate is None):
        raise InputError("give either a principal's name or --certificate")
    with _admin(home, as_json) as admin:
        if name is not None:
            admin.revoke(_name(name), reason, vouched=from_issuer)
            invitations.cancel(admin, _name(name))  # one for a principal that was already revoked would still hold
        elif certificate is not None:
            admin.revoke_certificate(_serial(certificate), reason)


@app.command()
def rotate(
    home: HomeOption,
    name: Annotated[str, typer.Option("--as", help="A principal, or `authority` for the master secret.")],
    signing_key: SigningKeyOption = None,
    url: UrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Replace a principal's own keys, or the authority's. What was sealed or logged still opens and verifies."""
    from partseal.crypto.roster import AUTHORITY
    from partseal.keys import renewal
    from partseal.keys.home import Folder

    if fold(name.strip()) == AUTHORITY:
        with _admin(home, as_json) as admin:
            admin.rotate(signing_key)
        return
    folder = Folder.find(home, name)
    if url or folder.home is None:
        _renew_remotely(folder, url, as_json, rotate=True, signing_key=signing_key)
    else:
        with _admin(home, as_json) as admin:
            renewal.renew(folder, admin.answer, rotate=True, signing_key=signing_key)


@app.command()
def rotate_ca(
    home: HomeOption,
    finish: Annotated[bool, typer.Option("--finish", help="Make no new CA; stop trusting earlier ones now.")] = False,
    to: PlaceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Replace the CA. The old one is trusted until a week after every principal has renewed its certificate."""
    if finish and to:
        raise InputError("--finish makes no new CA, so it takes no --to")
    with _admin(home, as_json) as admin:
        admin.retire_cas() if finish else admin.rotate_ca(to)
        awaited = admin.authority().awaited()
    if not (as_json or finish):
        names = ", ".join(awaited[:40]) + (", ..." if len(awaited) > 40 else "")
        lines = [f"The old CA stays trusted until a week after these have renewed: {names}"] if awaited else []
        lines = lines or ["The old CA stays trusted for a week. By then, stock clients must load their new files."]
        _report({}, [*lines, "Make a new backup."], as_json)


@app.command()
def rotate_wrapping_key(home: HomeOption, to: PlaceOption = None, as_json: JsonOption = False) -> None:
    """Encrypt the vault under a new wrapping key. Its file keeps the earlier keys, which open earlier backups."""
    with _admin(home, as_json) as admin:
        admin.rotate_wrapping_key(to)
    if not as_json:
        place = admin.key.file or "the environment"
        what = "The new key's URL" if admin.key.url else "The new key"
        lines = [f"{what} is in {place}. Copy it to where you keep the key for backups."]
        if admin.key.url:
            lines.append("Any keys in hex below it still open earlier backups: move those lines off this machine.")
        _report({}, lines, as_json)


@app.command()
def renew(home: HomeOption, as_json: JsonOption = False) -> None:
    """Renew the certificates and the CA that are due, and apply no policy. Nodes in HOME run this by themselves."""
    with _admin(home, as_json) as admin:
        admin.renew_certificates()


@app.command()
def backup(
    home: HomeOption,
    out: Annotated[Path, typer.Option(help="The file to write.")],
    as_json: JsonOption = False,
) -> None:
    """Write all of HOME to one file, encrypted under the wrapping key. Keep a copy of that key apart from it."""
    from partseal.keys.authority.backup import back_up
    from partseal.keys.authority.operations import AuthorityAdmin

    with AuthorityAdmin(home) as admin:
        count = back_up(admin, out)
    line = f"Wrote {count} files to {out}. It cannot be restored without the wrapping key, which is not in it."
    _report({"backup": str(out), "files": count}, [line], as_json)


@app.command()
def restore(
    backup: Annotated[Path, typer.Argument(help="A file that `authority backup` wrote.")],
    home: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    roster: Annotated[list[Path] | None, typer.Option(help="A node's roster.seen.cbor; give several.")] = None,
    no_roster: Annotated[bool, typer.Option("--no-roster", help="None is left; forget later revocations.")] = False,
    policy: Annotated[Path | None, typer.Option(help="The current policy, in place of the backup's.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Make a HOME from a backup. PARTSEAL_WRAPPING_KEY must hold or name the wrapping key."""
    from partseal.keys.authority import backup as backups
    from partseal.keys.authority.standing import standing

    if bool(roster) == no_roster:
        raise InputError(
            "a backup knows of no later revocation, so give the newest roster that any node has with --roster, "
            "or else --no-roster"
        )
    backups.restore(backup, home, roster or (), policy)
    restored, rows = standing(home)
    revoked = [row.name for row in rows if row.state == "revoked"]
    lines = [f"Restored {home} at epoch {restored.epoch}. Revoked: {', '.join(revoked) or 'nobody'}."]
    lines += [f"  {row.name}: {problem}" for row in rows for problem in row.problems]
    if no_roster:
        lines.append("Revoke again whoever was revoked after the backup, and then make a new backup.")
    _report(
        {"home": str(home), "roster": restored.version, "epoch": restored.epoch, "revoked": revoked}, lines, as_json
    )


@app.command()
def serve(
    home: HomeOption,
    listen: Annotated[str | None, typer.Option(help="HOST:PORT; by default 127.0.0.1:8440.")] = None,
    config: Annotated[Path | None, typer.Option(help="A node's config file, for identity, limits and so on.")] = None,
) -> None:
    """Serve rosters, keys, certificates, access tokens and emergency access, over TLS 1.3."""
    with from_extra("the authority's service", "authority"):
        from partseal.adapters.authority.service import run

    run(home, listen, config)


@app.command()
def emergency(
    sealed: Annotated[Path, typer.Argument(help="One sealed part.")],
    home: HomeOption,
    name: NameOption,
    reason: Annotated[str, typer.Option(help="Why. It is recorded and reviewed.")],
    out: Annotated[Path, typer.Option(help="Where to write the opened part.")],
    url: UrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Break the glass on one part. The authority records it, raises an alert, and releases that part's key alone."""
    from partseal.keys.authority.emergency import break_glass

    audit_id = break_glass(sealed, out, home=home, name=name, reason=reason, url=url)
    line = f"Opened {sealed} to {out}. This emergency access is recorded as {audit_id}, and awaits review."
    _report({"out": str(out), "audit_id": audit_id}, [line], as_json)


@contextmanager
def _admin(home: Path, as_json: bool) -> Iterator[AuthorityAdmin]:
    """Work on HOME, and then report what was recorded."""
    from partseal.keys.authority.operations import AuthorityAdmin

    with AuthorityAdmin(home) as admin:
        yield admin
        roster = admin.authority().roster
    changes = [{"event": entry.event, "principal": entry.recipient, **(entry.detail or {})} for entry in admin.done]
    _report_changes(changes, roster.version, roster.epoch, admin.unenrolled, admin.waiting, as_json)


def _renew_remotely(
    folder: Folder, url: str | None, as_json: bool, *, rotate: bool, signing_key: str | None = None
) -> None:
    from partseal.keys import joining, renewal
    from partseal.keys.authority.standing import waiting_changes
    from partseal.keys.client import AuthorityClient, has_joined

    client, known = AuthorityClient(folder, url), folder.roster()
    folder.remember(renewal.newest_roster(folder, client, known))
    renewed = renewal.renew(
        folder, client.renew, keys=folder.token_file.exists(), rotate=rotate, signing_key=signing_key
    )
    changes = [{"event": "key-rotation" if rotate else "renewal", "principal": folder.name}] if renewed else []
    takes_policy = has_joined(folder) and not rotate
    if takes_policy and joining.fetch_policy(folder, client):
        changes.append({"event": "policy-change", "principal": folder.name})
    roster, waiting = folder.roster(), waiting_changes(folder.path) if takes_policy else []
    _report_changes(changes, roster.version, roster.epoch, [], waiting, as_json)
    if waiting:
        raise typer.Exit(1)


def _report_changes(
    changes: list[Any], version: int, epoch: int, unenrolled: list[str], waiting: list[str], as_json: bool
) -> None:
    lines = []
    for change in changes:
        if change["event"] != "key-issue":
            facts = [f"{key} {value}" for key, value in list(change.items())[2:] if key not in ("epoch", "roster")]
            lines.append(f"{change['event']:17}  {'; '.join(filter(None, [change['principal'], *facts]))}")
    if issued := [change["principal"] for change in changes if change["event"] == "key-issue"]:
        lines.append(f"{'key-issue':17}  {', '.join(issued) if len(issued) < 6 else f'{len(issued)} principals'}")
    lines += [
        f"{name} is in the policy and has no keys; use `partseal authority invite` or `add`" for name in unenrolled
    ]
    lines.append(f"{'Now at' if changes else 'Nothing to do at'} roster {version}, epoch {epoch}.")
    report = {"roster": version, "epoch": epoch, "changes": changes, "unenrolled": unenrolled}
    _report(report | {"policy_waiting": waiting}, lines + waiting_lines(waiting), as_json)


def _report(report: Mapping[str, Any], lines: list[str], as_json: bool) -> None:
    from partseal.policy.document import shown

    print(json.dumps(report) if as_json else "\n".join(shown(line, 2000) for line in lines))


def _name(text: str) -> str:
    from partseal.policy.attributes import principal_from

    return principal_from(text, {}).name


def _unarmoured(data: bytes) -> bytes:
    from partseal.keys.keyfiles import text_of

    found = re.findall(rf"-----BEGIN {_ARMOUR}-----([^-]*)-----END {_ARMOUR}-----", text_of(data))
    if len(found) != 1:
        raise InputError("it must hold exactly one request, as `partseal authority request` prints it")
    return base64.b64decode(re.sub(r"[^A-Za-z0-9+/=]", "", found[0]))


def _serial(text: str) -> int:
    from cryptography.x509 import load_pem_x509_certificate

    from partseal.keys.keyfiles import read_file, text_of

    digits = re.fullmatch(r"(?:serial=|0x)?([0-9a-f]{1,42})", text.strip().lower().replace(":", ""))
    if digits and not Path(text).exists():
        return int(digits[1], 16)
    return read_file(Path(text), lambda data: load_pem_x509_certificate(text_of(data).encode())).serial_number
