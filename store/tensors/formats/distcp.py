"""The files of torch.distributed.checkpoint: shards, and the pickled metadata that indexes them."""

from runstow.store.errors import FormatError, UnsupportedError
from runstow.store.system.source import Source, open_file
from runstow.store.tensors.formats import pickles, picklewalk, zips
from runstow.store.tensors.formats.pickles import Call
from runstow.store.tensors.formats.tensor import is_shape


def shard_lengths(metadata_path: str) -> dict[str, int]:
    """The least size of each shard that a `.metadata` or `__R.metadata` refers to, by file name.

    A rank that had nothing to save is not listed. FormatError means that the metadata is damaged,
    and UnsupportedError that it does not tell.
    """
    with open_file(metadata_path) as source:
        if not source.size:
            raise FormatError("it is empty")
        picklewalk.check(source)
        metadata = pickles.read(source, 0, source.size).value
    match metadata:
        case Call(state={"storage_data": dict() as items}):
            places = items.values()
        case _:
            raise UnsupportedError("it is not the metadata of a distributed checkpoint")
    lengths: dict[str, int] = {}
    for place in places:
        name, end = _shard_and_end(place)
        lengths[name] = max(end, lengths.get(name, 0))
    return lengths


def _shard_and_end(place: object) -> tuple[str, int]:
    """The file that holds one saved item, and the offset just past the item."""
    match place:
        case Call(state={"relative_path": str() as name, "offset": offset, "length": length}):
            is_beside = name not in ("", ".", "..") and "/" not in name and "\0" not in name
            if is_beside and is_shape([offset, length]):
                return name, offset + length
    raise UnsupportedError("it keeps its items elsewhere than in files beside it")


def check_shard(source: Source, *, crcs: bool) -> None:
    """Check a shard, which is a torch zip for each item, laid end to end.

    One that was cut between two items looks whole: only `shard_lengths` shows that.
    """
    start = zips.start_of_torch_zip(source, source.size)
    if start is None:
        raise FormatError("its last item is cut short")
    end = source.size
    while crcs and start is not None:
        zips.Zip(zips.Slice(source, start, end - start)).check_crcs()
        end = start
        start = zips.start_of_torch_zip(source, end)
