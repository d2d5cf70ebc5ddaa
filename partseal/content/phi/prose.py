"""The order in which the rules and the model read a text. Each sees only the words that those before it left."""

import re
from collections.abc import Iterator

from partseal.content import budget
from partseal.content.phi import facilities, people, towns
from partseal.content.phi.addresses import find_addresses
from partseal.content.phi.dates import find_dates
from partseal.content.phi.edges import find_edges
from partseal.content.phi.memory import remembered
from partseal.content.phi.numbers import find_numbers
from partseal.content.phi.spans import Kind, Span, merged
from partseal.content.phi.tagging import find_unplaced
from partseal.content.phi.vocabulary import FUNCTION, NAMED_THINGS, PARTICLES, TITLES
from partseal.content.phi.words import Words


@remembered
def find_in_prose(text: str) -> list[Span]:
    lower = text.lower()
    addresses = [*find_addresses(text, lower)]
    spans = merged([*addresses, *find_dates(text, lower), *find_numbers(lower)])
    words, ends = Words(text, spans), {span.end for span in addresses}
    spans += people.find_titled(words)
    spans += people.find_initials(words)
    spans += facilities.find_facilities(words)
    spans += facilities.find_attended(words)
    spans += towns.find_towns(words, ends, surely=True)
    spans += people.find_people(words)
    spans += towns.find_towns(words, ends, surely=False)
    spans += [*_repeated(words, spans)]
    if unplaced := [*find_unplaced(words)]:
        spans += (*unplaced, *_repeated(words, unplaced))
    budget.check_matches(len(spans))
    return _joined(text, merged(find_edges(words, merged(spans))))


def _repeated(words: Words, spans: list[Span]) -> Iterator[Span]:
    """Once `Mr. Okafor` has been found, so is `Okafor`."""
    kinds: dict[str, Kind] = {
        part: span.kind
        for span in spans
        if span.kind in ("name", "place")
        for part in re.findall(r"[\w'-]{3,}", words.lower[span.start : span.end])
        if part not in TITLES and part not in PARTICLES and part not in FUNCTION
    }
    for at, word in enumerate(words.all) if kinds else ():
        if (
            word.taken
            or word.low not in kinds
            or (not word.owns and words[at + 1].low in NAMED_THINGS and words.is_eponym(at, at))
        ):
            continue
        if kinds[word.low] == "name" and (word.proper or word.capital):
            yield people.whole_name(words, at)
        elif word.proper and not word.traits.region:
            yield Span(*words.take(at, at), "place")


def _joined(text: str, spans: list[Span]) -> list[Span]:
    """The parts of one address are one place."""
    joined: list[Span] = []
    for span in spans:
        last = joined[-1] if joined else span
        if span.kind == "place" and last is not span:
            between = text[last.end : span.start].lower()
            if (last.kind == "place" and between in (" ", ", ", "., ", " in ", " on ", " of ")) or (
                last.kind == "name" and between == "'s "
            ):
                span = span._replace(start=joined.pop().start)
        joined.append(span)
    return joined
