"""The review page in a browser, over PostgreSQL, a witness, and an authority with an alert receiver."""

import json
import time

import pytest
from fastapi import FastAPI, Request
from playwright.sync_api import expect

from partseal.audit.backends import open_store
from partseal.audit.cosigning import cosign
from partseal.audit.verification import Witnesses
from partseal.audit.witness import Witness, witness_app
from partseal.cli.audit_options import Where
from partseal.model.formula import parse
from partseal.model.label import Label
from tests.support.audit import NODES, SECOND, Hospital, served, sql
from tests.support.authority import authority_at, keyring, make_home, sealed
from tests.support.review import browser, opened, reviewing, signed_in  # noqa: F401


@pytest.fixture
def show(request):
    return lambda url: opened(request.getfixturevalue("browser"), url)


def admitted(sources):
    hospital = Hospital(sources, int(time.time() - 60) * SECOND)
    hospital.break_glass(hospital.admit("MRN-1", "m1"), "Unconscious on arrival")
    hospital.write()
    return sources


def test_a_damaged_entry_is_marked_found_and_opened_and_the_rest_still_shows(place, show):
    sources = admitted([place(node) for node in NODES])
    billing = sources[NODES.index("billing")]
    with reviewing(sources) as url, show(url) as page:
        expect(page.locator("#verdict")).to_contain_text("entries verified")
        page.goto("/emergencies")
        page.get_by_label("What the review found").fill("Justified")
        page.keyboard.press("Enter")
        expect(page.get_by_role("region", name="Reviewed")).to_contain_text("Justified")

        sql(billing, ("UPDATE entries SET body = ? WHERE number = 1", b"scribble\xff"))
        page.locator("#verdict").click()
        page.get_by_role("button", name="Check now").click()
        page.get_by_role("link", name="Open entry 1").click()
        expect(page.get_by_role("alert").last).to_contain_text("not the entry that was written here")
        expect(page.locator("main")).to_contain_text("scribble\\xff")

        for path in ("/", "/message?message=m1", "/patient?patient=MRN-1", "/patient-print?patient=MRN-1"):
            page.goto(path)
            expect(page.get_by_role("alert").first).to_contain_text("billing, entry 1: damaged")
            expect(page.locator("tbody").last).to_contain_text("radiologist")
        with signed_in(url) as client:
            *entries, _, mark = map(json.loads, client.get("/export").text.splitlines())
        assert len(entries) == 6 and (mark["event"], mark["node"]) == ("unreadable", "billing")


def test_cosigned_entries_are_counted_and_a_witness_that_is_down_is_not_tampering(sources, tmp_path, show):
    admitted(sources)
    witness = Witness(tmp_path / "witness.db", lambda: [key for each in sources for key in each.keys])
    running = served(witness_app(witness))
    at, total = running.__enter__(), 0
    for source in (each for each in sources if each.location.exists()):
        with open_store(source.location, source.node, write=True) as store:
            total += cosign(store, at)
    with reviewing(sources, Witnesses([witness.verifier], [at])) as url, show(url) as page:
        try:
            page.goto("/verification")
            page.get_by_role("button", name="Check now").click()
            expect(page.locator("#verdict")).to_contain_text(f"{total} witnessed")
        finally:
            running.__exit__(None, None, None)
        page.get_by_role("button", name="Check now").click()
        expect(page.locator("#verdict")).to_have_text("No damage found, but the check is not complete")
        expect(page.get_by_role("status")).to_contain_text("could not be asked")
        expect(page.get_by_role("alert")).to_have_count(0)

        sql(sources[1], "DELETE FROM entries WHERE number = 1")
        page.get_by_role("button", name="Check now").click()
        expect(page.locator("#verdict")).to_have_text("✕ Verification failed: billing")


def test_an_alert_leads_to_its_access_and_one_that_was_not_raised_awaits_no_review(partseal, tmp_path, show):
    home, alerts, receiver = make_home(tmp_path), [], FastAPI()

    @receiver.post("/alerts", status_code=204)
    async def receive(request: Request):
        alerts.append(await request.json())
        assert len(alerts) == 1, "the receiver breaks after its first alert"

    part = sealed(keyring(home, "intake"), label=Label(emergency=(parse("role:clinician"),)))
    (tmp_path / "part").write_bytes(part.to_bytes())
    with served(receiver) as at:
        (home / "authority" / "settings.yaml").write_text(f"alert-url: {at}/alerts")
        with authority_at(home) as authority:
            words = ("authority", "emergency", tmp_path / "part", "--home", home, "--authority", authority)
            words += ("--as", "physician", "--out", tmp_path / "opened", "--reason")
            assert [partseal(*words, reason).code for reason in ("cardiac arrest", "a second look")] == [0, 1]
    with reviewing(Where(home).sources()) as url, show(url) as page:
        page.goto(f"/?id={alerts[0]['audit_id']}")
        expect(page.locator("tbody tr")).to_contain_text(["Delivered to physician"])
        page.goto(f"/?id={alerts[1]['audit_id']}")
        expect(page.locator("tbody tr")).to_contain_text(["the alert could not be raised"])
        page.get_by_role("link", name="1 emergency access awaits review").click()
        expect(page.get_by_role("region", name="Awaiting review").locator("tbody tr")).to_contain_text(["cardiac"])
