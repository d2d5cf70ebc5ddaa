"""The review page on loopback, and a real browser that is signed in to it."""

import re
from contextlib import contextmanager

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from partseal.audit.review.app import review_app
from partseal.audit.review.credential import CredentialSignIn
from partseal.audit.review.gate import Gate
from partseal.audit.sources import reviewers_log
from partseal.audit.verification import Witnesses
from tests.support.audit import served
from tests.support.programs import program

CREDENTIAL = "correct-horse-battery-staple"


@contextmanager
def reviewing(sources, witnesses=None):
    log = reviewers_log(sources)
    app = review_app(lambda: sources, witnesses or Witnesses(), log)
    with served(Gate(app, CredentialSignIn(CREDENTIAL, "user:dana"), log)) as url:
        yield url


def client_of(url, **options):
    return httpx.Client(base_url=url, trust_env=False, timeout=60, **options)


def signed_in(url):
    return client_of(url, headers={"authorization": f"Bearer {CREDENTIAL}"})


def form_token(client):
    return re.search('name="token" value="([^"]+)"', client.get("/verification").text)[1]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"))
        expect.set_options(timeout=60_000)
        yield browser
        browser.close()


@contextmanager
def opened(browser, url):
    """Signed in by keyboard. Afterwards, nothing may have come from elsewhere or broken the content policy."""
    seen, complaints = [], []
    page = browser.new_page(base_url=url, viewport={"width": 1360, "height": 860})
    page.on("request", lambda request: seen.append(request.url))
    page.on("console", lambda message: re.search("status of 40[014]", message.text) or complaints.append(message.text))
    page.goto("/")
    expect(page.get_by_label("Credential")).to_be_focused()
    page.keyboard.type(CREDENTIAL + "\n")
    expect(page).to_have_title("Activity · partseal audit")
    goto, root = page.goto, page.url.rstrip("/")
    page.goto = lambda path: goto(root + path)  # every page lies under the session's own path
    page.seen = seen
    yield page
    page.close()
    assert complaints == [] and all(each.startswith(url) for each in seen)
