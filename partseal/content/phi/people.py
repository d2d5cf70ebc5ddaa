"""People's names, where a title, a label, a relation or the name's own form shows that it is one."""

import re
from collections.abc import Iterator

from partseal.content import budget
from partseal.content.phi.spans import Span
from partseal.content.phi.vocabulary import (
    CREDENTIALS,
    EPONYMS,
    FACILITIES,
    FUNCTION,
    NAMED_THINGS,
    PARTICLES,
    PLAIN_TITLES,
    RELATIONS,
    SERVICES,
    TITLES,
)
from partseal.content.phi.words import Word, Words

_LONGEST = 5  # words
_NAME_FOLLOWS = re.compile(
    r"(?:(?:^|[\n\r\t|,;.(*]|  )\W{0,4}|\b(?:patient|pt|first|last|middle|given|family|full|maiden|preferred|legal|member"
    r"|client|child|mother|father|contact|his|her|my|whose)(?:'s)?[ _])(?:sur|fore|nick)?name(?:\*{0,2} ?[:=][\s*]{0,8}| is )\Z"
)
_PERSON_FOLLOWS = re.compile(
    r"(?:\b(?:by|cc|re|to|from|attn|signed|signature|author|provider|contact|kin|nok|guarantor|insured|subscriber|witness|name"
    rf"|{'|'.join(sorted(RELATIONS))})\*{{0,2}} ?:[\s*]{{0,8}}|\b(?:sincerely|regards|faithfully|truly|wishes),?\s{{1,8}}"
    r"|\b(?:signed|dictated|transcribed|reviewed|seen|referred|accompanied|examined|written|authored) by "
    r"|\b(?:spoke|spoken|talked|discussed|met|lives) (?:with |to |w/ ?)|\bd/w |\b(?:goes by|known as|name is|seeing|referring) )\Z"
)
_LEADS = RELATIONS | {
    "by",
    "cc",
    "re",
    "to",
    "from",
    "attn",
    "signed",
    "signature",
    "author",
    "provider",
    "contact",
    "kin",
}
_LEADS |= {
    "nok",
    "guarantor",
    "insured",
    "subscriber",
    "witness",
    "name",
    "surname",
    "forename",
    "nickname",
    "is",
    "as",
}
_LEADS |= {"faithfully", "truly", "wishes", "with", "w", "seeing", "referring"}
_LETTERED = {
    "vitamin",
    "vit",
    "hepatitis",
    "hep",
    "type",
    "group",
    "class",
    "stage",
    "grade",
    "factor",
    "protein",
    "part",
}
_AGE_FOLLOWS = re.compile(
    r"(?:,| is| was)? ?\(?(?:an? )?(?:\d{1,3}[ -]?(?:y/?o|y\.o|years?[ -]old|yr|[mf]\b)|dob\b|mrn\b)"
)
_NEVER = FUNCTION | TITLES | FACILITIES | (RELATIONS - {"ho"})


def find_titled(words: Words) -> Iterator[Span]:
    for at, word in enumerate(words.all):
        name = words[at + 1]
        if word.low not in TITLES or word.taken or word.owns or name.gap not in (" ", ". ", ".", "  ", "\n", ".\n"):
            continue
        budget.check()
        # MS and MR are diagnoses too, `Dr` is a street, and a sentence may end with `father`.
        is_plain = (word.low in PLAIN_TITLES or word.text in ("Ms", "Miss")) and not (
            word.text == "MR" and name.capital
        )
        if "." in name.gap and len(word.low) > 4:
            continue
        if is_plain and word.text != "MR":
            fits = _is_initial(name) or _fits(name) or (name.capital and name.low not in FUNCTION)
            fits = fits and not (name.low in ("will", "may") and not name.capital and not words[at + 2].proper)
        else:
            fits = _starts_name(words, at + 1) or (word.capital and name.capital and name.listed and _fits(name))
        if fits and not name.taken:
            last = _last(words, at + 1)
            start, end = words.take(at if is_plain or len(word.low) < 5 else at + 1, last)
            yield Span(start, _with_stop(words, last, end), "name")


