"""`partseal probe`: gather the operator's credentials, run the probes, and report."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from partseal.cli.options import JsonOption
from partseal.model.errors import InputError, from_extra
from partseal.model.formula import fold
from partseal.probe import credentials as files
from partseal.probe import reports, suite
from partseal.probe.apis import APIS
from partseal.probe.credentials import Credentials, Fault, Identity
from partseal.probe.endpoint import Endpoint
from partseal.probe.leaks import is_loopback
from partseal.probe.minting import with_minted
from partseal.probe.results import Probe, Report
from partseal.probe.trial import Settings

_HOME, _FILES, _SCOPE, _REPORTS = "Credentials from a home", "Credentials from files", "What to check", "Reports"
_SERVICES = "Models, tools and other protocols"
_DEFAULTS = Settings()
_FOR_A_MODEL = 120
_TIMEOUT = f"For the whole run: {_DEFAULTS.seconds:g}, or {_FOR_A_MODEL} for a model. One exchange may take half."


def _option(panel: str, text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, **more)


def _file(panel: str, text: str, *names: str) -> Any:
    return _option(panel, text, *names, metavar="FILE")


def probe(
    url: Annotated[str | None, typer.Argument(metavar="URL", help="Your own endpoint, as its clients have it.")] = None,
    dialect: Annotated[
        str, _option(_SERVICES, f"What the endpoint speaks: {', '.join(suite.DIALECTS)}.", metavar="NAME")
    ] = _DEFAULTS.dialect,
    outbound: Annotated[
        bool, _option(_SERVICES, "The URL is /to/NAME on an outbound listener: call as its agent.", "--outbound")
    ] = False,
    inbound: Annotated[
        str | None, _option(_SERVICES, "With --outbound: the same edge's A2A URL, for --other to call.", metavar="URL")
    ] = None,
    model: Annotated[str | None, _option(_SERVICES, "The model to call.", metavar="NAME")] = None,
    tool: Annotated[
        str | None,
        _option(_SERVICES, "A harmless MCP tool or ANP method that returns its one text argument.", metavar="NAME"),
    ] = None,
    denied_tool: Annotated[
        str | None, _option(_SERVICES, "One without arguments, whose result the caller may not read.", metavar="NAME")
    ] = None,
    agent: Annotated[
        str | None, _option(_SERVICES, "The ACP agent to run, if the server has several.", metavar="NAME")
    ] = None,
    real_key: Annotated[Path | None, _file(_SERVICES, "The service's key, to look for. It is never sent.")] = None,
    home: Annotated[
        Path | None, _option(_HOME, "A folder made by `partseal init`.", "--home", envvar="PARTSEAL_HOME")
    ] = None,
    name: Annotated[str | None, _option(_HOME, "The first identity.", "--as", metavar="NAME")] = None,
    other: Annotated[str | None, _option(_HOME, "The second identity.", metavar="NAME")] = None,
    ca: Annotated[Path | None, _file(_FILES, "The CA to trust. By default the home's, or the system's.")] = None,
    cert: Annotated[Path | None, _file(_FILES, "The first identity's client certificate.")] = None,
    key: Annotated[Path | None, _file(_FILES, "Its key, if that is in a file of its own.")] = None,
    token: Annotated[Path | None, _file(_FILES, "Its access token.")] = None,
    dpop_key: Annotated[Path | None, _file(_FILES, "The P-256 key that its token is bound to.")] = None,
    other_cert: Annotated[Path | None, _file(_FILES, "The second identity's client certificate.")] = None,
    other_key: Annotated[Path | None, _file(_FILES, "Its key.")] = None,
    other_token: Annotated[Path | None, _file(_FILES, "Its access token.")] = None,
    other_dpop_key: Annotated[Path | None, _file(_FILES, "The key that its token is bound to.")] = None,
    faulty: Annotated[
        list[str] | None, _option(_FILES, f"One that must be refused: {', '.join(Fault)}.", metavar="KIND=FILE")
    ] = None,
    policy: Annotated[Path | None, _file(_SCOPE, "The endpoint's policy. By default the home's.")] = None,
    recipient: Annotated[
        str | None, _option(_SCOPE, "The endpoint's principal, if its certificate does not say.", metavar="NAME")
    ] = None,
    purpose: Annotated[str | None, _option(_SCOPE, "The messages' purpose_of_use, if one is needed.")] = None,
    allow_tls12: Annotated[bool, _option(_SCOPE, "Allow TLS 1.2 with strong suites.", "--allow-tls12")] = False,
    max_body: Annotated[
        int, _option(_SCOPE, "The largest body that the endpoint may take.", metavar="BYTES", min=1024, max=1 << 32)
    ] = _DEFAULTS.max_body,
    only: Annotated[list[str] | None, _option(_SCOPE, "Run only this probe or group.", metavar="NAME")] = None,
    skip: Annotated[list[str] | None, _option(_SCOPE, "Leave out this probe or group.", metavar="NAME")] = None,
    timeout: Annotated[float | None, _option(_SCOPE, _TIMEOUT, metavar="SECONDS", min=0.1, max=1200)] = None,
    listing: Annotated[bool, _option(_REPORTS, "Show what would be sent, and send nothing.", "--list")] = False,
    junit: Annotated[Path | None, _file(_REPORTS, "Also write a JUnit report.")] = None,
    html: Annotated[Path | None, _file(_REPORTS, "Also write a self-contained HTML report.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Test your own agent, model or tool endpoint. Exit 0 only if nothing failed or was inconclusive."""
    dialect = dialect.strip().lower()
    seconds = timeout or (_FOR_A_MODEL if dialect in APIS else _DEFAULTS.seconds)
    recipient = recipient and fold(recipient.strip())
    settings = Settings(
        seconds, allow_tls12, max_body, purpose, recipient, dialect, outbound, inbound, model, tool, denied_tool, agent
    )
    _check_fit(settings, real_key)
    probes = suite.select(_names(only), _names(skip), suite.probes_for(settings))
    if listing:
        _print_json(reports.plan_as_json(probes)) if as_json else reports.print_plan(probes, Console())
        return
    if url is None:
        raise InputError("give the URL of your endpoint; there is no default")
    if dialect in APIS and not model:
        raise InputError(f"--dialect {dialect} needs the model to call (--model)")
    if dialect == "anp" and not tool:
        raise InputError("--dialect anp needs a harmless method that takes one text (--tool)")
    for path in filter(None, (junit, html)):
        if path.is_dir() or not path.parent.is_dir():
            raise InputError(f"{path}: a report needs the name of a file, in a folder that exists")
    if html:
        with from_extra("--html", "review"):
            import_module("jinja2")

    credentials = Credentials(
        _identity("", name, cert, key, token, dpop_key),
        _identity("other-", other, other_cert, other_key, other_token, other_dpop_key),
        files.read_certificates(ca) if ca else (),
        real_key=files.read_real_key(real_key) if real_key else None,
    )
    if home and name:
        credentials, home_policy = _with_home(credentials, home, name)
        policy = policy or home_policy
    elif (home or name) and not (cert or token):
        raise InputError("--home and --as go together; without them, give --cert or --token")
    credentials = _checked(_with_faulty(credentials, faulty or ()))
    if outbound:
        credentials = _as_agent(credentials, url, home)
    if inbound:
        Endpoint(inbound, Credentials(credentials.other or Identity()), seconds)
    report = asyncio.run(_run(url, credentials, settings, policy, probes))

    _print_json(reports.as_json(report)) if as_json else reports.print_report(report, Console())
    if junit:
        junit.write_text(reports.as_junit(report), "utf-8")
    if html:
        html.write_text(reports.as_html(report), "utf-8")
    raise typer.Exit(0 if report.ok else 1)


