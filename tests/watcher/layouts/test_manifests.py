import json
import os
import tracemalloc

import pytest
import scenes
from helpers import age, contents, left, recover, rot, versions, write
from scenes import SHARD, TWINS, chop, lines, shard_rows, twin_rows

from runstow.store.producers import jsonl
from runstow.store.system import progress

A = b'{"a": 1, "in": {"x": "}"}}'
B = '{"a": "雪", "n": NaN, "big": 1180591620717411303424}'.encode()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (A + b"\r\n\r\n" + B + b"\n", None),
        (A + b"\n" + B, A + b"\n" + B + b"\n"),
        (A + b"\r\n" + B[:8], A + b"\r\n"),
        (A + b"\n" + bytes(5000), A + b"\n"),
        (A + b"\n" + B + bytes(9), A + b"\n" + B + b"\n"),
        (A + B + A[:9], A + b"\n" + B + b"\n"),
        (A + B + b"\n\n" + A + b"\n", A + b"\n" + B + b"\n\n" + A + b"\n"),
        (bytes(40) + A + b"\n", A + b"\n"),
        (A[:4] + B + b"\n" + A + b"\n", B + b"\n" + A + b"\n"),
        (A + b"\n" + A[:-1], A + b"\n"),
        ('{"a": "\u2028"}\n'.encode(), None),
    ],
)
def test_line_rules(run, before, after):
    path = write(run / "metrics.jsonl", before)
    age(run)
    assert not left(recover(run))
    assert path.read_bytes() == (after or before)


def test_a_record_glued_to_any_fragment_is_never_misread():
    for end in range(1, len(A)):
        line = jsonl.judge(A[:end] + B + b"\n")
        assert line.problem or line.kept == B + b"\n", end
        assert jsonl.judge(A[:end]).kept == b"", end


@pytest.mark.parametrize(
    ("data", "says"),
    [
        (b"\xef\xbb\xbf" + A + b"\n", "line 1 is damaged: it starts with a byte order mark"),
        (A + b"\n# note\n" + B[:5], "line 2"),
        (A + b'\n{"a": "\xe9"}\n', "not UTF-8"),
        (b"[" * 100_000 + b"\n", "nested"),
    ],
    ids=range(4),
)
def test_other_bad_lines_are_reported(run, data, says):
    path = write(run / "events.jsonl", data)
    age(run)
    (outcome,) = left(recover(run))
    assert says in outcome.text and path.read_bytes() == data


def test_only_append_logs_are_touched(run):
    for name in (
        "prompts.jsonl",
        "eval_manifest.jsonl",
        "a/manifest.jsonl",
        "a/x_manifest.jsonl",
        "manifests/w.jsonl",
    ):
        write(run / name, A)
    age(run)
    recover(run)
    mended = sorted(name for name, data in contents(run).items() if data == A + b"\n")
    assert mended == ["a/manifest.jsonl", "a/x_manifest.jsonl", "manifests/w.jsonl"]


def test_a_tail_is_mended_in_place_and_not_under_a_reader(run):
    path = write(run / "manifest.jsonl", A + b"\n" + B[:9])
    age(run, 600)
    inode = path.stat().st_ino
    with open(path):
        assert [outcome.state for outcome in left(recover(run))] == ["waiting"]
    assert not left(recover(run))
    assert (path.stat().st_ino, path.read_bytes()) == (inode, A + b"\n")


@pytest.mark.parametrize("torn", TWINS)
def test_twins_cut_at_every_byte(in_memory, torn, monkeypatch):
    monkeypatch.setenv("RUNSTOW_STORE", str(in_memory / "store"))
    run = in_memory / "run"
    rows = twin_rows(run)
    whole = lines(rows)
    start = len(lines(rows[:2]))
    for end in range(start, len(whole)):
        write(run / TWINS[0], whole)
        write(run / TWINS[1], whole[:start])
        write(run / torn, whole[:end])
        assert not left(recover(run, writer_gone=True, ingest=False))
        wanted = whole if torn == TWINS[1] or end == len(whole) - 1 else whole[:start]
        assert [(run / name).read_bytes() for name in TWINS] == [wanted] * 2


def test_a_twin_is_completed_unless_a_person_made_it(run):
    rows = twin_rows(run)
    (run / TWINS[1]).unlink()
    age(run)
    recover(run)
    assert (run / TWINS[1]).read_bytes() == lines(rows)
    own = json.dumps(rows[1], indent=None, separators=(",", ":")).encode() + b"\r\n"
    age(write(run / TWINS[1], own), 7 * 3600)
    assert "by hand" in left(recover(run))[0].text
    age(run)
    recover(run)
    assert (run / TWINS[1]).read_bytes() == lines(rows[:1]) + own + lines(rows[2:])
    write(run / TWINS[1], lines(rows[::-1]))
    age(run)
    assert "another order" in left(recover(run))[0].text


def test_separators_are_escaped_in_a_shard(run):
    rows = shard_rows(run, title="a\u2028b\x85")
    age(run)
    recover(run)
    assert list(map(json.loads, (run / SHARD).read_text().splitlines())) == rows


