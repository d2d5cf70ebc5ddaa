"""One declaration is enforced twice, by Rego and by the ciphertext, and the two agree."""

import json
import random

import pytest

from partseal.crypto.sealer import Sealer
from partseal.model.errors import Denied
from partseal.model.formula import parse
from partseal.model.label import Facts, Label, PartPath
from partseal.model.principal import LEVELS
from partseal.policy.engine import start_engine
from partseal.policy.language import load_policy
from tests.support.keys import keyrings
from tests.support.sealing import NOTE, seal, stored

VALUES = {"role": ["nurse", "Médecin", "night shift"], "org": ["mercy", "vendor"], "certified": ["hipaa", "pci"]}
NAMES = [f"agent-{number}" for number in range(6)]
TYPES = ["text/plain", "image/png", "audio/wav"]


def formula(dice, depth=2):
    if depth == 0 or dice.random() < 0.3:
        name = dice.choice([*VALUES, *VALUES, "id", "clearance"])
        value = dice.choice({**VALUES, "id": NAMES, "clearance": LEVELS}[name])
        return f'{name}:"{dice.choice([value, value.upper()])}"'
    return "(" + dice.choice([" AND ", " OR ", " OR "]).join(formula(dice, depth - 1) for _ in range(2)) + ")"


def principal(dice):
    held = {name: [value for value in values if dice.random() < 0.7] for name, values in VALUES.items()}
    return {name: values for name, values in held.items() if values} | {
        "clearance": dice.choice([*LEVELS, "high", "high"]),
        "relays": dice.random() < 0.3,
    }


def declaration(dice, media):
    fields = {"match": {"media": media}}
    if dice.random() < 0.2:
        fields |= {"compliance": ["hipaa"], "purposes": ["treatment"]}
    else:
        fields["confidentiality"] = dice.choice(LEVELS)
    if dice.random() < 0.8:
        fields["readers"] = "recipient" if dice.random() < 0.2 else formula(dice)
    return fields


@pytest.mark.parametrize("seed", range(8))
async def test_rego_calls_a_principal_a_reader_exactly_when_its_key_opens_the_part(seed, tmp_path):
    dice = random.Random(seed)
    document = {
        "version": 1,
        "principals": {name: principal(dice) for name in NAMES},
        "modalities": {f"kind-{number}": declaration(dice, media) for number, media in enumerate([*TYPES, "text/*"])},
    }
    (tmp_path / "policy.json").write_text(json.dumps(document))
    policy = load_policy(tmp_path / "policy.json")
    held = keyrings({name: policy.principal(name).attributes for name in NAMES})
    sealers = {name: Sealer(keyring) for name, keyring in held.items()}
    engine = await start_engine(policy)
    verdicts = set()
    for _ in range(8):
        claims = (Label(readers=(parse(formula(dice)),)),) if dice.random() < 0.3 else ()
        label = await engine.label(
            Facts(dice.choice(TYPES), tuple(dice.sample(TYPES, dice.randrange(2))), claims=claims)
        )
        sender, addressee = dice.sample(NAMES, 2)
        end_to_end = addressee if label.end_to_end else None
        envelope = stored(seal(by=sealers[sender], formula=label.seal_to, end_to_end=end_to_end, label=label))
        assert envelope.sealed == label.sealed
        for name in NAMES:
            path = PartPath(policy.principal(sender), (), policy.principal(name), "treatment", name != addressee)
            reads = (await engine.decide(label, path)).outcome == "readable"
            try:
                opens = sealers[name].open(envelope) == NOTE
            except Denied:
                opens = False
            assert reads == opens == sealers[name].can_open(envelope), (name, label)
            verdicts.add(reads)
    await engine.close()
    assert verdicts == {True, False}
