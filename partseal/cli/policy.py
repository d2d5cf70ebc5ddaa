"""`partseal policy`: write, check, test and roll out a policy."""

import asyncio
import os
import time
from enum import StrEnum
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from partseal.cli.options import JsonOption
from partseal.cli.policy_apply import apply
from partseal.cli.policy_explain import explain
from partseal.cli.policy_output import OpaOption, PolicyArgument, counted, report, running, say
from partseal.cli.policy_review import diff, matrix
from partseal.cli.policy_suggest import suggest
from partseal.model.errors import InputError
from partseal.policy import releases
from partseal.policy.advice import warnings
from partseal.policy.cases import Report, run_cases
from partseal.policy.language import Policy, load_policy
from partseal.policy.lookalikes import lookalikes
from partseal.policy.schema import cases_schema, policy_schema
from partseal.policy.source import Problem, Problems

app = typer.Typer(no_args_is_help=True, help="Write, check, test and roll out a policy.")


class Starter(StrEnum):
    AGENT = "agent"
    HEALTH_CARE = "health-care"
    FINANCE = "finance"
    PUBLIC_VIDEO = "public-video"


@app.command()
def new(
    starter: Annotated[Starter, typer.Argument(case_sensitive=False, help="Which one to write.")],
    out: Annotated[Path, typer.Option(help="The policy to write. Its cases go beside it.")] = Path("policy.yaml"),
    as_json: JsonOption = False,
) -> None:
    """Write a commented starter policy and its cases. Never overwrites."""
    cases = _to_write(out).with_name(f"{out.stem}.cases.yaml")
    starters = files("partseal.policy") / "starters"
    _create(
        {out: (starters / f"{starter}.yaml").read_bytes(), cases: (starters / f"{starter}.cases.yaml").read_bytes()}
    )
    report(as_json, {"policy": str(out), "cases": str(cases)}, f"wrote {out} and {cases}")


