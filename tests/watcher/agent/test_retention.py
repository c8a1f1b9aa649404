"""What retention keeps of real run directories, as `runstow run` applies it after each save."""

import os
import shutil

import numpy as np
import pytest
from helpers import DAY, ShiftedClock, contents, put, read, recover, repository, write
from safetensors.numpy import save as safetensors_bytes

from runstow.store import ExpiredError, Store, api, pushing
from runstow.store.maintenance.expiry import deleted
from runstow.store.system.source import hash_file
from runstow.watcher import watches
from runstow.watcher.agent.maintenance import Maintenance
from runstow.watcher.agent.retention import Retention
from runstow.watcher.settings import Config, Watch


def weights(number, *, is_nan=False, elements=16):
    values = np.full(elements, number, "f4")
    values[0] = np.nan if is_nan else 0
    return safetensors_bytes({"w": values})


class Job:
    """Saves numbered weights into a directory. Each save's mtime is later than the one before."""

    def __init__(self, folder, store, **settings):
        self.folder = folder
        self.store = store
        self.settings = settings
        self.clock = ShiftedClock()
        self.hashes = {}

    def save(self, name, number, **options):
        path = write(self.folder / name, weights(number, **options))
        self.hashes[number] = hash_file(str(path))
        moment = 1_700_000_000 + len(self.hashes)
        os.utime(path, (moment, moment))
        if name.startswith("checkpoint-"):
            step = path.parent.name.removeprefix("checkpoint-")
            write(path.parent / "config.json", "{}")
            write(path.parent / "trainer_state.json", f'{{"global_step": {step}}}')
        if name[0].isdigit():
            write(path.parent / "_CHECKPOINT_METADATA", "{}")
            write(path.parent / "metrics.json", f'{{"loss": {number}}}')

    def delete(self, name):
        top = self.folder / name.partition("/")[0]
        shutil.rmtree(top) if top.is_dir() else top.unlink(missing_ok=True)

    def store_it(self):
        folder = str(self.folder)
        recover(folder, self.store, clock=self.clock, writer_gone=True, job_folder=folder)

    def maintenance(self, min_free=0, **more):
        watch = Watch(self.folder.name, str(self.folder), **self.settings)
        config = Config([watch], min_free=min_free, scrub_every=0, **more)
        return Maintenance(repository(self.store, self.clock), config)

    def visit(self):
        self.store_it()
        maintenance = self.maintenance()
        maintenance.wind_up()
        assert maintenance.problems() == []

    def train(self, pattern, steps, *, window=2, first_number=0, nan_from=10**9, spare=()):
        """Save at each step, and delete what is then `window` steps old."""
        for step in steps:
            self.save(pattern.format(step), first_number + step, is_nan=step >= nan_from)
            if "{" in pattern and step - window not in spare:
                self.delete(pattern.format(step - window))
            self.visit()

    def kept(self):
        """The numbers of the weights whose bytes the store still has."""
        assert self.store.verify().is_sound
        blobs = {path.name for path in self.store.path.glob("blobs/*/*")}
        return sorted(number for number, digest in self.hashes.items() if digest in blobs)

    def live_snapshots(self):
        return [entry for entry in self.store.log(self.folder.name) if not entry.expired]


@pytest.fixture
def store(in_memory):
    return Store(in_memory / "store")


@pytest.fixture
def job(run, store):
    return Job(run, store)


OWN_REFS = "epoch_{}.safetensors"
SERIES = "checkpoint-{}/model.safetensors"
ONLY_IN_SNAPSHOTS = "model_step{}.bin"
OVERWRITTEN = "ckpt.safetensors"
ROTATED = [OWN_REFS, SERIES, ONLY_IN_SNAPSHOTS, "global_step{}/w.safetensors", "{}/array"]
EVERY_KIND = [OWN_REFS, SERIES, ONLY_IN_SNAPSHOTS, OVERWRITTEN, "ckpt.bin"]


@pytest.mark.parametrize("pattern", ROTATED)
def test_the_store_rotates_with_the_job(job, pattern):
    job.train(pattern, range(1, 9))
    assert job.kept() == [5, 6, 7, 8] and len(job.live_snapshots()) == 3
    assert len(job.store.ls()) <= 4, "refs pile up"


@pytest.mark.parametrize("pattern", ROTATED)
def test_keep_rotated_keeps_them_all(job, pattern):
    job.settings = {"keep_rotated": True, "keep_last": 1}
    job.train(pattern, range(1, 6))
    elsewhere = Job(job.folder.parent / "other", job.store)
    elsewhere.maintenance(max_store_size=1).wind_up()
    assert job.kept() == [1, 2, 3, 4, 5] and len(job.live_snapshots()) == 1
    job.settings = {"keep_last": 1}
    job.visit()
    assert job.kept() == [4, 5]


