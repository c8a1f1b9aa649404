"""Which checkpoint is called the best: by its framework, or else by its own name."""

import os
import re
from collections.abc import Collection

from runstow.store.core import names
from runstow.store.errors import InputError, NotFoundError
from runstow.store.history import checkpoint_names, metrics, run_checkpoints, runs
from runstow.store.history.elsewhere import Elsewhere
from runstow.store.history.entry import Move
from runstow.store.history.refs import Ref
from runstow.store.history.snapshots import SERIES, Listing, Snapshot
from runstow.store.system.paths import is_within

BY_METRIC = "choose with @{min:KEY} or @{max:KEY}"
_BEST_WORD = re.compile(r"(?<![a-z])best(?![a-z])", re.IGNORECASE)


def by_framework(ref: Ref, checkpoints: list[Move], remote: Elsewhere | None) -> Move | None:
    """`checkpoints` are newest first, and each ref's newest has the last word."""
    saved = [move for move in checkpoints if move.op != "tag"]
    newest_by_ref = {move.ref: move for move in reversed(saved)}
    chosen = set(filter(None, map(_best_named_by, newest_by_ref.values())))
    if not chosen:
        return None
    name = _only(ref, chosen)
    named = (move for move in saved if run_checkpoints.full_name(move) == name)
    found = next(named, None) or _in_newest_snapshot(ref, name, remote)
    if found is None:
        raise NotFoundError(
            f"the best of {ref.name} is {name}, which was not stored;"
            f" {BY_METRIC}{metrics.keys_hint(saved)}"
        )
    return found


def _best_named_by(move: Move) -> str | None:
    path = move.meta.get(metrics.BEST)
    if not isinstance(path, str):
        return None
    return os.path.normpath(os.path.join(os.path.dirname(run_checkpoints.full_name(move)), path))


def _in_newest_snapshot(ref: Ref, name: str, remote: Elsewhere | None) -> Move | None:
    if any(map(names.part_problem, name.split("/"))):  # It lies outside of what is watched.
        return None
    around = runs.newest_around(ref.root, name)
    if around is None:
        return None
    snapshot, path = around
    return run_checkpoints.as_entry_of(Ref(ref.root, name), snapshot, path, remote)


def by_own_name(ref: Ref, entries: list[Move], remote: Elsewhere | None) -> Move | None:
    """An entry named like `best.pt`; for a series, else such a checkpoint of the run around it."""
    named = [move for move in entries if _BEST_WORD.search(move.name or "")]
    if named:
        return named[0]
    around = runs.newest_around(ref.root, ref.name)
    if not entries or around is None or os.path.basename(ref.name) != SERIES:
        return None
    snapshot, path = around
    return in_snapshot(ref, snapshot, remote, folder=os.path.dirname(path))


def in_snapshot(
    ref: Ref, snapshot: Snapshot, remote: Elsewhere | None, folder: str = ""
) -> Move | None:
    """The `best.pt`, the `best/` or the target of a symlink `best` that is within `folder`."""
    listing = run_checkpoints.listing_of(ref.root, snapshot, remote)
    paths = [path for path in _paths_named_best(listing) if is_within(path, folder)]
    if not paths:
        return None
    path = _only(ref, paths)
    name = f"{snapshot.run}/{path}"
    for move in run_checkpoints.of_run(ref.root, snapshot, remote):
        is_it = move.hash == listing[path].node.hash and run_checkpoints.full_name(move) == name
        if is_it and not move.expired:
            return move
    return run_checkpoints.as_entry_of(Ref(ref.root, name), snapshot, path, remote)


def _paths_named_best(listing: Listing) -> set[str]:
    """Of `best_step_10.pt` and `best_step_20.pt` only the later; for a symlink, its target."""
    files = [path for path, item in listing.items() if item.node.kind == "file"]
    checkpoints = set(checkpoint_names.checkpoints_among(files).values())
    by_family = {}
    for checkpoint in sorted(checkpoints, key=lambda each: each.step or 0):
        if _BEST_WORD.search(os.path.basename(checkpoint.path)):
            by_family[checkpoint.family] = checkpoint.path
    paths = set(by_family.values())
    for path, item in listing.items():
        if item.node.type == "link" and _BEST_WORD.search(os.path.basename(path)):
            target = os.path.normpath(os.path.join(os.path.dirname(path), item.node.target))
            if target in listing and listing[target].node.type != "link":
                paths.add(target)
    return {path for path in paths if not checkpoint_names.is_setting_or_log(path)}


def _only(ref: Ref, choices: Collection[str]) -> str:
    first, *others = sorted(choices)
    if others:
        raise InputError(
            f"{ref.name} has more than one best, such as {first} and {others[0]};"
            f" name one, or {BY_METRIC}"
        )
    return first
