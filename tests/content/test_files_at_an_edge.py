"""What people really send, through a real gateway whose policy has one plain filter."""

import base64
import email
import email.policy
import json
import re
from io import BytesIO

import av
import docx as python_docx
import openpyxl
import pydicom
import pytest
from lxml import etree
from PIL import Image

from partseal.content.documents import reading
from partseal.content.matching import STAND_IN
from partseal.keys.authority.founding import create_home
from partseal.model.errors import InputError
from partseal.node import parsers
from partseal.policy.language import load_policy
from partseal.probe.samples import FILES
from partseal.sandbox import confinement
from partseal.settings.config import load_config
from tests.support.documents import BARE, SSN, dicom, docx, locked_zip, mail, odt, pdf, saved, unzipped, xlsx, zipped
from tests.support.media import encoded, photo, recording
from tests.support.network import Network, answer_of, content_of, message, raw, refusal, task_of, text

PRINCIPALS = """
principals:
  intake: {role: intake, clearance: high}
  billing: {role: billing, clearance: high}
  agent: {role: agent, clearance: high}
modalities:
"""
GONE = "[REDACTED]"


@pytest.fixture
async def edge(tmp_path, monkeypatch):
    """Return the agent behind a gateway under these declarations, and a function that sends it parts."""
    monkeypatch.setattr(reading, "installed", lambda: ["documents", "dicom", "recordings"])
    monkeypatch.setattr("partseal.content.listening._hear", lambda *_: [])  # Their recordings are tones.
    net = Network(tmp_path / "home")

    async def start(declarations):
        (tmp_path / "policy.yaml").write_text(PRINCIPALS + declarations)
        create_home(net.home, tmp_path / "policy.yaml")
        agent = await net.edge("agent")

        def send(*parts, sender="intake", **metadata):
            return net.plain(sender, "agent").post("/", json=message(*parts, metadata=metadata))

        return agent, send

    yield start
    await net.close()


def filtering(rule="detectors: [us-ssn]", more=""):
    return f"  all: {{match: {{media: '*/*'}}, filter: {{{rule}}}{more}}}\n"


TEXTS = {
    "text/csv": "name,ssn\r\nAda,⟦536904399⟧\r\nBo,⟦536904398⟧\r\nCy,⟦536904397⟧\r\n",
    "application/fhir+json": '{"resourceType": "Patient", "identifier": '
    '[{"system": "http://hl7.org/fhir/sid/us-ssn", "value": "⟦536904399⟧"}]}',
    "application/xml": '<patientRole><id extension="⟦536904399⟧" root="2.16.840.1.113883.4.1"/></patientRole>',
    "x-application/hl7-v2+er7": "MSH|^~\\&|A|B\rPID|1||7||DOE^JO||19700101|F|||||||||||⟦536904399⟧\r",
    "application/json": '{"note": "Regards\\n⟦ada@example.org⟧", "dose": 1.50}',
    "text/plain": "SSN ⟦536-904399⟧; ⟦(415)5550142⟧; ⟦maeve.o'rourke@example.org⟧.\n\n"
    "dose 100-25-1000 mg\n\nlabs 140 98 4000",
    "text/tab-separated-values": "a\tb\tc\n101\t45\t2024\n",
    "image/svg+xml": '<svg xmlns="http://www.w3.org/2000/svg"><path d="M 101 45 2024 L 536 90 4399"/></svg>',
}


async def test_a_record_loses_only_its_matches_however_it_is_sent(edge):
    agent, send = await edge(filtering("detectors: [us-ssn, email, phone]"))
    for media_type, marked in TEXTS.items():
        given, expected = re.sub("[⟦⟧]", "", marked), re.sub("⟦.*?⟧", GONE, marked)
        task_of(await send(text(given)))
        assert agent.parts == [text(expected)]
        for stated, charset in [(media_type, "utf-8"), (None, "utf-8"), (media_type, "utf-8-sig"), (None, "utf-16")]:
            task_of(await send(raw(given.encode(charset), stated)))
            assert content_of(agent.parts[0]).decode(charset) == expected, (stated, charset)
        task_of(await send(raw(zipped({"a": given}))))
        assert unzipped(content_of(agent.parts[0])) == {"a": expected.encode()}


