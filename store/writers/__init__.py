"""Crash-safe writers for jobs. The names in `__all__` are public; submodules are not."""

from runstow.store.writers.census import CensusWriter
from runstow.store.writers.checkpointer import Checkpointer
from runstow.store.writers.dataset import DatasetWriter
from runstow.store.writers.manifests import merge_shards
from runstow.store.writers.randomness import capture_random_state, restore_random_state
from runstow.store.writers.resuming import ResumeError, check_resume, fingerprint
from runstow.store.writers.sampler import sample_tokens

__all__ = [
    "CensusWriter",
    "Checkpointer",
    "DatasetWriter",
    "ResumeError",
    "capture_random_state",
    "check_resume",
    "fingerprint",
    "merge_shards",
    "restore_random_state",
    "sample_tokens",
]
