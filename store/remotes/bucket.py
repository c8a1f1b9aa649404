"""Object storage as one side of a transfer. No object is ever overwritten with other content."""

import itertools
import re
import threading
from collections.abc import Container, Iterable, Iterator
from contextlib import closing, contextmanager, suppress

from runstow.store.core.batch import Batch
from runstow.store.core.packed import pieces
from runstow.store.core.packed.pieces import Index
from runstow.store.core.root import FEATURES
from runstow.store.errors import InputError, NotFoundError, RemoteError
from runstow.store.history.refs import Ref
from runstow.store.remotes import logs
from runstow.store.remotes.bucket_client import PART_BYTES, BucketClient, SilentServerError
from runstow.store.remotes.endpoint import Receiver, checked_blocks
from runstow.store.remotes.keys import Versions, key_of, readable_key
from runstow.store.system import threads
from runstow.store.system.clock import SYSTEM_CLOCK, Clock
from runstow.store.system.source import Source, check_range, open_file

_LOG_PATH = re.compile(
    r"logs/(?P<key>.+/[0-9a-f]{32})/(?P<store_id>[0-9A-Za-z]{1,64})"
    r"\.(?P<date>[0-9T.Z-]{11})(?P<time_of_day>[0-9T.Z-]{16})\.jsonl"
)
_OBJECT_NAME = re.compile(r"(?P<digest>[0-9a-f]{64})(?:\.(?P<base>[0-9a-f]{64}))?")
_LOG_READ_ATTEMPTS = 5
_LISTING_WORKERS = 16
# The size of each form of one object, by that form's base. Only a piece can have a base.
_Forms = dict[str | None, int]


