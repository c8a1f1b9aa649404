"""What `show` and `tensor` say of a file is true, and `diff` never calls unequal files equal."""

import collections
import io
import json
import pickle
import types
import zipfile

import numpy as np
import pytest
import scenes
from helpers import cli, cli_json, put, read, write
from safetensors.numpy import save

from runstow.store import InputError
from runstow.store.tensors.formats import detect, leaves

pytestmark = pytest.mark.filterwarnings("ignore")


def _saved(torch, value, **options):
    out = io.BytesIO()
    torch.save(value, out, **options)
    return out.getvalue()


def _rezipped(data, members):
    """A zip with some of its members replaced or added."""
    original = zipfile.ZipFile(io.BytesIO(data))
    contents = {name: original.read(name) for name in original.namelist()} | members
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as rebuilt:
        for name, content in contents.items():
            rebuilt.writestr(name, content)
    return out.getvalue()


def _npz(**arrays):
    out = io.BytesIO()
    np.savez(out, **arrays)
    return out.getvalue()


def _changes(store, old, new):
    """All that differs, as {name: change}. The file as a whole has the name "file"."""
    found = store.diff(put(store, old), put(store, new))
    return {
        "file" if change["what"] == "file" else change["name"]: change["change"]
        for change in found
        if change["change"] != "same"
    }


def _listed(store, data):
    tensors = store.show(put(store, data))["tensors"]
    return {tensor["name"]: (tensor["dtype"], tensor["size"]) for tensor in tensors}


def _with(holder, **attributes):
    for name, value in attributes.items():
        setattr(holder, name, value)
    return holder


def _nested(value, depth):
    for _ in range(depth):
        value = [value]
    return value


def _cycle(depth):
    lists = [[], [], []]
    lists[0].append(lists[1])
    lists[1] += [lists[2], 1]
    lists[2] += [lists[depth], 2]
    return lists[0]


class _Reduced:
    """Pickles as the given reduction."""

    def __init__(self, *reduction):
        self._reduction = reduction

    def __reduce__(self):
        return self._reduction


class _Keywords:
    def __init__(self, number):
        self._number = number

    def __getnewargs_ex__(self):
        return (), {"number": self._number}

    def __getstate__(self):
        return None


