import argparse
import json
import os

import numpy as np
import pytest
import scenes
import yaml
from helpers import cli, cli_json, write

from runstow.store import Store

DOCUMENTS = {
    "json": (
        '{"opt": {"lr": 0.1, "betas": [0.9, 0.99]}, "gone": true, "same": "é"}',
        '{"same": "é",\n"opt": {"lr": 0.2, "betas": [0.9, 0.95]}, "new": "x"}',
    ),
    "yaml": (
        "opt:\n  lr: 0.1\n  betas: [0.9, 0.99]\ngone: true\nsame: é\n",
        "# note\nsame: é\n\nopt: {lr: 0.2, betas: [0.9, 0.95]}\nnew: x\n",
    ),
    "toml": (
        'gone = true\nsame = "é"\nday = 2026-01-05\n[opt]\nlr = 0.1\nbetas = [0.9, 0.99]\n',
        'same = "é"\nnew = "x"\nday = 2026-01-05\n\n[opt]\nlr = 0.2\nbetas = [0.9, 0.95]\n',
    ),
}


def _diff(store, name, old, new):
    [change] = store.diff(store.put(write(f"a/{name}", old)), store.put(write(f"b/{name}", new)))
    return change


def _keys(change):
    return {c["name"]: (c["change"], c.get("old"), c.get("new")) for c in change["changes"]}


@pytest.mark.parametrize("suffix", DOCUMENTS)
@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_changed_keys(store, suffix, start, newline):
    old, new = (start + text.replace("\n", newline) for text in DOCUMENTS[suffix])
    assert _keys(_diff(store, f"config.{suffix}", old, new)) == {
        "opt.lr": ("changed", 0.1, 0.2),
        "opt.betas[1]": ("changed", 0.99, 0.95),
        "gone": ("removed", True, None),
        "new": ("added", None, "x"),
    }


def test_values_that_python_calls_equal_differ_and_nan_equals_itself(store):
    old = '{"a": 1, "b": 1, "c": NaN, "d.e": null, "f": []}'
    new = '{"a": 1.0, "b": true, "c": NaN, "f": {}}'
    assert list(_keys(_diff(store, "c.json", old, new))) == ["a", "b", '["d.e"]', "f"]


def test_a_list_that_differs_throughout_is_one_change(store):
    old, new = (json.dumps({"log": [{"loss": n + k} for n in range(99)]}) for k in (0, 0.5))
    assert list(_keys(_diff(store, "state.json", old, new))) == ["log"]


def test_python_tags_are_compared_and_never_run(store):
    text = "size: !!python/tuple [1, {}]\nrun: !!python/object/apply:os.{} [made]\n"
    change = _diff(store, "hparams.yaml", text.format(2, "mkdir"), text.format(3, "makedirs"))
    assert [new for _, _, new in _keys(change).values()] == [3, "!!python/object/apply:os.makedirs"]
    assert not os.path.exists("made")


_ALIASES = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("c.json", '{"a": ', "not valid JSON"),
        ("c.json", b'{"a": "\xff"}', "not valid JSON"),
        ("c.json", "[" * 100_000, "nested deeper"),
        ("c.json", "[" * 50 + "]" * 50, "nested deeper"),
        ("c.toml", "a = ", "not valid TOML"),
        ("c.yaml", "a: [", "not valid YAML"),
        ("c.yaml", "a: !!bool perhaps", "not valid YAML"),
        ("c.yaml", "a: &a [*a]", "nested deeper"),
        ("c.yaml", _ALIASES, "1,000,000 values"),
        ("c.yml", "#" * (2 << 20), "limit of 1 MiB"),
    ],
    ids=range(10),
)
def test_a_file_that_cannot_be_compared_still_differs_and_says_why(store, name, text, cause):
    change = _diff(store, name, "a = 1" if name.endswith("toml") else "{}", text)
    assert change["change"] == "changed" and "changes" not in change
    assert change["unread"].startswith("in B") and cause in change["unread"]


