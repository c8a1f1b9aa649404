"""What a transfer needs from either of its ends, and a store as such an end."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from typing import Protocol

from runstow.store.core import checksums, locking, objects, opening, trees
from runstow.store.core.batch import Batch
from runstow.store.core.packed import recipes
from runstow.store.core.root import Root
from runstow.store.errors import (
    ConflictError,
    DamageError,
    InputError,
    NotFoundError,
    RunstowError,
    describe,
)
from runstow.store.history import records, refs
from runstow.store.history.refs import Ref
from runstow.store.remotes import origin, places
from runstow.store.remotes.keys import Versions, key_of
from runstow.store.system import disk
from runstow.store.system.paths import is_within
from runstow.store.system.source import FileSource, Source, digest_of, open_file
from runstow.store.system.text import shell_word

# Takes an area, a hash, the object's bytes, and for a piece, its base.
Receiver = Callable[[str, str, Source, str | None], None]


class Endpoint(Protocol):
    name: str
    # Whether a tree is only ever there after all that is in it.
    has_whole_trees: bool

    def versions(self, prefix: str) -> Versions: ...

    def log_file(self, key: str, store: str, batch: Batch) -> str | None:
        """A local path with the log's lines."""

    def extend_log(
        self, name: str, store: str, old: str | None, lines: list[bytes], needs: set[str]
    ) -> None: ...

    def hashes(self, area: str, prefix: str) -> set[str]: ...

    def has(self, area: str, digest: str) -> bool: ...

    def doubt(self, digest: str, size: int) -> None: ...

    def open(self, area: str, digest: str) -> closing[Source]: ...

    def receiving(self) -> AbstractContextManager[Receiver]: ...


def last_record(path: str | None) -> checksums.Record | None:
    return next((r for r in refs.read_log(path) if isinstance(r, dict)), None) if path else None


def lines_after(path: str, last: checksums.Record | None) -> list[checksums.Record]:
    """The records that follow `last`, oldest first."""
    found, voided = list[checksums.Record](), set()
    has_lost = False
    for item in refs.read_log(path):
        if isinstance(item, records.BadLine):
            if item.sum not in voided:
                raise DamageError(
                    f"a log has a damaged line at byte {item.offset:,};"
                    " run `runstow verify --repair` where it is"
                )
            has_lost = True  # it may be the very record that the other end has last
        elif last and item["time"] <= last["time"]:
            if item.get("id") == last.get("id") or has_lost:
                return found[::-1]
            break
        else:
            voided |= {item["line"]} if item["op"] == "void" else set()
            found.append(item)
    if last and not has_lost:
        raise ConflictError(
            f"two stores with the id {last.get('store')} wrote different histories"
            f" of {last['ref']}:"
            " one is a copy of the other. Pull into a new store, rather than copying one"
        )
    return found[::-1]


def open_source(local: Root, url: str, *, unattended: bool = False) -> Endpoint:
    """The remote that `local` pulls or fetches from."""
    if not places.is_path(url):
        return _open_bucket(url)
    is_one_off = not unattended and not _is_configured(local, url)
    remote = places.open_store(local, url, is_one_off=is_one_off)
    if remote is None:
        remote = opening.open_store(
            Root(places.local_path(url))
        )  # which says that there is no store
    # A reader may have no right to write, and a first pull has no store yet.
    with suppress(OSError, RunstowError):
        if places.is_same(url, origin.configured(local)):
            places.remember(opening.open_store(local), url, remote)
        elif is_one_off and places.may_have_held_store(local, url):
            places.remember_one_off(opening.open_store(local), url, remote)
    return StoreEndpoint(remote)


def open_target(local: Root, url: str, unattended: bool) -> Endpoint:
    """The remote that `local` pushes to. No store is made where a disk may be unmounted."""
    if not places.is_path(url):
        return _open_bucket(url)
    path = Root(places.local_path(url)).path
    if is_within(os.path.dirname(path), local.path):
        raise InputError(f"{url} is inside the store")
    is_one_off = not unattended and not _is_configured(local, url)
    remote = places.open_store(local, url, is_one_off=is_one_off)
    if remote is None:
        _require_place_for_new_store(local, url, path, unattended)
        remote = opening.create(Root(path), shared=_is_group_folder(path))
    try:
        if is_one_off:
            places.remember_one_off(local, url, remote)
        else:
            places.remember(local, url, remote)
    except (OSError, RunstowError) as error:
        if unattended:
            raise
        # A store that can only be read can still be pushed.
        warnings.warn(f"the store at {path} can't be remembered: {describe(error)}", stacklevel=4)
    return StoreEndpoint(remote)


def _is_configured(local: Root, url: str) -> bool:
    """Whether the path `url` is $RUNSTOW_REMOTE, or the recorded remote that this may override."""
    try:
        setting = origin.recorded(local)
    except DamageError:
        return True  # it can't be ruled out
    remotes = [os.environ.get("RUNSTOW_REMOTE"), setting.url if setting else None]
    return any(places.names_remote(local, url, remote) for remote in remotes if remote)


