"""Whatever team Rego is accepted gives one answer on the embedded engine and on a real OPA server."""

import json
import subprocess
from collections import Counter
from random import Random

import pytest

from partseal.model.errors import InputError, Malformed, Unavailable
from partseal.policy.team_rego import read_team_module
from tests.support.policies import engine_of, opa_server
from tests.support.programs import program
from tests.support.team_rules import MAY_FAIL, PRELUDE, question, rule

POLICY = "modalities: {text: {match: {media: text/*}}}\nrego: team.rego"
HEAD = "package partseal.teams.t\n" + PRELUDE
ORDINARY = r"""
input.purpose == "\u00e9"
input.purpose in {"a\nb", `b\n`, "q\"n", "\ud83d\ude00", "a\/b"}
input.purpose != null; contains(input.purpose, "n")
is_string(input.purpose); count(input.purpose) == 3
input.transform != null; not input.transform.operation in {"resize"}
not input.transform.operation == "resize"
input.transform.operation != "resize"
not input.nodes[0].known
input.nodes[_].attributes[_] == "org:a"
some node in input.nodes; not "region:us" in node.attributes
is_string(input.purpose); some node in input.nodes; not endswith(trim_prefix(input.purpose, "c"), "e")
input.label.purposes != null; not input.purpose in input.label.purposes
concat("+", input.sender.attributes) == ""
count(roles & {"é"}) + level > 9
not has(input.recipient, "region:us")
not input.label.regions.face
""".strip().splitlines()


def denial(condition, number=0):
    return f'deny contains "r{number}" if {{ {condition} }}'


def accepted(text):
    try:
        return bool(read_team_module((HEAD + text).encode(), "team.rego"))
    except InputError:
        return False


async def compared(rules, questions):
    """Return how often each rule denied, once both engines have given the same answers."""

    async def answer(engine, asked):
        try:
            return (await engine.decide(*asked)).rules
        except Unavailable:
            return ("failed",)

    seen, team = Counter(), HEAD + "\n".join(rules)
    with opa_server() as url:
        async with engine_of(POLICY, team=team) as embedded, engine_of(POLICY, url, team=team) as server:
            for asked in questions:
                ours, theirs = await answer(embedded, asked), await answer(server, asked)
                assert ours == theirs, (
                    [each for each in rules if any(f'"{n}"' in each for n in {*ours} ^ {*theirs})],
                    asked,
                )
                seen.update(ours)
            for engine in (embedded, server):
                with pytest.raises(Malformed):
                    await engine.decide(asked[0], asked[1]._replace(purpose="\uffff"))
    return seen


async def test_ordinary_rules_are_accepted_and_answered_alike():
    random = Random(0)
    seen = await compared([*map(denial, ORDINARY, range(99))], [question(random) for _ in range(80)])
    assert [each for number, each in enumerate(ORDINARY) if not 0 < seen[f"r{number}"] < 80] == []


@pytest.mark.parametrize("seed", range(4))
async def test_generated_rules_that_are_accepted_are_answered_alike(seed):
    random = Random(seed)
    rules = [*filter(accepted, (rule(random, number) for number in range(150)))]
    assert 60 < len(rules) < 140
    # Only a denial's last condition may fail on a null. One failure hides every other answer, so these come second.
    safe = [each for each in rules if accepted(each.replace("\n}", "\n\ttrue\n}"))]
    seen = await compared(safe, [question(random) for _ in range(24)])
    assert len(seen) > 15 and not seen["failed"]
    failing = [each.replace("{\n", "{\n\tinput.forwarded\n", 1) for each in rules if each not in safe]
    assert failing and await compared(failing, [question(random) for _ in range(24)])


async def test_a_built_in_that_is_given_null_refuses_on_both():
    random = Random(1)
    rules = [denial(f"input.echo; {each}", number) for number, each in enumerate(MAY_FAIL)]
    assert 0 < (await compared(rules, [question(random) for _ in range(20)]))["failed"] < 20


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (denial('not input.transform.operation in {"resize"}'), "input.transform != null"),
        (denial('not startswith(job, "re")'), "job may be undefined"),
        (denial('not has(input.nodes[0], "org:a")'), "may be undefined"),
        (denial('concat(",", roles) == ""'), "expected array, not set of string"),
        (denial('startswith(input.purpose, "c"); input.echo'), "put `input.purpose != null` on a line before"),
        (denial('some n in input.nodes; startswith(input.purpose, "c")'), "may be null"),
        (denial('input.purpose < "b"'), "expected number"),
        (denial("input.label.confidentiality == 3"), "string and number"),
        (denial("count(input.nodes) / 2 > 0"), "numbers are whole"),
        (denial("count(input.nodes) > 0.5"), "must be whole"),
        (denial('(input.purpose == "a") == input.echo'), "bind it first"),
        (denial('"org:a" in input.nodes[_].attributes'), "some ... in"),
        (denial("input.echo\n(level + 1) * 2 > 3"), "a line cannot start with"),
        (denial("some node in input.nodes; node.knwon"), 'did you mean "known"'),
        ("a := 1 if input.echo\na := 2 if input.forwarded\n" + denial("a == 1"), "two values at once"),
        ("a := n if { some n in listed }\n" + denial('a == "x"'), "two values at once"),
        ("a if not a\n" + denial("a"), "refers to itself"),
        (denial("names - roles & names == roles"), "group & and - differently"),
        (denial("listed[_] == input.sender.attributes[_]"), "some ... in"),
        (denial("not\u00a0input.echo"), "NO-BREAK SPACE"),
        ('deny contains "r" if { input.echo', "ends in the middle"),
    ],
)
def test_a_form_that_the_engines_answer_differently_is_refused_with_its_place(text, said):
    with pytest.raises(InputError, match=r"^team\.rego:\d+:\d+: ") as raised:
        read_team_module((HEAD + text).encode(), "team.rego")
    assert said in str(raised.value)


def test_no_function_of_a_teams_can_have_the_name_of_a_built_in():
    listed = json.loads(subprocess.check_output([program("opa"), "capabilities", "--current"]))["builtins"]
    names = {each["name"] for each in listed if "." not in each["name"]}
    assert "print" in names and accepted(f"mine(x) := x\n{denial('true')}")
    assert [name for name in names if accepted(f"{name}(x) := x\n{denial('true')}")] == []
