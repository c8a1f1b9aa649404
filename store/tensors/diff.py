"""`diff`: the paths that differ between trees, and what differs inside each file."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from runstow.store.core import objects
from runstow.store.core.root import Root
from runstow.store.core.trees import MAX_DEPTH, Node
from runstow.store.errors import FormatError, InputError, RunstowError, UnsupportedError
from runstow.store.tensors import documents, key_diff, tensor_diff
from runstow.store.tensors.formats import names
from runstow.store.tensors.key_diff import Change


@dataclass(frozen=True)
class Differ:
    """Lists changes. Each has `what` (path, file, tensor, field or key), `name` and `change`."""

    root: Root
    # It makes sure that a file is in the store, or raises.
    fetch: Callable[[Node], None]
    paths_only: bool = False

    def diff(self, old: Node, new: Node) -> list[Change]:
        if old.hash == new.hash:
            return []
        if old.kind != new.kind:
            raise InputError(
                "one is a file and the other a directory; name a file in it as SPEC//path"
            )
        if old.kind == "tree":
            return list(self._path_changes(old, new, path=""))
        whole = {"what": "file", "name": new.name, "old_size": old.size, "new_size": new.size}
        if self.paths_only:
            return [whole | {"change": "changed"}]
        changes = self._tensor_changes(old, new, whole)
        if changes is not None:
            return changes
        return [whole | {"change": "changed"} | self._key_changes(old, new)]

    def _path_changes(self, old: Node | None, new: Node | None, path: str) -> Iterator[Change]:
        """The changes at `path` and below it. A node is None in a tree that lacks the path."""
        if old == new:
            return
        if path.count("/") > MAX_DEPTH:
            raise InputError("a tree is nested past the limit")
        old_children = self._children(old)
        new_children = self._children(new)
        # A folder counts as itself only where it is empty.
        old_leaf = None if old_children else old
        new_leaf = None if new_children else new
        are_both_trees = old and new and old.type == new.type == "tree"
        if path and (old_leaf or new_leaf) and not are_both_trees:
            yield _leaf_change(path, old_leaf, new_leaf) | self._inside(old_leaf, new_leaf)
        for name in sorted(old_children.keys() | new_children.keys()):
            child_path = f"{path}/{name}".removeprefix("/")
            yield from self._path_changes(
                old_children.get(name), new_children.get(name), child_path
            )

    def _children(self, node: Node | None) -> dict[str, Node]:
        if node is None or node.type != "tree":
            return {}
        return {child.name: child for child in objects.read_tree(self.root, node.hash)}

    def _inside(self, old: Node | None, new: Node | None) -> dict[str, Any]:
        """For a path in both trees: the `changes` inside its file, or why it is `unread`."""
        if self.paths_only or old is None or new is None:
            return {}
        if old.kind != "file" or new.kind != "file" or old.hash == new.hash:
            return {}
        may_hold_tensors = names.is_state_name(new.name) or names.is_model_name(new.name)
        if not may_hold_tensors and not documents.is_document_name(new.name):
            return {}
        try:
            self.fetch(old)
            self.fetch(new)
            if not may_hold_tensors:
                return self._key_changes(old, new)
            changes = self._tensor_changes(old, new, {"what": "file", "name": new.name})
        except RunstowError as error:
            return {"unread": str(error)}
        return {} if changes is None else {"changes": changes}

    def _tensor_changes(self, old: Node, new: Node, whole: Change) -> list[Change] | None:
        with (
            objects.open_blob(self.root, old.hash) as one,
            objects.open_blob(self.root, new.hash) as other,
        ):
            return tensor_diff.changes(one, other, whole)

    def _key_changes(self, old: Node, new: Node) -> dict[str, Any]:
        """For two JSON, YAML or TOML files: their `changes`, or why they are `unread`."""
        if not (documents.is_document_name(old.name) and documents.is_document_name(new.name)):
            return {}
        values = []
        for side, node in (("A", old), ("B", new)):
            with objects.open_blob(self.root, node.hash) as source:
                try:
                    values.append(documents.read(source, node.name))
                except (FormatError, UnsupportedError) as error:
                    return {"unread": f"in {side}, {error}"}
        return {"changes": list(key_diff.changes(*values))}


def _leaf_change(path: str, old: Node | None, new: Node | None) -> Change:
    change: Change = {"what": "path", "name": path, "change": "changed"}
    if old is None:
        change["change"] = "added"
    elif new is None:
        change["change"] = "removed"
    change["old_size"] = old.size if old else None
    change["new_size"] = new.size if new else None
    for side, node in (("old", old), ("new", new)):
        if node is not None:
            change[f"{side}_type"] = f"link to {node.target}" if node.target else node.type
    return change
