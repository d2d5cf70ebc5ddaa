"""What goes into a decision and what comes out. These are plain values: the rules that relate them are in Rego."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias

import orjson

from partseal.model.errors import InputError, Malformed
from partseal.model.formula import Formula, atom, parse
from partseal.model.principal import LEVELS, Principal

Outcome: TypeAlias = Literal["readable", "sealed", "transform", "denied"]

UNSTATED = "application/octet-stream"  # the stated type that says nothing
ASIDE = "application/vnd.partseal.aside"  # stated for what a message holds besides its parts
REFERENCE = "application/vnd.partseal.reference"  # stated for an id that stands for content sent earlier
UNKNOWN_REFERENCE = "application/vnd.partseal.unknown-reference"  # the same, if no node saw that content
TOKENISED = "application/vnd.partseal.tokens"  # text as a model's numbers, which no filter can read
ENCRYPTED = "application/vnd.partseal.encrypted"  # a message under another protocol's end-to-end encryption
FETCHED = "application/vnd.partseal.fetched"  # the URL of instructions that the recipient fetches for itself
OBLIGATIONS = frozenset(
    {"seal", "sign", "filter", "no-store", "audit-every-access", "cut-regions", "permit", "retain-none", "urgent"}
)
STRAY_CATEGORY = "category"  # in `Label.undeclared`: the policy does not know a category that the part states
# The fields of a label that follow into what is made from its part.
FOLLOWING = (
    *("confidentiality", "compliance", "no_cache", "nodes", "readers", "end_to_end", "own_readers", "purposes"),
    "every_access",
)


class Label(NamedTuple):
    """What a part needs. Every tuple is sorted and has no repeats; a tuple of formulas means that all must hold."""

    declarations: tuple[str, ...] = ()
    undeclared: tuple[str, ...] = ()  # the part's types that no declaration matches, and STRAY_CATEGORY
    confidentiality: str = "public"
    compliance: tuple[str, ...] = ()
    no_cache: bool = False
    senders: tuple[Formula, ...] = ()
    nodes: tuple[Formula, ...] = ()
    readers: tuple[Formula, ...] = ()
    end_to_end: bool = False  # `readers: recipient`
    own_readers: bool = False  # the sender named readers itself
    purposes: tuple[str, ...] | None = None  # None is any purpose, and () is none
    signed: bool = False
    every_access: bool = False
    filters: tuple[str, ...] = ()  # the declarations whose filters apply
    regions: tuple[tuple[str, Formula], ...] = ()  # a kind may stand more than once
    max_size: int | None = None
    emergency: tuple[Formula, ...] = ()  # who may break the glass; () is nobody
    sealed: bool = False
    seal_to: Formula | None = (
        None  # the ciphertext's formula; None when only the recipient's own key, or none, is needed
    )
    # What the part derives from, each as `Taint.text`. The fields above then hold the join, apart from `readers`.
    taints: tuple[str, ...] = ()
    every_reader: tuple[Formula, ...] = ()  # with taints: the clearance and certification that even an origin needs
    security: tuple[str, ...] = ()  # the sender's own, as `Taint.text`, where a policy can lift its declarations

    @property
    def inherited(self) -> tuple[str, ...]:
        """The declarations of the parts that this one derives from."""
        return tuple(sorted({Taint.parse(text).declaration for text in self.taints} - {""}))

    @property
    def inherited_restricted(self) -> tuple[str, ...]:
        """Those of them that ask more of a reader than its clearance."""
        taints = map(Taint.parse, self.taints)
        return tuple(sorted({name for name, needs, _ in taints if name and (needs.readers or needs.compliance)}))

    def as_dict(self) -> dict[str, Any]:
        """Return the fields that differ from the default, as JSON values."""
        return {name: _plain(value) for name, value in self._asdict().items() if value != self._field_defaults[name]}

    @classmethod
    def from_dict(cls, fields: object) -> "Label":
        """Undo `as_dict` for input that is not trusted, or raise Malformed."""
        try:
            return cls(**{name: _READERS[name](value) for name, value in _typed(dict)(fields).items()})
        except (KeyError, TypeError, ValueError, InputError):
            raise Malformed("label.malformed", "a label has an unknown field or a value of the wrong type") from None


class Taint(NamedTuple):
    """One reason why derived content is protected. A reader must meet `needs`, or be one of the `origins`."""

    declaration: str  # "" for a sender's own `security`, and for what no declaration of this policy explains
    needs: Label  # only FOLLOWING. `own_readers` says that a sender chose the readers, so no transformer may take it
    origins: frozenset[str]

    @property
    def text(self) -> str:
        """The one stored form: a JSON list of the version, the declaration, the needs and the origins."""
        return _taint_text(self)

    @staticmethod
    def parse(text: str) -> "Taint":
        """Undo `text` for input that is not trusted, or raise Malformed."""
        return _parsed_taint(text)


class Facts(NamedTuple):
    """What was found out about a part. Text is folded, and media types have no parameters."""

    stated: str
    sniffed: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    detected: tuple[str, ...] = ()  # the detectors, of those under `match.detects`, that found something
    claims: tuple[Label, ...] = ()  # the sender's own `security`, and any label that the part already carries
    # `Policy.with_origin` fills these two. Like claims, they are not stored: each node works them out for itself.
    origin: tuple[str, ...] = ()  # the formulas, of those under `match.from`, that the part's origin satisfies
    tool: tuple[str, ...] = ()  # the patterns, of those under `match.tool`, that fit the tool whose result it is

    @property
    def types(self) -> tuple[str, ...]:
        """Every type that the part is said or found to be."""
        if self.sniffed and self.stated in (UNSTATED, *self.sniffed):
            return self.sniffed
        return (self.stated, *self.sniffed)


class Transform(NamedTuple):
    """The job that a transformer is asked to do. `produces` holds the types wanted of it, or found in its output."""

    operation: str
    produces: tuple[str, ...] = ()


class PartPath(NamedTuple):
    """Where one part comes from and goes to."""

    sender: Principal  # the part's origin
    nodes: tuple[Principal, ...]
    recipient: Principal
    purpose: str | None = None
    forwarded: bool = False  # the recipient is not the one that the origin addressed, so it is no end-to-end reader
    echo: bool = False  # the part is on its way back to its own sender
    transform: Transform | None = None  # the recipient is to transform the part, not to read it
    urgency: str | None = None


class Decision(NamedTuple):
    outcome: Outcome
    rules: tuple[str, ...] = ()  # why it was denied
    obligations: tuple[str, ...] = ()
    regions: tuple[str, ...] = ()  # the kinds of protected region that the recipient may read


@lru_cache(maxsize=1024)
def _taint_text(taint: Taint) -> str:
    fields = [1, taint.declaration, taint.needs.as_dict(), sorted(taint.origins)]
    return orjson.dumps(fields, option=orjson.OPT_SORT_KEYS).decode()


@lru_cache(maxsize=1024)
def _parsed_taint(text: str) -> Taint:
    try:
        _, declaration, needs, origins = orjson.loads(text)
        if _typed(dict)(needs).keys() <= {*FOLLOWING} and all(atom("id", _typed(str)(name)) for name in origins):
            taint = Taint(_typed(str)(declaration), Label.from_dict(needs), frozenset(origins))
            if taint.text == text:
                return taint
    except (TypeError, ValueError, InputError):
        pass
    raise Malformed("label.malformed", "a taint is of another version, or is not in its one stored form")


def _plain(value: object) -> object:
    if isinstance(value, Formula):
        return value.text
    return [_plain(each) for each in value] if isinstance(value, tuple) else value


def _typed(kind: type) -> Callable[[object], Any]:
    def read(value: object) -> Any:
        if type(value) is not kind:
            raise TypeError
        return value

    return read


def _sorted(read: Callable[[object], Any]) -> Callable[[object], Any]:
    return lambda values: tuple(sorted({read(value) for value in _typed(list)(values)}))


def _formula(text: object) -> Formula:
    return parse(_typed(str)(text))


def _region(pair: object) -> tuple[str, Formula]:
    kind, readers = _typed(list)(pair)
    return _typed(str)(kind), _formula(readers)


_READERS: Mapping[str, Callable[[object], Any]] = {
    **dict.fromkeys(("declarations", "undeclared", "compliance", "purposes", "filters"), _sorted(_typed(str))),
    **dict.fromkeys(("senders", "nodes", "readers", "emergency", "every_reader"), _sorted(_formula)),
    **dict.fromkeys(("taints", "security"), _sorted(lambda text: Taint.parse(_typed(str)(text)).text)),
    **dict.fromkeys(("no_cache", "end_to_end", "own_readers", "signed", "every_access", "sealed"), _typed(bool)),
    "confidentiality": lambda level: LEVELS[LEVELS.index(level)],
    "regions": _sorted(_region),
    "max_size": _typed(int),
    "seal_to": _formula,
}
