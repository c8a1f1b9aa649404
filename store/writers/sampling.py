"""Sampling epochs of rows from tokenized tasks. The order of draws fixes what a seed means."""

import json
import os
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import orjson

from runstow.store.errors import FormatError, InputError
from runstow.store.producers import tokens
from runstow.store.producers.tokens import INDEX_FILES, INST_LEN, INST_START, RESP_LEN, RESP_START
from runstow.store.system import disk, progress
from runstow.store.system.source import open_file, read_small
from runstow.store.tensors.formats import npy
from runstow.store.writers import coverage
from runstow.store.writers.prefix_rules import Rule, rule_for, warn_of_unmatched

MAX_EPOCH_ROWS = 1 << 31
_INDEX_DTYPE = np.dtype(np.int64)
# An index is an array with one line for each of INDEX_FILES. These pick two of its lines.
_STARTS = slice(INST_START, None, RESP_START - INST_START)
_LENGTHS = slice(INST_LEN, None, RESP_LEN - INST_LEN)


class Options(NamedTuple):
    """All that decides the result, besides the input."""

    seed: int
    epochs: int
    context_size: int
    min_resp_length: int
    rules: list[Rule]


class _Tokenizer(NamedTuple):
    """The input's tokenizer_info.json, and the narrowest dtype that holds its tokens."""

    info: dict[str, Any]
    dtype: np.dtype[Any]


class _Task:
    """One folder of the input. `index` has its usable rows, and points into the output's tokens."""

    def __init__(self, folder: str, token_count: int, index: np.ndarray, rule: Rule) -> None:
        self.folder = folder
        self.name = os.path.basename(folder)
        self.token_count = token_count
        self.index = index
        rows: int = index.shape[1]
        limit = rows if rule.max_per_file is None else rule.max_per_file
        self.rows_per_epoch = min(rows, limit) * rule.repeat
        self._uses = np.zeros(rows, np.int64)
        self._undrawn: np.ndarray = np.zeros(0, np.int64)

    def draw(self, generator: np.random.Generator) -> Iterator[np.ndarray]:
        """An epoch's rows, as parts of the index. They come from a shuffle that spans epochs."""
        missing = self.rows_per_epoch
        while missing:
            if not self._undrawn.size:
                self._undrawn = generator.permutation(self._uses.size)
            drawn = self._undrawn[:missing]
            self._undrawn = self._undrawn[missing:]
            self._uses[drawn] += 1
            missing -= drawn.size
            yield self.index[:, drawn]

    def measure(self) -> coverage.Coverage:
        """How much of the task has been drawn so far."""
        return coverage.measure(self.index[INST_LEN], self.index[RESP_LEN], self._uses)


def sample(source: str, output: str, options: Options) -> str:
    """Fill the empty folder `output`, durably. Returns the coverage report."""
    tokenizer = _read_tokenizer(f"{source}/tokenizer_info.json")
    tasks = _read_tasks(source, options)
    rows = sum(task.rows_per_epoch for task in tasks)
    if rows > MAX_EPOCH_ROWS:
        raise InputError(
            f"{source} gives over {MAX_EPOCH_ROWS:,} rows an epoch; lower repeat or max_per_file"
        )
    if not rows:
        warnings.warn(
            "the lengths and the prefix rules leave no row, so the epochs are empty", stacklevel=2
        )
    token_bytes = sum(task.token_count for task in tasks) * tokenizer.dtype.itemsize
    index_bytes = options.epochs * rows * len(INDEX_FILES) * _INDEX_DTYPE.itemsize
    disk.require_space(output, token_bytes + index_bytes)
    progress.expect(token_bytes + index_bytes)

    _write_tokens(f"{output}/{tokens.TOKENS}", tasks, tokenizer)
    generator = np.random.Generator(np.random.Philox(seed=options.seed))
    drawn_tokens = 0
    for epoch in range(options.epochs):
        drawn_tokens += _write_epoch(f"{output}/{tokens.epoch_name(epoch)}", tasks, generator)
    metadata = {
        "tokenizer_info": _with_literal_integers(tokenizer.info),
        "vocab_size": None,
        tokens.MAX_SEQ_LEN: options.context_size,
        tokens.TOTAL_LENGTH: round(drawn_tokens / options.epochs),
    }
    with disk.new_file(f"{output}/{tokens.METADATA}") as sink:
        sink.write(orjson.dumps(metadata))
    disk.sync_path(output)
    return coverage.report({task.name: task.measure() for task in tasks})


def _read_tokenizer(path: str) -> _Tokenizer:
    try:
        info = json.loads(read_small(os.path.realpath(path)))
        return _Tokenizer(info, _token_dtype(info.get("vocab_size")))
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{path} is not a JSON object with a numeric vocab_size: {error}"
        ) from None


def _token_dtype(vocab_size: int | None) -> np.dtype[Any]:
    if vocab_size is None or vocab_size > 65_535:
        return np.dtype("i4")
    if vocab_size > 255:
        return np.dtype("u2")
    return np.dtype("u1")


