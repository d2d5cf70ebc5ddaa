"""Labels follow the data: taints, the labels that they give, and who may read those. On both engines."""

from collections import Counter
from random import Random

import pytest

from partseal.content.claims import read_claim
from partseal.crypto import labels
from partseal.model.errors import Malformed, TooLarge
from partseal.model.formula import parse
from partseal.model.label import Facts, Label, PartPath, Transform
from partseal.policy.following import Taint, claim_of, join, output_claim, release_for, taints_of
from partseal.policy.source import Problems
from tests.support.policies import Generator, engine_of, opa_server, policy_of

CLINIC = """
principals:
  intake: {}
  lab: {}
  doctor: {role: clinician, clearance: high, certified: hipaa, members: 2}
  nurse: {role: clinician, clearance: high, certified: hipaa, remembers: yes}
  medic: {role: medic}
  scheduler: {clearance: low}
  vendor: {}
  edge: {caches: true}
  translator: {clearance: high, certified: hipaa}
  speller: {clearance: high, certified: hipaa}
  deidentifier: {clearance: high, certified: hipaa}
modalities:
  text: {match: {media: [text/*, application/json]}, emergency: "role:medic"}
  chart: {match: {media: x/chart}, compliance: hipaa, readers: "role:clinician", purposes: [care, pay]}
  scan: {match: {media: x/scan}, confidentiality: high, emergency: "role:medic"}
  memo: {match: {media: x/memo}, confidentiality: moderate, readers: "role:clinician", derived: None}
  rota: {match: {media: x/rota}, compliance: hipaa, derived: {confidentiality: low}}
  talk: {match: {media: x/talk}, readers: recipient, emergency: "role:medic"}
  notice: {match: {media: x/notice}, confidentiality: low}
transformers:
  translator: {may: go, takes: [text, chart, talk]}
  speller: {may: go, takes: text}
  deidentifier: {may: go, takes: [text, chart, scan]}
releases:
  triage:
    from: [chart]
    by: role:clinician
    schema:
      type: object
      properties: {urgent: {type: boolean}, slot: {enum: [am, pm]}, floor: {type: integer, minimum: 0, maximum: 2}}
      additionalProperties: false
    becomes: {confidentiality: low}
  anonymous: {from: chart, transformer: deidentifier, becomes: {confidentiality: low}}
"""


@pytest.fixture(scope="module", params=["embedded", "opa"])
def opa_url(request):
    if request.param == "embedded":
        yield None
    else:
        with opa_server() as url:
            yield url


class Clinic:
    def __init__(self, engine):
        self.engine, self.policy, self.who = engine, engine.policy, engine.policy.principal

    async def read(self, media, origin, reader="doctor", security=None):
        label = await self.engine.label(Facts(media, claims=(read_claim(security),) if security else ()))
        return taints_of(self.policy, label, self.who(origin), self.who(reader))

    async def made(self, *taints, media="text/plain"):
        return await self.engine.label(Facts(media, claims=(claim_of(join(sum(taints, ()))),)))

    async def decide(self, label, to, *via, **more):
        path = PartPath(self.who("doctor"), tuple(map(self.who, via)), self.who(to), "care", **more)
        return await self.engine.decide(label, path)

    async def readers(self, label):
        """Also hold the ciphertext to the same answer."""
        names = [name for name in self.policy.principals if name not in self.policy.transformers]
        found = {name for name in names if (await self.decide(label, name)).outcome == "readable"}
        assert found == {n for n in names if not label.seal_to or label.seal_to.satisfied_by(self.who(n).attributes)}
        return found


@pytest.fixture
async def clinic(opa_url):
    async with engine_of(CLINIC, opa_url) as engine:
        yield Clinic(engine)