def find_people(words: Words) -> Iterator[Span]:
    for at, word in enumerate(words.all):
        if word.taken or (word.low in _NEVER and len(word.low) > 1):
            continue
        budget.check(at)
        is_labelled = words[at - 1].low in _LEADS and bool(_NAME_FOLLOWS.search(words.before(at)))
        if (is_labelled and not word.traits.clinical) or (is_labelled and word.listed):
            last: int | None = (
                _last(words, at, surname_first=True) if word.listed or word.proper or word.capital else None
            )
        elif word.listed or word.proper or word.capital or len(word.low) == 1:
            last = _introduced(words, at)
            last = _by_form(words, at) if last is None else last
        else:
            continue
        if last is not None:
            start, end = words.take(at, last)
            yield Span(start, _with_stop(words, last, end), "name")


def whole_name(words: Words, at: int) -> Span:
    """Return the name that this word is a part of."""
    first = at
    while at - first < 2 and _joins(words, first) and not words[first - 1].taken and not words[first - 1].owns:
        before = words[first - 1]
        if not (before.proper and _same_case(before, words[at])):
            break
        first -= 1
    last = _last(words, at)
    start, end = words.take(first, last)
    return Span(start, _with_stop(words, last, end), "name")


def _introduced(words: Words, at: int) -> int | None:
    """`daughter Keisha`, `Attending: R. Patel`, `Okafor, RN` and `Okafor is a 45 yo`."""
    word, lead = words[at], words[at - 1]
    if not (_fits(word) or _is_initial(word)):
        return None
    is_labelled = lead.low in _LEADS and bool(_PERSON_FOLLOWS.search(words.before(at)))
    is_related = lead.low in RELATIONS and not lead.owns and word.gap in (" ", ", ", " (", " - ", ' "')
    last = _last(words, at, surname_first=is_labelled)
    named = words.all[at : last + 1]
    if is_labelled or is_related:
        is_given = word.traits.given and not word.traits.clinical and word.capital and word.low not in SERVICES
        is_listed = (
            last > at and all(each.listed or each.proper for each in named) and any(each.proper for each in named)
        )
        if is_given or is_listed or _starts_name(words, at):
            is_thing = words[last + 1].low in NAMED_THINGS or (last == at and not word.traits.given)
            return None if is_thing and words.is_eponym(at, last) else last
    after = words[last + 1]
    has_letters = after.low in CREDENTIALS and after.gap in (" ", ", ", ",") and after.text != "do"
    has_letters = has_letters or bool(re.match(r",? [md]\.[do]\.", words.lower[words[last].end : words[last].end + 7]))
    if has_letters or _AGE_FOLLOWS.match(words.lower, _with_stop(words, last, words[last].end)):
        is_sure = any(each.proper and (each.listed or each.capital or last > at) for each in named)
        is_sure = is_sure or (
            last > at and all(each.listed or _is_initial(each) for each in named) and not word.text.islower()
        )
        begins = word.listed or word.proper or _is_initial(word)
        if is_sure and begins and not (last == at and (word.traits.town or word.low in EPONYMS) and not word.listed):
            return last
    return None


def _by_form(words: Words, at: int) -> int | None:
    """`Mary Johnson`, `Mary J.`, `M. Johnson`, `JOHNSON, MARY` and `Mary`."""
    word, after = words[at], words[at + 1]
    if (word.traits.clinical and not (word.capital and word.traits.given)) or (
        word.cased and word.text.islower() and not word.proper
    ):
        return None
    if len(word.low) == 1:
        is_name = _is_initial(word) and after.gap in (". ", ".") and after.proper and (after.capital or after.listed)
        is_name = is_name and words[at - 1].low not in _LETTERED and not word.gap.endswith(("/", ".", "&", "-", "+"))
        is_name = (is_name and not word.gap.rstrip()[-1:].isdigit()) or (is_name and word.first)
        last = _last(words, at)
        return last if is_name and last > at and not words.is_eponym(at + 1, last) else None
    last = _last(words, at, surname_first=True)
    rest = words.all[at + 1 : last + 1]
    is_plain = word.traits.common or word.traits.clinical
    if not rest:
        is_name = word.capital and word.traits.given and not (is_plain or word.traits.region or word.traits.town)
        is_name = is_name and not (word.first and word.traits.known)
    elif "," in after.gap:
        is_name = word.proper and (word.listed or not word.capital) and after.proper and not word.traits.town
        is_name = is_name or (word.text.isupper() and word.traits.surname and after.proper)
    elif len(after.low) == 1 and len(rest) == 1:
        is_name = (
            word.low not in _LETTERED and (word.capital or word.traits.given) and (word.traits.given or word.proper)
        )
        is_name = is_name and (not is_plain or (word.capital and words.text.startswith(".", after.end)))
    elif word.capital:
        is_name = word.traits.given and any(each.listed or each.proper or not is_plain for each in rest)
        is_name = is_name and not (
            is_plain and word.first and not any(each.proper or each.traits.surname for each in rest)
        )
        is_name = is_name or (word.proper and any(each.traits.surname and each.proper for each in rest))
    else:
        is_name = word.traits.given and any(each.proper and (each.listed or not is_plain) for each in rest)
        is_name = (is_name and word.low not in ("will", "may")) or (
            word.traits.given and not is_plain and rest[-1].traits.surname
        )
    return last if is_name and not words.is_eponym(at, last) else None


