"""A census layer, written in the extractor's layout."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from runstow.store.api import PathLike, Spec, Store
from runstow.store.errors import InputError
from runstow.store.producers import census
from runstow.store.writers import arrays
from runstow.store.writers.census_files import Batch, LayerFiles, RowType, require_same_types
from runstow.store.writers.session import WriterSession

_BUFFER_BYTES = 64 << 20
_MAX_FIELD_NAME_BYTES = 200


class CensusWriter:
    """Writes `l<layer>_census_raw.npz` in `folder`. After a crash, go on from row `rows`."""

    def __init__(
        self,
        folder: PathLike,
        layer: int,
        *,
        chunk_rows: int = 256,
        keep_dtype: bool = False,
        ref: str | None = None,
        store: Store | None = None,
        made_from: Spec | Iterable[Spec] = (),
    ) -> None:
        layer_name = f"l{layer}_census_raw"
        if not census.LAYER.fullmatch(layer_name):
            raise InputError(f"a layer's number is a whole number from 0, not {layer!r}")
        self._session = WriterSession(folder, layer_name, ref, store, made_from)
        self._files = LayerFiles(self._session, layer_name, keep_dtype=keep_dtype)
        self._chunk_rows = chunk_rows
        # The rows that are not yet on disk: their journal lines, and their fields.
        self._lines: list[bytes] = []
        self._batches: list[Batch] = []
        self._buffered_bytes = 0
        try:
            self._files.resume()
        except BaseException:
            self._session.release()
            raise

    @property
    def rows(self) -> int:
        """The rows so far. In a new writer, those that an earlier one made durable."""
        return self._files.rows + len(self._lines)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Make all rows durable, and let go of the layer without finishing it."""
        try:
            if self._session.release.alive:
                self.flush()
        finally:
            self._session.release()

    def append(self, rows: Sequence[Any], fields: Mapping[str, Any]) -> None:
        """Add a batch: a JSON value for each row, and for each field an array with as many rows."""
        self._session.require_open()
        lines = [_strict_line(row) for row in rows]
        batch = _copy_batch(fields, len(lines))
        if self.rows + len(lines) > census.MAX_ROWS:
            raise InputError(f"a layer holds {census.MAX_ROWS:,} rows at most")
        types = {name: RowType(array.dtype, array.shape[1:]) for name, array in batch.items()}
        if self._files.types:
            require_same_types(self._files.types, types)
        else:
            self._files.begin(types)
        self._lines += lines
        self._batches.append(batch)
        self._buffered_bytes += sum(array.nbytes for array in batch.values())
        if len(self._lines) >= self._chunk_rows or self._buffered_bytes >= _BUFFER_BYTES:
            self.flush()

    def flush(self) -> None:
        """Make all rows so far durable. If it fails, the writer is closed: open a new one."""
        self._session.require_open()
        if not self._lines:
            return
        try:
            self._files.add_chunks(self._lines, self._batches)
        except BaseException:
            self._session.release()
            raise
        self._lines = []
        self._batches = []
        self._buffered_bytes = 0

    def finish(self) -> str | None:
        """Write the .npz, and close. With a ref, publishes it and returns its hash."""
        self.flush()
        if not self.rows:
            raise InputError("a layer without rows can't be finished")
        self._files.merge()
        digest = self._session.publish(self._files.output, {"rows": self.rows})
        self._session.release()
        return digest


def _copy_batch(fields: Mapping[str, Any], rows: int) -> Batch:
    """The fields as checked arrays of our own, since the job may reuse its buffers."""
    batch = {name: np.array(arrays.on_host(name, value).numpy()) for name, value in fields.items()}
    if not batch:
        raise InputError("a layer needs a field, but this batch has none")
    for name, array in batch.items():
        if not _is_field_name(name):
            raise InputError(
                f"{name!r} can't name a field; use 1 to {_MAX_FIELD_NAME_BYTES} bytes of"
                f" printable text without a slash, other than {census.METADATA_FIELD}"
            )
        if array.shape[:1] != (rows,):
            raise InputError(f"{name} has the shape {array.shape}, but the batch has {rows} rows")
    return batch


def _is_field_name(name: str) -> bool:
    if not name.isprintable() or "/" in name or name == census.METADATA_FIELD:
        return False
    return 0 < len(name.encode()) <= _MAX_FIELD_NAME_BYTES


def _strict_line(row: Any) -> bytes:
    """A row's journal line, with null for NaN and the infinities.

    The layout's readers refuse those, and its extractor writes them as null too.
    """
    strict_row = json.loads(arrays.json_line(row), parse_constant=lambda _: None)
    return arrays.json_line(strict_row)
