import csv
import os
import re
import time
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from partseal.audit.backends import open_store
from partseal.audit.entry import Entry
from partseal.audit.query import entries_of
from partseal.audit.review import gate, watch
from partseal.audit.review.tokens import Tokens
from tests.support.audit import NODES, NOTE, SECOND, Hospital, decision, part, source_at, sql, wait_until
from tests.support.review import CREDENTIAL, browser, client_of, form_token, opened, reviewing, signed_in  # noqa: F401

HOSTILE = "\"><script>document.title='ran'</script><img src=x>"
PAGES = [
    *("/", "/message?message=m1", "/patient?patient=MRN-1", "/emergencies", "/releases", "/permits", "/verification"),
    *("/entry?node=billing&number=1", "/patient-print?patient=MRN-1", "/patient-export?patient=MRN-1", "/export"),
]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    sources = [source_at(folder / node, node) for node in NODES]
    hospital = Hospital(sources, int(time.time() - 8 * 3600) * SECOND)
    hospital.work(6, busiest=20)
    hospital.break_glass(hospital.admit("MRN-1", "m1"), "Unconscious on arrival")
    hospital.admit("MRN-2", "m2", silent="core-gateway")
    hospital.refuse("reader.not-allowed", "researcher")
    hospital.transcribe(receipt=False)
    hospital.summarise()
    sent = decision("m3", next="radiologist", parts=(part(),))
    outcome = {"of": hospital.add("intake", sent), "outcome": "refused", "status": 403}
    hospital.add("radiologist", decision("m3", rules=("label.lowered",), parts=(part(),)))
    hospital.add("intake", Entry("delivery", "allow", "m3", detail=outcome))
    hospital.add("billing", Entry("open", "deny", rules=("part.tampered",)))
    hospital.add("billing", decision("m4", direction="reply", parts=(part(NOTE, "withheld", rules=("part.sealed",)),)))
    texts = dict.fromkeys(("origin", "recipient", "purpose", "next"), HOSTILE)
    hospital.add("intake", decision(HOSTILE, rules=(HOSTILE,), patient_id=HOSTILE, **texts))
    detail = dict.fromkeys(("reason", "permit", "operation", "expires"), HOSTILE)
    for event in ("emergency", "permit"):
        hospital.add("authority", Entry(event, "allow", HOSTILE, detail=detail, **texts))
    hospital.write()
    with reviewing(sources) as url:
        yield url, sources


@pytest.fixture
def page(browser, site, request):  # noqa: F811
    with opened(browser, site[0]) as page:
        yield page
        if folder := os.environ.get("PARTSEAL_SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{request.node.name}.png"))


def tab_to(page, target):
    for _ in range(200):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            return
    pytest.fail("the keyboard never reached it")


def test_filters_live_in_the_url_and_lead_to_a_journey_by_keyboard_alone(page):
    tab_to(page, page.get_by_label("Patient"))
    page.keyboard.type("MRN-1\n")
    expect(page).to_have_url(re.compile(r"\?for="))
    page.reload()
    expect(page.get_by_label("Patient")).to_have_value("MRN-1")
    expect(page.locator("tbody tr")).to_have_count(3)
    tab_to(page, page.get_by_role("link", name="m1").first)
    page.keyboard.press("Enter")
    scan = page.locator(".lanes tbody tr", has_text="medical-imaging")
    expect(scan.locator(".chip")).to_have_text(["sealed"] * 3 + ["carried", "read", "read"])
    expect(scan).to_contain_text("by radiologist")


def test_a_message_links_to_its_sources_and_to_what_was_made_from_it(page):
    page.goto("/message?message=flag")
    page.get_by_role("region", name="It was made from").get_by_role("link", name="fetch").first.click()
    made = page.get_by_role("region", name="Made from it")
    expect(made.locator("a.id")).to_have_text(["prompt", "prompt", "leak", "summary", "flag"])
    expect(made.locator("li li .twig").last).to_contain_text("release triage")


def test_a_bar_and_a_top_denial_narrow_the_page_to_their_own_count(page):
    bar = page.locator(".chart a").first
    counts = re.findall(r"(\d+) (?:allowed|denied)", bar.locator("title").text_content())
    bar.click()
    expect(page.locator(".tile b")).to_have_text([*counts, "2", "1", "2"])
    page.get_by_role("link", name="Clear").click()
    denial = page.locator(".denials li", has_text="reader.not-allowed")
    count = denial.locator("b").text_content()
    denial.get_by_role("link").click()
    expect(page.locator(".tile b")).to_have_text(["0", count, "2", "1", "2"])
    expect(page.locator("tbody tr")).to_have_count(int(count))


def test_a_silent_hop_is_drawn_and_named(page):
    page.goto("/message?message=m2")
    expect(page.get_by_role("alert")).to_contain_text("core-gateway recorded nothing")
    expect(page.locator(".lanes td.silent")).to_have_count(3)


