"""People's names, where a title, a label, a relation or the name's own form shows that it is one."""

import re
from collections.abc import Iterator

from partseal.content import budget
from partseal.content.phi.spans import Span
from partseal.content.phi.vocabulary import (
    CLINICAL,
    CREDENTIALS,
    FACILITIES,
    FUNCTION,
    KIN,
    LETTERED,
    NAMED_THINGS,
    PARTICLES,
    PLAIN_TITLES,
    ROLES,
    SERVICES,
    TITLES,
    either,
    listed,
)
from partseal.content.phi.words import Word, Words

_LONGEST = 5  # words
_RELATIONS = KIN | ROLES
_NEVER = FUNCTION | TITLES | FACILITIES | (_RELATIONS - {"ho"})
_OWNERS = "patient pt first last middle given family full maiden preferred legal member client contact his her my whose"
_NAME_FOLLOWS = re.compile(
    rf"(?:(?:^|[\n\r\t|,;.(*]|  )\W{{0,4}}|\b(?:{either(KIN | listed(_OWNERS))})(?:'s)?[ _])"
    r"(?:sur|fore|nick)?name(?:\*{0,2} ?[:=][\s*]{0,8}| is )\Z"
)
_LABELS = _RELATIONS | listed("by cc re to from attn signed signature author contact kin nok insured witness name")
_PERSON_FOLLOWS = re.compile(
    rf"\b(?:(?:{either(_LABELS)})\*{{0,2}} ?:[\s*]{{0,8}}|(?:sincerely|regards|faithfully|truly|wishes),?\s{{1,8}}"
    r"|(?!caused|followed|mediated|induced|produced|replaced|complicated|covered|used|supported)"
    r"(?:\w+ed|seen|written|read) by "
    r"|(?:spoke|spoken|talked|discussed|met|lives) (?:with |to |w/ ?)|(?:d/w|goes by|name is|seeing|referring) )\Z"
)
# The last words of those two patterns, which spare most words a search.
_LEADS = _LABELS | listed("surname forename nickname is faithfully truly wishes with w seeing referring")
_DESCRIBED = re.compile(
    r"(?:,| is| was)? ?\(?(?:an? )?(?:\d{1,3}[ -]?(?:y/?o|y\.o|years?[ -]old|yr|[mf]\b)|dob\b|mrn\b)|,? [md]\.[do]\."
    rf"|(?: ?\(|, (?=his|her|my|the))(?:(?:his|her|my|the|pt'?s|patient's) )*(?:{either(KIN)})[),]"
)
_INITIALS = re.compile(r"(?<![\w.])(?:(?:[A-Z]\.){2,3}|[A-Z]{2,3}(?![\w/-]))")
_NO_INITIALS = CLINICAL | CREDENTIALS | FUNCTION | _RELATIONS | listed("pm uk usa eu ie eg nb ps od os ou ai bc ad")
_SIGNS = re.compile(
    r"(?:\b(?:(?:signed|dictated|transcribed|typed|grossed|entered|witnessed|drawn|collected) by|initials?)[ :]{1,3}"
    r"|\b(?:thanks|thx|regards|cheers)[,!.]\s{1,3}-?|[.!?]\s{1,3}--? ?)\Z"
)
_CALLED = re.compile(
    r"\b(?:goes by|known as|a\.?k\.?a\.?|nicknamed?|(?:to be|likes being) called|(?:the|preferred) name"
    r"|(?:hi|hello|hey),? (?:it'?s|this is|i'?m|i am))[ :]{1,2}\"?\Z"
)
_SPEAKS = listed("says said states stated reports denies called calls asks asked wants feels lives enjoys agrees")


def find_titled(words: Words) -> Iterator[Span]:
    for at, title in enumerate(words.all):
        if title.low in TITLES and not (title.taken or title.owns) and _is_title(words, at):
            budget.check()
            yield _taken(words, at if title.low in PLAIN_TITLES or len(title.low) < 5 else at + 1, _last(words, at + 1))


def find_initials(words: Words) -> Iterator[Span]:
    """`Pt R.J.`, `grossed by KLM` and a message that ends with `thanks, JD`."""
    starts = {word.start: at for at, word in enumerate(words.all) if len(word.text) < 4 and word.text.isupper()}
    for match in _INITIALS.finditer(words.text) if starts else ():
        budget.check()
        letters, at = match[0].replace(".", "").lower(), starts.get(match.start())
        if at is None or words[at].taken or letters in _NO_INITIALS:
            continue
        is_dotted = "." in match[0]
        if is_dotted and words[at + len(letters)].gap == ". " and words[at + len(letters)].proper:
            continue  # They begin a longer name.
        if is_dotted or (_SIGNS.search(words.before(at)) and not (len(letters) > 2 and words[at].traits.common)):
            words.take(at, at + is_dotted * (len(letters) - 1))
            yield Span(*match.span(), "name")


