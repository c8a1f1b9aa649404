"""Object storage as the end of a transfer. No object is ever overwritten with other content."""

import functools
import itertools
import os
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import obstore
from obstore import exceptions
from obstore.store import from_url

from runstow.store.core import checksums
from runstow.store.core.batch import Batch
from runstow.store.errors import InputError, NotFoundError, RemoteError
from runstow.store.remotes import endpoints, origin
from runstow.store.remotes.endpoints import Receiver
from runstow.store.remotes.keys import Versions, key_of, readable_key
from runstow.store.remotes.uploads import Upload
from runstow.store.system import disk, progress, threads
from runstow.store.system.source import Source, check_range, open_file

_PART_BYTES = 8 << 20
_MOST_PARTS = 9000  # S3 takes 10,000, of at least 5 MiB each
_SCHEMES = ("s3", "s3a", "gs", "az", "azure", "abfs", "abfss")
# A server that says nothing for this long counts as hung.
_SILENCE_SECONDS = 60.0
# What one request must manage. Up to twelve share the link, so that needs about 24 kB/s.
_SLOWEST_BYTES_PER_SECOND = 2000
# An upload up to this size fits into the wait for an answer, even at that rate.
_SMALL_BYTES = 32 << 10
_STREAM_BYTES = 256 << 10
_SIGNATURE_SECONDS = 14 * 60  # a retry repeats its signature, which S3 takes for 15 minutes
_RETRIES: Any = {
    "max_retries": 12,
    "backoff": {
        "init_backoff": timedelta(seconds=0.2),
        "max_backoff": timedelta(seconds=4),
        "base": 2,
    },
}
_LOG = re.compile(r"logs/(.+/[0-9a-f]{32})/([0-9A-Za-z]{1,64})\.([0-9T.Z-]{27})\.jsonl")
_OBJECT = re.compile(r"([0-9a-f]{64})(?:\.([0-9a-f]{64}))?")
_SECRET = re.compile("KEY|SECRET|TOKEN|PASSWORD|SAS|CREDENTIAL")


def redacted(text: str) -> str:
    for name, value in os.environ.items():
        if (
            len(value) >= 4
            and name.startswith(("AWS_", "AZURE_", "GOOGLE_"))
            and _SECRET.search(name)
        ):
            text = text.replace(value, f"${name}")
    return re.sub(r"(?<=://)[^/\s]*:[^/\s]*@|\?[^\s\"]+", "", text)


class SilentServerError(RemoteError):
    """The server stopped answering during an upload."""


