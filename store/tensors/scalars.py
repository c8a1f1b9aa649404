"""A torch file's single numbers, whether Python, numpy or torch held them. Nothing is run."""

import functools
import struct
from collections.abc import Mapping
from typing import Any

from runstow.store.history.metrics import Metrics, Number
from runstow.store.system.source import Source, open_file
from runstow.store.tensors.formats import torchzip
from runstow.store.tensors.formats.pickles import Call
from runstow.store.tensors.formats.tensor import Tensor
from runstow.store.tensors.formats.zips import LOCAL_MAGIC, Zip

_MAX_ITEMS = 1000
_NUMPY_SCALARS = ("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar")
_STRUCT_CODES = {"f2": "e", "f4": "f", "f8": "d", "i4": "i", "i8": "q"}


class Scalars:
    """The pickled value of a torch file, and the numbers that its parts stand for."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._file = torchzip.load(Zip(source))
        value = self._file.pickle.value
        self.top: Mapping[Any, Any] = value if isinstance(value, dict) else {}

    def number(self, item: Any) -> Number | None:
        """None for anything but a number, a numpy scalar or a 0-d tensor."""
        if not isinstance(item, Call):
            return item if type(item) in (int, float) else None
        if item.name in _NUMPY_SCALARS:
            return _numpy_scalar(item)
        name = self._file.names.get(id(item.args))
        if name is None or self._tensors[name].shape:
            return None
        return self._only_value(self._tensors[name])

    @functools.cached_property
    def _tensors(self) -> dict[str, Tensor]:
        return {tensor.name: tensor for tensor in self._file.tensors}

    def _only_value(self, tensor: Tensor) -> Number | None:
        from runstow.store.tensors import values  # It loads numpy.

        value = values.decode_wide(values.Reader(self._source, tensor).bits(()), tensor).item()
        return value if type(value) in (int, float) else None

    def at_top_level(self) -> dict[str, Number]:
        """A tensor with a dot in its name is a state dict's: `bn.num_batches_tracked`."""
        found: dict[str, Number] = {}
        for key, item in self.top.items():
            if len(found) == _MAX_ITEMS:
                break
            if not isinstance(key, str) or ("." in key and self._is_tensor(item)):
                continue
            number = self.number(item)
            if number is not None:
                found[key] = number
        return found

    def _is_tensor(self, item: Any) -> bool:
        return isinstance(item, Call) and id(item.args) in self._file.names


def _numpy_scalar(call: Call) -> Number | None:
    """numpy pickles a scalar as its dtype and its bytes."""
    match call.args:
        case (Call(args=(str(dtype), *_), state=(_, "<" | ">" as order, *_)), data):
            code = _STRUCT_CODES.get(dtype)
        case _:
            return None
    match data:
        case Call(name="_codecs.encode", args=(str(text), "latin1")):  # bytes in protocol 2
            data = text.encode("latin1", "replace")
    if code is None or not isinstance(data, bytes) or len(data) != struct.calcsize(order + code):
        return None
    number: Number = struct.unpack(order + code, data)[0]
    return number


def metrics_of_file(path: str) -> Metrics:
    """The top-level numbers of a torch file. Any other file has none."""
    with open_file(path) as source:
        start = source.read(0, min(source.size, len(LOCAL_MAGIC)))
        if start != LOCAL_MAGIC or path.endswith(".npz"):
            return Metrics()
        return Metrics(Scalars(source).at_top_level())
