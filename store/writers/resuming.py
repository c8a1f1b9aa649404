"""Which checkpoint a job would resume from, and whether it may. None of this needs torch."""

import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from runstow.store.api import PathLike
from runstow.store.errors import FormatError, InputError, RunstowError
from runstow.store.producers import pointers
from runstow.store.producers.checkpoints import Checkpoints, Once
from runstow.store.producers.pointers import FOLDER, INVENTORY, POINTER, SCHEMA, Inventory
from runstow.store.repository import meta
from runstow.store.system import disk
from runstow.store.system.source import open_file
from runstow.store.tensors.formats import detect

SCHEMA_VERSION = 3
# The names in `compatibility` that describe the code, and not the data or the configuration.
_CODE_NAME = re.compile(
    r"(code|git)_.*|.*_commit|(torch|weightwatcher|optimizer_implementation)_version"
)


class ResumeError(RunstowError):
    """There are checkpoints, or were, but none that this job may resume from."""


class Requirements(NamedTuple):
    """What a job asks of the checkpoint that it resumes from. See `Checkpointer`."""

    compatibility: dict[str, Any]
    allow_code_change: bool
    keys: set[str]

    @classmethod
    def of(
        cls,
        compatibility: Mapping[str, Any] | None,
        allow_code_change: bool,
        required: Iterable[str],
    ) -> "Requirements":
        """From the arguments of the same names, in any of the forms that a caller may give."""
        keys = {required} if isinstance(required, str) else set(required)
        return cls(meta.to_json(dict(compatibility or {})), allow_code_change, keys)


def fingerprint(value: Any) -> str:
    """The SHA-256 of a configuration or of data, the same in every process."""
    return pointers.sha256_json(value, default=_stable_form)


def _stable_form(value: Any) -> Any:
    """A value that JSON lacks, in a form that leaves nothing out and is the same in every run."""
    if isinstance(value, set | frozenset):
        return sorted(map(fingerprint, value))
    if hasattr(value, "tolist"):  # The text of a large array or tensor leaves values out.
        return value.tolist()
    text = str(value)
    if " at 0x" in text:
        raise InputError(
            f"can't take the fingerprint of a {type(value).__name__}, as its text has a memory"
            " address, which differs in every process; pass its settings as plain data instead"
        )
    return text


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
    if target is None:
        return None
    requirements = Requirements.of(compatibility, allow_code_change, required)
    return checked_fields(run.at(target), requirements)


def choose(run_folder: str) -> tuple[Checkpoints, str | None]:
    """A run's checkpoints, and the name of the one to resume from: None if it never saved one."""
    folder = f"{run_folder}/{FOLDER}"
    if os.path.islink(folder) and not os.path.isdir(folder):
        raise ResumeError(
            f"{folder} is a symlink that leads to no folder; check that its target is mounted"
        )
    names = disk.list_names(folder)
    run = Checkpoints(run_folder, names, _new_memo())
    if not run.steps and POINTER not in names and INVENTORY not in names:
        return run, None
    target = run.choose(inventory(run))
    if target is None:
        raise ResumeError(
            f"{folder} has no usable checkpoint ({run.why_none()}); to start over, move it away"
        )
    return run, target


def _new_memo() -> Once:
    """A memo for one resume, during which no checkpoint changes."""
    results: dict[tuple[str, ...], Any] = {}

    def once(label: str, paths: list[str], work: Callable[[], Any]) -> Any:
        key = (label, *paths)
        if key not in results:
            results[key] = work()
        return results[key]

    return once


def inventory(run: Checkpoints) -> Inventory:
    """The run's inventory. A damaged one stops the resume."""
    try:
        return pointers.read_inventory(run.folder)
    except FormatError as error:
        raise ResumeError(f"{run.at(INVENTORY)} is damaged: {error}") from None


def checked_fields(path: str, requirements: Requirements) -> dict[str, Any]:
    """A checkpoint's plain fields and its `path`, if it meets the requirements."""
    with open_file(path) as source:
        contents = detect.read(source)
    fields = contents.fields if contents else {}
    if not contents or fields.get(SCHEMA) != SCHEMA_VERSION:
        raise ResumeError(f"{path} has {SCHEMA} {fields.get(SCHEMA)}, not {SCHEMA_VERSION}")
    present = {key for key, value in fields.items() if value is not None}
    absent = requirements.keys.difference(present, contents.opaque)
    if absent:
        raise ResumeError(f"{path} lacks {', '.join(sorted(absent))}")
    saved = meta.to_json(fields.get("compatibility") or {})
    _require_compatible(path, saved, requirements)
    return fields | {"path": path}


def _require_compatible(path: str, saved: dict[str, Any], requirements: Requirements) -> None:
    """Raise if the job's fingerprints differ from the saved ones, or warn if that is allowed."""
    differences = {}
    for name, current in requirements.compatibility.items():
        if current is not None and current != saved.get(name):
            differences[name] = f"{name} was {saved.get(name)!r}, and is {current!r}"
    if not differences:
        return
    details = "; ".join(differences.values())
    refusal = f"{path} was saved by another job: {details}"
    if not all(_CODE_NAME.fullmatch(name) for name in differences):
        raise ResumeError(refusal)
    if not requirements.allow_code_change:
        raise ResumeError(f"{refusal} (pass allow_code_change=True to accept that)")
    # The stack level is that of the job's call to `load` or `check_resume`.
    warnings.warn(f"resuming with other code: {details}", stacklevel=4)
