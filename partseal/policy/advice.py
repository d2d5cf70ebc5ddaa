"""Warnings: what a valid policy says that its author probably did not mean.

They cover an attribute that nobody has, a formula that nobody satisfies, a declaration that can never match, an
exception that any sender can claim, and a kind of part with no reader, no allowed purpose or too large a label. Only
the listed principals are known here, so an attribute that only tokens bring is warned of too.
"""

import difflib
import mimetypes
from collections.abc import AsyncIterator, Iterator, Sequence

from partseal.content.sniffing import canonical, falls_under, media_matches
from partseal.content.text_formats import RECOGNISED
from partseal.model.errors import TooLarge
from partseal.model.formula import Formula
from partseal.model.part import SEALED_MEDIA_TYPE
from partseal.policy.access import Access, describe, kinds_of_part
from partseal.policy.document import shown
from partseal.policy.engine import Engine
from partseal.policy.grammar import Declaration
from partseal.policy.language import Policy
from partseal.policy.source import Problem, closest

_RECORDINGS = ("audio/", "video/")
_FAMILIES = ("application", "audio", "font", "haptics", "image", "message", "model", "multipart", "text", "video")


async def warnings(engine: Engine) -> list[Problem]:
    policy = engine.policy
    found = [
        *_formulas(policy),
        *[each async for each in _labels(engine)],
        *[each async for each in _exceptions(engine)],
    ]
    # Python's own table, not the machine's, so that a policy gets the same warnings everywhere.
    usual = sorted({"application/dicom", *map(canonical, mimetypes.MimeTypes().types_map[True].values())})
    for name, declaration in policy.declarations.items():
        for keys, cause, suggestion in _declaration(declaration, usual):
            found.append(policy.source.problem(("modalities", name, *keys), f"{shown(name)} {cause}", suggestion))
    found += _hidden_types(policy)
    return sorted(set(found), key=lambda problem: problem[:4])


def _formulas(policy: Policy) -> Iterator[Problem]:
    held = {attribute for principal in policy.principals.values() for attribute in principal.attributes}
    for keys, formula in policy.formulas():
        for attribute in sorted({*formula.leaves()} - held):
            yield policy.source.problem(keys, f'no principal has "{shown(attribute)}"', closest(attribute, held))
        if not any(formula.satisfied_by(principal.attributes) for principal in policy.principals.values()):
            yield policy.source.problem(keys, f"no principal satisfies {shown(formula, 200)}")


def _declaration(declaration: Declaration, usual: list[str]) -> Iterator[tuple[tuple[str, ...], str, str | None]]:
    match = declaration.match
    if "media" not in match.model_fields_set and (match.category or match.detects):
        yield ("match",), 'has no match.media, so it declares every type; write media: "*/*" if you mean that', None
    for pattern in match.media:
        family, _, subtype = pattern.partition("/")
        if pattern == SEALED_MEDIA_TYPE:
            yield ("match", "media"), f"can never match {pattern}: a sealed part is labelled by what is inside", None
        elif family not in ("*", *_FAMILIES) and not family.startswith("x-"):
            meant = closest(family, _FAMILIES)
            cause = f'can never match a real part as {pattern}: no media type starts with "{family}"'
            yield ("match", "media"), cause, meant and f"{meant}/{subtype}"
        elif subtype != "*" and pattern not in usual:
            # One slip of a longer name. Short ones, such as mp3 and mp4, differ that little on purpose.
            subtypes = [each.partition("/")[2] for each in usual if each.startswith(f"{family}/")]
            for meant in difflib.get_close_matches(subtype, subtypes, n=1, cutoff=0.8):
                if abs(len(meant) - len(subtype)) < 2 and not subtype.startswith(("vnd.", "x-")):
                    yield ("match", "media"), f"may never match: {pattern} is not a usual type", f"{family}/{meant}"
    if match.detects and all(each.startswith(_RECORDINGS) for each in match.media):
        yield ("match", "detects"), "can never match on a recording: detectors read only text", None
    if declaration.allow_unread and not declaration.searches:
        yield ("allow-unread",), "does nothing here: it belongs to the declaration with the filter or `detects`", None
    excepted = match.unless.media if match.unless and match.unless.model_fields_set == {"media"} else ()
    if all(any(media_matches(pattern, each) for pattern in excepted) for each in match.media):
        yield ("match", "unless"), "can never match: its exception covers all its types", None
    if match.unless and match.unless.tool and not (match.from_ or match.unless.from_):
        yield ("match", "unless"), "excepts that tool at every service; say which with `from`", None
    if declaration.regions and not any(each.startswith(("image/", "video/", "*/")) for each in match.media):
        yield ("regions",), "protects regions, which are cut only out of images and videos", None
    if declaration.emergency and declaration.readers == "recipient":
        yield ("emergency",), "is end to end, so the glass can never be broken", None


