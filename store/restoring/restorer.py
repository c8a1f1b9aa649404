"""Restoring a name: its entries, its destination, and what the user is to be told."""

import itertools
import os
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from runstow.store import entries, naming, specs
from runstow.store.core import objects, opening
from runstow.store.core.root import Root
from runstow.store.errors import ExpiredError, InputError, NotFoundError, RunstowError, describe
from runstow.store.history import restores, selectors, snapshots, times
from runstow.store.history.entry import Move
from runstow.store.history.refs import Ref
from runstow.store.history.snapshots import Listing, Snapshot
from runstow.store.remotes.fetching import Fetcher
from runstow.store.restoring import composing, destination, layers, planning
from runstow.store.restoring.composing import Composition, MissingContentError
from runstow.store.restoring.layers import Layer
from runstow.store.restoring.placing import Placer, Wanted
from runstow.store.restoring.planning import Directory
from runstow.store.restoring.results import Restored
from runstow.store.system import disk, holds
from runstow.store.system.paths import is_within, upwards
from runstow.store.system.text import count, shell_word, show_time, some_of

_MAX_ALTERNATIVES_TRIED = 20
_SECONDS_FOR_GATE = 30


def restore(
    root: Root, remote: Fetcher | None, name: str, typed: str | None, at: str | None, *, force: bool
) -> Restored:
    """Bring back all at or below `name`, to the path `typed` or else to where it was."""
    ref_name, selector, inner = _parse(opening.open_store(root), remote, os.fspath(name))
    name = layers.joined(ref_name, inner)
    if selector is not None and at is not None:
        raise InputError(f"give @{{{selector}}} or --at, not both")
    until = "" if at is None else times.parse_time(at, root.clock)
    restorer = Restorer(root, remote, name)
    try:
        restorer.fetch_refs()
    except (OSError, RunstowError) as error:
        remote = None
        restorer = Restorer(root, remote, name)
        if not restorer.compose(until).listing:
            raise
        warnings.warn(f"the remote may have newer entries: {describe(error)}", stacklevel=3)

    if selector is not None:
        move = selectors.select(Ref(root, ref_name), selector, remote)
        # The snapshots of that time may have another version of it, or none.
        if move.hash and not Snapshot.of(move):
            return restore_entry(root, remote, move, typed, inner=inner, force=force)
        until = move.record["time"]
    composition = restorer.compose(until)
    if not composition.listing:
        raise _nothing_to_restore(root, name, until)
    return _bring_back(root, restorer, composition, typed, force=force)


def restore_entry(
    root: Root,
    remote: Fetcher | None,
    move: Move,
    typed: str | None,
    *,
    inner: str = "",
    force: bool,
) -> Restored:
    """Bring back one entry, or the path `inner` in it, without the run around it."""
    entries.find(root, move, remote)  # which refuses an `rm`, and an entry that has expired
    # The last part of the name is what a file is called in a folder that `typed` names.
    top = layers.joined(os.path.dirname(move.ref).strip("/"), move.name or str(move.hash))
    layer = Layer(top, move)
    listing = snapshots.part_of(composing.read(root, layer, remote), inner)
    if not listing:
        raise NotFoundError(f"{move.spec} has no {inner!r}")
    name = layers.joined(top, inner)
    composition = Composition(name, listing, [layer], dict.fromkeys(listing, layer))
    result = _bring_back(root, Restorer(root, remote, name), composition, typed, force=force)
    result.name = layers.joined(move.ref, inner)
    result.notes.clear()  # They are about a run's missing snapshots, and no run was asked for.
    return result


def _bring_back(
    root: Root, restorer: "Restorer", composition: Composition, typed: str | None, *, force: bool
) -> Restored:
    path = destination.choose(root, composition, typed)
    destination.require_no_job(path)
    top = path if composition.is_folder else os.path.dirname(path)
    mode = composition.listing[""].mode if composition.is_folder else None
    with _made(top, mode), holds.gate(top, wait=_SECONDS_FOR_GATE):
        if holds.is_held(top):  # A job may have started since the first look.
            destination.require_no_job(path)
        result = restorer.place(composition, path, force=force)
    if composition.is_folder:
        later = planning.later_checkpoints(Directory(root, path), composition.listing)
        if later:
            text = f"{path} also has {some_of(later)}, from which a job would resume instead"
            result.notes.append(text)
    return result


