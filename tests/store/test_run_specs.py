"""Names inside a run's snapshot, `du` and `rm -r`."""

import os
import shutil

import pytest
import scenes
from helpers import cli, cli_json, contents, put, read, recover, write
from stored_runs import artifact, snapshot

from runstow.store import InputError, NotFoundError, Store


def train(run, step):
    write(run / f"ckpt_step_{step}.bin", str(step))
    write(run / "final/chat_template.jinja", f"template {step}")
    recover(run)


class TestSpecs:
    def test_a_folder_and_a_file_in_it(self, run, store):
        train(run, 1)
        assert contents(store.resolve("run/final")) == contents(run / "final")
        assert read(store, "run/final/chat_template.jinja") == b"template 1"
        assert read(store, "run/final//chat_template.jinja") == b"template 1"

    def test_a_selector_picks_the_snapshot(self, run, store):
        train(run, 1)
        train(run, 2)
        assert read(store, "run/final/chat_template.jinja@{step=1}") == b"template 1"
        [change] = store.diff("run/final@{1}", "run/final")
        assert "chat_template.jinja" in change.values()

    def test_a_symlink_keeps_its_name(self, run, store):
        (run / "last").symlink_to("ckpt_step_1.bin")
        train(run, 1)
        assert read(store, "run/last") == b"1"

    def test_what_the_snapshot_lacks_is_named(self, run, store):
        train(run, 1)
        with pytest.raises(NotFoundError, match="the snapshot run has no 'final/x'"):
            store.hash("run/final/x")

    def test_a_folder_that_has_since_become_part_of_a_run(self, run, store):
        write(run / "samples/1.png", "1")
        recover(run)
        write(run / "samples/2.png", "2")
        train(run, 1)
        assert sorted(contents(store.resolve("run/samples"))) == ["1.png", "2.png"]

    def test_under_the_spare_name(self, run, store):
        put(store, b"mine", "run")
        train(run, 1)
        assert read(store, "run/final/chat_template.jinja") == b"template 1"

    def test_runs_inside_are_warned_of(self, run, store):
        write(run / "fold_1/ckpt.bin", "x")
        train(run, 1)
        with pytest.warns(UserWarning, match="without 1 folder, such as 'fold_1'"):
            store.resolve("run")

    def test_from_the_remote(self, run, store, tmp_path):
        train(run, 1)
        Store(tmp_path / "hub").init()
        store.push(str(tmp_path / "hub"))
        other = Store(tmp_path / "other", remote=str(tmp_path / "hub"))
        assert read(other, "run/final/chat_template.jinja") == b"template 1"

    def test_a_removed_run_has_no_folders(self, run, store):
        train(run, 1)
        store.rm("run")
        with pytest.raises(NotFoundError, match="no ref 'run/final'"):
            store.hash("run/final")


@pytest.fixture
def sweep(run):
    """Two runs that share 100 kB, and have 200 and 50 kB of their own."""
    shared = os.urandom(100_000)
    for name, size in (("a", 50_000), ("ab", 200_000)):
        write(run / name / "base.bin", shared)
        write(run / name / "epoch_1.safetensors", scenes.weights(size, size // 4))
        write(run / name / "logs/train.log", name)
    recover(run)
    return run


def stored_bytes(store):
    areas = ("blobs", "trees", "packs", "pieces")
    return sum(path.stat().st_size for area in areas for path in (store.path / area).glob("*/*"))


class TestDu:
    def test_it_lists_runs_largest_first(self, sweep):
        rows = cli_json("du")
        sizes = [(row["name"], row["bytes"] // 10**4, row["own_bytes"] // 10**4) for row in rows]
        assert sizes == [("run/ab", 30, 20), ("run/a", 15, 5)]
        assert cli("du", "run/a/").out.splitlines()[1].endswith("kB  run/a")

    @pytest.mark.parametrize("is_packed", [False, True])
    def test_own_bytes_is_what_removing_frees(self, sweep, store, is_packed):
        if is_packed:
            store.pack(everything=True)
            store.gc(grace=0)
        [usage] = store.du("run/ab")
        before = stored_bytes(store)
        store.rm("run/ab", recursive=True)
        store.gc(grace=0)
        assert before - stored_bytes(store) == usage.own_bytes
        assert [each.name for each in store.du()] == ["run/a"]

    def test_what_people_have_put_counts_too(self, store):
        put(store, b"12345", "models/best")
        put(store, b"123")
        assert [(each.name, each.bytes) for each in store.du()] == [("models", 5), ("/", 3)]


class TestRmR:
    def test_it_takes_whole_names_only(self, sweep, store):
        cli("rm", "-r", "run/a/")
        assert {entry.ref.split("/")[1] for entry in store.ls()} == {"ab"}

    def test_the_grace_period_applies(self, sweep, store):
        shutil.rmtree(sweep / "a")
        store.rm("run/a", recursive=True)
        store.gc()
        assert read(store, "run/a@{1}//logs/train.log") == b"a"

    def test_a_part_of_a_run_stays_in_its_snapshots(self, sweep, store):
        with pytest.warns(UserWarning, match="until `runstow rm -r run/a`"):
            store.rm("run/a/logs", recursive=True)

    @pytest.mark.parametrize(("name", "error"), [("", InputError), ("ru", NotFoundError)])
    def test_what_names_nothing_is_refused(self, sweep, store, name, error):
        before = store.ls()
        with pytest.raises(error):
            store.rm(name, recursive=True)
        assert store.ls() == before


def test_a_log_s_own_ref_warns_once_a_snapshot_has_more_of_it(run, store):
    artifact(write(run / "train.log", "1"), "run/train.log")
    snapshot(run, "run")
    assert not cli("cat", "run/train.log").err
    write(run / "train.log", "12")
    snapshot(run, "run")
    with pytest.warns(UserWarning, match="has more of run/train.log, as run//train.log"):
        store.hash("run/train.log")
