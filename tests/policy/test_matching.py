"""Which declarations match a part: categories, base types and exceptions, on both engines."""

import pytest

from partseal.model.label import TOKENISED, UNKNOWN_REFERENCE, Facts, Label
from partseal.policy.source import Problems
from tests.support.policies import engine_of, opa_server, path_in, policy_of

CLINIC = """
principals:
  desk: {clearance: low}
  billing: {role: billing, clearance: low}
categories: memo
modalities:
  text: {match: {media: [text/*, application/json, application/xml]}, confidentiality: low}
  clinical: {match: {media: text/*, category: clinical}, compliance: hipaa}
  card: {match: {media: text/*, category: receipt, detects: credit-card}, confidentiality: high}
  dicom-json: {match: {media: application/dicom+json}, confidentiality: high}
"""
EXCEPTIONS = """
principals:
  desk: {clearance: low}
  billing: {role: billing, clearance: low}
modalities:
  any: {match: {media: "*/*"}}
  phi: {match: {media: text/*, unless: {category: claim}}, confidentiality: high}
  claim: {match: {media: text/plain, category: claim}, senders: role:billing}
  files: {match: {media: application/*, unless: {media: [application/json, image/png]}}, confidentiality: high}
  photo: {match: {media: image/*, unless: {category: logo, detects: email}}, confidentiality: high}
"""
FHIR = "application/fhir+json"


@pytest.fixture(scope="module", params=["embedded", "opa"])
def opa_url(request):
    if request.param == "embedded":
        yield None
    else:
        with opa_server() as url:
            yield url


async def judged(engine, facts, sender="billing"):
    label = await engine.label(facts)
    rules = (await engine.decide(label, path_in(engine.policy, sender, "desk"))).rules
    return label, rules


async def test_a_category_must_be_named_by_a_declaration_that_matches_or_be_listed(opa_url):
    async with engine_of(CLINIC, opa_url) as engine:
        for media, categories, hint in [
            ("text/plain", ("clinical-note",), 'did you mean the category "clinical"?'),
            ("text/plain", ("clinical-note-of-the-ward", "memo"), 'did you mean the category "clinical"?'),
            ("text/plain", ("memo", "memos"), 'did you mean the category "memo"?'),
            (FHIR, ("clinical",), 'the category "clinical" is declared only for text/*'),
            ("text/plain", ("jane doe",), ""),
        ]:
            label, rules = await judged(engine, facts := Facts(media, (), categories))
            assert (rules, label.undeclared) == (("category.undeclared",), ("category",))
            assert engine.policy.denial_reason(label, facts, rules) == hint
            assert engine.policy.denial_reason(label, facts, ("reader.not-allowed",)) == ""
        for categories in [(), ("memo",), ("receipt",)]:
            assert (await judged(engine, Facts("text/plain", (), categories)))[1] == ()


async def test_a_policy_without_categories_takes_any():
    async with engine_of("modalities: {text: {match: {media: text/*}}}") as engine:
        assert (await engine.label(Facts("text/plain", (), ("anything",)))).undeclared == ()


async def test_a_type_with_a_suffix_is_also_its_base_type(opa_url):
    async with engine_of(CLINIC, opa_url) as engine:
        for media, declarations in {
            FHIR: ("text",),
            "application/fhir+xml": ("text",),
            "application/dicom+json": ("dicom-json", "text"),
            "application/epub+zip": (),
        }.items():
            label = await engine.label(Facts(media))
            assert (label.declarations, bool(label.undeclared)) == (declarations, not declarations)


async def test_a_part_that_fits_the_exception_does_not_match(opa_url):
    claim = Facts("text/plain", (), ("claim",))
    async with engine_of(EXCEPTIONS, opa_url) as engine:
        assert (await judged(engine, Facts("text/plain")))[1] == ("reader.not-allowed",)
        assert (await judged(engine, claim))[1] == ()
        assert (await judged(engine, claim, "desk"))[1] == ("sender.not-allowed",)
        # The declaration that limits who may say "claim" does not cover this type.
        assert (await judged(engine, claim._replace(stated="text/csv"), "desk"))[1] == ("category.undeclared",)
        assert (await judged(engine, Facts("image/png", (), ("logo",))))[1] == ("reader.not-allowed",)
        assert (await judged(engine, Facts("image/png", (), ("logo",), ("email",))))[1] == ()


async def test_a_part_cannot_shed_a_declaration_through_one_of_its_types(opa_url):
    async with engine_of(EXCEPTIONS, opa_url) as engine:
        assert "files" not in (await engine.label(Facts("application/json"))).declarations
        for facts in [
            Facts("application/json", ("application/pdf",)),
            Facts("application/pdf", ("application/json",)),
            Facts("image/png", ("application/pdf",)),
            Facts(FHIR),
        ]:
            assert "files" in (await engine.label(facts)).declarations


@pytest.mark.parametrize(
    ("match", "cause"),
    [
        ("{media: text/*, unless: {}}", "give media, category, detects, from or tool"),
        ("{unless: {category: a}}", "give media, category, detects, from or tool"),
        ("{media: text/*, unless: }", "it has no value"),
        ("{media: text/*, unless: {categroy: a}}", 'did you mean "category"'),
        ("{media: text/*, unless: {category: a, unless: {category: b}}}", 'unknown key "unless"'),
    ],
)
def test_an_exception_must_say_something(match, cause):
    with pytest.raises(Problems, match=cause):
        policy_of(f"modalities: {{a: {{match: {match}}}}}")


@pytest.mark.parametrize("stated", [TOKENISED, UNKNOWN_REFERENCE])
def test_the_refusal_of_opaque_content_names_the_type_to_declare(stated):
    policy = policy_of(CLINIC)
    assert policy.denial_reason(Label(), Facts(stated), ("part.undeclared",)).endswith(f"declare {stated}")
    assert policy.denial_reason(Label(), Facts("text/x-own-words"), ("part.undeclared",)) == ""
