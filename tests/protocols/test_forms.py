import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from partseal.protocols.faults import Fault
from partseal.protocols.forms import read_form, read_query, write_form, write_query
from partseal.protocols.messages import Limits

MULTIPART = {"content-type": "multipart/form-data; boundary=b"}
NAMED = b'Content-Disposition: form-data; name="a"'
NAMES = st.text(st.characters(codec="utf-8", exclude_characters='"\\\r\n', min_codepoint=32), min_size=1, max_size=9)
TEXTS = st.fixed_dictionaries({"name": NAMES, "value": st.text()})
FILES = st.fixed_dictionaries({"name": NAMES, "value": st.binary(), "filename": NAMES, "type": st.just("a/b")})


def form(*heads):
    return b"".join(b"--b\r\n%s\r\n\r\nx\r\n" % head for head in heads) + b"--b--\r\n"


@given(st.lists(TEXTS | FILES, min_size=1, max_size=4))
def test_a_form_comes_back_as_it_was_written(fields):
    stated, body = write_form(fields)
    assert read_form(body, {"content-type": stated}, Limits()) == fields


@given(st.lists(TEXTS, max_size=4))
def test_a_query_comes_back_as_it_was_written(fields):
    assert read_query(write_query(fields), Limits()) == fields


def test_a_clients_form_is_read():
    sent = httpx.Request("POST", "http://a", data={"é": ["1", ""]}, files={"f": ("a; b.txt", b"\r\n--", "text/plain")})
    assert read_form(sent.read(), dict(sent.headers), Limits()) == [
        {"name": "é", "value": "1"},
        {"name": "é", "value": ""},
        {"name": "f", "value": b"\r\n--", "filename": "a; b.txt", "type": "text/plain"},
    ]


def test_a_name_cannot_leave_its_header():
    stated, body = write_form([{"name": 'a"\r\nX: y', "value": b"", "filename": 'b"; name="c', "type": ""}])
    (field,) = read_form(body, {"content-type": stated}, Limits())
    assert (field["name"], field["filename"]) == ("a%22%0D%0AX: y", "b%22; name=%22c")


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (form(NAMED)[:-7], "ends too soon"),
        (b"--b\r\nno header\r\n", "not a multipart form"),
        (form(NAMED + b"\r\n" + NAMED), "repeats a header"),
        (form(NAMED + b"\r\nContent-Transfer-Encoding: base64"), "transfer encoding"),
        (form(b"Content-Disposition: form-data"), "needs a name"),
        (form(NAMED).replace(b"x", b"\xff"), "UTF-8"),
        (form(NAMED, NAMED, NAMED), "at most 2 fields"),
    ],
)
def test_a_form_that_servers_could_read_differently_is_refused(body, cause, capsys, caplog):
    with pytest.raises(Fault, match=cause):
        read_form(body, MULTIPART, Limits(parts=2))
    assert not caplog.records and not capsys.readouterr().err


@pytest.mark.parametrize("query", ["a=%ff", "=1", "a&b&c"])
def test_a_bad_query_is_refused(query):
    with pytest.raises(Fault):
        read_query(query, Limits(parts=2))
