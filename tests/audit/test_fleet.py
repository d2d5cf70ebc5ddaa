"""A reviewer with only its own folder, and real nodes that each have only theirs."""

import asyncio
import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import httpx
import psycopg
import pytest

from partseal.audit import answers, proofs, questions, remote, reports
from partseal.audit.disclosures import PatientReport
from partseal.audit.encoding import patient_digests, patient_token
from partseal.audit.entry import Entry
from partseal.audit.postgres import schema_of
from partseal.audit.query import Filter, Logs, entries_of
from partseal.audit.verification import Witnesses, verify_log
from partseal.audit.witness import Witness, witness_app
from partseal.cli.audit_options import Where
from partseal.demo.stage import Stage
from partseal.keys.authority.founding import create_home
from partseal.node import log_client
from tests.support.audit import served
from tests.support.network import TREATMENT, VERSION, Network, message, scan, task_of, text
from tests.support.policies import HOSPITAL
from tests.support.postgres import postgres_server
from tests.support.review import reviewing, signed_in

PATIENT = "MRN-4471"
NODES = ["core-gateway", "radiologist"]
VISIT = "0" * 32


@pytest.fixture(scope="module")
def founded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    policy = HOSPITAL.read_text().replace("principals:\n", "principals:\n  officer: {org: mercy, role: privacy}\n", 1)
    (folder / "policy.yaml").write_text(policy + "reviewers: org:mercy AND role:privacy\n")
    create_home(folder / "home", folder / "policy.yaml")
    return folder / "home"


class Fleet(Network):
    """`home` is only for the tests' own TLS. Nodes and the reviewer run from copies of their folders."""

    def folder(self, name):
        if not (path := self.home.parent / "machines" / name).exists():
            shutil.copytree(self.home / "principals" / name, path)
        return path

    async def start(self, name, *peers, **settings):
        home, self.home = self.home, self.folder(name)
        try:
            if peers:
                await self.gateway(name, *peers, **settings)
            else:
                await self.edge(name, **settings)
        finally:
            self.home = home

    async def stop(self, name):
        for each in (name, f"{name}-agent"):
            if each in self._stops:
                await super().stop(each)

    async def close(self):
        self.stop = super().stop
        await super().close()

    async def hospital(self, **settings):
        await self.start("radiologist", **settings)
        await self.start("core-gateway", "radiologist", audit=settings.get("audit"))
        return await self.send()

    async def send(self, patient=PATIENT):
        sent = message(text("hello"), scan(), metadata=TREATMENT | {"patient_id": patient})
        task_of(await self.plain("intake", "core-gateway").post("/to/radiologist/", json=sent))
        return sent["params"]["message"]["messageId"]

    def where(self, *peers, name="officer", log=None):
        return Where(self.folder(name), log, peers=[f"{each}={self.url(each)}" for each in peers])

    async def review(self, work, where=None):
        """Return what `work(logs)` gives, and the causes of the gaps by node. No authority runs, unless it is asked."""

        def run():
            with Logs((where or self.where("core-gateway")).sources(), tolerant=True, person="ana") as logs:
                found, self.coverage = work(logs), logs.coverage()
            return found, {gap.node: str(gap) for gap in self.coverage.gaps if gap.node != "authority"}

        return await asyncio.to_thread(run)

    async def verified(self, where=None, witnesses=None):
        def run():
            return [verify_log(source, witnesses) for source in (where or self.where("core-gateway")).sources()]

        return {report.node: report for report in await asyncio.to_thread(run)}

    async def command(self, *words):
        return await asyncio.to_thread(audit, *words)

    def change(self, name, sql):
        with closing(sqlite3.connect(self.folder(name) / "audit.db", isolation_level=None, timeout=60)) as database:
            database.execute(sql)

    def reads(self, name):
        return [each for each in entries_of(self.folder(name) / "audit.db", name) if each["event"] == "log-read"]


@pytest.fixture
async def fleet(founded, tmp_path):
    network = Fleet(shutil.copytree(founded, tmp_path / "home"))
    yield network
    await network.close()


def audit(*words):
    command = [sys.executable, "-m", "partseal", "audit", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=180)


def readers(logs, patient=PATIENT):
    return [each.reader for each in PatientReport(logs, Filter(patient=patient)).accesses("read")]


def everything(logs):
    return [*logs.oldest(Filter())]