async def test_what_is_made_from_a_chart_is_for_its_readers_and_its_origin(clinic):
    label = await clinic.made(await clinic.read("x/chart", "intake"))
    assert await clinic.readers(label) == {"doctor", "nurse", "intake"}
    assert (label.confidentiality, label.compliance, label.purposes) == ("high", ("hipaa",), ("care", "pay"))
    assert (label.declarations, label.inherited, label.no_cache) == (("text",), ("chart",), True)
    assert (await clinic.decide(label, "nurse", "edge")).rules == ("node.caches", "node.not-certified")


async def test_an_origin_does_not_read_what_also_drew_on_anothers_part(clinic):
    mine = await clinic.read("x/scan", "intake")
    for media in ("x/scan", "x/chart", "x/notice"):
        assert "intake" not in await clinic.readers(await clinic.made(mine, await clinic.read(media, "lab")))


async def test_an_items_own_declarations_ask_their_own_of_an_origin(clinic):
    taints = await clinic.read("x/chart", "intake")
    assert await clinic.readers(await clinic.made(taints, media="x/notice")) == {"doctor", "nurse"}
    assert await clinic.readers(await clinic.made(taints, media="x/rota")) == {"doctor", "nurse"}


async def test_the_next_reader_takes_on_the_same_taint(clinic):
    first = await clinic.read("x/chart", "intake")
    _, carried = labels.decode(labels.encode(Facts("text/plain"), await clinic.made(first)))
    relabelled = await clinic.engine.label(Facts("text/plain", claims=(carried,)))
    assert relabelled == carried
    assert taints_of(clinic.policy, relabelled, clinic.who("doctor"), clinic.who("nurse")) == first


async def test_derived_replaces_what_follows(clinic):
    assert await clinic.read("x/memo", "intake") == await clinic.read("text/plain", "intake") == ()
    assert await clinic.read("x/rota", "doctor") == (Taint("rota", Label(confidentiality="low"), frozenset()),)


async def test_end_to_end_follows_as_this_agent_and_the_origin(clinic):
    for taints in (
        await clinic.read("x/talk", "lab"),
        await clinic.read("text/plain", "lab", security={"readers": "recipient"}),
    ):
        label = await clinic.made(taints)
        assert await clinic.readers(label) == {"doctor", "lab"}
        assert (await clinic.decide(label, "translator", transform=Transform("go"))).outcome == "denied"
        assert not all(each.satisfied_by(clinic.who("medic").attributes) for each in label.emergency)


@pytest.mark.parametrize("security", [{"confidentiality": "moderate"}, {"readers": "role:clinician"}])
async def test_a_senders_own_security_follows_where_a_declaration_that_asks_the_same_does_not(clinic, security):
    memo = await clinic.read("x/memo", "lab", security=security)
    assert await clinic.readers(await clinic.made(memo)) == {"doctor", "nurse", "lab"}
    chart = await clinic.read("x/chart", "lab", security=security)
    _, left, _ = release_for(clinic.policy, chart, clinic.who("doctor"), {})
    assert await clinic.readers(await clinic.made(left)) == {"doctor", "nurse", "lab"}


async def test_an_old_or_foreign_label_follows_whole(clinic):
    clinicians = (parse("role:clinician"),)
    old = Label(("memo",), confidentiality="moderate", readers=clinicians, own_readers=True)
    foreign = Label(("theirs",), confidentiality="moderate", nodes=(parse("zone:a"),), purposes=("care",))
    doctor = clinic.who("doctor")
    assert taints_of(clinic.policy, old, doctor, doctor)[0].needs.readers == clinicians
    assert taints_of(clinic.policy, foreign, doctor, doctor) == (
        Taint("", foreign._replace(declarations=()), frozenset()),
    )


async def test_a_transformer_must_take_each_taint_and_never_a_senders_own_readers(clinic):
    async def outcome(taints, name):
        return (await clinic.decide(await clinic.made(taints), name, transform=Transform("go"))).outcome

    chart = await clinic.read("x/chart", "intake")
    assert (await outcome(chart, "translator"), await outcome(chart, "speller")) == ("transform", "denied")
    assert (
        await outcome(await clinic.read("text/plain", "lab", security={"cache": "no-cache"}), "speller") == "transform"
    )
    assert await outcome(await clinic.read("text/plain", "lab", security={"readers": "a:b"}), "speller") == "denied"


