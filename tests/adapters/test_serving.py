import http.client
import json
import os
import signal
import socket
import ssl
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.clinic import Certificate, calling_as, make_home
from tests.support.programs import ROOT, free_port, serving

GET = b"GET / HTTP/1.1\r\nhost: x\r\n\r\n"


class Node:
    def __init__(self, home, folder, **settings):
        self.folder, self.port, self.admin_port = folder, free_port(), free_port()
        self.context = calling_as(home, "alice")
        places = {"listen": f"127.0.0.1:{self.port}", "admin-listen": f"127.0.0.1:{self.admin_port}"}
        (folder / "node.json").write_text(json.dumps({"home": str(home), "as": "node", **places, **settings}))
        self.command = [sys.executable, "-m", "tests.support.served", folder / "node.json"]

    @contextmanager
    def running(self):
        with (
            (self.folder / "log").open("w") as log,
            serving(self.command, self.admin_port, cwd=ROOT, stderr=log) as self.process,
        ):
            yield self

    def fail_to_start(self):
        ended = subprocess.run(self.command, cwd=ROOT, capture_output=True, text=True, timeout=120)
        return ended.returncode, ended.stderr

    def connect(self, context=None):
        plain = socket.create_connection(("127.0.0.1", self.port), 60)
        return (context or self.context).wrap_socket(plain, server_hostname="127.0.0.1")

    def ask(self, request=GET, context=None):
        with self.connect(context) as connection:
            connection.sendall(request)
            return reply_on(connection)

    def admin(self, path):
        with socket.create_connection(("127.0.0.1", self.admin_port), 60) as connection:
            connection.sendall(f"GET {path} HTTP/1.1\r\n\r\n".encode())
            return reply_on(connection)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.admin("/metrics").body.decode())
        samples = [sample for family in families for sample in family.samples]
        return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())

    def log(self):
        return (self.folder / "log").read_text()

    def workers(self):
        return {each.pid for each in psutil.Process(self.process.pid).children() if is_alive(each.pid)}


def reply_on(connection):
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    reply.body = reply.read()
    return reply


