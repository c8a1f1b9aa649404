"""The state of every random generator that a training job draws from."""

import random
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np


def capture_random_state() -> dict[str, Any]:
    """The generators of Python, numpy, torch, CUDA and MPS, as `weights_only=True` loads them."""
    import torch

    cuda_states = []
    # Asking CUDA before the job has used it would make a context on every GPU.
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        cuda_states = torch.cuda.get_rng_state_all()
    mps_state = None
    if torch.backends.mps.is_available():
        mps_state = torch.mps.get_rng_state()
    return {
        "python_random_state": random.getstate(),
        "numpy_random_state": _numpy_state(),
        "torch_cpu_rng_state": torch.get_rng_state(),
        "torch_cuda_rng_states": cuda_states,
        "torch_mps_rng_state": mps_state,
        "accelerator_rng_states": {"cuda": cuda_states, "mps": mps_state},
    }


def _numpy_state() -> tuple[Any, ...]:
    """numpy's state with its key as a list, because `weights_only=True` refuses an array."""
    parts = np.random.get_state()
    return tuple(part.tolist() if isinstance(part, np.ndarray) else part for part in parts)


def restore_random_state(state: Mapping[str, Any]) -> None:
    """Set the generators to what `capture_random_state` returned. An absent device is a warning."""
    import torch

    random.setstate(state["python_random_state"])
    np.random.set_state(state["numpy_random_state"])
    torch.set_rng_state(state["torch_cpu_rng_state"])
    absent_devices = []
    for device, cuda_state in enumerate(state.get("torch_cuda_rng_states") or ()):
        if device < torch.cuda.device_count():
            torch.cuda.set_rng_state(cuda_state, device)
        else:
            absent_devices.append(f"cuda:{device}")
    accelerators = state.get("accelerator_rng_states") or {}
    mps_state = accelerators.get("mps", state.get("torch_mps_rng_state"))
    if mps_state is not None:
        if torch.backends.mps.is_available():
            torch.mps.set_rng_state(mps_state)
        else:
            absent_devices.append("mps")
    if absent_devices:
        warnings.warn(
            f"the random state of {', '.join(absent_devices)} was not restored,"
            " as this machine has no such device",
            stacklevel=2,
        )
