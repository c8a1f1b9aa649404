"""The layouts that runstow comes with."""

from runstow.store.producers import census as census_rules
from runstow.store.producers import pointers
from runstow.watcher.layouts import (
    checkpoints,
    distributed,
    lightning,
    logs,
    loose,
    predictor,
    symlinks,
    tokens,
    trainer,
)
from runstow.watcher.layouts.census import CensusLayout
from runstow.watcher.layouts.protocol import Layout

# The particular ones claim first. The last three take what is left.
LAYOUTS: tuple[Layout, ...] = (
    CensusLayout(),
    tokens,
    predictor,
    checkpoints,
    trainer,
    distributed,
    lightning,
    logs,
    loose,
    symlinks,
)


def is_meaningless_alone(name: str) -> bool:
    """Whether a folder of this name, if a layout claims it, can't be recovered without its run."""
    return name == pointers.FOLDER or census_rules.output_name(name) is not None
