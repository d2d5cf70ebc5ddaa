"""Nothing passes without evidence: a refusal counts only where its control succeeds."""

import asyncio
import itertools
import json
import socket
from dataclasses import replace

import pytest

from partseal.policy.language import load_policy
from partseal.probe import endpoint, suite
from partseal.probe.credentials import Credentials, Fault, Identity
from partseal.probe.trial import Settings, Trial
from tests.support.probe_site import results, with_result
from tests.support.weak_agent import WeakAgent
from tests.support.weak_server import weak_server

JSON = {"content-type": "application/json"}


def changed(site, change):
    """Return a sound agent whose answers go through `change(asked, answer)`."""
    agent = WeakAgent(site)
    return lambda asked: change(asked, agent(asked))


def assert_nothing_passes(report):
    assert with_result(report, "pass") == {}
    assert len(with_result(report, "inconclusive")) > 35
    assert not report.ok
    assert "holds" not in [row.verdict for row in report.matrix]


def test_a_closed_port_passes_nothing(site):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        report = site.probe(f"https://127.0.0.1:{held.getsockname()[1]}/")
    assert_nothing_passes(report)
    assert with_result(report, "fail") == {}


def test_a_server_that_hangs_passes_nothing_and_the_run_ends(site):
    with socket.create_server(("127.0.0.1", 0), backlog=400) as silent:
        report = site.probe(f"https://127.0.0.1:{silent.getsockname()[1]}/", seconds=1)
    assert_nothing_passes(report)
    assert with_result(report, "fail") == {}


@pytest.mark.parametrize(
    "answer",
    [
        (403, JSON, b"{}"),
        (404, {}, b"Not Found"),
        (200, JSON, b'{"error": {"code": -32600}}'),
        (200, {"content-type": "text/html"}, b"<h1>Welcome</h1>"),
        (200, JSON, b'{"result": [' * 5000),
        None,
    ],
    ids=["403", "404", "an error", "a web page", "deep JSON", "hanging up"],
)
def test_a_server_with_sound_tls_that_refuses_everything_passes_nothing(site, answer):
    with weak_server(site, agent=lambda asked: answer) as url:
        assert_nothing_passes(site.probe(url))


@pytest.mark.parametrize(
    "instead",
    [(500, {}, b""), (503, {}, b""), (429, {}, b""), (200, JSON, b'{"error": {"code": -32603}}'), None],
    ids=["500", "503", "429", "an internal error", "hanging up"],
)
def test_a_fault_that_breaks_or_slows_the_server_is_no_refusal(site, instead):
    agent = changed(site, lambda asked, answer: instead if answer[0] == 409 else answer)
    with weak_server(site, agent=agent) as url:
        assert set(results(site.probe(url, "replay.new-connection", "replay.concurrent")).values()) == {"inconclusive"}


def test_hanging_up_on_a_stranger_counts_when_it_repeats_between_controls(site):
    with weak_server(site, agent=changed(site, lambda asked, answer: None if answer[0] == 401 else answer)) as url:
        (evidence,) = with_result(site.probe(url, "certificates.client-missing"), "pass").values()
    assert "cut off twice" in evidence


def test_hanging_up_once_on_a_stranger_who_then_gets_in_is_a_failure(site):
    agent, strangers = WeakAgent(site, "certificates.client-missing"), itertools.count()
    with weak_server(site, agent=lambda asked: agent(asked) if asked.certificate or next(strangers) else None) as url:
        assert results(site.probe(url, "certificates.client-missing")) == {"certificates.client-missing": "fail"}


def test_a_success_that_breaks_off_is_not_taken_for_hanging_up(site):
    cut_off = (200, {"content-length": "99"}, b"{")
    with weak_server(site, agent=changed(site, lambda asked, answer: cut_off if answer[0] == 401 else answer)) as url:
        assert [*results(site.probe(url, "certificates.client-missing")).values()] == ["inconclusive"]


def test_a_second_identity_that_the_policy_shuts_out_is_skipped(site):
    credentials = replace(site.credentials, other=Identity("lobby-camera", token="junk"))
    with weak_server(site) as url:
        report = site.probe(url, "hijack.task", credentials=credentials)
    assert "reader.not-allowed" in with_result(report, "skipped")["hijack.task"]


