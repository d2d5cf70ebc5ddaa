"""Case files: what a policy must decide, run against the real engine."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self
from xml.etree import ElementTree

from pydantic import Field, model_validator

from partseal.model.errors import InputError, Malformed, Refused, TooLarge, Unavailable
from partseal.model.label import Facts, PartPath, Taint, Transform
from partseal.model.part import Part
from partseal.policy import detectors
from partseal.policy.compiler import claim
from partseal.policy.document import shown
from partseal.policy.engine import Engine
from partseal.policy.explanation import Explanation, Read, explain, taints_after
from partseal.policy.grammar import Detector, Media, Section, Security, Size, Word
from partseal.policy.language import Policy
from partseal.policy.source import BadValue, Source, read_bytes


class _Optional(Section):
    @model_validator(mode="before")
    @classmethod
    def _drop_empty(cls, given: Any) -> Any:
        # In a case, `purpose:` with no value plainly means that there is none.
        if not isinstance(given, dict):
            return given
        known = {field.alias for field in cls.model_fields.values()}
        return {key: value for key, value in given.items() if value is not None or key not in known}


class _Described(_Optional):
    media: Media = Field("text/plain", description="The type that the part states.")
    sniffed: tuple[Media, ...] = Field((), description="Types found in its bytes.")
    category: tuple[Word, ...] = Field((), description="Its content_category.")
    text: str | None = Field(None, description="Its text, which is really sniffed, scanned and filtered.")
    detected: tuple[Detector, ...] = Field((), description="Detectors to count as having found something.")
    tool: Word | None = Field(None, description="The tool whose result it is.")
    declares: Security | None = Field(None, description="What the sender attaches under `security`.")


class CaseRead(_Described):
    """Something that the sender has already read: a part, or the name of a declaration."""

    declaration: Word | None = None
    from_: Word | None = Field(None, description="Its origin, who may read what derives from it.")

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, given: Any) -> Any:
        return {"declaration": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _one_or_the_other(self) -> Self:
        if self.declaration and self.model_fields_set - {"declaration", "from_"}:
            raise BadValue("`declaration` stands for a part, so only `from` goes with it")
        return self


class CasePart(_Described):
    data: Any = Field(None, description="Its value, if it is a data part. A release may apply to it.")
    calls: Word | None = Field(None, description="The recipient's tool whose arguments `data` holds.")
    size: Size | None = Field(None, description="By default, that of its text.")
    urgency: Word | None = None
    expect: Literal["readable", "sealed", "transform", "denied"]
    because: tuple[Word, ...] = Field((), description="Rules that must be among the reasons.")
    obligations: tuple[Word, ...] = Field((), description="Obligations that must be among the decision's.")
    regions: tuple[Word, ...] | None = Field(None, description="Exactly the protected regions that the reader sees.")
    becomes: str | None = Field(None, description="Its text after the filters.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.because and self.expect != "denied":
            raise BadValue("`because` goes with `expect: denied`")
        if self.data is not None and self.text is not None:
            raise BadValue("a part has `text` or `data`, not both")
        if self.becomes is not None and self.text is None:
            raise BadValue("`becomes` needs `text`")
        return self


class CaseTransform(_Optional):
    op: Word
    produces: tuple[Media, ...] = ()


class Case(_Optional):
    name: str = ""
    from_: Word
    via: tuple[Word, ...] = ()
    to: Word
    purpose: Word | None = None
    forwarded: bool = Field(False, description="The recipient is not the one that the origin addressed.")
    transform: CaseTransform | None = None
    read: tuple[CaseRead, ...] = Field((), description="What the sender has already read in this context.")
    parts: tuple[CasePart, ...] = Field(min_length=1)


class CaseFile(Section):
    """What a partseal policy must decide."""

    version: Literal[1] = 1
    cases: tuple[Case, ...] = Field(min_length=1)
    definitions: Any = Field(None, description="A place for YAML anchors. Nothing here has any effect.")


class PartResult(NamedTuple):
    place: str
    failures: tuple[str, ...]
    explanation: Explanation | None


class CaseResult(NamedTuple):
    name: str
    place: str
    parts: tuple[PartResult, ...]

    @property
    def passed(self) -> bool:
        return not any(part.failures for part in self.parts)

    def why(self) -> Iterator[str]:
        """Yield lines that say what was expected, what was decided, and on what grounds."""
        for index, (place, failures, found) in enumerate(self.parts):
            yield from (f"{place}: part {index}: {failure}" for failure in failures)
            if failures and found:
                yield f"  {', '.join(found.types)} matched: {', '.join(found.label.declarations) or 'no declaration'}"
                if found.label.inherited:
                    yield f"  it derives from: {', '.join(found.label.inherited)}"
                for rule, text, places in found.reasons:
                    yield f"  {rule}: {text}" + (f" ({', '.join(places)})" if places else "")


class Report(NamedTuple):
    file: str
    cases: tuple[CaseResult, ...]
    untouched: tuple[str, ...]  # declarations that no case matched

    @property
    def failed(self) -> int:
        return sum(not case.passed for case in self.cases)

    def junit(self) -> bytes:
        counts = {"tests": str(len(self.cases)), "failures": str(self.failed), "errors": "0"}
        root = ElementTree.Element("testsuites", counts)
        suite = ElementTree.SubElement(root, "testsuite", counts, name=shown(self.file, 500))
        for case in self.cases:
            element = ElementTree.SubElement(
                suite, "testcase", name=shown(case.name, 500), classname=suite.attrib["name"]
            )
            if lines := [shown(line, 2000) for line in case.why()]:
                ElementTree.SubElement(element, "failure", message=lines[0]).text = "\n".join(lines)
        if self.untouched:
            ElementTree.SubElement(suite, "system-out").text = f"untouched: {', '.join(map(shown, self.untouched))}"
        ElementTree.indent(root)
        content: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
        return content


async def run_cases(engine: Engine, path: Path) -> Report:
    """Run every case, or raise InputError if the file is not a case file."""
    source = Source(read_bytes(path), str(path))
    results, touched = [], set[str]()
    for number, case in enumerate(source.validate(CaseFile).cases):
        parts, policy = [], engine.policy
        try:
            reads = [Read(each.declaration or _facts(policy, each)[0], each.from_, each.tool) for each in case.read]
            taints = await taints_after(engine, policy.principal(case.from_), reads)
        except (InputError, Malformed, TooLarge) as error:
            raise InputError(f"{source.place('cases', number, 'read')}: {error}") from None
        for index, part in enumerate(case.parts):
            place = source.place("cases", number, "parts", index)
            try:
                found = await _decide(engine, case, part, taints)
            except Unavailable:
                raise
            except InputError as error:
                raise InputError(f"{place}: {error}") from None
            except Refused as refusal:
                # A part that cannot be labelled is refused by a node too.
                expected = part.expect == "denied" and {*part.because} <= {*refusal.rules}
                parts.append(PartResult(place, () if expected else (f"refused: {refusal}",), None))
                continue
            touched.update(found.label.declarations)
            parts.append(PartResult(place, tuple(_failures(part, found)), found))
        results.append(CaseResult(case.name or f"case {number + 1}", source.place("cases", number), tuple(parts)))
    return Report(str(path), tuple(results), tuple(name for name in engine.policy.declarations if name not in touched))


def _facts(policy: Policy, stated: _Described, data: Any = None) -> tuple[Facts, Part | None]:
    part = None if stated.text is None else Part("text", stated.text, stated.media)
    if data is not None:
        part = Part("data", data, stated.media if "media" in stated.model_fields_set else None)
    found = policy.content.facts(part) if part else Facts(stated.media)
    for name in stated.detected:
        if unknown := detectors.unknown(name, policy.detectors):
            raise InputError(f"detected: {unknown[0]}")
    own = stated.declares
    facts = Facts(
        found.stated,
        tuple(sorted({*found.sniffed, *stated.sniffed})),
        tuple(sorted({*stated.category})),
        tuple(sorted({*found.detected, *stated.detected})),
        (claim(own)._replace(own_readers=own.readers is not None),) if own else (),
    )
    return facts, part


async def _decide(engine: Engine, case: Case, stated: CasePart, taints: tuple[Taint, ...]) -> Explanation:
    policy = engine.policy
    facts, part = _facts(policy, stated, stated.data)
    path = PartPath(
        policy.principal(case.from_),
        tuple(map(policy.principal, case.via)),
        policy.principal(case.to),
        case.purpose,
        forwarded=case.forwarded,
        transform=Transform(case.transform.op, case.transform.produces) if case.transform else None,
        urgency=stated.urgency,
    )
    size = len(part.as_bytes()) if part and stated.size is None else stated.size or 0
    return await explain(engine, facts, path, size, part, stated.tool, taints=taints, calls=stated.calls)


def _failures(part: CasePart, found: Explanation) -> Iterator[str]:
    decision = found.decision
    if decision.outcome != part.expect:
        yield f"expected {part.expect}, but it is {decision.outcome}"
        return
    if missing := [rule for rule in part.because if rule not in decision.rules]:
        yield f"it is denied, but not for {', '.join(missing)}"
    if missing := [each for each in part.obligations if each not in decision.obligations]:
        yield f"expected the obligation {', '.join(missing)}, but it has {', '.join(decision.obligations) or 'none'}"
    if part.regions is not None and {*part.regions} != {*decision.regions}:
        yield f"expected the regions [{', '.join(part.regions)}], but they are [{', '.join(decision.regions)}]"
    if part.becomes is not None and found.filtered and found.filtered.content != part.becomes:
        yield f'expected the text "{shown(part.becomes, 200)}", but it is "{shown(found.filtered.content, 200)}"'
