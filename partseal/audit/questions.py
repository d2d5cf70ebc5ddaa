"""What a reviewer may ask a node about its log, and the answers. Every field is bounded, and none is SQL."""

from typing import Annotated, Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field

PATH = "/partseal/audit"
PAGE = 256  # entries
MAX_QUESTION = 8 << 20
MAX_ANSWER = 32 << 20
MAX_INTERVALS = 10_000

_Number: TypeAlias = Annotated[int, Field(ge=0, le=2**62)]
_Text: TypeAlias = Annotated[str, Field(max_length=8192)]
_Term: TypeAlias = tuple[Annotated[str, Field(pattern="^[A-Z]$")], _Text]
_Digest: TypeAlias = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
_Proof: TypeAlias = Annotated[list[bytes], Field(max_length=128)]


class Message(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64", hide_input_in_errors=True)


class _Asked(Message):
    # A condition that this version does not know must not be passed over.
    model_config = ConfigDict(extra="forbid")


class AskNeighbours(_Asked):
    ask: Literal["neighbours"] = "neighbours"


class Neighbours(Message):
    roster: bytes
    peers: dict[_Text, tuple[_Text, _Text | None]]  # each one's URL, and the proxy that ends TLS for it
    nodes: list[_Text]  # others that are known to keep a log
    in_database: bool
    has_folder_log: bool


class AskHead(_Asked):
    ask: Literal["head"] = "head"


class Included(Message):
    number: _Number
    body: bytes
    proof: _Proof


class Head(Message):
    checkpoint: bytes
    first: _Number
    size: _Number  # more than the checkpoint's, if some entries are not signed
    receipt: Included | None = None  # the entry that records this question
    cosigned: Annotated[list[bytes], Field(max_length=100)] = []
    needs_patient_id: bool = False
    has_folder_log: bool = False


class AskConsistency(_Asked):
    ask: Literal["consistency"] = "consistency"
    old: _Number
    size: _Number


class Consistency(Message):
    proof: _Proof


class AskPatient(_Asked):
    ask: Literal["patient"] = "patient"
    token: _Digest
    id: _Text | None = Field(default=None, repr=False)  # only for a log from before there were tokens


class Digests(Message):
    digests: Annotated[list[_Digest], Field(min_length=1, max_length=2)]


class Conditions(_Asked):
    since: _Number = 0
    until: _Number = 2**62
    all_of: Annotated[list[_Term], Field(max_length=16)] = []
    any_of: Annotated[list[_Term], Field(max_length=4096)] = []


class AskEntries(_Asked):
    ask: Literal["entries"] = "entries"
    where: Conditions = Conditions()
    after: _Number
    last: _Number
    size: _Number  # of the checkpoint to prove them against
    backwards: bool = False
    limit: Annotated[int, Field(ge=1, le=PAGE)] = PAGE


class Page(Message):
    entries: Annotated[list[Included], Field(max_length=PAGE)]
    rest: tuple[_Number, _Number]  # the `after` and `last` that are still to be searched
    unreadable: Annotated[list[tuple[_Text, _Number | None, _Number | None]], Field(max_length=PAGE)] = []


class AskCounts(_Asked):
    ask: Literal["counts"] = "counts"
    where: Conditions
    start: Annotated[int, Field(ge=-(2**61), le=2**62)]
    step: Annotated[int, Field(ge=1, le=2**62)]


class Counts(Message):
    counts: Annotated[list[tuple[int, _Number, _Number]], Field(max_length=MAX_INTERVALS)]


class AskInspection(_Asked):
    ask: Literal["inspection"] = "inspection"
    block: Annotated[int, Field(ge=0, le=2**40)]


class Inspected(Message):
    damage: tuple[_Text, _Text, _Number | None] | None = None


Ask: TypeAlias = AskNeighbours | AskHead | AskConsistency | AskPatient | AskEntries | AskCounts | AskInspection


class Question(_Asked):
    version: Literal[1] = 1
    visit: _Digest  # random, and the same for all the questions behind one report
    person: Annotated[str, Field(max_length=512)] | None = None
    folder_log: bool = False  # the file in the node's folder, where its own log is kept elsewhere
    about: Annotated[Ask, Field(discriminator="ask")]
