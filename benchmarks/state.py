"""What replay protection and task ownership cost a call: `python -m benchmarks.state`.

A call makes one claim and one append of two keys. The baseline is the same three rows, inserted straight into SQLite
with a commit for each of the two steps, as a store without grouped commits would. It does not sync,
and the store does. Following labels adds two updates of maps, a read of one, and the removal of a marker.
"""

import asyncio
import os
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path

import uvloop

from partseal.state import open_store

CALLS = 8000
RECORD = bytes(80)


def baseline(path, calls):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
            "CREATE TABLE records (key BLOB PRIMARY KEY, value BLOB) WITHOUT ROWID"
        )
        for message, task, context in calls:
            database.execute("INSERT INTO records VALUES (?, '')", (message,))
            database.execute("INSERT INTO records VALUES (?, ?), (?, ?)", (task, RECORD, context, RECORD))


async def through_store(path, calls, in_flight, labels):
    store = await open_store(path, "node")

    async def caller(own):
        for message, task, context in own:
            assert await store.claim(message, 3600)
            if labels:
                await store.update([(b"unfinished", message, context)], 3600, read=[context])
                await store.update([(context, b"taint", RECORD)], 3600)
                assert await store.fields(context) == [{b"taint": RECORD}]
                store.update_soon([(b"unfinished", message, None)], 3600)
            await store.append([(task, RECORD)], 3600, hold=[(context, RECORD)])

    await asyncio.gather(*(caller(calls[number::in_flight]) for number in range(in_flight)))
    await store.close()


def cpu_per_call(run):
    calls = [[os.urandom(16) for _ in range(3)] for _ in range(CALLS)]
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        run(Path(folder) / "state.db", calls)
        return (time.process_time() - start) / CALLS


def main():
    plain = cpu_per_call(baseline)
    print(f"ungrouped SQLite      {plain * 1e6:6.1f} us of CPU a call")
    for in_flight in (1, 8, 32):
        cost, with_labels = (
            cpu_per_call(lambda path, calls, how=(in_flight, labels): uvloop.run(through_store(path, calls, *how)))
            for labels in (False, True)
        )
        print(
            f"store, {in_flight:2} in flight   {cost * 1e6:6.1f} us, {cost / plain:.2f} times the baseline;"
            f" {with_labels * 1e6:.1f} us with labels"
        )


if __name__ == "__main__":
    main()
