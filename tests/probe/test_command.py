"""`partseal probe` as an operator runs it, and its reports."""

import codecs
import io
import json
from xml.etree import ElementTree

import pytest
from cryptography.hazmat.primitives import serialization
from playwright.sync_api import sync_playwright
from rich.console import Console

from partseal.crypto.certificates import certificate_pem
from partseal.model.errors import InputError
from partseal.probe import reports
from partseal.probe.credentials import Fault, read_certificate, read_token
from partseal.probe.endpoint import Endpoint
from partseal.probe.outcomes import Result
from partseal.probe.results import Finding, Report
from partseal.probe.suite import PROBES
from tests.support.probe_site import MAX_BODY, key_bytes
from tests.support.programs import program
from tests.support.weak_agent import WeakAgent
from tests.support.weak_server import weak_server

PATIENCE = ("--timeout", 240, "--max-body", MAX_BODY)
MARKUP = '<img src=x onerror="document.title=1"> [bold red]x[/] & </td>'


@pytest.fixture(scope="module")
def from_files(site):
    """Every credential, as options that name files."""
    given, options = site.credentials, ["--ca", site.home / "ca.pem", "--policy", site.home / "policy.yaml"]
    for prefix, identity in (("", given.first), ("other-", given.other)):
        folder = site.home / "principals" / identity.name
        options += [f"--{prefix}cert", folder / "cert.pem", f"--{prefix}key", folder / "key.pem"]
        options += [f"--{prefix}token", site.write(f"{prefix}token", identity.token + "\n")]
        options += [f"--{prefix}dpop-key", site.write(f"{prefix}dpop.pem", key_bytes(identity.dpop_key))]
    faulty = {fault: certificate_pem(each.leaf) + key_bytes(each.key) for fault, each in given.certificates.items()}
    for fault, content in {**faulty, **given.tokens}.items():
        options += ["--faulty", f"{fault}={site.write(fault, content)}"]
    assert len(faulty) + len(given.tokens) == len(Fault)
    return options


def test_files_alone_do_for_all_but_the_probes_that_sign_packets(partseal, site, from_files):
    with weak_server(site) as url:
        ran = partseal("probe", url, *from_files, *PATIENCE, "--json")
    probes = json.loads(ran.out)["probes"]
    assert (ran.code, ran.err) == (0, "")
    assert [(each["id"], each["group"]) for each in probes] == [(each.id, each.group) for each in PROBES]
    for each in probes:
        needs_keys = each["group"] in ("end-to-end", "derived") or each["id"].endswith("packet")
        assert each["result"] == ("skipped" if needs_keys else "pass"), each


def test_a_home_gives_keys_and_faulty_certificates_and_is_left_as_it_was(partseal, site):
    def contents():
        return {path: path.read_bytes() for path in site.home.rglob("*") if path.is_file()}

    before = contents()
    with weak_server(site) as url:
        ran = partseal(
            "probe", url, "--home", site.home, "--as", "Physician", "--other", "billing", *PATIENCE, "--json"
        )
    result = {each["id"]: each["result"] for each in json.loads(ran.out)["probes"]}
    assert ran.code == 0
    assert result["certificates.client-expired"] == result["end-to-end.canary"] == "pass"
    assert result["certificates.client-revoked"] == "skipped"
    assert contents() == before


def test_one_principals_folder_is_enough_to_run(partseal, site):
    with weak_server(site) as url:
        folder = site.home / "principals" / "intake"
        ran = partseal("probe", url, "--home", folder, "--as", "intake", "--only", "certificates", *PATIENCE)
    assert ran.code == 0
    assert "needs an expired certificate" in ran.out


