"""Layers on which more than one attempt has worked, and healthy ones that only look like it."""

import json
import os
import random
import shutil
import time

import faults
import jobs
import numpy as np
import pytest
from helpers import DAY, age, cli, contents, left, read, recover, repository, undo, write
from scenes import NPZ, activations, assert_layer, chop, extractors_npz, layer, lines, npy, prompts

from runstow.store import ConflictError, Store
from runstow.store.producers import scratches
from runstow.store.writers import CensusWriter
from runstow.watcher import watches
from runstow.watcher.layouts.census import CensusLayout
from runstow.watcher.recovery.passes import Pass
from runstow.watcher.settings import Mode

USUAL, OTHER, THIRD = "l3_census_raw.tmp", "l3_census_raw_abcdefgh", "l3_census_raw.npz.tmp"


class Extractor:
    """Writes a scratch as the extractor does, by a clock that gives each file its own mtime."""

    def __init__(self, run, name=USUAL):
        self.scratch, self.now = run / name, time.time() - DAY

    def save(self, name, data):
        self.now += 0.05
        os.utime(write(self.scratch / name, data), (self.now, self.now))

    def attempt(self, sizes, journal=None, final=None, last_fields=3, seed=0):
        """One batch for each of `sizes`. Of the last, only `last_fields` fields are written."""
        self.now += 3
        fields, start = activations(sum(sizes), seed), 0
        for number, size in enumerate(sizes):
            names = list(fields)[: last_fields if number == len(sizes) - 1 else None]
            for name in names:
                self.save(f"{name}_batch{number}.npy", npy(fields[name][start : start + size]))
            start += size
        if journal:
            self.save("_metadata.jsonl", lines(journal))
        if final:
            self.save("_metadata.npy", npy(np.frombuffer(json.dumps(final).encode(), "u1")))
        return self


def _repair(run, *, finalize=False, **mode):
    """One pass: that of `recover`, or that of `finalize`, which has the census layout alone."""
    if not finalize:
        return recover(run, writer_gone=True, ingest=False, **mode)
    store = repository()
    census_only = Pass(
        store,
        watches.around(store, str(run)),
        Mode(min_free=0, writer_gone=True, ingest=False, **mode),
        layouts=[CensusLayout(merge_now=True)],
    )
    return list(census_only.run(os.path.realpath(run)))


def _assert_merged(run, rows, **more):
    assert not left(_repair(run))
    assert os.listdir(run) == [NPZ]
    assert_layer(run / NPZ, rows, **more)


def _assert_refused(run, says):
    before = contents(run)
    for finalize in (False, True):
        (outcome,) = left(_repair(run, finalize=finalize))
        assert outcome.state == "attention" and says in outcome.text
    with pytest.raises(ConflictError, match=says):
        CensusWriter(run, 3)
    assert contents(run) == before


def _restamp(paths, seconds_apart):
    """Give the files the mtimes of a copy that took them in this order."""
    start = time.time() - DAY
    for position, path in enumerate(paths):
        moment = start + position * seconds_apart
        os.utime(path, (moment, moment))


def _finish(run, rows, **options):
    """Resume with a writer up to `rows`. Returns the row from which it went on."""
    with CensusWriter(run, 3, **options) as writer:
        start = writer.rows
        if start < rows:
            batch = {name: values[start:] for name, values in activations(rows).items()}
            writer.append(prompts(rows)[start:], batch)
        writer.finish()
    return start


@pytest.mark.parametrize("last_fields", [1, 2, 3])
@pytest.mark.parametrize("retry", [[2], [2] * 3, [2] * 4, [4], [4] * 3, [8], [8] * 2, [8] * 4])
@pytest.mark.parametrize("metadata", ["first final", "first journal", "retry's journal", "both"])
def test_a_retry_over_an_earlier_attempt_is_reported(run, retry, last_fields, metadata):
    extractor = Extractor(run).attempt(
        [4] * 5,
        journal=prompts(20) if metadata == "first journal" else None,
        final=prompts(20) if metadata in ("first final", "both") else None,
    )
    journal = prompts(sum(retry) + 8) if metadata in ("retry's journal", "both") else None
    extractor.attempt(retry, journal, last_fields=last_fields)
    _assert_refused(run, "retry")


def test_three_attempts_are_reported(run):
    extractor = Extractor(run).attempt([8] * 6, prompts(48)).attempt([4] * 4, prompts(30))
    extractor.attempt([2] * 2, prompts(30), last_fields=1)
    _assert_refused(run, "retry")
    assert "retry" in cli("finalize", run, code=3).out


