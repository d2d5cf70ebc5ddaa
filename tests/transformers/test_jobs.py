import asyncio
import json
import sys
from contextlib import suppress

import psutil
import pytest

from partseal.model.errors import InputError, Refused, TooFast
from partseal.transformers import jobs as module
from partseal.transformers.jobs import JobLimits, Jobs
from partseal.transformers.operations import BUNDLED, choose
from tests.support.programs import ROOT

(ACT,) = choose(["tests.support.transformer_functions:act"], ["*/*"], ["text/plain"])


@pytest.fixture
async def jobs(monkeypatch, capfd):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("PARTSEAL_WRAPPING_KEY", "secret")
    async with Jobs([ACT], JobLimits(memory=256 << 20)) as started:
        yield started


async def report(jobs, how="report"):
    return json.loads((await jobs.run(ACT, b"input", {"how": how}))[0])


def has_ended(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


async def test_each_job_has_a_new_process_that_has_ended_before_the_answer(jobs):
    first = await report(jobs, "spawn")
    assert has_ended(first["pid"])
    second = await report(jobs)
    assert has_ended(first["child"])
    assert first["pid"] != second["pid"]
    assert (second["seen"], second["dumps"], second["settings"]) == (1, [0, 0, 0], [])


async def test_a_job_cannot_write_its_input_to_a_file(jobs, tmp_path):
    with pytest.raises(Refused, match="raised PermissionError"):
        await jobs.run(ACT, b"input", {"how": "write", "path": str(tmp_path / "kept")})
    assert not (tmp_path / "kept").exists()


async def test_a_late_job_is_ended(jobs):
    with pytest.raises(Refused, match=r"transform\.too-slow"):
        await jobs.run(ACT._replace(seconds=0.2), b"input", {"how": "sleep"})
    assert (await report(jobs))["seen"] == 1


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        pytest.param("hoard", "more memory", marks=pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")),
        ("crash", "without an answer"),
        ("flood", "48 MiB"),
        ("nothing", "must return bytes"),
        ("quote", "raised ValueError$"),
    ],
)
async def test_a_job_that_goes_wrong_is_refused_without_a_word_of_its_input(jobs, capfd, how, cause):
    with pytest.raises(Refused, match=cause) as refused:
        await jobs.run(ACT, b"top secret", {"how": how})
    assert "secret" not in str(refused.value) + "".join(capfd.readouterr())
    assert (await report(jobs))["seen"] == 1


async def test_the_queue_has_a_bound_and_a_cancelled_job_gives_its_place_back(jobs, monkeypatch):
    monkeypatch.setattr(module, "MAX_WAITING", 1)
    running, waiting = (asyncio.create_task(report(jobs, how)) for how in ("sleep", "report"))
    await asyncio.sleep(0.05)
    with pytest.raises(TooFast):
        await report(jobs)
    running.cancel()
    assert (await waiting)["seen"] == 1


async def test_a_missing_extra_is_named_at_the_start(tmp_path, monkeypatch):
    (tmp_path / "av.py").write_text("raise ImportError('No module named av')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(InputError, match=r"pip install '\.\[video\]'"):
        await Jobs([BUNDLED["keyframes"]], JobLimits()).__aenter__()
