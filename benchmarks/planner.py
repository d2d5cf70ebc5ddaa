"""How planning grows with the network: CPU time for 100 to 1,000 nodes, as a ratio to 100.

The cheapest path is never compliant, so the planner has to ask the engine about every node. `cold` starts with an
empty decision cache, and `warm` with a full one. Linear growth makes the last column 1.
"""

import asyncio
import json
import random
import time

from partseal.model.label import Facts
from partseal.policy.engine import start_engine
from partseal.policy.language import parse_policy
from partseal.routing.network import Link, Network
from partseal.routing.planner import PartToPlan, Trip, plan

SIZES = (100, 200, 500, 1000)
SCAN = "application/dicom"


def generated(size: int) -> tuple[bytes, Network]:
    """A ring of certified nodes, two random links a node, and a cheap hub. A third of the nodes cache."""
    chance = random.Random(size)
    names = [f"n{index}" for index in range(size)]
    certified = {"certified": "hipaa", "clearance": "high"}
    principals = {name: {"caches": True} if index % 3 == 1 else certified for index, name in enumerate(names)}
    ring = [name for name in names if principals[name] is certified]
    links = [Link((one, other), 10) for one, other in zip(ring, ring[1:] + ring[:1], strict=True)]
    links += [Link((one, other), chance.randint(1, 20)) for one, other in (chance.sample(names, 2) for _ in names * 2)]
    links += [Link(("n0", "n1"), 0), Link(("n1", names[size // 6 * 3]), 0)]
    scan = {"match": {"media": SCAN}, "compliance": "hipaa"}
    return json.dumps({"principals": principals, "modalities": {"scan": scan}}).encode(), Network(links)


async def cold_and_warm(size: int) -> tuple[float, float]:
    text, network = generated(size)
    engine = await start_engine(parse_policy(text, "generated", None))
    label, sender = await engine.label(Facts(SCAN)), engine.policy.principal("n0")
    trip = Trip(sender, "n0", f"n{size // 6 * 3}", "treatment")
    times = []
    for _ in range(6):
        began = time.process_time()
        found = await plan(engine, network, PartToPlan(label, (SCAN,)), trip)
        times.append(time.process_time() - began)
        assert "n1" not in found.path
    await engine.close()
    return times[0], min(times[1:])


async def main() -> None:
    await cold_and_warm(12)
    results = {size: [*map(min, zip(*[await cold_and_warm(size) for _ in range(3)], strict=True))] for size in SIZES}
    print(f"{'cache':<6}{'nodes':>6}{'ms':>10}{'x 100 nodes':>13}{'x linear':>10}")
    for column, name in enumerate(("cold", "warm")):
        for size in SIZES:
            seconds = results[size][column]
            ratio = seconds / results[SIZES[0]][column]
            print(f"{name:<6}{size:>6}{seconds * 1000:>10.1f}{ratio:>13.1f}{ratio * SIZES[0] / size:>10.2f}")


if __name__ == "__main__":
    asyncio.run(main())
