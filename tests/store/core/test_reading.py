import io
import os
import random
import tracemalloc
import zipfile

import numpy as np
import pytest
from helpers import bytes_read, object_path, put, rot

from runstow.store import DamageError, InputError, Store
from runstow.store.system import threads

DATA = np.arange(900_000, dtype="f4").tobytes()


@pytest.fixture(params=["plain", "packed"])
def stow(request, store):
    """Puts bytes under the ref r, in one form or the other."""

    def stow(data):
        digest = put(store, data, "r")
        if request.param == "packed":
            store.pack(everything=True)
        assert object_path(store, digest).exists() == (request.param == "plain")
        return digest

    return stow


def _saved(save):
    save(file := io.BytesIO())
    return file.getvalue()


def test_it_seeks_and_reads_as_a_real_file_does(store, stow, tmp_path):
    stow(DATA)
    (tmp_path / "real").write_bytes(DATA)
    chance = random.Random(0)
    with store.open("r") as ours, open(tmp_path / "real", "rb") as real:
        for _ in range(150):
            offset = chance.randrange(-len(DATA), len(DATA) + 99)
            whence = chance.randrange(3)
            size = chance.choice([0, 1, 100, 70_000, 1_200_000, -1])
            try:
                expected = real.seek(offset, whence)
            except OSError:
                with pytest.raises(OSError, match="Invalid argument"):
                    ours.seek(offset, whence)
            else:
                assert ours.seek(offset, whence) == expected
            assert ours.read(size) == real.read(size)
            assert ours.readline() == real.readline()
            assert ours.tell() == real.tell()
        with pytest.raises(io.UnsupportedOperation):
            ours.write(b"x")
    with pytest.raises(ValueError, match="closed"):
        ours.read()


def test_numpy_zipfile_and_text_readers_accept_it(store, stow):
    array = np.arange(500_000.0).reshape(1000, -1)
    stow(_saved(lambda file: np.save(file, array)))
    assert np.array_equal(np.load(store.open("r")), array)
    stow(_saved(lambda file: np.savez(file, a=array, b=array.T)))
    assert np.array_equal(np.load(store.open("r"))["b"], array.T)
    assert zipfile.ZipFile(store.open("r")).testzip() is None
    stow("größe\r\n".encode() * 200_000)
    assert list(io.TextIOWrapper(store.open("r"), "utf-8")) == ["größe\n"] * 200_000


@pytest.mark.parametrize("as_zip", [True, False])
def test_torch_loads_it(store, stow, torch, as_zip):
    state = {"w": torch.arange(600_000.0), "step": 7}
    stow(_saved(lambda file: torch.save(state, file, _use_new_zipfile_serialization=as_zip)))
    loaded = torch.load(store.open("r"))
    assert loaded["step"] == 7 and torch.equal(loaded["w"], state["w"])


def test_an_empty_file_opens_and_a_directory_does_not(store, run):
    (run / "empty").touch()
    store.put(run, "r")
    assert store.open("r//empty").read() == b""
    with pytest.raises(InputError, match="is a directory"):
        store.open("r")


def test_memory_does_not_grow_with_the_size(store, stow, monkeypatch):
    monkeypatch.setattr(threads, "cores", lambda: 1)  # Each thread that unpacks has its own buffer.

    def peak_bytes(size_bytes, **options):
        tracemalloc.start()
        try:
            with store.open("r", **options) as file:
                assert sum(map(len, iter(lambda: file.read(300_000), b""))) == size_bytes
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    stow(DATA * 6)
    small = peak_bytes(6 * len(DATA))
    stow(DATA * 18)
    assert peak_bytes(18 * len(DATA), verify=False) < 12 << 20
    assert peak_bytes(18 * len(DATA)) < small + (4 << 20)


def test_a_flipped_bit_is_never_handed_out(store, stow):
    stow(DATA)
    for path in [*store.path.glob("blobs/*/*"), *store.path.glob("pieces/*/*")]:
        rot(path, 1000)
    if list(store.path.glob("pieces/*/*")):
        with store.open("r", verify=False) as file, pytest.raises(DamageError):
            file.read(2000)
    with pytest.raises(DamageError):
        store.open("r")


def test_a_file_is_hashed_once_and_only_if_asked(store, stow):
    data = bytes(byte % 16 for byte in random.Random(0).randbytes(500_000)) * 20
    stow(data)

    def cost_of_a_peek(**options):
        before = bytes_read()
        with store.open("r", **options) as file:
            assert file.read(8) == data[:8]
        return bytes_read() - before

    unverified, first, second = cost_of_a_peek(verify=False), cost_of_a_peek(), cost_of_a_peek()
    assert first > 4 * max(unverified, second)


@pytest.mark.parametrize("harm", [lambda file: file.write(b"oops"), lambda file: file.truncate(9)])
def test_a_write_to_the_open_blob_is_noticed(store, harm):
    blob = object_path(store, put(store, DATA, "r"))
    with store.open("r") as file:
        os.utime(blob, (5, 5))
        assert file.read(8) == DATA[:8]
        blob.chmod(0o600)
        with open(blob, "r+b") as writer:
            harm(writer)
        with pytest.raises(DamageError):
            file.read()


def test_pack_and_gc_do_not_disturb_it_and_free_it_once_it_is_closed(store, stow):
    stow(DATA)
    with store.open("r") as file:
        child = os.fork()
        if not child:  # as a DataLoader's worker might
            file.close()
            os._exit(0)
        os.waitpid(child, 0)
        store.pack(everything=True)
        store.rm("r")
        store.gc(grace=0)
        assert file.read() == DATA
    store.gc(grace=0)
    assert not [path for area in ("blobs", "pieces") for path in store.path.glob(f"{area}/*/*")]
    assert not list(store.path.glob("tmp/*"))


def test_it_fetches_what_only_the_remote_has(store, stow, tmp_path):
    stow(DATA)
    store.push(str(tmp_path / "remote"))
    assert Store(tmp_path / "other", remote=str(tmp_path / "remote")).open("r").read() == DATA
