import asyncio
import json
from pathlib import Path

import pytest

from partseal.model.errors import Denied, Malformed, Unavailable
from partseal.model.part import EXTENSION
from partseal.model.principal import Principal
from partseal.routing.capabilities import Capabilities
from partseal.routing.registry import Registry, dump, load, read_card
from partseal.state import open_store

SCRIBE = Principal("scribe", frozenset({"id:scribe"}))
STATED = {
    "takes": ["audio/ogg"],
    "converts": [{"op": "transcribe", "from": ["audio/*"], "to": ["text/plain"]}],
    "limits": [{"media": ["audio/*"], "max-seconds": 600, "max-size": "1 MiB"}],
}


def card(params=STATED, **fields):
    return {"name": "radiologist", "capabilities": {"extensions": [{"uri": EXTENSION, "params": params}]}, **fields}


@pytest.fixture
async def store(tmp_path):
    store = await open_store(tmp_path / "state.db", "node")
    yield store
    await store.close()


@pytest.mark.parametrize("name", ["card", "v0.3-rest-extcard"])
def test_a_real_card_says_what_its_agent_takes_and_gives(shared, name):
    modes = ("text/plain", "application/json", "image/png")
    real = json.loads((shared / "a2a-captures" / f"{name}.resp.json").read_text())
    assert read_card(real) == Capabilities(modes, modes)


def test_modes_skills_and_the_extension_are_read_together():
    skills = [{"id": "s", "input_modes": ["Audio/X-WAV; rate=8000", "whatever"], "outputModes": ["text"]}]
    found = read_card(card(defaultInputModes=["audio/mpeg"], skills=skills))
    assert (found.takes, found.gives, found.extension) == (("audio/ogg", "audio/mpeg", "audio/wav"), ("text/*",), True)
    assert found.objections("audio/wav", {"seconds": 601, "size": 1 << 20}) == ("route.max-seconds",)
    assert found.can_convert("transcribe", "audio/wav", "text/plain")
    assert not found.can_convert("transcribe", "image/png", "text/plain")
    assert read_card({"name": "silent"}).accepts("video/mp4")


async def test_an_entry_belongs_to_who_sent_it_and_holds_no_attribute(store):
    registry, boast = Registry(store), {"clearance": "high", "certified": ["hipaa"]}
    registered = await registry.register(SCRIBE, card(STATED | boast, **boast))
    assert await registry.capabilities(["scribe", "radiologist"]) == {"scribe": registered}
    assert registered == read_card(card())
    assert hash(registered) == hash(read_card(card()))


async def test_a_stranger_cannot_register(store):
    with pytest.raises(Denied, match=r"principal\.unknown"):
        await Registry(store).register(Principal("scribe", known=False), card())
    assert await Registry(store).capabilities(["scribe"]) == {}


async def test_a_new_entry_replaces_the_old_and_expires(store):
    await Registry(store).register(SCRIBE, card())
    await Registry(store).register(SCRIBE, {"name": "n", "defaultInputModes": ["text/plain"]})
    assert await Registry(store).capabilities(["scribe"]) == {"scribe": Capabilities(("text/plain",))}
    await Registry(store, life=0.05).register(SCRIBE, card())
    await asyncio.sleep(0.1)
    assert await Registry(store).capabilities(["scribe"]) == {}


@pytest.mark.parametrize(
    "bad",
    [
        [],
        card(defaultInputModes="secret"),
        card(defaultInputModes=[f"text/secret{number}" for number in range(257)]),
        card({"takes": ["secret"]}),
        card({"limits": [{"secret": 1}]}),
        card({"limits": [{"max-width": True}]}),
        card({"converts": [{"op": "secret"}]}),
    ],
)
def test_a_bad_card_is_refused_without_being_quoted(bad):
    with pytest.raises(Malformed, match=r"card\.malformed") as raised:
        read_card(bad)
    assert "secret" not in str(raised.value)


def test_the_frozen_entry_still_reads_and_a_later_one_is_refused():
    entry = (Path(__file__).parents[1] / "samples" / "v1" / "registry-entry.json").read_bytes()
    assert load(entry) == load(dump(load(entry))) == read_card(card())
    with pytest.raises(Unavailable, match="later version"):
        load(entry.replace(b'"version":1', b'"version":2'))
