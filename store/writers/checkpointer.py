"""Training checkpoints with a pointer, an inventory, random state and committed CSV logs."""

import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from runstow.store import disk, meta, names
from runstow.store.api import PathLike, Store
from runstow.store.errors import FormatError, InputError, RunstowError
from runstow.store.formats import detect
from runstow.store.runs import pointers
from runstow.store.runs.checkpoints import Checkpoints
from runstow.store.runs.pointers import FOLDER, INVENTORY, POINTER, SCHEMA
from runstow.store.source import open_file
from runstow.store.writers import randomness, tables
from runstow.store.writers.tenancy import Tenancy

_VERSION = 3
# Existing loaders of this layout refuse a checkpoint that lacks one of these, even if it is None.
_ALWAYS_THERE = """model_state_dict optimizer_state_dict base_optimizer_state_dict
    scheduler_state_dict gradient_scaler_state_dict training_reader_position seed wwpgd_state
    device_type precision_policy gradient_accumulation_position resolved_config
    optimizer_fingerprint data_hash tokenizer_hash scientific_schema_version"""
_CODE_VERSIONS = ("git_dirty", "_commit", "_version")


class ResumeError(RunstowError):
    """There are checkpoints, but none that this job may resume from."""


class Checkpointer:
    """`logs` names the run's CSVs. `required` names the keys that each saved state must have.

    `compatibility` maps names to fingerprints, such as {"data_hash": ...}, which a resume must
    match. With `allow_code_change`, git_dirty and names ending in _commit or _version may differ.
    """

    def __init__(
        self,
        folder: PathLike,
        *,
        logs: Iterable[str] = ("metrics.csv",),
        compatibility: Mapping[str, Any] | None = None,
        allow_code_change: bool = False,
        required: Iterable[str] = (),
        ref: str | None = None,
        store: Store | None = None,
        made_from: Iterable[str] = (),
    ) -> None:
        self._logs = [logs] if isinstance(logs, str) else list(logs)
        for name in self._logs:
            if problem := names.part_problem(name):
                raise InputError(f"{name!r} can't name a log: {problem}")
        self._compatibility = meta.to_json(dict(compatibility or {}))
        self._allow_code_change, self._required = allow_code_change, set(required)
        self._home = Tenancy(folder, FOLDER, ref, store, made_from)
        self._folder = f"{self._home.folder}/{FOLDER}"
        self._step: int | None = None
        self._is_ready = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._home.release()

    @staticmethod
    def fingerprint(value: Any) -> str:
        """The SHA-256 of a JSON-like value, whatever the order of its keys."""
        return pointers.fingerprint(value)

    def _choose(self) -> tuple[Checkpoints, str | None]:
        memory: dict[tuple[str, str], Any] = {}

        def once(label: str, paths: list[str], work: Callable[[], Any]) -> Any:
            if (label, paths[0]) not in memory:
                memory[label, paths[0]] = work()
            return memory[label, paths[0]]

        listed = disk.list_names(self._folder)
        run = Checkpoints(self._home.folder, listed, once)
        if not run.steps and not {POINTER, INVENTORY} & set(listed):
            return run, None
        if not (target := run.choose(self._inventory())):
            raise ResumeError(
                f"{self._folder} has no usable checkpoint ({run.why_none()});"
                " to start over, move it away"
            )
        return run, target

    def _inventory(self) -> dict[str, dict[str, str]]:
        try:
            return pointers.read_inventory(self._folder)
        except FormatError as error:
            raise ResumeError(f"{self._folder}/{INVENTORY} is damaged: {error}") from None

    def check(self) -> dict[str, Any] | None:
        """The plain fields of what `load` would load, or its error. No weights are loaded."""
        run, target = self._choose()
        return self._fields(run.at(target)) if target else None

    def _fields(self, path: str) -> dict[str, Any]:
        with open_file(path) as source:
            contents = detect.read(source)
        fields = contents.fields if contents else {}
        if fields.get(SCHEMA) != _VERSION:
            raise ResumeError(f"{path} has {SCHEMA} {fields.get(SCHEMA)}, not {_VERSION}")
        present = {key for key, value in fields.items() if value is not None} | set(
            contents.opaque if contents else ()
        )
        if absent := sorted(self._required - present):
            raise ResumeError(f"{path} lacks {', '.join(absent)}")
        saved = meta.to_json(fields.get("compatibility") or {})
        differing = {
            name: value
            for name, value in self._compatibility.items()
            if value not in (None, saved.get(name))
        }
        code = {
            name for name in differing if name.endswith(_CODE_VERSIONS) and "schema" not in name
        }
        if differing.keys() - (code if self._allow_code_change else set()):
            details = "; ".join(
                f"{name} was {saved.get(name)!r}, and is {value!r}"
                for name, value in differing.items()
            )
            switch = " (allow_code_change=True accepts that)" if code == differing.keys() else ""
            raise ResumeError(f"{path} is of another job: {details}{switch}")
        return fields | {"path": path}

    def load(self) -> dict[str, Any] | None:
        """The newest usable state, on the CPU; None only in a run that has never saved one.

        It cuts the logs back to that step and restores random state, so build the model first.
        """
        import torch

        self._home.require_open()
        run, target = self._choose()
        if target is None:
            self._begin({}, is_new=True)
            return None
        self._fields(path := run.at(target))
        with _allowing_numpy():
            if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
                raise ResumeError(
                    f"{path} holds objects that weights_only=True refuses: {', '.join(unsafe)}"
                )
            state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        for name in run.newest_first[: run.newest_first.index(target)]:
            if run.pointer and name == run.pointer["checkpoint"]:
                warnings.warn(
                    f"resuming from {target}, not {name}: {run.problem(name)}", stacklevel=2
                )
        disk.sync_path(self._folder)
        self._point(run.updates(target, self._inventory()))
        self._begin(state["artifact_commits"], is_new=False)
        self._step = run.steps[target]
        self._home.publish(path, {"step": self._step})  # in case the last job died before it could
        if lost := randomness.restore(state):
            warnings.warn(
                f"the random state of {', '.join(lost)} is not restored: no such device",
                stacklevel=2,
            )
        return state

    def _begin(self, commits: Mapping[str, Any], is_new: bool) -> None:
        for name in disk.list_names(self._folder):
            if name.startswith(disk.TEMP_PREFIX):
                disk.remove(f"{self._folder}/{name}")
        self._logs = list(dict.fromkeys([*self._logs, *commits]))
        for name in self._logs:
            path = f"{self._home.folder}/{name}"
            size = status.st_size if (status := disk.lstat(path)) else 0
            if is_new and size:
                warnings.warn(f"no checkpoint was saved yet, so {path} starts over", stacklevel=3)
            tables.cut(path, 0 if is_new else commits.get(name, {}).get("size_bytes", size))
        self._is_ready = True

    def _require_ready(self) -> None:
        self._home.require_open()
        if not self._is_ready:
            if any(not name.startswith(".") for name in disk.list_names(self._folder)):
                raise ResumeError(
                    f"{self._folder} has checkpoints: call load() first, or move it away"
                )
            self._begin({}, is_new=True)

    def log(
        self, rows: Mapping[str, Any] | Sequence[Mapping[str, Any]], name: str | None = None
    ) -> None:
        """Append a row, or several, durably. `name` is one of `logs`; by default the first."""
        self._require_ready()
        if (name := name or next(iter(self._logs), "")) not in self._logs:
            raise InputError(f"{name!r} is not in logs=, so no checkpoint would commit it")
        if rows:
            tables.append(
                f"{self._home.folder}/{name}", [rows] if isinstance(rows, Mapping) else rows
            )

    def save(self, step: int, state: Mapping[str, Any]) -> Path:
        """Save `state` with the random state and the logs as they are now, and point at it."""
        import torch

        self._require_ready()
        if (step := int(step)) < (self._step or 0):
            raise InputError(f"step {step} is before step {self._step or 0}, where this run is")
        if absent := sorted(key for key in self._required if state.get(key) is None):
            raise InputError(f"the state lacks {', '.join(absent)}")
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        given = {"next_step": step + 1, "tokens_processed": 0, **self._compatibility, **state}
        whole = dict.fromkeys(_ALWAYS_THERE.split()) | given | randomness.capture()
        whole |= {key: int(given[key]) for key in ("next_step", "tokens_processed")}
        whole |= {
            "step": step,
            "current_step": step,
            "created_at": now,
            "saved_at": now,
            SCHEMA: _VERSION,
        }
        commits = {name: tables.commit(f"{self._home.folder}/{name}") for name in self._logs}
        whole |= {"compatibility": self._compatibility, "artifact_commits": commits}
        path = f"{self._folder}/checkpoint_step_{step:06d}.pt"
        with self._home.replacing(path) as sink, _allowing_numpy():
            sink.raising(lambda: torch.save(whole, sink))  # type: ignore[arg-type]
            if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(
                f"/proc/self/fd/{sink.fd}"
            ):
                raise InputError(
                    f"weights_only=True would refuse to load {', '.join(unsafe)}; save plain data"
                )
        summary = whole | {"compatibility_hash": pointers.fingerprint(self._compatibility)}
        record = pointers.record(path, summary, pointers.sha256_file(path))
        self._point(
            {
                POINTER: pointers.pointer_bytes(record),
                INVENTORY: pointers.inventory_with(self._folder, record),
            }
        )
        self._step = step
        self._home.publish(path, {"step": step})
        return Path(path)

    def _point(self, updates: Mapping[str, bytes]) -> None:
        for name, data in updates.items():
            with self._home.replacing(f"{self._folder}/{name}") as sink:
                sink.write(data)


def _allowing_numpy() -> Any:
    """Numeric arrays and scalars, as in the random state of older checkpoints, run no code."""
    import torch

    makers: list[Any] = [np.zeros(0).__reduce__()[0], np.float64(0).__reduce__()[0]]
    renamed = [
        (f, f"numpy.{core}.multiarray.{f.__name__}") for f in makers for core in ("core", "_core")
    ]
    dtypes = {type(np.dtype(code)) for code in "?bBhHiIlLqQefdFD"}
    wanted: list[Any] = [np.ndarray, np.dtype, *renamed, *dtypes, torch.torch_version.TorchVersion]
    # Leaving the context takes away what it added, so the job's own allowances are left out.
    allowed = torch.serialization.get_safe_globals()
    return torch.serialization.safe_globals([item for item in wanted if item not in allowed])
