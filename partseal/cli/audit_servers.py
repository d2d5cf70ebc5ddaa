"""`partseal audit serve` and `partseal audit witness`."""

import os
import secrets
import socket
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from partseal.audit.export import json_line
from partseal.audit.sources import reviewers_log
from partseal.cli.audit_options import Home, KeysFile, Where, Witnessing, grouped, reviewer
from partseal.cli.listening import bind
from partseal.cli.options import JsonOption
from partseal.model.errors import InputError, from_extra

if TYPE_CHECKING:
    from ssl import SSLContext

    from partseal.audit.review.gate import SignIn

_CREDENTIAL = "PARTSEAL_REVIEW_CREDENTIAL"


@grouped
def serve(
    where: Where,
    witnessing: Witnessing,
    listen: Annotated[str, typer.Option(help="The address and port: loopback, unless --sign-in.")] = "127.0.0.1:8470",
    sign_in: Annotated[
        Path | None, typer.Option(help="A file that names the page's certificate and its OpenID Connect provider.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Serve the review page. Without --sign-in it asks for PARTSEAL_REVIEW_CREDENTIAL, or else one shown here."""
    with from_extra("the review page", "review"):
        from partseal.audit.review.app import review_app
        from partseal.audit.review.gate import Gate

    sources, witnesses = where.sources(), witnessing.witnesses(where.keys)
    way, facts, tls = _by_provider(sign_in, where.home) if sign_in else _by_credential()
    listener, url = _listen(listen, None if tls else "Any other address needs TLS and sign-in: give --sign-in FILE")
    with listener, reviewers_log(sources) as log:
        app = Gate(review_app(where.sources, witnesses, log), way, log)
        _announce({"url": url} | facts, as_json)
        _run(app, listener, tls)


def _by_credential() -> tuple["SignIn", dict[str, str], None]:
    from partseal.audit.review.credential import CredentialSignIn

    chosen = os.environ.get(_CREDENTIAL, "").strip()
    if chosen and len(chosen) < 20:
        raise InputError(f"{_CREDENTIAL} must have at least 20 characters")
    credential = chosen or secrets.token_urlsafe(24)
    return CredentialSignIn(credential, reviewer()), {} if chosen else {"credential": credential}, None


def _by_provider(file: Path, home: Path | None) -> tuple["SignIn", dict[str, str], "SSLContext"]:
    with from_extra("--sign-in", "review"):
        from partseal.adapters.review.sign_in import ProviderSignIn
    from partseal.settings.sign_in import load_sign_in

    if home is None:
        raise InputError("--sign-in needs --home, whose policy says who may review")
    way = ProviderSignIn(load_sign_in(file), home)
    if not all(policy.reviewers for policy in way.reviewers.policies()):
        typer.echo("Nobody can sign in until the policy has `reviewers`, and `partseal policy apply` is run.", err=True)
    return way, {"url": way.address, "redirect-uri": way.redirect_uri}, way.tls


def witness(
    state: Annotated[Path, typer.Option(help="The witness's key and memory. It is made on first use.")],
    keys: KeysFile = None,
    home: Home = None,
    name: Annotated[str | None, typer.Option(help="The name in its cosignatures, set on first use.")] = None,
    listen: Annotated[str, typer.Option(help="The address and port.")] = "127.0.0.1:8471",
    as_json: JsonOption = False,
) -> None:
    """Cosign the logs' checkpoints, and only consistent ones. Run it where the nodes' operators cannot reach."""
    with from_extra("a witness", "review"):
        from partseal.audit.witness import Witness, witness_app

    cosigner = Witness(state, Where(home, keys=keys).log_keys, name)
    listener, url = _listen(listen)
    with listener:
        _announce({"url": url, "key": str(cosigner.verifier)}, as_json)
        _run(witness_app(cosigner), listener)


def _listen(address: str, loopback_because: str | None = None) -> tuple[socket.socket, str]:
    listener = bind(address, loopback_because=loopback_because)
    listener.listen()
    host, port, *_ = listener.getsockname()
    return listener, f"http://{f'[{host}]' if ':' in host else host}:{port}"


def _announce(facts: dict[str, str], as_json: bool) -> None:
    typer.echo(json_line(facts) if as_json else "".join(f"{name}: {text}\n" for name, text in facts.items()), nl=False)


def _run(app: Any, listener: socket.socket, tls: "SSLContext | None" = None) -> None:
    import uvicorn

    # No access log: a page's address holds a secret of its session.
    config = uvicorn.Config(
        app,
        access_log=False,
        log_level="warning",
        server_header=False,
        proxy_headers=False,
        ssl_context_factory=(lambda *_: tls) if tls else None,
        limit_concurrency=256,
        timeout_graceful_shutdown=5,
    )
    with suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])
