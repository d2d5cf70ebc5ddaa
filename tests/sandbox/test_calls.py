from concurrent.futures import ThreadPoolExecutor

import pytest

from partseal import sandbox
from partseal.model.errors import Denied, InputError, Malformed, TooLarge
from tests.sandbox import parsers


def test_plain_data_goes_there_and_back():
    values = [None, True, -1, 0.5, "é", bytes(3 << 20), {"a": [1]}]
    assert sandbox.call(parsers.echo, *values) == values


def test_no_call_sees_what_another_was_given():
    with ThreadPoolExecutor(8) as threads:
        seen = threads.map(lambda number: sandbox.call(parsers.remember, number), range(24))
    assert list(seen) == [[number] for number in range(24)]


def test_what_is_prepared_is_there_for_each_call_and_the_environment_is_not(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    prepare = (parsers.remember, "model")
    assert [sandbox.call(parsers.remember, each, prepare=prepare) for each in (1, 2)] == [["model", 1], ["model", 2]]
    assert "OPENAI_API_KEY" not in sandbox.call(parsers.environment, prepare=prepare)


@pytest.mark.parametrize(
    ("how", "kind", "text"),
    [
        ("sleep", TooLarge, "sandbox.too-slow: reading it was ended after 0.2 seconds"),
        ("hoard", TooLarge, "sandbox.too-large: reading it needs more memory than is allowed"),
        ("crash", Malformed, "sandbox.failed: the process that read it ended without an answer"),
        ("tag", Malformed, "sandbox.failed: the process that read it ended without an answer"),
        ("raise", Malformed, "sandbox.failed: reading it raised ValueError"),
        ("refuse", Denied, "parser.no: it is encrypted"),
    ],
)
def test_a_failure_is_a_refusal_and_the_next_call_works(how, kind, text):
    with pytest.raises(kind) as refusal:
        sandbox.call(parsers.misbehave, how, seconds=0.2 if how == "sleep" else 60)
    assert str(refusal.value) == text
    assert sandbox.call(parsers.echo, 1) == [1]


def test_a_module_that_cannot_be_imported_is_named():
    with pytest.raises(InputError, match="No module named 'absent'"):
        sandbox.call("absent:parse")