async def test_a_file_is_still_valid_once_it_is_redacted(edge):
    agent, send = await edge(filtering())

    async def received(data):
        task_of(await send(raw(data)))
        return content_of(agent.parts[0])

    number = json.dumps({"ssn": int(BARE), "n": 7}).encode()
    assert json.loads(await received(number)) == {"ssn": GONE, "n": 7}
    assert json.loads(unzipped(await received(zipped({"a.json": number})))["a.json"]) == {"ssn": GONE, "n": 7}
    letter = mail("x" * 69 + f" {SSN}\n").as_bytes()
    assert SSN.encode() not in letter
    assert email.message_from_bytes(await received(letter), policy=email.policy.default).get_content().endswith("]\n")
    book = await received(saved(xlsx(["name", "ssn"], ["Ada", int(BARE)], ["Bo", BARE])))
    assert [*openpyxl.load_workbook(BytesIO(book)).active.values][1:] == [("Ada", GONE), ("Bo", GONE)]
    document = await received(saved(docx("No. ", SSN[:4], SSN[4:])))
    assert python_docx.Document(BytesIO(document)).paragraphs[0].text == f"No. {GONE}"
    assert GONE in "".join(etree.fromstring(unzipped(await received(saved(odt(SSN))))["content.xml"]).itertext())
    scan = await received(dicom(lambda each: setattr(each, "PatientID", SSN)))
    assert pydicom.dcmread(BytesIO(scan)).PatientID == GONE
    assert refusal(await send(raw(pdf(text=SSN))))[1] == "content.blocked"
    for clean in (pdf(), recording("asf", audio="libmp3lame")):
        assert await received(clean) == clean


async def test_a_motion_photo_passes_unchanged(edge):
    agent, send = await edge(filtering("detectors: [us-ssn, email]", ", allow-unread: pixels"))
    part = raw(encoded(photo(), "JPEG") + recording("mp4", video="libx264"), "image/jpeg")
    task_of(await send(part))
    assert agent.parts == [part]


async def test_a_document_with_a_logo_is_refused_with_both_ways_out(edge):
    _, send = await edge(filtering())
    document = docx("Dear Sir")
    document.add_picture(BytesIO(encoded(Image.new("RGB", (120, 40), "teal"))))
    response = await send(raw(saved(document)))
    assert refusal(response)[1] == "part.unreadable"
    assert "pip install '.[ocr]'" in response.text
    assert "add `allow-unread: pixels` to `modalities.all`" in response.text


async def test_a_value_in_a_file_has_the_stand_in_that_it_has_in_text_and_comes_back(edge):
    agent, send = await edge(filtering("detectors: [us-ssn], action: pseudonymise"))
    files = [
        zipped({"a.json": json.dumps({"ssn": SSN}), "b.json": f'{{"ssn": {BARE}}}'}),
        saved(docx(SSN[:4], SSN[4:])),
        saved(xlsx(["ssn"], [SSN], [int(BARE)])),
        mail(f"{SSN}\n").as_bytes(),
        dicom(lambda each: setattr(each, "PatientID", SSN)),
        saved(docx(f"Only the other files say what {BARE} is")),
    ]
    agent.answer = lambda sent: sent["parts"][:1]
    assert answer_of(await send(text(SSN), *map(raw, files))) == [text(SSN)]
    stand_in, (archive, document, book, letter, scan, known) = agent.parts[0]["text"], map(content_of, agent.parts[1:])
    assert STAND_IN.fullmatch(stand_in)
    first, bare = (json.loads(each)["ssn"] for each in unzipped(archive).values())
    assert first == stand_in and STAND_IN.fullmatch(bare)
    assert python_docx.Document(BytesIO(document)).paragraphs[0].text == stand_in
    assert [*openpyxl.load_workbook(BytesIO(book)).active.values][1:] == [(stand_in,), (bare,)]
    assert stand_in.encode() in letter
    assert bare in python_docx.Document(BytesIO(known)).paragraphs[0].text
    assert pydicom.dcmread(BytesIO(scan)).PatientID == stand_in
    assert refusal(await send(raw(pdf(text=SSN))))[1] == "content.blocked"