def find_people(words: Words) -> Iterator[Span]:
    for at, word in enumerate(words.all):
        if word.taken or not (
            len(word.low) == 1 or (word.low not in _NEVER and (_may_be_name(word) or '"' in word.gap))
        ):
            continue
        budget.check()
        last = _last(words, at, surname_first=True)
        if _is_labelled(words, at, last) or _has_form_of_name(words, at, last):
            yield _taken(words, at, last)
        elif _is_called(words, at) or _is_speaker(words, at) or _is_signature(words, at):
            yield _taken(words, at, _last(words, at))
        elif _is_placed(words, at, in_order := _last(words, at)):
            yield _taken(words, at, in_order)


def whole_name(words: Words, at: int) -> Span:
    """Return the name that this word is a part of."""
    first = at
    while at - first < 3 and words[first].follows and _fits(before := words[first - 1]):
        is_alike = before.capital == words[at].capital and before.text.isupper() == words[at].text.isupper()
        is_name = before.proper or (before.capital and before.traits.given and not before.first)
        if before.owns or not ((is_alike and is_name) or before.low in PARTICLES):
            break
        first -= 1
    return _taken(words, first, _last(words, at, surname_first=first == at))


def _taken(words: Words, first: int, last: int) -> Span:
    """An unknown word with a capital just before a name is a given name that the lists lack."""
    before = words[first - 1]
    if (
        words[first].follows
        and words[first].capital
        and before.capital
        and before.proper
        and _fits(before)
        and not before.owns
    ):
        first -= words[first].low not in TITLES
    words[last].named = True
    return Span(words.take(first, last)[0], _end(words, last), "name")


def _end(words: Words, last: int) -> int:
    """An initial's full stop belongs to it."""
    return words[last].end + (len(words[last].low) == 1 and words.text.startswith(".", words[last].end))


def _is_title(words: Words, at: int) -> bool:
    title, name = words[at], words[at + 1]
    if name.taken or name.gap not in (" ", ". ", ".", "  ") or ("." in name.gap and len(title.low) > 4):
        return False
    # MS and MR are diagnoses too, and `nurse` or `father` need not come before a name.
    if title.text == "MR" or not (title.low in PLAIN_TITLES or title.text in ("Ms", "Miss")):
        is_marked = "." in name.gap or (title.low in ("mr", "ms") and (title.first or words[at - 1].low in FUNCTION))
        is_shortened = is_marked and not name.capital and name.traits.surname and _fits(name)
        return (
            _starts_name(words, at + 1)
            or is_shortened
            or (title.capital and name.capital and name.listed and _fits(name))
        )
    if name.low in PARTICLES and _leads_to_surname(words, at + 1):
        return True
    if name.low in ("will", "may") and not name.capital:
        return words[at + 2].proper
    return _is_initial(name) or _fits(name) or name.rare or (name.capital and name.low not in FUNCTION)


def _is_labelled(words: Words, first: int, last: int) -> bool:
    """`Name: Hope Brown` and `Attending: R. Patel`."""
    if words[first - 1].low not in _LEADS:
        return False
    if _NAME_FOLLOWS.search(before := words.before(first)):
        return _fits(words[first]) or words[first].rare or (last > first and _is_initial(words[first]))
    return bool(_PERSON_FOLLOWS.search(before)) and _is_introduced(words, first, last)


def _is_called(words: Words, at: int) -> bool:
    """`goes by "Bunny"` and `hi its jen`. A disease is `known as` something too."""
    word = words[at]
    if not (word.proper or word.traits.given or '"' in word.gap) or word.traits.clinical or words.is_eponym(at, at):
        return False
    return bool(_CALLED.search(words.before(at)))


def _is_speaker(words: Words, at: int) -> bool:
    """`Chase says`."""
    word, verb = words[at], words[at + 1]
    is_name = word.traits.given and not word.traits.clinical and (word.capital or not word.cased)
    return is_name and verb.follows and verb.low in _SPEAKS and words[at - 1].low not in ("the", "a", "i", "we")


