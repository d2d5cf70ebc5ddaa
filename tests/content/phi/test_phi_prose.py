"""The notes beside this file are model-written and model-labelled: each identifier stands between ⟦ and ⟧."""

import json
import re
from pathlib import Path

import pytest

from benchmarks import phi as benchmark
from partseal.content import phi
from partseal.content.matching import FilterRule, Matcher, redact, search
from partseal.content.phi import model
from tests.support.phi import phi_model  # noqa: F401

pytestmark = pytest.mark.usefixtures("phi_model")
NOTES = (Path(__file__).parent / "notes.txt").read_text("utf-8").split("\n\n")


def cleaned(text):
    return redact(text, search(text, [Matcher(FilterRule(detectors=("phi",)))]))[0]


def marked(note):
    """Return the text, and the places of its identifiers."""
    text, places = "", []
    for at, piece in enumerate(re.split("[⟦⟧]", note)):
        places += [range(len(text), len(text) + len(piece))] * (at % 2)
        text += piece
    return text, places


@pytest.mark.parametrize(
    ("case", "least"), [(str, 0.98), (str.lower, 0.9), (str.upper, 0.9)], ids=["mixed", "lower", "upper"]
)
def test_notes_lose_their_identifiers_and_little_else(case, least):
    removed, kept = [], []
    for text, places in (marked(case(note)) for note in NOTES):
        covered = {at for start, end, _ in phi.find(text) for at in range(start, end)}
        removed += (all(at in covered for at in place if text[at].isalnum()) for place in places)
        others = (word.start() for word in re.finditer(r"\w+", text))
        kept += (at not in covered for at in others if not any(at in place for place in places))
    assert len(removed) > 200
    assert benchmark.share(removed) >= least
    assert benchmark.share(kept) >= 0.98


def test_the_public_queries_meet_the_targets(shared):
    rows = [json.loads(line) for line in (shared / "phi" / "queries.jsonl").read_text("utf-8").splitlines()]
    removed, changed = benchmark.score([(row, [span[:2] for span in phi.find(row["query"])]) for row in rows])
    assert benchmark.share(removed) >= benchmark.LEAST_REMOVED
    assert benchmark.share(changed) <= benchmark.MOST_CHANGED


@pytest.mark.parametrize(
    ("note", "kind"),
    [
        ("Seen by ⟦Dr. van der Merwe⟧ today.", "name"),
        ("per ⟦dr cho⟧, hold the drip", "name"),
        ("Please review labs for ⟦Adaku Nwachukwu⟧ before rounds.", "name"),
        ("The plan suits ⟦Marchetti⟧ well.", "name"),
        ("⟦Wilson⟧'s wife is here.", "name"),
        ("Ask about ⟦Maria⟧'s test.", "name"),
        ("⟦Ｊｏｈｎ Ｓｍ\u200bith⟧ is here.", "name"),
        ("See ⟦Jos%C3%A9%20Garc%C3%ADa⟧ now.", "name"),
        ("He lives at ⟦12 Elm St, Springfield, IL 62704⟧.", "place"),
        ("Treated at ⟦Brigham and Women's Hospital in Boston⟧ for gout.", "place"),
        ("Admitted ⟦Sept. 3rd, '21⟧.", "date"),
        ("Admitted ⟦2021-09-03T10:15:00Z⟧.", "date"),
        ("A ⟦92-year-old⟧ man.", "age"),
        ("Fax ⟦(555) 010-0199⟧.", "phone"),
        ("Write to ⟦ada@example.org⟧.", "email"),
        ("SSN ⟦536904399⟧", "ssn"),
        ("MRN: ⟦#AB-1234⟧.", "id"),
        ("Pump ⟦00:1B:44:11:3A:B7⟧ is offline.", "id"),
        ("See ⟦https://example.org/u/7⟧.", "url"),
        ("From ⟦2001:db8::8a2e:370:7334⟧ only.", "ip"),
    ],
)
def test_each_kind_is_found_exactly(note, kind):
    text, (place,) = marked(note)
    assert phi.find(text) == [(place.start, place.stop, kind)]


@pytest.mark.parametrize(
    "note",
    [
        "record number ⟦four four seven one nine two⟧ born ⟦march twelfth nineteen forty eight⟧",
        "reach me at ⟦ada dot king at example dot com⟧ or on Instagram ⟦@ada.k99⟧",
        "Seen ⟦Febuary 11, 2022⟧, injured ⟦3-15⟧, DOS ⟦1.9.24⟧, back ⟦Tues 4/16⟧ or ⟦thursday the 14th⟧.",
        "Pt ⟦R.J.⟧ taken to PACU. Grossed by ⟦KLM⟧.",
        'Pt goes by "⟦Bunny⟧". ⟦Chase⟧ says the inhaler helps.',
        "⟦94 yo⟧ from ⟦sunny acres⟧, dtr ⟦hope⟧ at bedside",
        "⟦MR STRONG⟧ IS ⟦90⟧ AND WORKED AT ⟦MASSEY COAL⟧.",
        "Ordering: ⟦Stone, Gregory⟧",
        "A teacher with ⟦Fresno Unified⟧, hurt on ⟦Route 17⟧, of ⟦310 S Oak #4, Pratt, Kansas⟧.",
        "UDI ⟦(01)00643169007222(21)BA5521⟧, photo ⟦IMG_2291.jpg⟧, badge ⟦2291⟧.",
        "⟦Okafor⟧ ankle pain is better. Reviewed with ⟦Polyakov⟧.",
    ],
)
def test_notes_as_people_write_them(note):
    assert cleaned(marked(note)[0]) == re.sub("⟦.*?⟧", "[REDACTED]", note)


@pytest.mark.parametrize(
    "text",
    [
        "An 89-year-old with Parkinson's since 2019, Wells score 4, on Sinemet 25/100 and Lasix 40 mg.",
        "Pain 7/10, strength 4/5, 1/2 tab, BP 120/80, sats 92% on RA, platelets 245000, INR 2.0-3.0.",
        "Severe MR and MS. This may help. Type 2 may need insulin. ST elevation. Vitamin D. Hepatitis B.",
        "Reduced 10-25 percent, on 2-3 L, 36 2/7 weeks, 1/8 tsp, PS 10/5, N.P.O. now, hx of crohns, Weber normal.",
        "Follow up in Heart Failure Clinic, or at an outside hospital in Texas.",
        "You are a helpful assistant. Answer in Markdown, with claude-sonnet-4-5-20250929 or gpt-4o-2024-08-06.",
        "Task 0a1b2c3d-1111-2222-3333-444455556666 uses http://loinc.org and call_abc123456.",
    ],
)
def test_what_identifies_nobody_stays(text):
    assert cleaned(text) == text


def test_a_second_node_finds_nothing_in_the_marks():
    once = cleaned("Dr. Okafor saw Mary Johnson at Mercy Hospital on 3/4/21, MRN 1234567.")
    assert cleaned(once) == once == "[REDACTED] saw [REDACTED] at [REDACTED] on [REDACTED], MRN [REDACTED]."


def test_the_end_of_a_long_text_is_read():
    filler = "The wound is clean and dry, and the dressing was changed. " * 1000
    assert cleaned(filler + "Discussed with Venkataraman.") == filler + "Discussed with [REDACTED]."


def test_the_converted_model_tags_as_a_trained_one_does():
    scores = model.load().tag("my name is wolfgang and i live in berlin .".split())  # noqa: SIM905
    assert [max(each, key=each.get) for each in scores] == ["O", "O", "O", "PER", "O", "O", "O", "O", "LOC", "O"]
