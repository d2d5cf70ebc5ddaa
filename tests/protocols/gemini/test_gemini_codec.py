import json

import pytest
from google.genai import types

from partseal.model.errors import Denied, Malformed, NotFound
from partseal.protocols.conversations import Conversations
from partseal.protocols.events import Event
from partseal.protocols.gemini import parts
from partseal.protocols.gemini.codec import Codec
from partseal.protocols.messages import HttpReply, HttpRequest, Limits
from tests.support.prompts import GEMINI_PARTS, JSON, NOTICE, SECRET, cleared, is_secret, post, shows_secret
from tests.support.vendors import check_prompt, gemini_response

CODEC = Codec(Limits())
UPLOAD = "/upload/v1beta/files"


def prompt(*members, **more):
    return {"contents": [{"role": "user", "parts": [*members]}], **more}


def read(body, seen=None, verb="generateContent"):
    return CODEC.read_request(post(f"/v1beta/models/m:{verb}", body), seen)


def written(message, **treatment):
    return json.loads(CODEC.write_request(cleared(message, **treatment)).body)


def upload(target, command, body, offset="0"):
    headers = {"x-goog-upload-command": command, "x-goog-upload-offset": offset}
    return CODEC.read_request(HttpRequest("POST", target, headers, body))


def test_every_kind_of_part_of_the_sdk_is_known():
    known = {*parts._SETTINGS, *parts._READERS, "text", "thoughtSignature", "audioTranscription"}
    assert {field.alias for field in types.Part.model_fields.values()} == known


def test_every_part_goes_unchanged():
    check_prompt(body := prompt(*GEMINI_PARTS))
    assert written(read(body)) == body


def test_with_every_part_withheld_the_request_is_valid_and_shows_nothing():
    check_prompt(body := written(read(prompt(*GEMINI_PARTS)), withheld=is_secret))
    assert not shows_secret(json.dumps(body).encode())
    call = body["contents"][0]["parts"][4]
    assert call["function_call"] == {"name": "f", "args": {"notice": NOTICE}}
    assert call["thought_signature"] == "skip_thought_signature_validator"


def test_a_signature_is_fixed_and_a_result_names_its_tool():
    items = read(prompt(*GEMINI_PARTS[4:6])).items
    assert [(item.fixed, item.tool) for item in items] == [(False, None), (True, None), (False, "f"), (False, "f")]


def test_an_unchanged_beginning_is_not_read_again():
    seen, body = (
        Conversations().between(),
        prompt({"text": "first"}, system_instruction={"parts": {"text": "Be brief"}}),
    )
    written(read(body, seen))
    body["contents"].append({"parts": [{"text": "next"}]})
    assert [item.part.content for item in read(body, seen).items if not item.known] == ["next"]


@pytest.mark.parametrize(
    "uri",
    [
        "files/a",
        "https://generativelanguage.googleapis.com/v1beta/files/a?x",
        "HTTPS://Generative%6Canguage.googleapis.com/a",
        "https://proxy.example/v1beta/files/a",
    ],
)
def test_any_spelling_of_a_stored_file_is_a_reference(uri):
    assert [item.refers for item in read(prompt({"file_data": {"file_uri": uri}})).items] == [uri]


@pytest.mark.parametrize(
    ("tool", "passes_on"),
    [("function_declarations", False), ("codeExecution", False), ("url_context", True), ("telephone", True)],
)
def test_a_hosted_tool_that_reaches_others_passes_the_call_on(tool, passes_on):
    assert read(prompt(tools={tool: {}})).passes_on is passes_on


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (prompt({"hologram": {}}), r'contents\[0\].parts\[0\]: the kind of part "hologram"'),
        (prompt({"inlineData": {}, "inline_data": {}}), "ambiguous"),
        (prompt(cachedContent="a", cached_content="b"), "ambiguous"),
        (prompt({"functionCall": {"partialArgs": [{}]}}), "partialArgs"),
    ],
)
def test_what_cannot_be_inspected_is_refused_by_name(body, said):
    with pytest.raises(Malformed, match=said):
        read(body)


