"""One suite for both back ends, and then what is particular to each."""

import asyncio
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest

from partseal.model.errors import InputError, Unavailable
from partseal.state import open_store, sqlite, syncer, valkey
from tests.support.clinic import Certificate
from tests.support.programs import free_port
from tests.support.valkey import Valkey

SAMPLE = Path(__file__).parents[1] / "samples" / "v1" / "state.db"
LONG = 3600

CLAIMER = """
import asyncio, os, sys
from partseal.state import open_store

async def claim_all():
    store = await open_store(sys.argv[1], "node")
    for start in range(0, 400, 8):
        won = await asyncio.gather(*(store.claim(b"%d" % key, 3600) for key in range(start, start + 8)))
        print(*(start + index for index, first in enumerate(won) if first), flush=True)
    os.kill(os.getpid(), 9)

asyncio.run(claim_all())
"""


class Place:
    def __init__(self, folder, server=None):
        self.folder, self.server, self.stores = folder, server, []
        self.location = server.url if server else folder / "state.db"

    async def open(self, node="node", replica="first"):
        (self.folder / replica).mkdir(exist_ok=True)
        self.stores.append(await open_store(self.location, node, self.folder / replica))
        return self.stores[-1]

    def empty(self):
        if self.server:
            self.server.stop()
            self.server.start()
        else:
            self.location.unlink()


@pytest.fixture(params=["sqlite", "valkey"])
async def place(request, tmp_path):
    made = Place(tmp_path, request.getfixturevalue("server") if request.param == "valkey" else None)
    yield made
    for store in made.stores:
        await store.close()


@pytest.fixture
def server(tmp_path):
    with Valkey(tmp_path) as running:
        yield running


def only(backend):
    return pytest.mark.parametrize("place", [backend], indirect=True)


async def test_a_key_is_claimed_once_among_workers_and_again_after_it_is_deleted(place):
    workers = [await place.open(), await place.open()]
    won = await asyncio.gather(*(worker.claim(b"m", LONG) for worker in workers * 20))
    assert won.count(True) == 1
    await workers[0].delete(b"m")
    assert [await worker.claim(b"m", LONG) for worker in workers] == [True, False]


async def test_claims_are_single_across_processes_and_survive_kill_9(place):
    command = [sys.executable, "-c", CLAIMER, place.location]
    racers = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    won = [int(key) for racer in racers for key in racer.communicate()[0].split()]
    assert [racer.returncode for racer in racers] == [-9] * 3
    assert sorted(won) == list(range(400))
    store = await place.open()
    assert not any(await asyncio.gather(*(store.claim(b"%d" % key, LONG) for key in range(400))))
    assert store.lost_at is None


async def test_lists_keep_their_order_and_any_bytes(place):
    store, key = await place.open(), b"\x00\xff'\r\n{x}"
    values = [b"", b"\x00", bytes(range(256)) * 400, b"1", b"1"]
    await asyncio.gather(*(store.append([(key, value), (b"other", b"o")], LONG) for value in values))
    assert await (await place.open()).read(key) == values
    await store.put(key, b"alone", LONG)
    await store.delete(b"other")
    assert [await store.read(each) for each in (key, b"other", b"never")] == [[b"alone"], [], []]


async def test_nodes_do_not_share_records(place):
    first, second = await place.open("a"), await place.open("ab")
    await first.put(b"bk", b"v", LONG)
    assert await first.claim(b"bk", LONG)
    assert [await second.claim(key, LONG) for key in (b"bk", b"k")] == [True, True]
    assert await second.read(b"bk") == await second.read(b"k") == []


async def test_records_expire_and_an_append_renews_only_a_list_that_is_alive(place):
    store = await place.open()
    await asyncio.gather(
        store.claim(b"brief", 0.2),
        store.append([(b"gone", b"old"), (b"reborn", b"old"), (b"renewed", b"old")], 0.2),
        store.append([(b"renewed", b"new"), (b"long", b"old")], LONG),
        store.append([(b"long", b"new")], 0.2),
    )
    await asyncio.sleep(0.3)
    await store.append([(b"reborn", b"new")], LONG)
    assert await store.claim(b"brief", LONG)
    assert [await store.read(key) for key in (b"gone", b"reborn")] == [[], [b"new"]]
    assert await store.read(b"renewed") == await store.read(b"long") == [b"old", b"new"]


