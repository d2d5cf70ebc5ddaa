"""Only an exact repeat of what the caller sent is an echo."""

import json

import pytest

from partseal.model.errors import Denied
from tests.support.dialects import said, whole_task
from tests.support.network import bill, text
from tests.support.sealing import refused

LOOKALIKES = [(1, True), (True, 1), (0, False), ([1], [True]), ({"a": 0}, {"a": False}), (2**53 + 1, 2**53)]


@pytest.mark.parametrize(("sent", "answered"), LOOKALIKES)
def test_a_value_that_only_python_finds_equal_is_not_rewritten(call, sent, answered):
    def places(value):
        return {"data": {"ok": value}}, text("hi", ok=value), {"ok": value}

    *parts, metadata = places(sent)
    asked = call().ask(*parts, metadata=metadata)
    *parts, metadata = places(answered)
    got = json.loads(asked.reply({"message": said(*parts, metadata=metadata)}))["result"]["message"]
    assert json.dumps([got["parts"], got["metadata"]]) == json.dumps([parts, metadata])


def test_a_caller_gets_back_what_it_wrote_though_it_is_no_reader(call_in_each_dialect):
    sent = {"metadata": {"copy": bill()}}
    asked = call_in_each_dialect().ask(bill(), **sent)
    got = asked.reply(whole_task(text("noted"), history=[said(bill(), role="ROLE_USER", **sent)]))
    assert got.count(b"Invoice 1042") == 2


def test_an_sdk_may_widen_the_integers_of_an_echo(call):
    marks = bill()["metadata"]
    asked = call().ask({"data": {"due": 380}, "metadata": marks})
    assert b'"due":380' in asked.reply({"message": said({"data": {"due": 380.0}, "metadata": marks})})


@pytest.mark.parametrize("changed", [bill("Invoice 1042: 380.01"), bill() | {"filename": "overdue.txt"}])
def test_a_part_that_the_agent_changed_is_the_agents_own(call, changed):
    asked = call().ask(bill())
    try:
        got = asked.reply({"message": said(changed)})
    except Denied:
        got = b""
    assert b"380.01" not in got and b"overdue" not in got


def test_a_lookalike_does_not_get_an_echos_waiver(call):
    marks = bill()["metadata"]
    with refused("reader.not-allowed"):
        call().ask({"data": {"paid": 1}, "metadata": marks}).reply(
            {"message": said({"data": {"paid": True}, "metadata": marks})}
        )
