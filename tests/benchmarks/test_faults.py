"""Each scenario at a small size, and that its checks can fail."""

import json
import subprocess
import sys
from collections import Counter

import pytest

from benchmarks import faults, faults_clock, faults_kills, faults_memory
from benchmarks.faults_memory import MIB, SIZE, flat
from benchmarks.faults_protocols import KINDS
from benchmarks.faults_queue import exactly_once
from benchmarks.faults_storm import READERS, RING, UNTRUSTED, Sent, judge, recovered
from tests.support.programs import ROOT, missing, program

SENDER, READER, OTHER = READERS[0], READERS[1], RING[1]
SENT = [Sent("good", SENDER, READER, True, True), Sent("bad", SENDER, OTHER, True, False)]


def allowing(*ids):
    return [{"event": "decision", "decision": "allow", "direction": "request", "message_id": each} for each in ids]


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("name", "size", "checks"),
    [
        ("queue", 20, 3),
        ("storm", 1, 6),
        ("memory", 400, 4),
        ("kills", 3, 6),
        ("log", 1, 2),
        ("readiness", 1, 5),
        ("clock", 20, 5),
    ],
)
def test_a_small_run_holds(name, size, checks):
    if name == "readiness":
        program("postgres"), program("valkey-server")
    if name == "clock" and faults_clock.libfaketime() is None:
        missing("libfaketime")
    command = [sys.executable, "-m", "benchmarks.faults", name, "--size", str(size), "--json"]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert [check["held"] for check in json.loads(ran.stdout)["checks"]] == [True] * checks


def test_a_check_that_fails_gives_exit_1(monkeypatch, capsys):
    async def leaking(folder, size):
        return {}, [flat("node", [100 * MIB, 102 * MIB, 104 * MIB, 106 * MIB], SIZE)]

    monkeypatch.setattr(faults_memory, "run", leaking)
    assert faults.main(["memory"]) == 1
    assert "FAIL  node grows by at most 4 MiB" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("answered", "handled", "held"), [("ab", "ab", True), ("ab", "a", False), ("a", "ab", False), ("ab", "abb", False)]
)
def test_the_queue_notices_a_lost_or_doubled_message(answered, handled, held):
    assert exactly_once("", "ab", set(answered), Counter(handled)).held is held


@pytest.mark.parametrize(
    ("delivered", "logs", "failed"),
    [
        ({}, {}, []),
        ({OTHER: ["bad"]}, {OTHER: allowing("bad"), SENDER: allowing("good", "bad")}, [0]),
        ({}, {UNTRUSTED: allowing("good")}, [1]),
        ({}, {READER: []}, [2]),
        ({}, {SENDER: []}, [2]),
        ({READER: ["good", "good"]}, {}, [3]),
        ({READER: []}, {}, [2, 3]),
    ],
)
def test_the_storm_notices_each_kind_of_failure(delivered, logs, failed):
    usual = {SENDER: allowing("good"), READER: allowing("good"), UNTRUSTED: []}
    checks = judge(SENT, {READER: ["good"]} | delivered, usual | logs)
    assert [number for number, check in enumerate(checks) if not check.held] == failed


@pytest.mark.parametrize(
    ("unrecorded", "runs", "failed"), [(None, 1, []), ("request", 1, [0]), ("reply", 1, [1]), (None, 2, [2])]
)
def test_the_kills_notice_each_kind_of_failure(unrecorded, runs, failed):
    sent = [faults_kills.Sent(*kind, str(kind), answered=True) for kind in KINDS]
    whole = {(each.tag, direction) for each in sent for direction in ("request", "reply")}
    recorded = {faults_kills.FAR: whole, faults_kills.NEAR: whole - {(sent[-1].tag, unrecorded)}}
    checks = faults_kills.judge(sent, Counter([each.tag for each in sent] * runs), recorded, Counter([409]))
    assert [number for number, check in enumerate(checks) if not check.held] == failed


def test_the_storm_notices_a_ring_that_has_not_recovered():
    good, bad = SENT
    assert recovered([good], [good] * 99 + [bad]).held
    assert not recovered([good], [good] * 98 + [bad] * 2).held
    assert not recovered([bad], [bad]).held
