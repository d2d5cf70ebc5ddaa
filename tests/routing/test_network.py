import json
import re
from pathlib import Path

import pytest

from partseal.model.errors import InputError
from partseal.policy.language import parse_policy
from partseal.routing.network import GUARANTEES, Link, load_network
from tests.support.networks import POLICY


def read(path):
    return load_network(path, parse_policy(json.dumps(POLICY).encode(), "policy.json", None))


@pytest.fixture
def load(tmp_path):
    def run(text, encoding="utf-8"):
        (tmp_path / "net.yaml").write_bytes(text.encode(encoding))
        return read(tmp_path / "net.yaml")

    return run


def test_the_frozen_sample_still_reads():
    network = read(Path(__file__).parents[1] / "samples" / "v1" / "network.yaml")
    assert network.links == (
        Link(("a", "core"), 5),
        Link(("a", "edge"), 0.5, ("partseal", "queue"), GUARANTEES - {"no-store"}, 1 << 20),
        Link(("edge", "b"), 1, ("radio",), frozenset({"intact"})),
    )
    assert network.accepts == {"b": ("text/*", "image/png")}
    assert network.capabilities["b"].maxima("image/png") == {"size": 2_000_000, "width": 800, "height": 600}
    assert network.capabilities["scribe"].maxima("audio/wav") == {"seconds": 60}


def test_a_file_as_people_type_it_reads_like_a_clean_one(load):
    clean = load("links:\n- {between: [a, b], cost: 2}\naccepts: {b: [image/jpeg]}\n")
    typed = load('Links:\r\n- Between: [A, " b"]\r\n  Cost: "2"\r\nAccepts: {B: "Image/JPG; q=1"}\r\n', "utf-16")
    assert (typed.links, typed.accepts) == (clean.links, clean.accepts)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("links:\n- {between: [a, cor]}", '2:17: "cor" is not a principal of the policy\n  did you mean "core"?'),
        ("links:\n- {between: [a, A]}", "2:4: a link is between two different principals"),
        ("links:\n- {between: [a, b, core]}", "2:4: a link is between two different principals"),
        ("links:\n- {between: [a, b], cost: -1}", "links[0].cost"),
        ("links:\n- {between: [a, b], cost: .nan}", "links[0].cost"),
        ("links:\n- {between: [a, b], cost: true}", "links[0].cost: expected a number"),
        ("links:\n- {between: [a, b], cost: '1,5'}", "links[0].cost: expected a number"),
        ("links:\n- {between: [a, b], cots: 1}", 'did you mean "cost"?'),
        ("links:\n- {between: [a, b], protocol: mqtt}", 'nothing says what "mqtt" guarantees'),
        ("links:\n- {between: [a, b], guarantees: [encripted]}", 'did you mean "encrypted"?'),
        ("links: []\naccepts: {b: text}", '"text" is not a media type'),
        ("links: []\naccepts: {b: text/*, B: audio/*}", "stands twice"),
        ("links: []\naccepts: {c: text/*}", '"c" is not a principal'),
        ("links: []\nlimits: {b: {max-width: 0}}", "max-width"),
        ("version: 2\nlinks: []", "version"),
        ("", 'missing key "links"'),
    ],
)
def test_a_bad_file_names_the_place_and_the_cause(load, text, complaint):
    with pytest.raises(InputError, match=re.escape(complaint)) as raised:
        load(text)
    assert re.search(r"net\.yaml:\d+:\d+: ", str(raised.value))
