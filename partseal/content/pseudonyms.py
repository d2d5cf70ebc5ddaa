"""Stand-ins such as `SSN_kqzvbxmtrh` for what a filter finds, and the way back to the values.

A value that has a stand-in is found again wherever it turns up. Otherwise a model could quote the stand-in where no
detector would know the value, and read it in the next turn's history.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import NamedTuple, get_args
from urllib.parse import quote, unquote

import ahocorasick

from partseal.content import budget, phi
from partseal.content.matching import (
    REDACTED,
    TAG_LENGTH,
    TAG_LETTERS,
    FilterRule,
    Hit,
    Matcher,
    Screen,
    redact,
    search,
)
from partseal.content.rules import ContentRules
from partseal.content.views import View, fold, foldings
from partseal.content.words import WordList

KNOWN = "known values"  # the name of the filter that finds them, which no declaration can have
MAX_VALUES = 2000
MAX_LENGTH = 256

_SHORT = 8  # a shorter value is found again only as a whole word
_UNINDEXED = 32
_KINDS = {"us-ssn": "SSN", "credit-card": "CARD", "api-key": "KEY"}
_WITH_DIGITS, _WITHOUT_DIGITS = "ID", "TERM"
_BEGINS_JSON = re.compile(r'\s*(```(json)?\s*)?(\[\s*)*(\{\s*|\[\s*)"')
_JOINED = re.compile(r"(?<!\\)[A-Za-z0-9](?=[A-Za-z0-9])")
_PLAIN = re.compile(r"[\w .,:@/'()+-]+", re.ASCII)
_QUOTED = f'"{REDACTED}"'


class Original(NamedTuple):
    kind: str
    value: str
    taints: tuple[str, ...] = ()  # what follows from the parts that it stood in

    def __repr__(self) -> str:
        return f"<original {self.kind}>"


def kinds_of(filters: Iterable[FilterRule]) -> frozenset[str]:
    """Return what the stand-ins of these filters can begin with: nothing, if none of them pseudonymises."""
    rules = [rule for rule in filters if rule.action == "pseudonymise"]
    names = {name for rule in rules for name in rule.detectors}
    named = map(_kind, {*names - {phi.NAME}, *(get_args(phi.Kind) if phi.NAME in names else ())})
    return frozenset({*named, _WITH_DIGITS, _WITHOUT_DIGITS} if rules else ())


def numbered(filters: Iterable[FilterRule]) -> "Pseudonyms":
    """Return stand-ins that are counted, as in `SSN_1`. They are for trying a policy, where there is no key."""
    pseudonyms: Pseudonyms = Pseudonyms(kinds_of(filters), lambda _: str(len(pseudonyms.originals) + 1))
    return pseudonyms


class Pseudonyms:
    """One writer's values in one context, by their stand-ins' tags. `tag_of` gives a new value its tag."""

    def __init__(self, kinds: frozenset[str], tag_of: Callable[[str], str]) -> None:
        self.originals: dict[str, Original] = {}
        self.used: set[str] = set()  # the tags that this call has given out or restored
        self._kinds, self._tag_of = kinds, tag_of
        self._tags: dict[str, str] = {}
        self._latest: set[str] = set()  # given out since the last `came_from`
        self._known = _Known(kinds)
        self._matcher = Matcher(FilterRule())
        self._matcher.words, self._matcher.action = self._known, KNOWN
        self._rules: tuple[ContentRules, ContentRules] | None = None

    def __repr__(self) -> str:
        return "<pseudonyms>"

    def rules(self, of_policy: ContentRules) -> ContentRules:
        """Return rules that give stand-ins where the policy's own would redact, and that have the filter KNOWN."""
        if self._rules is None or self._rules[0] is not of_policy:
            rules = of_policy.extended(KNOWN, self._matcher, lambda screen: _Screen(screen, self._known), self._replace)
            self._rules = of_policy, rules
        return self._rules[1]

    def add(self, tag: str, original: Original) -> None:
        if (had := self.originals.get(tag)) is None:
            self._known.add(original)
            # Contexts that were joined may each have a tag for one value, and every worker must take the same.
            self._tags[original.value] = min(tag, self._tags.get(original.value, tag))
        self.originals[tag] = had._replace(taints=tuple(sorted({*had.taints, *original.taints}))) if had else original

    def came_from(self, taints: Callable[[], tuple[str, ...]]) -> None:
        """Note what follows from the part in which the latest values were found."""
        while self._latest:
            tag = self._latest.pop()
            self.add(tag, self.originals[tag]._replace(taints=taints()))

    def restorer(self, *, url: bool = False) -> "Restorer":
        return Restorer(self.originals, self._known.stand_in, url=url)

    def _replace(self, text: str, hits: Iterable[Hit], marker: str) -> tuple[str, int]:
        hits, before = [*hits], len(self.originals)
        named = [*self._named(text, hits, marker)]
        if len(self.originals) > before:
            # A detector may know a value in one sentence and miss it in the next.
            hits = sorted([*hits, *search(text, [self._matcher])], key=lambda hit: (hit.start, -hit.end))
            named = [*self._named(text, hits, marker)]
        return redact(text, named, marker)

    def _named(self, text: str, hits: Iterable[Hit], marker: str) -> Iterator[Hit]:
        """Yield one hit with a stand-in for each group that overlaps. A group that can have none is left to redact."""
        of_values = (
            hit for hit in hits if hit.action != KNOWN or not self._known.stand_in.fullmatch(text, hit.start, hit.end)
        )
        for group, end in _overlapping(of_values):
            budget.check(end)
            first, value = group[0], self._value(text, group[0].start, end, marker)
            actions = {hit.action for hit in group}
            if actions == {KNOWN} and len(value) < _SHORT and value.islower() and value not in self._tags:
                continue  # "may" is not the "May" that has a stand-in
            if actions <= {KNOWN, "pseudonymise"} and (stand_in := self._stand_in(value, group)):
                yield first._replace(end=end, replacement=f'"{stand_in}"' if first.replacement == _QUOTED else stand_in)
            else:
                yield from group

    def _value(self, text: str, start: int, end: int, marker: str) -> str:
        """Return what is written there, without the escapes of a URL or of JSON."""
        written = text[start:end]
        if marker != REDACTED:
            return unquote(written)
        if "\\" in written:
            with suppress(ValueError):
                if (value := json.loads(f'"{written}"')) in self._tags or _BEGINS_JSON.match(text):
                    return str(value)
        return written

    def _stand_in(self, value: str, hits: Iterable[Hit]) -> str | None:
        tag = self._tags.get(value)
        if tag not in self.used and len(self.used) >= MAX_VALUES:
            return None
        if tag is None:
            # Bytes that were not in their charset could not be put back.
            if len(value) > MAX_LENGTH or value.encode(errors="replace").decode() != value:
                return None
            if (tag := self._tag_of(value)) in self.originals:
                return None
            named = (_kind(name) for hit in hits if (name := hit.kind or hit.detector))
            kind = next(named, self._known.kinds.get(fold(value)))
            usual = _WITH_DIGITS if any(map(str.isdigit, value)) else _WITHOUT_DIGITS
            self.add(tag, Original(kind if kind in self._kinds else usual, value))
        self.used.add(tag)
        self._latest.add(tag)
        return f"{self.originals[tag].kind}_{tag}"


