from functools import partial

import pytest

from partseal.protocols.a2a.document import Dialect
from tests.support.core import POLICY, Conversation, Core


@pytest.fixture(scope="session")
def core():
    with Core.of(POLICY) as started:
        yield started


@pytest.fixture(params=["plain", "sealed"])
def call(core, request):
    """Begin a conversation in A2A 1.0 JSON-RPC. `desk` may read ordinary text, and `clerk` everything."""
    return partial(Conversation, core, sealed=request.param == "sealed")


@pytest.fixture(params=Dialect)
def call_in_each_dialect(call, request):
    return partial(call, dialect=request.param)
