import pytest
import scenes
from helpers import (
    cli,
    cli_json,
    object_path,
    put,
    read,
    recover,
    rot,
    write,
)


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
