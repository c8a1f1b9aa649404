"""What a file's name says that it should hold. Kept apart from the readers, which import numpy.

A file is known by its first bytes. Its name counts where a crash has left too few of them.
"""

import re

_SUFFIXES = (".safetensors", ".npy", ".npz", ".pt", ".pth", ".ckpt")
# Many other files end in .bin, so only the names that Transformers, PEFT and Diffusers use count.
_TORCH_BIN_PREFIXES = ("pytorch_model", "adapter_model", "diffusion_pytorch_model")
_STATE_SUFFIXES = (".pkl", ".pickle", ".pt.tar", ".pth.tar", ".ckpt.tar")
# What accelerate, Transformers and stable-baselines3 call the rest of a checkpoint.
_STATE = re.compile(r"(optimizer|scheduler|sampler|training_args)(_[0-9]+)?\.bin|.*_steps\.zip")
_SHARD_METADATA = re.compile(r"(__[0-9]+)?\.metadata")
_MODEL = re.compile(
    r".*(model|weights|checkpoint|ckpt).*\.(bin|zip|tar|h5|msgpack|joblib)|.*\.(gguf|onnx|keras)"
)


def is_tensor_name(name: str) -> bool:
    """Whether a file of this name is expected to hold tensors."""
    if name.endswith(".bin"):
        return name.startswith(_TORCH_BIN_PREFIXES)
    return name.endswith(_SUFFIXES)


def is_state_name(name: str) -> bool:
    """Whether it is expected to hold tensors or a job's other state, in a format that is known."""
    name = name.lower()
    if is_tensor_name(name) or is_shard_name(name) or is_shard_metadata_name(name):
        return True
    return name.endswith(_STATE_SUFFIXES) or _STATE.fullmatch(name) is not None


def is_model_name(name: str) -> bool:
    """Whether it is expected to hold weights, though perhaps in a format that is not known."""
    return _MODEL.fullmatch(name.lower()) is not None


def is_shard_name(name: str) -> bool:
    """Whether it is a data file of torch.distributed.checkpoint."""
    return name.endswith(".distcp")


def is_shard_metadata_name(name: str) -> bool:
    """Whether it is `.metadata`, or one rank's `__R.metadata`."""
    return _SHARD_METADATA.fullmatch(name) is not None


def may_be_empty(name: str) -> bool:
    """Whether a whole checkpoint can have an empty file of this name."""
    # SageMaker leaves the first as a marker, and a rank with nothing to save leaves the second.
    return name == "user_content.pt" or is_shard_name(name)
