import re
import time

import httpx
import pytest
from playwright.sync_api import sync_playwright
from starlette.applications import Starlette
from starlette.responses import HTMLResponse
from starlette.routing import Route

from partseal.audit.review import sessions
from partseal.audit.review.credential import CredentialSignIn
from partseal.audit.review.gate import Gate
from partseal.audit.sources import reviewers_log
from partseal.model.principal import Principal
from tests.support.audit import served, source_at
from tests.support.ports import assert_useless_to_another_port
from tests.support.programs import program

CREDENTIAL = "correct-horse-battery-staple"


def whoami(request):
    return HTMLResponse(f"{request.state.reviewer} at {request.scope['root_path']}")


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    app = Starlette(
        routes=[Route("/style.css", HTMLResponse()), Route("/{path:path}", whoami, methods=["GET", "POST"])]
    )
    with (
        reviewers_log([source_at(tmp_path_factory.mktemp("logs") / "authority", "authority")]) as log,
        served(Gate(app, CredentialSignIn(CREDENTIAL, "user:dana"), log)) as url,
    ):
        yield url


@pytest.fixture
def client(url):
    with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
        yield client


def sign_in(client, onward="/"):
    return client.post("/sign-in", data={"credential": CREDENTIAL, "onward": onward}).headers["location"]


def test_another_port_gains_nothing_from_a_signed_in_browser(url, client):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"))
        page = browser.new_page()
        page.set_default_timeout(60_000)
        page.goto(url)
        page.get_by_label("Credential").fill(CREDENTIAL)
        page.keyboard.press("Enter")
        page.get_by_text("user:dana").wait_for()
        assert_useless_to_another_port(page, client)
        browser.close()


def test_the_app_learns_the_reviewer_and_the_sessions_path(client):
    root = sign_in(client)
    assert client.get(f"{root}permits").text == f"user:dana at {root.rstrip('/')}"
    assert client.get("/permits", headers={"authorization": f"Bearer {CREDENTIAL}"}).text == "user:dana at "


@pytest.mark.parametrize(
    "onward", ["/permits?until=now", "//elsewhere.invalid/", "https://elsewhere.invalid", "\r\nx:y"]
)
def test_signing_in_leads_on_only_within_the_session(client, onward):
    assert re.fullmatch(r"/s/[\w-]{22}/\S+", sign_in(client, onward))


def test_a_link_from_another_session_leads_on_to_the_same_page(client):
    assert 'name="onward" value="/permits?until=now"' in client.get("/s/ended/permits?until=now").text


def test_a_session_ends_when_signed_out_even_for_a_kept_cookie(client):
    root = sign_in(client)
    kept = {"cookie": client.get(root).request.headers["cookie"]}
    assert client.post(f"{root}sign-out").headers["location"] == "/"
    assert not client.cookies and client.get(root, headers=kept).status_code == 401


def test_a_session_ends_when_idle_and_when_old(client, monkeypatch):
    now = time.time()
    monkeypatch.setattr(sessions, "time", lambda: now)
    idle, busy = sign_in(client), sign_in(client)
    for _ in range(sessions.LIFE // sessions.IDLE):
        now += sessions.IDLE - 1
        assert client.get(busy).status_code == 200
    assert client.get(idle).status_code == 401
    now += sessions.IDLE - 1
    assert client.get(busy).status_code == 401


def test_one_reviewers_sign_ins_end_only_their_own_sessions():
    held = sessions.Sessions()
    began = [held.begin(Principal(name)) for name in "a" + "b" * (sessions.MOST_EACH + 1)]
    live = [bool(held.resume(each.root, {each.cookie: each.secret})) for each in began]
    assert live == [True, False, *[True] * sessions.MOST_EACH]


@pytest.mark.parametrize(
    "headers", [{"sec-fetch-site": "same-site"}, {"sec-fetch-site": "cross-site"}, {"origin": "http://127.0.0.1:1"}]
)
def test_a_form_from_elsewhere_is_refused(client, url, headers):
    root = sign_in(client)
    assert {client.post(path, headers=headers).status_code for path in (root, "/sign-in")} == {403}
    assert client.post(root, headers={"origin": url}).status_code == 200
