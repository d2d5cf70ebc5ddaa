"""Logs for tests, and a hospital's working days to fill them with."""

import random
import threading
import time
import uuid
from collections import defaultdict
from contextlib import contextmanager
from hashlib import sha256

import uvicorn
from nacl.signing import SigningKey

from partseal.audit.backends import open_store
from partseal.audit.checkpoints import SIGNATURE, Verifier, origin_of
from partseal.audit.encoding import Encoder
from partseal.audit.entry import Entry, PartRecord
from partseal.audit.sources import Source
from partseal.audit.store import MAX_APPEND
from partseal.audit.tree import Tree
from partseal.model.formula import parse
from partseal.model.label import Label

SECOND = 10**6
NOTE = Label(("text",), confidentiality="low", filters=("text",), sealed=True)
SCAN = Label(("medical-imaging",), (), "high", ("hipaa",), True, readers=(parse("role:radiologist"),), sealed=True)
BILL = Label(("financial-text",), confidentiality="high", readers=(parse("role:billing"),), sealed=True)
VOICE = Label(("voice",), confidentiality="moderate", no_cache=True, sealed=True)
_KINDS = {
    NOTE: ("text/plain", 640),
    SCAN: ("application/dicom", 526_000),
    BILL: ("application/json", 1200),
    VOICE: ("audio/wav", 96_000),
}


def source_at(location, node="edge"):
    seed, digest_key = (sha256(f"{use} of {node}".encode()).digest() for use in ("seed", "digest key"))
    return Source(node, location, (verifier_of(node, seed),), digest_key, seed)


def verifier_of(node, seed):
    return Verifier(origin_of(node), SIGNATURE, bytes(SigningKey(seed).verify_key))


def part(label=SCAN, outcome="readable", index=0, **fields):
    media_type, size = _KINDS[label]
    return PartRecord(index, outcome, label, (media_type,), size=size, **fields)


def decision(message_id="m", **fields):
    usual = {"direction": "request", "origin": "intake", "recipient": "radiologist", "parts": (part(opened=True),)}
    return Entry("decision", "deny" if fields.get("rules") else "allow", message_id, **usual | fields)


def fill(source, entries, *, sign=True):
    """Write entries, or (microseconds, entry) pairs, as a node would have over time. Return their audit ids."""
    encoder = Encoder(source.node, source.digest_key)
    timed = [(None, each) if isinstance(each, Entry) else each for each in entries]
    return write(source, [encoder.encode(entry, when) for when, entry in timed], sign=sign)


def write(source, encoded, *, sign=True):
    key, rows = SigningKey(source.signing_seed), [row for _, row in encoded]
    with open_store(source.location, source.node, write=True) as store:
        Tree(store).start(key, int(time.time()))
        for start in range(0, len(rows), MAX_APPEND):
            store.append(rows[start : start + MAX_APPEND])
        if sign:
            Tree(store).sign(key, int(time.time()))
    return [audit_id for audit_id, _ in encoded]


def numbered(count, first=1):
    return [decision(f"m{number}") for number in range(first, first + count)]


def sql(source, *statements):
    """Change a log behind its node's back. A statement is a string, or a tuple of one and its values."""
    with open_store(source.location, source.node, write=True) as store:
        results = [store.run(*((each,) if isinstance(each, str) else each)) for each in statements]
    return results[-1]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited a minute in vain"
        time.sleep(0.02)
    return found


@contextmanager
def served(app):
    server = uvicorn.Server(uvicorn.Config(app, port=0, log_config=None, access_log=False))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        wait_until(lambda: server.started)
        yield f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join()


