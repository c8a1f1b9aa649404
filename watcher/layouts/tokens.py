"""Token datasets: tokens.npy, four index arrays for each epoch, and metadata.json written last."""

import functools
import json

import numpy as np

from runstow.store.errors import FormatError, UnsupportedError
from runstow.store.producers import tokens
from runstow.store.producers.tokens import INDEX_FILES, METADATA, TOKENS
from runstow.store.system.source import open_file, read_small
from runstow.store.system.text import count, shell_word
from runstow.store.tensors.formats import npy
from runstow.watcher.layouts.findings import Action, Artifact, Finding, SetAside, Unit
from runstow.watcher.layouts.folders import Folder
from runstow.watcher.layouts.view import View

# An epoch that is this much older than tokens.npy is an earlier run's.
_STALE_NS = 6 * 3600 * 10**9
# The data may be this much newer than metadata.json before that is reported.
_SLACK_NS = 2 * 10**9
_ROWS_AT_ONCE = 1 << 18


def claim(view: View, free: set[str]) -> set[str]:
    if TOKENS not in free:
        return set()
    folder = view.folder
    epochs = {name for name in free & folder.dirs if tokens.is_epoch(name)}
    if not any(_looks_like_an_epoch(folder, name) for name in epochs):
        return set()
    return epochs | (free & {TOKENS, METADATA} & folder.files.keys())


def _looks_like_an_epoch(folder: Folder, name: str) -> bool:
    """Whether a subfolder has the first index, or else nothing but indexes."""
    files = folder.peek(name)
    return INDEX_FILES[tokens.INST_START] in files or files.keys() <= set(INDEX_FILES)


def look(view: View, names: set[str]) -> list[Unit]:
    folder = view.folder
    roots = [folder.at(name) for name in sorted(names)]
    epochs = [folder.sub(name) for name in sorted(names & folder.dirs, key=tokens.epoch_number)]
    incompleteness = _incompleteness(folder, names)
    if incompleteness:
        return [Unit(roots, findings=[_needs_rerun(view, incompleteness)])]
    unit = Unit(roots, findings=_findings(view, epochs), own_folder=view.path)
    if not unit.findings:
        dataset = Artifact(
            ref=view.watch.ref(view.path),
            path=view.path,
            plan=view.plan(folder, names),
            meta={"epochs": len(epochs)},
        )
        unit.artifacts.append(dataset)
    return [unit]


def _incompleteness(folder: Folder, names: set[str]) -> str | None:
    """What shows that the sampler did not finish, as a statement about the dataset."""
    for name in (TOKENS, METADATA):
        if name not in names:
            return f"is incomplete, having no {name}"
    if not _has_required_keys(folder.at(METADATA)):
        return f"has no {tokens.TOTAL_LENGTH} and {tokens.MAX_SEQ_LEN} in {METADATA}"
    return None


def _has_required_keys(metadata_path: str) -> bool:
    try:
        keys = set(json.loads(read_small(metadata_path)))
    except (ValueError, TypeError, RecursionError):
        return False
    return {tokens.TOTAL_LENGTH, tokens.MAX_SEQ_LEN} <= keys


def _findings(view: View, epochs: list[Folder]) -> list[Finding]:
    """What is wrong with a dataset that has all of its files."""
    current, stale = _split_off_stale(view.folder, epochs)
    damage = _damage(view, current)
    if damage:
        return [_damaged(view, damage), _needs_rerun(view, f"is damaged ({damage})")]
    findings = []
    if stale:
        findings.append(_stale(stale))
    if _is_metadata_older(view.folder, current):
        findings.append(_out_of_order(view))
    return findings


def _needs_rerun(view: View, state: str) -> Finding:
    """The report on a dataset that no repair can make whole."""
    finding = Finding(
        rule="tokens-incomplete",
        path=view.path,
        summary=f"{state}: run the sampler again",
        transient=True,
    )
    snapshot = next(view.stored(view.watch.ref(view.path)), None)
    if snapshot:
        finding.summary += ", or use the stored snapshot"
        finding.command = f"runstow get {snapshot[:16]} {shell_word(view.path + '.stored')}"
    return finding


def _damaged(view: View, damage: str) -> Finding:
    path = view.folder.at(METADATA)
    return Finding(
        rule="tokens-damaged",
        path=path,
        summary=f"set it aside so that readers fail loudly: {damage}",
        actions=[SetAside(path)],
        blocks_resume=True,
    )


