"""A chain that a proxy passes on gets the verdict that a TLS handshake gives it."""

import ssl
import subprocess
import time
from contextlib import suppress

import pytest
from cryptography import x509

from partseal.identity import tls
from partseal.identity.chains import verified_until
from partseal.model.errors import Unauthenticated
from tests.support.clinic import Certificate
from tests.support.programs import program

CA = "basicConstraints=critical,CA:true\nkeyUsage=critical,keyCertSign\n"
LEAF = "subjectAltName=URI:spiffe://corp.example/alice\n"
P256 = "ec -pkeyopt ec_paramgen_curve:P-256"

# Each case changes a root, an intermediate or a leaf: its extensions, its key, or the digest that it is signed with.
ACCEPTED = {
    "usual": {},
    "no keyUsage": {"root": "basicConstraints=critical,CA:true", "middle": "basicConstraints=critical,CA:true"},
    "basicConstraints not critical": {"root": "basicConstraints=CA:true", "middle": "basicConstraints=CA:true"},
    "within URI constraints": {"middle": CA + "nameConstraints=critical,permitted;URI:corp.example"},
    "Ed25519": {"root key": "ed25519", "middle key": "ed25519", "leaf key": "ed25519"},
    "root signs itself with SHA-1": {"root digest": "-sha1"},
    "CA for clients": {"middle": CA + "extendedKeyUsage=clientAuth"},
    "Netscape client": {"leaf": LEAF + "nsCertType=client"},
}
REFUSED = {
    "outside URI constraints": {"middle": CA + "nameConstraints=critical,permitted;URI:other.example"},
    "no CA": {"middle": "basicConstraints=CA:false"},
    "CA may not sign": {"middle": "basicConstraints=CA:true\nkeyUsage=cRLSign"},
    "path too long": {"root": "basicConstraints=CA:true,pathlen:0"},
    "unknown critical extension": {"leaf": LEAF + "1.2.3.4=critical,ASN1:NULL"},
    "leaf for servers": {"leaf": LEAF + "extendedKeyUsage=serverAuth"},
    "leaf for any use": {"leaf": LEAF + "extendedKeyUsage=anyExtendedKeyUsage"},
    "CA for servers": {"middle": CA + "extendedKeyUsage=serverAuth"},
    "root for servers": {"root": CA + "extendedKeyUsage=serverAuth"},
    "leaf may not sign": {"leaf": LEAF + "keyUsage=keyEncipherment"},
    "Netscape server": {"leaf": LEAF + "nsCertType=server"},
    "short RSA key": {"root key": "rsa:1024"},
    "small curve": {"middle key": "ec -pkeyopt ec_paramgen_curve:P-192"},
    "SHA-1": {"leaf digest": "-sha1"},
}


def make_chain(folder, case):
    signer = []
    for name, usual in (("root", CA), ("middle", CA), ("leaf", LEAF)):
        (folder / "cnf").write_text(f"[req]\ndistinguished_name=dn\n[dn]\n[own]\n{case.get(name, usual)}\n")
        options = f"-newkey {case.get(f'{name} key', P256)} {case.get(f'{name} digest', '')} -subj /CN={name}"
        files = f"-config cnf -extensions own -keyout {name}.key -out {name}.pem"
        command = [program("openssl"), "req", "-x509", "-noenc", *options.split(), *files.split(), *signer]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        signer = ["-CA", f"{name}.pem", "-CAkey", f"{name}.key"]
    (folder / "chain.pem").write_text((folder / "leaf.pem").read_text() + (folder / "middle.pem").read_text())


def passes_a_handshake(folder):
    own = Certificate().save(folder / "server.pem")
    server = tls.context_of(ssl.PROTOCOL_TLS_SERVER, tls.Files(own, own, folder / "root.pem"))
    server.verify_mode = ssl.CERT_REQUIRED
    client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    client.check_hostname, client.verify_mode = False, ssl.CERT_NONE
    client.set_ciphers("DEFAULT:@SECLEVEL=0")  # so that it offers a weak chain
    client.load_cert_chain(folder / "chain.pem", folder / "leaf.key")
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    calling, serving = client.wrap_bio(down, up), server.wrap_bio(up, down, server_side=True)
    try:
        for end in (calling, serving) * 3:
            with suppress(ssl.SSLWantReadError):
                end.do_handshake()
    except ssl.SSLCertVerificationError:
        return False
    return bool(serving.getpeercert())


def passes_behind_a_proxy(folder):
    chain = x509.load_pem_x509_certificates((folder / "chain.pem").read_bytes())
    try:
        return verified_until(chain, folder / "root.pem", time.time() + 1) > time.time()
    except Unauthenticated:
        return False


@pytest.mark.parametrize("name", ACCEPTED | REFUSED)
def test_both_ways_give_one_verdict(tmp_path, name):
    make_chain(tmp_path, (ACCEPTED | REFUSED)[name])
    assert passes_a_handshake(tmp_path) == passes_behind_a_proxy(tmp_path) == (name in ACCEPTED)
