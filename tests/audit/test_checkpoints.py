import pytest
from nacl.signing import SigningKey

from partseal.audit.checkpoints import COSIGNATURE, MAX_NOTE, SIGNATURE, Checkpoint, Verifier, origin_of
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


@pytest.mark.parametrize(("kind", "length"), [(2, 32), (SIGNATURE, 31), (COSIGNATURE, 33)])
def test_a_well_copied_key_that_is_not_ed25519_is_refused(kind, length):
    with pytest.raises(InputError, match="only Ed25519"):
        Verifier.parse(str(Verifier("a", kind, bytes(length))))
