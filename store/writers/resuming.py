"""Whether a job may resume from a run's checkpoints, and loading one without running code."""

import json
import os
import pickle
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from runstow.store.api import PathLike
from runstow.store.errors import FormatError, InputError, RunstowError
from runstow.store.history import meta
from runstow.store.producers import pointers
from runstow.store.producers.checkpoints import Checkpoints, Inventory
from runstow.store.producers.pointers import FOLDER, INVENTORY, POINTER, SCHEMA
from runstow.store.system import disk
from runstow.store.system.source import open_file
from runstow.store.tensors.formats import detect

VERSION = 3
_CODE = re.compile(
    r"(code|git)_.*|.*_commit|(torch|weightwatcher|optimizer_implementation)_version"
)


class ResumeError(RunstowError):
    """There are checkpoints, or were, but none that this job may resume from."""


class Demands(NamedTuple):
    compatibility: dict[str, Any]
    allow_code_change: bool
    required: set[str]


def demands(
    compatibility: Mapping[str, Any] | None, allow_code_change: bool, required: Iterable[str]
) -> Demands:
    keys = {required} if isinstance(required, str) else set(required)
    return Demands(meta.to_json(dict(compatibility or {})), allow_code_change, keys)


def fingerprint(value: Any) -> str:
    """The SHA-256 of a configuration or of data, the same in every process."""

    def plain(item: Any) -> Any:
        if isinstance(item, set | frozenset):
            return sorted(map(fingerprint, item))
        if hasattr(item, "tolist"):
            return item.tolist()
        if " at 0x" in str(item):
            raise InputError(
                f"a {type(item).__name__} has no lasting form to take a fingerprint of"
            )
        return str(item)

    return pointers.sha256(
        [json.dumps(value, sort_keys=True, default=plain, separators=(",", ":")).encode()]
    )


def check_resume(
    folder: PathLike,
    *,
    compatibility: Mapping[str, Any] | None = None,
    allow_code_change: bool = False,
    required: Iterable[str] = (),
) -> dict[str, Any] | None:
    """The plain fields and the `path` of the checkpoint that a Checkpointer would choose.

    It raises ResumeError as that would, needs no torch, and changes nothing.
    """
    run, target = choose(os.path.realpath(folder, strict=True))
    return (
        fields_of(run.at(target), demands(compatibility, allow_code_change, required))
        if target
        else None
    )


def choose(folder: str) -> tuple[Checkpoints, str | None]:
    memory: dict[tuple[str, str], Any] = {}

    def once(label: str, paths: list[str], work: Callable[[], Any]) -> Any:
        if (label, paths[0]) not in memory:
            memory[label, paths[0]] = work()
        return memory[label, paths[0]]

    if os.path.islink(inner := f"{folder}/{FOLDER}") and not os.path.isdir(inner):
        raise ResumeError(f"{inner} is a symlink to nothing; is a mount absent?")
    listed = disk.list_names(inner)
    run = Checkpoints(folder, listed, once)
    if not run.steps and not {POINTER, INVENTORY} & set(listed):
        return run, None
    if not (target := run.choose(inventory(run))):
        raise ResumeError(
            f"{inner} has no usable checkpoint ({run.why_none()}); to start over, move it away"
        )
    return run, target


def inventory(run: Checkpoints) -> Inventory:
    try:
        return pointers.read_inventory(run.folder)
    except FormatError as error:
        raise ResumeError(f"{run.at(INVENTORY)} is damaged: {error}") from None


def fields_of(path: str, wanted: Demands) -> dict[str, Any]:
    with open_file(path) as source:
        contents = detect.read(source)
    fields, opaque = (contents.fields, contents.opaque) if contents else ({}, ())
    if fields.get(SCHEMA) != VERSION:
        raise ResumeError(f"{path} has {SCHEMA} {fields.get(SCHEMA)}, not {VERSION}")
    if absent := sorted(
        key for key in wanted.required if fields.get(key) is None and key not in opaque
    ):
        raise ResumeError(f"{path} lacks {', '.join(absent)}")
    saved = meta.to_json(fields.get("compatibility") or {})
    differing = {k: v for k, v in wanted.compatibility.items() if v not in (None, saved.get(k))}
    details = "; ".join(
        f"{name} was {saved.get(name)!r}, and is {now!r}" for name, now in differing.items()
    )
    is_only_code = all(map(_CODE.fullmatch, differing))
    if differing and not (is_only_code and wanted.allow_code_change):
        switch = " (allow_code_change=True accepts that)" if is_only_code else ""
        raise ResumeError(f"{path} is of another job: {details}{switch}")
    if differing:
        warnings.warn(f"resuming with other code: {details}", stacklevel=3)
    return fields | {"path": path}


def load(path: str, lazily: bool = False) -> dict[str, Any]:
    """With `weights_only=True`, allowing numeric numpy values: older random states have them."""
    import torch

    makers: list[Any] = [np.zeros(0).__reduce__()[0], np.float64(0).__reduce__()[0]]
    renamed = [
        (f, f"numpy.{core}.multiarray.{f.__name__}") for f in makers for core in ("core", "_core")
    ]
    dtypes = {type(np.dtype(code)) for code in "?bBhHiIlLqQefdFD"}
    wanted: list[Any] = [np.ndarray, np.dtype, *renamed, *dtypes, torch.torch_version.TorchVersion]
    # Leaving the context takes away what it added, so the job's own allowances are left out.
    allowed = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([item for item in wanted if item not in allowed]):
        try:
            return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=lazily))
        except pickle.UnpicklingError:
            unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            what = ", ".join(unsafe) or "a numpy value that is no number"
            raise InputError(f"weights_only=True refuses {what}") from None
