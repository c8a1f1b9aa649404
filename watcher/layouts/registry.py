"""The layouts that runstow comes with, and those that other packages add."""

from runstow.store.producers import census as census_rules
from runstow.store.producers import pointers
from runstow.watcher.layouts import (
    accelerate,
    checkpoints,
    deepspeed,
    distributed,
    exports,
    lightning,
    logs,
    loose,
    orbax,
    predictor,
    scripts,
    symlinks,
    tokens,
    trainer,
)
from runstow.watcher.layouts.census import CensusLayout
from runstow.watcher.layouts.plugins import Plugin, installed
from runstow.watcher.layouts.protocol import Layout

# The particular ones claim first. The last three take what is left.
LAYOUTS: tuple[Layout, ...] = (
    CensusLayout(),
    tokens,
    predictor,
    checkpoints,
    orbax,
    trainer,
    accelerate,
    deepspeed,
    distributed,
    scripts,
    exports,
    lightning,
    logs,
    loose,
    symlinks,
)


def plugins() -> tuple[Plugin, ...]:
    """The layouts of other packages, which are loaded when they are first asked for."""
    return installed()


def all_layouts() -> tuple[Layout, ...]:
    """Other packages' claim first, so that one can take over files that look like a known kind."""
    return (*plugins(), *LAYOUTS)


def is_meaningless_alone(name: str) -> bool:
    """Whether a folder of this name, if a layout claims it, can't be recovered without its run."""
    return name == pointers.FOLDER or census_rules.output_name(name) is not None
