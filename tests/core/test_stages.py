"""Content leaves only through the stages, in their order."""

import ast
from pathlib import Path

import pytest

import partseal
from partseal.core.clearing import clear
from partseal.core.deciding import Destination, decide
from partseal.core.echoes import History
from partseal.core.labeller import Labeller
from partseal.core.recording import record
from partseal.core.steps import Commit, DecisionOn
from partseal.model.errors import Unavailable
from partseal.model.label import Decision
from tests.support.a2a import post, rpc, send
from tests.support.core import CODEC, Conversation
from tests.support.dialects import whole_task
from tests.support.network import bill, text
from tests.support.sealing import refused

PACKAGE = Path(partseal.__file__).parent
MAKERS = {
    "Labelled": "core/",
    "Decided": "core/deciding",
    "Recorded": "core/recording",
    "Cleared": ("core/clearing", "core/continuing"),
}


def calls(tree):
    """Yield the name of all that a module calls, under whatever name it was imported."""
    renamed = {node.asname: node.name for node in ast.walk(tree) if isinstance(node, ast.alias)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            name = getattr(node.func, "id", None) or getattr(node.func, "attr", "")
            yield renamed.get(name, name), node


@pytest.fixture(scope="module")
def sources():
    texts = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in PACKAGE.rglob("*.py")}
    return {name: ast.parse(source) for name, source in texts.items() if "partseal.core" in source}


def test_only_the_core_makes_a_stage(sources):
    for stage, maker in MAKERS.items():
        found = {name for name, tree in sources.items() if stage in dict(calls(tree))}
        assert found and all(name.startswith(maker) for name in found), stage


def test_nothing_outside_the_core_makes_a_changed_copy_of_a_stage(sources):
    for name, tree in sources.items():
        copies = [node for called, node in calls(tree) if called == "replace" and node.args and node.keywords]
        assert name.startswith("core/") or not copies, name


def labelled(core, leg):
    return core.run(Labeller().label(core.at("agent"), leg, CODEC.read_request(send()), History()), [])[0]


def test_nothing_is_recorded_until_its_entry_is_committed(core):
    leg = Conversation(core).leg
    decided = core.run(decide(core.at("agent"), leg, labelled(core, leg), Destination("plain")), [])
    steps = record(decided)
    assert type(next(steps)) is Commit
    with pytest.raises(Unavailable):
        steps.throw(Unavailable("audit.unavailable"))
    assert core.run(clear(core.run(record(decided), [])), []).audit_id == "entry-1"


def test_an_obligation_that_the_node_does_not_know_is_a_refusal(core):
    leg = Conversation(core).leg
    steps = decide(core.at("agent"), leg, labelled(core, leg), Destination("plain"))
    assert type(next(steps)) is DecisionOn
    with refused("engine.unavailable"):
        steps.send(Decision("readable", obligations=("watermark",)))


def test_a_denial_is_recorded_and_calls_nothing_read(call):
    asked = call()
    with refused("reader.not-allowed") as raised:
        asked.reply(whole_task(text("noted"), history=[{"messageId": "h", "role": "ROLE_AGENT", "parts": [bill()]}]))
    entry = asked.log[-1]
    assert (entry.decision, raised.value.audit_id) == ("deny", f"entry-{len(asked.log)}")
    assert len(entry.parts) == 2 and not any(part.opened for part in entry.parts)


def test_a_stranger_is_refused_though_its_call_has_no_parts(core):
    with refused("principal.unknown"):
        Conversation(core, "stranger").send(post(rpc("GetTask", {"id": "t"}), a2a_version="1.0"))