async def test_a_held_key_keeps_its_first_value_and_only_that_renews_it(place):
    store, keys = await place.open(), (b"renewed", b"contested", b"reborn")
    await asyncio.gather(
        store.append((), 0.2, hold=[(key, b"first") for key in keys]),
        store.append((), LONG, hold=[(b"renewed", b"first"), (b"renewed", b"second"), (b"contested", b"second")]),
    )
    await asyncio.sleep(0.3)
    assert await store.append((), LONG, hold=[(b"reborn", b"second")], read=b"reborn") == []
    assert [await store.read(key) for key in keys] == [[b"first"], [], [b"second"]]


async def test_an_allowance_is_shared_refuses_without_taking_and_refills(place):
    first, second = await place.open(), await place.open()
    turns = zip([first, second] * 3, (8, 4, 4, 2, 1, 1), strict=True)
    spent = [await store.spend(b"a", amount, 7, 10 * LONG) for store, amount in turns]
    assert spent == [False, True, False, True, True, False]
    assert await asyncio.gather(first.spend(b"b", 2, 2, 0.2), first.spend(b"b", 1, 2, 0.2)) == [True, False]
    await asyncio.sleep(0.5)
    assert await asyncio.gather(first.spend(b"b", 2, 2, 0.2), first.spend(b"b", 1, 2, 0.2)) == [True, False]


async def test_a_caller_that_gives_up_does_not_disturb_its_group(place):
    store = await place.open()
    calls = [asyncio.create_task(store.claim(key, LONG)) for key in (b"a", b"b")]
    await asyncio.sleep(0)
    calls[0].cancel()
    assert await calls[1]


async def test_the_first_claim_on_an_emptied_store_notices_and_tells_every_replica(place):
    store, other = await place.open(), await place.open(replica="second")
    await store.claim(b"m", LONG)
    assert store.lost_at is None
    place.empty()
    await asyncio.sleep(0.05)
    before = time.time() - 0.001
    await store.claim(b"m", LONG)
    assert before <= store.lost_at <= time.time()
    assert not await other.claim(b"m", LONG)
    assert other.lost_at == (await place.open(replica="brand-new")).lost_at == store.lost_at


async def test_a_node_that_was_down_notices_even_if_a_new_replica_came_first(place):
    await (await place.open()).close()
    place.empty()
    newcomer = await place.open(replica="second")
    assert newcomer.lost_at is None
    assert (await place.open()).lost_at
    await newcomer.tick()
    assert newcomer.lost_at


async def test_a_loss_outlasts_a_restart_until_it_is_accepted_and_the_next_is_noticed_again(place):
    for replica in ("first", "asleep"):
        await (await place.open(replica=replica)).close()
    place.empty()
    await (await place.open()).close()
    store = await place.open()
    assert store.lost_at
    await (await place.open(replica="operator")).accept_loss()
    await store.tick()
    assert store.lost_at is (await place.open(replica="asleep")).lost_at is None
    place.empty()
    await asyncio.sleep(0.05)
    await store.tick()
    assert store.lost_at


@only("valkey")
async def test_a_server_that_comes_back_from_an_old_snapshot_is_a_loss(place):
    store = await place.open()
    place.server.run("save")
    for key in (b"a", b"b", b"c"):
        await store.claim(key, LONG)
    place.server.stop()
    place.server.start()
    while place.server.run("dbsize").startswith("LOADING"):
        await asyncio.sleep(0.05)
    await asyncio.sleep(0.05)
    await store.claim(b"a", LONG)
    assert store.lost_at


@only("valkey")
async def test_a_server_that_is_down_or_hangs_is_unavailable_until_it_is_back(place, monkeypatch):
    place.server.stop()
    store = await place.open()
    assert not store.healthy
    with pytest.raises(Unavailable):
        await store.read(b"m")
    place.server.start()
    assert await store.claim(b"m", LONG)
    place.server.process.send_signal(signal.SIGSTOP)
    try:
        with monkeypatch.context() as patched, pytest.raises(Unavailable):
            patched.setattr(valkey, "TIMEOUT", 0.1)
            await store.claim(b"late", LONG)
    finally:
        place.server.process.send_signal(signal.SIGCONT)
    # The late answer, a yes, must not be taken for this claim's.
    assert not await store.claim(b"m", LONG)
    assert store.healthy and store.lost_at is None


