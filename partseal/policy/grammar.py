"""The shape of a policy file, key by key. Values leave here folded and parsed. The JSON Schema is made from this."""

import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from partseal.content.documents.limits import Reason
from partseal.content.rules import check_pattern
from partseal.content.sniffing import canonical, falls_under
from partseal.content.team_detectors import LONGEST_NEAR_WORD
from partseal.model.errors import InputError
from partseal.model.formula import Formula, FormulaError, all_of, any_of, atom, fold, parse
from partseal.model.label import Facts
from partseal.policy import bounded, detectors
from partseal.policy.document import shown
from partseal.policy.source import BadValue, closest

MAX_NAME = 100
MAX_SIZE = 1 << 50

_MEDIA = re.compile(r"\*/\*|[a-z0-9][a-z0-9!#$&^_.+-]{0,126}/(?:\*|[a-z0-9][a-z0-9!#$&^_.+-]{0,126})")
_SIZE = re.compile(r"([0-9]{1,16}(?:\.[0-9]{1,9})?)\s*([a-z]*)")
_UNITS = {
    **dict.fromkeys(("", "b", "byte", "bytes"), 1),
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)},
    **{f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)},
}
_SAME = {"clearance:medium": "moderate", "caches:yes": "true", "relays:yes": "true", "remembers:yes": "true"}


def word(text: str) -> str:
    """Return a name, purpose, category or operation as it is compared."""
    folded = fold(text.strip())
    if not folded or len(folded) > MAX_NAME:
        raise BadValue(f"expected 1 to {MAX_NAME} characters")
    try:
        atom("name", folded)
    except FormulaError:
        raise BadValue("a control character cannot stand here") from None
    return folded


def formula(text: object) -> Formula:
    if not isinstance(text, str):
        raise BadValue("expected one formula, such as role:billing AND org:mercy")
    try:
        return _respelt(parse(text))
    except FormulaError as error:
        raise BadValue(str(error), offset=error.offset) from None


def size(text: object) -> int:
    found = _SIZE.fullmatch(str(text).strip().lower())
    if not found or found[2] not in _UNITS:
        raise BadValue("expected a size such as 20 MiB; the units are B, kB, MB, GB, TB, KiB, MiB, GiB and TiB")
    amount = Decimal(found[1]) * _UNITS[found[2]]
    if amount > MAX_SIZE or (_UNITS[found[2]] == 1 and "." in found[1]):
        raise BadValue("a size is a whole number of bytes, up to 1024 TiB")
    return int(amount)


def media(text: str) -> str:
    bare = canonical(text)
    if not _MEDIA.fullmatch(bare):
        raise BadValue(f'"{shown(text)}" is not a media type such as image/png, or a pattern such as image/*')
    return bare


def _respelt(parsed: Formula) -> Formula:
    if parsed.operator != "atom":
        return (all_of if parsed.operator == "and" else any_of)(map(_respelt, parsed.operands))
    same = _SAME.get(parsed.attribute)
    return atom(parsed.attribute.partition(":")[0], same) if same else parsed


def _readers(text: object) -> Formula | Literal["recipient"]:
    if isinstance(text, str) and ":" not in text:
        if fold(text.strip()) == "recipient":
            return "recipient"
        raise BadValue('expected a formula such as role:billing, or "recipient"', closest(text, ["recipient"]))
    return formula(text)


def _detector(text: str) -> str:
    return detectors.spelt(word(text))


def _pattern(text: str) -> str:
    try:
        check_pattern(text)
    except InputError as error:
        raise BadValue(shown(error, 200)) from None
    return text


def _tool(text: str) -> str:
    """No list of tools is at hand to check a name against, and one that never fits would protect nothing."""
    name = word(text)
    if (meant := unicodedata.normalize("NFKC", name).rstrip(".")) != name:
        raise BadValue(f'"{shown(text)}" has a full stop at its end, or a letter that only looks plain', meant)
    return name


def _phrase(text: str) -> str:
    if not text.strip():
        raise BadValue("a word cannot be empty")
    return " ".join(unicodedata.normalize("NFC", text).split())


