import socket
import ssl
import sys
import time

import pytest
from joserfc import jwt
from joserfc.jwk import RSAKey
from playwright.sync_api import expect, sync_playwright

from partseal.adapters.review import sign_in
from partseal.adapters.review.provider import Provider
from partseal.audit.query import entries_of
from partseal.cli.audit_options import Where
from tests.support.audit import wait_until
from tests.support.ports import assert_useless_to_another_port
from tests.support.programs import program, serving

OFFICER = "person:officer@mercy.example"


def recorded(site, event):
    [log] = [source for source in Where(site.home).sources() if source.node == "authority"]
    return [entry for entry in entries_of(log.location, "authority") if entry["event"] == event]


def test_a_reviewer_signs_in_and_out_in_a_browser_and_each_view_is_theirs(site):
    port = site.provider.page_port
    words = ["audit", "serve", "--home", site.home, "--listen", f"0.0.0.0:{port}", "--sign-in", site.file()]
    with serving([sys.executable, "-m", "partseal", *words], port), sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"))
        expect.set_options(timeout=60_000)
        page = browser.new_context(ignore_https_errors=True).new_page()
        page.set_default_timeout(60_000)
        page.goto(f"{site.url}/emergencies")
        page.get_by_role("link", name="Sign in at localhost").click()
        page.get_by_label("Account").fill("officer")
        page.keyboard.press("Enter")
        expect(page.locator("body")).to_contain_text(OFFICER)
        assert page.url.endswith("/emergencies")
        assert_useless_to_another_port(page, site.client(), site.folder)
        left = page.url
        page.get_by_role("button", name="Sign out").click()
        page.get_by_role("link", name="Sign in at localhost").click()
        expect(page.get_by_label("Account")).to_be_visible()
        assert page.goto(left).status == 401
        browser.close()
    assert {(each["origin"], each["operation"]) for each in recorded(site, "log-read")} == {(OFFICER, "emergencies")}


def test_each_session_is_its_own_persons_and_others_are_refused_on_the_record(site):
    site.start()
    (officer, first), (deputy, second), (_, third) = map(site.sign_in, ("officer", "deputy", "clerk"))
    assert (first.text, second.text) == (OFFICER, "person:deputy@mercy.example")
    assert first.url.path.endswith("/permits") and "Secure" in first.history[0].headers["set-cookie"]
    assert (officer.get(first.url).status_code, deputy.get(first.url).status_code) == (200, 401)
    assert third.status_code == 403 and "do not include clerk@mercy.example" in third.text
    wait_until(lambda: len(recorded(site, "authentication")) == 3)
    assert [(each["origin"], each["decision"]) for each in recorded(site, "authentication")][::2] == [
        (OFFICER, "allow"),
        ("person:clerk@mercy.example", "deny"),
    ]


def test_a_client_without_a_secret_signs_in_by_pkce_alone(site):
    site.start(client_id="public", client_secret_file=None)
    assert site.sign_in("officer")[1].text == OFFICER


def test_a_right_is_gained_once_applied_and_lost_at_the_next_view(site, partseal):
    site.edit_policy("reviewers: role:privacy\n", "")
    site.start()
    assert site.sign_in("officer")[1].status_code == 403
    site.edit_policy("modalities:", "reviewers: role:privacy\nmodalities:")
    assert site.sign_in("officer")[1].status_code == 403
    assert partseal("policy", "apply", "--home", site.home, "--yes").code == 0
    client, view = site.sign_in("officer")
    assert view.text == OFFICER
    site.edit_policy("modalities:", "modalities::")
    assert client.get(view.url).status_code == 503
    # The same edit weakens something else, so as a whole it waits.
    site.edit_policy("role:privacy\nmodalities::", "role:privacy AND org:mercy\nmodalities:")
    site.edit_policy("low", "public")
    assert client.get(view.url).status_code == 403
    site.edit_policy(" AND org:mercy", "")
    assert client.get(view.url).status_code == 401


def test_a_principals_name_cannot_be_taken_at_the_provider(site):
    site.start(name_claim="sub")
    assert "belongs to a principal" in site.sign_in("intake")[1].text


def test_a_listed_principal_has_the_policys_attributes_until_it_is_revoked(site, partseal):
    site.start(name_claim="sub", principals="intake")
    client, view = site.sign_in("intake")
    assert view.text == "person:intake"
    assert partseal("authority", "revoke", "intake", "--home", site.home).code == 0
    assert "is revoked" in client.get(view.url).text


