import cbor2
import pytest
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from partseal.crypto.certificates import new_key
from partseal.crypto.enrolment import KeyRequest, key_request
from partseal.crypto.keyring import Secrets
from partseal.crypto.records import pack
from partseal.model.errors import InputError

SECRETS, TLS = Secrets.generate("billing"), new_key()
FIELDS = cbor2.loads(cbor2.loads(key_request(SECRETS, now=7, tls=TLS))[2]["body"])[2]


def request(proofs=None, **changes):
    """Return a request that its sender signed, whatever is in it."""
    body = pack("key request body", FIELDS | changes)
    signature = SECRETS.signing[0].sign(b"key-request", body)
    true = {"by_signer": signature, "by_signing": signature, "by_tls": TLS.sign(body, ec.ECDSA(hashes.SHA256()))}
    return pack("key request", {"body": body, **true, **(proofs or {})})


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("name", b"billing"),
        ("name", ["billing"]),
        ("issued", float("nan")),
        ("issued", "7"),
        ("signer", bytes(31)),
        ("signing", bytes(33)),
        ("recipient", FIELDS["recipient"][:-1]),
        ("tls", b"\x04" + bytes(64)),
    ],
)
def test_a_signed_request_with_a_field_of_the_wrong_shape_is_refused(field, value):
    assert KeyRequest.from_bytes(request())[:2] == ("billing", 7)
    with pytest.raises(InputError, match="damaged"):
        KeyRequest.from_bytes(request(**{field: value}))


@pytest.mark.parametrize("proof", ["by_signer", "by_signing", "by_tls"])
@pytest.mark.parametrize("value", [None, ""])
def test_a_request_whose_proof_is_left_blank_is_refused(proof, value):
    with pytest.raises(InputError, match="damaged"):
        KeyRequest.from_bytes(request({proof: value}))
