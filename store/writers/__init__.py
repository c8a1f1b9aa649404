"""Crash-safe writers for jobs. The names in `__all__` are public; submodules are not."""

from runstow.store.writers.census import CensusWriter
from runstow.store.writers.checkpointer import Checkpointer, ResumeError
from runstow.store.writers.dataset import DatasetWriter, merge_shards
from runstow.store.writers.sampler import sample_tokens

__all__ = [
    "CensusWriter",
    "Checkpointer",
    "DatasetWriter",
    "ResumeError",
    "merge_shards",
    "sample_tokens",
]
