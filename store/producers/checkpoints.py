"""Which checkpoint of a run to resume from. The agent and the checkpointer share this rule."""

import os
from collections.abc import Callable, Collection
from typing import Any, TypedDict

from runstow.store.errors import FormatError, UnsupportedError
from runstow.store.producers import commits, pointers
from runstow.store.producers.pointers import FOLDER, INVENTORY, POINTER, Inventory, Pointer, Summary
from runstow.store.repository import Metrics
from runstow.store.tensors import scalars
from runstow.store.tensors.formats import detect

# Takes a label, the files that the result depends on, and the work. It may answer from memory.
Once = Callable[[str, list[str], Callable[[], Any]], Any]
# The numbers that every such checkpoint has, for its pointer and its loader.
_BOOKKEEPING = (*Summary.__annotations__, "scientific_schema_version")


class Facts(TypedDict, total=False):
    """What reading a checkpoint showed: one of these, or neither if it is past a reader's limit."""

    damage: str
    summary: Summary | None  # It is None for a sound file that some other program wrote.


class Checkpoints:
    """The numbered checkpoints and the pointer in a run's `checkpoints` folder.

    `names` lists that folder. A checkpoint is usable if its file is sound and the run's logs
    still start with what it committed.
    """

    def __init__(
        self,
        run_folder: str,
        names: Collection[str],
        once: Once,
        hash_start: commits.HashStart = pointers.sha256_file,
    ) -> None:
        self.run_folder = run_folder
        self.folder = f"{run_folder}/{FOLDER}"
        self._once = once
        self._hash_start = hash_start
        self.steps: dict[str, int] = {}
        for name in names:
            step = pointers.step_of(name)
            if step is not None:
                self.steps[name] = step
        self.newest_first = sorted(self.steps, key=lambda name: -self.steps[name])
        self.pointer: Pointer | None = None
        if POINTER in names:
            self.pointer = pointers.read_pointer(self.folder)

    def at(self, name: str) -> str:
        return f"{self.folder}/{name}"

    def facts(self, name: str) -> Facts:
        path = self.at(name)
        facts: Facts = self._once("checkpoint", [path], lambda: _read_facts(path))
        return facts

    def summary(self, usable: str) -> Summary:
        """The summary of a checkpoint that is known to be usable."""
        summary = self.facts(usable)["summary"]
        assert summary is not None
        return summary

    def sha256(self, name: str) -> str:
        path = self.at(name)
        digest: str = self._once("sha256", [path], lambda: pointers.sha256_file(path))
        return digest

    def problem(self, name: str) -> str | None:
        """Why a checkpoint is not usable, if it isn't."""
        facts = self.facts(name)
        summary = facts.get("summary")
        if not summary:
            return facts.get("damage") or "its fields can't be read"
        return commits.problem(self.run_folder, summary["artifact_commits"], self._hash_start)

    def pointed_at(self) -> str | None:
        """The checkpoint that the pointer names, if its size and hash agree with the pointer's."""
        if not self.pointer:
            return None
        name = self.pointer["checkpoint"]
        if name not in self.steps:
            return None
        if self.pointer.get("size_bytes") != os.path.getsize(self.at(name)):
            return None
        return name if self.pointer.get("sha256") == self.sha256(name) else None

    def choose(self, inventory: Inventory) -> str | None:
        """The newest usable checkpoint, not counting those that a person has rolled back."""
        pointed = self.pointed_at()
        is_pointer_good = pointed is not None and not self.problem(pointed)
        for name in self.newest_first:
            if is_pointer_good and name == pointed:
                return name
            # A save writes the pointer before the inventory. So if the inventory has a checkpoint
            # that is newer than a good pointer's, that pointer was moved back by hand.
            if is_pointer_good and self._is_listed(name, inventory):
                continue
            if not self.problem(name):
                return name
        return None

    def _is_listed(self, name: str, inventory: Inventory) -> bool:
        return name in inventory and inventory[name]["sha256"] == self.sha256(name)

    def why_none(self) -> str:
        """Why `choose` found nothing, as far as the newest checkpoint explains it."""
        if not self.newest_first:
            return "its files are missing"
        newest = self.newest_first[0]
        return f"{newest}: {self.problem(newest)}"

    def updates(self, target: str, inventory: Inventory) -> dict[str, bytes]:
        """The new bytes of the pointer and the inventory, where they don't name `target` yet.

        They are by file name, in the order in which to write them.
        """
        pointer = pointers.pointer_to(self.at(target), self.summary(target), self.sha256(target))
        updates = {}
        if self.pointer and target == self.pointed_at():
            pointer.update(self.pointer)
        else:
            if not pointer["compatibility_hash"]:
                pointer["compatibility_hash"] = self._recorded_compatibility(target, inventory)
            updates[POINTER] = pointers.pointer_bytes(pointer)
        if inventory.get(target, {}).get("sha256") != pointer["sha256"]:
            updates[INVENTORY] = pointers.inventory_with(self.folder, pointer)
        return updates

    def _recorded_compatibility(self, name: str, inventory: Inventory) -> str:
        """The hash that the trainer wrote down, for a checkpoint that doesn't let us compute it."""
        if name in inventory:
            return inventory[name].get("compatibility_hash", "")
        if self.pointer:
            return self.pointer.get("compatibility_hash", "")
        return ""


def read_metrics(path: str) -> Metrics:
    """The top-level numbers that the job itself has put into a checkpoint."""
    numbers = scalars.metrics_of_file(path).numbers
    return Metrics({key: value for key, value in numbers.items() if key not in _BOOKKEEPING})


def _read_facts(path: str) -> Facts:
    try:
        return Facts(summary=pointers.summarize(detect.check(path)))
    except FormatError as error:
        return Facts(damage=str(error))
    except UnsupportedError:
        return Facts()