async def _run(
    url: str, credentials: Credentials, settings: Settings, policy: Path | None, probes: Sequence[Probe]
) -> Report:
    if policy is None:
        return await suite.run(suite.trial_for(url, credentials, settings, None), probes)
    from partseal.policy.engine import start_engine
    from partseal.policy.language import load_policy

    engine = await start_engine(load_policy(policy))
    try:
        return await suite.run(suite.trial_for(url, credentials, settings, engine), probes)
    finally:
        await engine.close()


def _check_fit(settings: Settings, real_key: Path | None) -> None:
    dialect = settings.dialect
    if dialect not in suite.DIALECTS:
        raise InputError(f"--dialect is one of {', '.join(suite.DIALECTS)}")
    for option, given, fits, need in (
        ("--outbound", settings.outbound, dialect in ("mcp", *APIS), "a model's or a tool's --dialect"),
        ("--real-key", real_key, dialect in ("mcp", *APIS), "a model's or a tool's --dialect"),
        ("--inbound", settings.inbound, settings.outbound, "--outbound"),
        ("--model", settings.model, dialect in APIS, "a model's --dialect"),
        ("--tool", settings.tool, dialect in ("mcp", "anp"), "--dialect mcp or anp"),
        ("--agent", settings.agent, dialect == "acp", "--dialect acp"),
        ("--denied-tool", settings.denied_tool, dialect == "mcp", "--dialect mcp"),
    ):
        if given and not fits:
            raise InputError(f"{option} needs {need}")