def _unequal_pairs(torch):
    ones, twos = torch.ones(2), torch.full((2,), 2.0)
    shared = [{"w": ones}, {"w": twos}]
    objects = [types.SimpleNamespace(n=1), types.SimpleNamespace(n=2)]
    makers = {
        "Counter": lambda n: collections.Counter(a=n),
        "Counter of tensors": lambda n: collections.Counter(a=ones * n),
        "defaultdict": lambda n: collections.defaultdict([int, list][n - 1]),
        "attribute of a mapping": lambda n: _with(collections.OrderedDict(w=ones), n=n),
        "module version": lambda n: _with(collections.OrderedDict(w=ones), _metadata={"": n}),
        "mapping from pairs": lambda n: _Reduced(collections.OrderedDict, ([("a", n)],)),
        "deque": lambda n: collections.deque([n]),
        "deque's length": lambda n: collections.deque(maxlen=n),
        "set": lambda n: {n},
        "frozenset": lambda n: frozenset([n]),
        "tuple key": lambda n: {(n, 0): ones},
        "nested key": lambda n: {((n,), 0): 1},
        "float key": lambda n: {n / 2: 1},
        "object key": lambda n: {frozenset([n]): 1},
        "tensor key": lambda n: {ones * n: 1},
        "colliding fields": lambda n: {"a.b": n, "a": {"b": 0, "w": ones}},
        "colliding tensors": lambda n: {"a#2": ones * n, "a": {"_buffers": ones, "_modules": ones}},
        "long key": lambda n: {"k" * 2000 + str(n): ones},
        "huge integer": lambda n: (1 << 9000) + n,
        "surrogate": lambda n: chr(0xD800 + n),
        "deep tensor": lambda n: _nested(ones * n, 100),
        "deep number": lambda n: _nested(n, 100),
        "late argument": lambda n: _Reduced(max, (*range(20), ones * n)),
        "keywords": _Keywords,
        "computed callable": lambda n: _Reduced(objects[n - 1].__repr__, ()),
        "state setter": lambda n: _Reduced(object, (), {"n": n}, None, None, print),
        "repeated key": lambda n: _Reduced(object, (), None, None, iter([("k", n), ("k", 0)])),
        "shared dict": lambda n: [*shared, shared[n - 1]],
        "shared object": lambda n: types.SimpleNamespace(all=objects, chosen=objects[n - 1]),
        "cycle": lambda n: _cycle(n - 1),
        "attribute of a tensor": lambda n: _with(torch.ones(2), n=n),
        "tensor in an attribute": lambda n: _with(torch.ones(2), extra=ones * n),
        "attribute of a parameter": lambda n: _with(torch.nn.Parameter(ones), n=n),
        "sparse": lambda n: (torch.eye(2) * n).to_sparse(),
        "sparse size": lambda n: torch.sparse_coo_tensor([[0]], [1.0], (n,)),
        "quantized": lambda n: torch.quantize_per_tensor(ones * n, 1.0, 0, torch.qint8),
        "scale": lambda n: torch.quantize_per_tensor(ones * n, n, 0, torch.qint8),
        "nested": lambda n: torch.nested.nested_tensor([torch.ones(n), torch.ones(3 - n)]),
        "jagged": lambda n: torch.nested.nested_tensor([ones * n], layout=torch.jagged),
        "meta": lambda n: torch.empty(n, device="meta"),
        "storage": lambda n: (ones * n).untyped_storage(),
        "conjugate": lambda n: (ones * n * 1j).conj(),
    }
    pairs = {name: (make(1), make(2)) for name, make in makers.items()}
    return pairs | {
        "int and float": (1, 1.0),
        "int and bool": ([1], [True]),
        "zeros": (0.0, -0.0),
        "NaN and its name": (float("nan"), "NaN"),
        "int and str keys": ({1: 0}, {"1": 0}),
        "set and list": ({1}, [1]),
        "bytes and bytearray": (b"x", bytearray(b"x")),
        "class and its name": (collections.deque, "collections.deque"),
        "order": (collections.OrderedDict(a=1, b=2), collections.OrderedDict(b=2, a=1)),
    }


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("has_crcs", [True, False])
def test_unequal_values_are_never_called_equal(store, torch, protocol, has_crcs):
    torch.serialization.set_crc32_options(has_crcs)
    try:
        files = {
            name: [_saved(torch, {"x": value}, pickle_protocol=protocol) for value in pair]
            for name, pair in _unequal_pairs(torch).items()
        }
    finally:
        torch.serialization.set_crc32_options(True)
    for name, (old, new) in files.items():
        changes = _changes(store, old, new)
        assert changes and "container" not in changes.values(), name
        assert detect.damage(str(write("f.pt", old))) is None, name


def test_equal_values_differ_only_in_their_container(store, torch):
    def state():
        model = torch.nn.Linear(2, 2)
        torch.nn.init.ones_(model.weight)
        torch.nn.init.ones_(model.bias)
        others = [collections.Counter("aab"), np.arange(3), float("nan"), _cycle(0), 1 << 9000]
        return {"model": model, "weights": model.state_dict(), "others": others}

    torch.save(state(), "named.pt")
    turned = dict(reversed(state().items()))
    for other in (state(), turned):
        found = store.diff(store.put("named.pt"), put(store, _saved(torch, other)))
        assert {change["change"] for change in found} == {"same", "container"}
    weights = state()["weights"]
    arrays = {name: tensor.numpy() for name, tensor in weights.items()}
    for other in (save(arrays), _npz(**arrays), _saved(torch, dict(weights))):
        assert _changes(store, _saved(torch, weights), other) == {"file": "container"}
    assert _changes(store, _saved(torch, {1, 9}), _saved(torch, {9, 1})) == {"file": "container"}


