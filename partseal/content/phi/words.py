"""A text as words, with what the lists say of each. Capitals count only where the writer uses them."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from partseal.content import budget
from partseal.content.phi import model
from partseal.content.phi.spans import Span
from partseal.content.phi.vocabulary import (
    ALSO_SURNAMES,
    CLINICAL,
    CLINICAL_FORM,
    EPONYMS,
    EVERYDAY,
    FUNCTION,
    KIN,
    NAMED_PARTS,
    NAMED_THINGS,
    OWNED_THINGS,
    SERVICES,
    TITLES,
    listed,
)

_WORD = re.compile(
    r"(?<![^\W_])([^\W\d_]{1,32}(?:(?:-|'(?![sS]\b))[^\W\d_]{1,32}){0,3})('[sS]\b|(?<=[sS])'(?= ))?(?![^\W_])"
)
_BREAK = re.compile(r"[.!?][\s\"')]|[\n\r\t|:;\"*>\u2022]")
_INFLECTION = re.compile(r"(?:s|es|ed|d|ing|ly)\Z")
_RESULT = re.compile(r" (?:positive|negative|normal|intact|absent|\d\d?(?:-\d)?)(?:[.,;]|\Z| bilat| on the)")
# `Ottawa ankle rules` are an eponym, and `Okafor ankle pain` is not.
_COMPLAINTS = listed("pain depression anxiety stool ankle knee heart fall chart breathing")
_SHORTENED = TITLES | {"st", "mt", "ft", "med", "univ", "gen"}
_CASE_REACH = 12  # words


class Traits(NamedTuple):
    common: bool
    clinical: bool
    known: bool  # as a word of the language or of medicine
    given: bool
    surname: bool
    town: bool
    region: bool


class Word:
    __slots__ = ("capital", "cased", "end", "first", "gap", "low", "named", "start", "stop", "taken", "text", "traits")

    def __init__(self, text: str, start: int, stop: int, gap: str) -> None:
        self.text, self.low, self.gap = text, text.lower(), gap
        self.start, self.end, self.stop = start, start + len(text), stop  # `stop` is after any 's
        self.traits = _traits(self.low)
        self.capital = (text[:1].isupper() and not text.removesuffix("s").isupper()) or text in ("Ms", "As", "Is")
        self.first = False  # of a sentence, a line or a value, where any word has a capital
        self.cased = False  # words near it show that the writer gives names a capital
        self.taken = False  # it is part of something that has been found
        self.named = False  # it ends a person's name

    @property
    def owns(self) -> bool:
        return self.stop > self.end

    @property
    def listed(self) -> bool:
        return self.traits.given or self.traits.surname

    @property
    def follows(self) -> bool:
        """Whether only a space parts it from the word before."""
        return self.gap in (" ", "  ", "_")

    @property
    def proper(self) -> bool:
        """Whether it can only be a name of some kind, by the lists."""
        common, clinical, known, given, surname, town, _ = self.traits
        return len(self.low) > 1 and not (common or clinical) and (given or surname or town or not known)

    @property
    def rare(self) -> bool:
        """The dictionary is large enough to have Cho and Bello as words."""
        is_plain = self.traits.common or self.traits.clinical or self.low.endswith(("s", "ed", "ing", "ly"))
        return self.proper or (len(self.low) > 1 and not is_plain)


class Words:
    """Past either end there is an empty word, so that a rule may look at its neighbours."""

    def __init__(self, text: str, found: Iterable[Span]) -> None:
        self.text, self.lower = text, text.lower()
        self.all: list[Word] = []
        self._nothing = Word("", len(text), len(text), "\n")
        self._nothing.first = self._nothing.taken = True
        spans = iter(found)
        span, last = next(spans, None), Word("", 0, 0, "")
        for match in _WORD.finditer(text):
            budget.check(len(self.all))
            word = Word(match[1], *match.span(), text[last.stop : match.start()])
            shortened = word.gap in (". ", ".") and (len(last.low) == 1 or last.low in _SHORTENED)
            word.first = not self.all or (word.gap != " " and not shortened and bool(_BREAK.search(word.gap)))
            while span and span.end <= word.start:
                span = next(spans, None)
            word.taken = span is not None and span.start < word.end
            self.all.append(last := word)
        for at, word in enumerate(self.all):
            if word.capital and not word.first and not word.taken and word.low not in TITLES:
                self._spread_case(at)

    def __getitem__(self, at: int) -> Word:
        return self.all[at] if 0 <= at < len(self.all) else self._nothing

    def take(self, first: int, last: int) -> tuple[int, int]:
        for word in self.all[first : last + 1]:
            word.taken = True
        return self[first].start, self[last].end

    def before(self, at: int, reach: int = 48) -> str:
        return self.lower[max(0, self[at].start - reach) : self[at].start]

    def is_eponym(self, first: int, last: int) -> bool:
        """Whether these words name a disease, a score or the like: `Wells score`, `Glasgow Coma Scale`."""
        parts = [part for word in self.all[first : last + 1] for part in word.low.split("-")]
        known, word = [part in EPONYMS or part == "de" for part in parts], self[last]
        if self[first - 1].low == "of" and self[first - 2].low in NAMED_PARTS:
            return True
        if (thing := self._thing_after(last)) is None:
            # Wilson and Murphy are more often people, but `Wilson's` and `Foley` stand for themselves.
            is_person = (word.owns and self[last + 1].follows and self[last + 1].low in KIN) or (
                word.low in ALSO_SURNAMES and not word.owns and not _RESULT.match(self.lower, word.end)
            )
            if word.traits.town and not word.owns and self[first - 1].low in ("in", "at", "from", "near"):
                return False
            return all(known) and not is_person and not (last > first and self[first].traits.given and word.listed)
        if not self[first].traits.given or not (last > first or word.owns):
            return True
        return all(known) if thing in OWNED_THINGS else any(known) or not word.owns

    def _thing_after(self, last: int) -> str | None:
        for word in self.all[last + 1 : last + 4]:
            if not word.follows or word.low in FUNCTION:
                break
            if word.low in NAMED_THINGS and word.low not in _COMPLAINTS:
                return word.low
            if not (word.capital or word.low in EPONYMS or word.low in _COMPLAINTS):
                break
        return None

    def _spread_case(self, at: int) -> None:
        for near in range(at, max(-1, at - _CASE_REACH), -1):
            self.all[near].cased = True
            if self.all[near].first:
                break
        for word in self.all[at + 1 : at + _CASE_REACH]:
            if word.first:
                break
            word.cased = True


@lru_cache(maxsize=1 << 15)
def _traits(low: str) -> Traits:
    lexicon = model.load().lexicon
    given, surname, town = low in lexicon.given, low in lexicon.surnames, low in lexicon.towns
    stems = {
        low,
        stem := _INFLECTION.sub("", low),
        stem + "e",
        re.sub("ie[sd]$", "y", low),
        re.sub(r"(.)\1$", r"\1", stem),
    }
    common = low in lexicon.common or low in FUNCTION or low in SERVICES or low in EVERYDAY
    clinical = (
        low in CLINICAL
        or (low[-1:] == "s" and (low[:-1] in CLINICAL or low[:-1] in EPONYMS) and not (given or surname or town))
        or (not (given or surname or town) and (low in lexicon.drugs or bool(CLINICAL_FORM.fullmatch(low))))
    )
    known = common or clinical or any(each in lexicon.dictionary or each in lexicon.common for each in stems)
    if "-" in low and not (known or town):
        parts = [_traits(each) for each in low.split("-")]
        is_name = all(each.given or each.surname or not each.known for each in parts)
        common, known = all(each.common for each in parts), all(each.known for each in parts)
        begins_as_name = parts[0].surname and not (parts[0].common or parts[0].clinical)
        clinical = not (is_name or begins_as_name) and any(each.clinical for each in parts)
        given, surname = (
            given or (is_name and parts[0].given),
            surname or (is_name and any(each.surname for each in parts)),
        )
    return Traits(common, clinical, known, given, surname, town, low in lexicon.regions)
