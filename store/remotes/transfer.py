"""push and pull."""

import os
import warnings
from collections.abc import Callable
from contextlib import suppress

from runstow.store.core import opening
from runstow.store.core.root import Root
from runstow.store.errors import ConflictError, DamageError, RunstowError, describe
from runstow.store.history.refs import Ref
from runstow.store.remotes import (
    backlog,
    choosing,
    connecting,
    known_stores,
    push_state,
    setting,
    urls,
)
from runstow.store.remotes.endpoint import Endpoint
from runstow.store.remotes.keys import KEY_CHARS, Versions, key_of, readable_key
from runstow.store.remotes.log_copier import Content, LogCopier
from runstow.store.remotes.results import Pushed, Transferred
from runstow.store.remotes.setting import Setting
from runstow.store.remotes.store_endpoint import StoreEndpoint
from runstow.store.system import disk


def push(root: Root, url: str, prefix: str = "") -> Pushed:
    """Send what the remote lacks of the refs whose names start with `prefix`.

    It also checks the content of the entries that the remote already lists, as `backlog` does not.
    """
    local = StoreEndpoint(opening.open_store(root))
    remote = connecting.open_target(root, url, unattended=False)
    ours = local.versions(prefix)
    if prefix and not ours:
        warnings.warn(
            f"no ref starts with {prefix!r}, so nothing was pushed; `runstow ls` lists the refs",
            stacklevel=3,
        )
    # This may give an emptied remote only the record by which a backlog tells that it is whole.
    backlog.forget(root)
    content = Content.OF_ALL_ENTRIES
    copier = LogCopier(local, source=local, target=remote, prefix=prefix, content=content)
    sent = copier.run(ours, remote.versions(prefix))
    arrived = {key: times for key, times in ours.items() if key not in copier.held_back}
    return Pushed(sent, arrived)


def is_reported(root: Root, url: str, prefix: str) -> bool:
    """Whether a push by hand counts for `status`: it is of all refs, to the configured remote."""
    return not prefix and urls.is_same(url, setting.configured(root))


def push_and_report(root: Root, url: str) -> Pushed:
    """Push all refs to the configured remote, and leave the outcome for `status`."""
    return reporting(root, url, lambda: push(root, url))


def reporting(root: Root, url: str, send: Callable[[], Pushed]) -> Pushed:
    """Call `send`, which brings the remote up to date, and leave the outcome for `status`."""
    # A store that can't be written can still be pushed.
    with suppress(OSError, RunstowError):
        known_stores.carry_over(root)
    started = push_state.begin(root, url)
    try:
        pushed = send()
    except Exception as error:
        push_state.end(root, url, started, describe(error))
        raise
    push_state.end(root, url, started, pushed.problem)
    return pushed


def pull(root: Root, url: str, prefix: str = "", *, refs_only: bool = False) -> Transferred:
    """Fetch what `root` lacks of the refs whose names start with `prefix`.

    With `refs_only`, content is left for later, so a store without a remote records this one.
    """
    remote = connecting.open_source(root, url)
    opening.create(root)
    theirs = remote.versions(prefix)
    result = _pull_logs(root, remote, theirs, prefix, refs_only=refs_only)
    if not theirs:
        lacked = f"no ref that starts with {prefix!r}" if prefix else "no refs"
        warnings.warn(f"{remote.name} has {lacked}", stacklevel=3)
    if refs_only and not setting.configured(root):
        choosing.record(root, Setting(url))
    if isinstance(remote, StoreEndpoint) and urls.is_same(url, setting.configured(root)):
        known_stores.remember(root, url, remote.root)
    return result


def pull_one_ref(root: Root, remote: Endpoint, name: str) -> None:
    """Fetch the logs of exactly this ref, without their content."""
    wanted_key = key_of(name)
    theirs = {key: times for key, times in remote.versions(name).items() if key == wanted_key}
    _pull_logs(root, remote, theirs, name, refs_only=True)


def pull_logs_around(root: Root, remote: Endpoint, name: str, others: list[str]) -> None:
    """Fetch the logs at or below `name`, and those of `others`. A fork is no error here."""
    prefix = os.path.commonprefix([name, *others])
    other_keys = set(map(key_of, others))
    below = readable_key(name)
    below = below if len(below) == KEY_CHARS else f"{below}/"
    theirs = {
        key: times
        for key, times in remote.versions(prefix).items()
        if key.startswith(below) or key in other_keys
    }
    if not theirs:
        return
    _mark_as_partial(root)
    local = StoreEndpoint(root)
    copier = LogCopier(local, source=remote, target=local, prefix=prefix, content=Content.NONE)
    problems = copier.run(theirs, local.versions(prefix)).problems
    if problems:
        raise DamageError(f"{remote.name}: {problems[0]}")


def _pull_logs(
    root: Root, remote: Endpoint, theirs: Versions, prefix: str, *, refs_only: bool
) -> Transferred:
    """Pull the logs that `theirs` lists, and report each ref that is then forked or damaged."""
    if refs_only and theirs:
        _mark_as_partial(root)
    local = StoreEndpoint(root)
    content = Content.NONE if refs_only else Content.OF_ALL_ENTRIES
    copier = LogCopier(local, source=remote, target=local, prefix=prefix, content=content)
    result = copier.run(theirs, local.versions(prefix))
    known_before = {ref.name for key, ref in local.refs.items() if key in theirs}
    for name in sorted(copier.extended | known_before):
        ref = Ref.recorded(root, name)
        try:
            ref.head()
        except (ConflictError, DamageError) as error:
            result.problems.append(str(error))
    return result


def _mark_as_partial(root: Root) -> None:
    """Leave the empty file that says that this store's refs may name content that it lacks."""
    if root.is_partial():
        return
    with disk.replacing(root.at("partial"), root.log_mode):
        pass
