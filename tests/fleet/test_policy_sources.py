"""Running gateways whose policy comes from a signed bundle, or is decided by a real OPA server."""

import httpx
import psutil

from tests.support.authority import eventually
from tests.support.fleet import hello, ids_given, load, more
from tests.support.network import bill, message, refusal, scan, task_of, text
from tests.support.policies import HEALTH_CARE, opa_server

WORDS = "words: project nightingale"


def test_bundles_from_a_url_are_reloaded_under_load_without_dropping_a_call(site, partseal):
    bundle, key, forger = (site.folder / name for name in ("bundle.tar.gz", "bundle.key", "forger.key"))

    def publish(version, word, signer=key):
        (source := site.folder / "next.yaml").write_text(HEALTH_CARE.replace(WORDS, f"words: {word}"))
        assert partseal("policy", "bundle", source, "--key", signer, "--out", bundle, "--version", version).code == 0

    async def web_server(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": bundle.read_bytes()})

    def reloads(decision):
        entries = site.entries("radiologist", "policy-change")
        return sum((each["decision"], each["detail"]["cause"]) == (decision, "reload") for each in entries)

    def delivered_lately():
        more(outcomes, 30)
        return {sent["parts"][0]["text"] for sent in agent.messages[-10:]}

    for each in (key, forger):
        assert partseal("policy", "keygen", each).code == 0
    publish(1, "alpha")
    url = site.serve("bundles", web_server) + "/bundle.tar.gz"
    agent = site.edge("radiologist", workers=2, policy=url, bundle_key=key.with_suffix(".pub"))
    site.wait()
    with load(*(site.client("intake", "radiologist") for _ in range(4)), content="alpha beta gamma") as outcomes:
        assert delivered_lately() == {"[REDACTED] beta gamma"}
        for version, word, expected in ((2, "beta", "alpha [REDACTED] gamma"), (3, "gamma", "alpha beta [REDACTED]")):
            publish(version, word)
            eventually(lambda version=version: reloads("allow") == 2 * (version - 1))
            assert delivered_lately() == {expected}
        for refused, (version, signer) in enumerate([(2, key), (4, forger)], 1):
            publish(version, "beta", signer)
            eventually(lambda refused=refused: reloads("deny") == 2 * refused)
            assert delivered_lately() == {"alpha beta [REDACTED]"}
    assert {status for _, status in outcomes} == {200}
    assert sorted(ids_given(agent)) == sorted(sent for sent, _ in outcomes)


def test_a_weaker_file_waits_in_every_worker_and_their_replacements_and_the_node_says_so(site, partseal):
    def admin(path):
        return httpx.get(site.url("radiologist-admin", "http") + path, trust_env=False, timeout=60).text

    def delivered():
        for _ in range(6):
            task_of(site.client("intake", "radiologist").post("/", json=message(text("project nightingale"))))
        return {sent["parts"][0]["text"] for sent in agent.messages[-6:]}

    agent = site.edge("radiologist", workers=2)
    site.wait()
    policy = site.home / "policy.yaml"
    policy.write_text(policy.read_text().replace("project nightingale", "project lark"))
    eventually(lambda: "partseal_policy_waiting 2.0" in admin("/metrics"))
    assert "partseal policy apply" in admin("/readyz") and site.ready("radiologist")
    assert "partseal policy apply" in (site.folder / "logs" / "radiologist.log").read_text()
    psutil.Process(site.pid("radiologist")).children()[0].kill()
    eventually(
        lambda: (
            sum(each.get("rules") == ["policy.waiting"] for each in site.entries("radiologist", "policy-change")) == 3
        )
    )
    assert delivered() == {"[REDACTED]"}
    assert partseal("policy", "apply", "--home", site.home, "--yes").code == 0
    eventually(lambda: "partseal_policy_waiting 0.0" in admin("/metrics"))
    assert (delivered(), admin("/readyz")) == ({"project nightingale"}, "ready\n")


def test_opa_decides_and_while_it_is_dead_what_it_has_not_decided_gets_503(site):
    with opa_server(port=site.port("opa")) as url:
        agent = site.edge("radiologist", engine="opa", opa_url=url)
        site.wait()
        client = site.client("intake", "radiologist")
        task_of(client.post("/", json=message(text("SSN 123-45-6789"))))
        assert agent.parts == [text("SSN [REDACTED]")]
        assert refusal(client.post("/", json=message(bill()))) == (403, "reader.not-allowed")

    sent = message(scan())
    assert refusal(client.post("/", json=sent)) == (503, "engine.unavailable")
    assert refusal(hello(site.client("physician", "radiologist"))) == (503, "engine.unavailable")
    assert len(agent.calls) == 1
    # The same policy gives the same answer to the same question, so those that are remembered still hold.
    task_of(hello(client))
    assert refusal(client.post("/", json=message(bill()))) == (403, "reader.not-allowed")

    with opa_server(port=site.port("opa")):
        task_of(client.post("/", json=sent))
    assert agent.parts == [scan()]