def test_a_failure_is_reported_in_every_form_with_its_fix_and_no_secret(partseal, site, from_files, tmp_path):
    agent, token = WeakAgent(site, "metadata.no-store"), site.credentials.first.token

    def telltale(asked):
        status, headers, body = agent(asked)
        told = asked.headers.get("authorization", "")
        return status, headers | {"x-seen": told}, body.replace(b'"no"', json.dumps(told).encode())

    junit, html = tmp_path / "probe.xml", tmp_path / "probe.html"
    with weak_server(site, agent=telltale) as url:
        chosen = (url, *from_files, *PATIENCE, "--only", "metadata,hijack.packet", "--only", "hijack.token")
        shown = partseal("probe", *chosen, "--junit", junit, "--html", html)
        as_json = partseal("probe", *chosen, "--json")
    assert (shown.code, as_json.code) == (1, 1)
    for text in (shown.out, as_json.out, junit.read_text(), html.read_text()):
        assert "has no Cache-Control: no-store" in text
        assert "Send Cache-Control: no-store" in text
        assert not any(piece[:24] in text for piece in token.split("."))
    assert json.loads(as_json.out)["matrix"]["Metadata leakage prevention"] == "fail"
    root = ElementTree.parse(junit).getroot()
    assert [root.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["10", "1", "0", "1"]
    assert [case.get("name") for case in root.iterfind(".//testcase[failure]")] == ["metadata.no-store"]


def test_the_list_shows_every_probe_and_sends_nothing(partseal, site):
    agent = WeakAgent(site)
    with weak_server(site, agent=agent) as url:
        shown, as_json = partseal("probe", url, "--list"), partseal("probe", "--list", "--skip", "tls", "--json")
    assert shown.code == 0
    assert all(probe.id in shown.out for probe in PROBES)
    assert {each["group"] for each in json.loads(as_json.out)["probes"]} == {probe.group for probe in PROBES} - {"tls"}
    assert agent.asked == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "there is no default"),
        ("localhost:1", "needs a scheme and a host"),
        ("https://localhost:99999", "cannot be read"),
        ("https://me:sesame@localhost:1", "cannot have a user"),
        ("URL --only tsl", 'did you mean "tls"'),
        ("URL --only tls --skip tls", "leave no probe"),
        ("URL --home HOME", "--home and --as go together"),
        ("URL --as intake", "--home and --as go together"),
        ("URL --home HOME --as intak", "intake"),
        ("URL --home HOME --as intake --other INTAKE", "must be different"),
        ("URL --cert CERT --key KEY --other billing", "--other needs"),
        ("URL --cert CERT", "expected a private key"),
        ("URL --key KEY", "--key needs --cert"),
        ("URL --cert KEY --key KEY", "expected a certificate"),
        ("URL --cert HOME/ca.pem --key KEY", "is not the key of"),
        ("URL --token KEY", "expected one access token"),
        ("URL --token HOME/none", "No such file"),
        ("URL --faulty stale=KEY", "expired-cert"),
        ("URL --html HOME/none/report.html", "a folder that exists"),
        ("URL --timeout nan", "--timeout"),
    ],
)
def test_bad_usage_is_named_before_anything_is_sent(partseal, site, arguments, cause):
    folder = site.home / "principals" / "intake"
    words = {"URL": "https://localhost:1", "HOME": site.home, "CERT": folder / "cert.pem", "KEY": folder / "key.pem"}
    for word, value in words.items():
        arguments = arguments.replace(word, str(value))
    ran = partseal("probe", *arguments.split())
    assert (ran.code, ran.out) == (2, "")
    assert cause in ran.err
    assert "sesame" not in ran.err


def test_a_token_is_not_sent_to_another_machine_without_tls(site):
    with pytest.raises(InputError, match="without TLS"):
        Endpoint("http://agent.example/", site.credentials, 1)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: ("\n  " + text.replace("\n", " \n  ")).encode(),
    ],
    ids=["crlf", "bom", "utf-16", "indented"],
)
def test_credentials_read_the_same_however_they_were_saved(site, save):
    own = site.credentials.first
    pem = (key_bytes(own.certificate.key) + certificate_pem(own.certificate.leaf)).decode()
    assert read_certificate(site.write("saved", save(pem))).leaf == own.certificate.leaf
    for text in (own.token, f"Bearer {own.token}\n", f'"{own.token}"\n'):
        assert read_token(site.write("saved", save(text))) == own.token


def test_der_files_are_read_and_a_key_with_a_password_is_named(partseal, site):
    own, der = site.credentials.first.certificate, serialization.Encoding.DER
    pkcs8 = serialization.PrivateFormat.PKCS8
    cert = site.write("cert.der", own.leaf.public_bytes(der))
    key = site.write("key.der", own.key.private_bytes(der, pkcs8, serialization.NoEncryption()))
    assert read_certificate(cert, key).leaf == own.leaf
    site.write("key.der", own.key.private_bytes(der, pkcs8, serialization.BestAvailableEncryption(b"x")))
    assert "has a password" in partseal("probe", "https://localhost:1", "--cert", cert, "--key", key).err


@pytest.fixture
def awkward():
    findings = (Finding(probe, result, MARKUP, 0.1) for probe, result in zip(PROBES, [*Result] * 99, strict=False))
    return Report("https://localhost/<b>", 0, 1, 9, tuple(findings))


def test_evidence_stays_text_in_the_terminal_and_in_junit(awkward):
    console = Console(width=200, record=True, file=io.StringIO())
    reports.print_report(awkward, console)
    assert console.export_text().count(MARKUP) == len(PROBES)
    root = ElementTree.fromstring(reports.as_junit(awkward))
    assert {each.get("message") for each in root.iterfind(".//error")} == {MARKUP}


def test_the_page_needs_nothing_else_and_keeps_evidence_as_text(awkward, tmp_path):
    (path := tmp_path / "report.html").write_text(reports.as_html(awkward), "utf-8")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program("chromium")).new_page()
        fetched = []
        page.on("request", lambda request: fetched.append(request.url))
        page.set_viewport_size({"width": 375, "height": 700})
        page.goto(path.as_uri())
        assert fetched == [path.as_uri()]
        assert page.locator("img, script").count() == 0
        assert page.locator("tbody td:last-child").all_inner_texts() == [MARKUP] * len(PROBES)
        assert page.locator("#matrix strong").all_inner_texts() == ["fails", "fails", "fails", "inconclusive", "fails"]
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