@only("valkey")
async def test_every_record_in_valkey_expires_and_a_full_server_is_unavailable(place):
    store = await place.open()
    await asyncio.gather(store.claim(b"c", LONG), store.put(b"p", b"v", LONG), store.spend(b"s", 1, 2, LONG))
    lasting = [key for key in place.server.run("keys", "*").split() if place.server.run("ttl", key) == "-1"]
    assert lasting == ["partseal:{node}"]
    place.server.run("config", "set", "maxmemory", "1")
    with pytest.raises(Unavailable):
        await store.claim(b"more", LONG)


@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        (("config", "set", "maxmemory", "1gb", "maxmemory-policy", "allkeys-lru"), "noeviction"),
        (("config", "set", "requirepass", "right"), "password"),
        (("hset", "partseal:{node}", "version", "2"), "newer partseal"),
    ],
)
async def test_a_server_that_can_never_work_stops_the_start(server, setup, cause):
    server.run(*setup)
    url = server.url.replace("//", "//:hunter2@") if cause == "password" else server.url
    with pytest.raises(InputError, match=cause) as refused:
        await open_store(url, "node")
    assert "hunter2" not in str(refused.value)


@pytest.mark.parametrize(
    "url", ["valkey://", "valkey://:hunter2@127.0.0.1:x", "valkey://127.0.0.1:1/db", "valkey://127.0.0.1:1?nope=1"]
)
async def test_a_malformed_url_is_refused_without_being_repeated(url):
    with pytest.raises(InputError, match=r"^state: expected valkey://\[\[USER"):
        await open_store(url, "node")


async def test_valkeys_checks_the_servers_certificate_and_name(tmp_path):
    root, port = Certificate(ca=True), free_port()
    (tmp_path / "ca.pem").write_text(root.pem)
    own = Certificate(issuer=root).save(tmp_path / "own.pem")
    options = ["--tls-port", port, "--tls-cert-file", own, "--tls-key-file", own, "--tls-auth-clients", "no"]
    trusting = f"?ssl_ca_certs={tmp_path}/ca.pem"
    healthy = []
    with Valkey(tmp_path, *options):
        for host, query in (("127.0.0.1", trusting), ("127.0.0.1", ""), ("localhost", trusting)):
            store = await open_store(f"valkeys://{host}:{port}/0{query}", "node")
            healthy.append(store.healthy)
            await store.close()
    assert healthy == [True, False, False]


@only("sqlite")
async def test_a_deleted_database_is_made_anew_while_another_process_has_the_old_one_open(place):
    await (await place.open()).close()
    script = "import sqlite3, sys; old = sqlite3.connect(sys.argv[1]); old.executescript(input()); print(); input()"
    command = [sys.executable, "-uc", script, place.location]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as holder:
        holder.stdin.write(b"DELETE FROM claims; BEGIN IMMEDIATE\n")
        holder.stdout.readline()
        place.empty()
        store = await place.open()
        assert await store.claim(b"m", LONG)
        assert store.lost_at
        holder.stdin.write(b"\n")


@only("sqlite")
async def test_a_copy_from_an_earlier_generation_is_a_loss_though_its_own_was_accepted(place):
    store = await place.open()
    await store.accept_loss()
    await store.close()
    copy = place.location.rename(place.folder / "copy.db")
    store = await place.open()
    await store.accept_loss()
    await store.close()
    copy.replace(place.location)
    assert (await place.open()).lost_at


