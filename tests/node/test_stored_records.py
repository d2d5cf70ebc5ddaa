"""What an edge stored of tasks and webhooks in version 1 still opens."""

from pathlib import Path
from types import SimpleNamespace

from partseal.model.label import Label
from partseal.node.a2a.webhooks import find_hook
from partseal.node.tasks import Tasks

SAMPLES = Path(__file__).parents[1] / "samples" / "v1"


def node_with(key, sample):
    async def read(asked, skip=0):
        return [(SAMPLES / sample).read_bytes()] if asked == key else []

    return SimpleNamespace(
        name="billing",
        store=SimpleNamespace(read=read),
        sealer=SimpleNamespace(keyring=SimpleNamespace(digest_key=bytes(32))),
    )


async def test_a_tasks_record_gives_its_owner_purpose_and_echoes():
    node = node_with(b"task\0billing\0t-1", "task.record")
    tasks = Tasks(node, "billing", "intake")
    assert (await tasks.owner("t-1"), tasks.history.purpose("t-1")) == ("intake", "treatment")
    assert tasks.history.labels_of("ab") == (Label(("text",), confidentiality="low"),)


async def test_a_webhooks_record_gives_its_address_and_owner():
    key = b"hook\0" + bytes.fromhex("af2bdbe1aa9b6ec1e2ade1d694f41fc71a831d0268e9891562113d8a62add1bf")
    hook = await find_hook(node_with(key, "webhook.record"), "sample")
    assert (*hook.webhook, hook.agent, hook.turn.owner) == ("https://hooks.example/", "t", None, "billing", "intake")
