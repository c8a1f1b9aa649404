import json
import os

import numpy as np
import pytest
import scenes
from helpers import (
    DAY,
    age,
    cli,
    contents,
    left,
    peak_bytes,
    recover,
    versions,
    without_snapshots,
    write,
)
from scenes import NPZ, activations, assert_layer, chop, extractors_npz, layer, npy


def _only(run, rows, **more):
    age(run)
    assert not left(recover(run))
    assert os.listdir(run) == [NPZ]
    assert_layer(run / NPZ, rows, **more)


def _reported(run, says):
    age(run)
    before = versions(run)
    (outcome,) = left(recover(run, writer_gone=True))
    assert outcome.state == "attention" and says in outcome.text
    assert versions(run) == before
    return outcome


@pytest.mark.parametrize(
    "name", ["l3_census_raw.tmp", "l3_census_raw.npz.tmp", "l3_census_raw_a_9z0kq2"]
)
@pytest.mark.parametrize("pattern", ["{}_chunk{:06d}.npy", "{}_batch{}.npy"])
def test_each_spelling_of_scratch(run, name, pattern):
    layer(run, 11, name=name, pattern=pattern)
    _only(run, 55)


@pytest.mark.parametrize(
    ("damage", "rows"),
    [
        (lambda d: (d / "heads_chunk000001.npy").unlink(), 5),
        (lambda d: chop(d / "mlp_chunk000002.npy", 1), 10),
        (lambda d: write(d / "mlp_chunk000002.npy", b""), 10),
        (
            lambda d: write(
                d / "mlp_chunk000002.npy",
                npy(np.zeros((1, 6))).replace(b"(1, 6), }" + b" " * 12, b"(1000000000000, 6), }"),
            ),
            10,
        ),
        (lambda d: chop(d / "_metadata.jsonl", 1), 15),
        (lambda d: chop(d / "_metadata.jsonl", 5), 14),
        (lambda d: write(d / "_metadata.npy", npy(np.frombuffer(b'[{"row": 0', "u1"))), 15),
        (
            lambda d: write(
                d / "_metadata.npy",
                npy(np.frombuffer(json.dumps(scenes.prompts(7)).encode(), "u1")),
            ),
            7,
        ),
        (
            lambda d: write(
                d / "_metadata.jsonl", scenes.lines(scenes.prompts(99)).replace(b"\n", b"\r\n\r\n")
            ),
            15,
        ),
    ],
)
def test_the_rows_that_all_agree_on_are_kept(run, damage, rows):
    damage(layer(run))
    _only(run, rows)


def test_a_short_layer_is_marked_partial(run, store):
    layer(run, journal=18)
    write(run / "run_manifest.json", '{"corpus_rows": 40}')
    age(run)
    assert "15 rows kept, 3 dropped, 40 expected (partial)" in cli("recover", run).out
    assert store.log(f"run/{NPZ}")[0].meta.items() >= {"rows": 15, "partial": True}.items()


def test_fortran_big_endian_and_wide_fields(run):
    fields = activations(15) | {
        "turned": np.asfortranarray(np.arange(90).reshape(15, 2, 3).astype(">i4"))
    }
    fields["mlp"][12, 0], fields["mlp"][1, 1] = 1e5, np.inf
    scratch = layer(run, fields=fields)
    write(scratch / "turned_chunk000001.npy", npy(np.asfortranarray(fields["turned"][5:10])))
    _only(run, 15, fields=fields, wide=["mlp"])


def test_equal_rows_give_equal_bytes(run):
    layer(run / "a")
    layer(run / "b", pattern="{}_batch{}.npy", journal=30)
    cli("finalize", run, "--workers", "2")
    assert (run / "a" / NPZ).read_bytes() == (run / "b" / NPZ).read_bytes()
    layer(run / "c")
    cli("finalize", run, "--keep-dtype")
    assert_layer(run / "c" / NPZ, 15, wide=["mlp"])
    assert cli("ls").out == ""


def test_a_whole_npz_stays_when_its_scratch_is_half_deleted(run):
    scratch = layer(run)
    for name in ("mlp_chunk000000.npy", "heads_chunk000001.npy", "_metadata.jsonl"):
        (scratch / name).unlink()
    write(run / NPZ, data := extractors_npz(15))
    _only(run, 15)
    assert (run / NPZ).read_bytes() == data


def test_an_earlier_runs_npz_is_replaced_unless_it_has_more(run, store):
    layer(run)
    write(run / NPZ, extractors_npz(20, seed=1))
    _reported(run, "another run")
    write(run / NPZ, extractors_npz(15, seed=1))
    _only(run, 15)


