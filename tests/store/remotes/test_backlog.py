"""Unattended pushes cost what has changed, and miss nothing."""

import os
import shutil

import obstore
import pytest
import servers
from helpers import ShiftedClock, cli, contents, object_path, put, read, repository, rot, write

from runstow.store import Store, pushing
from runstow.store.history import recent, records
from runstow.store.pushing import Question
from runstow.store.remotes.bucket_client import BucketClient
from runstow.store.remotes.log_copier import LogCopier

HOUR = 3600


@pytest.fixture(params=["s3", "file"])
def url(request, tmp_path):
    return request.getfixturevalue("bucket") if request.param == "s3" else str(tmp_path / "hub")


@pytest.fixture
def hub(tmp_path):
    return str(tmp_path / "hub")


def pushed_backlog(store, url, refs=4):
    for number in range(refs):
        put(store, b"%d" % number, f"old/{number}")
    backlog = pushing.backlog(repository(store), url)
    assert len(backlog.push(Question()).arrived) == refs
    return backlog


def heads(store):
    return {entry.ref: entry.hash for entry in store.ls()}


def heads_at(url):
    copy = Store(f"copy-{os.urandom(4).hex()}")
    assert not copy.pull(url).problems
    return heads(copy)


def remove_logs(url, folder=""):
    if url.startswith("s3:"):
        client = servers.raw(url)
        for item in obstore.list(client, f"logs/{folder}").collect():
            obstore.delete(client, item["path"])
    else:
        shutil.rmtree(f"{url}/peers/{folder}{'.jsonl' if folder else ''}")


@pytest.mark.parametrize("is_restarted", [False, True])
def test_a_push_reads_only_the_logs_that_changed(store, url, monkeypatch, is_restarted):
    backlog = pushed_backlog(store, url, refs=8)
    if is_restarted:
        backlog = pushing.backlog(repository(store), url)
    assert not backlog.has_changes()
    put(store, b"new", "new")
    looked_at = []
    real_read, real_list = records.backward, BucketClient.list_folder
    with monkeypatch.context() as patch:
        patch.setattr(records, "backward", lambda path: looked_at.append(path) or real_read(path))
        patch.setattr(
            BucketClient,
            "list_folder",
            lambda client, folder: looked_at.append(folder) or real_list(client, folder),
        )
        assert backlog.push(Question()).sent.records == 1
    # The newest record of the push before shows that the remote is still the same.
    assert all("old/7" in path for path in looked_at if "old" in path)
    assert "logs" not in looked_at and not backlog.has_changes()
    assert heads_at(url) == heads(store)


def test_what_other_processes_change_is_pushed(store, hub):
    backlog = pushed_backlog(store, hub)
    peer = Store("peer")
    put(peer, b"theirs", "theirs")
    put(store, b"again", "old/1")
    backlog.push(Question())
    for change in (("rm", "old/0"), ("gc", "--keep-last", "1"), ("pull", "./peer")):
        cli(*change)
        assert backlog.has_changes()
        assert backlog.push(Question()).sent.records == 1
    pin = put(store, b"no ref")
    backlog.push(Question())
    assert heads_at(hub) == heads(store) and read(Store(hub), pin) == b"no ref"


def test_a_scan_finds_what_no_writer_has_noted(store, hub, monkeypatch):
    backlog = pushed_backlog(store, hub)
    monkeypatch.setattr(recent, "note", lambda root, path: None)
    put(store, b"unannounced", "old/0")
    assert not backlog.has_changes()
    assert pushing.backlog(repository(store), hub).has_changes()
    backlog.scan()
    backlog.push(Question())
    assert heads_at(hub) == heads(store)


@pytest.mark.parametrize("mishap", ["removed", "full", "zeros"])
def test_losing_the_notes_loses_no_change(store, hub, monkeypatch, mishap):
    backlog = pushed_backlog(store, hub)
    notes = store.path / "cache/recent"
    if mishap == "full":
        monkeypatch.setattr(recent, "_MAX_BYTES", 1)
    put(store, b"new", "new")
    if mishap == "removed":
        shutil.rmtree(notes.parent)
    if mishap == "zeros":
        notes.write_bytes(notes.read_bytes().replace(b"new", b"\0\0\0"))
    pushing.backlog(repository(store), hub).has_changes()  # Another reader makes the file anew.
    backlog.push(Question())
    assert heads_at(hub) == heads(store)


def test_a_remote_that_was_emptied_gets_everything(store, url):
    backlog = pushed_backlog(store, url)
    remove_logs(url)
    put(store, b"new", "new")
    backlog.push(Question())
    assert heads_at(url) == heads(store)


def test_only_what_was_just_looked_up_is_confirmed(store, url):
    backlog = pushed_backlog(store, url)
    [entry] = store.log("old/0")
    remove_logs(url, "old/0")
    assert not backlog.push(Question()).covers(entry)
    assert backlog.push(Question(["old/0"])).covers(entry)
    assert heads_at(url) == heads(store)


