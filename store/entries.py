"""What an `Entry` means when a program hands it back: that very entry, wherever its ref is now."""

from runstow.store import specs
from runstow.store.core.root import Root
from runstow.store.errors import ConflictError, InputError, NotFoundError
from runstow.store.history.elsewhere import Elsewhere
from runstow.store.history.entry import Entry, Move
from runstow.store.history.refs import Ref
from runstow.store.specs import Found


def as_spec(spec: str | Entry) -> str:
    return spec.spec if isinstance(spec, Entry) else spec


def as_move(entry: Entry) -> Move:
    return entry if isinstance(entry, Move) else Move(entry.to_json())


def as_name(root: Root, name: str | Entry) -> str:
    """A name as it was given, or that of an entry's ref."""
    if not isinstance(name, Entry):
        return name
    if Ref.recorded(root, name.ref).is_pin:
        raise InputError(f"{name.spec[:12]} was put without a ref; give a ref's name")
    return f"ref:{name.ref}"


def is_in_history(root: Root, entry: Entry) -> bool:
    """Whether this store has the entry. It may have been read from another."""
    return any(move == entry for move in Ref.recorded(root, entry.ref).moves())


def hash_of(entry: Entry) -> str:
    if entry.hash is None:
        raise NotFoundError(f"this entry is the removal of {entry.ref}, and has no content")
    return entry.hash


def find(root: Root, entry: Entry, elsewhere: Elsewhere | None) -> Found:
    """Like `specs.find`. The log says whether the entry has expired since it was read."""
    digest = hash_of(entry)
    if not Ref.recorded(root, entry.ref).is_pin and is_in_history(root, entry):
        found = specs.find(root, f"ref:{entry.spec}", elsewhere)
        if found.entry == entry:  # The two sides of a fork can have the same time.
            return found
    node = specs.find(root, f"blake3:{digest}", elsewhere).node
    return Found(node._replace(name=entry.name or ""), Move(entry.to_json()))


def name_to_remove(root: Root, entry: Entry) -> str:
    """What to give `rm` for an entry. A newer entry must not go in its place."""
    digest = hash_of(entry)
    ref = Ref.recorded(root, entry.ref)
    if entry not in ref.tips():
        raise ConflictError(
            f"{entry.spec} is not the head of its ref; to remove the ref anyway, pass its name"
        )
    return f"blake3:{digest}" if ref.is_pin else f"ref:{ref.name}"
