"""The probe as a partseal node: it seals a marked part, signs a packet, and reads the packet that answers it."""

from __future__ import annotations

import json
import os
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from partseal.crypto.frames import MEDIA_TYPE, EncapsulationCache, FrameReader, encode_packet
from partseal.crypto.manifest import Entry, Hop, Manifest
from partseal.crypto.packet import Packet, start_packet
from partseal.crypto.sealer import Sealer
from partseal.crypto.statement import Statement
from partseal.model.errors import Refused
from partseal.model.formula import any_of, atom
from partseal.model.label import Label
from partseal.model.part import EXTENSION, Part
from partseal.probe.credentials import Identity
from partseal.probe.dialects import Dialect, Reply, marked, read_json
from partseal.probe.endpoint import MAX_ANSWER, Answer, Request
from partseal.probe.outcomes import Inconclusive, Skipped
from partseal.probe.parties import recipient, routed_to, server_name
from partseal.probe.trial import Trial, judge, require

if TYPE_CHECKING:
    from partseal.policy.engine import Engine

_LIFE = 30


async def base_path(trial: Trial) -> str | None:
    """Return where the endpoint takes packets, or None if it does not."""
    return await trial.once(_find_base)


async def sender(trial: Trial) -> Sender:
    return await trial.once(_new_sender)


@dataclass(repr=False)
class Sender:
    trial: Trial
    engine: Engine
    sealer: Sealer
    dialect: Dialect  # with its path as the agent knows it
    base: str
    hop: Hop
    recipient: str

    async def packet(
        self, canary: str | None = None, *, age: float = 0, lowered: bool = False, private: bool = False
    ) -> Packet:
        """Return a new packet with one sealed part. A `lowered` one is signed as public, and left in the clear."""
        name, part, content = self.hop.node, marked(canary), self.engine.policy.content
        if private or not (await self.engine.label(content.facts(part))).sealed:
            part = between(self.engine, name, self.recipient, part)
        facts = content.facts(part)
        label = await self.engine.label(facts)
        if lowered:
            label = Label(label.declarations, filters=label.filters)
        message_id, skeleton = self._skeleton()
        purpose, to = self.dialect.purpose, (self.recipient,)
        statement = Statement(
            name, name, message_id, to, purpose, facts._replace(claims=()), label, bool(label.filters)
        )
        addressee = self.recipient if label.end_to_end else None
        envelope = self.sealer.seal(part, statement, formula=label.seal_to, end_to_end=addressee)
        issued, entries = int(time.time() - age), (Entry(envelope.id),)
        manifest = Manifest(
            "request", name, self.recipient, message_id, purpose, issued, issued + _LIFE, os.urandom(8), b"", entries
        )
        return start_packet(self.sealer.keyring, manifest, self.hop, skeleton, {0: (envelope,)})

    def request(self, packet: Packet) -> Request:
        headers = {"content-type": MEDIA_TYPE, "a2a-extensions": EXTENSION}
        return Request("POST", self.base, headers, b"".join(encode_packet(packet)))

    async def ask(self, request: Request, identity: Identity | None = None) -> Answer:
        return await self.trial.endpoint.ask(request, identity or self.trial.first)

    async def post(self, request: Request, identity: Identity | None = None) -> Reply:
        return self.read(await self.ask(request, identity))

    def read(self, answer: Answer) -> Reply:
        """Return the A2A answer that a packet carries, less its parts, or else the answer as it is."""
        if packet := packet_in(answer):
            with suppress(ValueError, TypeError, RecursionError):
                _, _, _, status, _, document = json.loads(packet.skeleton.rpartition(b"\n")[2])
                answer = Answer(int(status), {}, json.dumps(document).encode())
        return Reply(answer, rest=self.dialect.rest)

    async def expect_refusal(self, what: str, request: Request, identity: Identity | None = None) -> str:
        require(await self.post(self.request(await self.packet())), "the control, a sound packet,")
        return judge(what, await self.post(request, identity))

    def _skeleton(self) -> tuple[str, bytes]:
        """Return a new message's id, and the message with a count in place of its parts."""
        request = self.dialect.send()
        document = read_json(request.body)
        message = document.get("params", document)["message"]
        message[self.dialect.parts_field] = 1
        headers = {name: value for name, value in request.headers.items() if name.startswith("a2a-")}
        # The outline, the places of the asides, of which there are none, and the document.
        lines = (
            [2, "a2a", "send", 1],
            [[0] * ("metadata" in message), []],
            [1, "request", "POST", request.path, headers, document],
        )
        return message["messageId"], "\n".join(json.dumps(line, separators=(",", ":")) for line in lines).encode()


def between(engine: Engine, sender: str, agent: str, part: Part) -> Part:
    """Return the part, for these two readers only."""
    if "remembers:true" in engine.policy.principal(agent).attributes:
        raise Skipped(f"{agent} remembers, so a part for two readers would restrict all that it says from then on")
    return part._replace(metadata={"security": {"readers": any_of([atom("id", sender), atom("id", agent)]).text}})


def packet_in(answer: Answer) -> Packet | None:
    """Return the packet that an answer holds, not yet verified."""
    if not answer.headers.get("content-type", "").startswith(MEDIA_TYPE):
        return None
    try:
        packets = FrameReader(max_size=MAX_ANSWER, encapsulations=EncapsulationCache()).feed(answer.body)
    except Refused as error:
        raise Inconclusive(f"the answer is not a packet that can be read: {error.rule}") from None
    return packets[0] if packets else None


def with_changed_part(packet: Packet) -> Packet:
    (envelope,) = packet.envelopes[0]
    body = bytearray(envelope.body)
    body[len(body) // 2] ^= 1
    return replace(packet, envelopes={0: (replace(envelope, body=bytes(body)),)})


async def _find_base(trial: Trial) -> str | None:
    await trial.control()
    for path in dict.fromkeys((routed_to(trial)[0], "/")):
        answer = await trial.endpoint.ask(Request("OPTIONS", path), trial.first)
        if EXTENSION in answer.headers.get("a2a-extensions", "").replace(",", " ").split():
            return path
        if answer.status in (0, 429, 502, 503, 504):
            raise Inconclusive(f"asking whether the endpoint takes sealed parts got {Reply(answer)}")
    return None


async def _new_sender(trial: Trial) -> Sender:
    if (base := await base_path(trial)) is None:
        raise Skipped("the endpoint takes no signed packets")
    keyring, engine = trial.credentials.keyring, trial.engine
    if keyring is None or engine is None:
        raise Skipped("needs the first identity's partseal keys (--home and --as)")
    dialect, name, server = await trial.dialect(), await recipient(trial), await server_name(trial)
    if routed_to(trial)[1] and server:
        hop, root = Hop(keyring.name, server), trial.endpoint.path
    else:
        # A server with a name of its own is a proxy that ends TLS in front of the recipient.
        hop, root = Hop(keyring.name, name, (server,) if server and server != name else ()), base
    dialect = dialect._replace(path=dialect.path.removeprefix(root.rstrip("/")) or "/")
    return Sender(trial, engine, Sealer(keyring), dialect, base, hop, name)
