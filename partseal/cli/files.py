"""`partseal seal`, `open` and `inspect`."""

from __future__ import annotations

import json
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from partseal.cli.authority import UrlOption
from partseal.cli.options import HomeOption, JsonOption, NameOption
from partseal.model.errors import InputError

if TYPE_CHECKING:
    from partseal.keys.files import SealedFile
    from partseal.keys.filestreams import Place, Progress

InArgument = Annotated[str, typer.Argument(metavar="IN", help="A file, or - for standard input.")]
OutOption = Annotated[str, typer.Option(help="A file, which is replaced only on success, or - for standard output.")]

_STANDARD_OUTPUT = ("-", "/dev/stdout", "/dev/fd/1")


def seal(
    source: InArgument,
    home: HomeOption,
    name: NameOption,
    out: OutOption,
    readers: Annotated[list[str] | None, typer.Option(help='Who may open it: "role:billing AND org:mercy".')] = None,
    to: Annotated[list[str] | None, typer.Option(help="Seal to this principal's own key, end to end.")] = None,
    url: UrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Seal and sign a file. With both --readers and --to, both must hold."""
    from partseal.keys.files import seal_file

    formula, recipient = _once("--readers", readers), _once("--to", to)
    if formula is None and recipient is None:
        raise InputError("say who may open it: --readers FORMULA, --to NAME, or both")
    if out in _STANDARD_OUTPUT and sys.stdout.isatty():
        raise InputError("a sealed file is binary; give --out a file, or redirect the output")
    with _working() as progress:
        made = seal_file(
            _in(source),
            _out(out),
            home=home,
            name=name,
            readers=formula,
            to=recipient,
            authority=url,
            progress=progress,
        )
    _warn_of_no_reader(made, home)
    _report(made, [f"Sealed for {_readers(made)}."], as_json, out)


def open_sealed(
    source: InArgument,
    home: HomeOption,
    name: NameOption,
    out: OutOption,
    url: UrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Verify and open a sealed file, or a sealed part saved from a message. The opening is recorded first."""
    from partseal.keys.files import open_file

    with _working() as progress:
        opened = open_file(_in(source), _out(out), home=home, name=name, authority=url, progress=progress)
    if opened.signer_revoked:
        _warn(f"the key of {opened.signer} has been revoked, and whoever holds it could have signed this since")
    if opened.attachments:
        _warn("its protected regions are sealed apart, and stay filled in this copy")
    _report(opened, [f"Opened. Signed by {_signer(opened)}."], as_json, out)


def inspect(
    source: InArgument,
    home: Annotated[Path | None, typer.Option(envvar="PARTSEAL_HOME", help="Verify it against this set-up.")] = None,
    name: Annotated[str | None, typer.Option("--as", help="Say whether this principal's keys fit.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show what anyone who holds a sealed file can see. It is not opened."""
    from partseal.keys.files import inspect_file

    with _working() as progress:
        found = inspect_file(_in(source), home=home, name=name, progress=progress)
    signature = "verified, but that key is now revoked" if found.signer_revoked else "verified"
    rows = {
        "signed by": _signer(found),
        "signature": signature if found.verified else "NOT verified, so all of this is only claimed; give --home",
        "sealed for": _readers(found),
        "epoch": found.epoch,
        "keys fit": None if found.can_open is None else "yes" if found.can_open else "no",
        "size": f"{found.size:,} bytes" + (", rounded up" if found.size <= 64 << 10 else ""),
        "types": ", ".join(found.types),
        "declarations": ", ".join(found.label.get("declarations", ())),
        "level": found.label.get("confidentiality"),
        "message": found.message_id if found.to else None,
        "sent to": ", ".join(found.to),
        "purpose": found.purpose,
        "regions": found.attachments,
        "id": found.id,
    }
    _report(found, [f"{title:13}{value}" for title, value in rows.items() if value], as_json)


def _once(option: str, values: list[str] | None) -> str | None:
    """Taking the last of several would silently change who can read the file."""
    if values and len(values) > 1:
        raise InputError(f'give {option} once; for several readers, join them: --readers "id:ann OR id:bob"')
    return values[0] if values else None


def _in(source: str) -> Place:
    # Unbuffered, since a buffered read does not notice a signal while it waits on a stalled pipe for the rest.
    return open(0, "rb", buffering=0, closefd=False) if source == "-" else source


def _out(out: str) -> Place:
    if not out or out.endswith("/"):
        raise InputError("--out needs a file's name, or - for standard output")
    return sys.stdout.buffer if out in _STANDARD_OUTPUT else out


@contextmanager
def _working() -> Iterator[Progress | None]:
    """Show progress on a terminal. A request to stop becomes an exit, so that the audit log is signed and closed."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) == signal.SIG_DFL:
                    stack.callback(signal.signal, number, signal.signal(number, lambda got, _: sys.exit(128 + got)))
        if not sys.stderr.isatty():
            yield None
            return
        from rich import progress
        from rich.console import Console

        columns = progress.TextColumn("{task.description}"), progress.BarColumn(), progress.DownloadColumn()
        bar = progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
        task = stack.enter_context(bar).add_task("", total=None)
        yield lambda step, done, total: bar.update(task, description=step, completed=done, total=total)


def _warn_of_no_reader(made: SealedFile, home: Path) -> None:
    """A mistyped attribute seals a file that nobody opens. It is no error: a reader may join later, or by token."""
    if made.can_open or made.readers is None:
        return
    from partseal.keys.home import Folder
    from partseal.model.formula import parse
    from partseal.policy.language import load_policy

    with suppress(InputError):
        principals = load_policy(Folder.find(home, made.signer).policy).principals.values()
        formula = parse(made.readers)
        if not any(formula.satisfied_by(each.attributes) for each in principals if made.recipient in (None, each.name)):
            _warn("no principal in the policy can open this; check the spelling before you delete the original")


def _readers(file: SealedFile) -> str:
    if file.recipient is None:
        return file.readers or "nobody: it is signed, and not encrypted"
    return f"{file.recipient} alone" + (f", if it holds {file.readers}" if file.readers else "")


def _signer(file: SealedFile) -> str:
    return file.signer + ("" if file.origin == file.signer else f", who names {file.origin} as its origin")


def _warn(text: str) -> None:
    from partseal.policy.document import shown

    print(f"warning: {shown(text, 1000)}", file=sys.stderr)


def _report(file: SealedFile, lines: list[str], as_json: bool, out: str = "") -> None:
    from partseal.policy.document import shown

    text = json.dumps(file._asdict()) if as_json else "\n".join(shown(line, 5000) for line in lines)
    print(text, file=sys.stderr if out in _STANDARD_OUTPUT else sys.stdout)
