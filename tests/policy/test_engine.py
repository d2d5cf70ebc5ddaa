import asyncio
import subprocess
import sys

import pytest

from partseal.model.errors import TooLarge, Unavailable
from partseal.model.formula import parse
from partseal.model.label import Facts, Label, Transform
from partseal.policy import engine as engine_module
from partseal.policy.engine import Engine
from partseal.policy.language import principal_from
from tests.support.policies import HEALTH_CARE, engine_of, path_in
from tests.support.programs import ROOT

SCAN, TEXT, PHOTO, VOICE = (Facts(each) for each in ("application/dicom", "text/plain", "image/png", "audio/wav"))


@pytest.fixture
async def engine():
    async with engine_of(HEALTH_CARE.replace("# emergency:", "emergency:")) as started:
        yield started


class Watched:
    """The real evaluator, counted, with a change made to each answer."""

    def __init__(self, engine, change=lambda answer: answer):
        self.real, self.change, self.calls = engine.evaluator, change, 0

    async def evaluate(self, entry_point, given):
        self.calls += 1
        return self.change(await self.real.evaluate(entry_point, given))


async def test_a_scan_is_sealed_to_its_readers_clearance_and_certification(engine):
    label = await engine.label(SCAN)
    assert label.seal_to == parse("role:radiologist AND org:mercy AND clearance:high AND certified:hipaa")
    assert (label.sealed, label.no_cache, label.every_access, label.purposes) == (True, True, True, ("treatment",))


async def test_a_claim_cannot_unseal_declare_or_lower_anything(engine):
    lax = Label(declarations=("text",), seal_to=parse("id:me"), max_size=2**60, purposes=("treatment", "fun"))
    label, plain = await engine.label(SCAN._replace(claims=(lax,))), await engine.label(SCAN)
    assert label == plain._replace(declarations=("medical-imaging", "text"), emergency=())
    assert (await engine.label(Facts("a/b", claims=(plain,)))).undeclared == ("a/b",)


@pytest.mark.parametrize("sizes", [(9, 10), (100, 20, 3), (512 << 20, 1 << 30), (2**60 + 1, 2**60), (0, 5)])
async def test_the_smallest_size_wins(engine, sizes):
    assert (await engine.label(TEXT._replace(claims=tuple(Label(max_size=size) for size in sizes)))).max_size == min(
        sizes
    )


async def test_the_glass_breaks_only_where_every_declaration_allows_it(engine):
    assert (await engine.label(SCAN)).emergency == (parse("org:mercy AND role:clinician"),)
    for facts in (
        SCAN._replace(sniffed=("text/plain",)),
        SCAN._replace(claims=(Label(end_to_end=True),)),
        SCAN._replace(claims=(Label(readers=(parse("id:x"),)),)),
        TEXT._replace(claims=(await engine.label(SCAN),)),
        Facts("a/b", claims=(Label(emergency=(parse("id:x"),)),)),
    ):
        assert (await engine.label(facts)).emergency == ()


async def test_a_transformers_output_keeps_the_inputs_label(engine):
    output = await engine.label(TEXT._replace(claims=(await engine.label(VOICE),)))
    assert (output.seal_to, output.filters, output.own_readers) == (
        parse("role:clinician AND clearance:moderate"),
        ("text",),
        False,
    )


async def test_a_transformer_keeps_the_type_it_took_and_is_never_a_reader(engine):
    label = await engine.label(PHOTO)

    async def decided(produces, took):
        path = path_in(engine.policy, "intake", "thumbnailer", transform=produces and Transform("resize", produces))
        return await engine.decide(label, path, took=took)

    assert await decided(("image/png",), ("image/png",)) == ("transform", (), ("cut-regions", "permit", "seal"), ())
    assert (await decided(("image/jpeg",), ())).outcome == "transform"
    for produces, took in ((("image/jpeg",), ("image/png",)), (("audio/wav",), ()), (None, ())):
        assert "transform.not-permitted" in (await decided(produces, took)).rules


async def test_hipaa_needs_a_purpose_and_certified_nodes_and_readers(engine):
    label = await engine.label(TEXT._replace(claims=(Label(compliance=("hipaa",)),)))
    denied = await engine.decide(label, path_in(engine.policy, "intake", "billing", "billing"))
    assert denied.rules == ("node.not-certified", "purpose.not-allowed", "reader.not-allowed")


async def test_size_does_not_defeat_the_cache_and_attributes_do(engine):
    watched = Engine(engine.policy, evaluator := Watched(engine))
    label, path = await engine.label(SCAN), path_in(engine.policy, "intake", "radiologist", purpose="treatment")
    assert {(await watched.decide(label, path, size)).outcome for size in (0, 7, 512 << 20)} == {"readable"}
    assert evaluator.calls == 1
    assert (await watched.decide(label, path, (512 << 20) + 1)).rules == ("part.too-large",)
    assert (await watched.decide(label, path, 0, True)).rules == ("content.blocked",)
    namesake = path._replace(recipient=principal_from("radiologist", {}))
    assert (await watched.decide(label, namesake)).rules == ("reader.not-allowed",)