def _is_signature(words: Words, at: int) -> bool:
    """A message ends with its writer's name, after its last sentence."""
    word = words[at]
    if not (0 < at == len(words.all) - 1 and word.first and word.capital and word.stop >= len(words.text) - 2):
        return False
    is_name = word.traits.given or (word.proper and not words.text.endswith("."))
    return is_name and _fits(word) and ":" not in word.gap and '"' not in word.gap and not words.is_eponym(at, at)


def _is_placed(words: Words, first: int, last: int) -> bool:
    """`daughter Keisha`, `Okafor, RN`, `Okafor is a 45 yo`, `Mark (son)` and `Drs. Klein and Osei`."""
    word, lead, after = words[first], words[first - 1], words[last + 1]
    is_related = (
        (lead.low in _RELATIONS or (lead.low in CREDENTIALS and lead.text.isupper()))
        and not lead.owns
        and word.gap in (" ", ", ", " (", " - ", ' "')
    )
    if is_related and _is_introduced(words, first, last):
        return True
    if (
        is_related
        and lead.low in KIN
        and word.follows
        and (word.traits.given or (word.capital and not lead.capital))
        and _fits(word)
    ):
        return (
            word.low not in ("will", "may") and word.low not in SERVICES and not words.is_eponym(first, last)
        )  # dtr hope
    is_next = (lead.named and word.gap in (", ", " & ")) or (lead.low == "and" and words[first - 2].named)
    if is_next and word.capital and (word.proper or word.listed) and not (word.traits.town or word.traits.region):
        return not words.is_eponym(first, last)
    has_letters = after.low in CREDENTIALS and after.gap in (" ", ", ", ",") and after.text != "do"
    if not (has_letters or _DESCRIBED.match(words.lower, _end(words, last))):
        return False
    named = words.all[first : last + 1]
    if first == last:
        is_name = word.proper and (word.listed or (word.capital and not word.traits.town))
        return (is_name or (word.capital and word.traits.given and _fits(word))) and not words.is_eponym(first, last)
    if not (word.listed or word.proper or _is_initial(word)):
        return False
    return any(each.proper for each in named) or all(each.listed or _is_initial(each) for each in named)


def _is_introduced(words: Words, first: int, last: int) -> bool:
    """Whether these words are a name, where a label or a relation lets one be expected."""
    word, named = words[first], words.all[first : last + 1]
    if not (_fits(word) or _is_initial(word)):
        return False
    if words[last + 1].low in NAMED_THINGS or (first == last and not word.traits.given):
        return _starts_name(words, first) and not words.is_eponym(first, last)
    if word.traits.given and word.capital and word.low not in SERVICES and (last > first or not word.traits.clinical):
        return True
    is_listed = last > first and all(each.listed or each.proper or len(each.low) == 1 for each in named)
    is_pair = word.traits.given and word.low not in ("will", "may") and words[last].traits.surname
    return _starts_name(words, first) or (is_listed and (is_pair or any(each.proper for each in named)))


def _has_form_of_name(words: Words, first: int, last: int) -> bool:
    word = words[first]
    if len(word.low) == 1:
        return last > first and _is_initial_and_surname(words, first) and not words.is_eponym(first + 1, last)
    if (word.traits.clinical and not word.capital) or (word.cased and word.text.islower() and not word.proper):
        return False
    return _is_spelt_as_name(words, first, last) and not words.is_eponym(first, last)


def _is_spelt_as_name(words: Words, first: int, last: int) -> bool:
    word, rest, traits = words[first], words.all[first + 1 : last + 1], words[first].traits
    is_plain = traits.common or traits.clinical
    if not rest:  # Mary
        is_place = traits.region or traits.town
        return word.capital and traits.given and not (is_plain or is_place or (word.first and traits.known))
    if "," in rest[0].gap:  # JOHNSON, MARY
        if traits.surname and rest[0].traits.given and (len(rest[-1].low) == 1 or words[first - 1].low in _LABELS):
            return True
        if word.text.isupper() and traits.surname:
            return rest[0].proper
        return word.proper and rest[0].proper and not traits.town and (word.listed or rest[0].traits.given)
    if all(len(each.low) == 1 for each in rest):  # Mary J.
        if word.low in LETTERED or not (traits.given or (word.capital and word.proper)):
            return False
        return not is_plain or words.text.startswith(".," if not word.capital else ".", rest[-1].end)
    if word.capital:  # Mary Johnson
        if not traits.given:
            return word.proper and any(each.traits.surname and (each.proper or len(each.low) == 2) for each in rest)
        if is_plain and word.first:
            return any(each.proper or each.traits.surname for each in rest)
        return not is_plain or any(each.listed or each.proper for each in rest)
    if not traits.given or word.low in ("will", "may"):  # mary johnson
        return False
    return any(each.proper and each.listed for each in rest) or (not is_plain and _may_be_name(rest[-1]))