def test_a_frozen_parameter_is_not_called_equal(store, torch):
    ones = torch.ones(3)
    trained = torch.nn.Parameter(ones)
    frozen = torch.nn.Parameter(ones, requires_grad=False)
    for old, new in [(trained, frozen), (frozen, ones), (ones.clone().requires_grad_(), ones)]:
        found = _changes(store, _saved(torch, {"w": old}), _saved(torch, {"w": new}))
        assert found == {"file": "not compared"}
    converted = save({"w": ones.numpy()})
    assert _changes(store, _saved(torch, {"w": trained}), converted) == {"file": "container"}


def test_changed_values_are_named(store, torch):
    old = {"seen": collections.Counter(a=1), "n": 1, (1, "a"): 0.0, "text": "\ud801"}
    new = {"seen": collections.Counter(a=2), "n": 1.0, (1, "a"): -0.0, "text": "\ud802"}
    old, new = _saved(torch, old), _saved(torch, new)
    assert _changes(store, old, new) == dict.fromkeys(["seen", "n", "(1, a)", "text"], "changed")
    old, new = put(store, old), put(store, new)
    assert cli_json("show", old)[0]["fields"]["seen"] == {"a": 1}
    assert "seen" in cli("show", old).out
    assert "(1 -> 1.0)" in cli("diff", old, new).out


def test_values_past_the_limit_of_fields_are_compared(store, torch, monkeypatch):
    monkeypatch.setattr(leaves, "MAX_LEAVES", 3)
    old, new = (_saved(torch, {"a": 0, "b": 0, "c": 0, "d": 0, "e": n}) for n in (1, 2))
    assert _changes(store, old, new) == {"...": "changed"}


def test_a_pickle_that_doubles_at_each_level_takes_little_time(store, torch):
    def doubled(number):
        value = [torch.ones(1), number]
        for _ in range(60):
            value = [value, value]
        return _saved(torch, value)

    assert "container" not in _changes(store, doubled(1), doubled(2)).values()


def test_strings_that_are_not_utf8(store, torch):
    def saved(text):
        data = pickle.PROTO + b"\x02" + pickle.SHORT_BINSTRING + b"\x01" + text + pickle.STOP
        return _rezipped(_saved(torch, 0), {"archive/data.pkl": data})

    assert _changes(store, saved(b"\xfe"), saved(b"\xff")) == {"value": "changed"}


@pytest.fixture
def distribute(torch, monkeypatch):
    """Makes DTensors, in a process group of this process alone."""
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    rendezvous = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=rendezvous, rank=0, world_size=1)
    mesh = init_device_mesh("cpu", (1,))
    yield lambda local: DTensor.from_local(local, mesh, [Shard(0)])
    torch.distributed.destroy_process_group()


def test_a_dtensor_is_read_as_its_local_tensor(store, torch, distribute):
    ones = _saved(torch, {"w": distribute(torch.ones(3))})
    nans = _saved(torch, {"w": distribute(torch.full((3,), torch.nan))})
    assert _changes(store, ones, nans) == {"w._local_tensor": "changed"}
    assert _listed(store, ones) == {"w._local_tensor": ("float32", 12)}
    assert store.tensor(put(store, ones)).tolist() == [1, 1, 1]
    shown = store.show(put(store, ones), check=True)
    assert (shown["problems"], shown["unread"]) == ([], [])
    assert "3 NaN" in cli("show", put(store, nans), "--check", code=3).err
    hashed = distribute(torch.ones(3))
    hash(hashed._spec)
    assert _changes(store, ones, _saved(torch, {"w": hashed})) == {"file": "container"}


