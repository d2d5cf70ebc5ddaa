"""The frozen vectors of the sealed formats, and how they were made.

`python -m tests.support.sealing_vectors FOLDER` writes a new set, with new keys. The set in tests/samples/v1/sealing is
never replaced: every later release must read it.
"""

import json
import sys
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

import cbor2

from partseal.crypto import encapsulation, fabeo
from partseal.crypto.envelope import detach
from partseal.crypto.keyring import Keyring, Secrets
from partseal.crypto.manifest import Entry, Hop
from partseal.crypto.packet import extend_packet, proof_of
from partseal.crypto.recipient import RecipientKey
from partseal.crypto.roster import Contents, Era, Member
from partseal.crypto.sealer import Sealer
from partseal.crypto.signing import SigningKey
from partseal.model.formula import parse
from partseal.model.label import Label
from partseal.model.part import Part
from tests.support.sealing import LABEL, NOW, forged, framed, output_of, packet_of, permit_for, seal, sealer

FOLDER = Path(__file__).parents[1] / "samples" / "v1" / "sealing"
NAMES = ("intake", "gateway", "radiologist", "billing", "thumbnailer")


def sealers(keys):
    """Return a Sealer for each principal in a set of vectors, from the raw keys alone."""
    secrets = {
        name: Secrets(
            name,
            (SigningKey(bytes.fromhex(each["signing_seed"])),),
            (RecipientKey(bytes.fromhex(each["recipient_seed"])),),
            bytes(32),
        )
        for name, each in keys["principals"].items()
    }
    members = {
        name: Member(signing=((each.signing[0].public, 0),), recipient=each.recipient[0].public)
        for name, each in secrets.items()
    }
    roster_key = SigningKey(bytes(32))
    era = Era(roster_key.public, b"", bytes.fromhex(keys["authority_key"]), 1)
    roster = Contents("partseal.local", 1, 0, None, 1, (era,), members, frozenset()).signed_by(roster_key)
    held = {
        name: {era.id: [fabeo.AttributeKey.from_bytes(bytes.fromhex(key)) for key in each["attribute_keys"]]}
        for name, each in keys["principals"].items()
    }
    return {name: Sealer(Keyring(each, roster, held[name])) for name, each in secrets.items()}


def _keys():
    keyrings = {name: sealer(name).keyring for name in NAMES}
    roster = keyrings["intake"].roster
    principals = {
        name: {
            "signing_seed": keyring.signing.seed.hex(),
            "recipient_seed": keyring.secrets.recipient[0].seed.hex(),
            "attribute_keys": [key.to_bytes().hex() for key in keyring.attribute_keys(roster.authority, 1)],
        }
        for name, keyring in keyrings.items()
    }
    return {"authority_key": roster.authority_key(roster.authority).to_bytes().hex(), "principals": principals}


def _with_point(envelope, by, point):
    """Return the envelope, properly signed, with another point as its epoch's leaf."""
    fields = cbor2.loads(envelope.encapsulation.encoded)
    fields[5] = fields[5][:-48] + point
    return forged(replace(envelope, encapsulation=encapsulation.decode(cbor2.dumps(fields))), by)


