import os
import shutil
from datetime import datetime

import numpy as np
import pytest
from helpers import (
    age,
    bytes_read,
    cli,
    cli_json,
    contents,
    object_path,
    put,
    repository,
    rot,
    undo,
    versions,
    write,
)
from safetensors.numpy import save
from stored_runs import artifact, attributes, snapshot

from runstow.store import (
    ConflictError,
    DamageError,
    ExpiredError,
    InputError,
    NoSpaceError,
    NotFoundError,
    Store,
)
from runstow.store.restoring import replacing
from runstow.store.system import holds


@pytest.fixture
def gpt(tmp_path):
    """A run with something of every kind, which is stored as `runs/gpt`."""
    run = tmp_path / "runs/gpt"
    write(run / "checkpoint-1/weights", "one")
    write(run / "final/config.json", "{}")
    write(run / "final/secret", "key").chmod(0o600)
    write(run / "train.sh", "#!/bin/sh\n").chmod(0o755)
    write(run / "empty.log", "")
    (run / "samples").mkdir(0o750)
    (run / "latest").symlink_to("checkpoint-1")
    age(run)
    snapshot(run, "runs/gpt")
    return run


def test_a_deleted_run_comes_back_with_its_attributes(store, gpt):
    wanted = contents(gpt), attributes(gpt)
    shutil.rmtree(gpt.parent)
    result = store.restore("runs/gpt")
    assert (contents(gpt), attributes(gpt)) == wanted
    assert (result.path, result.files, result.written, result.notes) == (gpt, 6, 6, [])

    before = versions(gpt)
    assert store.restore("runs/gpt/").written == 0
    assert versions(gpt) == before

    with open(gpt / "checkpoint-1/weights", "a") as file:
        file.write("more")
    assert store.verify().is_sound


@pytest.mark.parametrize("part", ["final", "final/secret", "latest", "samples"])
def test_a_part_of_a_run(store, gpt, part):
    wanted = contents(gpt)
    os.rename(gpt / part, "moved")
    assert store.restore(f"runs/gpt/{part}").path == gpt / part
    assert contents(gpt) == wanted


def test_a_file_goes_into_a_folder_or_gets_another_name(store, gpt, run):
    assert store.restore("runs/gpt/train.sh", run).path == run / "train.sh"
    store.restore("runs/gpt/train.sh", run / "other.sh")
    assert contents(run) == dict.fromkeys(["train.sh", "other.sh"], b"#!/bin/sh\n")


def test_a_part_that_later_snapshots_lack_comes_from_the_last_that_had_it(store, gpt):
    wanted = contents(gpt / "final")
    shutil.rmtree(gpt / "final")
    snapshot(gpt, "runs/gpt")
    assert store.restore("runs/gpt").written == 0
    assert "no longer has" in store.restore("runs/gpt/final").notes[0]
    assert contents(gpt / "final") == wanted


@pytest.mark.parametrize("name", ["runs", "runs/a", "runs/a/b", "runs/a/b/w"])
@pytest.mark.parametrize("lines", ["one job", "three runs", "split later", "joined later"])
def test_where_the_lines_between_runs_fall_changes_nothing(store, tmp_path, lines, name):
    top = tmp_path / "runs"

    def as_one():
        snapshot(top, "runs")

    def as_three():
        snapshot(top / "a/b", "runs/a/b", scope="run")
        snapshot(top / "a", "runs/a", scope="run", apart=["b"])
        snapshot(top, "runs", scope="folder", apart=["a"])

    for path in ("x", "old", "a/y", "a/old", "a/b/w", "a/b/old"):
        write(top / path, "first")
    {"split later": as_one, "joined later": as_three}.get(lines, lambda: None)()
    for folder in (top, top / "a", top / "a/b"):
        (folder / "old").unlink()
    write(top / "a/b/w", "second")
    as_one() if lines in ("one job", "joined later") else as_three()

    os.rename(top, tmp_path / "was")
    store.restore(name)
    was = tmp_path / name.replace("runs", "was")
    if was.is_dir():
        assert contents(tmp_path / name) == contents(was)
    else:
        assert contents(top / "a/b") == {"w": b"second"}


