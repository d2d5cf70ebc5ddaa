"""What labelling and filtering cost, beside parsing the same part as JSON: `python -m benchmarks.content`."""

import json
import random
import time
from functools import partial

from partseal.content.rules import DETECTORS, ContentRules, FilterRule
from partseal.model.part import Part

NOTE = "The patient was seen on Tuesday, and is doing well after the operation of 12 March. " * 4
PARTS = {
    "clean text, 336 bytes": Part("text", NOTE),
    "the same with an SSN": Part("text", NOTE + "SSN 123-45-6789"),
    "Chinese text, 300 bytes": Part("text", "患者今天的情况良好，" * 10),
    "clean data": Part("data", {"invoice": 1042, "lines": [{"code": "CT-HEAD", "amount": 412.5}] * 6}),
}
POLICIES = {
    "a phrase and us-ssn": FilterRule(("project nightingale",), (), ("us-ssn",)),
    "10,000 words, a pattern, every detector": FilterRule(
        tuple(f"name{number}x" for number in range(10_000)), (r"MRN-\d{6}",), DETECTORS
    ),
}


def cost(work, rounds=500):
    def once():
        start = time.process_time()
        for _ in range(rounds):
            work()
        return (time.process_time() - start) / rounds

    return min(once() for _ in range(5))


def main():
    print("| filter | part | facts / json.loads | filter / json.loads |\n| --- | --- | --- | --- |")
    for policy, rule in POLICIES.items():
        rules = ContentRules({"text": rule})
        for name, part in PARTS.items():
            baseline = cost(partial(json.loads, json.dumps({part.kind: part.content}).encode()))
            facts, filtering = cost(partial(rules.facts, part)), cost(partial(rules.filter, part, ("text",)))
            print(f"| {policy} | {name} | {facts / baseline:.1f} | {filtering / baseline:.1f} |")
    small, large = (
        cost(partial(rules.facts, Part("raw", b"\xff\xd8\xff\xda\0" + random.Random(0).randbytes(size) + b"\xff\xd9")))
        for size in (10_000, 10_000_000)
    )
    print(f"\nLabelling a 10 MB picture costs {large / small:.1f} times as much as a 10 KB one.")


if __name__ == "__main__":
    main()
