"""What an edge stored of tasks and webhooks in version 1 still opens."""

from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

from partseal.model.label import Label
from partseal.node.pipeline.push import find_hook
from partseal.node.pipeline.tasks import Memory

SAMPLES = Path(__file__).parents[1] / "samples" / "v1"


def node_with(key, sample):
    async def read(asked):
        return [(SAMPLES / sample).read_bytes()] if asked == key else []

    return SimpleNamespace(
        store=SimpleNamespace(read=read), sealer=SimpleNamespace(keyring=SimpleNamespace(digest_key=bytes(32)))
    )


async def test_a_tasks_record_gives_its_owner_purpose_and_echoes():
    node = node_with(b"task\0billing\0t-1", "task.record")
    call = Mock(node=node, recipient=SimpleNamespace(name="billing"))
    memory = Memory(call)
    assert (await memory.owner("t-1"), memory.purpose("t-1")) == ("intake", "treatment")
    assert memory.echoes("ab") == [("intake", Label(("text",), confidentiality="low"))]


async def test_a_webhooks_record_gives_its_address_and_owner():
    key = b"hook\0" + bytes.fromhex("af2bdbe1aa9b6ec1e2ade1d694f41fc71a831d0268e9891562113d8a62add1bf")
    hook = await find_hook(node_with(key, "webhook.record"), "sample")
    assert (*hook.webhook, hook.agent, hook.turn.owner) == ("https://hooks.example/", "t", None, "billing", "intake")
