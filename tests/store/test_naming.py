"""`./runs/a`, `runs/a/` and paths, wherever a name is taken."""

import shutil
from pathlib import Path

import pytest
from helpers import cli, contents, put, read, repository, write
from stored_runs import snapshot

from runstow.store import InputError, NotFoundError, Store
from runstow.watcher import watches

ALL = ["lab/a", "lab/a/model.bin", "lab/ab"]


@pytest.fixture
def runs(store, tmp_path):
    """The directory `data/runs`, watched as `lab`, with two snapshots of its run `a`."""
    top = tmp_path / "data/runs"
    for step in (1, 2):
        write(top / "a/final/weights", f"step {step}")
        snapshot(top / "a", "lab/a", meta={"step": step})
    put(store, b"model", "lab/a/model.bin")
    write(top / "ab/notes", "other")
    snapshot(top / "ab", "lab/ab")
    watches.record(repository(store), [watches.parse(f"lab={top}")])
    return top


def names(store, prefix=""):
    return [entry.ref for entry in store.ls(prefix)]


@pytest.mark.parametrize(
    "typed",
    ["./lab/a", "lab/a/", "./lab/./a/", "data/runs/a", "./data/runs/a/", "{}/a", "~/runs/a"],
)
def test_each_spelling_in_each_call(store, runs, typed, monkeypatch):
    monkeypatch.setenv("HOME", str(runs.parent))
    name = typed.format(runs)
    assert store.hash(name) == store.hash("lab/a")
    assert store.log(name) == store.log("lab/a")
    assert read(store, f"{name}@{{step=1}}//final/weights") == b"step 1"
    assert read(store, f"{name}//final/weights") == b"step 2"
    assert read(store, f"{name.rstrip('/')}/final/weights@{{1}}") == b"step 1"
    assert store.diff(f"{name}@{{1}}", name) == store.diff("lab/a@{1}", "lab/a") != []
    assert [usage.name for usage in store.du(name)] == ["lab/a"]
    assert contents(store.restore(name, "new").path / "final") == contents(runs / "a/final")
    assert (store.restore(f"{name}@{{1}}", "old").path / "final/weights").read_text() == "step 1"
    assert "lab/a/model.bin" in names(store, name)


def test_paths_start_at_the_current_directory(store, runs, monkeypatch):
    monkeypatch.chdir(runs / "a")
    assert store.hash(".") == store.hash(runs / "a") == store.hash("lab/a")
    assert store.hash("../ab") == store.hash("lab/ab")
    assert read(store, "final/weights") == b"step 2"
    assert read(store, "model.bin") == b"model"
    assert names(store, ".") == ["lab/a/model.bin"]
    assert names(store, "..") == ALL
    assert cli("resolve", "--hash", ".@{1}").out.strip() == store.hash("lab/a@{1}")


def test_a_deleted_run_is_restored_by_its_path(store, runs, monkeypatch):
    monkeypatch.chdir(runs)
    shutil.rmtree("a")
    store.restore("a")
    assert Path("a/final/weights").read_text() == "step 2"


def test_a_directory_of_run_has_the_name_of_its_snapshots(store, tmp_path):
    write("out/final/weights", "w")
    snapshot(tmp_path / "out", "gpt")
    store.tag("paper", "gpt")
    assert store.log("./out") == store.log("out") == store.log("gpt")
    shutil.rmtree("out")
    assert read(store, f"{tmp_path}/out/final/weights") == b"w"
    store.rm("./out", recursive=True)
    assert names(store) == ["paper"]


def test_a_symlink_is_followed_only_from_outside(store, runs):
    Path("link").symlink_to(runs)
    assert names(store, "./link") == ALL
    assert store.hash("link/a") == store.hash("lab/a")
    (runs / "latest").symlink_to("a")
    with pytest.raises(NotFoundError, match="lab/latest"):
        store.rm(f"{runs}/latest/", recursive=True)
    assert names(store) == ALL


def test_a_ref_wins_over_a_path(store, runs, monkeypatch):
    monkeypatch.chdir(runs)
    put(store, b"by hand", "a")
    assert read(store, "a") == read(store, "a/") == b"by hand"
    with pytest.raises(NotFoundError, match="a has no entry"):
        store.hash("a@{1}")
    store.rm("a")
    with pytest.raises(NotFoundError, match="was removed"):
        store.hash("a")
    with pytest.raises(NotFoundError):
        store.rm("a", recursive=True)
    assert names(store) == ALL


