"""The core and the A2A codec without a node: real keys and the real engine, and no socket."""

import asyncio
import time
from contextlib import contextmanager
from hashlib import blake2b

from partseal.core.clearing import clear, clear_for_node
from partseal.core.deciding import Destination, decide
from partseal.core.echoes import History, turn_of
from partseal.core.labeller import Labeller
from partseal.core.packets import Outline, label_packet, with_message
from partseal.core.recording import Ledger, record
from partseal.core.snapshot import Leg, Snapshot
from partseal.core.stages import Sent
from partseal.core.steps import Commit, LabelFor
from partseal.crypto.manifest import Hop, Manifest
from partseal.crypto.packet import start_packet
from partseal.crypto.sealer import Sealer
from partseal.model.errors import Refused
from partseal.node.packets import read_outline, with_outline
from partseal.policy.engine import start_engine
from partseal.protocols.a2a.codec import A2A
from partseal.protocols.a2a.document import Dialect
from partseal.protocols.events import Event
from partseal.protocols.messages import HttpReply
from tests.support.a2a import JSON
from tests.support.dialects import answer_in, call_in
from tests.support.keys import keyrings
from tests.support.policies import policy_of
from tests.support.sealing import framed

CODEC = A2A()
CARD, SSN = "4111 1111 1111 1111", "536-90-4399"
POLICY = """
version: 1
principals:
  desk: {role: desk, clearance: low}
  agent: {role: billing, clearance: high}
  clerk: {role: billing, clearance: high}
  router: {zone: inside}
modalities:
  text:
    match: {media: [text/*, application/json]}
    confidentiality: low
    filter: {action: redact, detectors: us-ssn, words: [project nightingale, class]}
  card: {match: {media: [text/*, application/json], detects: credit-card}, readers: "role:billing"}
  bill: {match: {media: [text/*, application/json], category: financial}, readers: "role:billing"}
  scan: {match: {media: application/dicom}, readers: "role:billing"}
  photo: {match: {media: image/png}, confidentiality: low}
"""


class Core:
    def __init__(self, engine, runner, sealers):
        self.engine, self.sealers, self._runner = engine, sealers, runner

    @classmethod
    @contextmanager
    def of(cls, document, sealers=None):
        policy = policy_of(document)
        if sealers is None:
            cast = {name: each.attributes for name, each in policy.principals.items()}
            sealers = {name: Sealer(keyring) for name, keyring in keyrings(cast).items()}
        with asyncio.Runner() as runner:
            engine = runner.run(start_engine(policy))
            try:
                yield cls(engine, runner, sealers)
            finally:
                runner.run(engine.close())

    def at(self, name):
        def digest(data):
            return blake2b(data, key=name.encode(), digest_size=16).hexdigest()

        return Snapshot(name, self.engine.policy, self.sealers[name], time.time(), digest, lambda _: None)

    def run(self, steps, log):
        """Answer a stage's questions, and add what it commits to `log`."""
        engine, answer = self.engine, None
        try:
            while True:
                question = steps.send(answer)
                if type(question) is Commit:
                    log.append(question.entry)
                    answer = f"entry-{len(log)}"
                elif type(question) is LabelFor:
                    answer = engine.known_label(*question) or self._runner.run(engine.label(*question))
                else:
                    answer = engine.known_decision(*question[:4], took=question.took) or self._runner.run(
                        engine.decide(*question[:4], took=question.took)
                    )
        except StopIteration as stop:
            return stop.value


