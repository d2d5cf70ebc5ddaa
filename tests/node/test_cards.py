"""What a node learns from how its agent serves its card."""

import pytest

from partseal.node.exchange import Answer, Unreachable
from partseal.protocols.a2a.document import Dialect
from partseal.protocols.a2a.files_03 import Base64
from tests.support.a2a import decoded, send

FILE = send({"file": {"fileWithBytes": "/w=="}}, dialect=Dialect.REST_03)
EXPRESS = {"x-powered-by": "Express"}


@pytest.mark.parametrize(
    ("request_", "headers", "habit"),
    [
        (FILE, EXPRESS, Base64.ONCE),
        (FILE, {"server": "uvicorn"}, Base64.TWICE),
        (send(dialect=Dialect.REST_03, stream=True), EXPRESS, Base64.ONCE),
        (FILE, {"server": "nginx"}, None),
        (FILE, None, None),
        (send(dialect=Dialect.REST_03), EXPRESS, None),
        (send({"raw": "/w=="}), EXPRESS, None),
    ],
)
async def test_the_agent_is_asked_for_its_sdk_only_where_0_3_rest_needs_it(net, request_, headers, habit):
    async def agent(request, caller):
        if headers is None:
            raise Unreachable("it is down")
        return Answer(200, headers, None, lambda: None)

    await net.edge("radiologist")
    assert await net.gateways["radiologist"].node.cards.agent_base64(decoded(request_), agent, "radiologist") is habit
