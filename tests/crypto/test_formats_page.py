"""A second reader that follows docs/formats.md step by step, and takes nothing from partseal but the formula parser."""

import hmac
import json
import re
import struct
from hashlib import sha256, shake_256
from io import BytesIO
from pathlib import Path

import cbor2
import pytest
from cryptography.hazmat.primitives import hashes, hpke
from cryptography.hazmat.primitives.asymmetric import ed25519, mlkem, x25519
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand
from py_arkworks_bls12381 import GT, G1Point, G2Point, Scalar

from partseal.crypto.envelope import Envelope
from partseal.crypto.live import Frame
from partseal.model.formula import parse
from partseal.model.part import Part
from tests.support.sealing import seal
from tests.support.sealing_vectors import FOLDER, sealers

INDEX = json.loads((FOLDER / "vectors.json").read_text())
KEYS = INDEX["keys"]["principals"]
PAGE = " ".join((Path(__file__).parents[2] / "docs" / "formats.md").read_text().split())
HOME = FOLDER.parent / "keys" / "home"
G1, G2 = G1Point.from_compressed_bytes, G2Point.from_compressed_bytes


def digest(domain, data):
    return sha256(b"partseal/v1 " + domain.encode() + b"\0" + data).digest()


def check_signature(name, domain, payload, signature):
    public = ed25519.Ed25519PrivateKey.from_private_bytes(bytes.fromhex(KEYS[name]["signing_seed"])).public_key()
    public.verify(signature, b"\0partseal" + bytes([len(domain)]) + domain.encode() + payload)


def unwrap(name, wrapped, info):
    return unwrap_with(bytes.fromhex(KEYS[name]["recipient_seed"]), wrapped, info)


def unwrap_with(seed, wrapped, info):
    halves = mlkem.MLKEM768PrivateKey.from_seed_bytes(seed[:64]), x25519.X25519PrivateKey.from_private_bytes(seed[64:])
    suite = hpke.Suite(hpke.KEM.MLKEM768_X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)
    return suite.decrypt(wrapped, hpke.MLKEM768X25519PrivateKey(*halves), info=info)


def hash_to_g1(text, kind):
    return G1Point.hash_to_curve(text.encode(), f"PARTSEAL-V01-{kind}-with-BLS12381G1_XMD:SHA-256_SSWU_RO_".encode())


def walk(formula, share, scalars, held):
    """Yield each leaf's attribute, its share, and whether a key for `held` uses it."""
    if formula.operator == "atom":
        yield formula.attribute, share, formula.attribute in held
    elif formula.operator == "and":
        drawn = [next(scalars) for _ in formula.operands[1:]]
        for operand, each in zip(formula.operands, [*drawn, share - sum(drawn, Scalar(0))], strict=True):
            yield from walk(operand, each, scalars, held)
    else:
        chosen = next((operand for operand in formula.operands if operand.satisfied_by(held)), None)
        for operand in formula.operands:
            yield from walk(operand, share, scalars, held if operand is chosen else set())


def formula_secret(text, epoch, context, data):
    _, root, blind, pairs = cbor2.loads(bytes.fromhex(KEYS["radiologist"]["attribute_keys"][0]))
    held = dict(pairs)

    def leaves(share, last, scalars):
        found = [*walk(parse(text), share, scalars, set(held)), (f"epoch {epoch}", last, True)]
        return [(*leaf, [each[0] for each in found[:place]].count(leaf[0])) for place, leaf in enumerate(found)]

    layout = leaves(Scalar(0), Scalar(0), iter(lambda: Scalar(0), "never"))
    first = len(data) - 48 * len(layout)
    g2s = [G2(data[start : start + 96]) for start in range(32, first, 96)]
    g1s = [G1(data[start : start + 48]) for start in range(first, len(data), 48)]
    blinding = GT.pairing(G1(root), g2s[0])
    for point, (attribute, _, used, occurrence) in zip(g1s, layout, strict=True):
        if used:
            blinding *= GT.pairing(-point, G2(blind)) * GT.pairing(G1(held[attribute]), g2s[1 + occurrence])
    seed = bytes(a ^ b for a, b in zip(data[:32], digest("fabeo mask", bytes.fromhex(str(blinding))), strict=True))

    element = cbor2.loads(bytes.fromhex(INDEX["keys"]["authority_key"]))[1]
    bound = cbor2.dumps([digest("authority", element), text, epoch, context, seed])
    stream = BytesIO(shake_256(digest("fabeo scalars", bound)).digest(64 * 200))
    scalars = map(Scalar.from_be_bytes_mod_order, iter(lambda: stream.read(64), b""))
    s, *t = (next(scalars) for _ in g2s)
    share = next(scalars)
    assert g2s == [G2Point() * each for each in (s, *t)]
    assert g1s == [
        hash_to_g1("", "BASE") * each + hash_to_g1(attribute, "ATTRIBUTE") * t[occurrence]
        for attribute, each, _, occurrence in leaves(share, s - share, scalars)
    ]
    return digest("fabeo secret", bound)