def test_an_agent_spares_what_a_run_inside_its_watch_keeps(store, run):
    outer = Job(run, store)
    watches.record(repository(store), [Watch("run", str(run))])
    inner = Job(run / "gpt", store)
    kept = Config([Watch("run/gpt", str(inner.folder), keep_rotated=True)], min_free=0)
    Maintenance(repository(store), kept).wind_up()
    for step in range(1, 7):
        inner.save(OWN_REFS.format(step), step)
        inner.delete(OWN_REFS.format(step - 1))
        inner.store_it()
        outer.maintenance().wind_up()
    assert inner.kept() == [1, 2, 3, 4, 5, 6] and store.log("run/gpt")[-1].expired


def test_what_one_process_expired_the_next_one_frees(job):
    job.train("ckpt.bin", [1, 2, 3])
    job.save("ckpt.bin", 4)
    job.store_it()
    config = Config([Watch("run", str(job.folder))])
    Retention(repository(job.store).open(), config, has_remote=lambda: False).expire()
    assert job.kept() == [1, 2, 3, 4]
    job.visit()
    assert job.kept() == [2, 3, 4]


def test_a_rotated_ref_is_hidden_until_the_job_saves_it_again(job, store):
    job.train(OWN_REFS, range(1, 7))
    name = "run/epoch_1.safetensors"
    assert store.ls(name) == [] and store.log(name)[0].expired
    with pytest.raises(ExpiredError):
        store.resolve(name)
    job.save("epoch_1.safetensors", 1)
    job.visit()
    assert read(store, name) == weights(1) and len(store.log(name)) == 2


@pytest.mark.parametrize("pattern", ROTATED)
def test_what_is_still_in_the_directory_stays_and_goes_once_it_is_not(job, pattern):
    job.train(pattern, range(1, 8), window=1, spare=[2])
    assert job.kept() == [2, 5, 6, 7]
    if pattern == SERIES:
        assert job.store.hash("run/checkpoints@{step=2}")
    job.delete(pattern.format(2))
    job.train(pattern, range(8, 11), window=1)
    assert job.kept() == [8, 9, 10]


@pytest.mark.parametrize("pattern", EVERY_KIND)
def test_nan_does_not_push_out_the_last_good_weights(job, pattern):
    job.train(pattern, range(1, 9), window=1, nan_from=3)
    assert job.kept() == [2, 6, 7, 8]
    good = [entry for entry in job.store.which(job.hashes[2]) if not entry.entry.expired]
    assert len(good) == (1 if pattern.endswith(".bin") else 2), "a snapshot, and its own entry"
    job.train(pattern, range(9, 12), window=1)
    assert job.kept() == [9, 10, 11]


@pytest.mark.parametrize("pattern", EVERY_KIND)
@pytest.mark.parametrize("how", ["made anew", "emptied", "another directory"])
def test_an_earlier_experiment_keeps_its_last_checkpoint(job, pattern, how):
    job.train(pattern, range(5, 8), window=1)
    if how == "another directory":
        job.folder = job.folder.parent / "elsewhere/run"
    elif how == "made anew":
        shutil.rmtree(job.folder)
    else:
        job.delete(pattern.format(7))
        write(job.folder / "train.log", "starting")
        job.visit()
    job.train(pattern, range(1, 10), window=1, first_number=100)
    assert job.kept() == [7, 107, 108, 109]


@pytest.mark.parametrize("pattern", [SERIES, OVERWRITTEN])
def test_two_jobs_that_share_a_name_at_once_do_not_pile_up(job, pattern):
    folders = [job.folder, job.folder.parent / "elsewhere/run"]
    for step in range(1, 7):
        for first_number, folder in zip([0, 100], folders, strict=True):
            job.folder = folder
            job.train(pattern, [step], window=1, first_number=first_number)
    assert {6, 106} <= set(job.kept()) <= {5, 6, 104, 105, 106}


@pytest.mark.parametrize("pattern", EVERY_KIND)
def test_a_job_that_moves_with_restore_is_one_experiment(job, pattern):
    for step in range(1, 7):
        job.train(pattern, [step], window=1)
        shutil.rmtree(job.folder)
        job.folder = job.folder.parent.parent / f"{job.folder.parent.name}-node/run"
        job.store.restore("run", job.folder)
    assert job.kept() == [4, 5, 6]


