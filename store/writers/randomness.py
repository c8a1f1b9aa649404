"""The state of every random generator that a training job draws from."""

import random
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np


def capture_random_state() -> dict[str, Any]:
    """Of Python, numpy, torch, CUDA and MPS, in a form that `weights_only=True` loads."""
    import torch

    # Asking CUDA before the job has used it would make a context on every GPU.
    is_used = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    cuda = torch.cuda.get_rng_state_all() if is_used else []
    mps = torch.mps.get_rng_state() if torch.backends.mps.is_available() else None
    # A list for numpy's key, because `weights_only=True` refuses an array.
    numpy_state = tuple(
        part.tolist() if isinstance(part, np.ndarray) else part for part in np.random.get_state()
    )
    return {
        "python_random_state": random.getstate(),
        "numpy_random_state": numpy_state,
        "torch_cpu_rng_state": torch.get_rng_state(),
        "torch_cuda_rng_states": cuda,
        "torch_mps_rng_state": mps,
        "accelerator_rng_states": {"cuda": cuda, "mps": mps},
    }


def restore_random_state(state: Mapping[str, Any]) -> None:
    import torch

    random.setstate(state["python_random_state"])
    np.random.set_state(state["numpy_random_state"])
    torch.set_rng_state(state["torch_cpu_rng_state"])
    lost = []
    for device, saved in enumerate(state.get("torch_cuda_rng_states") or ()):
        if device < torch.cuda.device_count():
            torch.cuda.set_rng_state(saved, device)
        else:
            lost.append(f"cuda:{device}")
    mps = (state.get("accelerator_rng_states") or {}).get("mps", state.get("torch_mps_rng_state"))
    if mps is not None and torch.backends.mps.is_available():
        torch.mps.set_rng_state(mps)
    elif mps is not None:
        lost.append("mps")
    if lost:
        warnings.warn(
            f"no such device, so no random state restored: {', '.join(lost)}", stacklevel=2
        )
