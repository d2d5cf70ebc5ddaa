from dataclasses import replace

import cbor2
import pytest

from partseal.crypto import packet as packets
from partseal.crypto.envelope import to_text
from partseal.crypto.manifest import Entry, Hop, Manifest
from partseal.crypto.packet import extend_packet, proof_of, start_packet, verify_packet, verify_proof
from partseal.crypto.sealer import Sealer
from partseal.model.errors import Refused, TooLarge
from tests.support.keys import Deployment
from tests.support.sealing import (
    CAST,
    NOW,
    SKELETON,
    framed,
    output_of,
    packet_of,
    permit_for,
    refused,
    seal,
    sealer,
    unframed,
)

INTAKE = sealer("intake")
FIRST, SECOND = seal(by=INTAKE), seal(by=INTAKE)
STARTED = packet_of(FIRST, SECOND, hop=Hop("intake", "gateway"))


def forward(packet, node="gateway", to="radiologist", envelopes=None, **fields):
    return extend_packet(sealer(node).keyring, packet, Hop(node, to, **fields), envelopes)


def arrive(packet, at="radiologist", peer="gateway", now=NOW):
    packet = unframed(framed(packet))
    verify_packet(sealer(at), packet, peer=peer, now=now, skew=30)
    return packet


def test_a_packet_crosses_a_node_unchanged():
    arrived = arrive(forward(arrive(STARTED, "gateway", "intake"), through=("proxy",)))
    assert (arrived.manifest, arrived.manifest_id, arrived.skeleton) == (
        STARTED.manifest,
        STARTED.manifest_id,
        SKELETON,
    )
    assert arrived.envelopes == {0: (FIRST,), 1: (SECOND,)}
    assert arrived.hops == (Hop("intake", "gateway"), Hop("gateway", "radiologist", ("proxy",)))


def test_every_field_of_a_reply_survives():
    entries = (Entry(FIRST.id), Entry(notice="node.caches"), Entry(echo=0))
    fields = {"answers": bytes(32), "sequence": 7, "last": False, "receipts": ((0, "readable"),)}
    packet = packet_of(FIRST, kind="reply", message_id="m-2", entries=entries, **fields)
    assert arrive(packet, peer="intake") == packet


def test_a_route_that_crosses_a_node_twice_has_two_chain_ids_there():
    again = forward(forward(STARTED, to="coordinator"), "coordinator", "gateway")
    assert arrive(again, "gateway", "coordinator").chain_id != STARTED.chain_id


@pytest.mark.parametrize("erased", [0, 1])
def test_no_hop_can_be_erased_even_by_a_node_that_signs_again(erased):
    whole = forward(STARTED, to="coordinator")
    cut = replace(whole, hops=(whole.hops[1 - erased],), links=(whole.links[1 - erased],))
    arrive(forward(whole, "coordinator"), peer="coordinator")
    with refused("chain.broken" if erased else "signature.invalid"):
        arrive(forward(cut, "coordinator"), peer="coordinator")


@pytest.mark.parametrize(("at", "peer"), [("radiologist", "intake"), ("billing", "gateway")])
def test_the_last_hop_is_from_the_peer_to_this_node(at, peer):
    with refused("chain.broken"):
        arrive(forward(STARTED), at, peer)


def test_a_packet_is_good_only_in_its_time():
    packet = forward(STARTED)
    for now in (NOW - 30, NOW + 90):
        arrive(packet, now=now)
    for now in (NOW - 31, NOW + 91):
        with refused("message.expired"):
            arrive(packet, now=now)


@pytest.mark.parametrize("change", [{"recipient": "billing"}, {"expires": NOW + 61}, {"sequence": 1}, {"last": False}])
def test_a_node_cannot_change_the_manifest(change):
    with refused("signature.invalid"):
        arrive(forward(replace(STARTED, manifest=STARTED.manifest._replace(**change))))


@pytest.mark.parametrize(
    "envelopes",
    [
        {0: (FIRST,)},
        {0: (SECOND,), 1: (FIRST,)},
        {0: (FIRST,), 1: (seal(by=INTAKE),)},
        {0: (FIRST, FIRST), 1: (SECOND,)},
        {0: (FIRST,), 1: (SECOND,), 2: (FIRST,)},
    ],
    ids=["dropped", "reordered", "swapped", "doubled", "added"],
)
def test_a_node_cannot_change_the_parts_whether_or_not_it_signs_that(envelopes):
    for packet in (forward(STARTED, envelopes=envelopes), replace(forward(STARTED), envelopes=envelopes)):
        with pytest.raises(Refused):
            arrive(packet)
        with refused("message.tampered"):
            verify_packet(sealer("radiologist"), packet, peer="gateway", now=NOW, skew=0)


def test_the_skeleton_is_signed():
    packet = replace(forward(STARTED), skeleton=b"{}")
    with refused("signature.invalid"):
        arrive(packet)
    with refused("message.tampered"):
        verify_packet(sealer("radiologist"), packet, peer="gateway", now=NOW, skew=0)


def test_a_refusal_names_the_tampered_part():
    with refused("part.tampered") as caught:
        arrive(forward(STARTED, envelopes={0: (FIRST,), 1: (replace(SECOND, body=FIRST.body),)}))
    assert caught.value.part == 1


def test_a_node_withholds_a_part_only_by_signing_that_it_did():
    packet = forward(STARTED, withheld=((0, "node.caches"),))
    assert arrive(packet).envelopes == {1: (SECOND,)}
    with refused("message.tampered"):
        arrive(replace(packet, envelopes=STARTED.envelopes))
    with refused("message.tampered"):
        forward(packet, "radiologist", withheld=((0, "node.caches"),))