def _is_initial_and_surname(words: Words, at: int) -> bool:
    """`M. Johnson`, but not `Vitamin D. Okafor`, `a.m. Lasix` or `100 F. Okafor`."""
    word, surname = words[at], words[at + 1 + (len(words[at + 1].low) == 1)]
    if not _is_initial(word) or words[at - 1].low in LETTERED or word.gap.endswith(("/", ".", "&", "-", "+")):
        return False
    if word.gap.rstrip(" ")[-1:].isdigit() or "." not in words[at + 1].gap:
        return False
    if surname.capital and words[at + 2].low in CREDENTIALS:
        return True
    return (surname.rare and (surname.capital or surname.listed)) or (
        surname.capital and surname.traits.surname and word.low != "a" and not word.first
    )


def _starts_name(words: Words, at: int) -> bool:
    word, after = words[at], words[at + 1]
    if _is_initial(word):
        return after.gap in (". ", ".", " ") and after.proper and (word.text.isupper() or after.listed)
    is_stamp = word.text.isupper() and after.text.isupper() and after.gap in (", ", ",")  # HOANG, LINH
    is_written_so = word.listed or word.capital or is_stamp
    return word.proper and word.low not in _NEVER and is_written_so and not word.traits.region


def _may_be_name(word: Word) -> bool:
    return word.capital or word.listed or word.proper


def _fits(word: Word) -> bool:
    """Whether it can be part of a name that something else has shown to be there."""
    if word.taken or word.low in _NEVER or len(word.low) < 2:
        return False
    if word.capital:
        return word.listed or not word.traits.clinical or len(word.low) == 2  # Ng is no NG
    return word.proper or (word.listed and not word.traits.clinical and not (word.cased and word.text.islower()))


def _is_initial(word: Word) -> bool:
    return len(word.text) == 1 and not word.taken and (word.text.isupper() or not word.cased)


def _joins(words: Words, at: int) -> bool:
    return words[at].follows or (len(words[at - 1].low) == 1 and words[at].gap in (". ", "."))


def _last(words: Words, first: int, *, surname_first: bool = False) -> int:
    """Return the last word of the name that begins at `first`."""
    last = first
    for at in range(first + 1, first + _LONGEST):
        word, before = words[at], words[at - 1]
        if before.owns or word.taken:
            break
        if word.gap in (", ", ",", "^"):
            is_given = word.traits.given or (word.proper and not word.traits.town)
            is_surname = at == first + 1 or words[first].low in PARTICLES
            if not (surname_first and is_surname and is_given and _fits(word)) or word.traits.region:
                break
        elif word.low in PARTICLES and word.follows and _leads_to_surname(words, at):
            continue
        elif not (_joins(words, at) or _is_wrapped(words, at)) or not _continues(words, at, at - first):
            break
        last = at
    return last


def _leads_to_surname(words: Words, at: int) -> bool:
    surname = words[at + 1 + (words[at + 1].low in PARTICLES)]
    return surname.follows and _fits(surname) and (surname.capital or surname.proper)


def _is_wrapped(words: Words, at: int) -> bool:
    word = words[at]
    return (
        word.gap in ("\n", "\r\n")
        and words[at - 1].traits.given
        and word.proper
        and not word.traits.given
        and word.listed
    )


def _continues(words: Words, at: int, count: int) -> bool:
    word, before, stop = words[at], words[at - 1], words.text[words[at].end : words[at].end + 1]
    if before.capital and word.text.islower():
        return False
    if len(word.low) == 1:
        is_word = word.low in "aiwxsc" and stop == " " and not (before.capital and word.low != "i")
        return _is_initial(word) and not is_word and stop not in ("/", "&", "-", "'")
    if word.rare and word.low not in _NEVER and before.traits.given and before.proper and len(word.low) < 6:
        return stop != ":" and word.low not in CREDENTIALS
    if not _fits(word) or (stop in (":", "#") and (word.gap == "  " or not word.proper)):
        return False
    if word.low in CREDENTIALS or word.low in NAMED_THINGS:
        return word.capital and word.listed
    if len(before.low) == 1 and count > 1:
        return word.rare or word.traits.surname  # or else the initial's full stop ended the sentence
    return word.capital or word.proper or (word.traits.surname and (before.traits.given or len(before.low) == 1))
