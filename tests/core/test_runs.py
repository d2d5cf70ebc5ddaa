"""Consecutive texts are one run, for filters and detectors, and a run costs few audit entries."""

import json

import pytest

from tests.support.core import CARD, SSN, Conversation
from tests.support.dialects import (
    BEGUN,
    DONE,
    bodies_of,
    call_in,
    chunk,
    chunks,
    said,
    texts_in,
    tokens,
    update,
    whole_task,
)
from tests.support.network import bill, text
from tests.support.sealing import refused

SSN_TOKENS = ("536-", "90-", "4399")
CARD_TOKENS = ("4111 ", "1111 ", "1111 ", "1111")


def live(*texts):
    return [BEGUN, *map(update, tokens(*texts)), DONE]


def stored(*texts):
    """Return the forms in which servers store status tokens: all in the history, the last apart, or in both places."""
    *earlier, last = tokens(*texts)
    both = whole_task(history=[*earlier, last], message=last)
    return [whole_task(history=[*earlier, last]), whole_task(history=earlier, message=last), both]


def test_status_tokens_are_filtered_as_one_text(call_in_each_dialect):
    pieces = ("SSN ", *SSN_TOKENS, " is on file")
    assert "".join(texts_in(bodies_of(call_in_each_dialect().stream(*live(*pieces))))) == "SSN [REDACTED] is on file"
    for task in stored("SSN ", *SSN_TOKENS):
        assert "".join(texts_in(json.loads(call_in_each_dialect().reply(task)))) == "SSN [REDACTED]"


def test_the_last_token_may_come_with_the_final_status_or_end_the_stream(call):
    first, second, last = tokens(*SSN_TOKENS)
    for end in (update(last, "COMPLETED"), update(last)):
        assert "".join(texts_in(bodies_of(call().stream(BEGUN, update(first), update(second), end)))) == "[REDACTED]"


def test_a_status_without_a_message_does_not_end_the_run(call):
    first, second, last = map(update, tokens(*SSN_TOKENS))
    events = bodies_of(call().stream(BEGUN, first, update(), second, update(), last, DONE))
    assert "".join(texts_in(events)) == "[REDACTED]" and len(events) == 7


def test_a_stream_that_joins_a_task_continues_its_stored_tokens(call):
    first, second, last = tokens(*SSN_TOKENS)
    got = call().stream(whole_task(state="WORKING", history=[first], message=second), update(last), DONE)
    assert b"4399" not in got


@pytest.mark.parametrize(
    ("before", "after"),
    [("", "2 tools used"), ("Step 1", ""), ("Step 1", "2 tools used"), ("7", "2"), ("100%", "3/5")],
)
def test_digits_in_a_neighbouring_status_do_not_hide_a_match(call, before, after):
    pieces = [each for each in (before, *SSN_TOKENS, after) if each]
    assert "".join(texts_in(bodies_of(call().stream(*live(*pieces))))) == f"{before}[REDACTED]{after}"
    assert "".join(texts_in(json.loads(call().reply(stored(*pieces)[0])))) == f"{before}[REDACTED]{after}"


@pytest.mark.parametrize(("before", "after"), [("", "2 tools used"), ("Step 1", ""), ("Step 1.", "2 tools used")])
@pytest.mark.parametrize("card", [CARD_TOKENS, ("4111", "1111", "1111", "1111")])
def test_digits_in_a_neighbouring_status_do_not_hide_a_card(call, before, card, after):
    pieces = [each for each in (before, *card, after) if each]
    got = call().stream(*live(*pieces))
    assert b"reader.not-allowed" in got and texts_in(bodies_of(got)) in ([], [before])
    with refused("reader.not-allowed"):
        call().reply(stored(*pieces)[0])


@pytest.mark.parametrize(
    "pieces",
    [
        ("cla", "ss", "ification"),
        ("sub", "cl", "ass"),
        ("Order 9", *"4111111111111111"[:8], "7"),
        (*"994111111111111111007",),
    ],
)
def test_a_word_or_a_long_number_in_tokens_is_no_false_alarm(call, pieces):
    assert texts_in(bodies_of(call().stream(*live(*pieces)))) == [*pieces]
    assert texts_in(json.loads(call().reply(stored(*pieces)[0]))) == [*pieces]


