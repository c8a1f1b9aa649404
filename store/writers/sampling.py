"""Sampling epochs of rows from tokenized tasks. The order of draws fixes what a seed means."""

import json
import os
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import orjson

from runstow.store.errors import FormatError, InputError
from runstow.store.system import disk, progress
from runstow.store.system.source import open_file, read_small
from runstow.store.system.text import printable
from runstow.store.tensors.formats import npy

COLUMNS = ("inst_start", "inst_len", "resp_start", "resp_len")
MAX_EPOCH_ROWS = 1 << 31


class Rule(NamedTuple):
    prefix: str = ""
    max_per_file: int | None = None
    long_context: str = "truncate"
    repeat: int = 1


class Options(NamedTuple):
    seed: int
    epochs: int
    context_size: int
    min_resp_length: int
    rules: list[Rule]


@dataclass
class _Task:
    name: str
    table: np.ndarray  # a row for each of COLUMNS
    wanted: int
    uses: np.ndarray
    deck: np.ndarray

    def draw(self, generator: np.random.Generator) -> Iterator[np.ndarray]:
        """Deal an epoch's rows from a shuffled deck, which lasts across epochs."""
        left = self.wanted
        while left:
            if not self.deck.size:
                self.deck = generator.permutation(self.uses.size)
            hand, self.deck = self.deck[:left], self.deck[left:]
            self.uses[hand] += 1
            left -= hand.size
            yield hand


def _header(path: str) -> npy.Header:
    try:
        with open_file(os.path.realpath(path)) as source:
            header = npy.read_header(source)
    except FormatError as error:
        raise InputError(f"{path} is damaged: {error}") from None
    if len(header.shape) != 1 or (header.dtype.kind not in "iu" and header.shape[0]):
        raise InputError(f"{path} is no list of integers, but {header.dtype} {header.shape}")
    return header


def _blocks(path: str) -> Iterator[np.ndarray]:
    header = _header(path)
    with open_file(os.path.realpath(path)) as source:
        for block in npy.row_blocks(source, header, header.shape[0]):
            yield np.frombuffer(block, header.dtype)


def _read_task(folder: str, offset: int, options: Options) -> tuple[_Task, int]:
    name, tokens = os.path.basename(folder), _header(f"{folder}/tokens.npy").shape[0]
    columns = [
        np.concatenate(
            [np.zeros(0, np.int64), *(b.astype(np.int64) for b in _blocks(f"{folder}/{c}.npy"))]
        )
        for c in COLUMNS
    ]
    if len({column.size for column in columns}) > 1:
        raise InputError(f"the indexes in {folder} differ in length")
    table = np.stack(columns)
    if (
        table[1::2].sum() != tokens
        or (table < 0).any()
        or (table[::2] + table[1::2] > tokens).any()
    ):
        raise InputError(f"the indexes in {folder} don't cover its {tokens:,} tokens")
    rule, *others = [rule for rule in options.rules if name.startswith(rule.prefix)] or [Rule()]
    if others:
        warnings.warn(f"several prefixes match {name}; {rule.prefix!r} applies", stacklevel=2)
    room = np.maximum(options.context_size - table[1], 0)
    fits = room > 0 if rule.long_context == "truncate" else table[3] <= room
    table, room = table[:, (keep := fits & (table[3] >= options.min_resp_length))], room[keep]
    table[3] = np.minimum(table[3], room)
    table[::2] += offset
    rows = table.shape[1]
    wanted = min(rows, rows if rule.max_per_file is None else rule.max_per_file) * rule.repeat
    return _Task(name, table, wanted, np.zeros(rows, np.int64), np.zeros(0, np.int64)), tokens


def _start(sink: disk.Sink, dtype: np.dtype[Any], length: int) -> None:
    fields = {"descr": dtype.str, "fortran_order": False, "shape": (length,)}
    np.lib.format.write_array_header_1_0(sink, fields)  # type: ignore[arg-type, unused-ignore]


