import re

import pytest

from partseal.model.errors import InputError
from partseal.settings.config import Service, load_config
from tests.support.programs import ROOT

GPT = "url: 'https://a.example/v1', dialect: openai"


@pytest.fixture
def load(tmp_path):
    def from_text(text):
        (tmp_path / "node.yaml").write_text(f"home: home\nas: node\n{text}\n")
        return load_config(tmp_path / "node.yaml")

    return from_text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("services: {a: {dialect: mcp}}", 'node.yaml:3:.*either "url" or "command"'),
        ("services: {a: {dialect: mcp, url: 'https://a', command: [x]}}", 'either "url" or "command"'),
        ("services: {a: {dialect: openai, command: [x]}}", 'needs "dialect: mcp"'),
        ("services: {a: {dialect: mcp, command: python server.py}}", "as a list"),
        ("services: {a: {dialect: mcp, command: [x], key-file: k}}", '"key-file" is for a service with a "url"'),
        ("services: {a: {dialect: mcp, command: [x]}}\nworkers: 2", "workers: 1"),
        ("services: {a: {dialect: mcp, url: 'https://a', env: {A: b}}}", '"env" is for a service with a "command"'),
        ("services: {a: {dialect: mcp, url: 'http://10.0.0.7'}}", "plain HTTP"),
        ("services: {a: {dialect: mcp, url: 'http://localhost.example'}}", "plain HTTP"),
        ("services: {a: {dialect: http, url: 'https://a'}}", 'needs "routes"'),
        ("services: {a: {dialect: http, url: 'https://a', routes: ['GET /a*']}}", "one whole segment"),
        ("upstream-dialect: http", 'needs "upstream-routes"'),
        ("upstream-routes: [GET /a]", "only for the dialects"),
        (f"services: {{a: {{{GPT}, key-header: api-key}}}}", 'needs "key-file"'),
        (f"services: {{a: {{{GPT}, alternatives: b}}}}", '"b" is not one of the services'),
        (f"services: {{a: {{{GPT}, alternatives: a}}}}", "circle: a -> a"),
        (f"services: {{a: {{{GPT}, alternatives: b}}, b: {{{GPT}, alternatives: a}}}}", "circle: a -> b -> a"),
        (f"services: {{a: {{{GPT}, alternatives: b}}, b: {{url: 'https://b', dialect: gemini}}}}", 'dialect "openai"'),
        (f"services: {{Node: {{{GPT}}}}}", "this node itself"),
        (f"services: {{a: {{{GPT}}}}}\npeers: {{a: 'https://a'}}", "an A2A peer"),
        ("outbound-listen: 0.0.0.0:8480", "loopback"),
    ],
)
def test_a_mistake_is_named(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text)


def test_paths_start_at_the_file_and_a_command_stays_as_typed(load, tmp_path):
    config = load(
        f"services:\n  a: {{{GPT}, key-file: a.key, ca: ca.pem}}\n"
        "  b: {dialect: mcp, command: [./server, --port, 010, 'x, y', 1.10], env: {Db_Key: hunter2, DEBUG: true}}"
    )
    a, b = config.services.values()
    assert (a.key_file, a.ca, b.cwd) == (tmp_path / "a.key", tmp_path / "ca.pem", tmp_path)
    assert (b.command, b.env) == (["./server", "--port", "010", "x, y", "1.10"], {"Db_Key": "hunter2", "DEBUG": "true"})
    assert "hunter2" not in repr(config)


def test_the_manual_names_each_setting_and_its_examples_load(partseal, tmp_path):
    page, file = (ROOT / "docs" / "outbound.md").read_text(), tmp_path / "example.yaml"
    assert [field.alias for field in Service.model_fields.values() if f"`{field.alias}`" not in page] == []
    for example in re.findall(r"```yaml\n(.*?)```", page, re.DOTALL):
        file.write_text(example)
        if "modalities:" in example:
            assert partseal("policy", "check", file).code == 0
        else:
            assert load_config(file, home="home", name="node").services
