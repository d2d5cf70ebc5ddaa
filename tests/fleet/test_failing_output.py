"""An operational log that cannot be written, as on a full disk, stops nothing."""

import asyncio
import errno
import subprocess
import sys

import pytest
import structlog

from partseal.model.errors import Unavailable
from partseal.node import node
from partseal.state import open_store, store


def full_disk(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture
def failing_log():
    """A host program's own set-up, which partseal keeps."""
    return structlog.wrap_logger(None, processors=[full_disk])


def test_a_line_that_cannot_be_written_is_dropped(tmp_path):
    program = """
import os, structlog
from partseal.node.logs import configure_logging
configure_logging()
os.dup2(os.open(os.devnull, os.O_RDONLY), 2)
structlog.get_logger().error("lost")
print("went on", flush=True)
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "went on\n"


async def test_the_store_still_answers_those_who_wait(tmp_path, monkeypatch, failing_log):
    monkeypatch.setattr(store, "_log", failing_log)
    (folder := tmp_path / "state").mkdir()
    opened = await open_store(folder / "state.db", "node")
    async with asyncio.timeout(60):
        folder.rename(tmp_path / "away")
        with pytest.raises(Unavailable):
            await opened.claim(b"message", 60)
        folder.mkdir()
        assert await opened.claim(b"message", 60)
    assert opened.lost_at is not None
    await opened.close()


async def test_a_chore_that_fails_is_tried_again(monkeypatch, failing_log):
    monkeypatch.setattr(node, "log", failing_log)
    tries = asyncio.Semaphore(0)

    async def chore():
        tries.release()
        full_disk()

    repeating = asyncio.create_task(node._repeat(chore))
    async with asyncio.timeout(60):
        await tries.acquire()
        assert not repeating.done()
        await tries.acquire()
    repeating.cancel()
