"""A small HOME on disk, parts sealed with its keys, and its authority as a real process."""

import shutil
import ssl
import sys
import time
from contextlib import contextmanager

import httpx
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from partseal.audit.query import entries_of
from partseal.crypto.sealer import Sealer
from partseal.crypto.statement import Statement
from partseal.keys.authority.founding import create_home
from partseal.keys.home import Folder
from partseal.model.errors import Denied
from partseal.model.formula import parse
from partseal.model.label import Facts, Label
from partseal.model.part import Part
from tests.support.programs import free_port, serving

POLICY = """\
version: 1
principals:
  intake: {org: mercy, role: intake, clearance: high}
  billing: {org: mercy, role: billing, clearance: high}
  auditor: {org: mercy, role: billing, clearance: high}
  physician: {org: mercy, role: clinician, clearance: high}
  thumbnailer: {org: mercy, role: [billing, clinician], clearance: high}
modalities:
  text:
    match: {media: text/*}
    readers: role:billing
    emergency: role:clinician
  diary:
    match: {media: text/*, category: diary}
    confidentiality: high
  conversation:
    match: {media: text/*, category: conversation}
    readers: recipient
  photo:
    match: {media: image/png}
transformers:
  thumbnailer: {may: [resize], takes: [photo]}
"""
TEXT = "invoice 4417"


def make_home(place, policy=POLICY):
    (place / "source.yaml").write_text(policy)
    create_home(place / "home", place / "source.yaml")
    return place / "home"


def edit_policy(home, old, new):
    text = (home / "policy.yaml").read_text()
    assert old in text
    (home / "edited.yaml").write_text(text.replace(old, new))
    (home / "edited.yaml").replace(home / "policy.yaml")


def moved_out(home, name):
    """Move a principal's folder out of HOME, as if to its own machine."""
    return Folder.find(shutil.move(home / "principals" / name, home.parent / name), name)


def keyring(home, name):
    return Folder.find(home, name).keyring()


def sealed(sender, readers="role:billing", *, to=None, facts=None, label=None):
    statement = Statement(
        sender.name, sender.name, "m1", (), None, facts or Facts("text/plain"), label or Label(), True
    )
    return Sealer(sender).seal(Part("text", TEXT), statement, formula=readers and parse(readers), end_to_end=to)


def opens(reader, envelope, key=None):
    try:
        return Sealer(reader).open(envelope, key=key, live=False).content == TEXT
    except Denied:
        return False


def recorded(home, event):
    return [entry for entry in entries_of(home / "authority" / "audit.db", "authority") if entry["event"] == event]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


@contextmanager
def authority_at(home, *options, port=None, **process):
    port = port or free_port()
    command = [sys.executable, "-m", "partseal", "authority", "serve", "--home", home, "--listen", f"127.0.0.1:{port}"]
    with serving([*command, *options], port, **process):
        yield f"https://127.0.0.1:{port}"


def client_of(home, name=None):
    context = ssl.create_default_context(cafile=home / "ca.pem")
    if name:
        folder = Folder.find(home, name)
        context.load_cert_chain(folder.cert, folder.key)
    return httpx.Client(verify=context, timeout=60, trust_env=False)


def tls_files_agree(folder):
    return load_pem_private_key(folder.key.read_bytes(), None).public_key() == folder.certificate().public_key()