def test_a_patients_report_names_each_reader_and_why(page):
    page.get_by_role("link", name="Patient").click()
    page.get_by_label("Patient id").fill("MRN-1")
    page.keyboard.press("Enter")
    readers = page.get_by_role("region", name="Readers").locator("tbody tr")
    expect(readers).to_contain_text(["coordinator", "radiologist", "billing", "Unconscious on arrival"])


def test_emergencies_and_permits_that_await_somebody_are_shown(page):
    page.get_by_role("link", name="2 permits without a receipt").click()
    expect(page.locator("tbody tr")).to_contain_text(["No receipt", "Expired"])
    page.get_by_role("link", name="Emergencies").click()
    expect(page.get_by_role("region", name="Awaiting review")).to_contain_text("Unconscious on arrival")


def test_what_a_caller_chose_stays_text_on_every_page(page):
    asked = httpx.QueryParams(dict.fromkeys(("message", "patient"), HOSTILE))
    for path in ("/", f"/?{asked}", f"/message?{asked}", f"/patient?{asked}", "/emergencies", "/permits"):
        page.goto(path)
        expect(page.locator("main")).to_contain_text(HOSTILE)
        assert page.locator("script, img").count() == 0


def test_a_bad_time_is_explained_and_what_was_typed_is_kept(page):
    page.goto("/?since=01/12/2026")
    expect(page.get_by_role("alert")).to_contain_text("could mean more than one day")
    expect(page.get_by_label("Since")).to_have_value("01/12/2026")


def test_the_verdict_stays_in_sight_and_a_phone_needs_no_sideways_scrolling(page):
    page.set_viewport_size({"width": 390, "height": 760})
    for path in reversed(PAGES[:-3]):
        page.goto(path)
        page.evaluate("scrollTo(0, document.body.scrollHeight)")
        expect(page.locator("#verdict")).to_be_in_viewport()
        assert page.evaluate("document.documentElement.scrollWidth") == 390, path
        assert page.evaluate("[...document.querySelectorAll('.scroll')].every(e => e.scrollWidth <= e.clientWidth)")


def test_nothing_is_shown_without_the_credential(site):
    url, sources = site
    with client_of(url) as client:
        for headers in ({}, {"authorization": "Bearer wrong"}, {"authorization": "Bearer"}):
            replies = [client.get(path, headers=headers) for path in (*PAGES, "/nowhere")]
            assert {reply.status_code for reply in replies} == {401}
            assert not any("intake" in reply.text or "verified" in reply.text for reply in replies)
        assert client.post("/sign-in", data={"credential": "wrong"}).status_code == 401
        assert client.post("/sign-in", content=b"x" * 10**5).status_code == 413
        assert not client.cookies
    wait_until(
        lambda: ["review.credential"] in [each.get("rules") for each in entries_of(sources[0].location, "authority")]
    )


def test_the_page_is_uncached_and_answers_only_to_a_loopback_name(site):
    with signed_in(site[0]) as client:
        assert {client.request(method, "/").status_code for method in ("POST", "PUT", "DELETE")} == {405}
        assert client.get("/", headers={"host": "rebound.invalid"}).status_code == 421
        assert gate.HEADERS.items() <= client.get("/").headers.items()
        assert {client.get(path).status_code for path in ("/?before=x", "/export?format=x", "/export?node=x")} == {400}


def test_paging_goes_both_ways_and_holds_what_the_download_does(site):
    def walk(client, path, way):
        while path:
            text = client.get(path).text
            yield path, re.findall(r'class="when" href="([^"]+)"', text)
            path = (found := re.search(f'rel="{way}" href="([^"]+)"', text)) and found[1].replace("&amp;", "&")

    with signed_in(site[0]) as client:
        down = [*walk(client, "/?event=all&principal=intake+&since=last+24+hours+", "next")]
        up = [*walk(client, down[-1][0], "prev")]
        download = client.get("/export?event=all&principal=intake").text.splitlines()
    assert len(down) > 2 and [rows for _, rows in up] == [rows for _, rows in reversed(down)]
    assert len({row for _, rows in down for row in rows}) == len(download)


def test_a_patients_list_is_whole_on_the_screen_on_paper_and_in_the_download(sources):
    hospital = Hospital(sources, SECOND)
    for _ in range(1010):
        hospital.send(["radiologist"], [part(NOTE)], reads=[NOTE], patient_id="MRN-1")
    hospital.add("intake", decision("lost", patient_id="MRN-1"))
    hospital.send(["billing", "elsewhere"], [part(NOTE)], patient_id="MRN-1", silent="elsewhere")
    hospital.write()
    with reviewing(sources) as url, signed_in(url) as client:
        last, paper, table = (
            client.get(f"/patient{form}?patient=MRN-1+&reads=21").text for form in ("", "-print", "-export")
        )
    assert "1,001 to 1,010 of 1,010" in last and 'rel="prev"' in last and 'rel="next"' not in last
    assert paper.count('data-label="Reader"') == 1010 and paper.count('data-label="Meant for"') == 1
    statuses = [row["status"] for row in csv.DictReader(table.splitlines())]
    assert (statuses.count("read"), statuses.count("unknown")) == (1010, 1)
    for text in (last, paper, table):
        assert "Covers the logs of: authority, billing, intake, radiologist" in text
        assert "NOT COVERED: elsewhere" in text