class Bucket:
    has_whole_trees = True

    def __init__(self, url: str) -> None:
        origin.require_no_secret(url)
        if urlsplit(url).scheme not in _SCHEMES:
            raise InputError(f"{url} is no remote: use s3://, gs://, az://, file:// or a path")
        self.name = redacted(url)
        endpoints = (
            value for name, value in os.environ.items() if re.match("(AWS|AZURE)_.*ENDPOINT", name)
        )
        self._url = url
        self._allows_http = any(endpoint.startswith("http://") for endpoint in endpoints)
        self._store = self._connect(_SILENCE_SECONDS, retry_seconds=1.5 * _SILENCE_SECONDS)
        self._uploaders: dict[int, Any] = {}
        self._logs: dict[tuple[str, str], list[str]] = {}
        # By folder, then by hash: the size of each form, under its base.
        self._listed: dict[str, dict[str, dict[str | None, int]]] = {}
        self._locks: dict[str, threading.Lock] = {}

    def _connect(self, wait_seconds: float, retry_seconds: float) -> Any:
        """A client that waits `wait_seconds` for an answer to begin, and for each part of it."""
        options: Any = {
            "read_timeout": timedelta(seconds=wait_seconds),
            # This one also ends a download that is making progress, and can't be turned off.
            "timeout": timedelta(days=1, seconds=wait_seconds),
        }
        if self._allows_http:
            options["allow_http"] = True
        retries = _RETRIES | {"retry_timeout": timedelta(seconds=retry_seconds)}
        with self._errors():
            return from_url(self._url, client_options=options, retry_config=retries)

    def _uploader(self, request_bytes: int) -> Any:
        """A client with time to send that much: the wait for an answer includes the sending."""
        size_class = _SMALL_BYTES
        while size_class < request_bytes:
            size_class *= 4
        if size_class not in self._uploaders:
            wait_seconds = _SILENCE_SECONDS + size_class / _SLOWEST_BYTES_PER_SECOND
            retry_seconds = min(wait_seconds, _SIGNATURE_SECONDS)
            self._uploaders[size_class] = self._connect(wait_seconds, retry_seconds)
        return self._uploaders[size_class]

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.BaseError, FileNotFoundError, PermissionError) as error:
            text = redacted(" ".join(str(error).partition("\n\nDebug source")[0].split()))
            text = re.sub(r"<\?xml.*<Code>(\w+)</Code>.*|<.*<Code>(\w+)</Code>.*", r"\1\2", text)
            kind = (
                NotFoundError
                if isinstance(error, FileNotFoundError | exceptions.NotFoundError)
                else RemoteError
            )
            raise kind(f"{self.name}: {text[:400]}") from None

    def _list(self, folder: str) -> Iterator[tuple[str, int]]:
        with self._errors():
            for page in obstore.list(self._store, folder, chunk_size=1000):
                progress.advance()
                yield from ((item["path"], item["size"]) for item in page)

    def versions(self, prefix: str) -> Versions:
        start, found = "logs/" + (readable_key(prefix) if prefix else ""), Versions()
        logs: dict[tuple[str, str], list[str]] = {}
        for path, _ in self._list(start.rpartition("/")[0]):
            if (match := _LOG.fullmatch(path)) and path.startswith(start):
                logs.setdefault((match[1], match[2]), []).append(path)
                time = match[3][:11] + match[3][11:].replace("-", ":")
                found.setdefault(match[1], {})[match[2]] = max(
                    time, found.get(match[1], {}).get(match[2], "")
                )
        self._logs |= logs
        return found

    def log_file(self, key: str, store: str, batch: Batch) -> str | None:
        for _ in range(5):
            if not (paths := self._logs.get((key, store))):
                return None
            try:
                with self._errors(), disk.new_file(temp := batch.temp(), 0o600, sync=False) as sink:
                    for block in obstore.get(self._store, max(paths)).stream():
                        disk.write_all(sink.fd, bytes(block), sink.size)
                        sink.size += len(block)
                return temp
            except NotFoundError:  # a newer version has taken its place
                listed = (path for path, _ in self._list(f"logs/{key}"))
                self._logs[key, store] = [
                    p for p in listed if (m := _LOG.fullmatch(p)) and m[2] == store
                ]
        raise RemoteError(f"{self.name}: a log keeps changing; try again")

    def extend_log(
        self, name: str, store: str, old: str | None, lines: list[bytes], needs: set[str]
    ) -> None:
        """Each version of a log has its own key, so a slow push can't undo a quick one."""
        key, time = key_of(name), (checksums.decode(lines[-1][:-1]) or {})["time"]
        path, size = f"logs/{key}/{store}.{time.replace(':', '-')}.jsonl", sum(map(len, lines))
        if old:
            with open_file(old) as source:
                self._put(path, itertools.chain(source.blocks(), lines), source.size + size)
        else:
            self._put(path, lines, size)
        for earlier in self._logs.pop((key, store), ()):
            with suppress(RemoteError, NotFoundError), self._errors():  # it only takes space
                if earlier < path:
                    obstore.delete(self._store, earlier)

    def _put(self, path: str, blocks: Iterable[bytes], size: int) -> None:
        if size <= _SMALL_BYTES:
            body = b"".join(blocks)
            progress.advance(len(body))
            with self._errors():
                obstore.put(self._store, path, body)
            return
        part = max(_PART_BYTES, size // _MOST_PARTS + 1)
        client = self._uploader(min(size, part))

        def send(received: Iterator[bytes]) -> None:
            with self._errors():
                body = b"".join(received) if size <= part else received
                obstore.put(client, path, body, chunk_size=part, max_concurrency=3)

        Upload(send, functools.partial(self._require_answer, path), _SILENCE_SECONDS).run(blocks)

    def _require_answer(self, path: str) -> None:
        """Ask after an object. That it isn't there, or may not be read, is an answer too."""
        refusals = (FileNotFoundError, exceptions.NotFoundError, exceptions.PermissionDeniedError)
        try:
            with self._errors(), suppress(*refusals):
                obstore.head(self._store, path)
        except RemoteError as error:
            raise SilentServerError(f"an upload was given up: {error}") from None

    def _forms(self, area: str, fan: str) -> dict[str, dict[str | None, int]]:
        folder = f"{area}/{fan}"
        with self._locks.setdefault(folder, threading.Lock()):
            if folder not in self._listed:
                forms: dict[str, dict[str | None, int]] = {}
                for path, size in self._list(folder):
                    if match := _OBJECT.fullmatch(path.removeprefix(f"{folder}/")):
                        forms.setdefault(match[1], {})[match[2]] = size
                self._listed[folder] = forms
        return self._listed[folder]

    def hashes(self, area: str, prefix: str) -> set[str]:
        return {digest for digest in self._forms(area, prefix[:2]) if digest.startswith(prefix)}

    def has(self, area: str, digest: str) -> bool:
        return digest in self._forms(area, digest[:2])

    def doubt(self, digest: str, size: int) -> None:
        """A blob of the wrong size counts as absent, so that a push replaces it."""
        forms = self._forms("blobs", digest[:2])
        if forms.get(digest, {}).get(None, size) != size:
            del forms[digest]

    def _shortest_base(self, digest: str) -> str | None:
        """Nodes may have given one piece different bases. The shortest chain has no circle."""
        level = {base: base for base in self._forms("pieces", digest[:2]).get(digest, {})}
        seen = {digest}
        while level and None not in level:
            seen |= set(filter(None, level))
            deeper = (
                (b, first)
                for p, first in level.items()
                if p
                for b in self._forms("pieces", p[:2]).get(p, {})
            )
            level = {base: first for base, first in deeper if base not in seen}
        if not level:
            raise NotFoundError(f"{self.name} lacks the piece {digest[:12]}, or its base")
        return level[None]

    def open(self, area: str, digest: str) -> closing[Source]:
        base = self._shortest_base(digest) if area == "pieces" else None
        if not self.has(area, digest):
            raise NotFoundError(f"{digest[:12]} is not in {self.name}")
        return closing(
            _Object(self, _path(area, digest, base), self._forms(area, digest[:2])[digest][base])
        )

    def get_range(self, path: str, offset: int, length: int) -> bytes:
        """On a slow link this outlasts obstore's retries, so it resumes while it gains ground."""
        chunks: list[bytes] = []
        end = offset + length
        while offset < end:
            start = offset
            try:
                with self._errors():
                    answer = obstore.get(self._store, path, options={"range": (start, end)})
                    for chunk in answer.stream(_STREAM_BYTES):
                        chunks.append(chunk)
                        offset += len(chunk)
                        progress.advance()
            except RemoteError:
                if offset == start:
                    raise
            if offset == start:
                raise RemoteError(f"{self.name}: {path} is shorter than it was listed")
        return b"".join(chunks)

    @contextmanager
    def receiving(self) -> Iterator[Receiver]:
        yield self._receive

    def _receive(self, area: str, digest: str, source: Source, base: str | None) -> None:
        path = _path(area, digest, base)
        try:
            self._put(path, endpoints.checked(area, digest, source), source.size)
        except (RemoteError, NotFoundError) as error:
            if source.size <= _PART_BYTES or isinstance(error, SilentServerError):
                raise
            # A server that restarts may forget a multipart upload, which no retry of a part mends.
            self._put(path, endpoints.checked(area, digest, source), source.size)
        self._forms(area, digest[:2]).setdefault(digest, {})[base] = source.size


def _path(area: str, digest: str, base: str | None) -> str:
    return f"{area}/{digest[:2]}/{digest}" + (f".{base}" if base else "")


class _Object:
    def __init__(self, bucket: Bucket, path: str, size: int) -> None:
        self._bucket, self._path, self.size = bucket, path, size

    def read(self, offset: int, length: int) -> bytes:
        check_range(self, offset, length)
        return self._bucket.get_range(self._path, offset, length)

    def blocks(self, offset: int = 0, length: int | None = None) -> Iterator[bytes]:
        end = self.size if length is None else offset + length
        starts = range(offset, end, _PART_BYTES)
        yield from threads.in_parallel(
            lambda at: self.read(at, min(_PART_BYTES, end - at)), starts, min(2, len(starts))
        )

    def close(self) -> None:
        """Each range is a request of its own."""
