"""Policies for tests: from text, generated from a seed, and on a real OPA server."""

import json
import subprocess
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from partseal.model.formula import fold, parse
from partseal.model.label import Facts, Label, PartPath, Transform
from partseal.model.principal import LEVELS
from partseal.policy.engine import start_engine
from partseal.policy.language import parse_policy
from tests.support.programs import free_port, program, serving

STARTERS = Path(__file__).parents[2] / "partseal" / "policy" / "starters"
HOSPITAL = Path(__file__).with_name("hospital.yaml")
HEALTH_CARE = HOSPITAL.read_text()

# Text that would end a string, a comment or a rule if it reached the Rego unescaped.
AWKWARD = ['q"} x := {"', "back\\slash", "a#b`c", "医生", "é\ufeff\u202e😀", '"quoted"', "data.partseal.x", "$\\u0041"]
VALUES = ["a", "b", *AWKWARD]
TYPES = ["text/plain", "text/csv", "image/png", "audio/wav", "application/dicom", "application/json"]
TYPES += ["application/fhir+json", "application/octet-stream"]


def policy_of(document, **rego):
    """`rego` gives the text of team modules: `team="..."` is the file team.rego."""
    text = document if isinstance(document, str) else json.dumps(document)
    return parse_policy(text.encode(), "policy.yaml", lambda name: (rego[name.removesuffix(".rego")].encode(), name))


@asynccontextmanager
async def engine_of(document, opa_url=None, **rego):
    engine = await start_engine(policy_of(document, **rego), opa_url)
    try:
        yield engine
    finally:
        await engine.close()


def path_in(policy, *names, **more):
    sender, *nodes, recipient = map(policy.principal, names)
    return PartPath(sender, tuple(nodes), recipient, **more)


@contextmanager
def opa_server(*arguments, port=None):
    port = port or free_port()
    command = [program("opa"), "run", "--server", "--skip-version-check", "--addr", f"127.0.0.1:{port}", *arguments]
    with serving(command, port, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        yield f"http://127.0.0.1:{port}"


class Generator:
    """Each generator draws from a few values only, so that its formulas are often satisfied."""

    def __init__(self, random):
        self.random = random
        self.values = random.sample(VALUES, 3)

    def some(self, choices, least=0, most=2):
        return self.random.sample(list(choices), self.random.randint(least, most))

    def sometimes(self, chance, fields):
        return {key: value for key, value in fields.items() if self.random.random() < chance}

    def formula(self, depth=2):
        if depth == 0 or self.random.random() < 0.5:
            name, value = self.random.choice(["role", "org"]), self.random.choice(self.values)
            return f"{name}:{json.dumps(value, ensure_ascii=False)}"
        operator = self.random.choice([" AND ", " OR ", " OR "])
        return "(" + operator.join(self.formula(depth - 1) for _ in range(self.random.randint(2, 3))) + ")"

    def principal(self):
        return {
            "role": self.some(self.values, 1, 3),
            "org": self.some(self.values, 1, 3),
            "clearance": self.random.choice([*LEVELS, "high", "high"]),
            "certified": self.some(["hipaa", "pci"]),
            "caches": self.random.random() < 0.15,
            "relays": self.random.random() < 0.4,
        }

    def declaration(self):
        narrowed = {"category": self.some(self.values, 1), "detects": self.some(["us-ssn", "email"], 1)}
        unless = {"media": self.some([*TYPES, "text/*"], 1), **narrowed, "category": self.some(self.values, 1)}
        narrowed["unless"] = dict(self.some(unless.items(), 1))
        needs = {
            "confidentiality": self.random.choice(LEVELS),
            "cache": "no-cache",
            "senders": self.formula(),
            "nodes": self.formula(),
            "readers": self.random.choice([self.formula(), self.formula(), "recipient"]),
            "purposes": self.some(self.values, 1, 3),
            "integrity": "signed",
            "audit": "every-access",
            "filter": {"words": "x"},
            "regions": {kind: self.formula(1) for kind in self.some(self.values, 1)},
            "max-size": self.random.choice([0, 9, 10, 100, 2**40]),
        }
        return {
            "match": {"media": self.some([*TYPES, "text/*", "*/*"], 1, 3), **self.sometimes(0.25, narrowed)},
            **self.sometimes(0.25, needs),
            **self.sometimes(0.1, {"compliance": "hipaa"}),
            **self.sometimes(0.6, {"emergency": self.formula(1)}),
        }

    def policy(self):
        modalities = {name: self.declaration() for name in self.some(VALUES, 3, 5)}
        principals = {name: self.principal() for name in VALUES if "\\" not in name}
        extras = {"produces": ["text/*"], "requires": self.formula(1)}
        transformer = {"may": self.values[:2], "takes": list(modalities)[1:], **self.sometimes(0.5, extras)}
        transformer |= self.sometimes(0.8, {"retain": "none", "takes": list(modalities)})
        return {
            "principals": principals,
            "modalities": modalities,
            "categories": self.some(self.values, 2, 3),
            "transformers": {self.random.choice(list(principals)): transformer},
            "urgent-senders": self.formula(1),
        }

    def claim(self):
        return Label(
            **self.sometimes(
                0.3,
                {
                    "confidentiality": self.random.choice(LEVELS),
                    "compliance": ("hipaa",) * (self.random.random() < 0.3),
                    "no_cache": True,
                    "readers": (parse(self.formula(1)),),
                    "nodes": (parse(self.formula(1)),),
                    "end_to_end": True,
                    "max_size": self.random.choice([5, 11, 2**60]),
                },
            )
        )

    def facts(self):
        return Facts(
            self.random.choice(TYPES),
            tuple(self.some(TYPES[:-1], 1, 1)) if self.random.random() < 0.2 else (),
            tuple(map(fold, self.some(self.values))),
            tuple(self.some(["us-ssn", "email"], most=1)),
            (self.claim(),) if self.random.random() < 0.3 else (),
        )

    def path(self, policy):
        names = [self.random.choice([*policy.principals] * 9 + ["stranger"]) for _ in range(self.random.randint(2, 3))]
        job = None
        if self.random.random() < 0.15:
            names[-1] = self.random.choice([*policy.transformers] * 5 + [names[-1]])
            job = Transform(fold(self.random.choice(self.values)), tuple(self.some(TYPES, most=1)))
        return path_in(
            policy,
            *names,
            purpose=self.random.choice([None, "nul\0new\nline", *map(fold, self.values * 2)]),
            forwarded=self.random.random() < 0.3,
            echo=self.random.random() < 0.1,
            transform=job,
            urgency=self.random.choice([None, "high", "low"]),
        )
