"""Paths as text. Nothing here touches the disk."""

import os
from collections.abc import Iterator

from blake3 import blake3


def is_within(name: str, prefix: str) -> bool:
    """Whether a ref or a path is `prefix`, or below it. `runs/a` does not cover `runs/ab`."""
    return not prefix or f"{name}/".startswith(prefix.rstrip("/") + "/")


def upwards(path: str) -> Iterator[str]:
    """An absolute path, and then each folder above it, up to and including the root."""
    yield path
    while (above := os.path.dirname(path)) != path:
        path = above
        yield path


def path_key(path: str) -> str:
    """A file name that stands for a path of any length."""
    return blake3(os.fsencode(path)).hexdigest(16)
