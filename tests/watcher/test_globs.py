import fnmatch
import random

import pytest
from helpers import recover, write
from snapshotting import files_in

from runstow.watcher.agent import config
from runstow.watcher.settings import Watch, matches


@pytest.mark.parametrize(
    ("glob", "matching", "others"),
    [
        ("**/wandb/**", ["wandb/f", "a/wandb/f", "a/b/wandb/c/f"], ["a/wandb2/f", "a/f"]),
        ("./x", ["x"], ["a/x", "xy", "x/inner.bin", ""]),
        ("./x/", ["x"], ["a/x"]),
        ("/x", ["x"], ["a/x"]),
        ("./a/*.log", ["a/b.log"], ["b/a/b.log"]),
        ("a/**/b", ["a/b", "a/c/d/b"], ["a/cb"]),
        ("#a/**/b", ["#a/b"], ["a/b"]),
        ("!a/**/b", ["!a/b"], ["a/b"]),
        ("./", [], ["a", "a/b"]),
        ("a/[z-a]\\", [], ["a/b"]),
    ],
)
def test_what_a_glob_matches(glob, matching, others):
    assert [path for path in matching + others if matches(path, (glob,))] == matching


@pytest.mark.parametrize("glob", ["./x", "/x", "./x/"])
def test_the_top_for_run_is_its_own_directory(glob):
    watch = Watch("runs", "/runs")
    globs = (watch.glob_in("/runs/lr[1]", glob),)
    paths = ["x", "lr[1]", "lr[1]/x", "lr[1]/a/x", "lr1/x"]
    assert [path for path in paths if matches(path, globs)] == ["lr[1]/x"]
    assert watch.glob_in("/runs/lr[1]", "*.bak") == "*.bak"


def released(relative, glob):
    patterns = (glob.removeprefix("**/").rstrip("/"), f"*/{glob}")
    return any(fnmatch.fnmatchcase(relative, pattern.rstrip("/")) for pattern in patterns)


def test_what_matched_still_does_and_plain_globs_match_no_more():
    chance = random.Random(0)
    names = ["a", "b", "ab", "a.log", "#a", "!a", "é", "a b"]
    parts = [*names, "*", "**", "*.log", "a*", "?", "[ab]", "[!a]", ".", ""]
    hits = 0
    for _ in range(600):
        glob = "/".join(chance.choices(parts, k=chance.randint(1, 3)))
        is_plain = "**" not in glob and not glob.startswith(("/", "./"))
        for _ in range(30):
            path = "/".join(chance.choices(names, k=chance.randint(1, 4)))
            before = released(path, glob)
            hits += before
            if before or is_plain:
                assert matches(path, (glob,)) == before, (path, glob)
    assert hits > 1000


def test_a_configured_run_is_stored_without_them(run, store):
    for path in ("ckpt_step_1.bin", "a/wandb/f", "x/f", "a/x/f"):
        write(run / path, "1")
    text = '[[watch]]\npath = "run"\nignore = ["**/wandb/**", "./x"]'
    [watch] = config.load(str(write("agent.toml", text))).watches
    recover(run, watch={"ignore": watch.ignore})
    assert set(files_in(store, "run")) == {"ckpt_step_1.bin", "a/x/f"}


def test_an_exception_is_not_passed_over_in_silence():
    with pytest.warns(UserWarning, match="makes no exception"):
        config.load(str(write("agent.toml", 'ignore = ["*.bak", "!keep.bak"]')))
