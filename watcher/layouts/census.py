"""Census layers: scratch directories of chunks that their extractor never merged."""

import os
from contextlib import suppress
from typing import Any

from runstow.store import disk
from runstow.store.errors import UnsupportedError
from runstow.store.runs import census, merge
from runstow.store.runs.census import AmbiguousError, Scratch
from runstow.store.text import count, shell_word
from runstow.watcher import repairs
from runstow.watcher.findings import Action, Artifact, Discard, Finding, SetAside, Unit, Write
from runstow.watcher.folders import Folder
from runstow.watcher.layouts import loose
from runstow.watcher.site import Site

_CLOCK_SLACK_NS = 60 * 10**9


def claim(site: Site, free: set[str]) -> set[str]:
    folder, names = site.folder, set()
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


def look(site: Site, names: set[str]) -> list[Unit]:
    units, by_output = [], dict[str, list[Folder]]()
    for name in sorted(names & site.folder.dirs):
        folder = site.folder.sub(name)
        if output := census.output_name(name):
            by_output.setdefault(site.folder.at(output), []).append(folder)
        elif {census.JOURNAL, census.METADATA} & folder.files.keys():
            plan, settle = site.plan(folder), 1 if census.METADATA in folder.files else 300
            kept = Artifact(site.watch.ref(folder.path), folder.path, plan, settle_seconds=settle)
            units.append(Unit([folder.path], [], [kept]))
    return units + [_layer(site, output, folders) for output, folders in by_output.items()]


def _layer(site: Site, output: str, folders: list[Folder]) -> Unit:
    unit = Unit([*(folder.path for folder in folders), output, f"{output}.partial"])
    if output in site.files and not site.mode.finalize:
        unit.artifacts = loose.tensor_file(site, output).artifacts
    try:
        if len(folders) > 1:
            others = " and ".join(folder.name for folder in folders[1:])
            raise AmbiguousError(f"{others} would give the same .npz; move away all but one")
        unit.findings = _findings(site, output, folders[0])
    except (AmbiguousError, UnsupportedError, PermissionError) as error:
        why = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) else str(error)
        finding = Finding(
            "census-ambiguous", folders[0].path, f"can't be merged: {why}", transient=True
        )
        if "pickle" in why:
            finding.command = f"runstow finalize {shell_word(site.path)} --allow-pickle"
        unit.findings = [finding]
    return unit


def _findings(site: Site, output: str, folder: Folder) -> list[Finding]:
    if odd := [n for n in [*folder.others, *folder.dirs] if census.is_scratch_file(n)]:
        raise AmbiguousError(f"{odd[0]} is not a regular file")
    if output not in site.files and os.path.lexists(output):
        raise AmbiguousError(f"{os.path.basename(output)} is not a regular file")
    scratch = census.read_scratch(folder.path, folder.files)
    if output in site.files and not site.damage(output):
        contained = _compare(site, output, folder, scratch)
        if contained is not None:
            return _clearing(site, output, folder, contained)
    if scratch.pickled and not site.mode.allow_pickle:
        raise AmbiguousError(
            f"{scratch.pickled[0]} holds Python objects, and no pickle is run unasked"
        )
    merge.find_torn_pickles(scratch)
    rows, contained = scratch.rows(), set()
    for name in scratch.chunks.keys() - scratch.pickled:
        end = 0
        for chunk in scratch.leading(name):
            contained |= {chunk.path} if (end := end + chunk.rows) <= rows else set()
    return [_publishing(site, output, scratch, rows), *_clearing(site, output, folder, contained)]


def _compare(site: Site, output: str, folder: Folder, scratch: Scratch) -> set[str] | None:
    """The chunks that a whole .npz holds, if it is to stay; None if it is to be rebuilt."""

    def measure() -> list[Any]:
        rows, fields, contained, agrees, halved = merge.overlap(output, scratch)
        return [rows, sorted(fields), sorted(contained), agrees, sorted(halved)]

    paths = [output, *map(folder.at, folder.files)]
    its_rows, its_fields, contained, agrees, halved = site.once("overlap", paths, measure)
    whole = {chunk.path for chunks in scratch.chunks.values() for chunk in chunks if chunk.header}
    is_all_there, has_fields = whole <= set(contained), set(its_fields) == scratch.chunks.keys()
    if site.watch.keep_dtype and halved:
        contained = set(contained) - set(halved)
        with suppress(AmbiguousError):
            if agrees and has_fields and scratch.rows() >= its_rows:
                return None
    if is_all_there:
        return set(contained)
    try:
        rows, name = scratch.rows(), os.path.basename(output)
    except census.NoRowsError:
        if agrees and _is_made_from(site, output, folder):  # its first chunks were cleared
            return set(contained)
        raise
    if agrees and rows == its_rows and has_fields:
        return set(contained)
    if rows < its_rows or not set(its_fields) <= scratch.chunks.keys():
        gives = f"{count(rows, 'row')} of {count(len(scratch.chunks), 'field')}"
        has = f"{count(its_rows, 'row')} of {count(len(its_fields), 'field')}"
        raise AmbiguousError(f"it gives {gives}, but {name} has {has} from another run")
    newest_ns = max(status.st_mtime_ns for status in folder.files.values())
    is_later = site.files[output].st_mtime_ns > newest_ns + _CLOCK_SLACK_NS
    # A rerun takes a new random name, so this scratch may be what an older run left behind.
    if is_later and not agrees and not folder.name.endswith(".tmp"):
        raise AmbiguousError(f"{name} is newer, and has other rows")
    return None


def _is_made_from(site: Site, output: str, folder: Folder) -> bool:
    history = repairs.of_site(site.root.open(), site.path) if site.root.exists() else []
    made = repairs.publication(history, output, site.files[output])
    return bool(made and made.record["path"] == folder.path)


def _publishing(site: Site, output: str, scratch: Scratch, rows: int) -> Finding:
    keep_dtype, expected = site.watch.keep_dtype, census.expected_rows(site.path)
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

    is_new = output not in site.files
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
        beside_writer=site.mode.finalize and is_new and rows == expected,
    )


def _clearing(site: Site, output: str, folder: Folder, contained: set[str]) -> list[Finding]:
    known = {folder.at(name) for name in folder.files if census.is_scratch_file(name)}
    # What the .npz lacks goes first, so that a half-cleared scratch never looks like another run's.
    lacking = sorted(
        known - contained, key=lambda path: (census.CHUNK.fullmatch(path) is None, path)
    )
    actions: list[Action] = [SetAside(path) for path in lacking]
    actions += [Discard(path, output) for path in sorted(contained)]
    actions += [SetAside(path) for path in [f"{output}.partial"] if path in site.files]
    if len(known) == len(disk.list_names(folder.path)):
        actions.append(SetAside(folder.path))
    summary = f"clear the scratch of {os.path.basename(output)}"
    return [Finding("census-clear", folder.path, summary, actions)] if actions else []
