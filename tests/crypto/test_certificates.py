import json
import re
import socket
import ssl
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store
from hypothesis import given
from hypothesis import strategies as st

from partseal.crypto import certificates
from partseal.crypto.certificates import CertificateAuthority, check_host, spiffe_id, spiffe_name
from partseal.model.errors import InputError, Unauthenticated
from partseal.model.formula import fold
from tests.support.programs import free_port, program, serving

NAME = "放射線科医"
URI = spiffe_id("partseal.local", NAME)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")
    ca, key = CertificateAuthority.create("partseal.local", time.time()), certificates.new_key()
    leaf = ca.issue(NAME, key.public_key(), now=time.time(), life=3600, series=(1 << 63) - 1)
    (folder / "ca.pem").write_bytes(certificates.certificate_pem(ca.certificate))
    (folder / "cert.pem").write_bytes(certificates.certificate_pem(leaf))
    (folder / "key.pem").write_bytes(certificates.key_pem(key))
    return folder


def strict(files, side):
    context = ssl.SSLContext(side)
    context.verify_mode = ssl.CERT_REQUIRED
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.load_verify_locations(files / "ca.pem")
    context.load_cert_chain(files / "cert.pem", files / "key.pem")
    return context


@pytest.fixture
def upstream(files):
    """The port of a strict Python server that answers with its client's SPIFFE id."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = dict(self.connection.getpeercert()["subjectAltName"])["URI"].encode()
            self.wfile.write(
                b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
            )

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = strict(files, ssl.PROTOCOL_TLS_SERVER).wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield server.server_port
        server.shutdown()


def fetched(files, port, host="127.0.0.1"):
    context = strict(files, ssl.PROTOCOL_TLS_CLIENT)
    return httpx.get(f"https://{host}:{port}/", verify=context, trust_env=False, timeout=60).text


@given(st.text(min_size=1, max_size=60).map(fold).filter(lambda name: fold(name) == name))
def test_any_name_has_a_valid_spiffe_id_that_reads_back(name):
    uri = spiffe_id("partseal.local", name)
    assert re.fullmatch(r"spiffe://partseal\.local(/(?!\.\.?(/|$))[a-z0-9._-]+)+", uri)
    assert spiffe_name(uri) == ("partseal.local", name)


def test_a_plain_name_stands_in_its_id_as_it_is():
    assert spiffe_id("partseal.local", "core-gateway") == "spiffe://partseal.local/core-gateway"
    assert spiffe_name("spiffe://mesh/ns/Prod/sa/billing") == ("mesh", "ns/prod/sa/billing")
    assert spiffe_name(spiffe_id("mesh", "utf8/61")) == ("mesh", "utf8/61")


@pytest.mark.parametrize(
    "uri",
    [
        *(f"spiffe://d{path}" for path in ("", "/", "/a/", "/a/../b", "/%61", "/a?b", "/a#b", ":1/a", "/a\n", "/ä")),
        *(f"spiffe://d/utf8/{spelt}" for spelt in ("61", "C3A4", "c384", "ff", "c3a")),
        "https://d/a",
        "spiffe://u@d/a",
    ],
)
def test_other_spellings_name_nobody(uri):
    with pytest.raises(Unauthenticated):
        spiffe_name(uri)


def test_hosts_are_put_in_the_form_that_certificates_hold():
    given_hosts = ["Keys.Example.org.", "bücher.example", "0:0::1", "10.0.0.1"]
    assert [*map(check_host, given_hosts)] == ["keys.example.org", "xn--bcher-kva.example", "::1", "10.0.0.1"]
    for host in ("", "*.example.org", "a b", "host:443", "https://host", "10.0.0.256", "a..b", "a" * 64):
        with pytest.raises(InputError):
            check_host(host)


def test_a_certificate_never_outlives_its_ca():
    ca = CertificateAuthority.create("d", time.time() - certificates.CA_LIFE + 100)
    leaf = ca.issue("a", certificates.new_key().public_key(), now=time.time(), life=10**6)
    assert leaf.not_valid_after_utc == ca.certificate.not_valid_after_utc
    with pytest.raises(InputError, match="expired"):
        ca.issue("a", leaf.public_key(), now=time.time() + 200, life=10**6)


def test_the_web_pki_profile_accepts_it_for_both_uses(files):
    ca, leaf = (x509.load_pem_x509_certificate((files / name).read_bytes()) for name in ("ca.pem", "cert.pem"))
    policy = PolicyBuilder().store(Store([ca]))
    assert policy.build_server_verifier(x509.DNSName("localhost")).verify(leaf, []) == [leaf, ca]
    assert x509.UniformResourceIdentifier(URI) in policy.build_client_verifier().verify(leaf, []).subjects


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_strict_python_accepts_it_at_both_ends(files, upstream, host):
    assert fetched(files, upstream, host) == URI


def test_it_is_not_good_for_another_host(files, upstream):
    with socket.create_connection(("127.0.0.1", upstream)) as plain, pytest.raises(ssl.SSLCertVerificationError):
        strict(files, ssl.PROTOCOL_TLS_CLIENT).wrap_socket(plain, server_hostname="other.test")


def test_node_accepts_it_at_both_ends(files, upstream):
    port = free_port()
    script = f"""
        const https = require("https"), read = name => require("fs").readFileSync(name + ".pem");
        const tls = {{ca: read("ca"), cert: read("cert"), key: read("key"), rejectUnauthorized: true}};
        https.createServer({{...tls, requestCert: true}}, (_, reply) =>
            https.get({{...tls, host: "127.0.0.1", port: {upstream}}}, answer => answer.pipe(reply))
        ).listen({port}, "127.0.0.1");
    """
    with serving([program("node"), "-e", script], port, cwd=files):
        assert fetched(files, port) == URI


def test_nginx_accepts_it_at_both_ends(files, upstream, tmp_path):
    port = free_port()
    paths = "".join(f"{kind}_temp_path {tmp_path};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (tmp_path / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid {tmp_path}/pid; events {{}}
        http {{ access_log off; {paths} server {{
            listen 127.0.0.1:{port} ssl; ssl_protocols TLSv1.3;
            ssl_certificate {files}/cert.pem; ssl_certificate_key {files}/key.pem;
            ssl_client_certificate {files}/ca.pem; ssl_verify_client on;
            location / {{
                proxy_pass https://127.0.0.1:{upstream}; proxy_ssl_protocols TLSv1.3; proxy_ssl_name localhost;
                proxy_ssl_certificate {files}/cert.pem; proxy_ssl_certificate_key {files}/key.pem;
                proxy_ssl_trusted_certificate {files}/ca.pem; proxy_ssl_verify on;
        }} }} }}
    """)
    with serving([program("nginx"), "-e", "stderr", "-c", tmp_path / "nginx.conf"], port):
        assert fetched(files, port) == URI