def until(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def is_refused(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def rest_of(connection):
    received = b""
    with suppress(ConnectionError, ssl.SSLError):
        while chunk := connection.recv(2**20):
            received += chunk
    return received


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return make_home(tmp_path_factory.mktemp("serving"))


@pytest.fixture(scope="module")
def node(home, tmp_path_factory):
    with Node(home, tmp_path_factory.mktemp("node"), limits={"max-headers": 8192}).running() as running:
        yield running


def test_the_app_learns_who_is_calling_and_the_reply_names_no_server(node):
    reply = node.ask()
    assert json.loads(reply.body)["caller"] == "alice"
    assert sorted(name for name, _ in reply.getheaders()) == ["content-length", "date"]


def test_one_connection_carries_pipelined_calls(node):
    with node.connect() as connection:
        connection.sendall(GET * 2 + GET.replace(b"host", b"connection: close\r\nhost"))
        assert rest_of(connection).count(b'"alice"') == 3


def test_tls_1_2_is_refused(node, home):
    context = calling_as(home, "alice")
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    with pytest.raises((ssl.SSLError, ConnectionError)):
        node.connect(context)


@pytest.mark.parametrize("self_signed", [False, True])
def test_a_caller_without_a_certificate_from_the_ca_reaches_nothing(node, home, tmp_path, self_signed):
    context = calling_as(home, None)
    if self_signed:
        context.load_cert_chain(Certificate("spiffe://partseal.local/alice").save(tmp_path / "own.pem"))
    before = node.metric("partseal_connections_dropped_total", reason="handshake")
    with pytest.raises((ssl.SSLError, ConnectionError)):
        node.ask(context=context)
    until(lambda: node.metric("partseal_connections_dropped_total", reason="handshake") == before + 1)


def test_a_certificate_is_optional_once_an_issuer_is_configured(home, tmp_path):
    issuers = [{"url": "https://127.0.0.1:1", "audience": "node"}]
    with Node(home, tmp_path, identity={"issuers": issuers}).running() as node:
        assert json.loads(node.ask(context=calling_as(home, None)).body)["caller"] is None
        assert json.loads(node.ask().body)["caller"] == "alice"


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"GET / HTTP/1.1\r\nx: " + b"a" * 8000 + b"\r\n\r\n", 200),
        (b"POST / HTTP/1.1\r\ncontent-length: 50000\r\n\r\n" + b"a" * 50000, 200),
        (b"GET / HTTP/1.1\r\nx: " + b"a" * 9000 + b"\r\n\r\n", 431),
        (b"GET / HTTP/1.1\r\nnever-ends: " + b"a" * 9000, 431),
        (b"GET /" + b"a" * 9000 + b" HTTP/1.1\r\n\r\n", 431),
        (b"GET / HTTP/1.1\r\n" + b"a: b\r\n" * 1500 + b"\r\n", 431),
        (b"GET / HTTP/1.1\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n", 400),
        (b"CONNECT 127.0.0.1:1 HTTP/1.1\r\n\r\n", 400),
        (b"POST / HTTP/1.1\r\ncontent-length: 1\r\ntransfer-encoding: chunked\r\n\r\n0\r\n\r\n", 400),
        (b"\x00\x01\x02\r\n\r\n", 400),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_oversized_heads_upgrades_and_broken_http_are_refused(node, request_bytes, status):
    assert node.ask(request_bytes).status == status


def test_a_trailer_does_not_become_a_header(node):
    request = b"POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n1\r\na\r\n0\r\nx-client-cert: late\r\n\r\n"
    assert json.loads(node.ask(request).body)["headers"] == ["transfer-encoding"]


def test_a_crash_is_logged_without_its_text(node):
    reply = node.ask(b"GET /crash?canary HTTP/1.1\r\n\r\n")
    until(lambda: "ValueError" in node.log())
    assert reply.status == 500
    assert "canary" not in node.log() + reply.body.decode()
    assert all("time" in json.loads(line) for line in node.log().splitlines())


def test_the_admin_port_tells_alive_from_ready(node):
    assert [node.admin(path).status for path in ("/healthz", "/readyz", "/")] == [200, 200, 404]
    (node.folder / "unready").touch()
    assert [node.admin(path).status for path in ("/healthz", "/readyz")] == [200, 503]
    (node.folder / "unready").unlink()


def test_peers_that_keep_a_connection_waiting_are_dropped_but_a_slow_call_is_not(home, tmp_path):
    limits = {"header-timeout": 2, "idle-timeout": 2, "caller-timeout": 2}
    with Node(home, tmp_path, limits=limits).running() as node:
        connections = {}
        for kind, sent in {
            "patient": GET.replace(b"/", b"/wait", 1),
            "silent": b"",
            "slow": b"GET / HTTP/1.1\r\nx: ",
            "idle": GET,
            "deaf": GET.replace(b"/", b"/large", 1),
        }.items():
            connections[kind] = node.connect()
            connections[kind].sendall(sent)
        with socket.create_connection(("127.0.0.1", node.port), 60) as no_handshake:
            assert rest_of(no_handshake) == b""
        assert rest_of(connections["silent"]) == b""
        assert rest_of(connections["slow"]).startswith(b"HTTP/1.1 408")
        assert rest_of(connections["idle"]).count(b"HTTP/1.1") == 1
        until(lambda: node.metric("partseal_connections_dropped_total", reason="not-reading") == 1)
        assert len(rest_of(connections["deaf"])) < 24 * 2**20
        (tmp_path / "go").touch()
        assert reply_on(connections["patient"]).status == 200
        for connection in connections.values():
            connection.close()


def test_bare_connections_make_way_at_the_limit(home, tmp_path):
    with Node(home, tmp_path, limits={"max-connections": 8, "header-timeout": 600}).running() as node:
        with node.connect() as known, ExitStack() as opened:
            known.sendall(GET)
            assert reply_on(known).status == 200
            for _ in range(20):
                opened.enter_context(socket.create_connection(("127.0.0.1", node.port)))
            assert node.ask().status == 200
            known.sendall(GET)
            assert reply_on(known).status == 200
        assert node.metric("partseal_connections_dropped_total", reason="too-many") >= 13


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_lets_calls_finish_and_replies_leave(home, tmp_path, workers):
    node = Node(home, tmp_path, workers=workers, limits={"drain-timeout": 200})
    with node.running(), node.connect() as waiting, node.connect() as large, node.connect() as idle:
        waiting.sendall(GET.replace(b"/", b"/wait", 1))
        large.sendall(GET.replace(b"/", b"/large", 1))
        idle.sendall(GET)
        until(lambda: (tmp_path / "waiting").exists() and node.metric("partseal_calls_total") == 2)
        node.process.terminate()
        until(lambda: is_refused(node.port))
        if workers == 1:
            assert node.admin("/readyz").status == 503
        (tmp_path / "go").touch()
        assert reply_on(waiting).getheader("connection") == "close"
        time.sleep(0.3)  # the last call has ended, and only the unread reply keeps the node up
        assert len(reply_on(large).body) == 24 * 2**20
        assert node.process.wait(60) == 0
    assert len([*tmp_path.glob("stopped.*")]) == workers


def test_the_drain_has_an_end(home, tmp_path):
    with Node(home, tmp_path, limits={"drain-timeout": "200ms"}).running() as node, node.connect() as waiting:
        waiting.sendall(GET.replace(b"/", b"/wait", 1))
        until((tmp_path / "waiting").exists)
        node.process.terminate()
        assert node.process.wait(60) == 0
        assert "cut off" in node.log()
        assert len([*tmp_path.glob("stopped.*")]) == 1


def test_workers_share_their_counts_and_a_dead_one_is_replaced(home, tmp_path):
    with Node(home, tmp_path, workers=2).running() as node:
        first, second = node.workers()
        for paused, other in ((first, second), (second, first)):
            os.kill(paused, signal.SIGSTOP)
            try:
                until(lambda pid=paused: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
                assert [json.loads(node.ask().body)["pid"] for _ in range(3)] == [other] * 3
            finally:
                os.kill(paused, signal.SIGCONT)
        os.kill(first, signal.SIGKILL)
        until(lambda: len([*tmp_path.glob("started.*")]) == 3)
        assert len(node.workers() - {first}) == 2
        assert node.ask().status == 200
        assert node.metric("partseal_calls_total", operation="send", status="200") == 7
        assert node.metric("partseal_call_seconds_bucket", le="0.0025") == 7
        assert node.metric("partseal_worker_starts_total") == 3


def test_the_port_opens_once_all_workers_are_up_and_they_end_with_a_parent_that_is_killed(home, tmp_path):
    with Node(home, tmp_path, workers=3).running() as node:
        assert len([*tmp_path.glob("started.*")]) == 3
        workers = node.workers()
        node.process.kill()
        until(lambda: not any(map(is_alive, workers)))
    assert len(workers) == len([*tmp_path.glob("stopped.*")]) == 3


@pytest.mark.parametrize("workers", [1, 3])
def test_an_app_that_cannot_start_is_reported_once(home, tmp_path, workers):
    (tmp_path / "broken").touch()
    assert Node(home, tmp_path, workers=workers).fail_to_start() == (2, "policy.yaml:3:1: it is broken\n")


@pytest.mark.parametrize("setting", ["listen", "admin-listen"])
def test_a_busy_port_stops_the_start(home, tmp_path, node, setting):
    address = f"127.0.0.1:{node.port}"
    ended = Node(home, tmp_path, workers=2, **{setting: address}).fail_to_start()
    assert ended == (2, f"cannot listen on {address}: Address already in use\n")


def test_a_renewed_certificate_is_served_and_a_broken_one_is_not(home, tmp_path):
    root = Certificate(ca=True)
    old, new = (Certificate("spiffe://corp.example/node", issuer=root) for _ in range(2))
    (tmp_path / "ca.pem").write_text(root.pem)
    own = old.save(tmp_path / "own.pem")
    node = Node(home, tmp_path, identity={"ca": "ca.pem", "cert": "own.pem", "key": "own.pem"})
    node.context = ssl.create_default_context(cadata=root.pem)
    node.context.load_cert_chain(Certificate("spiffe://corp.example/bob", issuer=root).save(tmp_path / "bob.pem"))

    def served():
        with node.connect() as connection:
            return connection.getpeercert(binary_form=True)

    with node.running(), node.connect() as lasting:
        own.write_text(new.pem)
        until(lambda: "keeping the certificate" in node.log())
        assert served() == old.der
        new.save(own)
        until(lambda: served() == new.der)
        lasting.sendall(GET)
        assert json.loads(reply_on(lasting).body)["caller"] == "bob"

        (tmp_path / "next.pem").write_text(Certificate(ca=True).pem)
        (tmp_path / "next.pem").replace(tmp_path / "ca.pem")
        until(lambda: node.log().count("reloaded") == 2)
        with pytest.raises((ssl.SSLError, ConnectionError)):
            node.ask()
        lasting.sendall(GET)
        assert rest_of(lasting) == b""
