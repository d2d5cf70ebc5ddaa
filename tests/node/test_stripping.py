"""`picture-metadata: strip`, on each way that a picture can take."""

import base64
import re

import pytest

from partseal.policy.access import Access
from partseal.policy.difference import compare
from partseal.policy.weakening import weakenings
from tests.content.test_picture_metadata import OWNER, b64, strip, tagged
from tests.support import outbound
from tests.support.core import POLICY, Conversation, Core
from tests.support.dialects import BEGUN, DONE, chunks
from tests.support.network import edit_policy
from tests.support.policies import STARTERS, engine_of, policy_of
from tests.support.sealing import refused

net, outbound_home = outbound.net, outbound.outbound_home
PHOTO = "  photo: {match: {media: image/*}, picture-metadata: strip}\n"
STRIPPING = POLICY.partition("  photo:")[0] + PHOTO


@pytest.fixture(scope="module")
def core():
    with Core.of(STRIPPING) as core:
        yield core


@pytest.mark.parametrize("sealed", [False, True])
def test_the_agent_gets_the_picture_without_its_metadata(core, sealed):
    picture = b64(tagged())
    call = Conversation(core, sealed=sealed).ask({"raw": picture}, {"text": picture}, metadata={"avatar": picture})
    assert call.delivered.count(b64(strip(tagged())).encode()) == 3
    assert OWNER not in call.wire


def test_a_picture_that_cannot_be_stripped_is_refused(core):
    with refused("picture.metadata"):
        Conversation(core).ask({"raw": b64(tagged("AVIF"))})


def test_a_picture_in_one_chunk_of_streamed_text_is_stripped(core):
    events = Conversation(core).stream(BEGUN, *chunks("Here: ", b64(tagged()), " and more"), DONE)
    assert b"".join(re.findall(rb'"text":"(.*?)"', events)).decode() == f"Here: {b64(strip(tagged()))} and more"


@pytest.mark.parametrize("cut", [20, 400, 2900])
def test_a_picture_that_is_cut_across_chunks_of_text_does_not_pass(core, cut):
    picture = b64(tagged())
    events = Conversation(core).stream(BEGUN, *chunks("Here: ", picture[:cut], picture[cut:], " and more"), DONE)
    assert b"picture.metadata" in events and picture[:20].encode() not in events


async def test_a_model_gets_the_picture_without_its_metadata(net):
    edit_policy(net, "  scan:\n", PHOTO + "  scan:\n")
    model, edge = await outbound.start_api(net, dialect="openai")
    block = {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{b64(tagged())}"}}
    await edge.post("/to/api/chat/completions", json={"model": "m", "messages": [{"role": "user", "content": [block]}]})
    assert base64.b64decode(model.calls[0].body.split(b"base64,")[1].partition(b'"')[0]) == strip(tagged())


async def test_dropping_it_is_a_weakening():
    lax = STRIPPING.replace("picture-metadata: strip", "filter: {words: lark}")
    strict = lax.replace("{words: lark}", "{words: lark}, picture-metadata: strip")
    assert "picture-metadata" in weakenings(policy_of(strict), policy_of(lax))[0]
    assert not weakenings(policy_of(lax), policy_of(strict))
    assert policy_of(lax).digest != policy_of(strict).digest
    async with engine_of(strict) as old, engine_of(lax) as new:
        assert any(each.gained and "metadata" in each.what for each in await compare(Access(old), Access(new)))


@pytest.mark.parametrize("name", ["health-care", "public-video"])
def test_the_starters_strip(name):
    policy = policy_of((STARTERS / f"{name}.yaml").read_text())
    assert [policy.declarations[each].match.media for each in policy.stripping] == [("image/jpeg", "image/png")]