def test_a_patients_id_is_in_no_address_that_the_browser_sees(page):
    page.get_by_label("Patient").fill("MRN-1")
    page.keyboard.press("Enter")
    page.locator(".chart a").first.click()
    expect(page.get_by_label("Patient")).to_have_value("MRN-1")
    page.get_by_role("link", name="Patient").click()
    page.get_by_label("Patient id").fill("MRN-1 ")
    page.keyboard.press("Enter")
    with page.expect_download() as download:
        page.get_by_role("link", name="CSV", exact=True).click()
    assert "Unconscious on arrival" in download.value.path().read_text()
    page.get_by_role("link", name="Print").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("MRN-1")
    assert "MRN-1" not in str([*page.seen, download.value.url, download.value.suggested_filename, page.title()])
    assert page.goto("/patient?for=stale").status == 400
    expect(page.get_by_role("alert")).to_contain_text("enter the id again")


def test_a_token_is_good_only_for_its_purpose_and_its_reviewer():
    tokens = Tokens()
    token = tokens.make("patient", "dana", "MRN-1")
    asked = [("patient", "dana"), ("patient", "eve"), ("form", "dana")]
    assert [tokens.read(*each, token) for each in asked] == ["MRN-1", None, None]
    assert Tokens().read("patient", "dana", token) is None


def test_the_denied_view_has_every_kind_of_refusal_and_none_is_green(page):
    page.get_by_label("Decision", exact=False).first.select_option("denied")
    page.get_by_role("button", name="Apply").click()
    rows = page.get_by_role("region", name="Entries")
    for words in ("changed after it was signed", "sealed for somebody else", "once it was open, it needed more"):
        expect(rows).to_contain_text(words)
    expect(rows.locator(".allow")).to_have_count(0)
    rows.get_by_role("link", name="m3").click()
    expect(page.get_by_role("region", name="Where it ended").locator("li")).to_contain_text(["at radiologist. Denied"])
    expect(page.get_by_role("region", name="Steps")).to_contain_text("Refused by radiologist")
    expect(page.locator("main .allow")).to_have_count(0)


@pytest.mark.parametrize("path", ["/emergencies", "/releases"])
def test_every_review_stays_visible_and_a_forged_one_is_not_recorded(browser, sources, path):  # noqa: F811
    hospital = Hospital(sources, SECOND)
    hospital.break_glass(hospital.admit("MRN-1"), "Unconscious")
    hospital.summarise()
    hospital.write()
    with reviewing(sources) as url, opened(browser, url) as page, signed_in(url) as script:
        page.goto(path)
        form = {"of": page.locator("[name=of]").get_attribute("value"), "note": "forged"}
        for token in ("", "x", form_token(script)):
            for action in ("review", "check"):
                at = f"{page.url.removesuffix(path)}/{action}"
                assert "did not come from this page" in page.request.post(at, form=form | {"token": token}).text()
        for bad in ({"note": " "}, {"note": "x" * 1025}, {"of": "0" * 22}):
            assert script.post("/review", data=form | {"token": form_token(script)} | bad).status_code == 400
        for count, note in enumerate(("Not justified", "Justified after all"), 1):
            page.get_by_label("What the review found").fill(note)
            page.keyboard.press("Enter")
            expect(page.locator(".review")).to_have_count(count)
        expect(page.locator(".review")).to_contain_text(["Not justifieduser:dana", "Justified after all"])
        expect(page.locator("#awaiting")).to_contain_text("None.")


def test_each_view_is_recorded_first_without_the_patients_id(sources, monkeypatch):
    monkeypatch.setattr("partseal.audit.sqlite.LOCK_WAIT", 0.05)
    authority = sources[0]
    with reviewing(sources) as url, signed_in(url) as client:
        assert {client.get(path).status_code for path in PAGES} == {200, 404}
        reads = [entry for entry in entries_of(authority.location, "authority") if entry["event"] == "log-read"]
        with open_store(authority.location, "authority", write=True) as store, store.locked():
            assert client.get("/").status_code == 503
    assert [read["operation"] for read in reads] == [
        *("activity", "trace", "patient", "emergencies", "releases", "permits", "entry", "patient", "patient", "export")
    ]
    assert reads[2]["origin"] == "user:dana" and "patient" in reads[2] and "MRN-1" not in str(reads)


def test_tampering_turns_the_verdict_while_the_page_is_up(sources, monkeypatch):
    monkeypatch.setattr(watch, "_REST", 0.05)
    hospital = Hospital(sources, SECOND)
    hospital.admit("MRN-1")
    hospital.write()
    with reviewing(sources) as url, signed_in(url) as client:
        wait_until(lambda: "entries verified" in client.get("/verification").text)
        sql(sources[1], "DELETE FROM entries WHERE number = 1")
        wait_until(lambda: "entry 1 was removed" in client.get("/verification").text)
        assert "Verification failed: billing" in client.get("/patient").text
        assert "NOT COVERED: billing, entry 1: it failed its check" in client.get("/patient-export?patient=MRN-1").text
