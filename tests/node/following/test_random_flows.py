"""Random flows among several agents, against an oracle that keeps each source apart and knows no label or formula."""

from collections import Counter
from random import Random
from typing import NamedTuple

import pytest

from tests.support.network import text
from tests.support.ward import FLAG, one_loop

pytestmark = one_loop
AGENTS = ("doctor", "radiologist", "scheduler", "vendor")
CLINICIANS = {"doctor", "radiologist", "nurse", "ehr", "own-model"}
DESKS = {"desk", "scheduler"}
CLEARED = CLINICIANS | DESKS | {"vendor"}
READS = {"chart": CLINICIANS, "referral": CLINICIANS, "rota": CLINICIANS, "guideline": CLINICIANS}
READS_WHAT_DERIVES = READS | {"rota": CLINICIANS | DESKS, "guideline": CLEARED | {"public-model"}, "flag": CLEARED}
FLAGS_A_CONTEXT = 3


class Source(NamedTuple):
    kind: str
    origin: str
    first_reader: str

    def may_reach(self, name):
        return name == self.origin or name in READS_WHAT_DERIVES.get(self.kind, {self.first_reader})


class Mind:
    """What one agent knows in one context."""

    def __init__(self, agent):
        self.agent, self.sources, self.flags = agent, set(), 0

    def sends(self, kind, to):
        """Return the sources that `to` learns of, or None if it may not."""
        if to not in READS.get(kind, {to}):
            return None
        sources = self.sources | ({Source(kind, self.agent, to)} if kind not in ("plain", "flag") else set())
        if all(each.may_reach(to) for each in self.sources):
            return sources
        if kind == "flag" and self.agent in CLINICIANS and self.flags < FLAGS_A_CONTEXT:
            left = {each._replace(kind="flag") if each.kind == "chart" else each for each in sources}
            if all(each.may_reach(to) for each in left):
                self.flags += 1
                return left
        return None


def part_of(kind, number):
    if kind == "flag":
        return {"data": FLAG}
    return text(f"step {number}", **{} if kind == "plain" else {"content_category": kind})


@pytest.mark.parametrize("seed", range(3))
async def test_each_party_reads_just_what_its_sources_a_derived_or_a_release_allow(ward, seed):
    random, turns, contexts, outcomes = Random(seed), [], [], Counter()
    for number in range(70):
        kind = random.choices(["plain", "flag", "referral", "rota", "guideline", "private"], [10, 4, 2, 2, 1, 1])[0]
        part = part_of(kind, number)
        action = random.choices(["begin", "send", "reply", "chart", "model"], [2, 5, 3, 2, 2])[0] if turns else "begin"
        turn, mind, caller = (
            (None, Mind(random.choice(["desk", "nurse"])), None) if action == "begin" else random.choice(turns)
        )
        if action in ("begin", "send"):
            to = random.choice([each for each in AGENTS if each != mind.agent])
            known = [each for each in contexts if each[:2] == (mind.agent, to)]
            *_, context, reader = random.choice(known) if known and random.random() < 0.4 else (None, Mind(to))
            # A caller may choose a context's id. Otherwise it learns the id from the reply.
            context = context or random.choice([None, f"context-{seed}-{number}"])
            expected, fields = mind.sends(kind, to), {"contextId": context} if context else {}
            began = await ward.offer(turn or mind.agent, part, to=to, **fields)
            response = None if began.arrived.is_set() else began.response.result()
            if response is None:
                turns.append((began, reader, mind))
                contexts += [(mind.agent, to, context, reader)] if context else []
        elif action == "reply":
            turns.remove((turn, mind, caller))
            expected, reader = mind.sends(kind, caller.agent), caller
            said = {"messageId": f"{seed}-{number}", "role": "ROLE_AGENT", "contextId": turn.context, "parts": [part]}
            response = await turn.answer({"message": said})
            contexts.append((caller.agent, mind.agent, turn.context, mind))
        elif action == "model":
            to = random.choice(["own-model", "public-model"])
            expected, reader, response = mind.sends("plain", to), Mind(to), await turn.model(to)
        else:
            may = mind.agent in CLINICIANS and mind.sends("plain", "ehr") is not None
            expected, reader = {Source("chart", "ehr", mind.agent)} if may else None, mind
            response = await turn.tool("ehr", "get_chart")
        refused = response is not None and "partseal refused" in response.text
        assert refused is (expected is None), (number, action, kind, mind.agent, reader.agent, mind.sources)
        assert not refused or "reader.not-allowed" in response.text, response.text
        reader.sources |= expected or set()
        outcomes[refused, bool(mind.sources)] += 1
    assert min(outcomes[True, True], outcomes[False, True]) >= 5
