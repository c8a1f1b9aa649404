"""`ls`, `which` and `status` answer from cached summaries, and always as the logs would."""

import json
import os
import random
import shutil
import warnings

import pytest
import scenes
from helpers import ShiftedClock, age, put, recover, repository, rot, write

from runstow.store import Store, api
from runstow.store.core import caches
from runstow.store.history import heads, records, refs, runs, search, summaries
from runstow.store.history.overview import Overview
from runstow.store.maintenance import usage
from runstow.store.repository import Repository
from runstow.watcher.agent import status

PREFIXES = ["", "run", "run/", "run/a/", "run/a/1", "odd%", "/"]


@pytest.fixture(autouse=True)
def small_groups(monkeypatch):
    """Even a few logs are split into groups, and each group is cached at once."""
    monkeypatch.setattr(summaries, "_LOGS_PER_GROUP", 4)
    monkeypatch.setattr(summaries, "_MIN_CACHED_BYTES", 0)
    monkeypatch.setattr(usage, "_MIN_CACHED_FOLDERS", 0)
    monkeypatch.setattr(caches, "_COARSEST_CTIME_SECONDS", -1)


def answers(store, digests):
    state = status.status(repository(store))
    del state["space"]["free_bytes"]
    with warnings.catch_warnings(record=True, action="always") as caught:
        listings = [
            [entry.to_json() for entry in store.ls(prefix, unnamed=True)] for prefix in PREFIXES
        ]
    holders = [[holder.spec for holder in store.which(digest)] for digest in digests]
    return state, listings, sorted(str(warning.message) for warning in caught), holders


def answers_from_all_logs(store, digests):
    root = api.root_of(store)

    def overview(_repository, _pick):
        moves = [move for ref in refs.each(root, pins=True) for move in ref.moves()]
        entry_bytes = sum(move.size or 0 for move in moves if not move.expired)
        return Overview(runs.stored_runs(root), entry_bytes)

    def holders_of(root, digest):
        return [holder for _, holder in search.holders(root, {digest, "0" * 64})]

    def listed(root, pattern, pins):
        return [], heads.matching(root, pattern, pins=pins)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Repository, "overview", overview)
        patch.setattr(usage, "_stored_bytes_from_cache", usage.stored_bytes)
        patch.setattr(search, "holders_of", holders_of)
        patch.setattr(heads, "listed", listed)
        return answers(store, digests)


def fill_runs(store, run):
    for name in ("a", "a/inner", "b"):
        for number in range(5):
            age(write(run / name / f"{number}.npy", scenes.npy([number])))
    age(write(run / "b/checkpoints/step_5.npy", scenes.npy([55])))
    recover(run, store)


@pytest.mark.parametrize("seed", range(2))
def test_the_answers_follow_every_change_of_the_logs(store, run, seed):
    chance = random.Random(seed)
    fill_runs(store, run)
    peer = Store("peer")
    names = [entry.ref for entry in store.ls()]
    names += ["top", "odd%/x", "odd%/y", f"{'long' * 70}/x", "run/a/new", "run/b/checkpoints/x"]
    digests = [store.hash("run/a/1.npy"), put(store, b"0"), put(store, b"1", "top")]

    def some_log():
        return chance.choice(sorted((store.path / "refs/run").rglob("*.jsonl")))

    def put_somewhere(target=store):
        meta = chance.choice([{}, {"step": 3}, {"partial": True, "rows": 2**70}])
        put(target, b"%d" % chance.randrange(4), chance.choice(names), meta=meta)

    def pull():
        put_somewhere(peer)
        store.pull("./peer")

    changes = [
        *[put_somewhere] * 4,
        pull,
        pull,
        lambda: put(store, b"a file where a run was", "run/a/inner"),
        lambda: store.rm(chance.choice(store.ls("run/a/")).ref),
        lambda: store.gc(keep_last=1, grace=0),
        lambda: shutil.rmtree(run / "a"),
        lambda: shutil.rmtree(run / "b"),
        lambda: os.unlink(some_log()),
        lambda: shutil.copy(some_log(), store.path / "refs/run/a/copied.jsonl"),
    ]
    chance.shuffle(changes)
    for change in [*changes, lambda: rot(some_log())]:
        answers(store, digests)
        change()
        assert answers(store, digests) == answers_from_all_logs(store, digests)


def test_a_plain_ref_with_the_name_of_a_run_stands_for_none_of_its_neighbours(store, run):
    fill_runs(store, run)
    put(store, b"old", "run/alone/x")
    put(store, b"x", "run/alone/y")
    node = store._find(put(store, b"newest", "source")).node
    repository(store).open().ref("run/alone/y/checkpoints").move("agent", node, {})
    grouped = repository(store).open().overview(lambda some: some[-1:]).runs
    assert [each.name for each in grouped] == [
        each.name for each in runs.stored_runs(api.root_of(store))
    ]


@pytest.fixture
def logs_read(monkeypatch):
    paths = set()
    backward = records.backward
    monkeypatch.setattr(records, "backward", lambda path: paths.add(path) or backward(path))
    return paths


def test_only_the_group_of_a_changed_log_is_read_again(store, logs_read):
    for number in range(40):
        put(store, b"%d" % number, f"flat/{number}")
    answers(store, ["0" * 64])
    put(store, b"new", "flat/new")
    logs_read.clear()
    assert len(store.ls()) == 41 and not store.which("0" * 64)
    assert status.status(repository(store))["space"]["stored_bytes"] == 73
    assert f"{store.path}/refs/flat/new.jsonl" in logs_read and len(logs_read) < 10


def test_a_log_whose_ctime_may_yet_hide_a_change_is_not_cached(store, monkeypatch):
    monkeypatch.setattr(caches, "_COARSEST_CTIME_SECONDS", 60)
    put(store, b"x", "r")
    status.status(repository(store))
    assert not (store.path / "cache/overview").exists()
    status.status(repository(store, ShiftedClock(wall=61)))
    assert os.listdir(store.path / "cache/overview")


@pytest.mark.parametrize("mishap", ["damaged", "not writable"])
def test_the_answers_need_no_cache(store, run, mishap):
    fill_runs(store, run)
    digests = [store.hash("run/a/1.npy")]
    before = json.dumps(answers(store, digests))
    for name in ("tips", "contents", "overview"):
        folder = store.path / "cache" / name
        if mishap == "damaged":
            for path in folder.iterdir():
                rot(path)
        else:
            shutil.rmtree(folder)
            folder.touch()  # Even root can write nothing below a file.
    assert json.dumps(answers(store, digests)) == before