class Conversation:
    """One call to `agent`, from a plain peer or, if `sealed`, as packets by way of `router`.

    `outputs` holds all that the caller got, `delivered` what the agent got, and `packets` what passed between nodes.
    `forge(outline, skeleton)` may return others, as a dishonest first node would sign them.
    """

    def __init__(self, core, caller="desk", *, sealed=False, dialect=Dialect.JSONRPC, forge=lambda *honest: honest):
        self.core, self.sealed, self.dialect, self.forge = core, sealed, dialect, forge
        principal = core.engine.policy.principal
        self.leg = Leg(principal(caller), principal("agent"), (principal("router"),) if sealed else (), message_id="m")
        self.log, self.packets, self.outputs, self.delivered = [], [], [], b""
        self.ledger = self.request = self.history = self._as_sent = self._at_caller = None

    @property
    def wire(self):
        return b"".join(map(framed, self.packets))

    def ask(self, *parts, stream=False, **fields):
        return self.send(call_in(self.dialect, *parts, stream=stream, **fields))

    def send(self, request):
        message = self._at_caller = CODEC.read_request(request)
        leg = self.leg = self.leg._replace(purpose=message.purpose)
        first = self.core.at(leg.sender.name if self.sealed else "agent")
        (labelled,) = self._run(Labeller().label(first, leg, message, History()))
        self._as_sent = {item.position: Sent(item, None, item.given) for item in labelled.items}
        cleared = self._carry(leg, labelled, CODEC.restore_request, None)
        self.request, self.delivered = cleared.message, CODEC.write_request(cleared).body
        self.history = History(cleared.sent, {"": [turn_of(self.core.at("agent"), leg, cleared.sent)]})
        return self

    def reply(self, answer):
        """Return the body that the caller gets for the agent's answer."""
        if self.request is None:
            self.ask()
        failed = "error" in answer and self.dialect in (Dialect.REST, Dialect.REST_03)
        reply = HttpReply(500 if failed else 200, JSON, answer_in(self.dialect, answer))
        labeller = Labeller(homeward=not self.sealed)
        self._back(labeller, CODEC.read_reply(self.request, reply), lambda cleared: CODEC.write_reply(cleared).body)
        return self.outputs[-1]

    def stream(self, *answers):
        """Return the events that the caller gets, and last of all the refusal, if there is one."""
        if self.request is None:
            self.ask(stream=True)
        labeller, self.ledger = Labeller(streaming=True, homeward=not self.sealed), Ledger()
        events = CODEC.read_events(self.request)
        try:
            for answer in answers:
                (event,) = events.feed(Event(answer_in(self.dialect, answer)))
                self._back(labeller, event, CODEC.write_event)
            self._back(labeller, None, CODEC.write_event)
        except Refused as error:
            self.outputs.append(CODEC.refusal_event(error, self._at_caller))
        return b"".join(self.outputs)

    def _run(self, steps):
        return self.core.run(steps, self.log)

    def _back(self, labeller, message, write):
        def restore(skeleton):
            return CODEC.restore_reply(self._at_caller, skeleton)

        leg = self.leg.back()
        for labelled in self._run(labeller.label(self.core.at("agent"), leg, message, self.history)):
            self.outputs.append(write(self._carry(leg, labelled, restore, self._as_sent, self.ledger)))

    def _carry(self, leg, labelled, restore, sent, ledger=None):
        last = self.core.at(leg.recipient.name if self.sealed else "agent")
        if self.sealed:
            packet = self._packet(leg, labelled, ledger)
            outline, skeleton = read_outline(packet)
            arrived = self._run(label_packet(last, packet, outline, sent))
            labelled, ledger = self._run(with_message(last, arrived, restore(skeleton), outline)), None
        decided = self._run(decide(last, leg, labelled, Destination("plain", opens=True)))
        return self._run(clear(self._run(record(decided, None, ledger))))

    def _packet(self, leg, labelled, ledger):
        first, ends = self.core.at(leg.sender.name), (leg.sender.name, leg.recipient.name)
        decided = self._run(decide(first, leg, labelled, Destination("node", private=leg.direction == "reply")))
        cleared = clear_for_node(self._run(record(decided, "router", ledger)))
        parts = sum(item.role == "content" for item in labelled.items)
        outline = Outline("a2a", labelled.message.operation, parts, (*cleared.bundles,))
        skeleton = with_outline(*self.forge(outline, CODEC.skeleton(cleared)))
        times = int(first.now), int(first.now) + 60
        manifest = Manifest(leg.direction, *ends, "m", leg.purpose, *times, bytes(8), b"", cleared.entries)
        if leg.direction == "reply":
            manifest = manifest._replace(answers=self.packets[0].manifest_id)
        hop = Hop(ends[0], "router")
        self.packets.append(start_packet(first.sealer.keyring, manifest, hop, skeleton, cleared.envelopes))
        return self.packets[-1]