def _stale(epochs: list[Folder]) -> Finding:
    actions: list[Action] = [SetAside(epoch.path) for epoch in reversed(epochs)]
    return Finding(
        rule="tokens-stale",
        path=epochs[0].path,
        summary=f"set aside {count(len(epochs), 'epoch')} left from an earlier run",
        actions=actions,
        blocks_resume=True,
    )


def _out_of_order(view: View) -> Finding:
    path = view.folder.at(METADATA)
    return Finding(
        rule="tokens-order",
        path=path,
        summary="is older than the data: a rerun died, or this is a copy. If it is sound, touch it",
        command=f"touch {shell_word(path)}",
        transient=True,
    )


def _newest_ns(epoch: Folder, default: int) -> int:
    return max((status.st_mtime_ns for status in epoch.files.values()), default=default)


def _split_off_stale(folder: Folder, epochs: list[Folder]) -> tuple[list[Folder], list[Folder]]:
    """The epochs that belong to tokens.npy, and the trailing ones that an earlier run left."""
    tokens_ns = folder.files[TOKENS].st_mtime_ns
    times = [_newest_ns(epoch, default=tokens_ns) for epoch in epochs]
    if epochs[0].name != tokens.epoch_name(0) or times[0] < tokens_ns:
        return epochs, []
    last = max(index for index, time_ns in enumerate(times) if time_ns >= tokens_ns - _STALE_NS)
    return epochs[: last + 1], epochs[last + 1 :]


def _is_metadata_older(folder: Folder, epochs: list[Folder]) -> bool:
    tokens_ns = folder.files[TOKENS].st_mtime_ns
    times = [_newest_ns(epoch, default=tokens_ns) for epoch in epochs]
    return max([tokens_ns, *times]) > folder.files[METADATA].st_mtime_ns + _SLACK_NS


def _damage(view: View, epochs: list[Folder]) -> str | None:
    """The first reason why a reader would train on wrong tokens."""
    tokens_path = view.folder.at(TOKENS)
    files = view.folder.files
    is_newer = files[TOKENS].st_mtime_ns > files[METADATA].st_mtime_ns
    if is_newer and view.has_holes(tokens_path):
        return f"{TOKENS} was never filled"
    damage = view.damage(tokens_path)
    if damage:
        return f"{TOKENS}: {damage}"
    for epoch in epochs:
        for name in INDEX_FILES:
            if name not in epoch.files:
                return f"{epoch.name} lacks {name}"
        paths = {name: epoch.at(name) for name in INDEX_FILES}
        paths[TOKENS] = tokens_path
        damage = view.once("indexes", list(paths.values()), functools.partial(_index_damage, paths))
        if damage:
            return f"{epoch.name}: {damage}"
    return None


def _index_damage(paths: dict[str, str]) -> str | None:
    """What is wrong with an epoch's indexes. `paths` has them and tokens.npy, by name."""
    headers = {}
    for name, path in paths.items():
        try:
            with open_file(path) as source:
                headers[name] = npy.read_header(source)
        except FormatError as error:
            return f"{name}: {error}"
    tokens_shape = headers.pop(TOKENS).shape
    if not tokens_shape or not all(map(_is_list_of_integers, headers.values())):
        raise UnsupportedError("its indexes are not lists of integers")
    lengths = {header.shape[0] for header in headers.values()}
    if len(lengths) > 1:
        return "its indexes differ in length"
    for first_row in range(0, lengths.pop(), _ROWS_AT_ONCE):
        columns = [_read_rows(paths[name], headers[name], first_row) for name in INDEX_FILES]
        inst_start, inst_len, resp_start, resp_len = columns
        if (inst_start + inst_len != resp_start).any():
            return "inst_start + inst_len is not resp_start"
        if (resp_start + resp_len).max() > tokens_shape[0]:
            return f"it reaches past the end of {TOKENS}"
    return None


def _is_list_of_integers(header: npy.Header) -> bool:
    return len(header.shape) == 1 and header.dtype.kind in "iu"


def _read_rows(path: str, header: npy.Header, first_row: int) -> np.ndarray:
    """Up to `_ROWS_AT_ONCE` values of an index."""
    rows = min(_ROWS_AT_ONCE, header.shape[0] - first_row)
    item_bytes = header.dtype.itemsize
    with open_file(path) as source:
        data = source.read(header.offset + first_row * item_bytes, rows * item_bytes)
    return np.frombuffer(data, header.dtype).astype(np.int64)