def test_as_it_was_and_by_a_tag(store, gpt, tmp_path):
    first = contents(gpt)
    then = datetime.now()
    store.tag("paper", "runs/gpt")
    store.tag("runs/gpt/good", "runs/gpt")
    write(gpt / "checkpoint-2/weights", "two")
    snapshot(gpt, "runs/gpt")

    assert contents(store.restore("runs/gpt", "then", at=then).path) == first
    assert contents(store.restore("runs/gpt@{1}", "by place").path) == first
    assert store.restore("runs/gpt@{1}//final", "in a spec").files == 2
    assert contents(store.restore("paper", "tagged").path) == first
    assert contents(store.restore("paper/final", "part").path) == contents(gpt / "final")
    assert contents(store.restore("runs/gpt", "now", at="0s ago").path) == contents(gpt)
    assert "also has checkpoint-2," in store.restore("runs/gpt", at=then).notes[0]
    with pytest.raises(NotFoundError, match="nothing was stored"):
        store.restore("runs/gpt", "never", at="3h ago")
    with pytest.raises(InputError, match="is not a time"):
        store.restore("runs/gpt", "never", at="tuesday")
    assert not (tmp_path / "never").exists()


def _spoil(run):
    """A difference of each kind that can be in the way."""
    write(run / "train.sh", "edited")
    shutil.rmtree(run / "final")
    write(run / "final", "a file where a folder was")
    (run / "empty.log").unlink()
    write(run / "empty.log/inner", "a folder where a file was")
    (run / "latest").unlink()
    (run / "latest").symlink_to("elsewhere")
    (run / "checkpoint-1/weights").unlink()
    (run / "checkpoint-1/weights").symlink_to("/etc/hostname")
    (run / "samples").rmdir()
    write(run / "extra", "mine")


@pytest.mark.parametrize("actions_per_repair", [2, 1000])
def test_what_differs_is_replaced_only_by_force_and_undo_takes_that_back(
    store, gpt, monkeypatch, actions_per_repair
):
    monkeypatch.setattr(replacing, "_MAX_ACTIONS", actions_per_repair)
    stored = contents(gpt)
    _spoil(gpt)
    spoilt, before = contents(gpt), versions(gpt)
    with pytest.raises(ConflictError, match=r"5 files .* differ \(checkpoint-1/weights, .*--force"):
        store.restore("runs/gpt")
    assert versions(gpt) == before

    assert store.restore("runs/gpt", force=True).replaced == 5
    assert contents(gpt) == stored | {"extra": b"mine"}
    store.gc(grace=0)
    undo(gpt)
    assert contents(gpt) == spoilt


def test_undo_spares_a_restored_folder_that_was_written_to_since(store, gpt):
    shutil.rmtree(gpt / "final")
    write(gpt / "train.sh", "edited")
    store.restore("runs/gpt", force=True)
    write(gpt / "final/new", "work")
    with pytest.raises(ConflictError, match="final changed after"):
        undo(gpt)


def test_a_restore_that_fails_before_its_first_change_leaves_no_mark(store, gpt):
    (gpt / "train.sh").unlink()
    os.mkfifo(gpt / "train.sh")
    names = os.listdir(gpt)
    with pytest.raises(InputError, match="not a regular file"):
        store.restore("runs/gpt", force=True)
    assert os.listdir(gpt) == names


def test_nothing_is_written_through_a_symlink(store, gpt, run):
    shutil.rmtree(gpt / "final")
    (gpt / "final").symlink_to(run)
    with pytest.raises(ConflictError):
        store.restore("runs/gpt")
    with pytest.raises(InputError, match="through a symlink"):
        store.restore("runs/gpt/final/secret")
    store.restore("runs/gpt", force=True)
    assert not contents(run) and (gpt / "final/secret").exists()


def test_a_run_below_another_entrys_symlink_is_not_written_through_it(store, tmp_path, run):
    write(tmp_path / "inner/file", "x")
    snapshot(tmp_path / "inner", "top/link/inner")
    (tmp_path / "top").mkdir()
    (tmp_path / "top/link").symlink_to(run)
    snapshot(tmp_path / "top", "top", scope="folder")
    assert contents(store.restore("top", "copy").path) == {"link": str(run)}
    assert not contents(run)


@pytest.mark.parametrize("source", ["", "relative", "{}/a/../gpt", "{}/.ssh", "{}/x\0/gpt", 7])
def test_an_odd_source_from_another_store_is_not_followed(store, run, tmp_path, source):
    write(run / "authorized_keys", "x")
    source = source.format(tmp_path) if isinstance(source, str) else source
    snapshot(run, "gpt", Store("hub"), source=source)
    node = Store(store.path, remote=str(tmp_path / "hub"))
    with pytest.raises(InputError, match="runstow restore gpt"):
        node.restore("gpt")
    assert sorted(os.listdir()) == ["hub", "run", "store"]
    assert node.restore("gpt", "here").files == 1


