import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import scenes
import servers
from helpers import (
    RUNSTOW,
    agent,
    background,
    cli,
    cli_json,
    contents,
    object_path,
    put,
    read,
    recover,
    rot,
    wait_for,
    write,
)

from runstow.store import (
    ConflictError,
    DamageError,
    NotFoundError,
    RemoteError,
    Store,
)
from runstow.store.core import checksums
from runstow.store.remotes import keys
from runstow.store.remotes.bucket import Bucket
from runstow.store.system import progress, threads

pytestmark = pytest.mark.xdist_group("s3")


@pytest.fixture(params=["s3", "file"])
def url(request, tmp_path):
    return (
        request.getfixturevalue("bucket")
        if request.param == "s3"
        else f"file://{tmp_path}/shared volume"
    )


def _logs(store):
    return {
        head.ref: [entry.to_json() for entry in store.log(f"ref:{head.ref}")] for head in store.ls()
    }


@pytest.mark.filterwarnings("ignore:the stream was empty")
def test_everything_arrives_once(store, url):
    big = put(store, os.urandom(20_000_000), "big")
    write("d/sub/f", b"x")
    store.put("d", os.fsdecode(b"odd \xff/%2F..#?"), meta={"loss": float("nan")})
    pinned = put(store, b"")
    assert cli_json("push", url)[0]["objects"] == 5 and cli_json("push", url)[0]["objects"] == 0
    assert cli_json("pull", url, "bi", "--store", "b")[0]["objects"] == 1
    other = Store("b")
    assert [entry.hash for entry in other.ls()] == [big]
    assert (other.pull(url).objects, other.pull(url).records) == (4, 0)
    assert _logs(other) == _logs(store) and other.verify().is_sound
    other.gc(grace=0)
    assert read(other, pinned) == b""


def test_a_new_node_fetches_what_it_is_asked_for(store, url):
    for name in ("f", "g"):
        write(f"d/sub/{name}", name)
    store.put("d", "tree")
    digest = store.put(write("w.safetensors", scenes.weights(0)), "weights")
    store.push(url)
    cli("pull", url, "--refs-only", "--store", "b")
    other = Store("b")
    assert (
        _logs(other) == _logs(store)
        and other.verify().is_sound
        and other.gc(grace=0).objects_removed == 0
    )
    assert read(other, "tree//sub/f") == b"f" and len(list(other.path.glob("blobs/*/*"))) == 1
    assert contents(other.resolve("tree")) == contents("d") and other.tensor("weights").size == 64
    assert Store("c", remote=url).resolve(digest[:8]).read_bytes() == scenes.weights(0)
    cli("get", "tree", "copy", "--store", "e", env=os.environ | {"RUNSTOW_REMOTE": url})
    assert contents("copy") == contents("d")
    with pytest.raises(NotFoundError):
        other.resolve("no/such/ref")


def test_packed_content_travels_packed(store, url):
    ramp = np.arange(500_000, dtype="f4")
    for step in range(3):
        put(store, scenes.npy(ramp + (ramp < step)), "r")
    store.pack(everything=True)
    assert store.push(url).bytes < 1e6 and Store("b").pull(url).bytes < 1e6
    assert read(Store("b"), "r@{2}") == scenes.npy(ramp) and not list(Path("b").glob("blobs/*/*"))
    rot(max(Path("b").glob("pieces/*/*"), key=lambda path: path.stat().st_size))
    assert Store("b", remote=url).verify(repair=True).is_sound


def test_a_fork_loses_nothing_and_tag_settles_it(store, url):
    other = Store("b")
    put(store, b"parent", "r")
    store.push(url), other.pull(url)
    ours, theirs = put(store, b"ours", "r"), put(other, b"theirs", "r")
    store.push(url), other.push(url)
    assert "runstow tag r" in cli("pull", url, code=3).err
    assert len(store.log("r")) == 3 and os.uname().nodename[:8] in cli("log", "r").out
    with pytest.raises(ConflictError):
        store.resolve("r")
    store.gc(keep_last=1, grace=0)
    assert read(store, ours) == b"ours"
    store.tag("r", theirs)
    store.push(url)
    assert not other.pull(url).problems and read(other, "r") == b"theirs"


def test_expiry_removes_nothing_from_the_remote(store, url):
    for data in (b"never sent", b"sent", b"head"):
        put(store, data, "r")
        store.gc(keep_last=1, grace=0)
        store.push(url) if data != b"never sent" else None
    assert not Store("b").pull(url).problems and read(Store("b"), "r@{1}") == b"sent"
    assert Store("b").verify().is_sound and read(Store(remote=url), "r@{1}") == b"sent"


