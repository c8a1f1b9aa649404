"""The files of a token dataset.

A sampler writes tokens.npy, then a folder with four index columns for each epoch, and
metadata.json last. A tokenized task, which is its input, has tokens.npy and the columns side by
side.
"""

import re

TOKENS = "tokens.npy"
METADATA = "metadata.json"
# For each row, where its instruction and its response lie among the tokens.
INDEX_FILES = ("inst_start.npy", "inst_len.npy", "resp_start.npy", "resp_len.npy")
INST_START, INST_LEN, RESP_START, RESP_LEN = range(len(INDEX_FILES))
# The keys of metadata.json that a reader needs.
TOTAL_LENGTH = "total_length"
MAX_SEQ_LEN = "max_seq_len"

_EPOCH_PREFIX = "epoch_"
_EPOCH = re.compile(rf"{_EPOCH_PREFIX}[0-9]{{1,9}}")


def epoch_name(number: int) -> str:
    return f"{_EPOCH_PREFIX}{number}"


def is_epoch(name: str) -> bool:
    return bool(_EPOCH.fullmatch(name))


def epoch_number(name: str) -> int:
    return int(name.removeprefix(_EPOCH_PREFIX))
