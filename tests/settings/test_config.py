import os
import re
from pathlib import Path

import pytest

from partseal.model.errors import InputError
from partseal.settings.config import Config, Identity, Issuer, Limits, Peer, Proxy, load_config
from tests.support.programs import ROOT

SAMPLES = ROOT / "tests" / "samples" / "v1"
LEAST = "home: home\nas: node\n"


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for variable in [each for each in os.environ if each.startswith("PARTSEAL_")]:
        monkeypatch.delenv(variable)


@pytest.fixture
def load(tmp_path):
    def from_text(text, encoding="utf-8", **overrides):
        (tmp_path / "node.yaml").write_text(text, encoding)
        return load_config(tmp_path / "node.yaml", **overrides)

    return from_text


def test_a_version_1_file_still_means_the_same():
    config = load_config(SAMPLES / "gateway.yaml")
    assert (config.name, config.home, config.workers) == ("radiologist", Path("/etc/partseal/radiologist"), 4)
    assert config.peers == {
        "core-gateway": Peer(url="https://core.mercy.example:8443"),
        "billing": Peer(url="https://billing.mercy.example", proxy="ingress"),
    }
    assert config.identity.proxies["front"] == Proxy(format="nginx", header="ssl-client-cert")
    [issuer] = config.identity.issuers
    assert (issuer.url, issuer.keys) == ("https://login.mercy.example/", str(SAMPLES / "keys/login.jwks.json"))
    assert (config.audit, config.identity.ca) == (str(SAMPLES / "logs/audit.db"), SAMPLES / "keys/ca.pem")
    assert config.state == "valkeys://valkey.mercy.example:6379/2"
    limits = config.limits
    assert (limits.max_body, limits.rate, limits.drain_timeout) == (20 * 2**20, 2.5, 0.5)
    assert (limits.idle_timeout, limits.replay_window, limits.task_life) == (120, 48 * 3600, 7 * 86400)


def test_arguments_override_variables_which_override_the_file_key_by_key(load, monkeypatch):
    text = LEAST + "workers: 2\nshadow: true\npeers: {a: 'https://a'}\nlimits: {max-parts: 5, max-depth: 6, burst: 7}\n"
    for variable, value in {
        "AS": "Other",
        "WORKERS": "3",
        "SHADOW": "false",
        "LISTEN": "[::1]:8443",
        "PEERS": '{"b": "https://b"}',
        "LIMITS_MAX_DEPTH": "8",
        "LIMITS_BURST": "9",
        "IDENTITY_TRUST_DOMAIN": "corp.example",
        "UPSTREAM": "",
        "WRAPPING_KEY": "{another command's",
    }.items():
        monkeypatch.setenv(f"PARTSEAL_{variable}", value)
    config = load(text, workers=4, name=None, peers={"C": "https://c/"}, limits=Limits(burst=10))
    assert (config.name, config.workers, config.shadow, config.listen) == ("other", 4, False, "[::1]:8443")
    assert {name: peer.url for name, peer in config.peers.items()} == {each: f"https://{each}" for each in "abc"}
    assert (config.limits.max_parts, config.limits.max_depth, config.limits.burst) == (5, 8, 10)
    assert (config.identity.trust_domain, config.upstream) == ("corp.example", None)


