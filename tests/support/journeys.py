"""Parts, transformers and packets for tests in which parts take whole journeys through the `net` fixture."""

import json
import os
import time
import wave
from functools import cache
from io import BytesIO

from partseal.crypto.frames import MEDIA_TYPE, EncapsulationCache, FrameReader, encode_packet
from partseal.crypto.manifest import Entry, Hop, Manifest
from partseal.crypto.packet import start_packet
from partseal.crypto.sealer import Sealer
from partseal.keys.authority.operations import AuthorityAdmin
from partseal.keys.home import Folder
from partseal.model.part import EXTENSION
from partseal.transformers.operations import BUNDLED, Function
from tests.support.a2a import skeleton_of
from tests.support.media import FACE, encoded, photo
from tests.support.network import TREATMENT, Agent, content_of, edit_policy, message, raw, text

FRAMES = {"content-type": MEDIA_TYPE, "a2a-extensions": EXTENSION}
TRANSCRIPT = "my knee hurts"
SPARE_GATEWAY = "spare-gateway: {org: mercy, certified: [hipaa, pci]}"
HOSPITAL_LINKS = [
    *((name, "public-edge", 1) for name in ("intake", "radiologist", "physician")),
    *((name, "core-gateway", 5) for name in ("intake", "radiologist", "physician")),
    ("core-gateway", "transcriber", 2),
]


@cache
def sound(seconds=0.25):
    out = BytesIO()
    with wave.open(out, "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(os.urandom(int(16000 * seconds)))
    return out.getvalue()


def voice(seconds=0.25, **metadata):
    return raw(sound(seconds), "audio/wav", **metadata)


def portrait(picture=None, name="PNG", regions=(FACE,), **options):
    return raw(encoded(picture or photo(), name, **options), f"image/{name.lower()}", regions=[*regions])


def job(op, *parts, **parameters):
    return message(*parts, metadata={**TREATMENT, "transform": {"op": op, **parameters}})


def transcriber():
    agent = Agent()
    agent.answer = lambda _: [text(TRANSCRIPT)]
    return agent


def thumbnailer():
    """An agent that keeps what it is sent, and does the bundled `resize`."""

    def answer(sent):
        parameters = {key: value for key, value in sent["metadata"]["transform"].items() if key != "op"}
        return [raw(resize(content_of(sent["parts"][0]), parameters), sent["parts"][0]["mediaType"])]

    agent, resize = Agent(), Function(BUNDLED["resize"])
    agent.answer = answer
    return agent


def add_principals(net, *lines, add=""):
    edit_policy(net, "principals:\n", "principals:\n" + "".join(f"  {line}\n" for line in lines), add=add)
    with AuthorityAdmin(net.home) as admin:
        for line in lines:
            admin.add(line.partition(":")[0])


class Map:
    """A network file, and the settings of each node in it."""

    def __init__(self, net, links=HOSPITAL_LINKS, **sections):
        self._net, self._links, self.path = net, links, net.home / "network.json"
        entries = [{"between": [one, other], "cost": cost, **dict(*more)} for one, other, cost, *more in links]
        self.path.write_text(json.dumps({"links": entries, **sections}))

    def __call__(self, name):
        neighbours = {each for link in self._links if name in link[:2] for each in link[:2]} - {name}
        return {"network": self.path, "peers": self._net.urls(*neighbours)}

    async def start(self, *names, **settings):
        for name in names:
            await self._net.gateway(name, **self(name), **settings)


def sealer_of(net, name):
    return Sealer(Folder.find(net.home, name).keyring())


def packets_at(net, name):
    """Return the packets that the node `name` was sent."""
    reader = FrameReader(max_size=1 << 30, encapsulations=EncapsulationCache())
    return [packet for body in net.seen[name] if body[:1] != b"{" for packet in reader.feed(bytes(body))]


def packet_around(sealer, hop, to, envelope, permit=None):
    """Return a request that a sender's own code made."""
    name, id, now = sealer.keyring.name, envelope.statement.message_id, int(time.time())
    manifest = Manifest("request", name, to, id, "treatment", now, now + 60, os.urandom(8), b"", (Entry(envelope.id),))
    skeleton = skeleton_of(id)
    return start_packet(sealer.keyring, manifest, Hop(name, *hop), skeleton, {0: (envelope,)}, permit and {0: permit})


async def post(net, packet):
    client = net.plain(packet.hops[-1].node, packet.hops[-1].next)
    return await client.post("/", content=b"".join(encode_packet(packet)), headers=FRAMES)


async def denials(net, name):
    return [entry["rules"][0] for entry in await net.entries(name) if entry["decision"] == "deny"]