@pytest.mark.parametrize(
    ("damage", "says"),
    [
        (lambda d: (d / "_metadata.jsonl").unlink(), "no metadata"),
        (lambda d: (d / "mlp_chunk000000.npy").unlink(), "no complete row"),
        (lambda d: write(d / "mlp_chunk000001.npy", npy(np.zeros((5, 7), "f4"))), "disagree"),
        (lambda d: [path.unlink() for path in d.glob("*00000[12].npy")], "fields may be missing"),
        (lambda d: write(d / "_metadata.jsonl", b'{"a": 0}\noops\n{"a": 2}\n'), "line 2"),
        (
            lambda d: layer(d.parent, name="l3_census_raw_abcdefgh", fields=activations(15, 1)),
            "same .npz",
        ),
        (lambda d: (d / "link_chunk000000.npy").symlink_to("/etc/passwd"), "not a regular file"),
    ],
)
def test_what_needs_a_guess_is_reported(run, damage, says):
    damage(layer(run))
    _reported(run, says)


def test_pickles_are_merged_only_for_their_owner(run):
    ragged = np.array([[0] * n for n in range(15)], object)
    layer(run, fields=activations(15) | {"per_token": ragged})
    assert _reported(run, "pickle").command.endswith("--allow-pickle")
    cli("finalize", run, "--allow-pickle")
    assert np.load(run / NPZ, allow_pickle=True)["per_token"].tolist() == ragged.tolist()


def test_a_field_that_is_only_named_pickle_gets_no_advice_to_run_one(run):
    scratch = layer(run)
    write(scratch / "pickle_chunk000000.npy", npy(np.array(1)))
    assert not _reported(run, "pickle_chunk000000.npy is a scalar").command


def test_a_live_layer_is_published_by_finalize_alone_and_only_when_complete(run):
    scratch = layer(run)
    age(run)
    with open(scratch / "_metadata.jsonl", "a"):
        cli("finalize", run, code=3)
        write(run / "run_manifest.json", '{"corpus_rows": 15}')
        cli("recover", run, "--writer-gone", code=3)
        assert not (run / NPZ).exists()
        before = contents(scratch)
        cli("finalize", run)
    assert_layer(run / NPZ, 15)
    assert contents(scratch) == before


def test_a_writer_that_woke_after_the_publish_loses_no_row(run):
    layer(run, 2)
    age(run, 600)
    outcomes = without_snapshots(recover(run))
    assert [outcome.state for outcome in outcomes] == ["repaired", "waiting", "stored"]
    layer(run, 4)
    _only(run, 20)


def test_foreign_files_and_chunks_kept_on_purpose_stay(run, store):
    write(layer(run) / "notes.txt", "mine")
    kept = contents(layer(run, name="l4_census_raw"))
    age(run, DAY)
    assert not left(recover(run))
    assert contents(run / "l3_census_raw.tmp") == {"notes.txt": b"mine"}
    assert contents(run / "l4_census_raw") == kept == contents(store.resolve("run/l4_census_raw"))


def test_memory_does_not_grow_with_the_layer(run):
    header = npy(np.zeros((0, 50_000), "f4")).replace(b"(0, 50000), }   ", b"(1000, 50000), }")
    for number in range(2):
        os.truncate(
            write(run / f"l3_census_raw.tmp/x_chunk{number}.npy", header), len(header) + 200_000_000
        )
    write(run / "l3_census_raw.tmp/_metadata.jsonl", scenes.lines(scenes.prompts(2000)))
    assert peak_bytes("finalize", run) < 100e6
    assert (run / NPZ).stat().st_size > 200_000_000


def test_keep_dtype_rebuilds_what_was_published_as_float16(run):
    layer(run)
    age(run, 600)
    recover(run)
    cli("finalize", run, "--keep-dtype")
    assert_layer(run / NPZ, 15, wide=["mlp"])
    assert "waiting" not in cli("status").out


def test_an_undone_clearing_can_be_retried(run):
    layer(run, journal=12)
    cli("finalize", run), cli("undo", run), cli("status", code=3), cli("finalize", run, "--retry")
    _only(run, 12)


def test_a_torn_pickle_ends_its_field(run):
    ragged = np.array([[0] * n for n in range(15)], object)
    chop(layer(run, fields={"per_token": ragged}) / "per_token_chunk000002.npy", 20)
    cli("finalize", run, "--allow-pickle")
    assert len(np.load(run / NPZ, allow_pickle=True)["per_token"]) == 10


def test_naming_the_scratch_itself_names_its_run(run):
    assert f"run in {run}" in cli("finalize", layer(run), code=1).err