def _ordered(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(sorted(set(values)))


def _some(values: tuple[Any, ...]) -> tuple[Any, ...]:
    if not values:
        raise BadValue("the list is empty; name something, or leave the key out")
    return _ordered(values)


def _text(read: Callable[[object], Any], *types: str) -> tuple[PlainValidator, WithJsonSchema]:
    return PlainValidator(read), WithJsonSchema({"type": ["string", *types] if types else "string"})


Word = Annotated[str, AfterValidator(word)]
Words = Annotated[tuple[Word, ...], AfterValidator(_some)]
Tool = Annotated[str, AfterValidator(_tool)]
Media = Annotated[str, AfterValidator(media)]
MediaList = Annotated[tuple[Media, ...], AfterValidator(_some)]
Detector = Annotated[str, AfterValidator(_detector), WithJsonSchema({"type": "string", "examples": [*detectors.NAMES]})]
FormulaText = Annotated[Formula, *_text(formula)]
Readers = Annotated[Formula | Literal["recipient"], *_text(_readers)]
Size = Annotated[int, *_text(size, "integer")]
Level = Annotated[
    Literal["public", "low", "moderate", "medium", "high"],
    AfterValidator(lambda level: "moderate" if level == "medium" else level),
]


class Section(BaseModel):
    SPLITS_LISTS: ClassVar[bool] = True  # see `lists`

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        alias_generator=lambda name: name.rstrip("_").replace("_", "-"),
    )

    @field_validator("*", mode="before")
    @classmethod
    def _not_empty(cls, value: object) -> object:
        # `readers:` with nothing after it is a line that somebody did not finish, never "no restriction".
        if value is None:
            raise BadValue("it has no value; give one, or leave the key out")
        return value


class Conditions(Section):
    """A kind of part. Every key that is given must hold."""

    media: MediaList = Field(("*/*",), description="Media types, or patterns such as image/*.")
    category: Words = Field((), description="The part's content_category must be one of these.")
    detects: Annotated[tuple[Detector, ...], AfterValidator(_some)] = Field(
        (), description="One of these detectors must find something in the part's text."
    )
    from_: FormulaText | None = Field(None, description="A formula that the part's origin must satisfy.")
    tool: Annotated[tuple[Tool, ...], AfterValidator(_some)] = Field(
        (), description="The part must be a result of one of these tools. Patterns such as get_* fit."
    )

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if not self.model_fields_set - {"unless"}:
            raise BadValue('give media, category, detects, from or tool; media: "*/*" matches everything')
        return self


class Match(Conditions):
    """Which parts a declaration is about. Every key that is given must hold."""

    unless: Conditions | None = Field(None, description="A part that fits this does not match.")

    def is_about(self, facts: Facts) -> bool:
        """Whether the part would match, but for `unless`. This only finds words: Rego does the matching."""
        typed = any(falls_under(each, self.media) for each in facts.types)
        return typed and self.holds_around(facts) and not (self.detects and {*self.detects}.isdisjoint(facts.detected))

    def holds_around(self, facts: Facts) -> bool:
        """Whether the keys hold that do not ask about the part's content. If not, `detects` need not read its files."""
        origin = (self.from_.text,) if self.from_ else ()
        asked = [(self.category, facts.categories), (origin, facts.origin), (self.tool, facts.tool)]
        return all(not wanted or {*wanted} & {*found} for wanted, found in asked)


class Filter(Section):
    """What to look for in a part's text, and what to do about it."""

    words: Annotated[tuple[Annotated[str, AfterValidator(_phrase)], ...], AfterValidator(_ordered)] = Field(
        (), description="Words and phrases, in any script."
    )
    patterns: Annotated[tuple[Annotated[str, AfterValidator(_pattern)], ...], AfterValidator(_ordered)] = Field(
        (), description="Regular expressions, in RE2's syntax."
    )
    detectors: Annotated[tuple[Detector, ...], AfterValidator(_ordered)] = Field((), description="Detectors by name.")
    action: Literal["pseudonymise", "redact", "block"] = Field(
        "redact", description="Replace what is found with a stand-in or with a mark, or deny the part."
    )

    @model_validator(mode="after")
    def _finds_something(self) -> Self:
        if not (self.words or self.patterns or self.detectors):
            raise BadValue("a filter needs words, patterns or detectors")
        return self


