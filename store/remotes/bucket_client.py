"""Requests to object storage, through obstore: timeouts, retries, and errors without secrets."""

import functools
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import obstore
from obstore import exceptions
from obstore.store import from_url

from runstow.store.errors import InputError, NotFoundError, RemoteError
from runstow.store.remotes import credentials, urls
from runstow.store.remotes.uploads import Upload
from runstow.store.system import disk, progress
from runstow.store.system.clock import Clock

PART_BYTES = 8 << 20
_MOST_PARTS = 9000  # S3 takes 10,000, of at least 5 MiB each.
_SCHEMES = ("s3", "s3a", "gs", "az", "azure", "abfs", "abfss")
# A server that says nothing for this long counts as hung.
_SILENCE_SECONDS = 60.0
# What one request must manage. Up to twelve share the link, so that needs about 24 kB/s.
_SLOWEST_BYTES_PER_SECOND = 2000
# An upload up to this size fits into the wait for an answer, even at that rate.
_SMALL_BYTES = 32 << 10
_STREAM_BYTES = 256 << 10
# A retry repeats its signature, which S3 takes for 15 minutes.
_SIGNATURE_SECONDS = 14 * 60
_RETRIES: Any = {
    "max_retries": 12,
    "backoff": {
        "init_backoff": timedelta(seconds=0.2),
        "max_backoff": timedelta(seconds=4),
        "base": 2,
    },
}
_NOT_FOUND = (FileNotFoundError, exceptions.NotFoundError)
_SECRET_NAME = re.compile("KEY|SECRET|TOKEN|PASSWORD|SAS|CREDENTIAL")
_SHORTEST_SECRET_CHARS = 4
_LONGEST_MESSAGE_CHARS = 400


class SilentServerError(RemoteError):
    """The server stopped answering during an upload."""


class Listed(NamedTuple):
    """One object in a listing."""

    path: str
    size_bytes: int


class BucketClient:
    """The objects below one URL, by their paths. Threads may share one."""

    def __init__(self, url: str, clock: Clock) -> None:
        urls.require_no_secret(url)
        if urlsplit(url).scheme not in _SCHEMES:
            raise InputError(
                f"{url} is not a supported remote; use s3://, gs://, az://, file:// or a path"
            )
        self.name = _redacted(url)
        self._url = url
        self._clock = clock
        self._allows_http = _has_http_endpoint()
        self._client = self._connect(_SILENCE_SECONDS, retry_seconds=1.5 * _SILENCE_SECONDS)
        # By the largest request that each has time for.
        self._upload_clients: dict[int, Any] = {}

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
        with self._translating_errors():
            return from_url(self._url, client_options=options, retry_config=retries)

    def _upload_client(self, request_bytes: int) -> Any:
        """A client with time to send that much: the wait for an answer includes the sending."""
        size_class = _SMALL_BYTES
        while size_class < request_bytes:
            size_class *= 4
        if size_class not in self._upload_clients:
            wait_seconds = _SILENCE_SECONDS + size_class / _SLOWEST_BYTES_PER_SECOND
            retry_seconds = min(wait_seconds, _SIGNATURE_SECONDS)
            self._upload_clients[size_class] = self._connect(wait_seconds, retry_seconds)
        return self._upload_clients[size_class]

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Raise obstore's errors as runstow's own."""
        try:
            yield
        except _NOT_FOUND as error:
            raise NotFoundError(f"{self.name}: {_summary(error)}") from None
        except (exceptions.BaseError, PermissionError) as error:
            summary = _summary(error)
            advice = credentials.advice(urlsplit(self._url).scheme, summary)
            raise RemoteError(f"{self.name}: {summary}{advice}") from None

    def list_folder(self, folder: str) -> Iterator[Listed]:
        """All objects below `folder`, at any depth."""
        with self._translating_errors():
            for page in obstore.list(self._client, folder, chunk_size=1000):
                progress.advance()
                for item in page:
                    yield Listed(item["path"], item["size"])

    def download(self, path: str, destination: str) -> None:
        """Copy an object into a new local file, which is not synced."""
        with self._translating_errors(), disk.new_file(destination, 0o600, sync=False) as sink:
            for block in obstore.get(self._client, path).stream():
                disk.write_all(sink.fd, bytes(block), sink.size)
                sink.size += len(block)

    def get_range(self, path: str, offset: int, length: int) -> bytes:
        """Part of an object.

        On a slow link this outlasts obstore's retries, so it resumes for as long as bytes arrive.
        """
        chunks: list[bytes] = []
        end = offset + length
        while offset < end:
            start = offset
            try:
                with self._translating_errors():
                    answer = obstore.get(self._client, path, options={"range": (start, end)})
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

    def put(self, path: str, blocks: Iterable[bytes], size_bytes: int) -> None:
        """Upload an object. If `blocks` raises, the object does not appear."""
        if size_bytes <= _SMALL_BYTES:
            body = b"".join(blocks)
            progress.advance(len(body))
            with self._translating_errors():
                obstore.put(self._client, path, body)
            return
        part_bytes = max(PART_BYTES, size_bytes // _MOST_PARTS + 1)
        client = self._upload_client(min(size_bytes, part_bytes))

        def send(received: Iterator[bytes]) -> None:
            with self._translating_errors():
                body = b"".join(received) if size_bytes <= part_bytes else received
                obstore.put(client, path, body, chunk_size=part_bytes, max_concurrency=3)

        probe = functools.partial(self._require_answer, path)
        Upload(send, probe, _SILENCE_SECONDS, self._clock).run(blocks)

    def _require_answer(self, path: str) -> None:
        """Ask after an object. That it isn't there, or may not be read, is an answer too."""
        refusals = (*_NOT_FOUND, exceptions.PermissionDeniedError)
        try:
            with self._translating_errors(), suppress(*refusals):
                obstore.head(self._client, path)
        except RemoteError as error:
            raise SilentServerError(f"an upload was given up: {error}") from None

    def delete(self, path: str) -> None:
        with self._translating_errors():
            obstore.delete(self._client, path)


def _has_http_endpoint() -> bool:
    """Whether the environment names a server that is reached without TLS."""
    return any(
        re.match("(AWS|AZURE)_.*ENDPOINT", name) and value.startswith("http://")
        for name, value in os.environ.items()
    )


def _summary(error: Exception) -> str:
    """One of obstore's errors as a line without secrets. Of an XML answer, only its code stays."""
    text, _, _ = str(error).partition("\n\nDebug source")
    text = _redacted(" ".join(text.split()))
    text = re.sub(r"<\?xml.*<Code>(\w+)</Code>.*|<.*<Code>(\w+)</Code>.*", r"\1\2", text)
    return text[:_LONGEST_MESSAGE_CHARS]


def _redacted(text: str) -> str:
    """`text` without the environment's secrets, and without any URL's password or query."""
    for name, value in os.environ.items():
        is_secret = name.startswith(("AWS_", "AZURE_", "GOOGLE_")) and _SECRET_NAME.search(name)
        if is_secret and len(value) >= _SHORTEST_SECRET_CHARS:
            text = text.replace(value, f"${name}")
    return re.sub(r"(?<=://)[^/\s]*:[^/\s]*@|\?[^\s\"]+", "", text)
