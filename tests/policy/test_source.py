import codecs
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from partseal.model.errors import InputError
from partseal.policy.document import MAX_BYTES
from partseal.policy.source import Source, read_yaml


class Item(BaseModel, extra="forbid"):
    level: Literal["low", "high"] = "low"
    names: list[str] = []
    on: bool = False
    max_count: int = Field(0, alias="max-count")


class Items(BaseModel, extra="forbid"):
    items: dict[str, Item]


CLEAN = "items:\n  é: {level: high, names: [医], on: true, max-count: 3}\n"


def read(content):
    return Source(content if isinstance(content, bytes) else content.encode(), "f").validate(Items)


def error_of(content):
    with pytest.raises(InputError) as raised:
        read(content)
    return str(raised.value)


@pytest.mark.parametrize(
    "typed",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        *(CLEAN.encode(encoding) for encoding in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        f"---\n{CLEAN}...\n---\n",
        "Items:\n  é: {LEVEL: High, names: 医, on: Yes, max_count: '3'}",
        "items:\n  é: {<<: {level: high, on: no, max-count: 3}, names: [医], on: yes}",
        '{\n\t"items":{"\\u00e9":{"level":"high","names":["\\u533b"],"on":true,"max-count":3}}}',
    ],
)
def test_a_file_as_people_type_it_reads_like_the_clean_one(typed):
    assert read(typed) == read(CLEAN)


def test_text_keeps_its_spelling():
    found = read('items: {no: {names: [no, 010, 1.10, TRUE, 0x1f, 2026-01-02, "\\ud83d\\ude00"]}}')
    assert found.items["no"].names == ["no", "010", "1.10", "TRUE", "0x1f", "2026-01-02", "😀"]


def test_an_anchor_can_be_used_again_and_overridden():
    found = read("items:\n  a: &a {level: high, on: yes}\n  b: *a\n  c: {<<: *a, on: no}").items
    assert [(each.level, each.on) for each in found.values()] == [("high", True), ("high", True), ("high", False)]


def test_every_problem_is_reported_at_once_with_its_place_and_a_spelling():
    assert error_of("items:\n  a:\n    levl: low\n    level: hgh\n    on: maybe\n    on: no\n    ON: no").split(
        "\n"
    ) == [
        'f:3:5: unknown key "levl" in items.a',
        '  did you mean "level"?',
        'f:4:12: items.a.level: "hgh" is not one of low, high',
        '  did you mean "high"?',
        "f:5:9: items.a.on: expected true or false",
        'f:6:5: duplicate key "on" (first on line 5)',
        'f:7:5: duplicate key "ON"',
    ]


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(20))


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", 'f:1:1: missing key "items"'),
        (b"- a", "f:1:1: expected keys and values"),
        (b"items:\n  caf\xe9: {}", "f:2:6: this is not UTF-8"),
        ("items:\n\ta: {}", "f:2:1: YAML does not allow a tab"),
        ("items:\n\u00a0\u00a0a: {}", "f:2:1: this line is indented with U+00A0"),
        ("items: {a: {names: [“x”]}}", "f:1:21: YAML does not read curly quotes"),
        ("a:\u00a01\nitems: {}", "f:1:3: U+00A0 (no-break space) follows this key"),
        ("```yaml\nitems: {}\n```", "f:1:1: this is a Markdown code block"),
        ("items: */*", "put a value that starts with * in quotes"),
        ("items: !!python/object:os.system x", "f:1:8: YAML tags are not supported"),
        ("items: {}\n---\nitems: {}", "f:3:1: a second document"),
        ("items: {a: \x07}", "f:1:12: a control character"),
        ('items: "\\ud800"', "half of a surrogate pair"),
        ('items: "\\UFFFFFFFF"', "a bad escape"),
        ("items: {[a]: 1}", "a key must be plain text"),
        ("items: {<<: 1}", "<< takes a mapping"),
        ("items: &a {b: *a}", 'no anchor "a" ends before here'),
        ('items: {"\\e[2J": {"\\e[2J": 1}}', 'unknown key "\\x1b[2J" in items.\\x1b[2J'),
        pytest.param("[" * 10_000, "nest at most 32 deep", id="deep"),
        pytest.param(LAUGHS, "over 200,000 values", id="aliases"),
        pytest.param(f"a: &a {'x' * 64_000}\nb: [{'*a, ' * 300}]", "over 200,000 values", id="long aliases"),
        pytest.param(b" " * (MAX_BYTES + 1), "over the limit of 1 MiB", id="large"),
    ],
)
def test_bad_input_is_refused_with_its_place_and_cause(content, said):
    assert said in error_of(content)


def test_a_place_is_the_key_or_its_nearest_parent(tmp_path):
    (path := tmp_path / "f.yaml").write_text("a:\n  - b: 1\n")
    source = read_yaml(path)
    assert (source.data, source.place("a", 0, "b"), source.place("a", 9)) == (
        {"a": [{"b": 1}]},
        f"{path}:2:5",
        f"{path}:1:1",
    )


def test_a_duplicate_key_or_a_missing_file_stops_the_read(tmp_path):
    (path := tmp_path / "f.yaml").write_text("a: 1\na: 2")
    for wanted, said in ((path, "2:1: duplicate key"), (tmp_path / "none", "No such file"), (tmp_path, "directory")):
        with pytest.raises(InputError, match=said):
            read_yaml(wanted)
