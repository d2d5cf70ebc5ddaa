"""`audit stream` against a receiver on loopback, which reads OTLP with OpenTelemetry's own definitions."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from google.protobuf.json_format import Parse
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from partseal.cli.audit_options import Where
from partseal.keys.authority.founding import create_home
from tests.support.audit import fill, numbered, sql, wait_until


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["content-length"]))
        if self.path == "/v1/logs":
            (logs,) = Parse(body, ExportLogsServiceRequest()).resource_logs
            events = [json.loads(each.body.string_value) for each in logs.scope_logs[0].log_records]
        else:
            events = [*map(json.loads, body.splitlines())]
        status, answer = (413, b"") if len(events) > server.most else server.answer
        server.tries.append(self.headers)
        server.events += events if (status, answer) == (200, b"{}") else []
        self.send_response_only(status)
        self.end_headers()
        self.wfile.write(answer)


@pytest.fixture
def siem():
    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.events, server.tries, server.answer, server.most = [], [], (200, b"{}"), 10**6
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.messages = lambda: [each["message_id"] for each in server.events if each["message_id"]]
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def edge(tmp_path):
    (tmp_path / "policy.yaml").write_text("modalities: {text: {match: {media: text/*}}}\nprincipals: {edge: {}}\n")
    create_home(tmp_path / "home", tmp_path / "policy.yaml")
    return next(each for each in Where(tmp_path / "home").sources() if each.node == "edge")


@pytest.fixture
def words(tmp_path, siem, edge):
    places = ("--home", tmp_path / "home", "--position", tmp_path / "sent.json")
    return ["audit", "stream", *map(str, places), "--to", f"{siem.url}/v1/logs"]


def names(first, last):
    return [f"m{number}" for number in range(first, last + 1)]


def test_entries_go_as_they_are_written_and_none_is_lost_to_an_outage_or_a_kill(partseal, words, siem, edge):
    fill(edge, numbered(600))
    with subprocess.Popen([sys.executable, "-m", "partseal", *words], stderr=subprocess.DEVNULL) as running:
        try:
            wait_until(lambda: len(siem.messages()) == 600)
            assert "another `audit stream`" in partseal(*words, "--once").err
            siem.answer, tries = (503, b""), len(siem.tries)
            fill(edge, numbered(5, 601))
            wait_until(lambda: len(siem.tries) > tries)
            siem.answer = 200, b"{}"
            wait_until(lambda: len(siem.messages()) == 605)
        finally:
            running.kill()
    fill(edge, numbered(5, 606))
    assert partseal(*words, "--once").code == 0
    assert [*dict.fromkeys(siem.messages())] == names(1, 610) and siem.messages().count("m600") == 1
    assert [each["operation"] for each in siem.events if each["event"] == "log-read"] == ["stream"] * 2


@pytest.mark.parametrize("answer", [(401, b""), (302, b""), (200, b'{"partialSuccess": {"rejectedLogRecords": "1"}}')])
def test_what_a_receiver_does_not_take_is_sent_again(partseal, words, siem, edge, answer):
    fill(edge, numbered(3))
    siem.answer = answer
    assert partseal(*words, "--once").code == 1
    siem.answer = 200, b"{}"
    assert partseal(*words, "--once").code == 0 and siem.messages() == names(1, 3)


def test_a_batch_that_is_too_large_is_split(partseal, words, siem, edge):
    fill(edge, numbered(20))
    siem.most = 3
    assert partseal(*words, "--once").code == 0 and siem.messages() == names(1, 20)


@pytest.mark.parametrize(
    ("change", "said", "then"),
    [
        ("UPDATE entries SET body = '[]' WHERE number = 5", "entry 5 is damaged", ["m4", "m6"]),
        ("DELETE FROM entries WHERE number <= 5", "entries 4 to 5 were pruned", ["m6"]),
        ("DELETE FROM entries WHERE number > 2", "replaced or cut short", names(1, 2)),
        ("UPDATE entries SET hash = x'00' WHERE number = 3", "replaced or cut short", names(1, 6)),
    ],
)
def test_what_cannot_be_sent_is_reported_and_the_rest_goes(partseal, words, siem, edge, change, said, then):
    fill(edge, numbered(3))
    partseal(*words, "--once")
    fill(edge, numbered(3, 4))
    sql(edge, change)
    assert partseal(*words, "--once").code == 0 and siem.messages()[3:] == then
    assert [said in each["detail"]["cause"] for each in siem.events if each["event"] == "log-gap"] == [True]


def test_ocsf_goes_with_the_headers_of_a_file_that_windows_saved(partseal, words, siem, edge, tmp_path):
    fill(edge, numbered(2))
    (tmp_path / "headers").write_text("# ours\r\nAuthorization: Splunk s3cret \r\n", encoding="utf-16")
    assert partseal(*words[:-1], siem.url, "--once", "--format", "OCSF", "--headers", tmp_path / "headers").code == 0
    assert {each["authorization"] for each in siem.tries} == {"Splunk s3cret"}
    assert [each["metadata"]["correlation_uid"] for each in siem.events if "resources" in each] == names(1, 2)
    (tmp_path / "headers").write_text("s3cret")
    ran = partseal(*words, "--once", "--headers", tmp_path / "headers")
    assert ran.code == 2 and "headers:1" in ran.err and "s3cret" not in ran.err


def test_entries_leave_the_machine_only_over_tls(partseal, words):
    assert "https://" in partseal(*words[:-1], "http://siem.invalid", "--once").err


def test_a_position_of_version_1_is_taken_up(partseal, words, siem, edge, tmp_path):
    fill(edge, numbered(3))
    [(digest,)] = sql(edge, "SELECT hash FROM entries WHERE number = 2")
    (tmp_path / "sent.json").write_text(json.dumps({"version": 1, "logs": {"edge in audit.db": [2, digest.hex()]}}))
    assert partseal(*words, "--once").code == 0 and siem.messages() == ["m3"]
