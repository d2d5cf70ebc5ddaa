"""A home, and every credential that an operator could give the probe, for the loopback servers that it is tested on."""

import asyncio
import base64
import hashlib
import time
import uuid
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID
from joserfc import jwk, jwt

from partseal.crypto.certificates import certificate_pem, new_key
from partseal.keys.authority import vault
from partseal.keys.authority.founding import create_home
from partseal.keys.home import Folder
from partseal.policy.engine import start_engine
from partseal.policy.language import load_policy
from partseal.probe import suite
from partseal.probe.credentials import Certificate, Credentials, Fault, Identity, read_certificate
from partseal.probe.minting import mint_faulty
from partseal.probe.trial import Settings, Trial
from tests.support.policies import HOSPITAL

FIRST, OTHER, SERVER = "intake", "billing", "radiologist"
ISSUER, KEY_ID, AUDIENCE = "https://issuer.example", "one", "https://agent.example"
REVOKED_SERIAL = 4711
MAX_BODY = 300_000


def b64(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def token_hash(token):
    return b64(hashlib.sha256(token.encode()).digest())


class Site:
    def __init__(self, folder):
        self.folder, self.home = folder, folder / "home"
        create_home(self.home, HOSPITAL)
        self.ca = vault.load(self.home, vault.wrapping_key(self.home)).ca
        self.policy = load_policy(self.home / "policy.yaml")
        self.issuer = jwk.ECKey.generate_key("P-256")
        self.server_keyring = Folder.find(self.home, SERVER).keyring()
        self.server_key = new_key()
        first, other = self._identity(FIRST), self._identity(OTHER)
        minted, faulty = mint_faulty(
            first.certificate.leaf, Certificate((self.ca.certificate,), self.ca.key), REVOKED_SERIAL
        )
        tokens = {
            Fault.EXPIRED_TOKEN: self.token(FIRST, first.dpop_key, exp=int(time.time()) - 3600),
            Fault.WRONG_AUDIENCE: self.token(FIRST, first.dpop_key, aud="https://elsewhere.example"),
        }
        keyring = Folder.find(self.home, FIRST).keyring()
        self.credentials = Credentials(first, other, (self.ca.certificate,), faulty, tokens, minted, keyring)

    def token(self, name, key, **claims):
        bound = {"jkt": jwk.ECKey.import_key(key).thumbprint()}
        now = int(time.time())
        usual = {"iss": ISSUER, "sub": name, "client_id": name, "aud": AUDIENCE, "jti": uuid.uuid4().hex, "cnf": bound}
        claims = {**usual, "iat": now - 7200, "exp": now + 7200, **claims}
        return jwt.encode({"alg": "ES256", "typ": "at+jwt", "kid": KEY_ID}, claims, self.issuer)

    def server_files(self, label, *, key=None, host="localhost", days=(-1, 1), signer=None):
        """Write a server's certificate and key to one file, and return its path."""
        key = key or self.server_key
        names = [x509.DNSName(host), x509.UniformResourceIdentifier(f"spiffe://partseal.local/{SERVER}")]
        start, end = (datetime.now(UTC) + timedelta(days=each) for each in days)
        subject = x509.Name.from_rfc4514_string("O=server")
        certificate = (
            x509.CertificateBuilder(self.ca.certificate.subject, subject, key.public_key(), 1, start, end)
            .add_extension(x509.SubjectAlternativeName(names), False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False)
            .sign(signer or self.ca.key, hashes.SHA256())
        )
        return self.write(f"{label}.pem", certificate_pem(certificate) + key_bytes(key))

    def write(self, name, content):
        (self.folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return self.folder / name

    def probe(self, url, *only, credentials=None, policy=None, **settings):
        """Run probes, and return the report."""

        async def run():
            engine = await start_engine(policy or self.policy)
            try:
                chosen = Settings(**{"seconds": 240, "max_body": MAX_BODY, **settings})
                return await suite.run(Trial(url, credentials or self.credentials, chosen, engine), suite.select(only))
            finally:
                await engine.close()

        return asyncio.run(run())

    def with_first(self, **changes):
        return replace(self.credentials, first=replace(self.credentials.first, **changes))

    def _identity(self, name):
        folder, key = Folder.find(self.home, name), ec.generate_private_key(ec.SECP256R1())
        return Identity(name, read_certificate(folder.cert, folder.key), self.token(name, key), key)


def key_bytes(key):
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def results(report):
    return {finding.probe.id: finding.result for finding in report.findings}


def with_result(report, *wanted):
    return {finding.probe.id: finding.evidence for finding in report.findings if finding.result in wanted}
