"""Which of a run's files `pack` leaves plain, and which it takes as one another's bases."""

from pathlib import PurePosixPath

import numpy as np
import pytest
from blake3 import blake3
from helpers import object_path, put, read, repository
from safetensors.numpy import save

from runstow.store import Store
from runstow.store.core.trees import Node
from runstow.store.history import publishing, snapshots
from runstow.store.history.snapshots import Item

# Not in the order of their text, which a packer that went by names would follow.
_STEPS = [5, 10, 50, 100, 500, 1000]


def _weights(seed=0):
    """Each step's weights. Neighbours differ in few values, and the ends in many."""
    generator = np.random.default_rng(seed)
    values = generator.normal(size=100_000).astype("f4")
    by_step = {}
    for step in _STEPS:
        values = values + (generator.random(values.size) < 0.05) * np.float32(0.01)
        by_step[step] = save({"values": values})
    return by_step


def _snapshot(store, files):
    field = {"scope": "run", "apart": [], "directory": "", "experiment": "first"}

    def build(batch):
        listing = {"": Item(Node("", "tree"))}
        for path, data in files.items():
            for folder in PurePosixPath(path).parents[:-1]:
                listing[str(folder)] = Item(Node("", "tree"))
            listing[path] = Item(Node("", "file", batch.add_bytes(data), len(data)))
        tree, field["attributes"] = snapshots.build(batch, "gpt", listing)
        return tree

    _publish(store, "gpt", build, {"snapshot": field})


def _store_under_own_path(store, path, data):
    def build(batch):
        return Node(PurePosixPath(path).name, "file", batch.add_bytes(data), len(data))

    _publish(store, f"gpt/{path}", build, {"run": "gpt"})


def _publish(store, name, build, fields):
    ref = repository(store).ref(name)
    publishing.publish_built(ref.root, build, publishing.NewEntry(ref, fields, op="agent"))


def _is_plain(store, data):
    return object_path(store, blake3(data).hexdigest()).exists()


def _packed_bytes(store):
    paths = [*store.path.glob("packs/*/*"), *store.path.glob("pieces/*/*")]
    return sum(path.stat().st_size for path in paths)


def _packed_bytes_of_a_series(by_step, everything):
    plain_series = Store("series")
    for data in by_step.values():
        put(plain_series, data, "r")
    plain_series.pack(everything=everything)
    return _packed_bytes(plain_series)


@pytest.mark.parametrize("everything", [False, True])
@pytest.mark.parametrize("keeps", [1, 2, 6])
@pytest.mark.parametrize(
    ("name", "other_refs"),
    [
        ("checkpoint-{}/model.safetensors", "series"),
        ("epoch_{}.safetensors", "own paths"),
        ("global_step{}/optimizer.bin", None),
        ("{}/default/weights", None),
        ("ckpt.bin", None),
    ],
)
def test_a_run_packs_as_a_series_of_its_checkpoints(store, name, other_refs, keeps, everything):
    by_step = _weights()
    for index, step in enumerate(_STEPS):
        on_disk = _STEPS[: index + 1][-keeps:]
        files = {name.format(each): by_step[each] for each in on_disk}
        if name.startswith("{}"):
            files |= {f"{each}/_CHECKPOINT_METADATA": b"{}" for each in on_disk}
        if other_refs == "series":
            put(store, by_step[step], "gpt/checkpoints")
        if other_refs == "own paths":
            _store_under_own_path(store, name.format(step), by_step[step])
        _snapshot(store, files)

    assert not store.pack(everything=everything).problems

    plain = [step for step, data in by_step.items() if _is_plain(store, data)]
    assert plain == ([] if everything else _STEPS[-1:])
    assert 0 < _packed_bytes(store) <= _packed_bytes_of_a_series(by_step, everything)
    assert all(read(store, blake3(data).hexdigest()) == data for data in by_step.values())


def test_the_newest_of_each_family_and_all_other_files_stay_plain(store):
    first, second = _weights(1), _weights(2)
    newest = {
        "actor_step_10.bin": first[10],
        "critic_step_5.bin": second[5],
        "best.bin": second[50],
        "train.log": b"a line\n" * 9000,
    }
    _snapshot(store, newest | {"actor_step_5.bin": first[5]})

    assert store.pack().files == 1

    assert all(_is_plain(store, data) for data in newest.values())


def test_a_checkpoint_that_was_tagged_or_resolved_stays_plain(store):
    by_step = _weights()
    _snapshot(store, {f"step_{step}.bin": data for step, data in by_step.items()})
    store.tag("good", blake3(by_step[10]).hexdigest())
    store.resolve(blake3(by_step[100]).hexdigest())

    store.pack()

    assert [step for step, data in by_step.items() if _is_plain(store, data)] == [10, 100, 1000]


def test_two_experiments_with_the_same_steps_do_not_take_turns_as_bases(store):
    experiments = [_weights(1), _weights(2)]
    for by_step in experiments:
        for step, data in by_step.items():
            _snapshot(store, {f"step_{step}.bin": data})

    store.pack(everything=True)

    assert _packed_bytes(store) < 2.1 * _packed_bytes_of_a_series(experiments[0], everything=True)
