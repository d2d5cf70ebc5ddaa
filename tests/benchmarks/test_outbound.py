"""The benchmarks of calls out and of labels that follow run, and notice a corner that is cut. None is about speed."""

import pytest

from benchmarks import following, outbound
from benchmarks import outbound_workload as work
from benchmarks.outbound_site import CHAT, Gateway, Site, load
from benchmarks.rows import measure


@pytest.mark.parametrize("row", following.ROWS)
def test_a_row_on_following_measures_both_sides(row):
    result = measure(following.ROWS[row], following.Effort(rounds=1, calls=8, connections=4, items=40))
    assert [figures["p99_ms"] > 0 for figures in result["contenders"].values()] == [True, True]


def test_the_row_on_history_measures_both_sides():
    result = measure(outbound.history, outbound.Effort(rounds=1, calls=8, connections=2, turns=6))
    assert [*result["contenders"]] == ["after 6 turns", "after 2 turns"]


async def test_a_stream_passes_the_edge_and_a_gateway_that_filters_nothing_is_found_out(tmp_path):
    with Site(tmp_path) as site:
        assert (await load(site.edge().to(outbound.MODEL), work.stream, 1, 1)).p99_ms > 0
        unguarded = Gateway(site.mock + CHAT, "", {})
        with pytest.raises(RuntimeError, match="status 400"):
            await load(unguarded, work.chat, 1, 1)
        for call in (work.chat(), work.stream()):
            call.body["messages"] = [{"role": "user", "content": "Hello"}]
            with pytest.raises(RuntimeError, match="wrong answer, with status 200"):
                await load(unguarded, lambda call=call: call, 1, 1)


def test_an_answer_that_is_cut_short_does_not_count():
    reply = b'{"choices": [{"message": {"content": "%s"}}]}' % work.SAID.replace(work.SSN, "[REDACTED]").encode()
    work.check(work.chat(), 200, reply)
    with pytest.raises(RuntimeError, match="wrong answer"):
        work.check(work.chat(), 200, reply.replace(b"as before", b""))
