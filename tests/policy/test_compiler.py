import json
import os
import subprocess
from random import Random

import pytest

from partseal.model.label import Facts
from tests.support.policies import AWKWARD, HEALTH_CARE, Generator, engine_of, path_in
from tests.support.programs import ROOT, program


def run(name, *arguments):
    environment = {**os.environ, "REGAL_DISABLE_VERSION_CHECK": "1"}
    done = subprocess.run([program(name), *map(str, arguments)], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr


def awkward():
    document = Generator(Random(3)).policy()
    names = [*AWKWARD, "if", "input", "test_x", "todo", "a-b", "a.b", "a_b_2", "x" * 100, *map(str, range(100))]
    document["modalities"] |= {name: Generator(Random(name)).declaration() for name in names}
    return json.dumps(document)


@pytest.mark.parametrize("text", [HEALTH_CARE, awkward(), "modalities: {}"], ids=["starter", "awkward", "empty"])
def test_generated_rego_passes_opa_check_and_regal(partseal, tmp_path, text):
    (tmp_path / "policy.yaml").write_text(text)
    assert partseal("policy", "compile", tmp_path / "policy.yaml", "--out", tmp_path / "out").code == 0
    run("opa", "check", "--strict", tmp_path / "out")
    run("regal", "lint", "--format", "compact", tmp_path / "out")


def test_the_librarys_own_tests_pass():
    run("opa", "test", ROOT / "rego")


@pytest.mark.parametrize("value", AWKWARD)
async def test_no_name_or_value_changes_the_meaning(value):
    quoted = json.dumps(value, ensure_ascii=False)
    document = {
        "principals": {"in": {"role": [value]}, "out": {"role": value + "x"}},
        "modalities": {
            value: {"match": {"media": "a/b", "category": [value]}, "readers": f"role:{quoted}", "purposes": [value]}
        },
    }
    async with engine_of(document) as engine:
        label = await engine.label(Facts("a/b", (), (value,)))
        assert label.declarations == (value,)
        assert (await engine.label(Facts("a/b", (), (value[:-1],)))).undeclared == ("a/b", "category")
        assert (await engine.decide(label, path_in(engine.policy, "out", "in", purpose=value))).outcome == "readable"
        denied = await engine.decide(label, path_in(engine.policy, "in", "out", purpose=f"{value}\0"))
        assert denied.rules == ("purpose.not-allowed", "reader.not-allowed")
