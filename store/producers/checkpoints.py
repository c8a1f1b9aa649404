"""Which checkpoint of a run to resume from. The agent and the checkpointer share this rule."""

import os
from collections.abc import Callable, Iterable
from typing import Any

from runstow.store.errors import FormatError, UnsupportedError
from runstow.store.producers import pointers
from runstow.store.producers.pointers import FOLDER, POINTER
from runstow.store.tensors.formats import detect

Inventory = dict[str, dict[str, str]]
# Takes a label, the files that the result depends on, and the work; may answer from memory.
Once = Callable[[str, list[str], Callable[[], Any]], Any]


class Checkpoints:
    def __init__(self, run: str, names: Iterable[str], once: Once) -> None:
        self.run, self.folder, self._once = run, f"{run}/{FOLDER}", once
        steps = {name: pointers.step_of(name) for name in names}
        self.steps = {name: step for name, step in steps.items() if step is not None}
        self.newest_first = sorted(self.steps, key=lambda name: -self.steps[name])
        self.pointer = pointers.read_pointer(self.folder) if POINTER in steps else None

    def at(self, name: str) -> str:
        return f"{self.folder}/{name}"

    def facts(self, name: str) -> dict[str, Any]:
        """Its `damage`, or its `summary`; neither for a file that is past a limit."""

        def read() -> dict[str, Any]:
            try:
                return {"summary": pointers.summarize(detect.check(self.at(name)))}
            except FormatError as error:
                return {"damage": str(error)}
            except UnsupportedError:
                return {}

        return dict(self._once("checkpoint", [self.at(name)], read))

    def sha256(self, name: str) -> str:
        return str(
            self._once("sha256", [self.at(name)], lambda: pointers.sha256_file(self.at(name)))
        )

    def problem(self, name: str) -> str | None:
        """Why a checkpoint is not usable."""
        facts = self.facts(name)
        if not facts.get("summary"):
            return str(facts.get("damage") or "its fields can't be read")
        return pointers.commit_problem(self.run, facts["summary"]["artifact_commits"])

    def pointed_at(self) -> str | None:
        """The checkpoint that the pointer names, if size and hash agree."""
        name = self.pointer["checkpoint"] if self.pointer else None
        if not self.pointer or name not in self.steps:
            return None
        is_same_size = self.pointer.get("size_bytes") == os.path.getsize(self.at(name))
        return name if is_same_size and self.pointer.get("sha256") == self.sha256(name) else None

    def choose(self, inventory: Inventory) -> str | None:
        pointed = self.pointed_at()
        is_pointer_good = pointed and not self.problem(pointed)
        for name in self.newest_first:
            if is_pointer_good and name == pointed:
                return name
            # A newer checkpoint that the inventory has was rolled back by hand.
            is_listed = name in inventory and inventory[name]["sha256"] == self.sha256(name)
            if not (is_pointer_good and is_listed) and not self.problem(name):
                return name
        return None

    def why_none(self) -> str:
        newest = next(iter(self.newest_first), None)
        return f"{newest}: {self.problem(newest)}" if newest else "its files are missing"

    def updates(self, target: str, inventory: Inventory) -> dict[str, bytes]:
        """The new bytes of the pointer and the inventory, where they don't name `target` yet."""
        record = pointers.record(
            self.at(target), self.facts(target)["summary"], self.sha256(target)
        )
        updates = {}
        if target == self.pointed_at():
            record |= self.pointer or {}
        else:
            known = inventory.get(target) or self.pointer or {}
            record["compatibility_hash"] = record["compatibility_hash"] or known.get(
                "compatibility_hash", ""
            )
            updates[POINTER] = pointers.pointer_bytes(record)
        if inventory.get(target, {}).get("sha256") != record["sha256"]:
            updates[pointers.INVENTORY] = pointers.inventory_with(self.folder, record)
        return updates
