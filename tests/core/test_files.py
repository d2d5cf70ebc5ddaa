"""Files on their way through the core: whole, in chunks, in a stream's text and in an aside."""

import base64
import json

import pytest

from partseal.model.errors import Denied
from partseal.policy.access import Access
from partseal.policy.difference import compare
from partseal.policy.weakening import weakenings
from tests.support.core import CARD, Conversation, Core
from tests.support.dialects import BEGUN, DONE, bodies_of, chunk, texts_in
from tests.support.documents import SSN, dicom, locked_zip, pdf, unzipped, zipped
from tests.support.network import text
from tests.support.policies import engine_of, policy_of

POLICY = """
principals:
  desk: {role: desk}
  agent: {role: billing}
  router: {zone: inside}
modalities:
  text: {match: {media: [text/*, application/json]}, filter: {detectors: us-ssn}}
  archive: {match: {media: [application/zip, application/dicom]}, filter: {detectors: us-ssn}}
  paper: {match: {media: application/pdf}}
  card: {match: {media: application/pdf, detects: credit-card}, readers: "role:billing"}
"""
ALLOWING = POLICY.replace("dicom]}, ", "dicom]}, allow-unread: encrypted, ")


@pytest.fixture(scope="module")
def core():
    with Core.of(POLICY) as started:
        yield started


def b64(data):
    return base64.b64encode(data).decode()


def raw(data):
    return {"raw": b64(data)}


def first_part(call):
    return json.loads(call.delivered)["params"]["message"]["parts"][0]


@pytest.mark.parametrize("sealed", [False, True], ids=["plain", "sealed"])
def test_an_archive_arrives_redacted(core, sealed):
    call = Conversation(core, sealed=sealed).ask(raw(zipped({"a": SSN})))
    assert unzipped(base64.b64decode(first_part(call)["raw"])) == {"a": b"[REDACTED]"}


def test_a_card_in_a_pdf_raises_its_label(core):
    assert b"reader.not-allowed" in Conversation(core).stream(BEGUN, chunk(raw(pdf(text=CARD))), DONE)
    assert b64(pdf(text=SSN)).encode() in Conversation(core).stream(BEGUN, chunk(raw(pdf(text=SSN))), DONE)


def test_the_rest_of_a_file_in_a_later_chunk_is_refused(core):
    start, rest = dicom(), dicom(lambda scan: setattr(scan, "PatientID", SSN))[600:]
    output = Conversation(core).stream(BEGUN, chunk(raw(start)), chunk(raw(rest), append=True), DONE)
    assert b"it comes in chunks" in output
    assert b64(rest).encode() not in output


def test_a_file_in_a_stream_s_text_is_filtered(core):
    output = Conversation(core).stream(BEGUN, chunk(text(b64(zipped({"a": f"{SSN} " * 9})))), DONE)
    assert unzipped(base64.b64decode("".join(texts_in(bodies_of(output))))) == {"a": b"[REDACTED] " * 9}
    assert b"content.blocked" in Conversation(core).stream(BEGUN, chunk(text(b64(pdf(text=SSN)))), DONE)


def test_an_unreadable_file_in_metadata_is_withheld(core):
    call = Conversation(core).ask(text("hello"), metadata={"copy": b64(pdf(encrypt="secret"))})
    assert (first_part(call)["text"], b"JVBER" in call.delivered) == ("hello", False)


def test_a_declaration_may_allow_an_encrypted_file(core):
    with pytest.raises(Denied, match="allow-unread: encrypted"):
        Conversation(core).ask(raw(locked_zip()))
    with Core.of(ALLOWING) as allowing:
        assert first_part(Conversation(allowing).ask(raw(locked_zip())))["raw"] == b64(locked_zip())


async def test_allowing_unread_files_is_a_weakening():
    strict, lax = policy_of(POLICY), policy_of(ALLOWING)
    assert weakenings(strict, lax) == [
        "declaration archive has changed, and weakens the search of files, by `allow-unread: encrypted`"
    ]
    assert (weakenings(lax, strict), strict.digest == lax.digest) == ([], False)
    async with engine_of(POLICY) as before, engine_of(ALLOWING) as after:
        changes = await compare(Access(before), Access(after))
    assert "may now pass with a file unread (encrypted)" in str(changes)
