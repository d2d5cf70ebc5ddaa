"""Every string outside the parts is labelled and decided, and sealed between nodes."""

import json

import pytest

from partseal.model.errors import Denied
from tests.support.a2a import b64, post, rpc
from tests.support.core import CARD, POLICY, SSN, Conversation, Core
from tests.support.dialects import BEGUN, DONE, bodies_of, chunk, said, texts_in, update, whole_task
from tests.support.media import encoded, photo
from tests.support.network import SCAN, bill, raw, text
from tests.support.sealing import refused

NOTED = text("noted")
BILL = "Invoice 1042 for the operation on the left knee, with two nights on the ward: 380.00"
PLACES = {
    "a task's metadata": lambda it: whole_task(NOTED, metadata={"note": it}),
    "a key": lambda it: whole_task(NOTED, metadata={it: 1}),
    "deep in the metadata": lambda it: whole_task(NOTED, metadata={"a": [{"b": json.dumps({"c": it})}]}),
    "an artifact's name": lambda it: whole_task(NOTED, artifact={"name": it}),
    "an artifact's description": lambda it: whole_task(NOTED, artifact={"description": it}),
    "an artifact's metadata": lambda it: whole_task(NOTED, artifact={"metadata": {"note": it}}),
    "an artifact's extensions": lambda it: whole_task(NOTED, artifact={"extensions": [it]}),
    "an artifact's unknown field": lambda it: whole_task(NOTED, artifact={"summary": {"a": it}}),
    "a task's unknown field": lambda it: whole_task(NOTED, summary=it),
    "a status message's metadata": lambda it: whole_task(message=said(NOTED, metadata={"note": it})),
    "the history's metadata": lambda it: whole_task(history=[said(NOTED, metadata={"note": it})]),
    "a message's unknown field": lambda it: {"message": said(NOTED, summary=[it])},
}


@pytest.mark.parametrize("place", PLACES)
def test_a_card_number_outside_the_parts_reaches_only_a_reader_and_the_rest_goes_on(call_in_each_dialect, place):
    stranger, reader = call_in_each_dialect("desk"), call_in_each_dialect("clerk")
    got = stranger.reply(PLACES[place](f"paid by {CARD}"))
    assert CARD.encode() not in got and texts_in(json.loads(got)) == ["noted"]
    assert any(part.outcome == "withheld" for entry in stranger.log for part in entry.parts)
    assert CARD.encode() in reader.reply(PLACES[place](f"paid by {CARD}"))
    assert b"paid by" not in stranger.wire + reader.wire


@pytest.mark.parametrize("place", PLACES)
def test_filters_apply_outside_the_parts(call, place):
    got = call().reply(PLACES[place](f"SSN {SSN}"))
    assert b"SSN [REDACTED]" in got and SSN.encode() not in got


@pytest.mark.parametrize("number", [int(CARD.replace(" ", "")), float(CARD.replace(" ", "")), b64(CARD.encode())])
def test_a_card_number_is_found_as_a_number_and_in_base64(call, number):
    got = json.loads(call().reply(whole_task(NOTED, metadata={"card": number, "ward": 7})))
    assert got["result"]["task"]["metadata"] == {"partseal": {"withheld": "reader.not-allowed"}, "ward": 7}


def test_an_errors_text_becomes_a_notice_in_a_reply_and_in_a_stream(call_in_each_dialect):
    error = {"error": f"declined: {CARD}"}
    for got in (call_in_each_dialect().reply(error), call_in_each_dialect().stream(BEGUN, error)):
        assert b"declined" not in got and b"reader.not-allowed" in got and b"partseal refused" not in got
    reader = call_in_each_dialect("clerk")
    assert CARD.encode() in reader.reply(error) and b"declined" not in reader.wire


def test_an_events_metadata_is_decided(call_in_each_dialect):
    got = call_in_each_dialect().stream(BEGUN, update(metadata={"a": CARD}), chunk(NOTED, metadata={"a": CARD}), DONE)
    assert CARD.encode() not in got and len(bodies_of(got)) == 4


