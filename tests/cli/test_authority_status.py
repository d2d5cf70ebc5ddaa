import json
import time

import pytest
from cryptography.hazmat.primitives.serialization import Encoding

from partseal.adapters.authority.contacts import Contacts
from partseal.keys.authority.drift import policy_digest
from partseal.keys.contact import CONTACTS, Contact, read_contacts, write_contacts
from partseal.keys.home import Folder
from partseal.keys.renewal import LiveKeys
from tests.support.authority import edit_policy, make_home, moved_out


@pytest.fixture
def home(tmp_path):
    return make_home(tmp_path)


def status(partseal, home):
    ran = partseal("authority", "status", "--home", home, "--json")
    return ran.code, {row["name"]: row["nodes"] for row in json.loads(ran.out)["principals"]}


def contact_of(home, folder, **changes):
    certificate = folder.certificate().public_bytes(Encoding.DER)
    now = Contact(folder.name, "ward/1", policy_digest(home), folder.roster().version, certificate, int(time.time()))
    return now._replace(**changes)


async def test_a_node_in_the_home_shows(partseal, home):
    folder = Folder.find(home, "billing")
    keys = LiveKeys(folder)
    await keys.refresh(policy_digest(home))
    await keys.close()
    code, nodes = status(partseal, home)
    (node,) = nodes["billing"]
    assert (code, nodes["intake"], node["drift"]) == (0, [], [])
    assert (node["policy"], node["roster"]) == (policy_digest(home), folder.roster().version)
    assert status(partseal, folder.path)[1] == {"billing": [node]}
    (folder.path / CONTACTS).write_bytes(b"\xff")
    assert status(partseal, home) == (0, {name: [] for name in nodes})


def test_each_replica_shows_and_a_stopped_one_is_no_failure(partseal, home):
    good = contact_of(home, moved_out(home, "billing"))
    for stale, drift, code in [
        (good._replace(policy="other"), ["its policy differs"], 1),
        (good._replace(roster=good.roster - 1, at=good.at + 60), ["its roster is behind"], 1),
        (good._replace(roster=good.roster + 1), ["its roster is newer than the authority's"], 1),
        (good._replace(policy="other", at=good.at - 3600), ["its policy differs"], 0),
    ]:
        write_contacts(home / "authority", [good, stale._replace(node="ward/2")])
        found, nodes = status(partseal, home)
        assert (found, {each["node"]: each["drift"] for each in nodes["billing"]}) == (
            code,
            {"ward/1": [], "ward/2": drift},
        )


def test_a_certificate_that_needs_renewing_shows(partseal, home):
    folder = moved_out(home, "billing")
    write_contacts(home / "authority", [contact_of(home, folder, node="")])
    partseal("authority", "rotate-ca", "--home", home)
    assert status(partseal, home)[1]["billing"][0]["drift"] == ["its certificate is from an earlier CA"]
    partseal("authority", "revoke", "--certificate", folder.cert, "--home", home)
    assert status(partseal, home)[1]["billing"][0]["drift"] == ["its certificate is revoked"]


async def test_a_node_cannot_fill_the_list_or_the_terminal(tmp_path):
    contacts = Contacts(tmp_path)
    for number in range(100):
        contacts.note("billing", {"partseal-node": str(number), "partseal-policy": "\x1b[2J"}, None)
    await contacts.save()
    assert [each.policy for each in read_contacts(tmp_path)] == [""] * 32
    assert Contacts(tmp_path).of("billing") == contacts.of("billing")


def test_a_refusal_that_a_sync_cures_says_so(partseal, home, tmp_path):
    note, out = tmp_path / "note", tmp_path / "sealed"
    note.write_text("invoice")
    partseal("seal", note, "--home", home, "--as", "intake", "--readers", "role:billing", "--out", out)
    opening = ["open", out, "--home", home, "--as", "physician", "--out", tmp_path / "copy"]
    assert "sync" not in partseal(*opening).err
    edit_policy(home, "role: clinician,", "role: [clinician, billing],")
    partseal("policy", "apply", "--home", home, "--yes")
    assert "partseal authority sync" in partseal(*opening).err
    assert partseal("authority", "sync", "--home", home).code == 0 and partseal(*opening).code == 0

    far = moved_out(home, "billing")
    partseal("authority", "rotate", "--as", "intake", "--home", home)
    partseal("seal", note, "--home", home, "--as", "intake", "--to", "billing", "--out", tmp_path / "later")
    for command in (["inspect"], ["open", "--out", "-"]):
        assert "authority sync" in partseal(*command, tmp_path / "later", "--home", far.path, "--as", "billing").err
