"""Which file names mean tensors. Kept apart from the readers, which import numpy."""

_SUFFIXES = (".safetensors", ".npy", ".npz", ".pt", ".pth", ".ckpt")
# Many other files end in .bin, so only the names that Transformers and PEFT use count.
_TORCH_BIN_PREFIXES = ("pytorch_model", "adapter_model")


def is_tensor_name(name: str) -> bool:
    """Whether a file of this name is expected to hold tensors."""
    if name.endswith(".bin"):
        return name.startswith(_TORCH_BIN_PREFIXES)
    return name.endswith(_SUFFIXES)
