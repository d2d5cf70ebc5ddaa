"""A node and a verifier, facing a witness that answers as it likes."""

import gzip
import select
import socket
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from nacl.signing import SigningKey

from partseal.audit.backends import open_store
from partseal.audit.checkpoints import MAX_NOTE, Checkpoint, origin_of
from partseal.audit.cosigning import Cosigning, cosign, last_witnessed, witness_url
from partseal.model.errors import BadUpstream, Denied, InputError
from tests.support.audit import fill, numbered, source_at, sql
from tests.support.clinic import Certificate


@contextmanager
def answering(status, body=b"", context=None, encoding="identity"):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.do_GET()

        def do_GET(self):
            self.send_response(status)
            self.send_header("content-length", str(len(body)))
            self.send_header("content-encoding", encoding)
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"{'https' if context else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture
def source(tmp_path):
    made = source_at(tmp_path / "audit.db")
    fill(made, numbered(3))
    return made


def offer(source, url):
    with open_store(source.location, source.node, write=True) as store:
        return cosign(store, url)


@pytest.mark.parametrize(
    ("status", "body"),
    [(500, b""), (409, b"2\n"), (409, b"-1\n"), (409, b"many\n"), (409, b"9" * 5000)],
    ids=["failure", "endless conflict", "negative size", "no size", "huge size"],
)
def test_a_witnesss_refusal_is_not_kept_as_a_cosignature(source, status, body):
    with answering(status, body) as url, pytest.raises(BadUpstream, match=f"answered {status}"):
        offer(source, url)
    assert sql(source, "SELECT * FROM cosigned") == []


def test_a_log_that_lost_its_checkpoints_offers_nothing(source):
    sql(source, "DELETE FROM checkpoints")
    with answering(200) as url, pytest.raises(Denied, match=r"audit\.rolled-back"):
        offer(source, url)


@pytest.mark.parametrize("status", [204, 403, 500])
def test_a_witness_that_fails_is_not_taken_for_one_that_never_saw_the_log(status):
    with answering(status) as url, pytest.raises(BadUpstream, match=f"answered {status}"):
        last_witnessed(url, origin_of("edge"))


def test_an_answer_is_read_only_up_to_a_limit():
    with answering(404, bytes(MAX_NOTE + 1)) as url, pytest.raises(BadUpstream, match="too long"):
        last_witnessed(url, origin_of("edge"))


def test_an_https_witness_needs_a_trusted_certificate(tmp_path, monkeypatch):
    root, context = Certificate(ca=True), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(Certificate(issuer=root).save(tmp_path / "witness.pem"))
    monkeypatch.setenv("no_proxy", "*")
    with answering(404, context=context) as url:
        with pytest.raises(BadUpstream, match=r"witness\.unreachable"):
            last_witnessed(url, origin_of("edge"))
        monkeypatch.setenv("SSL_CERT_FILE", str(root.save(tmp_path / "ca.pem")))
        assert last_witnessed(url, origin_of("edge")) is None


@pytest.mark.parametrize(
    "text", ["w.example", "ftp://w.example", "https:///log", "https://w.example:0", "https://a:b@w.example", "http://["]
)
def test_a_witness_is_a_web_address_without_credentials(text):
    assert witness_url(" https://w.example:8443/log/ ") == "https://w.example:8443/log"
    with pytest.raises(InputError):
        witness_url(text)


def test_a_witness_may_be_behind_a_proxy_that_compresses():
    checkpoint = Checkpoint.unsigned(origin_of("edge"), 3, bytes(32)).signed(SigningKey(bytes(32)))
    with answering(200, gzip.compress(checkpoint.to_bytes()), encoding="gzip") as url:
        assert last_witnessed(url, origin_of("edge")) == checkpoint


@pytest.mark.parametrize(
    ("encoding", "body", "cause"),
    [
        ("gzip", gzip.compress(bytes(MAX_NOTE + 1)), "too long"),
        ("gzip, gzip", gzip.compress(gzip.compress(b"")), "other than gzip"),
        ("gzip", b"not compressed", "DecodingError"),
    ],
    ids=["large", "twice", "damaged"],
)
def test_a_compressed_answer_is_bounded_too(encoding, body, cause):
    with answering(404, body, encoding=encoding) as url, pytest.raises(BadUpstream, match=cause):
        last_witnessed(url, origin_of("edge"))


@contextmanager
def tunnelling_to(port):
    """A proxy that joins every CONNECT to one loopback port, and lists what it was asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            asked.append(self.path)
            self.send_response(200)
            self.end_headers()
            with socket.create_connection(("127.0.0.1", port)) as far:
                other = {far: self.connection, self.connection: far}
                while data := (ready := select.select(other, [], [])[0][0]).recv(65536):
                    other[ready].sendall(data)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()


def test_an_https_witness_is_reached_through_https_proxy_unless_it_is_on_loopback(tmp_path, monkeypatch):
    root, context = Certificate(ca=True), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(Certificate(issuer=root, hosts=["witness.example"]).save(tmp_path / "witness.pem"))
    monkeypatch.setenv("SSL_CERT_FILE", str(root.save(tmp_path / "ca.pem")))
    with answering(404, context=context) as url, tunnelling_to(int(url.rpartition(":")[2])) as (proxy, asked):
        monkeypatch.setenv("https_proxy", proxy)
        monkeypatch.setenv("no_proxy", "elsewhere.example,10.0.0.0/8")
        assert last_witnessed(url, origin_of("edge")) is None
        assert asked == []
        assert last_witnessed("https://witness.example", origin_of("edge")) is None
        assert asked == ["witness.example:443"]


@pytest.mark.parametrize(
    ("variable", "value"), [("https_proxy", "ftp://me:hunter2@127.0.0.1:1"), ("SSL_CERT_FILE", "/dev/null/ca.pem")]
)
def test_a_setting_that_no_witness_can_be_reached_with_stops_the_start(tmp_path, monkeypatch, variable, value):
    monkeypatch.setenv("no_proxy", "elsewhere.example")
    monkeypatch.setenv(variable, value)
    with pytest.raises(InputError, match=variable.upper()) as refused:
        Cosigning(tmp_path / "audit.db", "edge", ["https://witness.example"])
    assert "hunter2" not in str(refused.value)