def _read_tasks(source: str, options: Options) -> list[_Task]:
    """The tasks by name, which is the order of their tokens in the output."""
    tasks = []
    first_token = 0
    for name in sorted(os.listdir(source)):
        folder = f"{source}/{name}"
        if not os.path.isdir(folder):
            continue
        token_count = _read_header(f"{folder}/{tokens.TOKENS}").shape[0]
        index = _read_index(folder, token_count)
        rule = rule_for(name, options.rules)
        index = _fit_to_context(index, rule, options)
        index[_STARTS] += first_token
        tasks.append(_Task(folder, token_count, index, rule))
        first_token += token_count
    if not tasks:
        raise InputError(f"{source} has no task folder")
    warn_of_unmatched(options.rules, [task.name for task in tasks])
    return tasks


def _read_index(folder: str, token_count: int) -> np.ndarray:
    columns = [_read_column(f"{folder}/{name}") for name in INDEX_FILES]
    if len({column.size for column in columns}) > 1:
        raise InputError(f"the indexes in {folder} differ in length")
    index = np.stack(columns)
    if (
        index[_LENGTHS].sum() != token_count
        or (index < 0).any()
        or (index[_STARTS] + index[_LENGTHS] > token_count).any()
    ):
        raise InputError(f"the indexes in {folder} don't cover its {token_count:,} tokens")
    return index


def _fit_to_context(index: np.ndarray, rule: Rule, options: Options) -> np.ndarray:
    """The rows that can be used, with each response cut to what the context has room for."""
    room = np.maximum(options.context_size - index[INST_LEN], 0)
    fits = room > 0 if rule.long_context == "truncate" else index[RESP_LEN] <= room
    is_usable = fits & (index[RESP_LEN] >= options.min_resp_length)
    usable = index[:, is_usable]
    usable[RESP_LEN] = np.minimum(usable[RESP_LEN], room[is_usable])
    return usable


def _read_column(path: str) -> np.ndarray:
    blocks = [block.astype(_INDEX_DTYPE) for block in _read_blocks(path)]
    return np.concatenate([np.zeros(0, _INDEX_DTYPE), *blocks])


def _read_header(path: str) -> npy.Header:
    """The header of a list of integers. An empty list may have any dtype."""
    try:
        with open_file(os.path.realpath(path)) as source:
            header = npy.read_header(source)
    except FormatError as error:
        raise InputError(f"{path} is damaged: {error}") from None
    if len(header.shape) != 1 or (header.dtype.kind not in "iu" and header.shape[0]):
        raise InputError(f"{path} is not a list of integers, but {header.dtype} {header.shape}")
    return header


def _read_blocks(path: str) -> Iterator[np.ndarray]:
    header = _read_header(path)
    with open_file(os.path.realpath(path)) as source:
        for block in npy.row_blocks(source, header, header.shape[0]):
            yield np.frombuffer(block, header.dtype)


def _write_header(sink: disk.Sink, dtype: np.dtype[Any], length: int) -> None:
    fields = {"descr": dtype.str, "fortran_order": False, "shape": (length,)}
    np.lib.format.write_array_header_1_0(sink, fields)  # type: ignore[arg-type, unused-ignore]


def _write_tokens(path: str, tasks: list[_Task], tokenizer: _Tokenizer) -> None:
    """Join the tokens of all tasks."""
    with disk.new_file(path) as sink:
        _write_header(sink, tokenizer.dtype, sum(task.token_count for task in tasks))
        for task in tasks:
            task_tokens = f"{task.folder}/{tokens.TOKENS}"
            for block in _read_blocks(task_tokens):
                narrowed = block.astype(tokenizer.dtype)
                if (narrowed != block).any():
                    vocab_size = tokenizer.info.get("vocab_size")
                    raise InputError(
                        f"{task_tokens} has a token that doesn't fit vocab_size {vocab_size}"
                    )
                sink.write(narrowed.data)


def _write_epoch(folder: str, tasks: list[_Task], generator: np.random.Generator) -> int:
    """Draw each task's rows, and write them shuffled. Returns how many tokens they have."""
    parts = [np.zeros((len(INDEX_FILES), 0), _INDEX_DTYPE)]
    for task in tasks:
        parts.extend(task.draw(generator))
    index = np.concatenate(parts, axis=1)
    order = generator.permutation(index.shape[1])
    os.mkdir(folder)
    for name, column in zip(INDEX_FILES, index, strict=True):
        with disk.new_file(f"{folder}/{name}") as sink:
            _write_header(sink, column.dtype, column.size)
            sink.write(column[order].view(np.uint8).data)
    disk.sync_path(folder)
    return int(index[_LENGTHS].sum())


def _with_literal_integers(value: Any) -> Any:
    """A JSON value whose integers orjson will copy as text.

    It refuses integers past 64 bits, and a tokenizer's model_max_length is often 10**30.
    """
    if isinstance(value, dict):
        return {key: _with_literal_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_literal_integers(item) for item in value]
    if type(value) is int:
        return orjson.Fragment(str(value))
    return value