async def test_only_what_was_answered_is_known_without_waiting(engine):
    fresh, path = Engine(engine.policy, engine.evaluator), path_in(engine.policy, "intake", "billing")
    assert fresh.known_label(TEXT) is None
    label = await fresh.label(TEXT)
    assert (fresh.known_label(TEXT), fresh.known_decision(label, path)) == (label, None)
    assert await fresh.decide(label, path) == fresh.known_decision(label, path)
    assert fresh.known_decision(label, path, blocked=True) is None


async def test_the_caches_are_bounded_in_entries_and_in_bytes(engine, monkeypatch):
    monkeypatch.setattr(engine_module, "CACHE_ENTRIES", 3)
    watched = Engine(engine.policy, evaluator := Watched(engine))
    for category in ["a", "b", "c", "d", "a", "x" * 9000, "x" * 9000]:
        await watched.label(Facts("text/plain", (), (category,)))
    assert evaluator.calls == 7


async def test_a_label_past_the_formula_limits_is_a_clear_refusal(engine):
    def claiming(key, count):
        wide = (parse(" OR ".join(f"a{n}:{m}" for m in range(32))) for n in range(count))
        return TEXT._replace(claims=(Label(**{key: tuple(wide)}),))

    assert (await engine.label(claiming("readers", 1))).sealed
    for facts in (claiming("readers", 2), claiming("nodes", 9), TEXT._replace(categories=("x" * 70_000,))):
        with pytest.raises(TooLarge, match=r"label\.too-large"):
            await engine.label(facts)


def with_decision(**changes):
    return lambda answer: {**answer, "decision": {**answer["decision"], **changes}}


def with_label(**changes):
    return lambda answer: {**answer, "label": {**answer["label"], **changes}}


@pytest.mark.parametrize(
    ("entry_point", "change"),
    [
        ("decide", lambda answer: None),
        ("decide", lambda answer: True),
        ("decide", lambda answer: 1 / 0),
        ("decide", lambda answer: {**answer, "fingerprint": "another policy's"}),
        ("decide", lambda answer: {**answer, "decision": {"outcome": "readable"}}),
        ("decide", with_decision(outcome="allow")),
        ("decide", with_decision(rules=["node.caches"])),
        ("decide", with_decision(obligations="seal")),
        ("decide", with_decision(regions=[{}])),
        ("label", lambda answer: {**answer, "label": {}}),
        ("label", with_label(sealed=None)),
        ("label", with_label(seal_to=None)),
        ("label", with_label(readers=["not a formula"])),
    ],
)
async def test_an_odd_answer_is_a_refusal_and_is_not_remembered(engine, entry_point, change):
    watched = Engine(engine.policy, evaluator := Watched(engine, change))
    question = (TEXT,) if entry_point == "label" else (Label(), path_in(engine.policy, "intake", "billing"))
    with pytest.raises(Unavailable):
        await getattr(watched, entry_point)(*question)
    evaluator.change = lambda answer: answer
    assert await getattr(watched, entry_point)(*question) == await getattr(engine, entry_point)(*question)


async def test_a_slow_or_closed_engine_refuses(engine, monkeypatch):
    class Stuck:
        async def evaluate(self, entry_point, given):
            await asyncio.Event().wait()

    await engine.close()
    monkeypatch.setattr(engine_module, "TIMEOUT", 0.01)
    for each in (engine, Engine(engine.policy, Stuck())):
        with pytest.raises(Unavailable):
            await each.label(TEXT)


async def test_concurrent_questions_to_two_engines_get_their_own_answers(engine):
    async with engine_of(HEALTH_CARE.replace("purposes: treatment", "purposes: research")) as other:
        questions = [(each, f"p{n}") for n in range(40) for each in (engine, other)]
        labels = await asyncio.gather(*(each.label(SCAN._replace(sniffed=(f"a/{n}",))) for each, n in questions))
    assert [(label.undeclared, label.purposes) for label in labels] == [
        ((f"a/{n}",), ("treatment" if each is engine else "research",)) for each, n in questions
    ]


BESIDE_OTHER_LIBRARIES = """
import asyncio, os, psutil
from partseal.model.label import Facts
from tests.support.policies import HEALTH_CARE, engine_of
from partseal.policy.engine import facts_input
async def main():
    async with engine_of(HEALTH_CARE) as engine:
        import aiohttp, re2
        sizes = []
        for turn in range(2):
            for n in range(300):
                assert re2.compile(f"a{{{n + 1}}}|{turn}").search("01")
                await engine.evaluator.evaluate("label", facts_input(Facts("secret/type")))
            sizes.append(psutil.Process().memory_info().rss)
            re2.purge()
        print((sizes[1] - sizes[0]) // 300)
asyncio.run(main())
"""


def test_the_embedded_engine_neither_leaks_nor_prints_beside_aiohttp_and_re2():
    done = subprocess.run([sys.executable, "-c", BESIDE_OTHER_LIBRARIES], capture_output=True, text=True, cwd=ROOT)
    assert (done.returncode, done.stderr) == (0, "")
    assert int(done.stdout) < 3000