def _runs(store):
    for run, rate in (("a", 1), ("b", 2)):
        settings = {"lr": rate, "out": f"/very{'/long' * 20}/{run}", "\x1b[2J": rate}
        write(f"{run}/config.json", json.dumps(settings))
        write(f"{run}/spaced.json", " " * rate + "{}")
        write(f"{run}/notes.txt", run)
        tensors = {f"w{n}": np.full(4, 1 + n * (rate - 1), "f4") for n in range(8)}
        write(f"{run}/final/model.safetensors", scenes.safetensors_bytes(tensors))
        store.put(run, f"sweep/{run}")


def test_runs_show_their_keys_beside_their_tensors(store):
    _runs(store)
    assert cli("diff", "sweep/a", "sweep/b").out.splitlines() == [
        "changed   config.json  (143 B -> 143 B)",
        "    changed   lr  (1 -> 2)",
        '    changed   out  (...long/long/long/long/a" -> ...long/long/long/long/b")',
        '    changed   ["\\u001b[2J"]  (1 -> 2)',
        "changed   final/model.safetensors  (592 B -> 592 B)",
        "    TENSOR  CHANGED  RELATIVE",
        "    w7       100.0%  7.00e+00  ################",
        "    w6       100.0%  6.00e+00  ##############",
        "    w5       100.0%  5.00e+00  ############",
        "    w4       100.0%  4.00e+00  ##########",
        "    w3       100.0%  3.00e+00  #######",
        "    tensors: 1 same, 7 changed (above, the 5 that moved most)",
        "changed   notes.txt  (1 B -> 1 B)",
        "changed   spaced.json  (3 B -> 4 B)",
        "    no key differs; only the layout, the order or the comments do",
    ]
    paths = cli_json("diff", "sweep/a", "sweep/b", "--paths-only")
    assert len(paths) == 4 and not any("changes" in path for path in paths)


def test_a_missing_file_is_named_or_fetched_and_the_rest_is_compared(store, tmp_path):
    _runs(store)
    whole = store.diff("sweep/a", "sweep/b")
    store.push(str(tmp_path / "remote"))
    [blob] = store.path.glob(f"blobs/**/*{store.hash('sweep/b//config.json')[-20:]}")
    blob.unlink()
    alone = store.diff("sweep/a", "sweep/b")
    assert "unread" in alone[0] and alone[1:] == whole[1:]
    assert Store(store.path, remote=str(tmp_path / "remote")).diff("sweep/a", "sweep/b") == whole


def test_a_checkpoints_settings_differ_by_key(store):
    for run, rate in (("a", 0.1), ("b", 0.2)):
        config = {"dataset": "shakespeare", "batch_size": 64, "lr": rate}
        store.put(write(f"{run}.pt", scenes.torch_bytes({"config": config})), run)
    assert cli("diff", "a", "b").out == "changed   config.lr  (0.1 -> 0.2)\n"


def _lines_of_diff(store, old, new):
    for run, state in (("a", old), ("b", new)):
        store.put(write(f"{run}.pt", scenes.torch_bytes(state)), run)
    return cli("diff", "a", "b").out.splitlines()


def test_an_optimizers_groups_differ_by_item(store):
    old, new = ({"groups": [{"lr": lr, "params": list(range(50))}] * 2} for lr in (0.1, 0.2))
    assert _lines_of_diff(store, old, new) == [
        "changed   groups[0].lr  (0.1 -> 0.2)",
        "changed   groups[1].lr  (0.1 -> 0.2)",
    ]


def test_pickled_arguments_differ_by_attribute(store):
    old = argparse.Namespace(lr=0.1, clip=float("nan"), layers={1})
    new = argparse.Namespace(lr=0.2, clip=float("nan"), layers={2})
    rate, layers = _lines_of_diff(store, old, new)
    assert rate == "changed   lr  (0.1 -> 0.2)" and layers.startswith("changed   layers  (")
    assert _lines_of_diff(store, {"args": old}, {"args": new})[0].split()[1] == "args.lr"
    [field] = cli_json("diff", "a", "b")
    assert field["name"] == "args" and field["old"].startswith("<Namespace ")


def test_an_objects_label_is_plain_text(store):
    old, new = (store.put(scenes.torch_bytes(argparse.Namespace(lr=lr))) for lr in (0.1, 0.2))
    results = [store.show(old), store.diff(old, new)]
    assert yaml.safe_load(yaml.safe_dump(results)) == results