def lying(change):
    """Return what stands in front of a node, and passes its answers to reviewers through `change(ask, answer)`."""

    def wrap(app):
        async def front(scope, receive, send):
            if scope.get("path") != questions.PATH:
                return await app(scope, receive, send)
            asked, answer = bytearray(), bytearray()

            async def receiving():
                asked.extend((event := await receive()).get("body", b""))
                return event

            async def keep(event):
                answer.extend(event.get("body", b""))

            await app(scope, receiving, keep)
            changed = change(json.loads(asked)["about"], json.loads(answer))
            await send({"type": "http.response.start", "status": 200, "headers": []})
            return await send({"type": "http.response.body", "body": json.dumps(changed).encode()})

        return front

    return wrap


async def test_one_address_finds_the_other_nodes_and_a_patients_readers(fleet):
    await fleet.hospital()
    await fleet.send("another")
    assert await fleet.review(readers) == (["radiologist"], {})
    assert fleet.coverage.covered == NODES and {"intake", "thumbnailer"} <= {*fleet.coverage.without_log}
    assert [gap.node for gap in fleet.coverage.gaps] == ["authority"]


async def test_each_search_is_recorded_at_the_node_and_the_patients_id_is_not_sent(fleet):
    sent = await fleet.hospital()
    fleet.seen["radiologist"].clear()
    await fleet.review(lambda logs: (readers(logs), [*logs.oldest(Filter(message=sent))]))
    reads = fleet.reads("radiologist")
    assert {(each["origin"], each["on_behalf_of"]) for each in reads} == {("officer", "ana")}
    digest = fleet.node("radiologist").audit.patient_digest(patient_token(PATIENT))
    assert {each["operation"] for each in reads if each.get("patient") == digest} == {"patient", "entries"}
    assert any(each["detail"].get("message") == sent for each in reads)
    assert PATIENT.encode() not in b"".join(fleet.seen["radiologist"])


async def test_pages_and_counts_give_what_the_log_holds_in_both_directions(fleet, monkeypatch):
    await fleet.hospital()
    monkeypatch.setattr(answers, "WINDOW", 1024)
    node = fleet.node("radiologist")
    entry = node._policy_entry("test")
    await asyncio.gather(
        *(node.audit.record(entry._replace(event="rare" if n % 700 == 0 else "x")) for n in range(2200))
    )
    held = entries_of(fleet.folder("radiologist") / "audit.db", "radiologist")

    def search(logs):
        for event in ("x", "rare"):
            wanted, due = Filter(node="radiologist", event=event), [each for each in held if each["event"] == event]
            assert [each.fields for each in logs.oldest(wanted)] == due
            assert [each.fields for each in logs.newest(wanted)] == due[::-1]
            assert sum(bar.allowed for bar in reports.over_time(logs, wanted)) == len(due)

    assert (await fleet.review(search))[1] == {}
    assert len(fleet.reads("radiologist")) == 5  # the head, and one search and one count of each event
    report = (await fleet.verified())["radiologist"]
    assert report.ok and report.signed > 2200


@pytest.mark.parametrize("shadow", [False, True])
async def test_only_a_reviewer_is_answered_and_a_refusal_is_recorded(fleet, shadow):
    await fleet.start("radiologist", shadow=shadow)
    found, gaps = await fleet.review(everything, fleet.where("radiologist", name="physician"))
    assert not found and "audit.reviewers" in gaps["radiologist"]
    assert {(each["origin"], each["decision"]) for each in fleet.reads("radiologist")} == {("physician", "deny")}


async def test_with_no_reviewers_in_the_policy_nobody_is_answered(fleet):
    policy = fleet.folder("radiologist") / "policy.yaml"
    policy.write_text(policy.read_text().partition("reviewers:")[0])
    await fleet.start("radiologist")
    assert "audit.reviewers" in (await fleet.review(everything, fleet.where("radiologist")))[1]["radiologist"]


async def test_a_reviewers_own_agent_cannot_read_its_log_without_a_certificate(fleet):
    await fleet.start("officer")
    node = fleet.node("officer")
    policy = node.policy.engine.policy
    with pytest.raises(Exception, match=r"audit\.reviewers"):
        await node.log_service.answer(policy.principal("officer"), False, None, policy, None)


