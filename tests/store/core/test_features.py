"""A feature is declared wherever its first piece goes, and an unknown one is refused by name."""

import json
import os

import packed_stores
import pytest
from helpers import put, repository, write
from packed_stores import FEATURE, assert_reads_back, declared
from scenes import weights

from runstow.store import ConflictError, InputError, Store
from runstow.store.core import checksums
from runstow.store.remotes.bucket_client import BucketClient
from runstow.store.system.clock import SYSTEM_CLOCK
from runstow.watcher.agent.reports import AgentReports


def _put_version(store, number):
    put(store, weights(0, 30_000)[:-4] + bytes([number] * 4), "r")


def test_the_first_difference_declares_it_and_the_rest_of_the_header_stays(store):
    store.init(shared=True)
    _put_version(store, 0)
    store.pack(everything=True)
    header = store.path / "store.json"
    before = json.loads(header.read_text())
    mode = header.stat().st_mode
    assert before["features"] == []
    _put_version(store, 1)
    store.pack(everything=True)
    assert json.loads(header.read_text()) == before | {"features": [FEATURE]}
    assert header.stat().st_mode == mode


def test_a_lost_header_comes_back_with_its_features(store):
    packed_stores.copy_fixture(store.path)
    os.unlink(store.path / "store.json")
    assert_reads_back(store, "integers")
    assert declared(store) == [FEATURE]


def test_a_running_process_refuses_a_later_feature_and_calls_nothing_damaged(store):
    _put_version(store, 0)
    _put_version(store, 1)
    store.pack(everything=True)
    for path in store.path.glob("pieces/*/*"):
        blocks, index = packed_stores.split_piece(path)
        del index["sum"]
        line = checksums.encode(index | {"v": "later"})
        path.unlink()
        write(path, blocks + line + len(line).to_bytes(8, "little"))
    write(store.path / "repairs/feature-later.jsonl", checksums.encode({"v": "later"}))
    for call in (lambda: store.verify(repair=True), store.gc, lambda: store.resolve("r")):
        with pytest.raises(InputError, match="'later'; upgrade runstow"):
            call()
    assert not (store.path / "quarantine").exists()


def test_it_waits_until_an_agent_of_version_0_1_has_gone(store):
    packed_stores.make_store_of_version_0_1(store)
    reports = AgentReports(repository().open())
    reports.write("old", {"pid": 7, "host": "node-a"})
    reports.write("new", {"pid": 8, "host": "node-b", "version": None})
    with reports.alive_as("new"):
        with reports.alive_as("old"), pytest.raises(ConflictError, match="pid 7 on node-a"):
            store.pack()
        assert declared(store) == []
        assert packed_stores.versions_of_differences(store) == {1}
        store.pack()
    assert declared(store) == [FEATURE]


def test_a_store_declares_it_when_it_is_pushed_or_pulls_such_a_piece(store):
    packed_stores.copy_fixture(store.path)
    hub, other = Store("hub"), Store("other")
    for ref, features in (("xor", []), ("integers", [FEATURE])):
        store.push(hub.path, ref)
        other.pull(hub.path)
        assert declared(hub) == declared(other) == features
        assert_reads_back(other, ref)


def test_a_bucket_declares_it_before_the_piece_and_refuses_an_unknown_one(
    store, bucket, monkeypatch
):
    packed_stores.copy_fixture(store.path)
    client = BucketClient(bucket, SYSTEM_CLOCK)
    store.push(bucket, "xor")
    assert not list(client.list_folder("features"))
    sent = []
    real_put = BucketClient.put

    def put_and_note(self, path, *arguments):
        real_put(self, path, *arguments)
        sent.append(path)

    monkeypatch.setattr(BucketClient, "put", put_and_note)
    store.push(bucket)
    first_difference = next(path for path in sent if path.startswith("pieces/") and "." in path)
    assert sent.index(f"features/{FEATURE}") < sent.index(first_difference)
    other = Store("other")
    other.pull(bucket)
    assert declared(other) == [FEATURE]
    assert_reads_back(other, "integers")
    client.put("features/later", [], 0)
    with pytest.raises(InputError, match=r"needs features \['later'\]; upgrade runstow"):
        other.pull(bucket)