class Bucket:
    """The `Endpoint` of a URL in object storage. It lists each folder of objects only once."""

    has_whole_trees = True

    def __init__(self, url: str, clock: Clock = SYSTEM_CLOCK) -> None:
        self._client = BucketClient(url, clock)
        self.name = self._client.name
        # By a ref's key and a store's id: the paths of that log's versions.
        self._log_paths: dict[tuple[str, str], list[str]] = {}
        # By folder, and then by hash.
        self._listed: dict[str, dict[str, _Forms]] = {}
        self._listing_locks: dict[str, threading.Lock] = {}
        self._features = self._read_features()

    def _read_features(self) -> set[str]:
        """What the bucket's readers need. Refuses what this version can't read."""
        listed = self._client.list_folder("features")
        features = {path.removeprefix("features/") for path, _ in listed}
        unknown = sorted(features.difference(FEATURES))
        if unknown:
            raise InputError(f"{self.name} needs features {unknown}; upgrade runstow")
        return features

    def _declare(self, feature: str) -> None:
        if feature not in self._features:
            self._client.put(f"features/{feature}", [], 0)
            self._features.add(feature)

    def versions(self, prefix: str) -> Versions:
        start = f"logs/{readable_key(prefix)}"
        folder, _, _ = start.rpartition("/")
        paths = (path for path, _ in self._client.list_folder(folder))
        return self._versions_in(path for path in paths if path.startswith(start))

    def versions_of(self, some: list[Ref]) -> Versions:
        def list_logs(ref: Ref) -> list[str]:
            return [path for path, _ in self._client.list_folder(f"logs/{key_of(ref.name)}")]

        listings = threads.in_parallel(list_logs, some, min(_LISTING_WORKERS, len(some)))
        return self._versions_in(itertools.chain.from_iterable(listings))

    def _versions_in(self, paths: Iterable[str]) -> Versions:
        """What these paths of logs say. They are kept for `log_file`."""
        found: Versions = {}
        log_paths: dict[tuple[str, str], list[str]] = {}
        for path in paths:
            match = _LOG_PATH.fullmatch(path)
            if not match:
                continue
            key, store_id = match.group("key", "store_id")
            log_paths.setdefault((key, store_id), []).append(path)
            time = match["date"] + match["time_of_day"].replace("-", ":")
            times = found.setdefault(key, {})
            times[store_id] = max(time, times.get(store_id, ""))
        self._log_paths |= log_paths
        return found

    def log_file(self, key: str, store_id: str, batch: Batch) -> str | None:
        for _ in range(_LOG_READ_ATTEMPTS):
            paths = self._log_paths.get((key, store_id))
            if not paths:
                return None
            temp = batch.temp()
            try:
                self._client.download(max(paths), temp)
                return temp
            except NotFoundError:
                # A newer version has taken its place.
                self._log_paths[key, store_id] = self._list_log(key, store_id)
        raise RemoteError(f"{self.name}: a log keeps changing; try again")

    def _list_log(self, key: str, store_id: str) -> list[str]:
        paths = []
        for path, _ in self._client.list_folder(f"logs/{key}"):
            match = _LOG_PATH.fullmatch(path)
            if match and match["store_id"] == store_id:
                paths.append(path)
        return paths

    def extend_log(
        self, name: str, store_id: str, old_log: str | None, lines: list[bytes], needs: set[str]
    ) -> None:
        """Upload the whole log under a new path, so that a slow push can't undo a quick one."""
        key = key_of(name)
        time = logs.time_of(lines[-1]).replace(":", "-")
        path = f"logs/{key}/{store_id}.{time}.jsonl"
        new_bytes = sum(len(line) for line in lines)
        if old_log:
            with open_file(old_log) as old:
                self._client.put(path, itertools.chain(old.blocks(), lines), old.size + new_bytes)
        else:
            self._client.put(path, lines, new_bytes)
        for other in self._log_paths.pop((key, store_id), []):
            if other < path:
                # An earlier version that stays only takes space.
                with suppress(RemoteError, NotFoundError):
                    self._client.delete(other)

    def _folder_of(self, area: str, digest: str) -> dict[str, _Forms]:
        """The objects in the folder that holds this hash, or a hash with this prefix."""
        folder = f"{area}/{digest[:2]}"
        with self._listing_locks.setdefault(folder, threading.Lock()):
            if folder not in self._listed:
                self._listed[folder] = self._list_objects(folder)
        return self._listed[folder]

    def _list_objects(self, folder: str) -> dict[str, _Forms]:
        found: dict[str, _Forms] = {}
        for path, size_bytes in self._client.list_folder(folder):
            match = _OBJECT_NAME.fullmatch(path.removeprefix(f"{folder}/"))
            if match:
                forms = found.setdefault(match["digest"], {})
                forms[match["base"]] = size_bytes
        return found

    def _forms(self, area: str, digest: str) -> _Forms:
        return self._folder_of(area, digest).get(digest, {})

    def hashes(self, area: str, prefix: str) -> set[str]:
        return {digest for digest in self._folder_of(area, prefix) if digest.startswith(prefix)}

    def has(self, area: str, digest: str) -> bool:
        return digest in self._folder_of(area, digest)

    def with_bases(self, digests: set[str], known: Container[str]) -> set[str]:
        return pieces.follow_bases(digests, self._bases_of, known)

    def _bases_of(self, digest: str) -> list[str | None]:
        """The base that a reader would follow; or if no chain is whole, that of every form."""
        try:
            return [self._base_of_shortest_chain(digest)]
        except NotFoundError:
            return list(self._forms("pieces", digest))

    def how_to_heal(self) -> str:
        return (
            "if a store has it intact, delete any damaged copy in the bucket, and push from there"
        )

    def forget_if_wrong_size(self, digest: str, size_bytes: int) -> None:
        listed_bytes = self._forms("blobs", digest).get(None)
        if listed_bytes is not None and listed_bytes != size_bytes:
            del self._folder_of("blobs", digest)[digest]

    def _base_of_shortest_chain(self, digest: str) -> str | None:
        """Which form of a piece to read.

        Nodes may have given one piece different bases. The shortest chain has no circle.
        """
        # For each piece at this depth, the base by which it was reached. None ends a chain.
        level = {base: base for base in self._forms("pieces", digest)}
        seen = {digest}
        while level and None not in level:
            reached = {piece: first_base for piece, first_base in level.items() if piece}
            seen.update(reached)
            level = {}
            for piece, first_base in reached.items():
                for base in self._forms("pieces", piece):
                    if base not in seen:
                        level[base] = first_base
        if not level:
            raise NotFoundError(f"{self.name} lacks the piece {digest[:12]}, or its base")
        return level[None]

    def open(self, area: str, digest: str) -> closing[Source]:
        base = self._base_of_shortest_chain(digest) if area == "pieces" else None
        if not self.has(area, digest):
            raise NotFoundError(f"{digest[:12]} is not in {self.name}")
        size_bytes = self._forms(area, digest)[base]
        return closing(_ObjectSource(self._client, _object_path(area, digest, base), size_bytes))

    @contextmanager
    def receiving(self) -> Iterator[Receiver]:
        yield self._receive

    def _receive(self, area: str, digest: str, source: Source, index: Index | None) -> None:
        if index and index.feature:
            self._declare(index.feature)
        base = index.base if index else None
        path = _object_path(area, digest, base)
        try:
            self._client.put(path, checked_blocks(area, digest, source), source.size)
        except (RemoteError, NotFoundError) as error:
            if source.size <= PART_BYTES or isinstance(error, SilentServerError):
                raise
            # A server that restarts may forget a multipart upload, which no retry of a part mends.
            self._client.put(path, checked_blocks(area, digest, source), source.size)
        # The forms are replaced and never changed, because other threads are reading them.
        self._folder_of(area, digest)[digest] = self._forms(area, digest) | {base: source.size}


def _object_path(area: str, digest: str, base: str | None) -> str:
    path = f"{area}/{digest[:2]}/{digest}"
    return f"{path}.{base}" if base else path


class _ObjectSource:
    """An object in a bucket, as a `Source`."""

    def __init__(self, client: BucketClient, path: str, size_bytes: int) -> None:
        self._client = client
        self._path = path
        self.size = size_bytes

    def read(self, offset: int, length: int) -> bytes:
        check_range(self, offset, length)
        return self._client.get_range(self._path, offset, length)

    def blocks(self, offset: int = 0, length: int | None = None) -> Iterator[bytes]:
        end = self.size if length is None else offset + length

        def read_part(start: int) -> bytes:
            return self.read(start, min(PART_BYTES, end - start))

        starts = range(offset, end, PART_BYTES)
        yield from threads.in_parallel(read_part, starts, min(2, len(starts)))

    def close(self) -> None:
        """There is nothing to close: each range is a request of its own."""