@pytest.mark.parametrize("only", ["category: claims", "from: role:billing"])
async def test_detects_reads_a_file_only_where_the_rest_of_its_match_holds(edge, only):
    secret = f"  secret: {{match: {{detects: us-ssn, {only}}}, readers: role:billing, allow-unread: damaged}}\n"
    agent, send = await edge("  all: {match: {media: '*/*'}}\n" + secret)
    task_of(await send(raw(locked_zip())))
    around = {"content_category": "claims"} if "category" in only else {"sender": "billing"}
    assert refusal(await send(raw(locked_zip()), **around))[1] == "part.unreadable"
    assert refusal(await send(raw(pdf(text=SSN)), **around))[1] == "reader.not-allowed"
    assert len(agent.calls) == 1


def tagged(container, codec, comment="", subtitle=None):
    with av.open(BytesIO(recording(container, audio=codec))) as source, av.open(out := BytesIO(), "w", container) as to:
        to.metadata["comment"] = comment
        sources = [
            source,
            *([av.open(BytesIO(f"1\n00:00:00,000 --> 00:00:00,100\n{subtitle}\n".encode()))] if subtitle else []),
        ]
        for each, stream in [(each, to.add_stream_from_template(each.streams[0])) for each in sources]:
            for packet in each.demux():
                if packet.size:
                    packet.stream = stream
                    to.mux(packet)
    return out.getvalue()


async def test_a_recordings_tags_and_subtitles_are_searched(edge, monkeypatch):
    agent, send = await edge(filtering())
    codecs = {"mp3": "libmp3lame", "mp4": "aac", "wav": "pcm_s16le", "ogg": "libopus", "asf": "libmp3lame"}
    for container, codec in codecs.items():
        task_of(await send(clean := raw(tagged(container, codec, "Ward round"))))
        assert agent.parts == [clean]
        assert refusal(await send(raw(tagged(container, codec, f"SSN {BARE}"))))[1] == "content.blocked"
    task_of(await send(raw(tagged("matroska", "libopus", subtitle="Good morning"))))
    subtitled = tagged("matroska", "libopus", subtitle=f"It is <b>{SSN[:4]}</b>{SSN[4:]}")
    motion = encoded(Image.new("RGB", (8, 8)), "JPEG") + tagged("mp4", "aac", SSN)
    for part in (
        raw(subtitled),
        raw(zipped({"a": subtitled})),
        text(base64.b64encode(subtitled).decode()),
        raw(motion),
    ):
        assert refusal(await send(part))[1] == "content.blocked"
    monkeypatch.setattr(reading, "installed", list)
    assert "pip install '.[documents]'" in (await send(clean)).text


async def test_the_probes_samples_are_sound_files(edge):
    agent, send = await edge(filtering())
    task_of(await send(*(parts := [raw(each.content, each.media_type) for each in FILES])))
    assert agent.parts == parts


def test_a_policy_that_only_strips_pictures_needs_the_sandbox(tmp_path, monkeypatch):
    (path := tmp_path / "policy.yaml").write_text(
        PRINCIPALS + "  all: {match: {media: image/*}, picture-metadata: strip}"
    )
    create_home(tmp_path / "home", path)
    monkeypatch.setattr(confinement, "missing", lambda: "there is no Landlock")
    with pytest.raises(InputError, match=r"picture-metadata.* needs a sandbox"):
        parsers.prepare(load_config(home=tmp_path / "home", name="agent"), load_policy(path))