def _as_agent(credentials: Credentials, url: str, home: Path | None) -> Credentials:
    """Make the first identity the edge's own agent, whose only credential is its token."""
    from partseal.keys.home import Folder

    endpoint, name, token = Endpoint(url, Credentials(), 1), credentials.first.name, credentials.first.token
    if endpoint.tls or not is_loopback(endpoint.host) or not endpoint.path.startswith("/to/"):
        raise InputError("with --outbound, the URL is a service's on this machine, as in http://127.0.0.1:8480/to/gpt")
    if token is None:
        if not (home and name):
            raise InputError("--outbound needs the agent's token: give --home and --as, or --token")
        if not (path := Folder.find(home, name).path / "agent.token").exists():
            raise InputError(f"{path}: not there yet; the edge makes it when it starts with outbound-listen")
        token = files.read_token(path)
    return replace(credentials, first=Identity(name, token=token))


def _names(given: list[str] | None) -> list[str]:
    return [name.strip().lower() for each in given or () for name in each.split(",")]


def _print_json(document: object) -> None:
    typer.echo(json.dumps(document, indent=2))


def _identity(
    prefix: str, name: str | None, cert: Path | None, key: Path | None, token: Path | None, dpop_key: Path | None
) -> Identity:
    if key and not cert:
        raise InputError(f"--{prefix}key needs --{prefix}cert")
    if dpop_key and not token:
        raise InputError(f"--{prefix}dpop-key needs --{prefix}token")
    certificate = files.read_certificate(cert, key) if cert else None
    return Identity(
        fold(name.strip()) if name else files.principal_in(certificate.leaf) if certificate else None,
        certificate,
        files.read_token(token) if token else None,
        files.read_dpop_key(dpop_key) if dpop_key else None,
    )


def _with_faulty(credentials: Credentials, given: Sequence[str]) -> Credentials:
    certificates, tokens = dict(credentials.certificates), dict(credentials.tokens)
    for each in given:
        kind, _, path = each.partition("=")
        if kind not in [*Fault] or not path:
            raise InputError(f"--faulty needs KIND=FILE, where KIND is one of {', '.join(Fault)}")
        if kind.endswith("-token"):
            tokens[Fault(kind)] = files.read_token(Path(path).expanduser())
        else:
            certificates[Fault(kind)] = files.read_certificate(Path(path).expanduser())
    return replace(credentials, certificates=certificates, tokens=tokens)


def _checked(credentials: Credentials) -> Credentials:
    first, other = credentials.first, credentials.other or Identity()
    if other.certificate is None and other.token is None:
        if other.name:
            raise InputError("--other needs --home and --as, or else --other-cert or --other-token")
        return replace(credentials, other=None)
    same_certificate = first.certificate and other.certificate and first.certificate.leaf == other.certificate.leaf
    if (first.name and first.name == other.name) or (first.token == other.token and (first.token or same_certificate)):
        raise InputError("the two identities must be different principals")
    return credentials


def _with_home(credentials: Credentials, home: Path, name: str) -> tuple[Credentials, Path]:
    """Fill in from a home what was not given as files, and return its policy too. Nothing in it is written."""
    from partseal.keys.authority import vault
    from partseal.keys.home import Folder

    def filled(identity: Identity, folder: Folder) -> Identity:
        return replace(identity, certificate=identity.certificate or files.read_certificate(folder.cert, folder.key))

    folder, other = Folder.find(home, name), credentials.other
    if other and other.name and not (other.certificate or other.token):
        other = filled(other, Folder.find(home, other.name))
    roster = folder.roster()
    credentials = replace(
        credentials,
        first=filled(credentials.first, folder),
        other=other,
        roots=credentials.roots or files.read_certificates(folder.ca),
        keyring=folder.keyring_under(roster),
    )
    if folder.home:
        # Where the authority is kept elsewhere, the probes that need it say what to give instead.
        with suppress(InputError, OSError):
            credentials = with_minted(credentials, vault.load(folder.home, vault.wrapping_key(folder.home)).ca, roster)
    return credentials, folder.policy
