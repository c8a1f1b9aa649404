"""Metrics: the numbers that a producer recorded with a checkpoint, as an entry's meta has them."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from runstow.store.history.entry import Entry

MAX_METRICS = 64
MAX_KEY_CHARS = 100
_MAX_PATH_CHARS = 1024
_KEYS_SHOWN = 8
# The checkpoint that the framework called its best, as a path from this checkpoint's folder.
BEST = "best_checkpoint"
# In a snapshot's meta: the path of the checkpoint that its metrics are of.
CHECKPOINT = "checkpoint"
# Retention, `restore` and `status` act on these, so no producer's number may stand there.
_OWN_KEYS = ("step", "final", "partial", "repair", BEST, CHECKPOINT)
# What scripts call the counter in a checkpoint file, the finest first.
COUNTERS = ("global_step", "step", "iter_num", "iteration", "epoch")

Number = int | float


@dataclass
class Metrics:
    """What a checkpoint says of itself. The numbers that matter most come first."""

    numbers: dict[str, Number] = field(default_factory=dict)
    best: str = ""

    def __bool__(self) -> bool:
        return bool(self.numbers or self.best)


ReadMetrics = Callable[[], Metrics]


def read_or_empty(read: ReadMetrics) -> Metrics:
    """A checkpoint whose metrics can't be read is stored without them."""
    try:
        return read()
    except Exception:
        return Metrics()


def added_to(own: Mapping[str, Any], metrics: Metrics) -> dict[str, Any]:
    """runstow's `own` meta, and after it those of the metrics that are within the limits."""
    added: dict[str, Any] = {}
    for key, value in metrics.numbers.items():
        if len(added) == MAX_METRICS:
            break
        if not _is_within_limits(key, value) or own.get(key) == value:
            continue
        is_taken = key in own or key in _OWN_KEYS
        added.setdefault(f"saved_{key}" if is_taken else key, value)
    if 0 < len(metrics.best) <= _MAX_PATH_CHARS:
        added[BEST] = metrics.best
    return {**own, **added}


def _is_within_limits(key: str, value: Number) -> bool:
    if isinstance(value, int) and value.bit_length() > 64:
        return False
    return 0 < len(key) <= MAX_KEY_CHARS


def numbers_among(values: Mapping[Any, Any]) -> dict[str, Number]:
    """The items that are numbers. True and false are not."""
    return {
        key: value
        for key, value in values.items()
        if isinstance(key, str) and type(value) in (int, float)
    }


def value_of(entry: Entry, key: str) -> Number | None:
    """The number under `key` in an entry's meta. None if there is none, or it is NaN."""
    value: Number | None = numbers_among(entry.meta).get(key)
    if isinstance(value, float) and math.isnan(value):
        return None
    return value


def step_of(entry: Entry) -> int | None:
    """runstow's step for an entry, or else the counter that its file had."""
    values = entry.meta
    counters = (values.get(key) for key in ("step", "saved_step", *COUNTERS))
    return next((value for value in counters if type(value) is int and abs(value) < 1 << 63), None)


def keys_hint(entries: Iterable[Entry]) -> str:
    """The end of a message about a key that these entries lack."""
    keys: dict[str, Number] = {}
    for entry in entries:
        keys.update(numbers_among(entry.meta))
    if not keys:
        return "; no metrics were recorded"
    more = ", ..." if len(keys) > _KEYS_SHOWN else ""
    return f"; recorded: {', '.join(list(keys)[:_KEYS_SHOWN])}{more}"
