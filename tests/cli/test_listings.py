"""Globs, `ls --sort`, `log --plot`, and listings that match nothing."""

import math

import pytest
from helpers import cli, cli_json, put


@pytest.fixture
def sweep(store):
    runs = {"a": [0.2, 0.9], "b": [0.5], "c": [math.nan], "d": [None], "lr[1]": [0.7]}
    for name, losses in runs.items():
        for step, loss in enumerate(losses):
            meta = {"step": step} if loss is None else {"step": step, "loss": loss}
            put(store, f"{name}{step}".encode(), f"sweep/{name}/checkpoints", meta=meta)
    put(store, b"x", "sweep/a/inner/checkpoints")
    return store


def _runs(entries):
    return [entry.ref.removeprefix("sweep/").removesuffix("/checkpoints") for entry in entries]


@pytest.mark.parametrize(
    ("pattern", "runs"),
    [
        ("sweep/*/checkpoints", ["a", "b", "c", "d", "lr[1]"]),
        ("sweep/[ab]/check*", ["a", "b"]),
        ("**/inner/*", ["a/inner"]),
        ("sweep/[a]/", ["a", "a/inner"]),
        ("sweep/lr[1]/*", ["lr[1]"]),
        ("sweep/lr[", ["lr[1]"]),
        ("sweep/*", []),
    ],
)
def test_a_glob_matches_whole_names_part_by_part(sweep, pattern, runs):
    assert _runs(sweep.ls(pattern)) == runs


def test_a_prefix_that_names_start_with_is_no_glob(sweep):
    put(sweep, b"x", "sweep/*/checkpoints-old")
    assert [entry.ref for entry in sweep.ls("sweep/*/checkpoints")] == ["sweep/*/checkpoints-old"]


def test_refs_without_a_number_are_last_in_either_direction(sweep):
    glob = "sweep/*/checkpoints"
    assert _runs(sweep.ls(glob, sort="loss")) == ["b", "lr[1]", "a", "c", "d"]
    assert _runs(sweep.ls(glob, sort="loss", reverse=True)) == ["a", "lr[1]", "b", "c", "d"]
    best = cli_json("ls", glob, "--sort", "loss", "--best")
    assert [entry["meta"].get("loss") for entry in best] == [0.2, 0.5, 0.7, "NaN", None]


def test_the_table_has_the_key_s_column(sweep):
    rows = [line.split() for line in cli("ls", "sweep/?/*", "--sort", "loss").out.splitlines()]
    assert [(row[0], row[1], row[-1]) for row in rows] == [
        ("loss", "STEP", "REF"),
        ("0.5", "0", "sweep/b/checkpoints"),
        ("0.9", "1", "sweep/a/checkpoints"),
        ("NaN", "0", "sweep/c/checkpoints"),
        ("-", "0", "sweep/d/checkpoints"),
    ]
    assert "recorded: step, loss" in cli("ls", "--sort", "los").err


@pytest.mark.parametrize(
    ("command", "code"), [("ls", 0), ("du", 0), ("repairs", 0), ("log", 1), ("which", 1)]
)
def test_a_listing_that_matches_nothing_says_so(sweep, command, code):
    done = cli(command, "absent", "--json", code=code)
    assert not done.out and sum("absent" in line for line in done.err.splitlines()) == 1


def test_log_shows_file_names_only_where_they_differ(store):
    put(store, b"1", "r", name="one.pt")
    put(store, b"2", "r", name="two.pt")
    put(store, b"3", "r", name="two.pt")
    assert [line.split()[-1] for line in cli("log", "r").out.splitlines()] == [
        "two.pt",
        "two.pt",
        "one.pt",
    ]
    assert "two.pt" not in cli("log", "r", "-n", "2").out


def test_a_plot_puts_each_value_at_its_step(store):
    for step, loss in {0: 4, 25: 0, 50: math.nan, 100: 2.2}.items():
        put(store, b"%d" % step, "r", meta={"iter_num": step, "loss": loss})
    *chart, _axis, steps, extremes, skipped = cli("log", "r", "--plot", "loss").out.splitlines()
    marks = [(row, line.index("*") - 3) for row, line in enumerate(chart) if "*" in line]
    assert marks == [(0, 0), (5, 75), (11, 19)] and steps.split() == ["0", "100"]
    assert extremes == "loss: min 0 at step 25, max 4 at step 0" and "1 entry" in skipped
    assert "no finite number" in cli("log", "r", "--plot", "acc", code=1).err


@pytest.mark.parametrize("values", [[1], [1, 1], [-1e308, 1e308, 10**400]])
def test_a_plot_takes_flat_and_huge_values(store, values):
    for number, value in enumerate(values):
        put(store, b"%d" % number, "r", meta={"x": value})
    out = cli("log", "r", "--plot", "x").out
    assert out.count("*") == min(len(values), 2) and "at entry 1" in out
