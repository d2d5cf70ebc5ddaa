"""The example agents run as the manual shows, with the real frameworks behind `partseal run`."""

import asyncio
import os
import re
import shlex
import sys
import uuid
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from partseal.adapters.server import lifespan
from partseal.keys.authority.founding import create_home
from tests.integration.frameworks.conftest import PYTHON
from tests.integration.frameworks.scripted import CHART, SSN, THERAPY, Model, records
from tests.support.manual import blocks
from tests.support.network import Network, rpc
from tests.support.programs import ROOT, free_port, missing, serving

PAGE = ROOT / "docs" / "frameworks.md"
EXAMPLES = ROOT / "examples" / "frameworks"
RECIPES = {file.stem.removesuffix("_agent"): file.read_text() for file in sorted(EXAMPLES.glob("*_agent.py"))}
PLAIN, INSTRUMENTED = (block.text for block in blocks(PAGE, "shell"))
KEY = "the-vendors-real-key"

pytestmark = [pytest.mark.parametrize("framework", RECIPES), pytest.mark.timeout(300)]


@asynccontextmanager
async def running(framework, command, folder, **variables):
    """Follow the page in `folder`, with mocks at its addresses. The agent may connect to nothing but its edge."""
    if not PYTHON.exists():
        missing("the agent frameworks (run `make frameworks`)")
    net, dialect, port = Network(folder / "home"), "gemini" if framework == "adk" else "openai", free_port()
    site = SimpleNamespace(public=Model(dialect, KEY), hospital=Model(dialect), mailed=[], log=folder / "log")
    await net.keep("ehr", lifespan.running(ehr := records(site.mailed)))
    version, listen = "/v1" * (dialect == "openai"), f"127.0.0.1:{free_port()}"
    local = {
        "https://vendor.example/v1": await net.serve("public", site.public) + version,
        "https://models.mercy.example/v1": await net.serve("hospital", site.hospital) + version,
        "https://ehr.mercy.example": await net.serve("ehr", ehr),
        "dialect: openai": f"dialect: {dialect}",
        "127.0.0.1:8443": listen,
        "9000": str(port),
    }
    files = {name: (EXAMPLES / name).read_text() for name in ("policy.yaml", "edge.yaml", "serving.py")}
    files |= {"agent.py": f"import tests.integration.frameworks.only_the_edge\n{RECIPES[framework]}", "vendor.key": KEY}
    for name, text in files.items():
        (folder / name).write_text(re.sub("|".join(map(re.escape, local)), lambda found: local[found[0]], text))
    create_home(net.home, folder / "policy.yaml")
    doctor = net.plain("doctor")

    async def ask(question):
        message = {"kind": "message", "messageId": str(uuid.uuid4()), "role": "user"}
        body = rpc("message/send", {"message": message | {"parts": [{"kind": "text", "text": question}]}})
        return (await doctor.post(f"https://{listen}/", json=body, headers={"a2a-version": "0.3"})).text

    site.ask = ask
    # A developer's shell often has LangSmith turned on. Here it and any OTLP exporter would call the records server.
    variables |= {"LANGSMITH_TRACING": "true", "LANGSMITH_API_KEY": "key", "LANGSMITH_ENDPOINT": net.url("ehr", "http")}
    variables |= {"OTEL_EXPORTER_OTLP_ENDPOINT": net.url("ehr", "http"), "HOME": str(folder)}
    variables |= {"PATH": f"{PYTHON.parent}{os.pathsep}{os.defpath}", "PYTHONPATH": str(ROOT)}
    with site.log.open("w") as log:
        words = [sys.executable, "-m", *shlex.split(command)]
        agent = serving(words, port, cwd=folder, env=variables, stdout=log, stderr=log)
        try:
            await asyncio.to_thread(agent.__enter__)
            yield site
        finally:
            await asyncio.to_thread(agent.__exit__, None, None, None)
            await net.close()
            print(site.log.read_text())
    assert "ROUND THE EDGE" not in site.log.read_text()
    assert SSN not in str([site.public.prompts, site.hospital.prompts, site.mailed])
    assert CHART not in str(site.public.prompts)


@asynccontextmanager
async def reading_a_chart(site):
    """Hold one context just after it has read the chart. When it goes on, its mail must be refused."""
    site.hospital.paused.clear()
    site.hospital.resume.clear()
    reader = asyncio.create_task(site.ask("<get_chart pause send_mail>"))
    paused = asyncio.create_task(site.hospital.paused.wait())
    await asyncio.wait([reader, paused], return_when=asyncio.FIRST_COMPLETED)
    assert not reader.done(), reader.result()
    try:
        yield
    finally:
        site.hospital.resume.set()
    assert "it derives from" in await reader


async def test_the_recipe_is_guarded_and_says_when_its_calls_are_unlinked(framework, tmp_path):
    async with running(framework, PLAIN, tmp_path) as site:
        assert "mail sent" in await site.ask(f"<send_mail> My SSN is {SSN}.")
        assert "My SSN is [REDACTED]." in site.public.prompts[0] and site.mailed == ["SSN [REDACTED]"]
        assert site.hospital.prompts == []

        assert f"{CHART}, SSN [REDACTED]" in await site.ask("<get_chart>")
        assert f"{CHART}, SSN [REDACTED]" in site.hospital.prompts[-1]

        await site.ask("<get_therapy_notes>")
        error = "ClientError: 403" if framework == "adk" else "PermissionDeniedError: Error code: 403"
        assert re.search(f"{error}.*therapy", site.log.read_text())
        assert THERAPY not in str([site.public.prompts, site.hospital.prompts])

        async with reading_a_chart(site):
            refused = await site.ask("<send_mail>")
        assert "reader.not-allowed" in refused and "no traceparent" in refused and "opentelemetry-instrument" in refused
        assert len(site.mailed) == 1


async def test_one_line_keeps_contexts_apart_and_spans_hold_no_content(framework, tmp_path):
    exporting = {"OTEL_TRACES_EXPORTER": "console", "OTEL_BSP_SCHEDULE_DELAY": "1"}
    exporting["ADK_TELEMETRY_SCHEMA_VERSION_OPT_IN"] = "1"  # the schema whose spans hold content by default
    async with running(framework, INSTRUMENTED, tmp_path, **exporting) as site:
        # Later calls may share this one's MCP connection. And after so large a body, uvicorn runs the next request on
        # the same connection with this one's context variables.
        assert CHART in await site.ask("<get_chart> " + "padding " * 40_000)
        assert "mail sent" in await site.ask("<send_mail>")
        async with reading_a_chart(site):
            assert "mail sent" in await site.ask("<send_mail> from another context")
        assert "from another context" in site.public.prompts[-1]
        assert "from another context" not in str(site.hospital.prompts)
        assert len(site.mailed) == 2 and "no traceparent" not in str(site.hospital.prompts)
    spans = site.log.read_text()
    assert '"trace_id"' in spans and CHART not in spans and "from another context" not in spans
