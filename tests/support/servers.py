"""An S3 server on loopback: SeaweedFS where $RUNSTOW_WEED names its binary, else moto."""

import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from helpers import wait_for

WEED = os.environ.get("RUNSTOW_WEED")
ACCESS_KEY = "tester"
REGION = "us-east-1"
SECRET = "not-a-real-secret"


def _reserve_port():
    """A socket that is bound and doesn't listen.

    The kernel gives its port to nobody who asks for a free one, but a server may still bind it.
    """
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    return reservation


def port_of(listener):
    _host, port = listener.getsockname()
    return port


def environment(port):
    """The variables that point an S3 client at this port.

    Without an endpoint and keys, the client would call the cloud's metadata address.
    """
    return {
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": REGION,
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


class Server:
    """An S3 server with one bucket, named "bucket". It keeps its ports over a restart."""

    def __init__(self, folder):
        self._folder = folder
        self._reservations = [_reserve_port() for _ in range(8)]
        self._ports = list(map(port_of, self._reservations))
        self.port = self._ports[0]

    def start(self):
        """Start the server, and wait until it takes writes."""
        command = self._weed_command() if WEED else self._moto_command()
        # SeaweedFS takes its one user from the environment.
        variables = os.environ | environment(self.port)
        with open(self._folder / "log", "ab") as log:
            self._process = subprocess.Popen(
                command, stdout=log, stderr=log, cwd=self._folder, env=variables
            )
        try:
            wait_for(self._takes_writes, 90)
        except BaseException:
            self.stop()
            raise

    def _moto_command(self):
        return [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)]

    def _weed_command(self):
        command = [
            WEED,
            "server",
            "-s3",
            f"-dir={self._folder}",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-s3.ip.bind=127.0.0.1",
            "-master.telemetry=false",
            "-s3.port.iceberg=0",
            "-volume.max=99",
            "-master.volumeSizeLimitMB=256",
            "-volume.preStopSeconds=0",
        ]
        ports = iter(self._ports)
        for part in ("s3", "master", "volume", "filer"):
            command.append(f"-{part}.port={next(ports)}")
            command.append(f"-{part}.port.grpc={next(ports)}")
        return command

    def _takes_writes(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()[-2000:]
        client = boto3.client(
            "s3",
            REGION,
            endpoint_url=f"http://127.0.0.1:{self.port}",
            aws_access_key_id=ACCESS_KEY,
            aws_secret_access_key=SECRET,
            config=Config(retries={"total_max_attempts": 1}, read_timeout=20, proxies={}),
        )
        with suppress(BotoCoreError, ClientError):
            client.create_bucket(Bucket="bucket")
        try:
            client.put_object(Bucket="bucket", Key="ready", Body=b"x")
        except (BotoCoreError, ClientError):
            return False
        return True

    def stop(self, patience=30):
        """Ask the server to end, and kill it after `patience` seconds."""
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
        self._server_port = server_port
        self.bytes_per_second = bytes_per_second
        self.hang_after = float("inf")
        self.drop_after = float("inf")
        self.carried = 0
        self._turn = threading.Lock()
        self._closed = threading.Event()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = port_of(self._listener)
        self._sockets = [self._listener]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far = socket.create_connection(("127.0.0.1", self._server_port))
                self._sockets += [near, far]
                for direction in ((near, far), (far, near)):
                    threading.Thread(target=self._carry, args=direction, daemon=True).start()

    def _carry(self, source, target):
        carried_here = 0
        with suppress(OSError):
            while carried_here < self.drop_after:
                data = source.recv(16_384)
                if not data:
                    break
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


def raw(bucket):
    """A client that reads and writes a remote's keys as they are."""
    from obstore.store import from_url

    return from_url(bucket, client_options={"allow_http": True})
