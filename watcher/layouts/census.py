"""Census layers: scratch directories of chunks that their extractor never merged."""

import functools
import os
from dataclasses import dataclass
from typing import Any

from runstow.store.errors import UnsupportedError
from runstow.store.producers import census, layers, merge
from runstow.store.producers.census import AmbiguousError, Scratch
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


@dataclass(frozen=True, kw_only=True)
class CensusLayout:
    """The layout of census layers.

    `merge_now` is `finalize`: it also publishes a complete layer whose extractor is still alive.
    """

    merge_now: bool = False
    allow_pickle: bool = False

    def claim(self, view: View, free: set[str]) -> set[str]:
        return _claim(view, free)

    def look(self, view: View, names: set[str]) -> list[Unit]:
        return _look(self, view, names)


def _claim(view: View, free: set[str]) -> set[str]:
    folder, names = view.folder, set()
    for name in free & folder.dirs:
        if census.LAYER.fullmatch(name):
            names |= {name} if any(map(census.CHUNK.fullmatch, folder.peek(name))) else set()
        elif (output := census.output_name(name)) and _is_scratch(folder, name, output):
            names |= {name} | ({output, f"{output}.partial"} & folder.files.keys())
    return names


def _is_scratch(folder: Folder, name: str, output: str) -> bool:
    files = folder.peek(name)
    if not census.LAYER.fullmatch(output.removesuffix(".npz")):
        return any(
            map(census.is_scratch_file if output in folder.files else census.CHUNK.fullmatch, files)
        )
    is_emptied = output in folder.files and not disk.list_names(folder.at(name))
    return is_emptied or any(map(census.is_scratch_file, files))


def _look(layout: CensusLayout, view: View, names: set[str]) -> list[Unit]:
    units, by_output = [], dict[str, list[Folder]]()
    for name in sorted(names & view.folder.dirs):
        folder = view.folder.sub(name)
        if output := census.output_name(name):
            by_output.setdefault(view.folder.at(output), []).append(folder)
        elif {census.JOURNAL, census.METADATA} & folder.files.keys():
            plan, settle = view.plan(folder), 1 if census.METADATA in folder.files else 300
            kept = Artifact(view.watch.ref(folder.path), folder.path, plan, settle_seconds=settle)
            units.append(Unit([folder.path], [], [kept]))
    for output, folders in by_output.items():
        units.append(
            isolated(folders[0].path, functools.partial(_layer, layout, view, output, folders))
        )
    return units


def _layer(layout: CensusLayout, view: View, output: str, folders: list[Folder]) -> Unit:
    unit = Unit([*(folder.path for folder in folders), output, f"{output}.partial"])
    if output in view.files and not layout.merge_now:
        unit.artifacts = loose.tensor_file(view, output).artifacts
    try:
        unit.findings = _findings(layout, view, output, folders)
    except (AmbiguousError, UnsupportedError, PermissionError) as error:
        why = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) else str(error)
        finding = Finding(
            "census-ambiguous", folders[0].path, f"can't be merged: {why}", transient=True
        )
        if "pickle" in why:
            finding.command = f"runstow finalize {shell_word(view.path)} --allow-pickle"
        unit.findings = [finding]
    return unit


def _findings(
    layout: CensusLayout, view: View, output: str, folders: list[Folder]
) -> list[Finding]:
    for folder in folders:
        for name in [*folder.others, *folder.dirs]:
            if census.is_scratch_file(name):
                raise AmbiguousError(f"{name} is not a regular file")
    if output not in view.files and os.path.lexists(output):
        raise AmbiguousError(f"{os.path.basename(output)} is not a regular file")
    scratches = [census.read_scratch(folder.path, folder.files) for folder in folders]
    if layout.allow_pickle:
        for scratch in scratches:
            merge.find_torn_pickles(scratch)
    existing = _whole_output(view, output, scratches)
    findings = []
    if not existing and all(map(_has_only_temps, folders)):
        for folder in folders:
            findings += _clearing(layout, view, output, folder.path, set())
        return findings
    choice = layers.choose(scratches, existing, functools.partial(_is_prefix, layout, view))
    if choice.source:
        findings = _merging(layout, view, output, choice.source, choice)
    elif existing:
        for scratch in [*(short for short, _ in choice.prefixes), *choice.merged]:
            findings += _clearing(layout, view, output, scratch.path, existing.held_chunks(scratch))
    if findings and f"{output}.partial" in view.files:
        findings[-1].actions.insert(0, SetAside(f"{output}.partial"))
    return findings


def _has_only_temps(folder: Folder) -> bool:
    names = [name for name in folder.files if census.is_scratch_file(name)]
    return bool(names) and all(map(census.is_temp, names))


