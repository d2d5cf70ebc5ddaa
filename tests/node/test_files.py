"""A real edge reads files in calls to a model, and never on its event loop."""

import base64
import json
import threading

from partseal import sandbox
from tests.support import outbound
from tests.support.documents import SSN, dicom

net, outbound_home = outbound.net, outbound.outbound_home


async def test_a_small_file_in_a_prompt_is_redacted_off_the_event_loop(net, monkeypatch):
    threads, real = set(), sandbox.call
    monkeypatch.setattr(sandbox, "call", lambda *all, **more: threads.add(threading.get_ident()) or real(*all, **more))
    server, client = await outbound.start_api(net, dialect="openai")
    scan = base64.b64encode(dicom(lambda each: setattr(each, "PatientID", SSN))).decode()
    await client.post("/to/api/chat/completions", json={"model": "m", "messages": [{"role": "user", "content": scan}]})
    sent = base64.b64decode(json.loads(server.calls[0].body)["messages"][0]["content"])
    assert (SSN.encode() in sent, b"[REDACTED]" in sent) == (False, True)
    assert threads
    assert threading.get_ident() not in threads