def test_a_path_is_never_taken_for_another_projects_run(store, runs, tmp_path, monkeypatch):
    theirs = write(tmp_path / "elsewhere/runs/a/final/weights", "stored")
    snapshot(tmp_path / "elsewhere/runs/a", "runs/a")
    theirs.write_text("edited")
    monkeypatch.chdir(runs.parent)
    for call in (store.hash, store.log, store.ls, lambda name: store.restore(name, force=True)):
        with pytest.raises(InputError, match="write runs/a for the ref of that name, or lab/a"):
            call("./runs/a")
    assert theirs.read_text() == "edited"


def test_a_ref_on_the_remote_wins_too(store, runs, tmp_path, monkeypatch):
    hub = Store(tmp_path / "hub")
    for name in ("a", "ab"):
        put(hub, b"remote", name)
    monkeypatch.chdir(runs)
    here = Store(store.path, remote=str(hub.path))
    assert [entry.ref for entry in here.log("a")] == ["a"]
    assert here.restore("ab", tmp_path / "got").path.read_bytes() == b"remote"


def test_a_prefix_keeps_its_meaning(store, runs, monkeypatch):
    monkeypatch.chdir(runs)
    assert names(store, "lab/a") == names(store, "./lab/a") == ALL
    assert names(store, "lab/a/") == names(store, "./lab/a/") == ["lab/a/model.bin"]
    assert names(store, "./la/") == []
    put(store, b"x", "lab/abc")
    assert names(store, "lab/ab/") == names(store, "./ab/") == ["lab/ab"]
    put(store, b"x", "apple")
    assert names(store, "a") == ["apple"]


def test_a_new_name_is_a_path_only_if_it_is_written_as_one(store, runs, monkeypatch):
    put(store, b"x", "./notes/")
    monkeypatch.chdir(runs / "a")
    put(store, b"x", "final")
    put(store, b"x", "./extra")
    store.tag("best/", ".")
    store.tag(f"{runs}/best", "./final/weights")
    assert set(names(store)) - set(ALL) == {"notes", "final", "lab/a/extra", "best", "lab/best"}


def test_rm_and_gc_take_a_path(store, runs):
    store.gc("./data/runs/a/", keep_last=1)
    assert [entry.expired for entry in store.log("lab/a")] == [False, True]
    store.rm(runs / "a/model.bin")
    assert names(store) == ["lab/a", "lab/ab"]
    store.rm("./data/runs/a/", recursive=True)
    assert names(store) == ["lab/ab"]


def test_rm_and_gc_never_guess(store, runs, monkeypatch):
    def assert_nothing_changed():
        assert set(ALL) <= set(names(store))
        assert not any(entry.expired for entry in store.log("lab/a"))

    for outside in (".", "./", "/", "..", "./data", str(runs.parent)):
        with pytest.raises((InputError, NotFoundError), match=r"not a ref name|no ref is at"):
            store.rm(outside, recursive=True)
        with pytest.warns(UserWarning, match="no ref is at or below"):
            store.gc(outside, keep_last=1)
    for empty_variable in ("lab//", f"{runs}//"):
        with pytest.raises(InputError, match="not a ref name"):
            store.rm(empty_variable, recursive=True)
    assert_nothing_changed()

    monkeypatch.chdir(runs)
    with pytest.warns(UserWarning, match="write lab/a"), pytest.raises(NotFoundError):
        store.rm("a", recursive=True)
    with pytest.warns(UserWarning, match=r"write lab/a|no ref is at or below"):
        store.gc("a/", keep_last=1)
    put(store, b"by hand", "a")
    with pytest.raises(InputError, match="write a for the ref of that name, or lab/a for the path"):
        store.rm("./a", recursive=True)
    with pytest.raises(InputError, match="ambiguous"):
        store.gc("./a", keep_last=1)
    assert_nothing_changed()
    assert read(store, "a") == b"by hand"


def test_push_and_pull_take_a_path(store, runs, tmp_path):
    hub = Store(tmp_path / "hub")
    store.push(str(hub.path), "./data/runs/ab/")
    assert names(hub) == ["lab/ab"]
    other = Store(tmp_path / "other")
    other.pull(str(hub.path), "./lab/ab")
    assert names(other) == ["lab/ab"]


def test_a_path_without_a_name_is_explained(store, runs):
    for call in (store.hash, store.log, store.ls, store.restore):
        with pytest.raises(InputError, match="nor a path in a watch or in a stored run"):
            call(str(runs.parent))


@pytest.mark.parametrize("typed", ["lab/a/", "./data/runs/a/"])
def test_a_slash_sends_a_run_with_its_snapshots_and_no_neighbour(store, runs, tmp_path, typed):
    one, whole, other = (Store(tmp_path / name) for name in ("one", "whole", "other"))
    store.push(str(one.path), typed)
    store.push(str(whole.path))
    other.pull(str(whole.path), "lab/a/")
    assert names(one) == names(other) == ["lab/a", "lab/a/model.bin"]