@pytest.mark.parametrize(
    "about",
    [
        {"ask": "entries", "after": 0, "last": 1, "size": 1, "sql": "SELECT 1"},
        {"ask": "entries", "after": 0, "last": 1, "size": 1, "limit": 257},
        {"ask": "entries", "after": 0, "last": 2, "size": 1},
        {"ask": "entries", "after": 0, "last": 1, "size": 1, "where": {"any_of": [["P", "x"]]}},
        {"ask": "entries", "after": 0, "last": 1, "size": 1, "where": {"all_of": [["P", "x"], ["P", "y"]]}},
        {"ask": "patient", "token": VISIT, "id": PATIENT},
        {"ask": "counts", "where": {}, "start": 0, "step": 1},
        {"ask": "sql"},
    ],
    ids=["sql", "limit", "range", "any-patient", "two-patients", "token", "intervals", "unknown"],
)
async def test_a_question_out_of_bounds_is_refused(fleet, about):
    await fleet.start("radiologist")
    response = await fleet.plain("officer", "radiologist").post(questions.PATH, json={"visit": VISIT, "about": about})
    assert (response.status_code, response.json()["rule"]) == (400, "audit.question")


async def test_a_node_that_is_down_is_named_and_not_accused_of_silence(fleet):
    sent = await fleet.hospital()
    await fleet.stop("radiologist")
    assert "no answer" in (await fleet.review(readers))[1]["radiologist"]
    assert [each.kind for each in (await fleet.verified())["radiologist"].problems] == ["unreached"]
    traced = await fleet.command(
        "trace", sent, "--home", fleet.folder("officer"), "--peer", *fleet.where(NODES[0]).peers
    )
    assert traced.returncode == 1 and "NOT COVERED: radiologist" in traced.stderr
    assert "recorded nothing" not in " ".join(traced.stdout.split())


async def test_a_node_that_only_makes_calls_is_named(fleet):
    await fleet.hospital()
    task_of(await fleet.sealing("physician", "radiologist", "core-gateway").post("/", json=message(text("hi"))))
    assert [*(await fleet.review(everything))[1]] == ["physician"]


async def test_a_node_that_drips_its_answer_is_named_as_slow(fleet, monkeypatch):
    async def drip(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        while True:
            await send({"type": "http.response.body", "body": b" ", "more_body": True})
            await asyncio.sleep(0.02)

    monkeypatch.setattr(log_client, "ANSWER_TIMEOUT", 0.3)
    await fleet.serve("radiologist", drip, fleet.server_tls("radiologist"))
    assert "too slow" in (await fleet.review(everything, fleet.where("radiologist")))[1]["radiologist"]


async def test_another_principal_at_the_address_is_asked_nothing(fleet):
    await fleet.start("physician")
    where = Where(fleet.folder("officer"), peers=[f"radiologist={fleet.url('physician')}"])
    assert "another principal's" in (await fleet.review(readers, where))[1]["radiologist"]
    assert not fleet.seen["physician"]


async def test_an_altered_entry_is_left_out_and_named(fleet):
    await fleet.hospital()
    await fleet.review(everything)
    fleet.change("radiologist", "UPDATE entries SET body = replace(body, 'treatment', 'marketing') WHERE number = 2")
    found, gaps = await fleet.review(everything)
    assert "entry 2" in gaps["radiologist"] and found and not any(b"marketing" in each.body for each in found)
    assert [each.entry for each in (await fleet.verified())["radiologist"].problems] == [2]


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM entries WHERE number = 2",
        "DELETE FROM entries WHERE number = 1",
        "UPDATE entries SET terms = '' WHERE number = 2",
    ],
)
async def test_verify_finds_an_entry_that_a_search_would_miss(fleet, sql):
    await fleet.hospital()
    assert (await fleet.verified())["radiologist"].ok
    fleet.change("radiologist", sql)
    assert [each.entry for each in (await fleet.verified())["radiologist"].problems] == [int(sql[-1])]


def _forge(ask, answer):
    for entry in answer.get("entries", ()):
        entry["body"] = answer["entries"][0]["body"]
    return answer


def _resign(ask, answer):
    if ask["ask"] == "head":
        head = questions.Head.model_validate_json(json.dumps(answer))
        note = head.checkpoint.replace(b"\n", b"\n1", 1)
        return json.loads(head.model_copy(update={"checkpoint": note}).model_dump_json())
    return answer


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (_forge, "not what the node signed"),
        (_resign, "not signed by its key"),
        (lambda ask, answer: answer | {"entries": [], "rest": [ask.get("after"), ask.get("last")]}, "not asked for"),
        (lambda ask, answer: answer | {"entries": answer.get("entries", [])[:1] * 2}, "not asked for"),
        (lambda ask, answer: [], "cannot be read"),
    ],
    ids=["entry", "checkpoint", "endless", "twice", "nonsense"],
)
async def test_a_node_that_lies_is_named(fleet, change, said):
    await fleet.hospital(wrap=lying(change))
    assert said in (await fleet.review(everything))[1]["radiologist"]