def _require_place_for_new_store(local: Root, url: str, path: str, unattended: bool) -> None:
    if not url.startswith(("/", ".", "~", "file://")):
        raise InputError(f"{url} is no URL and no store; to make a store there, write ./{url}")
    parent = os.path.dirname(path)
    if unattended and not os.path.isdir(parent):
        raise places.WrongStoreError(
            f"there is no directory {parent}; mount its disk,"
            f" or run `runstow push {shell_word(url)}` to make a store there"
        )
    if places.may_have_held_store(local, url):
        if unattended:
            raise places.WrongStoreError(
                f"there is no store at {path}; mount its disk,"
                f" or run `runstow remote {shell_word(url)}` to accept a new store there"
            )
        warnings.warn(f"there is no store at {path}, so a new one is made", stacklevel=5)


def _open_bucket(url: str) -> Endpoint:
    try:
        from runstow.store.remotes.bucket import Bucket
    except ModuleNotFoundError:
        raise InputError("object storage needs the extra: pip install 'runstow[remote]'") from None
    return Bucket(url)


def _is_group_folder(path: str) -> bool:
    return os.path.isdir(path) and os.stat(path).st_mode & 0o2020 == 0o2020


class StoreEndpoint:
    has_whole_trees = False

    def __init__(self, root: Root) -> None:
        self.root, self.name = root, root.path
        self.refs: dict[str, Ref] = {}

    def versions(self, prefix: str) -> Versions:
        found: Versions = {}
        for ref in refs.each(self.root, prefix, pins=not prefix):
            self.refs[key := key_of(ref.name)] = ref
            for path in ref.logs():
                store = (
                    self.root.id
                    if path == ref.path
                    else os.path.basename(path).removesuffix(".jsonl")
                )
                if last := last_record(path):
                    found.setdefault(key, {})[store] = last["time"]
        return found

    def log_file(self, key: str, store: str, batch: Batch) -> str | None:
        return self.refs[key].log_path(store) if key in self.refs else None

    def extend_log(
        self, name: str, store: str, old: str | None, lines: list[bytes], needs: set[str]
    ) -> None:
        root, ref = self.root, Ref.recorded(self.root, name)
        with locking.keeping(root), records.appending(root, ref.log_path(store)) as log:
            if lost := [digest for digest in needs if not objects.kind_of(root, digest)]:
                raise ConflictError(f"{lost[0][:12]} was collected meanwhile; try again")
            for fan in {f"{a}/{d[:2]}" for d in needs for a in objects.AREAS if self.has(a, d)}:
                root.sync_upwards(root.at(fan))  # whoever stored it may have died before this
            # Another transfer may have come first.
            time = (last_record(ref.log_path(store)) or {}).get("time", "")
            new = [line for line in lines if (checksums.decode(line[:-1]) or {})["time"] > time]
            log.append_lines(b"".join(new))

    def hashes(self, area: str, prefix: str) -> set[str]:
        return {
            n for n in disk.list_names(self.root.at(f"{area}/{prefix[:2]}")) if n.startswith(prefix)
        }

    def has(self, area: str, digest: str) -> bool:
        return self.root.has(area, digest)

    def doubt(self, digest: str, size: int) -> None:
        """A store's own `verify --repair` takes such a blob out, after which it is sent again."""

    def open(self, area: str, digest: str) -> closing[Source]:
        try:
            return closing(FileSource(self.root.object_path(area, digest)))
        except FileNotFoundError:
            raise NotFoundError(f"{digest[:12]} is not in {self.name}") from None

    @contextmanager
    def receiving(self) -> Iterator[Receiver]:
        with Batch(self.root) as batch:
            yield lambda area, digest, source, _: self._receive(batch, area, digest, source)
            batch.commit()

    def _receive(self, batch: Batch, area: str, digest: str, source: Source) -> None:
        root = self.root
        disk.require_space(root.path, source.size)
        temp = batch.temp()
        with disk.new_file(temp, 0o600, sync=False) as sink:
            sink.write_each(checked(area, digest, source))
            batch.finish(sink.fd, sink.size)
        if area == "packs":
            from runstow.store.core.packed.reader import PackedSource

            with open_file(temp) as file:
                recipe = recipes.decode(file.read(0, file.size), digest)
            if digest_of(PackedSource(root, recipe)) != digest:
                raise wrong(digest)
            for piece in {segment.piece for segment in recipe.segments}:
                batch.count_on("pieces", piece)
        if area != "pieces":
            batch.stage(area, digest, temp)
            return
        # Only a piece that is absent is added, and by one process: so differences form no circle.
        from runstow.store.core.packed.reader import check_piece

        check_piece(root, digest, {digest: temp})
        with locking.lock(root, "pieces"):
            if not self.has(area, digest):
                batch.stage(area, digest, temp)
                batch.commit()


def wrong(digest: str) -> DamageError:
    return DamageError(f"the copy of {digest[:12]} that was read is damaged, and was not passed on")


def checked(area: str, digest: str, source: Source) -> Iterable[bytes]:
    """An object's bytes. Where its name is their hash, the last block waits for the check."""
    if area == "trees":
        listing = source.read(0, min(source.size, trees.MAX_LISTING_BYTES))
        if trees.digest_of(listing) != digest:
            raise wrong(digest)
        trees.decode(listing)
        return [listing]
    if area == "packs":
        data = source.read(0, min(source.size, checksums.MAX_LINE_BYTES))
        recipes.decode(data, digest)
        return [data]
    return source.blocks() if area == "pieces" else objects.hashing(source, digest, wrong)