def secret_of(encapsulation):
    *terms, for_formula, for_recipient = cbor2.loads(encapsulation)
    context = digest("encapsulation terms", cbor2.dumps(terms))
    halves = formula_secret(terms[2], terms[1], context, for_formula) if terms[2] else b""
    halves += unwrap(terms[3], for_recipient, context) if terms[3] else b""
    extracted = hmac.digest(digest("encapsulation", encapsulation), halves, "sha256")
    return hmac.digest(extracted, b"partseal/v1 secret\x01", "sha256")


def decrypt(encapsulation, header, body):
    secret = secret_of(encapsulation)
    key = hmac.digest(secret, b"partseal/v1 part key" + digest("header", header) + b"\x01", "sha256")

    info = b"c2sp.org/chunked-encryption@v1+AEAD_AES_256_GCM\0" + body[:24] + b"partseal/v1 body"
    derived = HKDFExpand(hashes.SHA512(), 76, info).derive(key)
    assert derived[44:] == body[24:56]
    chunks = enumerate(body[start : start + 16400] for start in range(56, len(body), 16400))
    nonce = int.from_bytes(derived[32:44])
    return b"".join(AESGCM(derived[:32]).decrypt((nonce ^ n).to_bytes(12), chunk, None) for n, chunk in chunks)


def part_id(header, size, body_size, body_digest):
    return digest("statement", digest("header", header) + size.to_bytes(8) + body_size.to_bytes(8) + body_digest)


def read(data):
    stream = BytesIO(data)
    assert stream.read(9) == b"partseal\x01"

    def block():
        return stream.read(int.from_bytes(stream.read(4)))

    encapsulation, header, pieces = block(), block(), [block()]
    while len(pieces[-1]) == 1 << 20:
        pieces.append(block())
    body = b"".join(pieces)
    size, _, _, signature, handovers = cbor2.loads(block())
    fields = cbor2.loads(header)
    previous = identity = part_id(header, size, len(body), sha256(body).digest())
    check_signature(fields[3] or fields[2], "statement", identity, signature)
    for *terms, signature in handovers:
        previous = digest("handover", previous + cbor2.dumps(terms))
        check_signature(terms[1], "handover", previous, signature)

    plain = decrypt(encapsulation, header, body) if encapsulation else body
    end = 4 + int.from_bytes(plain[:4])
    kind, media_type, filename, metadata = cbor2.loads(plain[4:end])
    content = plain[end + -end % 32 :].rstrip(b"\0").removesuffix(b"\x80")
    return identity, {
        "kind": ["text", "raw", "url", "data"][kind],
        "content": sha256(content).hexdigest(),
        "media_type": media_type,
        "filename": filename,
        "metadata": metadata and json.loads(metadata),
    }


@pytest.mark.parametrize("name", [name for name, expected in INDEX["vectors"].items() if "part" in expected])
def test_it_opens_each_good_vector(name):
    expected = INDEX["vectors"][name]
    assert read((FOLDER / name).read_bytes()) == (bytes.fromhex(expected["id"]), expected["part"])


def test_it_opens_a_body_of_several_pieces_that_is_sealed_today():
    content = bytes(range(256)) * 9000
    envelope = seal(Part("raw", content), by=sealers(INDEX["keys"])["intake"], end_to_end="radiologist")
    assert read(envelope.to_bytes())[1]["content"] == sha256(content).hexdigest()