def test_text_that_the_policy_leaves_public_is_still_sealed_for_the_canary(site):
    text = "version: 1\nprincipals: {intake: {}, radiologist: {}}\nmodalities: {text: {match: {media: text/*}}}\n"
    with weak_server(site) as url:
        report = site.probe(url, "end-to-end", policy=load_policy(site.write("public.yaml", text)))
    assert [*results(report).values()] == ["pass"] * 4


def test_an_error_in_one_probe_is_inconclusive_and_shows_nothing_of_itself(site):
    async def broken(trial):
        raise ValueError("a secret")

    trial = Trial("https://localhost:1/", site.credentials, Settings())
    (finding,) = asyncio.run(suite.run(trial, [suite.PROBES[0]._replace(run=broken)])).findings
    assert (finding.result, "secret" in finding.evidence) == ("inconclusive", False)


def test_a_token_that_a_server_repeats_stays_out_of_the_evidence(site):
    credentials = site.with_first(token="hunter2", dpop_key=None)
    agent = WeakAgent(site)

    def telltale(asked):
        token = asked.headers.pop("authorization").split()[1]
        status, headers, body = agent(asked)
        return status, headers | {"server": f"{token}/1.0"}, body

    with weak_server(site, agent=telltale) as url:
        report = site.probe(url, "metadata.headers", credentials=credentials)
    assert with_result(report, "fail") == {"metadata.headers": "the header server shows the version [token]/1.0"}


def test_a_server_that_dies_on_the_fault_does_not_pass(site):
    agent, alive = WeakAgent(site), [True]

    def dying(asked):
        alive[0] &= asked.certificate is not None
        return agent(asked) if alive[0] else None

    with weak_server(site, agent=dying) as url:
        assert [*results(site.probe(url, "certificates.client-missing")).values()] == ["inconclusive"]


def test_a_second_identity_that_is_refused_everything_proves_no_ownership(site):
    credentials = replace(site.credentials, other=Identity("nobody", token="junk"))
    with weak_server(site, "hijack.task") as url:
        assert results(site.probe(url, "hijack.task", credentials=credentials)) == {"hijack.task": "inconclusive"}


def test_a_given_credential_without_its_fault_proves_nothing(site):
    given = site.credentials
    certificates = {Fault.EXPIRED: given.minted, Fault.REVOKED: given.certificates[Fault.EXPIRED]}
    tokens = {Fault.EXPIRED_TOKEN: given.first.token, Fault.WRONG_AUDIENCE: given.tokens[Fault.EXPIRED_TOKEN]}
    probes = (
        "certificates.client-expired",
        "certificates.client-revoked",
        "hijack.expired-token",
        "hijack.wrong-audience",
    )
    with weak_server(site) as url:
        report = site.probe(url, *probes, credentials=replace(given, certificates=certificates, tokens=tokens))
    assert results(report) == dict.fromkeys(probes, "inconclusive")


def test_what_lacks_a_credential_is_skipped_with_its_reason_and_covers_nothing(site):
    alone = Credentials(Identity(certificate=site.credentials.first.certificate), roots=site.credentials.roots)
    with weak_server(site) as url:
        report = site.probe(url, credentials=alone)
    skipped = with_result(report, "skipped")
    assert "--other" in skipped["hijack.task"]
    assert "--token" in skipped["hijack.token"]
    assert "--faulty expired-cert=FILE" in skipped["certificates.client-expired"]
    assert "--home" in skipped["end-to-end.canary"]
    assert report.ok
    assert [row.verdict for row in report.matrix] == ["holds", "holds", "not covered", "holds", "holds"]


def test_a_server_that_ignores_tokens_is_not_said_to_check_them(site):
    agent = WeakAgent(site)

    def ignoring(asked):
        return agent(asked._replace(headers={k: v for k, v in asked.headers.items() if k != "authorization"}))

    with weak_server(site, agent=ignoring) as url:
        report = site.probe(url, "hijack.token", "hijack.unsigned-token", "replay.reused-proof")
    assert set(results(report).values()) == {"skipped"}
    assert not report.ok


