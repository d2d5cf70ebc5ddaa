"""Entries as they are read back. What a database holds is not trusted to have the right shape."""

from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Literal, NamedTuple, Required

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from partseal.model.errors import Denied
from partseal.model.label import ASIDE, REFERENCE

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
UNREADABLE = "unreadable"  # the event that marks, in an export, what could not be read

_KINDS = {ASIDE: "aside", REFERENCE: "reference"}
_STRICT = ConfigDict(strict=True, extra="allow")


@with_config(_STRICT)
class _Label(TypedDict, total=False):
    declarations: list[str]
    confidentiality: str
    compliance: list[str]
    readers: list[str]


@with_config(_STRICT)
class _Cause(TypedDict):
    rule: str
    text: str
    lines: list[str]


@with_config(_STRICT)
class _Part(TypedDict, total=False):
    index: Required[int]
    outcome: Required[str]
    label: Required[_Label]
    types: list[str]
    rules: list[str]
    size: int
    origin: str
    part_id: str
    first_message_id: str
    opened: bool
    redactions: int
    why: list[_Cause]


@with_config(_STRICT)
class _Entry(TypedDict, total=False):
    v: Required[Literal[1]]
    id: Required[str]
    time: Required[Annotated[int, Field(ge=0, lt=2**57)]]
    node: Required[str]
    event: Required[str]
    decision: Required[Literal["allow", "deny"]]
    message_id: str
    task_id: str
    direction: str
    operation: str
    origin: str
    peer: str
    recipient: str
    next: str
    purpose: str
    rules: list[str]
    policy: str
    patient: str
    shadow: bool
    context: str
    derives_from: list[str]
    on_behalf_of: str
    acted_by: str
    tool: str
    destinations: list[str]
    parts: list[_Part]
    detail: dict[str, Any]


_validate = TypeAdapter(_Entry).validator.validate_json


class Record(NamedTuple):
    """One stored entry. `log` is its log's place among those that were searched."""

    number: int
    fields: dict[str, Any]
    body: bytes
    log: int = 0

    @classmethod
    def read(cls, node: str, number: int, body: bytes, log: int = 0) -> "Record":
        try:
            return cls(number, _validate(body), body, log)
        except ValidationError:
            cause = f"entry {number} of {node} is damaged, or needs a later partseal; run `partseal audit verify`"
            raise Denied("audit.unreadable", cause) from None

    @property
    def time(self) -> datetime:
        return EPOCH + timedelta(microseconds=self.fields["time"])

    @property
    def parts(self) -> list[dict[str, Any]]:
        return list(self.fields.get("parts", ()))

    @property
    def detail(self) -> dict[str, Any]:
        return dict(self.fields.get("detail", ()))

    @property
    def rules(self) -> list[str]:
        """The entry's rules and its parts', each once."""
        return [*dict.fromkeys(rule for holder in (self.fields, *self.parts) for rule in holder.get("rules", ()))]

    @property
    def modalities(self) -> list[str]:
        return [*dict.fromkeys(name for part in self.parts for name in modalities_of(part))]

    @property
    def passed(self) -> bool:
        """Whether it was allowed, or let through by shadow mode. That does not say that it arrived."""
        return self.fields["decision"] == "allow" or bool(self.fields.get("shadow"))

    @property
    def direction(self) -> str:
        return str(self.fields.get("direction", "request"))

    @property
    def ends(self) -> tuple[str | None, str | None]:
        """The caller and the callee, whichever way this entry's message goes."""
        ends = self.fields.get("origin"), self.fields.get("recipient")
        return ends if self.direction == "request" else ends[::-1]

    @property
    def actor(self) -> str | None:
        return self.fields.get("origin") or self.fields.get("peer")

    @property
    def count(self) -> int:  # type: ignore[override]
        """How many events this entry stands for: more than one for a flood."""
        count = self.detail.get("count") if self.fields["event"] == "authentication" else 1
        return count if isinstance(count, int) else 1

    def as_json(self) -> dict[str, Any]:
        """Return the form that commands print: it always has `message_id`, and its time is in RFC 3339."""
        time = self.time.isoformat(timespec="microseconds").replace("+00:00", "Z")
        first = {"time": time, "node": None, "number": self.number, "id": None, "message_id": None}
        return first | {name: value for name, value in self.fields.items() if name not in ("v", "time", "number")}


def modalities_of(part: dict[str, Any]) -> list[str]:
    """Return a part's declarations, or its types if it matched none."""
    return list(part["label"].get("declarations") or types_of(part))


def types_of(part: dict[str, Any]) -> list[str]:
    return [each for each in part.get("types", ()) if each not in _KINDS]


def name_of(part: dict[str, Any], between: str = ", ") -> str:
    """Return what to call a part: its modalities, marked if it is an aside or a reference to earlier content."""
    name = between.join(modalities_of(part))
    kind = next((_KINDS[each] for each in part.get("types", ()) if each in _KINDS), None)
    return f"{kind} ({name})" if kind and name else kind or name
