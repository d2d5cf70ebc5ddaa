"""`partseal gateway`: run a node."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from partseal.model.errors import InputError, MissingExtra

if TYPE_CHECKING:
    from partseal.adapters.server.serving import Companion
    from partseal.settings.config import Config

# Each of these may come from the config file or a variable instead.
ConfigOption = Annotated[
    Path | None, typer.Option("--config", envvar="PARTSEAL_CONFIG", metavar="FILE", help="The node's settings.")
]
NodeHomeOption = Annotated[
    Path | None,
    typer.Option("--home", envvar="PARTSEAL_HOME", help="A folder made by `partseal init`, or one principal's folder."),
]
NodeOption = Annotated[str | None, typer.Option("--as", metavar="NAME", help="The principal that this node is.")]


def gateway(
    config: ConfigOption = None,
    home: NodeHomeOption = None,
    name: NodeOption = None,
    upstream: Annotated[
        str | None,
        typer.Option(metavar="URL", help="The agent that this node is the edge of, at http(s):// or grpc(s)://."),
    ] = None,
    upstream_key_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A key that the agent wants, sent to it as a bearer token.")
    ] = None,
    ext_proc: Annotated[
        bool, typer.Option("--ext-proc", help="Be Envoy's external processor, in the place of --upstream.")
    ] = False,
    listen: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Where to take calls, with TLS 1.3.")] = None,
    grpc_listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where to take A2A calls over gRPC, with TLS 1.3.")
    ] = None,
    outbound_listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where the agent calls its services and peers.")
    ] = None,
    admin_listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where to serve /healthz, /readyz and /metrics.")
    ] = None,
    workers: Annotated[int | None, typer.Option(metavar="N", help="How many processes take calls. Default: 1.")] = None,
    peers: Annotated[
        list[str] | None, typer.Option("--peer", metavar="NAME=URL", help="A neighbouring node. Repeat it for more.")
    ] = None,
    routes: Annotated[
        list[str] | None,
        typer.Option("--route", metavar="RECIPIENT=NODE,NODE", help="The nodes on the way to a recipient, in order."),
    ] = None,
) -> None:
    """Run the edge of an agent, or a routing node. Options override PARTSEAL_* variables, which override the file."""
    from partseal.settings.config import load_config

    settings = load_config(
        config,
        home=home,
        name=name,
        upstream=upstream,
        upstream_key_file=upstream_key_file,
        ext_proc=ext_proc or None,
        listen=listen,
        grpc_listen=grpc_listen,
        outbound_listen=outbound_listen,
        admin_listen=admin_listen,
        workers=workers,
        peers=_pairs("--peer", "NAME=URL", peers),
        routes={to: nodes.split(",") for to, nodes in _pairs("--route", "RECIPIENT=NODE,NODE", routes).items()},
    )
    serve_node(settings)


def serve_node(settings: "Config", companion: "Companion | None" = None) -> None:
    calls_out = settings.outbound_listen and (settings.services or settings.network)
    if not (settings.upstream or settings.ext_proc or settings.peers or settings.registry or calls_out):
        raise InputError(
            "this node has nowhere to send a call: give --upstream URL, or --peer NAME=URL to route, "
            'or set "services" and "outbound-listen"'
        )

    from partseal.adapters.gateway import Gateway
    from partseal.adapters.server.serving import serve

    if not settings.ext_proc:
        return serve(lambda: Gateway(settings), settings, companion=companion)
    try:
        from partseal.adapters.envoy.listener import GrpcListener
        from partseal.adapters.envoy.processor import ExternalProcessor
    except ImportError:
        raise MissingExtra("--ext-proc", "envoy") from None
    return serve(lambda: ExternalProcessor(settings), settings, GrpcListener, companion)


def _pairs(option: str, shape: str, given: list[str] | None) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for each in given or ():
        name, _, value = map(str.strip, each.partition("="))
        if not name or not value or "://" in name:
            raise InputError(f"{option}: expected {shape}")
        if name in pairs:
            raise InputError(f"{option}: {name!r} is given twice")
        pairs[name] = value
    return pairs
