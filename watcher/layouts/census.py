"""Census layers: scratch directories of chunks that their extractor never merged."""

import functools
import os
from dataclasses import dataclass
from typing import Any, TypedDict

from runstow.store.errors import UnsupportedError
from runstow.store.producers import census, layers, merge, overlaps
from runstow.store.producers.census import AmbiguousError, PickleError
from runstow.store.producers.overlaps import Overlap
from runstow.store.producers.scratches import Scratch, read_scratch
from runstow.store.system import disk
from runstow.store.system.text import count, shell_word
from runstow.watcher.layouts import loose
from runstow.watcher.layouts.findings import (
    Action,
    Artifact,
    Discard,
    Finding,
    SetAside,
    Unit,
    Write,
    isolated,
)
from runstow.watcher.layouts.folders import Folder
from runstow.watcher.layouts.view import View

# How long a layer that stays in chunks must be quiet before it is stored.
_SETTLE_SECONDS_IF_FINISHED = 1
_SETTLE_SECONDS_IF_UNFINISHED = 300


@dataclass(frozen=True, kw_only=True)
class CensusLayout:
    """The layout of census layers.

    `merge_now` is `finalize`: it also publishes a complete layer whose extractor is still alive.
    """

    merge_now: bool = False
    allow_pickle: bool = False

    def claim(self, view: View, free: set[str]) -> set[str]:
        folder = view.folder
        names = set()
        for name in free & folder.dirs:
            output = census.output_name(name)
            if output and _is_scratch(folder, name, output):
                names.add(name)
                names |= {output, f"{output}.partial"} & folder.files.keys()
            elif census.LAYER.fullmatch(name) and any(map(census.is_chunk, folder.peek(name))):
                names.add(name)
        return names

    def look(self, view: View, names: set[str]) -> list[Unit]:
        units = []
        by_output: dict[str, list[Folder]] = {}
        for name in sorted(names & view.folder.dirs):
            folder = view.folder.sub(name)
            output = census.output_name(name)
            if output:
                by_output.setdefault(view.folder.at(output), []).append(folder)
            elif census.JOURNAL in folder.files or census.METADATA in folder.files:
                units.append(_kept_in_chunks(view, folder))
        for output, folders in by_output.items():
            layer = _Layer(
                view, output, folders, merge_now=self.merge_now, allow_pickle=self.allow_pickle
            )
            units.append(isolated(folders[0].path, layer.unit))
        return units


def _is_scratch(folder: Folder, name: str, output: str) -> bool:
    """Whether a subfolder that is named like the scratch of `output` is one."""
    files = folder.peek(name)
    has_output = output in folder.files
    is_named_for_a_layer = census.LAYER.fullmatch(output.removesuffix(".npz"))
    if is_named_for_a_layer and has_output and not disk.list_names(folder.at(name)):
        return True
    if is_named_for_a_layer or has_output:
        return any(map(census.is_scratch_file, files))
    return any(map(census.is_chunk, files))


def _kept_in_chunks(view: View, folder: Folder) -> Unit:
    """A folder with a layer's own name is not merged, but stored as it is."""
    is_finished = census.METADATA in folder.files
    settle_seconds = _SETTLE_SECONDS_IF_FINISHED if is_finished else _SETTLE_SECONDS_IF_UNFINISHED
    artifact = Artifact(
        ref=view.watch.ref(folder.path),
        path=folder.path,
        plan=view.plan(folder),
        settle_seconds=settle_seconds,
    )
    return Unit([folder.path], artifacts=[artifact])


class _RememberedOverlap(TypedDict):
    """An `Overlap` as JSON."""

    rows: int
    fields: list[str]
    agrees: bool
    contained: list[str]
    halved: list[str]


