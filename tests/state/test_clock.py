"""A wall clock that jumps forward and is then corrected."""

import asyncio

import pytest

from partseal.state import clock, open_store, sqlite, valkey
from partseal.state import store as store_module
from tests.support.valkey import Valkey

DAY, YEAR = 86400, 365 * 86400


class Clocks:
    """Seconds to add to this process's wall clock and steady clock, as the state store sees them."""

    def __init__(self, monkeypatch):
        self.wall = self.steady = 0
        for module in (clock, sqlite, store_module, valkey):
            for name in {"wall", "steady"} & set(vars(module)):
                real = getattr(module, name)
                monkeypatch.setattr(module, name, lambda real=real, name=name: real() + getattr(self, name) * 10**6)

    def wait(self, seconds):
        self.wall += seconds
        self.steady += seconds


@pytest.fixture
def clocks(monkeypatch):
    return Clocks(monkeypatch)


@pytest.fixture
async def reopen(tmp_path, clocks):
    opened = []

    async def again(location=tmp_path / "state.db"):
        opened.append(await open_store(location, "node"))
        return opened[-1]

    yield again
    for store in opened:
        await store.close()


@pytest.mark.parametrize("restart", ["never", "process", "reboot", "another machine"])
async def test_a_jump_erases_nothing_and_records_still_expire(clocks, reopen, restart):
    store = await reopen()
    await store.claim(b"message", DAY)
    await store.put(b"task", b"owner", DAY)
    await store.update([(b"context", b"read", b"chart")], DAY)
    clocks.wall = YEAR
    clocks.steady = {"reboot": -100, "another machine": 2 * YEAR}.get(restart, 0)
    if restart != "never":
        store = await reopen()
    await asyncio.gather(*(store.claim(b"%d" % number, DAY) for number in range(3000)))  # enough to sweep
    for clocks.wall in (YEAR, 0):
        assert not await store.claim(b"message", DAY)
        assert (await store.read(b"task"), await store.fields(b"context")) == ([b"owner"], [{b"read": b"chart"}])
    clocks.wait(DAY + 60)
    assert await store.claim(b"message", DAY) and await store.claim(b"1", DAY)


async def test_an_allowance_that_was_spent_during_a_jump_refills(clocks, reopen):
    store = await reopen()
    clocks.wall = YEAR
    assert [await store.spend(b"rate", 1, 1, 600) for _ in range(2)] == [True, False]
    clocks.wall = 0
    clocks.wait(600)
    assert await store.spend(b"rate", 1, 1, 600)


async def test_an_allowance_from_when_valkeys_clock_was_ahead_is_forgotten(reopen, tmp_path):
    with Valkey(tmp_path) as server:
        store = await reopen(server.url)
        server.run("set", "partseal:{node}:allowance:rate", str(clock.wall() + YEAR * 10**6))
        assert [await store.spend(b"rate", 1, 1, 600) for _ in range(2)] == [True, False]


async def test_the_claim_of_a_dated_thing_lasts_until_its_date_has_really_passed(clocks, reopen):
    store = await reopen()
    await store.claim(b"before", 60, dated=True)
    clocks.wall = DAY
    await store.claim(b"during", 60, dated=True)
    clocks.wall = 0
    clocks.wait(600)
    assert not await store.claim(b"before", 60)  # in case the clock is set back by ten minutes
    clocks.wait(DAY - 600)
    assert [await store.claim(key, 60) for key in (b"before", b"during")] == [True, False]


@pytest.mark.parametrize("found", [0, YEAR])
async def test_the_age_of_a_loss_does_not_follow_the_clock(clocks, reopen, tmp_path, found):
    store = await reopen()
    clocks.wall = found
    (tmp_path / "state.db").unlink()
    await store.tick()
    clocks.wall = YEAR
    assert store.since_loss() < DAY
    clocks.wall = 0
    before = store.time() - 1000
    clocks.wait(DAY)
    assert store.since_loss() >= DAY
    assert store.may_have_lost(before) and not store.may_have_lost(store.time())


async def test_a_jump_of_valkeys_clock_is_a_loss(clocks, reopen, tmp_path):
    with Valkey(tmp_path) as server:
        store = await reopen(server.url)
        clocks.wall = YEAR
        await store.tick()
        assert store.lost_at is None
        clocks.wall, clocks.steady = 0, -DAY  # from here, the server's clock has gained a day
        await store.tick()
        assert store.lost_at
