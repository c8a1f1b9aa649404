import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import scenes
from helpers import (
    DAY,
    RUNSTOW,
    TESTS,
    background,
    cli,
    cli_json,
    contents,
    needs_root,
    object_path,
    put,
    read,
    recover,
    rot,
    undo,
    wait_for,
    write,
)

from runstow.store import DamageError, ExpiredError, Store
from runstow.store.core import batch
from runstow.store.system import disk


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


def test_what_was_resolved_or_removed_lasts_the_grace_period(store, monkeypatch):
    write("d/shard", b"lazy")
    store.put("d", "r")
    view, pinned = store.resolve("r"), put(store, b"pinned")
    put(store, b"newer", "r")
    put(store, b"removed", "gone")
    store.rm("gone")
    store.gc(keep_last=1)
    assert (view / "shard").read_bytes() == b"lazy" and read(store, "gone@{1}") == b"removed"
    later = time.time() + DAY + 9
    monkeypatch.setattr(time, "time", lambda: later)
    assert (
        store.gc().objects_removed == 3 and not view.exists() and read(store, pinned) == b"pinned"
    )
    store.rm(pinned[:8])
    assert store.gc().objects_removed == 1


def test_a_repairs_bytes_are_kept_for_30_days(store, run, monkeypatch):
    scenes.WRECKS["temp_files"](run)
    recover(run, writer_gone=True, ingest=False)
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + 29 * DAY)
    assert store.gc().objects_removed == 0
    monkeypatch.setattr(time, "time", lambda: now + 31 * DAY)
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


def test_verify_names_the_refs_and_heals_from_the_original(store):
    digest = store.put(write("d/sub/f", b"precious"), "file")
    tree = store.put("d", "tree")
    lost = put(store, b"nowhere else", "stream")
    assert "all sound" in cli("verify").out
    rot(object_path(store, digest))
    object_path(store, tree, "trees").unlink()
    object_path(store, lost).unlink()
    found = {p["what"]: (p["state"], p["refs"]) for p in cli_json("verify", code=3)[:-1]}
    assert found == {
        digest: ("damaged", ["file"]),
        tree: ("missing", ["tree"]),
        lost: ("missing", ["stream"]),
    }
    assert cli("verify", "--repair", code=3).out.count("healed") == 2
    assert (
        read(store, "tree//sub/f") == b"precious"
        and len(list(store.path.glob("quarantine/*"))) == 1
    )
    put(store, b"nowhere else", "stream")
    cli("verify")


def test_a_changed_original_heals_nothing(store):
    rot(object_path(store, store.put(write("f", b"first"), "r")))
    write("f", b"later")
    assert [problem.state for problem in store.verify(repair=True).problems] == ["missing"]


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


def test_the_store_of_format_1_opens_whole(store, run):
    fixture = TESTS / "fixtures/format-1"
    shutil.copytree(fixture / "store", store.path)
    assert store.verify().is_sound
    store.gc(grace=0)
    expected = json.loads((fixture / "expected.json").read_text())
    for ref, history in expected.items():
        found = store.log(f"ref:{ref}")
        assert [[e.op, e.hash, e.expired, e.to_json()["meta"]] for e in found] == history
        for index, entry in enumerate(found):
            if entry.hash and not entry.expired and (found[0].hash or not index):
                assert (
                    Store("fresh").put(store.get(entry.hash, f"copy-{len(os.listdir())}"))
                    == entry.hash
                )
    assert [entry.ref for entry in store.ls()] == sorted(
        ref for ref in expected if expected[ref][0][1]
    )
    assert [repair["rule"] for repair in cli_json("repairs")] == ["log-tail"]
    assert store.tensor("weights@{1}", "w").shape == (20_000,)


@pytest.mark.parametrize(
    ("line", "replacement"), [(0, []), (1, []), (1, [b"junk"]), (2, [b"junk"])]
)
def test_a_lost_log_line_is_found_and_there_is_a_way_on(store, line, replacement):
    digests = [put(store, b"%d" % step, "r", meta={"step": step}) for step in range(3)]
    lines = (log := store.path / "refs/r.jsonl").read_bytes().split(b"\n")
    log.write_bytes(b"\n".join([*lines[:line], *replacement, *lines[line + 1 :]]))
    cli("gc", "--grace", "0", code=1)
    if line == 2:
        assert "runstow tag r" in cli("verify", "--repair", code=3).out
        cli("resolve", "r@{0}", code=1)
        store.tag("r", digests[2])
    cli("verify", "--repair"), cli("log", "r"), cli("gc", "--grace", "0")
    assert [read(store, digest) for digest in digests] == [b"0", b"1", b"2"]
    assert store.hash(f"r@{{step={int(line == 0)}}}") == digests[line == 0]


def test_gc_refuses_a_store_without_its_logs(store):
    put(store, b"x", "r")
    (store.path / "refs").rename("away")
    assert "refs is missing" in cli("gc", "--grace", "0", code=1).err


def test_lost_bytes_of_a_repair_are_not_called_healed(store, run):
    scenes.WRECKS["temp_files"](run)
    recover(run, writer_gone=True, ingest=False)
    rot(next(store.path.glob("blobs/*/*")))
    (problem,) = store.verify(repair=True).problems
    assert problem.state == "missing" and "undone" in problem.why


def test_a_rotten_view_is_not_handed_out_after_verify(store):
    for name in "ab":
        put(store, bytes(99_000), name)
        view = store.resolve(name)
    store.pack(everything=True)
    rot(view)
    assert store.verify().is_sound
    assert store.resolve("a").read_bytes() == store.resolve("b").read_bytes() == bytes(99_000)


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
