"""Policy files. A bad one gets a message that names the file and is safe to print; a good one compiles."""

import json
import unicodedata

from fuzz import ROOT, SAMPLES, trees
from partseal.model.errors import InputError
from partseal.policy.language import parse_policy
from partseal.policy.source import Source

_TEAM = (SAMPLES / "policy" / "team.rego").read_bytes()
_SYNTAX = """&a *a <<: !!binary !!set !!python/name:a ? - | > --- ... %YAML %TAG ~ .inf .nan 0x1 0o7 1e999 1_0
2026-13-45 [ ] { } "\\ud800" "\\0" "\\e" \\U99999999 \ufeff \u0085 \u2028 (?i) (a*)* \\C [[:a:]] a{9999}"""
_KEYS = """rego team.rego patterns words detects emergency urgent-senders denied-parts missing-parts withhold block
max-output max-size requires speaks-for clearance recipient regions */* 9EiB 1e9MiB ²"""
WORDS = [word.encode() for word in (*_SYNTAX.split(), *_KEYS.split())]


def seeds():
    starters = (ROOT / "partseal" / "policy" / "starters").glob("*.yaml")
    for path in [SAMPLES / "policy" / "policy.yaml", *sorted(each for each in starters if ".cases" not in each.name)]:
        yield path.read_bytes()
        # Small ones too, since reading YAML is slow.
        whole = Source(path.read_bytes(), path.name).data
        yield json.dumps(whole).encode()
        for name, declaration in whole["modalities"].items():
            small = {"version": 1, "principals": {"a": {"org": "x"}}, "modalities": {name: declaration}}
            yield json.dumps(small).encode()
    yield b"version: 1\nprincipals:\n  a: &a {org: x}\n  b: {<<: *a}\nmodalities:\n  t:\n    match: {media: text/*}\n"


def check(data):
    try:
        policy = parse_policy(data, "policy.yaml", lambda name: (_TEAM, "team.rego"))
    except InputError as error:
        message = str(error)
        assert message.startswith(("policy.yaml", "team.rego"))
        assert not {"Cc", "Cs"} & {unicodedata.category(each) for each in message.replace("\n", "")}
        return
    assert len(policy.digest) == 64
    for text in policy.rego.values():
        text.encode()


def change(data, chance):
    return trees.changed_json(data, chance, WORDS)
