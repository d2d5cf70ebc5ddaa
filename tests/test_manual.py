"""The manual's examples run, its links lead somewhere, and it names what there is."""

import re
import tomllib

import pytest
import typer

import partseal
from partseal.cli import app
from partseal.policy.language import load_policy
from partseal.routing.network import load_network
from partseal.settings.config import load_config
from tests.support.manual import blocks, commands, every_command, follow
from tests.support.programs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
START = (ROOT / "docs" / "getting-started.md").read_text()

# Every command on these pages must succeed, and together they must print this.
PRINTS = {
    "getting-started": ["intake wrote: My SSN is [REDACTED].", "reader.not-allowed (part 0)"],
    "policies": ["0 warnings", "1 passed, 0 failed", "1 gained, 0 lost", "wrote clinic.tar.gz"],
    "policy-language": ["0 warnings"],
    "filters": ["1 passed, 0 failed"],
    "keys": ['"access_token"', "Restored new-home at epoch", "Opened. Signed by intake.", "note.txt"],
    "audit": ["Logs verified", "node.caches", "key: witness.example.org+", "Entries proven", ": 0 removed"],
    "probes": ["tls.rc4"],
    "operations": ["partseal_worker_starts_total", "has no loss to accept"],
    "routing": ["physician ('readable',)"],
    "transformers": ["(128, 96)", "permit", "receipt"],
}
# tests/integration runs the gateways page. The README's commands have tests of their own.
RUN_ELSEWHERE = ["README", "gateways"]


def page_named(name):
    return ROOT / "docs" / f"{name}.md"


def name_of(page):
    return page.name


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", PRINTS)
def test_the_page_does_what_it_says(name, tmp_path):
    said = follow(page_named(name), tmp_path)
    assert [text for text in PRINTS[name] if text not in said] == [], said


def test_no_page_has_examples_that_nothing_runs():
    runnable = [page.stem for page in PAGES if blocks(page, "sh", "console", "python")]
    assert sorted(runnable) == sorted([*PRINTS, *RUN_ELSEWHERE])


def command_for(words):
    command = typer.main.get_command(app)
    while words and hasattr(command, "get_command"):
        command, words = command.get_command(None, words[0]), words[1:]
        assert command is not None
    return command, words


def flags_of(command):
    return {flag for _, each in every_command(command) for option in each.params for flag in option.opts}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_command_parses(page):
    for words in commands(page):
        command, arguments = command_for(words)
        assert command.make_context("partseal", arguments, default_map={"home": "home"}).args == []
    # The words left out begin the formats' domain strings.
    for mention in re.findall(
        r"`partseal (?!patient|token|content|entry|backup|vault|lapsed|invitation)([a-z][^`]*)`", page.read_text()
    ):
        command, arguments = command_for([word for word in mention.split() if word != "..."])
        assert {word for word in arguments if word.startswith("--")} <= flags_of(command), mention


def test_every_flag_that_the_manual_names_exists():
    prose = "".join(re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE) for page in PAGES)
    known = flags_of(typer.main.get_command(app))
    spans = re.findall(r"`([^`]+)`", re.sub(r".*`python -m .*\|", "", prose))
    named = {flag for span in spans for flag in re.findall(r"(?<![\w-])--[\w-]+", span)}
    assert named - known - {"--help"} == set()


@pytest.mark.parametrize("name", ["keys", "policies", "policy-language", "protocols", "routing"])
def test_the_pages_settings_policies_and_networks_load(name, tmp_path):
    file, starter = tmp_path / "example.yaml", load_policy(ROOT / "partseal/policy/starters/health-care.yaml")
    shown = [block.text for block in blocks(page_named(name), "yaml") if not block.saved_as]
    for text in shown:
        file.write_text(text)
        if "modalities:" in text:
            assert load_policy(file).declarations
        elif "links:" in text:
            assert load_network(file, starter)
        else:
            assert load_config(file, home="home", name="intake").model_fields_set > {"home", "name"}
    assert shown


def test_the_readmes_policy_lets_the_assistant_call_gpt_until_it_has_read_a_chart(partseal, tmp_path):
    (tmp_path / "policy.yaml").write_text(blocks(PAGES[0], "yaml")[0].text)
    assert "0 warnings" in partseal("policy", "check", tmp_path / "policy.yaml").out
    assert partseal("init", tmp_path / "home", "--policy", tmp_path / "policy.yaml").code == 0
    (tmp_path / "prompt.txt").write_text("Who is in bay three?")
    ask = ["policy", "explain", tmp_path / "policy.yaml", tmp_path / "prompt.txt", "--from", "assistant", "--to", "gpt"]
    assert (partseal(*ask).code, partseal(*ask, "--read", "ehr=chart").code) == (0, 1)


def test_the_public_names_are_the_listed_ones():
    listed = re.findall(
        r"`(\w+)`", "".join(re.findall(r"^\| ([^|]*)\|", START.split("from partseal import")[1], re.MULTILINE))
    )
    assert sorted(listed) == sorted(partseal.__all__) == [name for name in dir(partseal) if name[0] != "_"]
    assert all(getattr(partseal, name).__doc__ for name in listed)


@pytest.mark.parametrize("page", sorted({*PAGES, *ROOT.glob("*.md")}), ids=name_of)
def test_every_link_leads_to_a_page_and_a_heading(page):
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text())
    ):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], target


def test_the_code_map_lists_every_package():
    (code_map,) = blocks(ROOT / "CONTRIBUTING.md", "")
    listed = re.findall(r"(?<=  )(\w+)/(?=  |$)", code_map.text, re.MULTILINE)
    assert sorted(listed) == sorted(init.parent.name for init in ROOT.glob("partseal/*/__init__.py"))


def test_every_change_has_an_upgrade_step():
    entries = re.findall(r"^- .*(?:\n  .*)*", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert entries and [entry for entry in entries if "Upgrade:" not in entry] == []


def test_the_readme_links_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []


def test_the_manual_has_at_most_20000_words():
    assert sum(len(page.read_text().split()) for page in PAGES if page.name != "formats.md") <= 20_000


def test_every_page_that_the_code_names_exists():
    files = [file for folder in ("partseal", "benchmarks", "examples") for file in (ROOT / folder).rglob("*.py")]
    named = {page for file in files for page in re.findall(r"(?<![\w/])docs/[\w-]+\.md", file.read_text())}
    assert named and [page for page in named if not (ROOT / page).exists()] == []


def test_every_example_that_the_manual_names_exists():
    named = {name for page in PAGES for name in re.findall(r"examples/[\w./-]*\w", page.read_text())}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_the_manual_lists_every_extra():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert [name for name in extras if f"`{name}`" not in START] == []
