"""A node's settings: one validated file, then PARTSEAL_* variables, then arguments. The later one wins."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from partseal.model.errors import InputError
from partseal.model.formula import atom, fold
from partseal.model.principal import LEVELS
from partseal.settings import values as kinds
from partseal.settings.values import ByName, Count, File, Listed, Name, Seconds, Size

_M = TypeVar("_M", bound=BaseModel)

Algorithm = Literal["ES256", "ES384", "ES512", "PS256", "PS384", "PS512", "RS256", "RS384", "RS512", "Ed25519", "EdDSA"]
ServiceDialect = Literal["openai", "anthropic", "gemini", "mcp", "http", "anp", "agora", "acp"]
ALGORITHMS: tuple[Algorithm, ...] = get_args(Algorithm)
SERVICE_DIALECTS: tuple[ServiceDialect, ...] = get_args(ServiceDialect)

_ROUTE = re.compile(r"[A-Z]+ (/(\*|\{[\w-]+\}|[^/*{}?#]*))+")


def _spelling(field: str) -> str:
    return "as" if field == "name" else field.replace("_", "-")


class _Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", alias_generator=_spelling, validate_by_name=True, hide_input_in_errors=True
    )

    @model_validator(mode="before")
    @classmethod
    def _skip_empty(cls, fields: object) -> object:
        """A key with nothing under it, such as a section whose lines are all commented out, keeps its default."""
        if not isinstance(fields, dict):
            return fields
        known = {*cls.model_fields, *map(_spelling, cls.model_fields)}
        return {key: value for key, value in fields.items() if value is not None or key not in known}


def _short_for(field: str) -> BeforeValidator:
    return BeforeValidator(lambda value: {field: value} if isinstance(value, str) else value)


class Peer(_Section):
    """A neighbouring node. `proxy` is the principal that ends TLS in front of it, if any."""

    url: kinds.HttpsUrl
    proxy: Name | None = None


class Proxy(_Section):
    """A principal that ends TLS for this node, and how it passes on the caller's certificate."""

    format: Literal["nginx", "envoy"]
    header: kinds.HeaderName | None = None


class Service(_Section):
    """A model, a tool server or any other API that the node's own agent may call. It is a principal of the policy."""

    dialect: ServiceDialect
    url: kinds.ServiceUrl | None = None
    command: kinds.Command | None = Field(default=None, repr=False)  # an MCP server that the edge starts
    env: dict[kinds.VariableName, kinds.Word] = Field(default={}, repr=False)
    cwd: File | None = None  # by default the folder of the settings file
    ca: File | None = None
    key_file: File | None = None
    key_env: kinds.VariableName | None = None  # the variable that holds the key, in place of a file
    key_header: kinds.KeyHeader | None = None  # by default the one that its dialect uses
    routes: Listed[kinds.Route] = []
    alternatives: Listed[Name] = []  # the services to try, in order, for a call that this one may not read
    model: str | None = None  # the model to ask for when it stands in for another service

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if (self.url is None) == (self.command is None):
            raise ValueError('a service needs either "url" or "command", and not both')
        if self.command and self.dialect != "mcp":
            raise ValueError('"command" starts an MCP server, so it needs "dialect: mcp"')
        has, lacks = ("url", "command") if self.url else ("command", "url")
        for field in ("env", "cwd") if self.url else ("ca", "key_file", "key_env"):
            if getattr(self, field):
                raise ValueError(f'"{_spelling(field)}" is for a service with a "{lacks}", and this one has a "{has}"')
        if self.key_file and self.key_env:
            raise ValueError('a service has either "key-file" or "key-env", and not both')
        if self.key_header and not (self.key_file or self.key_env):
            raise ValueError('"key-header" needs "key-file" or "key-env"')
        if self.ca and str(self.url).startswith("http:"):
            raise ValueError('"ca" needs a URL that starts with https://')
        _check_routes("routes", self.dialect, self.routes)
        return self


def _check_routes(setting: str, dialect: str, routes: list[str]) -> None:
    if dialect == "http" and not routes:
        raise ValueError(f'the dialect "http" needs "{setting}", such as ["POST /send", "GET /items/*"]')
    if routes and dialect not in ("http", "mcp", "anp"):
        raise ValueError(f'"{setting}" is only for the dialects "http", "mcp" and "anp"')
    for route in routes:
        if not _ROUTE.fullmatch(route):
            raise ValueError(f'in "{setting}", a path has no query, and * or {{name}} stands for one whole segment')


def _check_alternatives(services: Mapping[str, Service]) -> None:
    for name, service in services.items():
        for other in service.alternatives:
            if other not in services:
                raise ValueError(f'services.{name}: the alternative "{other}" is not one of the services')
            if services[other].dialect != service.dialect:
                raise ValueError(
                    f'services.{name}: the alternative "{other}" must have the dialect "{service.dialect}"'
                )
    try:
        TopologicalSorter({name: service.alternatives for name, service in services.items()}).prepare()
    except CycleError as error:
        raise ValueError(f"services: the alternatives go in a circle: {' -> '.join(error.args[1][::-1])}") from None


