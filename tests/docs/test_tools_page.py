"""The tools of docs/tools.md give what they should, when a model calls them."""

import http.server
import json
import threading

import pytest
import tiny
from tools.rig import box, results, row

from baton.tools.parser import ToolParser

from .pages import examples

CODE = "\n".join(each.text for each in examples("docs/tools.md") if each.kind == "python")


class Sandbox(http.server.BaseHTTPRequestHandler):
    """Gives SandboxFusion's replies, and runs nothing."""

    def do_POST(self):
        code = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["code"]
        reply = {"status": "SandboxError", "message": "no room", "run_result": None}
        if code != "down":
            reply |= {
                "status": "Success",
                "run_result": {"status": code, "stdout": "1", "stderr": ""},
            }
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


def test_examples(tmp_path, monkeypatch):
    file = tmp_path / "page.py"
    file.write_text(CODE)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Sandbox) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("SANDBOX_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with box([f"{file}:{name}" for name in ("multiply", "Guessing", "python")]) as toolbox:
            calls = [("multiply", {"a": 2, "b": 3}), ("guess", {"number": 5})]
            calls += [("python", {"code": code}) for code in ("Finished", "TimeLimitExceeded")]
            texts = results(toolbox, *calls, prompt=row("7"))
            assert texts == ["6.0", "higher", "1", "The program took more than 10 s."]
            with pytest.raises(ConnectionError, match="no room"):
                results(toolbox, ("python", {"code": "down"}), prompt=row("7"))
        server.shutdown()
    message = ToolParser(tiny.tokenizer(), f"{file}:react").parse(
        'So. Action: guess {"number": 5}', token_ids=(), context_ids=(), schemas=[], call_prefix=""
    )
    assert message["tool_calls"][0]["function"] == {"name": "guess", "arguments": {"number": 5}}