async def test_an_earlier_checkpoint_is_not_taken_for_the_present_one(fleet):
    heads = {}
    await fleet.hospital(
        wrap=lying(lambda ask, answer: heads.setdefault(0, answer) if ask["ask"] == "head" else answer)
    )
    assert (await fleet.review(everything))[1] == {}
    assert "does not cover this query" in (await fleet.review(everything))[1]["radiologist"]


async def test_a_node_that_was_rolled_back_with_its_folder_is_named(fleet, tmp_path):
    folder = fleet.folder("radiologist")
    shutil.copytree(folder, tmp_path / "earlier")
    await fleet.hospital()
    await fleet.review(everything)
    await fleet.stop("radiologist")
    shutil.rmtree(folder)
    shutil.copytree(tmp_path / "earlier", folder)
    await fleet.start("radiologist")
    assert "rolled back" in (await fleet.review(everything))[1]["radiologist"]
    for _ in range(4):  # until it is longer than it was
        await fleet.send()
    said = (await fleet.review(everything))[1]["radiologist"]
    assert "rolled back" in said
    (fleet.folder("officer") / "reviewed" / said.rpartition("/")[2]).unlink()
    assert (await fleet.review(everything))[1] == {}


async def test_a_witness_finds_a_rollback_that_the_reviewer_never_saw(fleet, tmp_path):
    folder, witness = fleet.folder("radiologist"), Witness(tmp_path / "witness.db", Where(fleet.home).log_keys, "w")
    shutil.copytree(folder, tmp_path / "earlier")
    with served(witness_app(witness)) as url:
        where, witnesses = fleet.where("radiologist"), Witnesses([witness.verifier], [url])
        await fleet.hospital(witnesses=[url])
        await fleet.stop("radiologist")
        await fleet.start("radiologist")
        report = (await fleet.verified(where, witnesses))["radiologist"]
        assert report.ok and report.witnessed
        await fleet.stop("radiologist")
        for gone in (folder, fleet.folder("officer") / "reviewed"):
            shutil.rmtree(gone)
        shutil.copytree(tmp_path / "earlier", folder)
        await fleet.start("radiologist")
        assert [each.kind for each in (await fleet.verified(where, witnesses))["radiologist"].problems] == ["rewritten"]


async def test_a_database_that_is_down_hides_no_node_that_answers(fleet):
    await fleet.start("radiologist")
    url = fleet.url("database").replace("https://", "postgresql://")
    found, gaps = await fleet.review(everything, fleet.where("radiologist", log=[url]))
    assert {each.fields["node"] for each in found} == {"radiologist"} and "cannot connect" in gaps["physician"]


async def test_the_file_that_a_node_wrote_before_its_log_moved_is_searched_too(fleet, tmp_path):
    await fleet.hospital()
    await fleet.stop("radiologist")
    await fleet.start("radiologist", audit=tmp_path / "moved.db")
    await fleet.send()
    assert await fleet.review(readers) == (["radiologist"] * 2, {})


async def test_the_page_shows_the_fleet_and_each_node_records_the_person(fleet):
    sent = await fleet.hospital()

    def look():
        with reviewing(fleet.where("core-gateway").sources()) as url, signed_in(url) as client:
            return [client.get(path) for path in ("/", "/verification")]

    activity, verification = await asyncio.to_thread(look)
    assert sent in activity.text and "authority" in activity.text and verification.status_code == 200
    assert "user:dana" in {each.get("on_behalf_of") for each in fleet.reads("radiologist")}


async def test_a_proof_of_remote_entries_holds_offline(fleet):
    sent = await fleet.hospital()
    bundle, _ = await fleet.review(lambda logs: proofs.prove(logs, logs.oldest(Filter(message=sent))))
    proven = proofs.check(bundle, Where(fleet.home).log_keys())
    assert sorted({each.record.fields["node"] for each in proven}) == NODES


async def test_a_reviewers_folder_alone_never_gives_a_report_that_looks_complete(fleet):
    done = await fleet.command("patient", PATIENT, "--home", fleet.folder("officer"))
    assert done.returncode == 1 and "NOT COVERED: authority" in done.stderr and "radiologist" in done.stderr


async def test_a_node_that_was_reviewed_before_is_missed_when_its_address_is_not_given(fleet):
    await fleet.start("radiologist")
    await fleet.review(everything, fleet.where("radiologist"))
    assert [*(await fleet.review(everything, fleet.where()))[1]] == ["radiologist"]