def _merging(
    layout: CensusLayout, view: View, output: str, source: Scratch, choice: layers.Choice
) -> list[Finding]:
    """Publish `source`, and clear each scratch of the layer."""
    if source.pickled and not layout.allow_pickle:
        raise AmbiguousError(
            f"{source.pickled[0]} holds Python objects, and no pickle is run unasked"
        )
    rows = source.rows()
    is_alone = not (choice.prefixes or choice.merged)
    # An earlier run's scratch goes before its .npz does: else it would look like a later run's.
    earlier = [short for short, long in choice.prefixes if long is not source] + choice.merged
    findings = []
    for scratch in earlier:
        findings += _clearing(layout, view, output, scratch.path, set())
    findings.append(_publishing(layout, view, output, source, rows, is_alone=is_alone))
    # The source goes last: as long as it is there, it shows that the shorter ones are not needed.
    for short, long in choice.prefixes:
        if long is source:
            held = short.chunks_within(merge.prefix_rows(short))
            findings += _clearing(layout, view, output, short.path, held)
    return findings + _clearing(layout, view, output, source.path, source.chunks_within(rows))


def _files_in(view: View, scratch_path: str) -> list[str]:
    folder = view.folder.sub(os.path.basename(scratch_path))
    return [folder.at(name) for name in folder.files]


def _is_prefix(layout: CensusLayout, view: View, short: Scratch, long: Scratch) -> bool:
    what = f"prefix of {os.path.basename(long.path)} (pickles {layout.allow_pickle})"
    paths = [short.path, *_files_in(view, short.path), *_files_in(view, long.path)]
    return view.once(what, paths, lambda: merge.is_prefix(short, long))


def _whole_output(view: View, output: str, scratches: list[Scratch]) -> layers.Output | None:
    if output not in view.files or view.damage(output):
        return None
    overlap = functools.partial(_overlap, view, output)
    is_their_merge = functools.partial(_is_made_from, view, output, scratches)
    return layers.Output(output, overlap, view.watch.keep_dtype, is_their_merge)


def _overlap(view: View, output: str, scratch: Scratch) -> merge.Overlap:
    def measure() -> list[Any]:
        rows, fields, contained, agrees, halved = merge.overlap(output, scratch)
        return [rows, sorted(fields), sorted(contained), agrees, sorted(halved)]

    what = f"overlap with {os.path.basename(scratch.path)}"
    paths = [output, *_files_in(view, scratch.path)]
    rows, fields, contained, agrees, halved = view.once(what, paths, measure)
    return merge.Overlap(rows, set(fields), set(contained), agrees, set(halved))


def _is_made_from(view: View, output: str, scratches: list[Scratch]) -> bool:
    made = view.repair_that_wrote(output)
    return bool(made and made.path in [scratch.path for scratch in scratches])


def _publishing(
    layout: CensusLayout, view: View, output: str, scratch: Scratch, rows: int, *, is_alone: bool
) -> Finding:
    keep_dtype, expected = view.watch.keep_dtype, census.expected_rows(view.path)
    dropped = scratch.rows_seen - rows
    is_partial = rows < (scratch.rows_seen if expected is None else expected)
    details = {
        "rows": rows,
        "rows_dropped": dropped,
        "rows_expected": expected,
        "partial": is_partial,
    }

    def produce(sink: disk.Sink) -> dict[str, Any]:
        wide = merge.write_npz(sink, scratch, rows, keep_dtype)
        remark = f"; {', '.join(wide)} stays float32, being too large for float16"
        return {"kept_float32": wide, "remark": remark} if wide else {}

    is_new = output not in view.files
    summary = (
        f"{'publish' if is_new else 'rebuild'} {os.path.basename(output)}: {count(rows, 'row')}"
    )
    summary += f" kept, {dropped:,} dropped" + (
        "" if expected is None else f", {expected:,} expected"
    )
    return Finding(
        "census-publish",
        scratch.path,
        summary + (" (partial)" if is_partial else ""),
        [Write(output, produce, scratch.merged_bytes(rows, keep_dtype))],
        "mend" if is_new else "clear",
        details,
        beside_other_hosts=is_new,
        beside_writer=layout.merge_now and is_new and is_alone and rows == expected,
    )


def _clearing(
    layout: CensusLayout, view: View, output: str, scratch_path: str, held: set[str]
) -> list[Finding]:
    """Delete the chunks that are `held` in the .npz, and set the scratch's other files aside."""
    paths = _files_in(view, scratch_path)
    known = {path for path in paths if census.is_scratch_file(os.path.basename(path))}
    actions: list[Action] = []
    for path in census.clearing_order(known, held):
        actions.append(Discard(path, output) if path in held else SetAside(path))
    if len(known) == len(disk.list_names(scratch_path)):
        actions.append(SetAside(scratch_path))
    summary = f"clear the scratch of {os.path.basename(output)}"
    finding = Finding("census-clear", scratch_path, summary, actions)
    if layout.merge_now:
        finding.note_if_alive = "left to its extractor, which is alive"
    return [finding] if actions else []
