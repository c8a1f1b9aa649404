"""The results that the agent stored under their own refs after their run's last snapshot.

A census layer or a dataset is stored at once, and the snapshot that has it may be `snapshot_every`
away. Checkpoints, logs and settings don't count: a job resumes only from what a snapshot has.
"""

import os

from runstow.store.history import checkpoint_names
from runstow.store.restoring import layers
from runstow.store.restoring.layers import Layer
from runstow.store.system.paths import is_within


def results_among(artifacts: list[Layer], snapshots: list[Layer]) -> list[Layer]:
    """Those of `artifacts` that are late. `snapshots` has the newest first."""
    late = {}
    for layer in artifacts:
        snapshot = next((each for each in snapshots if _covers(each, layer)), None)
        if snapshot and _came_after(layer, snapshot):
            late[layer.name] = layer, layers.relative(layer.name, snapshot.name)
    saves = {name for name, (layer, path) in late.items() if _may_be_saved_state(layer, path)}
    # What lies beside such a file may be the rest of a save that never finished.
    folders_of_saves = {os.path.dirname(name) for name in saves if "/" in late[name][1]}
    return [
        layer
        for name, (layer, _) in late.items()
        if name not in saves and os.path.dirname(name) not in folders_of_saves
        if layer.move.kind == "tree" or not checkpoint_names.is_setting_or_log(name)
    ]


def _covers(snapshot: Layer, layer: Layer) -> bool:
    is_folder = layer.move.kind == "tree"
    return is_within(layer.name, snapshot.name) and snapshot.covers(layer.name, is_folder=is_folder)


def _came_after(layer: Layer, snapshot: Layer) -> bool:
    """Only one store's times can be compared, and only one directory's entries belong together."""
    if layer.move.store != snapshot.move.store or layers.is_released(layer.move):
        return False
    is_same_place = is_within(layers.source_of(layer.move), layers.source_of(snapshot.move))
    return is_same_place and layer.time > snapshot.time


def _may_be_saved_state(layer: Layer, path: str) -> bool:
    """Whether it may be a checkpoint or a part of one, by its path within the run."""
    if "step" in layer.move.meta:
        return True
    file = layers.joined(path, "file") if layer.move.kind == "tree" else path
    if checkpoint_names.checkpoints_among([file]):
        return True
    return checkpoint_names.numbered_folder_around(file) is not None
