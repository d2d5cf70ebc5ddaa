import json
import subprocess
import sys

PROGRAM = """
import asyncio, logging, sys, structlog
from partseal.node.logs import configure_logging
from partseal.model.errors import Denied

configure_logging()
structlog.get_logger().debug("hidden")
logging.getLogger("library").warning("from %s", "a library")
for error in (KeyError(sys.argv[1]), Denied("reader.not-allowed")):
    try:
        raise error
    except Exception:
        structlog.get_logger().exception("failed", name="two\\nlines")

async def fail():
    raise ValueError(sys.argv[1])

async def forget():
    asyncio.create_task(fail())
    await asyncio.sleep(0.01)

asyncio.run(forget())
"""


def test_each_event_is_one_json_line_without_an_exceptions_text():
    ran = subprocess.run([sys.executable, "-c", PROGRAM, "canary"], capture_output=True, text=True, check=True)
    events = [json.loads(line) for line in ran.stderr.splitlines()]
    assert [(each["event"], each["level"], each.get("error")) for each in events] == [
        ("from a library", "warning", None),
        ("failed", "error", "KeyError"),
        ("failed", "error", "reader.not-allowed"),
        ("Task exception was never retrieved", "error", "ValueError"),
    ]
    assert events[1]["trace"] == ["__main__:11"]
    assert "canary" not in ran.stderr
    assert ran.stdout == ""
