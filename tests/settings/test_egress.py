"""HTTPS_PROXY and NO_PROXY, with a forward proxy on loopback that leads every name to one server there."""

import asyncio
import base64
import os
import ssl
from contextlib import suppress

import pytest
from joserfc.jwk import ECKey
from yarl import URL

from partseal.identity.issuers import IssuerKeys
from partseal.model.errors import InputError
from partseal.node.exchange import Unreachable
from partseal.settings.config import Issuer
from partseal.settings.egress import proxy_for
from tests.support.clinic import Certificate
from tests.support.network import Agent, answer_of, message, text


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


class Outside:
    """`site` answers as outside.test. `asked` has the head of each request that the proxy got."""

    def __init__(self):
        self.site, self.asked, self.status = Agent(), [], 200

    async def tunnel(self, reader, writer):
        self.asked.append((await reader.readuntil(b"\r\n\r\n")).decode())
        writer.write(b"HTTP/1.1 %d Status\r\n\r\n" % self.status)
        from_site, to_site = await asyncio.open_connection("127.0.0.1", self.port)
        await asyncio.gather(self.pour(reader, to_site), self.pour(from_site, writer))

    @staticmethod
    async def pour(reader, writer):
        with suppress(OSError, asyncio.CancelledError):
            while chunk := await reader.read(65536):
                writer.write(chunk)
        writer.close()


@pytest.fixture
async def outside(net, tmp_path, monkeypatch):
    made, root, context = Outside(), Certificate(ca=True), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(Certificate(issuer=root, hosts=["outside.test"]).save(tmp_path / "site.pem"))
    made.ca, made.port = root.save(tmp_path / "ca.pem"), URL(await net.serve("site", made.site, context)).port
    server = await asyncio.start_server(made.tunnel, "127.0.0.1")
    monkeypatch.setenv("HTTPS_PROXY", f"http://user:p%40ss@127.0.0.1:{server.sockets[0].getsockname()[1]}")
    yield made
    server.close()


async def test_an_issuers_keys_come_through_the_proxy(outside):
    key = ECKey.generate_key("P-256", auto_kid=True)
    outside.site.card = {"keys": [key.as_dict(private=False)]}
    issuer = Issuer(url="https://outside.test", keys="https://outside.test/keys", audience="node")
    keys = IssuerKeys(issuer, lambda: ssl.create_default_context(cafile=outside.ca), direct=False)
    assert [each.kid for each in await keys.current(None, 0)] == [key.kid]
    (asked,) = outside.asked
    assert asked.startswith("CONNECT outside.test:443 ") and base64.b64encode(b"user:p@ss").decode() in asked
    assert "proxy-authorization" not in outside.site.headers[0]


async def test_a_webhook_is_called_through_the_proxy_and_the_agent_is_not(net, outside):
    await net.edge("radiologist", webhook_hosts="outside.test", webhook_ca=outside.ca)
    assert answer_of(await net.plain("intake", at="radiologist").post("/", json=message(text("hello"))))
    assert not outside.asked
    post, hook = net.node("radiologist").links.post_to_webhook, URL("https://outside.test/hook")
    outside.site.script, outside.status = lambda call: {}, 407
    with pytest.raises(Unreachable, match="HTTPS_PROXY answered 407"):
        await post(hook, {}, b"{}")
    outside.status = 200
    assert await post(hook, {"authorization": "Bearer secret"}, b"{}") == 200
    assert len(outside.site.calls) == 1 and len(outside.asked) == 2 and "secret" not in str(outside.asked)


@pytest.mark.parametrize(
    ("url", "proxied"),
    [
        *((f"https://{host}/", True) for host in ("a.test", "notcorp.test", "192.0.2.200", "b.test")),
        *((f"https://{host}/", False) for host in ("a.corp.test", "192.0.2.7", "b.test:8443")),
        *((f"https://{host}/", False) for host in ("localhost", "127.0.0.2", "[::1]")),
        ("http://a.test/", False),
    ],
)
def test_loopback_plain_http_and_what_no_proxy_lists_go_direct(monkeypatch, url, proxied):
    assert proxy_for(URL(url)) is None
    monkeypatch.setenv("https_proxy", "proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", ".corp.test, 192.0.2.0/25,b.test:8443")
    assert proxy_for(URL(url)) == (URL("http://proxy.test:3128") if proxied else None)


@pytest.mark.parametrize("value", ["socks5://user:secret@127.0.0.1:1", "http://user:secret@127.0.0.1:x"])
async def test_a_proxy_that_cannot_be_used_stops_the_start(net, monkeypatch, value):
    monkeypatch.setenv("HTTPS_PROXY", value)
    with pytest.raises(InputError, match="HTTPS_PROXY") as raised:
        IssuerKeys(Issuer(url="https://outside.test", audience="node"), ssl.create_default_context, direct=False)
    assert "secret" not in str(raised.value)
    with pytest.raises(InputError, match="HTTPS_PROXY"):
        await net.edge("radiologist", webhook_hosts="outside.test")
