"""Loading a checkpoint with torch, without running any code that the file names."""

import pickle
from typing import Any

import numpy as np

from runstow.store.errors import InputError

# numpy's codes for its boolean, integer, floating and complex types.
_NUMERIC_TYPES = "?bBhHiIlLqQefdFD"


def load(path: str, *, lazily: bool = False) -> dict[str, Any]:
    """A checkpoint's state, on the CPU. With `lazily`, its tensors are mapped and not read.

    Beyond what `weights_only=True` allows, it takes numeric numpy values, which older random
    states have.
    """
    import torch

    needed = [*_numpy_globals(), torch.torch_version.TorchVersion]
    # Leaving the context takes away all that it was given, even what the job had allowed itself.
    allowed = torch.serialization.get_safe_globals()
    added = [item for item in needed if item not in allowed]
    with torch.serialization.safe_globals(added):
        try:
            return dict(torch.load(path, map_location="cpu", weights_only=True, mmap=lazily))
        except pickle.UnpicklingError:
            unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            refused = ", ".join(unsafe) or "a numpy value that is not a number"
            raise InputError(f"weights_only=True refuses {refused}") from None


def _numpy_globals() -> list[Any]:
    """The classes and functions that the pickles of numeric arrays and scalars name."""
    needed: list[Any] = [np.ndarray, np.dtype]
    for sample in (np.zeros(0), np.float64(0)):
        constructor: Any = sample.__reduce__()[0]
        # numpy 2 renamed `core` to `_core`, and a file may be from either side of that.
        for module in ("numpy.core.multiarray", "numpy._core.multiarray"):
            needed.append((constructor, f"{module}.{constructor.__name__}"))
    needed += {type(np.dtype(code)) for code in _NUMERIC_TYPES}
    return needed
