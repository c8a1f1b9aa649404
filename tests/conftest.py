import os
import tempfile
from pathlib import Path

import disks
import pytest
import servers

from runstow.store import Store
from runstow.store.system import disk


@pytest.fixture(autouse=True)
def _own_environment(tmp_path, monkeypatch):
    """No test sees the user's store, remote or cloud credentials."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "NOTIFY_", "WATCHDOG_", "RUNSTOW_REMOTE")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("RUNSTOW_STORE", str(tmp_path / "store"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


@pytest.fixture
def run(tmp_path):
    (tmp_path / "run").mkdir()
    return tmp_path / "run"


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="needs the torch extra")


@pytest.fixture
def in_memory():
    """For sweeps of kills and errors, which keep the page cache: there fsync only costs time."""
    folder = Path(tempfile.mkdtemp(dir="/dev/shm"))
    yield folder
    disk.remove(str(folder))


@pytest.fixture(params=["ext4", "xfs"])
def image(request, in_memory, monkeypatch):
    """A small real filesystem, with the store on it."""
    with disks.disk(in_memory, request.param) as made:
        made.kind = request.param
        monkeypatch.setenv("RUNSTOW_STORE", str(made.path / "store"))
        yield made


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    started = servers.Server(tmp_path_factory.mktemp("s3"))
    started.start()
    yield started
    started.stop(patience=0)


@pytest.fixture
def bucket(server, monkeypatch):
    """The URL of an empty remote on the S3 server."""
    for name, value in servers.environment(server.port).items():
        monkeypatch.setenv(name, value)
    return f"s3://bucket/{os.urandom(4).hex()}"
