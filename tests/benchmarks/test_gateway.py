"""The benchmark runs, and would notice a contender that cuts corners. Nothing here is about speed."""

import json

import pytest

from benchmarks.gateway import ROWS, Effort
from benchmarks.gateway_site import Site, require_checks
from benchmarks.gateway_workload import SMALL, check_reply, new_message, reply_to, request_of
from benchmarks.rows import measure, show
from tests.support.programs import program

BRIEF = Effort(rounds=1, calls=20, connections=4, principals=20, declarations=12)


@pytest.mark.parametrize("row", ROWS)
def test_a_row_gives_figures_for_both_contenders_and_a_verdict_on_any_target(row, capsys):
    if row in ("envoy", "cores"):
        program("envoy"), program("opa")
    result = json.loads(json.dumps(measure(ROWS[row], BRIEF)))
    assert [figures["p99_ms"] > 0 for figures in result["contenders"].values()] == [True, True]
    show(result)
    assert (" met\n" in capsys.readouterr().out) == (row != "records")


async def test_a_contender_that_checks_nothing_is_found_out(tmp_path):
    with Site(tmp_path) as site:
        proxy = site.bare_proxy()
        site.wait()
        with pytest.raises(RuntimeError, match="undeclared type"):
            await require_checks(proxy)


def test_only_the_whole_answer_to_the_very_message_counts():
    message = new_message(SMALL)
    reply = reply_to(request_of(message))
    check_reply(message, 200, reply)
    for asked, status, body in [
        (message, 503, reply),
        (new_message(SMALL), 200, reply),
        (message, 200, reply.replace(b"saline", b"[withheld]")),
        (message, 200, reply.replace(b"penicillin", b"")),
    ]:
        with pytest.raises(RuntimeError, match="wrong answer"):
            check_reply(asked, status, body)