class Hospital:
    """Makes the entries that the nodes of a hospital would, and writes them to their logs."""

    def __init__(self, sources, start):
        self.sources, self.now = {source.node: source for source in sources}, start
        self.random = random.Random(7)
        self._encoders = {source.node: Encoder(source.node, source.digest_key) for source in sources}
        self._encoded = defaultdict(list)

    def add(self, node, entry):
        self.now += self.random.randint(900, 6000)
        self._encoded[node].append(self._encoders[node].encode(entry, self.now))
        return self._encoded[node][-1][0]

    def new_id(self):
        return str(uuid.UUID(int=self.random.getrandbits(128), version=4))

    def send(self, path, parts, message_id=None, *, reads=(), silent=None, purpose="treatment", **fields):
        """Carry parts along a path. The last node opens those whose labels it `reads`."""
        message_id = message_id or self.new_id()
        call = {"origin": path[0], "recipient": path[-1], "purpose": purpose, "operation": "send", **fields}
        deliveries = []
        for before, node, following in zip([path[0], *path], path, [*path[1:], None], strict=False):
            carried = tuple(
                each._replace(
                    index=index,
                    outcome="readable" if each.label in reads else "sealed",
                    opened=each.label in reads and not following,
                    first_message_id=each.first_message_id or message_id,
                )
                for index, each in enumerate(parts)
            )
            if node != silent:
                entry = decision(message_id, peer=before, next=following, parts=carried, **call)
                deliveries.append((node, entry, self.add(node, entry)))
        for node, entry, audit_id in reversed(deliveries):
            self.deliver(node, entry, audit_id)
        return message_id

    def made(self, label, message_id=None, **fields):
        part_id = self.random.randbytes(32).hex()
        return part(label, origin="intake", part_id=part_id, first_message_id=message_id, **fields)

    def admit(self, patient, message_id=None, silent=None):
        """A note, a scan and a bill go to the coordinator, which passes the scan and the bill on."""
        message_id = message_id or self.new_id()
        note = self.made(NOTE, message_id, redactions=1)
        scan, bill = self.made(SCAN, message_id), self.made(BILL, message_id)
        path = ["intake", "core-gateway", "coordinator"]
        self.send(path, [note, scan, bill], message_id, reads=[NOTE], patient_id=patient, silent=silent)
        self.send(["coordinator", "radiologist"], [scan], reads=[SCAN])
        self.send(["coordinator", "billing"], [bill], reads=[BILL])
        return scan

    def refuse(self, rule, recipient, label=SCAN, purpose="treatment", **fields):
        parts = (part(NOTE), part(label, "denied", 1, rules=(rule,)))
        entry = decision(self.new_id(), recipient=recipient, rules=(rule,), parts=parts, purpose=purpose, **fields)
        return self.add("intake", entry)

    def transcribe(self, *, receipt):
        permit, message_id = self.random.randbytes(16).hex(), self.new_id()
        job = {"permit": permit, "operation": "transcribe"}
        terms = {"transformer": "transcriber", "expires": self.now // SECOND + 60}
        self.add("intake", Entry("permit", "allow", message_id, detail=job | terms))
        if receipt:
            self.add("transcriber", Entry("receipt", "allow", message_id, detail=job | {"deleted": True}))
        return permit

    def tell(self, origin, recipient, message_id, sent=None, read=None, *, sources=(), replaces=(), **fields):
        """One text, which leaves the context `sent` and is read in `read`. Return the ids of those ends' entries.

        An end without a context has no node, like a model or a tool.
        """
        text = part(NOTE, origin=origin, part_id=self.random.randbytes(32).hex(), first_message_id=message_id)
        entry = decision(message_id, origin=origin, recipient=recipient, **{"parts": (text,)} | fields)
        opened = tuple(each._replace(opened=each.outcome == "readable" and not entry.rules) for each in entry.parts)
        out = arrived = None
        if sent:
            leaving = entry._replace(next=recipient) if read else entry._replace(parts=opened)
            out = self.add(origin, leaving._replace(context=sent, derives_from=tuple(sources)))
        if read:
            arrived = self.add(recipient, entry._replace(parts=opened, context=read, derives_from=tuple(replaces)))
        for node, audit_id in ((recipient, arrived), (origin, out)):
            if audit_id and entry.direction == "request" and not entry.rules:
                self.deliver(node, entry, audit_id)
        return out, arrived

    def deliver(self, node, entry, audit_id, outcome="delivered"):
        detail = {"of": audit_id, "outcome": outcome, "status": 200}
        return self.add(node, entry._replace(event="delivery", parts=(), next=None, detail=detail))

    def summarise(self):
        """A chart from a tool is summarised by a model, passed on twice, refused once, and released as a flag."""
        self.tell("radiologist", "ehr", "fetch", "r")
        _, chart = self.tell("ehr", "radiologist", "fetch", read="r", direction="reply")
        self.tell("radiologist", "model", "prompt", "r", sources=[chart])
        _, answer = self.tell("model", "radiologist", "prompt", read="r", direction="reply", replaces=[chart])
        self.tell("radiologist", "model", "unrelated", "other")
        self.tell("radiologist", "vendor", "leak", "r", sources=[answer], rules=("reader.not-allowed",))
        _, summary = self.tell("radiologist", "coordinator", "summary", "r", "c", sources=[answer])
        flag, _ = self.tell("coordinator", "intake", "flag", "c", "i", sources=[summary])
        detail = {"release": "triage", "bits": 2, "of": flag}
        self.add("coordinator", Entry("release", "allow", "flag", context="c", detail=detail))
        return chart

    def break_glass(self, scan, reason):
        opened = (scan._replace(opened=True, first_message_id=None),)
        who = {"origin": "physician", "recipient": "physician", "parts": opened, "detail": {"reason": reason}}
        return self.add("authority", Entry("emergency", "allow", scan.first_message_id, **who))

    def work(self, hours, busiest=14):
        refusals = [
            *[("node.caches", "radiologist")] * 6,
            *[("reader.not-allowed", "researcher")] * 4,
            *[("purpose.not-allowed", "radiologist", SCAN, "marketing")] * 2,
            ("node.not-allowed", "billing", BILL, "payment"),
            ("part.too-large", "physician", VOICE),
        ]
        for _ in range(hours):
            start = self.now
            load = busiest * max(0.15, 1 - abs(time.localtime(start // SECOND).tm_hour - 12) / 9)
            count = round(load * self.random.uniform(0.75, 1.25))
            for offset in sorted(self.random.sample(range(3590), count)):
                self.now = start + offset * SECOND
                self.admit(f"MRN-{self.random.randrange(1000, 1200)}")
                if self.random.random() < 0.35:
                    self.refuse(*self.random.choice(refusals))
                if self.random.random() < 0.2:
                    self.transcribe(receipt=True)
            self.now = start + 3600 * SECOND

    def write(self):
        for node in [*self._encoded]:
            write(self.sources[node], self._encoded.pop(node))


NODES = ("authority", "billing", "coordinator", "core-gateway", "intake", "radiologist", "transcriber")