@only("sqlite")
async def test_a_locked_database_leaves_the_loop_free_and_then_gives_up(place, monkeypatch):
    store = await place.open()
    with closing(sqlite3.connect(place.location, isolation_level=None)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        waiting = asyncio.create_task(store.claim(b"m", LONG))
        for _ in range(10):
            await asyncio.sleep(0)
        assert not waiting.done()
        holder.execute("ROLLBACK")
        assert await waiting
        holder.execute("BEGIN IMMEDIATE")
        monkeypatch.setattr(sqlite, "TIMEOUT", 0.05)
        with pytest.raises(Unavailable, match="locked"):
            await store.claim(b"other", LONG)
        assert not store.healthy
    assert await store.claim(b"other", LONG)


@only("sqlite")
async def test_under_constant_writes_expired_rows_are_swept_and_the_log_stays_small(place, monkeypatch):
    monkeypatch.setattr(sqlite, "_CHECKPOINT_AFTER_STEPS", 512)
    store = await place.open()
    await asyncio.gather(store.put(b"kept", b"old", 0.001), store.append([(b"kept", b"new")], LONG))
    await store.claim(b"kept", LONG)
    largest = 0
    for _ in range(400):
        keys = [os.urandom(16) for _ in range(16)]
        await asyncio.gather(
            store.append([(key, b"v") for key in keys], 0.001), *(store.claim(key, 0.001) for key in keys)
        )
        largest = max(largest, os.path.getsize(f"{place.location}-wal"))
    with closing(sqlite3.connect(place.location)) as database:
        [(rows,)] = database.execute("SELECT (SELECT count(*) FROM claims) + (SELECT count(*) FROM lists)")
    assert rows < 12800 / 4
    assert largest < 6 * 2**20
    assert await store.read(b"kept") == [b"old", b"new"]
    assert not await store.claim(b"kept", LONG)


@only("sqlite")
async def test_large_values_leave_the_file_when_they_are_deleted_or_expire(place):
    store, large = await place.open(), os.urandom(3 * 2**20)
    for key, life in ((b"deleted", LONG), (b"expired", 0.001), (b"kept", LONG)):
        await store.append([(key, large)], life)
    await store.delete(b"deleted")
    await asyncio.sleep(0.01)
    await asyncio.gather(*(store.claim(b"%d" % key, LONG) for key in range(256)))
    with closing(sqlite3.connect(place.location)) as database:
        assert database.execute("SELECT key FROM bulky").fetchall() == [(b"node\0kept",)]
    assert await store.read(b"kept") == [large]


@only("sqlite")
async def test_values_that_are_kept_apart_leave_the_file_with_their_lists(place):
    store, values = await place.open(), [os.urandom(size) for size in (sqlite._INLINE, sqlite._INLINE + 1, 8192)]
    for key, life in ((b"deleted", LONG), (b"expired", 0.001), (b"kept", LONG)):
        await store.append([(key, value) for value in values], life)
    await store.delete(b"deleted")
    await asyncio.sleep(0.01)
    await asyncio.gather(*(store.claim(b"%d" % key, LONG) for key in range(256)))
    with closing(sqlite3.connect(place.location)) as database:
        assert [content for (content,) in database.execute("SELECT content FROM bulky ORDER BY id")] == values[1:]
    assert await store.read(b"kept") == values


async def test_the_database_is_private_and_remembered_beside_itself_by_default(tmp_path):
    path = tmp_path / "odd ?#%41 name.db"
    await (await open_store(path, "node")).close()
    assert path.stat().st_mode & 0o077 == 0
    path.write_bytes(b"")
    store = await open_store(path, "node")
    await store.close()
    assert store.lost_at
    with pytest.raises(Unavailable):
        await store.claim(b"m", LONG)


@pytest.mark.parametrize(
    ("change", "cause"),
    [("PRAGMA user_version = 2", "needs a newer partseal"), ("PRAGMA application_id = 0", "not a partseal state")],
)
async def test_another_database_is_refused_and_left_alone(tmp_path, change, cause):
    path = Path(shutil.copy(SAMPLE, tmp_path))
    with closing(sqlite3.connect(path)) as database:
        database.execute(change)
    before = path.read_bytes()
    with pytest.raises(InputError, match=cause):
        await open_store(path, "node")
    assert path.read_bytes() == before


@pytest.mark.parametrize("name", ["notes.txt", "missing/state.db", ".", "notes.txt/state.db"])
async def test_a_path_that_cannot_hold_a_database_is_named(tmp_path, name):
    (tmp_path / "notes.txt").write_text("These are not the records that you are looking for.\n" * 20)
    with pytest.raises(InputError, match=f"^{tmp_path}.*cannot keep state here"):
        await open_store(tmp_path / name, "node")


async def test_a_version_1_database_still_opens(tmp_path):
    store = await open_store(shutil.copy(SAMPLE, tmp_path), "radiologist")
    assert await store.read(b"task") == [b"intake", b"\x00\xff" * 5000]
    assert not await store.claim(b"message", LONG)
    assert not await store.spend(b"quota", 1, 10, LONG)
    assert await store.update([(b"task", b"f", b"v")], LONG, read=[b"task"]) == [{b"f": b"v"}]
    assert store.lost_at == 1_700_000_000
    await store.close()


EVICTING = ("config", "set", "maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")


@only("valkey")
async def test_a_server_that_evicts_is_refused_though_the_node_started_first(place):
    place.server.stop()
    store = await place.open()
    place.server.start()
    place.server.run(*EVICTING)
    with pytest.raises(Unavailable, match="noeviction"):
        await store.claim(b"m", LONG)
    place.server.run("config", "set", "maxmemory-policy", "noeviction")
    assert await store.claim(b"m", LONG)
    assert store.lost_at is None
    place.server.run(*EVICTING)
    with pytest.raises(Unavailable, match="noeviction"):
        await store.claim(b"n", LONG)


@only("valkey")
async def test_records_that_were_evicted_between_two_calls_are_a_loss(place):
    store = await place.open()
    await store.claim(b"m", LONG)
    place.server.run("config", "set", "maxmemory", "1", "maxmemory-policy", "volatile-lru")
    place.server.run("config", "set", "maxmemory", "0")
    assert await store.claim(b"m", LONG)
    assert store.lost_at


async def test_after_a_fail_over_the_same_address_reaches_the_new_primary(server, tmp_path):
    async def pump(reader, writer):
        with closing(writer):
            while data := await reader.read(65536):
                writer.write(data)

    async def forward(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", primary.port)
        await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer), return_exceptions=True)

    (tmp_path / "replica").mkdir()
    server.run("config", "set", "repl-diskless-sync-delay", "0")
    with Valkey(tmp_path / "replica", "--replicaof", "127.0.0.1", server.port) as replica:
        primary = server
        async with await asyncio.start_server(forward, "127.0.0.1", 0) as address:
            store = await open_store(f"valkey://127.0.0.1:{address.sockets[0].getsockname()[1]}", "node")
            assert await store.claim(b"before", LONG)
            while "claim:before" not in replica.run("keys", "*"):
                await asyncio.sleep(0.02)
            replica.run("replicaof", "no", "one")
            server.run("replicaof", "127.0.0.1", str(replica.port))
            primary = replica
            assert [await store.claim(key, LONG) for key in (b"before", b"after")] == [False, True]
            assert store.lost_at is None
            await store.close()


