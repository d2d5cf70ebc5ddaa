"""Maps, in both back ends."""

import asyncio
import os
import sqlite3
from contextlib import closing

import pytest

from partseal.model.errors import Unavailable
from partseal.state import sqlite, syncer
from tests.state.test_store import LONG, only, place, server

__all__ = ["place", "server"]


async def test_fields_are_set_replaced_and_removed_and_hold_any_bytes(place):
    store, odd = await place.open(), {b"": b"", b"0": b"=", b"\x00\xff": bytes(range(256)) * 400}
    changes = [(b"a", field, value) for field, value in odd.items()] + [(b"b", b"x", b"1"), (b"b", b"y", b"1")]
    assert await store.update(changes, LONG) == []
    changes = [(b"b", b"x", b"2"), (b"b", b"y", None), (b"never", b"x", None)]
    assert await store.update(changes, LONG, read=[b"b", b"never", b"a"]) == [{b"x": b"2"}, {}, odd]
    assert await (await place.open()).fields(b"a", b"b", b"a") == [odd, {b"x": b"2"}, odd]
    assert await (await place.open("other")).fields(b"a") == [{}]
    assert await store.read(b"a") == await store.fields() == []
    await store.delete(b"a")
    assert await store.update([], LONG, read=[b"a", b"b"]) == [{}, {b"x": b"2"}]


async def test_each_update_reads_the_map_as_it_left_it(place):
    workers = [await place.open(), await place.open()] * 10
    updates = (worker.update([(b"k", b"%d" % n, b"")], LONG, read=[b"k"]) for n, worker in enumerate(workers))
    assert sorted(len(found) for [found] in await asyncio.gather(*updates)) == list(range(1, 21))


async def test_a_change_renews_a_whole_map_that_is_alive_and_never_shortens_its_life(place):
    store, keys = await place.open(), (b"gone", b"reborn", b"renewed", b"pruned", b"long")
    await asyncio.gather(
        store.update([(b"long", b"old", b"")], LONG),
        store.update([(key, b"old", b"") for key in keys], 0.2),
        store.update([(b"renewed", b"new", b""), (b"pruned", b"absent", None)], LONG),
    )
    await asyncio.sleep(0.3)
    await store.update([(b"reborn", b"new", b"")], LONG)
    found = [sorted(each) for each in await store.fields(*keys)]
    assert found == [[], [b"new"], [b"new", b"old"], [b"old"], [b"old"]]


async def test_a_change_that_nobody_waits_for_is_seen_next_and_is_made_before_closing(place):
    store = await place.open()
    await store.update([(b"k", b"a", b""), (b"k", b"b", b"")], LONG)
    store.update_soon([(b"k", b"a", None)], LONG)
    assert await store.fields(b"k") == [{b"b": b""}]
    store.update_soon([(b"k", b"b", None)], LONG)
    await store.close()
    store.update_soon([(b"k", b"late", b"")], LONG)
    assert await (await place.open()).fields(b"k") == [{}]
    with pytest.raises(Unavailable):
        await store.fields(b"other")


async def test_a_read_notices_a_loss_and_that_it_was_accepted(place):
    store, other = await place.open(), await place.open(replica="second")
    await store.update([(b"k", b"f", b"v")], LONG)
    place.empty()
    await asyncio.sleep(0.05)
    assert await store.fields(b"k") == [{}]
    assert store.lost_at
    await other.accept_loss()
    await store.fields(b"k")
    assert store.lost_at is None


@only("sqlite")
async def test_a_read_notices_that_an_update_was_rolled_back(place):
    store = await place.open()
    with closing(sqlite3.connect(place.location)) as live, closing(sqlite3.connect(":memory:")) as old:
        live.backup(old)
        await store.update([(b"k", b"f", b"v")], LONG)
        old.backup(live)
    assert await store.fields(b"k") == [{}]
    assert store.lost_at


@only("sqlite")
async def test_maps_are_read_from_one_snapshot_while_another_worker_writes(place, monkeypatch):
    def read_then_write(*given):
        found = read(*given)
        with closing(sqlite3.connect(place.location)) as other, other:
            other.execute("DELETE FROM maps")
        return found

    store, read = await place.open(), sqlite._fields
    await store.update([(b"a", b"f", b""), (b"b", b"f", b"")], LONG)
    monkeypatch.setattr(sqlite, "_fields", read_then_write)
    assert await store.fields(b"a", b"b") == [{b"f": b""}] * 2
    assert await store.fields(b"a", b"b") == [{}, {}]


@only("sqlite")
async def test_only_an_awaited_update_syncs_and_reads_need_no_lock(place, monkeypatch):
    store, synced = await place.open(), []
    monkeypatch.setattr(syncer, "_sync", synced.append)
    queued = store.update([(b"k", b"a", b"")], LONG)
    await store.claim(b"m", LONG)
    await queued
    store.update_soon([(b"k", b"b", b"")], LONG)
    await store.fields(b"k")
    with closing(sqlite3.connect(place.location, isolation_level=None)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        assert await store.read(b"k") == []
        with pytest.raises(StopIteration) as at_once:
            store.fields(b"k").send(None)
    assert at_once.value.value == [{b"a": b"", b"b": b""}]
    assert len(synced) == 1


@only("sqlite")
async def test_a_large_map_costs_no_more_to_change_and_expired_maps_are_swept(place):
    async def instructions(key):
        counted, connection = [], store._backend._cursor.connection
        connection.set_progress_handler(lambda: counted.append(1), 1)
        store._backend._unswept = sqlite._SWEEP_AFTER_STEPS
        await store.update([(key, b"new", b""), (key, b"1", None)], LONG)
        connection.set_progress_handler(None, 1)
        return len(counted)

    store = await place.open()
    await store.update([(b"large", b"%d" % n, b"") for n in range(500)], LONG)
    store._backend._swept_to["maps"] = b""
    before = await instructions(b"large")
    await store.update([(b"large", b"%d" % n, b"") for n in range(5000)], LONG)
    store._backend._swept_to["maps"] = b""
    assert await instructions(b"large") < 1.1 * before
    store._backend._unswept = 0
    for _ in range(100):
        await store.update([(os.urandom(16), b"f", b"") for _ in range(64)], 0.001)
    with closing(sqlite3.connect(place.location)) as database:
        [(rows,)] = database.execute("SELECT count(*) - 5000 FROM maps")
    assert rows < 12800 / 3
    assert len((await store.fields(b"large"))[0]) == 5000
