"""What a part holds: the facts that label it, and the filters that its label asks for.

Labelling and filtering take the same walk over a part, so whatever one of them reads, the other reads too: content,
file name, the media type's parameters and metadata. No rule is applied here; Rego decides what the facts mean.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from functools import lru_cache, partial
from typing import NamedTuple

import orjson

from partseal.content import budget, charsets, embedded, fields, picture_metadata, samples, scanning
from partseal.content.claims import read_categories, read_claim
from partseal.content.detectors import BUILT_IN
from partseal.content.documents.inspection import File, Inspection, Scope
from partseal.content.matching import REDACTED, STAND_IN, FilterRule, Hit, Matcher, Redact, Screen, redact, search
from partseal.content.names import named_types
from partseal.content.patterns import check_pattern
from partseal.content.sniffing import canonical, examine, falls_under, is_textual, sniff
from partseal.content.streaming import TextRun
from partseal.content.team_detectors import DetectorRule, TeamDetector
from partseal.content.text_formats import TextFormats
from partseal.content.views import spellings
from partseal.content.wrapped import MAIL, MAIL_START, holds_text, is_mail, is_recording, to_read
from partseal.model.errors import Denied, Malformed, TooLarge
from partseal.model.formula import fold
from partseal.model.label import UNSTATED, Facts, Label
from partseal.model.part import Json, Part

__all__ = ["DETECTORS", "ContentRules", "FilterRule", "Filtered", "Scope", "Scrubbed", "TextRun", "check_pattern"]

DETECTORS = tuple(BUILT_IN)
MAX_TYPES = 32
MAX_DEPTH = 200
_SMALL_PICTURE = 65536
_MAX_MEDIA_TYPE = 512
_TEXT = "text/plain"
_DEFAULT_TYPES = {"text": _TEXT, "data": "application/json", "url": "text/uri-list", "raw": "application/octet-stream"}
_MEDIA_TYPE = re.compile(r"[a-z0-9][a-z0-9!#$&^_.+-]{0,126}/[a-z0-9][a-z0-9!#$&^_.+-]{0,126}")
_EXPONENT = re.compile(rb"e\+?1[2-8]")
_MAIL_START = re.compile(r"\ufeff?(?:From |[A-Za-z][!-9;-~]{0,75}:)")
# In JSON: a file's bytes as characters, or a header of MIME.
_MAY_BE_FILE = re.compile(rb"\\u00|%PDF-|=\?|(?i:mime-version|content-t)")
# No byte of these escapes their readers, and searching their encoded form would find only what is not there.
_READ_WHOLE = {MAIL, "application/gzip", "application/x-bzip2", "application/x-xz"}
_JOINED = 256  # characters at the end of a run of base64 that may be text which follows the file
_URGENCIES = ("low", "normal", "medium", "high")
_COORDINATES = ("x", "y", "w", "h")


class Filtered(NamedTuple):
    part: Part
    blocked: bool
    redactions: int


class Scrubbed(NamedTuple):
    value: Json
    blocked: bool
    embedded: tuple[str, ...]  # the types of the files that are encoded in the text

    def __repr__(self) -> str:
        return f"<scrubbed, blocked={self.blocked}, embedded={self.embedded}>"


class ContentRules:
    """A policy's filters, by declaration name, and the detectors that its `match.detects` use.

    `vocabulary` holds the folded categories, region kinds and attributes that the policy names. They are left alone
    where they steer the policy, so that a filter cannot undo a part's category. `declared` holds the media patterns
    of its declarations, `defined` its own detectors, and `stripping` the declarations that strip pictures.
    `scopes` holds the scope of each filter, and `detecting` that of each `detects`.
    """

    def __init__(
        self,
        filters: Mapping[str, FilterRule],
        detects: Iterable[str] = (),
        vocabulary: Iterable[str] = (),
        declared: Iterable[str] = (),
        defined: Mapping[str, DetectorRule] | None = None,
        stripping: Iterable[str] = (),
        *,
        scopes: Mapping[str, Scope] | None = None,
        detecting: Iterable[Scope] = (Scope(),),
    ) -> None:
        self._stripping = frozenset(stripping)
        team = {name: TeamDetector(name, rule) for name, rule in (defined or {}).items()}
        self._filters = {name: Matcher(rule, team) for name, rule in filters.items()}
        self._detects = frozenset(detects)
        self._detectors = [Matcher(FilterRule(detectors=tuple(self._detects)), team)] if self._detects else []
        self._everything = [*self._filters.values(), *self._detectors]
        self._screen = Screen(self._everything)
        self._redact: Redact = redact
        self._added: tuple[str, ...] = ()
        self._scopes = {name: (scopes or {}).get(name, Scope(name=name)) for name in filters}
        self._detecting = tuple(detecting) if self._detects else ()
        searched = [pattern for scope in (*self._scopes.values(), *self._detecting) for pattern in scope.media]
        self._is_searched = lru_cache(256)(partial(falls_under, patterns=searched))
        self._vocabulary = frozenset(vocabulary)
        self._declared = frozenset(declared)
        self.is_slow = self._screen.reads_prose  # even a short text must not be searched on the event loop
        self._formats = TextFormats(self._declared)
        self._declares_unstated = falls_under(UNSTATED, self._declared)

    def extended(
        self, name: str, matcher: Matcher, screen: Callable[[Screen], Screen], replace: Redact
    ) -> "ContentRules":
        """Return these rules for one call, with one more filter, a screen that knows it, and another way to redact.

        That filter also applies to the text of any file that another one has read.
        """
        rules = copy(self)
        rules._added = (name,)
        rules._filters, rules._screen, rules._redact = {**self._filters, name: matcher}, screen(self._screen), replace
        return rules

    def facts(
        self,
        part: Part,
        claims: tuple[Label, ...] = (),
        *,
        opens: bool = True,
        in_place: Callable[[Facts], Facts] | None = None,
    ) -> Facts:
        """Return what labels the part. Raise Malformed for a bad media type, `security` or `content_category`.

        Text that cannot be read raises Denied: here if the policy has `match.detects`, and else in `filter`. So does a
        file that a `detects` could match. Reading one blocks: see `may_open`. Without `opens`, none is read.
        `in_place` adds the part's origin and the categories around it. Without it, they could be any.
        """
        stated, textual = _stated(part.kind, part.media_type)
        categories: tuple[str, ...] = ()
        if part.metadata:
            if "content_category" in part.metadata:
                categories = read_categories(part.metadata["content_category"])
            if part.metadata.get("security") is not None:
                claims = (*claims, read_claim(part.metadata["security"]))
        if textual and self._is_clean(part):
            return Facts(stated, self._all_types(part, stated, set()), categories, (), claims)

        walk = self._walk(self._detectors if textual else self._everything, set())
        files: list[File] = []
        if opens and self._detecting:
            walk.open = lambda file: files.append(file) or file.data  # type: ignore[func-returns-value]
        with budget.Limited():
            walk.part(part)
        if walk.unreadable and self._detects:
            raise _unreadable()
        types = walk.types or set()
        if not textual and part.kind == "data":
            types.add(_DEFAULT_TYPES["data"])
        # A name or a URL does not make a picture a text, until there is something in it that a filter is there for.
        elif not textual and (part.kind == "text" or walk.plain or walk.redactions):
            types.add(_TEXT)
        sniffed = self._all_types(part, stated, types)
        known = in_place(Facts(stated, sniffed, categories)) if files and in_place else None
        # An aside comes as data, and is labelled as text.
        if files and (scopes := self._could_detect((stated, *sniffed, *[_TEXT] * (part.kind == "data")), known)):
            inspection = Inspection(self._detectors, scopes)
            with budget.Limited():
                for file in files:
                    inspection.open(file)
            if inspection.refusal is not None:
                raise inspection.refusal
            walk.detected |= inspection.detected
        return Facts(stated, sniffed, categories, tuple(sorted(walk.detected & self._detects)), claims)

    def filter(self, part: Part, names: tuple[str, ...]) -> Filtered:
        """Apply these declarations' filters. The part is the same object when they found nothing."""
        if not names or self._is_clean(part):
            return Filtered(part, False, 0)
        given, part = part, self.stripped(part, names)
        walk = self._walk(self._named(names), None)
        in_files = self._named(tuple(dict.fromkeys((*names, *self._added))))
        inspection = Inspection(in_files, self._scopes_of(names), self._redact)
        if any(name in self._scopes for name in names):
            walk.open = inspection.open
        with budget.Limited():
            filtered = walk.part(part)
        if walk.unreadable:
            raise _unreadable()
        blocked, redactions = walk.blocked or inspection.blocked, walk.redactions + inspection.redactions
        if inspection.refusal is not None and not blocked:
            raise inspection.refusal
        return Filtered(filtered if redactions else part, blocked, redactions + (part is not given))

    def stripped(self, part: Part, names: tuple[str, ...]) -> Part:
        """Strip the metadata of the part's pictures, if one of these declarations asks. Raise Denied if that fails."""
        return part if self._stripping.isdisjoint(names) else picture_metadata.stripped(part)

    def may_open(self, parts: Iterable[Part]) -> bool:
        """Say cheaply whether `facts` or `filter` could read a file in these, and so wait for the sandbox."""
        if not (self._everything or self._stripping):
            return False
        texts: list[Json] = []
        for part in parts:
            if part.kind != "raw":
                texts += part[1:]
            elif not self._is_unread_picture(part):
                if _may_be_file(part.content, part.media_type):
                    return True
                texts += part[2:]
        return _may_hold_file(texts)

    def opens(self, types: Iterable[str]) -> bool:
        """Say whether a part of these types holds a file that this policy could read."""
        return bool(self._everything) and any(each == MAIL or holds_text(each) or is_recording(each) for each in types)

    def could_detect(self, known: Facts) -> bool:
        """Say whether a `match.detects` is about parts such as this."""
        return bool(self._could_detect(known.types, known))

    def check_chunk(
        self, part: Part, earlier: Sequence[str], names: tuple[str, ...], known: Facts | None = None
    ) -> None:
        """Raise Denied for bytes that go on with a file of the `earlier` types, if that must be searched.

        Or for more of a recording's sound, if its speech must be.
        """
        if part.kind == "raw" and part.content and self.opens(earlier):
            if not (scopes := [*self._scopes_of(names), *self._could_detect(earlier, known)]):
                return
            inspection = Inspection((), scopes)
            inspection.check_later_sound(part.content, earlier)
            for each in () if sniff(part.content) else earlier:
                if each == MAIL or holds_text(each):
                    inspection.check(each, "damaged", "it comes in chunks; send it as one part")
            if inspection.refusal is not None:
                raise inspection.refusal

    def scrub(self, value: Json, names: tuple[str, ...]) -> Scrubbed:
        """Apply these declarations' filters to free text: any JSON value, its keys and numbers included."""
        if _passes(self._screen, value):
            return Scrubbed(value, False, ())
        walk = self._walk(self._named(names), set())
        with budget.Limited():
            scrubbed = walk.value(value)
        return Scrubbed(scrubbed if walk.redactions else value, walk.blocked, _bounded(walk.types or set()))

    def is_ordinary_text(self, text: str) -> bool:
        """Say cheaply whether this content would add nothing to a text's facts, and hold nothing for any filter."""
        return not self._formats and _passes(self._screen, text) and not (self._everything and _is_mail_text(text))

    def text_run(self) -> TextRun | None:
        """Return a search across chunks, or None if the policy looks for nothing."""
        return TextRun(self._filters, self._detectors, self._screen, self._redact) if self._everything else None

    def _all_types(self, part: Part, stated: str, sniffed: set[str]) -> tuple[str, ...]:
        """Add the declared types that a general one would hide, and the types of the part's names."""
        types: set[str] = set()
        if part.kind == "data" and stated.startswith("text/"):
            types |= self._formats.of_whole("{}")
        elif part.kind == "raw" and stated == UNSTATED and _TEXT in sniffed:
            types |= self._formats.of_whole(part.content[:256].replace(b"\0", b"").decode(errors="ignore"))
        if self._formats:
            with budget.Limited():
                types.update(*map(self._formats.within, _texts(part, is_textual(stated) or _TEXT in sniffed)))
        if part.filename or part.kind == "url":
            url = part.content if part.kind == "url" else None
            types |= named_types(part.filename, url, {stated, *sniffed, *types}, self._declared)
        types.discard(stated)
        # A sniffed type stands in for a stated one that says nothing, but a name does not vouch for unknown bytes.
        if types and stated == UNSTATED and not sniffed and (part.kind == "raw" or self._declares_unstated):
            types = types | {UNSTATED} if self._declares_unstated else set()
        return _bounded(sniffed | types) if sniffed or types else ()

    def _is_clean(self, part: Part) -> bool:
        kind, content, media_type, filename, metadata = part
        return (
            kind != "raw"
            and not (kind == "text" and self._everything and _is_mail_text(content))
            and _passes(self._screen, content)
            and (not (filename or metadata or media_type) or self._is_clean_around(part))
        )

    def _is_clean_around(self, part: Part) -> bool:
        _, _, media_type, filename, metadata = part
        return (
            (not filename or _passes(self._screen, filename))
            and (not metadata or _passes(self._screen, metadata))
            and (not media_type or ";" not in media_type or _passes(self._screen, media_type.partition(";")[2]))
        )

    def _is_unread_picture(self, part: Part) -> bool:
        """Say whether this is a small picture that no declaration searches or strips, whatever else labels it."""
        if self._stripping or len(part.content) > _SMALL_PICTURE:
            return False
        stated = canonical(part.media_type or "")
        if not stated.startswith("image/") or not self._is_clean_around(part):
            return False
        sniffed, sound = examine(part.content, stated)
        return sound and not any(map(self._is_searched, {stated, *self._all_types(part, stated, {*sniffed})}))

    def _scopes_of(self, names: tuple[str, ...]) -> list[Scope]:
        return [self._scopes[name] for name in names if name in self._scopes]

    def _could_detect(self, types: Sequence[str], known: Facts | None) -> list[Scope]:
        about = (scope for scope in self._detecting if any(falls_under(each, scope.media) for each in types))
        return [scope for scope in about if known is None or scope.holds(known)]

    def _named(self, names: tuple[str, ...]) -> list[Matcher]:
        return [self._filters[name] for name in names if name in self._filters]

    def _walk(self, matchers: Sequence[Matcher], types: set[str] | None) -> "_Walk":
        return _Walk(matchers, self._screen, self._vocabulary, types, self._redact)