@pytest.mark.parametrize("pattern", [OWN_REFS, SERIES, ONLY_IN_SNAPSHOTS])
def test_a_new_node_expires_what_it_never_fetched_and_loses_nothing(job, pattern, monkeypatch):
    hub = Store(job.store.path.parent / "hub")
    hub.init()
    monkeypatch.setenv("RUNSTOW_REMOTE", str(hub.path))
    for step in range(1, 13):
        if step in (4, 7):
            shutil.rmtree(job.folder)
            job.store = Store(job.store.path.parent / f"node-{step}")
            job.store.restore("run", job.folder)
        job.delete(f"shard-{step - 1}")
        write(job.folder / f"shard-{step}", f"shard {step}")
        job.train(pattern, [step], window=1)
    assert job.kept() == [10, 11, 12] and len(job.live_snapshots()) == 3
    hub.gc(grace=0)
    assert hub.verify().is_sound and all(map(hub.resolve, job.hashes.values()))
    assert read(job.store, "run/shard-6") == b"shard 6"


@pytest.mark.parametrize("pattern", [OVERWRITTEN, ONLY_IN_SNAPSHOTS])
def test_going_back_to_an_older_snapshot_keeps_the_newest(job, pattern):
    job.train(pattern, range(1, 4), window=1)
    shutil.rmtree(job.folder)
    job.store.restore("run", at=job.live_snapshots()[-1].time.isoformat())
    job.train(pattern, range(2, 8), window=1, first_number=100)
    assert job.kept() == [3, 105, 106, 107]


def test_a_deleted_run_keeps_its_last_snapshot_however_short_the_space(job, store):
    job.train(OWN_REFS, range(1, 6), window=9)
    write(job.folder / "notes", "whole")
    job.visit()
    wanted = contents(job.folder)
    shutil.rmtree(job.folder)
    job.maintenance(min_free=10**18).wind_up()
    assert len(job.live_snapshots()) == 1 and len(store.ls("run/epoch")) == 5
    store.restore("run")
    assert contents(job.folder) == wanted


@pytest.mark.parametrize("pattern", [*EVERY_KIND, "ckpt/model.bin"])
def test_a_growing_log_neither_pushes_checkpoints_out_nor_piles_up(job, pattern):
    log = job.folder / os.path.dirname(pattern.replace(SERIES, "")) / "train.log"
    for step in range(1, 5):
        job.train(pattern, [step], window=1)
        for line in range(4):
            write(log, "line\n" * (4 * step + line))
            job.visit()
    assert job.kept() == [2, 3, 4] and len(job.live_snapshots()) == 5


def test_a_best_model_that_seldom_changes_keeps_no_snapshots_of_long_ago(job):
    for step in range(1, 10):
        if step in (1, 4):
            job.save("best.bin", 100 + step)
        job.train("last.bin", [step])
    assert job.kept() == [7, 8, 9, 104]


def test_keep_daily_keeps_the_last_of_each_day(job):
    job.settings = {"keep_last": 1, "keep_daily": 3}
    job.clock.wall = DAY / 2 - job.clock.now() % DAY + DAY
    for day in range(5):
        job.train("ckpt.bin", [2 * day, 2 * day + 1])
        job.clock.pass_time(DAY)
    assert job.kept() == [5, 7, 9]
    job.visit()
    assert job.kept() == [7, 9]


def test_a_snapshot_that_a_person_named_stays(job, store):
    job.train("ckpt.bin", [1])
    store.tag("milestone", "run")
    job.train("ckpt.bin", [2])
    store.put(job.folder, "run")
    job.train("ckpt.bin", range(3, 8))
    job.maintenance(min_free=10**18).wind_up()
    assert job.kept() == [1, 2, 7]


@pytest.mark.parametrize(
    ("pattern", "ref", "is_marked"),
    [
        ("l{}_features.safetensors", "run/l1_features.safetensors", False),
        ("shard-{}.parquet", "run/shard-1.parquet", True),
        ("part{}/table.parquet", "run/part1/table.parquet", True),
        ("model-0000{}-of-00009.bin", "run/model-00001-of-00009.bin", True),
    ],
)
def test_a_deleted_file_that_is_no_rotated_checkpoint_stays(job, store, pattern, ref, is_marked):
    job.train(pattern, range(1, 7), window=1)
    job.maintenance(min_free=10**18).wind_up()
    assert job.kept() == [1, 2, 3, 4, 5, 6] and len(job.live_snapshots()) == 1
    (entry,) = store.log(ref)
    assert entry.to_json().get("deleted", False) == is_marked and read(store, ref) == weights(1)
    store.restore("run", "back")
    assert contents("back") == contents(job.folder)


def test_checkpoints_that_were_all_deleted_were_not_rotated(job, store):
    job.settings = {"keep_last": 1}
    job.save("last.bin", 0)
    job.train("step_{}/w.bin", range(1, 4), window=9)
    for step in range(1, 4):
        job.delete(f"step_{step}")
    job.train("last.bin", [4, 5])
    assert job.kept() == [1, 2, 3, 5] and read(store, "run/step_2//w.bin") == weights(2)


