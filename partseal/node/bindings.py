"""A protocol at an edge: its codec, and whatever more it needs that takes I/O. Most need nothing more."""

from partseal.core.message import Message
from partseal.core.stages import Cleared
from partseal.model.errors import Denied
from partseal.model.label import Label
from partseal.node.call import Call
from partseal.node.exchange import Agent, heavy
from partseal.node.tasks import Tasks
from partseal.protocols.codec import Codec, EventStream, PacketCodec
from partseal.protocols.messages import HttpRequest


class Binding:
    passes_headers = True  # the caller's trace headers and `pass-headers` go on with its call

    def __init__(self, codec: Codec) -> None:
        self.codec = codec

    @property
    def packets(self) -> PacketCodec:
        raise Denied("extension.required", "this protocol does not cross nodes")

    async def read_request(self, call: Call, request: HttpRequest) -> Message:
        return await heavy(len(request.body), self.codec.read_request, request)

    def inherited(self, request: Message) -> tuple[Label, ...]:
        """Return the labels of what the recipient was told to look up, which its reply may repeat."""
        return ()

    async def check_request(self, call: Call, request: Message, *, opened: bool) -> None:
        """Refuse a request that this node cannot serve. Unless `opened`, its items are still in their envelopes."""

    async def write_request(self, call: Call, cleared: Cleared, agent: Agent, tasks: Tasks) -> HttpRequest:
        return await heavy(size_of(cleared), self.codec.write_request, cleared)

    def reach(self, call: Call, agent: Agent, name: str) -> Agent:
        """Return the agent `name` as one that takes what `write_request` writes."""
        return agent

    async def before_events(self, call: Call, request: Message, stream: EventStream) -> None:
        """Tell the stream what it must know from the state store, before it reads the events that have just come."""

    async def take_reply(self, call: Call, request: Message, reply: Message, tasks: Tasks) -> Message:
        """Return the agent's reply without what belongs to other callers, before it is labelled."""
        return reply

    def present(self, call: Call, reply: Message, url: str) -> None:
        """Point whatever names the agent's address at `url`."""

    def has_card(self, reply: Message) -> bool:
        """Say whether `present` signs."""
        return False


def size_of(cleared: Cleared) -> int:
    """Return about how many bytes there are to write. A chunk's own size counts those before it, so it is left out."""
    sizes = [each.item.size for each in cleared.sent if each.item.run is None or each.item.echo_of is not None]
    return cleared.message.size + sum(sizes)
