"""Retention's settings, and the cache `policies`, which has the names with `keep_rotated`."""

from collections.abc import Callable
from typing import NamedTuple, TypedDict

from runstow.store.core.caches import Cache
from runstow.store.core.root import Root
from runstow.store.core.trees import Node
from runstow.store.history.entry import Move
from runstow.store.system.paths import is_within, path_key

# Given the entries that a rule has picked, a gate returns those that need not wait any longer.
Gate = Callable[[list[Move]], list[Move]]
# Whether the weights in stored content have a NaN. Reading tensors is a higher layer's job.
NanTest = Callable[[Node], bool]


class Policy(NamedTuple):
    """What to keep at or below one name."""

    prefix: str
    keep_last: int
    keep_daily: int = 0
    keep_rotated: bool = False
    keep_runless: bool = False  # the entries of version 0.1, which name no run

    def bare(self) -> "Policy":
        """What is kept even when space runs out."""
        return self._replace(keep_last=1, keep_daily=0, keep_runless=True)


class _Noted(TypedDict):
    """A name whose rotated checkpoints are to be kept."""

    prefix: str


def _cache(root: Root) -> Cache[_Noted]:
    return Cache(root, "policies")


def note(root: Root, policy: Policy) -> None:
    """Share `keep_rotated` with other processes: an agent must not take what a `run` keeps."""
    key = path_key(policy.prefix)
    if not policy.keep_rotated:
        if _cache(root).has(key):
            _cache(root).remove(key)
    elif not any(is_within(policy.prefix, other) for other in prefixes_that_keep_rotated(root)):
        _cache(root).write(_Noted(prefix=policy.prefix), key)


def prefixes_that_keep_rotated(root: Root) -> list[str]:
    return [noted["prefix"] for _, noted in _cache(root).items()]