class Restorer:
    """Puts values back in one text, which may come in pieces. `tags` gains one for each."""

    def __init__(self, originals: Mapping[str, Original], stand_in: re.Pattern[str], *, url: bool) -> None:
        self._originals, self._stand_in, self._url = originals, stand_in, url
        self._head = self._last = ""
        self._after_short = False

    def restore(self, text: str, tags: list[str]) -> str:
        self._head += text[: 64 - len(self._head)]
        pieces, done = list[str](), 0
        for found in self._stand_in.finditer(text):
            if (original := self._originals.get(tag := found["tag"].lower())) is not None:
                value = original.value
                if self._url:
                    value = quote(value, safe="")
                elif _BEGINS_JSON.match(self._head):
                    value = json.dumps(value, ensure_ascii=False)[1:-1]
                pieces += (self._put(text[done : found.start()]), self._put(value, short=_is_short(original.value)))
                done = found.end()
                tags.append(tag)
        return "".join((*pieces, self._put(text[done:])))

    def _put(self, piece: str, *, short: bool = False) -> str:
        """A space keeps a short value apart from the letters beside it, or it would not be found again."""
        if piece:
            if (short or self._after_short) and _is_joined(self._last + piece[0], len(self._last)):
                piece = f" {piece}"
            self._last, self._after_short = (self._last + piece)[-2:], short
        return piece


