"""The sources of credentials that docs/fleet.md names, against a mock of S3 and of each one."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from helpers import write

from runstow.store.errors import RemoteError
from runstow.store.remotes.bucket_client import BucketClient
from runstow.store.system.clock import SYSTEM_CLOCK

_KEYS = {"AWS_ACCESS_KEY_ID": "static", "AWS_SECRET_ACCESS_KEY": "not-a-secret"}


class _Cloud(BaseHTTPRequestHandler):
    def do_PUT(self):
        self._answer(200 if self.server.has_role else 404, "token")

    def do_GET(self):
        if self.path.startswith("/bucket"):
            self.server.signatures.append(self.headers["Authorization"])
            self._answer(*self.server.answer)
        elif self.path.endswith("/security-credentials/"):
            self._answer(200, "instance")
        else:
            keys = {"AccessKeyId": self.path.rpartition("/")[2], "SecretAccessKey": "s"}
            self._answer(
                200, json.dumps(keys | {"Token": "t", "Expiration": "2999-01-01T00:00:00Z"})
            )

    def _answer(self, status, text):
        self.send_response(status)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())


@pytest.fixture
def cloud(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Cloud) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.has_role = True
        server.signatures = []
        server.answer = (200, "<ListBucketResult></ListBucketResult>")
        # Without the second, the client would call the real metadata address.
        _set(monkeypatch, {"AWS_ENDPOINT_URL": server.url, "AWS_METADATA_ENDPOINT": server.url})
        _set(monkeypatch, {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1", "HOME": str(tmp_path)})
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def _set(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def _list():
    return list(BucketClient("s3://bucket/x", SYSTEM_CLOCK).list_folder("refs"))


def test_each_source_signs_requests_and_gives_way_to_the_ones_before_it(cloud, monkeypatch):
    container = {
        "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{cloud.url}/container",
        "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": str(write(Path("token"), b"t")),
        "AWS_DEFAULT_REGION": "eu-west-1",
    }
    for variables in ({}, container, _KEYS | {"AWS_REGION": "eu-north-1"}):
        _set(monkeypatch, variables)
        assert _list() == []
    scopes = [each.partition("Credential=")[2].split("/") for each in cloud.signatures]
    assert [(scope[0], scope[2]) for scope in scopes] == [
        ("instance", "us-east-1"),
        ("container", "eu-west-1"),
        ("static", "eu-north-1"),
    ]


def test_a_profile_is_not_read_and_the_error_says_what_is(cloud, monkeypatch):
    write(Path(".aws/credentials"), b"[ada]\naws_access_key_id=a\naws_secret_access_key=b\n")
    monkeypatch.setenv("AWS_PROFILE", "ada")
    cloud.has_role = False
    with pytest.raises(RemoteError, match=r"AWS_ACCESS_KEY_ID.*AWS_PROFILE.*not read.*AWS_REGION"):
        _list()
    assert not cloud.signatures


@pytest.mark.parametrize(
    ("status", "code", "advice"),
    [
        (403, "InvalidAccessKeyId", "credentials come from"),
        (400, "ExpiredToken", "credentials come from"),
        (301, "PermanentRedirect", "us-east-1: set AWS_REGION"),
        (400, "AuthorizationHeaderMalformed", "us-east-1: set AWS_REGION"),
        (400, "InvalidArgument", "InvalidArgument$"),
    ],
)
def test_a_refusal_comes_with_the_advice_that_fits(cloud, monkeypatch, status, code, advice):
    _set(monkeypatch, _KEYS)
    cloud.answer = (status, f"<Error><Code>{code}</Code></Error>")
    with pytest.raises(RemoteError, match=advice):
        _list()


def test_half_a_key_pair_comes_with_advice(cloud, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "static")
    with pytest.raises(RemoteError, match="AWS_SECRET_ACCESS_KEY"):
        _list()
