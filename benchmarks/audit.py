"""How the audit log's costs grow with its length: appending, a first page, a patient's report, and verification.

There is one log of each size, and they take turns, so that a machine's drift hits them alike. Every ratio is of the
largest log to the smallest, in CPU time.
"""

import argparse
import asyncio
import json
import multiprocessing
import tempfile
import time
import uuid
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from statistics import median

import psutil
import uvloop
from nacl.signing import SigningKey

from partseal.audit.checkpoints import SIGNATURE, Verifier, origin_of
from partseal.audit.disclosures import PatientReport
from partseal.audit.entry import Entry, PartRecord
from partseal.audit.query import Filter, Logs
from partseal.audit.sources import Source
from partseal.audit.store import BLOCK, SEGMENT
from partseal.audit.verification import entries_in, verify_log
from partseal.model.label import Label

IN_FLIGHT = 32
PAGE = 50
TURN = 1024  # calls
TEXT = Label(("text",), confidentiality="low", filters=("text",), sealed=True)
SCAN = Label(("medical-imaging",), (), "high", ("hipaa",), no_cache=True, sealed=True)
NOTES = tuple(
    PartRecord(index, "readable", TEXT, ("text/plain",), (), 300, "intake", opened=True) for index in range(3)
)


def message_id(number):
    return str(uuid.uuid5(uuid.NAMESPACE_OID, str(number)))


def call(number):
    """Return one call's three entries: its request's decision, its reply's, and the delivery."""
    rules = ("node.caches",) if number % 50 == 0 else ()
    parts = (NOTES[0]._replace(label=SCAN), *NOTES[1:]) if number % 20 == 0 else NOTES
    request = Entry(
        *("decision", "deny" if rules else "allow", message_id(number), None, "request", "send"),
        *("intake", "intake", "radiologist", None, "treatment", rules, "0" * 64, parts),
        patient_id=f"MRN-{number // 200}" if number % 10 == 0 else None,
        context=f"{number // 4:016x}",
    )
    request = request._replace(parts=tuple(each._replace(part_id=f"{number:060x}{each.index:04x}") for each in parts))
    reply = request._replace(
        direction="reply",
        origin="radiologist",
        recipient="intake",
        task_id=message_id(-number),
        parts=(NOTES[0]._replace(origin="radiologist"),),
    )
    delivery = request._replace(event="delivery", parts=())
    return request, reply, delivery


async def append(log, numbers):
    """Make these calls, and return the CPU seconds that they took."""

    async def caller():
        for request, reply, delivery in waiting:
            audit_id = await log.record(request)
            await log.record(reply)
            log.note(delivery._replace(detail={"of": audit_id, "outcome": "delivered"}))

    waiting = iter([call(number) for number in numbers])
    began = time.process_time()
    await log.tick()
    await asyncio.gather(*(caller() for _ in range(IN_FLIGHT)))
    return time.process_time() - began


async def grow(source, calls):
    with source.log() as log:
        for start in range(0, calls, TURN):
            await append(log, range(start, min(start + TURN, calls)))


async def appending(sources, calls):
    spent = dict.fromkeys(sources, 0)
    with ExitStack() as stack:
        logs = {size: stack.enter_context(source.log()) for size, source in sources.items()}
        for start in range(0, calls, TURN):
            for size, log in logs.items():
                spent[size] += await append(log, range(size + start, size + min(start + TURN, calls)))
    return {size: seconds / calls * 1e6 for size, seconds in spent.items()}


def filters(logs):
    oldest = [record.fields["time"] for record in islice(logs.oldest(Filter()), 2000)]
    return {
        "principal and decision": Filter(principal="intake", decision="deny"),
        "modality": Filter(modality="medical-imaging"),
        "rule": Filter(rule="node.caches"),
        "an early patient": Filter(patient="MRN-1"),
        "an early message": Filter(message=message_id(1)),
        "an early time": Filter(oldest[0], oldest[-1]),
        "no match": Filter(principal="nobody"),
    }


def first_pages(sources):
    runs = defaultdict(lambda: defaultdict(list))
    with ExitStack() as stack:
        opened = {size: stack.enter_context(Logs([source])) for size, source in sources.items()}
        for size, logs in [*opened.items()] * 25:
            for name, wanted in filters(logs).items():
                began = time.process_time()
                page = [*islice(logs.newest(wanted), PAGE)]
                runs[f"first page, {name} (ms)"][size].append((time.process_time() - began) * 1e3)
                assert bool(page) == (name != "no match"), name
    return {name: {size: median(costs) for size, costs in by_size.items()} for name, by_size in runs.items()}


def patient_reports(sources):
    """An early patient is the worst case: all that follows must be ruled out as made from their data."""
    runs, lengths = defaultdict(list), set()
    for size, source in [*sources.items()] * 9:
        began = time.process_time()
        with Logs([source], tolerant=True) as logs:
            lengths.add(len([each.as_json() for each in PatientReport(logs, Filter(patient="MRN-1")).accesses("read")]))
            assert logs.coverage().complete
        runs[size].append((time.process_time() - began) * 1e3)
    assert len(lengths) == 1 and 0 not in lengths, lengths
    return {"a patient's report (ms)": {size: median(costs) for size, costs in runs.items()}}


def verification(source):
    """Runs in a process of its own, so that the memory is verification's alone."""
    process, peak = psutil.Process(), 0

    def watch(_):
        nonlocal peak
        peak = max(peak, process.memory_info().rss)

    entries = entries_in(source)  # this also loads the database's driver, which would flatter the larger log
    began = time.process_time()
    report = verify_log(source, advance=watch)
    assert report.ok and report.signed == entries, report
    return {
        "verify (us an entry)": (time.process_time() - began) / report.entries * 1e6,
        "verify, peak memory (MiB)": peak / 2**20,
    }


def measure(folder, url, sizes):
    sources, seed = {}, SigningKey.generate()
    for size in sizes:
        node = f"benchmark-{uuid.uuid4().hex[:8]}"
        key = Verifier(origin_of(node), SIGNATURE, bytes(seed.verify_key))
        sources[size] = Source(node, url or Path(folder, node), (key,), bytes(32), bytes(seed))
        uvloop.run(grow(sources[size], size // 3))
    results = defaultdict(dict, first_pages(sources) | patient_reports(sources))
    for size, source in sources.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            for name, figure in pool.submit(verification, source).result().items():
                results[name][size] = figure
    # A whole segment of the search index, so that both logs pay for all its stages.
    calls = min(sizes[0], BLOCK * SEGMENT) // 3
    return {"append (us a call of three entries)": uvloop.run(appending(sources, calls)), **results}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000], help="entries, 10,000 or more")
    parser.add_argument("--postgres", metavar="URL", help="a scratch database to use, in place of SQLite")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    sizes = sorted(set(options.sizes))
    with tempfile.TemporaryDirectory() as folder:
        results = measure(folder, options.postgres, sizes)
    if options.json:
        print(json.dumps(results))
        return
    print(f"{'entries':<42}" + "".join(f"{size:>12,}" for size in sizes) + f"{'ratio':>8}")
    for name, by_size in results.items():
        figures = "".join(f"{by_size[size]:>12.2f}" for size in sizes)
        print(f"{name:<42}{figures}{by_size[sizes[-1]] / by_size[sizes[0]]:>8.2f}")


if __name__ == "__main__":
    main()
