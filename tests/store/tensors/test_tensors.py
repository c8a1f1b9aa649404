import io

import numpy as np
import pytest
import scenes
from helpers import bytes_read, cli, cli_json, put, read, write
from safetensors.numpy import save

from runstow.store import InputError, NotFoundError

GRID = np.arange(24_000, dtype="f4").reshape(40, 30, 20)


def _npz(saver, **arrays):
    out = io.BytesIO()
    saver(out, **arrays)
    return out.getvalue()


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    "data",
    [
        scenes.npy(np.asfortranarray(GRID)),
        scenes.npy(GRID.astype(">f4")),
        save({"w": GRID}),
        _npz(np.savez, w=GRID),
        _npz(np.savez_compressed, w=GRID),
    ],
    ids=["fortran", "big-endian", "safetensors", "npz", "compressed"],
)
def test_one_view_of_each_format(store, data, is_packed):
    put(store, data, "r")
    store.pack(everything=is_packed)
    assert store.show("r")["tensors"][0]["shape"] == [40, 30, 20]
    np.testing.assert_array_equal(store.tensor("r"), GRID)
    np.testing.assert_array_equal(store.tensor("r", rows=slice(-3, None)), GRID[-3:])
    assert store.tensor("r", rows=range(5, 5)).shape == (0, 30, 20) and read(store, "r") == data
    assert {c["change"] for c in store.diff("r", put(store, scenes.npy(GRID)))} <= {
        "same",
        "retyped",
        "container",
    }


def test_torch_tensors_of_every_kind(store, torch):
    base, codes = torch.randn(300, 200), torch.arange(256, dtype=torch.uint8)
    tensors = {
        "tied": base,
        "turned": base.t(),
        "part": base[5:50:3, 7:],
        "half": base.bfloat16(),
        "one": torch.tensor(3),
        "wide": base[0].expand(4, 200),
    }
    tensors |= {
        name: codes.clone().view(getattr(torch, f"float8_{name}"))
        for name in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")
    }
    put(store, scenes.torch_bytes({"model": tensors, "step": 12}), "r")
    store.pack(everything=True)
    for name, tensor in tensors.items():
        loaded = store.tensor("r", f"model.{name}", framework="torch")
        assert loaded.dtype == tensor.dtype
        for found in (loaded.float(), store.tensor("r", f"model.{name}")):
            np.testing.assert_array_equal(found, tensor.float())
    assert torch.equal(
        store.tensor("r", "model.turned", rows=slice(3, 5), framework="torch"), base.t()[3:5]
    )
    assert "step  12" in cli("show", "r").out
    with pytest.raises(NotFoundError, match=r"model\.tied"):
        store.tensor("r", "model.tide")


@pytest.mark.parametrize("is_packed", [False, True])
def test_only_the_bytes_needed_are_read(store, is_packed):
    put(store, save({"big": np.random.default_rng(0).normal(size=(4000, 1000)).astype("f4")}), "r")
    store.pack(everything=is_packed)
    store.show("r"), store.tensor("r", rows=range(1))
    before = bytes_read()
    store.show("r"), store.tensor("r", rows=range(3000, 3002))
    assert bytes_read() - before < 2e6


def test_show_checks_values_and_lists_trees(store):
    write(
        "d/w.safetensors",
        save({"ok": GRID, "bad": np.array([np.nan, np.inf, 1]), "dead": np.zeros(3)}),
    )
    write("d/l.npz", scenes.extractors_npz(7))
    source = put(store, b"input")
    cli("put", "d", "--ref", "d", "--from", source)
    assert "7 rows" in cli("show", "d//l.npz").out
    for spec in ("d", store.hash("d")):
        assert f"from  {source[:12]}" in cli("show", spec).out
    assert [entry["path"] for entry in cli_json("show", "d")[0]["entries"]] == [
        "l.npz",
        "w.safetensors",
    ]
    found = cli("show", "d", "--check", code=3).err
    assert (
        "bad has 1 NaN and 1 infinite" in found
        and "dead is all zeros" in found
        and "ok" not in found
    )


def test_diff(store):
    ones, moved = np.ones(100, "f4"), np.ones(100, "f4")
    moved[:25] = 3
    old = {"same": ones, "moved": ones, "gone": ones, "shape": ones, "type": ones}
    put(store, save(old), "r")
    put(
        store,
        save(
            {
                "same": ones,
                "moved": moved,
                "new": ones,
                "shape": ones.reshape(4, 25),
                "type": ones.astype("f2"),
            }
        ),
        "r",
    )
    changes = {change["name"]: change for change in cli_json("diff", "r@{1}", "r")}
    assert {name: change["change"] for name, change in changes.items()} == {
        "same": "same",
        "moved": "changed",
        "gone": "removed",
        "new": "added",
        "shape": "reshaped",
        "type": "retyped",
    }
    assert (changes["moved"]["share"], changes["moved"]["relative"]) == (0.25, 1.0)
    assert "25.0%  1.00e+00  ####" in cli("diff", "r@{1}", "r").out
    assert "only the container" in cli("diff", "r@{1}", put(store, _npz(np.savez, **old))).out
    assert cli("diff", "r", "r").out == "identical\n"


def test_diff_of_trees(store):
    for name in ("a/keep", "a/sub/edit", "a/gone/x", "a/turn", "b/keep", "b/new", "b/turn/y"):
        write(name, "1")
    write("b/sub/edit", "2")
    changes = [(c["change"], c["name"]) for c in store.diff(store.put("a"), store.put("b"))]
    assert changes == [
        ("removed", "gone/x"),
        ("added", "new"),
        ("changed", "sub/edit"),
        ("removed", "turn"),
        ("added", "turn/y"),
    ]


def test_diff_sees_nested_values_and_objects(store, torch):
    def saved(**changes):
        state = {
            "w": torch.ones(3),
            "opt": {"m": torch.ones(1), "lr": 0.1},
            "rng": np.zeros(2),
        } | changes
        return put(store, scenes.torch_bytes(state))

    for changes, name in (
        ({"opt": {"m": torch.ones(1), "lr": 0.5}}, "opt.lr"),
        ({"rng": np.ones(2)}, "rng"),
    ):
        assert [
            c["name"] for c in store.diff(saved(), saved(**changes)) if c["change"] != "same"
        ] == [name]
    assert "not checked: rng" in cli("show", saved(), "--check").err
    pair = (
        scenes.torch_bytes({"w": torch.ones(3)}),
        save({"w": np.ones(3, "f4")}, {"format": "pt"}),
    )
    assert store.diff(*(put(store, data) for data in pair))[-1]["change"] == "container"
    with pytest.raises(InputError, match="not read"):
        store.tensor(saved(w=torch.ones(3, dtype=torch.complex64).conj()), "w")
