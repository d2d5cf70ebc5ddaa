"""What a worker remembers of a session is bounded by a refusal, since forgetting a tool would lose its labels."""

import pytest

from partseal.model.errors import TooLarge
from partseal.protocols.mcp.memory import MAX_TOOLS, Call, Memory


def test_a_session_that_calls_too_many_tools_is_refused_and_none_is_forgotten():
    memory, tools = Memory(), {f"tool-{number}" for number in range(MAX_TOOLS)}
    for tool in (*tools, "tool-0"):
        memory.keep_call("s", Call(1, "sent", tool))
    with pytest.raises(TooLarge, match=r"session\.too-many-tools"):
        memory.keep_call("s", Call(1, "sent", "another"))
    assert memory.tools_called("s") == tools and not memory.tools_called("other")
