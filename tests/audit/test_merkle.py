import json
from base64 import b64decode
from hashlib import sha256

import pytest
from nacl.signing import SigningKey

from partseal.audit import merkle
from partseal.audit.backends import open_store
from partseal.audit.checkpoints import COSIGNATURE, Checkpoint, Verifier
from partseal.audit.store import BLOCK
from partseal.audit.tree import Tree
from partseal.model.errors import Denied, InputError, Malformed
from tests.support.audit import fill, numbered, sql, verifier_of


def by_definition(leaves):
    if len(leaves) <= 1:
        return leaves[0] if leaves else sha256().digest()
    half = 1
    while half * 2 < len(leaves):
        half *= 2
    return sha256(b"\1" + by_definition(leaves[:half]) + by_definition(leaves[half:])).digest()


def refused(check, *arguments):
    try:
        check(*arguments)
    except Denied:
        return True
    return False


def vectors(shared, name):
    cases = [json.loads(line) for line in (shared / "vectors" / name).read_text().splitlines()]
    assert len(cases) == 98
    return [(case, [b64decode(each) for each in case["proof"] or ()]) for case in cases]


def test_the_inclusion_vectors_pass(shared):
    for case, proof in vectors(shared, "merkle-inclusion.jsonl"):
        given = b64decode(case["leafHash"]), case["leafIdx"], case["treeSize"], proof, b64decode(case["root"])
        assert refused(merkle.verify_inclusion, *given) == case["wantErr"], case


def test_the_consistency_vectors_pass(shared):
    for case, proof in vectors(shared, "merkle-consistency.jsonl"):
        given = case["size1"], b64decode(case["root1"]), case["size2"], b64decode(case["root2"]), proof
        assert refused(merkle.verify_consistency, *given) == case["wantErr"], case


def test_another_logs_checkpoints_verify_and_have_our_roots(shared):
    log = json.loads((shared / "vectors" / "checkpoints.json").read_text())
    key, leaves = Verifier.parse(log["verifier_key"]), [merkle.leaf_hash(each.encode()) for each in log["entries"]]
    assert (str(key), len(log["checkpoints"])) == (log["verifier_key"], 16)
    for size, note in enumerate(log["checkpoints"]):
        checkpoint = Checkpoint.parse(note.encode()).verified([key])
        assert (checkpoint.size, checkpoint.root) == (size, merkle.root_of(b"".join(leaves[:size])))
        assert checkpoint.to_bytes() == note.encode()


def test_stored_trees_give_the_roots_and_proofs_of_the_definition(source):
    for count in (5, BLOCK - 5, 1, 3 * BLOCK + 70):
        fill(source, numbered(count))
    leaves = [
        merkle.leaf_hash(body) for (body,) in sql(source, "SELECT CAST(body AS {bytes}) FROM entries ORDER BY number")
    ]
    sizes = (1, 2, 3, 7, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK, 3 * BLOCK, 3 * BLOCK + 9, 4 * BLOCK, len(leaves))
    roots = {size: by_definition(leaves[:size]) for size in sizes}
    with open_store(source.location, source.node) as store:
        tree = Tree(store)
        assert {size: tree.subtree(0, size) for size in sizes} == roots
        for old, new in ((old, new) for old in sizes for new in sizes[4::2] if old <= new):
            proof = merkle.consistency_proof(tree.subtree, old, new)
            assert not refused(merkle.verify_consistency, old, roots[old], new, roots[new], proof)
            proof = merkle.inclusion_proof(tree.subtree, old - 1, new)
            assert not refused(merkle.verify_inclusion, leaves[old - 1], old - 1, new, proof, roots[new])


KEY = SigningKey(bytes(32))
SIGNED = Checkpoint.unsigned("partseal/audit/edge", 3, bytes(32)).signed(KEY)


def test_a_checkpoint_needs_a_good_signature_by_its_own_log():
    own = verifier_of("edge", bytes(32))
    assert SIGNED.signed(SigningKey.generate()).verified([own]) == SIGNED
    for keys in ([], [verifier_of("other", bytes(32))], [verifier_of("edge", bytes(range(32)))]):
        with pytest.raises(Denied, match="not signed"):
            SIGNED.verified(keys)
    with pytest.raises(Denied, match="does not hold"):
        Checkpoint.parse(SIGNED.to_bytes().replace(b"\n3\n", b"\n4\n")).verified([own])


def test_a_cosignature_signs_the_message_of_the_specification():
    name, value = SIGNED.cosigned("w.example", KEY, 1679315147).signatures[-1]
    assert (name, value[:4]) == ("w.example", sha256(b"w.example\n\4" + bytes(KEY.verify_key)).digest()[:4])
    assert value[4:12] == (1679315147).to_bytes(8, "big")
    assert KEY.verify_key.verify(b"cosignature/v1\ntime 1679315147\n" + SIGNED.text.encode(), value[12:])
    redated = SIGNED._replace(signatures=((name, value[:11] + b"\0" + value[12:]),))
    with pytest.raises(Denied):
        redated.cosigners([Verifier("w.example", COSIGNATURE, bytes(KEY.verify_key))])


@pytest.mark.parametrize(
    "change", [(b"\n3\n", b"\n03\n"), (b"\n3\n", b"\n-3\n"), (b"\n\n", b"\n"), (b"\n", b"\r\n"), (b"edge", b"\xff")]
)
def test_a_misspelt_checkpoint_is_malformed(change):
    with pytest.raises(Malformed):
        Checkpoint.parse(SIGNED.to_bytes().replace(*change))


@pytest.mark.parametrize("text", ["", "a+b", "a+00000000+AQ==", str(verifier_of("a", bytes(32))).replace("/a+", "/b+")])
def test_a_miscopied_verifier_key_is_refused(text):
    with pytest.raises(InputError):
        Verifier.parse(text)
