import os
import re
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from partseal.audit.backends import open_store
from partseal.audit.entry import Entry
from partseal.audit.query import entries_of
from partseal.audit.review import gate, watch
from partseal.audit.review.app import review_app
from partseal.audit.review.credential import CredentialSignIn
from partseal.audit.review.gate import Gate
from partseal.audit.sources import reviewers_log
from partseal.audit.verification import Witnesses
from tests.support.audit import NODES, SECOND, Hospital, decision, served, source_at, sql, wait_until
from tests.support.programs import program

CREDENTIAL = "correct-horse-battery-staple"
HOSTILE = "\"><script>document.title='ran'</script><img src=x>"
PAGES = ["/", "/message?message=m1", "/patient?patient=MRN-1", "/emergencies", "/permits", "/verification", "/export"]


@contextmanager
def reviewing(sources):
    log = reviewers_log(sources)
    with served(
        Gate(review_app(lambda: sources, Witnesses(), log), CredentialSignIn(CREDENTIAL, "user:dana"), log)
    ) as url:
        yield url


def client_of(url, **options):
    return httpx.Client(base_url=url, trust_env=False, timeout=60, **options)


def signed_in(url):
    return client_of(url, headers={"authorization": f"Bearer {CREDENTIAL}"})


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
    texts = dict.fromkeys(("origin", "recipient", "purpose", "next"), HOSTILE)
    hospital.add("intake", decision(HOSTILE, rules=(HOSTILE,), patient_id=HOSTILE, **texts))
    detail = dict.fromkeys(("reason", "permit", "operation", "expires"), HOSTILE)
    for event in ("emergency", "permit"):
        hospital.add("authority", Entry(event, "allow", HOSTILE, detail=detail, **texts))
    hospital.write()
    with reviewing(sources) as url:
        yield url, sources


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"))
        expect.set_options(timeout=60_000)
        yield browser
        browser.close()


@pytest.fixture
def page(browser, site, request):
    """Signed in by keyboard. Afterwards, nothing may have come from elsewhere or broken the content policy."""
    url, seen, complaints = site[0], [], []
    page = browser.new_page(base_url=url, viewport={"width": 1360, "height": 860})
    page.on("request", lambda request: seen.append(request.url))
    page.on("console", lambda message: re.search("status of 40[014]", message.text) or complaints.append(message.text))
    page.goto("/")
    expect(page.get_by_label("Credential")).to_be_focused()
    page.keyboard.type(CREDENTIAL + "\n")
    expect(page).to_have_title("Activity · partseal audit")
    goto, root = page.goto, page.url.rstrip("/")
    page.goto = lambda path: goto(root + path)  # every page lies under the session's own path
    yield page
    if folder := os.environ.get("PARTSEAL_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{request.node.name}.png"))
    page.close()
    assert complaints == [] and all(each.startswith(url) for each in seen)


def tab_to(page, target):
    for _ in range(200):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            return
    pytest.fail("the keyboard never reached it")


def test_filters_live_in_the_url_and_lead_to_a_journey_by_keyboard_alone(page):
    tab_to(page, page.get_by_label("Patient"))
    page.keyboard.type("MRN-1\n")
    expect(page).to_have_url(re.compile("patient=MRN-1&"))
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
    expect(made.locator("tbody tr").last).to_contain_text("release triage")


def test_a_bar_and_a_top_denial_narrow_the_page_to_their_own_count(page):
    bar = page.locator(".chart a").first
    counts = re.findall(r"(\d+) (?:allowed|denied)", bar.locator("title").text_content())
    bar.click()
    expect(page.locator(".tile b")).to_have_text([*counts, "2", "2"])
    page.get_by_role("link", name="Clear").click()
    denial = page.locator(".denials li", has_text="reader.not-allowed")
    count = denial.locator("b").text_content()
    denial.get_by_role("link").click()
    expect(page.locator(".tile b")).to_have_text(["0", count, "2", "2"])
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
    expect(readers).to_contain_text(["Unconscious on arrival", "billing", "radiologist", "coordinator"])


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
    for path in reversed(PAGES[:-1]):
        page.goto(path)
        page.evaluate("scrollTo(0, document.body.scrollHeight)")
        expect(page.locator("#verdict")).to_be_in_viewport()
        assert page.evaluate("document.documentElement.scrollWidth") == 390, path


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


def test_the_page_is_read_only_uncached_and_answers_only_to_a_loopback_name(site):
    with signed_in(site[0]) as client:
        assert {client.request(method, "/").status_code for method in ("POST", "PUT", "DELETE")} == {405}
        assert client.get("/", headers={"host": "rebound.invalid"}).status_code == 421
        assert gate.HEADERS.items() <= client.get("/").headers.items()
        assert {client.get(path).status_code for path in ("/?before=x", "/export?format=x", "/export?node=x")} == {400}


def test_paging_and_the_download_hold_the_same_entries(site):
    with signed_in(site[0]) as client:
        rows, pages, path = 0, 0, "/?event=all&principal=intake"
        while path:
            text = client.get(path).text
            older = re.search('rel="next" href="([^"]+)"', text)
            rows, pages, path = rows + text.count("<time "), pages + 1, older and older[1].replace("&amp;", "&")
        assert pages > 1 and rows == len(client.get("/export?event=all&principal=intake").text.splitlines())


def test_each_view_is_recorded_first_without_the_patients_id(sources, monkeypatch):
    monkeypatch.setattr("partseal.audit.sqlite.LOCK_WAIT", 0.05)
    authority = sources[0]
    with reviewing(sources) as url, signed_in(url) as client:
        assert {client.get(path).status_code for path in PAGES} == {200, 404}
        reads = [entry for entry in entries_of(authority.location, "authority") if entry["event"] == "log-read"]
        with open_store(authority.location, "authority", write=True) as store, store.locked():
            assert client.get("/").status_code == 503
    assert [read["operation"] for read in reads] == ["activity", "trace", "patient", "emergencies", "permits", "export"]
    assert reads[2]["origin"] == "user:dana" and "patient" in reads[2] and "MRN" not in str(reads)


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