def test_it_opens_the_sample_of_a_live_frame_as_partseal_does():
    stored, frame = ((FOLDER.parents[1] / "v2" / name).read_bytes() for name in ("live.sealed", "live.frame"))
    first, identity = Envelope.from_bytes(stored), read(stored)[0]
    assert struct.unpack(">BIIQQQ", frame[:33]) == (0x81, len(frame) - 97, 704, 4, 3, 1000 * INDEX["now"])
    check_signature("intake", "frame", digest("frame", identity + frame[:-64]), frame[-64:])
    info = b"partseal/v1 frame key" + digest("header", first.signed.header)
    key = hmac.digest(secret_of(first.encapsulation.encoded), info + b"\x01", "sha256")
    content = AESGCM(key).decrypt((4).to_bytes(12), frame[33:-64], identity)[32:].rstrip(b"\0").removesuffix(b"\x80")
    opened = sealers(INDEX["keys"])["radiologist"].frame_opener(first).open(Frame.from_bytes(frame))
    assert opened == Part("raw", content, "audio/pcm") and content == bytes(range(160)) * 4


def test_it_verifies_the_packets_chain_and_redeems_its_permit():
    data = (FOLDER / "two-hops.packet").read_bytes()
    end = 9 + int.from_bytes(data[1:5])
    manifest, chain, _, parts, [[_, permit]] = cbor2.loads(data[9:end])
    manifest[3] = cbor2.loads(parts[0][1][0][0])[5]
    manifest[8] = digest("skeleton", data[end : end + int.from_bytes(data[5:9])])
    for index, [head] in parts:
        manifest[9][index] = part_id(*head[:4])
    previous = digest("manifest", cbor2.dumps(manifest))
    for hop, key_id, signature in chain:
        previous = digest("hop", previous + cbor2.dumps([hop, key_id]))
        check_signature(hop[0], "hop", previous, signature)
    assert previous.hex() == INDEX["vectors"]["two-hops.packet"]["chain"]

    _, terms, wrapped, signature = cbor2.loads(permit)
    check_signature("intake", "permit", digest("permit", digest("wrapped key", wrapped) + terms), signature)
    key = unwrap("thumbnailer", wrapped, digest("permit terms", terms))
    assert key.hex() == INDEX["vectors"]["attachment.sealed"]["key"]


def said(pattern):
    return re.search(pattern, PAGE).groups()


def named(pattern, values):
    """Give an array's items the names that the page lists for them."""
    return dict(zip(said(pattern)[0].split(", "), values, strict=True))


def record(path):
    return cbor2.loads((HOME / path).read_bytes())[2]


def roster():
    return cbor2.loads(record("roster.cbor")["body"])[2]


def test_the_canonical_grant_opens_a_stored_grant_whose_keys_are_listed_by_era_id():
    grant, secrets = record("principals/billing/grant.cbor"), record("principals/billing/secrets.cbor")
    kind, version, fields = said(r'\*\*canonical grant\*\*.*?`cbor\(\["(.*?)", (\d), \{(.*?)\}\]\)`')
    values = {key: (grant | {"h''": b""})[value] for key, value in re.findall(r'"(\w+)": ([^,]+)', fields)}
    key_list = unwrap_with(secrets["recipient"][-1], grant["wrapped"], cbor2.dumps([kind, int(version), values]))

    length, source = said(r"An era's \*\*id\*\* is the first (\d+) bytes of the SHA-256 of the `(.*?)`")
    eras = [named(r"`eras` lists them, oldest first, each as `\[(.*?)\]`", era) for era in roster()["eras"]]
    assert set(cbor2.loads(key_list)[2]["keys"]) == {sha256(era[source]).digest()[: int(length)] for era in eras}
    signer = ed25519.Ed25519PublicKey.from_public_bytes(eras[-1]["roster key"])
    signer.verify(record("roster.cbor")["signature"], b"\0partseal\6roster" + record("roster.cbor")["body"])


def test_the_members_map_holds_each_principals_public_keys():
    layout = r"`members`\*\* is a map from each principal's name, as text, to `\[(.*?)\]`"
    members = {name: named(layout, member) for name, member in roster()["members"].items()}
    assert "authority" in members
    assert [name for name, member in members.items() if member["revoked"] is True] == ["leaver"]

    billing, secrets = members["billing"], record("principals/billing/secrets.cbor")
    grant = record("principals/billing/grant.cbor")
    public = ed25519.Ed25519PrivateKey.from_private_bytes(secrets["signing"][-1]).public_key().public_bytes_raw()
    newest = named(r"`signing keys` has a `\[(.*?)\]`", billing["signing keys"][-1])
    assert newest == {"public Ed25519 key": public, "enrolment": billing["enrolment"]}
    assert sha256(billing["recipient key"]).digest()[:4] == grant["key_id"]
    assert "localhost" in billing["hosts"] and billing["changed"] <= grant["version"]