def _starts_name(words: Words, at: int) -> bool:
    word = words[at]
    if _is_initial(word):
        return (
            words[at + 1].gap in (". ", ".", " ")
            and words[at + 1].proper
            and (word.text.isupper() or words[at + 1].listed)
        )
    return word.proper and word.low not in _NEVER and (word.listed or word.capital) and not word.traits.region


def _fits(word: Word) -> bool:
    """Whether it can be part of a name that something else has shown to be there."""
    if word.taken or word.low in _NEVER or len(word.low) < 2:
        return False
    if word.capital:
        return word.listed or not word.traits.clinical
    return word.proper or (word.listed and not word.traits.clinical and not (word.cased and word.text.islower()))


def _is_initial(word: Word) -> bool:
    return len(word.text) == 1 and not word.taken and (word.text.isupper() or not word.cased)


def _same_case(one: Word, other: Word) -> bool:
    return one.capital == other.capital and one.text.isupper() == other.text.isupper()


def _joins(words: Words, at: int) -> bool:
    return words[at].follows or (len(words[at - 1].low) == 1 and words[at].gap in (". ", "."))


def _last(words: Words, first: int, *, surname_first: bool = False) -> int:
    """Return the last word of the name that begins at `first`."""
    last = first
    for at in range(first + 1, first + _LONGEST):
        word, before, after = words[at], words[at - 1], words[at + 1]
        is_turned = (
            surname_first and word.gap in (", ", ",", "^") and (at == first + 1 or words[first].low in PARTICLES)
        )
        is_turned = (
            is_turned and (word.traits.given or (word.proper and not word.traits.town)) and not word.traits.region
        )
        is_wrapped = (
            word.gap in ("\n", "\r\n") and before.traits.given and at == first + 1 and word.proper and word.listed
        )
        if before.owns or word.taken or not (_joins(words, at) or is_turned or is_wrapped):
            break
        if len(word.low) == 1:
            stop = words.text[word.end : word.end + 1]
            is_word = (
                word.low in "aiwxsc"
                and stop == " "
                and not (word.text.isupper() and before.capital and word.low != "i")
            )
            if (
                not _is_initial(word)
                or is_word
                or stop in ("/", "&", "-", "'")
                or (word.text.islower() and before.capital)
            ):
                break
        elif word.low in PARTICLES and after.follows and _fits(after) and (after.capital or after.proper):
            continue
        elif not _fits(word) or (word.low in CREDENTIALS and not (word.capital and word.listed)):
            break
        elif words.text.startswith(":", word.end) and not word.proper:
            break
        elif not word.capital:
            is_surname = word.traits.surname and (before.traits.given or len(before.low) == 1)
            if (before.capital and word.text.islower()) or not (word.proper or is_surname or is_turned):
                break
        elif len(before.low) == 1 and at > first + 1 and not (word.proper or word.traits.surname):
            break  # the full stop after an initial ended the sentence
        elif word.low in NAMED_THINGS and not word.listed:
            break
        last = at
    return last


def _with_stop(words: Words, last: int, end: int) -> int:
    return end + (len(words[last].low) == 1 and words.text.startswith(".", end))