@pytest.mark.parametrize("seconds_apart", [0, 0.001, 2])
@pytest.mark.parametrize("seed", range(4))
def test_a_copy_of_two_attempts_is_known_by_its_sizes(run, seconds_apart, seed):
    scratch = Extractor(run).attempt([4] * 5, final=prompts(20)).attempt([2] * 3).scratch
    paths = sorted(scratch.iterdir())
    if seed:
        random.Random(seed).shuffle(paths)
    _restamp(paths, seconds_apart)
    _assert_refused(run, "retry")


@pytest.mark.parametrize("journal", [None, prompts(12)[::-1]])
def test_an_earlier_attempts_metadata_labels_no_chunk_of_a_retry(run, journal):
    Extractor(run).attempt([4] * 2, final=prompts(8)).attempt([4] * 3, journal, seed=1)
    _assert_refused(run, "older than its chunks")


def test_a_retry_that_wrote_over_every_chunk_keeps_all_of_its_rows(run):
    Extractor(run).attempt([4] * 2, final=prompts(8)).attempt([2] * 9, prompts(20))
    _assert_merged(run, 18)


def test_a_journal_that_a_retry_appended_to_is_reported(run):
    Extractor(run).attempt([4] * 2, prompts(8)).attempt([2] * 9, prompts(8) + prompts(20))
    _assert_refused(run, "starts over after 8 rows")


@pytest.mark.filterwarnings("ignore:.*now in the store")
@pytest.mark.parametrize("by_writer", [False, True])
def test_the_npz_of_a_retry_that_finished_stays(run, by_writer):
    extractor = Extractor(run).attempt([4] * 5, prompts(20))
    extractor.attempt([8, 8, 4], prompts(20) * 2, final=prompts(20))
    write(run / NPZ, data := extractors_npz(20))
    if by_writer:
        assert _finish(run, 20) == 20
    _assert_merged(run, 20)
    assert (run / NPZ).read_bytes() == data


def test_an_npz_that_was_merged_from_two_attempts_is_reported(run):
    Extractor(run).attempt([4] * 5, final=prompts(20)).attempt([2] * 3)
    taken = [*range(6), *range(12, 20)]
    fields = {name: values[taken] for name, values in activations(20).items()}
    np.savez(run / NPZ, _metadata=np.frombuffer(json.dumps(prompts(14)).encode(), "u1"), **fields)
    _assert_refused(run, "retry")


@pytest.mark.parametrize("seconds_apart", [0, 0.001, 2])
@pytest.mark.parametrize(
    ("sizes", "described"),
    [([4] * 12, 48), ([4] * 12, 60), ([4] * 11 + [1], 45), ([3, 5, 2, 7, 4] * 3, 63)],
)
@pytest.mark.parametrize("metadata", ["journal", "final"])
def test_a_copy_without_mtimes_is_merged(run, sizes, described, seconds_apart, metadata):
    scratch = Extractor(run).attempt(sizes, **{metadata: prompts(described)}).scratch
    paths = sorted(scratch.iterdir())
    shuffled = [random.Random(seed).sample(paths, len(paths)) for seed in range(20)]
    for order in [paths, paths[::-1], *shuffled]:
        _restamp(order, seconds_apart)
        assert scratches.read_scratch(str(scratch), os.listdir(scratch)).rows() == sum(sizes)
    _assert_merged(run, sum(sizes))


@pytest.mark.parametrize("described", [15, 30])
def test_batches_of_varying_size_are_no_retry(run, described):
    Extractor(run).attempt([2, 2, 4, 4, 3], prompts(described))
    _assert_merged(run, 15)


@pytest.mark.parametrize("described", [12, 28, 36, 64])
@pytest.mark.parametrize("order", ["equal", "by name", "by batch", "slowly by name"])
def test_a_copy_of_a_retry_at_another_size_is_reported(run, described, order):
    scratch = Extractor(run).attempt([8] * 5).attempt([4] * 3, prompts(described)).scratch
    paths = sorted(scratch.iterdir())
    if order == "by batch":
        paths.sort(key=lambda path: path.stem[-1])
    _restamp(paths, {"equal": 0, "slowly by name": 2}.get(order, 0.001))
    _assert_refused(run, "retry")


@pytest.mark.parametrize(("journal_rows", "is_torn"), [(16, False), (12, False), (14, True)])
def test_a_writer_goes_on_after_the_clock_was_set_back(run, journal_rows, is_torn):
    with CensusWriter(run, 3, chunk_rows=4) as writer:
        for start in range(0, 16, 4):
            batch = {name: values[start : start + 4] for name, values in activations(20).items()}
            writer.append(prompts(20)[start : start + 4], batch)
    journal = run / USUAL / "_metadata.jsonl"
    kept = journal.read_bytes().splitlines(keepends=True)[:journal_rows]
    journal.write_bytes(b"".join(kept) + (b'{"' if is_torn else b""))
    for number, seconds in enumerate([3600, 3601, 2, 3]):
        moment = time.time() - DAY + seconds
        for path in (run / USUAL).glob(f"*{number}.npy"):
            os.utime(path, (moment, moment))
    assert _finish(run, 20) == journal_rows
    assert_layer(run / NPZ, 20)