@dataclass
class _Layer:
    """One layer: the path of its .npz, which need not exist, and its scratch folders."""

    view: View
    output: str
    folders: list[Folder]
    merge_now: bool
    allow_pickle: bool

    @property
    def name(self) -> str:
        return os.path.basename(self.output)

    @property
    def partial_output(self) -> str:
        """Where an extractor writes the .npz before it renames it."""
        return f"{self.output}.partial"

    @property
    def has_output(self) -> bool:
        return self.output in self.view.files

    def unit(self) -> Unit:
        scratch_paths = [folder.path for folder in self.folders]
        unit = Unit([*scratch_paths, self.output, self.partial_output])
        if self.has_output and not self.merge_now:
            unit.artifacts = loose.tensor_file(self.view, self.output).artifacts
        try:
            unit.findings = self._repairs()
        except PickleError as error:
            command = f"runstow finalize {shell_word(self.view.path)} --allow-pickle"
            unit.findings = [self._ambiguous(str(error), command)]
        except (AmbiguousError, UnsupportedError) as error:
            unit.findings = [self._ambiguous(str(error))]
        except PermissionError as error:
            unit.findings = [self._ambiguous(f"{error.filename}: {error.strerror}")]
        return unit

    def _ambiguous(self, why: str, command: str = "") -> Finding:
        return Finding(
            rule="census-ambiguous",
            path=self.folders[0].path,
            summary=f"can't be merged: {why}",
            command=command,
            transient=True,
        )

    def _repairs(self) -> list[Finding]:
        """The steps that leave just a whole .npz, or AmbiguousError."""
        self._require_regular_files()
        scratches = [read_scratch(folder.path, folder.files) for folder in self.folders]
        if self.allow_pickle:
            for scratch in scratches:
                merge.find_torn_pickles(scratch)
        existing = self._whole_output()
        findings = []
        if not existing and all(map(_has_only_temps, self.folders)):
            for scratch in scratches:
                findings += self._clear(scratch, held=set())
            return findings
        choice = layers.choose(scratches, existing, self._is_prefix)
        if choice.source:
            findings = self._merge(choice.source, choice)
        elif existing:
            shorter = [prefix.short for prefix in choice.prefixes]
            for scratch in shorter + choice.merged:
                findings += self._clear(scratch, held=existing.held_chunks(scratch))
        if findings and self.partial_output in self.view.files:
            findings[-1].actions.insert(0, SetAside(self.partial_output))
        return findings

    def _require_regular_files(self) -> None:
        for folder in self.folders:
            for name in [*folder.others, *folder.dirs]:
                if census.is_scratch_file(name):
                    raise AmbiguousError(f"{name} is not a regular file")
        if not self.has_output and os.path.lexists(self.output):
            raise AmbiguousError(f"{self.name} is not a regular file")

    def _merge(self, source: Scratch, choice: layers.Choice) -> list[Finding]:
        """Publish `source`, and clear each scratch of the layer."""
        if source.pickled and not self.allow_pickle:
            raise PickleError(
                f"{source.pickled[0]} holds Python objects, and a pickle is only run on request"
            )
        rows = source.rows()
        findings = []
        # An earlier run's scratch must go before its .npz, or it would look like a later run's.
        earlier = [short for short, long in choice.prefixes if long is not source]
        for scratch in earlier + choice.merged:
            findings += self._clear(scratch, held=set())
        is_alone = not (choice.prefixes or choice.merged)
        findings.append(self._publish(source, rows, is_alone=is_alone))
        for short, long in choice.prefixes:
            if long is source:
                findings += self._clear(short, held=short.chunks_within(short.prefix_rows()))
        # The source goes last: while it is there, it shows that the shorter ones are not needed.
        findings += self._clear(source, held=source.chunks_within(rows))
        return findings

    def _publish(self, scratch: Scratch, rows: int, *, is_alone: bool) -> Finding:
        """Write the .npz. `is_alone` says that the layer has no other scratch."""
        expected = census.expected_rows(self.view.path)
        dropped = scratch.rows_seen - rows
        is_partial = dropped > 0 if expected is None else rows < expected
        is_new = not self.has_output
        verb = "publish" if is_new else "rebuild"
        summary = f"{verb} {self.name}: {count(rows, 'row')} kept, {dropped:,} dropped"
        if expected is not None:
            summary += f", {expected:,} expected"
        if is_partial:
            summary += " (partial)"
        keep_dtype = self.view.watch.keep_dtype
        write = Write(
            self.output,
            produce=functools.partial(_write_npz, scratch, rows, keep_dtype=keep_dtype),
            size_bytes=merge.estimate_bytes(scratch, rows, keep_dtype=keep_dtype),
        )
        return Finding(
            rule="census-publish",
            path=scratch.path,
            summary=summary,
            actions=[write],
            wait="mend" if is_new else "clear",
            details={
                "rows": rows,
                "rows_dropped": dropped,
                "rows_expected": expected,
                "partial": is_partial,
            },
            beside_other_hosts=is_new,
            beside_writer=self.merge_now and is_new and is_alone and rows == expected,
        )

    def _clear(self, scratch: Scratch, held: set[str]) -> list[Finding]:
        """Delete the chunks that are `held` in the .npz, and set its other files aside."""
        paths = self._files_in(scratch)
        ours = {path for path in paths if census.is_scratch_file(os.path.basename(path))}
        actions: list[Action] = []
        for path in census.clearing_order(ours, held):
            if path in held:
                actions.append(Discard(path, kept_in=self.output))
            else:
                actions.append(SetAside(path))
        # A person's own files stay, and so does the folder that has them.
        if len(ours) == len(disk.list_names(scratch.path)):
            actions.append(SetAside(scratch.path))
        if not actions:
            return []
        finding = Finding(
            rule="census-clear",
            path=scratch.path,
            summary=f"clear the scratch of {self.name}",
            actions=actions,
        )
        if self.merge_now:
            finding.note_if_alive = "left to its extractor, which is alive"
        return [finding]

    def _files_in(self, scratch: Scratch) -> list[str]:
        folder = self.view.folder.sub(scratch.name)
        return [folder.at(name) for name in folder.files]

    def _whole_output(self) -> layers.Output | None:
        if not self.has_output or self.view.damage(self.output):
            return None
        return layers.Output(
            path=self.output,
            overlap=self._overlap,
            keep_dtype=self.view.watch.keep_dtype,
            is_their_merge=self._was_merged_by_a_repair,
        )

    def _was_merged_by_a_repair(self) -> bool:
        """Whether a repair made this very .npz from one of these scratches."""
        repair = self.view.repair_that_wrote(self.output)
        return repair is not None and any(repair.path == folder.path for folder in self.folders)

    def _is_prefix(self, short: Scratch, long: Scratch) -> bool:
        """`overlaps.is_prefix`, remembered until a file changes."""
        what = f"prefix of {long.name} (pickles {self.allow_pickle})"
        paths = [short.path, *self._files_in(short), *self._files_in(long)]
        return self.view.once(what, paths, lambda: overlaps.is_prefix(short, long))

    def _overlap(self, scratch: Scratch) -> Overlap:
        """`overlaps.measure`, remembered until a file changes."""

        def measure() -> _RememberedOverlap:
            overlap = overlaps.measure(self.output, scratch)
            return _RememberedOverlap(
                rows=overlap.rows,
                fields=sorted(overlap.fields),
                agrees=overlap.agrees,
                contained=sorted(overlap.contained),
                halved=sorted(overlap.halved),
            )

        paths = [self.output, *self._files_in(scratch)]
        remembered = self.view.once(f"comparison with {scratch.name}", paths, measure)
        return Overlap(
            rows=remembered["rows"],
            fields=set(remembered["fields"]),
            agrees=remembered["agrees"],
            contained=set(remembered["contained"]),
            halved=set(remembered["halved"]),
        )


def _has_only_temps(folder: Folder) -> bool:
    """Whether its extractor died before it had named a single chunk."""
    names = [name for name in folder.files if census.is_scratch_file(name)]
    return bool(names) and all(map(census.is_temp, names))


def _write_npz(scratch: Scratch, rows: int, sink: disk.Sink, *, keep_dtype: bool) -> dict[str, Any]:
    """Merge into `sink`. Returns the details that only the merge can tell."""
    kept_float32 = merge.write_npz(sink, scratch, rows, keep_dtype=keep_dtype)
    if not kept_float32:
        return {}
    remark = f"; {', '.join(kept_float32)} stays float32, being too large for float16"
    return {"kept_float32": kept_float32, "remark": remark}
