"""A second web server on the review page's host, which keeps what a signed-in browser sends it."""

import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx


def assert_useless_to_another_port(page, client, tls_folder=None):
    """`page` is a browser's, signed in, and `client` has no cookies. The browser ends where it began."""
    here, received = httpx.URL(page.url), []
    root = "/".join(here.path.split("/")[:3])

    class Other(BaseHTTPRequestHandler):
        def do_GET(self):
            received.append(self.headers)
            self.send_response(200)
            self.send_header("content-type", "text/html")
            self.end_headers()
            self.wfile.write(b"<title>Other</title>")

    with ThreadingHTTPServer(("127.0.0.1", 0), Other) as server:
        if tls_folder:
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            tls.load_cert_chain(tls_folder / "cert.pem", tls_folder / "key.pem")
            server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        other = here.copy_with(port=server.server_port, raw_path=b"/")
        try:
            with page.expect_navigation():  # by a link, as would send a referrer
                page.evaluate("href => Object.assign(document.createElement('a'), {href}).click()", str(other))
            page.goto(str(other.join("/s/")))
            assert not received[0]["referer"] and not any(each["cookie"] for each in received)
            # Even were it told the path, its forms are refused.
            form = "action => document.body.appendChild(Object.assign(document.createElement('form'), action)).submit()"
            with page.expect_navigation() as posted:
                page.evaluate(form, {"action": str(here.join(f"{root}/sign-out")), "method": "post"})
            assert posted.value.status == 403
            page.goto(str(other.join(f"{root}/")))
        finally:
            server.shutdown()
    # The cookie that it then gets opens nothing without the path, nor the path without the cookie.
    cookie = {"cookie": next(each["cookie"] for each in received if each["cookie"])}
    for path in ("/", "/permits", "/sign-in", "/s/", "/s/other/", root[:-1]):
        reply = client.get(path, headers=cookie, follow_redirects=False)
        assert reply.status_code in (303, 401) and root not in f"{reply.headers}{reply.text}"
    assert client.get(here).status_code == 401
    assert client.get(here, headers=cookie).status_code == page.goto(str(here)).status == 200
