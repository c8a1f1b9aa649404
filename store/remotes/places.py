"""Checking that a remote's path still holds the store that was there.

An unmounted disk leaves an empty mount point, which looks like a place for a new store. So
`known_stores` remembers the id of the store at each path, and only a person can make it forget.
"""

import warnings
from contextlib import suppress

from runstow.store.core import opening
from runstow.store.core.root import Root
from runstow.store.errors import InputError, NotFoundError, RemoteError
from runstow.store.remotes import disks, known_stores, urls
from runstow.store.system.text import shell_word

# A warning names the line that called `Store.push` or `Store.pull`.
_STACK_LEVEL = 5


class WrongStoreError(RemoteError, NotFoundError):
    """The store that a remote's path should hold is not there."""


def leads_to_remote(local: Root, url: str, configured: str) -> bool:
    """Whether the path `url` leads to the remote `configured`, perhaps through a symlink."""
    if not urls.is_path(configured):
        return False
    paths = known_stores.paths_of(url)
    if any(urls.is_same(path, configured) for path in paths):
        return True
    # The remote's disk may hang, so follow its symlinks only if one store was seen at both.
    with suppress(InputError):
        configured_id = known_stores.id_as_written(local, configured)
        if configured_id in known_stores.ids_of(known_stores.at(local, url)):
            return Root(urls.local_path(configured)).path in paths
    return False


def open_store(local: Root, url: str, *, is_one_off: bool = False) -> Root | None:
    """The store at the path `url`, or None if there is none and a new one may be made.

    A one-off path was given by hand, and is not the configured remote. Its store may be replaced.
    """
    place = _Place(local, url, is_one_off=is_one_off)
    if not opening.exists(place.remote):
        place.require_that_no_store_is_missing()
        return None
    place.check_id()
    return opening.open_store(place.remote)


def accept(local: Root, url: str) -> bool:
    """Expect at `url` whatever is there now. Returns whether another store was expected."""
    known_stores.discard_if_damaged(local)
    if not urls.is_path(url):
        return False
    try:
        open_store(local, url)
        is_replaced = False
    except WrongStoreError:
        is_replaced = True
    remote = Root(urls.local_path(url), local.clock)
    if opening.exists(remote):
        known_stores.remember(local, url, opening.open_store(remote))
    else:
        known_stores.forget(local, url)
    return is_replaced


class _Place:
    """A remote's path, and what was seen there before."""

    def __init__(self, local: Root, url: str, *, is_one_off: bool) -> None:
        self.remote = Root(urls.local_path(url), local.clock)
        self._url = url
        self._is_one_off = is_one_off
        self._known = known_stores.at(local, url)
        self._expected_ids = known_stores.ids_of(self._known)
        self._is_mounted = all(
            disks.is_still_mounted(self.remote.path, store.get("folders", {}))
            for store in self._known
        )

    def require_that_no_store_is_missing(self) -> None:
        """For a path without a store. Only a one-off store may simply have been deleted."""
        was_pushed_to = any(store.get("was") == "pushed" for store in self._known)
        if not (self._expected_ids or was_pushed_to):
            return
        if self._is_one_off and self._is_mounted:
            return
        raise WrongStoreError(
            f"the store that was at {self.remote.path} is missing; mount its disk,"
            f" or run {self._accepting_command()} to accept a new store there"
        )

    def check_id(self) -> None:
        """Refuse another store than the expected one. At a one-off path, only warn of it."""
        # Opening a store without a header writes one, so find out first which id it would get.
        if opening.has_lost_header(self.remote):
            found_id = opening.id_in_logs(self.remote)
        else:
            found_id = opening.open_store(self.remote).id
        if found_id is None and self._expected_ids:
            found_id = self._restore_header()
        missing_ids = self._expected_ids - {found_id}
        if not missing_ids:
            return
        problem = (
            f"the store at {self.remote.path} has the id {found_id},"
            f" not {min(missing_ids)} as before"
        )
        if not self._is_one_off:
            raise self._wrong_disk_error(problem)
        warnings.warn(f"{problem}; going on with this one", stacklevel=_STACK_LEVEL + 1)

    def _restore_header(self) -> str:
        """Give a store without a header the expected id, if it must be that store. Returns it."""
        problem = f"the store at {self.remote.path} has lost its store.json"
        expected_id = min(self._expected_ids)
        if len(self._expected_ids) > 1 or not self._is_mounted:
            raise self._wrong_disk_error(
                f"{problem}, and may not be the one with the id {expected_id}"
            )
        restored_id = opening.restore_header(self.remote, expected_id).id
        warnings.warn(f"{problem}; it keeps the id {restored_id}", stacklevel=_STACK_LEVEL + 2)
        return restored_id

    def _wrong_disk_error(self, problem: str) -> WrongStoreError:
        return WrongStoreError(
            f"{problem}; mount the right disk,"
            f" or run {self._accepting_command()} to accept this store"
        )

    def _accepting_command(self) -> str:
        if self._is_one_off:
            return f"`runstow --store {shell_word(self.remote.path)} init`"
        return f"`runstow remote {shell_word(self._url)}`"
