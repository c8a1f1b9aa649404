"""A block as integer differences from the same block of its base. docs/format.md has the bytes.

Floats that are close are close as integers too, so a training step leaves small differences.
"""

import enum

import numpy as np

from runstow.store.core.packed import runs

_GAP_WIDTH = 4
# A shorter run would not repay its Huffman tables, or the time to choose its rotation.
_LEAST_RUN = 16384


class _Layout(enum.IntEnum):
    """A block's first byte: which differences follow, and in which order."""

    ALL = 0
    CHANGED = 1
    BY_EXPONENT = 2


def compress(values: np.ndarray, base: np.ndarray) -> bytes:
    changed = values != base
    # zstd spends at least a bit on each byte, which is too much where most differences are zero.
    if 2 * np.count_nonzero(changed) < len(values):
        positions = np.flatnonzero(changed)
        gaps = positions.astype(f"<u{_GAP_WIDTH}")
        gaps[1:] = np.diff(gaps)
        differences = _zigzag((values - base).take(positions))
        return bytes([_Layout.CHANGED]) + runs.compress(gaps) + runs.compress(differences)
    differences = _zigzag(values - base)
    if values.itemsize == 1 or len(values) < 2 * _LEAST_RUN:
        return bytes([_Layout.ALL]) + _compress_rotated(differences)
    # A step of a given size is twice as many units of the last place at each lower exponent.
    exponents = _exponents(base)
    order = np.argsort(exponents, kind="stable")
    groups = np.split(differences.take(order), _borders(exponents, order))
    return bytes([_Layout.BY_EXPONENT]) + b"".join(map(_compress_rotated, groups))


def apply(stored: memoryview, values: np.ndarray) -> None:
    """Turn the base's `values` into the block's own. Raises ValueError if `stored` is malformed."""
    if not stored:
        raise ValueError("the block is empty")
    layout = _Layout(stored[0])
    reader = runs.Reader(stored[1:])
    if layout is _Layout.CHANGED:
        _apply_changes(reader, values)
    elif layout is _Layout.ALL:
        values += _read_all(reader, values)
    else:
        order = np.argsort(_exponents(values), kind="stable")
        _add_at(values, order, _read_all(reader, values))
    if not reader.is_at_end():
        raise ValueError("the block goes on after its runs")


def _apply_changes(reader: runs.Reader, values: np.ndarray) -> None:
    gaps = reader.read(_GAP_WIDTH, most=len(values))
    differences = reader.read(values.itemsize, most=len(gaps))
    positions = np.cumsum(gaps.astype(np.intp))
    if len(differences) != len(gaps) or (positions[-1:] >= len(values)).any():
        raise ValueError("the changes don't fit the block")
    _add_at(values, positions, _unzigzag(differences))


def _add_at(values: np.ndarray, positions: np.ndarray, differences: np.ndarray) -> None:
    # np.add.at would hold the GIL, and so keep the other threads from decoding.
    in_place = np.zeros_like(values)
    in_place[positions] = differences
    values += in_place


def _read_all(reader: runs.Reader, values: np.ndarray) -> np.ndarray:
    """One difference for each of `values`, from as many runs as that takes."""
    differences = np.empty_like(values)
    done = 0
    while done < len(values):
        run = reader.read(values.itemsize, most=len(values) - done)
        differences[done : done + len(run)] = _unzigzag(run)
        done += len(run)
    return differences


def _zigzag(differences: np.ndarray) -> np.ndarray:
    """0, -1, 1, -2 as 0, 1, 2, 3, so that a small difference has high bytes of zero."""
    signs = differences.view(f"<i{differences.itemsize}") >> (8 * differences.itemsize - 1)
    codes: np.ndarray = differences << 1
    codes ^= signs.view(differences.dtype)
    return codes


def _unzigzag(codes: np.ndarray) -> np.ndarray:
    differences: np.ndarray = codes >> 1
    differences ^= -(codes & 1)
    return differences


def _exponents(values: np.ndarray) -> np.ndarray:
    """The 8 bits below the highest: in a float32 or a bfloat16, the exponent."""
    shifted: np.ndarray = values << 1
    shifted >>= 8 * values.itemsize - 8
    return shifted.astype(np.uint8)


def _borders(exponents: np.ndarray, order: np.ndarray) -> list[int]:
    """Where the sorted differences are cut: at each new exponent, unless a run gets too short."""
    borders = [0]
    for start in np.searchsorted(exponents, np.arange(256, dtype=np.uint8), sorter=order).tolist():
        if borders[-1] + _LEAST_RUN <= start <= len(order) - _LEAST_RUN:
            borders.append(start)
    return borders[1:]


def _compress_rotated(differences: np.ndarray) -> bytes:
    return runs.compress(differences, runs.best_rotation(differences))
