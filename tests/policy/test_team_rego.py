import pytest

from partseal.model.errors import InputError, Unavailable
from partseal.model.label import Facts, Label
from tests.support.policies import HEALTH_CARE, engine_of, path_in

POLICY = HEALTH_CARE + "rego: team.rego"
HEAD = "package partseal.teams.mine\n"


def denying(condition):
    return f'{HEAD}deny contains "team.x" if {{\n\t{condition}\n}}'


async def test_a_team_adds_denials_and_can_take_none_away():
    team = denying('input.purpose == "marketing" # time.now_ns() in a comment is fine')
    team += '\n_deny := set()\n_rules := set()\nallow := true\nresult := {"decision": {"outcome": "readable"}}'
    async with engine_of(POLICY, team=team) as engine:
        path = path_in(engine.policy, "intake", "billing")
        assert (await engine.decide(Label(), path)).outcome == "readable"
        assert (await engine.decide(Label(), path._replace(purpose="marketing"))).rules == ("team.x",)
        assert "reader.not-allowed" in (await engine.decide(await engine.label(Facts("audio/wav")), path)).rules


async def test_a_computed_rule_name_cannot_carry_text_into_a_log():
    async with engine_of(POLICY, team=f"{HEAD}deny contains input.purpose if input.forwarded") as engine:
        for purpose in ("Jane Doe\r\n", None):
            path = path_in(engine.policy, "intake", "billing", purpose=purpose, forwarded=True)
            assert (await engine.decide(Label(), path)).rules == ("team.denied",)


async def test_a_rule_that_fails_refuses():
    async with engine_of(POLICY, team=denying('input.forwarded\n\tstartswith(input.purpose, "x")')) as engine:
        with pytest.raises(Unavailable):
            await engine.decide(Label(), path_in(engine.policy, "intake", "billing", forwarded=True))


@pytest.mark.parametrize(
    ("team", "said"),
    [
        *(
            (denying(f"{call} != 1"), f'team.rego:3:2: "{call.partition("(")[0]}" is not allowed')
            for call in ("time.now_ns()", "http.send({})", 'rand.intn("a", 2)', "opa.runtime()", "print(1)", "nope(1)")
        ),
        (denying('time["now_ns"]() > 1'), "write plain names and calls"),
        (denying("time . now_ns() > 1"), "write plain names and calls"),
        (denying('$"{time.now_ns()}" != ""'), "write plain names and calls"),
        (denying("true") + "\nprint(x) := 1", '"print" is not allowed'),
        (denying("true") + '\nx :=\nsprintf("a", [])', '"sprintf" is not allowed'),
        (denying("data.other.flag"), '"data" is not allowed'),
        (denying("x with input as {}"), '"with" is not allowed'),
        (denying("count({x | some x in input.nodes}) > 1"), '"|" is not allowed'),
        (denying("every x in input.nodes { not x.known }"), '"every" is not allowed'),
        (denying("input.recipent.known"), 'did you mean "recipient"'),
        (denying("input.label.declaration"), 'did you mean "declarations"'),
        (denying("[" * 30 + "]" * 30), "nest at most"),
        (HEAD + "deny if input.echo", "write the rule as"),
        (HEAD + 'denny contains "x" if input.echo', "there is no rule"),
        (HEAD + 'deny contains "Not here!" if input.echo', "a rule's name is"),
        ('package partseal.decide\n_reader := true\ndeny contains "x"', "must start with"),
        (denying("input.echo ==="), 'team.rego:3:15: "=" cannot stand here'),
        (denying("unknown_name"), "team.rego"),
        (denying("input.echo\n\tunknown_name"), 'team.rego:4:2: "unknown_name" is not defined'),
    ],
)
async def test_a_module_that_could_go_wrong_silently_is_refused(team, said):
    with pytest.raises(InputError) as raised:
        await engine_of(POLICY, team=team).__aenter__()
    assert said in str(raised.value)
