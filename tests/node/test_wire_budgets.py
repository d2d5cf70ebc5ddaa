"""What a part costs between real nodes, in bytes and in a routing node's memory."""

import asyncio
import hashlib
import json
import os
import re
import sys
from pathlib import Path

import pytest
from PIL import Image

from partseal.crypto.frames import encode_packet
from partseal.crypto.statement import Statement
from partseal.model.errors import Denied
from partseal.model.label import Facts
from partseal.model.part import EXTENSION, Part
from partseal.protocols.a2a.refusals import refusal as refusal_reply
from tests.support.journeys import FRAMES, packet_around, sealer_of
from tests.support.media import encoded
from tests.support.network import SCAN, message, raw, refusal, task_of, text
from tests.support.programs import free_port, missing, serving


async def counted(net, name):
    """Put a relay of TCP bytes before the node `name`. Return its URL, and the counts towards the node and back."""
    counts, port = [0, 0], int(net.url(name).rpartition(":")[2])

    async def copy(reader, writer, way):
        while data := await reader.read(1 << 16):
            counts[way] += len(data)
            writer.write(data)
        writer.close()

    async def relay(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(copy(reader, far_writer, 0), copy(far_reader, writer, 1), return_exceptions=True)

    server = await asyncio.start_server(relay, "127.0.0.1", 0)
    net._stack.callback(server.close)
    return f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}", counts


async def test_a_mebibyte_image_costs_under_one_percent_more_on_each_hop_with_tls_and_the_reply(net):
    await net.edge("physician")
    last, on_the_last = await counted(net, "physician")
    await net.gateway("core-gateway", peers={"physician": last})
    first, on_the_first = await counted(net, "core-gateway")
    client = net.sealing("intake", "physician", "core-gateway", peers={"core-gateway": first})
    task_of(await client.post("/", json=message(text("so that the connections are open"))))
    before = sum(on_the_first), sum(on_the_last)
    image = encoded(Image.frombytes("L", (1024, 1024), os.urandom(1 << 20)), compress_level=0)
    task_of(await client.post("/", json=message(raw(image, "image/png"))))
    more = [
        (sum(counts) - start) / len(image) - 1
        for counts, start in zip((on_the_first, on_the_last), before, strict=True)
    ]
    print(f"beyond the payload: {more[0]:.2%} and {more[1]:.2%}")
    assert all(0 < each < 0.01 for each in more)


async def test_a_sealed_short_text_costs_under_800_bytes_more_once_its_encapsulation_is_known(net):
    await net.edge("physician")
    await net.gateway("core-gateway", "physician")
    client = net.sealing("intake", "physician", "core-gateway")
    for _ in range(2):
        plain = json.dumps(message(text("The patient is ready.")), separators=(",", ":"))
        task_of(await client.post("/", content=plain, headers={"content-type": "application/json"}))
    first, second = (len(body) - len(plain) for body in net.seen["core-gateway"])
    print(f"beyond the plain JSON: {first} bytes, then {second}")
    assert b"patient" not in net.seen["core-gateway"][1] and second < min(first, 800)


@pytest.mark.timeout(900)
async def test_a_routing_node_forwards_512_mib_in_under_150_mib_of_memory(net):
    if sys.platform != "linux":
        missing("Linux, to read a process's peak memory")
    size = 512 << 20
    digest, count = hashlib.sha256(), 0

    async def recipient(scope, receive, send):
        """It keeps no more than the digest of the last 512 MiB, and answers with a rule of its own."""
        nonlocal count
        while True:
            event = await receive()
            digest.update(
                event.get("body", b"")[max(0, int(dict(scope["headers"]).get(b"content-length", 0)) - size - count) :]
            )
            count += len(event.get("body", b""))
            if not event.get("more_body"):
                break
        headers = [(b"a2a-extensions", EXTENSION.encode())]
        await send({"type": "http.response.start", "status": 403, "headers": headers})
        await send({"type": "http.response.body", "body": refusal_reply(Denied("all.here"), None).body})

    await net.serve("radiologist", recipient, net.server_tls("radiologist"))
    await net.gateway("billing")
    facts, sealer = Facts("application/dicom", ("application/dicom",)), sealer_of(net, "intake")
    label = await net.node("billing").policy.engine.label(facts)
    statement = Statement("intake", "intake", "m-1", ("radiologist",), "treatment", facts, label, False, 0)
    envelope = sealer.seal(Part("raw", SCAN.ljust(size, b"\0"), "application/dicom"), statement, formula=label.seal_to)
    port, settings = free_port(), net.home / "node.json"
    node = {"home": ".", "as": "core-gateway", "listen": f"127.0.0.1:{port}", "peers": net.urls("radiologist")}
    settings.write_text(json.dumps({**node, "limits": {"max-body": "520 MiB"}}))
    with serving([sys.executable, "-m", "partseal", "gateway", "--config", settings], port) as process:
        frames = encode_packet(packet_around(sealer, ["core-gateway"], "radiologist", envelope))

        async def slices():
            for frame in frames:
                for start in range(0, len(frame), 1 << 20):
                    yield bytes(frame[start : start + (1 << 20)])

        headers = {**FRAMES, "content-length": str(sum(map(len, frames)))}
        client = net.plain("intake")
        response = await client.post(f"https://127.0.0.1:{port}/", content=slices(), headers=headers, timeout=600)
        peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024
        await client.aclose()
    print(f"peak memory: {peak:.0f} MiB")
    assert refusal(response) == (403, "all.here")
    assert digest.digest() == hashlib.sha256(memoryview(envelope.body)[-size:]).digest()
    assert peak < 150