def test_a_file_as_people_type_it_equals_a_clean_one(load):
    typed = "Home: home\r\nAS: Node\r\npass_routes: get  /x\r\nidentity:\r\n# ca: x\r\nlimits:\r\n  Max_Body: 1mib\r\n"
    assert load(typed, "utf-16") == load(LEAST + "pass-routes: [GET /x]\nlimits: {max-body: 1048576}")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("upstrem: http://a", r'3:1: unknown key "upstrem"\n  did you mean "upstream"\?'),
        ("version: 2", "3:10: version"),
        ("listen: 8443", "3:9: listen: expected HOST:PORT"),
        ("listen: a:70000", "expected HOST:PORT"),
        ("push-listen: 0.0.0.0:80", "loopback"),
        ("upstream: 127.0.0.1:9000", "a URL that starts with http://"),
        ("workers: true", "whole number"),
        ("peers: {a: 'http://a'}", "starts with https://"),
        ("peers: {a: 'https://a', A: 'https://b'}", "letter case"),
        ("routes: {far: [a]}", 'starts at "a", which is not one of the peers'),
        ("registry: a", "neither this node nor one of its peers"),
        ("engine: opa", "go together"),
        ("opa-url: http://a", "go together"),
        ("state: redis://a", "valkey://"),
        ("state: [a]", "expected a path"),
        ("pass-routes: [/x]", "a method and a path"),
        ("limits: {max-body: '1,5 MiB'}", "expected a size"),
        ("limits: {max-body: 0}", "expected a size"),
        ("limits: {rate: .inf}", "rate"),
        ("limits: {task-life: 1 month}", "expected a time"),
        ("limits: {clock-skew: -1}", "expected a time"),
        ("identity: {cert: a.pem}", "go together"),
        ("identity: {allow-bearer: true}", "needs at least one"),
        ("identity: {proxies: {front: ngnix}}", "nginx"),
        ("identity: {issuers: [{url: 'http://a', audience: n}]}", "https://"),
        ("identity: {issuers: [{url: 'https://a'}]}", 'missing key "audience"'),
        ("identity: {issuers: [{url: 'https://a', audience: n, algorithms: HS256}]}", "HS256"),
        ("identity: {issuers: [{url: 'https://a', audience: n, attributes: {ID: x}}]}", "only the policy"),
        ("identity: {issuers: [{url: 'https://a', audience: n, attributes: {a b: x}}]}", "attribute's name"),
        ("identity: {issuers: [{url: 'https://a', audience: n}, {url: 'https://a', audience: m}]}", "twice"),
    ],
)
def test_a_mistake_in_the_file_is_named_with_its_place(load, line, message):
    with pytest.raises(InputError, match=message) as raised:
        load(LEAST + line)
    assert re.match(r"\S+node\.yaml:", str(raised.value))


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("WORKERS", "many", "workers: expected a whole number"),
        ("LIMITS_MAX_BODI", "1", 'unknown setting "limits.max-bodi"\n  did you mean "max-body"?'),
        ("PEERS", "{a: b}", "a list or mapping in a variable must be JSON"),
    ],
)
def test_a_mistake_in_a_variable_names_the_variable(load, monkeypatch, variable, value, message):
    monkeypatch.setenv(f"PARTSEAL_{variable}", value)
    with pytest.raises(InputError, match="^" + re.escape(f"PARTSEAL_{variable}: {message}")):
        load(LEAST)


def test_a_missing_setting_says_how_to_give_it():
    with pytest.raises(InputError, match=r'^"as" is not set: give --as, set PARTSEAL_AS'):
        load_config(home="home")


def test_passwords_are_never_shown(load):
    config = load(LEAST + "state: valkey://:hunter2@a\naudit: postgresql://u:hunter2@a/b")
    with pytest.raises(InputError) as raised:
        load(LEAST + "state: redis://:hunter2@a\nupstream: http://u:hunter2@a")
    assert len(str(raised.value).splitlines()) == 2
    assert "hunter2" not in f"{config!r} {config} {raised.value}"


@pytest.mark.parametrize(
    ("page", "section"), [("operations", Config), ("operations", Limits), ("identity", Identity), ("identity", Issuer)]
)
def test_every_setting_is_in_the_manual(page, section):
    text = (ROOT / "docs" / f"{page}.md").read_text()
    assert [field.alias for field in section.model_fields.values() if f"`{field.alias}`" not in text] == []


def test_the_manual_states_the_real_default_of_each_limit():
    text = (ROOT / "docs" / "operations.md").read_text().partition("## Limits")[2].partition("\n## ")[0]
    stated = dict(re.findall(r"^\| `([a-z-]+)` \| `([^`]+)` \|", text, re.MULTILINE))
    assert len(stated) == len(Limits.model_fields) - 1
    assert Limits.model_validate(stated).model_dump() == Limits().model_dump()


@pytest.mark.parametrize("page", ["operations", "identity"])
def test_the_manuals_examples_load(load, page):
    examples = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(), re.DOTALL)
    assert examples
    assert all(load(example, home="home", name="node") != load(LEAST, home="home") for example in examples)


@pytest.mark.parametrize("typed", ["a.example,b.example", "a.example; b.example", "a.example\nb.example"])
def test_several_values_in_a_variable_are_not_taken_for_one(monkeypatch, typed):
    monkeypatch.setenv("PARTSEAL_WEBHOOK_HOSTS", typed)
    with pytest.raises(InputError, match=r"PARTSEAL_WEBHOOK_HOSTS: .*one value or several"):
        load_config(home="home", name="a")


@pytest.mark.parametrize("typed", ["a.example, b.example", "|\n  a.example\n  b.example"])
def test_several_values_in_a_file_need_no_brackets(tmp_path, typed):
    (tmp_path / "node.yaml").write_text(f"webhook-hosts: {typed}\n")
    assert load_config(tmp_path / "node.yaml", home="home", name="a").webhook_hosts == ["a.example", "b.example"]
