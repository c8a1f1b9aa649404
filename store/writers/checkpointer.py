"""Training checkpoints with a pointer, an inventory, random state and committed CSV logs."""

import os
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from runstow.store.api import PathLike, Store
from runstow.store.core import names
from runstow.store.errors import InputError
from runstow.store.history import meta
from runstow.store.producers import pointers
from runstow.store.producers.pointers import FOLDER, INVENTORY, POINTER, SCHEMA
from runstow.store.system import disk
from runstow.store.system.text import shell_word
from runstow.store.writers import randomness, resuming, tables
from runstow.store.writers.resuming import ResumeError
from runstow.store.writers.session import WriterSession

# Existing loaders of this layout refuse a checkpoint that lacks one of these, even if it is None.
_ALWAYS_THERE = """model_state_dict optimizer_state_dict base_optimizer_state_dict
    scheduler_state_dict gradient_scaler_state_dict training_reader_position seed wwpgd_state
    device_type precision_policy gradient_accumulation_position resolved_config
    optimizer_fingerprint data_hash tokenizer_hash scientific_schema_version"""


class Checkpointer:
    """`logs` names the run's CSVs. `required` names the keys that each saved state must have.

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
        made_from: Iterable[str] = (),
    ) -> None:
        self._logs = [logs] if isinstance(logs, str) else list(logs)
        for name in self._logs:
            if problem := names.part_problem(name):
                raise InputError(f"{name!r} can't name a log: {problem}")
        self._demands = resuming.demands(compatibility, allow_code_change, required)
        self._compatibility = self._demands.compatibility
        self._session = WriterSession(folder, FOLDER, ref, store, made_from)
        self._folder = f"{self._session.folder}/{FOLDER}"
        self._step: int | None = None
        self._is_ready = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._session.release()

    def load(self) -> dict[str, Any] | None:
        """The newest usable state, on the CPU; None only in a run that has never saved one.

        It cuts the logs back to that step and restores random state, so build the model first.
        """
        self._session.require_open()
        run, target = resuming.choose(self._session.folder)
        if target is None:
            self._begin(None)
            return None
        fields = resuming.fields_of(path := run.at(target), self._demands)
        try:
            state = resuming.load(path)
        except InputError as error:
            raise ResumeError(f"{path} can't be loaded: {error}") from None
        named = run.pointer["checkpoint"] if run.pointer else target
        if is_behind := (pointers.step_of(named) or 0) > run.steps[target]:
            why = run.problem(named) if named in run.steps else "it is missing"
            warnings.warn(f"resuming from {target}, not {named}: {why}", stacklevel=2)
        disk.sync_path(self._folder)
        self._begin(state["artifact_commits"], keep_copies=is_behind)
        self._point(run.updates(target, resuming.inventory(run)))
        self._step = run.steps[target]
        self._compatibility = meta.to_json(fields.get("compatibility", {})) | self._compatibility
        self._publish(path)  # in case the last job died before it could
        randomness.restore_random_state(state)
        return state

    def _begin(self, commits: Mapping[str, Any] | None, keep_copies: bool = False) -> None:
        """Cut the logs to `commits`, or with None, start them. Rows that a resume is sure to write
        again just go; any others are stored first."""
        if commits is None and (last := self._session.last_published(self._folder)):
            raise ResumeError(
                f"{self._folder} is empty, but {last.name} was published from it; fetch that with"
                f" `runstow get`, or to start over, run `runstow rm {shell_word(last.ref)}`"
            )
        for name in disk.list_names(self._folder):
            if name.startswith(disk.TEMP_PREFIX):
                disk.remove(f"{self._folder}/{name}")
        self._logs = list(dict.fromkeys([*self._logs, *(commits or ())]))
        for name in self._logs:
            path = f"{self._session.folder}/{name}"
            size = os.path.getsize(path) if os.path.exists(path) else 0
            keep = 0 if commits is None else commits.get(name, {}).get("size_bytes", size)
            if size > keep and (keep_copies or commits is None):
                copy = self._session.store.put(path, message="cut back by a checkpointer")
                why = "no checkpoint was saved yet" if commits is None else "the run goes back"
                warnings.warn(
                    f"{why}, so {path} is cut; `runstow cat {copy[:12]}` has it all", stacklevel=3
                )
            tables.cut(path, keep)
        self._is_ready = True

    def _publish(self, path: str) -> None:
        """The logs first: a checkpoint can't be resumed from without them."""
        for name in self._logs:
            self._session.publish(
                f"{self._session.folder}/{name}", {"step": self._step}, below=name
            )
        self._session.publish(path, {"step": self._step})

    def _require_ready(self) -> None:
        self._session.require_open()
        if not self._is_ready:
            if any(not name.startswith(".") for name in disk.list_names(self._folder)):
                raise ResumeError(
                    f"{self._folder} has checkpoints: call load() first, or move it away"
                )
            self._begin(None)

    def log(
        self, rows: Mapping[str, Any] | Sequence[Mapping[str, Any]], name: str | None = None
    ) -> None:
        """Append a row, or several, durably. `name` is one of `logs`; by default the first."""
        self._require_ready()
        if (name := name or next(iter(self._logs), "")) not in self._logs:
            raise InputError(f"{name!r} is not in logs=, so no checkpoint would commit it")
        if rows:
            tables.append(
                f"{self._session.folder}/{name}", [rows] if isinstance(rows, Mapping) else rows
            )

    def save(self, step: int, state: Mapping[str, Any]) -> Path:
        """Save `state` with the random state and the logs as they are now, and point at it."""
        import torch

        self._require_ready()
        if (step := int(step)) < (self._step or 0):
            raise InputError(f"step {step} is before step {self._step or 0}, where this run is")
        if absent := sorted(key for key in self._demands.required if state.get(key) is None):
            raise InputError(f"the state lacks {', '.join(absent)}")
        if any(state.get(key, step) != step for key in ("step", "current_step")):
            raise InputError(f"the state's own step is not {step}; keep it under another key")
        self._compatibility = self._compatibility | meta.to_json(state.get("compatibility") or {})
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        given = {"next_step": step + 1, "tokens_processed": 0, **self._compatibility, **state}
        whole = dict.fromkeys(_ALWAYS_THERE.split()) | given | randomness.capture_random_state()
        whole |= {key: int(given[key]) for key in ("next_step", "tokens_processed")}
        whole |= {
            "step": step,
            "current_step": step,
            "created_at": now,
            "saved_at": now,
            SCHEMA: resuming.VERSION,
        }
        commits = {name: tables.commit(f"{self._session.folder}/{name}") for name in self._logs}
        whole |= {"compatibility": self._compatibility, "artifact_commits": commits}
        path = f"{self._folder}/checkpoint_step_{step:06d}.pt"
        with self._session.replacing(path) as sink:
            sink.raising(lambda: torch.save(whole, sink))  # type: ignore[arg-type]
            resuming.load(f"/proc/self/fd/{sink.fd}", lazily=True)  # rather now than after a crash
        summary = whole | {"compatibility_hash": pointers.fingerprint(self._compatibility)}
        record = pointers.record(path, summary, pointers.sha256_file(path))
        self._point(
            {
                POINTER: pointers.pointer_bytes(record),
                INVENTORY: pointers.inventory_with(self._folder, record),
            }
        )
        self._step = step
        self._publish(path)
        return Path(path)

    def _point(self, updates: Mapping[str, bytes]) -> None:
        for name, data in updates.items():
            with self._session.replacing(f"{self._folder}/{name}") as sink:
                sink.write(data)
