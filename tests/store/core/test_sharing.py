import os
import sys
import tempfile
from pathlib import Path

import pytest
from helpers import (
    DAY,
    cli,
    contents,
    needs_root,
    put,
    read,
    rot,
    write,
)

from runstow.store import Store
from runstow.store.system import disk


def test_a_default_store_shows_nothing_to_others(store):
    cli("put", write("d/f", b"x").parent, "--ref", "a/b", umask=0)
    cli("resolve", "a/b", umask=0)
    assert all(
        p.is_symlink() or not p.stat().st_mode & 0o077 for p in [store.path, *store.path.rglob("*")]
    )


def _as_user(uid, umask, work):
    if (pid := os.fork()) == 0:
        code = 1
        try:
            os.setgroups([5000])
            os.setgid(uid), os.setuid(uid), os.umask(umask)
            work()
            code = 0
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(code)
    assert os.waitpid(pid, 0)[1] == 0


@needs_root
@pytest.mark.filterwarnings("ignore:.*fork")
def test_two_users_with_different_umasks_share_a_store():
    def use(store, name, other):
        put(store, bytes(100_000), f"team/{name}")
        store.put(top / "data", "team/tree", message="")
        put(store, name.encode(), "team/both")
        assert store.resolve(f"team/{other}").stat().st_size and contents(
            store.resolve("team/tree")
        )
        assert not store.pack(everything=True).problems and store.verify().is_sound
        store.gc(keep_last=1, grace=0 if name == "b" else DAY)

    top = Path(tempfile.mkdtemp())
    try:
        top.chmod(0o755)
        write(top / "data/sub/f", b"x")
        use(Store(top / "warm-up"), "b", "b")  # these users may be unable to import anything
        (top / "store").mkdir()
        os.chown(top / "store", 1001, 5000)
        _as_user(1001, 0o077, lambda: Store(top / "store").init(shared=True))
        for uid, umask, name, other in (
            (1001, 0o077, "a", "a"),
            (1002, 0o027, "b", "a"),
            (1001, 0, "a", "b"),
        ):
            _as_user(uid, umask, lambda n=name, o=other: use(Store(top / "store"), n, o))
        assert len(Store(top / "store").log("team/both")) == 3
    finally:
        disk.remove(str(top))


@needs_root
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("other", [0, 1002], ids=["root in a private store", "a colleague"])
def test_another_user_heals_and_locks_nobody_out(in_memory, other):
    def first():
        Store(path).init(shared=bool(other))
        Store(path).resolve(Store(path).put(in_memory / "f", "r"))

    def second():
        assert Store(path).verify(repair=True).is_sound
        Store(path).resolve(put(Store(path), b"more", "new/ref"))

    def third():
        assert Store(path).resolve("r").read_bytes() == b"good" and read(Store(path), "new/ref")
        put(Store(path), b"again", "new/ref")
        assert Store(path).verify().is_sound and Store(path).gc(keep_last=1, grace=0).bytes_freed

    in_memory.chmod(0o755)
    Store(in_memory / "warm-up").put(write(in_memory / "f", b"good"))
    Store(in_memory / "warm-up").verify(repair=True), Store(in_memory / "warm-up").gc()
    (path := in_memory / "store").mkdir()
    os.chown(path, 1001, 5000)
    _as_user(1001, 0o022, first)
    rot(next(path.glob("blobs/*/*")))
    _as_user(other, 0o022, second)
    _as_user(1001, 0o022, third)
