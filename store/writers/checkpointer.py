"""Training checkpoints with a pointer, an inventory, random state and committed CSV logs."""

import os
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from runstow.store.api import PathLike, Spec, Store
from runstow.store.errors import InputError
from runstow.store.producers import pointers
from runstow.store.producers.checkpoints import Checkpoints, read_metrics
from runstow.store.producers.commits import Commit
from runstow.store.producers.pointers import FOLDER, INVENTORY, POINTER, SCHEMA
from runstow.store.repository import meta, metrics, names
from runstow.store.system import disk
from runstow.store.system.text import shell_word
from runstow.store.writers import randomness, resuming, tables, weights_only
from runstow.store.writers.resuming import Requirements, ResumeError
from runstow.store.writers.session import WriterSession

# Existing loaders of this layout refuse a checkpoint that lacks one of these keys, though its
# value may be None.
_EXPECTED_KEYS = (
    "model_state_dict",
    "optimizer_state_dict",
    "base_optimizer_state_dict",
    "scheduler_state_dict",
    "gradient_scaler_state_dict",
    "training_reader_position",
    "seed",
    "wwpgd_state",
    "device_type",
    "precision_policy",
    "gradient_accumulation_position",
    "resolved_config",
    "optimizer_fingerprint",
    "data_hash",
    "tokenizer_hash",
    "scientific_schema_version",
)