def test_a_damaged_case_takes_its_rows_from_every_shard(run):
    rows = shard_rows(run, worker=0)
    shard_rows(run, worker=1)
    others = shard_rows(run, worker=2, case=1)
    case = run / rows[0]["case_tensor_file"]
    chop(case, 4)
    age(run)
    assert not left(recover(run))
    assert not case.exists()
    assert [path.read_bytes() for path in sorted(run.glob("manifests/*"))] == [
        b"",
        b"",
        lines(others),
    ]


def test_a_dead_worker_is_mended_beside_a_live_one(run):
    rows = shard_rows(run)
    chop(run / SHARD, 7)
    age(run)
    shard_rows(run, worker=1, case=1)
    live = write(run / f"steps/case_000001/.chunk_13.safetensors.tmp.{os.getpid()}", b"half")
    with open(live, "ab"):
        assert [outcome.state for outcome in left(recover(run, writer_gone=True))] == ["running"]
    assert live.exists() and (run / SHARD).read_bytes() == lines(rows[:2])


def test_a_rotted_tensor_is_restored_only_as_that_very_version(run):
    rows = twin_rows(run)
    age(run)
    recover(run)
    before = contents(run)
    rot(run / rows[0]["tensor_file"], 8)
    assert recover(run)[0].rule == "restore" and contents(run) == before
    write(run / rows[0]["tensor_file"], b"")
    recover(run, writer_gone=True)
    assert (run / TWINS[0]).read_bytes() == lines(rows[1:])


def _holed(run, rows):
    data = scenes.weights(0, 40_000)
    os.truncate(write(run / rows[0]["step_tensor_file"], data[:100]), len(data))


def _linked(run, rows):
    (run / "steps").rename(run.parent / "elsewhere")
    (run / "steps").symlink_to(run.parent / "elsewhere")
    write(run / rows[0]["step_tensor_file"], b"")


@pytest.mark.parametrize(
    ("damage", "says"),
    [
        (lambda run, rows: (run / rows[0]["step_tensor_file"]).unlink(), "missing"),
        (_holed, "holes"),
        (_linked, "symlink"),
        (
            lambda run, rows: write(run / "manifests/worker_01.jsonl", lines([rows[0] | {"x": 1}])),
            "differs",
        ),
        (
            lambda run, rows: write(run / SHARD, lines([rows[0] | {"step_tensor_file": "../out"}])),
            "outside",
        ),
    ],
)
def test_rows_that_are_only_reported(run, damage, says):
    write(run.parent / "out", b"")
    damage(run, shard_rows(run))
    age(run)
    before = versions(run)
    (outcome,) = left(recover(run))
    assert says in outcome.text and versions(run) == before


def test_a_snapshot_is_the_dataset_and_reads_only_what_is_new(run, store):
    rows = twin_rows(run, 4)
    for name in TWINS:
        write(run / name, lines(rows[:3]))
    write(run / rows[0]["tensor_file"], scenes.weights(0, 1_000_000))
    recover(run)
    for name in TWINS:
        write(run / name, lines(rows))
    written = []
    with progress.listening(written.append):
        recover(run)
    assert sum(map(abs, written)) < 100_000
    assert [entry.meta["rows"] for entry in store.log("run")] == [4, 3]
    assert store.hash("run") == store.put(run)


def test_a_conflict_between_shards_hides_no_torn_tail(run):
    rows = shard_rows(run)
    path = write(run / "manifests/worker_01.jsonl", lines([rows[0] | {"x": 1}])[:-1])
    assert [outcome.rule for outcome in left(recover(run, writer_gone=True))] == ["conflict"]
    assert path.read_bytes().endswith(b"\n")


def test_a_worker_that_has_moved_on_to_a_new_case_is_alive(run):
    write(run / shard_rows(run)[0]["step_tensor_file"], b"")
    temp = write(run / f"steps/case_000001/.chunk_00.safetensors.tmp.{os.getpid()}", b"half")
    with open(temp, "ab"):
        outcomes = recover(run, writer_gone=True, ingest=False)
    assert {outcome.state for outcome in outcomes} == {"running"}


def test_missing_files_are_counted_once_however_they_are_spelled(run):
    (row,) = shard_rows(run, count=1)
    names = ["steps/gone/a", "./steps/gone/a", "steps/case_000000/b", "steps/gone/a"]
    more = [row | {"chunk_id": 1 + n, "step_tensor_file": name} for n, name in enumerate(names)]
    write(run / SHARD, lines([row, *more]))
    (outcome,) = left(recover(run))
    assert outcome.path.endswith("steps/case_000000/b") and outcome.text.endswith("1 other file")


def test_rows_that_differ_only_in_a_huge_integer_conflict(run):
    (row,) = shard_rows(run, count=1)
    write(run / SHARD, lines([row | {"seed": 2**70}, row | {"seed": 2**70 + 1}]))
    assert [outcome.rule for outcome in left(recover(run))] == ["conflict"]


def test_a_datasets_rows_are_not_held_in_memory(run):
    (row,) = shard_rows(run, count=1)
    more = [row | {"chunk_id": n, "step_tensor_file": f"steps/gone/{n}"} for n in range(30_000)]
    write(run / SHARD, lines(more))
    tracemalloc.start()
    try:
        (outcome,) = left(recover(run, dry_run=True))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert "29,999 other files" in outcome.text and peak_bytes < 4_000_000
