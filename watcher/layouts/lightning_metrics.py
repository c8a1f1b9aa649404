"""The scores that Lightning's ModelCheckpoint callbacks leave in a checkpoint.

A callback updates its `current_score` only when it saves one of its best k. So in last.ckpt, and
in another callback's files, that score is often of earlier weights.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from runstow.store.errors import InputError
from runstow.store.repository import Metrics
from runstow.store.system.source import open_file
from runstow.store.tensors.scalars import Scalars

_State = dict[Any, Any]


def read(path: str) -> Metrics:
    """A .ckpt file without such callbacks is a plain one, whose top-level numbers count."""
    with open_file(path) as source:
        scalars = Scalars(source)
        states = _callback_states(scalars)
        found = Metrics()
        saved_in = _folder_when_saved(path, states)
        for state in states:
            monitor = state["monitor"]
            # Without a monitor, `best_model_path` is merely the latest file.
            if not isinstance(monitor, str):
                continue
            score = scalars.number(state.get("current_score"))
            if score is not None:
                is_own = _is_score_of(path, scalars.top.get("global_step"), state, saved_in)
                found.numbers[monitor if is_own else f"earlier_{monitor}"] = score
            if not found.best:
                found.best = _relative(state.get("best_model_path"), saved_in)
        for key, value in scalars.at_top_level().items():
            found.numbers.setdefault("step" if key == "global_step" else key, value)
    return found


def _callback_states(scalars: Scalars) -> list[_State]:
    callbacks = scalars.top.get("callbacks")
    states = callbacks.values() if isinstance(callbacks, dict) else []
    return [state for state in states if isinstance(state, dict) and "monitor" in state]


def _folder_when_saved(path: str, states: list[_State]) -> str:
    """The run may have moved since, so it is the known folder that ends most like today's."""
    today = os.path.dirname(path)
    folders = [folder for state in states for folder in _folders_of(state, today)]
    return max(folders, key=lambda folder: _parts_shared_at_end(folder, today), default="")


def _folders_of(state: _State, today: str) -> Iterator[str]:
    """Where a checkpoint that has this state, and is in `today`, may have been saved."""
    dirpath = state.get("dirpath")
    if not isinstance(dirpath, str):
        return
    # A script's own `save_checkpoint("final.ckpt")` is often in a folder above the callback's.
    parts = dirpath.split("/")
    for cut in range(1, len(parts)):
        if os.path.isdir(os.path.join(today, *parts[cut:])):
            yield "/".join(parts[:cut])
    yield dirpath
    # A slash in a file's name, as in `{epoch}-{val/loss}`, makes a subfolder.
    best_k = state.get("best_k_models")
    for file in best_k if isinstance(best_k, dict) else ():
        if isinstance(file, str):
            yield os.path.dirname(file)


def _parts_shared_at_end(one: str, other: str) -> int:
    return len(os.path.commonprefix([one.split("/")[::-1], other.split("/")[::-1]]))


def _relative(saved_path: Any, saved_in: str) -> str:
    """A path that a callback recorded, as seen from the checkpoint's own folder."""
    if not saved_path or not isinstance(saved_path, str):
        return ""
    return os.path.relpath(saved_path, saved_in) if saved_in else os.path.basename(saved_path)


def _is_score_of(path: str, step: Any, state: _State, saved_in: str) -> bool:
    """Whether the callback's latest file is this one, or has the same step."""
    best_k = state.get("best_k_models")
    if not best_k or not isinstance(best_k, dict):
        return not os.path.basename(path).startswith("last")
    latest = _relative(list(best_k)[-1], saved_in)
    if latest == os.path.basename(path) or f"step={step}." in latest or f"step={step}-" in latest:
        return True
    with suppress(OSError, InputError), open_file(f"{os.path.dirname(path)}/{latest}") as source:
        return bool(Scalars(source).top.get("global_step") == step)
    return False