def test_the_pieces_of_a_split_message_share_a_manifest_and_only_the_lead_has_the_skeleton():
    side, lead = (
        arrive(forward(packet_of(FIRST, SECOND, hop=Hop("intake", "gateway", carries=(index,), lead=bool(index)))))
        for index in (0, 1)
    )
    assert side.manifest_id == lead.manifest_id
    assert (side.skeleton, side.envelopes) == (b"", {0: (FIRST,)})
    assert (lead.skeleton, lead.envelopes) == (SKELETON, {1: (SECOND,)})
    with refused("message.tampered"):
        arrive(replace(side, skeleton=SKELETON))


@pytest.mark.parametrize("fields", [{"carries": (0, 1)}, {"lead": False}])
def test_only_the_sender_splits(fields, monkeypatch):
    with monkeypatch.context() as dishonest:
        dishonest.setattr(packets, "_expected", lambda *_: {0: (FIRST.id,), 1: (SECOND.id,)})
        packet = forward(STARTED, **fields)
    with refused("chain.broken"):
        arrive(packet)


def test_a_transformer_replaces_a_part_by_outputs_that_no_later_node_can_thin_out():
    permit = permit_for(FIRST, INTAKE)
    sent = arrive(packet_of(FIRST, hop=Hop("intake", "thumbnailer"), permits={0: permit}), "thumbnailer", "intake")
    assert sent.permits == {0: permit}
    outputs = output_of(FIRST, permit), output_of(FIRST, permit)
    done = forward(sent, "thumbnailer", "gateway", {0: outputs})
    arrived = arrive(forward(done))
    assert (arrived.envelopes, arrived.permits) == ({0: outputs}, {})
    for changed in (outputs[:1], outputs[::-1], (FIRST,)):
        for packet in (forward(done, envelopes={0: changed}), replace(forward(done), envelopes={0: changed})):
            with refused("message.tampered"):
                arrive(packet)
    of_another_part = output_of(SECOND, permit_for(SECOND, INTAKE))
    with refused("message.tampered"):
        arrive(forward(forward(sent, "thumbnailer", "gateway", {0: (of_another_part,)})))


@pytest.mark.parametrize("index", [1, 2])
def test_a_permit_travels_only_with_its_part(index):
    with refused("transform.not-permitted"):
        arrive(replace(forward(STARTED), permits={index: permit_for(FIRST, INTAKE)}))


@pytest.mark.parametrize("revoked", ["intake", "gateway"])
def test_a_revoked_node_or_sender_is_refused(revoked):
    deployment = Deployment({name: CAST[name] for name in ("intake", "gateway", "radiologist")})
    packet = packet_of(by=Sealer(deployment.keyrings()["gateway"]), sender="intake")
    deployment.authority.revoke(revoked)
    with refused("principal.revoked"):
        verify_packet(Sealer(deployment.keyrings()["radiologist"]), packet, peer="gateway", now=NOW, skew=0)


def test_a_route_is_bounded():
    packet = STARTED
    for _ in range(31):
        packet = forward(packet, to="gateway")
    with pytest.raises(TooLarge):
        forward(packet)
    with pytest.raises(TooLarge):
        arrive(replace(packet, hops=packet.hops * 2, links=packet.links * 2))


def test_a_proof_shows_what_its_sender_signed_and_nobody_else_can_make_one():
    roster = INTAKE.keyring.roster
    assert verify_proof(roster, proof_of(forward(STARTED))) == STARTED.manifest
    with refused("signature.invalid"):
        verify_proof(roster, proof_of(replace(STARTED, manifest=STARTED.manifest._replace(receipts=((0, "denied"),)))))
    by_another = start_packet(sealer("gateway").keyring, STARTED.manifest, Hop("gateway", "billing"), SKELETON, {})
    with refused("chain.broken"):
        verify_proof(roster, proof_of(by_another))
    assert verify_proof(roster, proof_of(by_another), signer="gateway") == STARTED.manifest


def test_a_piece_carries_only_entries_that_exist():
    with refused("message.tampered"):
        packet_of(FIRST, hop=Hop("intake", "gateway", carries=(0, 1)))


def test_a_manifest_is_bounded():
    with pytest.raises(TooLarge):
        packet_of(entries=(Entry(echo=0),) * 32769)
    fields = STARTED.manifest.fields()
    with pytest.raises(TooLarge):
        Manifest.from_fields([*fields[:9], [0] * 32769, *fields[10:13], []])


def test_a_node_signs_no_hop_in_anothers_name():
    with pytest.raises(ValueError, match="real signer"):
        extend_packet(sealer("billing").keyring, STARTED, Hop("gateway", "radiologist"))


def test_a_node_cannot_drop_a_part_by_replacing_it_with_no_outputs():
    emptied = forward(STARTED, envelopes={0: (), 1: (SECOND,)})
    assert emptied.hops[-1].outputs == ((0, ()),)
    with refused("message.tampered"):
        verify_packet(sealer("radiologist"), emptied, peer="gateway", now=NOW, skew=0)


@pytest.mark.parametrize(
    ("rest", "rule"),
    [
        ([forward(STARTED).chain()], "chain.broken"),
        ([], "format.malformed"),
        ([7], "format.malformed"),
        ([STARTED.chain(), []], "format.malformed"),
    ],
    ids=["a second hop", "no chain", "no list", "more"],
)
def test_a_proof_is_a_manifest_and_one_hop_and_nothing_else(rest, rule):
    with refused(rule):
        verify_proof(INTAKE.keyring.roster, to_text(cbor2.dumps([1, STARTED.manifest.fields(), *rest])))
