"""A web site on loopback, with pages that behave well and badly."""

import gzip
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from tests.media.drawing import encoded, noise

PICTURE = encoded(noise(48, 32))


class Page(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.headers["Host"], self.path))
        name, _, query = self.path[1:].partition("?")
        with suppress(OSError):
            getattr(self, f"_{name}", self._absent)(unquote(query))

    def log_message(self, *_):
        pass

    def _reply(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def _picture(self, length):
        self._reply(200, content_length=length if length.isdecimal() else len(PICTURE))
        self.wfile.write(PICTURE)

    def _packed(self, length):
        self._reply(200, content_encoding="gzip")
        self.wfile.write(gzip.compress(PICTURE + bytes(10**4))[: int(length or 10**6)])

    def _held(self, _):
        self.server.is_holding.set()
        self.server.may_go_on.wait()
        self._picture("")

    def _to(self, location):
        self._reply(302, location=location or "/to")

    def _endless(self, _):
        self._reply(200)
        while True:
            self.wfile.write(PICTURE)

    def _drip(self, part):
        self.wfile.write(b"HTTP/1.0 200 OK\r\n" + (b"\r\n" if part == "body" else b"X: "))
        while not self.server.may_go_on.wait(0.01):
            self.wfile.write(b"x")

    def _other(self, _):
        self.wfile.write(b"SECRET-BANNER\r\n")

    def _absent(self, _):
        self._reply(404)


@contextmanager
def serving(tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Page) as server:
        server.asked, server.is_holding, server.may_go_on = [], threading.Event(), threading.Event()
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.may_go_on.set()
            server.shutdown()