def _hidden_types(policy: Policy) -> Iterator[Problem]:
    """Only a sender can say that some JSON is of a vendor's own format."""
    declared = {pattern for each in policy.declarations.values() for pattern in each.match.media}
    general = declared & {"application/json", "application/xml", "text/xml"}
    for name, declaration in policy.declarations.items():
        for pattern in {*declaration.match.media} - RECOGNISED:
            if "+" in pattern and falls_under(pattern, general - {*declaration.match.media}):
                cause = f"{shown(name)} applies only to parts that state {pattern}, which cannot be told from its bytes"
                yield policy.source.problem(("modalities", name, "match", "media"), cause)


async def _exceptions(engine: Engine) -> AsyncIterator[Problem]:
    """A sender chooses a part's type, category and text, so only `senders` can limit who gets an exception."""
    policy, access = engine.policy, Access(engine)
    for name, declaration in policy.declarations.items():
        match = declaration.match
        bound = _allowed(policy, [each for each in (declaration.senders, match.from_) if each])
        claimable = match.unless and not (match.unless.from_ or match.unless.tool)
        for kind in filter(match.is_about, kinds_of_part(policy) if claimable else ()):
            label = await access.label(kind)
            if label.undeclared or name in label.declarations:
                continue
            if not label.senders or (len(bound) > 1 and _allowed(policy, label.senders) >= bound):
                cause = f"any sender can take a part out of {shown(name)}, as {describe([kind])}"
                advice = "match that in another declaration, with `senders` for who may"
                yield policy.source.problem(("modalities", name, "match", "unless"), f"{cause}; {advice}")
                break


def _allowed(policy: Policy, senders: Sequence[Formula]) -> set[str]:
    return {name for name, who in policy.principals.items() if all(f.satisfied_by(who.attributes) for f in senders)}


async def _labels(engine: Engine) -> AsyncIterator[Problem]:
    """Some faults show only when the declarations that match one part are joined."""
    policy, seen = engine.policy, set()
    readers = [each for name, each in policy.principals.items() if name not in policy.transformers]
    for kind in kinds_of_part(policy):
        try:
            label = await engine.label(kind)
        except TooLarge as error:
            yield policy.source.problem(("modalities",), f"{describe([kind])} is always refused: {error.reason}")
            continue
        if label.undeclared or label.declarations in seen:
            continue
        seen.add(label.declarations)
        last = max(
            (policy.source.problem(("modalities", name), "") for name in label.declarations), key=lambda p: p.line
        )
        part = f"{describe([kind])}, under {' and '.join(map(shown, label.declarations))},"
        if label.purposes == ():
            yield last._replace(cause=f"{part} can never be sent: they have no purpose in common")
        # A formula that nobody satisfies by itself has its own warning.
        each_holds = all(any(one.satisfied_by(who.attributes) for who in readers) for one in label.readers)
        if label.seal_to and each_holds and not any(label.seal_to.satisfied_by(who.attributes) for who in readers):
            yield last._replace(cause=f"{part} has no reader: no principal satisfies {shown(label.seal_to, 200)}")