async def test_a_log_from_before_patients_tokens_is_searched_by_the_id(fleet):
    [source] = Where(fleet.folder("radiologist")).at_hand()
    with source.log() as log:
        await log.record(Entry("policy-change", "allow", detail={"cause": "start", "shadow": False}))
        await log.record(
            Entry("decision", "allow", "old", patient_digest=patient_digests(source.digest_key, PATIENT)[1])
        )
    await fleet.start("radiologist")
    found, _ = await fleet.review(lambda logs: [*logs.oldest(Filter(patient=PATIENT))], fleet.where("radiologist"))
    assert [each.fields["message_id"] for each in found] == ["old"]


async def test_a_nodes_rate_limit_only_slows_a_review(fleet):
    await fleet.start("radiologist", limits={"rate": 4, "burst": 1})
    found, gaps = await fleet.review(everything, fleet.where("radiologist"))
    assert found and not gaps


def test_every_command_and_the_page_cover_a_gateway_the_middleware_and_the_authority(founded, tmp_path):
    with Stage(tmp_path, founded / "policy.yaml") as stage:
        intake, authority = stage.tls("intake"), stage.url("authority")
        own = {name: shutil.move(stage.home / "principals" / name, tmp_path / name) for name in (*NODES, "officer")}
        stage.start("authority", "partseal", "authority", "serve", "--home", stage.home, "--listen", authority[8:])
        stage.wait()
        stage.agent_with_middleware("radiologist", home=own["radiologist"], authority=authority)
        stage.gateway("core-gateway", home=own["core-gateway"], authority=authority, peers=stage.urls("radiologist"))
        stage.wait()
        sent = message(scan(), metadata=TREATMENT | {"patient_id": PATIENT})
        with httpx.Client(verify=intake, headers=VERSION, timeout=120, trust_env=False) as client:
            assert "result" in client.post(stage.url("core-gateway") + "/to/radiologist/", json=sent).json()
        settings = stage.settings("officer", home=own["officer"], peers=stage.urls("core-gateway"))

        def printed(*words):
            done = audit(*words, "--config", settings)
            assert done.returncode == 0, done.stdout + done.stderr
            assert words[0] == "verify" or "logs of: authority, core-gateway, officer, radiologist." in done.stderr
            return [json.loads(line) for line in done.stdout.splitlines()]

        assert len(printed("verify", "--json")[0]["logs"]) == 3
        assert [each["reader"] for each in printed("patient", PATIENT, "--json")] == ["radiologist"]
        message_id = sent["params"]["message"]["messageId"]
        assert len(printed("trace", message_id, "--json")[0]["steps"]) >= 2
        assert sorted({each["node"] for each in printed("export", "--message", message_id)} - {None}) == NODES
        assert printed("query", "--node", "authority", "--event", "log-read", "--json")[0]["origin"] == "officer"

        unasked = audit("patient", PATIENT, "--home", stage.home)
        assert unasked.returncode == 1 and all(f"NOT COVERED: {name}" in unasked.stderr for name in NODES)


async def test_a_shared_postgresql_is_checked_and_stands_in_for_a_node_that_is_down(fleet, monkeypatch):
    with postgres_server() as server:
        url = server.new_database()
        sent = await fleet.hospital(audit=url)
        both, alone = fleet.where("core-gateway", log=[url]), fleet.where(log=[url])

        def nodes(logs):
            return sorted({each.fields["node"] for each in logs.oldest(Filter(message=sent))})

        assert await fleet.review(readers, both) == (["radiologist"], {})
        await fleet.stop("radiologist")
        assert await fleet.review(nodes, both) == (NODES, {})
        assert "only the node itself" in (await fleet.review(readers, both))[1]["radiologist"]
        await fleet.stop("core-gateway")
        assert await fleet.review(nodes, alone) == (NODES, {})
        assert sorted(name for name, each in (await fleet.verified(alone)).items() if each.ok and each.signed) == NODES

        monkeypatch.setattr(remote, "SIGNING_WAIT", 0)
        with psycopg.connect(url, autocommit=True) as database:
            table = f"{schema_of('radiologist')}.entries"
            database.execute(f"UPDATE {table} SET body = (SELECT body FROM {table} WHERE number = 2) WHERE number = 3")
            table = f"{schema_of('core-gateway')}.entries"
            database.execute(
                f"INSERT INTO {table} SELECT (SELECT max(number) + 1 FROM {table}), time, terms, hash, tag, body"
                f" FROM {table} WHERE number = 2"
            )
        _, gaps = await fleet.review(everything, alone)
        assert "entry 3" in gaps["radiologist"] and "no checkpoint covers" in gaps["core-gateway"]
