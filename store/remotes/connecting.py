"""Opening a remote's URL as an endpoint.

An unattended transfer is one that no person asked for by naming the remote: a background push,
or a fetch on demand. It never accepts another store than the one that was at the path.
"""

import os
import stat
import warnings
from contextlib import suppress

from runstow.store.core import opening
from runstow.store.core.root import Root
from runstow.store.errors import DamageError, InputError, RunstowError, describe
from runstow.store.remotes import known_stores, places, setting, urls
from runstow.store.remotes.endpoint import Endpoint
from runstow.store.remotes.places import WrongStoreError
from runstow.store.remotes.store_endpoint import StoreEndpoint
from runstow.store.system.paths import is_within
from runstow.store.system.text import shell_word

_SHARED_WITH_GROUP = stat.S_ISGID | stat.S_IWGRP


def open_source(local: Root, url: str, *, unattended: bool = False) -> Endpoint:
    """The remote that `local` pulls or fetches from."""
    if not urls.is_path(url):
        return _open_bucket(local, url)
    is_one_off = not unattended and not _is_configured(local, url)
    remote = places.open_store(local, url, is_one_off=is_one_off)
    if remote is None:
        # Opening it raises the usual error for a path without a store.
        remote = opening.open_store(Root(urls.local_path(url), local.clock))
    # A reader may have no right to write, and a first pull has no store yet.
    with suppress(OSError, RunstowError):
        if urls.is_same(url, setting.configured(local)):
            known_stores.remember(opening.open_store(local), url, remote)
        elif is_one_off and known_stores.may_have_held_store(local, url):
            known_stores.remember_one_off(opening.open_store(local), url, remote)
    return StoreEndpoint(remote)


def open_target(local: Root, url: str, *, unattended: bool) -> Endpoint:
    """The remote that `local` pushes to. No store is made where a disk may be unmounted."""
    if not urls.is_path(url):
        return _open_bucket(local, url)
    path = Root(urls.local_path(url)).path
    if is_within(os.path.dirname(path), local.path):
        raise InputError(f"{url} is inside the store")
    is_one_off = not unattended and not _is_configured(local, url)
    remote = places.open_store(local, url, is_one_off=is_one_off)
    if remote is None:
        _require_place_for_new_store(local, url, path, unattended=unattended)
        remote = opening.create(Root(path, local.clock), shared=_is_group_folder(path))
    try:
        if is_one_off:
            known_stores.remember_one_off(local, url, remote)
        else:
            known_stores.remember(local, url, remote)
    except (OSError, RunstowError) as error:
        if unattended:
            raise
        # A store that can only be read can still be pushed.
        warnings.warn(f"the store at {path} can't be remembered: {describe(error)}", stacklevel=4)
    return StoreEndpoint(remote)


def _is_configured(local: Root, url: str) -> bool:
    """Whether the path `url` is $RUNSTOW_REMOTE, or the recorded remote that this may override."""
    try:
        recorded = setting.recorded(local)
    except DamageError:
        return True  # It can't be ruled out.
    remotes = [setting.from_environment()]
    if recorded:
        remotes.append(recorded.url)
    return any(places.leads_to_remote(local, url, remote) for remote in remotes if remote)


def _require_place_for_new_store(local: Root, url: str, path: str, *, unattended: bool) -> None:
    """Refuse what may be a typo and, if unattended, what may be an unmounted disk."""
    if not url.startswith(("/", ".", "~", "$", "file://")):
        raise InputError(
            f"{url} is neither a URL nor a store; to make a store there, write ./{url}"
        )
    parent = os.path.dirname(path)
    if unattended and not os.path.isdir(parent):
        raise WrongStoreError(
            f"there is no directory {parent}; mount its disk,"
            f" or run `runstow push {shell_word(url)}` to make a store there"
        )
    if not known_stores.may_have_held_store(local, url):
        return
    if unattended:
        raise WrongStoreError(
            f"there is no store at {path}; mount its disk,"
            f" or run `runstow remote {shell_word(url)}` to accept a new store there"
        )
    warnings.warn(f"there is no store at {path}, so a new one is made", stacklevel=5)


def _open_bucket(local: Root, url: str) -> Endpoint:
    try:
        from runstow.store.remotes.bucket import Bucket
    except ModuleNotFoundError:
        raise InputError("object storage needs the extra: pip install 'runstow[remote]'") from None
    return Bucket(url, local.clock)


def _is_group_folder(path: str) -> bool:
    """Whether `path` is a directory that is set up for a group to share."""
    if not os.path.isdir(path):
        return False
    return os.stat(path).st_mode & _SHARED_WITH_GROUP == _SHARED_WITH_GROUP
