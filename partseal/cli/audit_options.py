"""The options that the audit commands share, and the logs, keys and filters that they come to."""

import getpass
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_type_hints

import typer

from partseal.audit.backends import open_store
from partseal.audit.checkpoints import SIGNATURE, Verifier, node_of, origin_of
from partseal.audit.cosigning import witness_url
from partseal.audit.query import Filter
from partseal.audit.sources import Source, read_entry, read_keys, reviewers_log
from partseal.audit.store import Absent, Damaged, StoreFailed
from partseal.audit.verification import SILENCE, Witnesses
from partseal.cli.audit_fleet import FleetConfig, Peers, Reviewer, fleet_settings, with_nodes_elsewhere
from partseal.model.errors import InputError, Unavailable

_LOGS, _FILTERS, _WITNESSES = "Which logs", "Filters", "Witnesses"

Home = Annotated[
    Path | None,
    typer.Option(
        envvar="PARTSEAL_HOME", help="A folder made by `partseal init`, or one principal's.", rich_help_panel=_LOGS
    ),
]
KeysFile = Annotated[
    Path | None,
    typer.Option("--keys", help="Public keys from `audit keys`, to use in place of --home.", rich_help_panel=_LOGS),
]
WitnessKeys = Annotated[
    list[str] | None,
    typer.Option("--witness-key", help="A witness's verifier key. Repeatable.", rich_help_panel=_WITNESSES),
]
Unrecorded = Annotated[
    bool, typer.Option("--unsafe-unrecorded", help="Read without recording the read: for a copy, or a full disk.")
]


def _filter(help_text: str) -> Any:
    return typer.Option(help=help_text, rich_help_panel=_FILTERS, show_default=False)


Since = Annotated[str | None, _filter("From this time on: 2026-12-01, yesterday, 3 hours ago, last 24 hours.")]
Until = Annotated[str | None, _filter("Up to this time. A day counts whole.")]


class Where(NamedTuple):
    home: Home = None
    log: Annotated[
        list[str] | None,
        typer.Option(
            envvar="PARTSEAL_AUDIT",
            help="Also look here: a log's file, or a postgresql:// URL. Repeatable.",
            rich_help_panel=_LOGS,
        ),
    ] = None
    keys: KeysFile = None
    fleet_config: FleetConfig = None
    peers: Peers = None
    asker: Reviewer = None

    def sources(self) -> list[Source]:
        """Return the logs at hand, and for a reviewer those of the rest of the roster."""
        if self.keys:
            return self.at_hand()
        if not (config := fleet_settings(self.home, self.fleet_config, self.peers or (), self.asker)):
            return with_nodes_elsewhere(self.at_hand(), self.home or Path())
        from partseal.node.log_client import fleet_sources

        files = [each for each in self.log or () if "://" not in each]
        databases = [each for each in dict.fromkeys([*(self.log or ()), str(config.audit)]) if "://" in each]
        try:
            local = Where(config.home, files + databases).at_hand()
        except StoreFailed:  # the nodes can still be asked, and the rest are then named as not covered
            local = Where(config.home, files).at_hand()
        return fleet_sources(config, with_nodes_elsewhere(local, config.home), databases, reviewer())

    def at_hand(self) -> list[Source]:
        """Return every log under the home, and each of its nodes' logs in the other places given."""
        if self.fleet_config or self.peers or self.asker:
            raise InputError("--config, --peer and --as do not go with --keys, `prune` or `stream`")
        nodes = {source.node: source for source in self._nodes()}
        if self.keys and not self.log:
            raise InputError("--keys needs --log, to say where the logs are")
        elsewhere: list[Source] = []
        for location in dict.fromkeys(self.log or ()):
            candidates = nodes if "://" in location else [_node_in(location, nodes)]
            found = [nodes[node]._replace(location=location) for node in candidates]
            elsewhere += (
                each for each in found if not _same_file(location, nodes[each.node].location) and _exists(each)
            )
        moved = {source.node for source in elsewhere}
        return [*(source._replace(witnessed=source.node not in moved) for source in nodes.values()), *elsewhere]

    def log_keys(self) -> list[Verifier]:
        return [key for source in self._nodes() for key in source.keys]

    def _nodes(self) -> list[Source]:
        if self.keys:
            by_node: dict[str, list[Verifier]] = {}
            for key in read_keys(self.keys):
                if key.kind == SIGNATURE:
                    by_node.setdefault(node_of(key.name), []).append(key)
            # Nothing can lie under /dev/null: such a node has a log only where --log finds one.
            return [Source(node, Path(os.devnull, "audit.db"), tuple(keys)) for node, keys in by_node.items()]
        if self.home is None:
            raise InputError("say which set-up to use, with --home or PARTSEAL_HOME")
        from partseal.keys.home import logs

        return [
            Source(
                place.node,
                place.path,
                tuple(Verifier(origin_of(place.node), SIGNATURE, key) for key in place.public_keys),
                place.digest_key,
                place.signing_seed,
                folder=place.path.parent,
            )
            for place in logs(self.home)
        ]