class Issuer(_Section):
    """An issuer of access tokens. `attributes` maps an attribute's name to the claim that gives its values.

    `principals` are those of the policy and the roster whose names its tokens may take.
    """

    url: kinds.IssuerUrl
    audience: str = Field(min_length=1)
    keys: kinds.KeySetLocation | None = None
    ca: File | None = None
    algorithms: Listed[Algorithm] = Field(default=["ES256", "PS256", "RS256"], min_length=1)
    profile: Literal["rfc9068", "jwt"] = "rfc9068"
    name_claim: str = "sub"
    name_prefix: str = ""
    principals: Listed[Name] = []
    attributes: dict[str, str] = {}
    clearances: dict[str, str] = {}  # for each of some roles, the level that it gives

    @field_validator("clearances")
    @classmethod
    def _check_clearances(cls, clearances: dict[str, str], known: ValidationInfo) -> dict[str, str]:
        levels = {fold(role.strip()): fold(level.strip()) for role, level in clearances.items()}
        if len(levels) < len(clearances):
            raise ValueError("a role is there twice; letter case does not tell roles apart")
        if not {*levels.values()} <= {*LEVELS, "medium"}:
            raise ValueError(f"expected ROLE: LEVEL, where a level is one of {', '.join(LEVELS)}")
        if levels and "role" not in {fold(name.strip()) for name in known.data.get("attributes", ["role"])}:
            raise ValueError("say which claim holds the roles, as in attributes: {role: roles}")
        return levels

    @field_validator("attributes")
    @classmethod
    def _check_attributes(cls, attributes: dict[str, str]) -> dict[str, str]:
        if {fold(name.strip()).replace("_", "-") for name in attributes} & {"id", "speaks-for"}:
            raise ValueError('only the policy can give "id" or "speaks-for"')
        try:
            for name in attributes:
                atom(name, "any")
        except InputError as error:
            raise ValueError(str(error)) from None
        return attributes


class Identity(_Section):
    """Whose word this node takes for who is calling."""

    ca: File | None = None
    cert: File | None = None
    key: File | None = None
    trust_domain: Annotated[str, Field(pattern=r"^[a-z0-9._-]+$")] | None = None  # None: that of the node's own id
    spiffe_ids: dict[Annotated[str, Field(pattern=r"^spiffe://\S+$")], Name] = {}
    proxies: ByName[Annotated[Proxy, _short_for("format")]] = {}
    issuers: list[Issuer] = []
    allow_bearer: bool = False

    @field_validator("issuers")
    @classmethod
    def _check_issuers(cls, issuers: list[Issuer]) -> list[Issuer]:
        if len({issuer.url for issuer in issuers}) < len(issuers):
            raise ValueError("an issuer is listed twice")
        return issuers


class Limits(_Section):
    """Sizes are bytes and times are seconds. Counts are for each worker, but `rate` is for the whole node."""

    max_body: Size = 64 * 2**20
    max_frame: Size = 8 * 2**20  # of one WebSocket message
    max_headers: Size = 64 * 2**10
    max_depth: Count = 64
    max_parts: Count = 1024
    max_streams: Count = 1024
    max_calls: Count = 256
    max_connections: Count = 4096
    max_memory: Size = 768 * 2**20
    rate: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    burst: Count = 100
    header_timeout: Seconds = 10
    idle_timeout: Seconds = 75
    caller_timeout: Seconds = 60
    agent_timeout: Seconds = 300
    stream_idle_timeout: Seconds = 300
    drain_timeout: Seconds = 25
    replay_window: Seconds = 24 * 3600
    clock_skew: Seconds = 30
    message_life: Seconds = 60
    task_life: Seconds = 30 * 86400
    piece_timeout: Seconds = 30

    @property
    def memory(self) -> int:
        """Unless it is set, the budget grows with `max-body`, so that the largest body still fits."""
        return self.max_memory if "max_memory" in self.model_fields_set else max(self.max_memory, 12 * self.max_body)


