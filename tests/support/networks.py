"""Policies and networks for the planner, written out as files and read as a user's would be."""

import json

from partseal.model.label import Facts
from partseal.policy.engine import start_engine
from partseal.policy.language import load_policy
from partseal.routing.network import load_network
from partseal.routing.planner import PartToPlan, Trip, plan

READER = {"clearance": "high", "certified": "hipaa", "role": "clinician"}
POLICY = {
    "principals": {
        "a": READER,
        "b": READER,
        "relay": {"relays": True, "certified": "hipaa"},
        "edge": {"caches": True},
        "core": {"certified": "hipaa", "zone": "inside"},
        "spare": {"certified": "hipaa", "zone": "inside"},
        "pci": {"certified": "pci"},
        "scribe": {"clearance": "moderate", "certified": "hipaa"},
        "shrinker": {"clearance": "low"},
    },
    "modalities": {
        "text": {"match": {"media": "text/*"}},
        "scan": {"match": {"media": "application/dicom"}, "compliance": "hipaa", "max-size": "1 MiB"},
        "voice": {"match": {"media": "audio/*"}, "confidentiality": "moderate", "cache": "no-cache"},
        "photo": {"match": {"media": ["image/png", "image/jpeg"]}, "confidentiality": "low"},
        "bill": {"match": {"media": "application/pdf"}, "nodes": "certified:pci OR zone:inside"},
    },
    "transformers": {
        "scribe": {"may": "transcribe", "takes": "voice", "produces": "text/*"},
        "shrinker": {"may": ["resize", "transcode"], "takes": "photo", "produces": ["image/png", "image/jpeg"]},
    },
}


def links(*spelt):
    """Each link is `(one, other, cost)`, and perhaps a dict of further keys."""
    return [{"between": [one, other], "cost": cost, **dict(*more)} for one, other, cost, *more in spelt]


class Planning:
    def __init__(self, folder, engine):
        self.folder, self.engine, self.policy = folder, engine, engine.policy

    @classmethod
    async def start(cls, folder, policy=POLICY):
        (folder / "policy.json").write_text(json.dumps(policy))
        return cls(folder, await start_engine(load_policy(folder / "policy.json")))

    def network(self, *spelt, **sections):
        (self.folder / "network.json").write_text(json.dumps({"links": links(*spelt), **sections}))
        return load_network(self.folder / "network.json", self.policy)

    def trip(self, **settings):
        return Trip(self.policy.principal("a"), "a", "b", "care")._replace(**settings)

    async def plan(self, network, media, size=0, claims=(), transform=True, job=None, measures=None, **settings):
        label = await self.engine.label(Facts(media, claims=claims))
        part = PartToPlan(label, (media,), size, job=job, measures=measures or {})
        return await plan(self.engine, network, part, self.trip(**settings), transform=transform)