def test_two_authors_texts_are_not_one_run(call):
    history = [said(text("536-90-"), role="ROLE_USER"), said(text("4399"))]
    assert texts_in(json.loads(call().reply(whole_task(history=history)))) == ["536-90-", "4399"]


@pytest.mark.parametrize("events", [chunks("Paid by ", *CARD_TOKENS, " today"), live("Paid by ", *CARD_TOKENS)[1:-1]])
def test_no_digit_of_a_card_number_in_four_chunks_reaches_a_stranger(call_in_each_dialect, events):
    stranger = call_in_each_dialect("desk")
    got = stranger.stream(BEGUN, *events, DONE)
    assert "".join(texts_in(bodies_of(got))) == "Paid by " and b"reader.not-allowed" in got
    reader = call_in_each_dialect("clerk")
    assert f"Paid by {CARD}" in "".join(texts_in(bodies_of(reader.stream(BEGUN, *events, DONE))))
    assert any("card" in part.label.declarations for entry in reader.log for part in entry.parts)


def test_a_card_number_in_a_stored_artifacts_chunks_refuses_the_task(call_in_each_dialect):
    for task in (whole_task(*map(text, CARD_TOKENS)), *stored(*CARD_TOKENS)):
        with refused("reader.not-allowed"):
            call_in_each_dialect().reply(task)


def test_a_card_number_that_ends_an_unfinished_artifact_is_not_released_with_its_tail(call):
    for end in ([], [DONE], [chunk(append=True, lastChunk=True)]):
        got = call().stream(BEGUN, *chunks(*CARD_TOKENS), *end)
        assert "".join(texts_in(bodies_of(got))) == "" and b"reader.not-allowed" in got


def test_nothing_follows_a_last_chunk_that_has_no_parts(call_in_each_dialect):
    got = call_in_each_dialect().stream(BEGUN, *chunks("Room ", "536"), chunk(append=True, lastChunk=True), DONE)
    *events, last, _ = bodies_of(got)
    assert "".join(texts_in(events)) == "Room 536" and '"lastChunk": true' in json.dumps(last)


def test_a_request_cannot_split_a_match_between_its_parts(call):
    assert SSN[-4:].encode() not in call().ask(*map(text, SSN_TOKENS)).delivered


@pytest.mark.parametrize("events", [chunks(*["word "] * 500), live(*["word "] * 500)[1:-1]], ids=["chunks", "tokens"])
def test_a_run_is_recorded_as_it_begins_and_counted_at_its_end(call, events):
    asked = call()
    asked.stream(BEGUN, *events, DONE)
    assert len([entry for entry in asked.log if entry.next or not asked.sealed]) <= 4
    end = asked.ledger.close()
    assert (end.event, end.detail["events"], end.detail["chunks"]) == ("stream-end", 502, 500)
    assert [part.size for part in end.parts] == [2500]


def test_the_digest_of_a_run_depends_on_its_text(core):
    def digest(*texts):
        asked = Conversation(core)
        asked.stream(BEGUN, *chunks(*texts), DONE)
        return asked.ledger.close().parts[0].digest

    assert digest("a ", "b ", "d ") == digest("a ", "b ", "d ") != digest("a ", "x ", "d ")


def test_a_change_of_label_in_a_run_is_recorded_before_it_leaves(call):
    asked = call("clerk")
    asked.stream(BEGUN, *chunks("a ", "b "), chunk(bill("due "), append=True), *chunks("", "d ")[1:], DONE)
    replies = [entry for entry in asked.log if entry.direction == "reply" and (entry.next or not asked.sealed)]
    assert [part.label.declarations for entry in replies for part in entry.parts] == [("text",), ("bill", "text")]


@pytest.mark.parametrize("length", [2, 3, 4])
def test_a_short_history_does_not_begin_in_the_middle_of_a_number(call_in_each_dialect, length):
    def fetched(*texts):
        asked = call_in_each_dialect()
        request = call_in(asked.dialect)
        body = json.loads(request.body)
        body.get("params", body)["configuration"] = {"historyLength": length}
        asked.send(request._replace(body=json.dumps(body).encode()))
        return texts_in(json.loads(asked.reply(whole_task(history=tokens(*texts)[-length:]))))

    assert fetched("Paid by ", *CARD_TOKENS, " today") == (["1111", " today"] if length == 2 else [" today"])
    assert fetched(*["42", " rooms"] * 2) == ["42", " rooms", "42", " rooms"][-length:]
