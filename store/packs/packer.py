"""`pack`: files become recipes over shared pieces, and older tensors differences from newer.

Differences point from old to new, so the newest entry reads fastest, and expiring old entries
frees their space without touching the rest.
"""

from dataclasses import dataclass, field

from runstow.store.core import locking, objects
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.errors import DamageError, NotFoundError, describe
from runstow.store.history import refs
from runstow.store.packs import unpaying
from runstow.store.packs.cuts import StoredFile
from runstow.store.packs.one_file import FilePacker
from runstow.store.packs.recoding import Recoder
from runstow.store.packs.series import LEAST_FILE_BYTES, Series, in_use
from runstow.store.system import disk
from runstow.store.system.paths import is_within


@dataclass
class Packed:
    """What `pack` did: the files whose plain form it removed, and the space before and after.

    The space includes that of old pieces that it has compressed again.
    """

    files: int = 0
    bytes_before: int = 0
    bytes_after: int = 0
    problems: list[str] = field(default_factory=list)


class Packer:
    """One run of `pack`. The files that are in use stay plain, unless `everything`."""

    def __init__(
        self, root: Root, *, everything: bool, margin_bytes: int = 0, wait: float | None = None
    ) -> None:
        self._root = root
        self._everything = everything
        self._wait = wait
        self._file_packer = FilePacker(root, margin_bytes)
        self._recoder = Recoder(root, margin_bytes)
        self._unpaying = unpaying.read(root)
        self._stay_plain: set[str] = set()
        self._result = Packed()

    def run(self, prefix: str = "") -> Packed:
        root = self._root
        with locking.lock(root, "pack", wait=self._wait), locking.lock(root, "pieces"):
            all_refs = list(refs.each(root, pins=True))
            all_series = Series(ref for ref in all_refs if is_within(ref.name, prefix))
            if not self._everything:
                self._stay_plain = in_use(root, all_refs, all_series)
            for series in all_series:
                self._pack_series(series)
            unpaying.write(root, self._unpaying)
            self._recode({digest for series in all_series for digest in series})
        return self._result

    def _recode(self, digests: set[str]) -> None:
        recoder = self._recoder
        recoder.run(digests)
        result = self._result
        result.bytes_before += recoder.bytes_before
        result.bytes_after += recoder.bytes_after
        result.problems = list(dict.fromkeys(result.problems + recoder.problems))

    def _is_packed(self, digest: str) -> bool:
        return self._root.has("packs", digest)

    def _pack_series(self, series: list[str]) -> None:
        """A file stays plain until the next older one is packed, which reads it as its base."""
        newer: StoredFile | None = None
        for digest in series:
            if digest in self._stay_plain and not self._is_packed(digest):
                continue
            if digest in self._unpaying or not objects.kind_of(self._root, digest):
                continue
            file = self._open_and_pack(digest, newer)
            if file is None:
                continue
            if not self._is_packed(digest):
                file.close()
                continue
            if newer:
                self._finish(newer)
            newer = file
        if newer:
            self._finish(newer)

    def _open_and_pack(self, digest: str, newer: StoredFile | None) -> StoredFile | None:
        """The open file, or None if it can't be opened. Damage is noted, and not raised."""
        file = None
        try:
            file = StoredFile(self._root, digest)
            if file.is_new or (newer and newer.is_new):
                self._pack(file, newer)
        except (DamageError, NotFoundError) as error:
            # It is no problem if gc has taken the file meanwhile.
            if objects.kind_of(self._root, digest):
                self._result.problems.append(describe(error))
        return file

    def _pack(self, file: StoredFile, newer: StoredFile | None) -> None:
        if file.source.size < LEAST_FILE_BYTES:
            return
        growth_bytes = self._file_packer.pack(file, newer)
        if growth_bytes is None:
            self._unpaying.add(file.digest)
        else:
            self._result.bytes_after += growth_bytes

    def _finish(self, file: StoredFile) -> None:
        file.close()
        if file.digest not in self._stay_plain:
            self._drop_plain(file)

    def _drop_plain(self, file: StoredFile) -> None:
        root = self._root
        digest = file.digest
        path = root.object_path("blobs", digest)
        status = disk.lstat(path)
        if status is None:
            return
        if not (file.is_new and file.is_read_back):
            # Its packer was killed, or it was put again, so the pack may not be sound or synced.
            try:
                objects.check_pack(root, digest)
                objects.sync_names(root, Node("", "file", digest))
            except (DamageError, NotFoundError) as error:
                self._result.problems.append(describe(error))
                return
        with locking.sweeping(root):
            if self._is_packed(digest):
                disk.remove(path)
                self._result.files += 1
                self._result.bytes_before += status.st_size
