"""The webhook and the mail of docs/events.md, against servers on loopback."""

import email
import email.policy
import json
import re
import shutil
import socketserver
import threading
import tomllib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler

import pytest
from helpers import TESTS

from runstow.watcher.agent import hook

_EVENT = {"event": "died", "text": "runs/größe: the job died", "host": "node7", "time": 0}
_EXAMPLES = re.findall("(?m)^on_event = .*", (TESTS.parent / "docs/events.md").read_text())
_WEBHOOK, _MAIL = (tomllib.loads(line)["on_event"] for line in _EXAMPLES)


class _Web(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.received = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(204)
        self.end_headers()


class _Smtp(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 ready\r\n")
        for line in self.rfile:
            if line.lower().startswith(b"data"):
                self.wfile.write(b"354 go on\r\n")
                self.server.received = b"".join(iter(self.rfile.readline, b".\r\n"))
            self.wfile.write(b"221 bye\r\n" if line.lower().startswith(b"quit") else b"250 ok\r\n")


@contextmanager
def _serving(handler):
    with socketserver.TCPServer(("127.0.0.1", 0), handler) as server:
        server.place = f"127.0.0.1:{server.server_address[1]}"
        server.timeout = 60
        thread = threading.Thread(target=server.handle_request)
        thread.start()
        yield server
        thread.join()


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_webhook_posts_the_event(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with _serving(_Web) as server:
        hook.run((*_WEBHOOK[:-1], f"http://{server.place}/"), _EVENT, 60, threading.Event())
    assert json.loads(server.received) == _EVENT


def test_the_mail_has_the_event_in_its_subject():
    program = _MAIL[0].replace("/usr/local/bin", str(TESTS.parent / "examples"))
    with _serving(_Smtp) as server:
        hook.run((program, _MAIL[1], server.place), _EVENT, 60, threading.Event())
    message = email.message_from_bytes(server.received, policy=email.policy.default)
    assert message["To"] == _MAIL[1]
    assert message["Message-ID"].endswith("@node7>")
    assert message["Subject"] == "[runstow on node7] runs/größe: the job died"
