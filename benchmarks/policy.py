"""What a label and a decision cost under 1,000 principals and 200 declarations, beside a small hospital.

Run with `python -m benchmarks.policy`. Times are CPU time, the engine's thread included.
"""

import asyncio
import time

from benchmarks.gateway_workload import HOSPITAL
from partseal.model.label import Facts, PartPath
from partseal.policy.engine import start_engine
from partseal.policy.language import parse_policy

ROUNDS = 7
COLD = 40
WARM = 20_000

SMALL = HOSPITAL.read_text()


def large():
    """The same policy with more of everything. Half of the new declarations are about text, as the measured part is."""
    principals = "".join(f"  p{n}: {{org: o{n % 20}, role: r{n % 50}, clearance: high}}\n" for n in range(989))
    matches = (f"media: text/*, category: c{n}" if n % 2 else f"media: application/x-{n}" for n in range(193))
    declarations = "".join(
        f"  d{n}: {{match: {{{match}}}, confidentiality: high, readers: role:r{n % 50} AND org:o{n % 20}}}\n"
        for n, match in enumerate(matches)
    )
    return SMALL.replace("\nprincipals:\n", f"\nprincipals:\n{principals}").replace(
        "\nmodalities:\n", f"\nmodalities:\n{declarations}"
    )


async def measure(text):
    began = time.process_time()
    policy = parse_policy(text.encode(), "policy.yaml", None)
    engine = await start_engine(policy)
    costs = {"load and start": time.process_time() - began}
    facts = Facts("text/plain", (), ("financial",))
    label = await engine.label(facts)
    path = PartPath(policy.principal("intake"), (policy.principal("core-gateway"),), policy.principal("billing"))
    assert (await engine.decide(label, path)).outcome == "readable"
    work = {
        "cold label": (COLD, lambda n: engine.label(facts._replace(detected=(str(n),)))),
        "cold decision": (COLD, lambda n: engine.decide(label, path._replace(purpose=str(n)))),
        "warm label": (WARM, lambda n: engine.label(facts)),
        "warm decision": (WARM, lambda n: engine.decide(label, path, n)),
    }
    for name, (count, ask) in work.items():
        for turn in range(ROUNDS):
            began = time.process_time()
            for n in range(turn * count, (turn + 1) * count):
                await ask(n)
            costs[name] = min(costs.get(name, 1e9), (time.process_time() - began) / count)
    await engine.close()
    return costs


async def main():
    await measure(SMALL)  # loads the engine's library
    small, big = await measure(SMALL), await measure(large())
    print(f"{'':16}{'small':>14}{'large':>14}{'ratio':>8}")
    for name in small:
        print(f"{name:16}{small[name] * 1e6:>11,.1f} us{big[name] * 1e6:>11,.1f} us{big[name] / small[name]:>8.2f}")


if __name__ == "__main__":
    asyncio.run(main())