@pytest.mark.parametrize("restarted", [False, True])
@only("valkey")
async def test_an_old_snapshot_is_a_loss_though_another_replica_has_written_past_it(place, restarted):
    store = await place.open()
    place.server.run("save")
    await store.claim(b"m", LONG)
    await store.tick()
    place.server.stop()
    place.server.start()
    while place.server.run("dbsize").startswith("LOADING"):
        await asyncio.sleep(0.05)
    other = await place.open(replica="second")
    for key in range(10):
        await other.claim(b"%d" % key, LONG)
    store = await place.open() if restarted else store
    await store.claim(b"m", LONG)
    assert store.lost_at
    await other.accept_loss()
    assert (await place.open()).lost_at is None


@only("sqlite")
async def test_an_old_file_that_is_put_back_is_a_loss(place):
    await (await place.open()).close()
    old = place.location.read_bytes()
    store = await place.open()
    await store.claim(b"m", LONG)
    await store.close()
    place.location.write_bytes(old)
    store = await place.open()
    assert store.lost_at
    await store.accept_loss()
    assert (await place.open()).lost_at is None


@only("sqlite")
async def test_a_write_is_not_answered_until_the_disk_has_it(place, monkeypatch):
    def fail(descriptor):
        synced.append(os.path.samestat(os.fstat(descriptor), os.stat(f"{place.location}-wal")))
        raise OSError

    store, synced = await place.open(), []
    with monkeypatch.context() as patched:
        patched.setattr(syncer, "_sync", fail)
        assert await store.read(b"m") == []
        for write in (store.claim(b"m", LONG), store.append([(b"task", b"owner")], LONG)):
            with pytest.raises(Unavailable, match="synced"):
                await write
    assert synced == [True, True]


@only("sqlite")
async def test_a_disk_that_hangs_is_unavailable_until_it_answers_and_a_deleted_log_is_never_synced(place, monkeypatch):
    store, freed = await place.open(), threading.Event()
    with monkeypatch.context() as patched, pytest.raises(Unavailable, match="TimeoutError"):
        patched.setattr(syncer, "_sync", lambda _: freed.wait(60))
        patched.setattr(sqlite, "TIMEOUT", 0.05)
        await store.claim(b"a", LONG)
    freed.set()
    assert await store.claim(b"b", LONG)
    os.unlink(f"{place.location}-wal")
    with pytest.raises(Unavailable, match="FileNotFoundError"):
        await store.claim(b"c", LONG)


async def test_a_watermark_that_names_no_batch_still_shows_an_emptied_store(tmp_path):
    await (await open_store(tmp_path / "state.db", "node")).close()
    next(tmp_path.glob("*.seen")).write_text('{"version": 1, "generation": 5}')
    store = await open_store(tmp_path / "state.db", "node")
    await store.close()
    assert store.lost_at
