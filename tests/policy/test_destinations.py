import pytest

from partseal.policy.source import Problems
from tests.support.policies import policy_of

OFFICE = """
principals:
  office: {}
  hub: {role: hub, relays: true}
modalities: {text: {match: {media: text/*}}}
passes-on:
  office:
    tools:
      send_*: [to, cc?, options.bcc?]
      invite: guests.address?
      search: public
    destinations:
      "*@mercy.example": {org: mercy, clearance: low}
      intern@mercy.example: {}
      https://*.mercy.example, https://files.example/mercy/*: {org: mercy}
      "*://www.news.example": {}
      "#care-*, Ada Lovelace, 42": hub
"""
STAFF, PUBLIC = "*@mercy.example", "the public"
POLICY = policy_of(OFFICE)


def reached(arguments, tool="send_mail"):
    return [each.name for each in POLICY.destinations(POLICY.principal("office"), tool, arguments)]


@pytest.mark.parametrize(
    ("to", "names"),
    [
        ("Ada@Mercy.Example", [STAFF]),
        (' Dr. Adá <ada@mercy.example>, "Byron, Bob" <bob@mercy.example>; eve@mercy.example,', [STAFF]),
        ('"ada@mercy.example" <ada@mercy.example>', [STAFF]),
        ("Ada <ada@mercy.example>, bob@evil.test", [STAFF, PUBLIC]),
        (["ada@mercy.example", "intern@mercy.example"], [STAFF, "intern@mercy.example"]),
        ("intern+x@mercy.example", [STAFF, "intern@mercy.example"]),
        ("HTTPS://wiki.mercy.example:443/a/b?c=1,2#d", ["https://*.mercy.example"]),
        ("https://files.example/mercy/a.txt", ["https://files.example/mercy/*"]),
        (["www.news.example/today", "http://www.news.example"], ["*://www.news.example"]),
        (["#Care-team", "ada lovelace", 42], ["#care-*", "Ada Lovelace", "42"]),
    ],
)
def test_destinations_are_read_as_people_write_them(to, names):
    assert reached({"to": to}) == names


@pytest.mark.parametrize(
    "to",
    [
        *("x@mercy.example.evil.test", "x@evilmercy.example", "x@merсy.example", "x@mercy.example@evil.test"),
        *("ada@mercy.example <x@evil.test>", '"a, x@evil.test, b" <ada@mercy.example>', "*@mercy.example"),
        *("ada@mercy.example (x@evil.test)", "x%evil.test@mercy.example", '"x@evil.test"@mercy.example'),
        *("ada@mercy.example\nBcc: evil", "ada@mercy.example .evil.test", "root, ada@mercy.example", "<@", "a@["),
        *("=?utf-8?q?x=40evil.test=2C?= <ada@mercy.example>", "evil.test/x@mercy.example", "evil.test#@mercy.example"),
        *(
            "https://wiki.mercy.example@evil.test",
            "https://evil.test\\.mercy.example",
            "https://evil.test#.mercy.example",
        ),
        *("https://wiki.mercy.example.evil.test", "https://evil.test/wiki.mercy.example", "http://wiki.mercy.example"),
        *(
            "https://wiki.mercy.example:8443",
            "https://wiki.mercy.example/a,https://evil.test",
            "ftp://www.news.example",
        ),
        *("https://files.example/mercy/../evil", "https://files.example/mercy/%2E%2E/evil", "https://files.example/"),
        *("#care-team, #random", "#care-x/y", "Ada Lovelace2", "", " ", None, [], True, {"a": "ada@mercy.example"}),
        [["ada@mercy.example"]],
    ],
)
def test_a_look_alike_or_unreadable_destination_is_the_public(to):
    assert reached({"to": to}) == [PUBLIC]


def test_arguments_may_be_nested_optional_or_in_another_case():
    ada = {"to": "ada@mercy.example"}
    assert reached({**ada, "cc": [], "options": {"bcc": None}}) == [STAFF]
    for more in ({"cc": "x@y"}, {"TO": "x@y"}, {"options": {"Bcc": ["x@y"]}}, {"options": '{"bcc": "x@y"}'}):
        assert {*reached(ada | more)} == {STAFF, PUBLIC}
    assert {*reached({"cc": "ada@mercy.example"})} == {STAFF, PUBLIC}
    assert PUBLIC in reached({"to": ["ada@mercy.example"] * 300})
    assert reached({"guests": [{"address": "ada@mercy.example"}, {"address": "x@y"}]}, "invite") == [STAFF, PUBLIC]
    assert reached({}, "invite") == []
    assert reached("not an object", "invite") == reached({"public": "ada@mercy.example"}, "Search") == [PUBLIC]


def test_a_destination_has_the_attributes_of_its_pattern():
    office = POLICY.principal("office")
    staff, room, public = POLICY.destinations(office, "send_x", {"to": ["a@mercy.example", "42", "nobody"]})
    assert staff.attributes == {"org:mercy", "clearance:public", "clearance:low"}
    assert room.attributes == {"id:hub", "role:hub", "clearance:public"}
    assert public.known and not public.attributes
    assert (
        POLICY.destinations(office, "read_mail", {})
        is POLICY.destinations(POLICY.principal("hub"), "send_x", {})
        is None
    )


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"*@mercy.example"', '"*@*mercy.example"', "look-alikes"),
        ('"*@mercy.example"', '"@mercy.example"', r'did you mean "\*@mercy.example"'),
        ("intern@mercy.example", '"*@Mercy.example"', "listed twice"),
        ('42": hub', '42": hob', "not under principals"),
        ("  office:\n    tools", "  ofice:\n    tools", 'did you mean "office"'),
        ("clearance: low", "clearence: low", 'did you mean "clearance"'),
        ("guests.address?", '"guests[].address"', "lists need no brackets"),
    ],
)
def test_a_slip_is_named(old, new, cause):
    with pytest.raises(Problems, match=cause):
        policy_of(OFFICE.replace(old, new))


@pytest.mark.parametrize(
    ("said", "complaint"),
    [("{search: txet}", 'no declaration "txet"'), ("{share: text}", "list it under tools too")],
)
def test_discloses_names_a_listed_tool_and_a_declaration(said, complaint):
    with pytest.raises(Problems, match=complaint):
        policy_of(f"{OFFICE}    discloses: {said}\n")