def test_each_tensor_is_listed_under_each_name(store, torch):
    shared, tied = {"w": torch.ones(1)}, torch.nn.Parameter(torch.ones(1))
    state = {
        "a": shared,
        "b": shared,
        "in": tied,
        "out": tied,
        (1, 2): torch.ones(1),
        "tagged": _with(torch.ones(1), scale=torch.ones(1)),
        "coo": torch.eye(2).to_sparse(),
        "csr": torch.eye(2).to_sparse_csr(),
        "deep": _nested(torch.ones(1), 100),
    }
    data = _saved(torch, state)
    assert list(_listed(store, data)) == [
        *("a.w", "b.w", "in", "out", "(1, 2)", "tagged", "tagged.scale"),
        *("coo.indices", "coo.values", "csr.compressed_indices", "csr.indices", "csr.values"),
    ]
    assert "not read: 1 storage of no listed tensor" in cli("show", put(store, data)).out


def test_bytes_that_no_reader_interprets_are_not_called_equal(store, torch):
    ones = np.ones(3)
    npy, npz, saved = scenes.npy(ones), _npz(w=ones), _saved(torch, torch.ones(3))
    makers = [
        lambda text: npy + scenes.npy(np.frombuffer(text, "u1")),
        lambda text: npz + text,
        lambda text: _rezipped(npz, {"notes.txt": text}),
        lambda text: _rezipped(npz, {"w.npy": npy + text}),
        lambda text: _rezipped(saved, {"archive/extra/notes": text}),
        lambda text: _rezipped(saved, {"archive/data/9": text}),
    ]
    for make in makers:
        assert _changes(store, make(b"1"), make(b"2")) == {"file": "not compared"}
        assert len(store.show(put(store, make(b"1")))["unread"]) == 1
    said = cli("diff", put(store, npz + b"1"), put(store, npz + b"2")).out
    assert "parts that were not compared" in said
    old, new = (_npz(w=np.array([text], object)) for text in "12")
    assert _changes(store, old, new) == {"w": "not compared", "file": "not compared"}


def test_torchscript_modules_that_differ_in_code(store, torch):
    def scripted(layer):
        out = io.BytesIO()
        torch.jit.save(torch.jit.trace(layer, torch.ones(1)), out)
        return out.getvalue()

    old, new = scripted(lambda x: x + 1), scripted(lambda x: x + 2)
    assert _changes(store, old, new)["file"] == "not compared"


def test_records_keep_their_fields(store):
    old, new = np.ones(2, [("a", "<i4"), ("b", "<f4")]), np.ones(2, [("c", "<i4"), ("b", "<f4")])
    assert _changes(store, scenes.npy(old), scenes.npy(new)) == {"array": "retyped"}
    assert _changes(store, scenes.npy(old), _npz(w=old)) == {"file": "container"}
    loaded = store.tensor(put(store, scenes.npy(old)))
    assert loaded.dtype == old.dtype and loaded.tolist() == old.tolist()
    pytest.importorskip("torch", reason="needs the torch extra")
    with pytest.raises(InputError, match="torch lacks"):
        store.tensor(put(store, scenes.npy(old)), framework="torch")


@pytest.mark.parametrize(
    "name", ["int8", "int64", "float16", "bfloat16", "float32", "complex32", "complex128"]
)
def test_big_endian_torch_files(store, torch, name):
    dtype = getattr(torch, name)
    grid = torch.arange(1, 13).reshape(3, 4)
    tensor = (grid + 2j if dtype.is_complex else grid).to(dtype).t()
    little = _saved(torch, {"w": tensor})
    width = dtype.itemsize // 2 if dtype.is_complex else dtype.itemsize
    stored = zipfile.ZipFile(io.BytesIO(little)).read("archive/data/0")
    swapped = np.frombuffer(stored, f"u{width}").byteswap().tobytes()
    big = _rezipped(little, {"archive/byteorder": b"big", "archive/data/0": swapped})
    expected = tensor.to(torch.complex128).numpy()
    digest = put(store, big)
    np.testing.assert_array_equal(store.tensor(digest), expected)
    loaded = store.tensor(digest, rows=slice(1, 3), framework="torch")
    assert loaded.dtype == dtype
    np.testing.assert_array_equal(loaded.to(torch.complex128), expected[1:3])
    assert _changes(store, little, big) == {"file": "container"}
    if width > 1:
        mislabelled = _rezipped(little, {"archive/byteorder": b"big"})
        assert _changes(store, little, mislabelled) == {"w": "changed"}