class _Walk:
    """One visit to every text in a part or a value. Each method returns its argument, redacted."""

    def __init__(
        self,
        matchers: Sequence[Matcher],
        screen: Screen,
        vocabulary: frozenset[str],
        types: set[str] | None,
        replace: Redact = redact,
    ) -> None:
        self._matchers, self._screen, self._vocabulary, self._redact = matchers, screen, vocabulary, replace
        self.types = types  # None when nobody asks
        self.open: Callable[[File], bytes] | None = None  # takes each file, and returns it redacted
        self.detected: set[str] = set()
        self._steps = self.redactions = 0
        self.blocked = False
        self.plain = False  # the part's bytes are text throughout
        self.unreadable = False  # they are text, but not in the charset that they must be read in

    def part(self, part: Part) -> Part:
        kind, content, media_type, filename, metadata = part
        if kind == "raw":
            content = self._bytes(content, media_type)
        else:
            content = self.text(content, "%5BREDACTED%5D") if kind == "url" else self.value(content)
        if media_type and ";" in media_type:
            essential, parameters = charsets.without_charset(media_type)
            media_type = media_type if self.text(parameters) is parameters else essential
        return Part(kind, content, media_type, filename and self.text(filename), metadata and self._metadata(metadata))

    def text(self, text: str, marker: str = REDACTED, field: str = "") -> str:
        if self.open and _is_mail_text(text):
            data = text.encode(errors="replace")
            text = text if (edited := self.open(File(data, (MAIL,)))) is data else edited.decode(errors="replace")
        if _passes(self._screen, text):
            return text
        if "\0" in text[:512] or "%PDF-" in text[:1024] or not text[:8].isascii():
            # A file's bytes, a character for each.
            types = sniff(text[:4096].encode("latin-1", "replace"))
            if self.types is not None:
                self.types.update(types)
            if self.open and (types := tuple(filter(holds_text, types))):
                data = text.encode("latin-1" if max(text) <= "\xff" else "utf-8", "replace")
                self.open(File(data, types, editable=False))
        return self._search(text, marker, field)

    def value(self, value: Json, key: str = "", depth: int = 0) -> Json:
        self._steps += 1
        budget.check(self._steps)
        if isinstance(value, str):
            return self._scalar(value, value, key)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int | float):
            # The SDKs turn every number into a double, and 4111111111111111.0 is still a card.
            return self._scalar(value, str(int(value) if value % 1 == 0 else value), key)
        if depth > MAX_DEPTH:
            raise TooLarge("part.too-deep", f"a value may nest at most {MAX_DEPTH} deep")
        within = [self.value(each, name, depth + 1) for name, each in fields.members(value, key)]
        return self._object(zip(map(self.text, value), within, strict=True)) if isinstance(value, dict) else within

    def _search(self, text: str, marker: str = REDACTED, field: str = "") -> str:
        hits = search(text, self._matchers, self.types, field=field)
        if self.open and (files := embedded.files(text)):
            hits = self._with_files(text, hits, files, self.open)
        self.detected.update(hit.detector for hit in hits if hit.detector)
        self.blocked = self.blocked or any(hit.blocks for hit in hits)
        text, count = self._redact(text, hits, marker)
        self.redactions += count
        return text

    @staticmethod
    def _with_files(
        text: str, hits: list[Hit], files: list[embedded.Encoded], open_file: Callable[[File], bytes]
    ) -> list[Hit]:
        for start, end, data, types, editable in files:
            # The letters of base64 spell a short word by chance, and an edit there would damage the file.
            hits = [hit for hit in hits if not start < hit.start < hit.end < end - _JOINED]
            if (edited := open_file(File(data, types, editable=editable))) is not data:
                hits = [hit for hit in hits if hit.blocks or not start <= hit.start < hit.end <= end]
                hits.append(Hit(start, end, False, None, embedded.encoded_like(edited, text[start:end])))
        return sorted(hits, key=lambda hit: (hit.start, -hit.end))

    def _scalar(self, value: Json, text: str, key: str) -> Json:
        if (redacted := self.text(text, field=key)) is not text:
            # In FHIR, a number stands in for a number.
            return int(redacted) if value is not text and redacted.isdecimal() else redacted
        # In {"ssn": 123456789} it is the key that says what the digits are.
        if 9 <= len(text) <= 11 and text.isdecimal() and key:
            context = f"{fields.kind_of(key) or key[-32:]}: "
            hits = search(context + text, self._matchers)
            if any(hit.end > len(context) and hit.kind is None for hit in hits):
                replaced = self._search(context + text).removeprefix(context)
                return replaced if STAND_IN.fullmatch(replaced) else REDACTED
        return value

    def _bytes(self, data: bytes, media_type: str | None) -> bytes:
        stated, textual = _stated("raw", media_type)
        types, sound = examined = examine(data, stated)
        if self.types is not None:
            self.types.update(types)
        wrapped = to_read(examined) or ((MAIL,) if not types and is_mail(data, stated) else ())
        # Sound with no header may still hold speech.
        if self.open and data and (read := {*wrapped, *filter(is_recording, (*types, stated))}):
            data = self.open(File(data, tuple(sorted(read)), MAIL if wrapped == (MAIL,) else ""))
        if sound and not (textual and self.types is None):
            return data
        if is_recording(stated) and not types:
            reading = samples.read(data, media_type, stated)
        else:
            reading = charsets.read(data, media_type, stated_text=textual, typed=bool(types))
        self.plain = reading.plain and not types
        if self.open and holds_text(stated) and not (types or reading.plain or reading.text == ""):
            self.open(File(data, (), stated))
        if self.open and self.types is None and wrapped and {*wrapped} <= _READ_WHOLE:
            return data
        self.unreadable = reading.text is None and not types and (textual or (self.plain and stated == UNSTATED))
        if reading.text is not None and not types:
            if (text := self.text(reading.text)) is not reading.text:
                data = reading.encode(text)
        elif reading.text is not None:
            self._search_only(reading.text, bool(wrapped))
        for encoding in reading.others:
            self._search_only(data.decode(encoding, "replace"), bool(wrapped))
        return data

    def _search_only(self, text: str, opened: bool) -> None:
        """An edit would damage bytes that may not be text, so a match in them blocks the part."""
        before, opens = self.redactions, self.open
        self.open = None if opened else opens
        self.text(text)
        self.open = opens
        self.blocked = self.blocked or self.redactions > before

    def _metadata(self, metadata: dict[str, Json]) -> dict[str, Json]:
        if _passes(self._screen, metadata):
            return metadata
        steering = {
            "content_category": self._names,
            "urgency": lambda value: value if str(value).lower() in _URGENCIES else self.value(value),
            "regions": self._regions,
            "security": self._security,
        }
        return self._object(
            (key, steering[key](value)) if key in steering else (self.text(key), self.value(value, key))
            for key, value in metadata.items()
        )

    def _names(self, value: Json) -> Json:
        def name(each: Json) -> Json:
            return each if isinstance(each, str) and fold(each.strip()) in self._vocabulary else self.value(each)

        return [name(each) for each in value] if isinstance(value, list) else name(value)

    def _regions(self, regions: Json) -> Json:
        def entry(key: str, value: Json) -> tuple[str, Json]:
            if key in _COORDINATES and isinstance(value, int | float) and abs(value) < 100_000:
                return key, value
            return (key, self._names(value)) if key == "kind" else (self.text(key), self.value(value, key))

        if not isinstance(regions, list) or not all(isinstance(region, dict) for region in regions):
            return self.value(regions)
        return [self._object(entry(*each) for each in region.items()) for region in regions]

    def _security(self, security: Json) -> Json:
        """A formula cannot be redacted without changing who may read, so one that hides a match blocks the part."""
        claim = Label() if security is None else read_claim(security)
        before = self.redactions
        for attribute in {leaf for formula in (*claim.readers, *claim.nodes) for leaf in formula.leaves()}:
            self._names(attribute)
        self.blocked = self.blocked or self.redactions > before
        return security

    @staticmethod
    def _object(entries: Iterable[tuple[str, Json]]) -> dict[str, Json]:
        """Keys that became the same are numbered, so that no value is lost."""
        found: dict[str, Json] = {}
        for key, value in entries:
            name = key
            while name in found:
                name = f"{name} {len(found) + 1}"
            found[name] = value
        return found


