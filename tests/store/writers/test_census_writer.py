import os

import jobs
import numpy as np
import pytest
import scenes
from helpers import contents, write
from scenes import NPZ

from runstow.store import ConflictError, InputError
from runstow.store.writers import CensusWriter


def test_the_census_writer_goes_on_from_the_extractors_scratch(run):
    scenes.layer(run, 2, journal=7, name="l3_census_raw_abcd1234", pattern="{}_batch{}.npy")
    jobs.census(run)
    assert os.listdir(run) == [NPZ]
    scenes.assert_layer(run / NPZ, 11)


def test_a_batch_that_does_not_fit_is_refused_and_costs_no_row(run, torch):
    reused = torch.ones(2, 3, dtype=torch.bfloat16, requires_grad=True).t()
    with CensusWriter(run, 0) as writer:
        writer.append([1, 2, 3], {"x": reused})
        reused.data.zero_()
        for rows, fields in (
            ([1], {"x": reused}),
            ([1, 2, 3], {"y": reused}),
            ([1], {"x": np.ones((1, 5), "f4")}),
        ):
            with pytest.raises(InputError):
                writer.append(rows, fields)
        writer.finish()
    assert np.load(run / "l0_census_raw.npz")["x"].tolist() == [[1, 1]] * 3


@pytest.mark.parametrize(
    "damage",
    [
        lambda run: write(run / NPZ, b"PK torn"),
        lambda run: (scenes.layer(run, 2), write(run / NPZ, scenes.extractors_npz(50, seed=1))),
        lambda run: write(
            scenes.layer(run) / "_fields.json", '["gone", "heads", "mlp", "position"]'
        ),
    ],
)
def test_the_census_writer_drops_no_rows_unasked(run, damage):
    damage(run)
    before = contents(run)
    with pytest.raises(ConflictError, match="move it away"):
        CensusWriter(run, 3)
    assert contents(run) == before


def test_census_metadata_is_strict_json(run):
    with CensusWriter(run, 3) as writer:
        writer.append([{"loss": np.nan}], {"x": np.ones(1)})
        writer.finish()
    assert np.load(run / NPZ)["_metadata"].tobytes() == b'[{"loss": null}]'