def sample(source: str, output: str, options: Options) -> str:
    """Fill the empty folder `output`, durably. Returns the coverage report."""
    try:
        info = json.loads(read_small(os.path.realpath(path := f"{source}/tokenizer_info.json")))
        vocabulary = info.get("vocab_size")
        dtype = np.dtype(
            "i4"
            if vocabulary is None or vocabulary > 65_535
            else "u2"
            if vocabulary > 255
            else "u1"
        )
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is no JSON object with a numeric vocab_size: {error}") from None
    tasks, total = [], 0
    for name in sorted(name for name in os.listdir(source) if os.path.isdir(f"{source}/{name}")):
        task, tokens = _read_task(f"{source}/{name}", total, options)
        tasks.append(task)
        total += tokens
    rows = sum(task.wanted for task in tasks)
    if not tasks or rows > MAX_EPOCH_ROWS:
        raise InputError(f"{source} has no task folder, or gives over {MAX_EPOCH_ROWS:,} rows")
    if not rows:
        warnings.warn(
            "the lengths and the prefix rules leave no row: epochs are empty", stacklevel=2
        )
    size = total * dtype.itemsize + options.epochs * rows * 32
    disk.require_space(output, size)
    progress.expect(size)
    with disk.new_file(f"{output}/tokens.npy") as sink:
        _start(sink, dtype, total)
        for task in tasks:
            for block in _blocks(path := f"{source}/{task.name}/tokens.npy"):
                if ((narrow := block.astype(dtype)) != block).any():
                    raise InputError(f"{path} has a token that doesn't fit vocab_size {vocabulary}")
                sink.write(narrow.data)
    generator, sampled = np.random.Generator(np.random.Philox(seed=options.seed)), 0
    for epoch in range(options.epochs):
        drawn = [task.table[:, hand] for task in tasks for hand in task.draw(generator)]
        table = np.concatenate([np.zeros((len(COLUMNS), 0), np.int64), *drawn], axis=1)
        sampled += int(table[1::2].sum())
        order = generator.permutation(rows)
        os.mkdir(folder := f"{output}/epoch_{epoch}")
        for name, column in zip(COLUMNS, table, strict=True):
            with disk.new_file(f"{folder}/{name}.npy") as sink:
                _start(sink, column.dtype, rows)
                sink.write(column[order].view(np.uint8).data)
        disk.sync_path(folder)
    summary = {
        "tokenizer_info": _whole_numbers(info),
        "vocab_size": None,
        "max_seq_len": options.context_size,
    }
    with disk.new_file(f"{output}/metadata.json") as sink:
        sink.write(orjson.dumps(summary | {"total_length": round(sampled / options.epochs)}))
    disk.sync_path(output)
    return _report(tasks)


def _whole_numbers(value: Any) -> Any:
    """orjson refuses integers past 64 bits, and a tokenizer's model_max_length is often 10**30."""
    if isinstance(value, dict):
        return {key: _whole_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_whole_numbers, value))
    return orjson.Fragment(str(value)) if type(value) is int else value


def _report(tasks: list[_Task]) -> str:
    by_task, by_category, everything = {}, dict[str, Counter[str]](), Counter[str]()
    for task in tasks:
        asked, answered, uses = task.table[1], task.table[3], task.uses
        lengths = asked + answered
        figures = {
            "Rows": uses.size,
            "Tokens": lengths.sum(),
            "Cov Rows": uses.sum(),
            "Cov Toks": lengths @ uses,
            "Cov IToks": asked @ uses,
            "Cov RToks": answered @ uses,
            "seen Rows": np.count_nonzero(uses),
            "seen Tokens": lengths[uses > 0].sum(),
        }
        by_task[task.name] = Counter({name: int(figure) for name, figure in figures.items()})
        by_category.setdefault(task.name.partition("__")[0], Counter()).update(by_task[task.name])
        everything.update(by_task[task.name])
    columns, lines = [name for name in everything if not name.startswith("seen")], []
    for title, table in (("Category", by_category | {"GLOBAL": everything}), ("Task", by_task)):
        lines += [
            f"### {title} coverage",
            "",
            "| Name | " + " | ".join(columns) + " |",
            "|---" * 7 + "|",
        ]
        for name, counts in sorted(table.items()):
            cells = (f"{counts[c]:,} ({counts[c] / max(1, everything[c]):.1%})" for c in columns)
            lines.append("| " + " | ".join([printable(name).replace("|", "\\|"), *cells]) + " |")
        lines.append("")
    for name in ("Tokens", "Rows"):
        seen, there = everything[f"seen {name}"], everything[name]
        lines.append(
            f"Unique {name.lower()} sampled: {seen:,} out of {there:,} ({seen / max(1, there):.2%})"
        )
    return "\n".join(lines)
