import pytest

from partseal.model.errors import Denied
from partseal.model.label import Facts
from partseal.policy.engine import start_engine
from partseal.policy.language import load_policy
from partseal.routing import plans as module
from partseal.routing.capabilities import Capabilities, Limit
from partseal.routing.network import Link, Network, load_network
from partseal.routing.planner import PartToPlan, Trip
from partseal.routing.plans import Plans
from tests.support.policies import HOSPITAL
from tests.support.programs import ROOT

DICOM = "application/dicom"


@pytest.fixture
async def engine():
    engine = await start_engine(load_policy(HOSPITAL))
    yield engine
    await engine.close()


@pytest.fixture
def planned(monkeypatch):
    """The sizes of the parts that were planned afresh."""
    sizes, plan = [], module.plan
    monkeypatch.setattr(module, "plan", lambda *given, **more: sizes.append(given[2].size) or plan(*given, **more))
    return sizes


async def via(plans, media=DICOM, size=1, to="radiologist", purpose="treatment", avoid=(), **measures):
    part = PartToPlan(await plans.engine.label(Facts(media)), (media,), size, measures=measures)
    trip = Trip(plans.engine.policy.principal("intake"), "intake", to, purpose, avoid=avoid)
    try:
        return (await plans.alone(part, trip, transform=True)).path[1:-1]
    except Denied as denial:
        assert denial.audit_id is None
        denial.audit_id = "recorded"
        return denial.rule


def example(engine):
    return Plans(engine, load_network(ROOT / "examples" / "hospital.network.yaml", engine.policy), {})


async def test_a_plan_or_a_denial_is_made_once_for_all_that_differs_only_in_size(engine, planned):
    plans = example(engine)
    for size in (1, 2000):
        assert await via(plans, size=size) == ("core-gateway",)
        assert await via(plans, "text/plain", size) == ("public-edge",)
        assert await via(plans, "audio/wav", size, "physician") == ("core-gateway", "transcriber", "core-gateway")
        assert await via(plans, size=size, purpose="research") == "purpose.not-allowed"
        assert await via(plans, size=size, avoid={"core-gateway"}) == "route.none"
    assert planned == [1] * 5


async def test_a_kept_plan_is_not_used_across_a_limit(engine):
    links = [Link(("intake", "radiologist"), max_size=100)]
    links += [Link((name, "core-gateway")) for name in ("intake", "radiologist")]
    plans = Plans(engine, Network(links), {"radiologist": Capabilities(limits=(Limit(**{"max-width": 64}),))})
    found = [await via(plans, size=size) for size in (100, 101, 512 << 20, (512 << 20) + 1, 100)]
    assert found == [(), ("core-gateway",), ("core-gateway",), "part.too-large", ()]
    assert [await via(plans, width=width) for width in (64, 65)] == [(), "route.max-width"]


async def test_the_plan_that_was_used_longest_ago_makes_room(engine, planned, monkeypatch):
    monkeypatch.setattr(module, "MAX_PLANS", 2)
    plans = example(engine)
    for size, purpose in enumerate("abacab"):
        await via(plans, "text/plain", size, purpose=purpose)
    assert planned == [0, 1, 3, 5]
