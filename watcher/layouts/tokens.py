"""Token datasets: tokens.npy, four index arrays for each epoch, and metadata.json written last."""

import functools
import json
import re

import numpy as np

from runstow.store.errors import FormatError, UnsupportedError
from runstow.store.system.source import open_file, read_small
from runstow.store.system.text import count, shell_word
from runstow.store.tensors.formats import npy
from runstow.watcher.layouts.findings import Artifact, Finding, SetAside, Unit
from runstow.watcher.layouts.folders import Folder
from runstow.watcher.layouts.view import View

TOKENS, METADATA = "tokens.npy", "metadata.json"
_INDEXES = ("inst_start.npy", "inst_len.npy", "resp_start.npy", "resp_len.npy")
_EPOCH = re.compile(r"epoch_[0-9]{1,9}")
_STALE_NS = 6 * 3600 * 10**9
_SLACK_NS = 2 * 10**9
_ROWS_AT_ONCE = 1 << 18


def claim(view: View, free: set[str]) -> set[str]:
    folder = view.folder
    epochs = (
        {name for name in free & folder.dirs if _EPOCH.fullmatch(name)} if TOKENS in free else set()
    )
    is_ours = any(
        folder.peek(name).keys() <= set(_INDEXES) or _INDEXES[0] in folder.peek(name)
        for name in epochs
    )
    return epochs | (free & {TOKENS, METADATA} & folder.files.keys()) if is_ours else set()


def look(view: View, names: set[str]) -> list[Unit]:
    folder = view.folder
    unit = Unit([folder.at(name) for name in sorted(names)], own_folder=view.path)
    epochs = [folder.sub(name) for name in sorted(names & folder.dirs, key=lambda n: int(n[6:]))]
    copy = next(view.stored(view.watch.ref(view.path)), None)
    rerun = Finding("tokens-incomplete", view.path, "", transient=True)
    rerun.command = f"runstow get {copy[:16]} {shell_word(view.path + '.stored')}" if copy else ""
    advice = "run the sampler again" + (", or use the stored snapshot" if copy else "")
    if METADATA not in names or TOKENS not in names:
        rerun.summary = (
            f"is incomplete, having no {METADATA if TOKENS in names else TOKENS}: {advice}"
        )
        return [Unit(unit.roots, [rerun])]
    if not _is_described(folder.at(METADATA)):
        rerun.summary = f"has no total_length and max_seq_len in {METADATA}: {advice}"
        return [Unit(unit.roots, [rerun])]
    stale = _stale(folder, epochs)
    current = epochs[: len(epochs) - len(stale)]
    if problem := _problem(view, current):
        path, summary = folder.at(METADATA), f"set it aside so that readers fail loudly: {problem}"
        rerun.summary = f"is damaged ({problem}): {advice}"
        unit.findings = [
            Finding("tokens-damaged", path, summary, [SetAside(path)], blocks_resume=True),
            rerun,
        ]
        return [unit]
    if stale:
        summary = f"set aside {count(len(stale), 'epoch')} left from an earlier run"
        actions = [SetAside(epoch.path) for epoch in reversed(stale)]
        unit.findings.append(
            Finding("tokens-stale", stale[0].path, summary, [*actions], blocks_resume=True)
        )
    written = [
        folder.files[TOKENS],
        *(status for epoch in current for status in epoch.files.values()),
    ]
    if (
        max(status.st_mtime_ns for status in written)
        > folder.files[METADATA].st_mtime_ns + _SLACK_NS
    ):
        summary = (
            "is older than the data: a rerun died, or this is a copy. If it is sound, touch it"
        )
        command = f"touch {shell_word(folder.at(METADATA))}"
        unit.findings.append(
            Finding("tokens-order", folder.at(METADATA), summary, command=command, transient=True)
        )
    if not unit.findings:
        plan = view.plan(folder, names)
        unit.artifacts = [
            Artifact(view.watch.ref(view.path), view.path, plan, meta={"epochs": len(epochs)})
        ]
    return [unit]


def _is_described(path: str) -> bool:
    try:
        return {"total_length", "max_seq_len"} <= set(json.loads(read_small(path)))
    except (ValueError, TypeError, RecursionError):
        return False


def _stale(folder: Folder, epochs: list[Folder]) -> list[Folder]:
    tokens_ns = folder.files[TOKENS].st_mtime_ns
    times = [
        max((status.st_mtime_ns for status in e.files.values()), default=tokens_ns) for e in epochs
    ]
    if epochs[0].name != "epoch_0" or times[0] < tokens_ns:
        return []
    keep = max(index for index, time_ns in enumerate(times) if time_ns >= tokens_ns - _STALE_NS)
    return epochs[keep + 1 :]


def _problem(view: View, epochs: list[Folder]) -> str | None:
    tokens, files = view.folder.at(TOKENS), view.folder.files
    is_newer = files[TOKENS].st_mtime_ns > files[METADATA].st_mtime_ns
    if is_newer and view.has_holes(tokens):
        return f"{TOKENS} was never filled"
    if damage := view.damage(tokens):
        return f"{TOKENS}: {damage}"
    for epoch in epochs:
        if absent := [name for name in _INDEXES if name not in epoch.files]:
            return f"{epoch.name} lacks {absent[0]}"
        paths = [*(epoch.at(name) for name in _INDEXES), tokens]
        if problem := view.once("indexes", paths, functools.partial(_index_problem, paths)):
            return f"{epoch.name}: {problem}"
    return None


def _index_problem(paths: list[str]) -> str | None:
    headers = []
    for name, path in zip((*_INDEXES, TOKENS), paths, strict=True):
        try:
            with open_file(path) as source:
                headers.append(npy.read_header(source))
        except FormatError as error:
            return f"{name}: {error}"
    if (
        any(len(header.shape) != 1 or header.dtype.kind not in "iu" for header in headers[:4])
        or not headers[4].shape
    ):
        raise UnsupportedError("its indexes are not lists of integers")
    if len({header.shape for header in headers[:4]}) > 1:
        return "its indexes differ in length"
    for first in range(0, total := headers[0].shape[0], _ROWS_AT_ONCE):
        columns = []
        for path, header in zip(paths[:4], headers, strict=False):
            item, rows = header.dtype.itemsize, min(_ROWS_AT_ONCE, total - first)
            with open_file(path) as source:
                data = source.read(header.offset + first * item, rows * item)
            columns.append(np.frombuffer(data, header.dtype).astype(np.int64))
        if (columns[0] + columns[1] != columns[2]).any():
            return "inst_start + inst_len is not resp_start"
        if (columns[2] + columns[3]).max() > headers[4].shape[0]:
            return f"it reaches past the end of {TOKENS}"
    return None