async def test_the_glass_is_broken_only_by_who_could_break_it_on_each_input(clinic):
    async def may(*media):
        label = await clinic.made(*[await clinic.read(each, "intake") for each in media])
        return bool(label.emergency) and all(
            each.satisfied_by(clinic.who("medic").attributes) for each in label.emergency
        )

    assert [await may("x/scan"), await may("x/chart"), await may("x/scan", "x/chart")] == [True, False, False]


async def test_a_release_lifts_only_its_declarations_for_a_value_that_fits(clinic):
    chart, doctor = await clinic.read("x/chart", "intake"), clinic.who("doctor")
    release, left, value = release_for(clinic.policy, chart, doctor, {"urgent": True, "floor": 1.0})
    assert (release.name, release.bits, release.budget, repr(value)) == (
        "triage",
        6,
        256,
        "{'floor': 1, 'urgent': True}",
    )
    assert await clinic.readers(await clinic.made(left)) == {"doctor", "nurse", "scheduler", "intake"}
    scan = await clinic.read("x/scan", "intake")
    assert {*scan} < {*release_for(clinic.policy, join(chart + scan), doctor, {})[1]}
    assert release_for(clinic.policy, scan, doctor, {}) is None
    assert release_for(clinic.policy, chart, clinic.who("intake"), {}) is None
    for value in ({"urgent": 1}, {"note": "x"}, {"floor": 1.5}, {"floor": True}, {"slot": "AM"}, "urgent", [{}], None):
        assert release_for(clinic.policy, chart, doctor, value) is None


async def test_a_transformers_release_lifts_a_declaration_and_a_taint_alike(clinic):
    async def readers(label):
        claim, name = output_claim(clinic.policy, label, "deidentifier")
        assert name == "anonymous"
        return await clinic.readers(await clinic.engine.label(Facts("text/plain", claims=(claim,))))

    chart = await clinic.engine.label(Facts("x/chart"))
    assert output_claim(clinic.policy, chart, "translator") == (chart, None)
    summary = await clinic.made(await clinic.read("x/chart", "intake"))
    assert await readers(chart) == await readers(summary) == {"doctor", "nurse", "scheduler"}
    for facts in (Facts("x/chart", ("x/scan",)), Facts("x/chart", claims=(Label(confidentiality="high"),))):
        assert await readers(await clinic.engine.label(facts)) == {"doctor", "nurse"}


async def test_a_formula_is_simplified_to_fit_or_refused(clinic):
    def own(formulas):
        return tuple(Taint("", Label(readers=(parse(each),)), frozenset()) for each in formulas)

    label = await clinic.made(own(["a:1", *(f"a:1 OR b:{n}" for n in range(70))]))
    assert label.seal_to == parse("a:1")
    for count in (65, 300):
        with pytest.raises(TooLarge, match=r"label\.too-large"):
            await clinic.made(own(f"b:{n}" for n in range(count)))


def test_a_taint_has_one_stored_form():
    text = '[1,"chart",{"confidentiality":"low","readers":["role:a"]},["intake","lab"]]'
    taint = Taint("chart", Label(confidentiality="low", readers=(parse("role:a"),)), frozenset({"lab", "intake"}))
    assert (Taint.parse(text), taint.text) == (taint, text)
    changes = [("[1,", "[2,"), ('"intake"', '""'), ('"intake"', "1"), ("readers", "senders"), ("low", "x"), (text, "7")]
    for old, new in changes:
        with pytest.raises(Malformed):
            Taint.parse(text.replace(old, new))