class _ConfigFile(_Section):
    """What a file may hold. It need not be complete, since variables and arguments can add the rest."""

    SPLITS_LISTS: ClassVar[bool] = True  # `a, b` in a file is two items

    version: Literal[1] = 1
    home: File | None = None
    name: Name | None = None
    listen: kinds.Address | None = None
    grpc_listen: kinds.Address | None = None
    grpc_public_address: kinds.Address | None = None
    upstream: kinds.AgentUrl | None = None
    upstream_key_file: File | None = None
    upstream_key_header: kinds.KeyHeader = "authorization"
    ext_proc: bool = False
    upstream_dialect: Literal["a2a", "multimodal", "legacy", ServiceDialect] = "a2a"
    upstream_routes: Listed[kinds.Route] = []
    outbound_listen: kinds.Address | None = None
    services: ByName[Service] = {}
    purpose: Name | None = None
    public_url: kinds.HttpUrl | None = None
    admin_listen: kinds.Address | None = None
    push_listen: kinds.Address | None = None
    push_url: kinds.HttpUrl | None = None
    workers: Annotated[Count, Field(le=256)] = 1

    peers: ByName[Annotated[Peer, _short_for("url")]] = {}
    routes: ByName[Listed[Name]] = {}
    network: File | None = None
    registry: Name | None = None

    policy: kinds.PolicyLocation | None = Field(default=None, repr=False)
    bundle_key: File | None = None
    engine: Literal["embedded", "opa"] = "embedded"
    opa_url: kinds.HttpUrl | None = None
    shadow: bool = False

    state: kinds.StateLocation | None = Field(default=None, repr=False)
    audit: kinds.AuditLocation | None = Field(default=None, repr=False)
    witnesses: Listed[str] = []
    authority: kinds.HttpsUrl | None = None

    jsonrpc_paths: Listed[kinds.UrlPath] | None = None
    rest_paths: Listed[kinds.UrlPath] | None = None
    pass_routes: Listed[kinds.Route] = []
    pass_headers: Listed[kinds.HeaderName] = []
    websocket_origins: Listed[kinds.Origin] = []  # the web pages that may open a WebSocket
    webhook_hosts: Listed[str] = []
    webhook_ca: File | None = None
    card_keys: File | None = None
    detect_faces: bool | None = None  # None: if there is a detector
    face_model: File | None = None
    unsafe_no_sandbox: bool = False
    caller_contexts: bool = True

    identity: Identity = Identity()
    limits: Limits = Limits()

    @field_validator("push_listen", "outbound_listen")
    @classmethod
    def _check_loopback(cls, address: str | None) -> str | None:
        if address is not None and not kinds.is_loopback(kinds.split_address(address)[0]):
            raise ValueError("this listener has no TLS, so its host must be a loopback address such as 127.0.0.1")
        return address


class Config(_ConfigFile):
    """Everything that one node needs to know. Build it with `load_config`, whose errors name their place."""

    home: File
    name: Name

    def is_authority(self, issuer: Issuer) -> bool:
        return issuer.url.rstrip("/") == self.authority

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        unprefixed = [each for each in self.identity.issuers if not each.name_prefix and not self.is_authority(each)]
        if len(unprefixed) > 1 and any("name_prefix" not in each.model_fields_set for each in unprefixed):
            raise ValueError(
                'two issuers could name the same caller: give them each a "name-prefix", '
                'or name-prefix: "" if their users are the same'
            )
        if (self.engine == "opa") != (self.opa_url is not None):
            raise ValueError('"engine: opa" and "opa-url" go together: set both or neither')
        if (self.identity.cert is None) != (self.identity.key is None):
            raise ValueError('"identity.cert" and "identity.key" go together: set both or neither')
        if self.identity.allow_bearer and not self.identity.issuers:
            raise ValueError('"identity.allow-bearer" needs at least one of "identity.issuers"')
        if self.upstream_key_header != "authorization" and not self.upstream_key_file:
            raise ValueError('"upstream-key-header" needs "upstream-key-file"')
        if (self.grpc_listen or str(self.upstream).startswith("grpc")) and self.upstream_dialect in SERVICE_DIALECTS:
            raise ValueError(f'gRPC is for A2A, and "upstream-dialect" is "{self.upstream_dialect}"')
        if str(self.upstream).startswith("grpc") and self.upstream_dialect != "a2a":
            raise ValueError(f'the "{self.upstream_dialect}" envelope needs an "upstream" that starts with http')
        if self.grpc_public_address and not self.grpc_listen:
            raise ValueError('"grpc-public-address" needs "grpc-listen"')
        if self.grpc_listen and self.grpc_listen in (self.listen, self.admin_listen, self.outbound_listen):
            raise ValueError('"grpc-listen" needs a port of its own')
        if self.ext_proc and self.grpc_listen:
            raise ValueError('with "ext-proc" this node cannot call the agent, so leave "grpc-listen" out')
        if self.ext_proc and self.upstream:
            raise ValueError('with "ext-proc" it is Envoy that calls the agent, so leave "upstream" out')
        if self.ext_proc and not any(proxy.format == "envoy" for proxy in self.identity.proxies.values()):
            raise ValueError('"ext-proc" needs the principal that Envoy is: set "identity.proxies" to {NAME: envoy}')
        for recipient, nodes in self.routes.items():
            if (first := (*nodes, recipient)[0]) not in self.peers:
                raise ValueError(f'the route to "{recipient}" starts at "{first}", which is not one of the peers')
        if self.registry not in (None, self.name, *self.peers):
            raise ValueError(f'the registry "{self.registry}" is neither this node nor one of its peers')
        _check_routes("upstream-routes", self.upstream_dialect, self.upstream_routes)
        _check_alternatives(self.services)
        for name, service in self.services.items():
            if name == self.name or name in self.peers or name in self.routes:
                other = "this node itself" if name == self.name else "an A2A peer"
                raise ValueError(f'"{name}" is both a service and {other}: give the service a principal of its own')
            if service.command and self.workers > 1:
                raise ValueError(
                    f'services.{name}: workers cannot share a "command", so set "workers: 1" or use a "url"'
                )
        return self


