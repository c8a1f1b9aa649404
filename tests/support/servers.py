"""An S3 server on loopback: SeaweedFS where $RUNSTOW_WEED names its binary, else moto."""

import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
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
            settings = os.environ | environment(
                self.port
            )  # SeaweedFS takes its one user from these
            self._process = subprocess.Popen(
                command, stdout=log, stderr=log, cwd=self._folder, env=settings
            )
        try:
            wait_for(self._takes_writes, 90)
        except BaseException:
            self.stop()
            raise

    def _takes_writes(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()[-2000:]
        patience = Config(retries={"total_max_attempts": 1}, read_timeout=20, proxies={})
        address = f"http://127.0.0.1:{self.port}"
        keys = {"aws_access_key_id": "tester", "aws_secret_access_key": SECRET}
        client = boto3.client("s3", "us-east-1", endpoint_url=address, config=patience, **keys)
        with suppress(BotoCoreError, ClientError):
            client.create_bucket(Bucket="bucket")
        with suppress(BotoCoreError, ClientError):
            return client.put_object(Bucket="bucket", Key="ready", Body=b"x")

    def stop(self, patience=30):
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        self._process.kill()
        self._process.wait()


class SlowLink:
    """A proxy on loopback whose connections share `bytes_per_second`.

    It turns silent after `hang_after` bytes, and drops each connection after `drop_after`.
    """

    def __init__(self, server_port, bytes_per_second):
        self._server_port, self.bytes_per_second = server_port, bytes_per_second
        self.hang_after = self.drop_after = float("inf")
        self.carried = 0
        self._turn, self._closed = threading.Lock(), threading.Event()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._sockets = [self._listener]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far = socket.create_connection(("127.0.0.1", self._server_port))
                self._sockets += [near, far]
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, target):
        carried_here = 0
        with suppress(OSError):
            while carried_here < self.drop_after and (data := source.recv(16_384)):
                if self.carried >= self.hang_after:
                    self._closed.wait()
                with self._turn:
                    time.sleep(len(data) / self.bytes_per_second)
                    self.carried += len(data)
                carried_here += len(data)
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_WR)

    def close(self):
        self._closed.set()
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
