"""Token datasets, whose reader checks nothing."""

import os

import numpy as np
import pytest
import scenes
from aftermath import recover_dead, recover_unchanged
from helpers import age, contents, left, recover, write
from scenes import chop, token_dataset


def _unfilled(run):
    """Leave tokens.npy its header and its size, but none of its data."""
    size = (run / "tokens.npy").stat().st_size
    for length in (128, size):
        os.truncate(run / "tokens.npy", length)


@pytest.mark.parametrize(
    "damage",
    [
        _unfilled,
        lambda run: write(run / "tokens.npy", scenes.npy(np.ones(999, "u2"))),
        lambda run: chop(run / "epoch_1/resp_len.npy", 8),
        lambda run: (run / "epoch_1/inst_len.npy").unlink(),
        lambda run: write(run / "epoch_0/inst_len.npy", scenes.npy(np.full(3000, 5))),
    ],
)
def test_a_broken_token_dataset_fails_loudly(run, store, damage):
    token_dataset(run)
    recover(run)
    whole = contents(run)
    damage(run)
    assert "runstow get" in left(recover_dead(run))[0].command
    assert not (run / "metadata.json").exists() and contents(store.resolve("run")) == whole


def test_token_files_that_are_merely_out_of_order_stay(run):
    token_dataset(run)
    age(run / "epoch_0", 500_000)
    (run / "tokens.npy").touch()
    assert [outcome.rule for outcome in recover_unchanged(run)] == ["tokens-order"]