def test_check_finds_a_big_endian_nan(store, torch):
    members = {"archive/byteorder": b"big", "archive/data/0": np.array(np.nan, ">f4").tobytes()}
    data = _rezipped(_saved(torch, torch.ones(1)), members)
    assert store.show(put(store, data), check=True)["tensors"][0]["nan"] == 1


def test_sizes_of_torch_dtypes(store, torch):
    noise = torch.randint(256, (40_000,), dtype=torch.uint8, generator=torch.Generator())
    names = ["complex32", "float4_e2m1fn_x2", "bits16"]
    state = {name: noise.clone().view(getattr(torch, name)) for name in names}
    expected = {name: (name, 40_000) for name in names}
    for name, size in {"qint8": 20_001, "qint32": 80_004, "quint4x2": 10_001}.items():
        state[name] = torch.quantize_per_tensor(torch.ones(20_001), 1, 0, getattr(torch, name))
        expected[name] = (name, size)
    data = _saved(torch, state)
    assert _listed(store, data) == expected
    assert detect.damage(str(write("f.pt", data))) is None
    put(store, data, "r")
    store.pack(everything=True)
    assert read(store, "r") == data
    pickled = zipfile.ZipFile(io.BytesIO(data)).read("archive/data.pkl")
    newer = _rezipped(data, {"archive/data.pkl": pickled.replace(b"\nbits16\n", b"\nposit16\n")})
    assert _listed(store, newer)["bits16"] == ("posit16", 40_000)


def _safetensors(dtype, shape, size, header_bytes=0):
    entry = {"dtype": dtype, "shape": shape, "data_offsets": [0, size]}
    header = json.dumps({"w": entry}).encode().ljust(header_bytes)
    return len(header).to_bytes(8, "little") + header + bytes(size)


@pytest.mark.parametrize(
    ("dtype", "size"), [("F4", 4), ("F6_E2M3", 6), ("F6_E3M2", 6), ("F128", 128)]
)
def test_sizes_of_safetensors_dtypes_that_are_not_read(store, dtype, size):
    assert _listed(store, _safetensors(dtype, [2, 4], size)) == {"w": (dtype, size)}


def test_an_object_array_has_the_size_of_its_pickle(store):
    data = scenes.npy(np.array(["x" * 1000], object))
    assert _listed(store, data) == {"array": ("object", len(data) - 128)}


def test_a_safetensors_header_whose_length_spells_pk(store):
    data = _safetensors("U8", [1], 1, header_bytes=int.from_bytes(b"PK", "little"))
    assert _listed(store, data) == {"w": ("uint8", 1)}


def test_a_distcp_shard_is_not_taken_for_its_last_tensor(store, torch):
    from torch.distributed import checkpoint

    for folder, first in (("old", 1.0), ("new", 2.0)):
        checkpoint.save({"a": torch.full((3,), first), "b": torch.ones(3)}, checkpoint_id=folder)
        store.put(folder, folder)
    old, new = "old//__0_0.distcp", "new//__0_0.distcp"
    assert "tensors" not in store.show(old)
    for spec in (old, "old"):
        assert "several zips laid end to end" in cli("show", spec, "--check").out
    assert [(c["what"], c["change"]) for c in store.diff(old, new)] == [("file", "changed")]
    with pytest.raises(InputError, match="end to end"):
        store.tensor(old)
    assert detect.damage(str(write("f.pt", read(store, old)))) is None


def test_a_zip_with_data_before_it_is_not_taken_for_that_zip(store):
    first, last = _npz(a=np.ones(1)), _npz(b=np.ones(2))
    shown = store.show(put(store, first + last))
    assert "tensors" not in shown
    assert f"{len(first)} bytes of other data before it" in shown["unread"][0]
    assert detect.damage(str(write("f.npz", first + last))) is None
