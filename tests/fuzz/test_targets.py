import random
import re
import subprocess
import sys
from importlib import import_module
from importlib.util import find_spec

import pytest

from fuzz import ROOT, TARGETS
from fuzz.trees import restructured
from partseal.crypto import frames, verification
from partseal.model.formula import MAX_LENGTH, FormulaError, parse
from partseal.protocols.a2a.document import Request
from tests.support.programs import missing


def try_changes(name, count):
    target, chance = import_module(f"fuzz.{name}"), random.Random(name)
    seeds = [*target.seeds()]
    for seed in seeds:
        target.check(seed)
    for _ in range(count):
        seed = chance.choice(seeds)
        place = chance.randrange(len(seed))
        spliced = seed[:place] + chance.choice(target.WORDS) + seed[place + chance.randrange(2) :]
        target.check(restructured(target, seed, chance) or spliced)


@pytest.mark.parametrize("name", TARGETS)
def test_a_parser_keeps_its_promises_on_its_seeds_and_changes_to_them(name):
    try_changes(name, 100 if name == "policy" else 500)


@pytest.mark.parametrize("name", ["openai", "anthropic", "gemini", "mcp", "http_api"])
def test_an_integer_of_over_64_bits_is_written_or_refused_wherever_it_stands(name):
    target = import_module(f"fuzz.{name}")
    for seed in target.seeds():
        for value in re.finditer(rb'(?<=[ \[])(?:"[^"\\]*"(?!:)|\d+|\{\}|\[\])', seed):
            target.check(b"%s%d%s" % (seed[: value.start()], 10**30, seed[value.end() :]))
    if name == "anthropic":
        target.check(b'{"mcp_servers": %d}' % 10**30)


@pytest.mark.parametrize(
    ("name", "owner", "attribute", "fault"),
    [
        (
            "wire",
            Request,
            "encode",
            lambda self, real=Request.encode: (e := real(self))._replace(body=e.body.replace(b"hi", b"ho")),
        ),
        ("envelope", verification, "_verify_once", lambda *_: None),
        ("frames", frames, "_by_entry", lambda pairs, kind: pairs),
    ],
)
def test_a_target_notices_a_planted_fault(monkeypatch, name, owner, attribute, fault):
    import_module(f"fuzz.{name}")
    monkeypatch.setattr(owner, attribute, fault)
    with pytest.raises((AssertionError, TypeError, ValueError)):
        try_changes(name, 500)


def test_a_formula_whose_canonical_text_would_be_too_long_to_read_again_is_refused():
    longest = "a:" + "ß" * (MAX_LENGTH // 2 - 1)
    assert parse(parse(longest).text).text == "a:" + "s" * (MAX_LENGTH - 2)
    with pytest.raises(FormulaError, match="canonical spelling"):
        parse(longest + "x")


def test_the_command_runs_a_target_under_atheris(tmp_path):
    if find_spec("atheris") is None:
        (missing if sys.platform == "linux" else pytest.skip)("atheris")
    command = [sys.executable, "-m", "fuzz", "formula", "--seconds", "1", "--keep", tmp_path]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace", timeout=200)
    assert ran.returncode == 0 and "cov: " in ran.stderr, ran.stderr
    assert any((tmp_path / "formula" / "corpus").iterdir())