def _vectors():
    intake, node, reader = sealer("intake"), sealer("gateway"), sealer("radiologist")
    repeating = parse("(org:mercy AND role:billing) OR (role:radiologist AND (org:mercy OR role:billing))")
    long = Part("raw", bytes(range(256)) * 130)
    note, scan = seal(by=intake), seal(long, by=intake)
    face = seal(Part("raw", b"face"), by=intake, region_kinds=("face",))
    photo = seal(by=intake, attachments=(face,))
    permit = permit_for(photo, intake)
    public = Part("data", {"camera": 7, "open": True})
    clear = seal(public, by=intake, formula=None, label=Label(signed=True))
    relayed = seal(by=intake, to=("gateway",))
    output = output_of(photo, permit, attachments=(face,))
    good = {
        "formula": note,
        "repeated-attributes": seal(formula=repeating),
        "three-chunks": scan,
        "empty-file": seal(Part("raw", b""), to=()),
        "end-to-end": seal(formula=None, end_to_end="radiologist"),
        "formula-and-recipient": seal(end_to_end="radiologist"),
        "clear": clear,
        "attachment": photo,
        "handover": node.hand_over(relayed, "gateway", ("radiologist",)),
        "receipt": output,
    }
    swapped = scan.body[:56] + scan.body[16456:32856] + scan.body[56:16456] + scan.body[32856:]
    stolen = node.hand_over(forged(note, None, to=("gateway",)), "gateway", ("radiologist",)).handovers
    bad = {
        "another-reader": (seal(formula=parse("role:billing")), "part.unopenable"),
        "another-recipient": (seal(end_to_end="billing"), "part.unopenable"),
        "changed-body": (replace(note, body=note.body[:-1] + bytes([note.body[-1] ^ 1])), "part.tampered"),
        "reordered-chunks-signed": (forged(scan, intake, body=swapped), "part.unopenable"),
        "lowered-label": (forged(note, None, label=LABEL._replace(confidentiality="low")), "signature.invalid"),
        "forged-origin": (forged(note, None, origin="billing"), "signature.invalid"),
        "another-signers-ciphertext": (forged(note, node, origin="gateway", signer="gateway"), "part.unopenable"),
        "handover-by-a-stranger": (replace(note, handovers=stolen), "part.not-yours"),
        "identity-point": (_with_point(note, intake, b"\xc0" + bytes(47)), "part.unopenable"),
        "off-curve-point": (_with_point(note, intake, b"\x80" + (1).to_bytes(47)), "part.unopenable"),
        "receipt-of-another-transformer": (output_of(photo, permit, by=node), "transform.not-permitted"),
    }
    for name, envelope in good.items():
        part = reader.open(envelope)
        expected = {**part._asdict(), "content": sha256(part.as_bytes()).hexdigest()}
        said = {"label": envelope.statement.label.as_dict(), "origin": envelope.statement.origin}
        key = reader.part_key(envelope).hex() if envelope.sealed else None
        yield f"{name}.sealed", envelope.to_bytes(), {"id": envelope.id.hex(), "key": key, **said, "part": expected}
    for name, (envelope, rule) in bad.items():
        yield f"{name}.sealed", envelope.to_bytes(), {"refused": rule}
    yield "truncated.sealed", note.to_bytes()[:-1], {"refused": "format.malformed"}
    yield "trailing-byte.sealed", note.to_bytes() + b"\0", {"refused": "format.malformed"}
    yield "version-2.sealed", b"partseal\x02" + note.to_bytes()[9:], {"refused": "format.version"}
    yield "huge-header.sealed", b"partseal\x01" + bytes(4) + (1 << 20).to_bytes(4), {"refused": "format.too-large"}

    entries = (Entry(photo.id), Entry(clear.id), Entry(notice="node.caches"))
    first = packet_of(photo, clear, hop=Hop("intake", "gateway"), permits={0: permit}, entries=entries)
    whole = extend_packet(node.keyring, first, Hop("gateway", "radiologist"))
    erased = replace(whole, hops=whole.hops[1:], links=whole.links[1:])
    yield "two-hops.packet", framed(whole), {"id": whole.manifest_id.hex(), "chain": whole.chain_id.hex()}
    yield "erased-hop.packet", framed(erased), {"refused": "signature.invalid"}
    yield "dropped-part.packet", framed(replace(whole, envelopes={0: (photo,)})), {"refused": "message.tampered"}
    yield "attachment.permit", permit.to_bytes(), {"id": permit.id.hex()}
    yield "clear.proof", detach(clear).encode(), {"id": clear.id.hex()}
    yield "two-hops.proof", proof_of(whole).encode(), {"id": whole.manifest_id.hex()}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    index = {}
    for file, data, expected in _vectors():
        (folder / file).write_bytes(data)
        index[file] = expected
    document = {"reader": "radiologist", "peer": "gateway", "now": NOW, "vectors": index, "keys": _keys()}
    (folder / "vectors.json").write_text(json.dumps(document, indent=1) + "\n")