class OwnDetector(Section):
    """A detector of your own: what its words, patterns or package find, where `near` and `check` hold."""

    words: Annotated[tuple[Annotated[str, AfterValidator(_phrase)], ...], AfterValidator(_some)] = Field(
        (), description="Words and phrases, in any script."
    )
    patterns: Annotated[tuple[Annotated[str, AfterValidator(_pattern)], ...], AfterValidator(_some)] = Field(
        (), description="Regular expressions, in RE2's syntax."
    )
    near: Annotated[
        tuple[Annotated[str, Field(max_length=LONGEST_NEAR_WORD), AfterValidator(_phrase)], ...], AfterValidator(_some)
    ] = Field((), description="One of these words must be close to a match, or name its field.")
    check: Word | None = Field(None, description="A module of python-stdnum, such as luhn, that must accept a match.")
    package: Annotated[str, AfterValidator(_phrase)] | None = Field(
        None, description="An installed entry point in the group partseal.detectors."
    )

    @model_validator(mode="after")
    def _finds_something(self) -> Self:
        if not (self.words or self.patterns or self.package):
            raise BadValue("a detector needs words, patterns or a package")
        return self


class Security(Section):
    """What a sender may say of its own part, and a declaration of any."""

    confidentiality: Level = Field("public", description="The clearance that a reader needs.")
    compliance: Annotated[tuple[Literal["hipaa"], ...], AfterValidator(_ordered)] = Field(
        (), description="hipaa: high, certified:hipaa on every node and reader, a purpose, and every read audited."
    )
    cache: Literal["no-cache", "no-store"] | None = Field(None, description="No node or recipient may have `caches`.")
    readers: Readers | None = Field(None, description="A formula for who may read it, or `recipient` for end to end.")
    nodes: FormulaText | None = Field(None, description="A formula for who may carry it.")


class Needs(Security):
    """The keys that follow a part into what is made from it."""

    purposes: Words | None = Field(None, description="The message's purpose_of_use must be one of these.")
    audit: Literal["every-access"] | None = Field(None, description="Every read is recorded too.")


NO_NEEDS = Needs.model_construct()


def _none_or_needs(value: object) -> object:
    if isinstance(value, str) and fold(value.strip()) == "none":
        return {}
    if not value or not isinstance(value, dict):
        raise BadValue('expected "none", or keys such as confidentiality and readers')
    return value


class Declaration(Needs):
    """What one kind of part needs. Where several declarations match, the strictest wins."""

    match: Match
    senders: FormulaText | None = Field(None, description="A formula for who may send it.")
    integrity: Literal["signed"] | None = Field(None, description="The origin signs it and every node verifies it.")
    filter: Filter | None = None
    allow_unread: Annotated[tuple[Reason, ...], AfterValidator(_ordered)] = Field(
        (), description="Why a file may pass although its filter or `detects` could not read all of it."
    )
    regions: dict[Word, FormulaText] = Field({}, description="For each kind of image region, who may see it.")
    picture_metadata: Literal["strip"] | None = Field(
        None, description="Pictures lose their location, owner and other metadata, or are refused."
    )
    max_size: Size | None = Field(None, description="Such as 20 MiB.")
    emergency: FormulaText | None = Field(None, description="A formula for who may break the glass.")
    derived: Annotated[Needs, BeforeValidator(_none_or_needs)] | None = Field(
        None, description="What follows into all that a reader makes, in place of this declaration's keys; or `none`."
    )

    @property
    def searches(self) -> bool:
        """Whether it has a filter or a `detects`, and so needs files to be read."""
        return bool(self.filter or self.match.detects or (self.match.unless and self.match.unless.detects))

    @property
    def following(self) -> Needs:
        return self.derived or Needs.model_construct(**{key: getattr(self, key) for key in Needs.model_fields})