def test_a_live_job_is_left_alone(store, gpt):
    (gpt / "train.sh").unlink()
    with open(gpt / "empty.log", "a"), pytest.raises(ConflictError, match="open for writing"):
        store.restore("runs/gpt", force=True)
    for name in ("runs", "runs/gpt", "runs/gpt/train.sh"):
        hold = holds.hold(str(gpt))
        with pytest.raises(ConflictError, match="a job holds"):
            store.restore(name, force=True)
        os.close(hold)
    assert not (gpt / "train.sh").exists()


def test_the_refs_of_a_run_without_snapshots(store, tmp_path):
    run = tmp_path / "old"
    for step in (90, 10, 20):
        write(run / f"checkpoint-{step}/weights", f"step {step}")
        artifact(run / f"checkpoint-{step}", "old/checkpoints", step=step)
    shutil.rmtree(run / "checkpoint-90")  # of an earlier experiment
    for step in (1, 2):
        path = write(run / f"sub/checkpoints/step_{step}.pt", f"file {step}")
        artifact(path, "old/sub/checkpoints", step=step)
    age(write(run / "metrics.csv", "loss\n"))
    artifact(run / "metrics.csv", "old/metrics.csv")
    put(store, b"a person's", "old/best")
    wanted, mtime_ns = contents(run), (run / "metrics.csv").stat().st_mtime_ns

    shutil.rmtree(run)
    assert "had no snapshot" in store.restore("old").notes[0]
    assert contents(run) == wanted and (run / "metrics.csv").stat().st_mtime_ns == mtime_ns
    assert store.restore("old/checkpoint-10/weights", "w").path.read_bytes() == b"step 10"
    assert store.restore("old/best", "best").path.read_bytes() == b"a person's"


def test_a_deleted_file_is_named_but_not_brought_back(store, run):
    for name in ("l0.npz", "epoch_1.pt", "kept"):
        artifact(write(run / name, name), f"run/{name}")
    (run / "l0.npz").unlink()
    (run / "epoch_1.pt").unlink()
    snapshot(run, "run")
    result = store.restore("run", "copy")
    assert contents(result.path) == {"kept": b"kept"}
    assert len(result.notes) == 1
    assert f"(l0.npz); `runstow get run/l0.npz {result.path}/l0.npz`" in result.notes[0]
    assert store.restore("run/l0.npz").path == run / "l0.npz"


@pytest.mark.parametrize("name", ["checkpoint_{}", "{}"])
def test_a_file_of_a_rotated_step_folder_is_not_named(store, run, name):
    old, new = name.format(1), name.format(2)
    artifact(write(run / old / "model/w.npz", "old"), f"run/{old}/model/w.npz")
    shutil.rmtree(run / old)
    write(run / new / "_CHECKPOINT_METADATA", "{}")
    snapshot(run, "run")
    assert store.restore("run", "copy").notes == []


def test_a_node_without_a_store_fetches_only_what_it_needs(store, gpt, tmp_path):
    old = store.hash("runs/gpt//checkpoint-1/weights")
    write(gpt / "checkpoint-1/weights", "newer")
    snapshot(gpt, "runs/gpt")
    put(store, b"other", "runs/gpt2")
    store.push(str(tmp_path / "hub"))
    wanted = contents(gpt), attributes(gpt)
    shutil.rmtree(gpt)

    node = Store("node", remote=str(tmp_path / "hub"))
    assert node.restore("runs/gpt/final", "part").files == 2
    node.restore("runs/gpt")
    assert (contents(gpt), attributes(gpt)) == wanted
    assert [entry.ref for entry in node.ls()] == ["runs/gpt"]
    assert not object_path(node, old).exists() and node.verify().is_sound

    os.rename("hub", "unplugged")
    with pytest.warns(UserWarning, match="the remote may have newer"):
        assert node.restore("runs/gpt", "offline").files == 6
    with pytest.raises(NotFoundError, match="hub"):
        node.restore("runs/gpt2", "offline")


def test_expired_and_lost_content_names_the_nearest_whole_snapshot(store, run):
    times = []
    for number in range(4):
        write(run / "weights", f"version {number}")
        times.append(snapshot(run, "run"))
    store.gc(keep_last=3, grace=0)
    with pytest.raises(ExpiredError, match=f"has expired.*--at {times[1]}"):
        store.restore("run", "copy", at=times[0])
    object_path(store, store.hash("run//weights")).unlink()
    with pytest.raises(NotFoundError, match=f"weights in run .* not in the store.*--at {times[2]}"):
        store.restore("run", "copy")
    assert not os.path.exists("copy")
    assert contents(store.restore("run", "copy", at=times[2]).path) == {"weights": b"version 2"}


