"""What names alone say of a file's or a folder's role in a run. Snapshots go by these."""

import re
from collections.abc import Iterable

from runstow.store.producers import census, datasets, tokens
from runstow.store.repository import checkpoint_names
from runstow.store.tensors.formats.names import (
    is_shard_metadata_name,
    is_shard_name,
    is_tensor_name,
)

LOG_SUFFIXES = (".jsonl", ".csv", ".tsv", ".txt", ".log", ".out", ".err")
TENSORBOARD_PREFIX = "events.out.tfevents."
_SOURCE_SUFFIXES = (".py", ".sh", ".md", ".yaml", ".yml", ".log", "_config.json")
_NOTE = re.compile(r".*(?:\.(?:md|rst|txt|py|sh|ipynb|sw[a-p])|~)", re.DOTALL)
_LOG_WORD = re.compile(r"log|out|err|train|metric|result|progress", re.IGNORECASE)
_OTHER_LOG = re.compile(r".*\.(?:wandb|ndjson|log\.[0-9]+|[eo][0-9]+)|std(?:out|err)", re.DOTALL)
_TEMP = re.compile(
    r"""
    .+\.(?:tmp|temp|partial|part|incomplete)
    | .+\.tmp[.-].+
    | \.tmp[0-9A-Za-z]{6}                         # safetensors
    | .+\.orbax-checkpoint-tmp.*
    | tmp-checkpoint-[0-9]+                       # Hugging Face Trainer
    | tmp(?=.{0,7}[0-9])[a-z0-9_]{8}(?:\..+)?     # Python's tempfile
    """,
    re.DOTALL | re.VERBOSE,
)
# Zarr and torch.distributed.checkpoint can't read their data without these.
_NEEDED_THOUGH_HIDDEN = re.compile(r"\.(?:zarray|zattrs|zgroup|zmetadata|metadata)")
_PARTS = (
    *("checkpoints", "checkpoint", "ckpts", "ckpt", "weights", "saves"),
    *("final", "best", "last", "latest"),
)
_PER_RANK = re.compile(r"(?:rng_state|random_states)_[0-9]+\.(?:pth|pkl)")
_OPTIMIZER_STATE = re.compile(r"optim(?:izer)?s?(?![a-z]).*|.*optim_states\.pt", re.DOTALL)
_OTHER_STATE = re.compile(
    r"""
    (?: (?:lr_)?scheduler | scaler | sampler | rng | random_states? | dl_state_dict
      | custom_checkpoint | training_args | train(?:er|ing)?_state )(?![a-z]).*
    | meta\.pt
    """,
    re.DOTALL | re.VERBOSE,
)
_MODEL = re.compile(r"(?:pytorch_|adapter_)?(?:model|weights)(?:[-_][0-9]+.*)?\.\w+", re.DOTALL)
_SURE_WORD = re.compile(r"(?<![a-z])(?:checkpoint|ckpt)(?![a-z])")
# `last.pt` and `best_model.pth` are checkpoints, but `last_hidden.pt` is a result.
_CHECKPOINT_WORDS = {
    *("last", "latest", "best", "model", "optimizer", "snapshot", "state", "dict", "rl"),
    *("train", "training", "trainer", "step", "steps", "epoch", "iter", "iteration"),
    *("pt", "pth", "tar", "bin", "pkl", "zip"),
}


def is_checkpoint(name: str) -> bool:
    """Whether a file's name shows that it is for a job to resume from, and is not a result."""
    name = name.lower()
    if checkpoint_names.is_setting_or_log(name) or name.endswith(".npy"):
        return False
    if _SURE_WORD.search(name) or name.endswith("_steps.zip"):
        return True
    stem = name.partition(".")[0]
    return bool(stem.strip("0123456789")) and set(re.findall("[a-z]+", name)) <= _CHECKPOINT_WORDS


def is_array(name: str) -> bool:
    return name.lower().endswith((".npy", ".npz"))


def is_per_rank(name: str) -> bool:
    """Whether it is a small file that each rank writes on its own."""
    return _PER_RANK.fullmatch(name) is not None


def is_optimizer_state(name: str) -> bool:
    return _OPTIMIZER_STATE.fullmatch(name) is not None and not name.endswith(_SOURCE_SUFFIXES)


def is_resume_state(name: str) -> bool:
    """Whether it is what a job needs beside its weights, in order to carry on."""
    if name.endswith(_SOURCE_SUFFIXES) or is_temp(name):
        return False
    return is_optimizer_state(name) or _OTHER_STATE.fullmatch(name) is not None


def is_weights(name: str) -> bool:
    has_tensors = is_tensor_name(name) or is_shard_name(name) or name.endswith(".bin")
    return has_tensors and not is_resume_state(name)


def is_part_of_a_save(name: str) -> bool:
    """Whether it is one of the files over which a job spreads a single checkpoint."""
    if is_shard_name(name) or is_shard_metadata_name(name):
        return True
    if checkpoint_names.is_setting_or_log(name):
        return False
    return is_resume_state(name) or (is_weights(name) and _MODEL.fullmatch(name) is not None)


def is_pointer(name: str) -> bool:
    """Whether a file may name the checkpoint to resume from, as DeepSpeed's `latest` does."""
    return name.startswith(("latest", "last_checkpoint"))


def is_log(name: str) -> bool:
    """Whether a file grows by appends, so that its start is of use while it is open."""
    if is_pointer(name):
        return False
    if name.endswith(LOG_SUFFIXES) or name.startswith(TENSORBOARD_PREFIX):
        return True
    return _OTHER_LOG.fullmatch(name) is not None


def is_note(name: str) -> bool:
    """Whether a file is a person's notes or source, or an editor's copy of one."""
    is_a_log = name.endswith(".txt") and _LOG_WORD.search(name) is not None
    return _NOTE.fullmatch(name) is not None and not is_a_log


def is_temp(name: str) -> bool:
    return _TEMP.fullmatch(name) is not None


def is_hidden(name: str) -> bool:
    return name.startswith(".") and not _NEEDED_THOUGH_HIDDEN.fullmatch(name)


def is_part_of_a_run(name: str) -> bool:
    """Whether checkpoints in a folder of this name belong to the directory around it."""
    return name in _PARTS or name.endswith(".ckpt")


def has_census_or_dataset(names: Iterable[str]) -> bool:
    for name in names:
        if name in (datasets.MANIFEST, datasets.SHARDS, tokens.TOKENS) or census.LAYER.match(name):
            return True
    return False