def _texts(part: Part, is_text: bool) -> Iterator[str]:
    """Yield the part's content and metadata, with escapes undone, and the texts that they hold in base64."""
    values: list[Json] = [part.metadata] if part.metadata else []
    if part.kind != "raw":
        values.append(part.content)
    elif is_text:
        values.append(
            charsets.read(part.content, part.media_type).text or part.content.replace(b"\0", b"").decode("latin-1")
        )
    for value in values:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        text = spellings(text)[-1].text.replace('\\"', '"')
        yield text
        yield from (payload.reading.text or "" for payload in embedded.payloads(text))


def _is_mail_text(text: str) -> bool:
    return _MAIL_START.match(text) is not None and is_mail(text[:MAIL_START].encode(errors="replace"))


def _may_be_file(data: bytes, media_type: str | None) -> bool:
    found = examine(data)
    is_file = to_read(found) or any(map(is_recording, found.types)) or is_mail(data[:MAIL_START], media_type or "")
    return bool(is_file) or embedded.may_hold_file(data.replace(b"\0", b""))


def _may_hold_file(value: Json) -> bool:
    try:
        text = orjson.dumps(value)
    except TypeError:
        return True
    return embedded.may_hold_file(text) or (_MAY_BE_FILE.search(text) is not None if b"\\" in text else False)