def _parse(root: Root, remote: Fetcher | None, spec: str) -> tuple[str, str | None, str]:
    """The name, selector and inner path of `NAME@{…}//PATH`, in which only NAME is needed."""

    def fetch_refs(name: str) -> None:
        Restorer(root, remote, name).fetch_refs()

    def name_of(typed: str) -> str:
        return naming.ref_to_read(root, typed, fetch_refs).name

    base, path = specs.split(spec)
    base = base.rstrip("/")
    name, opener, rest = base.rpartition("@{")
    if opener and rest.endswith("}") and not naming.starts_any(root, base.removeprefix("ref:")):
        return name_of(name), rest.removesuffix("}"), "/".join(path)
    return name_of(base), None, "/".join(path)


@contextmanager
def _made(folder: str, mode: int | None) -> Iterator[None]:
    """Make a folder if need be, and take it away again if it stays empty because of an error."""
    absent = list(itertools.takewhile(lambda path: not os.path.lexists(path), upwards(folder)))
    try:
        for path in reversed(absent):
            is_private = path == folder and mode is not None and not mode & 0o077
            with suppress(FileExistsError):
                os.mkdir(path, 0o700 if is_private else 0o777)
                disk.hand_over(path, os.path.dirname(path))
            disk.sync_path(os.path.dirname(path))
        if absent and mode is not None:
            os.chmod(folder, mode | 0o700 | os.stat(folder).st_mode & 0o2000)
        yield
    except BaseException:
        with suppress(OSError):
            for path in absent:
                os.rmdir(path)
        raise


def _nothing_to_restore(root: Root, name: str, until: str) -> NotFoundError:
    if until:
        log = f"runstow log {shell_word(name)}"
        return NotFoundError(
            f"nothing was stored at or below {name} by {show_time(until)}; see `{log}`"
        )
    hint = "`runstow ls` lists the refs"
    if next(snapshots.refs_of(root, name)[0].moves(), None):
        hint = f"`runstow log {shell_word(name)}` shows what that ref has held, and `get` copies it"
    return NotFoundError(f"no run, folder or file is stored as {name!r}; {hint}")


class Restorer:
    """The steps of restoring one name from an open store."""

    def __init__(self, root: Root, remote: Fetcher | None, name: str) -> None:
        self._root = root
        self._remote = remote
        self._name = name

    def fetch_refs(self) -> None:
        """Learn what the remote has of the name, without any content."""
        if self._remote:
            self._remote.fetch_refs(self._name, layers.names_around(self._name))

    def compose(self, until: str = "", chosen: Snapshot | None = None) -> Composition:
        try:
            return composing.compose(self._root, self._name, self._remote, until, chosen)
        except MissingContentError as error:
            raise self._not_whole(error.layer, "") from None

    def place(
        self, composition: Composition, path: str, *, force: bool, unwanted: Collection[str] = ()
    ) -> Restored:
        """Give `path` what the composition has. The caller holds the gate of its directory."""
        top = path
        listing = composition.listing
        givers = composition.givers
        if not composition.is_folder:
            top, file_name = os.path.split(path)
            listing = {file_name: listing[""]}
            givers = dict.fromkeys(listing, composition.layers[0])

        def missing(inner: str) -> NotFoundError:
            return self._not_whole(givers[inner], inner)

        nodes = [item.node for item in listing.values() if item.node.type != "tree"]
        time = max(layer.time for layer in composition.layers + composition.late)
        result = Restored(self._name, Path(path), time)
        result.files = len(nodes)
        result.bytes = sum(node.size for node in nodes)
        result.notes = list(_notes_on(composition, path))
        placer = Placer(
            self._root, self._remote, top, Wanted(listing, force, unwanted, missing), result
        )
        placer.run(when_whole=lambda: self._note_runs(composition, path))
        return result

    def _note_runs(self, composition: Composition, path: str) -> None:
        if composition.is_partial:
            return
        for layer in composition.layers:
            if layer.snapshot and is_within(layer.name, self._name):
                folder = layers.joined(path, layers.relative(layer.name, self._name))
                restores.note(self._root, folder, layer.snapshot)

    def _not_whole(self, layer: Layer, path: str) -> NotFoundError:
        """The error for content that is nowhere, with the nearest snapshot that can be had."""
        where = "neither in the store nor on its remote" if self._remote else "not in the store"
        what = f"{layer.move.ref} of {show_time(layer.time)}"
        is_expired = layers.is_released(layer.move)
        if is_expired:
            text = f"nothing was restored, because {what} has expired"
        else:
            text = f"nothing was restored, because {path or 'a listing'} in {what} is {where}"
        nearest = self._nearest_whole(layer) if layer.snapshot else None
        if nearest:
            command = f"runstow restore {shell_word(self._name)} --at {nearest.time}"
            text += f"; the nearest whole snapshot is of {show_time(nearest.time)}: `{command}`"
        elif not is_expired:
            text += "; `runstow verify` says what is lost"
        return ExpiredError(text) if is_expired else NotFoundError(text)

    def _nearest_whole(self, layer: Layer) -> Snapshot | None:
        def distance(snapshot: Snapshot) -> float:
            return abs((snapshot.move.time - layer.move.time).total_seconds())

        others = [
            each for each in snapshots.of_run(self._root, layer.name) if each.move != layer.move
        ]
        kept = [each for each in others if not layers.is_released(each.move)]
        released = [each for each in others if layers.is_released(each.move)]
        # Most expired ones are gone, so they must not crowd out the rest.
        candidates = [
            *sorted(kept, key=distance)[:_MAX_ALTERNATIVES_TRIED],
            *sorted(released, key=distance)[:_MAX_ALTERNATIVES_TRIED],
        ]
        return next(filter(self._is_whole, sorted(candidates, key=distance)), None)

    def _is_whole(self, snapshot: Snapshot) -> bool:
        try:
            listing = composing.read(self._root, Layer.of(snapshot), self._remote)
        except RunstowError:
            return False
        return all(map(self._can_be_had, _hashes_in(listing)))

    def _can_be_had(self, digest: str) -> bool:
        if objects.kind_of(self._root, digest):
            return True
        return self._remote is not None and self._remote.has_file(digest)


