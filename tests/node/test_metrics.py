import pytest
from prometheus_client.parser import text_string_to_metric_families

from partseal.node import metrics


@pytest.fixture(autouse=True)
def two_workers():
    metrics.share_between(2)
    metrics.count_as(0)
    yield
    metrics.share_between(1)
    metrics.count_as(0)


def scraped():
    families = text_string_to_metric_families(metrics.exposition().decode())
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def test_workers_add_up_and_a_replacement_keeps_the_counts_but_not_the_open_streams():
    for worker, seconds in ((0, 0.005), (1, 0.5), (0, 100)):
        metrics.count_as(worker)
        metrics.count_call("send", 200, seconds)
        metrics.count_part("sealed")
        metrics.streams(+1)
    totals = scraped()
    assert totals["partseal_calls_total", "send", "200"] == totals["partseal_parts_total", "sealed"] == 3
    buckets = [totals["partseal_call_seconds_bucket", bound, "send"] for bound in ("0.0025", "0.005", "60.0", "+Inf")]
    assert buckets == [0, 1, 2, 3]
    assert totals["partseal_call_seconds_sum", "send"] == pytest.approx(100.505)
    assert totals[("partseal_open_streams",)] == 2


def test_a_peer_cannot_put_text_in_a_label_or_make_labels_without_end():
    metrics.count_refusal('SSN 123-45-6789"} 1\n')
    for number in range(5000):
        metrics.count_refusal(f"rule.{number}")
    metrics.count_part("denied")
    totals = scraped()
    refusals = {series[1]: count for series, count in totals.items() if series[0] == "partseal_refusals_total"}
    assert (len(refusals), sum(refusals.values())) == (256, 5001)
    assert "6789" not in "".join(refusals)
    assert totals["partseal_parts_total", "denied"] == 1