def test_an_answer_counts_only_once_in_time_and_in_the_browser_that_asked(site, monkeypatch):
    site.start()
    client, other = site.client(), site.client()
    back = site.callback(client, "officer")
    assert "did not begin here" in other.get(back).text
    site.callback(other, "clerk")
    assert "did not begin here" in other.get(back).text
    assert client.get(back.copy_set_param("iss", "https://elsewhere.invalid")).status_code == 401
    with monkeypatch.context() as late:
        late.setattr(sign_in, "ATTEMPT_LIFE", -1)
        assert "took too long" in client.get(back).text
    other.cookies = client.cookies
    assert client.get(back).text == OFFICER
    assert "did not begin here" in client.get(back).text and "invalid_grant" in other.get(back).text


@pytest.mark.parametrize(
    ("account", "changes", "cause"),
    [
        ("officer", {"nonce": "another"}, "nonce"),
        ("officer", {"code_challenge": "A" * 43}, "invalid_grant"),
        ("officer", {"state": "another"}, "did not begin here"),
        ("nobody", {}, "access_denied"),
        ("unverified", {}, "not verified this email"),
        ("intake", {}, "is missing or wrong"),
    ],
)
def test_a_sign_in_that_does_not_hold_is_refused(site, account, changes, cause):
    site.start()
    reply = site.sign_in(account, **changes)[1]
    assert reply.status_code == 401 and cause in reply.text


def test_an_id_token_must_be_the_providers_own_and_for_this_client(site, monkeypatch):
    exchange, own = Provider._exchange, site.provider.key
    site.start()

    def status(changes, key=own, algorithm="RS256"):
        async def altered(*arguments):
            tokens = await exchange(*arguments)
            claims = jwt.decode(tokens["id_token"], own).claims | changes
            return tokens | {"id_token": jwt.encode({"alg": algorithm, "kid": own.kid}, claims, key, [algorithm])}

        monkeypatch.setattr(Provider, "_exchange", altered)
        return site.sign_in("officer")[1].status_code

    assert status({}) == 200
    assert status({}, key=RSAKey.generate_key()) == status({"at_hash": None}, algorithm="RS512") == 401
    wrong = {"iss": "https://elsewhere.invalid", "aud": "public", "azp": "public", "sub": "deputy", "nonce": None}
    for changes in (*({name: value} for name, value in wrong.items()), {"exp": time.time() - 3600}, {"exp": None}):
        assert status(changes) == 401, changes


def test_only_tls_1_3_under_its_own_name_and_no_credential_will_do(site):
    site.start()
    client = site.client()
    assert client.get("/", headers={"authorization": "Bearer anything"}).status_code == 401
    for host in ("rebound.invalid", "127.0.0.1:1", f"localhost:{site.provider.page_port}"):
        assert client.get("/sign-in", headers={"host": host}).status_code == 421
    old = ssl.create_default_context(cafile=site.folder / "cert.pem")
    old.maximum_version = ssl.TLSVersion.TLSv1_2
    with socket.create_connection(("127.0.0.1", site.provider.page_port)) as plain, pytest.raises(OSError):
        old.wrap_socket(plain, server_hostname="127.0.0.1")


@pytest.mark.parametrize(
    ("change", "cause"),
    [("ca", "not trusted"), ("slash", "last slash"), ("secret", "invalid_client")],
)
def test_a_wrong_setting_for_the_provider_is_named_on_the_page(site, change, cause):
    (site.folder / "wrong.secret").write_text("wrong")
    changes = {"ca": {"ca": None}, "slash": {"issuer": f"{site.provider.url}/"}}
    site.start(**changes.get(change, {"client_secret_file": "wrong.secret"}))
    assert cause in (site.sign_in("officer")[1] if change == "secret" else site.client().get("/sign-in")).text


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"cert": None}, "cert"),
        ({"issuer": None}, "issuer"),
        ({"key": "cert.pem"}, "unencrypted key"),
        ({"ca": "key.pem"}, "PEM certificates"),
        ({"public_url": "http://audit.example"}, "https://"),
        ({"public_url": "https://audit.example/review"}, "no path"),
        ({"issuer": "http://login.example"}, "https://"),
        ({"client_secret_file": "cert.pem"}, "on one line"),
        ({"client_secret_file": "absent"}, "absent"),
        ({"clientid": "review"}, 'did you mean "client-id"'),
    ],
)
def test_it_does_not_start_without_both_tls_and_a_provider(site, partseal, changes, cause):
    ran = partseal("audit", "serve", "--home", site.home, "--listen", "0.0.0.0:0", "--sign-in", site.file(**changes))
    assert ran.code == 2 and cause in ran.err