def _unreadable() -> Denied:
    cause = "the part's text must be searched, but is not in its stated charset, or in UTF-8 if it states none"
    return Denied("part.unreadable", f"{cause}; send UTF-8, or state the charset as in text/plain; charset=latin1")


def _passes(screen: Screen, value: Json) -> bool:
    if isinstance(value, str):
        # A long text is searched in pieces instead.
        return not value or (len(value) < scanning.LONG and value.isascii() and screen.passes(value.encode()))
    # A pattern may be anchored to the start or the end of one string.
    if screen.patterns:
        return False
    try:
        text = orjson.dumps(value)
    except TypeError:
        return False
    # An exponent hides how many digits a number has.
    return text.isascii() and screen.passes(text) and not _EXPONENT.search(text)


def _stated(kind: str, media_type: str | None) -> tuple[str, bool]:
    """Return the canonical type that a part states, and whether that is a type of text."""
    if media_type and len(media_type) > _MAX_MEDIA_TYPE:
        raise Malformed("part.malformed", f"a media type may have at most {_MAX_MEDIA_TYPE} characters")
    return _read_stated(kind, media_type)


@lru_cache(maxsize=512)
def _read_stated(kind: str, media_type: str | None) -> tuple[str, bool]:
    stated = canonical(media_type or "") or _DEFAULT_TYPES[kind]
    if not _MEDIA_TYPE.fullmatch(stated):
        raise Malformed("part.malformed", "a media type must be type/subtype, such as image/png")
    return stated, is_textual(stated)


def _bounded(types: set[str]) -> tuple[str, ...]:
    if len(types) > MAX_TYPES:
        raise TooLarge("part.too-many-types", f"a part may hold files of at most {MAX_TYPES} types")
    return tuple(sorted(types))