def test_damage_goes_neither_way_and_the_remote_heals(store, url):
    digest = put(store, data := os.urandom(9_000_000), "r")
    put(store, b"sound", "other")
    rot(object_path(store, digest))
    assert store.push(url).problems and not Store("b").pull(url).problems
    assert [entry.ref for entry in Store("b").ls()] == ["other"]
    put(store, data, "r")
    store.push(url)
    rot(object_path(store, digest))
    assert Store(remote=url).verify(repair=True).is_sound
    key = f"blobs/{digest[:2]}/{digest}"
    servers.raw(url).put(key, b"forged") if url.startswith("s3") else rot(f"shared volume/{key}")
    assert "damaged" in cli("pull", url, "--store", "b", code=3).err
    with pytest.raises(DamageError):
        Store("c", remote=url).resolve("r")
    assert (
        not object_path(Store("b"), digest).exists()
        and not object_path(Store("c"), digest).exists()
    )


@pytest.mark.parametrize(
    "forged", [{"ref": "../../escape"}, {"ref": "other"}, {"store": "../x"}, {"name": "../x"}]
)
def test_a_remotes_names_write_nothing_outside_the_store(store, bucket, tmp_path, forged):
    put(store, b"x", "r")
    record = json.loads((store.path / "refs/r.jsonl").read_bytes()) | forged
    del record["sum"]
    servers.raw(bucket).put(
        f"logs/{keys.key_of('r')}/abc.{record['time'].replace(':', '-')}.jsonl",
        checksums.encode(
            {"store": "abc"} | record | ({} if "store" in forged else {"store": "abc"})
        ),
    )
    assert Store("b").pull(bucket, refs_only=True).problems
    assert sorted(os.listdir(tmp_path)) == ["b", "store"] and not list(Path("b").glob("peers/**/*"))


def test_a_copied_store_cannot_overwrite_its_twins_history(store, url):
    put(store, b"parent", "r")
    shutil.copytree(store.path, "twin", symlinks=True)
    put(store, b"ours", "r"), put(Store("twin"), b"theirs", "r")
    store.push(url)
    assert "copy" in Store("twin").push(url).problems[0]
    assert read(Store("b", remote=url), "r") == b"ours"


def test_a_node_killed_mid_push_leaves_the_newest_whole_checkpoint(store, run, bucket):
    scenes.trainer_checkpoint(run, 10)
    recover(run)
    store.push(bucket)
    for shard in range(12):
        write(
            scenes.trainer_checkpoint(run, 20) / f"shard{shard}.safetensors",
            scenes.weights(shard, 2_500_000),
        )
    recover(run)
    with background(*RUNSTOW, "push", bucket):
        wait_for(
            lambda: any(item["size"] > 9e6 for item in servers.raw(bucket).list("blobs").collect())
        )
    other = Store("b", remote=bucket)
    assert contents(other.get("run/checkpoints", "resume")) == contents(run / "checkpoint-10")
    assert 0 < store.push(bucket).bytes < 12 * 10_000_000
    other.pull()
    assert contents(other.resolve("run/checkpoints")) == contents(run / "checkpoint-20")


def test_an_interrupted_pull_repeats_no_finished_blob(store, url):
    for number in range(12):
        put(store, os.urandom(5_000_000), f"r{number}")
    store.push(url)

    def interrupt(_):
        if list(Path("b").glob("blobs/*/*")):
            raise progress.Stopped

    with pytest.raises(progress.Stopped), progress.listening(interrupt):
        Store("b").pull(url)
    arrived = len(list(Path("b").glob("blobs/*/*")))
    assert Store("b").ls() == [] and Store("b").pull(url).objects == 12 - arrived


def test_more_than_1000_objects_under_one_prefix(bucket):
    raw, names = servers.raw(bucket), [f"ab{number:062x}" for number in range(1100)]
    list(threads.in_parallel(lambda name: raw.put(f"blobs/ab/{name}", b""), names, 8))
    assert Bucket(bucket).hashes("blobs", "ab") == set(names)


@pytest.mark.skipif(not servers.WEED, reason="needs SeaweedFS, which keeps its data over a restart")
def test_four_nodes_push_one_ref_across_a_restart(server, bucket):
    node = """if True:
        import io, os, subprocess, sys
        from runstow.store import Store
        for n in range(6):
            Store(sys.argv[1]).put(io.BytesIO(os.urandom(9_000_000 if n == 3 else 99)), "r")
            print(flush=True)
            while subprocess.call([*sys.argv[3:], "push", sys.argv[2], "--store", sys.argv[1]]):
                pass
    """
    nodes = [
        subprocess.Popen(
            [RUNSTOW[0], "-c", node, f"n{n}", bucket, *RUNSTOW], stdout=subprocess.PIPE
        )
        for n in range(4)
    ]
    try:
        for _ in range(7):  # into the push of its large file
            nodes[0].stdout.readline()
        server.stop()
        server.start()
        assert [each.wait(200) for each in nodes] == [0] * 4
    finally:
        for each in nodes:
            each.kill()
    Store().pull(bucket)
    assert set(Store().log("r")) == {entry for n in range(4) for entry in Store(f"n{n}").log("r")}
    assert len(Store().log("r")) == 24 and Store().verify().is_sound


