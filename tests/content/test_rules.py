import base64
import hashlib
import json
import random
import subprocess
import sys
import uuid
from pathlib import Path
from urllib.parse import quote

import pydicom.data
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from partseal.content import budget
from partseal.content.matching import Matcher, Screen, search
from partseal.content.rules import DETECTORS, ContentRules, FilterRule, Scope, check_pattern
from partseal.model.errors import Denied, InputError, Malformed, TooLarge
from partseal.model.formula import parse
from partseal.model.label import Facts, Label
from partseal.model.part import Part
from tests.support.media import encoded, photo

SSN = "123-45-6789"
WORDS = ("project nightingale", "机密", "Straße", "école", "ασθενής", "секрет", "비밀", "financial", "c++")
RULES = ContentRules(
    {"text": FilterRule(WORDS, (), DETECTORS, "redact"), "strict": FilterRule(("embargo",), (), (), "block")},
    ["credit-card"],
    ["financial", "role:financial"],
    scopes={"text": Scope(["text/*"])},
    detecting=[Scope(["text/*"], ["damaged"])],
)
SCAN = (Path(pydicom.data.__file__).parent / "test_files" / "CT_small.dcm").read_bytes()
PNG = encoded(photo().resize((40, 40)))
R = "[REDACTED]"


def b64(data):
    return base64.b64encode(data if isinstance(data, bytes) else data.encode()).decode()


def filtered(part, rules=RULES):
    return rules.filter(part, ("text",)).part


def redacted(text, rules=RULES):
    return filtered(Part("text", text), rules).content


@pytest.mark.parametrize(
    "secret",
    [
        *(SSN, "123 45 6789", "123.45.6789", "１２３－４５－６７８９", "١٢٣-٤٥-٦٧٨٩", "123\u201345\u20116789"),
        *("12\u200b3-45-67\u00ad89", "1\x0123-45-6789", "1\u03362\u03363-45-6789", "123%2D45%252D6789"),
        *("123&#45;45&ndash;6789", r"\u003123-45-6789"),
        *("4111111111111111", "4111 1111 1111 1111", "3782-822463-10005", "5555\u00a05555\u00a05555\u00a04444"),
        *("DE89370400440532013000", "GB82 WEST 1234 5698 7654 32", "no9386011117947"),
        *("a.b+c@example.co.uk", "jo＠exämple.org", "+44 20 7946 0958", "(415) 555-2671", "1-415-555-2671"),
        *("AKIA" + "IOSFODNN7EXAMPLE", "ghp_" + "a1" * 18, "sk-proj-" + "Ab3" * 14, "xoxb-" + "12-" * 8 + "ab"),
        *("PROJECT Nightingale", "project\n  nightingale", "Project_Nightingale", "project\u200bnightingale"),
        *(
            "ｐｒｏｊｅｃｔ\u3000𝐧ightingale",
            "STRASSE",
            "e\u0301cole",
            "ΑΣΘΕΝΉΣ",
            "СЕКРЕТ",
            "机\u200d密",
            "机\n密",
            "C++",
        ),
        "\u1107\u1175\u1106\u1175\u11af",
    ],
)
@pytest.mark.parametrize(("before", "after"), [("", ""), ("See: ", ", OK."), ("Ｗeiß\u200b ﬁne e\u0301 İ (", ") ½ 😀")])
def test_a_match_is_redacted_however_it_is_spelt_and_the_rest_is_left_as_it_was(secret, before, after):
    assert redacted(before + secret + after) == before + R + after


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("这是机密文件", f"这是{R}文件"),
        ("\x1b[31mProject\x1b[1m Nightingale\x1b[0m", f"\x1b[31m{R}\x1b[0m"),
        ("비밀을", f"{R}을"),
        (f"{SSN}² and Project Nightingale™", f"{R}² and {R}™"),
        ("SSN: 123456789, order 987654321", f"SSN: {R}, order 987654321"),
        ("1234 4111 1111 1111 1111 123", f"1234 {R} 123"),
        ("DE89 3704 0044 0532 0130 00 is mine", f"{R} is mine"),
        ("phone 4155552671", f"phone {R}"),
        ("-----BEGIN " + "PRIVATE KEY-----\nMC4CAQAw\n-----END", f"{R}-----END"),
    ],
)
def test_a_match_has_the_right_edges(text, expected):
    assert redacted(text) == expected


