import errno
import fcntl

import pytest
import scenes
from helpers import put, read, recover

from runstow.store import RunstowError, Store
from runstow.store.system import mounts


def _no_flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")


@pytest.mark.parametrize(
    ("module", "name", "stand_in"),
    [
        (fcntl, "flock", _no_flock),
        (fcntl, "flock", lambda *_: None),
        (mounts, "mount_of", lambda _: mounts.Mount("ext4", frozenset({"localflock"}))),
    ],
    ids=["missing", "grants everyone", "one host only"],
)
def test_without_a_real_flock_writes_are_refused_and_reads_work(
    store, run, monkeypatch, module, name, stand_in
):
    put(store, b"x", "r")
    scenes.WRECKS["glued_tail"](run)
    monkeypatch.setattr(module, name, stand_in)
    for work in (lambda: put(Store(), b"y", "r"), Store().gc, Store().pack):
        with pytest.raises(RunstowError, match="flock"):
            work()
    assert "flock" in recover(run, writer_gone=True)[0].text
    assert read(Store(), "r") == Store().resolve("r").read_bytes() == b"x"
