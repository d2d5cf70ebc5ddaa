"""Any HTTP API, with its forms. A request that is read is written to the same route, and reads the same again.

An input is a line with the target, a line with the media type, and then the body, which is also tried as a reply and
as an event.
"""

from contextlib import suppress

from partseal.model.errors import BadUpstream, Denied, Malformed, NotFound, TooLarge, UnsupportedType
from partseal.protocols.events import Event
from partseal.protocols.http.codec import Codec
from partseal.protocols.messages import HttpReply, HttpRequest, Limits
from tests.support.trees import cleared

CODEC = Codec(Limits(body=1 << 20), ("POST /send", "POST /items/*", "POST /items/all", "POST /{to}/note"))
WORDS = [b"%2F", b"%25", b"..", b"; charset=", b"; filename=", b"Content-Type: ", b"\r\n--b", b"+json"]

_FORM = b'--b\r\nContent-Disposition: form-data; name="a"; filename="f"\r\nContent-Type: a/b\r\n\r\nx\r\n--b--\r\n'


def seeds():
    return [
        b'/send?a=1&a=%C3%A9\napplication/json\n{"to": ["a"], "n": 1.5}',
        b"/items/a%20b\ntext/plain; charset=utf-8\nhello\r\nthere",
        b"/ada/note\napplication/x-www-form-urlencoded\na=b+c&d=",
        b"/items/all\nmultipart/form-data; boundary=b\n" + _FORM,
    ]


def check(data):
    target, stated, body = [*data.split(b"\n", 2), b"", b""][:3]
    headers = {"content-type": stated.decode("latin-1")}
    for change in (lambda item: item.part, lambda item: None):
        try:
            asked = CODEC.read_request(HttpRequest("POST", target.decode("latin-1"), headers, body))
        except (Malformed, NotFound, TooLarge, UnsupportedType):
            return
        with suppress(Denied):
            written = CODEC.write_request(cleared(asked, change))
            assert CODEC.read_request(written).tool == asked.tool
        with suppress(BadUpstream, Denied):
            CODEC.write_reply(cleared(CODEC.read_reply(asked, HttpReply(200, headers, body)), change))
        with suppress(BadUpstream):
            (event,) = CODEC.read_events(asked).feed(Event(body))
            assert CODEC.write_event(cleared(event, change)).count(b"\n\n") == 1