@pytest.mark.parametrize("has_first_chunk", [False, True])
def test_two_scratches_without_a_durable_row_block_no_writer(run, has_first_chunk):
    for name in (USUAL, OTHER):
        (run / name).mkdir(parents=True)
        if has_first_chunk:
            Extractor(run, name).attempt([4], prompts(12))
    assert _finish(run, 8) == 0
    assert os.listdir(run) == [NPZ]
    assert_layer(run / NPZ, 8)


@pytest.mark.parametrize("journal", [3, 7])
def test_a_writer_killed_while_it_cuts_a_chunk_is_no_retry(in_memory, journal):
    run = in_memory / "run"

    def prepare():
        Extractor(run).attempt([5] * 3, prompts(journal))

    def check(_):
        assert _finish(run, 11) == journal
        assert_layer(run / NPZ, 11)

    faults.sweep(in_memory, prepare, lambda: CensusWriter(run, 3).close(), check, kills_only=True)


def test_a_writer_that_keeps_dtypes_prefers_float32_chunks_to_a_float16_npz(run):
    layer(run)
    write(run / NPZ, extractors_npz(15))
    assert _finish(run, 17, keep_dtype=True) == 15
    assert_layer(run / NPZ, 17, wide=["mlp"])


def test_a_writer_stores_float32_chunks_that_it_cannot_go_on_from(run, store):
    scratch = layer(run)
    (scratch / "mlp_chunk000000.npy").unlink()
    wanted = [path.read_bytes() for path in sorted(scratch.glob("mlp_*"))]
    write(run / NPZ, extractors_npz(15))
    with pytest.warns(UserWarning, match="2 chunks") as said:
        assert _finish(run, 15, keep_dtype=True) == 15
    hashes = str(said[0].message).rpartition(" as ")[2].split(", ")
    assert [read(store, digest) for digest in hashes] == wanted


def test_a_writer_keeps_chunks_with_other_values_behind_a_gap(run):
    scratch = layer(run)
    (scratch / "mlp_chunk000001.npy").unlink()
    write(scratch / "mlp_chunk000002.npy", npy(np.ones((5, 6), "f4")))
    write(run / NPZ, extractors_npz(15))
    _assert_refused(run, "another run")


def test_a_writer_keeps_an_npz_that_has_more_fields(run):
    layer(run, fields={"mlp": activations(15, 1)["mlp"]})
    write(run / NPZ, extractors_npz(15))
    _assert_refused(run, "another run")


def test_a_writer_keeps_a_field_that_the_npz_lacks(run):
    fields = activations(15) | {"extra": np.arange(15)}
    layer(run, fields=fields)
    write(run / NPZ, extractors_npz(15))
    _finish(run, 15)
    assert_layer(run / NPZ, 15, fields)


@pytest.mark.parametrize("has_npz", [False, True])
def test_a_writer_leaves_a_persons_file(run, has_npz):
    write(layer(run) / "notes.txt", "mine")
    if has_npz:
        write(run / NPZ, extractors_npz(15))
    for rows in (15, 17, 17, 19):
        _finish(run, rows)
        assert_layer(run / NPZ, rows)
    assert sorted(contents(run)) == [NPZ, USUAL, f"{USUAL}/notes.txt"]


@pytest.mark.parametrize("data", [b"", npy(np.ones(9))[:-3], npy(np.ones(9))])
@pytest.mark.parametrize("name", [USUAL, OTHER])
@pytest.mark.parametrize("was_cleared", [False, True])
def test_the_extractors_temps_are_set_aside_with_the_scratch(run, data, name, was_cleared):
    if was_cleared:
        write(run / NPZ, extractors_npz(15))
    else:
        layer(run, name=name)
    temp = write(run / name / "tmpk3_x9a0q.npy", data)
    _assert_merged(run, 15)
    undo(run)
    assert temp.read_bytes() == data


def test_a_temp_goes_without_its_npz_and_a_persons_file_stays(run):
    write(run / USUAL / "tmpk3_x9a0q.npy", b"")
    write(run / USUAL / "notes.txt", "mine")
    age(run)
    for _ in range(2):
        assert not left(recover(run))
    assert contents(run / USUAL) == {"notes.txt": b"mine"}


def _torn(run, name):
    scratch = Extractor(run, name).attempt([4] * 3, prompts(20)).scratch
    chop(scratch / "heads_batch2.npy", 9)