@app.command()
def check(
    file: PolicyArgument,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 1 on a warning.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Report every error in a policy, and warn of what is probably a mistake."""
    try:
        policy = load_policy(file)
        found = asyncio.run(_warnings(policy))
    except InputError as error:
        if not as_json:
            raise
        errors = [each._asdict() for each in error.problems] if isinstance(error, Problems) else [{"cause": str(error)}]
        report(True, {"valid": False, "errors": errors, "warnings": []})
        raise typer.Exit(2) from None
    bounds = {
        name: {"bits": each.bits, "budget": each.budget} if each.bits else None
        for name, each in policy.releases.items()
    }
    sizes = {"principal": policy.principals, "declaration": policy.declarations, "transformer": policy.transformers}
    report(
        as_json,
        {"valid": True, "digest": policy.digest, "errors": [], "warnings": [each._asdict() for each in found]}
        | ({"releases": bounds} if bounds else {}),
        *map(releases.summary, policy.releases.values()),
        *(line for each in found for line in str(each._replace(cause=f"warning: {each.cause}")).split("\n")),
        f"{file} is valid: {', '.join(counted(len(each), noun) for noun, each in {**sizes, 'warning': found}.items())}",
    )
    raise typer.Exit(1 if strict and found else 0)


@app.command("compile")
def compile_rego(
    file: PolicyArgument,
    out: Annotated[Path, typer.Option(help="The folder to write into.")],
    as_json: JsonOption = False,
) -> None:
    """Write the policy's Rego, with the rule library that it stands on."""
    policy = _proven(file)
    # A module left from an earlier policy would be loaded along with this one.
    wanted = {_to_write(out / path): text for path, text in policy.rego.items()}
    if stale := sorted(path for path in (out / "partseal").rglob("*.rego") if path not in wanted):
        raise InputError(f"{stale[0]} is not part of this policy; remove it, or compile into an empty folder")
    for path, text in wanted.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
    written = {"digest": policy.digest, "files": [str(path) for path in wanted]}
    report(as_json, written, f"wrote {counted(len(wanted), 'file')} under {out}")


@app.command("test")
def run_tests(
    file: PolicyArgument,
    cases: Annotated[Path, typer.Argument(help="What the policy must decide.")],
    junit: Annotated[Path | None, typer.Option(help="Also write a JUnit report here.")] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 1 if no case touches some declaration.")] = False,
    opa: OpaOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a case file. Exit 1 if a case fails."""
    found = asyncio.run(_run(load_policy(file), cases, opa))
    if junit:
        _to_write(junit).parent.mkdir(parents=True, exist_ok=True)
        junit.write_bytes(found.junit())
    passed = len(found.cases) - found.failed
    if as_json:
        each_case = [
            {
                "name": case.name,
                "place": case.place,
                "passed": case.passed,
                "parts": [
                    {"failures": part.failures, **(part.explanation.as_dict() if part.explanation else {})}
                    for part in case.parts
                ],
            }
            for case in found.cases
        ]
        report(True, {"passed": passed, "failed": found.failed, "untouched": found.untouched, "cases": each_case})
    else:
        for case in found.cases:
            say(f"{'pass' if case.passed else 'FAIL'}  {case.name}", colour=None if case.passed else "red")
            say(*(f"      {line}" for line in case.why()))
        if found.untouched:
            say(f"no case touches: {', '.join(found.untouched)}", colour="yellow")
        say(f"{passed} passed, {found.failed} failed")
    raise typer.Exit(1 if found.failed or (strict and found.untouched) else 0)


app.command()(explain)
app.command()(matrix)
app.command()(diff)
app.command()(apply)
app.command()(suggest)


@app.command()
def keygen(
    out: Annotated[Path, typer.Argument(help="The private key to write. The public one gets the suffix .pub.")],
    as_json: JsonOption = False,
) -> None:
    """Make a key pair for signing bundles. Never overwrites."""
    from partseal.policy.signed_bundle import new_key_pair

    public = _to_write(out).with_suffix(".pub")
    if public == out:
        raise InputError(f"{out}: the suffix .pub is for the public key; name the private one, such as bundle.key")
    _create(dict(zip((out, public), new_key_pair(), strict=True)), secret=out)
    report(
        as_json, {"private": str(out), "public": str(public)}, f"wrote {out} (keep it secret) and {public} (for nodes)"
    )


@app.command()
def bundle(
    file: PolicyArgument,
    key: Annotated[Path, typer.Option(help="The private key from `partseal policy keygen`.")],
    out: Annotated[Path, typer.Option(help="The .tar.gz to write. It is replaced in one step.")],
    version: Annotated[
        int | None, typer.Option(help="Higher than the last bundle's. By default, the Unix time.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Write a signed, versioned OPA bundle."""
    from partseal.policy.signed_bundle import is_bundle, read_key, write_bundle

    policy, version = _proven(file), int(time.time()) if version is None else version
    content = write_bundle(policy, version, read_key(key, private=True))
    if _to_write(out).exists() and not is_bundle(out.read_bytes()[:2] or content):
        raise InputError(f"{out} exists and is not a bundle; it was left as it is")
    out.parent.mkdir(parents=True, exist_ok=True)
    draft = out.with_name(f".{out.name}.{os.getpid()}")
    try:
        draft.write_bytes(content)
        draft.replace(out)
    finally:
        draft.unlink(missing_ok=True)
    report(
        as_json, {"bundle": str(out), "version": version, "digest": policy.digest}, f"wrote {out}, version {version}"
    )


@app.command()
def schema(
    cases: Annotated[bool, typer.Option("--cases", help="The schema of a case file instead.")] = False,
    as_json: JsonOption = True,
) -> None:
    """Print the JSON Schema of a policy, for editors."""
    report(True, cases_schema() if cases else policy_schema())


def _to_write(file: Path) -> Path:
    if file.is_dir():
        raise InputError(f"{file}: this is a folder; name a file")
    if in_the_way := next((each for each in file.parents if each.is_file()), None):
        raise InputError(f"{in_the_way}: this is a file, where a folder is needed")
    return file


def _create(contents: dict[Path, bytes], secret: Path | None = None) -> None:
    if taken := [path for path in contents if path.exists()]:
        raise InputError(f"{taken[0]} exists; nothing was written")
    for path, content in contents.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(
            os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if path == secret else 0o666), "wb"
        ) as file:
            file.write(content)


def _proven(file: Path) -> Policy:
    """Return a policy that an engine has started on."""

    async def start() -> None:
        async with running(policy):
            pass

    policy = load_policy(file)
    asyncio.run(start())
    return policy


async def _warnings(policy: Policy) -> list[Problem]:
    async with running(policy, warn=False) as engine:
        return sorted([*lookalikes(policy), *await warnings(engine)], key=lambda problem: problem[:3])


async def _run(policy: Policy, cases: Path, opa: str | None) -> Report:
    async with running(policy, opa) as engine:
        return await run_cases(engine, cases)
