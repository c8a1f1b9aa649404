"""`diff`: the paths that differ between trees, and the tensors that differ between files."""

import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from runstow.store.core import objects
from runstow.store.core.root import Root
from runstow.store.core.trees import MAX_DEPTH, Node
from runstow.store.errors import InputError
from runstow.store.history import meta
from runstow.store.system import threads
from runstow.store.system.source import Source
from runstow.store.tensors import values
from runstow.store.tensors.formats import detect, remainder
from runstow.store.tensors.formats.tensor import Contents, Tensor

Change = dict[str, Any]


def diff(root: Root, old: Node, new: Node) -> list[Change]:
    """Each change has `what` (path, tensor, field or file), `name` and `change`."""
    if old.hash == new.hash:
        return []
    if old.kind != new.kind:
        raise InputError("one is a file and the other a directory; name a file in it as SPEC//path")
    if old.kind == "tree":
        return list(_paths(root, old, new, ""))
    with objects.open_blob(root, old.hash) as one, objects.open_blob(root, new.hash) as other:
        before, after = detect.read_if_sound(one), detect.read_if_sound(other)
        whole = {"what": "file", "name": new.name, "old_size": old.size, "new_size": new.size}
        if before is None or after is None:
            return [whole | {"change": "changed"}]
        tensor_changes = list(_tensors(one, before, other, after))
        held = [meta.to_json(detect.values_of(*side)) for side in ((one, before), (other, after))]
        # A safetensors header's metadata is part of the container; a pickle's values are not.
        pickled: list[dict[str, Any]] = [
            fields if side.format == "torch" else {}
            for fields, side in zip(held, (before, after), strict=True)
        ]
        value_changes = [*tensor_changes, *_fields(*pickled)]
        verdict = _verdict({c["change"] for c in value_changes}, one, before, other, after)
    changes = [*tensor_changes, *_fields(*held)]
    if verdict:
        changes.append(whole | {"change": verdict, "formats": [before.format, after.format]})
    return changes


def _verdict(
    found: set[str], one: Source, before: Contents, other: Source, after: Contents
) -> str | None:
    """What there is to say of two files as wholes, beyond the kinds of change `found` in them.

    Names and fields are cut short for people to read, so that finding no change proves nothing.
    "container" needs the proof that all else is equal too.
    """
    if remainder.digest_extras(one, before) != remainder.digest_extras(other, after):
        return "not compared"
    if found - {"same", "not compared"}:
        return None
    if "not compared" in found:
        return "not compared"
    if remainder.are_equal(remainder.read(one, before), remainder.read(other, after)):
        return "container"
    return "not compared"


def _paths(root: Root, old: Node | None, new: Node | None, path: str) -> Iterator[Change]:
    if old == new:
        return
    if path.count("/") > MAX_DEPTH:
        raise InputError("a tree is nested past the limit")
    before, after = (
        {n.name: n for n in objects.read_tree(root, side.hash)}
        if side and side.type == "tree"
        else {}
        for side in (old, new)
    )
    # A folder counts as itself only where it is empty.
    was, now = (
        None if side is None or inner else side for side, inner in ((old, before), (new, after))
    )
    if path and (was or now) and not (old and new and old.type == new.type == "tree"):
        change = "added" if not was else "removed" if not now else "changed"
        sizes: Change = {"old_size": was and was.size, "new_size": now and now.size}
        sizes |= {
            f"{n}_type": f"link to {s.target}" if s.target else s.type
            for n, s in (("old", was), ("new", now))
            if s
        }
        yield {"what": "path", "name": path, "change": change} | sizes
    for name in sorted(before.keys() | after.keys()):
        yield from _paths(
            root, before.get(name), after.get(name), f"{path}/{name}".removeprefix("/")
        )


def _tensors(one: Source, before: Contents, other: Source, after: Contents) -> Iterator[Change]:
    old, new = ({tensor.name: tensor for tensor in side.tensors} for side in (before, after))
    if len(old) == len(new) == 1 and "npy" in (before.format, after.format):
        old = dict(zip(new, old.values(), strict=True))  # an .npy's array has no name

    def compare(name: str) -> Change:
        was, now = old.get(name), new.get(name)
        change: Change = {"what": "tensor", "name": name}
        for side, tensor in (("old", was), ("new", now)):
            change |= (
                {f"{side}_dtype": tensor.dtype, f"{side}_shape": list(tensor.shape)}
                if tensor
                else {}
            )
        if not was or not now:
            return change | {"change": "removed" if was else "added"}
        if was.shape != now.shape:
            return change | {"change": "reshaped"}
        if not (values.is_readable(was) and values.is_readable(now)):
            return change | {"change": "not compared"}
        share, relative = _measure(one, was, other, now)
        kind = "retyped" if was.dtype != now.dtype else "changed" if share else "same"
        return change | {"change": kind, "share": share, "relative": meta.to_json(relative)}

    return threads.in_parallel(compare, old | new, threads.cores())


def _measure(one: Source, was: Tensor, other: Source, now: Tensor) -> tuple[float, float | None]:
    """The share of elements that differ, and |new - old| / |old| over the finite ones."""
    readers, changed, moved, norm = (
        (values.Reader(one, was), values.Reader(other, now)),
        0,
        0.0,
        0.0,
    )
    is_numeric = True
    with np.errstate(all="ignore"):
        for box in values.boxes(was, now.item_bytes):
            old_bits, new_bits = (reader.bits(box).reshape(-1) for reader in readers)
            old, new = values.decode(old_bits, was), values.decode(new_bits, now)
            is_numeric = old.dtype.kind in "biufc" and new.dtype.kind in "biufc"
            if was.dtype == now.dtype:
                changed += int(np.count_nonzero(old_bits != new_bits))
            elif is_numeric:
                changed += int(np.count_nonzero((old != new) & ((old == old) | (new == new))))
            else:
                changed += old.size
            if is_numeric:
                wide = np.complex128 if "c" in (old.dtype.kind, new.dtype.kind) else np.float64
                base = old.astype(wide)
                step = new.astype(wide) - base
                if not np.isfinite(step).all():
                    moved += math.inf if (np.isfinite(old) != np.isfinite(new)).any() else 0
                    base, step = base[np.isfinite(step)], step[np.isfinite(step)]
                moved, norm = moved + _squares(step), norm + _squares(base)
    relative = math.sqrt(moved / norm) if norm else math.inf if moved else 0.0
    return changed / max(1, was.elements), relative if is_numeric else None


def _squares(numbers: np.ndarray) -> float:
    parts = numbers.view(np.float64)
    return float(np.einsum("i,i", parts, parts))  # not dot, whose threads would compete with ours


def _spelled(value: Any) -> str:
    """Unlike ==, the text tells 1 from 1.0 and True, and 0.0 from -0.0."""
    return json.dumps(value, sort_keys=True)


def _fields(old: dict[str, Any], new: dict[str, Any]) -> Iterator[Change]:
    for name in old | new:
        if name not in old or name not in new or _spelled(old[name]) != _spelled(new[name]):
            change = "added" if name not in old else "removed" if name not in new else "changed"
            yield {
                "what": "field",
                "name": name,
                "change": change,
                "old": old.get(name),
                "new": new.get(name),
            }