def test_remembers_is_an_attribute():
    assert "remembers:true" in policy_of(CLINIC).principal("nurse").attributes
    assert (
        policy_of(CLINIC.replace("remembers: yes", "remembers: no"))
        .principal("nurse")
        .attributes.isdisjoint({"remembers:no"})
    )


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("remembers: yes", "remember: yes", 'did you mean "remembers"'),
        ("derived: None", "derived: {}", 'expected "none"'),
        ("derived: None", "derived: no", 'expected "none"'),
        ("derived: None", "derived: {senders: a:b}", 'unknown key "senders"'),
        ("from: [chart]", "from: [chrat]", 'did you mean "chart"'),
        ("transformer: deidentifier", "transformer: doctor", "not under transformers"),
        ("transformer: deidentifier, ", "", "either schema or transformer"),
        ("by: role:clinician", "budget: 5", "can carry 6 bits"),
        ("      additionalProperties: false\n", "", "the value has no bound"),
        ("{enum: [am, pm]}", "{type: string}", "slot has no bound"),
    ],
)
def test_a_slip_is_named(old, new, cause):
    with pytest.raises(Problems, match=cause):
        policy_of(CLINIC.replace(old, new))


@pytest.mark.parametrize("seed", range(4))
async def test_nobody_reads_what_derives_from_a_part_that_it_could_not_read(seed):
    """And the other way round: following takes nothing from one who could read every input."""
    random = Random(seed)
    generator, seen = Generator(random), Counter()
    document = {**generator.policy(), "transformers": {}, "releases": {}}
    document["modalities"]["any"] = {"match": {"media": "*/*"}}
    # What must follow is what a policy asks that lacks the declarations which are trusted or always released.
    lifted = [*document["modalities"]][: 2 * (seed % 2)]
    without = {**document, "modalities": {k: v for k, v in document["modalities"].items() if k not in lifted}}
    if lifted:
        document["modalities"][lifted[0]]["derived"] = "none"
        document["releases"] = {"out": {"from": [lifted[1]], "schema": {"const": 1}}}
    async with engine_of(document) as engine, engine_of(without) as oracle:
        everybody = list(engine.policy.principals.values())

        async def readers(label):
            bare = label._replace(senders=(), purposes=None, no_cache=False, undeclared=())
            paths = (PartPath(each, (), each, "care") for each in everybody)
            return {path.recipient for path in paths if (await engine.decide(bare, path)).outcome == "readable"}

        for _ in range(4):
            # For each agent: its taints, and for each input behind them who may know it and the input's own label.
            taints, inputs = dict.fromkeys(everybody, ()), {each: [] for each in everybody}
            for _ in range(7):
                origin, reader = random.sample(everybody[:5], 2)
                facts = generator.facts()
                own = await engine.label(facts)
                released = release_for(engine.policy, taints[origin], origin, 1)
                claim = claim_of(released[1] if released else taints[origin])
                label = await engine.label(facts._replace(claims=(*facts.claims, claim)))
                assert await engine.label(facts._replace(claims=(label,))) == label
                found, plain = await readers(label), await readers(own)
                assert found <= plain.intersection(*(allowed for allowed, _ in inputs[origin]))
                assert found >= plain.intersection(*[await readers(each) for _, each in inputs[origin]]) or any(
                    each.end_to_end for _, each in inputs[origin]
                )
                assert found == {
                    who for who in everybody if not label.seal_to or label.seal_to.satisfied_by(who.attributes)
                }
                for _, each in inputs[origin]:
                    assert {*each.nodes} <= {*label.nodes} and each.no_cache <= label.no_cache
                    assert each.purposes is None or {*label.purposes} <= {*each.purposes}
                seen["narrowed"] += found < plain
                taints[reader] = join((*taints[reader], *taints_of(engine.policy, label, origin, reader)))
                own = await oracle.label(facts)
                allowed = await readers(own) & ({reader} if own.end_to_end else {*everybody})
                inputs[reader] += [(each | {origin}, its) for each, its in (*inputs[origin], (allowed, own))]
    assert seen["narrowed"] > 0
