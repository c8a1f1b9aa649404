"""A store as one side of a transfer: the local one, or a remote at a path."""

import functools
import os
from collections.abc import Container, Iterable, Iterator
from contextlib import closing, contextmanager

from runstow.store.core import features, locking, objects
from runstow.store.core.batch import Batch
from runstow.store.core.packed import pieces, recipes
from runstow.store.core.packed.pieces import Index
from runstow.store.core.root import Root
from runstow.store.errors import ConflictError, NotFoundError
from runstow.store.history import records, refs
from runstow.store.history.refs import Ref
from runstow.store.remotes import logs
from runstow.store.remotes.endpoint import Receiver, checked_blocks, damaged_copy
from runstow.store.remotes.keys import Versions, is_covered, key_of
from runstow.store.system import disk
from runstow.store.system.source import FileSource, Source, digest_of, open_file
from runstow.store.system.text import shell_word


class StoreEndpoint:
    """The `Endpoint` of an open store."""

    has_whole_trees = False

    def __init__(self, root: Root) -> None:
        self.root = root
        self.name = root.path
        # By key, the refs that `versions` has listed.
        self.refs: dict[str, Ref] = {}

    def versions(self, prefix: str) -> Versions:
        candidates = refs.each(self.root, prefix.removesuffix("/") or prefix, pins=not prefix)
        return self._read_versions(ref for ref in candidates if is_covered(ref.name, prefix))

    def versions_of(self, some: list[Ref]) -> Versions:
        return self._read_versions(Ref(self.root, ref.name, ref.escaped) for ref in some)

    def _read_versions(self, own_refs: Iterable[Ref]) -> Versions:
        found: Versions = {}
        for ref in own_refs:
            key = key_of(ref.name)
            self.refs[key] = ref
            for path in ref.logs():
                last = logs.last_record(path)
                if last:
                    found.setdefault(key, {})[self._writer_of(ref, path)] = last["time"]
        return found

    def _writer_of(self, ref: Ref, log_path: str) -> str:
        """The id of the store that writes one of a ref's logs."""
        if log_path == ref.path:
            return self.root.id
        return os.path.basename(log_path).removesuffix(".jsonl")

    def log_file(self, key: str, store_id: str, batch: Batch) -> str | None:
        ref = self.refs.get(key)
        return ref.log_path(store_id) if ref else None

    def extend_log(
        self, name: str, store_id: str, old_log: str | None, lines: list[bytes], needs: set[str]
    ) -> None:
        path = Ref.recorded(self.root, name).log_path(store_id)
        with locking.keeping(self.root), records.appending(self.root, path) as log:
            self._require_durable(needs)
            # Another transfer may have come first.
            last = logs.last_record(path)
            last_time = last["time"] if last else ""
            new_lines = [line for line in lines if logs.time_of(line) > last_time]
            log.append_lines(b"".join(new_lines))

    def _require_durable(self, digests: set[str]) -> None:
        """Sync these objects' names, since whoever stored them may have died before doing so."""
        folders = set()
        for digest in digests:
            if not objects.kind_of(self.root, digest):
                raise ConflictError(f"gc removed {digest[:12]} during the transfer; try again")
            for area in objects.AREAS:
                if self.has(area, digest):
                    folders.add(f"{area}/{digest[:2]}")
        for folder in folders:
            self.root.sync_upwards(self.root.at(folder))

    def hashes(self, area: str, prefix: str) -> set[str]:
        names = disk.list_names(self.root.at(f"{area}/{prefix[:2]}"))
        return {name for name in names if name.startswith(prefix)}

    def has(self, area: str, digest: str) -> bool:
        return self.root.has(area, digest)

    def with_bases(self, digests: set[str], known: Container[str]) -> set[str]:
        return pieces.with_bases(self.root, digests, known=known)

    def how_to_heal(self) -> str:
        advice = f"run `runstow --store {shell_word(self.name)} verify --repair`"
        if self.root.is_partial():
            advice += ", or `pull` if that store has fetched only the ref"
        return advice

    def forget_if_wrong_size(self, digest: str, size_bytes: int) -> None:
        """A store's own `verify --repair` takes such a blob out, after which it is sent again."""

    def open(self, area: str, digest: str) -> closing[Source]:
        try:
            return closing(FileSource(self.root.object_path(area, digest)))
        except FileNotFoundError:
            raise NotFoundError(f"{digest[:12]} is not in {self.name}") from None

    @contextmanager
    def receiving(self) -> Iterator[Receiver]:
        with Batch(self.root) as batch:
            yield functools.partial(self._receive, batch)
            batch.commit()

    def _receive(
        self, batch: Batch, area: str, digest: str, source: Source, _index: Index | None
    ) -> None:
        disk.require_space(self.root.path, source.size)
        temp = batch.temp()
        with disk.new_file(temp, 0o600, sync=False) as sink:
            sink.write_each(checked_blocks(area, digest, source))
            batch.finish(sink.fd, sink.size)
        if area == "pieces":
            self._add_piece(batch, digest, temp)
        elif area == "packs":
            self._add_pack(batch, digest, temp)
        else:
            batch.stage(area, digest, temp)

    def _add_pack(self, batch: Batch, digest: str, temp: str) -> None:
        """Stage a pack's recipe, if the pieces here give the right bytes."""
        from runstow.store.core.packed.reader import PackedSource

        with open_file(temp) as file:
            recipe = recipes.decode(file.read(0, file.size), digest)
        if digest_of(PackedSource(self.root, recipe)) != digest:
            raise damaged_copy(digest)
        for piece in pieces.with_bases(self.root, recipe.piece_hashes()):
            batch.count_on("pieces", piece)
        batch.stage("packs", digest, temp)

    def _add_piece(self, batch: Batch, digest: str, temp: str) -> None:
        from runstow.store.core.packed.reader import check_piece

        check_piece(self.root, digest, {digest: temp})
        with open_file(temp) as file:
            feature = pieces.read_index(file, digest).feature
        # Only a piece that is absent is added, and by one process, so that bases form no circle.
        with locking.lock(self.root, "pieces"):
            if not self.has("pieces", digest):
                if feature:
                    features.declare(self.root, feature)
                batch.stage("pieces", digest, temp)
                batch.commit()