@pytest.mark.parametrize("is_packed", [False, True])
def test_damage_is_never_restored_and_a_remote_makes_up_for_it(store, run, tmp_path, is_packed):
    data = save({"w": np.random.default_rng(0).normal(size=300_000).astype("f4")})
    write(run / "model.safetensors", data)
    snapshot(run, "run")
    store.push(str(tmp_path / "hub"))
    if is_packed:
        store.pack(everything=True)
        assert contents(store.restore("run", "sound").path) == contents(run)
    area = "pieces" if is_packed else "blobs"
    rot(max(store.path.glob(f"{area}/*/*"), key=lambda path: path.stat().st_size))

    with pytest.raises(DamageError):
        store.restore("run", "copy")
    assert not os.path.exists("copy")
    Store(store.path, remote=str(tmp_path / "hub")).restore("run", "copy")
    assert contents(tmp_path / "copy") == contents(run)


def test_a_restored_run_is_known_without_reading_it(store, run):
    write(run / "big", os.urandom(3_000_000))
    snapshot(run, "run")
    shutil.rmtree(run)
    store.restore("run")
    root = repository(store).open()
    assert root.base_of("run", str(run)).move == next(root.snapshots("run")).move
    before = bytes_read()
    store.put(run, "again")
    store.put(run / "big", "alone")
    store.restore("run")
    assert bytes_read() - before < 1_000_000


def test_space_is_checked_first_and_reflinks_need_none(image):
    run = image.path / "run"
    write(run / "big", os.urandom(8_000_000))
    Store().put(run, "run")
    shutil.rmtree(run)
    usage = shutil.disk_usage(image.path)
    with open(image.path / "filler", "wb") as filler:
        os.posix_fallocate(filler.fileno(), 0, usage.free - 4_000_000)
    if image.kind == "xfs":
        assert Store().restore("run").bytes == 8_000_000
    else:
        with pytest.raises(NoSpaceError):
            Store().restore("run")
        assert not run.exists()


def test_the_command(gpt):
    write(gpt / "train.sh", "edited")
    assert "--force" in cli("restore", "runs/gpt", code=1).err
    done = cli("restore", "runs/gpt", "--force")
    assert "1 written" in done.out and f"runstow undo {gpt}" in done.err
    assert "restore runs/gpt: replace 1 file" in cli("repairs", gpt).out
    (result,) = cli_json("restore", "runs", "copy")
    assert (result["files"], result["path"]) == (6, os.path.abspath("copy"))
    assert "runstow ls" in cli("restore", "runs/gp", code=1).err


def test_results_that_were_stored_after_the_last_snapshot_come_back(store, tmp_path):
    run = tmp_path / "runs/gpt"
    kept = {"acts/l0.npy": "old", "data/rows": "1", "data/notes": "n", "train.log": "1"}
    for name, text in kept.items():
        write(run / name, text)
    snapshot(run, "runs/gpt")
    late = {"acts/l0.npy": "new", "acts/l1.npy": "new", "data/rows": "12"}
    unfinished = ["step_2/a.npy", "70/a.npy", "save/model.pt", "save/scheduler.pt", "train.log"]
    for name in [*late, *unfinished]:
        write(run / name, late.get(name, "more"))
    (run / "data/notes").unlink()
    for name in ["acts/l0.npy", "acts/l1.npy", "data", *unfinished]:
        artifact(run / name, f"runs/gpt/{name}")

    def restored(name, folder):
        store.restore(name, tmp_path / folder)
        files = (path for path in (tmp_path / folder).rglob("*") if path.is_file())
        return {str(path.relative_to(tmp_path / folder)): path.read_text() for path in files}

    assert restored("runs/gpt", "all") == kept | late
    assert restored("runs/gpt/acts", "part") == {"l0.npy": "new", "l1.npy": "new"}
    assert restored("runs/gpt@{0}", "exact") == kept


def test_a_path_and_a_bare_symlink_are_explained(store, gpt, tmp_path):
    with pytest.raises(InputError, match="nor a path in a watch or in a stored run"):
        store.restore(str(tmp_path / "elsewhere"))
    [note] = store.restore("runs/gpt/latest", tmp_path / "out").notes
    assert "is a symlink to checkpoint-1" in note