class _Known(WordList):
    """Finds the values that have stand-ins. It finds stand-ins too, so that a stream never gives one out in pieces."""

    def __init__(self, kinds: frozenset[str]) -> None:
        self.kinds: dict[str, str] = {}  # by each folded spelling of a value
        self.stand_in, self._unfinished = _patterns(kinds)
        self._beginnings = kinds
        self._short: set[str] = set()
        self._index = ahocorasick.Automaton()
        self._unindexed: list[str] = []
        self._ordered: list[str] = []

    def add(self, original: Original) -> None:
        value = original.value
        spellings = {value.lower()}
        if not _PLAIN.fullmatch(value):
            written = (value, json.dumps(value, ensure_ascii=False)[1:-1], quote(value, safe=""))
            spellings = {view.text for each in written for view in foldings(View(each))} - {""}
        for folded in spellings:
            if folded not in self.kinds:
                self.kinds[folded] = original.kind
                self._unindexed.append(folded)
            if _is_short(value):
                self._short.add(folded)
        if original.kind not in self._beginnings:
            # An earlier policy had this kind.
            self._beginnings |= {original.kind}
            self.stand_in, self._unfinished = _patterns(self._beginnings)

    def occurs_in(self, text: str) -> bool:
        return bool(next(self._occurrences(text), None) or self.stand_in.search(text))

    def find(self, text: str) -> list[tuple[int, int]]:
        stand_ins = [each.span() for each in self.stand_in.finditer(text)]

        def is_a_value(start: int, end: int) -> bool:
            if (before := bisect_left(stand_ins, (start + 1,))) and end <= stand_ins[before - 1][1]:
                return False
            return text[start:end] not in self._short or not (_is_joined(text, start) or _is_joined(text, end))

        values = (span for span in self._occurrences(text) if is_a_value(*span))
        return [*stand_ins, *islice(values, budget.MAX_MATCHES + 1)]

    def beginning(self, text: str) -> int:
        if len(self._ordered) != len(self.kinds):
            self._ordered = sorted(self.kinds)
        unfinished = self._unfinished.search(text, max(0, len(text) - 32))
        end = unfinished.start() if unfinished else len(text)
        for start in range(max(0, len(text) - MAX_LENGTH), end) if self._ordered else ():
            at = bisect_left(self._ordered, tail := text[start:])
            if self._ordered[at : at + 1] and self._ordered[at].startswith(tail):
                return start
        return end

    def _occurrences(self, text: str) -> Iterator[tuple[int, int]]:
        if len(self._unindexed) > _UNINDEXED:
            for spelling in self._unindexed:
                self._index.add_word(spelling, len(spelling))
            self._index.make_automaton()
            self._unindexed = []
        for last, length in self._index.iter(text) if len(self._index) else ():
            yield last + 1 - length, last + 1
        for spelling in self._unindexed:
            at = -1
            while (at := text.find(spelling, at + 1)) >= 0:
                yield at, at + len(spelling)


class _Screen(Screen):
    def __init__(self, of_policy: Screen, known: _Known) -> None:
        self.patterns, self.reads_prose = of_policy.patterns, of_policy.reads_prose
        self._of_policy, self._known = of_policy, known

    def passes(self, text: bytes) -> bool:
        return self._of_policy.passes(text) and not self._known.occurs_in(text.decode().lower())


@cache
def _patterns(kinds: frozenset[str]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Return what finds a stand-in as a model may copy it, and what finds its start at the end of a folded text."""
    whole = "|".join(sorted(kinds, key=lambda kind: (-len(kind), kind)))
    begun = "|".join(sorted({kind[:length] for kind in kinds for length in range(1, len(kind) + 1)}))
    letter, flags = f"[{TAG_LETTERS}]", re.IGNORECASE | re.ASCII
    return (
        re.compile(rf"(?:{whole})(?:\\?_|[ -])(?P<tag>{letter}{{{TAG_LENGTH}}})", flags),
        re.compile(rf"(?:{begun}|(?:{whole})(?:\\|(?:\\?_|[ -]){letter}*))\Z", flags),
    )


def _overlapping(hits: Iterable[Hit]) -> Iterator[tuple[list[Hit], int]]:
    group: list[Hit] = []
    end = 0
    for hit in hits:
        if group and hit.start >= end:
            yield group, end
            group = []
        group.append(hit)
        end = max(end, hit.end)
    if group:
        yield group, end


def _kind(detector: str) -> str:
    letters = re.sub("[^A-Z]", "", detector.upper())[:16]
    return _KINDS.get(detector) or (letters if len(letters) > 1 else _WITH_DIGITS)


def _is_short(value: str) -> bool:
    return len(value) < _SHORT


def _is_joined(text: str, at: int) -> bool:
    """Say whether this place lies inside a word. The `n` of JSON's `\\n` is no part of one."""
    return at > 0 and _JOINED.match(text, at - 1) is not None
