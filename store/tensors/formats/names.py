"""Which file names mean tensors. Kept apart from the readers, which import numpy."""

_SUFFIXES = (".safetensors", ".npy", ".npz", ".pt", ".pth", ".ckpt")


def is_tensor_name(name: str) -> bool:
    is_torch_bin = name.endswith(".bin") and name.startswith(("pytorch_model", "adapter_model"))
    return name.endswith(_SUFFIXES) or is_torch_bin
