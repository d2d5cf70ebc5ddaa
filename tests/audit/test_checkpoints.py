from base64 import b64encode
from hashlib import sha256

import pytest
from cryptography.hazmat.primitives.asymmetric.mldsa import MLDSA44PrivateKey
from nacl.signing import SigningKey

from partseal.audit.checkpoints import COSIGNATURE, MAX_NOTE, SIGNATURE, Checkpoint, Verifier, origin_of
from partseal.cli.audit_options import witness_keys
from partseal.model.errors import Denied, InputError, Malformed
from tests.support.audit import verifier_of

KEY, OWN = SigningKey(bytes(32)), verifier_of("edge", bytes(32))
UNSIGNED = Checkpoint.unsigned(origin_of("edge"), 3, bytes(32))


def test_one_node_cannot_sign_for_anothers_log_under_its_own_name():
    other = verifier_of("other", bytes(32))
    signed = UNSIGNED._replace(origin=other.name).signed(KEY)
    with pytest.raises(Denied, match="not signed"):
        Checkpoint.parse(signed.to_bytes()).verified([other])


def test_a_witness_that_takes_a_logs_name_does_not_sign_for_it():
    with pytest.raises(Denied, match="not signed"):
        UNSIGNED.cosigned(OWN.name, KEY, 1).verified([OWN._replace(kind=COSIGNATURE)])


def test_a_logs_own_signature_is_no_cosignature():
    assert UNSIGNED.signed(KEY).cosigners([OWN]) == {}


def test_a_note_is_read_up_to_the_limit_of_its_size():
    def note(padding):
        return UNSIGNED._replace(text=UNSIGNED.text + "x" * padding + "\n").signed(KEY).to_bytes()

    room = MAX_NOTE - len(note(0))
    assert Checkpoint.parse(note(room)).verified([OWN]).size == 3
    with pytest.raises(Malformed):
        Checkpoint.parse(note(room + 1))


@pytest.mark.parametrize(("kind", "length"), [(2, 32), (SIGNATURE, 31), (COSIGNATURE, 33), (6, 32)])
def test_a_well_copied_key_of_another_type_or_size_is_refused(kind, length):
    with pytest.raises(InputError, match="only Ed25519"):
        Verifier.parse(str(Verifier("a", kind, bytes(length))))


def test_an_ml_dsa_witness_cosigns_the_specs_binary_message():
    secret = MLDSA44PrivateKey.from_seed_bytes(bytes(32))
    material = b"\x06" + secret.public_key().public_bytes_raw()
    key_id = sha256(b"w.example\n" + material).digest()[:4]
    witness = Verifier.parse(f"w.example+{key_id.hex()}+{b64encode(material).decode()}")
    when = (1_700_000_000).to_bytes(8)
    message = b"subtree/v1\n\0\x09w.example" + when + b"\x13partseal/audit/edge" + (3).to_bytes(16) + bytes(32)
    signature = key_id + when + secret.sign(message)

    def read(checkpoint, value=signature):
        return Checkpoint.parse(checkpoint._replace(signatures=[("w.example", value)]).to_bytes())

    assert witness_keys([str(witness)], None) == [witness]
    assert read(UNSIGNED).cosigners([witness]) == {"w.example": 1_700_000_000}
    for forged in (
        read(Checkpoint.unsigned(UNSIGNED.origin, 4, bytes(32))),
        read(Checkpoint.unsigned(UNSIGNED.origin, 3, b"x" * 32)),
        read(Checkpoint.unsigned("x" * 256, 3, bytes(32))),
        read(UNSIGNED, key_id + bytes(8) + signature[12:]),
        read(UNSIGNED, signature[:9]),
    ):
        with pytest.raises(Denied, match="does not hold"):
            forged.cosigners([witness])
