"""`rm`: retiring one ref, or all at or below a name."""

import functools
import warnings

from runstow.store.core import locking, names, reserve
from runstow.store.core.root import Root
from runstow.store.errors import NotFoundError
from runstow.store.history import refs, runs
from runstow.store.history.entry import Move
from runstow.store.history.refs import Ref
from runstow.store.system.paths import is_within
from runstow.store.system.text import shell_word


def remove(ref: Ref) -> None:
    with locking.keeping(ref.root):
        reserve.even_if_full(ref.root, functools.partial(ref.move, "rm", None, {}))


def remove_all(root: Root, prefix: str) -> None:
    """Retire each ref at or below `prefix`."""
    name = prefix.removeprefix("ref:").removesuffix("/")
    names.escape(name)  # which refuses what is not a ref name, such as ""
    below = (ref for ref in refs.each(root, name) if is_within(ref.name, name))
    # The deepest go first, so that an interrupted removal leaves the run's snapshot.
    removable = sorted(filter(may_hold_content, below), key=lambda ref: ref.name, reverse=True)
    for ref in removable:
        remove(ref)

    around = runs.newest_around(root, name)
    remark = ""
    if around:
        run = shell_word(around[0].run)
        remark = f"the snapshots of {run} keep what they have of it, until `runstow rm -r {run}`"
    if not removable:
        raise NotFoundError(f"no ref is at or below {name!r}; {remark or 'see `runstow ls`'}")
    if remark:
        warnings.warn(remark, stacklevel=3)


def may_hold_content(ref: Ref) -> bool:
    newest = next(ref.history(), None)
    if newest is None:
        return False
    if not isinstance(newest, Move):
        return True  # The line is damaged, so nobody can tell what it held.
    return any(tip.hash for tip in ref.tips())