def test_the_agent_rides_out_an_outage_and_shows_its_lag(store, run):
    write("volume", "not mounted yet")
    with agent(run, "--config", write("agent.toml", 'remote = "volume/store"')):
        write(run / "w.npy", scenes.npy([1]))
        wait_for(lambda: "pushing fails" in Path("agent.log").read_text())
        assert cli_json("status", code=3)[0]["push"]["lag_seconds"] > 0
        os.unlink("volume")
        os.mkdir("volume")
        wait_for(
            lambda: "works again" in Path("agent.log").read_text() and Store("volume/store").ls()
        )
    assert Path("agent.log").read_text().count("pushing fails") == 1


def test_credentials_appear_in_no_message(store, bucket):
    put(store, b"x", "r")
    assert "hunter2" not in cli("push", "s3://user:hunter2@bucket/x", code=1).err
    assert servers.SECRET not in cli("pull", f"s3://no-such-bucket/{servers.SECRET}", code=1).err


def test_pushing_goes_on_after_a_pushed_line_is_lost(store, url):
    for data in (b"one", b"two"):
        put(store, data, "r")
    store.push(url)
    rot(log := store.path / "refs/r.jsonl", log.stat().st_size - 60)
    store.verify(repair=True)
    put(store, b"three", "r")
    assert not store.push(url).problems and len(Store("b", remote=url).log("r")) == 3


def test_what_was_pushed_plain_heals_its_packs(store, url):
    ramp = np.arange(90_000, dtype="f4")
    for step in range(2):
        put(store, scenes.npy(ramp + (ramp < step)), "r")
    store.push(url), store.pack(everything=True)
    rot(max(store.path.glob("pieces/*/*"), key=lambda path: path.stat().st_size))
    assert Store(remote=url).verify(repair=True).is_sound


@pytest.fixture
def link(server, bucket, monkeypatch):
    """The way to the bucket, at 4 MB/s. A second of silence counts as a hang."""
    made = servers.SlowLink(server.port, 4e6)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{made.port}")
    monkeypatch.setattr("runstow.store.remotes.bucket_client._SILENCE_SECONDS", 1)
    yield made
    made.close()


@pytest.mark.parametrize("size", [8_000_000, 9_000_000], ids=["one request", "multipart"])
def test_a_slow_link_carries_everything_once(store, bucket, link, size):
    put(store, data := os.urandom(size), "r")
    assert not store.push(bucket).problems
    assert read(Store("b", remote=bucket), "r") == data
    assert link.carried < 2.1 * size


def test_a_slow_download_goes_on_after_its_retries_are_over(store, bucket, link):
    link.bytes_per_second = 1e9
    put(store, data := os.urandom(4_000_000), "r")
    store.push(bucket)
    link.bytes_per_second, link.drop_after = 1.5e6, 3_000_000
    assert read(Store("b", remote=bucket), "r") == data


@pytest.mark.parametrize("size", [4_000_000, 40_000_000], ids=["one request", "multipart"])
def test_an_upload_to_a_server_that_hangs_is_given_up(store, bucket, link, size):
    put(store, os.urandom(size), "r")
    link.hang_after, started = 1_000_000, time.monotonic()
    with pytest.raises(RemoteError, match="given up"):
        store.push(bucket)
    assert time.monotonic() - started < 15


def test_a_download_from_a_server_that_hangs_is_given_up(store, bucket, link):
    put(store, os.urandom(2_000_000), "r")
    store.push(bucket)
    link.hang_after, started = 3_000_000, time.monotonic()
    with pytest.raises(RemoteError):
        Store("b").pull(bucket)
    assert time.monotonic() - started < 15


def test_a_slow_upload_can_be_stopped(store, bucket, link):
    put(store, os.urandom(4_000_000), "r")
    link.bytes_per_second = 1e5

    def stop_once_it_is_sending(_):
        if link.carried > 50_000:
            raise progress.Stopped

    with pytest.raises(progress.Stopped), progress.listening(stop_once_it_is_sending):
        store.push(bucket)
    assert link.carried < 2_000_000


def test_a_prefix_that_matches_nothing_is_named(store, url):
    put(store, b"x", "runs/gpt")
    assert "no ref starts with 'runs/gtp'" in cli("push", url, "runs/gtp").err
    assert not cli("push", url, "runs/gp").err
    assert "no ref that starts with 'runs/gtp'" in cli("pull", url, "runs/gtp").err


def test_a_pull_from_an_empty_remote_says_so(store):
    Store("empty").init()
    assert cli("pull", "./empty").err.endswith("has no refs\n")