def ordinary_texts():
    dice = random.Random(4)
    claims = b64('{"sub":"1234567890","iat":1516239022}').rstrip("=")
    yield from (
        "BMI is 31, 100% of R&D; see data: 1, 2. Internationalization of the projection, financially.",
        "On 2026-12-25T08:58:18.123456Z, 1766653098123 ms, from 192.168.100.200, v1.2.840.10.1234.5",
        "pi is 3.141592653589793 and x is 0.4111111111111111; 4111 1111 1111 1112; DE89370400440532013001",
        "task-management-framework-for-everyone-2026 sk-learn-is-a-library-for-machine-learning @here",
        "41111111-1111-1111-4111-111111111111 ab4111111111111111cd00112233445566778899",
        f"eyJhbGciOiJIUzI1NiJ9.{claims}.SflKxwRJSMeKKF2QT4fwpMeJf36POk6yJV_adQssw5c",
    )
    for _ in range(500):
        digest = hashlib.sha256(dice.randbytes(8))
        yield f"{uuid.UUID(bytes=dice.randbytes(16))} {digest.hexdigest()} {b64(digest.digest())}"


def test_ordinary_text_is_untouched_and_has_no_other_type():
    for text in ordinary_texts():
        for part in (Part("text", text), Part("data", {"a": [text]}), Part("raw", text.encode(), "application/json")):
            assert RULES.facts(part)[1:] == ((),) * 6, text
            assert filtered(part) is part, text


def test_block_is_told_apart_from_redact_and_only_named_filters_apply():
    part = Part("text", f"Embargo {SSN}")
    assert RULES.filter(part, ("text", "unknown"))[1:] == (False, 1)
    assert RULES.filter(part, ("text", "strict"))[1:] == (True, 2)
    assert RULES.filter(part, ()).part is part


def test_a_second_node_finds_nothing_in_the_first_ones_marks():
    rules = ContentRules({"text": FilterRule(("redacted", "x"))})
    assert redacted(redacted("x, redacted", rules), rules) == f"{R}, {R}"


def test_keys_values_and_numbers_of_a_data_part_are_filtered():
    data = {
        SSN: 1,
        "987-65-4321": 2,
        "cards": [4111111111111111, 4111111111111111.0],
        "ssn": 123456789.0,
        "n": 123456789,
    }
    kept = {"rest": [None, True, 1.5, 10**30]}
    assert (
        filtered(Part("data", data | kept)).content
        == {R: 1, f"{R} 2": 2, "cards": [R, R], "ssn": R, "n": 123456789} | kept
    )
    assert RULES.scrub({"a": [f"x {SSN}"]}, ("text",)) == ({"a": [f"x {R}"]}, False, ())