class Release(Section):
    """A narrow way out: a value that fits a bounded schema, or the output of a transformer."""

    from_: Words = Field(description="The declarations that stop following.")
    by: FormulaText | None = Field(None, description="A formula for the agents that may release. By default, any.")
    schema_: Annotated[dict[str, Any], AfterValidator(bounded.checked)] | None = Field(
        None, description="A JSON Schema with a bound, for a data part or a tool's arguments."
    )
    transformer: Word | None = Field(None, description="The transformer whose outputs are released.")
    becomes: Annotated[Needs, BeforeValidator(_none_or_needs)] = Field(
        NO_NEEDS, description="What follows in their place. By default, nothing."
    )
    budget: int = Field(256, ge=1, le=MAX_SIZE, description="The bits that one context may release.")

    @model_validator(mode="after")
    def _is_narrow(self) -> Self:
        if (self.schema_ is None) == (self.transformer is None):
            raise BadValue("give either schema or transformer")
        if self.schema_ is None and self.model_fields_set & {"by", "budget"}:
            raise BadValue("by and budget go with a schema; a transformer's jobs are limited under transformers")
        if self.schema_ is None and self.becomes.readers == "recipient":
            raise BadValue("a transformer's output cannot be sealed end to end")
        if self.schema_ is not None and (bits := bounded.bits(self.schema_)) > self.budget:
            raise BadValue(f"one value can carry {bits:,} bits, and the budget is {self.budget:,}; narrow the schema")
        return self


def _argument(text: str) -> str:
    if not re.fullmatch(r"[^\s.?*\[\]]+(\.[^\s.?*\[\]]+)*\??", name := _tool(text)) or name == "public?":
        raise BadValue("expected an argument such as to, cc? or message.to; lists need no brackets")
    return name


class PassesOn(Section):
    """The tools of one service that pass data on, and who is at their destinations."""

    tools: dict[Tool, Annotated[tuple[Annotated[str, AfterValidator(_argument)], ...], AfterValidator(_some)]] = Field(
        min_length=1,
        description="For each tool or pattern, the arguments that hold destinations, with ? if optional; or `public`.",
    )
    destinations: dict[str, dict[str, list[str]] | str | None] = Field(
        {}, description="For each address, URL, name or pattern, its attributes or the principal that it is."
    )
    discloses: dict[Tool, Words] = Field(
        {}, description="For those of the tools that also send what the service holds, that data's declarations."
    )

    @model_validator(mode="after")
    def _names_its_tools(self) -> Self:
        if missing := sorted(self.discloses.keys() - self.tools.keys()):
            raise BadValue(f'discloses names "{missing[0]}", so list it under tools too, with its destinations')
        return self


class Transformer(Section):
    """The only things that one principal may do to content. It is never a reader."""

    may: Words = Field(description="Operations, such as resize.")
    takes: Words = Field(description="Declarations. It must name every one that matches the part.")
    produces: MediaList = Field((), description="Media types. By default, the type that it took.")
    retain: Literal["none"] | None = Field(None, description="It must sign that it deleted its input.")
    max_output: Size = Field(64 << 20, description="The largest output of one job.")
    requires: FormulaText | None = Field(None, description="A formula that it must satisfy, such as attested:tee.")

    @property
    def retain_none(self) -> bool:
        return self.retain == "none"


class PolicyFile(Section):
    """A partseal policy: who exists, and what each kind of part needs."""

    version: Literal[1] = Field(1, description="The version of the policy language.")
    principals: dict[str, dict[str, list[str]] | None] = Field({}, description="Each name, with its attributes.")
    modalities: dict[str, Declaration] = Field(description="Each declaration, by name.")
    categories: Words = Field((), description="Categories that a part may state, and that need nothing of their own.")
    detectors: dict[Word, OwnDetector] = Field({}, description="Your own detectors, by name.")
    transformers: dict[str, Transformer] = Field({}, description="What each transformer may do, by principal.")
    releases: dict[str, Release] = Field({}, description="Each way in which a declaration stops following, by name.")
    passes_on: dict[str, PassesOn] = Field({}, description="The tools that pass data on, by service.")
    denied_parts: Literal["refuse", "withhold"] = Field(
        "refuse", description="A denied part refuses its message, or leaves a notice in its place."
    )
    missing_parts: Literal["refuse", "withhold"] = Field(
        "refuse", description="The same, for a part of a split message that does not arrive in time."
    )
    urgent_senders: FormulaText | None = Field(None, description="A formula for who may claim `urgency: high`.")
    reviewers: FormulaText | None = Field(None, description="A formula for who may read the audit logs from elsewhere.")
    rego: tuple[str, ...] = Field((), description="Your own Rego files, beside or under this file. They add denials.")
    definitions: Any = Field(None, description="A place for YAML anchors. Nothing here has any effect.")