def test_a_file_that_was_moved_ignored_or_removed_by_name_gets_no_entry(job, store):
    job.settings = {"keep_last": 1}
    for number, name in enumerate(["moved.bin", "ignored.bin", "removed.safetensors"]):
        job.save(name, number)
    job.visit()
    (job.folder / "moved.bin").rename(job.folder / "here.bin")
    job.delete("removed.safetensors")
    store.rm("run/removed.safetensors")
    recover(job.folder, store, {"ignore": ("ignored.bin",)}, job_folder=str(job.folder))
    job.maintenance().wind_up()
    assert [entry.ref for entry in store.ls()] == ["run"] and len(job.live_snapshots()) == 1


def test_a_deleted_file_does_not_hide_a_new_one_of_its_name(job, store):
    job.settings = {"keep_last": 1}
    job.train("shard-{}.parquet", [1, 2], window=1)
    job.save("shard-1.parquet", 3)
    job.visit()
    assert read(store, "run/shard-1.parquet") == weights(3) and job.kept() == [1, 2, 3]


def test_very_many_deleted_files_share_one_ref(job, store, monkeypatch):
    monkeypatch.setattr(deleted, "MAX_REFS_AT_ONCE", 1)
    job.settings = {"keep_last": 1}
    for batch in range(4):
        job.delete(f"cache{batch - 1}")
        job.save(f"cache{batch}/a", 2 * batch)
        job.save(f"cache{batch}/b", 2 * batch + 1)
        job.visit()
    assert [entry.ref for entry in store.ls()] == ["run", "run/.deleted"]
    assert job.kept() == list(range(8)) and read(store, "run/.deleted//cache0/b") == weights(1)


def _as_the_release_stored(store, ref, number):
    digest = put(store, weights(number))
    fields = {"source": f"/gone/{ref}", "meta": {"step": number}}
    repository(store).open().ref(ref).move("agent", store._find(digest).node, fields)
    store.rm(digest)


def test_what_the_release_stored_is_neither_rotated_nor_given_back(job, store):
    for number in (1, 2, 3):
        _as_the_release_stored(store, f"run/epoch_{number}.safetensors", number)
        _as_the_release_stored(store, "run/w.safetensors", number)
    job.train(OWN_REFS, range(4, 10), window=1)
    job.maintenance(min_free=10**18, max_store_size=1).wind_up()
    assert job.kept() == [9] and len(store.ls("run/epoch")) == 4
    assert not any(entry.expired for entry in store.log("run/w.safetensors"))
    job.train("w.safetensors", [50])
    assert [entry.expired for entry in store.log("run/w.safetensors")] == [False] * 3 + [True]


def test_upgrading_expires_nothing_however_long_a_ref_is(job, store):
    for number in range(5):
        _as_the_release_stored(store, "run/w.safetensors", number)
    job.train(OWN_REFS, [7])
    assert not any(entry.expired for entry in store.log("run/w.safetensors"))
    job.train("w.safetensors", [50])
    assert [entry.expired for entry in store.log("run/w.safetensors")] == [False] * 3 + [True] * 3


def test_nothing_expires_before_it_is_pushed_however_short_the_space(job, store, tmp_path):
    pushing.choose(repository(store).create(), str(write(tmp_path / "volume", "") / "hub"))
    for step in range(1, 7):
        job.save(OWN_REFS.format(step), step)
        job.save(f"shard-{step}", 100 + step)
        job.delete(OWN_REFS.format(step - 1))
        job.delete(f"shard-{step - 1}")
        job.store_it()
    job.maintenance(min_free=10**18).wind_up()
    assert len(job.kept()) == 12 and len(job.live_snapshots()) == 6
    os.unlink("volume")
    os.mkdir("volume")
    job.visit()
    assert job.kept() == [4, 5, 6, *range(101, 107)]
    hub = Store("volume/hub")
    assert read(hub, "run/shard-1") == weights(101) and hub.verify().is_sound
    assert read(store, "run/epoch_1.safetensors") == weights(1), "it is fetched again"


def test_an_agent_reads_only_the_runs_that_changed(job, store, monkeypatch):
    job.train(SERIES, range(1, 6), window=1, spare=[1])
    for number in range(20):
        _as_the_release_stored(store, f"run/old/{number}.npy", 200 + number)
    maintenance = job.maintenance()
    maintenance.step()
    job.delete("checkpoint-1")
    job.store_it()
    maintenance.note_stored({"run"})
    job.clock.pass_time(700)
    read_logs = []
    history = api.Ref.history
    monkeypatch.setattr(
        api.Ref, "history", lambda ref, *more: read_logs.append(ref.name) or history(ref, *more)
    )
    monkeypatch.setattr("runstow.store.upkeep.Upkeep.collect", lambda _: 0)
    maintenance.step()
    assert not any(name.startswith("run/old") for name in read_logs)
    assert store.log("run/checkpoints")[-1].expired, "though its own ref has not changed"