class Asked(NamedTuple):
    since: Since = None
    until: Until = None
    principal: Annotated[str | None, _filter("The origin, peer, recipient, next node, or person acted for.")] = None
    patient: Annotated[str | None, _filter("The message's patient_id.")] = None
    modality: Annotated[str | None, _filter("A declaration in a part's label.")] = None
    rule: Annotated[str | None, _filter("A rule that denied, such as node.caches.")] = None
    decision: Annotated[str | None, _filter("allow or deny.")] = None
    event: Annotated[str | None, _filter("decision, delivery, release, key-issue, emergency, log-read...")] = None
    node: Annotated[str | None, _filter("Only this node's log.")] = None
    message: Annotated[str | None, _filter("A message's id.")] = None
    part: Annotated[str | None, _filter("A sealed or signed part's id.")] = None
    id: Annotated[str | None, _filter("An audit id, such as a refusal gives.")] = None
    context: Annotated[str | None, _filter("The id of an agent's context, as its entries give it.")] = None
    derives_from: Annotated[str | None, _filter("The audit id of a read that the entry names as a source.")] = None

    def given(self) -> dict[str, str]:
        given = {name: text for name, text in self._asdict().items() if text is not None}
        for name, text in given.items():
            if not text.strip():  # most likely an unset shell variable, which must not select everything
                raise InputError(f"--{name.replace('_', '-')} is empty")
        return given

    def filter(self) -> Filter:
        return Filter.parse(self.given())


class Witnessing(NamedTuple):
    witness: Annotated[
        list[str] | None, typer.Option(help="Ask the witness at this URL. Repeatable.", rich_help_panel=_WITNESSES)
    ] = None
    witness_key: WitnessKeys = None
    silence: Annotated[
        int,
        typer.Option(
            min=0, help="Seconds that a node may stay away from a witness; 0 is any.", rich_help_panel=_WITNESSES
        ),
    ] = SILENCE

    def witnesses(self, keys_file: Path | None) -> Witnesses:
        keys = witness_keys(self.witness_key, keys_file)
        if self.witness and not keys:
            raise InputError("--witness needs --witness-key: the verifier key that the witness prints when it starts")
        return Witnesses(keys, [witness_url(url) for url in self.witness or ()], self.silence)


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take Where, Asked and Witnessing whole, while typer sees their fields as options."""
    groups: dict[str, Any] = {}
    parameters = []
    for name, parameter in inspect.signature(command).parameters.items():
        if (group := parameter.annotation) in (Where, Asked, Witnessing):
            groups[name] = group
            parameters += [
                inspect.Parameter(field, parameter.KEYWORD_ONLY, default=group._field_defaults[field], annotation=hint)
                for field, hint in get_type_hints(group, include_extras=True).items()
            ]
        else:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    @wraps(command)
    def spread(**values: Any) -> None:
        whole = {name: group(*(values.pop(field) for field in group._fields)) for name, group in groups.items()}
        command(**values, **whole)

    vars(spread)["__signature__"] = inspect.Signature(parameters)
    spread.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return spread


def witness_keys(texts: Sequence[str] | None, keys_file: Path | None) -> list[Verifier]:
    keys = [Verifier.parse(text) for text in texts or ()]
    if not all(key.cosigns for key in keys):
        raise InputError("--witness-key was given a log's key, not a witness's")
    return keys + [key for key in (read_keys(keys_file) if keys_file else ()) if key.cosigns]


def reviewer() -> str:
    """Return the account that runs this command. It is a claim: anybody who holds the home could make another."""
    try:
        return f"user:{getpass.getuser().lower()}"
    except (KeyError, OSError):
        return f"user:{os.getuid()}"


def record_read(sources: Sequence[Source], what: str, asked: Mapping[str, str], unrecorded: bool) -> None:
    """Record a read before anything is shown, or refuse it."""
    try:
        if not unrecorded:
            with reviewers_log(sources) as log:
                log.record_now(read_entry(reviewer(), what, asked))
    except (Unavailable, InputError) as error:
        cause = error.reason if isinstance(error, Unavailable) else error
        advice = "To read without a record, add --unsafe-unrecorded"
        raise Unavailable("audit.unavailable", f"this read cannot be recorded: {cause}. {advice}") from None


def _node_in(location: str, nodes: Mapping[str, Source]) -> str:
    try:
        with open_store(location, "") as store:
            node = store.node
    except Unavailable as error:
        raise InputError(error.reason) from None
    if node not in nodes:
        raise InputError(f"{location}: this is the log of {node!r}, for which there is no key")
    return node


def _exists(source: Source) -> bool:
    try:
        open_store(source.location, source.node).close()
    except Absent:
        return source.seen().stored().entries > 0  # it should exist, and `verify` must say so
    except Damaged:
        pass
    return True


def _same_file(one: str | Path, other: str | Path) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)
