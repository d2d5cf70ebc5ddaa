"""The `phi` detector beside Presidio: `python -m benchmarks.phi [QUERIES] [--presidio PYTHON]`.

QUERIES is ASQ-PHI (Weatherhead, Golovko and McCaffrey) as JSON Lines: `query`, and `identifiers` with a `value` each.
PYTHON is that of an environment with presidio-analyzer and spaCy's en_core_web_lg, which are used as they come.
Each tool runs in a process of its own, on one thread. A third of the queries, by their hash, were not read in tuning.

GPT-4o wrote and labelled the queries, and they are much alike. On fresh sets of model-written, model-labelled notes the
detector scores lower. It most often misses an employer's name, or one that is an everyday word, in text without
capitals, and it takes some rare eponyms and brands for names.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

DEFAULT = Path(__file__).resolve().parents[2] / "shared" / "phi" / "queries.jsonl"
LEAST_REMOVED, MOST_CHANGED = 0.95, 0.25


def partseal():
    from partseal.content.matching import FilterRule, Matcher, search

    matchers = [Matcher(FilterRule(detectors=("phi",)))]
    return lambda text: [hit[:2] for hit in search(text, matchers)]


def presidio():
    import tldextract
    from presidio_analyzer import AnalyzerEngine

    # Or its check of e-mail addresses would go to the network for the list of suffixes.
    tldextract.extract = tldextract.TLDExtract(suffix_list_urls=())
    engine = AnalyzerEngine()
    return lambda text: [(each.start, each.end) for each in engine.analyze(text, "en")]


def work(tool):
    """Read texts from standard input, and write their spans and the CPU time."""
    texts, began = json.load(sys.stdin), time.process_time()
    find = tool()
    find("Seen by Oyelaran on 3 May 2020, ada@example.org.")
    loaded = time.process_time()
    spans = [find(text) for text in texts]
    json.dump({"spans": spans, "load": loaded - began, "seconds": time.process_time() - loaded}, sys.stdout)


def run(python, tool, rows):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    command, texts = [python, "-P", __file__, "--work", tool], json.dumps([row["query"] for row in rows])
    return json.loads(subprocess.check_output(command, input=texts, text=True, env=environment))


def is_removed(query, value, spans):
    """Whether every letter and digit goes, wherever the value occurs. One that does not occur counts as missed."""
    query, value = (each.replace("\u2019", "'") for each in (query, value))
    starts = [at for at in range(len(query)) if query.startswith(value, at)]
    places = (at for start in starts for at in range(start, start + len(value)) if query[at].isalnum())
    return bool(starts) and all(any(start <= at < end for start, end in spans) for at in places)


def score(pairs):
    removed = [is_removed(row["query"], each["value"], spans) for row, spans in pairs for each in row["identifiers"]]
    return removed, [bool(spans) for row, spans in pairs if not row["identifiers"]]


def share(flags):
    return sum(flags) / max(1, len(flags))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("queries", nargs="?", type=Path, default=DEFAULT)
    parser.add_argument("--presidio", metavar="PYTHON", default=os.environ.get("PRESIDIO_PYTHON"))
    parser.add_argument("--work", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.work:
        return work({"partseal": partseal, "presidio": presidio}[given.work])
    if not given.queries.is_file():
        return f"{given.queries} is not there; give the path of the queries"
    rows = [json.loads(line) for line in given.queries.read_text("utf-8").splitlines() if line.strip()]
    tools = {"partseal": sys.executable, **({"presidio": given.presidio} if given.presidio else {})}
    results = {tool: run(python, tool, rows) for tool, python in tools.items()}
    print("| tool | queries | identifiers wholly removed | clean queries changed |\n| --- | --- | --- | --- |")
    for tool, result in results.items():
        pairs = [*zip(rows, result["spans"], strict=True)]
        unread = [pair for pair in pairs if hashlib.sha256(pair[0]["query"].encode()).digest()[0] % 3 == 0]
        read = [pair for pair in pairs if pair not in unread]
        for name, chosen in {"all": pairs, "read in tuning": read, "set aside": unread}.items():
            cells = (f"{sum(flags)} of {len(flags)} ({share(flags):.1%})" for flags in score(chosen))
            print(f"| {tool} | {name} | {' | '.join(cells)} |")
    for tool, result in results.items():
        print(f"{tool}: {1000 * result['seconds'] / len(rows):.1f} ms of CPU a query, {result['load']:.1f} s to load")
    removed, changed = score([*zip(rows, results["partseal"]["spans"], strict=True)])
    if not given.presidio:
        print("Presidio was not run, so CPU was not compared; give --presidio")
    is_slower = given.presidio and results["partseal"]["seconds"] > results["presidio"]["seconds"]
    return "A target was missed" if share(removed) < LEAST_REMOVED or share(changed) > MOST_CHANGED or is_slower else 0


if __name__ == "__main__":
    sys.exit(main())