@pytest.mark.parametrize("target", ["/v1/models/..", "/v1/files/a%2Fb", "/v1/models/a/../b", "/v1/corpora"])
def test_no_path_reaches_another_endpoint(target):
    with pytest.raises(NotFound):
        CODEC.read_request(HttpRequest("GET", target, {}, b""))


@pytest.mark.parametrize(
    ("verb", "body"),
    [
        ("batchEmbedContents", {"requests": [{"model": "models/m"}]}),
        ("countTokens", {"generate_content_request": {"model": "models/m"}}),
    ],
)
def test_a_stand_in_s_model_is_named_in_the_path_and_the_body(verb, body):
    request = CODEC.write_request(cleared(CODEC.for_model(read(body, verb=verb), "large")))
    assert request.target == f"/v1beta/models/large:{verb}" and b'"models/large"' in request.body


def test_one_notice_stands_for_a_streamed_text_and_a_withheld_call_is_not_run():
    stream, found = CODEC.read_events(read(prompt())), []
    for part in ({"text": SECRET}, {"text": SECRET}, GEMINI_PARTS[4]):
        (message,) = stream.feed(Event(json.dumps(gemini_response([part])).encode()))
        found += json.loads(CODEC.write_event(cleared(message, is_secret))[5:])["candidates"][0]["content"]["parts"]
    assert found == [{"text": NOTICE}, {"text": ""}, {"text": NOTICE}]


def test_a_list_of_files_gives_none_of_them_a_label():
    listing = CODEC.read_request(HttpRequest("GET", "/v1beta/files", {}, b""))
    reply = CODEC.read_reply(listing, HttpReply(200, JSON, b'{"files": [{"name": "files/a"}]}'))
    assert not reply.defines


def test_an_upload_s_url_leads_back_and_binds_the_file_s_type():
    start = upload(UPLOAD, "start", b'{"file": {"mime_type": "audio/wav", "size_bytes": 4}}')
    assert written(start) == {"file": {"mime_type": "audio/wav"}}
    given = {"x-goog-upload-url": "https://vendor.example/other?key=k&upload_id=u1"}
    reply = CODEC.read_reply(start, HttpReply(200, given, b""))
    CODEC.present(reply, "http://edge/to/g")
    url = CODEC.write_reply(cleared(reply)).headers["x-goog-upload-url"]
    assert url == f"http://edge/to/g{UPLOAD}?upload_id=u1&upload_protocol=resumable&type=audio%2Fwav"

    target = url.removeprefix("http://edge/to/g")
    whole, retyped = (upload(each, "upload, finalize", b"RIFF") for each in (target, target.replace("audio", "text")))
    assert [item.refers in reply.defines for each in (whole, retyped) for item in each.items if item.refers] == [
        True,
        False,
    ]
    assert whole.items[-1].part[:3] == ("raw", b"RIFF", "audio/wav")
    assert CODEC.write_request(cleared(whole)).target == f"{UPLOAD}?upload_id=u1&upload_protocol=resumable"
    with pytest.raises(Denied, match="no-cache"):
        CODEC.write_request(cleared(upload(target, "upload, finalize", b"RIFF"), no_store=True))


@pytest.mark.parametrize(("command", "offset"), [("upload", "0"), ("upload, finalize", "8"), ("", "0")])
def test_a_file_in_pieces_is_refused(command, offset):
    with pytest.raises(Malformed, match="in one piece"):
        upload(f"{UPLOAD}?upload_id=u1&type=text/plain", command, b"a", offset)


def test_what_went_as_a_tool_is_still_read_when_it_comes_as_a_turn():
    seen, content = Conversations().between(), {"parts": [GEMINI_PARTS[1]]}
    written(read({"tools": [content]}, seen))
    assert "raw" in [item.part.kind for item in read({"contents": [content]}, seen).items]
