"""`show`: what a stored file or tree holds."""

from typing import Any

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


def show(root: Root, found: Found, check: bool) -> dict[str, Any]:
    node = found.node
    shown: dict[str, Any] = {
        "hash": node.hash,
        "kind": node.kind,
        "name": node.name,
        "size": node.size,
    }
    if found.entry:
        record = found.entry.record
    else:
        own = (h.entry.to_json() for _, h in search.holders(root, {node.hash}))
        record = next((record for record in own if record.get("from")), {})
    shown |= {"meta": record.get("meta", {}), "from": record.get("from", [])}
    if node.kind == "file":
        with objects.open_blob(root, node.hash) as source:
            return shown | _file(source, check)
    shown |= {"entries": [], "problems": [], "checked": 0, "unread": []}
    for path, member in objects.walk(root, node.hash):
        if member.type != "tree" or not member.size:
            facts = (
                {"target": member.target}
                if member.target
                else {"hash": member.hash, "size": member.size}
            )
            shown["entries"].append({"path": path, "type": member.type} | facts)
        if check and member.kind == "file":
            with objects.open_blob(root, member.hash) as source:
                inner = _file(source, True)
            shown["problems"] += [f"{path}: {text}" for text in inner["problems"]]
            shown["unread"] += [f"{path}: {text}" for text in inner.get("unread", ())]
            shown["checked"] += inner.get("checked", 0)
    return shown


def _file(source: Source, check: bool) -> dict[str, Any]:
    try:
        contents = detect.read(source)
    except NotOneZipError as error:
        return {"format": None, "problems": [], "unread": [f"its tensors, because {error}"]}
    except InputError as error:
        return {"format": None, "problems": [f"its tensors can't be read: {error}"]}
    if contents is None:
        return {"format": None, "problems": []}
    tensors, problems = [], []
    for tensor in contents.tensors:
        facts = {"name": tensor.name, "dtype": tensor.dtype, "shape": list(tensor.shape)}
        flaws = _flaws(source, tensor) if check else {}
        tensors.append(facts | {"size": tensor.value_bytes} | flaws)
        if flaws.get("nan") or flaws.get("inf"):
            problems.append(
                f"{tensor.name} has {flaws['nan']:,} NaN and {flaws['inf']:,} infinite values"
            )
        elif flaws.get("all_zero"):
            problems.append(f"{tensor.name} is all zeros")
    shown = {
        "format": contents.format,
        "tensors": tensors,
        "fields": meta.to_json(detect.values_of(source, contents)),
        "unread": _unread(contents),
    }
    fields = [t for t in contents.tensors if t.name != "_metadata" and t.shape]
    if contents.format == "npz" and fields and any(t.name == "_metadata" for t in contents.tensors):
        shown["rows"] = min(tensor.shape[0] for tensor in fields)
    return shown | {"problems": problems, "checked": sum("nan" in facts for facts in tensors)}


def _unread(contents: Contents) -> list[str]:
    """The parts of a file that neither its tensors nor its fields account for."""
    parts = [extra.label for extra in contents.extras]
    if contents.unlisted_storages:
        parts.insert(0, f"{count(contents.unlisted_storages, 'storage')} of no listed tensor")
    return parts


def _flaws(source: Source, tensor: Tensor) -> dict[str, Any]:
    if not values.is_readable(tensor):
        return {}
    reader, nan, infinite, is_zero = values.Reader(source, tensor), 0, 0, bool(tensor.elements)
    for box in values.boxes(tensor):
        numbers = values.decode(reader.bits(box), tensor)
        if numbers.dtype.kind not in "biufc":
            return {}
        is_zero = is_zero and not numbers.any()
        if numbers.dtype.kind in "fc" and not np.isfinite(numbers).all():
            nan += int(np.count_nonzero(np.isnan(numbers)))
            infinite += int(np.count_nonzero(np.isinf(numbers)))
    return {"nan": nan, "inf": infinite, "all_zero": is_zero}
