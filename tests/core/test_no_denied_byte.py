"""Over random policies and messages, nothing that the policy denies is in any output.

Who may read what is worked out here from the policy's document, and not by the engine.
"""

import json
import random
from contextlib import suppress
from itertools import pairwise

import pytest

from partseal.model.errors import Denied
from partseal.protocols.a2a.document import Dialect
from tests.support.core import CARD, SSN, Conversation, Core
from tests.support.dialects import BEGUN, DONE, bodies_of, chunk, said, texts_in, tokens, update, whole_task

LEVELS = ("public", "low", "high")
# The attributes are those of the `core` fixture's keys.
CALLERS = {"desk": {"role": "desk", "clearance": "low"}, "clerk": {"role": "billing", "clearance": "high"}}
PRINCIPALS = {**CALLERS, "agent": CALLERS["clerk"], "router": {"zone": "inside"}}
MEDIA = ["text/*", "application/json"]
CATEGORIES = ("red", "green", "blue")


def random_policy(chance):
    def needs():
        readers = chance.choice([None, "role:desk", "role:billing", "role:billing OR role:desk"])
        level = chance.choice(LEVELS[1:] if readers else LEVELS)
        nodes = chance.choice([None, None, None, "zone:inside", "zone:outside"])
        stated = {"confidentiality": level, "readers": readers, "nodes": nodes}
        return {key: value for key, value in stated.items() if value}

    text = {"match": {"media": MEDIA}, "confidentiality": chance.choice(LEVELS[:2])}
    text["filter"] = {"action": chance.choice(["redact", "block"]), "detectors": "us-ssn"}
    modalities = {name: {"match": {"media": MEDIA, "category": name}, **needs()} for name in CATEGORIES}
    modalities |= {"text": text, "card": {"match": {"media": MEDIA, "detects": "credit-card"}, **needs()}}
    denied = chance.choice(["refuse", "withhold", "withhold"])
    return {"version": 1, "principals": PRINCIPALS, "modalities": modalities, "denied-parts": denied}


def may_read(policy, name, declaration, sealed):
    needs, who = policy["modalities"][declaration], PRINCIPALS[name]
    cleared = LEVELS.index(who["clearance"]) >= LEVELS.index(needs["confidentiality"])
    on_the_path = not sealed or needs.get("nodes") != "zone:outside"
    return cleared and on_the_path and who["role"] in needs.get("readers", who["role"])


class Writer:
    """Writes random documents, and notes the declaration of each secret that it puts in."""

    def __init__(self, chance):
        self.chance, self.secrets = chance, {}

    def secret(self):
        """Return a text, and the metadata that labels it."""
        kind = self.chance.choice([*CATEGORIES, "text", "text", "card", "ssn"])
        words = {"card": CARD, "ssn": SSN}.get(kind) or "".join(self.chance.choices("qwxyz", k=12))
        self.secrets[words] = kind
        return words, {"content_category": kind} if kind in CATEGORIES else {}

    def part(self):
        words, marks = self.secret()
        return self.chance.choice([{"text": f"({words})"}, {"data": {"note": words}}]) | {"metadata": marks}

    def aside(self):
        copy = self.part()
        return {"metadata": self.chance.choice([{}, {"copy": copy}, {"copy": json.dumps(copy)}])}

    def parts(self):
        """Return the parts of a message or an artifact, and its other fields."""
        if self.chance.random() < 0.3:
            words, marks = self.secret()
            return [{"text": f"({words})"}], {"metadata": marks}
        return [self.part() for _ in range(self.chance.randint(1, 2))], self.aside()

    def message(self):
        parts, fields = self.parts()
        return said(*parts, name=f"s{self.chance.randrange(99)}", **fields)

    def pieces(self):
        words, marks = self.secret()
        cuts = [0, *sorted(self.chance.sample(range(1, len(words)), 3)), len(words)]
        return ["(", *(words[start:end] for start, end in pairwise(cuts)), ")"], marks

    def task(self):
        parts, fields = self.parts()
        return whole_task(*parts, artifact=fields, message=self.message(), history=[self.message()], **self.aside())

    def events(self, number):
        kind = self.chance.randrange(3)
        if kind == 0:
            return [update(self.message(), **self.aside())]
        pieces, marks = self.pieces()
        if kind == 1:
            return [update(each | {"metadata": marks}) for each in tokens(*pieces)]
        # Only the first chunk says what the artifact is.
        first, *rest = [{"text": pieces[0], "metadata": marks}, *({"text": each} for each in pieces[1:])]
        artifact = {"artifactId": f"a{number}"}
        return [chunk(first, artifact=artifact), *(chunk(each, artifact=artifact, append=True) for each in rest)]


def traces(words):
    """Return what shows that a secret, or a telling piece of it, is there."""
    return ["1111 1", "4111 "] if words == CARD else ["536-9", "0-4399"] if words == SSN else [words[:8], words[-8:]]


@pytest.mark.parametrize("seed", range(4))
def test_no_denied_byte_is_in_any_output(core, seed):
    chance, denied, delivered = random.Random(seed), 0, 0
    policy = random_policy(chance)
    with Core.of(policy, core.sealers) as judge:
        for _ in range(100):
            writer, caller, sealed = Writer(chance), chance.choice([*CALLERS]), chance.random() < 0.5
            asked = Conversation(judge, caller, sealed=sealed, dialect=chance.choice([*Dialect]))
            form = chance.choice(["request", "reply", "stream"])
            with suppress(Denied):
                if form == "request":
                    parts, fields = writer.parts()
                    asked.ask(*parts, **fields)
                elif form == "reply":
                    asked.reply(writer.task())
                else:
                    asked.stream(BEGUN, *(each for number in range(3) for each in writer.events(number)), DONE)
            got = asked.delivered if form == "request" else b"".join(asked.outputs)
            seen = got.decode() + "".join(texts_in(bodies_of(got)))
            wire, log = asked.wire.decode("latin-1"), repr([tuple(entry) for entry in asked.log])
            for words, kind in writer.secrets.items():
                reader = "agent" if form == "request" else caller
                allowed = kind != "ssn" and may_read(policy, reader, kind, sealed)
                public = allowed and {policy["modalities"][each]["confidentiality"] for each in ("text", kind)} == {
                    "public"
                }
                for trace in traces(words):
                    assert allowed or trace not in seen, (form, kind, seen)
                    assert public or trace not in wire, (form, kind)
                    assert trace not in log
                denied, delivered = denied + (not allowed), delivered + (words in seen)
    assert denied > 20 and delivered > 20