@pytest.mark.parametrize("fields", [{"contextId": CARD}, {CARD: 1}, {"contextId": SSN}])
def test_protected_text_in_an_id_refuses_the_message(call, fields):
    with refused("content.blocked"):
        call().reply(whole_task(NOTED, **fields))


@pytest.mark.parametrize("media_type", ["text/plain; n=4111111111111111", "text/x-4111111111111111", f"text/{SSN}"])
def test_protected_text_in_a_media_type_goes_nowhere(call, media_type):
    asked = call()
    with pytest.raises(Denied):
        asked.reply(whole_task(NOTED | {"mediaType": media_type}))
    assert media_type.encode() not in asked.wire


def copies_of(part):
    whole = {"artifacts": [{"parts": [part]}]}
    return [whole, json.dumps(whole), json.dumps({"again": json.dumps(whole)})]


@pytest.mark.parametrize(
    "copy",
    [
        *copies_of(bill(BILL)),
        *copies_of(text(BILL, security={"readers": "role:billing"})),
        *copies_of(said(text(BILL), metadata={"content_category": "financial"})),
        *copies_of({"data": {"note": BILL}, "metadata": {"content_category": "financial"}}),
        *copies_of(raw(SCAN, "application/dicom")),
        *copies_of({"kind": "file", "file": {"uri": "https://pacs.example/1", "mimeType": "application/dicom"}}),
        *copies_of(raw(SCAN)),
        b64(SCAN),
        f"data:application/dicom;base64,{b64(SCAN)}",
    ],
    ids=lambda _: "",
)
def test_a_copy_of_a_part_has_that_parts_label(call, copy):
    answer = whole_task(NOTED, metadata={"copy": copy, "ward": 7})
    stranger, reader = call("desk"), call("clerk")
    got = json.loads(stranger.reply(answer))["result"]["task"]
    assert got["metadata"] == {"partseal": {"withheld": "reader.not-allowed"}, "ward": 7}
    assert json.loads(reader.reply(answer))["result"]["task"]["metadata"] == {"copy": copy, "ward": 7}
    assert b"left knee" not in reader.wire and b64(SCAN)[400:440].encode() not in reader.wire


def test_a_copied_file_that_the_caller_may_read_goes_through(call):
    metadata = {"copy": json.dumps(raw(encoded(photo().resize((16, 16))), "image/png"))}
    assert json.loads(call().reply(whole_task(NOTED, metadata=metadata)))["result"]["task"]["metadata"] == metadata


@pytest.fixture(scope="module")
def withholding(core):
    with Core.of(POLICY + "denied-parts: withhold", core.sealers) as started:
        yield started


@pytest.mark.parametrize("sealed", [False, True])
@pytest.mark.parametrize(
    ("part", "quotation"),
    [
        (bill(BILL), BILL),
        (bill(BILL), f"The other agent said: {BILL[5:75]}..."),
        (bill(BILL), repr({"text": BILL})),
        (bill("380.00"), "380.00"),
        (bill(f"Knee of {SSN}"), f"Knee of {SSN}"),
        (bill('Knee:\n"380.00"'), json.dumps({"said": 'Knee:\n"380.00"'})),
        (bill('Knee:\n"380.00"'), "said=" + json.dumps('Knee:\n"380.00"')),
        (bill("Zoë's knee:\n380.00"), repr({"text": "Zoë's knee:\n380.00"})),
        (bill("Zoë's knee:\n380.00"), "said=" + json.dumps("Zoë's knee:\n380.00")),
        ({"data": {"due": 380, "for": "knee"}, "metadata": bill()["metadata"]}, {"for": "knee", "due": 380.0}),
        ({"data": {"due": 380, "for": "knee"}, "metadata": bill()["metadata"]}, '{"for": "knee", "due": 380}'),
        (raw(BILL.encode(), "text/plain", content_category="financial"), BILL),
        (raw(BILL.encode(), "text/plain", content_category="financial"), b64(BILL.encode())),
    ],
    ids=lambda _: "",
)
def test_a_quotation_of_a_withheld_part_is_withheld(withholding, sealed, part, quotation):
    metadata = {"quoted": quotation, "ward": 7}
    got = json.loads(Conversation(withholding, sealed=sealed).reply(whole_task(part, metadata=metadata)))
    later = Conversation(withholding, sealed=sealed).stream(BEGUN, chunk(part), update(metadata=metadata))
    for found in (got["result"]["task"], bodies_of(later)[2]["result"]["statusUpdate"]):
        assert found["metadata"] == {"partseal": {"withheld": "reader.not-allowed"}, "ward": 7}


