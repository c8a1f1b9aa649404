"""An S3 server on loopback: SeaweedFS where $RUNSTOW_WEED names its binary, else moto."""

import os
import socket
import subprocess
import sys
import urllib.request
from contextlib import ExitStack, suppress

from helpers import wait_for

WEED = os.environ.get("RUNSTOW_WEED")
SECRET = "not-a-real-secret"


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


def environment(port):
    """Without an endpoint and keys, an S3 client would call the cloud's metadata address."""
    keys = {
        "AWS_ACCESS_KEY_ID": "tester",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
    }
    return keys | {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


class Server:
    def __init__(self, folder):
        self._folder, self._ports = folder, free_ports(8)
        self.port = self._ports[0]

    def start(self):
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)]
        if WEED:
            names = [
                f"-{part}.port{kind}"
                for part in ("s3", "master", "volume", "filer")
                for kind in ("", ".grpc")
            ]
            command = [
                WEED,
                "server",
                "-s3",
                f"-dir={self._folder}",
                "-ip=127.0.0.1",
                "-ip.bind=127.0.0.1",
            ]
            command += [
                "-s3.ip.bind=127.0.0.1",
                "-master.telemetry=false",
                "-s3.port.iceberg=0",
            ]
            command += [
                "-volume.max=99",
                "-master.volumeSizeLimitMB=256",
                "-volume.preStopSeconds=0",
            ]
            command += [f"{name}={port}" for name, port in zip(names, self._ports, strict=True)]
        with open(self._folder / "log", "ab") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, cwd=self._folder)
        wait_for(lambda: self._put("bucket") or self._put("bucket/ready", b"x"), 120)
        wait_for(lambda: self._put("bucket/ready", b"x"), 120)

    def _put(self, path, data=b""):
        assert self._process.poll() is None, (self._folder / "log").read_text()[-2000:]
        headers = {"Content-Type": "application/octet-stream"}
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}/{path}", data, headers, method="PUT"
        )
        with (
            suppress(OSError),
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=20),
        ):
            return True
        return False

    def stop(self):
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(30)
        self._process.kill()
        self._process.wait()
