import asyncio
import socket
import subprocess
import sys

from a2a.types import GetTaskRequest, Part, a2a_pb2_grpc

from tests.support.grpc_agent import channel_to, request, stock_agent
from tests.support.programs import ROOT, free_port, serving


def command(net, upstream, port, grpc_port):
    places = ["--upstream", upstream, "--listen", f"127.0.0.1:{port}", "--grpc-listen", f"127.0.0.1:{grpc_port}"]
    return [sys.executable, "-m", "partseal", "gateway", "--home", net.home, "--as", "radiologist", *places]


async def test_workers_share_the_port_and_the_tasks(net, tmp_path):
    _, _, upstream = await stock_agent(net, "GRPC")
    port, grpc_port = free_port(), free_port()
    words = [*command(net, upstream, port, grpc_port), "--workers", 2]
    with (tmp_path / "log").open("w") as log, serving(words, port, cwd=ROOT, stderr=log) as process:
        # Each has a connection of its own, which the kernel gives to either worker.
        stubs = [a2a_pb2_grpc.A2AServiceStub(channel_to(net, f"127.0.0.1:{grpc_port}", "intake")) for _ in range(12)]
        task = (await stubs[0].SendMessage(request(Part(text="hello")))).task
        fetched = await asyncio.gather(*(each.GetTask(GetTaskRequest(id=task.id)) for each in stubs))
        assert [each.artifacts for each in fetched] == [task.artifacts] * 12
        process.terminate()
        assert await asyncio.to_thread(process.wait, 60) == 0
    assert '"level": "error"' not in (logged := (tmp_path / "log").read_text()) and "Traceback" not in logged


async def test_a_port_that_another_node_has_stops_the_start(net):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        words = [*command(net, "grpc://127.0.0.1:1", free_port(), taken.getsockname()[1]), "--workers", "2"]
        ended = subprocess.run(words, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 2 and "already in use" in ended.stderr