class Checkpointer:
    """Saves a training job's state and logs, so that it resumes exactly after a crash.

    `logs` names the run's CSVs. `required` names the keys that each saved state must have.
    `compatibility` maps names to fingerprints, such as {"data_hash": ...}, which a resume must
    match. With `allow_code_change`, those of the code may differ.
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
        made_from: Spec | Iterable[Spec] = (),
    ) -> None:
        self._logs = [logs] if isinstance(logs, str) else list(logs)
        for name in self._logs:
            problem = names.part_problem(name)
            if problem:
                raise InputError(f"{name!r} can't name a log: {problem}")
        self._requirements = Requirements.of(compatibility, allow_code_change, required)
        self._compatibility = self._requirements.compatibility
        self._session = WriterSession(folder, FOLDER, ref, store, made_from)
        self._folder = f"{self._session.folder}/{FOLDER}"
        self._step = 0  # The step that was last saved or loaded.
        self._is_ready = False  # Whether the logs end where that step left them.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Give up the hold on the run's directory. All that was logged or saved is durable."""
        self._session.release()

    def load(self) -> dict[str, Any] | None:
        """The newest usable state, on the CPU; None only in a run that has never saved one.

        It cuts the logs back to that step and restores random state, so build the model first.
        """
        self._session.require_open()
        run, target = resuming.choose(self._session.folder)
        if target is None:
            self._start_logs()
            return None
        path = run.at(target)
        fields = resuming.checked_fields(path, self._requirements)
        try:
            state = weights_only.load(path)
        except InputError as error:
            raise ResumeError(f"{path} can't be loaded: {error}") from None
        fallback = _fallback_warning(run, target)
        if fallback:
            warnings.warn(fallback, stacklevel=2)
        disk.sync_path(self._folder)
        self._resume_logs(state["artifact_commits"], keep_copies=fallback is not None)
        self._write_records(run.updates(target, resuming.inventory(run)))
        self._step = run.steps[target]
        saved_compatibility = meta.to_json(fields.get("compatibility", {}))
        self._compatibility = saved_compatibility | self._compatibility
        self._publish(path)  # The last job may have died before it could.
        randomness.restore_random_state(state)
        return state

    def log(
        self, rows: Mapping[str, Any] | Sequence[Mapping[str, Any]], name: str | None = None
    ) -> None:
        """Append a row, or several, durably. `name` is one of `logs`; by default the first."""
        self._require_ready()
        name = name or next(iter(self._logs), "")
        if name not in self._logs:
            raise InputError(
                f"{name!r} is not in logs=, so no checkpoint would commit it; add it there"
            )
        if not rows:
            return
        if isinstance(rows, Mapping):
            rows = [rows]
        tables.append(self._log_path(name), rows)

    def save(self, step: int, state: Mapping[str, Any]) -> Path:
        """Save `state` with the random state and the logs as they are now, and point at it."""
        import torch

        self._require_ready()
        step = int(step)
        self._check_state(step, state)
        self._compatibility = self._compatibility | meta.to_json(state.get("compatibility") or {})
        checkpoint = self._checkpoint_of(step, state)
        path = f"{self._folder}/checkpoint_step_{step:06d}.pt"
        with self._session.replacing(path) as sink:
            sink.raising(lambda: torch.save(checkpoint, sink))  # type: ignore[arg-type]
            # If the state can't be loaded, the job should learn that now, and not after a crash.
            weights_only.load(f"/proc/self/fd/{sink.fd}", lazily=True)
        self._point_at(path, checkpoint)
        self._step = step
        self._publish(path)
        return Path(path)

    def _check_state(self, step: int, state: Mapping[str, Any]) -> None:
        if step < self._step:
            raise InputError(f"step {step} is before step {self._step}, which this run has reached")
        absent = sorted(key for key in self._requirements.keys if state.get(key) is None)
        if absent:
            raise InputError(f"the state lacks {', '.join(absent)}")
        if any(state.get(key, step) != step for key in ("step", "current_step")):
            raise InputError(f"the state's own step is not {step}; keep it under another key")

    def _checkpoint_of(self, step: int, state: Mapping[str, Any]) -> dict[str, Any]:
        """All that is saved: defaults, then the job's state, then what the job can't override."""
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._session.clock.now()))
        checkpoint: dict[str, Any] = dict.fromkeys(_EXPECTED_KEYS)
        checkpoint["next_step"] = step + 1
        checkpoint["tokens_processed"] = 0
        checkpoint.update(self._compatibility)
        checkpoint.update(state)
        checkpoint.update(randomness.capture_random_state())
        # The pointer copies these two into JSON, which has no numpy or torch numbers.
        checkpoint["next_step"] = int(checkpoint["next_step"])
        checkpoint["tokens_processed"] = int(checkpoint["tokens_processed"])
        checkpoint.update(step=step, current_step=step, created_at=now, saved_at=now)
        checkpoint[SCHEMA] = resuming.SCHEMA_VERSION
        checkpoint["compatibility"] = self._compatibility
        commits = {name: tables.commit(self._log_path(name)) for name in self._logs}
        checkpoint["artifact_commits"] = commits
        return checkpoint

    def _point_at(self, path: str, checkpoint: Mapping[str, Any]) -> None:
        """Name a checkpoint that was just saved in the pointer, and then in the inventory."""
        summary = pointers.summary_of(checkpoint)
        pointer = pointers.pointer_to(path, summary, pointers.sha256_file(path))
        records = {
            POINTER: pointers.pointer_bytes(pointer),
            INVENTORY: pointers.inventory_with(self._folder, pointer),
        }
        self._write_records(records)

    def _write_records(self, records: Mapping[str, bytes]) -> None:
        for name, data in records.items():
            with self._session.replacing(f"{self._folder}/{name}") as sink:
                sink.write(data)

    def _publish(self, path: str) -> None:
        """Store a checkpoint after its logs, because it can't be resumed from without them."""
        for name in self._logs:
            self._session.publish(self._log_path(name), {"step": self._step}, below=name)
        found = metrics.read_or_empty(lambda: read_metrics(path))
        self._session.publish(path, metrics.added_to({"step": self._step}, found))

    def _require_ready(self) -> None:
        """Let a job skip `load` only in a run that has nothing to load."""
        self._session.require_open()
        if self._is_ready:
            return
        if any(not name.startswith(".") for name in disk.list_names(self._folder)):
            raise ResumeError(f"{self._folder} has checkpoints: call load() first, or move it away")
        self._start_logs()

    def _start_logs(self) -> None:
        """Begin a run that has no checkpoint with empty logs. Rows that they had are stored."""
        last = self._session.last_published(self._folder)
        if last:
            raise ResumeError(
                f"{self._folder} is empty, but {last.name} was published from it; fetch that with"
                f" `runstow get`, or to start over, run `runstow rm {shell_word(last.ref)}`"
            )
        self._remove_temps()
        self._logs = list(dict.fromkeys(self._logs))
        for name in self._logs:
            path = self._log_path(name)
            if _size_of(path):
                self._store_before_cutting(path, "no checkpoint was saved yet")
            tables.cut(path, 0)
        self._is_ready = True

    def _resume_logs(self, commits: Mapping[str, Commit], *, keep_copies: bool) -> None:
        """Cut the logs back to a checkpoint's commits. One that it didn't commit stays whole.

        Rows that the job is sure to write again just go. For any others, pass `keep_copies`.
        """
        self._remove_temps()
        self._logs = list(dict.fromkeys([*self._logs, *commits]))
        for name in self._logs:
            path = self._log_path(name)
            size_bytes = _size_of(path)
            kept_bytes = size_bytes
            if name in commits:
                kept_bytes = commits[name].get("size_bytes", size_bytes)
            if keep_copies and size_bytes > kept_bytes:
                self._store_before_cutting(path, "the run goes back to an older checkpoint")
            tables.cut(path, kept_bytes)
        self._is_ready = True

    def _store_before_cutting(self, path: str, reason: str) -> None:
        digest = self._session.store.put(path, message="cut back by a checkpointer")
        warnings.warn(
            f"{reason}, so {path} is cut; `runstow cat {digest[:12]}` prints all that it had",
            stacklevel=4,
        )

    def _remove_temps(self) -> None:
        """Remove what a save that died left half-written."""
        for name in disk.list_names(self._folder):
            if name.startswith(disk.TEMP_PREFIX):
                disk.remove(f"{self._folder}/{name}")

    def _log_path(self, name: str) -> str:
        return f"{self._session.folder}/{name}"


def _fallback_warning(run: Checkpoints, target: str) -> str | None:
    """What to tell the job, if `target` is older than the checkpoint that the pointer names."""
    if not run.pointer:
        return None
    named = run.pointer["checkpoint"]
    named_step = pointers.step_of(named)
    if named_step is None or named_step <= run.steps[target]:
        return None
    reason = run.problem(named) if named in run.steps else "it is missing"
    return f"resuming from {target}, not {named}: {reason}"


def _size_of(path: str) -> int:
    return os.path.getsize(path) if os.path.exists(path) else 0
