"""The tensors and fields that differ between two tensor files."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from runstow.store.history import meta
from runstow.store.system import threads
from runstow.store.system.source import Source
from runstow.store.tensors import key_diff, values
from runstow.store.tensors.formats import detect, remainder
from runstow.store.tensors.formats.leaves import Leaves, PickledObject
from runstow.store.tensors.formats.tensor import Contents, Tensor
from runstow.store.tensors.key_diff import Change


class _File(NamedTuple):
    """One of the two tensor files that are compared."""

    source: Source
    contents: Contents


class _Difference(NamedTuple):
    """How far two tensors of the same shape are apart."""

    share: float  # The share of the elements that differ.
    relative: float | None  # |new - old| / |old| over the finite ones; None if not numbers.


def changes(old: Source, new: Source, whole: Change) -> list[Change] | None:
    """None unless both are sound tensor files. `whole` describes the files themselves."""
    before = detect.read_if_sound(old)
    after = detect.read_if_sound(new)
    if before is None or after is None:
        return None
    return _file_changes(_File(old, before), _File(new, after), whole)


def _file_changes(old: _File, new: _File, whole: Change) -> list[Change]:
    tensor_changes = list(_tensor_changes(old, new))
    old_leaves = detect.leaves_of(*old)
    new_leaves = detect.leaves_of(*new)
    found = [*tensor_changes, *_field_changes(old_leaves, new_leaves)]
    kinds = {change["change"] for change in tensor_changes}
    # A safetensors header's metadata is part of the container; a pickle's values are not.
    old_pickled = old_leaves.values if old.contents.format == "torch" else {}
    new_pickled = new_leaves.values if new.contents.format == "torch" else {}
    if not key_diff.are_equal(meta.to_json(old_pickled), meta.to_json(new_pickled)):
        kinds.add("changed")
    verdict = _verdict(kinds, old, new)
    if verdict:
        formats = [old.contents.format, new.contents.format]
        found.append(whole | {"change": verdict, "formats": formats})
    return found


def _verdict(found: set[str], old: _File, new: _File) -> str | None:
    """What there is to say of two files as wholes, beyond the kinds of change `found` in them.

    Names and fields are cut short for people to read, so that finding no change proves nothing.
    "container" needs the proof that all else is equal too.
    """
    if remainder.digest_extras(*old) != remainder.digest_extras(*new):
        return "not compared"
    if found - {"same", "not compared"}:
        return None
    if "not compared" in found:
        return "not compared"
    if remainder.are_equal(remainder.read(*old), remainder.read(*new)):
        return "container"
    return "not compared"


def _tensor_changes(old_file: _File, new_file: _File) -> Iterator[Change]:
    """A change for each tensor in either file, even if it is "same"."""
    old_tensors = {tensor.name: tensor for tensor in old_file.contents.tensors}
    new_tensors = {tensor.name: tensor for tensor in new_file.contents.tensors}
    formats = (old_file.contents.format, new_file.contents.format)
    if len(old_tensors) == len(new_tensors) == 1 and "npy" in formats:
        # An .npy's array has no name, so it matches the other file's only tensor.
        old_tensors = dict(zip(new_tensors, old_tensors.values(), strict=True))

    def compare(name: str) -> Change:
        old = old_tensors.get(name)
        new = new_tensors.get(name)
        change: Change = {"what": "tensor", "name": name}
        for side, tensor in (("old", old), ("new", new)):
            if tensor is not None:
                change[f"{side}_dtype"] = tensor.dtype
                change[f"{side}_shape"] = list(tensor.shape)
        if old is None:
            return change | {"change": "added"}
        if new is None:
            return change | {"change": "removed"}
        if old.shape != new.shape:
            return change | {"change": "reshaped"}
        if not (values.is_readable(old) and values.is_readable(new)):
            return change | {"change": "not compared"}
        share, relative = _measure(old_file.source, old, new_file.source, new)
        if old.dtype != new.dtype:
            kind = "retyped"
        elif share:
            kind = "changed"
        else:
            kind = "same"
        return change | {"change": kind, "share": share, "relative": meta.to_json(relative)}

    return threads.in_parallel(compare, old_tensors | new_tensors, threads.cores())


def _measure(old_source: Source, old: Tensor, new_source: Source, new: Tensor) -> _Difference:
    """Read two tensors side by side, and add up how they differ."""
    old_reader = values.Reader(old_source, old)
    new_reader = values.Reader(new_source, new)
    changed = 0
    step_squares = 0.0
    old_squares = 0.0
    is_numeric = True
    with np.errstate(all="ignore"):
        for box in values.boxes(old, new.item_bytes):
            old_bits = old_reader.bits(box).reshape(-1)
            new_bits = new_reader.bits(box).reshape(-1)
            before = values.decode_wide(old_bits, old)
            after = values.decode_wide(new_bits, new)
            is_numeric = values.is_numeric(before) and values.is_numeric(after)
            if old.dtype == new.dtype:
                changed += int(np.count_nonzero(old_bits != new_bits))
            elif is_numeric:
                are_both_nan = np.isnan(before) & np.isnan(after)
                changed += int(np.count_nonzero((before != after) & ~are_both_nan))
            else:
                changed += before.size
            if is_numeric:
                box_step_squares, box_old_squares = _squared_norms(before, after)
                step_squares += box_step_squares
                old_squares += box_old_squares
    share = changed / max(1, old.elements)
    if not is_numeric:
        return _Difference(share, relative=None)
    if not old_squares:
        return _Difference(share, relative=math.inf if step_squares else 0.0)
    return _Difference(share, relative=math.sqrt(step_squares / old_squares))


def _squared_norms(old: np.ndarray, new: np.ndarray) -> tuple[float, float]:
    """|new - old| and |old|, both squared, over the elements whose difference is finite.

    The first is infinite if an element is finite on one side only.
    """
    wide = np.complex128 if "c" in (old.dtype.kind, new.dtype.kind) else np.float64
    base = old.astype(wide, copy=False)
    step = new.astype(wide, copy=False) - base
    step_squares = _sum_of_squares(step)
    # A finite sum shows that every element is finite, which saves a pass over them.
    if math.isfinite(step_squares):
        return step_squares, _sum_of_squares(base)
    is_finite = np.isfinite(step)
    if (np.isfinite(old) != np.isfinite(new)).any():
        step_squares = math.inf
    else:
        step_squares = _sum_of_squares(step[is_finite])
    return step_squares, _sum_of_squares(base[is_finite])


def _sum_of_squares(numbers: np.ndarray) -> float:
    parts = numbers.view(np.float64)
    # np.dot is avoided, because its threads would compete with ours.
    return float(np.einsum("i,i", parts, parts))


def _field_changes(old_leaves: Leaves, new_leaves: Leaves) -> Iterator[Change]:
    old = meta.to_json(old_leaves.values)
    new = meta.to_json(new_leaves.values)
    for name in old | new:
        if name not in old:
            kind = "added"
        elif name not in new:
            kind = "removed"
        elif not key_diff.are_equal(old[name], new[name]):
            kind = "changed"
        else:
            continue
        sides = {"old": old.get(name), "new": new.get(name)}
        if name in old_leaves.objects and name in new_leaves.objects:
            inner_changes = _attribute_changes(old_leaves.objects[name], new_leaves.objects[name])
        else:
            inner_changes = _item_changes(name, old.get(name), new.get(name))
        if inner_changes:
            sides["changes"] = inner_changes
        yield {"what": "field", "name": name, "change": kind} | sides


def _attribute_changes(old: PickledObject, new: PickledObject) -> list[Change]:
    before = meta.to_json(old.read_attributes())
    after = meta.to_json(new.read_attributes())
    if not before or not after:
        return []
    return list(key_diff.changes(before, after, new.path))


def _item_changes(name: str, old: Any, new: Any) -> list[Change]:
    """The keys or items that differ, if a field is a dict on both sides, or a list."""
    if isinstance(old, dict | list) and type(old) is type(new):
        return list(key_diff.changes(old, new, name))
    return []
