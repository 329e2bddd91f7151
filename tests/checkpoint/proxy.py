"""A loopback proxy in front of the tests' S3 server, which fails on demand."""

from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event

_CODES = {403: "AccessDenied", 502: "BadGateway", 503: "SlowDown"}


class Proxy(ThreadingHTTPServer):
    """`fault(method, path)` gives None, a status, "drop", "cut", "hang" or "lose" (the answer)."""

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.requests, self.ended = port, [], Event()
        self.fault = lambda method, path: None

    def handle_error(self, *_):
        """Clients that give up are expected."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        fault = self.server.fault(self.command, self.path)
        self.close_connection = isinstance(fault, str)
        if fault == "hang":
            self.server.ended.wait(60)
        elif fault in _CODES:
            text = f"<Error><Code>{_CODES[fault]}</Code><Message>{_CODES[fault]}</Message></Error>"
            self.answer(fault, [("Content-Length", len(text))], text.encode())
        elif fault != "drop":
            self.forward(body, fault)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

    def forward(self, body, fault):
        connection = HTTPConnection("127.0.0.1", self.server.target)
        connection.request(self.command, self.path, body, dict(self.headers))
        response = connection.getresponse()
        data, headers = response.read(), dict(response.getheaders())
        connection.close()
        if headers.pop("Transfer-Encoding", None):
            headers["Content-Length"] = len(data)
        if fault != "lose":
            self.answer(response.status, headers.items(), data[: len(data) // 2 if fault else None])

    def answer(self, status, headers, data):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)
