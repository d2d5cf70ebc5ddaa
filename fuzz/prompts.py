"""The promise of a model's dialect: a body is refused, or is written without anything that was withheld."""

import json
from contextlib import suppress

from partseal.model.errors import BadUpstream, Denied, Malformed, TooLarge
from partseal.protocols.conversations import Conversations
from partseal.protocols.events import Event
from partseal.protocols.messages import HttpReply, HttpRequest
from tests.support.prompts import JSON, SECRET, cleared, is_secret, post, scrubbed, shows_secret

_TREATMENTS = ({}, {"withheld": is_secret}, {"withheld": lambda item: True}, {"changed": scrubbed, "no_store": True})


def check_body(codec, target, data):
    """Read `data` as a request, as a reply, and as a stream's events."""
    asked = codec.read_request(post(target, {}))
    for treatment in _TREATMENTS:
        seen = Conversations().between()
        with suppress(Malformed, TooLarge, Denied):
            message = codec.read_request(HttpRequest("POST", target, JSON, data), seen)
            _check([message], codec.write_request(cleared(message, **treatment)).body, treatment)
        with suppress(BadUpstream, Denied):
            message = codec.read_reply(asked, HttpReply(200, JSON, data))
            _check([message], codec.write_reply(cleared(message, **treatment)).body, treatment)
        with suppress(BadUpstream, Denied):
            stream = codec.read_events(asked)
            messages = [each for event in _events(data) for each in stream.feed(Event(event))]
            _check(messages, b"".join(codec.write_event(cleared(each, **treatment)) for each in messages), treatment)


def _check(messages, written, treatment):
    # Ids are checked by the core. A change may also move base64 to where it is plain text, so that is looked for only
    # once all is withheld.
    if treatment and not shows_secret("".join(each for message in messages for each in message.ids).encode()):
        assert SECRET.encode() not in written
        assert treatment is not _TREATMENTS[2] or not shows_secret(written)


def _events(data):
    with suppress(ValueError, RecursionError):
        if type(events := json.loads(data)) is list:
            return [json.dumps(event).encode() for event in events]
    return [data]