def _hashes_in(listing: Listing) -> set[str]:
    return {item.node.hash for item in listing.values() if item.node.kind == "file"}


def _notes_on(composition: Composition, path: str) -> Iterator[str]:
    name = composition.name
    if composition.was_deleted:
        time = show_time(composition.layers[0].time)
        yield f"the newest snapshot no longer has {name}, so this is as it was stored at {time}"
    top = composition.listing[""].node
    if top.type == "link":
        yield f"{name} is a symlink to {top.target}, and comes without what is there"
    from_refs = [
        layer.name
        for layer in composition.layers
        if layer.move.op == "agent" and not layer.snapshot
    ]
    if from_refs:
        has_any = any(layer.snapshot for layer in composition.layers)
        what = some_of(sorted(from_refs)) if has_any else name
        yield (
            f"{what} had no snapshot, so only the files with refs of their own are back,"
            " each as it was last stored"
        )
    for layer in composition.layers:
        if layer.snapshot:
            yield from _notes_on_apart(composition, layer.snapshot)
    if composition.late:
        late = some_of(sorted(layer.name for layer in composition.late))
        yield f"this includes {late}, stored after the last snapshot"
    if composition.left_out:
        yield _note_on_left_out(composition, path)


def _notes_on_apart(composition: Composition, snapshot: Snapshot) -> Iterator[str]:
    """A tag has a run without the runs inside it, and so has a push that was cut short."""
    absent = []
    for folder in snapshot.apart:
        name = layers.joined(snapshot.run, folder)
        is_wanted = is_within(name, composition.name)
        if is_wanted and layers.relative(name, composition.name) not in composition.listing:
            absent.append(folder)
    if absent and snapshot.scope != "folder":
        yield f"{snapshot.run} also had {some_of(absent)}, of which no snapshot is stored there"


def _note_on_left_out(composition: Composition, path: str) -> str:
    left_out = sorted(composition.left_out, key=lambda layer: layer.name)
    inner_paths = [layers.relative(layer.name, composition.name) for layer in left_out]
    first = left_out[0].move
    target = shell_word(layers.joined(path, inner_paths[0]))
    text = f"{count(len(left_out), 'ref')} below {composition.name} "
    text += "holds" if len(left_out) == 1 else "hold"
    spec = first.ref if not layers.is_in_series(first) else str(first.hash)[:16]
    text += f" what the snapshot does not have ({some_of(inner_paths)});"
    return f"{text} `runstow get {shell_word(spec)} {target}` brings back one"
