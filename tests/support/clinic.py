"""A small HOME, and certificates from a CA that is not partseal's, for tests of serving and identity."""

import ssl
import time
from contextlib import contextmanager
from datetime import UTC, datetime
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from partseal.crypto.certificates import certificate_pem, key_pem, new_key
from partseal.crypto.signing import SigningKey
from partseal.identity import Authenticator
from partseal.keys.authority.founding import create_home
from partseal.keys.home import Folder
from partseal.model.errors import Refused
from partseal.policy.language import load_policy
from partseal.settings.config import load_config

POLICY = """
version: 1
principals:
  node: {org: mercy}
  alice: {org: mercy, role: intake}
  bob: {org: mercy, role: billing}
  front: {org: mercy, zone: edge}
modalities:
  text: {match: {media: text/*}}
"""
BOTH_USES = (ExtendedKeyUsageOID.CLIENT_AUTH, ExtendedKeyUsageOID.SERVER_AUTH)


def make_home(folder):
    (folder / "clinic.yaml").write_text(POLICY)
    create_home(folder / "home", folder / "clinic.yaml")
    return folder / "home"


def der_of(home, name):
    return Folder.find(home, name).certificate().public_bytes(Encoding.DER)


def pem_of(home, name):
    return Folder.find(home, name).cert.read_text()


def calling_as(home, name):
    context = ssl.create_default_context(cafile=home / "ca.pem")
    if name:
        folder = Folder.find(home, name)
        context.load_cert_chain(folder.cert, folder.key)
    return context


class Certificate:
    """Self-signed without an issuer."""

    def __init__(self, *uris, issuer=None, ca=False, life=86400, uses=BOTH_USES, hosts=()):
        self.key = new_key()
        self.name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"test {x509.random_serial_number()}")])
        signer, now = issuer or self, time.time()
        names = [
            *map(x509.UniformResourceIdentifier, uris),
            x509.IPAddress(ip_address("127.0.0.1")),
            *map(x509.DNSName, hosts),
        ]
        builder = (
            x509.CertificateBuilder(signer.name, self.name, self.key.public_key(), x509.random_serial_number())
            .not_valid_before(datetime.fromtimestamp(now - 60, UTC))
            .not_valid_after(datetime.fromtimestamp(now + life, UTC))
            .add_extension(x509.BasicConstraints(ca=ca, path_length=None), critical=True)
            .add_extension(x509.KeyUsage(not ca, False, False, False, False, ca, ca, False, False), critical=True)
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(self.key.public_key()), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.key.public_key()), critical=False)
        )
        if not ca:
            builder = builder.add_extension(x509.ExtendedKeyUsage(uses), critical=False)
        certificate = builder.sign(signer.key, hashes.SHA256())
        self.pem = certificate_pem(certificate).decode()
        self.der = certificate.public_bytes(Encoding.DER)

    def save(self, path):
        """Write the certificate and its key to one file."""
        path.write_bytes(self.pem.encode() + key_pem(self.key))
        return path


class Door:
    """The authenticator of `node`, under these identity settings."""

    URL = "https://node.example/rest/message:send"

    def __init__(self, home, store=None, **identity):
        folder = Folder.find(home, "node")
        self.config = load_config(home=home, name="node", identity=identity)
        self.authenticator = Authenticator(self.config, folder, store)
        self.policy, self.roster = load_policy(folder.policy), folder.roster()

    async def knock(self, certificate=None, now=None, **headers):
        return await self.authenticator.authenticate(
            method="POST",
            url=self.URL,
            headers=headers,
            certificate=certificate,
            policy=self.policy,
            roster=self.roster,
            now=now or time.time(),
        )

    def revoke(self, name=None, serial=0):
        contents, key = self.roster.contents, SigningKey(bytes(32))
        self.roster = contents._replace(
            eras=(contents.eras[0]._replace(roster_key=key.public),),
            members={each: member._replace(revoked=each == name) for each, member in contents.members.items()},
            revoked_certificates=frozenset([serial]),
        ).signed_by(key)


@contextmanager
def refused(rule, cause=None):
    with pytest.raises(Refused, match=cause) as raised:
        yield
    assert (raised.value.rule, raised.value.status) == (rule, 503 if rule.endswith("unavailable") else 401)