SHORTER = {
    "prefix": lambda run, name: layer(run, 2, name=name),
    "equal": lambda run, name: layer(run, name=name),
    "other sizes": lambda run, name: Extractor(run, name).attempt([3] * 4, prompts(14)),
    "torn": _torn,
    "one chunk": lambda run, name: layer(run, 1, name=name),
    "no row": lambda run, name: write(run / name / "_metadata.jsonl", lines(prompts(3))),
    "a field ahead": lambda run, name: Extractor(run, name).attempt(
        [6] * 3, prompts(20), last_fields=1
    ),
}


@pytest.mark.filterwarnings("ignore:.*now in the store")
@pytest.mark.parametrize("shorter", SHORTER.values(), ids=SHORTER)
@pytest.mark.parametrize("names", [(USUAL, OTHER), (OTHER, USUAL)])
@pytest.mark.parametrize("npz_rows", [0, 10, 15])
@pytest.mark.parametrize("by", ["recover", "finalize", "writer"])
def test_the_longer_of_two_scratches_is_used(run, shorter, names, npz_rows, by):
    shorter(run, names[0])
    layer(run, name=names[1])
    if npz_rows:
        write(run / NPZ, extractors_npz(npz_rows))
    if by == "writer":
        assert _finish(run, 15) == 15
    else:
        assert not left(_repair(run, finalize=by == "finalize"))
    assert os.listdir(run) == [NPZ]
    assert_layer(run / NPZ, 15)


def _three_scratches(run):
    SHORTER["a field ahead"](run, USUAL)
    layer(run, name=OTHER)
    _torn(run, THIRD)


def test_what_the_npz_lacks_comes_back_with_an_undo(run):
    _three_scratches(run)
    before = contents(run)
    _assert_merged(run, 15)
    undo(run)
    for name in (f"{USUAL}/mlp_batch2.npy", f"{THIRD}/heads_batch2.npy"):
        assert (run / name).read_bytes() == before[name]
    assert "undone" in left(_repair(run))[0].text
    assert not left(_repair(run, retry=True))
    _assert_merged(run, 15)


@pytest.mark.parametrize("difference", ["values", "metadata", "fields"])
def test_scratches_with_different_rows_are_reported(run, difference):
    layer(run)
    fields = activations(10, seed=difference == "values")
    if difference == "fields":
        fields["extra"] = np.arange(10)
    shorter = layer(run, 2, name=OTHER, fields=fields)
    if difference == "metadata":
        write(shorter / "_metadata.jsonl", lines(prompts(10)[::-1]))
    _assert_refused(run, "neither")


def _published_then_rerun(run, chunks=3):
    layer(run, 2, name=OTHER, fields=activations(10, seed=1))
    write(run / NPZ, extractors_npz(10, seed=1))
    layer(run, chunks)


def test_a_longer_rerun_replaces_the_npz_of_the_other_scratch(run):
    _published_then_rerun(run, chunks=2)
    _assert_refused(run, "neither")
    layer(run, 3)
    earlier = contents(run / OTHER)
    _assert_merged(run, 15)
    undo(run)
    assert contents(run / OTHER) == earlier


def test_two_scratches_are_published_soon_and_cleared_late(run):
    layer(run, 2)
    layer(run, name=OTHER)
    age(run, 600)
    states = [outcome.state for outcome in recover(run, ingest=False)]
    assert states == ["repaired", "waiting", "waiting"]
    assert sorted(os.listdir(run)) == [NPZ, USUAL, OTHER]
    _assert_merged(run, 15)


@pytest.mark.parametrize("alive", [USUAL, OTHER])
def test_a_writer_in_either_scratch_stops_all(run, alive):
    layer(run, 2)
    layer(run, name=OTHER)
    write(run / "run_manifest.json", '{"corpus_rows": 15}')
    before = contents(run)
    with open(run / alive / "_metadata.jsonl", "a"):
        cli("finalize", run, code=3)
        cli("recover", run, "--writer-gone", code=3)
    assert contents(run) == before


@pytest.mark.parametrize("build", [_three_scratches, _published_then_rerun])
def test_a_killed_recovery_of_several_scratches_is_finished(in_memory, monkeypatch, build):
    monkeypatch.setenv("RUNSTOW_STORE", str(in_memory / "store"))
    run = in_memory / "run"

    def prepare():
        build(run)
        Store().init()

    def check(_):
        _assert_merged(run, 15)

    faults.sweep(in_memory, prepare, lambda: _repair(run), check, kills_only=True)


def test_a_killed_writer_of_two_scratches_resumes(in_memory, tmp_path):
    run = in_memory / "run"
    layer(tmp_path / "saved", 1)
    layer(tmp_path / "saved", 2, name=OTHER)

    def prepare():
        shutil.copytree(tmp_path / "saved", run)

    def check(_):
        jobs.census(run)
        assert os.listdir(run) == [NPZ]
        assert_layer(run / NPZ, 11)

    faults.sweep(in_memory, prepare, lambda: jobs.census(run), check, kills_only=True)