def test_envoy_accepts_it_at_both_ends(files, upstream, tmp_path):
    port = free_port()
    kinds = "type.googleapis.com/envoy.extensions."
    common = {
        "tls_params": {"tls_minimum_protocol_version": "TLSv1_3", "tls_maximum_protocol_version": "TLSv1_3"},
        "tls_certificates": [
            {"certificate_chain": {"filename": f"{files}/cert.pem"}, "private_key": {"filename": f"{files}/key.pem"}}
        ],
        "validation_context": {
            "trusted_ca": {"filename": f"{files}/ca.pem"},
            "match_typed_subject_alt_names": [{"san_type": "URI", "matcher": {"exact": URI}}],
        },
    }

    def tls(side, **more):
        typed = {"@type": f"{kinds}transport_sockets.tls.v3.{side}TlsContext", "common_tls_context": common, **more}
        return {"name": "envoy.transport_sockets.tls", "typed_config": typed}

    def at(number):
        return {"socket_address": {"address": "127.0.0.1", "port_value": number}}

    proxy = {"@type": f"{kinds}filters.network.tcp_proxy.v3.TcpProxy", "stat_prefix": "tcp", "cluster": "up"}
    chain = {
        "filters": [{"name": "envoy.filters.network.tcp_proxy", "typed_config": proxy}],
        "transport_socket": tls("Downstream", require_client_certificate=True),
    }
    endpoints = {"cluster_name": "up", "endpoints": [{"lb_endpoints": [{"endpoint": {"address": at(upstream)}}]}]}
    resources = {
        "listeners": [{"address": at(port), "filter_chains": [chain]}],
        "clusters": [{"name": "up", "load_assignment": endpoints, "transport_socket": tls("Upstream")}],
    }
    (tmp_path / "envoy.json").write_text(json.dumps({"static_resources": resources}))
    command = [program("envoy"), "-c", tmp_path / "envoy.json", "--concurrency", "1", "--disable-hot-restart"]
    with serving(command, port, stderr=subprocess.DEVNULL):
        assert fetched(files, port) == URI
