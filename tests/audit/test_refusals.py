"""Refusals by real nodes, put into words from their logs alone."""

import asyncio
import itertools
import json

import pytest

from partseal.audit import outcomes
from partseal.audit.entry import Entry
from partseal.audit.query import Filter, Logs
from partseal.audit.refusals import only_refusals, refusals_of
from partseal.audit.verification import verify_log
from partseal.cli.audit_options import Where
from partseal.model.label import Facts, PartPath
from partseal.model.principal import Principal
from partseal.policy.engine import start_engine
from partseal.policy.explanation import causes
from partseal.policy.language import load_policy
from tests.support.audit import NOTE, decision, fill, part, source_at
from tests.support.network import bill, edit_policy, message, refusal, scan, text
from tests.support.policies import HOSPITAL


def refused_in(sources):
    with Logs(sources) as logs:
        steps = outcomes.steps(logs, logs.oldest(only_refusals(Filter(decision="deny"))))
        return [each for step in steps for each in refusals_of(step)]


def line_of(words):
    return next(number for number, line in enumerate(HOSPITAL.read_text().split("\n"), 1) if words in line)


async def test_a_refusal_keeps_the_line_that_stood_then(net):
    await net.edge("radiologist")
    assert refusal(await net.plain("intake", "radiologist").post("/", json=message(text("hi"), bill())))[0] == 403
    edit_policy(net, "readers: org:mercy AND role:billing", "readers: role:nobody")
    [found] = refused_in(Where(net.home).sources())
    assert str(found) == "part 1, financial-text, text: radiologist lacks role:billing (reader.not-allowed)"
    assert f"policy.yaml:{line_of('role:billing')}:5 financial-text, readers: org:mercy AND role:billing" in found.lines
    assert all(verify_log(source).ok for source in Where(net.home).sources())


async def test_the_node_at_fault_is_named_though_the_message_never_reached_it(net):
    client = net.sealing("intake", "radiologist", "core-gateway", "public-edge")
    assert refusal(await client.post("/", json=message(scan())))[0] == 403
    assert [(each.rule, each.text) for each in refused_in(Where(net.home).sources())] == [
        ("node.caches", "public-edge caches, and the part is no-cache"),
        ("node.not-certified", "public-edge lacks certified:hipaa"),
    ]


@pytest.mark.parametrize("withholds", [False, True], ids=["refused", "withheld"])
async def test_a_refusal_after_opening_names_the_part_and_keeps_the_filters_words_secret(net, tmp_path, withholds):
    stricter = tmp_path / "stricter.yaml"
    rules = HOSPITAL.read_text().replace("action: redact", "action: block").replace("project nightingale", "osprey")
    stricter.write_text(rules + "denied-parts: withhold\n" * withholds)
    await net.edge("radiologist", policy=str(stricter))
    await net.sealing("intake", "radiologist").post("/", json=message(text("hello"), text("about osprey")))
    await net.entries("radiologist")
    found = refused_in(Where(net.home).sources())[0]
    assert str(found) == "part 1, text: a filter with `action: block` found something (content.blocked)"
    assert found.lines[0].startswith(f"stricter.yaml:{line_of('    filter:')}:5 text, filter: ")
    assert "osprey" not in json.dumps(await net.entries("radiologist"))


async def test_a_purpose_that_a_filter_would_take_out_is_not_quoted(net):
    await net.edge("radiologist")
    for purpose in ("marketing", "project nightingale"):
        await net.plain("intake", "radiologist").post("/", json=message(scan(), metadata={"purpose_of_use": purpose}))
    said = [each.text for each in refused_in(Where(net.home).sources())]
    assert said[0] == 'the purpose is "marketing"; allowed: treatment' and "nightingale" not in said[1]


async def test_a_part_that_a_teams_rule_withheld_is_among_the_refusals(net):
    rego = (
        'package partseal.teams.legal\n\ndeny contains "legal.hold" if "financial-text" in input.label.declarations\n'
    )
    (net.home / "legal.rego").write_text(rego)
    edit_policy(net, add="denied-parts: withhold\nrego: legal.rego\n")
    await net.edge("billing")
    assert (await net.plain("intake", "billing").post("/", json=message(text("hi"), bill()))).status_code == 200
    found = refused_in(Where(net.home).sources())[0]
    assert (found.text, found.lines) == ("a team's own Rego denies it", ["legal.rego:3 gives legal.hold"])


def test_an_entry_without_a_cause_says_so_and_blames_nobody(tmp_path):
    source = source_at(tmp_path / "audit.db")
    withheld = decision(parts=(part(NOTE, "withheld", rules=("reader.not-allowed",)),))
    fill(source, [decision(), withheld, Entry("authentication", "deny", rules=("token.expired", "odd"))])
    assert [str(each) for each in refused_in([source])] == [
        "part 0, text: one who would get it may not read it (reader.not-allowed)."
        " The entry does not record the policy's line",
        "the token had expired (token.expired)",
        "the entry records only the rule's name (odd)",
    ]


async def test_those_who_are_blamed_are_those_whom_the_engine_denies():
    policy = load_policy(HOSPITAL)
    engine, sender, bare = await start_engine(policy), policy.principal("intake"), Principal("")
    uncertified = Principal("relay", frozenset({"id:relay", "relays:true", "caches:true"}))
    nodes = [policy.principal(name) for name in ("core-gateway", "public-edge", "billing")]
    recipients = [*map(policy.principal, ("radiologist", "coordinator", "researcher", "thumbnailer")), uncertified]
    kinds = [Facts("application/dicom"), Facts("text/plain", categories=("financial",)), Facts("audio/wav")]
    blamed = 0
    for facts, recipient in itertools.product(kinds, recipients):
        label, path = await engine.label(facts), PartPath(sender, tuple(nodes), recipient, "treatment")
        alone = [PartPath(bare, (node,), bare) for node in nodes] + [path._replace(nodes=())]
        rules = (await engine.decide(label, path)).rules
        found = causes(policy, rules, label, facts, path, 0)
        assert tuple(each.rule for each in found if each.text) == rules
        for cause in (each for each in found if each.rule.startswith("node.")):
            denied = [cause.rule in (await engine.decide(label, each)).rules for each in alone]
            assert [each.name in cause.text for each in (*nodes, recipient)] == denied
            blamed += 1
    await engine.close()
    assert blamed > 20


async def test_trace_says_why(net, partseal):
    await net.edge("radiologist")
    sent = message(bill())
    await net.plain("intake", "radiologist").post("/", json=sent)
    ran = await asyncio.to_thread(
        partseal, "audit", "trace", sent["params"]["message"]["messageId"], "--home", net.home
    )
    assert "Why, at radiologist: part 0, financial-text, text: radiologist lacks role:billing" in ran.out
    assert "financial-text, readers: org:mercy AND role:billing" in ran.out
