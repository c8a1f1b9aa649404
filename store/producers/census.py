"""The files of a census layer, and the reasons why a layer may not be merged.

An extractor writes chunks of each field, and a journal of the rows' metadata, into a scratch
directory. At the end it merges them into the layer's .npz. `scratches` reads such a directory,
`merge` writes the .npz, and `layers` decides what to do with what a crash has left.
"""

import json
import os
import re

from runstow.store.errors import InputError
from runstow.store.system.source import read_small

JOURNAL = "_metadata.jsonl"
# The rows' metadata as one JSON array, which an extractor writes last. The .npz has it too.
METADATA_FIELD = "_metadata"
METADATA = f"{METADATA_FIELD}.npy"
RUN_MANIFEST = "run_manifest.json"
# Left by runstow's own writer: the names of all fields, so that a first chunk can be trusted.
FIELDS = "_fields.json"
MAX_ROWS = 10_000_000
CHUNK = re.compile(
    r"(?P<field>.+)_(?:batch|chunk)(?P<index>[0-9]+)(?P<temp>\.tmp)?\.npy", re.DOTALL
)
LAYER = re.compile(r"l[0-9]+_census_raw")
_RANDOM_SCRATCH = re.compile(rf"(?P<layer>{LAYER.pattern})_[a-z0-9_]{{8}}")
# What `tempfile.mkstemp` names the file that an extractor means to rename to a chunk.
_TEMP = re.compile(r"tmp[a-z0-9_]{8}(\.tmp)?\.npy")


class AmbiguousError(InputError):
    """The scratch can't be merged without a guess."""


class NoRowsError(AmbiguousError):
    """No row is known to be complete."""


class PickleError(AmbiguousError):
    """Merging would run a pickle, which the user has not allowed."""


class RetriedError(AmbiguousError):
    """A retry wrote over an earlier attempt. Its own chunks hold the first `retry_rows` rows."""

    def __init__(self, sign: str, retry_rows: int = 0) -> None:
        super().__init__(
            f"{sign}, as when a retry writes over an earlier attempt,"
            " so its rows may not line up with the metadata"
        )
        self.retry_rows = retry_rows


def output_name(scratch_name: str) -> str | None:
    """The .npz that a folder is the scratch of, or None if it is not named like a scratch."""
    match = _RANDOM_SCRATCH.fullmatch(scratch_name)
    if match:
        return f"{match['layer']}.npz"
    stem = scratch_name.removesuffix(".tmp")
    if not stem or stem == scratch_name:
        return None
    return f"{stem.removesuffix('.npz')}.npz"


def chunk_name(field: str, number: int) -> str:
    return f"{field}_chunk{number:06d}.npy"


def is_chunk(name: str) -> bool:
    return bool(CHUNK.fullmatch(name))


def is_temp(name: str) -> bool:
    """Whether a file has the random name that a chunk has before its rename."""
    return bool(_TEMP.fullmatch(name)) and not is_chunk(name)


def is_scratch_file(name: str) -> bool:
    """Whether an extractor or a CensusWriter would write a file of this name."""
    if name in (JOURNAL, METADATA, FIELDS, "_metadata.tmp.npy"):
        return True
    return is_chunk(name) or is_temp(name)


def clearing_order(paths: set[str], held: set[str]) -> list[str]:
    """A scratch's files in an order in which, half cleared, it never looks like another run's.

    The chunks that are not `held` elsewhere go first, then the metadata, then the other chunks.
    """
    lacking = paths - held
    chunks = {path for path in lacking if is_chunk(os.path.basename(path))}
    return [*sorted(chunks), *sorted(lacking - chunks), *sorted(paths & held)]


def expected_rows(folder: str) -> int | None:
    """The rows of a complete layer, if the run's manifest says."""
    try:
        manifest = json.loads(read_small(os.path.join(folder, RUN_MANIFEST)))
        rows = manifest["corpus_rows"]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None
    return rows if type(rows) is int else None
