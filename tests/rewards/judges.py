"""A chat-completions server on loopback, which stands in for a judge."""

import json
import re
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Asked:
    path: str
    headers: dict
    body: dict
    number: int  # among the server's requests, from 0

    @property
    def text(self):
        return self.body["messages"][-1]["content"]

    @property
    def tag(self):
        return re.search(r"Score-(\w+): N$", self.text)[1]

    @property
    def response(self):
        return re.search(rf"(?s)<response-{self.tag}>\n(.*)\n</response-{self.tag}>", self.text)[1]

    def verdict(self, score):
        return completion(f"I have read it.\nScore-{self.tag}: {score}")


def completion(content, finish_reason="stop"):
    choice = {"message": {"role": "assistant", "content": content}, "finish_reason": finish_reason}
    return 200, json.dumps({"choices": [choice]}), {}


def by_length(asked):
    return asked.verdict(len(asked.response) % 11)


class Server(ThreadingHTTPServer):
    """`answer` gives a request's status, text and headers, or None to hang up."""

    request_queue_size = 128

    def __init__(self, answer):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.asked, self.lock = answer, [], threading.Lock()
        self.busy = self.most_busy = 0
        self.ending = threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        server = self.server
        if not (sent := self.rfile.read(int(self.headers["Content-Length"]))):
            return  # the client gave up
        body = json.loads(sent)
        with server.lock:
            asked = Asked(self.path, dict(self.headers), body, len(server.asked))
            server.asked.append(asked)
            server.busy += 1
            server.most_busy = max(server.most_busy, server.busy)
        try:
            answer = server.answer(asked)
        finally:
            with server.lock:
                server.busy -= 1
        if answer is None:
            self.close_connection = True
            return
        status, text, headers = answer
        with suppress(OSError):  # the client may have given up
            self.send_response(status)
            for name, value in {"Content-Length": len(text.encode()), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@contextmanager
def serving(monkeypatch):
    """A server that rates by length, and a client whose waits between tries are short."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("baton.rewards.judge._FIRST_WAIT_S", 0.001)
    with Server(by_length) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.ending.set()
            server.shutdown()
