import asyncio

from partseal.model.label import Facts
from partseal.policy.engine import start_engine
from partseal.policy.language import load_policy
from partseal.policy.turns import SharedCache, caller
from tests.support.policies import HOSPITAL


def test_a_principal_that_fills_the_cache_pushes_out_only_its_own():
    cache, token = SharedCache(4), caller.set("quiet")
    cache.keep("kept", 1)
    caller.set("loud")
    for number in range(20):
        cache.keep(number, 1)
    caller.reset(token)
    assert [*cache] == ["kept", 17, 18, 19]


async def test_a_new_label_does_not_wait_behind_another_principals_many():
    engine, answered = await start_engine(load_policy(HOSPITAL)), []

    async def ask(name, number):
        caller.set(name)
        await engine.label(Facts(f"text/x-{name}{number}"))
        answered.append(name)

    await asyncio.gather(*(ask("loud", number) for number in range(10)), ask("quiet", 0))
    await engine.close()
    assert answered.index("quiet") <= 1