@pytest.mark.parametrize("seconds", [HOUR, -HOUR])
def test_all_refs_are_compared_again_after_an_hour(store, hub, seconds):
    pushed_backlog(store, hub)
    remove_logs(hub, "old/0")
    pushing.backlog(repository(store, ShiftedClock(wall=seconds)), hub).push(Question())
    assert heads_at(hub) == heads(store)


def test_refs_that_were_taken_on_trust_are_compared_even_if_nothing_follows(store, hub):
    pushed_backlog(store, hub)
    clock = ShiftedClock()
    backlog = pushing.backlog(repository(store, clock), hub)
    backlog.push(Question())
    assert not backlog.is_comparison_due()
    clock.pass_time(HOUR)
    assert backlog.is_comparison_due()
    assert len(backlog.push(Question()).arrived) == 4
    clock.pass_time(HOUR)
    assert not backlog.is_comparison_due()


def test_a_ref_that_is_held_back_is_named_by_every_push_until_it_arrives(store, hub):
    backlog = pushed_backlog(store, hub)
    blob = object_path(store, put(store, b"damaged", "damaged"))
    rot(blob)
    for number in range(3):
        put(store, b"more %d" % number, "more")
        assert "damaged is held back" in backlog.push(Question()).problem
        if number == 1:
            backlog = pushing.backlog(repository(store), hub)
    os.unlink(blob)
    put(store, b"damaged", "more")
    assert backlog.push(Question()).problem is None
    assert heads_at(hub) == heads(store)


@pytest.mark.parametrize("is_earlier_pushed", [True, False])
def test_a_bucket_is_asked_only_about_the_new_members_of_a_tree(
    store, bucket, monkeypatch, is_earlier_pushed
):
    for number in range(20):
        write(f"data/{number % 2}/{number}", b"%d" % number)
    backlog = pushed_backlog(store, bucket)
    store.put("data", "data")
    if is_earlier_pushed:
        backlog.push(Question())
    write("data/1/new", b"new")
    store.put("data", "data")
    if not is_earlier_pushed:
        cli("gc", "--keep-last", "1")
    listed = []
    real_list = BucketClient.list_folder
    monkeypatch.setattr(
        BucketClient,
        "list_folder",
        lambda client, folder: listed.append(folder) or real_list(client, folder),
    )
    backlog.push(Question())
    blob_folders = [folder for folder in listed if folder.startswith("blobs/")]
    assert (len(blob_folders) == 1) == is_earlier_pushed
    copy = Store("copy")
    assert not copy.pull(bucket, "data").problems
    assert contents(copy.resolve("data")) == contents("data")


def test_a_remote_that_another_process_began_to_refill_gets_everything(store, url, monkeypatch):
    backlog = pushed_backlog(store, url)
    remove_logs(url)
    real_run = LogCopier.run

    def die_after_the_newest(copier, ours, theirs):
        real_run(copier, {key: ours[key] for key in ours if key.startswith("old/3")}, theirs)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LogCopier, "run", die_after_the_newest)
        pushing.backlog(repository(store), url).push(Question(is_about_all=True))
    backlog.push(Question())
    assert heads_at(url) == heads(store)


def test_a_remote_that_got_only_the_newest_ref_back_by_hand_gets_everything(store, hub):
    backlog = pushed_backlog(store, hub)
    remove_logs(hub)
    store.push(hub, "old/3")
    backlog.push(Question())
    assert heads_at(hub) == heads(store)


def test_a_remote_that_a_peer_has_refilled_gets_everything(store, hub):
    backlog = pushed_backlog(store, hub)
    peer = Store("peer")
    put(peer, b"theirs", "theirs")
    peer.push(hub)
    store.pull(hub)
    backlog.push(Question())
    remove_logs(hub)
    peer.push(hub)
    backlog.push(Question())
    assert heads_at(hub) == heads(store)


def test_a_remote_that_is_set_back_is_noticed_after_the_clock_was_wrong(store, hub):
    backlog = pushed_backlog(store, hub)
    node = store._find("old/0").node
    repository(store, ShiftedClock(wall=HOUR)).open().ref("future").move("put", node, {})
    backlog.push(Question())
    put(store, b"lost", "lost")
    backlog.push(Question())
    remove_logs(hub, "lost")
    backlog.push(Question())
    assert heads_at(hub) == heads(store)


def test_a_ref_that_was_lost_and_is_held_back_is_named_after_a_restart(store, hub):
    backlog = pushed_backlog(store, hub)
    remove_logs(hub, "old/0")
    os.unlink(object_path(Store(hub), store.hash("old/0")))
    rot(object_path(store, store.hash("old/0")))
    assert backlog.push(Question(["old/0"])).problem
    assert pushing.backlog(repository(store), hub).push(Question()).problem
