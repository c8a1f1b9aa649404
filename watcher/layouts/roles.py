"""What names alone say of a file's or a folder's role in a run. Snapshots go by these."""

import re
from collections.abc import Iterable

from runstow.store.producers import census, datasets, tokens

LOG_SUFFIXES = (".jsonl", ".csv", ".tsv", ".txt", ".log", ".out", ".err")
TENSORBOARD_PREFIX = "events.out.tfevents."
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