@pytest.mark.parametrize("stated", [None, "text/plain", "image/png", "image/svg+xml"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("times", [1, 301])
def test_text_sent_as_bytes_is_text_and_keeps_its_encoding(stated, encoding, times):
    part = Part("raw", (f"\ufeffZoë of the École has {SSN}.\n" * times).encode(encoding), stated)
    facts = RULES.facts(part)
    assert "text/plain" in (facts.stated, *facts.sniffed)
    assert filtered(part).content == (f"\ufeffZoë of the {R} has {R}.\n" * times).encode(encoding)


UNNAMED = [
    *(
        ("Zoë of the École is here.\n", each)
        for each in ("latin-1", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
    ),
    *(("это не секрет и не тайна ", each) for each in ("utf-16-le", "utf-16-be")),
]


@pytest.mark.parametrize("stated", [None, "text/plain", "application/json; charset=utf-8", "text/csv; charset=x"])
@pytest.mark.parametrize(("text", "encoding"), UNNAMED)
@pytest.mark.parametrize("times", [1, 301])
def test_text_in_a_charset_that_nobody_named_is_refused_where_it_must_be_searched(stated, text, encoding, times):
    part, only_filters = Part("raw", (text * times).encode(encoding), stated), ContentRules({"text": FilterRule(WORDS)})
    with pytest.raises(Denied, match="state the charset"):
        RULES.facts(part)
    assert only_filters.facts(part).types[0].startswith(("text/", "application/json"))
    assert only_filters.filter(part, ()).part is part
    with pytest.raises(Denied, match="state the charset"):
        filtered(part, only_filters)


@pytest.mark.parametrize(("text", "encoding"), UNNAMED)
@pytest.mark.parametrize("times", [1, 301])
def test_such_text_does_not_get_past_a_filter_as_a_picture(text, encoding, times):
    part = Part("raw", (text * times).encode(encoding), "image/png")
    assert RULES.facts(part).sniffed == ("text/plain",)
    assert RULES.filter(part, ("text",))[:2] == (part, True)


@pytest.mark.parametrize(
    ("data", "charset"),
    [
        (f"no {SSN}".encode(), "cp037"),
        (f"no {SSN}".encode(), "utf-16"),
        (f"no {SSN}".encode("utf-16-be"), "utf-16"),
        ("это секрет".encode(), "latin-1"),
        ("the café".encode("latin-1"), "utf-8"),
    ],
)
def test_a_wrong_charset_hides_nothing(data, charset):
    rules = ContentRules({"text": FilterRule((*WORDS, "café"), (), ("us-ssn",))})
    try:
        assert rules.filter(Part("raw", data, f"text/plain; charset={charset}"), ("text",)).blocked
    except Denied as refusal:
        assert refusal.rule == "part.unreadable"


def test_a_chunk_may_be_cut_inside_a_character():
    cut = f"医 {SSN} 生".encode()[1:-1]
    assert RULES.filter(Part("raw", cut, "text/plain"), ("text",))[:2] == (
        Part("raw", cut.replace(SSN.encode(), R.encode()), "text/plain"),
        False,
    )


@pytest.mark.parametrize(
    ("charset", "text"), [("GBK", "这是机密"), ("windows-1251", "это секрет"), ("cp037", f"no {SSN}")]
)
def test_a_stated_charset_is_read(charset, text):
    part = Part("raw", text.encode(charset), f"text/plain; charset={charset}")
    assert filtered(part).content.decode(charset) == redacted(text) != text


@pytest.mark.parametrize(
    "disguise",
    [
        PNG[:8],
        PNG[:33],
        PNG,
        b"\xff\xd8\xff",
        b"%PDF-1.4\n",
        bytes(128) + b"DICM",
        b"RIFF\0\0\0\0WAVE",
        b"\xff\xfe",
        bytes(9999),
    ],
    ids=lambda disguise: disguise[:4].hex(),
)
@pytest.mark.parametrize("text", [SSN, "Some more words. " * 300 + f"{SSN} end"], ids=["short", "long"])
def test_text_behind_a_forged_signature_blocks_the_part_and_is_not_edited(disguise, text):
    part = Part("raw", disguise + text.encode(), "image/png")
    assert "text/plain" in RULES.facts(part).sniffed
    assert RULES.filter(part, ("text",))[:2] == (part, True)


@pytest.mark.parametrize(("start", "end"), [(PNG[:33], PNG[-12:]), (b"\xff\xd8\xff", b"\xff\xd9")], ids=["png", "jpeg"])
def test_a_forged_ending_does_not_make_text_a_picture(start, end):
    assert RULES.filter(Part("raw", start + f" {SSN} ".encode() + end), ("text",)).blocked


def test_a_real_file_is_not_typed_as_text():
    scan = SCAN.replace(b"CompressedSamples", SSN.encode().ljust(17))
    picture = encoded(photo().resize((16, 16)), "JPEG", comment=b"by a@example.org " * 99)
    for data, stated in ((scan, "application/dicom"), (picture, "image/jpeg")):
        assert RULES.facts(Part("raw", data, stated)) == Facts(stated, (stated,))


def test_a_part_of_text_cannot_state_its_way_out():
    assert RULES.facts(Part("text", "hello", "image/png")).sniffed == ("text/plain",)
    assert RULES.facts(Part("data", {}, "image/png")).sniffed == ("application/json",)
    assert RULES.facts(Part("text", "%PDF-1.7\n")).sniffed == ("application/pdf",)
    assert RULES.facts(Part("text", SCAN.decode("latin-1"))).sniffed == ("application/dicom",)
    assert [RULES.facts(Part(kind, "x")).stated for kind in ("text", "data", "url")] == [
        "text/plain",
        "application/json",
        "text/uri-list",
    ]


@pytest.mark.parametrize(
    ("part", "expected"),
    [
        (Part("raw", PNG, "image/png", f"{SSN}.png"), {"filename": f"{R}.png"}),
        (Part("raw", PNG, "image/png", metadata={"who": SSN}), {"metadata": {"who": R}}),
        (Part("raw", PNG, f"image/png; who={SSN}"), {"media_type": "image/png"}),
        (
            Part("url", "https://a.example/?q=project%20%4eightingale", "image/png"),
            {"content": "https://a.example/?q=%5BREDACTED%5D"},
        ),
    ],
)
def test_a_match_beside_a_picture_brings_the_filters_for_text(part, expected):
    assert "text/plain" in RULES.facts(part).sniffed
    assert filtered(part) == part._replace(**expected)
    assert "text/plain" not in RULES.facts(filtered(part)).sniffed


@pytest.mark.parametrize(
    "text",
    [
        b64(SCAN),
        f"Here it is: {b64(SCAN)}, thanks",
        base64.urlsafe_b64encode(SCAN).decode().rstrip("="),
        base64.encodebytes(SCAN).decode(),
        json.dumps({"scan": base64.encodebytes(SCAN).decode()}).replace("/", "\\/"),
        b64(b64(SCAN)),
        f"https://a.example/files/scan_{b64(SCAN)}",
        f"https://a.example/?scan={quote(b64(SCAN), safe='')}",
        f"data:application/octet-stream;base64,{b64(SCAN)}",
        f"DATA:,{quote(SCAN)}",
    ],
    ids=range(10),
)
def test_a_file_inside_a_text_is_sniffed_wherever_the_text_is(text):
    parts = [Part("text", text), Part("url", text), Part("data", [{text: 1}]), Part("raw", text.encode(), "text/csv")]
    for part in (*parts, Part("text", "", filename=text), Part("text", "", metadata={"a": {"b": text}})):
        assert RULES.facts(part).sniffed == ("application/dicom",)
    assert RULES.scrub([text], ()).embedded == ("application/dicom",)


def test_a_data_url_also_has_the_type_that_it_states():
    assert RULES.facts(Part("text", f"![](data:image/jpg;base64,{b64(PNG)})")).sniffed == ("image/jpeg", "image/png")
    with pytest.raises(TooLarge):
        RULES.facts(Part("text", " ".join(f"data:image/x{number},abcd" for number in range(33))))


def test_base64_text_is_redacted_and_stays_base64():
    assert redacted(f"a {b64(f'SSN {SSN} ok')} b") == f"a {b64(f'SSN {R} ok')} b"
    assert redacted(b64(b64(SSN))) == b64(b64(R))
    assert redacted(b64(f"no {SSN}".encode("utf-16"))) == b64(f"no {R}".encode("utf-16"))
    assert redacted(b64(f"no {SSN}".encode("utf-16-le"))) == redacted(b64(f"{SSN} is Zoë's".encode("latin-1"))) == R
    assert RULES.filter(Part("url", f"data:text/plain;base64,{b64('the embargo')}"), ("strict",)).blocked


def test_only_the_detectors_that_a_match_uses_are_facts():
    for part in (Part("text", b64(f"{SSN} 4111111111111111")), Part("data", 4111111111111111)):
        assert RULES.facts(part).detected == ("credit-card",)


def test_a_filter_leaves_alone_what_steers_the_policy():
    region = {"kind": "face", "x": 123.0, "y": 45, "w": 678, "h": 9}
    steering = {"content_category": "Financial", "urgency": "high", "regions": [region]}
    steering["security"] = {"confidentiality": "high", "readers": "role:financial"}
    rule = FilterRule(("financial", "face", "high", "security", "urgency"), (r"\d+",))
    rules = ContentRules({"text": rule}, [], ["financial", "face", "role:financial"])
    result = rules.filter(Part("text", "", metadata=steering | {"note": "financial"}), ("text",))
    assert (result.part.metadata, result.blocked) == (steering | {"note": R}, False)


def test_nothing_hides_in_what_steers_the_policy():
    metadata = {
        "content_category": ["financial", SSN],
        "urgency": SSN,
        "regions": [{"kind": SSN, "x": 4111111111111111}],
    }
    expected = {"content_category": ["financial", R], "urgency": R, "regions": [{"kind": R, "x": R}]}
    assert filtered(Part("text", "", metadata=metadata)).metadata == expected
    assert RULES.filter(Part("text", "", metadata={"security": {"readers": f"a:b OR c:{SSN}"}}), ("text",)).blocked


def test_a_senders_own_security_is_one_more_claim():
    security = {"Confidentiality": "Medium", "compliance": "HIPAA", "cache": "no-store", "nodes": ["b:2", "a:1"]}
    metadata = {"security": security | {"readers": ["Recipient", "Role:X"]}, "content_category": ["B", " a"]}
    facts = RULES.facts(Part("text", "", metadata=metadata), (Label(signed=True),))
    own = Label(confidentiality="moderate", compliance=("hipaa",), no_cache=True, nodes=(parse("a:1"), parse("b:2")))
    assert facts.claims == (
        Label(signed=True),
        own._replace(readers=(parse("role:x"),), end_to_end=True, own_readers=True),
    )
    assert facts.categories == ("a", "b")


@pytest.mark.parametrize(
    "fields",
    [
        *({"metadata": {"security": value}} for value in ("hush", {"hush": "high"}, {"cache": "hush"}, {"nodes": 1})),
        {"metadata": {"security": {"readers": "hush AND"}}},
        {"metadata": {"security": {"cache": "no-cache", "CACHE": None}}},
        {"metadata": {"content_category": {"hush": 1}}},
        {"media_type": "hush"},
        {"media_type": "*/*"},
    ],
)
def test_a_claim_that_cannot_be_read_refuses_the_part_without_quoting_it(fields):
    with pytest.raises(Malformed) as refused:
        RULES.facts(Part("text", "", **fields))
    assert "hush" not in str(refused.value)


def test_patterns_see_folded_text_and_each_string_on_its_own():
    rules = ContentRules({"text": FilterRule(patterns=(r"MRN-\d{6}", r"^x\d$", "größe [0-9]", "(a+)+b"))})
    assert redacted("ｍｒｎ-１２３４５６, Größe 4", rules) == f"{R}, {R}"
    assert filtered(Part("data", ["x1", "x12"]), rules).content == [R, "x12"]
    assert redacted("a" * 100_000, rules) == "a" * 100_000


@pytest.mark.parametrize("unit", ["a", "4111 ", "%42", b64("hello, world") + " ", "data:,bbbb "])
def test_a_text_that_takes_too_long_to_search_is_refused(monkeypatch, unit):
    monkeypatch.setattr(budget, "MAX_SECONDS", 0.01)
    rules = ContentRules({"text": FilterRule(patterns=("^x|aa.*z|aa",), detectors=("credit-card",))})
    with pytest.raises(TooLarge, match="seconds"):
        rules.scrub(unit * 200_000, ("text",))


@pytest.mark.parametrize("unit", ["机密", SSN])
def test_a_text_of_too_many_matches_is_refused_and_not_redacted_in_part(monkeypatch, unit):
    monkeypatch.setattr(budget, "MAX_MATCHES", 9)
    with pytest.raises(TooLarge, match="matches"):
        redacted(f"{unit}, " * 11)


@pytest.mark.parametrize(
    ("pattern", "cause"), [("(", "missing \\)"), ("(?=a)b", "look-around"), ("a*", "empty"), ("a" * 2000, "1024")]
)
def test_a_bad_pattern_is_refused_with_its_cause(pattern, cause):
    with pytest.raises(InputError, match=cause):
        check_pattern(pattern)


def test_a_long_word_list_finds_each_word():
    rules = ContentRules({"text": FilterRule(tuple(f"agent {number}x" for number in range(5000)))})
    assert redacted("Agent 4999x, agent 5000x", rules) == f"{R}, agent 5000x"


def test_deep_nesting_is_refused():
    value = SSN
    for _ in range(999):
        value = [value]
    with pytest.raises(TooLarge):
        RULES.scrub(value, ("text",))


PIECES = [
    *"-_ .+@%&\\\n\0aZ1",
    "123",
    "45",
    "6789",
    "4111",
    "project",
    "Nightingale",
    "ssn",
    "a.org",
    "2D",
    b64(SSN),
    "c++",
]


@settings(max_examples=400)
@given(st.lists(st.sampled_from([*PIECES, SSN, "AKIA" + "A" * 16, "+41555526"]), max_size=9).map("".join))
def test_the_quick_screen_never_passes_what_a_search_would_find(text):
    for rule in (FilterRule(WORDS), *(FilterRule(detectors=(name,)) for name in DETECTORS)):
        matchers = [Matcher(rule)]
        assert not (Screen(matchers).passes(text.encode()) and search(text, matchers))


@given(st.lists(st.sampled_from([*PIECES, SSN]), max_size=5).map("".join), st.sampled_from(["content", "name", "data"]))
def test_a_filter_finds_in_any_place_of_a_part_what_a_search_finds(text, place):
    part = {"content": Part("text", text), "name": Part("text", "", filename=text), "data": Part("data", {"a": text})}
    filtered = RULES.filter(part[place], tuple(RULES._filters))
    assert filtered.redactions or not search(text, [*RULES._filters.values()])


def test_capitals_outside_a_long_run_do_not_send_a_text_to_the_search():
    screen = Screen([Matcher(FilterRule(detectors=("us-ssn",)))])
    assert screen.passes(b'{"purpose_of_use":"treatment","patient_id":"MRN-1234567"}')
    assert not screen.passes(f"MRN {b64(SSN)}".encode())
    assert not screen.passes(b"a" * 40 + b"A\nB")


@given(st.text(), st.text())
def test_any_text_around_a_match_stays(before, after):
    rules = ContentRules({"text": FilterRule(detectors=("us-ssn",))})
    assert redacted(f"{before}: {SSN}; {after}", rules) == f"{before}: {R}; {after}"


def test_patterns_work_beside_the_embedded_engine(shared):
    code = f"""
import asyncio, pathlib
from partseal.model.label import Facts
from partseal.policy.engine import start_engine
from partseal.policy.language import load_policy
from partseal.content.rules import ContentRules, FilterRule
async def decide():
    engine = await start_engine(load_policy(pathlib.Path({str(shared / "examples" / "hospital.yaml")!r})))
    await engine.label(Facts("text/plain"))
asyncio.run(decide())
print({{ContentRules({{"a": FilterRule(patterns=(f"x{{n}}+",))}}).scrub(f"x{{n}}", ("a",)).value for n in range(200)}})
"""
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert ran.stdout == "{'[REDACTED]'}\n"
