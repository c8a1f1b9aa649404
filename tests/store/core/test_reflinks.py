import os
import shutil

import disks
import pytest
from helpers import contents, object_path, read, rot, versions, wait_for, write

from runstow.store import DamageError, Store

DATA = os.urandom(3_000_000)


@pytest.fixture
def xfs(in_memory):
    with disks.disk(in_memory, "xfs") as made:
        yield made


@pytest.fixture
def store(xfs):
    write("top/sub/w.bin", DATA)
    write("top/small", b"small").chmod(0o700)
    write("top/empty", b"")
    made = Store(xfs.path / "store")
    made.put("top", "top")
    return made


def test_root_writing_to_a_resolved_path_harms_nothing(xfs, store):
    free_bytes = shutil.disk_usage(xfs.path).free
    file = store.resolve("top//sub/w.bin")
    tree = store.resolve("top")
    assert free_bytes - shutil.disk_usage(xfs.path).free < len(DATA) / 3
    assert (tree / "small").stat().st_mode & 0o777 == 0o500
    with open(file, "r+b") as writer:
        writer.write(b"oops")
    (tree / "sub/w.bin").write_bytes(b"")
    (tree / "small").write_bytes(b"SMALL")
    assert store.resolve("top//sub/w.bin").read_bytes() == DATA
    assert contents(store.resolve("top")) == contents("top")
    assert store.verify().is_sound
    before = versions(tree)
    assert versions(store.resolve("top")) == versions(store.resolve("top", verify=True)) == before


@pytest.mark.parametrize(("spec", "inner"), [("top//sub/w.bin", ""), ("top", "sub/w.bin")])
def test_a_hard_link_that_the_release_made_becomes_a_reflink(store, spec, inner):
    file = store.resolve(spec) / inner
    folder = file.parent.stat()
    file.unlink()
    os.link(object_path(store, store.hash("top//sub/w.bin")), file)
    with open(file, "rb") as reader:
        assert store.resolve(spec) / inner == file
        file.write_bytes(b"oops")
        assert reader.read() == DATA
    assert read(store, "top//sub/w.bin") == DATA
    assert file.parent.stat()[:2] == folder[:2]  # its mode and inode


def test_a_reflink_of_a_rotten_blob_is_refused_until_the_blob_is_healed(store):
    view = store.resolve("top") / "sub/w.bin"
    blob = object_path(store, store.hash("top//sub/w.bin"))
    # Real rot is in the blocks that both share.
    rot(view)
    rot(blob)
    with pytest.raises(DamageError):
        read(store, "top//sub/w.bin")
    with pytest.raises(DamageError):
        store.resolve("top")
    wait_for(lambda: write("tick", b"x").stat().st_ctime_ns > view.stat().st_ctime_ns)
    store.put("top", "top")
    assert contents(store.resolve("top")) == contents("top")


@pytest.mark.parametrize("is_journal_flushed", [False, True])
def test_after_a_power_cut_a_view_is_whole_or_is_made_again(xfs, store, is_journal_flushed):
    path = store.resolve("top")
    if is_journal_flushed:
        with open(xfs.path / "other", "wb") as other:
            os.fsync(other.fileno())
    xfs.cut_power()
    assert path.exists() or not is_journal_flushed
    assert contents(store.resolve("top")) == contents("top")


def test_a_full_disk_still_resolves(xfs, store):
    store.resolve("top//small")
    xfs.fill()
    assert store.resolve("top//sub/w.bin").read_bytes() == DATA
    assert contents(Store(store.path).resolve("top")) == contents("top")


@pytest.mark.parametrize("dry_run", [True, False])
def test_gc_counts_the_blocks_of_a_reflink_once(store, dry_run):
    store.resolve("top")
    store.resolve("top//sub/w.bin")
    assert store.gc(grace=0, dry_run=dry_run).bytes_freed == 0
    store.resolve("top")
    store.rm("top")
    assert len(DATA) < store.gc(grace=0, dry_run=dry_run).bytes_freed < len(DATA) + 1000