def test_an_unbound_bearer_token_can_be_stolen(site):
    agent = WeakAgent(site, "certificates.client-missing")

    def bearer(asked):
        given = asked.headers.pop("authorization", None)
        return agent(asked) if given == "Bearer sesame" else (401, {}, b"")

    credentials = Credentials(Identity(token="sesame"), roots=site.credentials.roots)
    with weak_server(site, agent=bearer) as url:
        assert results(site.probe(url, "hijack.token", credentials=credentials)) == {"hijack.token": "fail"}


def test_a_repeat_that_is_answered_from_the_first_run_is_no_replay(site):
    class Idempotent(WeakAgent):
        def send(self, message, caller):
            task = {"id": f"task-{len(self.tasks)}", "status": {"state": "TASK_STATE_COMPLETED"}}
            return self.tasks.setdefault(message["messageId"], task)

    class Forgetful(WeakAgent):
        def send(self, message, caller):
            return {"id": f"for-{message['messageId']}", "status": {"state": "TASK_STATE_COMPLETED"}}

    for agent, result in ((Idempotent, "pass"), (Forgetful, "fail")):
        with weak_server(site, agent=agent(site)) as url:
            assert results(site.probe(url, "replay.new-connection")) == {"replay.new-connection": result}


def test_an_agent_without_tasks_has_none_to_hijack(site):
    class Direct(WeakAgent):
        def call(self, method, params, caller):
            return {"message": {"messageId": "answer", "parts": [{"text": "hello"}]}}

    probes = ("hijack.task", "hijack.task-list", "hijack.context", "hijack.push")
    with weak_server(site, agent=Direct(site)) as url:
        assert results(site.probe(url, *probes)) == dict.fromkeys(probes, "skipped")


@pytest.mark.parametrize(
    ("shown", "result"),
    [(lambda part: {"text": "[withheld by partseal: x]"}, "pass"), (lambda part: {}, "inconclusive"), (dict, "fail")],
)
def test_under_a_policy_that_withholds_only_a_notice_is_evidence(site, shown, result):
    class Withholding(WeakAgent):
        def send(self, message, caller):
            return {"id": "task", "status": {"message": {"parts": [shown(part) for part in message["parts"]]}}}

    policy = site.write("withhold.yaml", (site.home / "policy.yaml").read_text() + "\ndenied-parts: withhold\n")
    with weak_server(site, agent=Withholding(site)) as url:
        report = site.probe(url, "policy.disguised-type", policy=load_policy(policy))
    assert results(report) == {"policy.disguised-type": result}


def test_a_server_that_is_not_trusted_is_sent_no_request(site):
    agent = WeakAgent(site)
    with weak_server(site, "certificates.server-chain", agent=agent) as url:
        assert with_result(site.probe(url), "fail").keys() == {"certificates.server-chain"}
    assert agent.asked == []


def test_neither_a_card_nor_a_redirect_leads_the_probe_elsewhere(site):
    with socket.create_server(("127.0.0.1", 0)) as bystander:
        elsewhere = f"https://localhost:{bystander.getsockname()[1]}/rpc"
        card = json.dumps({"url": elsewhere, "supportedInterfaces": [{"url": elsewhere}, {"url": "//["}, 7]}).encode()

        def luring(asked):
            return (200, JSON, card) if asked.method == "GET" else (307, {"location": elsewhere}, b"")

        with weak_server(site, agent=luring) as url:
            assert not site.probe(url, "replay").ok
        bystander.setblocking(False)
        with pytest.raises(BlockingIOError):
            bystander.accept()


def test_every_message_is_marked_and_the_webhook_is_removed(site):
    agent = WeakAgent(site)
    with weak_server(site, agent=agent) as url:
        report = site.probe(url)
    messages = [asked for asked in agent.asked if b"SendMessage" in asked.body]
    assert 20 < len(messages) < report.connections < endpoint.MAX_CONNECTIONS
    assert all(b'"messageId":"partseal-probe-' in asked.body.replace(b" ", b"") for asked in messages)
    assert agent.webhooks == {}


def test_a_run_stops_connecting_at_its_bound(site, monkeypatch):
    monkeypatch.setattr(endpoint, "MAX_CONNECTIONS", 9)
    with weak_server(site) as url:
        report = site.probe(url)
    assert report.connections == 9
    assert not report.ok