_SECTIONS: dict[str, type[_Section]] = {"identity": Identity, "limits": Limits}
_LOCATIONS = frozenset({"policy", "state", "audit", "keys"})  # each is a URL or a path


def load_config(path: Path | None = None, **overrides: Any) -> Config:
    """Return the settings, or raise one InputError that lists the problems with their places.

    An override of None is ignored. Mappings are merged key by key, and paths in the file are relative to it.
    """
    merged = {} if path is None else _read_file(Path(path))
    for variable, layer in _environment():
        merged = _merge(merged, _given(_validate(_ConfigFile, layer, variable)))
    given = {field: value for field, value in overrides.items() if value is not None}
    merged = _merge(merged, _given(_validate(_ConfigFile, given)))
    return _validate(Config, merged, None if path is None else str(path))


def _read_file(path: Path) -> dict[str, Any]:
    from partseal.policy.source import read_yaml

    return _given(read_yaml(path).validate(_ConfigFile), path.absolute().parent)


def _given(section: BaseModel, folder: Path | None = None) -> dict[str, Any]:
    """Return the fields that were set, with their paths starting at `folder`."""

    def plain(field: str, value: Any) -> Any:
        if isinstance(value, BaseModel):
            return _given(value, folder)
        if isinstance(value, dict) and field == "services":
            return {name: plain(field, each) for name, each in value.items()}
        if isinstance(value, list):
            return [plain(field, each) for each in value]
        if folder and (isinstance(value, Path) or (field in _LOCATIONS and value and not kinds.is_url(value))):
            return folder / value
        return value

    given = {field: plain(field, getattr(section, field)) for field in section.model_fields_set}
    return {"cwd": folder, **given} if folder and given.get("command") else given


def _merge(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    both = {key for key in under.keys() & over.keys() if isinstance(over[key], dict)}
    return under | over | {key: _merge(under[key], over[key]) for key in both}


def _environment() -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each variable that names a setting. Other commands have PARTSEAL_ variables too, so the rest is skipped."""
    for variable, text in sorted(os.environ.items()):
        if not variable.startswith("PARTSEAL_") or not text.strip():
            continue
        key = variable.removeprefix("PARTSEAL_").lower()
        section, _, rest = key.partition("_")
        if section in _SECTIONS and rest:
            yield variable, {section: {rest.lstrip("_"): _parse_variable(variable, text)}}
        elif key == "as" or (key != "name" and key != "version" and key in _ConfigFile.model_fields):
            yield variable, {key: _parse_variable(variable, text)}


def _parse_variable(variable: str, text: str) -> object:
    text = text.strip()
    if not text.startswith(("{", "[")) or variable.endswith(("LISTEN", "ADDRESS")):
        return text
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise InputError(f"{variable}: a list or mapping in a variable must be JSON") from None


def _validate(model: type[_M], fields: Mapping[str, Any], place: str | None = None) -> _M:
    try:
        return model.model_validate(fields)
    except ValidationError as failure:
        prefix = f"{place}: " if place else ""
        raise InputError("\n".join(prefix + _explain(each) for each in failure.errors())) from None


def _explain(problem: Any) -> str:
    keys = [str(key) for key in problem["loc"] if key != "[key]"]
    setting = ".".join(_spelling(key) if index == 0 or keys[0] in _SECTIONS else key for index, key in enumerate(keys))
    if problem["type"] == "missing" and len(keys) == 1:
        return f'"{setting}" is not set: give --{setting}, set PARTSEAL_{setting.upper()}, or put it in the config file'
    if problem["type"] == "extra_forbidden":
        fields = _SECTIONS.get(keys[0], _ConfigFile).model_fields
        close = get_close_matches(_spelling(keys[-1]), map(_spelling, fields), 1)
        return f'unknown setting "{setting}"' + "".join(f'\n  did you mean "{each}"?' for each in close)
    cause: str = problem["msg"].removeprefix("Value error, ")
    return f"{setting}: {cause}" if setting else cause