def test_what_describes_a_withheld_part_is_withheld(withholding):
    got = Conversation(withholding).reply(whole_task(bill(), artifact={"name": "knee", "description": "left knee"}))
    assert b"knee" not in got


def test_only_the_recipient_opens_an_aside_and_a_webhooks_credentials(core):
    hook = {"url": "https://hooks.example/mine", "token": "tok-1", "authentication": {"scheme": "Bearer"}}
    hook["authentication"]["credentials"] = "cred-2"
    sent = said(text("hi"), name="m", role="ROLE_USER", metadata={"note": "left knee"}, agentId="coder")
    params = {"message": sent, "configuration": {"taskPushNotificationConfig": hook}}
    asked = Conversation(core, sealed=True).send(post(rpc("SendMessage", params), a2a_version="1.0"))
    assert json.loads(asked.delivered)["params"] == params
    asked.reply(whole_task(NOTED, metadata={"note": "right knee"}))
    assert not [word for word in (b"knee", b"coder", b"hooks.example", b"tok-1", b"cred-2") if word in asked.wire]
    for packet in asked.packets:
        (part,), *asides = packet.envelopes.values()
        assert core.sealers["clerk"].can_open(part) and asides
        for (aside,) in asides:
            openers = [name for name, sealer in core.sealers.items() if sealer.can_open(aside)]
            assert openers == [packet.manifest.recipient]


@pytest.mark.parametrize("marks", [{"content_category": "financial"}, {"security": {"readers": "role:billing"}}])
def test_a_label_on_a_message_an_artifact_or_a_task_applies_to_every_part(call_in_each_dialect, marks):
    knee = text("left knee")
    for answer in [
        {"message": said(knee, metadata=marks)},
        whole_task(knee, metadata=marks),
        whole_task(knee, artifact={"metadata": marks}),
        whole_task(message=said(knee, metadata=marks)),
        whole_task(history=[said(knee)], metadata=marks),
    ]:
        with refused("reader.not-allowed"):
            call_in_each_dialect("desk").reply(answer)
        assert b"left knee" in call_in_each_dialect("clerk").reply(answer)
    for events in [
        [whole_task(state="WORKING", metadata=marks), chunk(knee)],
        [whole_task(state="WORKING", metadata=marks), update(said(knee))],
        [BEGUN, chunk(knee, metadata=marks)],
        [BEGUN, update(said(knee), metadata=marks)],
        [BEGUN, chunk(artifact={"metadata": marks}), chunk(knee, append=True)],
        [whole_task(state="WORKING", artifacts=[{"artifactId": "a", "parts": [], "metadata": marks}]), chunk(knee)],
    ]:
        got = call_in_each_dialect("desk").stream(*events, DONE)
        assert b"knee" not in got and b"reader.not-allowed" in got, events
        assert b"left knee" in call_in_each_dialect("clerk").stream(*events, DONE)


def test_a_label_on_a_request_applies_to_every_part(call_in_each_dialect):
    with refused("reader.not-allowed"):
        call_in_each_dialect().ask(text("hi"), metadata={"security": {"readers": "role:nobody"}})


@pytest.mark.parametrize("on_the_part", [True, False])
def test_a_near_miss_of_a_category_is_refused_with_the_right_spelling(call, on_the_part):
    marks = {"content_category": "financial-note"}
    with pytest.raises(Denied, match=r'category.undeclared.*"financial"'):
        call().ask(text("hi", **marks)) if on_the_part else call().ask(text("hi"), metadata=marks)
