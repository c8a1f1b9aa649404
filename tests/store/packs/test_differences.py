"""Integer differences: the bytes that docs/format.md describes, for any values."""

import itertools
import struct

import numpy as np
import packed_stores
import pytest
import zstandard
from blake3 import blake3
from helpers import put, read
from packed_stores import FIXTURE, split_piece
from safetensors.numpy import save

from runstow.store.core.packed import differences, runs

ALL, CHANGED, BY_EXPONENT = range(3)


def _from_planes(frames, count):
    planes = [zstandard.decompress(frame) for frame in frames]
    return [sum(plane[i] << 8 * k for k, plane in enumerate(planes)) for i in range(count)]


def _runs_by_the_manual(data, widths):
    for width in widths:
        if not data:
            return
        count, rotation, plane_count = struct.unpack_from("<IBB", data)
        data = data[6:]
        frames = []
        for _ in range(plane_count):
            end = 4 + int.from_bytes(data[:4], "little")
            frames.append(data[4:end])
            data = data[end:]
        bits = 8 * width
        values = _from_planes(frames, count)
        yield [(value >> rotation | value << bits - rotation) % 2**bits for value in values]


def _decode_by_the_manual(digest, layouts_seen):
    """The elements of a piece of one block, by docs/format.md and with none of runstow's code."""
    block, index = split_piece(FIXTURE / "store/pieces" / digest[:2] / digest)
    width = index["width"]
    count = index["size"] // width
    base = _decode_by_the_manual(index["base"], layouts_seen) if index["base"] else [0] * count
    if index["v"] == 1:
        edges = itertools.accumulate(index["blocks"][0][1:], initial=0)
        stored = _from_planes([block[a:b] for a, b in itertools.pairwise(edges)], count)
        return [one ^ other for one, other in zip(stored, base, strict=True)]
    layouts_seen.add(block[0])
    if block[0] == CHANGED:
        gaps, codes = _runs_by_the_manual(block[1:], [4, width])
        positions = itertools.accumulate(gaps)
    else:
        codes = itertools.chain(*_runs_by_the_manual(block[1:], itertools.repeat(width)))
        positions = list(range(count))
        if block[0] == BY_EXPONENT:
            positions.sort(key=lambda i: base[i] * 2 % 256**width // 256 ** (width - 1))
    for position, code in zip(positions, codes, strict=True):
        difference = -(code + 1) // 2 if code % 2 else code // 2
        base[position] = (base[position] + difference) % 256**width
    return base


def test_the_manual_is_enough_to_decode_every_piece():
    layouts_seen = set()
    for path in FIXTURE.glob("store/pieces/*/*"):
        width = split_piece(path)[1]["width"]
        values = _decode_by_the_manual(path.name, layouts_seen)
        plain = b"".join(value.to_bytes(width, "little") for value in values)
        assert blake3(plain).hexdigest() == path.name
    assert layouts_seen == {ALL, CHANGED, BY_EXPONENT}


@pytest.mark.parametrize("width", [1, 2, 4, 8])
@pytest.mark.parametrize("count", [1, 7, 8191, 70_001])
def test_any_bits_come_back(width, count):
    generator = np.random.default_rng(count)
    base, noise = np.frombuffer(generator.bytes(2 * count * width), f"<u{width}").reshape(2, -1)
    last_changed = base.copy()
    last_changed[-1] = ~base[-1]
    sign_bit = base.dtype.type(1 << 8 * width - 1)
    some_changed = np.where(generator.random(count) < 0.3, noise, base)
    for values in (base, noise, last_changed, some_changed, base ^ sign_bit, base - (noise & 31)):
        decoded = base.copy()
        differences.apply(memoryview(differences.compress(values, base)), decoded)
        assert np.array_equal(decoded, values)


def _run(*values, dtype="<u2"):
    return runs.compress(np.array(values, dtype))


def _with_frame(count, frame):
    return struct.pack("<IBBI", count, 0, 1, len(frame)) + frame


_MALFORMED = {
    "empty": b"",
    "an unknown layout": b"\3" + _run(1, 2),
    "too few values": b"\0" + _run(1),
    "too many values": b"\0" + _run(1, 2, 3),
    "four billion values": b"\0" + struct.pack("<IBB", 2**32 - 1, 0, 0),
    "runs without end": b"\0" + _run() * 999 + _run(1, 2),
    "too many planes": b"\0" + _run(1, 2**20, dtype="<u4"),
    "a frame larger than its run": b"\0" + _with_frame(2, zstandard.compress(bytes(10**7))),
    "a torn frame": b"\0" + _run(1, 2)[:-1],
    "bytes after the end": b"\0" + _run(1, 2) + b"\0",
    "a position past the end": b"\1" + _run(1, 2**32 - 1, dtype="<u4") + _run(1, 1),
    "a position without a difference": b"\1" + _run(0, 1, dtype="<u4") + _run(1),
}


@pytest.mark.parametrize("name", _MALFORMED)
def test_a_malformed_block_is_refused(name):
    with pytest.raises(ValueError):
        differences.apply(memoryview(_MALFORMED[name]), np.zeros(2, "<u2"))


def _training(dtype, step_size, saves):
    generator = np.random.default_rng(0)
    weights = generator.normal(0, 0.02, 60_000)
    for _ in range(saves):
        weights = weights + generator.normal(0, step_size, weights.size)
        yield weights.astype(dtype)


@pytest.mark.parametrize(("dtype", "step_size", "most"), [("f2", 1e-6, 0.08), ("f4", 1e-5, 0.53)])
def test_a_training_step_takes_little_space(dtype, step_size, most):
    old, new = _training(dtype, step_size, saves=2)
    as_integers = f"<u{old.itemsize}"
    stored = differences.compress(old.view(as_integers), new.view(as_integers))
    assert len(stored) < most * old.nbytes


@pytest.mark.parametrize(("step_size", "longest", "alone"), [(1e-6, 15, 1), (1e-4, 5, 3)])
def test_only_small_differences_make_long_chains(store, step_size, longest, alone):
    snapshots = [save({"w": weights}) for weights in _training("f2", step_size, saves=18)]
    for data in snapshots:
        put(store, data, "r")
    store.pack(everything=True)
    bases = {path.name: split_piece(path)[1]["base"] for path in store.path.glob("pieces/*/*")}

    def chain_length(piece):
        return 1 + chain_length(bases[piece]) if bases[piece] else 0

    assert max(map(chain_length, bases)) == longest
    # One more piece has no base: the header, which all snapshots share.
    assert list(bases.values()).count(None) == alone + 1
    assert [read(store, entry.hash) for entry in store.log("r")] == snapshots[::-1]
    assert packed_stores.versions_of_differences(store) == {packed_stores.FEATURE}
