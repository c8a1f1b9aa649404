"""`show`: what a stored file or tree holds."""

from typing import Any, NamedTuple

import numpy as np

from runstow.store.core import objects
from runstow.store.core.root import Root
from runstow.store.errors import InputError
from runstow.store.history import meta, search
from runstow.store.specs import Found
from runstow.store.system.source import Source
from runstow.store.system.text import count
from runstow.store.tensors import values
from runstow.store.tensors.formats import detect
from runstow.store.tensors.formats.tensor import Contents, Tensor
from runstow.store.tensors.formats.zips import NotOneZipError


class _Flaws(NamedTuple):
    """What `--check` found in a tensor's values. The names are those of the JSON fields."""

    nan: int
    inf: int
    all_zero: bool


def show(root: Root, found: Found, *, check: bool) -> dict[str, Any]:
    """What `show --json` prints. With `check`, all values are read too."""
    node = found.node
    shown: dict[str, Any] = {
        "hash": node.hash,
        "kind": node.kind,
        "name": node.name,
        "size": node.size,
    }
    record = _record(root, found)
    shown["meta"] = record.get("meta", {})
    shown["from"] = record.get("from", [])
    if node.kind == "file":
        with objects.open_blob(root, node.hash) as source:
            return shown | describe_file(source, check=check)
    return shown | _describe_tree(root, node.hash, check=check)


def _record(root: Root, found: Found) -> dict[str, Any]:
    """The record of the entry that was named, or else of any that says where it came from."""
    if found.entry:
        return found.entry.record
    for holder in search.holders_of(root, found.node.hash):
        record = holder.entry.to_json()
        if record.get("from"):
            return record
    return {}


def _describe_tree(root: Root, digest: str, *, check: bool) -> dict[str, Any]:
    """A tree's files, links and empty folders, and with `check` the problems in its files."""
    entries = []
    problems = []
    unread = []
    checked = 0
    for path, member in objects.walk(root, digest):
        entry: dict[str, Any] = {"path": path, "type": member.type}
        if member.target:
            entries.append(entry | {"target": member.target})
        elif member.type != "tree" or not member.size:
            entries.append(entry | {"hash": member.hash, "size": member.size})
        if check and member.kind == "file":
            with objects.open_blob(root, member.hash) as source:
                inner = describe_file(source, check=True)
            problems += [f"{path}: {text}" for text in inner["problems"]]
            unread += [f"{path}: {text}" for text in inner.get("unread", ())]
            checked += inner.get("checked", 0)
    return {"entries": entries, "problems": problems, "checked": checked, "unread": unread}


def describe_file(source: Source, *, check: bool) -> dict[str, Any]:
    """A file's format, tensors and fields, and with `check` the problems in its values."""
    try:
        contents = detect.read(source)
    except NotOneZipError as error:
        return {"format": None, "problems": [], "unread": [f"its tensors, because {error}"]}
    except InputError as error:
        return {"format": None, "problems": [f"its tensors can't be read: {error}"]}
    if contents is None:
        return {"format": None, "problems": []}
    tensors = []
    problems = []
    checked = 0
    for tensor in contents.tensors:
        facts: dict[str, Any] = {
            "name": tensor.name,
            "dtype": tensor.dtype,
            "shape": list(tensor.shape),
            "size": tensor.value_bytes,
        }
        flaws = _flaws(source, tensor) if check else None
        if flaws is not None:
            checked += 1
            facts |= flaws._asdict()
            if flaws.nan or flaws.inf:
                found = f"{flaws.nan:,} NaN and {flaws.inf:,} infinite values"
                problems.append(f"{tensor.name} has {found}")
            elif flaws.all_zero:
                problems.append(f"{tensor.name} is all zeros")
        tensors.append(facts)
    shown = {
        "format": contents.format,
        "tensors": tensors,
        "fields": meta.to_json(detect.leaves_of(source, contents).values),
        "unread": _unread(contents),
    }
    rows = _census_rows(contents)
    if rows is not None:
        shown["rows"] = rows
    return shown | {"problems": problems, "checked": checked}


def _census_rows(contents: Contents) -> int | None:
    """The number of rows in a census, which is an .npz with `_metadata`; None for other files."""
    if contents.format != "npz" or all(tensor.name != "_metadata" for tensor in contents.tensors):
        return None
    fields = [tensor for tensor in contents.tensors if tensor.name != "_metadata" and tensor.shape]
    return min((tensor.shape[0] for tensor in fields), default=None)


def _unread(contents: Contents) -> list[str]:
    """The parts of a file that neither its tensors nor its fields account for."""
    parts = [extra.label for extra in contents.extras]
    if contents.unlisted_storages:
        parts.insert(0, f"{count(contents.unlisted_storages, 'storage')} of no listed tensor")
    return parts


def _flaws(source: Source, tensor: Tensor) -> _Flaws | None:
    """Read all of a tensor's values. None means that they can't be read, or are not numbers."""
    if not values.is_readable(tensor):
        return None
    reader = values.Reader(source, tensor)
    nan = 0
    infinite = 0
    is_zero = tensor.elements > 0
    for box in values.boxes(tensor):
        numbers = values.decode(reader.bits(box), tensor)
        if not values.is_numeric(numbers):
            return None
        is_zero = is_zero and not numbers.any()
        if numbers.dtype.kind in "fc" and not np.isfinite(numbers).all():
            nan += int(np.count_nonzero(np.isnan(numbers)))
            infinite += int(np.count_nonzero(np.isinf(numbers)))
    return _Flaws(nan=nan, inf=infinite, all_zero=is_zero)
