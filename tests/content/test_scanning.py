"""A text that is gone through in pieces gives what it would give whole."""

import random
import re
import unicodedata

import pytest

from partseal.content import budget, scanning, views
from partseal.content.rules import ContentRules, FilterRule
from partseal.model.errors import TooLarge
from partseal.model.part import Part

RULES = ContentRules({"t": FilterRule(words=("projet cœur", "éloïse"), detectors=("us-ssn", "email", "credit-card"))})
BITS = [
    *("123-45-6789", "１２３-45-6789", "123%2D45-6789", "ada@example.org", "4111 1111 1111 1111", "ÉLOÏSE"),
    *("e\u0301loi\u0308se", "Projet" + " " * 200 + "CŒUR", "pro\u200bjet_cœur", "U1NOIDEyMy00NS02Nzg5IQ==", "ß", "™"),
    *("l\u2019été", "Привет", "🙂", "\x01", "\ud800", "9", "mot", " ", " ", "\n", "data:image/png;base64,AAAA"),
]


def text_of(seed):
    chance = random.Random(seed)
    return "".join(each + chance.choice(["", " ", " "]) for each in chance.choices(BITS, k=60))


@pytest.mark.parametrize("piece", [7, 50])
def test_the_size_of_the_pieces_changes_no_result(piece, monkeypatch):
    parts = [Part("text", text_of(seed)) for seed in range(10)]
    whole = [(RULES.facts(part), RULES.filter(part, ("t",))) for part in parts]
    monkeypatch.setattr(scanning, "PIECE", piece)
    monkeypatch.setattr(scanning, "REACH", 64)
    assert [(RULES.facts(part), RULES.filter(part, ("t",))) for part in parts] == whole
    assert all(filtered.redactions for _, filtered in whole)


def test_replacing_the_characters_that_change_folds_as_looking_each_up_does():
    for code in range(0, 0x3400, 8):
        text = "A b" + "".join(map(chr, range(code, code + 8)))
        assert views._fold_piece(text, set()) == text.translate(views._FOLDS)


def test_every_decoration_that_unicode_has_counts_as_a_mark():
    decorations = views._DECORATION.findall("".join(map(chr, range(0x10000))))
    assert all(views._is_mark(each) for each in decorations if unicodedata.category(each) != "Cn")


def test_a_match_may_go_on_beyond_its_piece():
    text = " " * (scanning.PIECE - 5) + "x" * 3 * scanning.PIECE + " xx"
    assert [len(each[0]) for each in scanning.finditer(re.compile("x{2,}"), text)] == [3 * scanning.PIECE, 2]


@pytest.mark.parametrize("sentence", ["L\u2019élève Éric a été reçu. ", "Пациент. ", "患者。", "All is well. "])
def test_the_search_of_a_large_text_offers_to_give_way_after_every_piece(sentence, monkeypatch):
    offers = []
    monkeypatch.setattr(scanning, "give_way", lambda: offers.append(1))
    text = sentence * ((1 << 20) // len(sentence) + 1) + " Éloïse"[: 7 * (not sentence.isascii())]
    assert RULES.filter(Part("text", text), ("t",)).redactions == (not sentence.isascii())
    assert len(offers) > 3 * len(text) // scanning.PIECE


def test_only_a_background_thread_pauses_and_only_while_calls_come(monkeypatch):
    pauses = []
    monkeypatch.setattr(scanning.time, "sleep", pauses.append)
    monkeypatch.setattr(scanning, "_thread", scanning._Thread())
    monkeypatch.setattr(scanning._Calls, "latest", float("inf"))
    scanning.give_way()
    scanning.work_in_background()
    scanning.give_way()
    scanning.note_call(float("-inf"))
    scanning.work_in_background()
    scanning.give_way()
    assert len(pauses) == 1


def test_json_inside_a_text_is_not_parsed_if_it_would_swell_too_far(monkeypatch):
    monkeypatch.setattr(budget, "MAX_JSON_VALUES", 100)
    assert RULES.filter(Part("text", '["123-45-6789", "' + "," * 200 + '"]'), ("t",)).redactions == 1
    with pytest.raises(TooLarge, match="at most 100 values"):
        RULES.filter(Part("text", '["123-45-6789"' + ",[]" * 200 + "]"), ("t",))
