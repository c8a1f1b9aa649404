"""Making a store, and opening one that has lost its header."""

import errno
import json
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import faults
import pytest
from helpers import cli, contents, put, read, write

from runstow.store import InputError, NotFoundError, Store
from runstow.store.core import locking, opening
from runstow.store.core.caches import Cache
from runstow.store.core.root import Root
from runstow.store.system import disk, progress


def test_threads_that_share_a_root_make_one_store(in_memory):
    for number in range(40):
        store, start = Store(in_memory / str(number)), threading.Barrier(6)

        def work(index, store=store, start=start):
            start.wait()
            Cache[Any](store._root, "push").write({"url": "s3://b"})
            put(store, b"x", f"r{index}")

        with ThreadPoolExecutor(6) as pool:
            list(pool.map(work, range(6)))
        identity = json.loads((store.path / "store.json").read_bytes())["id"]
        assert [entry.to_json()["store"] for entry in store.ls()] == [identity] * 6


def test_nothing_is_written_before_the_store_exists_or_after_it_is_gone(store):
    Cache[Any](store._root, "push").write({})
    with pytest.raises(NotFoundError):
        locking.lock(store._root, "gc")
    assert not store.path.exists()
    store.init()
    shutil.rmtree(store.path)
    Cache[Any](store._root, "push").write({})
    with pytest.raises(NotFoundError, match="gone"):
        locking.lock(store._root, "gc")
    assert not store.path.exists()


def test_a_stop_during_creation_leaves_a_whole_store(store):
    def stop(_):
        raise progress.Stopped

    with suppress(progress.Stopped), progress.listening(stop):
        store.init()
    assert (store.path / "store.json").exists()


@pytest.mark.parametrize("shared", [False, True])
def test_creation_can_be_killed_at_any_step(in_memory, shared):
    path = in_memory / "store"

    def check(_):
        with suppress(NotFoundError):
            assert Store(path).ls() == []
        Store(path).init(shared=shared)
        assert opening.open_store(Root(str(path))).shared == shared
        assert read(Store(path), put(Store(path), b"x")) == b"x"

    faults.sweep(in_memory, lambda: None, lambda: Store(path).init(shared=shared), check)


@pytest.mark.parametrize("command", ["ls", "status", "verify", "gc", "init"])
@pytest.mark.parametrize("has_folders", [True, False])
def test_a_store_whose_cache_came_before_its_header_opens(store, command, has_folders):
    store.init()
    Cache[Any](store._root, "push").write({"url": "file:///hub", "behind_since": 1.0})
    for name in ("store.json", "cache/names-complete"):
        os.unlink(store.path / name)
    if not has_folders:
        for name in set(os.listdir(store.path)) - {"cache"}:
            disk.remove(str(store.path / name))
    cli(command)
    assert (store.path / "store.json").exists()


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("is_writer", [False, True])
def test_a_store_without_its_header_keeps_its_id_and_content(store, shared, is_writer):
    store.init(shared=shared)
    store.put(write("d/f", b"x").parent, "deep/tree")
    store.resolve("deep/tree")
    header = (store.path / "store.json").read_bytes()
    os.unlink(store.path / "store.json")
    if is_writer:
        put(Store(), b"y", "r")
    assert read(Store(), "deep/tree//f") == b"x"
    assert (store.path / "store.json").read_bytes() == header
    assert Store().verify().is_sound


def test_a_reader_that_cannot_write_the_header_still_reads(store, monkeypatch):
    put(store, b"x", "r")
    os.unlink(store.path / "store.json")

    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(disk, "new_file", refuse)
    assert read(Store(), "r") == b"x"


@pytest.mark.parametrize(
    "name", ["notes", "tmp/notes", "cache/files/x", "cache/x", "refs/a.jsonl", "blobs/ab/x", "tmp"]
)
def test_someone_elses_directory_is_refused_and_left_alone(store, name):
    write(store.path / name, '{"store": "abc"}\n')
    before = contents(store.path)
    with pytest.raises(InputError, match="not empty"):
        store.init()
    with pytest.raises(NotFoundError):
        store.ls()
    assert contents(store.path) == before


def test_a_stray_cache_does_not_make_someones_directory_a_store(store):
    store.init()
    write(store.path / "tmp/notes.txt", "precious")
    os.unlink(store.path / "store.json")
    with pytest.raises(InputError, match="not empty"):
        Store().init()
