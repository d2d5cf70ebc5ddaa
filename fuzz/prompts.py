"""The promise of a model's dialect: a body is refused, or is written without anything that was withheld."""

import base64
import json
from contextlib import suppress

from partseal.model.errors import BadUpstream, Denied, Malformed, TooLarge
from partseal.protocols.conversations import Conversations
from partseal.protocols.events import Event
from partseal.protocols.messages import HttpReply, HttpRequest
from tests.support.prompts import JSON, SECRET, cleared, is_secret, post, scrubbed, shows_secret

_AS_BASE64 = base64.b64decode(SECRET[:4])
TREATMENTS = ({}, {"withheld": is_secret}, {"withheld": lambda item: True}, {"changed": scrubbed, "no_store": True})


def check_body(codec, target, data):
    """Read `data` as a request, as a reply, and as a stream's events."""
    asked = codec.read_request(post(target, {}))
    for treatment in TREATMENTS:
        seen = Conversations().between()
        with suppress(Malformed, TooLarge, Denied):
            message = codec.read_request(HttpRequest("POST", target, JSON, data), seen)
            check_written([message], codec.write_request(cleared(message, **treatment)).body, treatment)
        with suppress(BadUpstream, Denied):
            message = codec.read_reply(asked, HttpReply(200, JSON, data))
            check_written([message], codec.write_reply(cleared(message, **treatment)).body, treatment)
        with suppress(BadUpstream, Denied):
            stream = codec.read_events(asked)
            messages = [each for event in events_in(data) for each in stream.feed(Event(event))]
            check_written(
                messages, b"".join(codec.write_event(cleared(each, **treatment)) for each in messages), treatment
            )


def check_written(messages, written, treatment):
    # The core checks ids. A change may move text to where it is read as base64, or base64 to where it is text.
    files = [item.part.content for message in messages for item in message.items if item.part.kind == "raw"]
    excused = [each.encode() for message in messages for each in message.ids]
    if treatment and not any(map(shows_secret, excused)) and not any(_AS_BASE64 in each for each in files):
        assert SECRET.encode() not in written
        assert treatment is not TREATMENTS[2] or not shows_secret(written)


def events_in(data):
    with suppress(ValueError, RecursionError):
        if type(events := json.loads(data)) is list:
            return [json.dumps(event).encode() for event in events]
    return [data]
