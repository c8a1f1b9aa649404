import shutil
import subprocess

import pytest
import scenes
from helpers import (
    DAY,
    RUNSTOW,
    ShiftedClock,
    background,
    cli,
    cli_json,
    object_path,
    put,
    read,
    recover,
    rot,
    undo,
    wait_for,
    write,
)

from runstow.store import DamageError, ExpiredError, Store, api
from runstow.store.core import batch


def _history(store, ref="r", count=4):
    return [put(store, f"{ref} {n}".encode(), ref) for n in range(count)]


def test_keep_last_expires_and_frees(store):
    digests, others = _history(store, "a/r"), _history(store, "ab")
    planned = cli_json("gc", "a", "--keep-last", "2", "--dry-run")[0]
    assert not any(entry.expired for entry in store.log("a/r"))
    assert cli_json("gc", "a", "--keep-last", "2")[0] == planned | {"dry_run": False}
    assert (planned["entries_expired"], planned["bytes_freed"]) == (2, 10)
    assert [object_path(store, d).exists() for d in digests + others] == [False] * 2 + [True] * 6
    assert cli("log", "a/r").out.count("(expired)") == 2
    for spec in ("a/r@{2}", digests[0]):
        with pytest.raises(ExpiredError):
            store.resolve(spec)


def test_either_limit_keeps_and_a_head_never_expires(store):
    _history(store)
    assert store.gc(keep_last=1, keep_within=60).entries_expired == 0
    assert store.gc(keep_within=0).entries_expired == 3 and read(store, "r") == b"r 3"


def test_what_was_resolved_or_removed_lasts_the_grace_period(store):
    write("d/shard", b"lazy")
    store.put("d", "r")
    view, pinned = store.resolve("r"), put(store, b"pinned")
    put(store, b"newer", "r")
    put(store, b"removed", "gone")
    store.rm("gone")
    store.gc(keep_last=1)
    assert (view / "shard").read_bytes() == b"lazy" and read(store, "gone@{1}") == b"removed"
    clock = api.root_of(store).clock = ShiftedClock(wall=DAY + 9)
    assert (
        store.gc().objects_removed == 3 and not view.exists() and read(store, pinned) == b"pinned"
    )
    store.rm(pinned[:8])
    clock.pass_time(DAY + 9)
    assert store.gc().objects_removed == 1


def test_a_repairs_bytes_are_kept_for_30_days(store, run):
    scenes.WRECKS["temp_files"](run)
    recover(run, writer_gone=True, ingest=False)
    clock = api.root_of(store).clock = ShiftedClock(wall=29 * DAY)
    assert store.gc().objects_removed == 0
    clock.pass_time(2 * DAY)
    assert store.gc().objects_removed == 1
    with pytest.raises(ExpiredError):
        undo(run)


def test_a_live_writers_scratch_stays_and_a_dead_ones_goes(store):
    store.init()
    with background(*RUNSTOW, "put", "-", stdin=subprocess.PIPE) as writer:
        writer.stdin.write(bytes(2 << 20))
        wait_for(lambda: any(path.stat().st_size for path in store.path.glob("tmp/*/0")))
        assert store.gc(grace=0).bytes_freed == 0
    assert store.verify().leftovers == 1 and store.gc().bytes_freed >= 1 << 20


def test_a_put_that_counted_on_a_collected_blob_stores_it_again(store, monkeypatch):
    store.rm(store.put(path := write("f", b"x")))
    committed = batch.Batch.committed

    def after_gc(self):
        monkeypatch.setattr(batch.Batch, "committed", committed)
        assert Store().gc(grace=0).objects_removed == 1
        return committed(self)

    monkeypatch.setattr(batch.Batch, "committed", after_gc)
    assert read(store, store.put(path, "r")) == b"x"


@pytest.mark.parametrize("victim", ["refs/t.jsonl", "trees/*/*"])
def test_gc_stops_at_what_it_cannot_read(store, victim):
    write("d/f", b"only copy")
    store.put("d", "t")
    shutil.rmtree("d")
    rot(next(store.path.glob(victim)))
    with pytest.raises(DamageError):
        store.gc(grace=0)
    cli("verify", code=3)
    if store.verify(repair=True).is_sound:
        store.gc(grace=0)
    assert [path.read_bytes() for path in store.path.glob("blobs/*/*")] == [b"only copy"]


def test_gc_refuses_a_store_without_its_logs(store):
    put(store, b"x", "r")
    (store.path / "refs").rename("away")
    assert "refs is missing" in cli("gc", "--grace", "0", code=1).err
