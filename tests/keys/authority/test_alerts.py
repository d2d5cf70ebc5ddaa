import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from partseal.keys.authority import emergency
from partseal.keys.authority.settings import load_settings
from partseal.model.errors import InputError, Unavailable


async def test_an_alert_goes_through_https_proxy_but_never_in_the_clear(monkeypatch):
    asked = []

    class Refusing(BaseHTTPRequestHandler):
        def do_CONNECT(self):
            asked.append(self.path)
            self.send_error(403)

        def do_POST(self):
            self.do_CONNECT()

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        local = f"http://127.0.0.1:{server.server_port}"
        for name, value in (("https_proxy", local), ("http_proxy", local), ("no_proxy", "elsewhere.invalid")):
            monkeypatch.setenv(name, value)
        for url in ("https://alerts.invalid/", f"{local}/direct"):
            admin = SimpleNamespace(settings=SimpleNamespace(alert_url=url))
            with pytest.raises(Unavailable, match=r"alert\.undelivered"):
                await emergency._alert(admin, emergency._Alert("id", "physician", "reason", "part", "intake", ()))
        server.shutdown()
    assert asked == ["alerts.invalid:443", "/direct"]


def test_a_proxy_that_no_alert_could_pass_stops_the_start(tmp_path, monkeypatch):
    (tmp_path / "authority").mkdir()
    (tmp_path / "authority" / "settings.yaml").write_text("alert-url: https://alerts.invalid/")
    monkeypatch.setenv("https_proxy", "socks5://127.0.0.1:1")
    monkeypatch.setenv("no_proxy", "elsewhere.invalid")
    with pytest.raises(InputError, match="HTTPS_PROXY"):
        load_settings(tmp_path)
